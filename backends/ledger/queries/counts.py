"""A run's jobs by their state: for each of its steps, and for the subscribers of its events."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Select, and_, case, func, literal, select

from tokenbus.backends.ledger.queries import jobs
from tokenbus.backends.ledger.selection import has_failed, is_last_attempt
from tokenbus.backends.ledger.tables import FAILURES, FANOUTS, SLICES
from tokenbus.backends.ledger.transaction import P, Row, Tx
from tokenbus.contracts.config import Config
from tokenbus.contracts.states import FanOutState, Halt, SliceState
from tokenbus.contracts.status import StepProgress, SubscriberProgress


def _total(
    value: ColumnElement[Any], name: str, only_if: ColumnElement[bool] | None = None
) -> ColumnElement[Any]:
    return func.sum(value if only_if is None else case((only_if, value), else_=0)).label(name)


def _steps() -> Select[Any]:
    fanout, one = FANOUTS.c, literal(1)
    name, is_cancelled = func.coalesce(fanout.profile, fanout.topic), fanout.halt == Halt.CANCELLED
    total = fanout.total - fanout.diverted
    # Nobody answers an event, so it is done when it is sent.
    done = case(
        (fanout.group_name.is_not(None), fanout.done),
        (fanout.sent < fanout.diverted, 0),
        (fanout.sent < fanout.total - fanout.skipped, fanout.sent - fanout.diverted),
        else_=total - fanout.skipped,
    )
    return (
        select(
            name.label("name"),
            func.min(fanout.topic).label("topic"),
            func.min(fanout.group_name).label("group_name"),
        )
        .add_columns(func.min(fanout.created).label("created"), func.max(fanout.ended).label("ended"))
        .add_columns(_total(total, "total"), _total(done, "done"), _total(fanout.skipped, "skipped"))
        .add_columns(_total(fanout.skipped, "skipped_by_cancel", is_cancelled))
        .add_columns(_total(total - done, "cancelled", is_cancelled))
        .add_columns(_total(one, "replays", fanout.role == "replay"))
        .add_columns(_total(fanout.items_read, "items_read"))
        .add_columns(_total(one, "unfinished", fanout.is_awaited & (fanout.state != FanOutState.DONE)))
        .add_columns(_total(one, "awaited_and_cancelled", fanout.is_awaited & is_cancelled))
        .where(fanout.run == P.run)
        .group_by(name)
        .order_by(func.min(fanout.seq))
    )


def steps(tx: Tx, run: str) -> list[Row]:
    """Sum up a run's calls to each profile, and its events to each topic."""
    return tx.all(_steps, run=run)


def _is_called() -> ColumnElement[Any]:
    """Say, as 1 or 0, that a slice holds calls to its group or a replay, and no subscribed events."""
    return case(((SLICES.c.topic == SLICES.c.group_name) | (SLICES.c.replay != ""), 1), else_=0)


def _failed() -> Select[Any]:
    return (
        select(SLICES.c.group_name, _is_called(), func.sum(SLICES.c.span))
        .where(SLICES.c.job_run == P.run, has_failed())
        .group_by(SLICES.c.group_name, _is_called())
    )


def _queued_events() -> Select[Any]:
    behind = SLICES.c.size - case((SLICES.c.state == SliceState.HELD, SLICES.c.span), else_=0)
    return (
        select(SLICES.c.group_name, func.sum(behind))
        .where(SLICES.c.run == P.run, SLICES.c.state != SliceState.DEAD, _is_called() == 0)
        .group_by(SLICES.c.group_name)
    )


def _skipped_events() -> Select[Any]:
    is_counted = and_(FANOUTS.c.id == FAILURES.c.fanout, FANOUTS.c.group_name == FAILURES.c.group_name)
    return (
        select(FAILURES.c.group_name, func.sum(FAILURES.c.span))
        .where(FAILURES.c.run == P.run, FAILURES.c.is_skipped, is_last_attempt())
        .where(~select(FANOUTS.c.id).where(is_counted).exists())
        .group_by(FAILURES.c.group_name)
    )


class RunCounter:
    """Counts the jobs of runs. What is in flight is read once, for all of them."""

    def __init__(self, tx: Tx, config: Config) -> None:
        self._tx, self._config = tx, config
        self._running: Counter[tuple[str, str]] | None = None

    def _running_calls(self, run: str, group: str) -> int:
        if self._running is None:
            self._running = Counter(
                (held.partition.run_id(message), held.partition.group)
                for held, messages in jobs.in_flight(self._tx)
                if held.partition.replay or held.partition.topic == held.partition.group
                for message in messages
            )
        return self._running[run, group]

    def count(self, run: str, rows: Sequence[Row]) -> tuple[list[StepProgress], list[SubscriberProgress]]:
        """Count a run's jobs, given the rows of its `steps`."""
        tx, called = self._tx, {row.group_name for row in rows}
        failed_calls, subscribed = Counter[str](), defaultdict[str, Counter[str]](Counter)
        for group, is_called, count in tx.all(_failed, run=run):
            if is_called and group in called:
                failed_calls[group] += int(count)
            else:
                subscribed[group]["failed"] += int(count)
        for state, statement in (("queued", _queued_events), ("skipped", _skipped_events)):
            for group, count in tx.all(statement, run=run):
                subscribed[group][state] += int(count)
        subscribers = [
            SubscriberProgress(name=jobs.profile_of(tx, self._config, group), **counts)
            for group, counts in sorted(subscribed.items())
        ]
        return [self._step(run, row, failed_calls[row.group_name]) for row in rows], subscribers

    def _step(self, run: str, row: Row, failed: int) -> StepProgress:
        total, done, cancelled = int(row.total), int(row.done), int(row.cancelled)
        skipped = int(row.skipped - row.skipped_by_cancel)
        left = max(0, total - done - skipped - cancelled)
        failed = min(failed, left)
        running = min(self._running_calls(run, row.group_name), left - failed) if left > failed else 0
        return StepProgress(
            name=row.name,
            topic=row.topic,
            kind="replay" if row.replays else "calls" if row.group_name else "events",
            total=total,
            done=done,
            skipped=skipped,
            cancelled=cancelled,
            failed=failed,
            running=running,
            waiting=left - failed - running,
        )
