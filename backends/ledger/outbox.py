"""Fan-outs that are not yet on the bus. Any process can take one up, under a short lease."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from tokenbus.backends.ledger import fanouts
from tokenbus.backends.ledger.connection import Tx
from tokenbus.contracts.fanout import FanOut

LEASE = 5.0
REFUSED, NEVER = "refused", 1e18
"""The sender and the lease of a fan-out that the bus has refused. Like any lease, it holds the key."""
_BUS = ""
"""In `lanes`, in place of a group: how far the bus has stored a lane."""

_EARLIER = "FROM fanouts e WHERE e.topic = f.topic AND e.key = f.key AND e.key IS NOT NULL AND e.seq < f.seq"
_UNFINISHED = f"{_EARLIER} AND e.state = 'open' AND e.grp IS NOT NULL AND e.halt < 2"
# One key keeps fan-outs in order by itself. Lanes are several keys, so there the later one waits here.
WAITS_FOR = f"""coalesce((SELECT e.run {_UNFINISHED} AND e.lanes > 1 LIMIT 1),
                         CASE WHEN f.lanes > 1 THEN (SELECT e.run {_UNFINISHED} LIMIT 1) END)"""
SENDABLE = f"""FROM fanouts f WHERE unsent = 1 AND (sender_until < :now OR sender = :sender)
    AND (key IS NULL OR {WAITS_FOR} IS NULL
         AND NOT EXISTS (SELECT 1 {_EARLIER} AND e.unsent = 1
                         AND e.sender_until >= :now AND e.sender <> :sender))"""
# The refused fan-out that holds an unsent one: itself, or the first unsent one of its key.
HELD_BY = f"""CASE WHEN f.sender = '{REFUSED}' THEN f.id
    ELSE (SELECT CASE WHEN e.sender = '{REFUSED}' THEN e.id END {_EARLIER} AND e.unsent = 1
          ORDER BY e.seq LIMIT 1) END"""
ON_ITS_WAY = f"unsent = 1 AND {HELD_BY} IS NULL AND {WAITS_FOR} IS NULL"


@dataclass
class Sending:
    fanout: FanOut
    sent: int
    spooled: int
    partitions: int
    """How many the topic had when the fan-out began, so that it keeps its partitions; 0 if not known yet."""
    ahead: dict[int, int] = field(default_factory=dict)
    """For each lane that a broken-off round took beyond `sent`, its last counter that needs no sending."""

    @property
    def is_whole(self) -> bool:
        return self.sent >= self.fanout.total


def take(tx: Tx, sender: str, partitions: Mapping[str, int], only: str | None = None) -> list[Sending]:
    """The oldest fan-outs that may be sent now; with `only`, that one and those before it on its key."""
    chain = (
        "AND (f.id = :only OR (f.topic, f.key) = (SELECT topic, key FROM fanouts WHERE id = :only))"
        if only
        else ""
    )
    sizes = "length(spec) + coalesce(length(outbox), 0)"
    ids, room = [], 4_000_000
    for fanout_id, size in tx.all(
        f"SELECT id, {sizes} {SENDABLE} {chain} ORDER BY seq LIMIT 200", sender=sender, only=only
    ):
        if room > 0:
            ids.append(fanout_id)
            room -= size
    if not ids:
        return []
    rows = tx.all(
        """SELECT id, topic, spec, outbox, sent, spooled, partitions,
                  EXISTS (SELECT 1 FROM lanes WHERE fanout = f.id AND grp = :bus) AS is_uneven
           FROM fanouts f WHERE id IN :ids ORDER BY seq""",
        ids=ids,
        bus=_BUS,
    )
    taken = [
        Sending(
            replace(fanouts.decode(row.spec), outbox=row.outbox),
            row.sent,
            row.spooled,
            row.partitions or partitions.get(row.topic, 0),
            lanes_ahead(tx, row.id) if row.is_uneven else {},
        )
        for row in rows
    ]
    lease = {"sender": sender, "until": tx.now + LEASE}
    tx.many(
        "UPDATE fanouts SET sender = :sender, sender_until = :until, partitions = :partitions WHERE id = :id",
        [{**lease, "id": each.fanout.id, "partitions": each.partitions or None} for each in taken],
    )
    return taken


def record(tx: Tx, sent: list[Sending]) -> None:
    tx.many(
        "UPDATE fanouts SET sent = :sent, spooled = :spooled WHERE id = :id AND sent < :sent",
        [{"id": each.fanout.id, "sent": each.sent, "spooled": each.spooled} for each in sent],
    )
    for each in sent:
        record_lanes(tx, each.fanout.id, {lane: at for lane, at in each.ahead.items() if at > each.sent})
    if whole := [each.fanout.id for each in sent if each.is_whole]:
        fanouts.mark_sent(tx, whole)


def lanes_ahead(tx: Tx, fanout_id: str) -> dict[int, int]:
    sql = "SELECT lane, counter FROM lanes WHERE fanout = :id AND grp = :bus"
    return dict(tx.all(sql, id=fanout_id, bus=_BUS))


def record_lanes(tx: Tx, fanout_id: str, counters: Mapping[int, int]) -> None:
    rows = [
        {"fanout": fanout_id, "grp": _BUS, "lane": lane, "counter": counter, "touched": tx.now}
        for lane, counter in counters.items()
    ]
    update = "DO UPDATE SET counter = :counter WHERE lanes.counter < :counter"
    tx.insert("lanes", *rows, conflict=f"ON CONFLICT (fanout, grp, lane) {update}")


def renew(tx: Tx, sender: str, ids: list[str]) -> None:
    """Extend the lease on fan-outs whose round is still being sent."""
    sql = "UPDATE fanouts SET sender_until = :until WHERE id IN :ids AND sender = :sender"
    tx.run(sql, ids=ids, sender=sender, until=tx.now + LEASE)


def give_back(tx: Tx, sender: str, topic: str | None = None, pause: float = 0) -> None:
    tx.run(
        "UPDATE fanouts SET sender = '', sender_until = :until"
        " WHERE unsent = 1 AND sender = :sender AND topic = coalesce(:topic, topic)",
        sender=sender,
        topic=topic,
        until=tx.now + pause if pause else 0.0,
    )


def stands_at(tx: Tx, fanout_id: str, sent: int) -> bool:
    sql = f"SELECT 1 FROM fanouts f WHERE id = :id AND sent = :sent AND {ON_ITS_WAY}"
    return bool(tx.value(sql, id=fanout_id, sent=sent))


def is_on_its_way(tx: Tx, fanout_id: str) -> bool:
    """Unsent, and not because of a refusal, or because it waits for the jobs of an earlier fan-out."""
    return bool(tx.value(f"SELECT 1 FROM fanouts f WHERE id = :id AND {ON_ITS_WAY}", id=fanout_id))
