"""PostgreSQL as others run it: with timeouts, behind a pooler, and in an old encoding."""

import time
from textwrap import dedent
from urllib.parse import urlsplit

import psycopg
import pytest

from tests.outages.rows import INSERT, Rows
from tests.servers import PgBouncer
from tests.servers.base import fresh_name
from tests.site import until

PROJECT = 'profiles.write = { handler = "steps:write", transaction = "target", retries = 0 }'
WRITE = INSERT + "write = insert"


def lock_tables(connection, pattern):
    names = "SELECT name FROM pg_tables, concat(schemaname, '.', tablename) AS name WHERE name LIKE %s"
    tables = [name for (name,) in connection.execute(names, [pattern])]
    connection.execute(f"LOCK TABLE {', '.join(tables)}")


def locks_are_awaited(connection):
    return connection.execute(
        "SELECT count(*) FROM pg_locks WHERE NOT granted"
        " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    ).fetchone()[0]


@pytest.mark.parametrize(
    ("setting", "tables"),
    [
        ("lock_timeout", "tokenbus.%"),
        ("statement_timeout", "%.tokenbus_receipts"),
        pytest.param("statement_timeout", "tokenbus.%", marks=pytest.mark.slow),
        pytest.param("lock_timeout", "%.tokenbus_receipts", marks=pytest.mark.slow),
    ],
)
def test_a_timeout_of_the_server_fails_neither_the_worker_nor_a_job(
    embedded, postgres, postgres_url, setting, tables
):
    rows = Rows(postgres_url)
    embedded.stores |= {"ledger": postgres_url, "connections.target": postgres_url}
    project = embedded.open(PROJECT, WRITE)
    with psycopg.connect(postgres_url) as admin:
        postgres.execute(f"ALTER DATABASE {admin.info.dbname} SET {setting} = '300ms'")
        project.publish("write")
        worker = embedded.start("work", "--processes", 1)
        until(rows)

        def locked():
            try:
                lock_tables(admin, tables)
            except psycopg.errors.DeadlockDetected:
                admin.rollback()
                return False
            return True

        until(locked)
        if tables == "%.tokenbus_receipts":
            project.publish("write")
        until(lambda: locks_are_awaited(admin))
        time.sleep(0.7)  # longer than the timeout
    project.publish("write")
    until(lambda: len(rows()) == 2 + (tables == "%.tokenbus_receipts") or worker.poll() is not None, 20)
    assert worker.poll() is None and "error" not in worker.log.read_text()


def test_a_timeout_still_limits_a_handlers_own_statement(embedded, postgres_url):
    embedded.stores["connections.target"] = postgres_url + "?options=-c%20statement_timeout%3D300"
    handlers = 'def write(job): job.db.exec_driver_sql("SELECT pg_sleep(30)")'
    embedded.open(PROJECT, handlers).publish("write")
    said = embedded.command("work", "--drain", "--processes", 1, status=1).stderr
    assert "statement timeout" in said and "unavailable" not in said


def test_job_db_works_behind_a_pooler_in_transaction_mode(embedded, postgres_url):
    rows = Rows(postgres_url)
    pooler = embedded.enter_context(PgBouncer(postgres_url, default_pool_size=2, server_round_robin=1))
    embedded.stores["connections.target"] = pooler.url
    project = embedded.open(PROJECT, WRITE)
    for key in range(12):
        project.publish("write", tokens=range(50), key=str(key))
    embedded.command("work", "--drain", "--processes", 3)
    assert sorted(rows()) == sorted([*range(1, 51)] * 12)


@pytest.mark.parametrize("round_robin", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_ledger_behind_a_pooler_in_transaction_mode_is_refused(embedded, postgres_url, round_robin):
    pooler = embedded.enter_context(PgBouncer(postgres_url, server_round_robin=round_robin))
    with psycopg.connect(pooler.url) as one, psycopg.connect(pooler.url) as other:
        for connection in (one, other):  # so that the pool has two sessions
            connection.execute("SELECT 1")
    embedded.stores["ledger"] = pooler.url
    embedded.write('profiles.see = { handler = "steps:nothing" }', "")
    for command in (["check"], ["work"]):
        assert "session mode" in embedded.command(*command, status=2, timeout=30).stderr
    with psycopg.connect(pooler.url) as neighbour:
        assert neighbour.execute("SHOW enable_seqscan").fetchone() == ("on",)


def test_a_ledger_works_behind_a_pooler_in_session_mode(embedded, postgres_url):
    embedded.stores["ledger"] = embedded.enter_context(PgBouncer(postgres_url, pool_mode="session")).url
    embedded.open('profiles.see = { handler = "steps:see" }', "def see(job): note(job.counter)").publish(
        "see", tokens=range(3)
    )
    embedded.command("work", "--drain", "--processes", 1)
    assert embedded.notes() == [1, 2, 3]


@pytest.mark.parametrize(("encoding", "storable"), [("LATIN1", "café"), ("SQL_ASCII", "café €東")])
def test_a_database_that_is_not_in_utf8(embedded, postgres, encoding, storable):
    name = fresh_name()
    postgres.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    embedded.callback(postgres.drop, name)
    url = urlsplit(postgres.url)._replace(path=f"/{name}").geturl()
    embedded.stores |= {"ledger": url, "connections.target": url}
    awkward = "café €東 😀"
    handlers = dedent(f"""
        from sqlalchemy import text

        def write(job):
            if not job.db.scalar(text("SELECT to_regclass('words')")):
                job.db.execute(text("CREATE TABLE words (word text)"))
            insert = text("INSERT INTO words VALUES (:word) RETURNING word")
            note(job.db.scalar(insert, {{"word": "{storable}"}}))
            if not Path("fixed").exists():
                raise ValueError({awkward!r})
    """)
    project = embedded.open(PROJECT, handlers)
    embedded.command("check")
    run = project.publish("write", key="東", id="é東", vars={"name": "東"})
    embedded.command("work", "--drain", "--processes", 1, status=1)
    [failure] = project.status(run).failures
    assert awkward in failure.error

    embedded.touch("fixed")
    project.retry(run)
    embedded.command("work", "--drain", "--processes", 1)
    assert project.status(run).ok and embedded.notes() == [storable] * 2
