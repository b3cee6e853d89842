"""Dump and restore a namespace's Kafka topics and committed offsets, with an ordinary client."""

import asyncio
import fcntl
import socket
import struct
from contextlib import contextmanager

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tests.kafka.stranger import Stranger
from tests.servers.programs import CACHE
from tests.site import until

_SET_FOR_THE_TOPIC = 1
_ANY_TIMESTAMP = {"message.timestamp.after.max.ms": str(2**63 - 1)}  # this clock may be behind the archive's


def topics(bootstrap, namespace):
    names = Stranger(bootstrap).admin("list_topics")
    return sorted(name for name in names if name.startswith(f"{namespace}."))


@contextmanager
def reserved(bootstrap, namespace):
    """Inside the block the namespace starts empty, and no other test run on this host uses it."""

    def clear():
        if found := topics(bootstrap, namespace):
            Stranger(bootstrap).admin("delete_topics", found)  # and with them their committed offsets
            until(lambda: not topics(bootstrap, namespace))

    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{namespace}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        clear()
        try:
            yield
        finally:
            clear()


def topic_id(bootstrap, topic):
    """The topic's id in hex, or None. aiokafka does not tell it, so this asks for Metadata, version 10."""
    name = bytes([len(topic) + 1]) + topic.encode()
    header = struct.pack(">hhihb", 3, 10, 0, 0, 0)
    request = header + b"\x02" + bytes(16) + name + bytes(5)  # one topic, by name, not to be created
    host, port = bootstrap.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        with connection.makefile("rb") as answer:
            metadata = answer.read(int.from_bytes(answer.read(4)))
    identity = metadata.partition(name)[2][:16]
    return identity.hex() if any(identity) else None


def committed(bootstrap, groups):
    """Each group's offsets, as (topic, partition, offset)."""
    stranger = Stranger(bootstrap)
    found = {group: stranger.committed(group).items() for group in groups}
    return {
        group: sorted((*place, offset) for place, offset in each) for group, each in found.items() if each
    }


def ends(bootstrap, namespace):
    """The end offset of each partition."""
    described = Stranger(bootstrap).admin("describe_topics", topics(bootstrap, namespace))
    places = [TopicPartition(t["topic"], each["partition"]) for t in described for each in t["partitions"]]

    async def ask():
        async with AIOKafkaConsumer(bootstrap_servers=bootstrap) as consumer:
            return await consumer.end_offsets(places)

    return asyncio.run(ask())


def dump(bootstrap, namespace):
    """Each topic with its id, settings and records, and the offsets of the groups, which share its names."""
    names = topics(bootstrap, namespace)
    return {
        "topics": {name: _dump_topic(bootstrap, name) for name in names},
        "groups": committed(bootstrap, names),
    }


def _dump_topic(bootstrap, topic):
    stranger = Stranger(bootstrap)
    [described] = stranger.admin("describe_configs", [ConfigResource(ConfigResourceType.TOPIC, topic)])
    settings = described.resources[0][4]
    places = [TopicPartition(topic, each["partition"]) for each in stranger.partitions(topic)]
    return {
        "id": topic_id(bootstrap, topic),
        "settings": {name: value for name, value, _, source, *_ in settings if source == _SET_FOR_THE_TOPIC},
        "partitions": [asyncio.run(_read(bootstrap, place)) for place in places],
    }


async def _read(bootstrap, place):
    async with AIOKafkaConsumer(bootstrap_servers=bootstrap, fetch_max_wait_ms=10) as consumer:
        consumer.assign([place])
        start = (await consumer.beginning_offsets([place]))[place]
        end = (await consumer.end_offsets([place]))[place]
        consumer.seek(place, start)
        records = [await consumer.getone() for _ in range(start, end)]
    fields = ("offset", "timestamp", "key", "value", "headers")
    return {"start": start, "records": [{name: getattr(each, name) for name in fields} for each in records]}


def restore(bootstrap, dumped):
    """Make the topics anew, with each record at its old offset. Gives each topic's new id by its old one."""
    stranger = Stranger(bootstrap)
    wanted = [
        NewTopic(name, len(topic["partitions"]), 1, topic_configs=topic["settings"] | _ANY_TIMESTAMP)
        for name, topic in dumped["topics"].items()
    ]
    errors = stranger.admin("create_topics", wanted).topic_errors
    assert not any(code for _, code, _ in errors), errors
    new_ids = {
        topic["id"]: until(lambda name=name: topic_id(bootstrap, name))
        for name, topic in dumped["topics"].items()
    }
    partitions = {
        TopicPartition(name, number): partition
        for name, topic in dumped["topics"].items()
        for number, partition in enumerate(topic["partitions"])
    }
    asyncio.run(_fill(stranger, partitions))
    if starts := {
        place: RecordsToDelete(each["start"]) for place, each in partitions.items() if each["start"]
    }:
        stranger.admin("delete_records", starts)
    asyncio.run(_commit(stranger, dumped["groups"]))
    return new_ids


async def _fill(stranger, partitions):
    async def fill(producer, topic, number, partition):
        for _ in range(partition["start"]):  # stand-ins for deleted records, to be deleted in turn
            await producer.send(topic, b"", partition=number)
        sends = [
            await producer.send(
                topic, each["value"], each["key"], number, each["timestamp"], [*map(tuple, each["headers"])]
            )
            for each in partition["records"]
        ]
        offsets = [sent.offset for sent in await asyncio.gather(*sends)]
        assert offsets == [each["offset"] for each in partition["records"]]

    async with AIOKafkaProducer(**stranger.options, enable_idempotence=True) as producer:
        await asyncio.gather(*(fill(producer, *place, each) for place, each in partitions.items()))


async def _commit(stranger, groups):
    async def commit(group, offsets):
        offsets = {TopicPartition(topic, number): offset for topic, number, offset in offsets}
        consumer = AIOKafkaConsumer(**stranger.options, group_id=group, enable_auto_commit=False)
        consumer.assign(list(offsets))
        async with consumer:
            await consumer.commit(offsets)

    await asyncio.gather(*(commit(group, offsets) for group, offsets in groups.items()))
