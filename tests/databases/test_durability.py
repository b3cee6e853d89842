"""A job counts as done only when what it wrote through job.db would outlast a crash of that database."""

from textwrap import dedent

import pytest

from tests.outages.rows import INSERT, Rows
from tests.servers import PostgreSQL
from tests.site import until

PROJECT = 'profiles.write = { handler = "steps:write", transaction = "target", retries = 0 }'


@pytest.fixture(scope="module")
def hasty_postgres():
    """It writes its log only when a commit asks for that."""
    with PostgreSQL(synchronous_commit="off", wal_writer_delay="10s") as server:
        yield server


@pytest.mark.parametrize(
    ("options", "statement"),
    [
        ("", "SELECT 1"),
        ("?options=-c%20synchronous_commit%3Don", "SET synchronous_commit = off"),
        ("?options=-c%20synchronous_commit%3Don", "SAVEPOINT own; SET LOCAL synchronous_commit = off"),
    ],
)
def test_rows_outlast_a_crash_of_postgresql(embedded, hasty_postgres, options, statement):
    target = embedded.stores["connections.target"] = hasty_postgres.create_database() + options
    rows = Rows(target)
    hasty_postgres.execute("CHECKPOINT")
    handlers = INSERT + dedent(f"""
        def write(job):
            if job.counter == 200:
                note("last")
                wait_for("crashed")
            job.db.execute(text("{statement}"))
            insert(job)
    """)
    project = embedded.open(PROJECT, handlers)
    run = project.publish("write", tokens=range(200))
    worker = embedded.start("work", "--drain", "--processes", 1)
    until(lambda: embedded.notes() and project.status(run).steps[0].done == 199)
    hasty_postgres.kill()
    hasty_postgres.start()
    embedded.touch("crashed")
    assert worker.wait(60) == 0
    assert rows() == list(range(1, 201))


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_waits_for_the_disk_whatever_an_earlier_handler_set(embedded, journal):
    """Only a power cut would lose these rows, so the test asks SQLite how it is going to commit."""
    rows = Rows(f"sqlite:///{embedded.folder}/target.db")
    with rows.engine.connect() as connection:
        connection.exec_driver_sql(f"PRAGMA journal_mode = {journal}")
    embedded.stores["connections.target"] = rows.url
    handlers = """
        def write(job):
            db = job.db
            note(*(db.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("synchronous", "journal_mode")))
            db.rollback()
            db.connection.execute("PRAGMA synchronous = OFF")
    """
    embedded.open(PROJECT, handlers).publish("write", tokens=range(2))
    embedded.command("work", "--drain", "--processes", 1)
    extra = 3
    assert embedded.notes() == [[extra, journal]] * 2
