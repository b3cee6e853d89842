"""Fan-outs that are not yet on the bus. Any process can take one up, under a short lease."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import ColumnElement, FromClause, Select, and_, func, or_, select, update

from tokenbus.backends.ledger import fanouts
from tokenbus.backends.ledger.progress import Progress
from tokenbus.backends.ledger.tables import FANOUTS, OUTBOX
from tokenbus.backends.ledger.transaction import P, Row, Tx, among
from tokenbus.contracts.fanout import FanOut
from tokenbus.contracts.messages import STREAM_KEY

LEASE = 5.0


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


def topic_lock(topic: str) -> str:
    return f"outbox {topic}"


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
