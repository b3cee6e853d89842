"""A short storm on each kind of store, and the proof that the harness can fail."""

import pytest

from tests.faults.storm import STORES, Plan, storm
from tests.faults.workload import Workload

SMALL = Workload(
    write=200, shared=130, branch=5, awaited=20, events=200, tasks=120, threads=40, slow_seconds=0.5
)
FAULTS = {
    STORES[0]: ["kill_producer", "kill_after_commit", "freeze_worker", "kill_supervisor", "roll_out"],
    STORES[1]: ["kill_runner", "kill_postgres", "freeze_runner", "add_or_remove_worker"],
    STORES[2]: ["kill_worker", "kill_after_commit", "freeze_producer"],
    STORES[3]: ["freeze_supervisor", "kill_after_commit", "kill_worker", "kill_postgres", "pause_a_profile"],
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "stores", [STORES[::3], pytest.param(STORES[1:3], marks=pytest.mark.slow)], ids=["usual", "mixed"]
)
def test_every_promise_holds_on_both_buses_and_both_ledgers(tmp_path, stores):
    faults = {each: FAULTS[each] for each in stores}
    outcome = storm(Plan(faults, runs=3, workload=SMALL), tmp_path)
    assert outcome.violations == []
    assert outcome.jobs >= 2 * 3 * SMALL.size
    assert outcome.faults.total() == sum(map(len, faults.values()))


@pytest.mark.parametrize(
    ("sabotage", "fault", "slow_seconds", "violation"),
    [
        ("no_receipt", "kill_after_commit", 0, "effects"),
        ("no_lease_check", "freeze_over_long_job", 4, "overlap"),
    ],
)
@pytest.mark.parametrize(
    "broken", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["broken", "whole"]
)
def test_the_harness_sees_a_safeguard_that_is_broken(
    tmp_path, sabotage, fault, slow_seconds, violation, broken
):
    stores = "embedded-sqlite-sqlite-apart"
    one_each = dict.fromkeys(["shared", "branch", "awaited", "events", "tasks", "threads", "leaky"], 1)
    workload = Workload(write=300, **one_each, slow_seconds=slow_seconds)
    plan = Plan({stores: [fault]}, runs=1, workload=workload, sabotage=sabotage if broken else "")
    # A fault may fall where it does no harm, as when it freezes a supervisor that holds the ledger's lock.
    for attempt in range(6 if broken else 1):
        (folder := tmp_path / str(attempt)).mkdir()
        outcome = storm(plan, folder)
        assert outcome.faults == {fault: 1}
        if violation in (kinds := {line.split(": ")[1] for line in outcome.violations}):
            break
    assert violation in kinds if broken else outcome.violations == []
