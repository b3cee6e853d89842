"""The fetcher that all readers of a Kafka bus share."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from tokenbus.backends.bus import kafka_refusals
from tokenbus.backends.bus.kafka_buffers import PartitionBuffer, TopicBuffer
from tokenbus.backends.bus.kafka_client import Address
from tokenbus.backends.bus.kafka_metadata import MetadataLookup
from tokenbus.backends.bus.kafka_polling import BrokerFetcher
from tokenbus.contracts.errors import OutageError

_BUFFERED_BYTES = 32 * 1024 * 1024
"""What all readers together may keep of batches that no poll is waiting for."""
_LEADER_RETRY_SECONDS = 0.2


class Fetcher:
    """Knows the readers' buffers, finds their partitions' leaders, and bounds their memory."""

    def __init__(self, options: Mapping[str, Any], lookup: MetadataLookup) -> None:
        self._options, self._lookup = options, lookup
        self._buffers: set[TopicBuffer] = set()
        self._filled: dict[PartitionBuffer, TopicBuffer] = {}
        """The partitions that may hold batches, from the one that was filled longest ago."""
        self._owners: dict[PartitionBuffer, TopicBuffer] = {}
        self._brokers: dict[Address, BrokerFetcher] = {}
        self._searches: dict[TopicBuffer, asyncio.Task[None]] = {}

    async def add(self, topic: str, positions: Mapping[int, int]) -> TopicBuffer:
        """Make a reader's buffer. It is filled from its first poll on."""
        buffer = TopicBuffer(topic, positions)
        await self._find_leaders(buffer)
        self._buffers.add(buffer)
        self._owners |= dict.fromkeys(buffer.partitions.values(), buffer)
        self._search_if_leaderless(buffer)
        return buffer

    def remove(self, buffer: TopicBuffer) -> None:
        self._buffers.discard(buffer)
        for partition in buffer.partitions.values():
            self._owners.pop(partition, None)
            self._filled.pop(partition, None)
            partition.is_wanted = False
            partition.discard()

    def update(self, buffer: TopicBuffer) -> None:
        """Take note that a buffer has changed, and start fetching what it has come to need."""
        if buffer not in self._buffers:
            return
        fetchable = buffer.fetchable()
        for partition in buffer.partitions.values():
            if partition.is_wanted != (partition in fetchable):
                partition.is_wanted = not partition.is_wanted
                self._fetch_if_wanted(partition)

    def _fetch_if_wanted(self, partition: PartitionBuffer) -> None:
        if partition.is_wanted and (leader := partition.leader):
            if leader not in self._brokers:
                self._brokers[leader] = BrokerFetcher(leader, self._options, self._after_fetch)
            self._brokers[leader].add(partition)

    def _after_fetch(self, changed: Iterable[PartitionBuffer]) -> None:
        """Take note of partitions that have got batches or an error, or have lost their leader."""
        buffers = set()
        for partition in changed:
            if buffer := self._owners.get(partition):
                buffers.add(buffer)
                self._filled.pop(partition, None)
                self._filled[partition] = buffer
        for buffer in buffers:
            self.update(buffer)
            self._search_if_leaderless(buffer)
        self._bound_memory()

    def _bound_memory(self) -> None:
        """Drop the batches that have waited longest, until the rest fit."""
        self._filled = {partition: buffer for partition, buffer in self._filled.items() if partition.size}
        excess = sum(partition.size for partition in self._filled) - _BUFFERED_BYTES
        for partition, buffer in self._filled.items():
            if excess <= 0:
                return
            size = partition.size
            buffer.evict(partition)
            excess -= size - partition.size
            self.update(buffer)

    async def _find_leaders(self, buffer: TopicBuffer) -> None:
        found = await self._lookup.topic(buffer.topic)
        for number, partition in buffer.partitions.items():
            if partition.leader is None:
                partition.leader = found.leaders.get(number)
                self._fetch_if_wanted(partition)
                if refusal := kafka_refusals.of_topic(found.error_code, "Read", buffer.topic):
                    partition.fail(refusal)

    def _lacks_leader(self, buffer: TopicBuffer) -> bool:
        return buffer in self._buffers and any(each.leader is None for each in buffer.partitions.values())

    def _search_if_leaderless(self, buffer: TopicBuffer) -> None:
        if buffer not in self._searches and self._lacks_leader(buffer):
            self._searches[buffer] = asyncio.create_task(self._search(buffer))

    async def _search(self, buffer: TopicBuffer) -> None:
        """Ask for leaders until each partition has one. Meanwhile a poll looks idle."""
        try:
            while self._lacks_leader(buffer):
                with suppress(OutageError):
                    await self._find_leaders(buffer)
                await asyncio.sleep(_LEADER_RETRY_SECONDS)
        except Exception as error:
            for partition in buffer.partitions.values():
                partition.fail(error)
        del self._searches[buffer]

    async def close(self) -> None:
        for buffer in list(self._buffers):
            self.remove(buffer)
        brokers, self._brokers = self._brokers.values(), {}
        tasks = [*self._searches.values(), *(task for broker in brokers for task in broker.tasks)]
        self._searches.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
