"""Jobs that wait for a server or pass their event on, and what a far or crowded ledger costs them."""

import os
from contextlib import ExitStack
from functools import partial

import psycopg

from benchmarks.bus import FASTEST, PEERS, POSTGRES, SQLITE, WORKERS
from benchmarks.harness import expect, peer_python, row
from benchmarks.workloads import Project, Stamps, event, filled_topic, new_topic, records
from tests.servers.base import fresh_name
from tests.servers.proxy import Proxy

KEYS = 1000
LEDGERS = {SQLITE: "SQLite", POSTGRES: "PostgreSQL"}


def subscriber(handler, topic, settings="", route_to=None):
    route = f'routes = [{{ topic = "{route_to}" }}]' if route_to else ""
    return f'[profiles.job]\nhandler = "handlers:{handler}"\nsubscribe = ["{topic}"]\n{settings}\n{route}\n'


def run_peer(bench, name, work, topic, stamps, *, target="", until=None):
    """Run as many copies of a peer as Tokenbus has processes."""
    command = [peer_python(*PEERS), *WORKERS[name], work, bench.kafka.bootstrap, topic, fresh_name()]
    options = {"env": {"TARGET": target}, "copies": os.cpu_count(), "until": until or stamps.complete}
    return stamps.measure(*command, cwd=bench.folder(), **options)


@row("await", "Jobs that await 20 ms, 1,000 keys", group="bus", size=60_000, unit="jobs", goals={SQLITE: 2})
def awaiting(bench, size):
    few = size // 4  # for the peers, which would take long over all
    topic, short_topic = filled_topic(bench, size, KEYS), filled_topic(bench, few, KEYS)

    def tokenbus(ledger):
        project = Project(bench, subscriber("wait", topic, "concurrency = 500"), bus="Kafka", ledger=ledger)
        project.expect_jobs(size, KEYS)
        return project.jobs("work", "--drain")

    def unordered(name):
        return run_peer(bench, name, "wait", short_topic, Stamps(bench.folder(), few, keys=few))

    ours = {name: partial(tokenbus, ledger) for name, ledger in LEDGERS.items()}
    peers = (FASTEST, "FastStream, aiokafka")
    yield ours | {f"{name}, in no order and at most once": partial(unordered, name) for name in peers}


def routing(bench, size, *, is_batch):
    topic = filled_topic(bench, size, KEYS)

    def tokenbus(ledger):
        target = new_topic(bench)
        handler, settings = ("batch", "batch = 500") if is_batch else ("noop", "")
        project = Project(bench, subscriber(handler, topic, settings, target), bus="Kafka", ledger=ledger)
        project.expect_jobs(size, KEYS)
        sample = project.jobs("work", "--drain", to_exit=True)  # its events are sent after their jobs
        expect("routed records", records(bench.kafka, target), size)
        return sample

    def quix():
        target, stamps = new_topic(bench), Stamps(bench.folder(), size, KEYS)

        def has_sent_all():
            return stamps.complete() and records(bench.kafka, target) >= size

        work = "route_batch" if is_batch else "route"
        return run_peer(bench, "Quix Streams", work, topic, stamps, target=target, until=has_sent_all)

    return {name: partial(tokenbus, ledger) for name, ledger in LEDGERS.items()} | {"Quix Streams": quix}


@row(
    "route",
    "Jobs that route their event to a topic, 1,000 keys",
    group="bus",
    size=20_000,
    unit="jobs",
    goals={SQLITE: 3, POSTGRES: 3},
)
def route(bench, size):
    yield routing(bench, size, is_batch=False)


@row("route-batch", "The same, in batches", group="bus", size=50_000, unit="events", goals={SQLITE: 2})
def route_batch(bench, size):
    yield routing(bench, size, is_batch=True)


@row(
    "scale-out",
    "Jobs of 10 ms that each start a route, with the ledger 5 ms away",
    group="scale",
    size=6000,
    unit="jobs",
    goals={"Tokenbus, 8 workers": 5},
)
def scale_out(bench, size):
    def workers(count):
        jobs, target = size * count // 8, new_topic(bench)
        profile = subscriber("sleep", filled_topic(bench, jobs, KEYS), route_to=target)
        with Proxy(bench.database(bench.postgres), delay=0.005) as proxy:
            project = Project(bench, "", bus="Kafka")
            project.settings["ledger"] = proxy.url
            project.write(profile)
            project.expect_jobs(jobs, KEYS)
            sample = project.jobs("work", "--drain", "--processes", 1, copies=count, to_exit=True)
        expect("routed records", records(bench.kafka, target), jobs)
        return sample

    yield {"Tokenbus, 8 workers": partial(workers, 8), "1 worker": partial(workers, 1)}


def publish_events(project, topic, count):
    (project.folder / "events").write_bytes(b"".join(event(number) + b"\n" for number in range(count)))
    project.command("publish", topic, "events", "--lines")


@row(
    "old-snapshot", "Ordered jobs beside an old PostgreSQL snapshot", group="scale", size=60_000, unit="jobs"
)
def old_snapshot(bench, size):
    def work(*, has_snapshot):
        project = Project(bench, subscriber("noop", "events"), ledger="PostgreSQL")
        project.expect_jobs(size)
        publish_events(project, "events", size)
        with ExitStack() as held:
            if has_snapshot:
                reader = held.enter_context(psycopg.connect(project.settings["ledger"]))
                reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
                reader.execute("SELECT count(*) FROM pg_class")
            return project.jobs("work", "--drain")

    yield {"Tokenbus": partial(work, has_snapshot=True), "with none": partial(work, has_snapshot=False)}


@row(
    "queued-fan-outs",
    "Fan-outs of 10 tokens in 2 lanes, queued on one key, whole `run`",
    group="scale",
    size=4000,
    unit="fan-outs",
    goals={"Tokenbus, 4,000 queued": 0.77},
)
def queued_fan_outs(bench, size):
    profiles = """
        [profiles.split]
        handler = "handlers:split"
        routes = [{ target = "again", parameters = "numbers" }]

        [profiles.again]
        handler = "handlers:split_in_ten"
        routes = [{ target = "call", parameters = "numbers", lanes = 2, key = "one" }]

        [profiles.call]
        handler = "handlers:call"
    """

    def run(count):
        project = Project(bench, profiles)
        project.expect_jobs(10 * count, keys=2)
        sample = project.jobs("run", "split", "--var", f"count={count}")
        sample.count = count
        return sample

    yield {"Tokenbus, 4,000 queued": partial(run, size), "250 queued": partial(run, size // 16)}


def failing(settings=""):
    return subscriber("fail", "events", f"concurrency = 500\n{settings}")


def fail_events(project, count):
    """Let so many events fail, each on a key of its own."""
    (project.folder / "events").write_text("".join(f'{{"key": {number}}}\n' for number in range(count)))
    project.command("publish", "events", "events", "--lines", "--key-field", "key")
    project.command("work", "job", "--drain", status=1)


@row(
    "crowded",
    "A chain of 200 calls, beside another profile's ready keys",
    group="scale",
    size=50_000,
    unit="jobs",
    goals={"Tokenbus, 50,000 ready": 0.77},
)
def crowded(bench, size):
    chain = (
        '[profiles.split]\nhandler = "handlers:pass_on"\nroutes = [{ target = "split", parameters = "next" }]'
    )

    def run(ready):
        project = Project(bench, failing() + chain)
        if ready:
            fail_events(project, ready)
            expect("ready keys", project.command("retry", "--profile", "job").output.split()[0], f"{ready:,}")
        project.expect_jobs(200)
        sample = project.jobs("run", "split", "--var", "count=200")
        sample.count = 200
        return sample

    yield {"Tokenbus, 50,000 ready": partial(run, size), "none ready": partial(run, 0)}


@row("retry", "`retry --profile` on dead letters, whole command", group="scale", size=50_000, unit="jobs")
def retry(bench, size):
    def dead_letters(ledger):
        project = Project(bench, failing('on_failure = "continue"'), ledger=ledger)
        fail_events(project, size)
        sample = project.command("retry", "--profile", "job")
        expect("retried jobs", sample.output.split()[0], f"{size:,}")
        return sample

    yield {name: partial(dead_letters, ledger) for name, ledger in LEDGERS.items()}
