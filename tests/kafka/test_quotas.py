"""Under a broker's quota a fan-out is slow, but it is no outage and nothing is sent twice."""

import json
import time

import pytest

from tests.site import until

SPLIT = """
    [profiles.split]
    handler = "steps:split"
    routes = [{ target = "load", parameters = "tokens" }]

    [profiles.load]
    handler = "steps:nothing"
"""


def counters(administrator, topic):
    return [json.loads(value)["counter"] for value in administrator.values(topic)]


def test_a_pause_that_is_longer_than_every_deadline_is_waited_out(guarded, administrator):
    """The first 640 kB use up 23 seconds of the quota, of which the broker forgives 10."""
    project, topic = guarded.open(SPLIT, "split = nothing"), guarded.prefix + "out"
    project.publish(guarded.prefix + "other")
    worker = guarded.start("work", "--processes", 1)  # it would take over a lease that ran out
    administrator.set_quota(write=28_000)
    began = time.monotonic()
    project.publish(topic, tokens=[f"{number:01000}" for number in range(560)])
    assert time.monotonic() - began > 10, "the quota has not held it back"
    assert counters(administrator, topic) == list(range(1, 561))
    assert "unavailable" not in worker.log.read_text()


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_long_fan_out_shows_progress_and_lets_other_runs_pass(guarded, administrator):
    project = guarded.open(SPLIT, 'def split(job): job.vars["tokens"] = range(int(job.read()))')
    administrator.set_quota(write=500_000, read=2_000_000)
    workers = [guarded.start("work", "--processes", 1) for _ in range(2)]
    long = project.publish("split", "150000")
    until(lambda: sum(step.done for step in project.status(long).steps) > 25_000)
    short = project.publish("split", "1")
    until(lambda: project.status(short).state == "done")
    assert project.status(long).state == "running"

    until(lambda: project.status(long).state == "done", 300)
    assert sorted(counters(administrator, guarded.prefix + "load")) == [1, *range(1, 150_001)]
    assert not any("unavailable" in worker.log.read_text() for worker in workers)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_backlog_is_read_under_a_quota(guarded, administrator, caplog):
    administrator.allow("group", guarded.prefix, "Read")
    project = guarded.open(SPLIT, "split = nothing")
    run = project.publish("load", tokens=[f"{number:01000}" for number in range(2500)])
    administrator.set_quota(read=100_000)
    began = time.monotonic()
    assert project.work(drain=True, processes=1).ok and project.status(run).state == "done"
    assert time.monotonic() - began > 10, "the quota has not held it back"
    assert "unavailable" not in caplog.text


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_read_quota_that_lets_no_batch_through_is_named_and_stops_no_other_topic(guarded, administrator):
    project = guarded.open(SPLIT, 'def split(job): note("ran"); job.vars["tokens"] = []')
    run = project.publish("load", tokens=[f"{number:01000}" for number in range(600)])
    administrator.set_quota(read=30_000)
    worker = guarded.start("work", "--processes", 1)
    until(lambda: "raise consumer_byte_rate" in worker.log.read_text(), 90)
    project.publish("split")
    until(guarded.notes)
    assert f'the topic "{guarded.prefix}split"' not in worker.log.read_text()
    administrator.set_quota()
    until(lambda: project.status(run).state == "done")
