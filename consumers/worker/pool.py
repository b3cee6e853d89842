"""A worker's runner processes: starting them, watching them, and settling what a dead one leaves."""

import asyncio
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from tokenbus.backends import host
from tokenbus.backends.ledger import Applied
from tokenbus.backends.processes import clock
from tokenbus.backends.stores import Stores
from tokenbus.consumers.runner.shared_state import InFlight
from tokenbus.consumers.runner.tally import reports_of
from tokenbus.consumers.worker import launch, recovery, watchdog
from tokenbus.consumers.worker.handle import RunnerHandle
from tokenbus.consumers.worker.outages import Outages
from tokenbus.contracts.errors import OutageError, UsageError
from tokenbus.contracts.outcomes import Failed, Interrupted, Outcome
from tokenbus.contracts.profile import Step
from tokenbus.contracts.protocol import LedgerChanged, OutboxFilled, Report

log = logging.getLogger("tokenbus")
NO_LIMIT = sys.maxsize


class Runners(Protocol):
    """Who runs a worker's jobs: processes, or in a test a thread."""

    @property
    def wanting_work(self) -> int:
        """How many have a free place, and found nothing to claim."""

    @property
    def is_busy(self) -> bool: ...

    @property
    def have_ended(self) -> bool: ...

    def spawn(self, *, everyone: bool) -> None:
        """Start the runners. Unless everyone is asked for, start only those that cost nothing, or one."""

    async def handlers_loaded(self) -> None:
        """Wait until the handlers are imported, and raise what is wrong with them."""

    async def watch(self, outages: Outages) -> None:
        """Look after the runners until cancelled."""

    def wake(self, *, everyone: bool = True) -> None:
        """Let the runners look for work. Unless everyone is asked for, wake only one of the idle ones."""

    def renew(self, set_out: float) -> None:
        """Tell the runners that a heartbeat, which set out at this time, has reached the ledger."""

    def stop(self) -> None:
        """Let the jobs in flight finish, and start no more."""

    def close(self) -> None:
        """End the runners at once."""


class RunnerPool:
    def __init__(
        self, stores: Stores, steps: Sequence[Step], worker: str, size: int, listen: Callable[[Report], None]
    ) -> None:
        self._stores, self._steps, self._worker = stores, list(steps), worker
        self._size, self._listen = size, listen
        self._by_group = {step.topic: step for step in steps}
        self._shortest_lease = min(step.lease for step in steps)
        self._renewed = 0.0
        self._is_stopping = self._is_serving = False
        self._died = asyncio.Event()
        self._reapings: set[asyncio.Task[None]] = set()
        self._runners: list[RunnerHandle] = []

    def spawn(self, *, everyone: bool) -> None:
        count = self._size if everyone else min(self._size, launch.spares() or 1)
        while len(self._runners) + len(self._reapings) < count and not self._is_stopping:
            self._start(NO_LIMIT)

    def _start(self, most_jobs: int) -> None:
        runner = RunnerHandle(
            self._stores.config, self._steps, self._worker, most_jobs, self._listen, self._died.set
        )
        runner.header.renewed = self._renewed
        if self._is_serving:
            runner.wake()
        self._runners.append(runner)

    async def handlers_loaded(self) -> None:
        errors = await self._runners[0].loaded if self._runners else None
        if errors and not self._is_stopping:
            raise UsageError("\n".join(dict.fromkeys(errors)))

    @property
    def wanting_work(self) -> int:
        return sum(runner.header.wants_work for runner in self._runners)

    @property
    def is_busy(self) -> bool:
        return any(runner.loaded.done() and not runner.header.is_idle for runner in self._runners)

    @property
    def have_ended(self) -> bool:
        return not self._runners and not self._reapings

    def wake(self, *, everyone: bool = True) -> None:
        self._is_serving = True
        idle = [runner for runner in self._runners if runner.header.is_idle]
        for runner in self._runners:
            if everyone or runner not in idle[1:]:  # a busy one may just have found nothing
                runner.wake()

    def renew(self, set_out: float) -> None:
        now = clock()
        for runner in self._runners:
            if runner.header.has_lapsed(now):  # it must be dead before it could see the renewal
                runner.kill()
            else:
                runner.header.renewed = set_out
        self._renewed = set_out

    def stop(self) -> None:
        self._is_stopping = True
        for runner in self._runners:
            runner.header.stop = 1
            runner.wake()
            if not runner.loaded.done():
                runner.kill()

    async def watch(self, outages: Outages) -> None:
        async with asyncio.TaskGroup() as tasks:
            looks = 0
            while True:
                await self._until_next_look()
                looks += 1
                if looks % 8 == 0:
                    host.reap_orphans(spare={runner.process.pid for runner in self._runners})
                for runner in list(self._runners):
                    if runner.process.poll() is not None:
                        self._runners.remove(runner)
                        self._reapings.add(reaping := tasks.create_task(self._reap(runner, outages)))
                        reaping.add_done_callback(self._reaped)
                    elif looks % 8 == 0 and watchdog.is_frozen_for_good(runner, self._shortest_lease):
                        runner.kill()
                    elif reason := watchdog.broken_limit(runner, self._steps):
                        runner.kill(reason)
                    else:
                        # Before the job, so that the ledger can tell whether the runner has moved on since.
                        epoch, applied = runner.header.epoch, runner.header.applied
                        if job := watchdog.slow_job(runner):
                            tasks.create_task(self._make_way(runner, epoch, applied, job))

    async def _until_next_look(self) -> None:
        if self._is_stopping and any(runner.has_ended for runner in self._runners):
            seconds = 0.002
        elif all(runner.header.is_idle and not runner.has_ended for runner in self._runners):
            seconds = 0.2
        else:
            seconds = 0.025
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._died.wait()
        self._died.clear()

    async def _make_way(self, runner: RunnerHandle, epoch: int, applied: int, job: InFlight) -> None:
        """Apply what the runner has recorded, and let other runners have all but its slow job's key."""
        try:
            made_way = await self._stores.ledger.make_way.aio(runner.name, epoch, applied, job.jobs)
        except OutageError:
            made_way = None
            await asyncio.sleep(0.5)
        if made_way is None:
            runner.made_way_for = None
        self._report(made_way)

    def _report(self, applied: Applied | None) -> None:
        for report in reports_of(applied, self._by_group, {}) if applied else ():
            self._listen(report)
        self._listen(OutboxFilled() if applied and applied.has_filled_outbox else LedgerChanged())

    async def _reap(self, runner: RunnerHandle, outages: Outages) -> None:
        """Give the jobs of a dead runner their outcomes, free its claim, and replace it."""
        runner.close()
        outcomes = watchdog.last_outcomes(runner, self._stores.config, self._steps)
        with suppress(OutageError):  # the server goes on with a statement whose client is dead
            used = [self._steps[job.step] for job in runner.shared.in_flight()]
            await recovery.end_sessions(self._stores, used, runner.name)

        async def take_over() -> None:
            try:
                self._report(await self._stores.ledger.take_over.aio(runner.name, outcomes))
            except OutageError:
                if not self._is_stopping:  # else the next worker takes the claim over
                    raise

        await outages.persist(take_over)
        if not outcomes and (status := runner.process.returncode or 0) > 0 and not self._is_stopping:
            log.warning("a runner process ended with status %d; starting another", status)
            await asyncio.sleep(1)
        suspects = [each for each in outcomes if isinstance(each, Interrupted) and each.company]
        if suspects and not (runner.kill_reason and runner.kill_reason.is_memory):
            cause = "was killed, since a job would not yield," if runner.kill_reason else "died"
            log.warning(
                "a runner process %s with %d in flight; they run again in halves", cause, len(suspects)
            )
        if not self._is_stopping:
            self._start(self._most_jobs_after(runner, outcomes))

    def _most_jobs_after(self, runner: RunnerHandle, outcomes: list[Outcome]) -> int:
        """Halve a process's places when it has passed its memory limit, until one job is found to do that."""
        reason = runner.kill_reason
        if not reason or not reason.is_memory:
            return runner.most_jobs
        if any(isinstance(outcome, Failed) for outcome in outcomes):
            return NO_LIMIT
        if len(reason.jobs) == 1:
            log.warning("a runner process passed its memory_limit; starting another")
            return runner.most_jobs
        most = len(reason.jobs) // 2
        log.warning(
            "a runner process passed its memory_limit with %d jobs in flight; "
            "the next runs at most %d at once",
            len(reason.jobs),
            most,
        )
        return most

    def _reaped(self, reaping: "asyncio.Task[None]") -> None:
        self._reapings.discard(reaping)
        self._listen(LedgerChanged())

    def close(self) -> None:
        for runner in self._runners:
            runner.kill()
        for runner in self._runners:
            runner.close()
        self._runners.clear()
