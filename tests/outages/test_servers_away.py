"""While a server is away a worker says so once, spends no retries, and then goes on unaided."""

import os
import time
from contextlib import contextmanager
from textwrap import dedent

import pytest

from tests.outages.rows import INSERT, Rows
from tests.servers import S3
from tests.servers.base import fresh_name
from tests.site import until
from tokenbus.producers.publish import Publication, Publisher

PROJECT = """
    [profiles.write]
    handler = "steps:write"
    transaction = "target"
    lease = 3
    routes = [{ target = "after" }]

    [profiles.after]
    handler = "steps:after"
    lease = 3
"""
HANDLERS = INSERT + dedent("""
    def write(job):
        insert(job)
        if job.counter == 10:
            note("waiting")
            wait_for("away")
        assert job.read() == b"payload"

    def after(job):
        note("after", job.vars["MSG_CALL_token"])
""")


@contextmanager
def killed(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


def frozen(server):
    return server.frozen()


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.timeout(400)])


@pytest.mark.parametrize(
    ("what", "how", "seconds"),
    [
        ("Kafka at", killed, 3),
        ("the ledger", killed, 3),
        ('the connection "target"', killed, 3),
        slow("Kafka at", killed, 60),
        slow("Kafka at", frozen, 60),
        slow("the ledger", killed, 60),
        slow("the ledger", frozen, 60),
        slow('the connection "target"', killed, 60),
        slow("the payload store", frozen, 60),
    ],
)
def test_an_outage_in_the_middle_of_a_job(request, embedded, monkeypatch, what, how, seconds):
    site, target = embedded, f"sqlite:///{embedded.folder}/target.db"
    if what == "Kafka at":
        server = request.getfixturevalue("own_kafka")
        site.stores |= {"bus": server.url, "namespace": fresh_name(), "kafka.partitions": 2}
    elif what == "the payload store":
        server = site.enter_context(S3())
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        site.stores["payloads"] = server.create_bucket()
    else:
        server = request.getfixturevalue("own_postgres")
        if what == "the ledger":
            site.stores["ledger"] = server.create_database()
        else:
            target = server.create_database()
    rows, site.stores["connections.target"] = Rows(target), target
    run = site.open(PROJECT, HANDLERS).publish("write", b"payload", tokens=range(1, 21))
    worker = site.start("work", "--processes", 2)
    until(lambda: site.notes("waiting"))

    with how(server):
        site.touch("away")
        until(lambda: "is unavailable" in worker.log.read_text())
        time.sleep(seconds)  # the length of the outage
        assert len(set(site.notes("after"))) < 20

    until(lambda: set(site.notes("after")) == set(range(1, 21)))
    until(lambda: "is back" in worker.log.read_text())
    project = site.open(PROJECT, HANDLERS)
    until(lambda: project.status(run).state == "done")
    assert rows() == list(range(1, 21))
    _, away, back = worker.log.read_text().splitlines()
    assert f"warning: {what}" in away
    assert back.endswith("is back")


def test_sigterm_ends_a_busy_worker_while_the_ledger_is_away(embedded, own_postgres):
    target = f"sqlite:///{embedded.folder}/target.db"
    embedded.stores |= {"ledger": own_postgres.create_database(), "connections.target": target}
    rows = Rows(target)
    embedded.open(PROJECT, HANDLERS).publish("write", b"payload", tokens=range(1, 21))
    worker = embedded.start("work", "--processes", 1)
    until(lambda: embedded.notes("waiting"))
    with killed(own_postgres):
        worker.terminate()
        embedded.touch("away")
        assert worker.wait(30) == 0
    embedded.command("work", "--drain")
    assert rows() == list(range(1, 21))


def test_an_outage_that_only_the_relay_meets_is_told_once(embedded):
    project = embedded.open(
        '[profiles.count]\nhandler = "steps:count"\nbatch = 99', "def count(jobs): note(1)"
    )
    tokens = Publication("count", tokens=["x" * 60_000] * 30)
    project.call(Publisher(project.stores).publish(tokens, deliver=False))
    store = embedded.folder / ".tokenbus/payloads"
    away = store.rename(embedded.folder / "unmounted")
    worker = embedded.start("work", "--processes", 1)
    until(lambda: "the payload store" in worker.log.read_text())
    time.sleep(2.5)  # it tries each second
    away.rename(store)
    until(lambda: embedded.notes() and "is back" in worker.log.read_text())
    assert worker.log.read_text().count("is unavailable") == 1


def test_an_outage_is_over_when_another_worker_has_done_the_job(embedded):
    settings = """
        connections.target = "sqlite:///${FOLDER}/target.db"
        profiles.write = { handler = "steps:nothing", transaction = "target" }
    """
    embedded.write(settings, "")
    embedded.command("publish", "write")
    worker = embedded.start("work", "--processes", 1, env=os.environ | {"FOLDER": "unmounted"})
    until(lambda: "is unavailable" in worker.log.read_text())
    embedded.command("work", "--drain", env=os.environ | {"FOLDER": "."})
    until(lambda: "is back" in worker.log.read_text(), 10)


def test_an_idle_worker_notices_a_ledger_that_falls_silent(embedded, own_postgres):
    embedded.stores["ledger"] = own_postgres.create_database()
    embedded.write('[profiles.greet]\nhandler = "steps:greet"\nlease = 2', "def greet(job): note('hello')")
    embedded.command("publish", "greet")
    worker = embedded.start("work", "--processes", 1)
    until(embedded.notes)
    with own_postgres.frozen():
        until(lambda: "the ledger is unavailable" in worker.log.read_text(), 20)
    until(lambda: "the ledger is back" in worker.log.read_text())


def test_a_worker_waits_for_a_ledger_that_is_down_at_its_start_and_a_publish_does_not(embedded, own_postgres):
    embedded.stores["ledger"] = own_postgres.create_database()
    project = embedded.open('[profiles.greet]\nhandler = "steps:greet"', "def greet(job): note('hello')")
    project.publish("greet")
    with killed(own_postgres):
        worker = embedded.start("work", "--processes", 1)
        assert "the ledger is unavailable" in embedded.command("publish", "greet", status=1).stderr
        until(lambda: "the ledger is unavailable" in worker.log.read_text())
    until(embedded.notes)
    project.publish("greet")  # on a connection that the outage has ended
    until(lambda: embedded.notes() == ["hello", "hello"])
