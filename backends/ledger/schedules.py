"""Schedules. A tick starts its run in the transaction that moves the schedule on, so only one worker can."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec import json
from sqlalchemy import or_, select

from tokenbus.backends.ledger import runs
from tokenbus.backends.ledger.progress import Progress
from tokenbus.backends.ledger.tables import FANOUTS, SCHEDULES
from tokenbus.backends.ledger.transaction import P, Row, Tx, among
from tokenbus.contracts.fanout import FanOut, Target, derive_id
from tokenbus.contracts.profile import Step
from tokenbus.contracts.schedule import Schedule
from tokenbus.contracts.states import FanOutState

LOCK = "schedules"


def of(tx: Tx, groups: Sequence[str]) -> dict[str, Row]:
    rows = tx.over(lambda: select(SCHEDULES).where(among(SCHEDULES.c.group_name, P.some)), groups)
    return {row.group_name: row for row in rows}


def configure(tx: Tx, steps: Sequence[Step]) -> None:
    """Make a starting worker's schedules those of all workers. A changed one begins at its next tick."""
    known, rows = of(tx, [step.topic for step in steps]), []
    for step in steps:
        before = known.get(step.topic)
        if step.schedule and (not before or (before.rule, before.timezone) != (step.schedule, step.timezone)):
            tick = Schedule(step.schedule, step.timezone).next_after(tx.now)
            if before and before.rule and before.next_tick <= tx.now:  # a run that is owed stays so
                tick = before.next_tick
            rows.append(
                {
                    "group_name": step.topic,
                    "rule": step.schedule,
                    "timezone": step.timezone,
                    "next_tick": tick,
                }
            )
    tx.upsert(SCHEDULES, rows, replacing=("rule", "timezone", "next_tick"))
    # Its history stays, since the next worker to start may have the schedule again.
    ended = [step.topic for step in steps if not step.schedule and step.topic in known]
    tx.update(SCHEDULES.c.group_name, {group: {"rule": ""} for group in ended})


def fire(tx: Tx, steps: Sequence[Step]) -> float:
    """Start a run for each of these steps that is due. Gives the seconds until the next one is."""
    known, wait = of(tx, [step.topic for step in steps]), math.inf
    for step in steps:
        if (row := known.get(step.topic)) and row.rule:
            tick = row.next_tick
            if tick <= tx.now and not _is_unfinished(tx, row.last_run):
                tick = _start_run(tx, step, row)
            wait = min(wait, tick - tx.now)
    return wait


def _start_run(tx: Tx, step: Step, row: Row) -> float:
    """Start one run for all the ticks that are due, and give the next tick."""
    schedule = Schedule(row.rule, row.timezone)
    tick, next_tick = schedule.latest(row.next_tick, tx.now), schedule.next_after(tx.now)
    previous = row.last_tick if _has_succeeded(tx, row.last_run) else row.previous
    run = f"{step.name}-{datetime.fromtimestamp(tick, UTC):%Y%m%d-%H%M%S}"
    values = {
        "scheduled": schedule.local(tick).isoformat(),
        "previous": previous and schedule.local(previous).isoformat(),
    }
    runs.begin(tx, run)
    tx.pending(Progress).start(
        FanOut(id=derive_id(step.topic, run), run=run, target=Target.of(step), variables=json.encode(values))
    )
    changes = {"next_tick": next_tick, "last_tick": tick, "last_run": run, "previous": previous}
    tx.update(SCHEDULES.c.group_name, {step.topic: changes})
    return next_tick


def _is_unfinished(tx: Tx, run: str | None) -> bool:
    return bool(run and tx.value(lambda: select(FANOUTS.c.id).where(runs.is_awaited()).limit(1), run=run))


def _has_succeeded(tx: Tx, run: str | None) -> bool:
    """Tell whether a run has ended with none of its jobs skipped or cancelled."""
    if not run or runs.cancelled(tx, [run]):
        return False
    return not tx.value(
        lambda: (
            select(FANOUTS.c.id)
            .where(FANOUTS.c.run == P.run, FANOUTS.c.is_awaited, FANOUTS.c.state == FanOutState.DONE)
            .where(or_(FANOUTS.c.skipped > 0, FANOUTS.c.halt.is_not(None)))
            .limit(1)
        ),
        run=run,
    )
