"""The bus on Kafka, through aiokafka."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import Any

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete

from tokenbus.backends.bus.interface import Bounds, Bus, Fetched, OutOfRangeError, Reader, TopicInfo
from tokenbus.backends.bus.kafka_batches import filled_batches, whole_batches
from tokenbus.backends.bus.kafka_client import DEADLINE, TopicRequest, client_options, reaching
from tokenbus.backends.bus.kafka_internals import repair, set_fetch_wait, stop
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import OutageError, TokenbusError
from tokenbus.contracts.messages import Outgoing, Record

_UNKNOWN_TOPIC, _TOPIC_EXISTS = 3, 36
_IDLE_FETCH_MS, _BUSY_FETCH_MS = 2000, 20
_POLL_RECORDS = 20_000
_OFFSET = attrgetter("offset")
_READING = {"enable_auto_commit": False, "auto_offset_reset": "none", "isolation_level": "read_committed"}


class KafkaBus(Bus):
    """The ledger assigns partitions, not Kafka's group protocol, so there is no rebalance to wait for."""

    def __init__(self, config: Config) -> None:
        self._settings = config.kafka
        self._options = options = client_options(config)
        self.what = f"Kafka at {','.join(options['bootstrap_servers'])}"
        self._makers: dict[str, Callable[[], Any]] = {
            "metadata": lambda: AIOKafkaClient(**options),
            "admin": lambda: AIOKafkaAdminClient(**options),
            "offsets": lambda: AIOKafkaConsumer(**options, **_READING),
            "producer": lambda: AIOKafkaProducer(
                **options, acks="all", enable_idempotence=True, max_batch_size=512 * 1024, retry_backoff_ms=20
            ),
        }
        self._clients: dict[str, Any] = {}
        self._starting = {name: asyncio.Lock() for name in self._makers}
        self._last_broker = -1
        self._brokers = 1

    @property
    def _failover(self) -> float:
        """A cluster takes about ten seconds to replace a leader that has died."""
        return DEADLINE * min(2, self._brokers)

    async def _started(self, client: Any) -> Any:
        repair(client)
        try:
            await (client.bootstrap() if isinstance(client, AIOKafkaClient) else client.start())
        except BaseException:
            await stop(client)
            raise
        return client

    @asynccontextmanager
    async def _using(self, name: str, seconds: float = DEADLINE) -> AsyncIterator[Any]:
        """A client that starts at first use, and is replaced after a failure."""
        client = None
        try:
            async with reaching(self.what, seconds):
                async with self._starting[name]:
                    if name not in self._clients:
                        self._clients[name] = await self._started(self._makers[name]())
                client = self._clients[name]
                yield client
        except OutageError:
            if client is not None and self._clients.get(name) is client:
                await stop(self._clients.pop(name))
            raise

    async def _metadata(self, topic: str) -> Any:
        async with self._using("metadata") as client:
            # Some may be down. Staying with one also keeps a topic from seeming to come and go.
            nodes = [broker.nodeId for broker in client.cluster.brokers()]
            for node in sorted(nodes, key=lambda node: node != self._last_broker):
                try:
                    metadata = await client.send(node, TopicRequest(topic))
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
        code, _, identity, _, partitions, _ = (await self._metadata(topic)).topics[0]
        if code == _UNKNOWN_TOPIC:
            return None
        if code:
            raise OutageError(f'the topic "{topic}"', errors.for_code(code).__name__)
        return TopicInfo(identity.hex(), len(partitions))

    async def create(self, topic: str, partitions: int | None = None) -> bool:
        if await self.describe(topic):
            return False
        copies = self._settings.replication or min(3, self._brokers)
        settings = {
            "retention.ms": "-1",  # unfinished work never expires; workers trim what is finished
            "retention.bytes": "-1",
            "cleanup.policy": "delete",
            "min.insync.replicas": "2" if copies >= 3 else "1",
            "unclean.leader.election.enable": "false",
        }
        async with self._using("admin", self._failover) as admin:
            wanted = NewTopic(topic, partitions or self._settings.partitions, copies, topic_configs=settings)
            _, code, message = (await admin.create_topics([wanted])).topic_errors[0]
            if code and errors.for_code(code).retriable:
                raise errors.for_code(code)(message)
            if code not in (0, _TOPIC_EXISTS):
                raise TokenbusError(f'{self.what} refuses to create the topic "{topic}": {message}')
            while not await self.describe(topic):  # brokers learn of it a moment later
                await asyncio.sleep(0.01)
        return bool(code == 0)

    async def send(self, topic: str, records: Mapping[int, Iterable[Outgoing]]) -> None:
        async with self._using("producer", self._failover) as producer:
            if not records.keys() <= await producer.partitions_for(topic):
                await producer.client.force_metadata_update()
            sends = [self._append(producer, topic, partition, each) for partition, each in records.items()]
            for failure in await asyncio.gather(*sends, return_exceptions=True):
                if isinstance(failure, AssertionError):  # how aiokafka says that a partition is unknown
                    raise errors.UnknownTopicOrPartitionError(topic)
                if failure is not None:
                    raise failure

    @staticmethod
    async def _append(producer: Any, topic: str, partition: int, records: Iterable[Outgoing]) -> None:
        """A batch leaves only when the one before it is stored, so a failure leaves no hole."""
        delivery = None
        for batch in filled_batches(producer, records):
            if delivery is not None:
                await delivery
            delivery = await producer.send_batch(batch, topic, partition=partition)
            for _ in range(8):  # lets it leave, so the broker works while the next is built
                await asyncio.sleep(0)
        if delivery is not None:
            await delivery

    async def reader(self, topic: str, positions: Mapping[int, int], group: str | None = None) -> Reader:
        consumer = AIOKafkaConsumer(
            **self._options,
            **_READING,
            group_id=group,
            value_deserializer=whole_batches,
            fetch_max_wait_ms=_IDLE_FETCH_MS,
            fetch_max_bytes=2 * 1024 * 1024,
            max_partition_fetch_bytes=2 * 1024 * 1024,
            retry_backoff_ms=50,
        )
        async with reaching(self.what):
            consumer.assign([TopicPartition(topic, partition) for partition in positions])
            await self._started(consumer)
            for partition, position in positions.items():
                consumer.seek(TopicPartition(topic, partition), position)
        return _Reader(self.what, consumer, topic, dict(positions))

    async def _places(self, topic: str) -> list[TopicPartition]:
        info = await self.describe(topic)
        return [TopicPartition(topic, partition) for partition in range(info.partitions if info else 0)]

    async def bounds(self, topic: str) -> dict[int, Bounds]:
        if not (places := await self._places(topic)):
            return {}
        async with self._using("offsets") as consumer:
            starts, ends = await consumer.beginning_offsets(places), await consumer.end_offsets(places)
        return {place.partition: Bounds(starts[place], ends[place]) for place in places}

    async def offsets_at(self, topic: str, milliseconds: int) -> dict[int, int]:
        ends = {TopicPartition(topic, part): each.end for part, each in (await self.bounds(topic)).items()}
        async with self._using("offsets") as consumer:
            found = await consumer.offsets_for_times(dict.fromkeys(ends, max(milliseconds, 0)))
        return {
            place.partition: found[place].offset if found.get(place) else end for place, end in ends.items()
        }

    async def trim(self, topic: str, before: Mapping[int, int]) -> None:
        async with self._using("admin") as admin:
            await admin.delete_records(
                {TopicPartition(topic, p): RecordsToDelete(at) for p, at in before.items()}
            )

    async def close(self) -> None:
        clients, self._clients = self._clients, {}
        await asyncio.gather(*map(stop, clients.values()))


class _Reader(Reader):
    def __init__(self, what: str, consumer: Any, topic: str, positions: dict[int, int]) -> None:
        self._what, self._consumer, self._positions = what, consumer, positions
        self._places = {partition: TopicPartition(topic, partition) for partition in positions}

    async def poll(self, partitions: Collection[int], timeout: float) -> dict[int, Fetched]:
        places = [self._places[partition] for partition in partitions]
        # A partition that is asked for again has to wait for the others' fetch, so keep that short.
        holding_back = len(places) < len(self._places)
        set_fetch_wait(self._consumer, _BUSY_FETCH_MS if holding_back else _IDLE_FETCH_MS)
        async with reaching(self._what, timeout + 10):
            try:
                batches = await self._fetched(places, timeout)
            except errors.OffsetOutOfRangeError as error:
                raise OutOfRangeError(f"records were deleted while they were being read: {error}") from None
            found = {}
            for place in places:
                position = await self._consumer.position(place)
                if position != self._positions[place.partition]:
                    records = batches.get(place, [])
                    del records[: bisect_left(records, self._positions[place.partition], key=_OFFSET)]
                    self._positions[place.partition] = position
                    found[place.partition] = Fetched(records, position)
        return found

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
        async with reaching(self._what):
            await self._consumer.commit(
                {self._places[p]: at for p, at in offsets.items() if p in self._places}
            )

    async def close(self) -> None:
        await stop(self._consumer)
