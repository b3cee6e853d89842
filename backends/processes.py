"""Other processes of this host: telling whether one is gone or frozen, and ending it."""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import psutil

# Unlike the monotonic clock, this one goes on while the machine sleeps, as a lease does.
clock = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


@cache
def _host() -> str:
    """Containers may share a host name and still not see each other's processes."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _born(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # unlike a date, it stays when the clock is set


class Identity(NamedTuple):
    host: str
    pid: int
    born: float

    @classmethod
    def of(cls, pid: int | None = None) -> "Identity":
        process = psutil.Process(pid)
        return cls(_host(), process.pid, round(_born(process), 2))

    def __str__(self) -> str:
        return f"{self.host}|{self.pid}|{self.born}"

    @classmethod
    def parse(cls, text: str) -> "Identity":
        host, pid, born = text.split("|")[-3:]
        return cls(host, int(pid), float(born))

    def _status(self) -> str | None:
        """None when it cannot be known from here."""
        if self.host != _host():
            return None
        try:
            process = psutil.Process(self.pid)
            return process.status() if abs(_born(process) - self.born) < 2 else psutil.STATUS_DEAD
        except psutil.NoSuchProcess:
            return psutil.STATUS_DEAD
        except psutil.AccessDenied:
            return None

    @property
    def gone(self) -> bool:
        return self._status() in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)

    @property
    def frozen(self) -> bool:
        return self._status() == psutil.STATUS_STOPPED

    def kill(self, send: Callable[[int, int], None] = os.kill) -> None:
        if self._status() not in (None, psutil.STATUS_DEAD):
            with suppress(ProcessLookupError, PermissionError):
                send(self.pid, signal.SIGKILL)
