"""What the web page and the metrics read beyond `status`: the backlog and the throughput."""

from collections import Counter
from collections.abc import Sequence

from sqlalchemy import func, select

from tokenbus.backends.ledger import sources
from tokenbus.backends.ledger.queries import jobs, status
from tokenbus.backends.ledger.selection import has_failed
from tokenbus.backends.ledger.tables import SLICES, THROUGHPUT
from tokenbus.backends.ledger.transaction import P, Tx, among
from tokenbus.contracts.profile import Step
from tokenbus.contracts.states import SliceState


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
            .where(has_failed(), among(SLICES.c.group_name, P.groups))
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
