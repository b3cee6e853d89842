"""Rows in the binary format of PostgreSQL's COPY."""

from decimal import Decimal
from typing import Any

import numpy as np
from psycopg import postgres
from psycopg.adapt import PyFormat

from tokenbus.consumers.mongo.decode.spans import EVERY, Array, Spans, is_rising, starts, window
from tokenbus.consumers.mongo.decode.values import Vector, microseconds, short_decimals, to_list
from tokenbus.consumers.mongo.targets.base import Rows
from tokenbus.contracts.mongo import ColumnType

_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_YEAR_2000_MS = 946_684_800_000
_dump_decimal = postgres.adapters.get_dumper(Decimal, PyFormat.BINARY)(Decimal).dump


def _dumped(numbers: list[Decimal]) -> Spans:
    dumped: list[Any] = list(map(_dump_decimal, numbers))
    return Spans.of(dumped)


def _numerics(bits: Spans) -> Spans:
    """Decimal128s as numerics: the count of base-10000 digits, the first one's place, sign, scale, digits."""
    short, negative, digits, exponent = short_decimals(bits)
    aligned = digits * 10 ** (exponent % 4)
    head = [np.full(len(bits), 5), 4 + exponent // 4, negative * 0x4000, np.maximum(-exponent, 0)]
    words = np.stack([*head, *(aligned // 10_000**place % 10_000 for place in range(4, -1, -1))], axis=1)
    quick = Spans.even(words.astype(">i2").tobytes(), 18)
    if not len(rest := np.flatnonzero(~short)):
        return quick
    slow = _dumped(to_list("decimal", bits[rest]))
    quick.start[rest], quick.size[rest] = slow.start + len(quick.data), slow.size
    return Spans(np.concatenate([quick.data, slow.data]), quick.start, quick.size)


def _jsonb(texts: Spans) -> Spans:
    """Each JSON text behind the version byte 1. JSON has no NUL of its own."""
    data = (b"\0" + texts.joined(1)).replace(b"\0", b"\1")
    return Spans(np.frombuffer(data, np.uint8), starts(texts.size + 1), texts.size + 1)


def _wire(type_: ColumnType, vector: Vector, is_jsonb: bool) -> Array | Spans:
    if is_jsonb and isinstance(vector, Spans):
        return _jsonb(vector)
    if isinstance(vector, list):
        return _dumped(vector)
    if isinstance(vector, Spans):
        return _numerics(vector) if type_ == "decimal" else vector
    return microseconds(vector) - _YEAR_2000_MS * 1000 if type_ == "timestamp" else vector


def copy_data(rows: Rows) -> Array:
    """The rows in COPY's binary format: a count, then each value behind its length."""
    columns = [
        [
            (
                EVERY if len(where) == rows.size and is_rising(where) else where,
                _wire(type_, vector, number in rows.jsonb),
            )
            for where, vector in pieces
        ]
        for number, (type_, pieces) in enumerate(zip(rows.types, rows.columns, strict=True))
    ]
    sizes = np.full(rows.size, 2 + 4 * len(columns))
    for where, data in (piece for pieces in columns for piece in pieces):
        sizes[where] += data.size if isinstance(data, Spans) else data.itemsize
    # All ones are both the length of a NULL and the end mark.
    out = np.full(len(_HEADER) + int(sizes.sum()) + 2, 0xFF, np.uint8)
    out[: len(_HEADER)] = np.frombuffer(_HEADER, np.uint8)
    at = starts(sizes) + len(_HEADER)
    window(out, ">i2")[at] = len(columns)
    at += 2
    lengths = window(out, ">i4")
    for pieces in columns:
        for where, data in pieces:
            here = at[where]
            size = data.size if isinstance(data, Spans) else data.itemsize
            lengths[here] = size
            if isinstance(data, Spans):
                data.copy_to(out, here + 4)
            else:
                window(out, f">{data.dtype.kind}{size}")[here + 4] = data
            at[where] = here + size
        at += 4
    return out
