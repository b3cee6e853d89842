"""How many columns, and of which types, a table's row has room for."""

from collections import Counter
from collections.abc import Mapping

from tokenbus.consumers.mongo.targets.base import RowLimit
from tokenbus.contracts.mongo import ColumnType


class Room:
    """Counts a table's columns and their bytes against the database's limit."""

    def __init__(self, limit: RowLimit, existing: Mapping[str, ColumnType], more_bytes: int = 0) -> None:
        self.limit = limit
        self._existing, self._more_bytes = existing, more_bytes
        self._types = dict(existing)
        self._counts = Counter(existing.values())

    def _size(self, type_: ColumnType | None) -> int:
        return self.limit.sizes.get(type_, 0) if type_ else 0

    def take(self, name: str, type_: ColumnType, needed: bool = False) -> bool:
        """Count a new column, or a new type for one. Unless it is `needed`, refuse what does not fit."""
        old = self._types.get(name)
        if name in self._existing and self._size(type_) <= self._size(old):
            return True  # the columns change one by one, so what this one frees may come too late
        if not needed and not self._fits(old, type_):
            return False
        if old:
            self._counts[old] -= 1
        self._counts[type_] += 1
        self._types[name] = type_
        return True

    def _fits(self, old: ColumnType | None, new: ColumnType) -> bool:
        if old is None and len(self._types) >= self.limit.columns:
            return False
        growth = self._size(new) - self._size(old)
        used = self._more_bytes + sum(self._size(type_) * count for type_, count in self._counts.items())
        return growth <= 0 or used + growth <= self.limit.size
