"""Turns a batch of documents into rows, a column at a time, and finds the values that do not fit."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import msgspec
import numpy as np

from tokenbus.consumers.mongo.decode import scan
from tokenbus.consumers.mongo.decode.conversion import Conversion
from tokenbus.consumers.mongo.decode.extjson import id_text, key_text, to_json
from tokenbus.consumers.mongo.decode.groups import Group, as_jsonb, as_key, groups_of
from tokenbus.consumers.mongo.decode.scan import Batch, Cells
from tokenbus.consumers.mongo.decode.spans import Array, Spans, is_rising
from tokenbus.consumers.mongo.decode.values import NATURAL, Vector, family, is_mix, take
from tokenbus.consumers.mongo.schema.columns import EXTRA, Column, Layout
from tokenbus.consumers.mongo.targets.base import Piece, Rows, Target
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.mongo import ColumnType

# Why a value goes into `_extra`: it has no column, the database cannot hold it, or its type is odd.
LATE, UNHOLDABLE, MISFIT = SET_ASIDE = "late", "unholdable", "misfit"
_MAX_LATE_NAMES = 100
T = TypeVar("T")


@dataclass
class Tally:
    """For each label and kind (or reason to set it aside): how many values, and the `_id` of one."""

    counts: dict[str, dict[str, tuple[int, str]]] = field(default_factory=dict)
    unnamed: int = 0  # values of late fields past the first hundred names

    def add(self, label: str, what: str, count: int, example: str) -> None:
        before, first = self.counts.setdefault(label, {}).get(what, (0, example))
        self.counts[label][what] = before + count, first

    def count(self, label: str, what: str, rows: Array, batch: Batch) -> None:
        if len(rows):
            known = what in self.counts.get(label, ())
            self.add(label, what, len(rows), "" if known else id_text(batch, int(rows[0])))

    def merge(self, other: "Tally") -> None:
        for label, counts in other.counts.items():
            for what, (count, example) in counts.items():
                self.add(label, what, count, example)

    @property
    def kinds(self) -> dict[str, frozenset[str]]:
        return {label: frozenset(counts).difference(SET_ASIDE) for label, counts in self.counts.items()}

    def most_common(self, label: str, sort: Callable[[str], T]) -> T | None:
        """The sort of kinds to which most of a field's values belong."""
        totals: Counter[T] = Counter()
        for kind, (count, _) in sorted(self.counts.get(label, {}).items()):
            if kind not in SET_ASIDE:
                totals[sort(kind)] += count
        return max(totals, key=totals.__getitem__, default=None)

    @property
    def usual_types(self) -> dict[str, ColumnType]:
        """The type that most of each field's values have."""
        return {label: self.most_common(label, NATURAL.__getitem__) or "text" for label in self.counts}


def labels(batch: Batch) -> list[str]:
    """The batch's field names, apart from those that are not UTF-8."""
    names = (name.decode(errors="surrogateescape") for name in batch.fields)
    return [name for name in names if key_text(name) == name]


def _find(batch: Batch, path: tuple[str, ...]) -> Cells | None:
    cells = batch.fields.get(path[0].encode())
    for depth, name in enumerate(path[1:], 1):
        if cells is None:
            break
        arrays = cells.codes == scan.ARRAY
        if not name.isdigit() and (filled := np.flatnonzero(arrays & (cells.values.size > 5))).size:
            outer = ".".join(path[:depth])
            raise DataError(
                f'_id {id_text(batch, int(cells.rows[filled[0]]))}, field "{".".join(path)}": "{outer}" is '
                f'an array; name an element, as in "{outer}.0.{name}", or declare "{outer}" as json'
            )
        inner = cells[np.flatnonzero(arrays | (cells.codes == scan.DOCUMENT))]
        cells = batch.scan(inner.rows, inner.values.start).get(name.encode())
    return cells


class Encoder:
    def __init__(self, target: type[Target], layout: Layout) -> None:
        self.target, self.layout = target, layout
        self.tally = Tally()
        self._key = layout.key
        self._bound = {column.label.encode() for column in layout.columns}
        self._late_names: set[bytes] = set()

    def _read(self, batch: Batch) -> tuple[list[list[Group]], list[tuple[bytes, Cells]]]:
        """The groups of each column, and the fields that have no column."""
        late = [] if self.layout.declared else [f for f in batch.fields.items() if f[0] not in self._bound]
        columns: list[list[Group]] = []
        for column in self.layout.columns:
            groups: list[Group] = []
            columns.append(groups)
            if not (cells := _find(batch, self.layout.path(column))):
                continue
            # BSON lets a document repeat a name.
            if not is_rising(cells.rows) and np.bincount(cells.rows).max() > 1:
                first = np.unique(cells.rows, return_index=True)[1]
                late.append((column.label.encode(), cells[np.setdiff1d(np.arange(len(cells)), first)]))
                cells = cells[first]
            for code, part in cells.by_code():
                for group in groups_of(code, part, self.target):
                    if column.label in self.layout.full and group.kind not in column.kinds:
                        group = replace(group, holdable=False)
                    if column is self._key:
                        groups += as_key(group)
                    else:
                        groups += as_jsonb(group) if column.jsonb and group.holdable else [group]
        return columns, late

    def survey(self, batch: Batch) -> bool:
        """Count the batch's kinds. Returns whether anything must go into `_extra`."""
        columns, late = self._read(batch)
        for column, groups in zip(self.layout.columns, columns, strict=True):
            for group in groups:
                self.tally.count(column.label, group.kind, group.cells.rows, batch)
                if not group.holdable:
                    is_odd = self.layout.keeps_types and group.kind not in column.kinds
                    self.tally.count(column.label, MISFIT if is_odd else UNHOLDABLE, group.cells.rows, batch)
        for name, cells in late:
            if name in self._late_names or len(self._late_names) < _MAX_LATE_NAMES:
                self._late_names.add(name)
                self.tally.count(key_text(name.decode(errors="surrogateescape")), LATE, cells.rows, batch)
            else:
                self.tally.unnamed += len(cells)
        return bool(late) or any(not group.holdable for groups in columns for group in groups)

    def stage(self, batch: Batch) -> tuple[Rows, bytes]:
        """The rows that fit the staging table as it is, and the other documents, to be set aside."""
        columns, late = self._read(batch)
        keep = np.ones(len(batch), bool)
        for _, cells in late:
            keep[cells.rows] = False
        fitting: list[list[tuple[str, Piece]]] = []
        for column, groups in zip(self.layout.columns, columns, strict=True):
            fitting.append([])
            for group in groups:
                if self._fits(column, group):
                    fitting[-1].append(
                        (group.kind, Piece(group.cells.rows, self._convert(batch, column, group)))
                    )
                else:
                    keep[group.cells.rows] = False
        kept = int(np.count_nonzero(keep))
        position = np.cumsum(keep) - 1
        pieces: list[list[Piece]] = []
        for column, found in zip(self.layout.columns, fitting, strict=True):
            pieces.append([])
            for kind, (rows, vector) in found:
                if kept < len(batch):
                    which = np.flatnonzero(keep[rows])
                    rows, vector = rows[which], take(vector, which)
                self.tally.count(column.label, kind, rows, batch)
                if len(rows):
                    pieces[-1].append(Piece(position[rows] if kept < len(batch) else rows, vector))
        aside = batch.documents[np.flatnonzero(~keep)].joined()
        return Rows.of(kept, self.layout.columns, pieces), aside

    def complete(self, batch: Batch, table: Iterable[Column]) -> Rows:
        """Every document as a row of `table`, whose columns have been widened to hold them."""
        columns, late = self._read(batch)
        pieces: dict[str, list[Piece]] = {}
        for column, groups in zip(self.layout.columns, columns, strict=True):
            held = [group for group in groups if group.holdable]
            late += [(column.label.encode(), group.cells) for group in groups if not group.holdable]
            pieces[column.name] = [Piece(g.cells.rows, self._convert(batch, column, g)) for g in held]
            if column is self._key:
                pieces[self.layout.key_type] = [
                    Piece(g.cells.rows, Spans.of([family(g.kind).encode()] * len(g.cells))) for g in held
                ]
        pieces[EXTRA] = list(_extras(late))
        table = list(table)
        return Rows.of(len(batch), table, [pieces.get(column.name, []) for column in table])

    def known_keys(self, batch: Batch) -> Array:
        """The rows whose `_id` could be in the table as it is."""
        key, known = self._key, np.ones(len(batch), bool)
        assert key is not None
        cells, declared = batch.fields.get(b"_id"), self._declared(key)
        for code, part in cells.by_code() if cells else ():
            for group in (each for whole in groups_of(code, part, self.target) for each in as_key(whole)):
                if declared in (None, "text") and family(group.kind) not in key.families:
                    known[group.cells.rows] = False
                elif declared or key.limits:
                    known[self._refused_rows(batch, key, group)] = False
                elif key.holding({group.kind}, key=True).type != key.type:
                    known[group.cells.rows] = False
        return np.flatnonzero(known)

    def _refused_rows(self, batch: Batch, column: Column, group: Group) -> list[int]:
        try:
            self._convert(batch, column, group)
        except DataError:
            if len(group.cells) == 1:
                return [int(group.cells.rows[0])]
            halves = np.array_split(np.arange(len(group.cells)), 2)
            return [row for half in halves for row in self._refused_rows(batch, column, group[half])]
        return []

    def _declared(self, column: Column) -> ColumnType | None:
        return self.layout.declared[column.label].type if self.layout.declared else None

    def _fits(self, column: Column, group: Group) -> bool:
        if not group.holdable or (column is self._key and family(group.kind) != self.layout.key_family):
            return False
        if column.limits or self._declared(column):
            return True
        wider = column.holding({group.kind}, column is self._key)
        is_new = group.kind not in column.kinds and column is not self._key
        if self.layout.keeps_types and is_new and (is_mix(wider.kinds) or not column.kinds):
            return False
        return wider.type == column.type

    def _convert(self, batch: Batch, column: Column, group: Group) -> Vector:
        conversion = Conversion(self.target, batch, column, self.layout.path(column))
        return conversion.convert(group, self._declared(column))


def _extras(fields: list[tuple[bytes, Cells]]) -> Iterator[Piece]:
    if not fields:
        return
    names = [
        msgspec.json.encode(key_text(name.decode(errors="surrogateescape"))) + b":" for name, _ in fields
    ]
    cells = Cells.join([cells for _, cells in fields])
    owner = np.repeat(np.arange(len(fields)), [len(cells) for _, cells in fields])
    order = np.argsort(cells.values.start)  # as in the documents, whatever else is in the batch
    cells = cells[order]
    members: dict[int, list[bytes]] = {}
    for row, name, text in zip(
        cells.rows.tolist(), owner[order].tolist(), to_json(cells).tolist(), strict=True
    ):
        members.setdefault(row, []).append(names[name] + text)
    yield Piece(np.array(list(members)), Spans.of([b"{%b}" % b",".join(texts) for texts in members.values()]))
