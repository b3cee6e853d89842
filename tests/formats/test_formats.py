"""What each release has stored opens whole. `python -m tests.formats` adds a release's archive."""

import shutil
import sqlite3
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest

from tokenbus import Config, Project, TokenbusError
from tokenbus.backends.ledger import Ledger, connection

HERE = Path(__file__).parent
RELEASES = sorted({version("tokenbus"), *(file.name.removesuffix(".tar.xz") for file in HERE.glob("*.xz"))})


@pytest.mark.parametrize("release", RELEASES)
def test_the_work_that_a_release_left_is_finished(embedded, release):
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(embedded.folder, filter="data")
    embedded.touch("fixed")
    with Project(embedded.folder) as project:
        assert project.status("held").state == "held"
        assert project.retry("held") and project.retry(profile="audit")
        assert project.work(drain=True).ok and project.status("held").ok
        assert project.replay("events", "audit", dry_run=True).messages == 5
    assert embedded.notes("load") == [[2, "é", "00ff", 2], [3, "é", "00ff", 3]]
    assert (embedded.notes("report"), embedded.notes("after")) == ([3], [[0, 1, 2]])
    assert sorted(embedded.notes("audit"), key=lambda note: note[0]) == [
        ["dead", "failed", {}],
        ["k", "unread", {"h": "v"}],
        ["k", "one", {}],
        ["k", "two", {}],
    ]


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("ledger.db", "UPDATE alembic_version SET version_num = '9999'"),
        ("bus.db", "PRAGMA user_version = 99"),
    ],
)
def test_a_store_of_a_newer_release_is_refused(embedded, file, change):
    with embedded.open("") as project:
        project.publish("events")
    with closing(sqlite3.connect(embedded.folder / ".tokenbus" / file, isolation_level=None)) as database:
        database.execute(change)
    with pytest.raises(TokenbusError, match="written by a newer Tokenbus"):
        embedded.open("").publish("events")


@pytest.mark.parametrize("database", ["sqlite", "postgres_url"])
def test_workers_that_start_at_once_set_up_and_migrate_one_ledger(request, tmp_path, monkeypatch, database):
    url = f"sqlite:///{tmp_path}/ledger.db" if database == "sqlite" else request.getfixturevalue(database)

    def start(_):
        with closing(Ledger(Config(ledger=url))) as ledger, ledger.read() as tx:
            return ledger.id, tx.value("SELECT count(*) FROM meta WHERE name = 'migrated'")

    with ThreadPoolExecutor(4) as threads:
        [(first, migrated)] = set(threads.map(start, range(4)))
        assert not migrated
        scripts = shutil.copytree(connection.MIGRATIONS, tmp_path / "migrations")
        (scripts / "versions/next.py").write_text(
            f"from alembic import op\nrevision, down_revision = '8888', '{connection.REVISION}'\n"
            "def upgrade(): op.execute(\"INSERT INTO meta VALUES ('migrated', '')\")"
        )
        monkeypatch.setattr(connection, "MIGRATIONS", scripts)
        monkeypatch.setattr(connection, "REVISION", "8888")
        assert set(threads.map(start, range(4))) == {(first, 1)}


def test_one_process_sets_up_several_ledgers_at_once(tmp_path):
    def start(number):
        with closing(Ledger(Config(ledger=f"sqlite:///{tmp_path}/{number}.db"))) as ledger:
            return ledger.id

    with ThreadPoolExecutor(6) as threads:
        assert len(set(threads.map(start, range(6)))) == 6
