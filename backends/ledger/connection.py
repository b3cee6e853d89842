"""Opening the ledger, and its transactions."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, CursorResult, TextClause, bindparam, text
from sqlalchemy.exc import DBAPIError

from tokenbus.backends.sql import LedgerDatabase, connect_ledger
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import OutageError, TokenbusError

P = ParamSpec("P")
T = TypeVar("T")

REVISION = "0001"
MIGRATIONS = Path(__file__).with_name("migrations")


@lru_cache(maxsize=512)
def _statement(sql: str) -> TextClause:
    lists = {part.split()[0].rstrip("),") for part in sql.split(" IN :")[1:]}
    return text(sql).bindparams(*(bindparam(name, expanding=True) for name in lists))


class Tx:
    """SQL that both databases accept. `IN :name` takes a list, and `:now` is the ledger's time."""

    def __init__(self, connection: Connection, database: LedgerDatabase, now: float | None = None) -> None:
        self._connection, self._database = connection, database
        if now is not None:
            self.now = now

    @cached_property
    def now(self) -> float:
        return float(self._connection.exec_driver_sql(f"SELECT {self._database.clock}").scalar_one())

    def _execute(self, sql: str, values: dict[str, Any]) -> CursorResult[Any]:
        if ":now" in sql:
            values["now"] = self.now
        return self._connection.execute(_statement(sql), values)

    def run(self, sql: str, /, **values: Any) -> int:
        return self._execute(sql, values).rowcount

    def many(self, sql: str, rows: Sequence[dict[str, Any]]) -> None:
        if rows:
            self._connection.execute(_statement(sql), rows)

    def all(self, sql: str, /, **values: Any) -> Sequence[Any]:
        return self._execute(sql, values).all()

    def one(self, sql: str, /, **values: Any) -> Any:
        """The first row, or None."""
        return self._execute(sql, values).first()

    def value(self, sql: str, /, **values: Any) -> Any:
        return self._execute(sql, values).scalar()

    def column(self, sql: str, /, **values: Any) -> list[Any]:
        return list(self._execute(sql, values).scalars())

    def insert(self, table: str, *rows: dict[str, Any], conflict: str = "") -> None:
        if rows:
            names = list(rows[0])
            self.many(
                f"INSERT INTO {table} ({', '.join(names)}) VALUES (:{', :'.join(names)}) {conflict}", rows
            )

    def update(self, table: str, id: int | str, /, **changes: Any) -> None:
        self.run(
            f"UPDATE {table} SET {', '.join(f'{n} = :{n}' for n in changes)} WHERE id = :id", id=id, **changes
        )


class Ledger:
    """It connects, and brings its tables up to date, at first use."""

    def __init__(self, config: Config) -> None:
        self._database = connect_ledger(config.ledger_url, config.prefix.removesuffix("."))
        self.advance = self._database.advance
        self._opening = threading.Lock()
        self._id = ""

    @property
    def id(self) -> str:
        if not self._id:
            with self._opening, self._database.watched(), self._database.engine.connect() as connection:
                self._id = self._open(connection)
        return self._id

    def _open(self, connection: Connection) -> str:
        query = text("SELECT value, version_num FROM meta, alembic_version WHERE name = 'id'")
        try:
            found = connection.execute(query).first()
        except DBAPIError as error:
            if self._database.outage(error):
                raise
            found = None  # no tables yet
        if found and found.version_num > REVISION:
            raise TokenbusError("the ledger was written by a newer Tokenbus; upgrade this one")
        if not found or found.version_num != REVISION:
            self._migrate(connection)
        return str(connection.execute(query).one().value)

    def _migrate(self, connection: Connection) -> None:
        from alembic import command, config

        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        try:
            with self._locked(connection):  # so that workers can start at once
                self._database.prepare(connection)
                command.upgrade(settings, "head")
        except DBAPIError as error:
            raise self._database.outage(error) or TokenbusError(
                f"the ledger cannot be set up: {error.orig}"
            ) from None

    @contextmanager
    def _locked(self, connection: Connection) -> Iterator[float]:
        try:
            yield self._database.lock(connection)
            connection.exec_driver_sql("COMMIT")
        except BaseException:
            connection.invalidate()  # which rolls back, whatever state it is in
            raise

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        assert self.id
        try:
            with self._database.watched(), self._database.engine.connect() as connection:
                yield connection
        except OutageError:
            self._database.engine.dispose()  # the other pooled connections are as dead as this one
            raise

    @contextmanager
    def write(self) -> Iterator[Tx]:
        """The only structural transaction while it lasts, and on disk when it ends."""
        with self._connection() as connection, self._locked(connection) as now:
            yield Tx(connection, self._database, now)

    @contextmanager
    def read(self) -> Iterator[Tx]:
        """Statements that take no lock, each on its own."""
        with self._connection() as connection:
            yield Tx(connection, self._database)

    async def writing(self, work: Callable[Concatenate[Tx, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        def run() -> T:
            with self.write() as tx:
                return work(tx, *args, **kwargs)

        return await asyncio.to_thread(run)

    async def reading(self, work: Callable[Concatenate[Tx, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        def run() -> T:
            with self.read() as tx:
                return work(tx, *args, **kwargs)

        return await asyncio.to_thread(run)

    def close(self) -> None:
        self._database.close()
