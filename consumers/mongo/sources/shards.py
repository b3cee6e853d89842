"""Finds documents that share an `_id`, which a sharded collection keeps unique only within each shard."""

from collections import Counter
from dataclasses import replace

from tokenbus.consumers.mongo.decode.extjson import id_text
from tokenbus.consumers.mongo.decode.raw import Document, among, ids
from tokenbus.consumers.mongo.decode.scan import Batch
from tokenbus.consumers.mongo.sources.query import Query
from tokenbus.consumers.mongo.sources.server import Source
from tokenbus.contracts.errors import DataError

ADVICE = 'give each its own _id, as in the stage {"$set": {"_id": {"id": "$_id", "shard": "$SHARD_KEY"}}}'


async def _read(source: Source, query: Query) -> Batch:
    return Batch(b"".join([raw async for raw in source.batches(query, 100_000)]))


async def shared_id(source: Source, query: Query, batch: Batch) -> str | None:
    """An `_id` of the batch that a document outside the query has too.

    If the query selects both, that is an error, whichever of them has changed since the last import.
    """
    count: list[Document] = [{"$group": {"_id": "$_id", "n": {"$sum": 1}}}, {"$match": {"n": {"$gt": 1}}}]
    shared = await _read(source, Query(pipeline=[{"$match": among(ids(batch))}, *count]))
    if not len(shared):
        return None
    only_ids = replace(query, limit=0, projection={"_id": 1})
    selected = await _read(source, only_ids.where(among(ids(shared))))
    if len(selected) > len(shared):
        keys = ids(selected)
        [(repeated, _)] = Counter(keys).most_common(1)
        raise DataError(
            f"two documents of the sharded collection {source.name} have the _id "
            f"{id_text(selected, keys.index(repeated))}, and would be merged into one row; {ADVICE}"
        )
    return id_text(shared, 0)
