"""The list of runs, one run, and its logs."""

import re
from collections import Counter
from typing import Any

from tokenbus import listing
from tokenbus.backends.ledger.queries.strips import Strip
from tokenbus.contracts.config import Config
from tokenbus.contracts.status import AttemptLog, Page, RunSummary
from tokenbus.project import Project
from tokenbus.ui.filters import Filters
from tokenbus.ui.views import failures
from tokenbus.ui.views.values import View, can_replay, view_of, with_safe_key

_FAILURES, _LOGS = 3, 5
_COLUMN_CHANGES = ("widened", "renamed", "set_aside", "moved")
_LINE_ON_A_COLUMN = re.compile(r"\s*(widened|renamed|set|moved|and [\d,]+ more,) ")


def row(config: Config, run: RunSummary, workers: Counter[str]) -> View:
    """Describe a run. `workers` has the number of those that serve each group."""
    waiting = [config.steps.get(step.name) for step in run.steps if step.waiting and step.kind != "events"]
    return view_of(run, "failures", "warnings", "summaries") | {
        "key": run.key and config.redact(run.key),
        "unserved": [step.name for step in waiting if step and not workers[step.topic]],
    }


async def runs(project: Project, filters: Filters) -> View:
    page = await listing.search_runs(project.stores, filters.runs, filters.limit, filters.after)
    workers = await project.stores.ledger.workers_per_group.aio()
    return view_of(page, "items") | {
        "items": [row(project.config, each, workers) for each in page.items],
        "searched": page.searched,
    }


async def run(project: Project, filters: Filters) -> View:
    config, name = project.config, filters.subject
    status, workers, (strips, fanouts) = await project.stores.ledger.in_snapshot(
        lambda ledger: (ledger.run_status(config, name), ledger.workers_per_group(), ledger.run_strips(name))
    )
    status = status or await project.status.aio(name)  # which says that there is none
    logs = await project.logs.aio(name, limit=_LOGS)
    return row(config, status, workers) | {
        "warnings": status.warnings,
        "replayable": [
            s.name for s in status.steps if s.kind == "calls" and can_replay(config.steps.get(s.name))
        ],
        "failures": failures.cards(project, status.failures[:_FAILURES]),
        "strips": [_strip(each) for each in strips],
        "fanouts": fanouts,
        "summaries": [_summary(config, each) for each in status.summaries],
        "logs": _logs(config, logs),
    }


async def logs(project: Project, filters: Filters) -> View:
    page = await project.logs.aio(
        filters.subject, job=filters.job, profile=filters.profile, limit=filters.limit, after=filters.after
    )
    return _logs(project.config, page) | {"run": filters.subject}


def _logs(config: Config, page: Page[AttemptLog]) -> View:
    redact = config.redactor()
    return {"items": [with_safe_key(redact, each) for each in page.items], "next": page.next}


def _strip(strip: Strip) -> View:
    fanout = strip.fanout
    order = "in order" if fanout.lanes == 1 else f"in {fanout.lanes} lanes"
    return {
        "id": fanout.id,
        "caller": fanout.caller,
        "target": fanout.target.profile or fanout.target.topic,
        "topic": fanout.target.topic,
        "detail": f"{fanout.total:,} {'calls' if fanout.target.group else 'events'} "
        + (order if fanout.ordered else "in any order"),
        "counts": strip.counts,
        "cells": [cell._asdict() for cell in strip.cells],
    }


def _summary(config: Config, summary: dict[str, Any]) -> View:
    """Describe an import. Its text names only the first changed columns, so those come from its lists."""
    lines = config.redact(summary.get("text", "")).split("\n")
    return {
        "lines": [line.strip() for line in lines if not _LINE_ON_A_COLUMN.match(line)],
        "columns": [
            entry | {"table": table["table"], "change": change}
            for table in (summary, *summary.get("children", ()))
            for change in _COLUMN_CHANGES
            for entry in table.get(change, ())
        ],
    }
