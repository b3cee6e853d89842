"""A test's own project in a folder, used through the installed command or through the API."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from tests.servers import janitor
from tokenbus import Project

TOKENBUS = str(Path(sys.executable).with_name("tokenbus"))

# Handlers tell the test what they saw through `note`, and wait for it through `wait_for`.
PRELUDE = """\
import json, os, time
from pathlib import Path


def note(*facts):
    file = os.open("notes", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(file, json.dumps(facts).encode() + b"\\n")
    os.close(file)


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.005)


def nothing(job):
    pass


"""


kafka_when_slow = pytest.mark.parametrize(
    "site", ["embedded", pytest.param("kafka", marks=pytest.mark.slow)], indirect=True
)
"""For a long test in which the bus plays little part."""


def until(condition, seconds=60, every=0.01):
    """Wait for a condition, and give its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(every)
    return value


def a_second():
    """The time in which this machine, as busy as it is now, does a second's work."""
    return max(1, os.getloadavg()[0] / os.cpu_count())


class Site(ExitStack):
    """`stores` are the first lines of its project file: none for the embedded stores."""

    def __init__(self, folder, **stores):
        super().__init__()
        self.folder, self.stores = folder, stores
        self.prefix = f"{stores['namespace']}." if "namespace" in stores else ""

    def write(self, settings, handlers=None):
        """Write tokenbus.toml and steps.py. `NS.` in either stands for the namespace's prefix."""
        top = "".join(f"{name} = {json.dumps(value)}\n" for name, value in self.stores.items())
        (self.folder / "tokenbus.toml").write_text(top + dedent(settings).replace("NS.", self.prefix))
        if handlers is not None:
            (self.folder / "steps.py").write_text(PRELUDE + dedent(handlers).replace("NS.", self.prefix))

    def open(self, settings, handlers=""):
        self.write(settings, handlers)
        return self.enter_context(Project(self.folder))

    def command(self, *arguments, status=0, **options):
        done = subprocess.run(
            [TOKENBUS, *map(str, arguments)], cwd=self.folder, capture_output=True, text=True, **options
        )
        assert done.returncode == status, done.stderr
        return done

    def start(self, *arguments, **options):
        """A command in the background, killed when the test ends. Its `log` file has its standard error."""
        log = self.folder / f"log-{os.urandom(4).hex()}"
        with log.open("w") as errors:
            options = {"stdout": subprocess.PIPE, "stderr": errors, "text": True, **options}
            process = subprocess.Popen([TOKENBUS, *map(str, arguments)], cwd=self.folder, **options)
        process.log = log
        janitor.watch(process.pid)
        self.callback(self._end, process)
        return process

    @staticmethod
    def _end(process):
        if process.poll() is None:
            with suppress(psutil.Error):
                janitor.kill_tree(psutil.Process(process.pid))
        process.communicate()
        janitor.forget(process.pid)

    def notes(self, kind=None):
        """What the handlers noted, in order; with `kind`, the rest of the notes that begin with it."""
        file = self.folder / "notes"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        found = [note for note in map(json.loads, lines) if kind is None or note[0] == kind]
        return [note[0] if len(note) == 1 else note for note in (each[kind is not None :] for each in found)]

    def touch(self, name):
        (self.folder / name).touch()

    def stored(self):
        """The files in the default payload store."""
        return sorted((self.folder / ".tokenbus/payloads").glob("*"))
