"""The bus on Kafka, through aiokafka."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete

from tokenbus.backends.bus import kafka_refusals
from tokenbus.backends.bus.interface import Access, Bounds, Bus, Commit, Reader, RefusedError, Sent, TopicInfo
from tokenbus.backends.bus.kafka_client import (
    DEADLINE,
    bootstrap_failure,
    client_options,
    reaching,
    token_provider,
)
from tokenbus.backends.bus.kafka_creation import TopicCreation, topic_settings
from tokenbus.backends.bus.kafka_fetching import Fetcher
from tokenbus.backends.bus.kafka_groups import Group
from tokenbus.backends.bus.kafka_internals import network_of, repair, stop
from tokenbus.backends.bus.kafka_metadata import MetadataLookup, topics_in
from tokenbus.backends.bus.kafka_protocol import TopicRequest
from tokenbus.backends.bus.kafka_quota import Throttle
from tokenbus.backends.bus.kafka_reading import KafkaReader
from tokenbus.backends.bus.kafka_sending import BatchLimit, TopicSend
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import OutageError, TokenbusError
from tokenbus.contracts.messages import Outgoing

_UNKNOWN_TOPIC = 3
_TRIAL_LOGIN_SECONDS = 3
_OPERATION_BITS: dict[Access, int] = {"Read": 3, "Write": 4, "Delete": 6}
_OPERATIONS_UNKNOWN = -(2**31)
_READING = {"enable_auto_commit": False, "auto_offset_reset": "none", "isolation_level": "read_committed"}


class KafkaBus(Bus):
    """The ledger assigns partitions, not Kafka's group protocol, so there is no rebalance to wait for."""

    def __init__(self, config: Config) -> None:
        self._settings = config.kafka
        self._options = options = client_options(config)
        self._token_provider = token_provider(options)
        self.what = f"Kafka at {','.join(options['bootstrap_servers'])}"
        self._makers: dict[str, Callable[[], Any]] = {
            "metadata": lambda: AIOKafkaClient(**options),
            "admin": lambda: AIOKafkaAdminClient(**options),
            "offsets": lambda: AIOKafkaConsumer(**options, **_READING),
            "producer": lambda: AIOKafkaProducer(
                **options, acks="all", enable_idempotence=True, retry_backoff_ms=20
            ),
        }
        self._clients: dict[str, Any] = {}
        self._throttles: dict[str, Throttle] = {}
        self._batch_limits: dict[str, BatchLimit] = defaultdict(BatchLimit)
        self._starting = {name: asyncio.Lock() for name in self._makers}
        self._last_broker = -1
        self._brokers = 1
        self._lookup = MetadataLookup(self._metadata)
        self._fetcher = Fetcher(options, self._lookup)

    @property
    def _failover(self) -> float:
        """A cluster takes about ten seconds to replace a leader that has died."""
        return DEADLINE * min(2, self._brokers)

    @asynccontextmanager
    async def _using(
        self, name: str, seconds: float = DEADLINE, purpose: tuple[Access, str] | None = None
    ) -> AsyncIterator[tuple[Any, asyncio.Timeout]]:
        """A client that starts at first use and is replaced after an outage, with the deadline of its use.

        `purpose` is what is being done to which topic, by which a refusal is explained.
        """
        client = None
        try:
            async with reaching(self.what, seconds) as deadline:
                try:
                    async with self._starting[name]:
                        if name not in self._clients:
                            self._clients[name], self._throttles[name] = await self._start(name)
                    client = self._clients[name]
                    with self._throttles[name].excusing(deadline, seconds):
                        yield client, deadline
                except errors.BrokerResponseError as error:
                    if purpose and (refusal := kafka_refusals.of_topic(error.errno, *purpose)):
                        raise refusal from None
                    raise
        except OutageError:
            if client is not None and self._clients.get(name) is client:
                await stop(self._clients.pop(name))
            if client is not None and self._token_provider:
                await self._try_login()
            raise

    async def _try_login(self) -> None:
        """Raise why a new login fails, if it does. A running client hides that it lacks a good token."""
        async with reaching(self.what, _TRIAL_LOGIN_SECONDS):
            if cause := await bootstrap_failure(self._options):
                raise cause

    async def _start(self, name: str) -> tuple[Any, Throttle]:
        client = self._makers[name]()
        repair(client)
        throttle = Throttle(network_of(client))
        try:
            await (client.bootstrap() if isinstance(client, AIOKafkaClient) else client.start())
            if self._token_provider and not network_of(client).cluster.brokers():
                # That is all the sign of a refused token that aiokafka gives.
                raise errors.KafkaConnectionError("it lists no brokers")
        except BaseException as error:
            await stop(client)
            if isinstance(error, errors.KafkaConnectionError):
                raise await bootstrap_failure(self._options) or error from None
            raise
        return client, throttle

    async def _metadata(self, topics: Collection[str], *, with_operations: bool = False) -> Any:
        async with self._using("metadata") as (client, _):
            # Some may be down. Staying with one also keeps a topic from seeming to come and go.
            nodes = [broker.nodeId for broker in client.cluster.brokers()]
            for node in sorted(nodes, key=lambda node: node != self._last_broker):
                try:
                    metadata = await client.send(node, TopicRequest(topics, with_operations=with_operations))
                except errors.KafkaError:
                    self._last_broker = nodes[(nodes.index(node) + 1) % len(nodes)]
                except NotImplementedError:
                    raise TokenbusError(
                        f"{self.what} is older than Kafka 2.8, which Tokenbus needs"
                    ) from None
                else:
                    if metadata.brokers:  # one that has just started lists none
                        self._last_broker = node
                        self._brokers = max(self._brokers, len(metadata.brokers))
                        return metadata
            raise ConnectionError("no broker answers")

    async def describe(self, topic: str) -> TopicInfo | None:
        found = await self._lookup.topic(topic)
        code = found.error_code
        if code == _UNKNOWN_TOPIC:
            return None
        if refusal := kafka_refusals.of_topic(code, "Describe", topic):
            raise refusal
        if code:
            raise OutageError(f'the topic "{topic}"', errors.for_code(code).__name__)
        return TopicInfo(found.identity, len(found.leaders))

    async def create(self, topic: str, partitions: int | None = None) -> bool:
        if await self.describe(topic):
            return False
        return await self._create(topic, partitions, validate_only=False)

    async def _create(self, topic: str, partitions: int | None, *, validate_only: bool) -> bool:
        copies = self._settings.replication or min(3, self._brokers)
        wanted = topic_settings(partitions or self._settings.partitions, copies)
        async with self._using("admin", self._failover) as (admin, _):
            network = network_of(admin)
            await network.force_metadata_update()  # the controller that it knows may have died
            controller = network.cluster.controller
            send = partial(network.send, controller.nodeId if controller else network.get_random_node())
            is_new = await TopicCreation(send, topic, wanted).run(validate_only=validate_only)
            while not validate_only and not await self.describe(topic):  # brokers learn of it a moment later
                await asyncio.sleep(0.01)
        return is_new

    async def send(self, topic: str, records: Mapping[int, Iterable[Outgoing]]) -> None:
        sent = await self.send_some(topic, records, math.inf)
        if error := sent.error or next(iter(sent.refusals.values()), None):
            raise error

    async def send_some(self, topic: str, records: Mapping[int, Iterable[Outgoing]], seconds: float) -> Sent:
        send, now = TopicSend(topic, records, self._batch_limits[topic]), asyncio.get_running_loop().time
        try:
            async with self._using("producer", self._failover, ("Write", topic)) as (producer, deadline):
                throttle = self._throttles["producer"]
                end = max(now(), throttle.until) + seconds
                await send.run(
                    producer,
                    answered=lambda: throttle.renew(deadline),
                    time_is_up=lambda: max(now(), throttle.until) > end,
                )
        except (OutageError, RefusedError) as error:
            return Sent(send.unfinished, send.refusals, error)
        return Sent(send.unfinished, send.refusals)

    async def refusals(self, topic: str, wanted: Collection[Access]) -> dict[Access, RefusedError]:
        metadata = topics_in(await self._metadata([topic], with_operations=True))[topic]
        code, allowed = metadata.error_code, metadata.operations
        if refusal := kafka_refusals.of_topic(code, "Describe", topic):
            return {"Describe": refusal}
        found = {
            access: kafka_refusals.denied(access, topic)
            for access, bit in _OPERATION_BITS.items()
            if access in wanted and allowed != _OPERATIONS_UNKNOWN and not allowed >> bit & 1
        }
        if "Create" in wanted and code == _UNKNOWN_TOPIC:
            try:
                await self._create(topic, None, validate_only=True)
            except RefusedError as error:
                found["Create"] = error
        return found

    def _group(self, name: str) -> Group:
        return Group(self.what, lambda: self._using("metadata"), name)

    async def commit_refusal(self, group: str, topic: str) -> RefusedError | None:
        return await self._group(group).commit_refusal(topic)

    async def commits(self, group: str, topic: str) -> dict[int, Commit]:
        return await self._group(group).commits(topic)

    async def has_members(self, group: str) -> bool:
        return await self._group(group).has_members()

    async def reader(self, topic: str, positions: Mapping[int, int], group: str | None = None) -> Reader:
        buffer = await self._fetcher.add(topic, positions)
        return KafkaReader(self.what, self._fetcher, buffer, self._group(group) if group else None)

    async def _places(self, topic: str) -> list[TopicPartition]:
        info = await self.describe(topic)
        return [TopicPartition(topic, partition) for partition in range(info.partitions if info else 0)]

    async def bounds(self, topic: str) -> dict[int, Bounds]:
        if not (places := await self._places(topic)):
            return {}
        async with self._using("offsets", purpose=("Describe", topic)) as (consumer, _):
            starts, ends = await consumer.beginning_offsets(places), await consumer.end_offsets(places)
        return {place.partition: Bounds(starts[place], ends[place]) for place in places}

    async def offsets_at(self, topic: str, milliseconds: int) -> dict[int, int]:
        ends = {TopicPartition(topic, part): each.end for part, each in (await self.bounds(topic)).items()}
        async with self._using("offsets", purpose=("Describe", topic)) as (consumer, _):
            found = await consumer.offsets_for_times(dict.fromkeys(ends, max(milliseconds, 0)))
        return {
            place.partition: found[place].offset if found.get(place) else end for place, end in ends.items()
        }

    async def trim(self, topic: str, before: Mapping[int, int]) -> None:
        async with self._using("admin", purpose=("Delete", topic)) as (admin, _):
            await admin.delete_records(
                {TopicPartition(topic, p): RecordsToDelete(at) for p, at in before.items()}
            )

    async def close(self) -> None:
        await self._fetcher.close()
        await self._lookup.close()
        clients, self._clients = self._clients, {}
        await asyncio.gather(*map(stop, clients.values()))
        if self._token_provider:
            self._token_provider.close()
