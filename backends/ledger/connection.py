"""Opening the ledger, and its transactions."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, inspect, text
from sqlalchemy.exc import DBAPIError

from tokenbus.backends.sql import LedgerDatabase, connect_ledger
from tokenbus.backends.sql.database import in_parts
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import OutageError, TokenbusError

P = ParamSpec("P")
T = TypeVar("T")

REVISION = "0001"
MIGRATIONS = Path(__file__).with_name("migrations")
_ALEMBIC = threading.Lock()  # it keeps its state in module globals


class Tx:
    """SQL that both databases accept. `IN :name` takes a list, and `:now` is the ledger's time.

    Statements go straight to the driver: a fan-out takes dozens, and SQLAlchemy would triple their cost.
    """

    def __init__(self, connection: Connection, database: LedgerDatabase, now: float | None = None) -> None:
        self._connection = connection.connection
        self._database = database
        self.has_work = self.has_filled_outbox = False
        """Whether it has given a runner, or the relay, something new to do."""
        if now is not None:
            self.now = now

    @cached_property
    def now(self) -> float:
        return float(self.value(f"SELECT {self._database.clock}"))

    def all(self, sql: str, /, **values: Any) -> list[Any]:
        if "now" not in self.__dict__:  # a read spares the round trip
            sql = sql.replace(":now", self._database.clock)
        elif ":now" in sql:
            values["now"] = self.now
        return self._database.execute(self._connection, sql, values)

    def run(self, sql: str, /, **values: Any) -> None:
        self.all(sql, **values)

    def many(self, sql: str, rows: Sequence[dict[str, Any]]) -> None:
        if len(rows) > 3:
            self._database.execute_many(self._connection, sql, rows)
        else:
            for row in rows:
                self.all(sql, **row)

    def among(self, sql: str, some: Iterable[Any], /, **values: Any) -> list[Any]:
        """The rows of a query with `IN :some`, however many those are."""
        return [row for part in in_parts(list(some)) for row in self.all(sql, some=part, **values)]

    def one(self, sql: str, /, **values: Any) -> Any:
        """The first row, or None."""
        return next(iter(self.all(sql, **values)), None)

    def value(self, sql: str, /, **values: Any) -> Any:
        return next(iter(self.column(sql, **values)), None)

    def column(self, sql: str, /, **values: Any) -> list[Any]:
        return [row[0] for row in self.all(sql, **values)]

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


def _migrate(connection: Connection) -> None:
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    with _ALEMBIC:
        command.upgrade(settings, "head")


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
            self._set_up(connection)
        return str(connection.execute(query).one().value)

    def _set_up(self, connection: Connection) -> None:
        from tokenbus.backends.ledger import tables

        try:
            with self._committed(connection):
                self._database.lock(connection)  # so that workers can start at once
                self._database.prepare(connection)
                if inspect(connection).has_table("alembic_version"):
                    _migrate(connection)
                else:
                    tables.create(connection, REVISION)
        except DBAPIError as error:
            raise self._database.outage(error) or TokenbusError(
                f"the ledger cannot be set up: {error.orig}"
            ) from None

    @contextmanager
    def _committed(self, connection: Connection) -> Iterator[None]:
        """Commit the transaction that the block begins, unless the block fails."""
        try:
            yield
            Tx(connection, self._database).run("COMMIT")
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
        with self._connection() as connection, self._committed(connection):
            yield Tx(connection, self._database, self._database.lock(connection))

    @contextmanager
    def read(self) -> Iterator[Tx]:
        """Begin a transaction that takes no lock, and whose statements all see the same snapshot."""
        with self._connection() as connection, self._committed(connection):
            self._database.begin_read(connection)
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
