"""`tokenbus.testing`, for what a service needs: published events, any member of a job, and local handlers."""

import subprocess
import sys
from datetime import UTC, datetime
from textwrap import dedent

import pytest

from tokenbus import TOMBSTONE, Config, Job, Profile, Project, UsageError
from tokenbus.testing import Published, Sandbox, make_job, published


def test_a_made_job_has_any_member_that_is_given():
    members = {"id": "i", "message_id": "m", "run": "r", "profile": "p", "topic": "t", "replayed": True}
    members |= {"type": "y", "timestamp": datetime(2030, 1, 1, tzinfo=UTC), "attempt": 3, "counter": 4}
    members |= {
        "key": "k",
        "headers": {"h": "v"},
        "token": [1],
        "state": 5,
        "filename": "f",
        "vars": {"a": 1},
    }
    members |= {"db": object(), "async_db": object()}
    job = make_job(TOMBSTONE, results=["a", "b"], **members)
    found = {name: getattr(job, name) for name in members}
    assert found == members | {"headers": {"h": "v", "ce_type": "y"}}
    assert job.tombstone and list(job.results()) == [(1, "a"), (2, "b")]
    derived = {"raw_key", "raw_headers", "tombstone", "step"}
    assert {
        name for name, each in vars(Job).items() if isinstance(each, property)
    } == members.keys() | derived


def test_a_made_job_shows_what_it_has_published():
    job = make_job(key="own")
    job.publish("paid", {"order": 1}, type="order.paid")
    job.publish("gone", TOMBSTONE, key="other", delay=60)
    assert published(job) == [
        Published("paid", b'{"order":1}', "own", "order.paid", {"content-type": "application/json"}),
        Published("gone", None, "other", None, {}, delay=60),
    ]
    assert published(job)[0].parse(dict[str, int]) == {"order": 1}


def test_a_sandbox_replaces_a_handler_with_one_of_the_test(embedded):
    embedded.write('[profiles.job]\nhandler = "nowhere:job"\nstart = "group:old"\nsubscribe = ["in"]')
    with Sandbox(
        embedded.folder, handlers={"job": lambda job: job.publish("out", job.read() * 2)}
    ) as project:
        assert project.published("out") == []
        project.publish("in", "ab", key="k")
        project.work(drain=True)
        assert [(each.key, each.data) for each in project.published("out")] == [("k", b"abab")]


def test_only_a_sandbox_takes_a_local_function(tmp_path):
    config = Config(profiles={"job": Profile(handler=lambda job: None)}).at(tmp_path)
    with Project(config) as project, pytest.raises(UsageError, match="must be a module's top-level one"):
        project.run("job", processes=1)


def test_a_sandbox_runs_the_very_functions_of_a_script(tmp_path):
    script = """
        from tokenbus import Config, Profile
        from tokenbus.testing import Sandbox

        seen = []

        def job(job):
            seen.append(job.read())

        with Sandbox(Config(profiles={"job": Profile(handler=job)})) as project:
            project.run("job", "once")
        assert seen == [b"once"]
    """
    (tmp_path / "script.py").write_text(dedent(script))
    assert subprocess.run([sys.executable, "script.py"], cwd=tmp_path).returncode == 0
