"""Replay barriers. While one stands, only the replay's slices run, and the group's other work waits.

`key_barriers.py` has the rules for one that keeps only a key waiting.
"""

from sqlalchemy import case, delete, select, update

from tokenbus.backends.ledger import fanouts, permits
from tokenbus.backends.ledger.tables import GROUPS, REPLAY_BARRIERS, SLICES
from tokenbus.backends.ledger.transaction import P, Row, Tx, among
from tokenbus.contracts.states import SliceState

PARKED = 1e18
"""When a slice is due that waits for a barrier of its key."""


def _barrier(tx: Tx, replay: str) -> Row:
    return tx.one(lambda: select(REPLAY_BARRIERS).where(REPLAY_BARRIERS.c.fanout == P.replay), replay=replay)


def put_up(tx: Tx, group: str, topic: str, replay: str, staging_until: float | None) -> None:
    """Add a barrier, unless it stands, and ask the group's runners for their slices.

    Only with the whole lock.
    """
    if _barrier(tx, replay):
        return
    fanout = fanouts.get(tx, replay)
    key = fanout.key if fanout and not fanout.target.single else None
    if key is None:
        _widen_key_barriers(tx, group)
    row = {"group_name": group, "fanout": replay, "staging_until": staging_until, "topic": topic, "key": key}
    tx.insert(REPLAY_BARRIERS, [row])
    refresh(tx, group)
    permits.recall_slices(tx, [group])


def _widen_key_barriers(tx: Tx, group: str) -> None:
    """Make a group's barriers for single keys ones for all of it, so that replays keep their order."""
    replays = tx.column(
        lambda: (
            update(REPLAY_BARRIERS)
            .where(REPLAY_BARRIERS.c.group_name == P.group, REPLAY_BARRIERS.c.key.is_not(None))
            .values(key=None)
            .returning(REPLAY_BARRIERS.c.fanout)
        ),
        group=group,
    )
    tx.over(
        lambda: (
            update(SLICES)
            .where(SLICES.c.replay != "", among(SLICES.c.replay, P.some))
            .values(gate=SLICES.c.replay, due=case((SLICES.c.due >= PARKED, P.now), else_=SLICES.c.due))
        ),
        replays,
    )


def gate_of(tx: Tx, replay: str) -> str:
    """Give what a group's `replay` has to be for a slice of this replay, or of none, to run."""
    barrier = _barrier(tx, replay) if replay else None
    return "" if barrier and barrier.key is not None else replay


def refresh(tx: Tx, group: str) -> None:
    """Set whose slices the group may run, from its barriers, and free those that are parked."""
    tx.lock([f"barriers {group}"])  # or two that are lifted at once would each still see the other
    standing = tx.all(
        lambda: (
            select(REPLAY_BARRIERS)
            .where(REPLAY_BARRIERS.c.group_name == P.group)
            .order_by(REPLAY_BARRIERS.c.seq)
        ),
        group=group,
    )
    first = next((each for each in standing if each.key is None), None)
    replay = "" if not first else first.fanout if first.staging_until is None else None
    has_key_barriers = any(each.key is not None for each in standing)
    tx.update(GROUPS.c.name, {group: {"replay": replay, "has_key_barriers": has_key_barriers}})
    tx.run(
        lambda: (
            update(SLICES)
            .where(SLICES.c.group_name == P.group, SLICES.c.gate == "", SLICES.c.state == SliceState.READY)
            .where(SLICES.c.due >= PARKED)
            .values(due=P.now)
        ),
        group=group,
    )
    tx.has_work = True


def lift_if_done(tx: Tx, replay: str) -> None:
    """Let the group's newer work go on, if only dead letters are left of the replay."""
    # Under the row's lock, or two runners that end its last slices would each still see the other's.
    barrier = tx.one(
        lambda: select(REPLAY_BARRIERS).where(REPLAY_BARRIERS.c.fanout == P.replay).with_for_update(),
        replay=replay,
    )
    if not barrier or barrier.staging_until is not None:
        return
    if not tx.value(
        lambda: (
            select(SLICES.c.id)
            .where(SLICES.c.replay != "", SLICES.c.replay == P.replay, SLICES.c.state != SliceState.DEAD)
            .limit(1)
        ),
        replay=replay,
    ):
        take_down(tx, barrier.group_name, replay)


def take_down(tx: Tx, group: str, replay: str) -> None:
    tx.run(lambda: delete(REPLAY_BARRIERS).where(REPLAY_BARRIERS.c.fanout == P.replay), replay=replay)
    refresh(tx, group)
