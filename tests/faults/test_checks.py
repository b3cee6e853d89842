"""Each check finds the violation that it is for, and lets pass what the promises allow."""

from tests.faults import checks
from tests.faults.history import History
from tests.faults.workload import MAX_RUNNING, Workload


def history_of(*attempts):
    """Each attempt is (start, end, process id, position), and may go on with a profile, a run and a fact."""
    history = History()
    for start, end, pid, position, *rest in attempts:
        profile, run, fact = (*rest, *("write", 0, "a")[len(rest) :])
        history.add(start, pid, "start", start, profile, run, 0, position, fact)
        if end:
            history.add(end, pid, "end", start)
    return history


def count(check, history, *arguments):
    return len(list(check(history, *arguments)))


def test_only_the_job_in_flight_may_run_again():
    assert count(checks.in_order, history_of((1, 2, 1, 0), (3, None, 1, 1), (5, 6, 2, 1), (7, 8, 2, 2))) == 0
    assert count(checks.in_order, history_of((1, 2, 1, 0), (3, 4, 1, 1), (5, 6, 2, 0))) == 1


def test_no_job_is_passed_over():
    assert count(checks.in_order, history_of((1, 2, 1, 0), (3, 4, 1, 2))) == 1
    assert count(checks.in_order, history_of((1, None, 1, 0), (3, 4, 2, 1))) == 1


def test_a_crash_of_the_ledger_takes_back_recent_jobs_only():
    history = history_of((10, 10.1, 1, 0), (10.2, 10.3, 1, 1), (60, 61, 2, 0))
    history.ledger_crashes = [10.5]
    assert count(checks.in_order, history) == 0
    history.ledger_crashes = [50]
    assert count(checks.in_order, history) == 1


def test_a_freeze_excuses_one_attempt():
    thawed, takeover = (1, 9, 1, 0), [(4, 5, 2, 0), (6, 12, 2, 1)]
    assert count(checks.one_at_a_time, history_of(thawed, *takeover)) == 2
    for further, overlaps in [([], 0), ([(10, 11, 1, 1)], 1)]:
        history = history_of(thawed, *takeover, *further)
        history.freezes = [(1, 2, 8)]
        assert count(checks.one_at_a_time, history) == overlaps


def test_no_more_jobs_run_at_once_than_max_running():
    attempts = [(start, 10, start, start, "threads") for start in range(1, MAX_RUNNING + 2)]
    assert count(checks.within_max_running, history_of(*attempts[:-1])) == 0
    assert count(checks.within_max_running, history_of(*attempts)) == 1


def test_fan_outs_of_one_key_do_not_mix():
    first, second, other = (1, 2, 1, 0, "shared", 0), (5, 6, 1, 1, "shared", 0), (0, "shared", 1)
    assert count(checks.fan_outs_take_turns, history_of(first, second, (7, 8, 1, *other))) == 0
    assert count(checks.fan_outs_take_turns, history_of(first, (3, 4, 1, *other), second)) == 1


def test_a_fan_out_keeps_its_token_list():
    assert count(checks.one_token_list, history_of((1, 2, 1, 0), (3, 4, 1, 1, "write", 0, "b"))) == 1


def test_on_complete_waits_for_every_call():
    assert count(checks.followers_wait, history_of((1, 2, 1, 0), (3, 4, 2, 0, "report"))) == 0
    assert count(checks.followers_wait, history_of((1, 5, 1, 0), (3, 4, 2, 0, "report"))) == 1


def test_a_handler_dies_with_its_worker():
    history = history_of((1, 9, 1, 0))
    history.orphans = [(1, 2)]
    assert count(checks.no_orphans, history) == 1


def test_effects_are_there_once_and_in_order():
    history, rows = history_of((1, 2, 1, 0), (3, 4, 1, 1)), [("write", 0, 0, 0), ("write", 0, 0, 1)]
    found = [
        count(checks.exactly_once, history, some) for some in (rows, rows[:1], rows + rows[1:], rows[::-1])
    ]
    assert found == [0, 1, 1, 1]


def test_a_missing_job_is_named():
    lines = list(checks.nothing_lost(history_of((1, 2, 1, 0)), Workload(write=2), 1))
    assert "lost: write of run 0 finished 1 jobs of 2" in lines


def test_half_a_line_from_a_killed_process_is_passed_over():
    history = History()
    history.read(b'[1.0, 7, "batch", [[0, 1], [0[2.0, 8, "start", 1, "write", 0, 0, 0, null]\n[3.0, 8, "e')
    history.read(b'nd", 1]\n')
    assert history.done == {("write", 0, 0, 0)}
