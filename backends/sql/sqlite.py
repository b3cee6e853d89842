"""SQLite."""

import re
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

from sqlalchemy import URL, Connection, PoolProxiedConnection, create_engine, event

from tokenbus.backends import sqlite_file
from tokenbus.backends.sql.database import PARAMETER, Database, LedgerDatabase, row_maker

_FOR_EVER = 2_000_000  # seconds; SQLite counts its wait in 32-bit milliseconds


class _Connection(sqlite3.Connection):
    """Closing it frees its locks, even while a failed handler's traceback still holds a cursor."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._cursors = WeakSet[sqlite3.Cursor]()

    def cursor(self, *args: Any) -> Any:
        self._cursors.add(cursor := super().cursor(*args))
        return cursor

    def close(self) -> None:
        while self._cursors:
            self._cursors.pop().close()
        super().close()


class Target(Database):
    def __init__(self, url: URL, what: str, session: str) -> None:
        self.what = f"{what} ({url.database})"
        options = {"isolation_level": None, "timeout": _FOR_EVER, "factory": _Connection}
        self.engine = create_engine(url.set(drivername="sqlite"), connect_args=options)
        event.listen(self.engine, "begin", self._begin)

    @staticmethod
    def _begin(connection: Connection) -> None:
        if connection.get_execution_options().get("isolation_level") == "AUTOCOMMIT":
            return
        # Only EXTRA makes a commit outlast a power cut in every journal mode. A handler may have changed
        # it since the last transaction, but cannot within one.
        connection.connection.cursor().execute("PRAGMA synchronous = EXTRA")
        # A transaction that reads first cannot wait for the write lock later: SQLite fails it at once.
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def is_outage(self, error: BaseException) -> bool:
        return sqlite_file.is_outage(error)

    def is_storage_fault(self, error: BaseException) -> bool:
        return sqlite_file.is_storage_fault(error)

    def evict(self, session: str) -> None:
        """SQLite has no sessions: its locks end with the process, which the takeover kills."""


def _spread(sql: str, values: dict[str, Any]) -> tuple[str, Any]:
    """A list becomes a parameter for each of its items."""
    if " IN :" not in sql:
        return sql, values
    flat: list[Any] = []

    def marks(match: re.Match[str]) -> str:
        items = values[match[2]] if match[1] else [values[match[2]]]
        flat.extend(items)
        return f" IN ({','.join('?' * len(items))})" if match[1] else "?"

    return PARAMETER.sub(marks, sql), flat


class LedgerHome(LedgerDatabase):
    clock = "clock()"

    def __init__(self, url: URL, namespace: str) -> None:
        self._path = Path(str(url.database))
        self._quick: sqlite3.Connection | None = None
        self.engine = create_engine(
            url.set(drivername="sqlite"),
            creator=self._connect,
            isolation_level="AUTOCOMMIT",
            pool_reset_on_return=None,
            max_overflow=-1,
        )

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite_file.connect(self._path, durable=True)
        connection.create_function("clock", 0, time.time, deterministic=True)  # once for each statement
        return connection

    def is_outage(self, error: BaseException) -> bool:
        return sqlite_file.is_outage(error)

    def is_storage_fault(self, error: BaseException) -> bool:
        return sqlite_file.is_storage_fault(error)

    def lock(self, connection: Connection) -> float:
        driver = connection.connection.driver_connection
        assert driver is not None
        sqlite_file.execute(driver, "BEGIN IMMEDIATE")
        return time.time()

    def begin_read(self, connection: Connection) -> None:
        connection.connection.cursor().execute("BEGIN")

    def execute(self, connection: PoolProxiedConnection, sql: str, values: dict[str, Any]) -> list[Any]:
        cursor = connection.cursor()
        cursor.execute(*_spread(sql, values))
        if not (rows := cursor.fetchall()):
            return []
        return list(map(row_maker(tuple([column[0] for column in cursor.description])), rows))

    def execute_many(
        self, connection: PoolProxiedConnection, sql: str, rows: Sequence[dict[str, Any]]
    ) -> None:
        connection.cursor().executemany(sql, rows)

    def advance(self, epoch: int, position: int) -> int | None:
        try:
            if self._quick is None:
                self._quick = sqlite_file.connect(self._path, durable=False, patient=False)
            update = "UPDATE slices SET pos = ?, attempt = 0, spent = 0 WHERE epoch = ?"
            if sqlite_file.execute(self._quick, update + " AND stop = 0", (position, epoch)).rowcount:
                return 0
            return 1 if sqlite_file.execute(self._quick, update, (position, epoch)).rowcount else None
        except sqlite3.Error:
            with self.watched():
                raise

    def close(self) -> None:
        if self._quick:
            self._quick.close()
            self._quick = None
        self.engine.dispose()
