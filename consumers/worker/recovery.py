"""Taking over from workers that are dead or silent, and finishing what a crash or a cancel has left."""

import asyncio
import logging
import os
from collections.abc import Iterable, Mapping

from tokenbus.backends.ledger import Applied
from tokenbus.backends.processes import Identity
from tokenbus.backends.stores import Stores
from tokenbus.consumers.runner.job_database import session_of
from tokenbus.contracts.errors import OutageError
from tokenbus.contracts.profile import Step

log = logging.getLogger("tokenbus")


def kill_stray(runner: str) -> None:
    """End another supervisor's runner on this host, whose lease has run out. It may hold a SQLite lock."""
    Identity.parse(runner).kill(os.killpg)


async def end_sessions(stores: Stores, steps: Iterable[Step], runner: str) -> None:
    """Free the locks that a runner may still hold in the `transaction` databases of these steps."""
    for connection in {step.transaction for step in steps if step.transaction}:
        database = stores.database(connection)
        try:
            await asyncio.to_thread(database.evict, session_of(runner))
        finally:
            database.engine.dispose()


async def take_over(
    stores: Stores, worker: str, steps: Mapping[str, Step], *, is_locked_out: bool
) -> list[Applied]:
    """Free the claims on these groups whose workers are dead or silent, and apply what they recorded."""
    ledger = stores.ledger
    others = await ledger.other_workers.aio(worker)
    if is_locked_out and stores.config.ledger_url.startswith("sqlite"):  # PostgreSQL frees such a lock itself
        for other in others:
            if other.is_silent and other.process.frozen:
                log.warning("process %d is frozen while the ledger is locked; ending it", other.process.pid)
                other.process.kill()
    for other in others:
        if other.process.gone:
            await ledger.leave.aio(other.id)
    freed, outage = [], None
    for runner, groups in (await ledger.lapsed_runners.aio()).items():
        if not (known := [steps[group] for group in groups if group in steps]):
            continue
        await asyncio.to_thread(kill_stray, runner)
        try:
            await end_sessions(stores, known, runner)
        except OutageError as error:  # other work need not wait for this database
            outage = error
            continue
        if applied := await ledger.take_over.aio(runner, None):
            freed.append(applied)
    if outage:
        raise outage
    return freed


async def clean_up(stores: Stores) -> None:
    """Undo what dead publishers and replays left, end cancelled fan-outs, and delete unneeded files."""
    ledger = stores.ledger
    left = await ledger.leftovers.aio()
    for holder in left.publishers:
        await ledger.release_files.aio([holder])
    for replay in left.replays:
        await ledger.abandon_replay.aio(replay)
    if left.has_cancelled_fanouts:
        await ledger.end_cancelled.aio()
    await stores.sweep()
