"""What any worker does for the whole project: takeovers, and forgetting what is finished and old."""

import asyncio
import logging

from tokenbus.backends.bus import RefusedError
from tokenbus.backends.ledger import Tx, fanouts, files, history, replays, workers
from tokenbus.backends.stores import Stores
from tokenbus.consumers.child import kill_stray
from tokenbus.consumers.runner import session_of
from tokenbus.contracts.errors import OutageError
from tokenbus.contracts.profile import Step

log = logging.getLogger("tokenbus")


async def evict(stores: Stores, step: Step, runner: str) -> None:
    """Free the locks that a runner may still hold in its `transaction` database."""
    if step.transaction:
        database = stores.database(step.transaction)
        try:
            await asyncio.to_thread(database.evict, session_of(runner))
        finally:
            database.engine.dispose()


async def take_over(stores: Stores, worker: str, steps: dict[str, Step], *, locked_out: bool) -> bool:
    """Free the work of workers that are dead or silent. True if there was any."""
    ledger = stores.ledger
    others = await ledger.reading(workers.others, worker)
    if locked_out and stores.config.ledger_url.startswith("sqlite"):  # PostgreSQL frees such a lock itself
        for _, process, silent in others:
            if silent and process.frozen:
                log.warning("process %d is frozen while the ledger is locked; ending it", process.pid)
                process.kill()
    for other, process, _ in others:
        if process.gone:
            await ledger.writing(workers.leave, other)
    freed, outage = 0, None
    for epoch, group, runner in await ledger.reading(workers.lapsed, list(steps)):
        await asyncio.to_thread(kill_stray, runner)
        try:
            await evict(stores, steps[group], runner)
        except OutageError as error:  # its other work need not wait for this database
            outage = error
            continue
        freed += await ledger.writing(workers.take_over, epoch)
    if outage:
        raise outage
    return freed > 0


def _loose_ends(tx: Tx) -> tuple[list[str], list[str], bool]:
    cancelling = tx.value("SELECT 1 FROM fanouts WHERE halt > 1 AND state = 'open' LIMIT 1")
    return files.abandoned(tx), replays.stalled(tx), bool(cancelling)


async def tidy(stores: Stores) -> None:
    """Tie up what a crash or a cancel has left, and delete the files that nothing needs."""
    holders, stalled, cancelling = await stores.ledger.reading(_loose_ends)
    for holder in holders:
        await stores.ledger.writing(files.release, holder)
    for replay in stalled:
        await stores.ledger.writing(replays.abandon, replay)
    if cancelling:
        await stores.ledger.writing(fanouts.end_cancelled)
    await stores.sweep()


async def prune(stores: Stores) -> None:
    """Forget runs and messages that are finished and older than `history_days`."""
    ledger = stores.ledger
    before = await ledger.reading(lambda tx: tx.now) - stores.config.history_days * 86400
    for topic, identity in (await ledger.reading(history.own_topics)).items():
        try:
            await _trim(stores, topic, identity, before)
        except RefusedError as refusal:
            log.warning("%s; its old records stay", refusal)
    while await ledger.writing(history.prune, before):
        await asyncio.sleep(0.005)  # lets runners at the lock


async def _trim(stores: Stores, topic: str, identity: str, before: float) -> None:
    """Delete a topic's records that are finished and older than this time."""
    ledger, bus = stores.ledger, stores.bus
    if not (info := await bus.describe(topic)) or info.identity != identity:
        return
    limits = await ledger.reading(
        history.finished_before, topic, await bus.offsets_at(topic, int(before * 1000))
    )
    bounds = await bus.bounds(topic)
    if limits := {
        part: limit for part, limit in limits.items() if part in bounds and limit > bounds[part].start
    }:
        # This deletes nothing. It meets a refusal before the ledger tells replays that the records are gone.
        await bus.trim(topic, {part: bounds[part].start for part in limits})
        await ledger.writing(history.mark_trimmed, topic, before)
        await bus.trim(topic, limits)
