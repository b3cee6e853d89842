"""Cancel, skip, retry and replay where they meet batches, lanes, alerts and subscribers."""

import sqlite3
import threading
from contextlib import closing

import pytest

from tests.engine.test_groups import append
from tests.engine.test_routes import REPORT, fan_out
from tests.site import until
from tokenbus.consumers.worker import retention

WITH_DB = '[connections]\nw = "sqlite:///w.db"\n[profiles.job]\nhandler = "steps:job"\ntransaction = "w"\n'
BATCH = '[profiles.job]\nhandler = "steps:job"\nbatch = 3\n'


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        ("for _ in (rows := sql('SELECT * FROM t')): sql('INSERT INTO t VALUES (1)')", "UNIQUE"),
        ("for _ in (rows := sql('SELECT * FROM t')): sql('DROP TABLE t')", "table is locked"),
        ("import sqlite3; sqlite3.connect('missing/upload.db')", "unable to open"),
    ],
    ids=["with a cursor open", "against its own cursor", "in another database"],
)
def test_a_handlers_own_sqlite_error_is_a_failure_and_leaves_no_lock(embedded, mistake, error):
    with closing(sqlite3.connect(embedded.folder / "w.db")) as database:
        database.executescript("CREATE TABLE t (n UNIQUE); INSERT INTO t VALUES (1), (2), (3)")
    handler = f"def job(job):\n    sql = job.db.exec_driver_sql\n    {mistake}"
    [failure] = embedded.open(WITH_DB + "retries = 2\nretry_delay = 0", handler).run("job").failures
    assert failure.attempt == 3 and error in failure.error


def test_a_batch_that_was_rolled_back_for_a_cancelled_job_runs_again_without_it(embedded):
    project = embedded.open(
        WITH_DB
        + 'batch = 3\nroutes = [{ target = "next", parameters = "p" }]\n'
        + '[profiles.next]\nhandler = "steps:see"',
        """
        def job(jobs):
            note("batch", len(jobs))
            wait_for("cancelled")
            for job in jobs:
                job.vars["p"] = None if job.run == "r2" else [job.run]
        def see(job):
            note("next", job.token)
        """,
    )
    for run in ("r1", "r2", "r3"):
        project.publish("job", key="k", id=run)
    worker = embedded.start("work", "--drain")
    until(embedded.notes)
    project.cancel("r2")
    embedded.touch("cancelled")
    assert worker.wait() == 0
    assert (embedded.notes("batch"), sorted(embedded.notes("next"))) == ([3, 2], ["r1", "r3"])


def test_a_replay_that_begins_during_a_batch_ends_with_that_batch(embedded):
    project = embedded.open(
        BATCH,
        """
        def job(jobs):
            for job in jobs:
                note(int(job.read()))
            if jobs[0].read() == b"4":
                wait_for("queued")
        """,
    )
    project.publish("job", "\n".join("1234567"), lines=True, key="k")
    working = threading.Thread(target=project.work, kwargs={"drain": True})
    working.start()
    until(lambda: len(embedded.notes()) == 6)
    project.replay("job", "job")
    embedded.touch("queued")
    working.join()
    assert embedded.notes() == [1, 2, 3, 4, 5, 6, 1, 2, 3, 4, 5, 6, 7]


FAILING_BATCH = """
        def job(jobs):
            assert Path("fixed").exists()
            note(*(job.read().decode() for job in jobs))
"""


def test_a_dead_batch_is_shown_and_freed_for_each_of_its_runs(site):
    project = site.open(BATCH + 'on_failure = "continue"', FAILING_BATCH)
    for run in ("r1", "r2"):
        project.publish("job", run, key="k", id=run)
    project.work(drain=True)
    assert [project.status(run).state for run in ("r1", "r2")] == ["held", "held"]
    site.touch("fixed")
    assert project.retry("r2") == 1
    assert project.run("job", id="r2").ok
    assert (site.notes(), project.status("r1").state) == (["r2"], "held")


def test_skip_passes_over_no_more_than_what_is_left_of_a_failed_batch(embedded):
    project = embedded.open(BATCH.replace("batch = 3", "batch = 6"), FAILING_BATCH)
    append(project, "job", [(key, key, []) for key in b"a b c d e f g".split()])
    project.work(drain=True)
    project.cancel(profile="job", key="e")
    project.cancel(profile="job", key="b")
    assert project.skip(profile="job") == 4  # two that failed alone, and two of the rest
    embedded.touch("fixed")
    project.work(drain=True)
    assert embedded.notes() == ["g"]


def test_another_clients_failed_record_can_be_cancelled_by_its_run(embedded):
    project = embedded.open('[profiles.job]\nhandler = "steps:job"', "def job(job): note(int(job.read()))")
    append(project, "job", [(b"k", b"bad", []), (b"k", b"2", [])])
    project.cancel(project.work(drain=True).groups[0].failures[0].run)
    assert project.work(drain=True).ok and embedded.notes() == [2]


def test_an_alert_gets_any_token(embedded):
    project = embedded.open(
        fan_out(load='alert = "report"'),
        """
        def split(job):
            job.vars["parts"] = [2**70]
        def load(job):
            raise ValueError
        def report(job):
            note(job.vars["MSG_CALL_token"], job.vars["MSG_CALL_parts"])
        """,
    )
    assert project.run("split").state == "held"
    assert embedded.notes() == [[2**70, 2**70]]


def test_a_subscriber_to_a_profiles_own_topic_keeps_the_payload(embedded):
    profile = '[profiles.{}]\nhandler = "steps:see"\nbackup_days = 0\n'.format
    project = embedded.open(
        profile("a") + profile("b") + 'subscribe = ["a"]', "def see(job): note(len(job.read()))"
    )
    assert project.run("a", b"data").ok and project.work(drain=True).ok
    assert (embedded.notes(), embedded.stored()) == ([4, 4], [])


def test_cancelled_work_stays_cancelled_after_pruning(embedded):
    settings = 'history_days = 0\n[profiles.job]\nhandler = "steps:job"'
    project = embedded.open(settings, "def job(job): note(int(job.read()))")
    for value in ("bad", "2", "3"):
        project.publish("job", value, key="k", id=value)
    project.work(drain=True)
    project.cancel("2")
    project.call(retention.prune(project.stores))
    project.skip("bad")
    assert project.work(drain=True).ok and embedded.notes() == [3]


def test_a_key_stands_for_its_lanes_and_a_lane_for_its_fan_out(site):
    project = site.open(
        fan_out('key = "shop"\n    lanes = 2'),
        """
        def split(job):
            job.vars["parts"] = range(4)
        def load(job):
            raise ValueError
        """
        + REPORT,
    )
    run = project.run("split").id
    assert project.retry(profile="load", key="shop") == 2
    project.work(drain=True)
    project.cancel(profile="load", key="shop/1")
    assert project.work(drain=True).ok
    assert (project.status(run).state, site.notes()) == ("cancelled", [])
