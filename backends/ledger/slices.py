"""Slices: runs of messages that wait in queues. Only the first slice of a queue can be claimed.

Each partition of a group has one shared queue, whose slices span many keys. A key that is busy, slow,
waiting or held gets a queue of its own, so that it blocks no other. A key's messages in its own queue
are always older than those in the shared one: before a shared slice runs, it hands such messages over.
"""

import hashlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import msgpack

from tokenbus.backends.ledger import fanouts, files
from tokenbus.backends.ledger.connection import Tx
from tokenbus.backends.packing import compress, pack, unpack
from tokenbus.contracts.messages import Message
from tokenbus.contracts.profile import Step

_SIZE, _BATCHED = 1000, 10_000
_BYTES = 2 * 1024 * 1024
_BUSY_KEY = 200
"""A key with this many messages in one read gets its own queue."""

_OFFSET = attrgetter("offset")
_decode = msgpack.Decoder(list[Message]).decode
NO_JOB: dict[str, Any] = {"attempt": 0, "spent": 0, "span": 1} | dict.fromkeys(
    ("job", "job_run", "job_key", "waits_for", "fails", "plan")
)
UNCLAIMED: dict[str, Any] = {"epoch": None, "worker": None, "runner": None, "stop": 0}


class Sharing(IntEnum):
    ONE_KEY = 0
    PARTITION = 1
    SINGLE_INSTANCE = 2


class Place(NamedTuple):
    """Where messages come from, and for whom. `replay` is the id of a replay's fan-out, or empty."""

    grp: str
    topic: str
    part: int
    replay: str = ""
    replay_run: str | None = None

    @classmethod
    def of(cls, row: Any) -> "Place":
        return cls(row.grp, row.topic, row.part, row.replay, row.run if row.replay else None)

    def queue(self, kind: bytes, name: bytes = b"") -> bytes:
        name = name if len(name) < 64 else hashlib.blake2b(name).digest()
        return f"{self.replay}|{self.topic}|".encode() + kind + name

    @property
    def shared_queue(self) -> bytes:
        return self.queue(b"p", b"%d" % self.part)

    @property
    def single_queue(self) -> bytes:
        return self.replay.encode() + b"|single"

    def own_queue(self, message: Message) -> bytes:
        if message.key is None:
            return self.queue(b"m", b"%d:%d:%d" % (self.part, message.offset, message.timestamp))
        return self.queue(b"k", message.key)

    def job_id(self, message: Message) -> str:
        return message.job_id(self.grp, self.topic, self.part, self.replay)

    def run_id(self, message: Message) -> str:
        return self.replay_run or message.run_id(self.topic, self.part)


class Packed(NamedTuple):
    """A slice's body, and what its row says of it."""

    body: bytes
    extent: dict[str, Any]


class Piece(NamedTuple):
    queue: bytes
    messages: list[Message]
    sharing: Sharing = Sharing.ONE_KEY
    packed: list[Packed] | None = None


def decode(body: bytes) -> list[Message]:
    return _decode(unpack(body))


def cut(place: Place, messages: list[Message], batch: int | None = None) -> list[Packed]:
    """Into slices, which hold whole batches where they can."""
    return list(_cut(place, messages, max(1, _BATCHED // batch) * batch if batch else _SIZE))


def _cut(place: Place, messages: list[Message], size: int) -> Iterator[Packed]:
    for start in range(0, len(messages), size):
        part = messages[start : start + size]
        body = msgpack.encode(part)
        if len(body) > _BYTES and len(part) > 1:
            yield from _cut(place, part, (len(part) + 1) // 2)
        else:
            yield Packed(compress(body), _extent(place, part))


def _extent(place: Place, messages: list[Message]) -> dict[str, Any]:
    runs = {message.run for message in messages}
    run = place.replay_run or (runs.pop() if len(runs) == 1 else None)
    first = messages[0].offset
    return {"run": run, "low": first, "pos": first, "high": messages[-1].offset, "size": len(messages)}


def put(tx: Tx, place: Place, pieces: Sequence[Piece], batch: int | None = None) -> int:
    """Append each piece to its queue. Gives the id of the first new slice."""
    first = number = int(tx.value("SELECT coalesce(max(id), 0) + 1 FROM slices"))
    headed = _existing(tx, place.grp, [piece.queue for piece in pieces])
    common = {
        "grp": place.grp,
        "topic": place.topic,
        "part": place.part,
        "replay": place.replay,
        "due": tx.now,
    }
    rows, bodies = [], []
    for queue, messages, sharing, packed in pieces:
        for body, extent in packed or cut(place, messages, batch):
            state = "behind" if queue in headed else "ready"
            rows.append(
                {"id": number, "queue": queue, "sharing": int(sharing), "state": state, **common, **extent}
            )
            bodies.append({"id": number, "body": body})
            headed.add(queue)
            number += 1
    tx.insert("slices", *rows)
    tx.has_work |= any(row["state"] == "ready" for row in rows)
    tx.insert("bodies", *bodies)
    return first


def _existing(tx: Tx, group: str, queues: list[bytes]) -> set[bytes]:
    sql = "SELECT queue FROM slices WHERE grp = :grp AND queue IN :some AND state <> 'behind'"
    return {row.queue for row in tx.among(sql, queues, grp=group)}


def keys_apart(
    tx: Tx, place: Place, messages: Callable[[], list[Message]], *, busy: bool
) -> set[bytes | None]:
    """The keys that have a queue of their own, and with `busy` those that deserve one."""
    any_queue = tx.value(
        "SELECT 1 FROM slices WHERE grp = :grp AND queue >= :first AND queue < :past LIMIT 1",
        grp=place.grp,
        first=place.queue(b"k"),
        past=place.queue(b"l"),
    )
    if not any_queue and not (busy and len(messages()) >= _BUSY_KEY):
        return set()
    counts = Counter([message.key for message in messages()])
    apart: set[bytes | None] = {key for key, count in counts.items() if busy and count >= _BUSY_KEY}
    if any_queue:
        queues = {place.queue(b"k", key): key for key in counts if key is not None}
        apart.update(queues[queue] for queue in _existing(tx, place.grp, list(queues)))
    return apart - {None}


def _sort(
    place: Place, messages: list[Message], leaves: Callable[[Message], bool]
) -> tuple[list[Piece], list[Message]]:
    groups: dict[object, list[Message]] = {}
    rest = []
    for message in messages:
        if leaves(message):
            groups.setdefault(message.offset if message.key is None else message.key, []).append(message)
        else:
            rest.append(message)
    return [Piece(place.own_queue(group[0]), group) for group in groups.values()], rest


def enqueue(
    tx: Tx, place: Place, step: Step, messages: list[Message], packed: list[Packed] | None = None
) -> None:
    """Add messages that are newer than all that are queued. They may have been `cut` before the lock."""
    if step.single_instance:
        pieces = [Piece(place.single_queue, messages, Sharing.SINGLE_INSTANCE, packed)]
    elif not _existing(tx, place.grp, [place.shared_queue]) and (
        apart := keys_apart(tx, place, lambda: messages, busy=not step.batch)
    ):
        pieces, rest = _sort(place, messages, lambda message: message.key in apart)
        pieces.append(Piece(place.shared_queue, rest, Sharing.PARTITION))
    else:
        pieces = [Piece(place.shared_queue, messages, Sharing.PARTITION, packed)]
    put(tx, place, pieces, step.batch)


class Slice:
    """A slice with its messages that are not counted as finished, while a transaction works on it."""

    def __init__(self, tx: Tx, row: Any, messages: list[Message] | None = None) -> None:
        self.tx, self.row, self.place = tx, row, Place.of(row)
        self._all = messages or tx.value("SELECT body FROM bodies WHERE id = :id", id=row.id)
        self.job = {name: getattr(row, name) for name in NO_JOB}
        """What is known of the first message's job. It moves with that message."""

    @cached_property
    def messages(self) -> list[Message]:
        """Unpacked when first needed, which for a claim is often after the ledger's lock."""
        messages = self._all if isinstance(self._all, list) else decode(self._all)
        return messages[bisect_left(messages, self.row.low, key=_OFFSET) :]

    @property
    def is_empty(self) -> bool:
        return "messages" in self.__dict__ and not self.messages

    def _count(self, messages: list[Message], outcome: str) -> None:
        replay = self.place.replay
        counts = Counter([message.fanout for message in messages if message.fanout])
        fanouts.tally(self.tx, self.place.grp, {replay: len(messages)} if replay else counts, outcome)

    def settle(self, position: int | None = None) -> None:
        """Count the jobs that have finished: those before the recorded position, or before this one."""
        position = self.row.pos if position is None else position
        if not self.messages or position <= self.messages[0].offset:
            return
        count = bisect_left(self.messages, position, key=_OFFSET)
        finished, self.messages = self.messages[:count], self.messages[count:]
        # A runner's own record of progress has set the attempts, which are then the next job's.
        attempts = {name: self.job[name] for name in ("attempt", "spent")} if position == self.row.pos else {}
        self.job = NO_JOB | attempts
        self._count(finished, "done")
        tick(self.tx, self.place.grp, done=count)

    def pass_over(self, leaves: Callable[[Message], bool]) -> int:
        """Take messages out, and count them as skipped."""
        passed = [message for message in self.messages if leaves(message)]
        if passed:
            begun = list(filter(leaves, self.messages[: self.job["span"]]))
            for message in begun:
                files.release(self.tx, self.place.job_id(message))
            self.job["span"] -= len(begun)
            if passed[0] is self.messages[0]:
                self.job = dict(NO_JOB)
            self._keep([message for message in self.messages if not leaves(message)])
            self._count(passed, "skipped")
        return len(passed)

    def move(self, pieces: list[Piece], rest: list[Message]) -> int:
        """Put pieces on other queues and keep the rest. Gives the id of the first piece's slice."""
        first = put(self.tx, self.place, pieces)
        if pieces[0].messages[0] is self.messages[0]:
            self.tx.update("slices", first, **self.job)
            self.job = dict(NO_JOB)
        self._keep(rest)
        return first

    def hand_over(self, leaves: Callable[[Message], bool]) -> int | None:
        """Move messages to the queues of their keys."""
        pieces, rest = _sort(self.place, self.messages, leaves)
        return self.move(pieces, rest) if pieces else None

    def _keep(self, messages: list[Message]) -> None:
        self.messages = messages
        if messages:
            self.tx.update("bodies", self.row.id, body=pack(messages))
            self.tx.update("slices", self.row.id, **_extent(self.place, messages))

    def save(self, **changes: Any) -> None:
        """Store the position and these changes. An empty slice makes way for the next of its queue."""
        if self.is_empty:
            return remove(self.tx, [self.row])
        if "messages" in self.__dict__:
            first = self.messages[0].offset
            changes = {"low": first, "pos": first, "size": len(self.messages), **changes}
        return self.tx.update("slices", self.row.id, **self.job | changes)

    def release(self, **changes: Any) -> None:
        """Back to the end of the line for a runner."""
        self.save(**{"state": "ready", "due": self.tx.now, **UNCLAIMED, **changes})


def remove(tx: Tx, rows: Sequence[Any]) -> None:
    for table in ("slices", "bodies"):
        tx.many(f"DELETE FROM {table} WHERE id = :id", [{"id": row.id} for row in rows])
    for group, queue in {(row.grp, row.queue) for row in rows}:
        promote(tx, group, queue)
    for replay in {row.replay for row in rows if row.replay}:
        lift_gate(tx, replay)


def promote(tx: Tx, group: str, queue: bytes) -> None:
    mine = "FROM slices WHERE grp = :grp AND queue = :queue"
    tx.run(
        "UPDATE slices SET state = 'ready', due = :now"
        f" WHERE id = (SELECT id {mine} ORDER BY grp, queue, id LIMIT 1)"
        f" AND NOT EXISTS (SELECT 1 {mine} AND state <> 'behind')",
        grp=group,
        queue=queue,
    )


def lift_gate(tx: Tx, replay: str) -> None:
    """A group's newer work goes on when only dead letters are left of the replay."""
    tx.run(
        "DELETE FROM gates WHERE fanout = :replay AND staging_until IS NULL AND NOT EXISTS"
        " (SELECT 1 FROM slices WHERE replay <> '' AND replay = :replay AND state <> 'dead')",
        replay=replay,
    )


def tick(tx: Tx, group: str, done: int = 0, failed: int = 0) -> None:
    add = "ON CONFLICT (minute, grp) DO UPDATE SET done = ticks.done + :done, failed = ticks.failed + :failed"
    tx.insert(
        "ticks", {"minute": int(tx.now // 60), "grp": group, "done": done, "failed": failed}, conflict=add
    )
