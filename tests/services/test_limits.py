"""`rate_limit`, `max_running` and `pause`, across workers."""

import json
import time
from bisect import bisect_left

import psutil
import psycopg
import pytest

from tests.servers.proxy import Proxy
from tests.site import kafka_when_slow, until
from tokenbus import Event

JOB = '[profiles.job]\nhandler = "steps:job"\nlease = 3\n'
OTHER = '\n[profiles.other]\nhandler = "steps:other"\n'
NOTE_OTHER = """
        def other(job):
            note("other", time.time() - float(job.read()))
"""
TIMED = {
    1: """
        def job(job):
            note("start", time.monotonic(), os.getpid())
            time.sleep(SECONDS)
            note("end", time.monotonic(), os.getpid())
    """,
    10: """
        import asyncio

        async def job(job):
            note("start", time.monotonic(), os.getpid())
            await asyncio.sleep(SECONDS)
            note("end", time.monotonic(), os.getpid())
    """,
}


def backlog(project, size):
    project.publish_many("job", (Event(key=str(number % 200)) for number in range(size)))


def workers(site, count, processes=1):
    started = [site.start("work", "--processes", processes) for _ in range(count)]
    until(lambda: all("working on" in each.log.read_text() for each in started))
    return started


def most_in_a_second(site):
    starts = sorted(moment for moment, _ in site.notes("start"))
    return max(bisect_left(starts, moment + 1) - index for index, moment in enumerate(starts))


def family(worker):
    return [psutil.Process(worker.pid), *psutil.Process(worker.pid).children(recursive=True)]


@pytest.mark.parametrize(
    ("site", "concurrency"),
    [
        ("embedded", 1),
        pytest.param("kafka", 10, marks=pytest.mark.slow),
        pytest.param("embedded", 10, marks=pytest.mark.slow),
        pytest.param("kafka", 1, marks=pytest.mark.slow),
    ],
    indirect=["site"],
)
def test_a_rate_limit_is_never_passed_across_three_workers(site, concurrency, request):
    settings = JOB + f'rate_limit = "20/s"\nconcurrency = {concurrency}' + OTHER
    project = site.open(settings, NOTE_OTHER + TIMED[concurrency].replace("SECONDS", "0.02"))
    workers(site, 3)
    backlog(project, 5000)
    until(lambda: len(site.notes("start")) > 40)
    project.publish("other", str(time.time()))
    enough = 440 if request.node.get_closest_marker("slow") else 80
    until(lambda: site.notes("other") and len(site.notes("start")) > enough)
    starts = sorted(moment for moment, _ in site.notes("start"))[40:]  # without the runners' start-up
    assert most_in_a_second(site) <= 20
    assert len(starts) < 1000  # the other profile's job did not wait for the backlog
    print(
        json.dumps({"a second": (len(starts) - 1) / (starts[-1] - starts[0]), "other": site.notes("other")})
    )


@pytest.mark.parametrize(
    ("site", "concurrency", "processes"),
    [
        ("embedded", 10, 1),
        pytest.param("kafka", 10, 1, marks=pytest.mark.slow),
        pytest.param("embedded", 1, 4, marks=pytest.mark.slow),
        pytest.param("kafka", 1, 4, marks=pytest.mark.slow),
    ],
    indirect=["site"],
)
def test_max_running_is_reached_and_never_passed_also_through_a_kill(site, concurrency, processes):
    settings = JOB + f"max_running = 7\nconcurrency = {concurrency}"
    project = site.open(settings, TIMED[concurrency].replace("SECONDS", "0.1"))
    started = workers(site, 3, processes)
    backlog(project, 250)
    until(lambda: len(site.notes("end")) > 80)
    busy = site.notes("start")[-1][1]
    victims = next(members for members in map(family, started) if busy in [each.pid for each in members])
    for victim in victims:
        victim.kill()
    killed = time.monotonic()
    until(lambda: project.status().groups[0].lag == 0)

    changes = [(moment, 1, pid) for moment, pid in site.notes("start")]
    changes += [(moment, -1, pid) for moment, pid in site.notes("end")]
    for pid in {each.pid for each in victims}:
        changes.append((killed, -sum(step for _, step, own in changes if own == pid), pid))
    running, peaks = 0, {False: 0, True: 0}
    for moment, step, _ in sorted(changes):
        running += step
        peaks[moment > killed] = max(peaks[moment > killed], running)
    assert peaks == {False: 7, True: 7}


def test_a_rate_limit_holds_when_a_database_has_held_attempts_up(embedded, postgres_url):
    embedded.stores["connections.shop"] = postgres_url
    settings = JOB + 'rate_limit = "10/s"\nconcurrency = 50\ntransaction = "shop"'
    project = embedded.open(settings, TIMED[10].replace("SECONDS", "0"))
    assert project.run("job", processes=1).ok  # which makes the table of receipts
    with psycopg.connect(postgres_url) as blocker:
        blocker.execute("LOCK TABLE tokenbus_receipts")
        backlog(project, 30)
        workers(embedded, 1)
        time.sleep(2)  # the stall
    until(lambda: len(embedded.notes("start")) == 31)
    assert most_in_a_second(embedded) <= 10


def test_a_ledger_that_is_far_away_does_not_stall_a_rate_limit(embedded, postgres_url):
    with Proxy(postgres_url, delay=0.01) as proxy:
        embedded.stores["ledger"] = proxy.url
        with embedded.open(JOB + 'rate_limit = "5/s"', TIMED[1].replace("SECONDS", "0")) as project:
            project.publish("job", "1\n2\n3\n4\n5\n6\n7", lines=True)
        assert embedded.start("work", "--drain", "--processes", 1).wait(60) == 0
    assert len(embedded.notes("start")) == 7 and most_in_a_second(embedded) <= 5


def test_a_slow_rate_takes_no_process_and_a_new_rate_counts_at_once(embedded):
    handlers = NOTE_OTHER + TIMED[1].replace("SECONDS", "0")
    project = embedded.open(JOB + 'rate_limit = "1/h"' + OTHER, handlers)
    backlog(project, 30)
    [worker] = workers(embedded, 1)
    until(lambda: embedded.notes("end"))
    project.publish("other", str(time.time()))
    until(lambda: embedded.notes("other"))
    assert len(embedded.notes("start")) == 1
    worker.terminate()
    assert worker.wait() == 0
    embedded.write(JOB + 'rate_limit = "500/s"' + OTHER)
    embedded.command("work", "--drain")
    assert len(embedded.notes("end")) == 30


@kafka_when_slow
def test_a_pause_lets_the_job_in_flight_finish_and_outlasts_its_worker(site):
    handlers = """
        def job(job):
            note("start", job.counter)
            wait_for("go")
    """
    project = site.open(JOB + OTHER, NOTE_OTHER + handlers)
    run = project.publish("job", "1\n2\n3", lines=True)
    [worker] = workers(site, 1)
    until(lambda: site.notes("start"))
    assert "tokenbus resume job" in site.command("pause", "job").stdout
    site.touch("go")
    project.publish("other", "0")
    until(lambda: site.notes("other") and project.status(run).state == "paused")
    worker.terminate()
    worker.wait()

    assert 'profile "job" is paused' in site.command("work", "--drain").stderr
    assert 'profile "job" is paused' in site.command("run", "job", status=1).stderr
    assert (site.notes("start"), project.status(run).paused) == ([1], ["job"])
    assert (project.resume("job"), project.resume("job")) == (True, False)
    assert project.work(drain=True, processes=1).ok
    assert sorted(site.notes("start")) == [1, 1, 2, 3]
