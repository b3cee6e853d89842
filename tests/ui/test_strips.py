"""The strip of a fan-out tells each call's true state, on both ledgers and at any size."""

from collections import Counter

import pytest

from tokenbus.backends.ledger.queries import strips
from tokenbus.backends.ledger.queries.strips import CELLS

HANDLERS = """
def split(job):
    job.vars["parts"] = range(job.vars["calls"])

def load(job):
    if job.counter in job.vars["MSG_CALL_bad"]:
        raise ValueError("bad")
"""


def strip_of(site, calls, bad, route="", profile=""):
    settings = f"""
        [profiles.split]
        handler = "steps:split"
        [[profiles.split.routes]]
        target = "load"
        parameters = "parts"
        {route}
        [profiles.load]
        handler = "steps:load"
        {profile}
    """
    project = site.open(settings, HANDLERS)
    run = project.run("split", vars={"calls": calls, "bad": bad}, processes=1).id
    ledger = project.stores.ledger
    [strip], _ = ledger.run_strips(run)
    step = project.status(run).steps[1]
    assert {state: getattr(step, state) for state in strip.counts} == strip.counts
    assert sum(strip.counts.values()) == step.total
    assert sum(jobs for _, jobs in ledger.throughput(60)) == 1 + strip.counts["done"]
    assert ledger.done_in_a_day()[f"{site.prefix}load"] == strip.counts["done"]
    return strip


def check(strip, calls, state):
    assert len(strip.cells) <= CELLS
    assert [cell.first for cell in strip.cells] == [1, *(cell.last + 1 for cell in strip.cells[:-1])]
    assert strip.cells[-1].last == calls
    for cell in strip.cells:
        assert cell.counts == Counter(map(state, range(cell.first, cell.last + 1))), cell


def held_lane(bad, lanes):
    return lambda n: "failed" if n == bad else "waiting" if n > bad and (n - bad) % lanes == 0 else "done"


def test_one_lane_of_three_is_held(site):
    check(strip_of(site, 1003, [500], route="lanes = 3"), 1003, held_lane(500, 3))


def test_a_queue_too_long_to_read_goes_by_its_heads_and_the_counts(embedded, monkeypatch):
    monkeypatch.setattr(strips, "_QUEUED", 1000)
    check(strip_of(embedded, 9001, [500], route="lanes = 3"), 9001, held_lane(500, 3))


def test_dead_letters_among_calls_in_any_order(embedded):
    strip = strip_of(embedded, 450, [7, 8, 300], 'msgtype = "asynchronous"', 'on_failure = "continue"')
    check(strip, 450, lambda n: "failed" if n in (7, 8, 300) else "done")


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 4])
def test_a_million_calls(embedded, lanes):
    check(strip_of(embedded, 10**6, [123_456], route=f"lanes = {lanes}"), 10**6, held_lane(123_456, lanes))
