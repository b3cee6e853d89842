"""Retries, held keys, dead letters, alerts, limits on a handler, and retry, skip and cancel."""

import pytest
from sqlalchemy import create_engine

from tests.engine.test_routes import REPORT, fan_out
from tests.site import kafka_when_slow, until
from tokenbus.backends import sql

FIVE = (
    """
        def split(job):
            job.vars["parts"] = range(1, 6)
        def load(job):
            note("start", job.token)
            note("job", job.token, job.id, job.attempt, time.monotonic())
            if job.token == 3 and job.attempt < 3:
                raise ValueError("three is bad")
        def notify(job):
            told = [job.vars[f"MSG_CALL_{name}"] for name in ("profile", "token", "error")]
            note("alert", *told, len(job.read()))
        """
    + REPORT
)
NOTIFY = '\n    [profiles.notify]\n    handler = "steps:notify"'


@kafka_when_slow
def test_retries_keep_the_order_and_wait_twice_as_long_each_time(site):
    project = site.open(fan_out(load="retries = 2\n    retry_delay = 0.2"), FIVE)
    assert project.run("split").ok
    assert site.notes("start") == [1, 2, 3, 3, 3, 4, 5]
    _, ids, attempts, times = zip(*(note for note in site.notes("job") if note[0] == 3), strict=True)
    assert (len(set(ids)), attempts) == (1, (1, 2, 3))
    assert times[1] - times[0] >= 0.2 and times[2] - times[1] >= 0.4


def test_a_failed_job_holds_its_key_and_alerts_until_it_is_skipped(site):
    project = site.open(fan_out(load='alert = "notify"') + NOTIFY, FIVE)
    held = project.run("split", b"payload")
    assert (held.state, site.notes("start"), site.notes("report")) == ("held", [1, 2, 3], [])
    assert site.notes("alert") == [["load", 3, "ValueError: three is bad", 0]]
    [group] = [group for group in project.status().groups if group.profile == "load"]
    [failure] = group.failures
    assert (group.lag, failure.token, failure.behind, failure.command) == (
        3,
        3,
        2,
        f"tokenbus retry {held.id}",
    )
    assert "steps.py" in failure.traceback and "consumers" not in failure.traceback
    assert project.skip(held.id) == 1
    assert project.work(drain=True).ok
    assert (site.notes("start"), site.notes("report")) == ([1, 2, 3, 4, 5], [[4, 1]])


@kafka_when_slow
def test_a_retry_runs_the_fixed_code_in_a_worker_that_kept_running(site):
    project = site.open(fan_out(), FIVE)
    site.start("work")
    run = project.publish("split")
    until(lambda: project.status(run).state == "held")
    site.write(fan_out(), FIVE.replace("job.token == 3", "False"))
    site.command("retry", run)
    until(lambda: project.status(run).ok)
    assert site.notes("start") == [1, 2, 3, 3, 4, 5]


@kafka_when_slow
def test_a_dead_letter_lets_its_key_go_on_and_keeps_on_complete_waiting(site):
    project = site.open(fan_out(load='on_failure = "continue"'), FIVE.replace("< 3", "< 2"))
    status = project.run("split")
    assert (status.state, [each.state for each in status.failures]) == ("held", ["dead"])
    assert (site.notes("start"), site.notes("report")) == ([1, 2, 3, 4, 5], [])
    assert project.retry(profile="load") == 1
    assert project.work(drain=True).ok
    assert (site.notes("start")[5:], site.notes("report")) == ([3], [[5, 0]])


def test_cancel_drops_what_has_not_run_and_on_complete_never_fires(site):
    project = site.open(fan_out(), FIVE)
    run = project.run("split").id
    assert project.cancel(run) == 3
    assert project.work(drain=True).ok
    assert (project.status(run).state, site.notes("start"), site.notes("report")) == (
        "cancelled",
        [1, 2, 3],
        [],
    )


@kafka_when_slow
def test_cancel_lets_the_job_in_flight_finish_with_its_payload(site):
    project = site.open(
        fan_out(load="backup_days = 0").replace('"steps:split"', '"steps:split"\n    backup_days = 0'),
        """
        def split(job):
            job.vars["parts"] = range(30_000)
        def load(job):
            note("began")
            wait_for("cancelled")
            note("read", job.read().decode())
        """
        + REPORT,
    )
    running = site.start("run", "split", site.folder / "tokenbus.toml", "--id", "r")
    until(lambda: site.notes("began"))
    site.command("cancel", "r")
    site.touch("cancelled")
    assert running.wait() == 1
    assert site.notes() == ["began", ["read", (site.folder / "tokenbus.toml").read_text()]]
    assert project.work(drain=True).ok
    assert (len(site.notes()), site.stored()) == (2, [])


@pytest.mark.parametrize(
    ("misdeed", "error"),
    [
        ("while True: pass", "timeout of 2 seconds"),
        ("hoard = [b'x' * 10**7 for _ in range(40)]; wait_for('never')", "memory_limit of 250.0MB"),
        ("import ctypes; ctypes.string_at(0)", "killed by SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "killed by SIGKILL"),
        ("os._exit(0)", "exited with status 0"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("raise ValueError('start' + '\\0' * 2_000_000 + 'end')", "characters left out"),
    ],
    ids=["spins", "hoards", "crashes", "is killed", "exits", "raises SystemExit", "has a 2 MB error"],
)
def test_a_handler_that_misbehaves_fails_its_own_job_only(embedded, misdeed, error):
    project = embedded.open(
        '[profiles.job]\nhandler = "steps:job"\ntimeout = 2\nmemory_limit = "250MB"',
        f"""
        def job(job):
            if job.key == "bad":
                {misdeed}
            note(job.key)
        """,
    )
    for key in ("before", "bad", "after"):
        project.publish("job", key=key)
    [failure] = project.work(drain=True, processes=1).groups[0].failures
    assert (failure.key, failure.attempt) == ("bad", 1)
    assert error in failure.error and len(failure.error) < 2100
    assert sorted(embedded.notes()) == ["after", "before"]


@pytest.mark.parametrize("database", ["sqlite", "postgres_url", "mariadb_url"])
def test_job_db_keeps_what_a_success_wrote_and_nothing_of_a_failure(embedded, request, database):
    url = f"sqlite:///{embedded.folder}/w.db" if database == "sqlite" else request.getfixturevalue(database)
    engine = create_engine(sql.connect(url).engine.url, isolation_level="AUTOCOMMIT")
    with engine.connect() as db:
        db.exec_driver_sql("CREATE TABLE seen (token int, attempt int)")
        project = embedded.open(
            fan_out(load='transaction = "w"\n    retries = 2\n    retry_delay = 0')
            + f'[connections]\nw = "{url}"',
            """
        def split(job):
            job.vars["parts"] = range(1, 4)
        def load(job):
            job.db.exec_driver_sql(f"INSERT INTO seen VALUES ({job.token}, {job.attempt})")
            if (job.token, job.attempt) == (2, 1):
                job.db.commit()
            if (job.token, job.attempt) == (2, 2):
                os._exit(1)
        """
            + REPORT,
        )
        assert project.run("split").ok
        assert db.exec_driver_sql("SELECT * FROM seen ORDER BY token").all() == [(1, 1), (2, 3), (3, 1)]
        assert db.exec_driver_sql("SELECT * FROM tokenbus_receipts").all() == []
    engine.dispose()


def test_an_alert_that_fails_does_not_alert_in_a_loop(embedded):
    project = embedded.open(
        """
        alert = "notify"
        [profiles.job]
        handler = "steps:fail"
        [profiles.notify]
        handler = "steps:fail"
        alert = "job"
        """,
        """
        def fail(job):
            note(job.profile)
            raise ValueError
        """,
    )
    assert len(project.run("job").failures) == 2
    assert embedded.notes() == ["job", "notify"]


@pytest.mark.parametrize("cancelled", ["first", "second"])
@kafka_when_slow
def test_a_cancel_leaves_a_batch_in_flight_its_payloads_and_its_other_run(site, cancelled):
    project = site.open(
        '[profiles.job]\nhandler = "steps:job"\nbatch = 10\nbackup_days = 0',
        """
        def job(jobs):
            note("began", len(jobs))
            wait_for("cancelled")
            note("read", *(len(each.read()) for each in jobs))
        """,
    )
    for run in ("first", "second"):
        project.publish("job", bytes(600_000), key="k", id=run)
    worker = site.start("work", "--drain")
    assert until(lambda: site.notes("began")) == [2]
    site.command("cancel", cancelled)
    site.touch("cancelled")
    assert (worker.wait(), site.notes("read")) == (0, [[600_000, 600_000]])
    states = {run: project.status(run).state for run in ("first", "second")}
    assert states == {"first": "done", "second": "done", cancelled: "cancelled"}
    assert site.stored() == []
