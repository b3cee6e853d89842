"""The mark of an incremental import: how far its field had come before the read began."""

from datetime import datetime
from typing import Any

import bson

from tokenbus.consumers.mongo_import.source import Document, Query, Source, pack, unpack

_TYPES = ("date", "number", "timestamp", "objectId", "string")


async def _highest(source: Source, query: Query, field: str, type_: str) -> Any:
    typed = query.where({field: {"$type": type_, "$not": {"$type": "array"}}})
    found = Query(typed.filter, typed.pipeline, 1, {field: 1})
    value: Any
    for value in [document async for document in source.documents(found, sort={field: -1})]:
        for name in field.split("."):
            value = value.get(name) if hasattr(value, "get") else None
        return value
    return None


async def next_mark(source: Source, query: Query, field: str, old: str | None, now: datetime) -> str | None:
    """The field's highest value, of the old mark's type if it can be."""
    first = unpack(old)["type"] if old else _TYPES[0]
    for type_ in dict.fromkeys((first, *_TYPES)):
        if (value := await _highest(source, query, field, type_)) is None:
            continue
        if isinstance(value, str) and not value.isprintable():
            return None
        if type_ == "date":  # one date in the future would hide every change until then
            value = min(value, bson.DatetimeMS(now))
        return pack({"type": type_, "value": value})
    return None


def since(field: str, mark: str, overlap: float) -> Document:
    """Every document but those known to be older than the mark."""
    value = unpack(mark)["value"]
    if isinstance(value, bson.DatetimeMS):
        value = bson.DatetimeMS(max(int(value) - round(overlap * 1000), -(2**63)))
    # The second finds an array with old and new values. Asking for all arrays would defeat the index.
    return {"$or": [{field: {"$not": {"$lt": value}}}, {field: {"$gte": value}}]}
