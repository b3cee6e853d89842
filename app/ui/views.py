"""What each of the three pages shows, as JSON. The scripts in static/ only lay it out."""

import json
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from tokenbus.backends.ledger import Ledger
from tokenbus.backends.ledger.queries.strips import Strip
from tokenbus.contracts.config import Config
from tokenbus.contracts.profile import FinalizedRoute, Step
from tokenbus.contracts.status import Failure, GroupStatus, RunStatus, Status, StoredMessage
from tokenbus.contracts.text import shorten
from tokenbus.project import Project

View = dict[str, Any]
STATES = ("done", "skipped", "cancelled", "failed", "running", "waiting")
_FAILURES, _MESSAGES, _MINUTES = 20, 50, 60


async def overview(project: Project) -> View:
    status = await project.status.aio()
    return await project.stores.ledger.in_snapshot(_overview, project.config, status)


async def run(project: Project, name: str) -> View:
    status = await project.status.aio(name)
    return await project.stores.ledger.in_snapshot(_run_in_full, project.config, status)


async def topic(project: Project, name: str) -> View:
    config = project.config
    messages = await project.tail.aio(name, limit=_MESSAGES)
    return {
        "project": config.title,
        "name": name,
        "profiles": [step.name for step in config.steps.values() if name in step.topics and _replays(step)],
        "messages": [_message(config, each) for each in reversed(messages)],
    }


def _text(config: Config, value: Any, limit: int = 2000) -> str:
    """As JSON where it is no text, since a browser would round a 64-bit number."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return shorten(config.redact(text), limit)


def _seconds(time: datetime | None) -> float | None:
    return time.timestamp() if time else None


def _replays(step: Step | None) -> bool:
    """An import is run again rather than replayed."""
    return step is not None and not step.mongo_import


def _overview(ledger: Ledger, config: Config, status: Status) -> View:
    failures = status.failures
    failures.sort(key=lambda each: -each.age)
    unreadable = _refused_reads(failures)
    nodes, edges = _graph(config, status.groups, ledger.done_in_a_day())
    return {
        "project": config.title,
        "now": ledger.now(),
        "warnings": [*filter(None, [status.outage]), *unreadable, *status.warnings],
        "nodes": nodes,
        "edges": edges,
        "failures": _failures(ledger, config, failures[:_FAILURES]),
        "failed": status.failed - len(unreadable),
        "runs": [_run(ledger, config, each) for each in reversed(status.runs)],
        "groups": [group.model_dump(exclude={"running", "failures"}) for group in status.groups],
        "throughput": ledger.throughput(_MINUTES),
    }


def _graph(config: Config, groups: list[GroupStatus], done: dict[str, int]) -> tuple[list[View], list[View]]:
    """An import's three steps are one box, as they are one profile in the project file."""
    counts: dict[str, Counter[str]] = {name: Counter() for name in config.profiles}
    for group in groups:
        if step := config.step_on(group.name):
            own = {"running": len(group.running), "failed": group.failed, "waiting": group.waiting}
            counts[step.owner].update(own, done=done.get(group.name, 0))
    nodes: dict[str, View] = {}
    for name, profile in config.profiles.items():
        detail = profile.handler or "a MongoDB import"
        nodes[name] = {"id": name, "name": name, "detail": detail, "counts": counts[name]}

    def node(topic: str) -> str:
        if step := next((each for each in config.steps.values() if each.topic == topic), None):
            return step.owner
        nodes.setdefault(f"/{topic}", {"id": f"/{topic}", "name": topic, "detail": "a topic"})
        return f"/{topic}"

    edges: dict[tuple[str, str, str], View] = {}
    for step in config.steps.values():
        found = [(node(topic), step.owner, "", "subscribes", False) for topic in step.subscribe]
        for target, topic, label, detail, later in _calls(step, config.alert):
            found.append((step.owner, target or node(str(topic)), label, detail, later))
        for edge in found:
            edges[edge[:3]] = dict(zip(("source", "target", "label", "detail", "later"), edge, strict=True))
    return list(nodes.values()), list(edges.values())


def _calls(step: Step, default_alert: str | None) -> Iterator[tuple[str | None, str | None, str, str, bool]]:
    """Each arrow from a step: its profile or topic, its label, its tooltip, and whether it is dashed."""
    for route in step.routes:
        if isinstance(route, FinalizedRoute):
            continue
        after = route.on_success or route.on_error
        condition = "on_error" if route.on_error else "on_success" if after else ""
        detail = f"{route.name}: {route.msgtype}, {route.content}" + (
            f", {condition} of {after}" if after else ""
        )
        label = f"each of {route.parameters}" if route.parameters else condition
        yield route.target, route.topic, label, detail, bool(after)
        if route.on_complete:
            yield route.on_complete, None, "on_complete", f"when {route.name} is complete", True
    if step.alert and step.alert != default_alert:  # an arrow from every box would hide the routes
        yield step.alert, None, "alert", "when a job has spent its retries", True


def _refused_reads(failures: list[Failure]) -> list[str]:
    """Topics that may not be read, as warnings, since no button frees them."""
    return [f'profile "{each.profile}": {each.error}' for each in failures if each.refused == "read"]


def _failures(ledger: Ledger, config: Config, failures: list[Failure]) -> list[View]:
    return [_failure(ledger, config, each) for each in failures if each.refused != "read"]


def _failure(ledger: Ledger, config: Config, job: Failure) -> View:
    variables = ledger.job_variables(job.run, job.id)
    unsent = {"profile": job.profile or job.topic, "partition": "-", "offset": "-"} if job.refused else {}
    return job.model_dump(exclude={"token", "time"}) | {
        **unsent,
        "key": job.key and _text(config, job.key),
        "token": None if job.token is None else _text(config, job.token),
        "variables": [(name, _text(config, value)) for name, value in list(variables.items())[:50]],
        "attempts": [
            {"attempt": row.attempt, "happened": row.happened, "error": row.error}
            for row in ledger.attempts(job.id)
        ],
        "replays": not job.refused and _replays(config.steps.get(job.profile)),
    }


def _run(ledger: Ledger, config: Config, status: RunStatus) -> View:
    steps, served = status.steps, ledger.workers_per_group()
    return {
        "id": status.id,
        "state": status.state,
        "started": _seconds(status.started),
        "ended": _seconds(status.ended),
        "counts": {state: sum(getattr(step, state) for step in steps) for state in STATES},
        "unserved": [s.name for s in steps if s.waiting and s.kind == "calls" and not served[s.topic]],
        "steps": [
            step.model_dump()
            | {"counts": step.model_dump(include=set(STATES))}
            | {"replays": step.kind == "calls" and _replays(config.steps.get(step.name))}
            for step in steps
        ],
    }


def _run_in_full(ledger: Ledger, config: Config, status: RunStatus) -> View:
    strips, fanouts = ledger.run_strips(status.id)
    return _run(ledger, config, status) | {
        "project": config.title,
        "now": ledger.now(),
        "warnings": [*_refused_reads(status.failures), *status.warnings],
        "documents": status.documents,
        "failures": _failures(ledger, config, status.failures),
        "strips": [_strip(each) for each in strips],
        "fanouts": fanouts,
        "summaries": [_text(config, each["text"], 20_000).split("\n  ") for each in status.summaries],
    }


def _strip(strip: Strip) -> View:
    fanout = strip.fanout
    order = "in order" if fanout.lanes == 1 else f"in {fanout.lanes} lanes"
    return {
        "caller": fanout.caller,
        "target": fanout.target.profile or fanout.target.topic,
        "detail": f"{fanout.total:,} {'calls' if fanout.target.group else 'events'} "
        + (order if fanout.ordered else "in any order"),
        "counts": strip.counts,
        "cells": [cell._asdict() for cell in strip.cells],
    }


def _message(config: Config, message: StoredMessage) -> View:
    headers = (f"{name}: {_text(config, value or b'', 200)}" for name, value in message.headers[:30])
    return {
        "partition": message.partition,
        "offset": message.offset,
        "time": _seconds(message.time),
        "key": _text(config, message.key or b"", 100),
        "value": _text(config, message.value or b"", 400),
        "headers": "\n".join(headers),
        "run": message.run,
    }
