"""`results = true`: `on_complete` reads what each call has returned, once and in order."""

import json

import psutil
import pytest

from tests.site import until
from tokenbus import Config, Profile, Route
from tokenbus.testing import Sandbox


def gathered(call, tokens, **settings):
    found = []
    route = Route(target="call", parameters="n", results=True, on_complete="end")
    profiles = {
        "split": Profile(handler=lambda job: job.vars.update(n=tokens), routes=[route]),
        "call": Profile(handler=call, **settings),
        "end": Profile(handler=lambda job: found.extend(job.results())),
    }
    with Sandbox(Config(profiles=profiles)) as project:
        status = project.run("split")
        project.skip(status.id)
        project.work(drain=True)
    return found, status.cause


def test_a_skipped_call_has_no_result_and_none_is_one():
    found, cause = gathered(lambda job: [{"a": 1}, None, "x" * 70_000, 4][job.token], range(4))
    assert found == [(1, {"a": 1}), (2, None), (4, 4)]
    assert "the limit is 65,536" in cause


def test_a_batch_returns_a_result_for_each_job():
    assert gathered(lambda jobs: [job.token * 2 for job in jobs], [1, 2], batch=9) == ([(1, 2), (2, 4)], None)
    assert "a list with one for each job" in gathered(lambda jobs: 5, [1], batch=9)[1]


def test_results_are_only_for_on_complete():
    assert "results = true" in gathered(lambda job: job.results(), [1])[1]


@pytest.mark.parametrize(
    ("site", "size"),
    [
        ("embedded", 6000),
        pytest.param("embedded", 1_000_000, marks=pytest.mark.slow),
        pytest.param("kafka", 1_000_000, marks=pytest.mark.slow),
    ],
    indirect=["site"],
)
def test_each_result_is_counted_once_through_retries_and_kills(site, size):
    settings = """
        history_days = 0
        [profiles.split]
        handler = "steps:split"
        routes = [{ target = "call", parameters = "n", lanes = 8, results = true, on_complete = "end" }]
        [profiles.call]
        handler = "steps:call"
        concurrency = 8
        retries = 9
        retry_delay = 0
        lease = 2
        [profiles.end]
        handler = "steps:end"
    """
    handlers = f"""
        import resource

        def split(job):
            job.vars["n"] = range({size})

        async def call(job):
            if job.token % {size // 60} == 7 and job.attempt == 1:
                raise RuntimeError("once")
            if job.token % {size // 3} == 1000 and job.attempt == 1:
                note("kill", job.token)
                wait_for("never")
            return job.token

        def end(job):
            before, total, last = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0, 0
            for counter, value in job.results():
                assert counter == last + 1
                total, last = total + value, counter
            note("sum", total, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    project = site.open(settings, handlers)
    project.publish("split")
    for kills in range(1, 4):
        worker = site.start("work", "--processes", 1)
        until(lambda kills=kills: len(site.notes("kill")) >= kills, 300)
        for process in (psutil.Process(worker.pid), *psutil.Process(worker.pid).children(recursive=True)):
            process.kill()
    site.command("work", "--drain")
    [(total, grown)] = site.notes("sum")
    print(json.dumps({"grew by kB": grown}))
    assert total == sum(range(size)) and grown < 20_000

    ledger = project.stores.ledger
    fanout_id = project.tail("call", limit=1)[0].headers[2][1].decode().split("/")[3]
    assert ledger.results(fanout_id, 0)
    ledger.prune(ledger.now())
    assert not ledger.results(fanout_id, 0)
