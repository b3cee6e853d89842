"""Repairs to aiokafka's clients. They reach into its private parts, so its version is bounded closely."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaClient
from aiokafka.errors import KafkaConnectionError, KafkaError
from aiokafka.protocol.metadata import MetadataRequest


def network_of(client: Any) -> Any:
    """The connections and metadata beneath a producer, a consumer or an admin client."""
    return client if isinstance(client, AIOKafkaClient) else getattr(client, "client", None) or client._client


def repair(client: Any) -> None:
    network = network_of(client)
    _forbid_creation(network)
    for name in ("bootstrap", "ready", "send"):
        setattr(network, name, _minding_resets(getattr(network, name)))


def _minding_resets(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """uvloop refuses a write to a connection that was just reset with an error that aiokafka lets through."""

    async def call(*args: Any, **options: Any) -> Any:
        try:
            return await method(*args, **options)
        except RuntimeError as error:
            if isinstance(error, KafkaError) or "handler is closed" not in str(error):
                raise
            raise KafkaConnectionError("the connection was reset") from None

    return call


def _forbid_creation(network: Any) -> None:
    """aiokafka asks brokers to create each topic that it misses, which they do with a week's retention."""

    async def update(cluster: Any, topics: Collection[str] | None) -> bool:
        nodes = [broker.nodeId for broker in network.cluster.brokers()]
        for node in random.sample(nodes, len(nodes)):
            with suppress(KafkaError):
                metadata = await network.send(node, MetadataRequest(list(topics or ()), False))
                if metadata.brokers:
                    cluster.update_metadata(metadata)
                    return True
        await asyncio.sleep(0.1)  # each failed connection asks for the next update at once
        return False

    network._metadata_update = update


def set_fetch_wait(consumer: Any, milliseconds: int) -> None:
    consumer._fetcher._fetch_max_wait_ms = milliseconds


async def _within(seconds: float, stopping: Awaitable[None]) -> bool:
    """Whether it ended well. It may hang, or raise a stray CancelledError."""
    task = asyncio.ensure_future(stopping)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.wait([task], timeout=seconds)
    return not task.cancel() and not task.cancelled() and not task.exception()


async def _stop(client: Any) -> None:
    if sender := getattr(client, "_sender", None):  # what is still queued has been reported as failed
        await _within(0.2, sender.close())
    elif await _within(0.5, client.stop() if hasattr(client, "stop") else client.close()):
        return
    if coordinator := getattr(client, "_coordinator", None):
        for name in ("_coordination_task", "_commit_refresh_task"):
            if task := getattr(coordinator, name, None):
                task.cancel()
    if fetcher := getattr(client, "_fetcher", None):
        await _within(0.2, fetcher.close())
    await _within(0.2, network_of(client).close())
    client._closed = True


async def stop(client: Any) -> None:
    """End a client within a second or so. In an outage its own `stop` hangs, and leaves it retrying."""
    await asyncio.shield(_stop(client))
