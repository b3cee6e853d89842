"""Somebody else's Kafka client, which knows nothing of Tokenbus."""

import asyncio
from contextlib import asynccontextmanager, contextmanager

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tests.site import until


class Stranger:
    def __init__(self, bootstrap):
        self.options = {"bootstrap_servers": bootstrap, "retry_backoff_ms": 20}

    @asynccontextmanager
    async def producer(self, **options):
        async with AIOKafkaProducer(**self.options, acks="all", **options) as producer:
            yield producer

    def send(self, topic, *records, **options):
        """Each record is a value, or the arguments of a send. They go to partition 0 unless they say so."""

        async def send():
            async with self.producer(**options) as producer:
                each = (r if isinstance(r, dict) else {"value": r} for r in records)
                await asyncio.gather(*[await producer.send(topic, **{"partition": 0, **r}) for r in each])

        asyncio.run(send())

    def read(self, topic, count):
        async def read():
            async with AIOKafkaConsumer(topic, **self.options, auto_offset_reset="earliest") as consumer:
                return [await consumer.getone() for _ in range(count)]

        return asyncio.run(read())

    @contextmanager
    def member(self, group, topic, *, read):
        """A consumer that has read and committed so many records, and stays in its group during the block."""

        async def join():
            options = {"auto_offset_reset": "earliest", "enable_auto_commit": False, "fetch_max_wait_ms": 10}
            consumer = AIOKafkaConsumer(topic, group_id=group, **self.options, **options)
            await consumer.start()
            records = [await consumer.getone() for _ in range(read)]
            await consumer.commit({TopicPartition(topic, r.partition): r.offset + 1 for r in records})
            return consumer

        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            consumer = runner.run(join())
            try:
                yield
            finally:
                runner.run(consumer.stop())

    def commit(self, group, topic, offsets):
        """Set a group's offsets by partition, without joining it."""

        async def commit():
            places = {TopicPartition(topic, partition): offset for partition, offset in offsets.items()}
            options = {"enable_auto_commit": False, "fetch_max_wait_ms": 10}
            async with AIOKafkaConsumer(group_id=group, **self.options, **options) as consumer:
                consumer.assign(list(places))
                await consumer.commit(places)

        asyncio.run(commit())

    def admin(self, method, *arguments):
        async def call():
            admin = AIOKafkaAdminClient(**self.options)
            try:
                await admin.start()
                return await getattr(admin, method)(*arguments)
            finally:
                await admin.close()

        return asyncio.run(call())

    def partitions(self, topic):
        """Asking for all topics creates none."""
        found = [each["partitions"] for each in self.admin("describe_topics") if each["topic"] == topic]
        return sorted(found[0], key=lambda each: each["partition"]) if found else []

    def create(self, topic, partitions=1, **settings):
        settings = {name.replace("_", "."): str(value) for name, value in settings.items()}
        self.admin("create_topics", [NewTopic(topic, partitions, 1, topic_configs=settings)])
        until(lambda: len(self.partitions(topic)) == partitions)

    def grow(self, topic, partitions):
        self.admin("create_partitions", {topic: NewPartitions(partitions)})
        until(lambda: len(self.partitions(topic)) == partitions)

    def delete(self, topic):
        self.admin("delete_topics", [topic])
        until(lambda: not self.partitions(topic))

    def delete_records(self, topic, before):
        self.admin("delete_records", {TopicPartition(topic, 0): RecordsToDelete(before)})

    def alter(self, topic, **settings):
        """Replace all of a topic's settings."""
        settings = {name.replace("_", "."): str(value) for name, value in settings.items()}
        self.admin("alter_configs", [ConfigResource(ConfigResourceType.TOPIC, topic, settings)])
        until(lambda: self.settings(topic).items() >= settings.items())

    def records(self, topic):
        """All that a topic holds now, partition by partition."""

        async def read():
            places = [TopicPartition(topic, number) for number in range(count)]
            options = {"auto_offset_reset": "earliest", "fetch_max_wait_ms": 10}
            async with AIOKafkaConsumer(**self.options, **options) as consumer:
                consumer.assign(places)
                found = []
                for place, end in sorted((await consumer.end_offsets(places)).items()):
                    while await consumer.position(place) < end:
                        found += (await consumer.getmany(place, timeout_ms=1000)).get(place, [])
                return found

        count = len(self.partitions(topic))
        return asyncio.run(read())

    def values(self, topic):
        return [each.value for each in self.records(topic)]

    def settings(self, topic):
        [response] = self.admin("describe_configs", [ConfigResource(ConfigResourceType.TOPIC, topic)])
        return {name: value for name, value, *_ in response.resources[0][4]}

    def committed(self, group):
        offsets = self.admin("list_consumer_group_offsets", group)
        return {(place.topic, place.partition): each.offset for place, each in offsets.items()}
