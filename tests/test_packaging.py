"""Tokenbus installed outside the checkout, with no extras and no development tools."""

import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.servers.programs import run

ROOT = Path(__file__).parents[1]
FOLDERS = {"app": "tokenbus"} | {
    n: f"tokenbus/{n}" for n in ("backends", "consumers", "contracts", "producers")
}

pytestmark = pytest.mark.timeout(600)  # these download Tokenbus's dependencies


def source_files():
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def copy(names, folder):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of a source archive, from just the files that the Docker image gets."""
    kept = [line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")]
    names = [name for name in source_files() if any(map(Path(name).is_relative_to, kept))]
    source = copy(names, tmp_path_factory.mktemp("source"))
    run(sys.executable, "-m", "build", cwd=source)
    return next(source.glob("dist/*.whl"))


def install(requirement, folder):
    """Return a function that runs a command in an empty folder, with only this install on the path."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    run(sys.executable, "-m", "pip", "--python", folder / "venv", "install", "--no-compile", requirement)
    (folder / "home").mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env["PATH"] = f"{folder / 'venv/bin'}{os.pathsep}{os.defpath}"

    def call(*command, status=0):
        done = subprocess.run(command, cwd=folder / "home", env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return call


def init_and_run(call):
    printed = call("tokenbus", "init", "first steps")
    command = shlex.split(printed[printed.index("tokenbus -c") :].splitlines()[0])
    call(*command)
    assert "done" in call(*command[:3], "status")


def test_the_wheel_has_every_source_file_under_one_import_name(wheel):
    wanted = {
        FOLDERS[folder] + name.removeprefix(folder)
        for name in source_files()
        if (folder := name.split("/")[0]) in FOLDERS
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted


def test_an_install_from_the_wheel(wheel, tmp_path, mongo, mongo_url):
    call = install(wheel, tmp_path)
    init_and_run(call)

    with mongo.client() as client:
        client[mongo_url.rsplit("/", 1)[1]].orders.insert_many({"total": n} for n in range(10))
    call("tokenbus", "import", mongo_url, "orders", "--to", "sqlite:///shop.db")
    total = "import sqlite3; print(*sqlite3.connect('shop.db').execute('SELECT sum(total) FROM orders'))"
    assert call("python", "-c", total) == "(45,)\n"

    missing_extra = call("tokenbus", "-c", "first steps/tokenbus.toml", "ui", status=2)
    assert "pip install" in missing_extra
    assert "Traceback" not in missing_extra


@pytest.mark.slow
def test_an_install_from_a_git_url(tmp_path):
    repository = copy(source_files(), tmp_path / "repository")
    git = [
        "git",
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "All files"]):
        run(*git, *command, cwd=repository)
    init_and_run(install(f"git+{repository.as_uri()}", tmp_path))
