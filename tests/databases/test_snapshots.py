"""A read of the ledger sees one moment, whatever workers commit meanwhile."""

import time

import pytest

from tests.servers import Proxy
from tests.site import until

PROJECT = 'profiles.see = { handler = "steps:see" }'
HANDLERS = """
    def see(job):
        note(job.counter)
        wait_for("go")
        time.sleep(0.01)
"""
JOBS = 60


@pytest.mark.parametrize("ledger", ["sqlite", "postgresql"])
def test_a_dry_run_beside_a_working_group(request, embedded, ledger):
    if ledger == "postgresql":
        embedded.stores["ledger"] = request.getfixturevalue("postgres_url")
    project = embedded.open(PROJECT, HANDLERS)
    embedded.start("work", "--processes", 1)
    project.publish("see", key="k")
    until(embedded.notes)
    for _ in range(JOBS - 1):
        project.publish("see", key="k")
        time.sleep(0.025)  # a trickle, which the worker queues in many small parts
    if ledger == "postgresql":  # a distant reader leaves the worker time between two statements
        proxy = embedded.enter_context(Proxy(embedded.stores["ledger"]))
        embedded.stores["ledger"] = proxy.url
        project = embedded.open(PROJECT, HANDLERS)
        assert project.replay("see", "see", dry_run=True).messages == 1
        proxy.delay = 0.02

    embedded.touch("go")
    counts = [1]
    while counts[-1] < JOBS:
        counts.append(project.replay("see", "see", dry_run=True).messages)
    assert counts == sorted(counts) and counts[-1] == JOBS
