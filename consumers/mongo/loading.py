"""Reads one range of a collection into the staging tables of its run."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial

from tokenbus.consumers.mongo.decode.paths import Path
from tokenbus.consumers.mongo.decode.raw import unpack
from tokenbus.consumers.mongo.decode.rows import Encoder
from tokenbus.consumers.mongo.decode.scan import BATCH_BYTES, Batch, batches_in
from tokenbus.consumers.mongo.decode.shaper import Shaper
from tokenbus.consumers.mongo.schema.shaping import fingerprint, path_of
from tokenbus.consumers.mongo.sources import ranges, shards
from tokenbus.consumers.mongo.sources.changes import just_before
from tokenbus.consumers.mongo.sources.query import Query
from tokenbus.consumers.mongo.sources.server import Source
from tokenbus.consumers.mongo.targets.base import Rows, Target
from tokenbus.consumers.mongo.targets.catalog import Catalog
from tokenbus.consumers.mongo.targets.state import Loaded, Part, Plan, Position, Run
from tokenbus.consumers.mongo.task import hash_key
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.mongo import MongoImport


class Stager:
    """Encodes the documents of one table, and counts them."""

    def __init__(self, target: type[Target], run: Run, part: Part) -> None:
        self.run, self.part, self.table = run, part, run.stage(part.stage)
        self._encoder = Encoder(target, part.layout)
        self.staged = self.aside = 0

    def encode(self, batch: Batch) -> tuple[Rows, bytes]:
        """The rows that fit the staging table, and the other documents."""
        rows, misfits = self._encoder.stage(batch)
        self.staged += rows.size
        self.aside += len(batch) - rows.size
        return rows, misfits

    @property
    def loaded(self) -> Loaded:
        return Loaded(self.part.id, self.staged, self.aside, self._encoder.tally)


async def require_same_collection(source: Source, position: Position) -> None:
    """A collection that was dropped reads like one whose documents were all deleted."""
    if await source.uuid() != position.uuid:
        raise DataError(
            f'the collection "{source.name}" was dropped or replaced, so its table stays as it was; '
            "to make the table equal to what is there now, sync once with --full, or full = true"
        )


@contextmanager
def _one_behind() -> Iterator[Callable[[Callable[[], None], int], None]]:
    """Lets the database work on one batch while the next is encoded. Huge ones take turns, for memory."""
    with ThreadPoolExecutor(1) as thread:
        under_way: list[Future[None]] = []

        def hand_over(write: Callable[[], None], size: int) -> None:
            if under_way:
                under_way.pop().result()
            if size > 2 * BATCH_BYTES:
                write()
            else:
                under_way.append(thread.submit(write))

        yield hand_over
        if under_way:
            under_way.pop().result()


def _shaper(plan: Plan, settings: MongoImport) -> Shaper:
    shaping, key = plan.run.shaping, hash_key(settings)
    if shaping.hash and fingerprint(key) != shaping.fingerprint:
        raise DataError("hash_key has changed since the import began; cancel the run, and start it again")
    return Shaper(shaping, key, map(path_of, plan.children))


class RangeLoader:
    """Loads a range in the catalog's open transaction. `job` tells it from the plan's other ranges."""

    def __init__(self, config: Config, settings: MongoImport, catalog: Catalog, plan: Plan, job: str) -> None:
        self._catalog, self._plan, self._job = catalog, plan, job
        run, part, target = plan.run, plan.part, type(catalog.target)
        url, is_private = config.connection(settings.connection), bool(run.shaping.concealed)
        self._source = Source(url, plan.database, plan.collection, part.time_limit, is_private)
        self._shaper = _shaper(plan, settings)
        self._stagers: dict[Path, Stager] = {(): Stager(target, run, part)}
        for label, child in plan.children.items():
            self._stagers[path_of(label)] = Stager(target, run.child(label), child)
        self._shared_id: str | None = None

    async def load(self, token: ranges.Token, count: Callable[[int], None]) -> None:
        catalog, source, run, part = self._catalog, self._source, self._plan.run, self._plan.part
        if part.time_limit:
            await source.connect()
            source.spent = catalog.seconds(run, part.id)
        if part.position:
            source.read_after(max(await source.cluster_time(), just_before(part.position.token)))
        spent, began = source.spent, time.time()
        await self._read(token, count)
        main = self._stagers[()]
        if part.position:
            await require_same_collection(source, part.position)
        # A collection that was dropped since the plan reads like an empty one.
        elif not main.staged + main.aside and await source.kind() is None:
            raise DataError(f'the collection "{source.name}" was dropped during the import')
        for stager in self._stagers.values():
            loaded = replace(stager.loaded, shared_id=self._shared_id, reading=(began, time.time()))
            catalog.save_load(stager.run, self._job, loaded, source.spent - spent)

    async def _read(self, token: ranges.Token, count: Callable[[int], None]) -> None:
        plan, source = self._plan, self._source
        ids_within = Query(**unpack(plan.ids_within)) if plan.ids_within else None

        def write(encoded: list[tuple[Stager, int, Rows, bytes]], documents: int) -> None:
            for stager, first_misfit, rows, misfits in encoded:
                self._catalog.target.write(stager.table, rows)
                self._catalog.set_aside(stager.run, stager.part.id, self._job, first_misfit, misfits)
            count(documents)

        with _one_behind() as hand_over:
            for query in ranges.queries(Query(**unpack(plan.query)), token):
                async with aclosing(source.batches(query, plan.batch_size)) as batches:
                    async for raw in batches:
                        for batch in batches_in(raw):
                            hand_over(partial(write, self._encode(batch), len(batch)), len(raw))
                            if ids_within:
                                self._shared_id = (
                                    await shards.shared_id(source, ids_within, batch) or self._shared_id
                                )
                            del batch  # before the next, which may be as large

    def _encode(self, batch: Batch) -> list[tuple[Stager, int, Rows, bytes]]:
        """For each table: how many documents it has set aside so far, its new rows, and its new misfits."""
        tables = ((self._stagers[path], shaped) for path, shaped in self._shaper.tables(batch).items())
        return [(stager, stager.aside, *stager.encode(shaped)) for stager, shaped in tables]
