"""One runner in a thread of this process, so that a test can patch and watch its handlers."""

import asyncio
import math
import select
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, chdir, suppress

from tokenbus.backends.processes import Identity
from tokenbus.backends.stores import Stores
from tokenbus.consumers.runner.handlers import Handlers, importable
from tokenbus.consumers.runner.runner import Assignment, Runner
from tokenbus.consumers.runner.shared_state import SharedState, initial_bytes
from tokenbus.consumers.worker.outages import Outages
from tokenbus.contracts.errors import TokenbusError
from tokenbus.contracts.profile import Step
from tokenbus.contracts.protocol import Report


class InlineRunner:
    """It takes the place of a `RunnerPool`, and runs one job of each profile at a time."""

    def __init__(
        self, stores: Stores, steps: Sequence[Step], worker: str, _: int, listen: Callable[[Report], None]
    ) -> None:
        self._stores, self._listen, self._root = stores, listen, stores.config.root
        self._assignment = Assignment(worker, str(Identity(worker, 0, 0)), list(steps), most_jobs=1)
        memory = bytearray(initial_bytes(steps))
        self._shared = SharedState(memory, len(memory))
        self._shared.header.renewed = math.inf  # nobody else works on its stores, so it has no lease to lose
        self._loop, self._cleanup = asyncio.get_running_loop(), ExitStack()
        self._channel: socket.socket | None = None
        self.have_ended = True

    @property
    def wanting_work(self) -> int:
        return self._shared.header.wants_work

    @property
    def is_busy(self) -> bool:
        return not self._shared.header.is_idle

    def spawn(self, *, everyone: bool) -> None:
        """There is no process to start."""

    async def handlers_loaded(self) -> None:
        self._cleanup.enter_context(importable(self._root, self._assignment.steps))
        for step in self._assignment.steps:
            Handlers(self._stores.config).load(step)

    async def watch(self, outages: Outages) -> None:
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        self._cleanup.callback(self._channel.close)
        self.have_ended = False
        await asyncio.to_thread(self._serve, theirs)
        self.have_ended = True

    def _serve(self, channel: socket.socket) -> None:
        def report(message: Report) -> None:
            self._loop.call_soon_threadsafe(self._listen, message)

        def lapse() -> None:
            raise TokenbusError("the sandbox's runner has lost its claim")

        with channel, chdir(self._root):
            runner = Runner(
                self._stores, self._assignment, self._shared, channel, report, lapse, reloads=False
            )
            try:
                if not self._shared.header.stop:
                    select.select([channel], [], [])  # until the supervisor lets it begin
                runner.serve()
            finally:
                runner.launcher.close()
                runner.launcher.events.close()

    def wake(self, *, everyone: bool = True) -> None:
        if self._channel:
            with suppress(OSError):
                self._channel.send(b".")

    def renew(self, set_out: float) -> None:
        """Its lease never runs out."""

    def stop(self) -> None:
        self._shared.header.stop = 1
        self.wake()

    def close(self) -> None:
        self.stop()
        self._cleanup.close()
