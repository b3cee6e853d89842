"""The examples' own tests and demos, and the project that `init` writes, each in a copy of its folder."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tokenbus import Project, UsageError

EXAMPLES = Path(__file__).parents[1] / "examples"


def python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy(name, folder):
    left_by_demos = shutil.ignore_patterns(
        *(EXAMPLES / name / ".gitignore").read_text().replace("/", "").split()
    )
    return shutil.copytree(EXAMPLES / name, folder / name, ignore=left_by_demos)


def own_tests(folder):
    return python(folder, "-m", "pytest", "-q", "--disable-plugin-autoload")


@pytest.mark.parametrize("name", ["big_file", "shop"])
def test_an_example_passes_its_own_tests(name, tmp_path):
    assert " passed" in own_tests(copy(name, tmp_path))


def test_the_big_file_demo(tmp_path):
    folder = copy("big_file", tmp_path)
    assert "200,000 orders worth 50,209,212.89 EUR, in 19 parts" in python(tmp_path, "big_file/demo.py")
    [archive] = folder.glob("archive-*")
    assert archive.read_bytes() == (folder / "orders.csv.gz").read_bytes()


def test_the_shop_demo(tmp_path):
    totals, dead_letters, reminders, _ = python(copy("shop", tmp_path), "demo.py").splitlines()
    assert (
        totals == "Totals: {'customer-0': 6000, 'customer-1': 4500, 'customer-2': 5000, 'customer-3': 4800}"
    )
    assert dead_letters == "Dead letters: ['rejected: card declined']"
    assert reminders.endswith(": 20")


def test_a_new_project_passes_its_own_tests_and_leaves_no_stores(tmp_path):
    Project.init(tmp_path / "my shop")
    assert "3 passed" in own_tests(tmp_path / "my shop")
    assert not list(tmp_path.rglob(".tokenbus"))


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "steps.py").write_text("mine")
    with pytest.raises(UsageError, match=r"already has steps\.py"):
        Project.init(tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"steps.py": "mine"}
