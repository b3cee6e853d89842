"""An async engine for MySQL and MariaDB, in which each PyMySQL connection works in a thread of its own.

So `job.async_db` logs in, is watched and is set up exactly as `job.db` is.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from sqlalchemy import URL, event
from sqlalchemy.connectors.asyncio import AsyncAdapt_dbapi_connection
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.mysql.pymysql import MySQLDialect_pymysql
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.pool import AsyncAdaptedQueuePool
from sqlalchemy.util import await_

from tokenbus.backends.sql import mysql_connection


class Dialect(MySQLDialect_pymysql):
    is_async = supports_statement_cache = True

    def get_driver_connection(self, connection: Any) -> Any:
        return connection.driver


registry.register("mysql.threaded", __name__, Dialect.__name__)


class _Threaded:
    """A connection or a cursor whose methods are awaited, and run in the connection's thread."""

    _AWAITED = frozenset(
        {
            "execute",
            "executemany",
            "fetchone",
            "fetchmany",
            "fetchall",
            "nextset",
            "close",
            "commit",
            "rollback",
        }
    )

    def __init__(self, plain: Any, thread: ThreadPoolExecutor) -> None:
        self._plain, self._thread = plain, thread

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._plain, name)
        if name not in self._AWAITED:
            return member
        return lambda *arguments, **options: self.run(lambda: member(*arguments, **options))

    async def run(self, work: Callable[[], Any]) -> Any:
        return await asyncio.wrap_future(self._thread.submit(work))

    def cursor(self) -> "_Threaded":
        return _Threaded(self._plain.cursor(), self._thread)

    async def __aenter__(self) -> Self:
        return self


class _Connection(AsyncAdapt_dbapi_connection):
    def __init__(self, connect: Callable[[], Any]) -> None:
        self._thread = ThreadPoolExecutor(1, "tokenbus-mysql")
        self.driver = await_(asyncio.wrap_future(self._thread.submit(connect)))
        self._threaded = _Threaded(self.driver, self._thread)
        super().__init__(mysql_connection.pymysql, self._threaded)

    def cursor(self, server_side: object = None) -> Any:
        """Make a cursor that holds all its rows, since any other kind would fetch outside the thread."""
        return super().cursor()

    def character_set_name(self) -> Any:
        return self.driver.character_set_name()

    def autocommit(self, value: bool) -> None:
        await_(self._threaded.run(lambda: self.driver.autocommit(value)))

    def close(self) -> None:
        """Close it without waiting, also under a statement whose task was cancelled."""
        mysql_connection.interrupt(self.driver)
        self._thread.submit(self.driver.close)
        self._thread.shutdown(wait=False)


def new_engine(url: URL, connect: Callable[[dict[str, Any]], Any]) -> AsyncEngine:
    """Make an engine whose connections come from this function, which gets PyMySQL's options."""
    engine = create_async_engine(
        url.set(drivername="mysql+threaded"), poolclass=AsyncAdaptedQueuePool, pool_size=0
    )

    @event.listens_for(engine.sync_engine, "do_connect")
    def in_a_thread(_dialect: object, _record: object, _arguments: object, options: dict[str, Any]) -> Any:
        return _Connection(lambda: connect(options))

    return engine
