"""Which field goes into which column, under what name and with what type."""

import hashlib
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace

from tokenbus.consumers.mongo_import.targets.base import Table, Target
from tokenbus.consumers.mongo_import.values import Limits, family, type_for
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.mongo import ColumnType

EXTRA = "_extra"
KEY_TYPE = "_id_type"

# The kinds that a column of a declared type may hold, whatever its values were before.
KINDS_OF: dict[ColumnType, frozenset[str]] = {
    "integer": frozenset({"long"}),
    "float": frozenset({"wide double"}),
    "decimal": frozenset({"decimal"}),
    "boolean": frozenset({"boolean"}),
    "timestamp": frozenset({"date"}),
    "uuid": frozenset({"uuid"}),
    "binary": frozenset({"binary"}),
    "json": frozenset({"json"}),
}


@dataclass(frozen=True)
class Column:
    name: str
    label: str  # the name that it would have in a database without limits
    type: ColumnType = "text"
    kinds: frozenset[str] = frozenset()  # of the values that it has been given
    limits: Limits | None = None  # set if the user made it
    was: ColumnType | None = None  # the former type, while a change that takes several commits is under way

    def holding(self, kinds: Set[str], key: bool = False) -> "Column":
        """This column, widened as far as these kinds need."""
        kinds = self.kinds | kinds
        if self.limits or kinds == self.kinds:
            return replace(self, kinds=kinds)
        floor = {"text": {"string"}, "float": {"double"}, "decimal": {"decimal"}}.get(self.type, set())
        type_ = type_for(kinds | floor if self.kinds else kinds)
        # A key must be comparable, and PostgreSQL's json is not.
        return replace(self, kinds=kinds, type="text" if key and type_ == "json" else type_)

    @property
    def families(self) -> set[str]:
        return set(map(family, self.kinds))


@dataclass(frozen=True)
class Declared:
    path: tuple[str, ...]
    type: ColumnType | None  # None for the `_id` that an upsert adds


@dataclass(frozen=True)
class Layout:
    """How one import turns documents into rows."""

    columns: tuple[Column, ...]
    declared: dict[str, Declared] = field(default_factory=dict)  # by label; empty if every field is read
    key_family: str | None = None  # of every key in a staging table

    def path(self, column: Column) -> tuple[str, ...]:
        return self.declared[column.label].path if self.declared else (column.label,)

    @property
    def key(self) -> Column | None:
        return next((column for column in self.columns if self.path(column) == ("_id",)), None)


class Schema:
    """The columns of a table: those that it has, and those that an import is about to add or widen."""

    def __init__(self, target: Target, table: Table, known: Iterable[Column]) -> None:
        self._target, self._table = target, table
        found = target.describe(table)
        self.exists = found is not None
        self.existing = dict(found.columns) if found else {}
        self.columns: dict[str, Column] = {}  # by label
        for column in known:
            if limits := self.existing.get(column.name):
                made = [target.types[type_].lower() for type_ in (column.type, column.was or column.type)]
                if not column.limits and limits.sql in made:
                    self.columns[column.label] = column
                else:
                    self.columns[column.label] = replace(column, type=limits.type, limits=limits, was=None)
        self.before = dict(self.columns)
        self._generated = found.generated if found else frozenset()
        self._taken = {target.fold(name) for name in (*self.existing, *self._generated)}
        self._taken |= {target.fold(name) for name in (EXTRA, KEY_TYPE, *target.reserved)}
        bound = {EXTRA, KEY_TYPE} | {column.name for column in self.columns.values()}
        self._free = {name: limits for name, limits in self.existing.items() if name not in bound}
        self.room = target.max_columns

    @property
    def has_free_columns(self) -> bool:
        return bool(self._free)

    def adopt(self, labels: Iterable[str]) -> None:
        """Give each field the user's column of its name, or else one that differs only by case."""
        labels = list(labels) if self._free else []
        for fold in (str, str.lower):
            free = {fold(name): name for name in self._free}
            for label in labels:
                if label not in self.columns and (name := free.pop(fold(label), None)) is not None:
                    limits = self._free.pop(name)
                    self.columns[label] = Column(name, label, limits.type, limits=limits)

    def add(self, labels: Iterable[str], needed: bool = False) -> None:
        """Give each field a column, as long as the table has room."""
        labels = list(labels)
        self.adopt(labels)
        for label in labels:
            if label in self.columns:
                continue
            if len(self.columns) + len(self._free) >= self.room and not needed:
                return
            name = self._name(label)
            self._taken.add(self._target.fold(name))
            self.columns[label] = Column(name, label)

    def _name(self, label: str) -> str:
        name, attempt = label, 0
        while not name or self._target.shorten(name) != name or self._target.fold(name) in self._taken:
            suffix = "_" + hashlib.sha256(f"{label}{' ' * attempt}".encode()).hexdigest()[:6]
            name, attempt = self._target.shorten(label, spare=len(suffix)) + suffix, attempt + 1
        return name

    def hold(self, kinds: Mapping[str, Set[str]], declared: Mapping[str, Declared]) -> None:
        """Widen the columns for the kinds that an import has met."""
        for label, column in self.columns.items():
            if declared and label not in declared:
                continue
            met = kinds.get(label, frozenset())
            rule = declared.get(label, Declared((label,), None))
            if rule.type == "text" and not column.limits:
                self.columns[label] = replace(column, type="text", kinds=column.kinds | met)
            else:
                met = KINDS_OF[rule.type] if rule.type and rule.type != "text" else met
                wider = column.holding(met, key=rule.path == ("_id",))
                if wider.type != column.type and label in self.before:
                    column = replace(
                        column, kinds=column.kinds | self._unrecorded(self.before[label], wider.type)
                    )
                    wider = column.holding(met, key=rule.path == ("_id",))
                self.columns[label] = wider

    def _unrecorded(self, column: Column, new: ColumnType) -> set[str]:
        """Kinds that others may have written, which a change of type must not harm."""
        target, name = self._target, self._target.quote(column.name)
        if not column.kinds and column.type == "text":
            return {"string"} if target.has_rows(self._table, f"{name} IS NOT NULL") else set()
        large = f"{name} NOT BETWEEN {-(2**53)} AND {2**53}"
        return (
            {"long"}
            if (column.type, new) == ("integer", "float") and target.has_rows(self._table, large)
            else set()
        )

    def layout(self, declared: dict[str, Declared], key_family: str | None = None) -> Layout:
        columns = [column for label, column in self.columns.items() if not declared or label in declared]
        return Layout(tuple(columns), declared, key_family)

    def helper(self, name: str) -> Column:
        """The column `_extra` or `_id_type`."""
        limits = self.existing.get(name)
        if limits is None:
            return Column(name, name, "json" if name == EXTRA else "text")
        short = limits.length is not None and (name == EXTRA or limits.length < len("binary 255"))
        if short or limits.type not in ("json", "text"):
            raise DataError(
                f'the import needs the column "{name}" for text of any length, '
                f"but it is {limits.sql}; rename it"
            )
        return Column(name, name, limits.type, limits=limits)
