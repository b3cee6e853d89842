"""Reading and committing a group's offsets on Kafka, without joining the group."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from aiokafka import errors
from aiokafka.client import ConnectionGroup, CoordinationType
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest

from tokenbus.backends.bus import kafka_refusals
from tokenbus.backends.bus.interface import Commit, RefusedError
from tokenbus.backends.bus.kafka_client import reaching
from tokenbus.backends.bus.kafka_protocol import GroupsRequest

_MARK = "tokenbus"
"""The metadata of Tokenbus's commits, which tells them from another client's."""
_WITHOUT_MEMBERS = ("Empty", "Dead")
_NO_SUCH_PARTITION = 2**31 - 1


class Group:
    """One consumer group. `using_client` lends it a client of the bus that carries no fetch."""

    def __init__(
        self,
        what: str,
        using_client: Callable[[], AbstractAsyncContextManager[tuple[Any, asyncio.Timeout]]],
        name: str,
    ) -> None:
        self._what, self._using_client, self._name = what, using_client, name
        self._coordinator: int | None = None

    async def commit(self, topic: str, offsets: Mapping[int, int]) -> None:
        request = self._commit_request(topic, offsets)
        await self._ask(request, _error_of_partitions, partial(self._refusal_of_commit, topic))

    async def commit_refusal(self, topic: str) -> RefusedError | None:
        """Find why the group's commits would be refused, without a change."""
        # A broker looks at the group's ACLs first, and then stores nothing for a partition that no topic has.
        request = self._commit_request(topic, {_NO_SUCH_PARTITION: 0})
        async with self._using_client() as (network, _):
            answer = await network.send(
                network.get_random_node(), request, group=ConnectionGroup.COORDINATION
            )
        return kafka_refusals.of_group(_error_of_partitions(answer), "Read", self._name)

    async def commits(self, topic: str) -> dict[int, Commit]:
        answer = await self._ask(OffsetFetchRequest(self._name, None), _error_of_fetch, self._refusal_of_look)
        return {
            partition: Commit(offset, is_from_tokenbus=metadata == _MARK)
            for partition, offset, metadata, _ in dict(answer.topics).get(topic, ())
            if offset >= 0
        }

    async def has_members(self) -> bool:
        # DescribeGroups would call a group dead whose members use the consumer protocol of Kafka 4.
        answer = await self._ask(GroupsRequest(), lambda answer: answer.error_code, self._refusal_of_look)
        return any(name == self._name and state not in _WITHOUT_MEMBERS for name, _, state in answer.groups)

    def _commit_request(self, topic: str, offsets: Mapping[int, int]) -> Any:
        return OffsetCommitRequest(
            self._name,
            OffsetCommitRequest.DEFAULT_GENERATION_ID,
            "",
            OffsetCommitRequest.DEFAULT_RETENTION_TIME,
            [(topic, [(partition, offset, _MARK) for partition, offset in offsets.items()])],
        )

    def _refusal_of_commit(self, topic: str, code: int) -> RefusedError | None:
        if code == errors.UnknownMemberIdError.errno:
            return RefusedError(
                f'Kafka refuses to store the offsets of the group "{self._name}": '
                "another client has joined it"
            )
        return kafka_refusals.of_group(code, "Read", self._name) or kafka_refusals.of_topic(
            code, "Read", topic
        )

    def _refusal_of_look(self, code: int) -> RefusedError | None:
        return kafka_refusals.of_group(code, "Describe", self._name)

    async def _ask(
        self, request: Any, error_of: Callable[[Any], int], refusal_of: Callable[[int], RefusedError | None]
    ) -> Any:
        """Send a request to the group's coordinator, and again while that is moving or loading."""
        async with reaching(self._what):
            while True:
                async with self._using_client() as (network, _):
                    code, answer = await self._try(network, request, error_of)
                    if not code:
                        return answer
                    self._coordinator = None
                    if refusal := refusal_of(code):
                        raise refusal
                    if not errors.for_code(code).retriable:
                        raise errors.for_code(code)()
                await asyncio.sleep(0.05)

    async def _try(self, network: Any, request: Any, error_of: Callable[[Any], int]) -> tuple[int, Any]:
        """Send a request once. Gives the first error code or 0, and the answer if there was one."""
        send = partial(network.send, group=ConnectionGroup.COORDINATION)
        try:
            if (coordinator := self._coordinator) is None:
                search = FindCoordinatorRequest(self._name, CoordinationType.GROUP)
                found = await send(network.get_random_node(), search)
                if found.error_code:
                    return found.error_code, None
                coordinator = self._coordinator = found.coordinator_id
            answer = await send(coordinator, request)
        except (errors.NodeNotReadyError, errors.KafkaConnectionError, errors.RequestTimedOutError):
            return errors.GroupCoordinatorNotAvailableError.errno, None
        return error_of(answer), answer


def _error_of_partitions(answer: Any) -> int:
    return next((code for _, partitions in answer.topics for *_, code in partitions if code), 0)


def _error_of_fetch(answer: Any) -> int:
    """Give the error of the group, or else of its first partition that has one."""
    return int(answer.error_code) or _error_of_partitions(answer)
