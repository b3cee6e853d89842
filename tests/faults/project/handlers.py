"""Handlers that note each start and end in the file `history`, and their effects in a table.

A job is (profile, run, lane, position): the jobs of one lane must run in order of position.
"""

import asyncio
import itertools
import json
import os
import random
import time
import uuid
from contextlib import contextmanager

from sqlalchemy import text
from tampering import HERE, PLAN, apply

HISTORY = os.open(HERE / "history", os.O_WRONLY | os.O_APPEND)
INSERT = text("INSERT INTO effects (profile, run, lane, position) VALUES (:profile, :run, :lane, :position)")
ATTEMPTS, LEAKED = itertools.count(), []

apply()


def note(*fields):
    os.write(HISTORY, json.dumps([time.monotonic(), os.getpid(), *fields]).encode() + b"\n")


@contextmanager
def noted(job, profile, lane=0, position=0, *, run=None, fact=None):
    """Note an attempt. It gives its job, as the values for INSERT."""
    run = int(job.vars["MSG_CALL_run"]) if run is None else run
    row, attempt = {"profile": profile, "run": run, "lane": lane, "position": position}, next(ATTEMPTS)
    note("start", attempt, profile, run, lane, position, fact)
    try:
        if profile in PLAN["writers"] and profile != "tasks":
            job.db.execute(INSERT, row)
        if position % 50 == 7 and profile != "tasks":
            time.sleep(0.01)  # so that faults also land inside handlers
        yield row | {"attempt": attempt}
        if position % 400 == 123 and job.attempt == 1:
            raise RuntimeError("a planned failure, whose row must be rolled back")
    except BaseException:
        note("failed", attempt)
        raise
    note("end", attempt)


def check_payload(job):
    run = int(job.vars["MSG_CALL_run"])
    try:
        with job.open() as data:
            if (found := data.readline()) != b"run %d\n" % run:
                note("wrong", f"run {run} got the payload {found[:40]!r}")
    except Exception as error:
        note("wrong", f"run {run} could not read its payload: {error!r}")
        raise


def split(job, lanes):
    with noted(job, "split", run=int(job.vars["run"])):
        # Each attempt makes other tokens, so a fan-out that mixed two lists would show.
        mark = uuid.uuid4().hex[:6]
        job.vars["lanes"] = lanes
        for name in ("write", "shared", "branch", "slow", "awaited", "tasks", "threads", "leaky"):
            job.vars[name] = (f"{mark}-{number}" for number in range(PLAN[name]))


def split_in_2(job):
    split(job, 2)


def split_in_3(job):
    split(job, 3)


def called(job, profile, lanes=1):
    mark, number = job.token.split("-")
    if int(number) + 1 != job.counter:
        note("wrong", f"{profile} got the token {job.token} with the counter {job.counter}")
    if job.counter % 20 == 0:
        check_payload(job)
    position, lane = divmod(int(number), lanes)
    return noted(job, profile, lane, position, fact=f"{mark}/{lanes}")


def write(job):
    with called(job, "write", int(job.vars["MSG_CALL_lanes"])):
        pass


def shared(job):
    with called(job, "shared"):
        pass


def awaited(job):
    with called(job, "awaited"):
        pass


async def tasks(job):
    """It awaits, and now and then fails, hangs until its timeout, or blocks the loop for all the others."""
    with called(job, "tasks", 40) as row:
        await asyncio.sleep(random.uniform(0, 0.02))
        await job.async_db.execute(INSERT, row)
        if job.attempt == 1 and job.counter % 40 == 11:
            raise RuntimeError("a planned failure, whose row must be rolled back")
        if job.attempt == 1 and job.counter == 77 and row["run"] % 3 == 0:
            await asyncio.sleep(600)
        if job.attempt == 1 and job.counter == 55 and row["run"] % 10 == 1:
            time.sleep(600)


def threads(job):
    with called(job, "threads", 10):
        time.sleep(random.uniform(0, 0.005))


def leaky(job):
    with called(job, "leaky", 5):
        LEAKED.append(b"x" * 5_000_000)
        time.sleep(0.01)


def slow(job):
    with called(job, "slow") as row:
        for _ in range(int(PLAN["slow_seconds"] * 20)):
            time.sleep(0.05)
            note("alive", row["attempt"])
        check_payload(job)


def branch(job):
    """Branch n has n leaves, so the first has none."""
    with called(job, "branch", PLAN["branch"]):
        job.vars["parent"] = job.counter - 1
        job.vars["leaf"] = range(job.counter - 1)


def leaf(job):
    with noted(job, "leaf", int(job.vars["MSG_CALL_parent"]), job.token):
        check_payload(job)


def after(job):
    with noted(job, "after"):
        check_payload(job)


def completed(job, profile, calls):
    with noted(job, profile):
        if (counts := (int(job.vars["MSG_CALL_done"]), int(job.vars["MSG_CALL_skipped"]))) != (calls, 0):
            note("wrong", f"{profile} counted {counts} done and skipped, of {calls}")


def report(job):
    completed(job, "report", PLAN["write"])


def summary(job):
    completed(job, "summary", PLAN["branch"])


def audit(job):
    run, position = map(int, job.read().split())
    with noted(job, "audit", 0, position, run=run):
        pass


def bulk(jobs):
    events = [tuple(map(int, job.read().split())) for job in jobs]
    rows = [{"profile": "bulk", "run": run, "lane": 0, "position": position} for run, position in events]
    jobs[0].db.execute(INSERT, rows)
    note("batch", events)
