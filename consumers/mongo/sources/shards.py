"""Finds documents that share an `_id`, which a sharded collection keeps unique only within each shard."""

import struct
from collections import Counter
from dataclasses import replace

import numpy as np
from bson.raw_bson import RawBSONDocument

from tokenbus.consumers.mongo.decode.extjson import id_text
from tokenbus.consumers.mongo.decode.raw import RAW, Document
from tokenbus.consumers.mongo.decode.scan import ARRAY, Batch
from tokenbus.consumers.mongo.sources.query import Query
from tokenbus.consumers.mongo.sources.server import Source
from tokenbus.contracts.errors import DataError

ADVICE = 'give each its own _id, as in the stage {"$set": {"_id": {"id": "$_id", "shard": "$SHARD_KEY"}}}'


def _ids(batch: Batch) -> list[bytes]:
    """Each `_id` as its BSON type and bytes."""
    if not (cells := batch.fields.get(b"_id")):
        return []
    cells = cells[np.argsort(cells.rows)]
    return [bytes([code]) + value for code, value in zip(cells.codes, cells.values.tolist(), strict=True)]


def _document(elements: bytes) -> bytes:
    return struct.pack("<i", len(elements) + 5) + elements + b"\0"


def _among(batch: Batch) -> Document:
    """A condition on `_id` that the batch's documents meet. The values keep their exact types."""
    items = b"".join(b"%b%d\0%b" % (id_[:1], index, id_[1:]) for index, id_ in enumerate(_ids(batch)))
    return {"_id": RawBSONDocument(_document(b"%c$in\0%b" % (ARRAY, _document(items))), RAW)}


async def _read(source: Source, query: Query) -> Batch:
    return Batch(b"".join([raw async for raw in source.batches(query, 100_000)]))


async def shared_id(source: Source, query: Query, batch: Batch) -> str | None:
    """An `_id` of the batch that a document outside the query has too.

    If the query selects both, that is an error, whichever of them has changed since the last import.
    """
    count: list[Document] = [{"$group": {"_id": "$_id", "n": {"$sum": 1}}}, {"$match": {"n": {"$gt": 1}}}]
    shared = await _read(source, Query(pipeline=[{"$match": _among(batch)}, *count]))
    if not len(shared):
        return None
    only_ids = replace(query, limit=0, projection={"_id": 1})
    selected = await _read(source, only_ids.where(_among(shared)))
    if len(selected) > len(shared):
        ids = _ids(selected)
        [(repeated, _)] = Counter(ids).most_common(1)
        raise DataError(
            f"two documents of the sharded collection {source.name} have the _id "
            f"{id_text(selected, ids.index(repeated))}, and would be merged into one row; {ADVICE}"
        )
    return id_text(shared, 0)
