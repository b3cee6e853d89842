"""The import's three handlers: `plan` cuts it into ranges, `load` stages one, and `finish` publishes all."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from sqlalchemy.exc import DBAPIError

from tokenbus.backends.sql import Database
from tokenbus.consumers import tuning
from tokenbus.consumers.mongo import planning
from tokenbus.consumers.mongo.decode.raw import pack, unpack
from tokenbus.consumers.mongo.decode.rows import Encoder
from tokenbus.consumers.mongo.decode.scan import Batch, slices
from tokenbus.consumers.mongo.schema.columns import Schema
from tokenbus.consumers.mongo.sources import ranges, shards
from tokenbus.consumers.mongo.sources.query import Query, could_become, variables
from tokenbus.consumers.mongo.sources.server import Source
from tokenbus.consumers.mongo.summary import unpublished
from tokenbus.consumers.mongo.targets import target_for
from tokenbus.consumers.mongo.targets.base import Rows, Table
from tokenbus.consumers.mongo.targets.catalog import Catalog, Loaded, Part, Run, digest
from tokenbus.consumers.mongo.targets.publish import NEWER, Publisher
from tokenbus.consumers.mongo.targets.row_security import NEEDS, require_all_rows
from tokenbus.contracts.errors import DataError, UsageError
from tokenbus.contracts.import_summaries import add_summary
from tokenbus.contracts.mongo import MongoImport
from tokenbus.contracts.variables import PREFIX, called, handed_on, lookup

if TYPE_CHECKING:
    from tokenbus.consumers.job import Job

_PLAN = "import_plan"
_PER = "import_per"  # the variables that set apart the several ends of an earlier import in this chain


@dataclass(frozen=True)
class Plan:
    """What `plan` hands on. A begun import keeps it, whatever becomes of the project file."""

    run: Run
    part: Part
    database: str
    collection: str
    query: str
    batch_size: int
    per: list[str]  # under a fan-out, the variables in the table's name
    ids_within: str | None = None  # the query without its mark, if no two of its documents may share an `_id`


@contextmanager
def _refusals(database: Database) -> Iterator[None]:
    """Tell the database's refusals in its own words, without the statement or a traceback."""
    driver_error: type[Exception] = database.engine.dialect.loaded_dbapi.Error
    try:
        yield
    except (DBAPIError, driver_error) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        text = " ".join(str(cause).split())[:500]
        raise database.outage(error) or DataError(f"the target database refused the import: {text}") from None


@contextmanager
def connected(database: Database) -> Iterator[Catalog]:
    with _refusals(database), database.engine.connect() as db:
        yield Catalog(target_for(db.dialect.name)(db))


def _settings(job: "Job") -> MongoImport:
    assert job.step.profile.mongo_import is not None
    return job.step.profile.mongo_import


def _received(job: "Job") -> Plan:
    return msgspec.json.decode(job.vars[called(_PLAN)], type=Plan)


def _fingerprints(job: "Job") -> dict[str, str]:
    values = msgspec.to_builtins(handed_on(job.vars), enc_hook=lambda tokens: "a token list")
    return {name: digest(value) for name, value in values.items()}


def _table_variables(job: "Job") -> list[str]:
    """An import with a table for each token runs its routes for each, and those are not one fan-out."""
    settings = _settings(job)
    mine = [name.removeprefix(PREFIX) for name in variables(settings.table or settings.collection)]
    if settings.mode == "replace" and (lacking := set(job.vars.get(called(_PER), ())).difference(mine)):
        raise UsageError(
            f'this import follows one that ends once for each "{min(lacking)}", so each would replace the '
            "rows of the last; call both imports from the fan-out, or this one from its on_complete"
        )
    return mine if job.step.nested else []


async def plan(job: "Job") -> None:
    tuning.keep_heap()
    step, settings, variable = job.step, _settings(job), partial(lookup, job.vars)
    query, per = planning.read_query(settings, variable), _table_variables(job)
    source, names = planning.source(step.config, settings, variable), planning.table_name(settings, variable)
    with connected(step.database) as catalog:
        target = catalog.target
        with target.locked("catalog"):
            table = planning.locate(target, *names)
            catalog.create()
            catalog.sweep(step.ledger_id, step.is_open)
            history = planning.history(catalog, table)
            require_all_rows(target, table, NEEDS[settings.mode])
    found = await planning.survey(settings, source, query, type(target), history)

    with connected(step.database) as catalog, catalog.target.locked(digest(table)):
        target = catalog.target
        layout = planning.lay_out(
            settings, found, Schema(target, table, catalog.history(table).columns), target
        )
        id_ = digest(step.ledger_id, step.root, target.canonical(table))
        mine = _fingerprints(job)
        run = catalog.run(id_) or Run(id_, table, step.root, step.ledger_id, step.began, settings.mode, mine)
        run.shared = dict(run.shared.items() & mine.items())
        if run.mode != settings.mode:
            raise UsageError(
                f'imports that fill "{table.name}" together need one mode, '
                f'not "{run.mode}" and "{settings.mode}"'
            )
        part = Part(
            id=digest(job.id),
            layout=layout,
            planned=time.time(),
            ranges=len(found.tokens),
            source=digest(source.server, source.name),
            missing=found.missing,
            unique=found.unique,
            query=found.id,
            mark=found.mark,
            partial=found.partial,
            time_limit=settings.time_limit,
            selection=digest(source.name, pack({"filter": query.filter, "pipeline": query.pipeline})),
        )
        catalog.save_run(run)  # before the tables, so that a sweep finds them after any crash
        catalog.save_part(run, part, source.spent)
        target.ensure_schema(table.schema)
        target.create(run.stage(part.stage), layout.columns)
        if run.mode == "upsert":
            target.create_digests(run.stage(NEWER))

    for warning in planning.warnings(settings, source, found):
        step.warn(warning)
    place = source.database.name, source.collection.name
    ids_within = pack(vars(query)) if found.checks_ids else None
    handed = Plan(run, part, *place, pack(vars(found.query)), found.batch_size, per, ids_within)
    job.vars.update({"ranges": found.tokens, "closing_key": ".".join(target.canonical(table))})
    job.vars[_PLAN] = msgspec.json.encode(handed).decode()


@contextmanager
def _one_behind() -> Iterator[Callable[[Callable[[], None], int], None]]:
    """Lets the database work on one batch while the next is encoded. Huge ones take turns, for memory."""
    with ThreadPoolExecutor(1) as thread:
        under_way: list[Future[None]] = []

        def hand_over(write: Callable[[], None], size: int) -> None:
            if under_way:
                under_way.pop().result()
            if size > 2 * planning.BATCH_BYTES:
                write()
            else:
                under_way.append(thread.submit(write))

        yield hand_over
        if under_way:
            under_way.pop().result()


async def load(job: "Job") -> None:
    tuning.keep_heap()
    step, handed = job.step, _received(job)
    run, part = handed.run, handed.part
    source = Source(
        step.config.connection(_settings(job).connection), handed.database, handed.collection, part.time_limit
    )
    with _refusals(step.database):
        catalog = Catalog(target_for(job.db.dialect.name)(job.db))
        if part.time_limit:
            await source.connect()
            source.spent = catalog.seconds(run, part.id)
        before, stage = source.spent, run.stage(part.stage)
        encoder = Encoder(type(catalog.target), part.layout)
        staged = aside = 0
        began, shared_id = time.time(), None
        ids_within = Query(**unpack(handed.ids_within)) if handed.ids_within else None

        def write(rows: Rows, misfits: bytes, first_misfit: int, count: int) -> None:
            catalog.target.write(stage, rows)
            catalog.set_aside(run, part.id, job.id, first_misfit, misfits)
            step.count(count)

        with _one_behind() as hand_over:
            for query in ranges.queries(Query(**unpack(handed.query)), job.token):
                async with aclosing(source.batches(query, handed.batch_size)) as batches:
                    async for raw in batches:
                        for batch in map(Batch, slices(raw, planning.BATCH_BYTES)):
                            rows, misfits = encoder.stage(batch)
                            hand_over(partial(write, rows, misfits, aside, len(batch)), len(raw))
                            staged, aside = staged + rows.size, aside + len(batch) - rows.size
                            if ids_within:
                                shared_id = await shards.shared_id(source, ids_within, batch) or shared_id
                            del batch, rows, misfits  # before the next, which may be as large
        # A collection that was dropped since the plan reads like an empty one.
        if not staged + aside and await source.kind() is None:
            raise DataError(f'the collection "{source.name}" was dropped during the import')
        loaded = Loaded(part.id, staged, aside, encoder.tally, shared_id, (began, time.time()))
        catalog.save_load(run, job.id, loaded, source.spent - before)


def abandon(database: Database, ledger: str) -> None:
    """Remove all that the runs of a ledger have staged, since that ledger is about to be deleted."""
    with connected(database) as catalog, catalog.target.locked("catalog"):
        if catalog.exists():
            catalog.sweep(ledger, lambda _: False)


def _could_have_filled(job: "Job", table: Table) -> bool:
    """Whether a skipped job would have led to an import into this table.

    A skipped load needs no guess: its range is missing from the run's records.
    """
    config, mine = job.step.config, _settings(job)
    skipped = [name for name in job.step.skipped if not name.endswith((".load", ".finish"))]
    for name in config.reach(skipped):
        other = config.steps[name].mongo_import if name in config.steps else None
        if other and config.connections[other.target] == config.connections[mine.target]:
            template = other.table or other.collection
            if could_become(template, table.name) or could_become(template, ".".join(table)):
                return True
    return False


def finish(job: "Job") -> None:
    """It commits by itself, with its own record of having done so, since MySQL's DDL would end `job.db`."""
    step, handed = job.step, _received(job)
    with connected(step.database) as catalog:
        target, table = catalog.target, handed.run.table
        with target.locked(digest(table)):
            if (run := catalog.run(handed.run.id)) is None:
                raise DataError(
                    f'the staged rows for "{table.name}" are gone; cancel the run, and start it again'
                )
            if run.summary is None or (run.renaming and target.tables(table.schema, run.renaming)):
                publisher = Publisher(catalog, run)
                if run.summary:  # MySQL recorded the end, but did not get to rename the table
                    publisher.end(None)
                if step.cancelled:
                    publisher.end(unpublished(run, "the run was cancelled"))
                elif _could_have_filled(job, table):
                    publisher.end(unpublished(run, "a part of the import was skipped"))
                else:
                    publisher.publish()
        with target.locked(digest(table)):
            catalog.clear(run)
    assert run.summary is not None
    summary: dict[str, Any] = dict(run.summary)
    for warning in summary.pop("warnings"):
        step.warn(warning)
    step.summary(summary)
    step.routes = summary["published"]
    for name in job.vars.keys() - run.shared.keys():  # the first part's token does not stand for them all
        del job.vars[name]
    if handed.per:
        job.vars[called(_PER)] = [*job.vars.get(called(_PER), ()), *handed.per]
    job.vars.update(
        {name: value for name, value in summary.items() if name != "text"}, summary=summary["text"]
    )
    own = {name: value for name, value in job.vars.items() if not name.startswith(PREFIX)}
    step.results = add_summary(step.earlier_results, handed_on(own))
