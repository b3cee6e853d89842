"""Reading one topic on Kafka, and committing a group's offsets for it."""

import asyncio
from bisect import bisect_left
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.client import ConnectionGroup, CoordinationType
from aiokafka.protocol.commit import OffsetCommitRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest

from tokenbus.backends.bus import kafka_refusals
from tokenbus.backends.bus.interface import Fetched, OutOfRangeError, Reader, RefusedError
from tokenbus.backends.bus.kafka_client import reaching
from tokenbus.backends.bus.kafka_internals import network_of, set_fetch_wait, stop
from tokenbus.backends.bus.kafka_quota import Throttle
from tokenbus.contracts.errors import OutageError
from tokenbus.contracts.messages import Record

IDLE_FETCH_MS, _BUSY_FETCH_MS = 2000, 20
_POLL_RECORDS = 20_000
_STARVED_SECONDS = 30
_OFFSET = attrgetter("offset")


async def commit_offsets(
    network: Any, node: int, group: str, topic: str, offsets: Mapping[int, int]
) -> list[int]:
    """Commit as a client that is no member of the group. Gives each partition's error code."""
    request = OffsetCommitRequest(
        group,
        OffsetCommitRequest.DEFAULT_GENERATION_ID,
        "",
        OffsetCommitRequest.DEFAULT_RETENTION_TIME,
        [(topic, [(partition, offset, "") for partition, offset in offsets.items()])],
    )
    response = await network.send(node, request, group=ConnectionGroup.COORDINATION)
    return [code for _, partitions in response.topics for _, code in partitions]


class KafkaReader(Reader):
    def __init__(
        self,
        what: str,
        consumer: Any,
        throttle: Throttle,
        topic: str,
        positions: dict[int, int],
        group: str | None,
    ) -> None:
        self._topic, self._group = topic, group
        self._coordinator: int | None = None
        self._throttle, self._last_served = throttle, asyncio.get_running_loop().time()
        self._what, self._consumer, self._positions = what, consumer, positions
        self._places = {partition: TopicPartition(topic, partition) for partition in positions}

    async def poll(self, partitions: Collection[int], timeout: float) -> dict[int, Fetched]:
        places = [self._places[partition] for partition in partitions]
        # A partition that is asked for again has to wait for the others' fetch, so keep that short.
        holding_back = len(places) < len(self._places)
        set_fetch_wait(self._consumer, _BUSY_FETCH_MS if holding_back else IDLE_FETCH_MS)
        async with reaching(self._what, timeout + 10):
            try:
                batches = await self._fetched(places, timeout)
            except errors.OffsetOutOfRangeError as error:
                raise OutOfRangeError(f"records were deleted while they were being read: {error}") from None
            except errors.TopicAuthorizationFailedError:
                raise kafka_refusals.denied("Read", self._topic) from None
            found = {}
            for place in places:
                position = await self._consumer.position(place)
                if position != self._positions[place.partition]:
                    records = batches.get(place, [])
                    del records[: bisect_left(records, self._positions[place.partition], key=_OFFSET)]
                    self._positions[place.partition] = position
                    found[place.partition] = Fetched(records, position)
        self._raise_if_starved(has_records=bool(found))
        return found

    def _raise_if_starved(self, *, has_records: bool) -> None:
        """Report a quota that lets nothing through. A fetch over the quota comes back empty, as if idle."""
        now = asyncio.get_running_loop().time()
        if has_records or self._throttle.until < now - 1:
            self._last_served = now
        elif now > self._last_served + _STARVED_SECONDS:
            raise OutageError(
                f'the topic "{self._topic}"',
                f"Kafka's quota has let no record through for {_STARVED_SECONDS} s; raise consumer_byte_rate",
            )

    async def _fetched(
        self, places: list[TopicPartition], timeout: float
    ) -> dict[TopicPartition, list[Record]]:
        """In steps, since a few compressed batches may hold a great many records."""
        found: dict[TopicPartition, list[Record]] = {}
        count, step = 0, 4
        while count < _POLL_RECORDS and (
            more := await self._consumer.getmany(
                *places, timeout_ms=0 if found else timeout * 1000, max_records=step
            )
        ):
            for place, batches in more.items():
                for batch in batches:
                    found.setdefault(place, []).extend(batch.records)
                    count += len(batch.records)
            step = min(2 * step, 64)
        return found

    async def commit(self, offsets: Mapping[int, int]) -> None:
        # The consumer has no group of its own, since then it could not read without the group's ACL.
        assert self._group
        own = {partition: offset for partition, offset in offsets.items() if partition in self._places}
        async with reaching(self._what):
            while own and (code := await self._try_commit(self._group, own)):
                self._coordinator = None
                if refusal := (
                    kafka_refusals.of_group(code, self._group)
                    or kafka_refusals.of_topic(code, "Read", self._topic)
                ):
                    raise refusal
                if code == errors.UnknownMemberIdError.errno:
                    raise RefusedError(
                        f'Kafka refuses to store the offsets of the group "{self._group}": '
                        "another client has joined it"
                    )
                if not errors.for_code(code).retriable:
                    raise errors.for_code(code)()
                await asyncio.sleep(0.05)

    async def _try_commit(self, group: str, offsets: Mapping[int, int]) -> int:
        """Send the offsets to the group's coordinator. Gives the first error code, or 0."""
        network = network_of(self._consumer)
        try:
            if self._coordinator is None:
                # Not on the usual connection, where it would wait for the fetch in flight.
                request = FindCoordinatorRequest(group, CoordinationType.GROUP)
                found = await network.send(
                    network.get_random_node(), request, group=ConnectionGroup.COORDINATION
                )
                if found.error_code:
                    return int(found.error_code)
                self._coordinator = found.coordinator_id
            codes = await commit_offsets(network, self._coordinator, group, self._topic, offsets)
        except (errors.NodeNotReadyError, errors.KafkaConnectionError, errors.RequestTimedOutError):
            return int(errors.GroupCoordinatorNotAvailableError.errno)
        return next(filter(None, codes), 0)

    async def close(self) -> None:
        await stop(self._consumer)
