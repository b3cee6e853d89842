"""Barriers for one key. A replay of that key runs beside the group's other keys, and only its own jobs wait.

A slice that one of them keeps from running is parked, by a time that never comes, until the barriers change.
"""

from collections.abc import Sequence

from sqlalchemy import select

from tokenbus.backends.ledger import queues as slice_queues
from tokenbus.backends.ledger.barriers import PARKED
from tokenbus.backends.ledger.queues import Queues
from tokenbus.backends.ledger.slices import Slice
from tokenbus.backends.ledger.tables import GROUPS, REPLAY_BARRIERS, SLICES
from tokenbus.backends.ledger.transaction import P, Row, Tx

_BESIDE_SECONDS = 0.1
"""How soon a replay looks again whether the job in flight on its key has ended."""


def any_stands(tx: Tx, group: str) -> bool:
    return bool(
        tx.value(lambda: select(GROUPS.c.has_key_barriers).where(GROUPS.c.name == P.group), group=group)
    )


def hold_back(queues: Queues, coming: list[Slice]) -> list[Slice]:
    """Keep the jobs that have to wait out of slices that are about to run. Gives the slices that may."""
    tx, group = queues.tx, coming[0].partition.group
    # Locked, so that a barrier is not lifted between this look and the commit of what it parks.
    standing = tx.all(
        lambda: (
            select(REPLAY_BARRIERS)
            .where(REPLAY_BARRIERS.c.group_name == P.group, REPLAY_BARRIERS.c.key.is_not(None))
            .order_by(REPLAY_BARRIERS.c.seq)
            .with_for_update(read=True)
        ),
        group=group,
    )
    return [each for each in coming if each.size and _may_run(queues, each, standing)]


def _may_run(queues: Queues, coming: Slice, standing: Sequence[Row]) -> bool:
    replay, topic = coming.partition.replay, coming.partition.topic
    if replay:
        if not (own := next((each for each in standing if each.fanout == replay), None)):
            return True
        first = next(each for each in standing if (each.topic, each.key) == (own.topic, own.key))
        if first is not own or own.staging_until is not None:
            coming.due = PARKED
            return False
        if holds_key(queues.tx, coming.partition.group, topic, own.key):
            coming.due = queues.tx.now + _BESIDE_SECONDS
            return False
        return True
    keys = {each.key for each in standing if each.topic == topic}
    if not any(message.key in keys for message in coming.messages):
        return True
    if coming.has_many_keys:
        queues.hand_over(coming, lambda message: message.key in keys)
        return bool(coming.size)
    coming.due = PARKED
    return False


def holds_key(tx: Tx, group: str, topic: str, key: bytes | None) -> bool:
    """Tell whether a runner holds a group's message of this key; with None, any message."""
    rows = tx.all(
        lambda: select(SLICES).where(SLICES.c.epoch.is_not(None), SLICES.c.group_name == P.group), group=group
    )
    if key is None:
        return bool(rows)
    held = slice_queues.load(tx, [row for row in rows if row.topic == topic])
    return any(message.key == key for each in held for message in each.messages)
