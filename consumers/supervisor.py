"""A worker: one asyncio supervisor for intake, relay, heartbeats and chores, and its runner processes."""

import asyncio
import logging
import math
import secrets
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Protocol

from tokenbus.backends import host
from tokenbus.backends.bus import RefusedError
from tokenbus.backends.ledger import Tx, claims, cursors, outbox, refusals, reports, workers
from tokenbus.backends.processes import Identity
from tokenbus.backends.stores import Stores
from tokenbus.consumers import chores
from tokenbus.consumers.intake import Intake
from tokenbus.consumers.outages import Outages
from tokenbus.consumers.slot import clock
from tokenbus.contracts.errors import OutageError, UsageError
from tokenbus.contracts.profile import Step
from tokenbus.producers.relay import Relay

log = logging.getLogger("tokenbus")
_BUSY_LOOK_SECONDS, _LOOK_SECONDS, _IDLE_LOOK_SECONDS = 0.025, 0.075, 0.375
_GATHER_SECONDS = 0.1
_PRUNE_SECONDS = 600
_SILENCE_SECONDS = 6
_FATES = {
    "retrying": (logging.WARNING, "it will be retried"),
    "held": (logging.ERROR, "it holds its key"),
    "dead": (logging.ERROR, "it is a dead letter"),
}


class Observer:
    """Hears what a worker does, in the worker's event loop."""

    def started(self, worker: "Worker") -> None:
        """The worker has its handlers; it may still be waiting for a server."""

    def published(self, run: str) -> None:
        """`Project.run` has recorded its run."""

    def jobs(self, profile: str, done: int, failed: int, seconds: list[float]) -> None:
        """Jobs have ended. `seconds` has the duration of each call of the handler that returned."""

    def stopped(self) -> None:
        """The worker has ended."""


class Staff(Protocol):
    """Who runs a worker's jobs: processes, or in a test a thread."""

    @property
    def idle(self) -> int: ...
    @property
    def busy(self) -> bool: ...
    @property
    def gone(self) -> bool: ...
    def hire(self, *, everyone: bool) -> None: ...
    async def handlers_loaded(self) -> None: ...
    async def watch(self, outages: Outages) -> None: ...
    def wake(self, *, everyone: bool = True) -> None: ...
    def renew(self, set_out: float) -> None: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...


class Worker:
    def __init__(
        self,
        stores: Stores,
        steps: Sequence[Step],
        processes: int | None,
        observer: Observer | None,
        staff: Callable[..., Staff],
    ) -> None:
        if not steps:
            raise UsageError("the project has no profiles, so there is nothing to work on")
        if processes is not None and not 1 <= processes <= 1024:
            raise UsageError("processes takes a number from 1 to 1024")
        self.stores, self.steps, self.name = stores, steps, secrets.token_hex(8)
        self.outages = Outages(stores.config)
        self.observer = observer or Observer()
        self._crew = staff(stores, steps, self.name, processes or host.cores(), self._heard)
        self._relay = Relay(stores, self.name)
        self._by_group = {step.topic: step for step in steps}
        self._subscriptions = [(step.topic, topic) for step in steps for topic in step.topics]
        self._intakes: dict[tuple[str, str], tuple[Intake, asyncio.Task[None]]] = {}
        self._lease = workers.lease_of(steps)
        self._beat = self._stirred = 0.0
        self._sent = 0.0
        """When the relay last came to rest. Busy runners' fan-outs gather, and go out together."""
        self.ended_in: str | None = None
        """The outage in which it stopped."""
        self._poked, self._unsent, self._changed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._stop = asyncio.Event()

    @property
    def troubles(self) -> list[str]:
        """Why the worker cannot work now; empty when it can."""
        found = [f"{what} is unavailable: {cause}" for what, cause in self.outages.current.items()]
        if not found and clock() > self._beat + self._lease:
            found.append("no heartbeat has reached the ledger")
        return found + ["it is stopping"] * self._stop.is_set()

    def stop(self) -> None:
        """Let the jobs in flight finish, and start no new one."""
        self._stop.set()
        self._crew.stop()

    @property
    def stopping(self) -> bool:
        return self._stop.is_set()

    def _heard(self, news: dict[str, Any]) -> None:
        if tally := news.get("tally"):
            self.observer.jobs(**tally)
        if failure := news.get("failure"):
            level, fate = _FATES[failure["state"]]
            call = f", call {failure['counter']:,}" if (failure["counter"] or 0) > 1 else ""
            which = f'profile "{failure["profile"]}"{call}, attempt {failure["attempt"]}'
            text = f"{which}: {failure['error']} ({fate}; run {failure['run']})"
            log.log(level, "%s", text, extra={"facts": failure})
        if outage := news.get("outage"):
            self.outages.report(*outage)
        if step := news.get("over"):
            self.outages.over(step)
        if news.get("send"):
            self._unsent.set()
        self._poked.set()
        self._changed.set()

    @asynccontextmanager
    async def prepared(self, *, patient: bool, eager: bool) -> AsyncIterator[None]:
        """Load the handlers and reach the servers. An `eager` worker starts all its processes at once."""
        interval = sys.getswitchinterval()
        sys.setswitchinterval(0.0005)  # a thread that holds the ledger's lock must not queue for the GIL
        try:
            self._crew.hire(everyone=eager)
            databases = [
                self.stores.database(name) for name in {step.transaction for step in self.steps} if name
            ]
            for step in self.steps:
                if step.mongo_import:
                    self.stores.config.connection(step.mongo_import.connection)
            assert self.stores.payloads and self.stores.bus
            if not patient:
                await asyncio.gather(
                    self.stores.connect(), *(asyncio.to_thread(each.ping) for each in databases)
                )
                for database in databases:
                    database.engine.dispose()
            await self._crew.handlers_loaded()
            self.observer.started(self)
            yield
        finally:
            self._crew.close()
            sys.setswitchinterval(interval)
            self.observer.stopped()

    async def work(self, until: Callable[[], Awaitable[bool]] | None = None) -> None:
        """Work until told to stop, or until the condition holds."""
        self._greeting = logging.DEBUG if until else logging.INFO
        try:
            async with asyncio.TaskGroup() as tasks:
                background = [
                    tasks.create_task(each) for each in (self._serve(), self._crew.watch(self.outages))
                ]
                if until:
                    background.append(tasks.create_task(self._stop_when(until)))
                await self._stop.wait()
                while not self._crew.gone:
                    await asyncio.sleep(0.005)
                await asyncio.gather(*(intake.last_commit() for intake, _ in self._intakes.values()))
                if self.outages.current or not self._beat:
                    self.ended_in = self.troubles[0]
                for task in background:
                    task.cancel()
        except BaseExceptionGroup as group:
            raise _first(group) from None
        finally:
            self._crew.close()
            if self._beat:
                with suppress(OutageError, TimeoutError):
                    await asyncio.wait_for(self.stores.ledger.writing(self._leave), 3)
        with suppress(OutageError):
            if not self.ended_in:
                await chores.tidy(self.stores)

    def _leave(self, tx: Tx) -> None:
        claims.take_back(tx, "worker = :worker", worker=self.name)
        workers.leave(tx, self.name)

    async def _stop_when(self, until: Callable[[], Awaitable[bool]]) -> None:
        while not self._beat or not await self.outages.persist(until):
            await asyncio.sleep(0.03 if self._crew.busy else 0.005)
            await _wait(self._changed, 0.2)
        self.stop()

    async def _serve(self) -> None:
        await self.outages.persist(self.stores.connect)
        ledger, began = self.stores.ledger, clock()
        async with asyncio.TaskGroup() as tasks:
            # Before the first write, since a frozen worker may hold the ledger's lock.
            tasks.create_task(self._every(min(0.5, self._lease / 5), lambda: self._take_over(began)))
            await self.outages.persist(lambda: ledger.writing(self._subscribe))
            await self.outages.persist(self._relay.log_refused_publications)
            tasks.create_task(self._every(self._lease / 10, lambda: self._heartbeat(tasks), witness=self))
            tasks.create_task(self._every(0, self._look))
            tasks.create_task(self._keep_sending())
            tasks.create_task(self._every(1, self._end_pauses))
            tasks.create_task(self._every(2, lambda: chores.tidy(self.stores)))
            await asyncio.sleep(0.15)  # a short run pays neither for more processes nor for pruning
            self._crew.hire(everyone=True)
            await asyncio.sleep(5)
            await self._every(_PRUNE_SECONDS, lambda: chores.prune(self.stores))

    def _subscribe(self, tx: Tx) -> None:
        cursors.subscribe(tx, list(self.steps))
        refusals.forget_reads(tx, self._by_group)  # they may have been lifted; if not, they are met again

    async def _every(self, seconds: float, work: Callable[[], Awaitable[None]], witness: Any = None) -> None:
        while True:
            await self.outages.persist(work, witness)
            await asyncio.sleep(seconds)

    async def _heartbeat(self, tasks: asyncio.TaskGroup) -> None:
        set_out = clock()
        # A frozen server keeps its connections, so there is no error to wait for.
        silence = partial(self.outages.report, self, "the ledger", "it does not answer")
        alarm = asyncio.get_running_loop().call_later(_SILENCE_SECONDS, silence)
        try:
            mine = await self.stores.ledger.writing(
                workers.heartbeat, self.name, Identity.of(), self.steps, self._crew.idle
            )
        finally:
            alarm.cancel()
        self._crew.renew(set_out)
        if not self._beat:
            self._crew.wake()
            log.log(self._greeting, "working on %s", ", ".join(dict.fromkeys(s.owner for s in self.steps)))
        self._beat = set_out
        for lost in self._intakes.keys() - mine:
            self._intakes.pop(lost)[1].cancel()
        for group, topic in mine - self._intakes.keys():
            intake = Intake(
                self.stores, self._by_group[group], topic, self._queued, lambda: self._crew.idle > 0
            )
            self._intakes[group, topic] = intake, tasks.create_task(intake.run(self.outages))

    def _queued(self, has_work: bool) -> None:
        if has_work:
            self._crew.wake(everyone=False)  # the next look wakes the others, if there is more
        self._poked.set()
        self._changed.set()

    async def _take_over(self, began: float) -> None:
        locked_out = clock() > (self._beat or began) + min(2, self._lease / 2)
        if await chores.take_over(self.stores, self.name, self._by_group, locked_out=locked_out):
            self._poked.set()

    def _due(self, tx: Tx) -> tuple[bool, bool]:
        sql = f"SELECT EXISTS (SELECT 1 {claims.CLAIMABLE}), EXISTS (SELECT 1 {outbox.SENDABLE})"
        ready, unsent = tx.one(sql, groups=list(self._by_group), sender=self.name)
        return ready, unsent

    async def _look(self) -> None:
        """Notice work that another process has made, or whose time has come."""
        ready, unsent = await self.stores.ledger.reading(self._due)
        if ready and self._crew.idle:
            self._crew.wake()
        if unsent and clock() > self._sent + _GATHER_SECONDS * self._crew.busy:
            self._unsent.set()
        if ready or unsent or self._crew.busy:
            self._stirred = clock()
        await asyncio.sleep(_BUSY_LOOK_SECONDS)
        await _wait(self._poked, _LOOK_SECONDS if clock() < self._stirred + 3 else _IDLE_LOOK_SECONDS)

    async def _end_pauses(self) -> None:
        """A runner's outage is also over when its step has nothing left to run, thanks to another worker."""
        for step in self.steps:
            if self.outages.has_seen(step.name) and not await self.stores.ledger.reading(
                claims.any_in, step.topic, "ready", "running"
            ):
                self.outages.over(step.name)

    async def _keep_sending(self) -> None:
        while True:
            await self._unsent.wait()
            self._unsent.clear()
            await self.outages.persist(self._send)

    async def _send(self) -> None:
        self._sent = math.inf
        try:
            while await self._relay.round():
                self._changed.set()
        finally:
            self._sent = clock()
        self._changed.set()
        self._poked.set()
        await self._relay.raise_if_stuck()

    async def is_drained(self) -> bool:
        """Nothing is running or due, and nothing was on the bus beyond the cursors that said so."""
        if self._crew.busy or await self.stores.ledger.reading(reports.at_rest, self._subscriptions) is None:
            return False
        if (rest := await self.stores.ledger.writing(reports.at_rest, self._subscriptions)) is None:
            return False
        for (_, topic), (identity, full, positions) in rest.items():
            try:
                info, bounds = await self.stores.bus.describe(topic), await self.stores.bus.bounds(topic)
            except RefusedError:  # its intake is about to record that
                return False
            if (identity is None or info is not None) and (info is None or info.identity != identity):
                return False
            if any(positions.get(part) != end for part, (_, end) in bounds.items() if part not in full):
                return False
        return True

    async def has_stopped(self, run: str) -> bool:
        """The run has ended, or is held with its alerts done."""
        ledger = self.stores.ledger
        if not await ledger.reading(reports.is_unfinished, run):
            return True
        if not await ledger.reading(reports.any_failed):
            return False
        return bool(
            await ledger.reading(reports.blockers, run) and await ledger.writing(reports.blockers, run)
        )


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
