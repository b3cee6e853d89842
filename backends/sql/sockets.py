"""Looking at a driver's socket from outside, and shutting it down."""

import os
import select
import socket
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

_BYTE_COUNTS = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received in Linux's tcp_info


class Traffic(NamedTuple):
    """The bytes that have passed a socket."""

    sent: int
    received: int


def is_readable(fileno: int) -> bool:
    watch = select.poll()
    watch.register(fileno, select.POLLIN)
    return bool(watch.poll(0))


class DriverSocket:
    """A socket that its driver may close at any time, after which its descriptor may pass to another."""

    def __init__(self, fileno: int) -> None:
        self.fileno, self._file = fileno, os.fstat(fileno)

    def _check(self, descriptor: int) -> int:
        if not os.path.samestat(os.fstat(descriptor), self._file):
            raise OSError("the socket is closed")
        return descriptor

    def _duplicate(self) -> socket.socket:
        # Closing any descriptor of a file drops this process's locks on it, which corrupts a SQLite file.
        # So should the number pass to another file between the two checks, its duplicate stays open.
        descriptor = self._check(os.dup(self._check(self.fileno)))
        # With this flag Python leaves the socket's mode alone, whatever `setdefaulttimeout` says.
        kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
        return socket.socket(type=kind, fileno=descriptor)

    def traffic(self) -> Traffic | None:
        """Count its bytes. Only Linux does that, and only for TCP."""
        if sys.platform == "linux":
            with suppress(OSError, struct.error), self._duplicate() as duplicate:
                info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.size)
                return Traffic(*_BYTE_COUNTS.unpack(info))
        return None

    def shut_down(self) -> None:
        """End the connection, which wakes whoever waits on it."""
        with suppress(OSError), self._duplicate() as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)
