"""Fan-outs that are not yet on the bus. Any process can take one up, under a short lease.

Those of one key are sent one after another. Their order is fixed when a relay first looks at them, under
their topic's lock: one that commits late may have the lower number, and must not pass one that has begun.
A fan-out that has to wait names the one that it waits for, and costs nothing until that one moves on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import ColumnElement, FromClause, Select, and_, case, func, or_, select, update

from tokenbus.backends.ledger import fanouts
from tokenbus.backends.ledger.progress import Progress
from tokenbus.backends.ledger.tables import FANOUTS, OUTBOX, UNEXAMINED
from tokenbus.backends.ledger.transaction import P, Row, Tx, among
from tokenbus.contracts.fanout import FanOut
from tokenbus.contracts.messages import STREAM_KEY, outbox_key
from tokenbus.contracts.states import FanOutState

LEASE = 5.0
_AT_ONCE, _BYTES_AT_ONCE = 2000, 4_000_000


@dataclass
class Sending:
    fanout: FanOut
    key: bytes | None
    """By which it keeps its order in the outbox."""
    sent: int
    spooled: int
    partitions: int
    """How many the topic had when the fan-out began, so that it keeps its partitions; 0 if not known yet."""
    ahead: dict[int, int] = field(default_factory=dict)
    """For each lane that a broken-off round took beyond `sent`, its last counter that needs no sending."""
    diverted: set[int] = field(default_factory=set)
    """The counters of a bundle's events that other fan-outs send."""
    has_left_stream: bool = False
    """It was diverted whole during this round, and waits for its turn under its own key."""

    @property
    def is_in_stream(self) -> bool:
        return self.key == STREAM_KEY

    @property
    def is_whole(self) -> bool:
        return self.sent >= self.fanout.total


class _Examined(NamedTuple):
    """An outbox row, as the next one of its key needs to know it."""

    fanout: str
    turn: int
    has_lanes: bool
    is_calls: bool
    waits_for: str | None
    is_taken: bool = False


def is_free(row: FromClause = OUTBOX) -> ColumnElement[bool]:
    """Say that an outbox row waits for nothing but a relay."""
    return and_(row.c.waits_for.is_(None), row.c.refused.is_(None))


def is_refused() -> ColumnElement[bool]:
    """Say that an outbox row waits for `retry`, `skip` or `cancel`."""
    return and_(OUTBOX.c.refusals > 0, OUTBOX.c.refused.is_not(None))  # the first is what has an index


def is_sendable() -> ColumnElement[bool]:
    """Say that an outbox row is free, and under no lease but that of `P.sender`."""
    return and_(is_free(), or_(OUTBOX.c.leased_until < P.now, OUTBOX.c.sender == P.sender))


def with_head_of_key() -> tuple[FromClause, FromClause]:
    """Join each outbox row to the first of its key, which decides whether any of them moves.

    Gives that too.
    """
    head, other = OUTBOX.alias("head"), OUTBOX.alias("other")
    first = select(other.c.seq).where(other.c.topic == OUTBOX.c.topic, other.c.key == OUTBOX.c.key)
    first = first.order_by(other.c.turn, other.c.seq).limit(1).correlate(OUTBOX)
    return OUTBOX.join(head, head.c.seq == func.coalesce(first.scalar_subquery(), OUTBOX.c.seq)), head


def _candidates(*conditions: ColumnElement[bool]) -> Select[Any]:
    """Select sendable rows, each with the row before it and any sent fan-out whose end it waits for."""
    other, begun = OUTBOX.alias("other"), FANOUTS.alias("begun")
    earlier = select(other.c.seq).where(
        other.c.topic == OUTBOX.c.topic, other.c.key == OUTBOX.c.key, other.c.turn < OUTBOX.c.turn
    )
    previous = earlier.order_by(other.c.turn.desc()).limit(1).scalar_subquery()
    # One key keeps fan-outs in order by itself. Lanes are several keys, so there the later one waits here.
    running = select(begun.c.id).where(
        begun.c.state == FanOutState.SENT,
        begun.c.topic == OUTBOX.c.topic,
        begun.c.key == OUTBOX.c.key,
        fanouts.is_not_cancelled(begun),
    )
    in_the_way = case(
        (OUTBOX.c.key.is_(None), None),
        (FANOUTS.c.lanes > 1, running.order_by(begun.c.seq.desc()).limit(1).scalar_subquery()),
        else_=running.where(begun.c.lanes > 1).order_by(begun.c.lanes).limit(1).scalar_subquery(),
    )
    size = func.length(FANOUTS.c.spec) + func.coalesce(func.length(OUTBOX.c.body), 0)
    return (
        select(*OUTBOX.c["seq", "fanout", "topic", "key", "turn"], *FANOUTS.c["lanes", "group_name"])
        .add_columns(size.label("size"), previous.label("previous"), in_the_way.label("in_the_way"))
        .join_from(OUTBOX, FANOUTS, FANOUTS.c.id == OUTBOX.c.fanout)
        .where(is_sendable(), *conditions)
        .order_by(OUTBOX.c.turn, OUTBOX.c.seq)
        .limit(_AT_ONCE)
    )


def topic_lock(topic: str) -> str:
    return f"outbox {topic}"


def take(tx: Tx, sender: str, partitions: Mapping[str, int], only: FanOut | None = None) -> list[Sending]:
    """Lease the oldest fan-outs that may be sent now; with `only`, that one and the others of its key."""
    topics = [only.target.topic] if only else _topics_to_send(tx, sender)
    tx.lock(map(topic_lock, topics))
    rows, examined = _look(tx, sender, topics, only)
    if awaited := {each.waits_for for each in examined.values() if each.waits_for}:
        # Their rows are locked and all is decided again, or one could move on and wake nobody.
        locked = _lock_fanouts(tx, awaited)
        rows, examined = _look(tx, sender, topics, only)
    else:
        locked = set()

    _store(tx, rows, examined, locked)
    taken = [row for row in rows if examined[row.seq].is_taken]
    for topic in {row.topic for row in taken}:
        _lease(tx, sender, [row.seq for row in taken if row.topic == topic], partitions.get(topic))
    return _sendings(tx, [row.seq for row in taken])


def _topics_to_send(tx: Tx, sender: str) -> list[str]:
    def topics() -> Select[str]:
        first = (
            select(OUTBOX.c.topic).where(is_sendable()).order_by(OUTBOX.c.turn, OUTBOX.c.seq).limit(_AT_ONCE)
        )
        return select(first.subquery().c.topic).distinct()

    return tx.column(topics, sender=sender)


def _look(
    tx: Tx, sender: str, topics: list[str], only: FanOut | None
) -> tuple[list[Row], dict[int, _Examined]]:
    """Read and examine the sendable rows."""
    while True:
        rows = _read(tx, sender, topics, only)
        examined = _examine(tx, rows)
        # One that another relay has sent between the two statements was seen by neither.
        if all(row.previous in examined for row in rows if row.previous):
            return rows, examined


def _read(tx: Tx, sender: str, topics: list[str], only: FanOut | None) -> list[Row]:
    if not only:
        rows = tx.over(lambda: _candidates(among(OUTBOX.c.topic, P.some)), topics, sender=sender)
    elif (key := outbox_key(only)) is None:
        rows = tx.all(lambda: _candidates(OUTBOX.c.fanout == P.id), sender=sender, id=only.id)
    else:
        rows = tx.all(
            lambda: _candidates(OUTBOX.c.topic == P.topic, OUTBOX.c.key == P.key),
            sender=sender,
            topic=topics[0],
            key=key,
        )
    room = _BYTES_AT_ONCE
    for count, row in enumerate(rows):
        if room <= 0:
            return rows[:count]
        room -= row.size
    return rows


def _examine(tx: Tx, rows: Sequence[Row]) -> dict[int, _Examined]:
    """Decide for each row, in order, whether it can be sent now or else whom it waits for."""
    others = tx.over(
        lambda: (
            select(*OUTBOX.c["seq", "fanout", "turn", "waits_for"], *FANOUTS.c["lanes", "group_name"])
            .join_from(OUTBOX, FANOUTS, FANOUTS.c.id == OUTBOX.c.fanout)
            .where(among(OUTBOX.c.seq, P.some))
        ),
        {row.previous for row in rows if row.previous} - {row.seq for row in rows},
    )
    examined = {
        row.seq: _Examined(row.fanout, row.turn, row.lanes > 1, bool(row.group_name), row.waits_for)
        for row in others
    }
    newest: dict[tuple[str, bytes], _Examined] = {}
    for row in rows:
        is_new, before = row.turn == UNEXAMINED, examined.get(row.previous)
        if is_new and row.key is not None:
            before = newest.get((row.topic, row.key), before)
        if before and before.is_calls and (before.has_lanes or row.lanes > 1):
            waits_for = before.fanout
        elif before and not before.is_taken:
            waits_for = before.waits_for or before.fanout
        else:
            waits_for = row.in_the_way
        turn = max(row.seq, before.turn + 1 if before else 0) if is_new else row.turn
        each = _Examined(
            row.fanout, turn, row.lanes > 1, bool(row.group_name), waits_for, is_taken=not waits_for
        )
        examined[row.seq] = each
        if is_new:
            newest[row.topic, row.key] = each
    return examined


def _lock_fanouts(tx: Tx, ids: set[str]) -> set[str]:
    rows = tx.over(
        lambda: (
            select(FANOUTS.c.id)
            .where(among(FANOUTS.c.id, P.some))
            .order_by(FANOUTS.c.seq.desc())
            .with_for_update()
        ),
        ids,
    )
    return {row.id for row in rows}


def _store(tx: Tx, rows: Sequence[Row], examined: dict[int, _Examined], locked: set[str]) -> None:
    """Write what `_lease` does not: whom a row waits for, and a turn that is not its own number."""
    changes: dict[int, dict[str, Any]] = {}
    for row in rows:
        each = examined[row.seq]
        if not each.is_taken:
            waits_for = each.waits_for if each.waits_for in locked else None  # else it is looked at again
            changes[row.seq] = {
                "turn": each.turn,
                "waits_for": waits_for,
                "sender": None,
                "leased_until": 0.0,
            }
        elif each.turn not in (row.seq, row.turn):
            changes[row.seq] = {"turn": each.turn}
    tx.update(OUTBOX.c.seq, changes)


def _lease(tx: Tx, sender: str, seqs: list[int], partitions: int | None) -> None:
    tx.over(
        lambda: (
            update(OUTBOX)
            .where(among(OUTBOX.c.seq, P.some))
            .values(
                sender=P.sender,
                leased_until=P.now + LEASE,
                partitions=func.coalesce(OUTBOX.c.partitions, P.partitions),
                turn=case((OUTBOX.c.turn == UNEXAMINED, OUTBOX.c.seq), else_=OUTBOX.c.turn),
            )
        ),
        seqs,
        sender=sender,
        partitions=partitions,
    )


def _sendings(tx: Tx, seqs: list[int]) -> list[Sending]:
    rows = tx.over(
        lambda: (
            select(*OUTBOX.c["seq", "key", "body", "partitions", "lanes_ahead", "diverted"])
            .add_columns(*FANOUTS.c["spec", "sent", "spooled"])
            .join_from(OUTBOX, FANOUTS, FANOUTS.c.id == OUTBOX.c.fanout)
            .where(among(OUTBOX.c.seq, P.some))
        ),
        seqs,
    )
    found = {
        row.seq: Sending(
            replace(fanouts.decode(row.spec), outbox=row.body),
            row.key,
            row.sent,
            row.spooled,
            row.partitions or 0,
            lanes_ahead(row),
            {counter for counter in msgpack.decode(row.diverted) if counter > row.sent}
            if row.diverted
            else set(),
        )
        for row in rows
    }
    return [found[seq] for seq in seqs if seq in found]


def lanes_ahead(row: Row) -> dict[int, int]:
    return msgpack.decode(row.lanes_ahead, type=dict[int, int]) if row.lanes_ahead else {}


def store_lanes_ahead(tx: Tx, fanout_id: str, counters: Mapping[int, int]) -> None:
    tx.update(OUTBOX.c.fanout, {fanout_id: {"lanes_ahead": msgpack.encode(counters)}})


def record(tx: Tx, sent: list[Sending]) -> None:
    """Note how far the bus has these fan-outs."""
    progress = tx.pending(Progress)
    for each in sent:
        change = progress.changes[each.fanout.id]
        change.sent, change.is_sent = (each.sent, each.spooled), each.is_whole
    progress.advance()
    for each in sent:
        if ahead := {lane: counter for lane, counter in each.ahead.items() if counter > each.sent}:
            store_lanes_ahead(tx, each.fanout.id, ahead)


def renew(tx: Tx, sender: str, ids: list[str]) -> None:
    """Extend the lease on fan-outs whose round is still being sent."""
    tx.over(
        lambda: (
            update(OUTBOX)
            .where(among(OUTBOX.c.fanout, P.some), OUTBOX.c.sender == P.sender)
            .values(leased_until=P.now + LEASE)
        ),
        ids,
        sender=sender,
    )


def give_back(tx: Tx, sender: str, topic: str | None = None, pause: float = 0) -> None:
    """End a sender's leases, on one topic or on all.

    Nobody takes those fan-outs up before the pause is over.
    """
    tx.run(
        lambda: (
            update(OUTBOX)
            .where(
                is_free(),
                OUTBOX.c.sender == P.sender,
                OUTBOX.c.topic == func.coalesce(P.topic, OUTBOX.c.topic),
            )
            .values(sender=None, leased_until=P.until)
        ),
        sender=sender,
        topic=topic,
        until=tx.now + pause if pause else 0.0,
    )


def has_sendable(tx: Tx, sender: str) -> bool:
    found = tx.value(
        lambda: select(OUTBOX.c.seq).where(is_sendable()).order_by(OUTBOX.c.turn, OUTBOX.c.seq).limit(1),
        sender=sender,
    )
    return found is not None


def has_free(tx: Tx) -> bool:
    """Tell whether anything is being sent, or will be without any job's or person's doing."""
    return (
        tx.value(lambda: select(OUTBOX.c.seq).where(is_free()).order_by(OUTBOX.c.turn, OUTBOX.c.seq).limit(1))
        is not None
    )


def head_for(tx: Tx, fanout_id: str) -> Row:
    """Give the first outbox row of a fan-out's key. None if the fan-out is sent."""

    def head() -> Select[Any]:
        joined, first = with_head_of_key()
        return (
            select(*first.c["fanout", "waits_for", "refused"])
            .select_from(joined)
            .where(OUTBOX.c.fanout == P.id)
        )

    return tx.one(head, id=fanout_id)


def is_on_its_way(tx: Tx, fanout_id: str) -> bool:
    """Tell whether a fan-out is unsent, and not because of a refusal or the jobs of an earlier one."""
    head = head_for(tx, fanout_id)
    return bool(head) and head.waits_for is None and head.refused is None


def diverted_of(tx: Tx, run: str) -> list[FanOut]:
    """List the unsent fan-outs to which a run's events were diverted."""
    specs = tx.column(
        lambda: (
            select(FANOUTS.c.spec)
            .join_from(OUTBOX, FANOUTS, FANOUTS.c.id == OUTBOX.c.fanout)
            .where(OUTBOX.c.is_diverted, FANOUTS.c.run == P.run)
            .order_by(OUTBOX.c.seq)
        ),
        run=run,
    )
    return [replace(fanouts.decode(spec), is_streamed=False) for spec in specs]


def stands_at(tx: Tx, fanout_id: str, sent: int) -> bool:
    """Tell whether a fan-out is on its way, and has got no further than this."""
    now_sent = tx.value(lambda: select(FANOUTS.c.sent).where(FANOUTS.c.id == P.id), id=fanout_id)
    return now_sent == sent and is_on_its_way(tx, fanout_id)
