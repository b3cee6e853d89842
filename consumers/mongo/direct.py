"""What an import with no project file does outside its jobs: looking at its source, and cleaning up."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from tokenbus.consumers.mongo import runs
from tokenbus.consumers.mongo.copies.collection import MongoDatabase
from tokenbus.consumers.mongo.dumps.reader import DumpReader
from tokenbus.consumers.mongo.folders import Folder
from tokenbus.consumers.mongo.preview import preview, preview_copy
from tokenbus.consumers.mongo.reading import Dump, Reading
from tokenbus.consumers.mongo.sources import server
from tokenbus.consumers.mongo.sources.query import Lookup
from tokenbus.consumers.mongo.task import Task, open_database, parquet_stage
from tokenbus.consumers.mongo.verifying import verify
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import UsageError
from tokenbus.contracts.mongo import MongoImport
from tokenbus.producers.files.streams import shared

_WHAT = 'the connection "target"'


@contextmanager
def _source_opened(reading: Reading) -> Iterator[None]:
    with tempfile.TemporaryFile() as unpacked:
        if reading.settings.source:
            limit = next(iter(reading.config.steps.values())).unpack_limit
            with reading.new_index(lambda: nullcontext(unpacked), tempfile.TemporaryFile, limit) as index:
                index.add_path(reading.dump_path)
            unpacked.flush()
            reading.dump = Dump(index, DumpReader(lambda: shared(unpacked)))
        try:
            yield
        finally:
            server.disconnect()


@contextmanager
def _task_that_only_reads(config: Config, settings: MongoImport, variable: Lookup) -> Iterator[Task]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if config.target_kind(settings) == "parquet":
            database = parquet_stage(config, folder)
        else:
            database = open_database(config.connection(settings.target), _WHAT, only_reads=True)
            name, file = database.engine.name, Path(str(database.engine.url.database))
            if name in ("sqlite", "duckdb") and not file.exists():  # opening the file would create it
                database = open_database(f"{name}:///{folder}/empty.db", _WHAT)
        stack.callback(database.engine.dispose)
        task = Task(config, settings, variable, database)
        with _source_opened(task):
            yield task


async def dry_run(config: Config, settings: MongoImport, variable: Lookup) -> dict[str, Any]:
    if config.target_kind(settings) in ("bson", "mongodb"):
        with _source_opened(reading := Reading(config, settings, variable)):
            return await preview_copy(reading)
    with _task_that_only_reads(config, settings, variable) as task:
        return await preview(task)


async def compare(config: Config, settings: MongoImport, variable: Lookup) -> dict[str, Any]:
    if config.target_kind(settings) not in ("sql", "duckdb"):
        raise UsageError("verify compares a table with its source, and this target is no SQL database")
    with _task_that_only_reads(config, settings, variable) as task:
        return await verify(task)


async def abandon(config: Config, settings: MongoImport, variable: Lookup, ledger: str) -> None:
    """Remove all that the runs of a ledger have staged, since nothing will resume them."""
    url, kind = config.connection(settings.target), config.target_kind(settings)
    if kind in ("parquet", "bson"):
        await Folder.around(Reading(config, settings, variable)).sweep(ledger, lambda _: False)
    elif kind == "mongodb":
        try:
            await MongoDatabase(url).sweep(ledger, lambda _: False)
        finally:
            server.disconnect()
    else:
        database = open_database(url, _WHAT)
        try:
            runs.abandon(database, ledger)
        finally:
            database.engine.dispose()
