"""Runs commands, and takes their time and the peak memory of their process trees."""

import os
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import psutil

from benchmarks.harness import Incomplete
from tests.servers import janitor

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "SLING_DISABLE_TELEMETRY": "true",
    "INGESTR_DISABLE_TELEMETRY": "true",
}
# Installed programs have their bytecode, so an editable one may write its own.
ENVIRONMENT = os.environ | NO_TELEMETRY | {"PYTHONDONTWRITEBYTECODE": ""}


@dataclass
class Sample:
    seconds: float  # of the part that the row times; the whole command unless the row narrows it
    whole: float = 0  # seconds, start-up included
    memory: int = 0  # peak resident bytes of all processes together, shared pages counted in each
    largest: int = 0  # peak resident bytes of any one process
    count: int = 0  # units of work done; the row's size unless the contender sets it
    output: str = ""

    def figures(self):
        return {name: value for name, value in vars(self).items() if name != "output"}

    def __str__(self):
        return f"{self.count / self.seconds:,.0f}/s, {self.seconds:.2f} s, {self.memory / 1e6:.0f} MB"


class MemoryWatch(threading.Thread):
    def __init__(self, children):
        super().__init__(daemon=True)
        self.roots = [psutil.Process(child.pid) for child in children]
        self.finished = threading.Event()
        self.total = self.largest = 0

    def run(self):
        tree, looks = self.roots, 0
        while not self.finished.wait(0.05):
            if looks % 8 == 0:  # listing processes costs far more than reading their sizes
                with suppress(psutil.Error):
                    tree = self.roots + [c for root in self.roots for c in root.children(recursive=True)]
            looks += 1
            sizes = [0]
            for process in tree:
                with suppress(psutil.Error):
                    sizes.append(process.memory_info().rss)
            self.total, self.largest = max(self.total, sum(sizes)), max(self.largest, *sizes)


def measure(*command, cwd=None, env=None, copies=1, until=None, status=0, timeout=1800):
    """Run a command to its end. A service has no end, and gets SIGTERM once `until()` is true."""
    with ExitStack() as stack:
        out, err = (stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in range(2))
        options = {"cwd": cwd, "env": ENVIRONMENT | (env or {}), "stdout": out, "stderr": err}
        began = time.monotonic()
        children = [
            subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options)
            for _ in range(copies)
        ]
        for child in children:
            janitor.watch(child.pid)
            stack.callback(_end, child)
        watch = MemoryWatch(children)
        watch.start()
        stack.callback(watch.finished.set)
        while not (reached := until and until()) and None in [child.poll() for child in children]:
            if time.monotonic() - began > timeout:
                raise Incomplete(f"{command[0]} was still running after {timeout} s")
            time.sleep(0.02 if until else 0.004)
        seconds = time.monotonic() - began
        if reached:
            for child in children:
                child.terminate()
        elif any(child.returncode != status for child in children):
            err.seek(0)
            raise Incomplete(f"{command[0]} ended with {children[0].returncode}:\n{err.read()[-3000:]}")
        out.seek(0)
        return Sample(seconds, seconds, watch.total, watch.largest, output=out.read())


def _end(child):
    with suppress(subprocess.TimeoutExpired):
        child.wait(1)
    if child.poll() is None:
        janitor.kill_tree(psutil.Process(child.pid))
        child.wait()
    janitor.forget(child.pid)
