"""Committing a group's offsets on Kafka, without joining the group."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from aiokafka import errors
from aiokafka.client import ConnectionGroup, CoordinationType
from aiokafka.protocol.commit import OffsetCommitRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest

from tokenbus.backends.bus import kafka_refusals
from tokenbus.backends.bus.interface import RefusedError
from tokenbus.backends.bus.kafka_client import reaching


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


class GroupCommitter:
    """Commits for one group. `using_client` lends it a client of the bus that carries no fetch."""

    def __init__(
        self,
        what: str,
        using_client: Callable[[], AbstractAsyncContextManager[tuple[Any, asyncio.Timeout]]],
        group: str,
    ) -> None:
        self._what, self._using_client, self._group = what, using_client, group
        self._coordinator: int | None = None

    async def commit(self, topic: str, offsets: Mapping[int, int]) -> None:
        async with reaching(self._what):
            while code := await self._try_commit(topic, offsets):
                self._coordinator = None
                if refusal := (
                    kafka_refusals.of_group(code, self._group) or kafka_refusals.of_topic(code, "Read", topic)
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

    async def _try_commit(self, topic: str, offsets: Mapping[int, int]) -> int:
        """Send the offsets to the group's coordinator. Gives the first error code, or 0."""
        async with self._using_client() as (network, _):
            try:
                if (coordinator := self._coordinator) is None:
                    request = FindCoordinatorRequest(self._group, CoordinationType.GROUP)
                    found = await network.send(
                        network.get_random_node(), request, group=ConnectionGroup.COORDINATION
                    )
                    if found.error_code:
                        return int(found.error_code)
                    coordinator = self._coordinator = found.coordinator_id
                codes = await commit_offsets(network, coordinator, self._group, topic, offsets)
            except (errors.NodeNotReadyError, errors.KafkaConnectionError, errors.RequestTimedOutError):
                return int(errors.GroupCoordinatorNotAvailableError.errno)
        return next(filter(None, codes), 0)
