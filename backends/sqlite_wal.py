"""Keeping a SQLite file's write-ahead log small.

SQLite starts its log afresh only when all of it has been copied to the file and nobody reads it. With several
busy writers that moment never comes. So once the log is too large, each writer waits for a checkpoint.
"""

import sqlite3
import time
from pathlib import Path

SIZE_LIMIT = 32 * 1024 * 1024
_LOOK_SECONDS = 0.02
_WAIT_SECONDS = 0.5
_UNKNOWN = -1  # SQLite's count of pages while another connection is checkpointing


class WriteAheadLog:
    def __init__(self, database: Path) -> None:
        self._path = Path(f"{database.resolve()}-wal")
        self._next_look = 0.0
        self._pinned_at: int | None = None
        """How many pages had been copied when a reader last outlasted the wait."""

    def limit(self, connection: sqlite3.Connection) -> None:
        """Checkpoint the log if it is too large. Call it before a write, outside any transaction."""
        if time.monotonic() < self._next_look:
            return
        if not self._is_too_large():
            self._pinned_at = None
        elif not self._is_still_pinned(connection):
            self._restart(connection)
        self._next_look = time.monotonic() + _LOOK_SECONDS

    def _is_too_large(self) -> bool:
        try:
            return self._path.stat().st_size > SIZE_LIMIT
        except OSError:
            return False

    def _is_still_pinned(self, connection: sqlite3.Connection) -> bool:
        """Whether the same long read, such as a backup, is in the way. Work must not wait for that."""
        if self._pinned_at is None:
            return False
        _, _, copied = connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        return copied in (self._pinned_at, _UNKNOWN)

    def _restart(self, connection: sqlite3.Connection) -> None:
        """Checkpoint until the next write can start the log afresh, which also shrinks its file."""
        deadline = time.monotonic() + _WAIT_SECONDS
        self._pinned_at, most_copied = None, _UNKNOWN
        while self._is_too_large():
            is_busy, _, copied = connection.execute("PRAGMA wal_checkpoint(RESTART)").fetchone()
            if not is_busy:
                return
            most_copied = max(most_copied, copied)
            if time.monotonic() > deadline:
                self._pinned_at = most_copied
                return
            time.sleep(0.001)
