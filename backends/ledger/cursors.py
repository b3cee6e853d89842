"""How far each group has read its topics, and the taking in of what it reads."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenbus.backends.bus import Bounds
from tokenbus.backends.ledger import fanouts, slices
from tokenbus.backends.ledger.connection import Tx
from tokenbus.backends.ledger.slices import Place
from tokenbus.contracts.messages import Kind, Message
from tokenbus.contracts.profile import Step

_HERE = "grp = :grp AND topic = :topic"
_AHEAD_SHARED, _AHEAD_SLICES, _AHEAD = 50_000, 64, 10_000


class Source(NamedTuple):
    """What the ledger knows of the fan-out that a message names."""

    id: str
    run: str
    topic: str
    grp: str | None
    payload: str | None
    total: int
    lanes: int
    created: float


def subscribe(tx: Tx, steps: list[Step]) -> None:
    rows = [
        {"grp": s.topic, "topic": t, "profile": s.name, "days": s.backup_days}
        for s in steps
        for t in s.topics
    ]
    tx.insert(
        "subscriptions",
        *rows,
        conflict="ON CONFLICT (grp, topic) DO UPDATE SET profile = :profile, days = :days",
    )


def identity(tx: Tx, group: str, topic: str) -> str | None:
    """That of the topic as the group last saw it."""
    known: str | None = tx.value(f"SELECT identity FROM subscriptions WHERE {_HERE}", grp=group, topic=topic)
    return known


def positions(tx: Tx, group: str, topic: str) -> dict[int, int]:
    return dict(tx.all(f"SELECT part, pos FROM cursors WHERE {_HERE}", grp=group, topic=topic))


def unfinished_from(tx: Tx, group: str, topic: str) -> dict[int, int]:
    """For each partition, the offset before which all is finished or a dead letter, and on disk as such."""
    first = """(SELECT min(s.low) FROM slices s WHERE s.grp = c.grp AND s.topic = c.topic AND s.part = c.part
                AND s.state <> 'dead' AND s.replay = '')"""
    rows = tx.all(f"SELECT part, pos, {first} FROM cursors c WHERE {_HERE}", grp=group, topic=topic)
    return {part: position if low is None else min(low, position) for part, position, low in rows}


def place(
    tx: Tx, step: Step, topic: str, topic_identity: str, bounds: Mapping[int, Bounds], seen: Mapping[int, int]
) -> dict[int, int]:
    """Where to read on. Records that are gone unread become a failed job, which holds their partition.

    `seen` are the positions from before the bounds were asked for: another reader may have passed them since.
    """
    here = {"grp": step.topic, "topic": topic}
    known, before = identity(tx, step.topic, topic), positions(tx, step.topic, topic)
    anew = known not in (None, topic_identity)
    if anew:
        for table in ("cursors", "drops"):
            tx.run(f"DELETE FROM {table} WHERE {_HERE}", **here)
    for part in sorted(bounds.keys() | before.keys()):
        start, end = bounds.get(part, (0, 0))
        position, loss = before.get(part), None
        where = f'partition {part} of the topic "{topic}"'
        if position is None:
            position = end if step.start == "latest" and known is None and topic != step.topic else start
        elif anew:
            loss = f"{where} was deleted and made anew; what it held from offset {position} on is lost"
            position = start
        elif position < start:
            loss = f"offsets {position} to {start - 1} of {where} were deleted before they were read"
            position = start
        elif position > end and position == seen.get(part):
            loss = (
                f"{where} has lost offsets {end} to {position - 1}, and any after them that were not read yet"
            )
            position = end
        if part in bounds:
            row = {**here, "part": part, "pos": position, "lost": tx.now if loss else None}
            update = "DO UPDATE SET pos = :pos, lost = coalesce(:lost, cursors.lost)"
            tx.insert("cursors", row, conflict=f"ON CONFLICT (grp, topic, part) {update}")
        if loss:
            report = Message(
                0 if anew else before[part], int(tx.now * 1000), None, None, kind=Kind.LOSS, problem=loss
            )
            slices.enqueue(tx, Place(step.topic, topic, part), step, [report])
    tx.run(f"UPDATE subscriptions SET identity = :identity WHERE {_HERE}", identity=topic_identity, **here)
    return positions(tx, step.topic, topic)


def crowded(tx: Tx, group: str, topic: str, *, runners_idle: bool) -> set[int]:
    """The partitions of which enough is queued. Behind a held or busy key, idle runners may find others."""
    shared = "sum(CASE WHEN sharing > 0 THEN {} ELSE 0 END)".format
    rows = tx.all(
        f"SELECT part, {shared('size')}, {shared(1)}, sum(size) FROM slices WHERE {_HERE} AND state <> 'dead'"
        " AND replay = '' GROUP BY part",
        grp=group,
        topic=topic,
    )
    full = {part for part, messages, count, _ in rows if messages >= _AHEAD_SHARED or count >= _AHEAD_SLICES}
    enough = {part for part, messages, _, everything in rows if everything - messages >= _AHEAD}
    if enough and not runners_idle:
        idle = tx.column("SELECT groups FROM workers WHERE idle > 0 AND renewed + lease > :now")
        return full if any(group in groups.split() for groups in idle) else full | enough
    return full


class Read:
    """A partition's messages between two offsets, with the work that needs no lock done."""

    def __init__(self, step: Step, where: Place, start: int, end: int, messages: list[Message]) -> None:
        self.where, self.start, self.end, self.messages = where, start, end, messages
        self.has_fanouts = bool([message for message in messages if message.fanout])
        self.packed = slices.cut(where, messages, step.batch) if step.batch and not self.has_fanouts else None


def take_in(tx: Tx, step: Step, topic: str, topic_identity: str, reads: Sequence[Read]) -> bool | None:
    """Queue the messages and move each cursor. Gives whether they can run at once.

    None, and no change, if another reader has moved a cursor in the meantime.
    """
    same_topic = f"(SELECT identity FROM subscriptions WHERE {_HERE}) = :identity"
    here = {"grp": step.topic, "topic": topic}
    sql = f"SELECT part, pos FROM cursors WHERE {_HERE} AND {same_topic}"
    current = dict(tx.all(sql, identity=topic_identity, **here))
    if any(current.get(read.where.part) != read.start for read in reads):
        return None
    for read in reads:
        messages = _Admission(tx, read.where, read.messages).admit() if read.has_fanouts else read.messages
        if messages:
            slices.enqueue(tx, read.where, step, messages, read.packed)
    tx.many(
        f"UPDATE cursors SET pos = :pos WHERE {_HERE} AND part = :part",
        [{**here, "part": read.where.part, "pos": read.end} for read in reads],
    )
    return tx.has_work


def check(message: Message, row: Source | None, topic: str, own_topic: bool) -> str | None:
    """Why a message that claims to be from a fan-out is not. It cannot choose its payload or its profile."""
    if row is None:  # it may be another project's event, or older than the history
        if message.payload or (own_topic and message.kind == Kind.CALL):
            return "it names a fan-out that this ledger does not know"
        return None
    if row.topic != topic or row.run != message.run:
        return "its fan-out belongs to another topic or run"
    if message.payload != row.payload:
        return "it names a payload that is not its fan-out's"
    if not 0 < message.counter <= row.total or (message.counter - 1) % row.lanes != message.lane:
        return "its fan-out has no such call"
    return None


def sources(tx: Tx, messages: list[Message]) -> dict[str, Source]:
    ids = {message.fanout for message in messages if message.fanout}
    sql = "SELECT id, run, topic, grp, payload, total, lanes, created FROM fanouts WHERE id IN :some"
    return {row.id: Source(*row) for row in tx.among(sql, ids)}


class _Admission:
    """Drops the repeats that a resumed fan-out sends, and turns forged messages into dead letters."""

    def __init__(self, tx: Tx, where: Place, messages: list[Message]) -> None:
        self.tx, self.where, self.messages = tx, where, messages

    def admit(self) -> list[Message]:
        tx, (group, topic, *_) = self.tx, self.where
        rows = sources(tx, self.messages)
        ids = list({message.fanout for message in self.messages if message.fanout})
        sql = "SELECT fanout, lane, counter FROM lanes WHERE fanout IN :some AND grp = :grp"
        before = {(fanout, lane): counter for fanout, lane, counter in tx.among(sql, ids, grp=group)}
        last, taken, lost = dict(before), dict.fromkeys(ids, 0), dict[str, int]()
        admitted = []
        for message in self.messages:
            if name := message.fanout:
                row, lane = rows.get(name), (name, message.lane)
                why = check(message, row, topic, group == topic)
                previous = last.get(lane, 0)
                if not why and message.counter <= previous:
                    continue
                if not why and row and row.grp == group:
                    gap = (
                        message.counter - (previous + row.lanes if previous else message.lane + 1)
                    ) // row.lanes
                    if gap and self._lost_since(row.created):
                        lost[name] = lost.get(name, 0) + gap
                    elif gap:
                        why = "it comes before its turn"
                    taken[name] += 0 if why else 1 + gap
                if why:
                    message = message.refused(why)
                else:
                    last[lane] = message.counter
            admitted.append(message)
        moved = [
            {"fanout": name, "lane": lane, "grp": group, "counter": counter, "touched": tx.now}
            for (name, lane), counter in last.items()
            if counter != before.get((name, lane))
        ]
        tx.insert(
            "lanes",
            *moved,
            conflict="ON CONFLICT (fanout, grp, lane) DO UPDATE SET counter = :counter, touched = :touched",
        )
        counts = [{"id": name, "count": count} for name, count in taken.items() if count]
        tx.many("UPDATE fanouts SET taken = taken + :count WHERE id = :id", counts)
        fanouts.tally(tx, group, lost, "skipped")  # their loss is reported, and holds the partition
        return admitted

    def _lost_since(self, time: float) -> bool:
        sql = f"SELECT 1 FROM cursors WHERE {_HERE} AND lost >= :time"
        return bool(self.tx.value(sql, grp=self.where.grp, topic=self.where.topic, time=time))
