"""Run these with: pytest examples/big_file"""

import csv
import gzip
import shutil
from pathlib import Path

import pytest
from demo import write_orders

from tokenbus.testing import Sandbox


@pytest.fixture
def project(tmp_path):
    for name in ("tokenbus.toml", "steps.py"):  # a copy, since archive writes beside them
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    with Sandbox(tmp_path) as sandbox:
        yield sandbox


def test_each_order_is_loaded_once_and_in_order(project, tmp_path):
    write_orders(orders := tmp_path / "orders.csv.gz", 25_000)
    run = project.run("split", orders)
    assert {step.name: step.done for step in run.steps} == {"split": 1, "load": 3, "archive": 1, "report": 1}

    with gzip.open(orders, "rt", encoding="cp1252", newline="") as file:
        expected = [(int(r["id"]), r["customer"], r["item"], int(r["cents"])) for r in csv.DictReader(file)]
    assert (
        project.query("warehouse", "SELECT id, customer, item, cents FROM orders ORDER BY rowid") == expected
    )
    assert (tmp_path / f"archive-{run.id}.csv.gz").read_bytes() == orders.read_bytes()


def test_a_file_without_a_column_loads_nothing(project):
    run = project.run("split", b"id,customer,item\n1,Ana,Lamp\n")
    assert run.state == "held"
    assert 'line 2: the row does not fit Order: there is no "cents"' in run.failures[0].error
    assert project.query("warehouse", "SELECT * FROM orders") == []
