"""Names a process, so that another can tell that it has ended."""

import socket
from dataclasses import dataclass
from typing import Self

import psutil


@dataclass(frozen=True)
class Process:
    host: str
    pid: int
    started: float  # since its host was booted, which no change of the clock moves

    @classmethod
    def of(cls, process: psutil.Process) -> Self:
        return cls(socket.gethostname(), process.pid, process.create_time() - psutil.boot_time())

    @classmethod
    def current(cls) -> Self:
        return cls.of(psutil.Process())

    @property
    def has_ended(self) -> bool:
        """False if it runs, or if that cannot be told from here."""
        if self.host != socket.gethostname():
            return False
        try:
            now = psutil.Process(self.pid)
            return now.status() == psutil.STATUS_ZOMBIE or abs(self.of(now).started - self.started) > 2
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)
