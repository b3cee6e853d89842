"""Rows, their contenders, and the rounds in which those take turns.

    @row("copy", "Copy a file", group="wide", size=1_000_000, unit="bytes", goals={"Tokenbus": 2})
    def copy(bench, size):
        ...  # make the data, once
        yield {"Tokenbus": ours, "cp": theirs}

A contender does the whole job once, checks its result with `expect`, and returns a `Sample`. One whose
name starts with "Tokenbus" is compared with the fastest of the others.
"""

import functools
import hashlib
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.servers import Kafka, MariaDB, MongoDB, PostgreSQL
from tests.servers.programs import cached, run

TOKENBUS = Path(sys.executable).with_name("tokenbus")
ROWS = {}


@dataclass
class Row:
    name: str
    title: str
    group: str
    size: int
    unit: str
    goals: dict[str, float]
    prepare: Callable


def row(name, title, *, group, size, unit, goals=None):
    def register(function):
        ROWS[name] = Row(name, title, group, size, unit, goals or {}, contextmanager(function))
        return function

    return register


class Incomplete(Exception):
    """A contender did not do the whole job, so its time means nothing."""


def expect(what, found, wanted):
    if found != wanted:
        raise Incomplete(f"{what}: found {found!r:.300}, expected {wanted!r:.300}")


def peer_python(*requirements):
    """The Python of an environment with these packages and without Tokenbus, made on first use."""

    def install(folder):
        print("Installing", *requirements, file=sys.stderr)
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements)

    digest = hashlib.sha256(repr((sys.version, requirements)).encode()).hexdigest()[:12]
    return cached(f"peers-{digest}", install) / "bin/python"


@dataclass
class Bench:
    """What rows share. A server starts when a row first asks for it."""

    servers: ExitStack
    scratch: ExitStack = field(default_factory=ExitStack)

    def folder(self):
        """An empty folder, deleted after the round's turn or, if made while preparing, after the row."""
        folder = Path(tempfile.mkdtemp(prefix="tokenbus-bench-"))
        self.scratch.callback(shutil.rmtree, folder)
        return folder

    def database(self, server):
        """The URL of an empty database that lasts as long as a folder does."""
        return self.scratch.enter_context(server.database())

    @contextmanager
    def scope(self):
        outer = self.scratch
        try:
            with ExitStack() as self.scratch:
                yield
        finally:
            self.scratch = outer

    @functools.cached_property
    def kafka(self):
        return self.servers.enter_context(Kafka.shared(full_speed=True))

    @functools.cached_property
    def postgres(self):
        return self.servers.enter_context(PostgreSQL.shared())

    @functools.cached_property
    def mariadb(self):
        return self.servers.enter_context(MariaDB.shared())

    @functools.cached_property
    def mongo(self):
        return self.servers.enter_context(MongoDB.shared())


def play(bench, row, size, rounds, only=None):
    """Return the row's results as plain data: each contender's samples, or its error."""
    samples, errors = {}, {}
    with bench.scope(), row.prepare(bench, size) as contenders:
        names = [name for name in contenders if not only or only.lower() in name.lower()]
        for turn in range(rounds):
            for name in reversed(names) if turn % 2 else names:  # nobody is always first
                if name in errors:
                    continue
                try:
                    with bench.scope():
                        sample = contenders[name]()
                except Incomplete as error:
                    errors[name] = str(error)
                    samples.pop(name, None)
                    print(f"{row.name}, {name}: FAILED: {error}", file=sys.stderr)
                    continue
                sample.count = sample.count or size
                samples.setdefault(name, []).append(sample.figures())
                print(f"{row.name}, {name}: {sample}", file=sys.stderr)
    described = {key: getattr(row, key) for key in ("name", "title", "group", "unit", "goals")}
    return described | {"samples": samples, "errors": errors}
