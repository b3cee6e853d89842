"""A crew of one runner in a thread of this process, so that a test can patch and watch its handlers."""

import asyncio
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

from tokenbus.backends.processes import Identity
from tokenbus.backends.stores import Stores
from tokenbus.consumers.outages import Outages
from tokenbus.consumers.runner import Runner
from tokenbus.consumers.slot import Slot
from tokenbus.contracts.profile import Step


class InlineCrew(Runner):
    def __init__(
        self,
        stores: Stores,
        steps: Sequence[Step],
        worker: str,
        _: int,
        listen: Callable[[dict[str, Any]], None],
    ) -> None:
        super().__init__(stores, steps, worker, str(Identity(worker, 0, 0)), Slot())
        self._listen, self._loop, self._root = listen, asyncio.get_running_loop(), str(stores.config.root)
        self._woken, self._serving, self._path = threading.Event(), False, ExitStack()

    def tell(self, news: dict[str, Any]) -> None:
        self._loop.call_soon_threadsafe(self._listen, news)

    def hire(self, *, everyone: bool) -> None:
        """There is nobody to start."""

    async def handlers_loaded(self) -> None:
        sys.path.insert(0, self._root)
        self._path.callback(sys.path.remove, self._root)
        for step in self.steps.values():
            name = str(step.handler).partition(":")[0].partition(".")[0]
            loaded = getattr(sys.modules.get(name), "__file__", None)
            own = [file for file in (f"{name}.py", f"{name}/__init__.py") if Path(self._root, file).exists()]
            if loaded and own and Path(loaded).resolve() != Path(self._root, own[0]).resolve():
                for module in [each for each in sys.modules if each.partition(".")[0] == name]:
                    del sys.modules[module]  # another project's module of the same name
            self.handlers.get(step)

    @property
    def idle(self) -> int:
        return self.slot.idle

    @property
    def busy(self) -> bool:
        return not self.slot.idle

    @property
    def gone(self) -> bool:
        return not self._serving

    def wake(self, *, everyone: bool = True) -> None:
        self._woken.set()

    def renew(self, set_out: float) -> None:
        """Nobody else works on its stores, so it has no lease to lose."""

    def stop(self) -> None:
        self.slot.stop = 1
        self.wake()

    async def watch(self, outages: Outages) -> None:
        self._serving = True
        await asyncio.to_thread(self._serve)
        self._serving = False

    def _serve(self) -> None:
        with chdir(self._root):
            while self._woken.wait() and not self.slot.stop:
                self._woken.clear()
                self.slot.idle = 0
                while (self.may_start() or self.holds_claim) and self.turn():
                    pass
                self.slot.idle = 1
                self.tell({"poke": True})
                if self.slot.stop:
                    break
        super().close()

    def close(self) -> None:
        self.stop()
        self._path.close()
