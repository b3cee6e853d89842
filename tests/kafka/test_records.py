"""Tokenbus among other clients: it reads what they write, and they read what it writes."""

import asyncio
import json

import pytest
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy
from cloudevents.core.bindings import kafka as binding
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from tests.servers.base import fresh_name
from tests.site import until

AUDIT = """
    [profiles.audit]
    handler = "steps:audit"
    subscribe = ["NS.events"]
"""


def test_whatever_another_client_wrote_is_an_event(on_kafka, stranger):
    topic, odd = on_kafka.prefix + "events", [("a", b"1"), ("a", b"\xff\x00"), ("none", None), ("ü", b"")]
    theirs = binding.to_binary(CloudEvent({"type": "shop.paid", "source": "/shop"}, {"n": 1}), JSONFormat())
    records = [
        {"value": b"no key"},
        {"key": b"\xff\x00\xfe", "value": b"\x80 a binary key"},
        {"key": b"", "value": b"an empty key"},
        {"key": b"k" * 100_000, "value": b"a key longer than Tokenbus's own"},
        {"key": b"no value"},
        {"value": b"odd headers", "headers": odd},
        {"value": b"from the year 292 million", "timestamp_ms": 2**63 - 1},
        {"value": theirs.value, "headers": list(theirs.headers.items())},
        {"value": b"larger than a fetch" * 50_000},
    ]
    stranger.create(topic, message_timestamp_after_max_ms=2**63 - 1)
    stranger.send(topic, *records)
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        packed = [{"key": codec.encode(), "value": b"%d" % number * 500} for number in range(3)]
        stranger.send(topic, *packed, compression_type=codec)
        records += packed
    handler = """
        def audit(job):
            job.key, job.headers, job.timestamp
            note(repr((job.raw_key, job.read(), list(job.raw_headers))))
    """
    status = on_kafka.open(AUDIT, handler).work(drain=True, processes=1)
    assert status.ok
    sent = [repr((each.get("key"), each.get("value", b""), each.get("headers", []))) for each in records]
    assert sorted(on_kafka.notes()) == sorted(sent)


@pytest.mark.parametrize("compression", [0, 1])
def test_a_header_name_that_is_not_utf_8_stops_nothing(on_kafka, stranger, compression):
    class Raw(str):
        def encode(self, _):
            return b"a\xff"

    async def send():
        async with stranger.producer() as producer:
            batch = producer.create_batch()
            batch._builder = _DefaultRecordBatchBuilderPy(2, compression, 0, -1, -1, 0, 10_000)
            for name in ("plain", Raw()):
                batch.append(timestamp=None, key=b"k", value=b"x" * 200, headers=[(name, b"1")])
            await (await producer.send_batch(batch, topic, partition=0))

    stranger.create(topic := on_kafka.prefix + "events")
    stranger.send(topic, {"key": b"k", "headers": [("before", b"1")]})
    asyncio.run(send())
    stranger.send(topic, {"key": b"k", "headers": [("after", b"1")]})
    on_kafka.write(AUDIT, "def audit(job): note(*job.headers)")
    on_kafka.command("work", "--drain", timeout=30)
    assert on_kafka.notes() == ["before", "plain", "a\\xff", "after"]


def test_an_aborted_transaction_never_runs_and_an_open_one_waits(on_kafka, stranger):
    topic = on_kafka.prefix + "events"
    stranger.create(topic)
    project = on_kafka.open(AUDIT, "def audit(job): note(job.read().decode())")

    async def scenario():
        async with stranger.producer(transactional_id=fresh_name()) as producer:

            async def begin(*values):
                await producer.begin_transaction()
                for value in values:
                    await producer.send_and_wait(topic, value, key=b"key")

            await begin(b"aborted")
            await producer.abort_transaction()
            await begin(b"one", b"two")
            await producer.commit_transaction()
            await begin(b"three")
            assert (await project.work.aio(drain=True, processes=1)).ok
            assert on_kafka.notes() == ["one", "two"]
            await producer.commit_transaction()
            await begin(b"aborted at the end")
            await producer.abort_transaction()

    asyncio.run(scenario())
    until(lambda: project.call(project.stores.bus.bounds(topic))[0].end == 9)
    assert project.work(drain=True, processes=1).groups[0].lag == 0
    assert on_kafka.notes() == ["one", "two", "three"]
    assert [each.value for each in project.tail(topic)] == [b"one", b"two", b"three"]


def test_the_cloudevents_sdk_reads_what_tokenbus_writes(on_kafka, stranger):
    project, topic = on_kafka.open(AUDIT), on_kafka.prefix + "events"
    runs = [
        project.publish(topic, {"order": 7}, key="k", headers={"ce_subject": "order 7"}),
        project.publish(topic, b"a\nb\n", key="k", lines=True, id="an id/with ü"),
        project.publish(topic, b"payload", key="k", tokens=[{"from": 1}]),
    ]
    records = stranger.read(topic, 4)
    order, a, b, call = events = [
        binding.from_binary(binding.KafkaMessage(dict(each.headers), each.key, each.value), JSONFormat())
        for each in records
    ]
    assert [each.get_type() for each in events] == ["tokenbus.event.v1"] * 3 + ["tokenbus.call.v1"]
    assert len({(each.get_source(), each.get_id()) for each in events}) == 4
    assert (order.get_id(), order.get_subject(), order.get_data()) == (runs[0], "order 7", {"order": 7})
    assert json.loads(records[0].value) == {"order": 7}
    assert [each.value for each in records[1:3]] == [b"a", b"b"]
    assert a.get_source() == b.get_source()
    assert a.get_extension("sequence") < b.get_extension("sequence")
    assert (call.get_data()["counter"], call.get_data()["token"]) == (1, {"from": 1})


def test_a_key_has_the_partition_that_other_clients_give_it(on_kafka, stranger):
    topic, keys = on_kafka.prefix + "events", [b"", b"\xff", *(b"key %d" % n for n in range(10))]
    stranger.create(topic, 5)
    project = on_kafka.open(AUDIT)
    for key in keys:
        project.publish(topic, b"alone", key=key)
        project.publish(topic, b"line", key=key, lines=True)
    stranger.send(topic, *({"key": key, "value": b"theirs", "partition": None} for key in keys))
    places = {(each.key, each.partition) for each in stranger.read(topic, 3 * len(keys))}
    assert len(places) == len(keys)


def test_kafkas_group_tool_shows_the_true_lag(on_kafka, stranger, kafka):
    topic, group = on_kafka.prefix + "events", on_kafka.prefix + "audit"
    stranger.create(topic)
    stranger.send(topic, *({"key": b"%d" % (n % 2), "value": b"%d" % n} for n in range(10)))
    handler = """
        def audit(job):
            assert job.read() != b"3" or Path("fixed").exists()
    """
    project = on_kafka.open(AUDIT, handler)
    assert not project.work(drain=True, processes=1).ok
    assert kafka.group_offsets(group)[topic, 0] == (3, 10, 7)  # the later successes do not hide it

    on_kafka.touch("fixed")
    assert project.retry(profile="audit") == 1
    on_kafka.start("work", "--processes", 1)
    until(lambda: stranger.committed(group)[topic, 0] == 10)
