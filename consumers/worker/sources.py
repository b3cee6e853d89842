"""The project's sources and schedules, as one worker runs those that fall to it."""

import asyncio
import pkgutil
from collections.abc import Callable, Sequence
from functools import partial

from tokenbus.backends.stores import Stores
from tokenbus.consumers.worker.outages import Outages
from tokenbus.contracts.profile import Step
from tokenbus.producers.sources.interface import Source
from tokenbus.producers.sources.outbox_table import OutboxTable

_LEASE_SECONDS = 0.5
_BLOCKED_SECONDS, _LONGEST_SLEEP = 0.25, 5
"""How soon to look again at a schedule whose last run is unfinished, and at one that may have changed."""


class Sources:
    """`on_events` is called when there may be something new in the outbox."""

    def __init__(
        self,
        stores: Stores,
        steps: Sequence[Step],
        worker: str,
        outages: Outages,
        on_events: Callable[[], None],
    ) -> None:
        self._stores, self._ledger, self._steps, self._worker = stores, stores.ledger, steps, worker
        self._outages, self._on_events = outages, on_events
        self._scheduled = [step for step in steps if step.schedule]
        found: list[Source] = [OutboxTable(stores, name) for name in stores.config.outboxes]
        self._sources = {source.name: source for source in found}

    async def start(self) -> None:
        """Take up the schedules, and start the runs that are due."""
        await self._ledger.configure_schedules.aio(self._steps)
        if self._scheduled:
            await self._fire()

    async def keep_schedules(self) -> None:
        while self._scheduled:
            wait = await self._outages.persist(self._fire)
            await asyncio.sleep(min(wait, _LONGEST_SLEEP) if wait > 0 else _BLOCKED_SECONDS)

    async def _fire(self) -> float:
        wait = await self._ledger.fire_schedules.aio(self._scheduled)
        self._on_events()
        return wait

    async def keep_sources(self, *, with_endless_ones: bool) -> None:
        """Run each source for as long as this worker has its lease. Those of steps never come to an end."""
        for step in self._steps if with_endless_ones else ():
            if step.source:
                kind = await asyncio.to_thread(pkgutil.resolve_name, step.source)
                self._sources[step.topic] = kind(self._stores, step)
        running: dict[str, asyncio.Task[None]] = {}
        lease = partial(self._ledger.lease_sources.aio, self._worker, list(self._sources))
        async with asyncio.TaskGroup() as tasks:
            while self._sources:
                mine = await self._outages.persist(lease)
                for lost in running.keys() - mine:
                    running.pop(lost).cancel()
                for name in mine - running.keys():
                    running[name] = tasks.create_task(self._run(self._sources[name]))
                await asyncio.sleep(_LEASE_SECONDS)

    async def _run(self, source: Source) -> None:
        def on_progress() -> None:
            self._outages.over(source)
            self._on_events()

        await self._outages.persist(lambda: source.run(on_progress), witness=source)

    async def are_drained(self) -> bool:
        return all([await source.is_drained() for source in self._sources.values()])
