"""The Python API beyond single commands, and the helpers for users' tests."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine

from tests.site import until
from tokenbus import Observer, Project, UsageError
from tokenbus.testing import Sandbox, make_job, outputs

SEE = '[profiles.job]\nhandler = "steps:see"', "def see(job): note(job.key, job.read().decode())"


def test_a_script_builds_its_project_in_python(tmp_path):
    (tmp_path / "script.py").write_text("""
from tokenbus import Config, Profile, Project, Route

def split(job):
    job.vars["parts"] = "a;b"

def load(job):
    print(job.token)

def main():
    route = Route(target="load", parameters="parts")
    config = Config(profiles={"split": Profile(handler=split, routes=[route]), "load": Profile(handler=load)})
    print(Project(config).run("split").state)

if __name__ == "__main__":
    main()
""")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr, done.returncode) == (["a", "b", "done"], "", 0)


def test_threads_and_forked_processes_share_one_project_and_import_no_handler(site):
    project = site.open(SEE[0], "raise RuntimeError('imported')")

    def publish(key):
        for number in range(10):
            project.publish("job", str(number), key=key)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(publish, "abc"))
    if not (child := os.fork()):
        try:
            publish("d")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    publish("e")
    assert site.open(*SEE).work(drain=True).ok
    assert [site.notes(key) for key in "abcde"] == [list("0123456789")] * 5


def test_async_code_works_publishes_and_stops(embedded):
    embedded.write(*SEE)

    class Counting(Observer):
        done = 0

        def jobs(self, profile, done, failed, seconds):
            self.done += done

    async def service(observer):
        async with Project(embedded.folder) as project:
            working = asyncio.create_task(project.work.aio(processes=1, observer=observer))
            await project.publish.aio("job", "hello", key="k")
            await asyncio.to_thread(until, lambda: observer.done)
            assert project.stop()
            return await working

    assert asyncio.run(service(Counting())).ok
    assert embedded.notes() == [["k", "hello"]]


def test_a_made_job_serves_a_unit_test():
    with create_engine("sqlite://").connect() as db:
        job = make_job(
            "é;1\r\n", token={"start": 1}, counter=3, vars={"v": 1}, key="k", db=db, encoding="cp1252"
        )
        job.output().write(job.open_text().read().upper())
        assert (job.read(), job.token, job.counter) == (b"\xe9;1\r\n", {"start": 1}, 3)
        assert (job.vars, job.key, job.attempt, job.db) == ({"v": 1}, "k", 1, db)
        assert outputs(job) == ["É;1\r\n"]
    with pytest.raises(UsageError, match="no database"):
        _ = make_job().db


def test_a_sandbox_runs_handlers_in_this_process_and_touches_no_real_store(embedded):
    embedded.write(
        """
        bus = "kafka://127.0.0.1:1"
        namespace = "n"
        [connections]
        w = "postgresql://127.0.0.1:1/production"
        [profiles.job]
        handler = "steps:job"
        transaction = "w"
        retries = 1
        retry_delay = 1000
        """,
        """
        async def job(job):
            assert job.attempt == 2
            job.db.exec_driver_sql(f"INSERT INTO t VALUES ({os.getpid()})")
        """,
    )
    with Sandbox(embedded.folder) as project, pytest.raises(UsageError, match='"w" is a server'):
        project.run("job")
    with Sandbox(embedded.folder, connections={"w": "sqlite:///test.db"}) as project:
        project.query("w", "CREATE TABLE t (pid)")
        assert project.run("job").ok
        assert project.query("w", "SELECT * FROM t") == [(os.getpid(),)]
    assert not (embedded.folder / ".tokenbus").exists()
