"""Which of MySQL's errors are outages, and which are refusals that name their cause."""

import os
import time
from urllib.parse import urlsplit

import pytest

from tests.mongo.world import MYSQL_8, World
from tests.servers import MariaDB, MySQL, Proxy
from tests.servers.base import PASSWORD, USER, fresh_name
from tests.servers.certificates import make_certificates
from tests.site import until

PROJECT = """
    connections.target = "{url}"
    profiles.write = {{ handler = "steps:write", transaction = "target" }}
"""
HANDLERS = """
    def write(job):
        job.db.exec_driver_sql("INSERT INTO written VALUES (1)")
        job.db.exec_driver_sql(f"DO SLEEP({job.vars.get('seconds', 0)})")
"""
both_servers = pytest.mark.parametrize("world", ["mariadb", MYSQL_8], indirect=True)


@both_servers
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda url: url.replace(PASSWORD, "wrong-secret"), "Access denied"),
        pytest.param(lambda url: url + "_typo", "Unknown database", marks=pytest.mark.slow),
        pytest.param(lambda url: url + "?sslmode=require", "sslmode", marks=pytest.mark.slow),
    ],
    ids=["password", "database", "option"],
)
def test_a_refusal_fails_the_job_and_names_its_cause(embedded, world, change, cause):
    embedded.write(PROJECT.format(url=change(world.target_url)), HANDLERS)
    embedded.command("publish", "write")
    told = embedded.command("work", "--drain", "--processes", 1, status=1, timeout=30).stderr
    assert cause in told
    assert "unavailable" not in told
    assert "secret" not in told


@both_servers
def test_the_import_names_a_refused_login(embedded, world):
    world.target_url = world.target_url.replace(PASSWORD, "wrong-secret")
    for flags in ([], ["--dry-run"]):
        told = embedded.command(*world.arguments(*flags), status=1).stderr
        assert told.startswith('error: the connection "target" was refused: Access denied')


@pytest.mark.slow
def test_an_untrusted_certificate_is_no_outage(embedded, mongo_url, mysql_url, tmp_path):
    other_authority, _ = make_certificates(tmp_path)
    url = f"{mysql_url}?ssl_ca={other_authority}"
    told = embedded.command("import", mongo_url, "things", "--to", url, status=1).stderr
    assert "was refused" in told
    assert "certificate verify failed" in told


@pytest.mark.slow
def test_a_first_login_without_tls(embedded, mongo_url, mysql, mysql_url, tmp_path):
    """MySQL then wants the password encrypted, for which PyMySQL needs `cryptography`."""
    user, hidden = fresh_name(), tmp_path / "hidden"
    hidden.mkdir()
    (hidden / "cryptography.py").write_text("raise ModuleNotFoundError('cryptography')")
    mysql.execute(f"CREATE USER {user} IDENTIFIED WITH caching_sha2_password BY '{PASSWORD}'")
    embedded.callback(mysql.execute, f"DROP USER {user}")
    mysql.execute(f"GRANT ALL ON {urlsplit(mysql_url).path[1:]}.* TO {user}")
    with World(mongo_url, mysql_url.replace(USER, user, 1) + "?ssl_disabled=true") as world:
        world.fill({"v": 1})
        without = os.environ | {"PYTHONPATH": str(hidden)}
        [told] = embedded.command(*world.arguments(), status=1, env=without).stderr.splitlines()
        assert "'cryptography' package is required" in told
        embedded.command(*world.arguments())
        assert world.values("v") == [(1,)]


@pytest.mark.slow
@both_servers
def test_a_silent_connection_is_an_outage_and_a_slow_statement_is_none(embedded, world):
    world.sql("CREATE TABLE written (n integer PRIMARY KEY)")
    proxy = embedded.enter_context(Proxy(world.target_url + "?ssl_disabled=true"))
    project = embedded.open(PROJECT.format(url=proxy.url), HANDLERS)
    run = project.publish("write", vars={"seconds": 12})
    proxy.stall_at(b"DO SLEEP")  # with the row locked, so the next attempt needs the old session ended
    worker = embedded.start("work", "--drain", "--processes", 1)
    assert worker.wait(60) == 0
    assert worker.log.read_text().count("is unavailable") == 1
    assert (project.status(run).ok, world.values("n", "written")) == (True, [(1,)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [MariaDB, MySQL])
def test_a_frozen_server_is_an_outage(embedded, mongo_url, kind):
    server = embedded.enter_context(kind())
    world = embedded.enter_context(World(mongo_url, server.create_database()))
    world.sql("CREATE TABLE written (n integer PRIMARY KEY)")
    project = embedded.open(PROJECT.format(url=world.target_url), HANDLERS)
    project.publish("write", vars={"seconds": 2})
    worker = embedded.start("work", "--drain", "--processes", 1)
    until(lambda: server.execute("SELECT 1 FROM information_schema.processlist WHERE info LIKE 'DO SLEEP%'"))
    with server.frozen():
        began = time.monotonic()
        assert "is unavailable" in embedded.command(*world.arguments(), status=1).stderr
        assert time.monotonic() - began < 15
        until(lambda: "is unavailable" in worker.log.read_text())
    assert worker.wait(60) == 0
    assert world.values("n", "written") == [(1,)]
