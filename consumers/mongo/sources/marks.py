"""The mark of an incremental import: how far its field had come before the read began."""

from datetime import datetime
from typing import Any

import bson

from tokenbus.consumers.mongo.decode import times
from tokenbus.consumers.mongo.decode.raw import Document, pack, unpack
from tokenbus.consumers.mongo.sources.query import Query
from tokenbus.consumers.mongo.sources.server import Source

# The types that a mark may have, each with its lowest value.
_LOWEST: dict[str, Any] = {
    "date": bson.DatetimeMS(datetime.min),  # a lower one would break the tools that read MongoDB's profiler
    "number": float("-inf"),
    "timestamp": bson.Timestamp(0, 0),
    "objectId": bson.ObjectId(bytes(12)),
    "string": "",
}


async def _highest(source: Source, query: Query, field: str, type_: str) -> Any:
    typed = query.where({field: {"$type": type_, "$not": {"$type": "array"}}})
    found = Query(typed.filter, typed.pipeline, 1, {field: 1})
    value: Any
    for value in [document async for document in source.documents(found, sort={field: -1})]:
        for name in field.split("."):
            value = value.get(name) if hasattr(value, "get") else None
        return value
    return None


async def next_mark(source: Source, query: Query, field: str, old: str | None, now: int) -> str | None:
    """The field's highest value, of the old mark's type if it can be."""
    first = unpack(old)["type"] if old else "date"
    for type_ in dict.fromkeys((first, *_LOWEST)):
        if (value := await _highest(source, query, field, type_)) is None:
            continue
        if isinstance(value, str) and not value.isprintable():
            return None
        # One time in the future would hide every change until then.
        if (time := times.time_in(value)) and time.milliseconds > now:
            value = time.lowest(now)
        return pack({"type": type_, "value": value})
    return None


def since(field: str, mark: str, overlap: float, now: int) -> Document:
    """Every document but those known to be older than the mark."""
    type_, value = unpack(mark)["type"], unpack(mark)["value"]
    # Even with no overlap this goes back to the start of an ObjectId's second, in which ids have no order.
    if time := times.time_in(value) or times.likely_time_in(value, now):
        value = time.lowest(time.milliseconds - round(overlap * 1000))
    # An expression orders all types, so arrays fall outside these bounds, where a plain $lt would look
    # into them. MongoDB still uses an index on the field, unless that has held an array.
    bounds = {"$lt": _LOWEST[type_], "$gte": value}
    return {"$expr": {"$or": [{test: [f"${field}", {"$literal": edge}]} for test, edge in bounds.items()]}}
