"""A runner process, as its supervisor holds it."""

import asyncio
import mmap
import os
import pickle
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil
from msgspec import DecodeError, json

from tokenbus.backends.processes import Identity
from tokenbus.consumers.runner.process import IMPORTING
from tokenbus.consumers.runner.runner import Assignment
from tokenbus.consumers.runner.shared_state import InFlight, SharedState, initial_bytes
from tokenbus.consumers.worker import launch
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import UsageError
from tokenbus.contracts.profile import Step
from tokenbus.contracts.protocol import Loaded, Report, RunnerEnded

_WIDEN_SECONDS = 60
_decode = json.Decoder(Report).decode


class KillReason(NamedTuple):
    """Why a runner was killed. With no `jobs`, it was for none of them, and they simply run again."""

    epoch: int = 0
    jobs: tuple[InFlight, ...] = ()
    """The attempts that were under way when the cause was seen. It is nothing to any later one."""
    error: str | None = None
    """What such a job fails with, if it was alone. None if it may then do the same."""
    is_memory: bool = False


class RunnerHandle:
    """`on_end` is called when the runner closes its channel, a moment before it can be reaped."""

    def __init__(
        self,
        config: Config,
        steps: list[Step],
        worker: str,
        most_jobs: int,
        listen: Callable[[Report], None],
        on_end: Callable[[], None],
    ) -> None:
        if IMPORTING in os.environ:
            raise UsageError(
                'a handler\'s module starts work as it is imported; put that under if __name__ == "__main__":'
            )
        self.loaded = asyncio.Future[list[str]]()
        """Gives what is wrong with the handlers, once they are imported."""
        self.kill_reason: KillReason | None = None
        self.has_ended = False
        self.frozen_since = 0.0
        self.made_way_for: InFlight | None = None
        self.most_jobs = most_jobs
        self._listen, self._on_end, self._received = listen, on_end, b""
        self.process, self._channel = launch.take()
        self.name = str(Identity.of(self.process.pid))
        path = [os.path.abspath(entry) for entry in sys.path]
        orders = pickle.dumps((config, Assignment(worker, self.name, steps, most_jobs, _WIDEN_SECONDS), path))
        self._send_orders(initial_bytes(steps), orders)
        self._channel.setblocking(False)
        asyncio.get_running_loop().add_reader(self._channel.fileno(), self._read)

    def _send_orders(self, state: bytes, orders: bytes) -> None:
        """Share a file that holds the shared state, then the orders, and last the size of the state."""
        lifeline, self._lifeline = os.pipe()
        with tempfile.TemporaryFile() as file:
            file.write(state + orders + len(state).to_bytes(8))
            file.flush()
            self.shared = SharedState(mmap.mmap(file.fileno(), len(state)), len(state))
            self.header = self.shared.header
            with suppress(ConnectionError):  # it has died, which its supervisor will find
                outputs = [1, 2] if sys.__stdout__ and sys.__stderr__ else []  # else those are other files
                socket.send_fds(self._channel, [b"."], [file.fileno(), lifeline, *outputs])
        os.close(lifeline)

    def _read(self) -> bool:
        """Pass on the reports that have come. False if there are none for now."""
        try:
            data = self._channel.recv(1 << 20)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            asyncio.get_running_loop().remove_reader(self._channel.fileno())
            if not self.loaded.done():
                self.loaded.set_result(["a runner process ended while it imported the handlers"])
            self.has_ended = True
            self._on_end()
        *lines, self._received = (self._received + data).split(b"\n")
        for line in filter(None, lines):
            try:
                report = _decode(line)
            except DecodeError:  # a piece of a job's log, cut short by a signal
                continue
            if not isinstance(report, Loaded):
                self._listen(report)
            elif not self.loaded.done():
                self.loaded.set_result(report.errors)
        return bool(data)

    def wake(self) -> None:
        with suppress(OSError):
            self._channel.send(b".")

    def memory(self) -> int:
        """Measure its resident bytes, with those of the processes that its handlers started."""
        try:
            process = psutil.Process(self.process.pid)
            return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
        except psutil.Error:
            return 0

    def is_frozen(self) -> bool:
        try:
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    def kill(self, reason: KillReason | None = None) -> None:
        if self.process.poll() is None:
            self.kill_reason = self.kill_reason or reason or KillReason()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()  # one that was just forked has no group yet

    def close(self) -> None:
        """End the process and what its handlers left running, and read its last reports."""
        self.kill()
        self.process.wait()
        if self._channel.fileno() >= 0:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            while self._read():
                pass
            asyncio.get_running_loop().remove_reader(self._channel.fileno())
            self._channel.close()
            os.close(self._lifeline)
            self._listen(RunnerEnded(self.name))
