"""`job.db`: a connection that one attempt borrows, and that is of no use to anyone afterwards."""

import threading
from typing import Any, cast
from weakref import WeakSet

from sqlalchemy import Connection, Engine, PoolProxiedConnection

from tokenbus.contracts.errors import UsageError

ENDED = "this attempt of the job has ended, so what it left running can change nothing"


class _Loan:
    """Stands for a pooled connection until it is revoked. The next attempt gets the same session."""

    def __init__(self, pooled: PoolProxiedConnection) -> None:
        self._pooled: PoolProxiedConnection | None = pooled
        self._cursors = WeakSet[Any]()

    def __getattr__(self, name: str) -> Any:
        if self._pooled is None:
            raise UsageError(ENDED)
        return getattr(self._pooled, name)

    @property
    def is_valid(self) -> bool:
        return self._pooled is not None and self._pooled.is_valid

    def cursor(self, *args: Any, **options: Any) -> Any:
        cursor = self.__getattr__("cursor")(*args, **options)
        self._cursors.add(cursor)
        return cursor

    def close_cursors(self) -> None:
        while self._cursors:
            self._cursors.pop().close()

    def close(self, **_: object) -> None:
        """Leave the session open: it is not the borrower's."""

    _close_special = close  # what SQLAlchemy calls in place of `close` after a rollback

    def revoke(self) -> None:
        self._pooled = None


class JobConnection(Connection):
    """An attempt's transaction. Its statements hold `busy`, so that its end can wait for the last one."""

    def __init__(self, engine: Engine, pooled: PoolProxiedConnection) -> None:
        self.busy = threading.RLock()
        self.loan = _Loan(pooled)
        super().__init__(engine, cast(PoolProxiedConnection, self.loan))

    def execute(self, *args: Any, **options: Any) -> Any:
        with self.busy:
            return super().execute(*args, **options)

    def exec_driver_sql(self, *args: Any, **options: Any) -> Any:
        with self.busy:
            return super().exec_driver_sql(*args, **options)

    def scalar(self, *args: Any, **options: Any) -> Any:
        with self.busy:
            return super().scalar(*args, **options)

    def rollback(self) -> None:
        with self.busy:
            super().rollback()

    def commit(self) -> None:
        raise UsageError(
            "job.db is committed when the handler returns, together with its receipt; remove the commit()"
        )

    def revoke(self) -> None:
        """Cut it off from its session, whose transaction stays as it is."""
        with self.busy:
            self.loan.revoke()
            self.close()
