"""Decides what an import reads, and into which columns. Nothing here writes."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from tokenbus.consumers.mongo.decode.raw import pack
from tokenbus.consumers.mongo.decode.rows import LATE, UNHOLDABLE, Encoder, Tally, labels
from tokenbus.consumers.mongo.decode.scan import Batch, slices
from tokenbus.consumers.mongo.decode.values import family, type_for
from tokenbus.consumers.mongo.schema.columns import EXTRA, KEY_TYPE, Column, Declared, Layout, Schema
from tokenbus.consumers.mongo.sources import marks, ranges
from tokenbus.consumers.mongo.sources.query import Lookup, Query, fill, parse
from tokenbus.consumers.mongo.sources.server import Source
from tokenbus.consumers.mongo.targets.base import Table, Target
from tokenbus.consumers.mongo.targets.catalog import Catalog, History, digest
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import UsageError
from tokenbus.contracts.mongo import ColumnType, MongoImport

BATCH_BYTES = 2 << 20
_MAX_LABELS = 2000  # more than any table has room for


def declared_columns(settings: MongoImport) -> dict[str, Declared]:
    declared = {
        name: Declared(tuple(column.field.split(".")) if column.field else (name,), column.type)
        for name, column in settings.declared.items()
    }
    if kept := {EXTRA, KEY_TYPE}.intersection(declared):
        raise UsageError(
            f'the column name "{kept.pop()}" is Tokenbus\'s own; choose another, and set its field'
        )
    if declared and settings.mode == "upsert" and all(rule.path != ("_id",) for rule in declared.values()):
        if "_id" in declared:
            raise UsageError('an upsert matches on the field "_id", so declare a column that reads it')
        return {"_id": Declared(("_id",), None), **declared}
    return declared


def read_query(settings: MongoImport, lookup: Lookup) -> Query:
    fields = {rule.path[0] for rule in declared_columns(settings).values()}
    plain = fields and not any(re.search(r"^\$|[.\0]|^$", name) for name in fields)
    projection = dict.fromkeys(sorted(fields), 1) if plain else None
    if isinstance(parsed := parse(settings, lookup), list):
        return Query({}, list(parsed), settings.limit, projection)
    return Query(parsed, None, settings.limit, projection)


def source(config: Config, settings: MongoImport, lookup: Lookup) -> Source:
    database = fill(settings.database, lookup) if settings.database else None
    url = config.connection(settings.connection)
    return Source(url, database, fill(settings.collection, lookup), settings.time_limit)


def table_name(settings: MongoImport, lookup: Lookup) -> tuple[str | None, str]:
    """The schema and the table. Only a dot that the user wrote parts them, not one in a variable."""
    if settings.table is None:
        return None, fill(settings.collection, lookup)
    *schema, name = (fill(part, lookup) for part in re.split(r"\.(?![\w.]*\})", settings.table, maxsplit=1))
    return schema[0] if schema else None, name


def locate(target: Target, schema: str | None, name: str) -> Table:
    for part in (name,) if schema is None else (schema, name):
        if not part or "\0" in part or target.shorten(part) != part:
            raise UsageError(f'the database would refuse or shorten the name "{part}"; set another table')
    if re.match("tokenbus_(stage_|imports$|receipts$)", name.lower()):
        raise UsageError(f'the table name "{name}" is Tokenbus\'s own; set another table')
    return target.locate(schema, name)


def history(catalog: Catalog, table: Table) -> History:
    """Without marks if the table is new or emptied, so that it is read in full."""
    exists, known = catalog.target.describe(table) is not None, catalog.history(table)
    if known.marks and not (exists and catalog.target.has_rows(table)):
        known.marks = {}
    return known


@dataclass
class Survey:
    """What MongoDB has told about an import."""

    query: Query
    id: str  # of the query, apart from its mark
    missing: bool = False
    nearest: str = ""  # the end of the warning about a missing collection
    unique: bool = True
    checks_ids: bool = False  # each `_id` that is read must be looked for on the other shards
    partial: bool = False
    mark: str | None = None
    whole: str | None = None  # why it is not cut
    tokens: list[ranges.Token] = field(default_factory=list)
    estimate: int | None = None
    labels: dict[str, None] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    most_fields: int = 0  # in one document
    batch_size: int = 1000


async def survey(
    settings: MongoImport, source: Source, query: Query, target: type[Target], history: History
) -> Survey:
    now = await source.connect()
    declared = declared_columns(settings)
    found = Survey(
        query, digest(source.server, source.name, pack(vars(query)), settings.incremental, declared)
    )
    if (kind := await source.kind()) is None:
        found.missing, found.nearest = True, await source.nearest_name()
        return found
    found.unique = kind == "collection" and all("$match" in stage for stage in query.pipeline or ())
    if settings.incremental:
        old = history.marks.get(found.id)
        found.mark = await marks.next_mark(source, query, settings.incremental, old, now)
        if old:
            found.partial = True
            query = found.query = query.where(marks.since(settings.incremental, old, settings.overlap, now))
    if kind == "collection" and await source.may_repeat_ids():
        # An import that reads the whole collection meets both documents by itself.
        reads_a_part = bool(query.filter or query.pipeline or query.limit)
        found.checks_ids = reads_a_part and settings.mode == "upsert"
        found.unique &= found.checks_ids
    await _sample(found, source, min(settings.sample, query.limit or settings.sample), target, declared)
    if whole := ranges.why_whole(query, kind):
        found.whole, found.tokens = whole, [[None, None]]
    else:
        found.tokens, found.estimate = await ranges.cut(source, query, settings.chunk_rows)
    return found


async def _sample(
    found: Survey, source: Source, size: int, target: type[Target], declared: dict[str, Declared]
) -> None:
    documents = octets = 0
    async with aclosing(source.batches(replace(found.query, limit=size), 5000)) as batches:
        async for raw in batches:
            for batch in map(Batch, slices(raw, BATCH_BYTES)):
                names = list(declared) or labels(batch)[:_MAX_LABELS]
                names = [name for name in names if name in found.labels or len(found.labels) < _MAX_LABELS]
                found.labels.update(dict.fromkeys(names))
                encoder = Encoder(target, Layout(tuple(Column(name, name) for name in names), declared))
                encoder.survey(batch)
                found.tally.merge(encoder.tally)
                found.most_fields = max(found.most_fields, batch.most_fields())
                documents += len(batch)
            octets += len(raw)
    if documents:
        found.batch_size = min(max(BATCH_BYTES * documents // octets, 2), 20_000)


def warnings(settings: MongoImport, source: Source, found: Survey) -> list[str]:
    texts = []
    if found.query.pipeline is not None and settings.filter:
        texts.append("the filter is not used, since there is a pipeline; make it the first $match stage")
    if found.missing:
        texts.append(f'the collection "{source.name}" does not exist, so it gives no rows{found.nearest}')
    elif settings.incremental and found.labels and not found.mark:
        texts.append(
            f'"{settings.incremental}" gives no mark, so every import reads all; is that the field\'s name?'
        )
    return texts


def lay_out(settings: MongoImport, found: Survey, schema: Schema, target: Target) -> Layout:
    declared = declared_columns(settings)
    if found.most_fields > target.max_filled_columns:
        schema.expect_filled_rows()
    kinds = found.tally.kinds

    def expected(labels: Iterable[str]) -> dict[str, ColumnType]:
        return {label: type_for(kinds.get(label, frozenset())) for label in labels}

    if declared:
        schema.add(expected(declared), needed=True)
    else:
        if "_id" in found.labels or settings.mode == "upsert":
            schema.add(expected(["_id"]), needed=True)
        schema.add(expected(found.labels))
        if not schema.columns:
            schema.add(expected(["_id"]), needed=True)
    schema.hold(kinds, declared)
    layout = schema.layout(declared)
    if layout.key is None:
        return layout
    families: Counter[Any] = Counter()
    for kind, (count, _) in found.tally.counts.get(layout.key.label, {}).items():
        if kind not in (LATE, UNHOLDABLE):
            families[family(kind)] += count
    return replace(layout, key_family=max(sorted(families), key=families.__getitem__, default=None))
