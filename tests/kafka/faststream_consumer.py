"""A FastStream service that stops itself after so many records. Arguments: bootstrap, topic, group, count."""

import asyncio
import sys

from faststream import AckPolicy, FastStream
from faststream.kafka import KafkaBroker, KafkaMessage

bootstrap, topic, group, count = sys.argv[1:]
broker = KafkaBroker(bootstrap, logger=None)
app = FastStream(broker, logger=None)


@broker.subscriber(topic, group_id=group, auto_offset_reset="earliest", ack_policy=AckPolicy.MANUAL)
async def consume(message: KafkaMessage):
    if message.raw_message.offset < int(count):  # it may be handed a few more while it stops
        print(message.body.decode())
        await message.ack()
    else:
        app.exit()


asyncio.run(app.run())
