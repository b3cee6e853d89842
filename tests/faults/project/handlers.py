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
from datetime import datetime

from sqlalchemy import text
from tampering import HERE, PLAN, apply

from tokenbus import Retry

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
        return job.counter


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
        job.publish(PLAN["results"], "{run} {position} {lane}".format(**row), type="published")
        if job.attempt == 1 and job.counter % 40 == 11:
            raise RuntimeError("a planned failure, whose row must be rolled back")
        if job.attempt == 1 and job.counter == 77 and row["run"] % 3 == 0:
            await asyncio.sleep(600)
        if job.attempt == 1 and job.counter == 55 and row["run"] % 10 == 1:
            time.sleep(600)


def threads(job):
    with called(job, "threads", 10):
        time.sleep(random.uniform(0, 0.005))
        if job.attempt == 1 and job.counter % 30 == 9:
            raise Retry(after=0.05)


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
    with noted(job, "after") as row:
        check_payload(job)
        for lane in range(PLAN["delayed"]):
            headers = {"due": str(time.time() + 0.3)}
            job.publish(PLAN["results"], f"{row['run']} 0 {lane}", headers=headers, type="delayed", delay=0.3)


def completed(job, profile, calls):
    with noted(job, profile):
        if (counts := (int(job.vars["MSG_CALL_done"]), int(job.vars["MSG_CALL_skipped"]))) != (calls, 0):
            note("wrong", f"{profile} counted {counts} done and skipped, of {calls}")


def report(job):
    if list(job.results()) != [(counter, counter) for counter in range(1, PLAN["write"] + 1)]:
        note("wrong", f"the results of run {job.vars['MSG_CALL_run']} are not those of its calls")
    completed(job, "report", PLAN["write"])


def summary(job):
    completed(job, "summary", PLAN["branch"])


def audit(job):
    run, position = map(int, job.read().split())
    with noted(job, "audit", 0, position, run=run):
        pass


def insert_batch(jobs, default_profile):
    """Each event is its run, its position and perhaps its lane. Its type stands for a profile."""
    done = []
    for job in jobs:
        run, position, lane, *_ = *map(int, job.read().split()), 0
        done.append((job.type or default_profile, run, lane, position))
    jobs[0].db.execute(
        INSERT, [dict(zip(("profile", "run", "lane", "position"), each, strict=True)) for each in done]
    )
    note("batch", done)


def bulk(jobs):
    insert_batch(jobs, "bulk")


def collect(jobs):
    for job in jobs:
        if float(job.headers.get("due", 0)) > time.time():
            note("wrong", f"the delayed event {job.read()} came early")
    insert_batch(jobs, "routed")


def tick(job):
    moment = int(datetime.fromisoformat(job.vars["scheduled"]).timestamp())
    job.db.execute(INSERT, {"profile": "tick", "run": 0, "lane": 0, "position": moment})
