"""Quix Streams with a checkpoint after each record or batch, and no decoding."""

import os
import sys

from quixstreams import Application
from stamps import stamp

work, bootstrap, topic, group = sys.argv[1:]
app = Application(
    bootstrap,
    consumer_group=group,
    auto_offset_reset="earliest",
    commit_every={"batch": 500, "route_batch": 5000}.get(work, 1),
    consumer_extra_config={"fetch.queue.backoff.ms": 10, "heartbeat.interval.ms": 200},
    loglevel="ERROR",
)


def insert(value):
    cursor.execute("INSERT INTO effects VALUES (%s)", [int(value)])
    stamp(value)


if work == "insert":
    import psycopg

    cursor = psycopg.connect(os.environ["TARGET"], autocommit=True).cursor()

events = app.dataframe(app.topic(topic, value_deserializer="bytes"))
events = events.update(insert if work == "insert" else stamp)
if work.startswith("route"):
    events.to_topic(app.topic(os.environ["TARGET"], value_serializer="bytes"))
app.run()
