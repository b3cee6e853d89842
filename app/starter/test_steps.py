"""Run these with: pytest"""

from pathlib import Path

import steps

from tokenbus.testing import Sandbox, make_job


def test_one_handler() -> None:
    job = make_job(vars={"last": 300})
    steps.split(job)
    assert list(job.vars["ranges"]) == [{"start": 1, "end": 251}, {"start": 251, "end": 301}]


def test_a_file() -> None:
    assert steps.total(make_job("ID;Cents\n1;250\n2;100\n")) == 350


def test_the_whole_project() -> None:
    with Sandbox(Path(__file__).parent) as project:  # on temporary stores
        run = project.run("split", vars={"last": 1000})
    assert run.state == "done"
    assert {step.name: step.done for step in run.steps} == {"split": 1, "add": 4, "report": 1}
