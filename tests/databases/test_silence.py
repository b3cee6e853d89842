"""A connection that has fallen silent is an outage. A statement that takes long is none."""

import re
import time
from textwrap import dedent

import pytest
import sqlalchemy as sa

from tests.outages.rows import INSERT, Rows
from tests.servers import PgBouncer, Proxy
from tests.site import until
from tests.test_monitoring import Probe

NOTICED_WITHIN = 20  # about 15 seconds, on a busy machine
PROJECT = 'profiles.write = { handler = "steps:write", transaction = "target", retries = 0 }'
HANDLERS = INSERT + dedent("""
    def write(job):
        if job.read() == b"locking":  # a second attempt gets nowhere while the first one's session lives
            job.db.execute(text("UPDATE numbers SET n = n"))
        insert(job)
        if job.counter == 3:
            note("waiting")
            wait_for("go")
""")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def database(request, site, kind):
    """The URL of a new database, and the URL by which a worker reaches it."""
    url = request.getfixturevalue("mariadb_url" if kind == "mariadb" else "postgres_url")
    return url, site.enter_context(PgBouncer(url)).url if kind == "pgbouncer" else url


def start(site, target, payload):
    """Start five jobs behind a proxy, and wait until the third is about to commit."""
    proxy = site.enter_context(Proxy(target))
    site.stores["connections.target"] = proxy.url
    project = site.open(PROJECT, HANDLERS)
    run = project.publish("write", payload, tokens=range(5))
    probe = Probe(site)
    until(site.notes)
    probe.reaches({"healthy": 1})
    return proxy, probe, lambda: project.status(run).ok


@pytest.mark.parametrize(
    ("kind", "delivered", "new"),
    [
        ("postgresql", False, False),
        slow("postgresql", True, False),
        slow("postgresql", False, True),
        slow("pgbouncer", False, False),
        slow("mariadb", False, False),
        slow("mariadb", True, False),
        slow("mariadb", False, True),
    ],
)
def test_a_commit_that_is_never_answered(request, embedded, kind, delivered, new):
    url, target = database(request, embedded, kind)
    rows = Rows(url)
    proxy, probe, is_done = start(embedded, target, b"locking")

    proxy.stall_at(b"COMMIT", delivered=delivered, new=new)
    embedded.touch("go")
    until(lambda: probe.get("/health")[0] == 503, NOTICED_WITHIN)
    proxy.stalls_new = False  # the old connection stays silent

    until(is_done, 30)
    probe.reaches({"healthy": 1})
    proxy.resume()
    assert proxy.triggered.ended.wait(10) or kind == "pgbouncer"
    assert rows() == [1, 2, 3, 4, 5]
    assert re.search(
        'the connection "target" is unavailable: .*it does not answer', probe.worker.log.read_text()
    )


@pytest.mark.slow
def test_a_commit_that_arrives_after_another_worker_has_done_its_job(embedded, postgres_url):
    rows = Rows(postgres_url)
    proxy, probe, is_done = start(embedded, postgres_url, b"")
    proxy.stall_at(b"COMMIT", new=True)
    embedded.touch("go")
    until(lambda: probe.get("/health")[0] == 503, NOTICED_WITHIN)
    probe.worker.terminate()  # it has had no way to end its old session
    probe.worker.wait(30)

    embedded.stores["connections.target"] = postgres_url
    embedded.write(PROJECT)
    embedded.command("work", "--drain")
    proxy.resume()
    assert proxy.triggered.ended.wait(10)
    assert is_done() and rows() == [1, 2, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["postgresql", "pgbouncer"])
def test_a_worker_replaces_its_silent_connections_to_the_ledger(embedded, postgres_url, kind):
    if kind == "pgbouncer":
        postgres_url = embedded.enter_context(PgBouncer(postgres_url, pool_mode="session")).url
    proxy = embedded.enter_context(Proxy(postgres_url))
    settings, handlers = 'profiles.see = { handler = "steps:see" }', "def see(job): note(job.counter)"
    embedded.stores["ledger"] = postgres_url
    project = embedded.open(settings, handlers)
    first = project.publish("see", tokens=range(2))
    embedded.stores["ledger"] = proxy.url
    embedded.write(settings)
    probe = Probe(embedded)
    until(lambda: project.status(first).ok)

    proxy.stall()
    second = project.publish("see", tokens=range(3))
    until(lambda: probe.get("/health")[0] == 503, NOTICED_WITHIN)
    until(lambda: project.status(second).ok, 30)
    until(lambda: probe.get("/health")[0] == 200, 30)
    assert embedded.notes() == [1, 2, 1, 2, 3]


PATIENT = """
    from sqlalchemy import text

    def write(job):
        note("began")
        globals()[job.key](job.db, int(job.read()))

    def sleeps(db, seconds):
        db.execute(text(f"SELECT {'pg_sleep' if db.dialect.name == 'postgresql' else 'SLEEP'}({seconds})"))

    def awaits_a_lock(db, seconds):
        db.execute(text("UPDATE numbers SET n = 2"))

    def pauses_in_a_result(db, seconds):
        rows = db.execute(text("SELECT 1 UNION SELECT 2").execution_options(yield_per=1))
        next(rows), time.sleep(seconds), list(rows)

    def pauses_in_a_copy(db, seconds):
        db.execute(text("CREATE TEMPORARY TABLE copied (n int) ON COMMIT DROP"))
        with db.connection.cursor().copy("COPY copied FROM STDIN") as copy:
            copy.write_row([1]), time.sleep(seconds), copy.write_row([2])

    def downloads_slowly(db, seconds):
        db.execute(text(f"SELECT repeat('x', {seconds * 300_000})"))

    def uploads_slowly(db, seconds):
        db.execute(text("SELECT length(:long)"), {"long": "x" * seconds * 300_000})
"""


@pytest.mark.parametrize(
    ("kind", "seconds"),
    [("postgresql", 12), slow("postgresql", 30), slow("pgbouncer", 20), slow("mariadb", 20)],
)
def test_a_healthy_connection_is_never_cut(request, embedded, kind, seconds):
    url, target = database(request, embedded, kind)
    rows = Rows(url)
    embedded.stores["connections.target"] = embedded.enter_context(
        Proxy(target, bytes_per_second=300_000)
    ).url
    project = embedded.open(PROJECT, PATIENT)
    ways = ["sleeps", "awaits_a_lock", "pauses_in_a_result", "downloads_slowly", "uploads_slowly"]
    if kind != "mariadb":
        ways.append("pauses_in_a_copy")
    for way in ways:
        project.publish("write", str(seconds), key=way)
    with rows.engine.connect() as holder:
        holder.execute(sa.text("INSERT INTO numbers (n) VALUES (1)"))
        holder.commit()
        holder.execute(sa.text("UPDATE numbers SET n = n + 1"))
        worker = embedded.start("work", "--drain", "--processes", len(ways))
        until(lambda: len(embedded.notes()) == len(ways))
        time.sleep(seconds)
    assert worker.wait(60) == 0, worker.log.read_text()
    assert len(embedded.notes()) == len(ways) and "unavailable" not in worker.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["pool", "role"])
def test_a_long_statement_is_not_cut_when_no_second_connection_is_free(
    embedded, postgres, postgres_url, limit
):
    if limit == "pool":
        target = embedded.enter_context(PgBouncer(postgres_url, default_pool_size=1)).url
    else:
        url = sa.make_url(postgres_url)
        postgres.execute(f"CREATE ROLE {url.database} LOGIN PASSWORD 'limited' CONNECTION LIMIT 1")
        postgres.execute(f"ALTER DATABASE {url.database} OWNER TO {url.database}")
        embedded.callback(postgres.execute, f"DROP ROLE {url.database}")
        embedded.callback(postgres.drop, url.database)
        target = url.set(username=url.database, password="limited").render_as_string(hide_password=False)
    embedded.stores["connections.target"] = target
    embedded.open(PROJECT, PATIENT).publish("write", "25", key="sleeps")
    embedded.command("work", "--drain", "--processes", 1, timeout=60)
    assert embedded.notes() == ["began"]
