"""Taking events out of a topic's stream, to wait in the outbox under their own key (see `bundles.py`)."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import msgpack
from sqlalchemy import delete, select, update

from tokenbus.backends.ledger import outbox, subscribers
from tokenbus.backends.ledger.outbox import Sending
from tokenbus.backends.ledger.progress import Progress
from tokenbus.backends.ledger.tables import OUTBOX
from tokenbus.backends.ledger.transaction import P, Tx, among
from tokenbus.contracts.fanout import FanOut


class Diversion(NamedTuple):
    """Some events of a streamed fan-out, with the fan-outs that now hold them."""

    sending: Sending
    counters: list[int]
    fanouts: list[FanOut]


def keys(tx: Tx, topic: str) -> set[bytes]:
    """Find the topic's keys that have diverted events waiting."""
    found = tx.column(
        lambda: select(OUTBOX.c.key).where(OUTBOX.c.is_diverted, OUTBOX.c.topic == P.topic), topic=topic
    )
    return set(found) - {None}


def divert(tx: Tx, sender: str, sendings: list[Sending], diversion: Diversion) -> bool:
    """Divert events. False, and no change, if the sender has lost its lease.

    How far the round's `sendings` are is stored with it, or another relay would divert what has been sent.
    """
    source, progress = diversion.sending.fanout, tx.pending(Progress)
    tx.lock([outbox.topic_lock(source.target.topic)])
    row = tx.one(
        lambda: select(OUTBOX).where(OUTBOX.c.fanout == P.id, OUTBOX.c.sender == P.sender),
        id=source.id,
        sender=sender,
    )
    if not row:
        return False
    outbox.record(tx, sendings)
    if diversion.fanouts == [source]:  # a single event, which keeps its fan-out
        _leave_stream(tx, source, row.body, row.partitions)
        return True
    counters = sorted(diversion.sending.diverted.union(diversion.counters))
    tx.update(OUTBOX.c.fanout, {source.id: {"diverted": msgpack.encode(counters)}})
    change = progress.changes[source.id]
    change.diverted += len(diversion.counters)
    for group in subscribers.groups_of(tx, source.id):
        change.skipped[group] += len(diversion.counters)
    for fanout in diversion.fanouts:
        progress.start(fanout)
    progress.store_starts()
    _mark(tx, [fanout.id for fanout in diversion.fanouts])
    return True


def _leave_stream(tx: Tx, fanout: FanOut, body: bytes | None, partitions: int | None) -> None:
    """Move a fan-out to the end of its own key, and wake those that waited behind it."""
    tx.run(lambda: delete(OUTBOX).where(OUTBOX.c.fanout == P.id), id=fanout.id)
    row = {"fanout": fanout.id, "topic": fanout.target.topic, "key": fanout.key, "body": body}
    tx.insert(OUTBOX, [row | {"partitions": partitions, "is_diverted": True}])
    tx.run(lambda: update(OUTBOX).where(OUTBOX.c.waits_for == P.id).values(waits_for=None), id=fanout.id)


def _mark(tx: Tx, ids: Sequence[str]) -> None:
    tx.over(lambda: update(OUTBOX).where(among(OUTBOX.c.fanout, P.some)).values(is_diverted=True), ids)
