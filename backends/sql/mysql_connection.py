"""A PyMySQL connection under the watchdog, which tells a silent server from a slow statement.

PyMySQL either waits for ever or gives every statement one deadline. This is the only file that reaches
into its private parts.
"""

import io
import secrets
import socket
import weakref
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from typing import Any

from tokenbus.backends.sql import watchdog
from tokenbus.contracts.errors import require

pymysql = require("pymysql", "mysql")

_LOST = 2013
_SERVER = "CONCAT_WS(':', @@hostname, @@port, @@server_id)"
_IS_SERVED = (
    "SELECT count(*) FROM information_schema.processlist WHERE id = %s AND command <> 'Sleep'"
    " AND coalesce(state, '') NOT IN ('Writing to net', 'Sending to client')"
)


class _Session(watchdog.Session):
    """It holds the named lock `label`, since a server that restarts gives its `id` to another session."""

    def __init__(self, connection: Any, prober: "_Prober") -> None:
        super().__init__(prober, connection._sock.fileno())
        self.label = f"tokenbus {secrets.token_hex(8)}"
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT CONNECTION_ID(), {_SERVER}, GET_LOCK(%s, 0)", [self.label])
            self.id, self.server, _ = cursor.fetchone()

    def lost(self, cause: str) -> Exception:
        error: Exception = pymysql.OperationalError(_LOST, cause)
        return error


class _Prober(watchdog.Prober[_Session]):
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Prober) and self._options == other._options

    def __hash__(self) -> int:
        return hash((self._options.get("host"), self._options.get("port")))

    def find_unserved(self, sessions: Sequence[_Session]) -> Collection[_Session]:
        unserved = []
        try:
            with closing(pymysql.connect(**self._options)) as connection, connection.cursor() as cursor:
                for session in sessions:
                    cursor.execute(f"SELECT {_SERVER}, ({_IS_SERVED})", [session.id])
                    # Behind a load balancer another server may answer, which says nothing about this one.
                    if cursor.fetchone() == (session.server, 0):
                        unserved.append(session)
        except pymysql.Error as error:  # a server that refuses one more connection is alive
            return sessions if isinstance(error.__context__, TimeoutError) else []
        return unserved

    def end(self, sessions: Sequence[_Session]) -> bool:
        try:
            with closing(pymysql.connect(**self._options)) as connection, connection.cursor() as cursor:
                for session in sessions:
                    cursor.execute("SELECT IS_USED_LOCK(%s)", [session.label])
                    if holder := cursor.fetchone()[0]:
                        cursor.execute("KILL %s", [holder])
        except pymysql.Error:
            return False
        return True


class _Answers(io.RawIOBase):
    """Reads from the socket, and marks the wait."""

    def __init__(self, sock: socket.socket, session: _Session) -> None:
        self._socket, self._session = sock, session

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._session:
            if not (count := self._socket.recv_into(buffer)):
                raise ConnectionError("the server has closed the connection")
            return count


def _mark_waits(connection: Any, session: _Session) -> None:
    write, reference = type(connection)._write_bytes, weakref.ref(connection)

    def marked_write(data: bytes) -> None:
        with session:
            write(reference(), data)

    connection._write_bytes = marked_write
    connection._read_timeout = None
    connection._rfile.close()
    connection._rfile = io.BufferedReader(_Answers(connection._sock, session))


def connect(options: dict[str, Any]) -> Any:
    """Log in within `connect_timeout`. A `read_timeout` among the options takes the watchdog's place."""
    if "read_timeout" in options:
        return pymysql.connect(**options)
    options = {**options, "read_timeout": options["connect_timeout"]}
    connection = pymysql.connect(**options)
    session = _Session(connection, _Prober(options))
    _mark_waits(connection, session)
    watchdog.watch(session)
    return connection


def interrupt(connection: Any) -> None:
    """End a connection from another thread, which wakes the one that may be waiting on it."""
    with suppress(OSError, AttributeError):  # it is closed
        connection._sock.shutdown(socket.SHUT_RDWR)
