"""One copy of the project on one bus and ledger, with its workers and its producer."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from string import Template

import psutil
import sqlalchemy as sa

from tests.faults import checks
from tests.faults.history import History
from tests.faults.workload import MAX_RUNNING, WRITERS
from tests.servers import janitor
from tests.servers.base import fresh_name

TOKENBUS = (sys.executable, "worker.py")
EFFECTS = sa.Table(
    "effects",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("profile", sa.Text),
    *(sa.Column(name, sa.Integer) for name in ("run", "lane", "position")),
)
OUTBOXED = sa.Table("outboxed", sa.MetaData(), sa.Column("run", sa.Integer, primary_key=True))


class Child(psutil.Popen):
    """A worker or a producer, with a log of its own."""

    def __init__(self, site, name, *command, **pipes):
        self.log = site.folder / "logs" / f"{name}-{len(site.children)}.log"
        with open(self.log, "wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | pipes
            super().__init__(command, cwd=site.folder, start_new_session=True, **streams)
        janitor.watch(self.pid)
        site.children.append(self)

    def tree(self):
        with suppress(psutil.NoSuchProcess):
            return [self, *self.children(recursive=True)]
        return []


class Site:
    def __init__(self, stores, folder, servers, plan):
        self.name = stores
        self.bus, self.ledger, self.target_kind, *self.own_hosts = stores.split("-")
        self.folder, self.servers, self.plan = folder / stores, servers, plan
        self.history, self.problems = History(), []
        self.children, self.workers, self.leaving = [], [], []
        self.producer, self.asked, self.published = None, None, 0
        self.publish_seconds = 0.1
        self.lanes, self.wanted_workers, self.runs = 2, 2, plan.runs
        self._write_project()
        self.history_file = open(self.folder / "history", "rb")  # noqa: SIM115 - read as it grows

    def _write_project(self):
        shutil.copytree(Path(__file__).with_name("project"), self.folder)
        (self.folder / "logs").mkdir()
        (self.folder / "history").touch()
        self.topic, stores = f"{fresh_name()}.events", {}
        self.results = f"{fresh_name()}.results"
        if self.bus == "kafka":
            stores |= {"bus": self.servers.kafka.url, "namespace": fresh_name()}
        if self.ledger == "postgres":
            stores["ledger"] = self.servers.postgres.create_database()
        self.stores = "".join(f'{name} = "{value}"\n' for name, value in stores.items())
        if self.target_kind == "postgres":
            self.target = self.servers.postgres.create_database()
        else:
            self.target = f"sqlite:///{self.folder}/target.db"
        self.engine = sa.create_engine(
            self.target.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool
        )
        EFFECTS.create(self.engine)
        OUTBOXED.create(self.engine)
        if self.target_kind == "sqlite":  # with a rollback journal, the disk would set the pace
            with self.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        told = {
            "topic": self.topic,
            "results": self.results,
            "writers": WRITERS,
            "sabotage": self.plan.sabotage,
        }
        told["own_hosts"] = bool(self.own_hosts)
        (self.folder / "plan.json").write_text(json.dumps(asdict(self.plan.workload) | told))
        self.write_project_file()

    def write_project_file(self):
        # A killed runner fails its job, so each profile needs retries.
        common = f"lease = {self.plan.lease}\nretries = 30\nretry_delay = 0.05\nbackup_days = 0"
        values = {"stores": self.stores, "target": self.target, "topic": self.topic, "lanes": self.lanes}
        values |= {"results": self.results, "max_running": MAX_RUNNING}
        text = Template((self.folder / "tokenbus.toml.in").read_text()).substitute(values, common=common)
        (self.folder / "next.toml").write_text(text)
        os.replace(self.folder / "next.toml", self.folder / "tokenbus.toml")

    @property
    def progress(self):
        """The share of all jobs that have run."""
        return len(self.history.done) / (self.runs * self.plan.workload.size)

    def tend(self):
        """Read on in the history, replace what has died, and keep a few runs in flight."""
        self.history.read(self.history_file.read())
        for worker in [worker for worker in self.workers if worker.poll() is not None]:
            self.workers.remove(worker)
            self._ended_unasked(worker)
        while len(self.workers) < self.wanted_workers:
            self.workers.append(Child(self, "worker", *TOKENBUS, "work", "--processes", "2"))
        self._tend_producer()
        if self.published < min(self.runs, self.progress * self.runs + 2):
            self.publish()

    def _tend_producer(self):
        if self.producer and self.producer.poll() is not None:
            if self.producer.returncode > 0:
                self._ended_unasked(self.producer)
            self._close_producer()
        if not self.producer:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            self.producer = Child(self, "producer", sys.executable, "producer.py", **pipes)
            os.set_blocking(self.producer.stdout.fileno(), False)
            if self.asked is not None:
                self._ask(self.asked)  # with the same ids, so it must be published once
        if self.producer.stdout.read(100):
            self.published, self.asked = max(self.published, self.asked + 1), None
            self.publish_seconds = min(0.3, time.monotonic() - self.asked_at)

    def _close_producer(self):
        self.producer.stdin.close()
        self.producer.stdout.close()
        self.producer = None

    def publish(self):
        """Have the next run published, or the last one again, unless the producer is busy."""
        if self.asked is None:
            self._ask(min(self.published, self.runs - 1))

    def _ask(self, run):
        self.asked, self.asked_at = run, time.monotonic()
        with suppress(BrokenPipeError):
            self.producer.stdin.write(b"%d\n" % run)

    def _ended_unasked(self, child):
        """Only a frozen worker may be killed by another, since it may hold a SQLite ledger's lock."""
        frozen = any(pid == child.pid and end > time.monotonic() - 1 for pid, _, end in self.history.freezes)
        if frozen and self.ledger == "sqlite" and child.returncode == -signal.SIGKILL:
            return
        last_words = child.log.read_text(errors="replace")[-600:]
        self.problems.append(f"exit: {child.log.name} ended with {child.returncode}: {last_words}")

    def pause(self, profile, seconds):
        self.leaving.append(Child(self, "pause", sys.executable, "pause.py", profile, str(seconds)))

    def dismiss(self, worker):
        self.workers.remove(worker)
        self.leaving.append(worker)
        worker.terminate()

    def finish(self):
        """Stop the workers, let one more clear up, and return every violation."""
        for worker in list(self.workers):
            self.dismiss(worker)
        for worker in psutil.wait_procs(self.leaving, timeout=60)[1]:
            self.problems.append(f"exit: {worker.log.name} was still there a minute after SIGTERM")
        self.close()
        if self.progress >= 1:
            self._drain()
        self.history.read(self.history_file.read())
        self.history_file.close()
        with self.engine.connect() as connection:
            effects = [tuple(row[1:]) for row in connection.execute(EFFECTS.select().order_by("id"))]
        return [*self.problems, *checks.violations(self.history, self.plan.workload, self.runs, effects)]

    def _drain(self):
        last = Child(self, "drain", *TOKENBUS, "work", "--drain", "--processes", "1")
        psutil.wait_procs([last], timeout=90)
        if last.returncode != 0:
            self.problems.append(f"exit: work --drain gave {last.returncode}: {last.log.read_text()[-600:]}")
        self.close()
        for file in (self.folder / "payloads").rglob("*"):
            if file.is_file() and file.stat().st_size >= 600_000:
                self.problems.append(f"payload: {file.relative_to(self.folder)} was left behind")

    def close(self):
        for child in self.children:
            if child.poll() is None:
                janitor.kill_tree(child)
                child.wait()
            janitor.forget(child.pid)
        if self.producer:
            self._close_producer()
