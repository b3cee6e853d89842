"""What has been fetched from Kafka for a reader, and not yet polled."""

import asyncio
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter

from aiokafka import TopicPartition

from tokenbus.backends.bus.interface import Fetched
from tokenbus.backends.bus.kafka_client import Address
from tokenbus.backends.bus.kafka_decoding import Batch, RecordSet
from tokenbus.contracts.messages import Record

_PREFETCH_BYTES = 1024 * 1024
"""Nothing more is fetched for a reader while the partitions that it asks for hold this much."""
_POLL_BYTES, _POLL_RECORDS = 2 * 1024 * 1024, 20_000
"""A poll ends at either. A few compressed batches may hold a great many records."""
_OFFSET = attrgetter("offset")


class PartitionBuffer:
    """One reader's position in one partition, with the batches that follow it."""

    def __init__(self, place: TopicPartition, position: int, changed: asyncio.Event) -> None:
        self.place, self._changed = place, changed
        self.position = position
        """Where the next poll begins."""
        self.fetch_offset = position
        """Where the next fetch begins."""
        self.size = 0
        """The bytes that it keeps in memory."""
        self._record_sets: deque[tuple[Iterator[Batch], int, int]] = deque()
        """For each fetch: its unread batches, the offset after them, and its size."""
        self.error: Exception | None = None
        """What a poll raises once it has read the batches."""
        self.leader: Address | None = None
        self.is_wanted = False
        """Whether it is being fetched, once it has a leader."""
        self.caught_up = False
        """Whether the last fetch reached the partition's end."""
        self.last_served = 0.0
        """When a fetch last brought it records, or found that there were none."""
        self.throttled_seconds = 0.0
        """The pauses that a quota has asked for, since a fetch of it last got through."""

    def append(self, records: RecordSet) -> None:
        if records.next_offset is not None and records.next_offset > self.fetch_offset:
            self._record_sets.append((records.batches(), records.next_offset, records.size))
            self.fetch_offset = records.next_offset
            self.size += records.size
            self._changed.set()

    def fail(self, error: Exception) -> None:
        self.error, self.caught_up, self.throttled_seconds = error, False, 0.0
        self._changed.set()

    def next_batch(self) -> Batch:
        """Take a batch out. The caller moves `position`."""
        batches, end, size = self._record_sets[0]
        batch = next(batches)
        if batch.next_offset == end:
            self._record_sets.popleft()
            self.size -= size
        return batch

    def discard(self) -> None:
        """Drop the batches, which will be fetched again."""
        self._record_sets.clear()
        self.fetch_offset, self.size, self.caught_up = self.position, 0, False


class TopicBuffer:
    """The partitions of one reader."""

    def __init__(self, topic: str, positions: Mapping[int, int]) -> None:
        self.topic = topic
        self._changed = asyncio.Event()
        self.partitions = {
            number: PartitionBuffer(TopicPartition(topic, number), position, self._changed)
            for number, position in positions.items()
        }
        self._asked: list[PartitionBuffer] = []
        """Those that the latest poll has named. No other is fetched."""
        self._is_waiting = False

    def ask_for(self, partitions: Collection[int]) -> None:
        self._asked = [self.partitions[number] for number in sorted(partitions)]

    def fetchable(self) -> set[PartitionBuffer]:
        """The partitions that should be fetched now."""
        if sum(each.size for each in self._asked) >= _PREFETCH_BYTES:
            return set()
        return {each for each in self._asked if each.error is None}

    async def wait(self, seconds: float) -> None:
        """Wait at most so long until a partition that is asked for has batches or an error."""
        self._is_waiting = True
        try:
            async with asyncio.timeout(seconds):
                while not any(each.size or each.error for each in self._asked):
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            pass
        finally:
            self._is_waiting = False

    def take(self) -> dict[int, Fetched]:
        """Decode a poll's worth of the partitions that are asked for. If it raises, no position moves."""
        for each in self._asked:
            if each.error and not each.size:
                error, each.error = each.error, None
                raise error
        try:
            found = self._decode()
        except Exception:
            for each in self._asked:
                each.discard()
            raise
        for number, fetched in found.items():
            self.partitions[number].position = fetched.position
        return found

    def _decode(self) -> dict[int, Fetched]:
        found: dict[int, Fetched] = {}
        size = count = 0
        for partition in sorted(self._asked, key=attrgetter("last_served")):
            records: list[Record] = []
            position = partition.position
            while partition.size and size < _POLL_BYTES and count < _POLL_RECORDS:
                batch = partition.next_batch()
                records += batch.records
                position = max(position, batch.next_offset)
                size, count = size + batch.size, count + len(batch.records)
            if position != partition.position:
                # The first batch of a fetch may begin before the position.
                del records[: bisect_left(records, partition.position, key=_OFFSET)]
                found[partition.place.partition] = Fetched(records, position)
        return found

    def evict(self, partition: PartitionBuffer) -> None:
        """Free a partition's memory until a poll names it again, unless one is about to take it."""
        if partition in self._asked:
            if self._is_waiting:
                return
            self._asked.remove(partition)
        partition.discard()
