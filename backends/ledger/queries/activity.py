"""What the web page and the metrics read beyond `status`: throughput, and jobs by their state."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import func, select

from tokenbus.backends.ledger import control, sources
from tokenbus.backends.ledger.queries import jobs, status
from tokenbus.backends.ledger.tables import SLICES, THROUGHPUT
from tokenbus.backends.ledger.transaction import P, Tx, among
from tokenbus.contracts.profile import Step
from tokenbus.contracts.states import SliceState

STATES = ("done", "skipped", "cancelled", "failed", "running", "waiting")
SHOWN_AS = {SliceState.WAITING: "running", SliceState.HELD: "failed", SliceState.DEAD: "failed"}
"""A job that waits for its synchronous route has begun, so it counts as running."""


class StepCounts(NamedTuple):
    """A run's calls to one profile, or its events to one topic."""

    name: str
    topic: str
    group: str | None
    called: bool
    """It is a profile, and the run has sent it messages of its own, which a replay does not."""
    counts: Counter[str]


def step_counts(tx: Tx, run: str) -> list[StepCounts]:
    active = Counter[tuple[str, str]]()
    for group, state, count in tx.all(
        lambda: (
            select(SLICES.c.group_name, SLICES.c.state, func.sum(SLICES.c.span))
            .where(SLICES.c.job_run == P.run)
            .group_by(SLICES.c.group_name, SLICES.c.state)
        ),
        run=run,
    ):
        if state in SHOWN_AS:
            active[group, SHOWN_AS[state]] += int(count)
    for held, messages in jobs.in_flight(tx):
        active[held.partition.group, "running"] += sum(
            held.partition.run_id(each) == run for each in messages
        )
    found = []
    for row in status.steps(tx, run):
        total, skipped = int(row.total), int(row.skipped - row.skipped_by_cancel)
        counts = Counter({"done": int(row.done), "skipped": skipped, "cancelled": int(row.cancelled)})
        for state in ("failed", "running"):
            counts[state] = min(active[row.group_name, state], total - counts.total())
        counts["waiting"] = total - counts.total()
        found.append(
            StepCounts(
                row.name, row.topic, row.group_name, bool(row.group_name and row.own_messages), +counts
            )
        )
    return found


def backlog(tx: Tx, served: Sequence[Step], bounds: status.TopicBounds) -> dict[str, Counter[str]]:
    """Count each profile's lag, running jobs, held keys, dead letters and its source's delay."""
    found: dict[str, Counter[str]] = {step.owner: Counter() for step in served}
    owners = {step.topic: step.owner for step in served}
    for step in served:
        found[step.owner]["lag"] += status.lag(tx, step, step.topic, step.topics, bounds)
        if step.source and (behind := sources.progress(tx, step.topic)[0]) is not None:
            found[step.owner]["seconds_behind"] = round(behind)
    for held, _ in jobs.in_flight(tx, list(owners)):
        found[owners[held.partition.group]]["running_jobs"] += 1
    for group, state, count, span in tx.all(
        lambda: (
            select(SLICES.c.group_name, SLICES.c.state, func.count(), func.sum(SLICES.c.span))
            .where(control.has_failed(), among(SLICES.c.group_name, P.groups))
            .group_by(SLICES.c.group_name, SLICES.c.state)
        ),
        groups=list(owners),
    ):
        found[owners[group]].update(
            {"dead_letters": int(span)} if state == SliceState.DEAD else {"held_keys": count}
        )
    return found


def throughput(tx: Tx, minutes: int) -> list[tuple[int, int]]:
    """Give the start of each of the last minutes, with the jobs that finished in it."""
    last = int(tx.now // 60)
    rows = tx.all(
        lambda: (
            select(THROUGHPUT.c.minute, func.sum(THROUGHPUT.c.done))
            .where(THROUGHPUT.c.minute > P.first)
            .group_by(THROUGHPUT.c.minute)
        ),
        first=last - minutes,
    )
    done = dict(rows)
    return [(minute * 60, int(done.get(minute, 0))) for minute in range(last - minutes + 1, last + 1)]


def done_in_a_day(tx: Tx) -> dict[str, int]:
    rows = tx.all(
        lambda: (
            select(THROUGHPUT.c.group_name, func.sum(THROUGHPUT.c.done))
            .where(THROUGHPUT.c.minute > P.first)
            .group_by(THROUGHPUT.c.group_name)
        ),
        first=int(tx.now // 60) - 24 * 60,
    )
    return {group: int(done) for group, done in rows}
