"""A runner process, as its supervisor holds it."""

import asyncio
import mmap
import os
import pickle
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
from msgspec import json

from tokenbus.backends.processes import Identity
from tokenbus.consumers import launch
from tokenbus.consumers.slot import IMPORTING, Slot
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import UsageError
from tokenbus.contracts.profile import Step


@dataclass
class Blame:
    """The job that a runner was ended for."""

    epoch: int
    position: int
    span: int
    why: str


class Child:
    def __init__(
        self,
        config: Config,
        steps: Sequence[Step],
        worker: str,
        listen: Callable[["Child", dict[str, Any]], None],
    ) -> None:
        if IMPORTING in os.environ:
            raise UsageError(
                'a handler\'s module starts work as it is imported; put that under if __name__ == "__main__":'
            )
        self.ready = asyncio.get_running_loop().create_future()
        """Gives what is wrong with the handlers, once they are imported."""
        self.blame: Blame | None = None
        self.blameless = False
        self.frozen_since = 0.0
        self.made_way = (0, 0)
        self._listen, self._received = listen, b""
        self.process, self._channel = launch.take()
        self.name = str(Identity.of(self.process.pid))
        self.ended = False
        """Its end of the channel has closed, which comes a moment before it can be reaped."""
        path = [os.path.abspath(entry) for entry in sys.path]
        self._order(pickle.dumps((config, [step.name for step in steps], worker, self.name, path)))
        self._channel.setblocking(False)
        asyncio.get_running_loop().add_reader(self._channel.fileno(), self._read)

    def _order(self, orders: bytes) -> None:
        """Both processes share a page of memory, which the orders follow."""
        lifeline, self._lifeline = os.pipe()
        with tempfile.TemporaryFile() as shared:
            shared.write(bytes(mmap.PAGESIZE) + orders)
            shared.flush()
            self.slot = Slot.from_buffer(mmap.mmap(shared.fileno(), mmap.PAGESIZE))
            with suppress(ConnectionError):  # it has died, which its supervisor will find
                outputs = [1, 2] if sys.__stdout__ and sys.__stderr__ else []  # else those are other files
                socket.send_fds(self._channel, [b"."], [shared.fileno(), lifeline, *outputs])
        os.close(lifeline)

    def _read(self) -> None:
        try:
            data = self._channel.recv(1 << 20)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            asyncio.get_running_loop().remove_reader(self._channel.fileno())
            if not self.ready.done():
                self.ready.set_result(["a runner process ended while it imported the handlers"])
            self.ended = True
            self._listen(self, {"ended": True})
        *lines, self._received = (self._received + data).split(b"\n")
        for news in map(json.decode, lines):
            if "ready" in news and not self.ready.done():
                self.ready.set_result(news["ready"])
            self._listen(self, news)

    def wake(self) -> None:
        with suppress(OSError):
            self._channel.send(b".")

    def memory(self) -> int:
        """Resident bytes, with those of the processes that the handler started."""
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

    def kill(self, blame: Blame | None = None) -> None:
        """Without blame, its job runs again and spends no retry."""
        if self.process.poll() is None and not (self.blame or self.blameless):
            self.blame, self.blameless = blame, blame is None
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()  # one that was just forked has no group yet

    def cause_of_death(self) -> Blame | None:
        slot, code = self.slot, self.process.returncode
        assert code is not None
        if self.blame or self.blameless or slot.lapsed:
            return self.blame
        if not slot.started:  # a fault of Tokenbus's own, which would come again and again
            why = "its runner crashed while it recorded the job; the worker's standard error has the cause"
            return Blame(slot.epoch, slot.position, slot.span, why) if code == 1 and slot.epoch else None
        how = (
            f"was killed by {signal.Signals(-code).name}"
            if -code in signal.valid_signals() and -code < 32
            else f"exited with status {code}"
        )
        hint = "; did the machine run out of memory?" if code == -signal.SIGKILL else ""
        return Blame(slot.epoch, slot.position, slot.span, f"the handler's process {how}{hint}")

    def close(self) -> None:
        self.kill()
        self.process.wait()
        if self._channel.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._channel.fileno())
            self._channel.close()
            with suppress(ProcessLookupError, PermissionError):  # what the handler left running
                os.killpg(self.process.pid, signal.SIGKILL)
            os.close(self._lifeline)


def kill_stray(runner: str) -> None:
    """End another supervisor's runner on this host, whose lease has run out. It may hold a SQLite lock."""
    Identity.parse(runner).kill(os.killpg)
