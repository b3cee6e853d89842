"""Reports on runs and groups, for `status`."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from msgspec import json
from sqlalchemy import ColumnElement, Select, case, func, literal, select

from tokenbus.backends.bus import Bounds
from tokenbus.backends.ledger import (
    control,
    delayed,
    permits,
    refusals,
    schedules,
    sources,
    subscriptions,
    workers,
)
from tokenbus.backends.ledger.queries import jobs, waiting
from tokenbus.backends.ledger.queries.waiting import SHOWN
from tokenbus.backends.ledger.tables import FANOUTS, NOTES, RUNS, SLICES, SUBSCRIPTIONS
from tokenbus.backends.ledger.transaction import P, Row, Tx
from tokenbus.contracts.config import Config
from tokenbus.contracts.fanout import LONE_RUN
from tokenbus.contracts.profile import Step
from tokenbus.contracts.schedule import Schedule
from tokenbus.contracts.states import FanOutState, Halt, SliceState
from tokenbus.contracts.status import GroupStatus, RunState, RunStatus, ScheduleStatus, StepProgress

TopicBounds = Mapping[str, Mapping[int, Bounds]]


def _time(seconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds else None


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
        .add_columns(_total(fanout.total, "own_messages", fanout.role != "replay"))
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


def _oldest_failing(condition: ColumnElement[bool]) -> Select[Any]:
    return select(SLICES).where(control.is_failing(), condition).order_by(SLICES.c.id).limit(SHOWN)


def run_status(tx: Tx, config: Config, run: str) -> RunStatus | None:
    """Report on a run. None if there is no such run."""
    found, due = steps(tx, run), delayed.due_of(tx, run)
    cancelled = tx.value(lambda: select(RUNS.c.cancelled).where(RUNS.c.id == P.run), run=run)
    if not (found or due or cancelled or run.startswith(LONE_RUN)):
        return None
    failing = tx.all(lambda: _oldest_failing(SLICES.c.job_run == P.run), run=run)
    paused: list[str] = []
    refused = refusals.holding_run(tx, run, SHOWN)
    obstacles = {each.id: each for each in (*failing, *refused)}
    state: RunState = "done" if found else "published"
    if any(step.unfinished for step in found):
        in_the_way = waiting.obstacles(tx, run)
        paused = [jobs.profile_of(tx, config, e.group) for e in in_the_way if isinstance(e, waiting.Pause)]
        failed = {each.id: each for each in in_the_way if not isinstance(each, waiting.Pause)}
        state = "held" if failed else "paused" if paused else "running"
        obstacles |= failed
    elif refused:  # a subscriber's route, which the run does not wait for
        state = "held"
    elif due:
        state = "delayed"
    if cancelled or (state == "done" and any(step.awaited_and_cancelled for step in found)):
        state = "cancelled"
    notes = tx.all(
        lambda: (
            select(NOTES.c.kind, NOTES.c.body)
            .where(NOTES.c.run == P.run)
            .order_by(NOTES.c.written)
            .limit(200)
        ),
        run=run,
    )
    ended = max((step.ended or 0 for step in found), default=cancelled)
    return RunStatus(
        id=run,
        state=state,
        started=_time(min((step.created for step in found), default=cancelled)),
        due=_time(due),
        paused=sorted({name.partition(".")[0] for name in paused}),
        ended=None if state in ("delayed", "running", "paused", "held") else _time(ended),
        steps=[
            StepProgress(name=s.name, total=int(s.total), done=int(s.done), skipped=int(s.skipped))
            for s in found
        ],
        documents=int(sum(step.items_read for step in found)),
        failures=jobs.failures(tx, config, list(obstacles.values())),
        warnings=[body for kind, body in notes if kind == "warning"],
        summaries=[json.decode(body) for kind, body in notes if kind == "summary"],
    )


def recent_runs(tx: Tx) -> list[str]:
    """List the newest runs, after older ones that are unfinished."""
    newest = tx.column(
        lambda: select(RUNS.c.id).where(RUNS.c.is_listed).order_by(RUNS.c.seq.desc()).limit(SHOWN // 2)
    )
    unfinished = tx.column(
        lambda: select(FANOUTS.c.run).where(FANOUTS.c.state != FanOutState.DONE).distinct().limit(SHOWN)
    )
    return [*(run for run in unfinished if run not in newest), *reversed(newest)]


def groups(tx: Tx, config: Config) -> dict[str, list[str]]:
    """Give the topics of each group: those of the project, and any other that the ledger knows."""
    found = {step.topic: step.topics for step in config.steps.values()}
    subscribed = tx.all(lambda: select(SUBSCRIPTIONS.c.group_name, SUBSCRIPTIONS.c.topic))
    called = tx.column(
        lambda: select(FANOUTS.c.group_name).where(FANOUTS.c.state != FanOutState.DONE).distinct()
    )
    for group, topic in (*sorted(subscribed), *((group, group) for group in called if group)):
        if topic not in found.setdefault(group, []):
            found[group].append(topic)
    return found


def lag(tx: Tx, step: Step | None, group: str, topics: list[str], bounds: TopicBounds) -> int:
    """Count a group's unfinished messages: queued in the ledger, or unread on the bus."""
    queued = tx.value(
        lambda: select(func.sum(SLICES.c.size)).where(
            SLICES.c.group_name == P.group, SLICES.c.state != SliceState.DEAD
        ),
        group=group,
    )
    count = int(queued or 0)
    for topic in step.topics if step else topics:
        read = subscriptions.positions(tx, group, topic)
        if read or topic == group or not step or step.start != "latest":
            for number, (start, end) in bounds.get(topic, {}).items():
                count += max(0, end - max(start, read.get(number, 0)))
    return count


def group_status(tx: Tx, config: Config, group: str, topics: list[str], bounds: TopicBounds) -> GroupStatus:
    step, profile = config.by_topic.get(group), jobs.profile_of(tx, config, group)
    failed = tx.value(
        lambda: select(func.sum(SLICES.c.span)).where(control.has_failed(), SLICES.c.group_name == P.group),
        group=group,
    )
    oldest = tx.all(lambda: _oldest_failing(SLICES.c.group_name == P.group), group=group)
    unreadable, refused = refusals.reads(tx, [group]), refusals.sends(tx, owners=[group], limit=SHOWN)
    behind, error = sources.progress(tx, group) if step and step.source else (None, None)
    return GroupStatus(
        name=group,
        profile=profile,
        in_project=step is not None,
        topics=topics,
        lag=lag(tx, step, group, topics, bounds),
        workers=workers.per_group(tx)[group],
        running=jobs.running(tx, profile, group),
        failed=int(failed or 0) + len(unreadable) + (refusals.count_sends(tx, group) if refused else 0),
        failures=jobs.failures(
            tx, config, [*unreadable, *refused, *sorted(oldest, key=lambda row: row.since)]
        ),
        replaying=waiting.replaying(tx, group),
        seconds_behind=behind,
        follow_error=error,
        paused=bool(permits.paused_among(tx, [group])),
        schedule=_schedule(tx, group) if step and step.schedule else None,
    )


def _schedule(tx: Tx, group: str) -> ScheduleStatus | None:
    if not (row := schedules.of(tx, [group]).get(group)) or not row.rule:
        return None
    in_the_way = waiting.obstacles(tx, row.last_run) if row.last_run else []
    return ScheduleStatus(
        rule=row.rule,
        timezone=row.timezone,
        next_tick=Schedule(row.rule, row.timezone).local(row.next_tick),
        last_run=row.last_run,
        is_blocked=any(not isinstance(each, waiting.Pause) for each in in_the_way),
    )
