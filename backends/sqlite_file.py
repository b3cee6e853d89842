"""Tokenbus's own SQLite files, which many processes share: the ledger and the embedded bus."""

import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenbus.contracts.errors import OutageError

_LOCK_WAIT = 10.0
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
_STORAGE_FAULTS = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_CORRUPT,
)


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_outage(error: BaseException) -> bool:
    return _code(error) in (*_BUSY, sqlite3.SQLITE_CANTOPEN, *_STORAGE_FAULTS)


def is_storage_fault(error: BaseException) -> bool:
    return _code(error) in _STORAGE_FAULTS


def connect(path: Path, *, durable: bool, patient: bool = True) -> sqlite3.Connection:
    """In autocommit mode. An impatient connection leaves all waiting to `execute`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutageError(f"the folder {path.parent}", error.strerror or str(error)) from None
    timeout = 0.02 if patient else 0
    connection = sqlite3.connect(path, isolation_level=None, timeout=timeout, check_same_thread=False)
    execute(connection, "PRAGMA journal_mode = WAL")
    connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
    connection.execute("PRAGMA journal_size_limit = 67108864")
    connection.execute("PRAGMA secure_delete = FAST")  # some builds would write each freed page again
    return connection


def execute(connection: sqlite3.Connection, sql: str, values: Sequence[Any] = ()) -> sqlite3.Cursor:
    """Wait for the write lock in short steps. SQLite's own waits grow, so a busy runner starves the rest."""
    deadline = 0.0
    while True:
        try:
            return connection.execute(sql, values)
        except sqlite3.OperationalError as error:
            deadline = deadline or time.monotonic() + _LOCK_WAIT
            if _code(error) not in _BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.0002)
