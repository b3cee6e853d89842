"""Replay barriers. While one stands, only the replay's slices run, and the group's other work waits."""

from sqlalchemy import delete, select, update

from tokenbus.backends.ledger.tables import CLAIMS, GROUPS, REPLAY_BARRIERS, SLICES
from tokenbus.backends.ledger.transaction import P, Tx
from tokenbus.contracts.states import SliceState


def put_up(tx: Tx, group: str, replay: str, staging_until: float | None) -> None:
    """Add a barrier, unless it stands, and ask the group's runners for their slices.

    Only with the whole lock.
    """
    if tx.value(
        lambda: select(REPLAY_BARRIERS.c.seq).where(REPLAY_BARRIERS.c.fanout == P.replay), replay=replay
    ):
        return
    tx.insert(REPLAY_BARRIERS, [{"group_name": group, "fanout": replay, "staging_until": staging_until}])
    refresh(tx, group)
    tx.run(
        lambda: (
            update(CLAIMS)
            .where(
                select(SLICES)
                .where(SLICES.c.epoch == CLAIMS.c.epoch, SLICES.c.group_name == P.group)
                .exists()
            )
            .values(must_apply=True)
        ),
        group=group,
    )


def refresh(tx: Tx, group: str) -> None:
    """Set whose slices the group may run, from its first barrier."""
    first = tx.one(
        lambda: (
            select(REPLAY_BARRIERS)
            .where(REPLAY_BARRIERS.c.group_name == P.group)
            .order_by(REPLAY_BARRIERS.c.seq)
            .limit(1)
        ),
        group=group,
    )
    replay = "" if not first else first.fanout if first.staging_until is None else None
    tx.update(GROUPS.c.name, {group: {"replay": replay}})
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
