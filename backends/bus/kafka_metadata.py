"""Looking up topics on Kafka, with one request for all who ask at about the same time."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple

from tokenbus.backends.bus.kafka_client import Address


class TopicMetadata(NamedTuple):
    error_code: int
    identity: str
    leaders: dict[int, Address | None]
    """For each partition. None while it has no leader."""
    operations: int
    """A bit for each operation that the login may do, if the request asked for them."""


def topics_in(response: Any) -> dict[str, TopicMetadata]:
    """Read the answer to a TopicRequest."""
    brokers = {node: Address(host, port) for node, host, port, _ in response.brokers}
    found = {}
    for code, name, identity, _, partitions, operations in response.topics:
        leaders = {index: brokers.get(leader) for _, index, leader, *_ in partitions}
        found[name] = TopicMetadata(code, identity.hex(), leaders, operations)
    return found


class _Question(NamedTuple):
    topic: str
    answer: asyncio.Future[TopicMetadata]


class MetadataLookup:
    """Keeps one request in flight, and gathers the topics that are asked for meanwhile into the next.

    So an answer never comes from a request that left before the call, and nothing is cached.
    """

    def __init__(self, request: Callable[[Collection[str]], Awaitable[Any]]) -> None:
        self._request = request
        self._questions: list[_Question] = []
        """Those of the request in flight come first."""
        self._task: asyncio.Task[None] | None = None

    async def topic(self, name: str) -> TopicMetadata:
        question = _Question(name, asyncio.get_running_loop().create_future())
        self._questions.append(question)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._answer_all())
        return await question.answer

    async def _answer_all(self) -> None:
        try:
            while asked := self._questions.copy():
                found = topics_in(await self._request({question.topic for question in asked}))
                for topic, answer in asked:
                    if not answer.done():
                        answer.set_result(found[topic])
                del self._questions[: len(asked)]
        except Exception as error:
            # Also for those who came later, or they would wait out two deadlines to hear of an outage.
            for _, answer in self._questions:
                if not answer.done():
                    answer.set_exception(error)
            self._questions.clear()

    async def close(self) -> None:
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])
        for _, answer in self._questions:
            answer.cancel()
        self._questions.clear()
