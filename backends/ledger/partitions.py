"""A partition as one group reads it, and the names of its queues."""

import hashlib
from typing import NamedTuple

from tokenbus.backends.ledger.transaction import Row
from tokenbus.contracts.messages import Message

NO_QUEUE = b""
"""That of a dead letter."""


class Partition(NamedTuple):
    """Where messages come from, and for whom. `replay` is the id of a replay's fan-out, or empty."""

    group: str
    topic: str
    number: int
    replay: str = ""
    replay_run: str | None = None

    @classmethod
    def of(cls, row: Row) -> "Partition":
        return cls(row.group_name, row.topic, row.partition, row.replay, row.run if row.replay else None)

    def _queue(self, kind: bytes, name: bytes = b"") -> bytes:
        name = name if len(name) < 64 else hashlib.blake2b(name).digest()
        return f"{self.replay}|{self.topic}|{self.number}|".encode() + kind + name

    @property
    def shared_queue(self) -> bytes:
        return self._queue(b"p")

    @property
    def single_queue(self) -> bytes:
        """The one queue of a `single_instance` profile, for all its topics."""
        return self.replay.encode() + b"|single"

    def key_queue(self, key: bytes) -> bytes:
        return self._queue(b"k", key)

    @property
    def key_queues(self) -> tuple[bytes, bytes]:
        """The names of all its keys' queues lie from the first of these up to the second."""
        return self._queue(b"k"), self._queue(b"l")

    def own_queue(self, message: Message) -> bytes:
        """Name the queue in which a message holds up only its own key."""
        if message.key is None:
            return self._queue(b"m", b"%d:%d" % (message.offset, message.timestamp))
        return self.key_queue(message.key)

    def lock_for(self, queue: bytes) -> str:
        """Name the lock under which slices join and leave one of its queues."""
        return f"queue {self.group}" if queue == self.single_queue else f"queues {self[:3]}"

    def job_id(self, message: Message) -> str:
        return message.job_id(self.group, self.topic, self.number, self.replay)

    def run_id(self, message: Message) -> str:
        return self.replay_run or message.run_id(self.topic, self.number)
