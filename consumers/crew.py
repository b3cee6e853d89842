"""A worker's runner processes: starting them, watching them, and settling what a dead one leaves."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tokenbus.backends import host
from tokenbus.backends.ledger import Tx, claims, outcomes
from tokenbus.backends.ledger.outcomes import Failed
from tokenbus.backends.stores import Stores
from tokenbus.consumers import chores, launch
from tokenbus.consumers.child import Blame, Child
from tokenbus.consumers.outages import Outages
from tokenbus.consumers.slot import clock
from tokenbus.contracts.errors import OutageError, UsageError
from tokenbus.contracts.profile import Step

log = logging.getLogger("tokenbus")
_SLOW_JOB = 0.1


class Crew:
    def __init__(
        self,
        stores: Stores,
        steps: Sequence[Step],
        worker: str,
        size: int,
        listen: Callable[[dict[str, Any]], None],
    ) -> None:
        self._stores, self._steps, self._worker, self._size, self._listen = (
            stores,
            steps,
            worker,
            size,
            listen,
        )
        self._shortest_lease = min(step.lease for step in steps)
        self._renewed = 0.0
        self._stopping = self._serving = False
        self._died = asyncio.Event()
        self._burials: set[asyncio.Task[None]] = set()
        self.children: list[Child] = []

    def _start(self) -> None:
        child = Child(self._stores.config, self._steps, self._worker, self._heard)
        child.slot.renewed = self._renewed
        if self._serving:
            child.wake()
        self.children.append(child)

    def _heard(self, child: Child, news: dict[str, Any]) -> None:
        if "ended" in news:
            self._died.set()
        self._listen(news)

    async def handlers_loaded(self) -> None:
        errors = await self.children[0].ready if self.children else None
        if errors and not self._stopping:
            raise UsageError("\n".join(dict.fromkeys(errors)))

    def hire(self, *, everyone: bool) -> None:
        """Or else those that cost nothing to start, and at least one."""
        count = self._size if everyone else min(self._size, launch.spares() or 1)
        while len(self.children) < count and not self._stopping:
            self._start()

    @property
    def idle(self) -> int:
        return sum(child.slot.idle for child in self.children)

    @property
    def busy(self) -> bool:
        return any(child.ready.done() and not child.slot.idle for child in self.children)

    @property
    def _resting(self) -> bool:
        return all(child.slot.idle and not child.ended for child in self.children)

    @property
    def gone(self) -> bool:
        return not self.children and not self._burials

    def wake(self, *, everyone: bool = True) -> None:
        """Or else one idle runner, and the busy ones, which may just have found nothing."""
        self._serving = True
        idle = [child for child in self.children if child.slot.idle]
        for child in self.children:
            if everyone or child not in idle[1:]:
                child.wake()

    def renew(self, set_out: float) -> None:
        """A runner whose lease has lapsed must be dead before it could see the renewal."""
        now = clock()
        for child in self.children:
            if child.slot.has_lapsed(now):
                child.kill()
            else:
                child.slot.renewed = set_out
        self._renewed = set_out

    def stop(self) -> None:
        """Let the jobs in flight finish."""
        self._stopping = True
        for child in self.children:
            child.slot.stop = 1
            child.wake()
            if not child.ready.done():
                child.kill()

    async def watch(self, outages: Outages) -> None:
        async with asyncio.TaskGroup() as tasks:
            ticks = 0
            while True:
                dying = self._stopping and any(child.ended for child in self.children)
                with suppress(TimeoutError):
                    async with asyncio.timeout(0.002 if dying else 0.2 if self._resting else 0.025):
                        await self._died.wait()
                self._died.clear()
                ticks += 1
                if ticks % 8 == 0:
                    host.reap_orphans(spare={child.process.pid for child in self.children})
                for child in list(self.children):
                    if child.process.poll() is not None:
                        self.children.remove(child)
                        burial = tasks.create_task(self._bury(child, outages))
                        self._burials.add(burial)
                        burial.add_done_callback(self._buried)
                    elif slow := self._inspect(child, thorough=ticks % 8 == 0):
                        tasks.create_task(self._make_way(*slow))

    def _buried(self, burial: "asyncio.Task[None]") -> None:
        self._burials.discard(burial)
        self._listen({"poke": True})

    def _inspect(self, child: Child, *, thorough: bool) -> tuple[int, int, Step] | None:
        """End a runner that is past a limit. Gives its job's place if that has just turned out slow."""
        slot, now = child.slot, clock()
        if slot.has_lapsed(now):
            child.kill()
        if thorough:
            child.frozen_since = (child.frozen_since or now) if child.is_frozen() else 0
            if child.frozen_since and now > child.frozen_since + (slot.lease or self._shortest_lease):
                child.kill()
        started, waiting, epoch, position, span, step = (
            slot.started,
            slot.waiting,
            slot.epoch,
            slot.position,
            slot.span,
            self._steps[slot.step],
        )
        if not started or slot.started != started:
            return None
        if step.timeout and not waiting and now > started + step.timeout:
            child.kill(
                Blame(epoch, position, span, f"the handler passed its timeout of {step.timeout:g} seconds")
            )
        elif step.memory_limit and child.memory() > step.memory_limit:
            child.kill(
                Blame(
                    epoch,
                    position,
                    span,
                    f"the handler passed its memory_limit of {step.memory_limit.human_readable(True)}",
                )
            )
        elif now > started + _SLOW_JOB and child.made_way != (epoch, position):
            child.made_way = (epoch, position)
            return epoch, position, step
        return None

    async def _make_way(self, epoch: int, position: int, step: Step) -> None:
        try:
            await self._stores.ledger.writing(claims.make_way, epoch, position, batch=bool(step.batch))
        except OutageError:
            await asyncio.sleep(0.5)
            for child in self.children:
                child.made_way = (0, 0)
        self._listen({"poke": True})

    async def _bury(self, child: Child, outages: Outages) -> None:
        blame, step = child.cause_of_death(), self._steps[child.slot.step]
        child.close()
        if child.slot.epoch:
            with suppress(OutageError):  # the server goes on with a statement whose client is dead
                await chores.evict(self._stores, step, child.name)
        if blame:
            self._listen({"tally": {"profile": step.owner, "done": 0, "failed": 1, "seconds": []}})
        elif (child.process.returncode or 0) > 0 and not self._stopping:
            log.warning("a runner process ended with status %d; starting another", child.process.returncode)
            await asyncio.sleep(1)
        self.hire(everyone=True)

        async def settle() -> None:
            try:
                self._listen({"failure": await self._stores.ledger.writing(self._settle, child, step, blame)})
            except OutageError:
                if not self._stopping:  # else the next worker takes the job over
                    raise

        await outages.persist(settle)

    def _settle(self, tx: Tx, child: Child, step: Step, blame: Blame | None) -> outcomes.Told | None:
        told = None
        piece = claims.held(tx, blame.epoch) if blame else None
        if blame and piece:
            piece.settle(blame.position)
        if blame and piece and piece.messages and piece.messages[0].offset == blame.position:
            told = outcomes.fail(piece, self._stores.config, step, Failed(blame.why, span=blame.span))
        elif piece:
            claims.release(piece, started=True)
        claims.take_back(tx, "runner = :runner", runner=child.name)
        return told

    def close(self) -> None:
        for child in self.children:
            child.kill()
        for child in self.children:
            child.close()
        self.children.clear()
