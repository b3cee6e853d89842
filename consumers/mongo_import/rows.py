"""Turns a batch of documents into rows, a column at a time, and finds the values that do not fit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec
import numpy as np

from tokenbus.consumers.mongo_import import scan, values
from tokenbus.consumers.mongo_import.columns import EXTRA, KEY_TYPE, Column, Layout
from tokenbus.consumers.mongo_import.extjson import key_text, to_json
from tokenbus.consumers.mongo_import.scan import Batch, Cells
from tokenbus.consumers.mongo_import.spans import Array, Spans, is_rising
from tokenbus.consumers.mongo_import.targets.base import Piece, Rows, Target
from tokenbus.consumers.mongo_import.values import ACCEPTS, NATURAL, Vector, family, take, to_list
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.mongo import ColumnType

LATE, UNHOLDABLE = "late", "unholdable"
_MAX_LATE_NAMES = 100


@dataclass
class Tally:
    """For each label and kind (or LATE, or UNHOLDABLE): how many values, and the `_id` of one."""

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
        return {label: frozenset(counts) - {LATE, UNHOLDABLE} for label, counts in self.counts.items()}


@dataclass(frozen=True, slots=True)
class Group:
    """The values of one kind in one field."""

    kind: str
    cells: Cells
    type: ColumnType
    vector: Vector | None  # None for JSON, which is spelled only when needed
    holdable: bool = True


def _short(cells: Cells) -> str:
    text = to_json(cells).texts()[0]
    return text if len(text) <= 100 else text[:100] + "…"


def id_text(batch: Batch, row: int) -> str:
    ids = batch.fields.get(b"_id")
    which = np.flatnonzero(ids.rows == row)[:1] if ids else ()
    return _short(ids[np.asarray(which)]) if ids and len(which) else "(none)"


def labels(batch: Batch) -> list[str]:
    """The batch's field names, apart from those that are not UTF-8."""
    names = (name.decode(errors="surrogateescape") for name in batch.fields)
    return [name for name in names if key_text(name) == name]


def _split(group: Group, mask: Array, kind: str | None = None) -> list[Group]:
    """Part a group: the masked values are of `kind`, or else the database cannot hold them."""
    if group.vector is None or not mask.any():
        return [group]
    parts = [(group.kind, ~mask, True), (kind or group.kind, mask, kind is not None)]
    return [
        Group(kind, group.cells[which], group.type, take(group.vector, which), holdable)
        for kind, chosen, holdable in parts
        if len(which := np.flatnonzero(chosen))
    ]


def _is_text(value: bytes, nul: bool) -> bool:
    try:
        return "\0" not in value.decode() or nul
    except UnicodeDecodeError:
        return False


def _wide(group: Group, digits: tuple[int, int] | None) -> list[Group]:
    """Tell apart the numbers that the database's decimal type would round."""
    if not digits or not group.holdable or group.vector is None:
        return [group]
    if isinstance(group.vector, Spans):
        short, _, _, exponent = values.short_decimals(group.vector)
        wide = ~short | (exponent > digits[0] - 15) | (exponent < -digits[1])
    else:  # a double has at most 17 digits
        size = np.abs(np.asarray(group.vector))
        wide = (size >= 10.0 ** (digits[0] - 1)) | ((size < 10.0 ** (18 - digits[1])) & (size > 0))
    doubtful = np.flatnonzero(wide)
    numbers = map(values.exact_decimal, to_list(group.type, take(group.vector, doubtful)))
    wide[doubtful] = [not values.fits_digits(number, *digits) for number in numbers]
    return _split(group, wide, f"wide {group.kind}")


def _groups(code: int, cells: Cells, target: type[Target]) -> list[Group]:
    raw = cells.values
    if code == scan.STRING:
        text = raw.trim(4, 1)
        group = Group("string", cells, "text", text)
        if text.is_plain() or (
            _is_text(joined := text.joined(1), True) and (target.holds_nul or joined.count(0) == len(text))
        ):
            return [group]
        return _split(group, np.array([not _is_text(value, target.holds_nul) for value in text.tolist()]))
    if code == scan.INT32:
        return [Group("int", cells, "integer", raw.read("<i4").astype(np.int64))]
    if code == scan.INT64:
        whole = raw.read("<i8")
        return _split(Group("int", cells, "integer", whole), (whole > 2**53) | (whole < -(2**53)), "long")
    if code == scan.DOUBLE:
        real = raw.read("<f8")
        odd = (np.isnan(real) & (not target.holds_nan)) | (np.isinf(real) & (not target.holds_infinity))
        parts = _split(Group("double", cells, "float", real), odd)
        return [group for part in parts for group in _wide(part, target.decimal_digits)]
    if code == scan.DECIMAL:
        group = Group("decimal", cells, "decimal", raw)
        if not target.decimal_digits:
            return [group]
        parts = _split(group, raw.read("u1", 15) & 0x78 == 0x78)  # NaN and the infinities
        return [group for part in parts for group in _wide(part, target.decimal_digits)]
    if code == scan.DATE:
        ms = raw.read("<i8")
        return _split(Group("date", cells, "timestamp", ms), (ms < values.FIRST_MS) | (ms > values.LAST_MS))
    if code == scan.OBJECT_ID:
        return [Group("objectId", cells, "text", Spans.even(raw.read("V12").tobytes().hex().encode(), 24))]
    if code == scan.BOOLEAN:
        return [Group("boolean", cells, "boolean", raw.read("u1") != 0)]
    if code == scan.BINARY:
        subtype = raw.read("u1", 4)
        head = np.where((subtype == 2) & (raw.size >= 9), 9, 5)  # the old subtype 2 repeats its length
        content = Spans(raw.data, raw.start + head, raw.size - head)
        parts = _split(
            Group("binary", cells, "binary", content), (subtype == 4) & (content.size == 16), "uuid"
        )
        return [Group(part.kind, part.cells, NATURAL[part.kind], part.vector) for part in parts]
    return [Group("json", cells, "json", None)]


def _as_key(group: Group) -> list[Group]:
    """Part a key's values by what makes two `_id`s differ."""
    if not group.holdable:
        return [Group("json", group.cells, "json", None)]  # a key cannot be left empty
    if group.kind == "double":
        real = np.asarray(group.vector)
        return _split(group, (np.abs(real) <= 2**53) & (real == np.floor(real)), "whole double")
    if group.kind != "binary" or group.vector is None:
        return [group]
    subtypes = group.cells.values.read("u1", 4)
    places = {int(subtype): np.flatnonzero(subtypes == subtype) for subtype in np.unique(subtypes)}
    return [
        Group(f"binary {subtype}" if subtype else "binary", group.cells[at], "binary", take(group.vector, at))
        for subtype, at in places.items()
    ]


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


def _texts(type_: ColumnType, vector: Vector, target: type[Target]) -> list[str]:
    """Values as a text column holds them. `Target.cast` spells them the same way in SQL."""
    if type_ == "timestamp":
        return values.iso_dates(np.asarray(vector))
    spell: dict[ColumnType, Any] = {
        "boolean": ("false", "true").__getitem__,
        "integer": str,
        "float": target.float_text,
        "decimal": target.decimal_text,
        "uuid": values.uuid_text,
        "binary": bytes.hex,
    }
    return list(map(spell[type_], to_list(type_, vector)))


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
                for group in _groups(code, part, self.target):
                    groups += _as_key(group) if column is self._key else [group]
        return columns, late

    def survey(self, batch: Batch) -> bool:
        """Count the batch's kinds. Returns whether anything must go into `_extra`."""
        columns, late = self._read(batch)
        for column, groups in zip(self.layout.columns, columns, strict=True):
            for group in groups:
                self.tally.count(column.label, group.kind, group.cells.rows, batch)
                if not group.holdable:
                    self.tally.count(column.label, UNHOLDABLE, group.cells.rows, batch)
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
        return Rows(kept, [column.type for column in self.layout.columns], pieces), aside

    def complete(self, batch: Batch, table: Iterable[Column]) -> Rows:
        """Every document as a row of `table`, whose columns have been widened to hold them."""
        columns, late = self._read(batch)
        pieces: dict[str, list[Piece]] = {}
        for column, groups in zip(self.layout.columns, columns, strict=True):
            held = [group for group in groups if group.holdable]
            late += [(column.label.encode(), group.cells) for group in groups if not group.holdable]
            pieces[column.name] = [Piece(g.cells.rows, self._convert(batch, column, g)) for g in held]
            if column is self._key:
                pieces[KEY_TYPE] = [
                    Piece(g.cells.rows, Spans.of([family(g.kind).encode()] * len(g.cells))) for g in held
                ]
        pieces[EXTRA] = list(_extras(late))
        table = list(table)
        return Rows(len(batch), [c.type for c in table], [pieces.get(c.name, []) for c in table])

    def _declared(self, column: Column) -> ColumnType | None:
        return self.layout.declared[column.label].type if self.layout.declared else None

    def _fits(self, column: Column, group: Group) -> bool:
        if not group.holdable or (column is self._key and family(group.kind) != self.layout.key_family):
            return False
        if column.limits or self._declared(column):
            return True
        return column.holding({group.kind}, column is self._key).type == column.type

    def _convert(self, batch: Batch, column: Column, group: Group) -> Vector:
        def refuse(index: int, what: str) -> NoReturn:
            cell = group.cells[np.array([index])]
            raise DataError(
                f'_id {id_text(batch, int(cell.rows[0]))}, field "{".".join(self.layout.path(column))}": '
                f'the column "{column.name}" ({what}) cannot hold {_short(cell)} unchanged; '
                "give it a wider type, or convert the value in a pipeline"
            )

        declared, limits = self._declared(column), column.limits
        steps: list[tuple[ColumnType, frozenset[str] | None, str]] = []
        if declared:
            steps.append((declared, ACCEPTS[declared], f"declared as {declared}"))
        accepts = ACCEPTS[limits.type] | limits.also if limits else None
        steps.append((column.type, accepts, limits.sql if limits else column.type))

        kind, type_, vector = group.kind, group.type, group.vector
        for to, accepts, what in steps:
            if (accepts and kind not in accepts) or (to == "decimal" and kind.startswith("wide")):
                refuse(0, what)
            if vector is None or (to == "json" and type_ != "json"):
                kind, type_, vector = "json", "json", to_json(group.cells)
            if to == "text" and type_ not in ("text", "json"):
                vector = values.from_list("text", _texts(type_, vector, self.target))
            elif kind == "int" and to == "float":
                vector = np.asarray(vector, np.float64)
            elif to != type_ and to in values.EXACT:
                numbers = list(map(values.EXACT[to], to_list(type_, vector)))
                if any(lost := [number is None for number in numbers]):
                    refuse(lost.index(True), what)
                vector = values.from_list(to, numbers)
            type_ = to
        assert vector is not None
        if limits and (check := limits.check()) and not all(held := list(map(check, to_list(type_, vector)))):
            refuse(held.index(False), limits.sql)
        return vector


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
