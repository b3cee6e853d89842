"""Publishes numbered records on one key, waits until all are acknowledged, and prints the seconds.

With "enveloped" each record is what Tokenbus sends: a CloudEvent with an id and a counter, by which a
resumed fan-out's repeats are dropped. With "bare" it is the token alone.
"""

import asyncio
import sys
import time
from itertools import repeat

tool, form, bootstrap, topic, count = sys.argv[1:]
tokens = [b'"%d"' % number for number in range(int(count))]
NAME = b"0123456789abcdef0123"
SHARED = [
    ("ce_specversion", b"1.0"),
    ("ce_type", b"tokenbus.call.v1"),
    ("ce_source", b"/tokenbus/20270131-090000-5f3a9c1e/%s/0" % NAME),
    ("content-type", b"application/json"),
]


def enveloped():
    for counter, token in enumerate(tokens, 1):
        number = b"%d" % counter
        headers = [*SHARED, ("ce_id", NAME + number), ("ce_sequence", number.zfill(12))]
        yield b'{"counter":%s,"token":%s}' % (number, token), headers


records = enveloped() if form == "enveloped" else zip(tokens, repeat(None))


def quix():
    from quixstreams import Application

    config = {"acks": "all", "enable.idempotence": True, "queue.buffering.max.messages": len(tokens) + 1}
    with Application(bootstrap, producer_extra_config=config, loglevel="ERROR").get_producer() as producer:
        producer.produce(topic, b"warm-up", b"key")
        producer.flush()
        began = time.monotonic()
        for value, headers in records:
            producer.produce(topic, value, NAME, headers)
        producer.flush()
        return time.monotonic() - began


async def aiokafka():
    from aiokafka import AIOKafkaProducer

    safe = {"acks": "all", "enable_idempotence": True}
    async with AIOKafkaProducer(bootstrap_servers=bootstrap, max_batch_size=1 << 18, **safe) as producer:
        await producer.send_and_wait(topic, b"warm-up", b"key", partition=0)
        began = time.monotonic()
        for value, headers in records:
            await producer.send(topic, value, NAME, partition=0, headers=headers)
        await producer.flush()
        return time.monotonic() - began


print(quix() if tool == "quix" else asyncio.run(aiokafka()))
