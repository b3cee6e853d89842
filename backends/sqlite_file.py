"""Tokenbus's own SQLite files, which many processes share: the ledger and the embedded bus."""

import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenbus.backends import sqlite_wal
from tokenbus.contracts.errors import OutageError, TokenbusError

_LEAST_VERSION = (3, 35)  # for RETURNING
_LOCK_WAIT = 10.0
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
_STORAGE_FAULTS = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_CORRUPT,
)


class _SharedFile(sqlite3.Connection):
    log: sqlite_wal.WriteAheadLog


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_outage(error: BaseException) -> bool:
    return _code(error) in (*_BUSY, sqlite3.SQLITE_CANTOPEN, *_STORAGE_FAULTS)


def is_storage_fault(error: BaseException) -> bool:
    return _code(error) in _STORAGE_FAULTS


def connect(path: Path, *, patient: bool = True) -> sqlite3.Connection:
    """Connect in autocommit mode, with commits that wait for the disk.

    An impatient connection leaves all waiting to `execute`.
    """
    if sqlite3.sqlite_version_info < _LEAST_VERSION:
        raise TokenbusError(
            f"this Python has SQLite {sqlite3.sqlite_version}, but the embedded bus and ledger need "
            f"{'.'.join(map(str, _LEAST_VERSION))} or later; use a Python with a newer SQLite, "
            "or Kafka with a PostgreSQL ledger"
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutageError(f"the folder {path.parent}", error.strerror or str(error)) from None
    timeout = 0.02 if patient else 0
    connection = sqlite3.connect(
        path, isolation_level=None, timeout=timeout, check_same_thread=False, factory=_SharedFile
    )
    connection.log = sqlite_wal.WriteAheadLog(path)
    execute(connection, "PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute(f"PRAGMA journal_size_limit = {sqlite_wal.SIZE_LIMIT}")
    connection.execute("PRAGMA secure_delete = FAST")  # some builds would write each freed page again
    return connection


def execute(connection: sqlite3.Connection, sql: str, values: Sequence[Any] = ()) -> sqlite3.Cursor:
    """Run a statement that takes the write lock, on a connection from `connect`.

    It waits for the lock in short steps. SQLite's own waits grow, so a busy runner would starve the rest.
    """
    assert isinstance(connection, _SharedFile)
    deadline = 0.0
    while True:
        try:
            connection.log.limit(connection)
            return connection.execute(sql, values)
        except sqlite3.OperationalError as error:
            deadline = deadline or time.monotonic() + _LOCK_WAIT
            if _code(error) not in _BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.0002)
