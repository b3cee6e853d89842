"""Forgetting what is finished and old, and what no subscriber will ever read."""

import logging

from tokenbus.backends.bus import RefusedError
from tokenbus.backends.ledger import Unseen
from tokenbus.backends.stores import Stores

log = logging.getLogger("tokenbus")
_TRIES = 40


async def prune(stores: Stores) -> None:
    """Forget runs and messages that are finished and older than `history_days`."""
    ledger = stores.ledger
    before = await ledger.now.aio() - stores.config.history_days * 86400
    for topic, identity in (await ledger.own_topics.aio()).items():
        try:
            await _trim(stores, topic, identity, before)
        except RefusedError as refusal:
            log.warning("%s; its old records stay", refusal)
    await ledger.prune.aio(before)


async def _trim(stores: Stores, topic: str, identity: str, before: float) -> None:
    """Delete a topic's records that are finished and older than this time."""
    ledger, bus = stores.ledger, stores.bus
    if not (info := await bus.describe(topic)) or info.identity != identity:
        return
    limits = await ledger.finished_before.aio(topic, await bus.offsets_at(topic, int(before * 1000)))
    bounds = await bus.bounds(topic)
    if limits := {
        part: limit for part, limit in limits.items() if part in bounds and limit > bounds[part].start
    }:
        # This deletes nothing. It meets a refusal before the ledger tells replays that the records are gone.
        await bus.trim(topic, {part: bounds[part].start for part in limits})
        await ledger.mark_trimmed.aio(topic, before)
        await bus.trim(topic, limits)


class UnseenRecords:
    """Gives up on records that a group has passed over, so that their fan-outs end and their payloads go."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._fanouts: list[Unseen] = []
        self._ends: dict[str, dict[int, int]] = {}
        """Of their topics, from when they were listed. A busy group needs until a later look to get there."""
        self._tries = 0

    async def give_up(self, *, afresh: bool = False) -> bool:
        """Look once. True if anything was given up."""
        stores = self._stores
        if afresh or not self._fanouts or self._tries >= _TRIES:
            fanouts = await stores.ledger.unseen.aio()
            bounds = await stores.visible_bounds({each.topic for each in fanouts})
            self._ends = {
                topic: {n: each.end for n, each in parts.items()} for topic, parts in bounds.items()
            }
            self._fanouts, self._tries = fanouts, 0
        if not (fanouts := self._fanouts):
            return False
        self._tries += 1
        self._fanouts = await stores.ledger.give_up_unseen.aio(fanouts, self._ends)
        return len(self._fanouts) < len(fanouts)
