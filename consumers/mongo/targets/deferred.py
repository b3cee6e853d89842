"""Stages a range in DuckDB. It is read and encoded first, so that the file is held only for a moment."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import IO, Any

from tokenbus.backends.sql.database import Server
from tokenbus.consumers.mongo.decode.spool import Spool
from tokenbus.consumers.mongo.targets.arrow import pa, record_batch
from tokenbus.consumers.mongo.targets.base import Rows, Table
from tokenbus.consumers.mongo.targets.catalog import Catalog, locked
from tokenbus.consumers.mongo.targets.duckdb import DuckDB
from tokenbus.consumers.mongo.targets.state import Loaded, Run


class DeferredStaging(ExitStack):
    """Stands in for the catalog while a range is loaded, and keeps all in temporary files until `commit`."""

    target_type = DuckDB

    def __init__(self, database: Server) -> None:
        super().__init__()
        self._database, self._folder = database, Path(str(database.engine.url.database)).parent
        self._rows: dict[Table, tuple[IO[bytes], Any]] = {}
        self._misfits = self.enter_context(closing(Spool()))
        self._asides: list[tuple[Run, str, str, int]] = []
        self._loads: list[Callable[[Catalog], None]] = []

    def write(self, table: Table, rows: Rows) -> None:
        if rows.size:
            batch: Any = record_batch(rows)
            if table not in self._rows:
                file = self.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
                self._rows[table] = file, pa.ipc.new_stream(file, batch.schema)
            self._rows[table][1].write_batch(batch)

    def set_aside(self, run: Run, part: str, job: str, number: int, documents: bytes) -> None:
        if documents:
            self._misfits.add(documents)
            self._asides.append((run, part, job, number))

    def save_load(self, run: Run, job: str, loaded: Loaded, seconds: float) -> None:
        self._loads.append(partial(Catalog.save_load, run=run, job=job, loaded=loaded, seconds=seconds))

    def commit(self, run: Run, part: str, job: str) -> None:
        """Put it all in the database, unless an earlier attempt of the job has done so."""
        with locked(self._database) as catalog:
            if catalog.has_load(run, part, job):
                return
            assert isinstance(catalog.target, DuckDB)
            for table, (file, writer) in self._rows.items():
                writer.close()
                file.seek(0)
                catalog.target.insert_arrow(table, pa.ipc.open_stream(file))
            for aside, documents in zip(self._asides, self._misfits, strict=True):
                catalog.set_aside(*aside, documents)
            for save in self._loads:
                save(catalog)
