"""compose.yaml, as far as it can be checked without starting containers."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from tests.servers import programs
from tests.servers.base import fresh_name

ROOT = Path(__file__).parents[1]


def compose():
    if (
        shutil.which("docker")
        and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    ):
        return ["docker", "compose"]
    return [programs.conda("docker-compose", "docker-compose") / "bin/docker-compose"]


@pytest.fixture(scope="module")
def model():
    return json.loads(programs.run(*compose(), "config", "--format", "json", cwd=ROOT))


@pytest.fixture
def project_file(model):
    return model["configs"]["project"]["content"].replace("$$", "$")


def test_every_service_has_a_health_check_and_ports_on_loopback_only(model):
    services = model["services"]
    assert services.keys() == {"kafka", "mongodb", "postgres", "worker"}
    assert all(service["healthcheck"]["test"] for service in services.values())
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {
        "127.0.0.1"
    }


def test_the_worker_can_be_scaled_and_waits_for_its_servers(model):
    worker = model["services"]["worker"]
    assert not {"ports", "container_name"} & worker.keys()
    waits = {name: wait["condition"] for name, wait in worker["depends_on"].items()}
    assert waits == {"kafka": "service_healthy", "postgres": "service_healthy"}


def test_the_worker_has_the_profiles_of_the_example(project_file):
    example = tomllib.loads((ROOT / "examples/compose/tokenbus.toml").read_text())
    assert tomllib.loads(project_file)["profiles"] == example["profiles"]


def test_the_workers_project_runs_on_kafka_and_postgresql(model, project_file, kafka, postgres_url, tmp_path):
    topic = fresh_name()  # the broker is shared with other tests
    text = project_file.replace("orders.changed", topic).replace('"example"', f'"{fresh_name()}"')
    (tmp_path / "tokenbus.toml").write_text(text)
    shutil.copy(ROOT / "examples/compose/steps.py", tmp_path)
    worker = model["services"]["worker"]
    stores = {"BUS": kafka.url, "LEDGER": postgres_url, "DATA": str(tmp_path)}
    assert stores.keys() == worker["environment"].keys()

    def tokenbus(*arguments, **options):
        program = Path(sys.executable).with_name("tokenbus")
        programs.run(program, *arguments, cwd=tmp_path, env=os.environ | stores, **options)

    tokenbus(*worker["healthcheck"]["test"][2:])
    tokenbus("publish", topic, "-", "--key", "A-1", input='{"order": "A-1", "status": "paid"}\n')
    tokenbus("work", "--drain")
    with closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        assert shop.execute("SELECT * FROM orders").fetchall() == [("A-1", "paid")]
