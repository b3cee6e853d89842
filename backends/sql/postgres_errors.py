"""psycopg, and what its errors mean."""

from typing import TYPE_CHECKING

from tokenbus.contracts.errors import require

if TYPE_CHECKING:
    import psycopg
else:
    psycopg = require("psycopg", "postgres")

__all__ = ["checked", "is_deadlock", "is_interruption", "is_outage", "is_storage_fault", "psycopg"]

# Connection, resources (a full disk), shutdown, I/O, a standby, and a session ended for taking too long.
_OUTAGES = ("08", "53", "57P", "58", "25006", "25P03", "25P04")
_STORAGE_FAULTS = ("53100", "58030", "25006")  # a full disk, an I/O error, a standby
_INTERRUPTIONS = ("55P03", "57014", "40P01")  # lock_timeout, statement_timeout or a cancel, a deadlock


def is_outage(error: BaseException) -> bool:
    if not isinstance(error, psycopg.Error):
        return False
    if error.sqlstate:
        return error.sqlstate.startswith(_OUTAGES)
    return isinstance(error, psycopg.OperationalError)


def is_storage_fault(error: BaseException) -> bool:
    return isinstance(error, psycopg.Error) and error.sqlstate in _STORAGE_FAULTS


def is_interruption(error: BaseException) -> bool:
    return isinstance(error, psycopg.Error) and error.sqlstate in _INTERRUPTIONS


def is_deadlock(error: BaseException) -> bool:
    return isinstance(error, psycopg.errors.DeadlockDetected)


def checked(result: "psycopg.pq.abc.PGresult") -> "psycopg.pq.abc.PGresult":
    """Raise the error that a result from libpq holds, if any."""
    if result.status != psycopg.pq.ExecStatus.FATAL_ERROR:
        return result
    error = psycopg.errors.error_from_result(result)
    raise error if error.sqlstate else psycopg.OperationalError(str(error))
