"""What the engine asks of a bus.

Every method raises OutageError within seconds when the bus is unavailable, and RefusedError for what no
waiting will change.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from tokenbus.contracts.errors import OutageError, TokenbusError
from tokenbus.contracts.messages import Outgoing, Record

Access = Literal["Describe", "Create", "Write", "Read", "Delete"]
"""What may be done to a topic, by the names of Kafka's ACLs."""


class TopicInfo(NamedTuple):
    identity: str
    """It changes when a topic is deleted and made anew."""
    partitions: int


class Bounds(NamedTuple):
    start: int
    end: int


class Commit(NamedTuple):
    """Where a consumer group stands in one partition."""

    offset: int
    is_from_tokenbus: bool


class Fetched(NamedTuple):
    records: Sequence[Record]
    position: int
    """Where the next read begins. Offsets have gaps, so it may move with no records."""


class OutOfRangeError(TokenbusError):
    """A reader's position is no longer in its partition."""


class RefusedError(TokenbusError):
    """The bus will not do this until somebody changes a permission, a setting or the record.

    `scope` tells what is refused: one record, every record without a key, or all use of the topic.
    """

    def __init__(self, message: str, scope: Literal["record", "keyless", "topic"] = "topic") -> None:
        super().__init__(message)
        self.scope = scope


class Sent(NamedTuple):
    """How far a send has come."""

    unfinished: Mapping[int, int]
    """For each partition that lacks some of its records, how many it has stored."""
    refusals: Mapping[int, RefusedError]
    """For those among them that refuse their next record, why."""
    error: OutageError | RefusedError | None = None
    """What has stopped the whole send. After an outage, a partition may have stored more than it said."""


class Reader(ABC):
    """Reads the partitions of one topic from given positions, in order."""

    @abstractmethod
    async def poll(self, partitions: Collection[int], timeout: float) -> dict[int, Fetched]:
        """A few megabytes at most, or nothing after the timeout. Aborted records never appear."""

    @abstractmethod
    async def commit(self, offsets: Mapping[int, int]) -> None:
        """Tell the bus's own tools how far the group is. The ledger, not this, decides what runs."""

    @abstractmethod
    async def close(self) -> None: ...


class Bus(ABC):
    @abstractmethod
    async def describe(self, topic: str) -> TopicInfo | None:
        """None when there is no such topic."""

    @abstractmethod
    async def create(self, topic: str, partitions: int | None = None) -> bool:
        """Make a topic that keeps its records until `trim`. False, and no change, if it exists."""

    @abstractmethod
    async def send(self, topic: str, records: Mapping[int, Iterable[Outgoing]]) -> None:
        """Append to each partition, durably. After a failure each holds a prefix of its records: no hole."""

    async def send_some(self, topic: str, records: Mapping[int, Iterable[Outgoing]], seconds: float) -> Sent:
        """Send for about so long, and tell how far each partition came. If it raises, nothing is stored.

        This default suits a bus that stores a send at once, and whole or not at all.
        """
        await self.send(topic, records)
        return Sent({}, {})

    async def refusals(self, topic: str, wanted: Collection[Access]) -> dict[Access, RefusedError]:
        """What the bus would refuse of this, found without a change. Create counts for a missing topic."""
        return {}

    async def commit_refusal(self, group: str, topic: str) -> RefusedError | None:
        """Why the bus would refuse the group's commits, found without a change."""
        return None

    @abstractmethod
    async def commits(self, group: str, topic: str) -> dict[int, Commit]:
        """What a group has committed, for each partition that has an offset."""

    @abstractmethod
    async def has_members(self, group: str) -> bool:
        """Whether a client has joined the group, which Tokenbus never does."""

    @abstractmethod
    async def reader(self, topic: str, positions: Mapping[int, int], group: str | None = None) -> Reader: ...

    @abstractmethod
    async def bounds(self, topic: str) -> dict[int, Bounds]:
        """For each partition; empty when there is no such topic."""

    @abstractmethod
    async def offsets_at(self, topic: str, milliseconds: int) -> dict[int, int]:
        """For each partition, its first record from that time on, or else its end."""

    @abstractmethod
    async def trim(self, topic: str, before: Mapping[int, int]) -> None:
        """Delete the records before these offsets."""

    @abstractmethod
    async def close(self) -> None: ...

    async def scan(
        self, topic: str, ranges: Mapping[int, Bounds]
    ) -> AsyncGenerator[tuple[int, list[Record]], None]:
        """The records within the ranges, in order for each partition."""
        ends = {partition: end for partition, (start, end) in ranges.items() if start < end}
        if not ends:
            return
        reader = await self.reader(topic, {partition: ranges[partition].start for partition in ends})
        try:
            while ends:
                polled = await reader.poll(ends, 0.5)
                if not polled:
                    await self.describe(topic)  # a poll looks idle in an outage; this does not
                for partition, fetched in polled.items():
                    yield partition, [each for each in fetched.records if each.offset < ends[partition]]
                    if fetched.position >= ends[partition]:
                        del ends[partition]
        finally:
            await reader.close()
