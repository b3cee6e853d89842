"""Many jobs at once in one process: order, limits, `job.async_db`, and jobs that take their process down."""

import time
from collections import defaultdict
from itertools import accumulate, pairwise

import psutil
import pytest

from tests.engine.conftest import Shop
from tests.engine.test_groups import append
from tests.servers import PostgreSQL
from tests.site import kafka_when_slow, until
from tokenbus import Config, Profile
from tokenbus.consumers.runner.scheduler import Scheduler

JOB = '[profiles.job]\nhandler = "steps:job"\n'
KINDS = {"async": ("async def", "await asyncio.sleep"), "plain": ("def", "time.sleep")}


def events(site, project, count, keys, profile="job"):
    """Events on one partition, dealt in turn to the keys. Each has its number as its value."""
    append(project, site.prefix + profile, [(b"%d" % (n % keys), b"%d" % n, []) for n in range(count)])


def most_at_once(spans):
    changes = sorted(change for start, end in spans for change in ((start, 1), (end, -1)))
    return max(accumulate(step for _, step in changes))


def timed(kind, seconds):
    define, sleep = KINDS[kind]
    return f"""
        import asyncio, random

        {define} job(job):
            start = time.monotonic()
            {sleep}({seconds})
            note(job.key, job.token or int(job.read()), start, time.monotonic())
    """


@pytest.mark.parametrize("kind", KINDS)
def test_the_keys_of_one_partition_run_side_by_side_each_in_order(site, kind):
    project = site.open(JOB + "concurrency = 50", timed(kind, "random.uniform(0.02, 0.1)"))
    events(site, project, 1500, keys=100)
    assert project.work(drain=True, processes=1).ok
    by_key = defaultdict(list)
    for key, *job in site.notes():
        by_key[int(key)].append(job)
    for key, jobs in by_key.items():
        assert [number for number, _, _ in jobs] == list(range(key, 1500, 100))
        assert all(earlier[2] <= later[1] for earlier, later in pairwise(jobs))
    assert (len(by_key), most_at_once(note[2:] for note in site.notes())) == (100, 50)


@pytest.mark.parametrize(("route", "at_once"), [("lanes = 7", 7), ('msgtype = "asynchronous"', 30), ("", 1)])
def test_lanes_and_asynchronous_calls_fill_the_places(embedded, route, at_once):
    embedded.stores["kafka.partitions"] = 1
    settings = f"""
        [profiles.split]
        handler = "steps:split"
        [[profiles.split.routes]]
        target = "job"
        parameters = "parts"
        {route}
    """
    split = f"""
        def split(job):
            job.vars["parts"] = range(1, {4 * at_once + 1})
    """
    project = embedded.open(settings + JOB + "concurrency = 30", timed("async", 0.15) + split)
    assert project.run("split", processes=1).ok
    assert most_at_once(note[2:] for note in embedded.notes()) == at_once


def test_events_that_come_one_by_one_do_not_wait_for_the_jobs_before_them(site):
    site.stores["kafka.partitions"] = 1
    handlers = """
        import asyncio

        async def job(job):
            note(job.key)
            while not Path("go").exists():
                await asyncio.sleep(0.01)
    """
    project = site.open(JOB + 'concurrency = 10\nsubscribe = ["NS.orders"]', handlers)
    site.start("work", "--processes", 1)
    for number in range(10):
        project.publish(f"{site.prefix}orders", key=str(number))
        until(lambda number=number: str(number) in site.notes())
    assert until(lambda: len(project.status().groups[0].running) == 10)
    site.touch("go")
    until(lambda: project.status().groups[0].lag == 0)
    assert len(site.notes()) == 10


def test_with_one_place_a_plain_handler_has_the_main_thread_and_no_loop(embedded):
    handlers = """
        import asyncio, threading

        def job(job):
            note(threading.current_thread() is threading.main_thread(), asyncio.run(asyncio.sleep(0, "free")))
    """
    assert embedded.open(JOB, handlers).run("job").ok
    assert embedded.notes() == [[True, "free"]]


WRITING = """
        import asyncio, random
        from sqlalchemy import text

        INSERT = text("INSERT INTO booked (name) VALUES (:name)")

        async def job(job):
            await asyncio.sleep(random.uniform(0, 0.02))
            await job.async_db.execute(INSERT, {"name": f"{job.key} {job.read().decode()}"})
            note(os.getpid())
            assert random.random() > 0.1

        def plain(job):
            time.sleep(random.uniform(0, 0.02))
            job.db.execute(INSERT, {"name": f"{job.key} {job.read().decode()}"})
            assert random.random() > 0.1
"""
RETRYING = 'transaction = "shop"\nretries = 50\nretry_delay = 0\n'


def assert_once_and_in_order(shop, count, keys):
    rows = [tuple(map(int, name.split())) for name in shop.names()]
    assert sorted(rows, key=lambda row: row[0]) == sorted((n % keys, n) for n in range(count))


@pytest.mark.parametrize("handler", ["job", "plain"])
def test_concurrent_jobs_that_fail_now_and_then_write_once_and_in_order(embedded, shop, handler):
    project = embedded.open(
        f'[profiles.job]\nhandler = "steps:{handler}"\nconcurrency = 20\n{RETRYING}', WRITING
    )
    events(embedded, project, 300, keys=40)
    assert project.work(drain=True, processes=1).ok
    assert_once_and_in_order(shop, 300, keys=40)
    assert shop.run("SELECT job FROM tokenbus_receipts") == []


@pytest.mark.timeout(400)
@pytest.mark.parametrize("count", [2000, pytest.param(6000, marks=pytest.mark.slow)])
def test_rows_are_written_once_and_in_order_through_three_kills(site, count):
    with PostgreSQL(max_connections=100) as server:
        shop = Shop(server.create_database())
        site.stores["connections.shop"] = shop.url
        project = site.open(JOB + RETRYING + "concurrency = 300", WRITING)
        events(site, project, count, keys=500)
        for kill, victim in enumerate(("worker", "runner", "worker"), 1):
            if kill != 3:
                worker = site.start("work", "--processes", 2)
            until(lambda kill=kill: len(site.notes()) > count * kill / 5, 120)
            psutil.Process(worker.pid if victim == "worker" else site.notes()[-1]).kill()
        site.command("work", "--drain", "--processes", 2)
        assert_once_and_in_order(shop, count, keys=500)
        shop.engine.dispose()


@pytest.mark.parametrize(
    ("kind", "misdeed", "error"),
    [
        ("async", "await asyncio.Event().wait()", "timeout of 1 seconds"),
        ("async", "time.sleep(600)", "timeout of 1 seconds"),
        ("async", "os._exit(3)", "exited with status 3"),
        ("async", "raise SystemExit(3)", "SystemExit: 3"),
        ("async", "hoard = b'x' * 400_000_000; await asyncio.Event().wait()", "memory_limit of 300.0MB"),
        ("plain", "time.sleep(600)", "timeout of 1 seconds"),
        ("plain", "os._exit(3)", "exited with status 3"),
    ],
    ids=["hangs", "blocks the loop", "exits", "raises SystemExit", "hoards", "thread hangs", "thread exits"],
)
@kafka_when_slow
def test_among_twenty_jobs_in_flight_only_the_one_that_misbehaves_fails(site, kind, misdeed, error):
    define, sleep = KINDS[kind]
    handlers = f"""
        import asyncio

        {define} job(job):
            note("start", job.key)
            {sleep}(0.1 if job.key == "7" else 0.3)
            if job.key == "7":
                {misdeed}
            note("end", job.key)
    """
    limit = 'memory_limit = "300MB"' if "memory" in error else "timeout = 1"
    project = site.open(JOB + f"concurrency = 20\n{limit}", handlers)
    events(site, project, 20, keys=20)
    [group] = project.work(drain=True, processes=1).groups
    assert [(failure.key, failure.state) for failure in group.failures] == [("7", "held")]
    assert error in group.failures[0].error
    assert [kind for kind, _ in site.notes()[:20]] == ["start"] * 20
    assert set(site.notes("end")) == {str(key) for key in range(20)} - {"7"}
    if "Event().wait" in misdeed and "timeout" in error:  # it is cancelled alone
        assert len(site.notes("start")) == 20


def test_a_job_that_never_yields_and_has_no_timeout_keeps_only_its_own_key(embedded):
    handlers = """
        import asyncio

        async def job(job):
            await asyncio.sleep(0.05 if job.key == "0" else 0.2)
            if job.key == "0":
                wait_for("go")
            note(job.key)
    """
    project = embedded.open(JOB + "concurrency = 4\nlease = 2", handlers)
    events(embedded, project, 4, keys=4)
    worker = embedded.start("work", "--drain", "--processes", 2)
    until(lambda: set(embedded.notes()) == {"1", "2", "3"})
    embedded.touch("go")
    assert (worker.wait(), embedded.notes()[-1]) == (0, "0")


def test_passing_the_memory_limit_halves_the_places(embedded):
    handlers = """
        import asyncio

        async def job(job):
            start, held = time.monotonic(), b"x" * 30_000_000
            await asyncio.sleep(0.3)
            note(start, time.monotonic())
    """
    project = embedded.open(JOB + 'concurrency = 16\nmemory_limit = "300MB"', handlers)
    events(embedded, project, 24, keys=24)
    worker = embedded.command("work", "--drain", "--processes", 1)
    assert "passed its memory_limit with 16 jobs in flight; the next runs at most 8 at once" in worker.stderr
    assert len(embedded.notes()) >= 24 and most_at_once(embedded.notes()) <= 8


def test_places_that_were_halved_come_back_up_to_the_concurrency():
    step = Config(profiles={"job": Profile(handler="a:b", concurrency=10)}).step("job")
    scheduler, places = Scheduler([step], most_jobs=3), []
    for _ in range(3):
        scheduler.widen()
        places.append(scheduler.free_places(step))
    assert places == [6, 10, 10]


@pytest.mark.parametrize(("busy", "other"), [(1, 1), (10, 1), (1, 10), (10, 10)])
@kafka_when_slow
def test_a_backlog_in_one_profile_delays_another_by_about_one_job(site, busy, other):
    settings = f'concurrency = {busy}\n[profiles.other]\nhandler = "steps:other"\nconcurrency = {other}'
    handlers = """
        def job(job):
            time.sleep(0.15)
            note("job", job.key)

        def other(job):
            note("other", os.getpid())
    """
    project = site.open(JOB + settings, handlers)
    events(site, project, 6000, keys=6000)
    site.start("work", "--processes", 1)
    until(lambda: len(site.notes("job")) > 3 * busy)
    project.publish("other")
    before = len(site.notes("job"))
    until(lambda: site.notes("other"))
    # In jobs, which unlike seconds do not grow on a busy machine. Ten take a second and a half.
    assert [kind for kind, _ in site.notes()].index("other") - before <= 10 * busy


def test_sigterm_lets_all_jobs_in_flight_finish_and_starts_no_more(embedded):
    handlers = """
        import asyncio

        async def job(job):
            note("start", job.key)
            while not Path("go").exists():
                await asyncio.sleep(0.01)
            note("end", job.key)
    """
    project = embedded.open(JOB + "concurrency = 5", handlers)
    events(embedded, project, 20, keys=20)
    worker = embedded.start("work", "--processes", 1)
    until(lambda: len(embedded.notes("start")) == 5)
    worker.terminate()
    until(lambda: "stopping" in worker.log.read_text())
    embedded.touch("go")
    assert (worker.wait(), len(embedded.notes("start")), len(embedded.notes("end"))) == (0, 5, 5)
    assert project.work(drain=True).ok and len(embedded.notes("end")) == 20


@kafka_when_slow
def test_a_cancel_lets_the_jobs_in_flight_finish_with_their_payload(site):
    settings = """
        [profiles.split]
        handler = "steps:split"
        backup_days = 0
        routes = [{ target = "job", parameters = "parts", msgtype = "asynchronous" }]
    """
    handlers = """
        def split(job):
            job.vars["parts"] = range(200)

        def job(job):
            note("start", job.token)
            wait_for("cancelled")
            note("read", len(job.read()))
    """
    project = site.open(settings + JOB + "concurrency = 5\nbackup_days = 0", handlers)
    run = project.publish("split", bytes(600_000))
    worker = site.start("work", "--drain", "--processes", 1)
    until(lambda: len(site.notes("start")) == 5)
    site.command("cancel", run)
    deadline = time.monotonic() + 2.5  # past the worker's next look for files to delete
    until(lambda: time.monotonic() > deadline or not site.stored())
    site.touch("cancelled")
    assert (worker.wait(), site.notes("read"), len(site.notes("start"))) == (0, [600_000] * 5, 5)
    assert (project.status(run).state, site.stored()) == ("cancelled", [])


def test_a_replay_beside_slow_jobs_repeats_only_those_that_have_begun(embedded):
    handlers = """
        def job(job):
            note(job.key, job.replayed)
            wait_for("queued")
    """
    project = embedded.open(JOB + "concurrency = 5", handlers)
    events(embedded, project, 100, keys=100)
    worker = embedded.start("work", "--drain", "--processes", 1)
    until(lambda: len(embedded.notes()) == 5)
    assert project.replay("job", "job").messages == 5
    embedded.touch("queued")
    assert worker.wait(60) == 0
    assert len(embedded.notes()) == 105
