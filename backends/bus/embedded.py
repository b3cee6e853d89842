"""The embedded bus: partitioned topics in one SQLite file, a row for each batch of records."""

import asyncio
import secrets
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

import msgspec

from tokenbus.backends import sqlite_file
from tokenbus.backends.bus.interface import (
    Bounds,
    Bus,
    Commit,
    Fetched,
    OutOfRangeError,
    Reader,
    RefusedError,
    TopicInfo,
)
from tokenbus.backends.packing import pack, unpack
from tokenbus.contracts.errors import OutageError, TokenbusError
from tokenbus.contracts.messages import Headers, Outgoing

T = TypeVar("T")

FORMAT = 1
_SCHEMA = (
    "CREATE TABLE topics (name TEXT PRIMARY KEY, identity TEXT NOT NULL)",
    """CREATE TABLE partitions (topic TEXT NOT NULL, part INTEGER NOT NULL, low INTEGER NOT NULL,
       high INTEGER NOT NULL, PRIMARY KEY (topic, part)) WITHOUT ROWID""",
    """CREATE TABLE batches (topic TEXT NOT NULL, part INTEGER NOT NULL, high INTEGER NOT NULL,
       low INTEGER NOT NULL, stamp INTEGER NOT NULL, body BLOB NOT NULL, PRIMARY KEY (topic, part, high))""",
    f"PRAGMA user_version = {FORMAT}",
)
_BATCHES = "SELECT low, stamp, body FROM batches WHERE topic = ? AND part = ? AND high > ? ORDER BY high"
_POLL_RECORDS, _POLL_BYTES = 10_000, 4 * 1024 * 1024
_WATCH_SECONDS = 0.02
_NO_GROUPS = 'start = "group:NAME" needs Kafka; on the embedded bus, set start = "earliest" or "latest"'

_decode = msgspec.msgpack.Decoder(list[Outgoing]).decode


class _Record(msgspec.Struct, gc=False):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


@contextmanager
def _writing(db: sqlite3.Connection) -> Iterator[None]:
    sqlite_file.execute(db, "BEGIN IMMEDIATE")
    with db:
        yield


def _batches(records: Iterator[Outgoing]) -> Iterator[list[Outgoing]]:
    return iter(lambda: list(islice(records, 2000)), [])


def _bounds(db: sqlite3.Connection, topic: str) -> dict[int, Bounds]:
    rows = db.execute("SELECT part, low, high FROM partitions WHERE topic = ?", (topic,))
    return {part: Bounds(low, high) for part, low, high in rows}


class EmbeddedBus(Bus):
    def __init__(self, path: Path, partitions: int) -> None:
        self._path, self._partitions = path, partitions
        self._thread = ThreadPoolExecutor(1, "tokenbus-bus")
        self._db: sqlite3.Connection | None = None
        self._watcher: asyncio.Task[None] | None = None
        self.changed = asyncio.Event()

    def _open(self) -> sqlite3.Connection:
        db = sqlite_file.connect(self._path)
        if not db.execute("PRAGMA user_version").fetchone()[0]:
            with _writing(db):
                for statement in () if db.execute("PRAGMA user_version").fetchone()[0] else _SCHEMA:
                    db.execute(statement)
        if db.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
            raise TokenbusError(f"{self._path} was written by a newer Tokenbus; upgrade this one")
        return db

    async def call(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def run() -> T:
            try:
                self._db = self._db or self._open()
                return work(self._db)
            except sqlite3.Error as error:
                if sqlite_file.is_outage(error):
                    raise OutageError("the embedded bus", str(error)) from None
                raise

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)

    async def describe(self, topic: str) -> TopicInfo | None:
        sql = (
            "SELECT identity, (SELECT count(*) FROM partitions WHERE topic = name) FROM topics WHERE name = ?"
        )
        row = await self.call(lambda db: db.execute(sql, (topic,)).fetchone())
        return TopicInfo(*row) if row else None

    async def create(self, topic: str, partitions: int | None = None) -> bool:
        def insert(db: sqlite3.Connection) -> bool:
            with _writing(db):
                new = db.execute(
                    "INSERT OR IGNORE INTO topics VALUES (?, ?)", (topic, secrets.token_hex(8))
                ).rowcount
                parts = range(partitions or self._partitions) if new else ()
                db.executemany(
                    "INSERT INTO partitions VALUES (?, ?, 0, 0)", [(topic, part) for part in parts]
                )
            return bool(new)

        return await self.call(insert)

    async def send(self, topic: str, records: Mapping[int, Iterable[Outgoing]]) -> None:
        def append(db: sqlite3.Connection) -> None:
            bodies = [
                (part, len(batch), pack(batch))
                for part, each in records.items()
                for batch in _batches(iter(each))
            ]
            with _writing(db):
                stamp = int(time.time() * 1000)
                for part, count, body in bodies:
                    grow = "UPDATE partitions SET high = high + ? WHERE topic = ? AND part = ? RETURNING high"
                    if not (grown := db.execute(grow, (count, topic, part)).fetchall()):
                        raise OutageError(f'the topic "{topic}"', f"it has no partition {part}")
                    [(high,)] = grown
                    row = (topic, part, high, high - count, stamp, body)
                    db.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?)", row)

        await self.call(append)
        self._announce()

    def _announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    async def _watch(self) -> None:
        """One cheap look at the file serves every reader of this process."""
        db, seen = None, None
        try:
            while True:
                with suppress(sqlite3.Error, OutageError):  # a reader's own next read reports it
                    db = db or sqlite_file.connect(self._path, patient=False)
                    if (version := db.execute("PRAGMA data_version").fetchone()) != seen:
                        seen = version
                        self._announce()
                await asyncio.sleep(_WATCH_SECONDS)
        finally:
            if db:
                db.close()

    async def commits(self, group: str, topic: str) -> dict[int, Commit]:
        raise RefusedError(_NO_GROUPS)

    async def has_members(self, group: str) -> bool:
        raise RefusedError(_NO_GROUPS)

    async def reader(self, topic: str, positions: Mapping[int, int], group: str | None = None) -> Reader:
        if group and not self._watcher:
            self._watcher = asyncio.create_task(self._watch())
        return _Reader(self, topic, dict(positions))

    async def bounds(self, topic: str) -> dict[int, Bounds]:
        return await self.call(lambda db: _bounds(db, topic))

    async def offsets_at(self, topic: str, milliseconds: int) -> dict[int, int]:
        sql = """SELECT part, max(low, coalesce((SELECT b.low FROM batches b WHERE b.topic = p.topic
                 AND b.part = p.part AND stamp >= ? ORDER BY b.high LIMIT 1), high))
                 FROM partitions p WHERE topic = ?"""
        return await self.call(lambda db: dict(db.execute(sql, (milliseconds, topic))))

    async def trim(self, topic: str, before: Mapping[int, int]) -> None:
        def delete(db: sqlite3.Connection, place: tuple[str, int, int]) -> int:
            with _writing(db):
                db.execute("UPDATE partitions SET low = max(low, ?3) WHERE topic = ?1 AND part = ?2", place)
                old = "SELECT rowid FROM batches WHERE topic = ? AND part = ? AND high <= ? LIMIT 200"
                return db.execute(f"DELETE FROM batches WHERE rowid IN ({old})", place).rowcount

        for part, offset in before.items():  # in steps, so that publishers get their turn
            while await self.call(lambda db: delete(db, (topic, part, offset))):  # noqa: B023
                pass

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        self._thread.shutdown()  # it takes no more work once the interpreter is exiting
        if self._db:
            self._db.close()


class _Reader(Reader):
    def __init__(self, bus: EmbeddedBus, topic: str, positions: dict[int, int]) -> None:
        self._bus, self._topic, self._positions = bus, topic, positions

    def _read(self, db: sqlite3.Connection, partitions: Collection[int]) -> dict[int, Fetched]:
        found: dict[int, Fetched] = {}
        count = size = 0
        db.execute("BEGIN")
        with db:
            bounds = _bounds(db, self._topic)
            for part, position in self._positions.items():
                if part not in partitions or count >= _POLL_RECORDS or size >= _POLL_BYTES:
                    continue
                if part not in bounds or not bounds[part].start <= position <= bounds[part].end:
                    raise OutOfRangeError(
                        f"offset {position} is no longer in partition {part} of {self._topic}"
                    )
                if position == bounds[part].end:
                    continue
                records: list[_Record] = []
                rows = db.execute(_BATCHES, (self._topic, part, position))
                for low, stamp, body in rows:
                    batch = enumerate(_decode(plain := unpack(body)), low)
                    records += [_Record(offset, stamp, *each) for offset, each in batch if offset >= position]
                    size += len(plain)
                    if count + len(records) >= _POLL_RECORDS or size >= _POLL_BYTES:
                        break
                rows.close()
                count += len(records)
                found[part] = Fetched(records, records[-1].offset + 1)
        return found

    async def poll(self, partitions: Collection[int], timeout: float) -> dict[int, Fetched]:
        deadline = asyncio.get_running_loop().time() + timeout
        while True:
            changed = self._bus.changed
            if found := await self._bus.call(lambda db: self._read(db, partitions)):
                for part, fetched in found.items():  # to the back, so that partitions take turns
                    del self._positions[part]
                    self._positions[part] = fetched.position
                return found
            try:
                async with asyncio.timeout_at(deadline):
                    await changed.wait()
            except TimeoutError:
                return {}

    async def commit(self, offsets: Mapping[int, int]) -> None:
        """No other tool reads this bus."""

    async def close(self) -> None:
        """It holds nothing."""
