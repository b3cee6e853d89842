"""Reading one topic on Kafka, through the fetcher that all readers of a bus share."""

from collections.abc import Collection, Mapping

from aiokafka.errors import KafkaError

from tokenbus.backends.bus.interface import Fetched, Reader
from tokenbus.backends.bus.kafka_buffers import TopicBuffer
from tokenbus.backends.bus.kafka_fetching import Fetcher
from tokenbus.backends.bus.kafka_groups import Group
from tokenbus.contracts.errors import OutageError


class KafkaReader(Reader):
    def __init__(self, what: str, fetcher: Fetcher, buffer: TopicBuffer, group: Group | None) -> None:
        self._what, self._fetcher, self._buffer, self._group = what, fetcher, buffer, group

    async def poll(self, partitions: Collection[int], timeout: float) -> dict[int, Fetched]:
        self._buffer.ask_for(partitions)
        self._fetcher.update(self._buffer)
        await self._buffer.wait(timeout)
        try:
            return self._buffer.take()
        except KafkaError as error:
            raise OutageError(self._what, str(error)) from None
        finally:
            self._fetcher.update(self._buffer)

    async def commit(self, offsets: Mapping[int, int]) -> None:
        assert self._group
        if own := {number: at for number, at in offsets.items() if number in self._buffer.partitions}:
            await self._group.commit(self._buffer.topic, own)

    async def close(self) -> None:
        self._fetcher.remove(self._buffer)
