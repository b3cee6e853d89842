"""Sorts a field's values by kind, and marks those that the database cannot hold."""

import re
from dataclasses import dataclass, replace

import numpy as np

from tokenbus.consumers.mongo.decode import scan, values
from tokenbus.consumers.mongo.decode.extjson import to_json
from tokenbus.consumers.mongo.decode.scan import Cells
from tokenbus.consumers.mongo.decode.spans import Array, Spans
from tokenbus.consumers.mongo.decode.values import NATURAL, Vector, take, to_list
from tokenbus.consumers.mongo.targets.base import Target
from tokenbus.contracts.mongo import ColumnType


@dataclass(frozen=True, slots=True)
class Group:
    """The values of one kind in one field."""

    kind: str
    cells: Cells
    type: ColumnType
    vector: Vector | None  # None for JSON, which is spelled only when needed
    holdable: bool = True

    def __getitem__(self, which: Array) -> "Group":
        return replace(
            self, cells=self.cells[which], vector=None if self.vector is None else take(self.vector, which)
        )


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
    if group.type == "float":
        wide |= np.isnan(np.asarray(group.vector))
    return _split(group, wide, f"wide {group.kind}")


def groups_of(code: int, cells: Cells, target: type[Target]) -> list[Group]:
    """The groups of cells that have one BSON type."""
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


def as_key(group: Group) -> list[Group]:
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


def as_jsonb(group: Group) -> list[Group]:
    """Part from a group the JSON values that `jsonb` cannot hold."""
    if group.kind != "json":
        return [group]
    texts = to_json(group.cells)
    has_nul = re.compile(values.JSON_NUL.encode()).search
    refused = [b"\\u0000" in text and bool(has_nul(text)) for text in texts.tolist()]
    return _split(replace(group, vector=texts), np.array(refused))
