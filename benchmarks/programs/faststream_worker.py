"""FastStream at its fastest while it commits after each record or batch: no decoding, no log, uvloop."""

import asyncio
import os
import sys

import uvloop
from faststream import AckPolicy, FastStream
from stamps import stamp

client, work, bootstrap, topic, group = sys.argv[1:]
if client == "confluent":
    from faststream.confluent import KafkaBroker

    # librdkafka rests for a second when its queue is full, which would starve a fast consumer.
    broker = KafkaBroker(bootstrap, logger=None, apply_types=False, config={"fetch.queue.backoff.ms": 10})
else:
    from faststream.kafka import KafkaBroker

    broker = KafkaBroker(bootstrap, logger=None, apply_types=False)


async def raw(message):
    return message.body


OPTIONS = {
    "batch": {"batch": True, "max_records": 500},
    # Its only way to run many at once keeps no order, and commits before the handler has run.
    "wait": {"ack_policy": AckPolicy.ACK_FIRST, "max_workers": 1000},
}
subscribe = broker.subscriber(
    topic,
    group_id=group,
    auto_offset_reset="earliest",
    heartbeat_interval_ms=200,  # so that a second process gets its partitions at once
    decoder=raw,
    no_reply=True,
    **({"ack_policy": AckPolicy.ACK} | OPTIONS.get(work, {})),
)


async def noop(body):
    stamp(body)


async def batch(bodies):
    for body in bodies:
        stamp(body)


async def wait(body):
    await asyncio.sleep(0.02)
    stamp(body)


async def insert(body):
    # A blocking call is faster here than an async driver, and one job runs at a time anyway.
    cursor.execute("INSERT INTO effects VALUES (%s)", [int(body)])
    stamp(body)


if work == "insert":
    import psycopg

    cursor = psycopg.connect(os.environ["TARGET"], autocommit=True).cursor()

subscribe({"noop": noop, "batch": batch, "wait": wait, "insert": insert}[work])
uvloop.run(FastStream(broker, logger=None).run())
