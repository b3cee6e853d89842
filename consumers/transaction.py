"""`job.db`: a transaction that commits with its job's receipt, and so takes effect exactly once."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from sqlalchemy import Connection, PoolProxiedConnection, event, inspect, select
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import DBAPIError

from tokenbus.backends.sql.database import RECEIPTS, Database, Receipt, in_parts
from tokenbus.consumers.job_connection import JobConnection
from tokenbus.contracts.errors import OutageError, TokenbusError, UsageError


class Transaction:
    def __init__(self, database: Database, off_the_clock: Callable[[], AbstractContextManager[None]]) -> None:
        self.database, self._off_the_clock = database, off_the_clock
        self._pooled: PoolProxiedConnection | None = None
        self._connection: JobConnection | None = None
        self._has_table = False
        self._raised: BaseException | None = None
        event.listen(database.engine, "handle_error", self._remember)

    def _remember(self, context: ExceptionContext) -> None:
        self._raised = context.sqlalchemy_exception

    def begin(self) -> JobConnection:
        connection = self._connection
        if connection is None or not connection.in_transaction():
            if connection is not None and connection.closed:
                raise UsageError("job.db was closed, which undid what the handler wrote; leave it open")
            with self.database.watched(), self._off_the_clock():  # SQLite waits for its lock here
                self._pooled = self._pooled or self.database.engine.raw_connection()
                connection = self._connection = connection or JobConnection(
                    self.database.engine, self._pooled
                )
                connection.begin()
        assert connection is not None
        return connection

    def receipts(self, jobs: Sequence[str]) -> dict[str, bytes | None]:
        """The jobs among these that are done already, each with its route plan."""
        try:
            with self.database.watched():
                self._ensure_table()
                connection = self.begin()
                query = select(RECEIPTS.c.job, RECEIPTS.c.plan)
                found = {
                    job: plan
                    for part in in_parts(jobs)
                    for job, plan in connection.execute(query.where(RECEIPTS.c.job.in_(part)))
                }
                connection.rollback()
                return found
        except DBAPIError as error:
            self._has_table = False
            raise TokenbusError(
                f"{self.database.what} refuses the table {RECEIPTS.name}, which job.db needs: {error.orig}"
            ) from None

    def _ensure_table(self) -> None:
        if self._has_table:
            return
        try:
            RECEIPTS.create(self.database.engine, checkfirst=True)
        except DBAPIError:  # another runner may have made it at the same moment
            if not inspect(self.database.engine).has_table(RECEIPTS.name):
                raise
        self._has_table = True

    def commit(self, receipts: list[Receipt]) -> None:
        connection = self.begin()
        if connection.invalidated:
            raise OutageError(self.database.what, "the connection was lost")
        with self.database.watched(), connection.busy:
            connection.loan.close_cursors()
            self.database.commit(connection, receipts)
            connection.revoke()
        self._connection = None

    def outage(self, causes: Sequence[BaseException], *, trusted: bool) -> OutageError | None:
        """The outage of this database that a handler's error comes down to, however it was wrapped.

        Unless the handler is `trusted` to reach no other, an error of the same driver may be another's.
        """
        connection = self._connection
        if connection is not None and not connection.closed and connection.invalidated:
            return OutageError(self.database.what, "the connection was lost")
        outages = (self.database.outage(each) for each in causes if trusted or self._is_own(each))
        return next(filter(None, outages), None)

    def _is_own(self, error: BaseException) -> bool:
        if error is self._raised or self._connection is None or self._connection.closed:
            return error is self._raised
        driver: Any = self._connection.connection.driver_connection  # a handler may have gone straight to it
        return bool(getattr(driver, "broken", False) or not getattr(driver, "open", True))

    def abort(self) -> None:
        """Drop the connection, and with it whatever state a failed handler left it in."""
        connection, self._connection = self._connection, None
        pooled, self._pooled = self._pooled, None
        if connection is not None:
            connection.revoke()
        if pooled is not None and pooled.is_valid:
            pooled.invalidate()

    def forget(self, jobs: Sequence[str]) -> None:
        """End a turn: delete the receipts whose jobs the ledger has on disk. One that stays does no harm."""
        if not jobs:
            return
        with suppress(OutageError, DBAPIError):
            try:
                connection = self.begin()
                for part in in_parts(jobs):
                    connection.execute(RECEIPTS.delete().where(RECEIPTS.c.job.in_(part)))
                Connection.commit(connection)
            except BaseException:
                self.abort()
                raise
