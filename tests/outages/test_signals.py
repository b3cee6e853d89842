"""Workers and producers that are killed, frozen or told to stop."""

import os
import signal
import sys
import time
from contextlib import suppress
from textwrap import dedent

import psutil
import pytest

from tests.outages.rows import INSERT, Rows
from tests.servers import janitor
from tests.site import kafka_when_slow, until
from tokenbus.backends.sql.database import Access

STEP = '[profiles.step]\nhandler = "steps:step"\n'
SECOND_WAITS = """
    def step(job):
        note("start", job.counter, os.getpid())
        if job.counter == 2 and job.attempt == 1:
            wait_for("go")
        note("end", job.counter)
"""


def start_worker(site):
    worker = site.start("work", "--processes", 1)
    until(lambda: "working on" in worker.log.read_text())
    return worker


def sparing_runners(site):
    """The environment for a worker that cannot end another's runners, as if they were on another host."""
    patch = "from tokenbus.consumers.worker import recovery\nrecovery.kill_stray = lambda runner: None"
    (site.folder / "sitecustomize.py").write_text(patch)
    return os.environ | {"PYTHONPATH": str(site.folder)}


def starts(site):
    return [counter for counter, *_ in site.notes("start")]


def test_after_sigkill_another_worker_goes_on_and_no_handler_is_left(site):
    handlers = """
        import subprocess

        def step(job):
            note("start", job.counter, os.getpid())
            if job.counter == 2 and job.attempt == 1:
                note("processes", os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
                sum(range(10**15))  # no other thread of this process gets a turn
    """
    if sys.platform != "linux":
        handlers = handlers.replace("sum(range(10**15))", "time.sleep(600)")
    project = site.open(STEP, handlers)
    run, first = project.publish("step", tokens="a;b;c"), start_worker(site)
    processes = list(map(psutil.Process, until(lambda: site.notes("processes"))[0]))
    first.kill()
    until(lambda: not any(map(janitor.alive, processes)), 5)
    start_worker(site)
    until(lambda: project.status(run).state == "done", 15)
    assert starts(site) == [1, 2, 2, 3]


@pytest.mark.slow
def test_a_worker_that_only_falls_silent_is_replaced_within_15_seconds(site):
    """That is all that is seen of a host that loses its power."""
    project = site.open(STEP, SECOND_WAITS)
    run, first = project.publish("step", tokens="a;b;c"), start_worker(site)
    until(lambda: 2 in starts(site))
    start_worker(site)
    first.send_signal(signal.SIGSTOP)
    until(lambda: 3 in starts(site), 15)
    until(lambda: project.status(run).state == "done")
    assert starts(site) == [1, 2, 2, 3]


@pytest.mark.parametrize("database", ["sqlite", "postgres", "mariadb"])
def test_a_worker_frozen_in_a_transaction_neither_blocks_nor_changes_anything(request, embedded, database):
    """With a database server, the frozen processes are out of the other worker's reach."""
    site, local = embedded, database == "sqlite"
    rows = Rows(f"sqlite:///{site.folder}/target.db" if local else request.getfixturevalue(f"{database}_url"))
    handlers = INSERT + dedent("""
        def step(job):
            insert(job)
            job.db.execute(text("UPDATE numbers SET n = n WHERE n = 1"))  # a lock that the next one needs
            note("start", job.counter, os.getpid())
            if job.counter == 2 and job.attempt == 1:
                wait_for("go")
    """)
    site.stores["connections.target"] = rows.url
    project = site.open(STEP + 'transaction = "target"\nlease = 2', handlers)
    run, first = project.publish("step", tokens="a;b;c"), start_worker(site)
    until(lambda: 2 in starts(site))
    frozen = [psutil.Process(first.pid), psutil.Process(site.notes("start")[-1][1])]

    def freeze(_):
        for process in frozen:
            process.suspend()
        until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in frozen))

    project.stores.ledger._connection.run(Access.EXCLUSIVE, freeze)  # so that they hold none of its locks
    site.touch("go")

    site.start("work", "--processes", 1, env=None if local else sparing_runners(site))
    until(lambda: project.status(run).state == "done")
    assert janitor.alive(frozen[1]) != local

    for process in filter(janitor.alive, reversed(frozen)):
        process.resume()
    until(lambda: not janitor.alive(frozen[1]))
    assert rows() == [1, 2, 3]
    assert starts(site) == [1, 2, 2, 3]
    assert first.poll() is None


def test_a_worker_frozen_with_the_lock_of_a_sqlite_ledger_is_ended(embedded):
    handlers = """
        import signal

        from tokenbus.backends.sql.database import Access

        def freeze(_):
            os.kill(os.getppid(), signal.SIGSTOP)
            note("frozen")
            os.kill(os.getpid(), signal.SIGSTOP)

        def step(job):
            if job.attempt == 1:
                job.step._ledger._connection.run(Access.SHARED, freeze)
    """
    run = embedded.open(STEP + "lease = 2", handlers).publish("step")
    first = start_worker(embedded)
    until(embedded.notes)
    second = embedded.command("work", "--drain", timeout=60, env=sparing_runners(embedded))
    assert "is frozen while the ledger is locked" in second.stderr
    assert first.wait(5) == -signal.SIGKILL
    assert "done" in embedded.command("status", run).stdout


@kafka_when_slow
def test_a_job_that_spins_for_three_leases_runs_once_while_workers_come_and_go(site):
    handlers = """
        def step(job):
            note("start", job.counter, os.getpid())
            while not Path("go").exists():
                sum(range(10**7))
    """
    project = site.open(STEP + "lease = 2", handlers)
    run = project.publish("step", tokens="a;b")
    start_worker(site)
    until(site.notes)
    began = time.monotonic()
    for how in (signal.SIGTERM, signal.SIGKILL):
        visitor = start_worker(site)
        visitor.send_signal(how)
        visitor.wait()
    start_worker(site)
    until(lambda: time.monotonic() > began + 6)
    assert starts(site) == [1]
    site.touch("go")
    until(lambda: project.status(run).state == "done")
    assert starts(site) == [1, 2]


def test_a_fan_out_whose_producer_is_killed_goes_on_with_the_same_tokens(site):
    count, tokens = 60_000, site.folder / "tokens"
    handlers = "def step(jobs): note(*[job.token for job in jobs])"
    project = site.open(STEP + "batch = 20_000", handlers)
    tokens.write_text("".join(f"{number}\n" for number in range(count)))

    def on_the_bus():
        return sum(end for _, end in project.call(project.stores.bus.bounds(site.prefix + "step")).values())

    project.call(project.stores.ensure(site.prefix + "step"))
    producer = site.start("publish", "step", "--tokens", tokens, "--id", "once")
    until(on_the_bus)
    producer.kill()
    producer.wait()
    assert on_the_bus() < count
    tokens.write_text("another list\n")
    project.publish("step", tokens=tokens, id="once")
    assert project.work(drain=True, processes=1).ok
    assert [token for batch in site.notes() for token in batch] == list(map(str, range(count)))
    assert project.status("once").state == "done"


def test_sigterm_lets_the_job_in_flight_finish_and_starts_no_other(site):
    project = site.open(STEP, SECOND_WAITS)
    project.publish("step", tokens="a;b;c")
    worker = start_worker(site)
    until(lambda: 2 in starts(site))
    for process in (*psutil.Process(worker.pid).children(), worker):  # as a service manager does
        process.terminate()
    until(lambda: "stopping when" in worker.log.read_text())
    site.touch("go")
    assert worker.wait(30) == 0
    assert starts(site) == site.notes("end") == [1, 2]
    assert project.work(drain=True, processes=1).ok
    assert starts(site) == [1, 2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a thread's id take a signal")
def test_sigterm_is_heard_whichever_thread_gets_it(embedded):
    """Any may, when the process was frozen at the time."""
    embedded.write(STEP, SECOND_WAITS)
    worker = start_worker(embedded)
    os.kill(psutil.Process(worker.pid).threads()[1].id, signal.SIGTERM)
    assert worker.wait(15) == 0


def test_a_second_signal_stops_at_once_and_loses_nothing(site):
    project = site.open(STEP, SECOND_WAITS)
    project.publish("step", tokens="a;b;c")
    worker = start_worker(site)
    until(lambda: 2 in starts(site))
    runner = psutil.Process(site.notes("start")[-1][1])
    worker.terminate()
    until(lambda: "stopping when" in worker.log.read_text())
    worker.send_signal(signal.SIGINT)
    assert worker.wait(10) == 128 + signal.SIGINT
    until(lambda: not janitor.alive(runner), 5)
    assert project.work(drain=True, processes=1).ok
    assert (starts(site), site.notes("end")) == ([1, 2, 2, 3], [1, 2, 3])


def test_sigterm_to_every_process_fails_no_job(embedded):
    """As systemd stops a service."""
    handler = """
        import subprocess

        def step(job):
            if job.attempt == 1:
                child = subprocess.Popen(["sleep", "60"])
                note("start", child.pid)
                assert child.wait() == 0
    """
    project = embedded.open(STEP, handler)
    run, worker = project.publish("step"), embedded.start("work")
    until(lambda: embedded.notes("start"))
    for process in (main := psutil.Process(worker.pid), *main.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    assert worker.wait(15) == 0
    assert project.work(drain=True, processes=1).ok and project.status(run).ok
