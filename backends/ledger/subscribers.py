"""The subscribers that keep a fan-out's files, and its row with the variables, until they have run it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from sqlalchemy import delete, select, update

from tokenbus.backends.ledger import files
from tokenbus.backends.ledger.tables import FANOUTS, GROUPS, PENDING_SUBSCRIBERS, SUBSCRIPTIONS
from tokenbus.backends.ledger.transaction import P, Row, Tx, among
from tokenbus.contracts.fanout import FanOut

_PENDING = PENDING_SUBSCRIBERS


def _holder(fanout_id: str, group: str) -> str:
    return f"{fanout_id}@{group}"


def expect(tx: Tx, fanouts: Sequence[FanOut]) -> None:
    """Note each group, other than its target, that will read one of these new fan-outs."""
    readers: dict[str, list[Row]] = defaultdict(list)
    for row in tx.over(
        lambda: (
            select(SUBSCRIPTIONS.c.topic, GROUPS.c.name, GROUPS.c.backup_days)
            .join_from(SUBSCRIPTIONS, GROUPS, GROUPS.c.name == SUBSCRIPTIONS.c.group_name)
            .where(among(SUBSCRIPTIONS.c.topic, P.some))
        ),
        {fanout.target.topic for fanout in fanouts},
    ):
        readers[row.topic].append(row)
    rows, refs = [], []
    for fanout in fanouts:
        others = [each for each in readers[fanout.target.topic] if each.name != fanout.target.group]
        for _, group, days in others:
            rows.append(
                {"fanout": fanout.id, "group_name": group, "remaining": fanout.total, "backup_days": days}
            )
            refs += [(_holder(fanout.id, group), name) for name in fanout.files]
        if fanout.files and not others and not fanout.target.group:  # its backup_days are then history_days
            files.hold(tx, [(_holder(fanout.id, ""), name) for name in fanout.files])
            files.release(tx, [_holder(fanout.id, "")], fanout.target.backup_days)
    tx.insert(_PENDING, rows)
    files.hold(tx, refs)


def count(tx: Tx, counts: Mapping[tuple[str, str], int]) -> None:
    """Count the messages, by fan-out and group, that a subscriber has finished or will never get."""
    ids = {fanout_id for fanout_id, _ in counts}
    pending = tx.over(
        lambda: select(_PENDING.c.fanout, _PENDING.c.group_name).where(among(_PENDING.c.fanout, P.some)), ids
    )
    if changes := [
        {"id": each[0], "group": each[1], "count": counts[each]} for each in sorted(pending) if each in counts
    ]:
        tx.each(
            lambda: (
                update(_PENDING)
                .where(_PENDING.c.fanout == P.id, _PENDING.c.group_name == P.group)
                .values(remaining=_PENDING.c.remaining - P.count)
            ),
            changes,
        )
        ended = tx.over(
            lambda: (
                delete(_PENDING)
                .where(among(_PENDING.c.fanout, P.some), _PENDING.c.remaining <= 0)
                .returning(_PENDING)
            ),
            ids,
        )
        _release_files(tx, ended)


def groups_of(tx: Tx, fanout_id: str) -> list[str]:
    return tx.column(lambda: select(_PENDING.c.group_name).where(_PENDING.c.fanout == P.id), id=fanout_id)


def release_fanouts(tx: Tx, ids: Collection[str], least_days: float) -> None:
    """Stop waiting for any subscriber of these fan-outs."""
    ended = tx.over(lambda: delete(_PENDING).where(among(_PENDING.c.fanout, P.some)).returning(_PENDING), ids)
    _release_files(tx, ended, least_days)


def release(tx: Tx, fanout_id: str, group: str) -> None:
    """Stop waiting for one subscriber of one fan-out."""
    ended = tx.all(
        lambda: (
            delete(_PENDING)
            .where(_PENDING.c.fanout == P.id, _PENDING.c.group_name == P.group)
            .returning(_PENDING)
        ),
        id=fanout_id,
        group=group,
    )
    _release_files(tx, ended)


def release_subscription(tx: Tx, group: str, topic: str) -> None:
    """Stop waiting for a group that no longer reads a topic."""
    ended = tx.all(
        lambda: (
            delete(_PENDING)
            .where(
                _PENDING.c.group_name == P.group,
                select(FANOUTS).where(FANOUTS.c.id == _PENDING.c.fanout, FANOUTS.c.topic == P.topic).exists(),
            )
            .returning(_PENDING)
        ),
        group=group,
        topic=topic,
    )
    _release_files(tx, ended)


def _release_files(tx: Tx, ended: Iterable[Row], least_days: float = 0) -> None:
    holders: dict[float, list[str]] = defaultdict(list)
    for row in ended:
        holders[max(row.backup_days, least_days)].append(_holder(row.fanout, row.group_name))
    for days, each in holders.items():
        files.release(tx, each, days)
