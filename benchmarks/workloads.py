"""What several rows need: a Tokenbus project, a filled topic, and the proof that each job ran in order."""

import array
import asyncio
import json
import mmap
import random
import shutil
import sys
import time
from pathlib import Path

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.partitioner import DefaultPartitioner

from benchmarks.harness import TOKENBUS, expect
from benchmarks.measure import measure
from tests.servers.base import fresh_name

PROGRAMS = Path(__file__).with_name("programs")
PARTITIONS = 12


_BLANKS = bytes(random.Random(1).choices(b" \t\v\f", k=1_000_000))


def event(number):
    """100 bytes that `int` reads. Its blanks are random, so that Snappy saves less than it does on JSON."""
    start = number * 7919 % (len(_BLANKS) - 100)
    return (b"%d" % number + _BLANKS[start : start + 100])[:100]


class Stamps:
    """The reading end of programs/stamps.py. Job n belongs to key n % keys."""

    def __init__(self, folder, count, keys=1):
        """With as many keys as jobs, any order passes."""
        self.count, self.keys, self.checked = count, keys, 0
        self.env = {"STAMPS": str(folder / "stamps")}
        with open(folder / "stamps", "w+b") as file:
            file.truncate(8 * count)
            self.slots = mmap.mmap(file.fileno(), 0)

    def complete(self):
        gap = self.slots.find(bytes(8), self.checked)
        self.checked = max(gap, 0)
        return gap == -1

    def check(self):
        times = array.array("d", self.slots[:])
        expect("jobs that never ran", times.count(0), 0)
        pairs = zip(times, times[self.keys :], strict=False)
        expect("jobs that ran before an earlier one of their key", sum(a > b for a, b in pairs), 0)
        return times

    def measure(self, *command, env=None, to_exit=False, **options):
        """Time from the first job to the last, which leaves out every tool's start-up.

        `to_exit` times it to the command's end, for work that goes on after the last job.
        """
        began = time.monotonic()
        sample = measure(*command, env=self.env | (env or {}), **options)
        times = self.check()
        end = began + sample.whole if to_exit else max(times)
        sample.seconds, sample.whole, sample.count = end - min(times), end - began, self.count
        return sample


class Project:
    """A project in a new folder, with programs/handlers.py and with default settings."""

    def __init__(self, bench, profiles, *, bus="embedded", ledger="SQLite", **settings):
        self.folder = bench.folder()
        if bus == "Kafka":
            settings |= {"bus": bench.kafka.url, "namespace": fresh_name()}
        if ledger == "PostgreSQL":
            settings["ledger"] = bench.database(bench.postgres)
        self.settings = settings
        self.write(profiles)
        for name in ("handlers.py", "stamps.py", "library_user.py"):
            shutil.copy(PROGRAMS / name, self.folder)
        self.stamps = Stamps(self.folder, 1)

    def write(self, profiles):
        top = "".join(f"{name} = {json.dumps(value)}\n" for name, value in self.settings.items())
        (self.folder / "tokenbus.toml").write_text(top + profiles)

    def expect_jobs(self, count, keys=1):
        self.stamps = Stamps(self.folder, count, keys)

    def command(self, *arguments, **options):
        return measure(TOKENBUS, *arguments, cwd=self.folder, env=self.stamps.env, **options)

    def jobs(self, *arguments, **options):
        """A command, timed from its first job to its last."""
        return self.stamps.measure(TOKENBUS, *arguments, cwd=self.folder, **options)

    def library(self, *arguments):
        """A function of programs/library_user.py, timed by itself."""
        sample = measure(sys.executable, "library_user.py", *arguments, cwd=self.folder, env=self.stamps.env)
        sample.seconds = float(sample.output)
        return sample


def with_admin(kafka, action):
    async def connected():
        admin = AIOKafkaAdminClient(bootstrap_servers=kafka.bootstrap)
        await admin.start()
        try:
            return await action(admin)
        finally:
            await admin.close()

    return asyncio.run(connected())


def new_topic(bench):
    name = fresh_name()
    with_admin(bench.kafka, lambda admin: admin.create_topics([NewTopic(name, PARTITIONS, 1)]))
    bench.scratch.callback(with_admin, bench.kafka, lambda admin: admin.delete_topics([name]))
    return name


def filled_topic(bench, count, keys):
    """A topic with `count` events of 100 bytes, dealt in turn to `keys` keys."""
    topic, partitions = new_topic(bench), list(range(PARTITIONS))
    names = [b"key-%d" % number for number in range(keys)]
    places = [DefaultPartitioner()(name, partitions, partitions) for name in names]

    async def fill():
        options = {"bootstrap_servers": bench.kafka.bootstrap, "enable_idempotence": True}
        async with AIOKafkaProducer(**options) as producer:
            for number in range(count):
                await producer.send(topic, event(number), names[number % keys], places[number % keys])

    asyncio.run(fill())
    expect("records in the topic", records(bench.kafka, topic), count)
    return topic


def records(kafka, topic):
    async def count():
        async with AIOKafkaConsumer(
            topic, bootstrap_servers=kafka.bootstrap, fetch_max_wait_ms=10
        ) as consumer:
            partitions = [TopicPartition(topic, number) for number in consumer.partitions_for_topic(topic)]
            return sum((await consumer.end_offsets(partitions)).values())

    return asyncio.run(count())


def committed(kafka, group):
    offsets = with_admin(kafka, lambda admin: admin.list_consumer_group_offsets(group))
    return sum(max(place.offset, 0) for place in offsets.values())
