"""An idle worker with 20 profiles: what it costs, and how soon it starts an event."""

import os
import random
import subprocess
import time
from contextlib import contextmanager
from statistics import median

import psutil

import tokenbus
from benchmarks.harness import TOKENBUS, expect
from benchmarks.measure import Sample
from benchmarks.wide import on_each_bus, wide
from benchmarks.workloads import Project, event
from tests.site import until

PROFILES = "".join(f'[profiles.p{n}]\nhandler = "handlers:noop"\n' for n in range(20))


@contextmanager
def idle_worker(bench, stores, events):
    """Gives the worker, and a function that publishes an event and gives the seconds until it started."""
    made = Project(bench, PROFILES, **stores)
    made.expect_jobs(events + 20)
    starts = memoryview(made.stamps.slots).cast("d")

    def start(number):
        began = time.monotonic()
        project.publish(f"p{number % 20}", event(number))
        return until(lambda: starts[number]) - began

    options = {"cwd": made.folder, "env": os.environ | made.stamps.env, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([TOKENBUS, "work"], **options) as worker, tokenbus.Project(made.folder) as project:
        try:
            for number in range(events, events + 20):
                start(number)
            yield psutil.Process(worker.pid), start
        finally:
            worker.terminate()
    expect("the worker's exit status", worker.returncode, 0)


@wide("idle", "An idle worker with 20 profiles; the timed part is its CPU time", size=20, unit="idle seconds")
def idle(bench, size):
    def run(stores):
        with idle_worker(bench, stores, 0) as (worker, _):
            time.sleep(6)  # past its pruning, which comes again only after ten minutes
            tree = [worker, *worker.children()]
            before = sum(sum(each.cpu_times()[:2]) for each in tree)
            time.sleep(size)
            used = sum(sum(each.cpu_times()[:2]) for each in tree) - before
            sizes = [each.memory_info().rss for each in tree]
            return Sample(used, size, sum(sizes), max(sizes))

    yield on_each_bus(run)


@wide("latency", "From the call of `publish` to the start of its job, median", size=40, unit="events")
def latency(bench, size):
    def run(stores):
        dice, waits = random.Random(1), []
        with idle_worker(bench, stores, size) as (_, start):
            for number in range(size):
                time.sleep(dice.uniform(0.05, 0.15))
                waits.append(start(number))
        return Sample(median(waits), sum(waits), count=1)

    yield on_each_bus(run)
