"""A PyMySQL connection that tells a silent server from a slow statement.

PyMySQL either waits for ever or gives every statement one deadline. This is the only file that reaches
into its private parts.
"""

import io
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, NamedTuple

from tokenbus.contracts.errors import require

pymysql = require("pymysql", "mysql")

_SILENCE_SECONDS = 5
_WRITE_SECONDS = 120  # for one whole statement, which may have 64 MB
_CONNECTION_LOST = (2003, 2006, 2013)
_SERVER = "CONCAT_WS(':', @@hostname, @@port, @@server_id)"


class _Session(NamedTuple):
    id: int
    server: str


class _Answers(io.RawIOBase):
    """Reads from the socket, and after each silence asks whether the answer can still come."""

    def __init__(self, sock: socket.socket, is_working: Callable[[], bool], end: Callable[[], None]) -> None:
        self._socket, self._is_working, self._end = sock, is_working, end

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        doubted = False
        while True:
            try:
                return self._socket.recv_into(buffer)
            except TimeoutError as error:
                if error.errno:  # the system has given up on the connection
                    raise
            if self._is_working():
                doubted = False
            elif not doubted:  # the answer may have left the server just now
                doubted = True
            else:
                self._end()
                raise TimeoutError("the server does not answer")


class _Watch:
    """Looks after one session through other connections."""

    def __init__(self, session: _Session, options: dict[str, Any]) -> None:
        self._session, self._options = session, options
        self._is_idle = False

    def _run(self, sql: str) -> Any:
        with closing(pymysql.connect(**self._options)) as other, other.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchone()

    def is_working(self) -> bool:
        """False if the server is silent, or is running no statement for the session."""
        self._is_idle = False
        state = f"SELECT command FROM information_schema.processlist WHERE id = {self._session.id}"
        try:
            server, command = self._run(f"SELECT {_SERVER}, ({state})")
        except pymysql.Error as error:  # a server that refuses one more connection is alive
            return not error.args or error.args[0] not in _CONNECTION_LOST
        if server != self._session.server:  # behind a load balancer, which says nothing about ours
            return True
        self._is_idle = command == "Sleep"
        return command is not None and not self._is_idle

    def end(self) -> None:
        """End the session if the server still holds it, so that its locks do not block the next one."""
        if self._is_idle:
            with suppress(pymysql.Error):
                self._run(f"KILL {self._session.id}")


def connect(options: dict[str, Any]) -> Any:
    """Log in within `connect_timeout`. A `read_timeout` among the options takes the place of the watch."""
    options = {"write_timeout": _WRITE_SECONDS, **options}
    if "read_timeout" in options:
        return pymysql.connect(**options)
    options["read_timeout"] = options["connect_timeout"]
    connection = pymysql.connect(**options)
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT CONNECTION_ID(), {_SERVER}")
        watch = _Watch(_Session(*cursor.fetchone()), options)
    connection._read_timeout = _SILENCE_SECONDS
    connection._rfile.close()
    connection._rfile = io.BufferedReader(_Answers(connection._sock, watch.is_working, watch.end))
    return connection
