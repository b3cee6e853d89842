"""Taking in what a group has read: dropping repeats, refusing forged calls, and queueing the rest."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy import select

from tokenbus.backends.ledger import slices, subscriptions
from tokenbus.backends.ledger.partitions import Partition
from tokenbus.backends.ledger.progress import Progress
from tokenbus.backends.ledger.queues import Queues
from tokenbus.backends.ledger.tables import FANOUTS, LANES
from tokenbus.backends.ledger.transaction import P, Tx, among
from tokenbus.contracts.fanout import LONE_RUN
from tokenbus.contracts.messages import Kind, Message
from tokenbus.contracts.profile import Step


class Source(NamedTuple):
    """What the ledger knows of the fan-out that a message names."""

    id: str
    list_id: str
    run: str
    topic: str
    group_name: str | None
    payload: str | None
    total: int
    lanes: int
    created: float
    is_bundle: bool


class Read:
    """A partition's messages between two offsets, with the work that needs no lock done."""

    def __init__(
        self, step: Step, partition: Partition, start: int, end: int, messages: list[Message]
    ) -> None:
        self.partition, self.start, self.end, self.messages = partition, start, end, messages
        self.has_fanouts = bool([message for message in messages if message.fanout])
        self.bodies = (
            slices.cut(partition, messages, step.batch)
            if step.batch and not (self.has_fanouts or step.types)
            else None
        )


def take_in(tx: Tx, step: Step, topic: str, topic_identity: str, reads: Sequence[Read]) -> bool | None:
    """Queue the messages and move each cursor. Gives whether they can run at once.

    None, and no change, if another reader has moved a cursor in the meantime.
    """
    group, queues = step.topic, Queues(tx)
    current = subscriptions.positions(tx, group, topic)
    if subscriptions.identity(tx, group, topic) != topic_identity:
        return None
    if any(current.get(read.partition.number) != read.start for read in reads):
        return None
    admission = _Admission(tx, group, topic, [m for read in reads if read.has_fanouts for m in read.messages])
    admitted = [
        admission.admit(read.partition, read.messages) if read.has_fanouts else read.messages
        for read in reads
    ]
    admission.save()
    subscriptions.move_cursors(tx, group, topic, {read.partition.number: read.end for read in reads})
    queues.prepare_to_enqueue([read.partition for read in reads], step)
    for read, messages in zip(reads, admitted, strict=True):
        if step.types:
            messages = _of_wanted_types(tx, read.partition, step, messages)
        if messages:
            queues.enqueue(read.partition, step, messages, read.bodies)
    queues.flush()
    return tx.has_work


def _of_wanted_types(tx: Tx, partition: Partition, step: Step, messages: list[Message]) -> list[Message]:
    """Pass over the events of other types, which count as done."""
    wanted, others = list[Message](), list[Message]()
    for message in messages:
        (wanted if message.is_for(step.types) else others).append(message)
    tx.pending(Progress).count_for_fanouts(partition, others, is_done=True)
    return wanted


def sources(tx: Tx, messages: list[Message]) -> dict[str, Source]:
    rows = tx.over(
        lambda: select(*FANOUTS.c[Source._fields]).where(among(FANOUTS.c.id, P.some)),
        {message.fanout for message in messages if message.fanout},
    )
    return {row.id: Source(*row) for row in rows}


def source_of(message: Message, known: dict[str, Source]) -> Source | None:
    """Give a message's fan-out. After a restore, the ledger may hold another token list under the same id."""
    source = known.get(message.fanout or "")
    return source if source and source.list_id == (message.list_id or message.fanout) else None


def objection(message: Message, source: Source | None, topic: str, *, is_own_topic: bool) -> str | None:
    """Tell why a message that claims to be from a fan-out is not. It cannot choose its payload or profile."""
    if source is None:  # it may be another project's event, or older than the history
        if message.payload or (is_own_topic and message.kind == Kind.CALL):
            return "it names a fan-out, or a token list, that this ledger does not know"
        return None
    is_shared = source.is_bundle and source.run.startswith(LONE_RUN)
    if source.topic != topic or (source.run != message.run and not is_shared):
        return "its fan-out belongs to another topic or run"
    if message.payload != source.payload:
        return "it names a payload that is not its fan-out's"
    is_in_lane = source.is_bundle or (message.counter - 1) % source.lanes == message.lane
    if not 0 < message.counter <= source.total or not is_in_lane:
        return "its fan-out has no such call"
    return None


def as_it_counts(message: Message, known: dict[str, Source], partition: Partition) -> Message:
    """Make an event another client's, if that has copied the headers of one of Tokenbus's to it."""
    if message.kind != Kind.EVENT or not message.fanout:
        return message
    source = known.get(message.fanout)
    is_retyped_copy = source and source.topic != partition.topic and message.type
    return message.as_foreign() if is_retyped_copy or message.has_moved(partition.number) else message


def detached(message: Message) -> Message:
    """Make a message count for no fan-out of this ledger, whichever may get its id later.

    Its own id stays.
    """
    return replace(message, fanout=None, list_id=message.list_id or message.fanout)


class _Admission:
    """Drops the repeats that a resumed fan-out sends, and turns forged messages into dead letters."""

    def __init__(self, tx: Tx, group: str, topic: str, messages: list[Message]) -> None:
        self._tx, self._group, self._topic = tx, group, topic
        self._sources = sources(tx, messages)
        self._fanouts = {message.list_id or message.fanout: message.fanout for message in messages}
        rows = tx.over(
            lambda: select(LANES.c.list_id, LANES.c.lane, LANES.c.counter).where(
                among(LANES.c.list_id, P.some), LANES.c.group_name == P.group
            ),
            filter(None, self._fanouts),
            group=group,
        )
        self._stored = {(list_id, lane): counter for list_id, lane, counter in rows}
        self._last = dict(self._stored)
        """The last counter of each lane."""

    def admit(self, partition: Partition, messages: list[Message]) -> list[Message]:
        admitted, last, is_own_topic = [], self._last, self._group == self._topic
        for message in messages:
            message = as_it_counts(message, self._sources, partition)
            if message.fanout:
                source = source_of(message, self._sources)
                lane = message.list_id or message.fanout, message.lane
                why = objection(message, source, self._topic, is_own_topic=is_own_topic)
                previous = last.get(lane, 0)
                if not why and message.counter <= previous:
                    continue
                if not why and source and source.group_name == self._group:
                    why = self._count(message, source, previous)
                if why:
                    message = message.refused(why)
                else:
                    last[lane] = message.counter
                    message = message if source else detached(message)
            admitted.append(message)
        return admitted

    def _count(self, call: Message, source: Source, previous: int) -> str | None:
        """Count a call to this group as taken in, with those before it that are lost. Else tell why not."""
        expected = previous + source.lanes if previous else call.lane + 1
        gap = (call.counter - expected) // source.lanes
        if gap and not subscriptions.has_passed_over(self._tx, self._group, self._topic, source.created):
            return "it comes before its turn"
        change = self._tx.pending(Progress).changes[source.id]
        change.taken += 1 + gap
        if gap:  # their loss is reported, and holds the partition
            change.skipped[self._group] += gap
        return None

    def save(self) -> None:
        moved = [
            {"list_id": list_id, "group_name": self._group, "lane": lane, "counter": counter}
            | {"fanout": self._fanouts[list_id], "touched": self._tx.now}
            for (list_id, lane), counter in self._last.items()
            if counter != self._stored.get((list_id, lane))
        ]
        self._tx.insert(LANES, [row for row in moved if (row["list_id"], row["lane"]) not in self._stored])
        known = [row for row in moved if (row["list_id"], row["lane"]) in self._stored]
        self._tx.upsert(LANES, known, replacing=("counter", "touched"))
