"""Refusing a MySQL or MariaDB server that may lose what it has committed.

The setting is the whole server's: no session can change it for itself, as one can in PostgreSQL.
"""

import time
from typing import Any

from tokenbus.contracts.errors import TokenbusError, UsageError

_FLUSHES_EACH_COMMIT = (1, 3)  # 3 is MariaDB's
_RECHECK_SECONDS = 1


class Durability:
    def __init__(self, what: str, option: object) -> None:
        """`option` is the URL's `durable`, by which a user accepts the loss."""
        if option not in (None, "true", "false"):
            raise UsageError(f"{what} has a wrong option in its URL: durable takes true or false")
        self._what, self._is_required = what, option != "false"
        self._next_check = 0.0

    def require(self, driver: Any, *_: object) -> None:
        """Ask the server whether it flushes each commit, unless it has said so within the last second."""
        if not self._is_required or time.monotonic() < self._next_check:
            return
        with driver.cursor() as cursor:
            cursor.execute("SELECT @@innodb_flush_log_at_trx_commit")
            [setting] = cursor.fetchone()
        if setting not in _FLUSHES_EACH_COMMIT:
            raise TokenbusError(
                f"{self._what} has innodb_flush_log_at_trx_commit = {setting}, so a crash could lose the "
                "rows of jobs that count as done; set it to 1, or accept that with ?durable=false in the URL"
            )
        self._next_check = time.monotonic() + _RECHECK_SECONDS
