"""The outbox table in a user's database: events that commit with the user's own rows.

Ids are given out before the commit, so a reader takes the rows that are there, and remembers no highest id.
It stores in the ledger, together with their events, which rows it has taken, and deletes those before it
reads again. That position goes by an id in the table itself, whatever name a project file gives the database.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from msgspec import DecodeError, msgpack
from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    bindparam,
    func,
    select,
)
from sqlalchemy.exc import DBAPIError, IntegrityError

from tokenbus.backends.sql import Database
from tokenbus.backends.stores import Stores
from tokenbus.contracts import limits
from tokenbus.contracts.errors import OutageError
from tokenbus.contracts.fanout import FanOut
from tokenbus.producers.sources.interface import Source

TABLE = Table(
    "tokenbus_outbox",
    MetaData(),
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("ledger", String(32), nullable=False),
    Column("nonce", String(32), nullable=False),  # an id comes again if the table is made anew
    Column("event", LargeBinary(2**24 - 1), nullable=False),
    Index("tokenbus_outbox_ledger", "ledger", "id"),
)
_ID_ROW = -1
"""The one row that is no event. Its nonce is the table's id."""
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1000, 4_000_000
_BUSY_SECONDS, _IDLE_SECONDS = 0.025, 0.2

Taken = list[tuple[int, str]]
"""Rows, by id and nonce."""


class OutboxTable(Source):
    def __init__(self, stores: Stores, connection: str) -> None:
        self.name, self._ledger = f"outbox {connection}", stores.ledger
        self._database: Database = stores.database(connection)
        self._exists = False

    def create(self) -> str:
        """Make the table if it is missing, and give its id."""
        query = select(TABLE.c.nonce).where(TABLE.c.id == _ID_ROW)
        with self._watched():
            self._database.create_if_missing(TABLE)
            with self._outside_a_transaction() as connection:
                while not (table_id := connection.scalar(query)):
                    row = {"id": _ID_ROW, "ledger": "", "nonce": secrets.token_hex(8), "event": b""}
                    with suppress(IntegrityError):  # another process was quicker
                        connection.execute(TABLE.insert(), row)
        self._database.engine.dispose()
        self._exists = True
        return str(table_id)

    async def run(self, on_progress: Callable[[], None]) -> None:
        try:
            while True:
                await self._hand_over(f"outbox table {await asyncio.to_thread(self.create)}", on_progress)
        finally:
            self._database.engine.dispose()

    async def _hand_over(self, position: str, on_progress: Callable[[], None]) -> None:
        """Move events to the ledger, until another worker has moved the position."""
        version, state = await self._ledger.source_position.aio(position)
        await asyncio.to_thread(self._delete, msgpack.decode(state, type=Taken) if state else [])
        on_progress()
        active = time.monotonic()
        while True:
            taken, events = await asyncio.to_thread(self._read)
            if taken:
                if not await self._ledger.advance_source.aio(
                    position, version, msgpack.encode(taken), events
                ):
                    return
                version, active = version + 1, time.monotonic()
                on_progress()
                await asyncio.to_thread(self._delete, taken)
            if len(taken) < _ROWS_AT_ONCE:
                await asyncio.sleep(_BUSY_SECONDS if time.monotonic() < active + 3 else _IDLE_SECONDS)

    async def is_drained(self) -> bool:
        if not self._exists:
            await asyncio.to_thread(self.create)
        taken, _ = await asyncio.to_thread(self._read)
        return not taken

    def _first_ids(self, connection: Connection) -> list[int]:
        sizes = select(TABLE.c.id, func.length(TABLE.c.event)).where(TABLE.c.ledger == self._ledger.id)
        rows = connection.execute(sizes.order_by(TABLE.c.id).limit(_ROWS_AT_ONCE)).all()
        return limits.first_within(rows, _BYTES_AT_ONCE)

    def _read(self) -> tuple[Taken, list[FanOut]]:
        """Read the first events. It gives none only if the table has none."""
        rows: Sequence[Any] = []
        with self._watched(), self._outside_a_transaction() as connection:
            # A hand-over may delete all the chosen rows between the two statements.
            while not rows and (chosen := self._first_ids(connection)):
                query = select(TABLE).where(TABLE.c.id.in_(chosen), TABLE.c.ledger == self._ledger.id)
                rows = connection.execute(query.order_by(TABLE.c.id)).all()
        return [(row.id, row.nonce) for row in rows], [self._decode(row.id, row.event) for row in rows]

    def _outside_a_transaction(self) -> Connection:
        """Connect without one, since on SQLite it would take the write lock."""
        return self._database.engine.connect().execution_options(isolation_level="AUTOCOMMIT")

    def _decode(self, row_id: int, event: bytes) -> FanOut:
        try:
            return msgpack.decode(event, type=FanOut)
        except DecodeError as error:
            cause = f"row {row_id} holds no event that this release can read ({error}); upgrade, or delete it"
            raise OutageError(self._what, cause) from None

    def _delete(self, taken: Taken) -> None:
        # Each by its key: MySQL may scan for a list of ids, and would wait for every open transaction.
        one = TABLE.delete().where(TABLE.c.id == bindparam("row"), TABLE.c.nonce == bindparam("its_nonce"))
        if taken:
            with self._watched(), self._database.engine.begin() as connection:
                connection.execute(one, [{"row": row_id, "its_nonce": nonce} for row_id, nonce in taken])

    @property
    def _what(self) -> str:
        return f"the table {TABLE.name} of {self._database.what}"

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Make a refusal an outage too: its events are safe where they are, and other work goes on."""
        try:
            with self._database.watched():
                yield
        except DBAPIError as error:
            raise OutageError(self._what, str(error.orig).strip().partition("\n")[0]) from None
