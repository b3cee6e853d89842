"""Publishes numbered records on one key, waits until all are acknowledged, and prints the seconds."""

import asyncio
import sys
import time

tool, bootstrap, topic, count = sys.argv[1:]
values = [b'{"token":"%d"}' % number for number in range(int(count))]


def quix():
    from quixstreams import Application

    config = {"acks": "all", "enable.idempotence": True, "queue.buffering.max.messages": len(values) + 1}
    with Application(bootstrap, producer_extra_config=config, loglevel="ERROR").get_producer() as producer:
        producer.produce(topic, b"warm-up", b"key")
        producer.flush()
        began = time.monotonic()
        for value in values:
            producer.produce(topic, value, b"key")
        producer.flush()
        return time.monotonic() - began


async def aiokafka():
    from aiokafka import AIOKafkaProducer

    safe = {"acks": "all", "enable_idempotence": True}
    async with AIOKafkaProducer(bootstrap_servers=bootstrap, max_batch_size=1 << 18, **safe) as producer:
        await producer.send_and_wait(topic, b"warm-up", b"key", partition=0)
        began = time.monotonic()
        for value in values:
            await producer.send(topic, value, b"key", partition=0)
        await producer.flush()
        return time.monotonic() - began


print(quix() if tool == "quix" else asyncio.run(aiokafka()))
