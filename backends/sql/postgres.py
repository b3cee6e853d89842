"""PostgreSQL, through psycopg 3."""

import select
import time
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Connection, Engine, PoolProxiedConnection, create_engine, event, text
from sqlalchemy.exc import DisconnectionError, IntegrityError

from tokenbus.backends.sql.database import PARAMETER, Database, LedgerDatabase, Receipt, row_maker
from tokenbus.contracts.errors import require

if TYPE_CHECKING:
    import psycopg
else:
    psycopg = require("psycopg", "postgres")

_ANY_FORMAT = psycopg.adapt.PyFormat.AUTO
_PATIENCE = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
# Connection, resources (a full disk), shutdown, I/O, a standby, and a session ended for idling.
_AWAY = ("08", "53", "57P", "58", "25006", "25P03")
_STORAGE_FAULTS = ("53100", "58030", "25006")  # a full disk, an I/O error, a standby
# A read holds no lock that others wait for, so it may pause for longer than a write.
_BEGIN_READ = (
    b"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = 60000"
)


def _engine(url: URL, session: str, **options: Any) -> Engine:
    defaults = {name: value for name, value in _PATIENCE.items() if name not in url.query}
    arguments = {**defaults, "application_name": session}
    engine = create_engine(url.set(drivername="postgresql+psycopg"), connect_args=arguments, **options)
    event.listen(engine, "checkout", _refuse_if_ended)
    return engine


def _refuse_if_ended(driver: "psycopg.Connection[Any]", *_: object) -> None:
    """An idle session has something to read only when the server has ended it. This costs no round trip."""
    watch = select.poll()
    watch.register(driver.fileno(), select.POLLIN)
    if watch.poll(0):
        raise DisconnectionError


def _is_outage(error: BaseException) -> bool:
    if not isinstance(error, psycopg.Error):
        return False
    return error.sqlstate.startswith(_AWAY) if error.sqlstate else isinstance(error, psycopg.OperationalError)


def _is_storage_fault(error: BaseException) -> bool:
    return isinstance(error, psycopg.Error) and error.sqlstate in _STORAGE_FAULTS


def _driver(connection: Connection) -> "psycopg.Connection[Any]":
    driver: psycopg.Connection[Any] | None = connection.connection.driver_connection
    assert driver is not None
    return driver


def _checked(result: "psycopg.pq.abc.PGresult") -> "psycopg.pq.abc.PGresult":
    if result.status != psycopg.pq.ExecStatus.FATAL_ERROR:
        return result
    error = psycopg.errors.error_from_result(result)
    raise error if error.sqlstate else psycopg.OperationalError(str(error))


class Target(Database):
    def __init__(self, url: URL, what: str, session: str) -> None:
        self.what = what
        self.engine = _engine(url, session)
        self._receipts = b""

    def is_outage(self, error: BaseException) -> bool:
        return _is_outage(error)

    def is_storage_fault(self, error: BaseException) -> bool:
        return _is_storage_fault(error)

    def commit(self, connection: Connection, receipts: list[Receipt]) -> None:
        """Round trips are a small job's cost, so the receipt shares one with COMMIT and the next BEGIN."""
        if not self._receipts:  # in full, since a handler may change the search path
            schema = self.engine.dialect.identifier_preparer.quote_identifier(
                self.engine.dialect.default_schema_name or "public"
            )
            self._receipts = f"INSERT INTO {schema}.tokenbus_receipts VALUES ".encode()
        rows = ",".join(
            f"('{job}',decode('{plan.hex()}','hex'))" if plan else f"('{job}',NULL)" for job, plan in receipts
        )  # both are hex digits
        driver = _driver(connection)
        idle = driver.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE
        chain = not idle and not connection.in_nested_transaction() and driver.isolation_level is None
        ending = b";COMMIT;BEGIN" if chain else b"" if idle else b";COMMIT"
        try:
            _checked(driver.pgconn.exec_(self._receipts + rows.encode() + ending))
        except psycopg.IntegrityError as error:
            raise IntegrityError(None, None, error) from None
        if not chain:
            Connection.commit(connection)

    def evict(self, session: str) -> None:
        end = text("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = :session")
        with self.watched(), self.engine.connect() as connection:
            connection.execute(end, {"session": session})


@lru_cache(maxsize=512)
def _numbered(sql: str) -> tuple[bytes, list[str]]:
    """The statement with $1, $2 and so on, and the names that those stand for."""
    names = list(dict.fromkeys(name for _, name in PARAMETER.findall(sql)))
    numbered = PARAMETER.sub(lambda m: (" = ANY(${})" if m[1] else "${}").format(names.index(m[2]) + 1), sql)
    return numbered.encode(), names


class _Session:
    """Prepared statements on one connection, without a cursor, which would double their cost."""

    def __init__(self, driver: Any) -> None:
        self._pq, self._adapter = driver.pgconn, psycopg.adapt.Transformer(driver)
        self._prepared: dict[tuple[str, Any], bytes] = {}
        self._planned = time.monotonic()

    def execute(self, sql: str, values: dict[str, Any]) -> list[Any]:
        if time.monotonic() > self._planned + 1:  # a plan for an empty table can be very slow on a full one
            _checked(self._pq.exec_(b"DISCARD PLANS"))
            self._planned = time.monotonic()
        (numbered, names), adapter = _numbered(sql), self._adapter
        dumped = adapter.dump_sequence([values[name] for name in names], [_ANY_FORMAT] * len(names))
        if not (name := self._prepared.get((sql, adapter.types))):
            name = b"ledger%d" % len(self._prepared)
            _checked(self._pq.prepare(name, numbered, adapter.types))
            self._prepared[sql, adapter.types] = name
        result = _checked(self._pq.exec_prepared(name, dumped, adapter.formats, psycopg.pq.Format.BINARY))
        if not result.ntuples:
            return []
        adapter.set_pgresult(result)
        columns = tuple([(result.fname(number) or b"").decode() for number in range(result.nfields)])
        return adapter.load_rows(0, result.ntuples, row_maker(columns))


class LedgerHome(LedgerDatabase):
    """Each namespace has a schema of its own, so projects can share a database."""

    clock = "date_part('epoch', statement_timestamp())"

    def __init__(self, url: URL, namespace: str) -> None:
        self._name = f"tokenbus_{namespace}" if namespace else "tokenbus"
        locked = f"pg_advisory_xact_lock({zlib.crc32(self._name.encode())})"
        self._lock = f"BEGIN; SELECT date_part('epoch', clock_timestamp()) FROM {locked}"
        self._quick: Connection | None = None
        self.engine = _engine(
            url, "tokenbus", isolation_level="AUTOCOMMIT", pool_reset_on_return=None, max_overflow=-1
        )
        event.listen(self.engine, "connect", self._configure)

    def _configure(self, driver: "psycopg.Connection[Any]", _: object) -> None:
        # The timeout frees the lock of a process that was frozen while it held it. The tables swing
        # between empty and large, so plans must not rest on their last known size.
        driver.execute(
            f'SET search_path = "{self._name}"; SET idle_in_transaction_session_timeout = 5000;'
            "SET default_transaction_isolation = 'read committed'; SET enable_seqscan = off; SET jit = off;"
            "SET enable_bitmapscan = off; SET plan_cache_mode = force_generic_plan;"
            "SELECT set_config('synchronous_commit', 'on', false)"
            " WHERE current_setting('synchronous_commit') = 'off'"
        )
        driver.commit()

    def is_outage(self, error: BaseException) -> bool:
        return _is_outage(error)

    def is_storage_fault(self, error: BaseException) -> bool:
        return _is_storage_fault(error)

    def lock(self, connection: Connection) -> float:
        return float(_checked(_driver(connection).pgconn.exec_(self._lock.encode())).get_value(0, 0) or 0)

    def begin_read(self, connection: Connection) -> None:
        _checked(_driver(connection).pgconn.exec_(_BEGIN_READ))

    def execute(self, connection: PoolProxiedConnection, sql: str, values: dict[str, Any]) -> list[Any]:
        if not (session := connection.info.get(_Session)):
            session = connection.info[_Session] = _Session(connection.driver_connection)
        rows: list[Any] = session.execute(sql, values)
        return rows

    def execute_many(
        self, connection: PoolProxiedConnection, sql: str, rows: Sequence[dict[str, Any]]
    ) -> None:
        connection.cursor().executemany(PARAMETER.sub(r"%(\2)s", sql), rows)

    def prepare(self, connection: Connection) -> None:
        if not connection.scalar(
            text("SELECT 1 FROM pg_namespace WHERE nspname = :name"), {"name": self._name}
        ):
            connection.exec_driver_sql(f'CREATE SCHEMA "{self._name}"')

    def advance(self, epoch: int, position: int) -> int | None:
        try:
            if self._quick is None:
                self._quick = self.engine.connect()
                self._session = _driver(self._quick).pgconn
                update = b"UPDATE slices SET pos = $1, attempt = 0, spent = 0 WHERE epoch = $2 RETURNING stop"
                _checked(self._session.exec_(b"SET synchronous_commit = off"))
                _checked(self._session.prepare(b"advance", update))
            result = _checked(self._session.exec_prepared(b"advance", (b"%d" % position, b"%d" % epoch)))
        except Exception:
            self._drop_quick()
            with self.watched():
                raise
        return int(result.get_value(0, 0) or 0) if result.ntuples else None

    def _drop_quick(self) -> None:
        if self._quick is not None:
            self._quick.invalidate()  # it must never serve a durable transaction
            self._quick.close()
            self._quick = None

    def close(self) -> None:
        self._drop_quick()
        self.engine.dispose()
