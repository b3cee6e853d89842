"""MySQL and MariaDB, through PyMySQL."""

import secrets
from typing import Any

from sqlalchemy import URL, create_engine, event, text
from sqlalchemy.exc import OperationalError

from tokenbus.backends.sql.database import RECEIPTS, Database
from tokenbus.contracts.errors import OutageError, require

pymysql = require("pymysql", "mysql")

# A full disk, too many connections, a refused login, no database, shutdown, read-only, a lost connection.
_AWAY = {1021, 1040, 1044, 1045, 1049, 1053, 1114, 1290, 1698, 1927, 2002, 2003, 2006, 2013, 4031}
_DISK_FULL = {1021, 1114}
_LABELS = 4
RECEIPTS.dialect_kwargs["mysql_engine"] = "InnoDB"  # another default engine might not roll back


class Target(Database):
    def __init__(self, url: URL, what: str, session: str) -> None:
        self.what = what
        self._session = session if session != "tokenbus" else secrets.token_hex(8)
        url = url.set(
            drivername="mysql+pymysql", query={"charset": "utf8mb4", "connect_timeout": "5", **url.query}
        )
        self.engine = create_engine(url)
        event.listen(self.engine, "connect", self._label)

    def _label(self, driver: Any, _: object) -> None:
        """Sessions have no name here, but others can see who holds a named lock."""
        with driver.cursor() as cursor:
            for number in range(_LABELS):
                cursor.execute("SELECT GET_LOCK(%s, 0)", (f"{self._session}/{number}",))
                if cursor.fetchone()[0]:
                    return

    def is_outage(self, error: BaseException) -> bool:
        if isinstance(error, pymysql.InterfaceError):
            return True
        return isinstance(error, pymysql.Error) and bool(error.args) and error.args[0] in _AWAY

    def is_storage_fault(self, error: BaseException) -> bool:
        return isinstance(error, pymysql.Error) and bool(error.args) and error.args[0] in _DISK_FULL

    def ping(self) -> None:
        """Reach the server, and ask whether it is read-only: error 1290 stands for other options too."""
        with self.watched(), self.engine.connect() as connection:
            if connection.scalar(text("SELECT @@read_only")) not in (0, "OFF"):
                raise OutageError(self.what, "it is read-only", is_storage_fault=True)

    def evict(self, session: str) -> None:
        with self.watched(), self.engine.connect() as connection:
            for number in range(_LABELS):
                if holder := connection.scalar(
                    text("SELECT IS_USED_LOCK(:name)"), {"name": f"{session}/{number}"}
                ):
                    try:
                        connection.exec_driver_sql(f"KILL {int(holder)}")
                    except OperationalError as error:
                        if error.orig is None or error.orig.args[0] != 1094:  # it has just ended by itself
                            raise
