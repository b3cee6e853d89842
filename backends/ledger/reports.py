"""Reading the ledger for `status`, and for knowing when there is nothing left to wait for."""

import shlex
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from msgspec import json

from tokenbus.backends.bus import Bounds
from tokenbus.backends.ledger import cursors, outbox, refusals, workers
from tokenbus.backends.ledger.claims import PAST_GATE
from tokenbus.backends.ledger.connection import Tx
from tokenbus.backends.ledger.fanouts import Halt
from tokenbus.backends.ledger.refusals import RefusedRead, RefusedSend
from tokenbus.backends.ledger.slices import Place, decode
from tokenbus.contracts.config import Config
from tokenbus.contracts.fanout import derive_id
from tokenbus.contracts.messages import LONE_RUN
from tokenbus.contracts.profile import Step
from tokenbus.contracts.status import Failure, GroupStatus, JobStatus, RunState, RunStatus, StepProgress

SHOWN = 20
_FAILING = "(state IN ('failed', 'dead') OR state = 'ready' AND spent > 0)"
_UNFINISHED = "FROM fanouts f WHERE run = :run AND state <> 'done' AND awaited = 1"


def is_unfinished(tx: Tx, run: str) -> bool:
    return bool(tx.value(f"SELECT 1 {_UNFINISHED} LIMIT 1", run=run))


def blockers(tx: Tx, run: str, seen: set[str] | None = None) -> list[Any] | None:
    """The failed slices and refusals that keep a run from going on. None while any of it can still run."""
    seen = (seen or set()) | {run}
    if tx.value("SELECT 1 FROM slices WHERE state = 'running' AND run || '' = :run", run=run):
        return None
    others: set[str] = set()
    groups: set[str] = set()
    open_ones = tx.all(
        "SELECT DISTINCT grp, halt > 1, unsent, grp IS NOT NULL AND taken < sent,"
        f" CASE WHEN unsent = 1 THEN {outbox.HELD_BY} IS NOT NULL END,"
        f" CASE WHEN unsent = 1 THEN {outbox.WAITS_FOR} END {_UNFINISHED} AND state = 'open'",
        run=run,
    )
    found: list[Any] = []
    for group, cancelling, unsent, unread, refused, earlier in open_ones:
        if cancelling or (unsent and not earlier and not refused):
            return None
        if unread and (unreadable := [each for each in refusals.reads(tx, [group]) if each.topic == group]):
            found += unreadable
        elif unread:  # on its way, unless a held partition keeps the intake from reading that far
            held = tx.all(
                "SELECT * FROM slices WHERE state = 'failed' AND grp = :grp AND sharing > 0", grp=group
            )
            if not held or not cursors.crowded(tx, group, group, runners_idle=True):
                return None
            found += held
        others.update(filter(None, [earlier]))
        groups.update(filter(None, [group]))
    heads = tx.all(
        f"""SELECT s.*, {PAST_GATE} AS past_gate FROM slices s WHERE state <> 'behind' AND grp IN :groups
            AND (job_run = :run OR state <> 'dead' AND EXISTS (SELECT 1 FROM slices o
                 WHERE o.grp = s.grp AND o.queue = s.queue AND coalesce(o.run, :run) = :run))""",
        groups=list(groups),
        run=run,
    )
    for head in heads:
        if head.state == "running" or (head.state == "ready" and head.past_gate):
            return None
        if head.state in ("failed", "dead"):
            found.append(head)
        else:
            others.add(head.job_run if head.state == "waiting" else _replaying(tx, head.grp) or run)
    for other in others - seen:
        if (theirs := blockers(tx, other, seen)) is None or not theirs:
            return None
        found += theirs
    found += refusals.holding_run(tx, run, SHOWN)
    return list({row.id: row for row in found}.values())


def _replaying(tx: Tx, group: str) -> str | None:
    sql = "SELECT run FROM gates g JOIN fanouts f ON f.id = g.fanout WHERE g.grp = :grp ORDER BY g.seq"
    run: str | None = tx.value(sql, grp=group)
    return run


def any_failed(tx: Tx) -> bool:
    failed = tx.value("SELECT 1 FROM slices WHERE state IN ('failed', 'dead') LIMIT 1")
    return bool(failed) or refusals.any_stands(tx)


def at_rest(
    tx: Tx, subscriptions: list[tuple[str, str]]
) -> dict[tuple[str, str], tuple[str | None, set[int], dict[int, int]]] | None:
    """None while the groups can run anything; else each topic's identity, full partitions and cursors.

    A topic that the bus does not let its group read is left out.
    """
    groups = list({group for group, _ in subscriptions})
    if tx.value(
        f"""SELECT EXISTS (SELECT 1 FROM slices s WHERE (state = 'running' OR state = 'ready' AND {PAST_GATE})
                           AND grp || '' IN :groups)
            OR EXISTS (SELECT 1 FROM fanouts f WHERE {outbox.ON_ITS_WAY})
            OR EXISTS (SELECT 1 FROM gates WHERE staging_until IS NOT NULL AND grp IN :groups)""",
        groups=groups,
    ):
        return None
    unreadable = {(each.group, each.topic) for each in refusals.reads(tx, groups)}
    return {
        each: (
            cursors.identity(tx, *each),
            cursors.crowded(tx, *each, runners_idle=True),
            cursors.positions(tx, *each),
        )
        for each in subscriptions
        if each not in unreadable
    }


def profile_of(tx: Tx, config: Config, group: str) -> str:
    if step := config.by_topic.get(group):
        return step.name
    named = "SELECT profile FROM subscriptions WHERE grp = :grp"
    called = "SELECT profile FROM fanouts WHERE state <> 'done' AND grp = :grp"
    return str(tx.value(named, grp=group) or tx.value(called, grp=group) or group)


def _job(tx: Tx, config: Config, row: Any) -> dict[str, Any] | None:
    body = tx.value("SELECT body FROM bodies WHERE id = :id", id=row.id)
    message = next((each for each in decode(body) if each.offset >= row.pos), None) if body else None
    if message is None:  # it has ended since the row was read
        return None
    place = Place.of(row)
    return {
        "id": place.job_id(message),
        "profile": profile_of(tx, config, row.grp),
        "run": place.run_id(message),
        "topic": row.topic,
        "partition": row.part,
        "offset": message.offset,
        "key": None if message.key is None else message.key.decode(errors="backslashreplace"),
        "counter": message.counter or None,
        "total": tx.value("SELECT total FROM fanouts WHERE id = :id", id=message.fanout or ""),
        "token": message.token,
        "attempt": row.attempt + (row.state == "running"),
        "age": max(0.0, tx.now - (row.since or tx.now)),
    }


def _refused_send(tx: Tx, config: Config, refused: RefusedSend) -> Failure:
    unsent = refusals.unsent_records(tx, refused)
    return Failure(
        id=refused.id,
        profile=profile_of(tx, config, refused.owner) if refused.owner else "",
        run=refused.run,
        topic=refused.topic,
        partition=None,
        offset=None,
        key=None if refused.key is None else refused.key.decode(errors="backslashreplace"),
        counter=refused.counter or refused.sent + 1,
        total=refused.total,
        attempt=refused.attempt,
        age=max(0.0, tx.now - refused.happened),
        state="held",
        error=refused.error,
        traceback=None,
        behind=unsent - 1 + refusals.records_behind(tx, refused),
        command=shlex.join(["tokenbus", "retry", refused.run]),
        refused="send",
        span=refusals.records_to_skip(tx, refused),
    )


def _refused_read(tx: Tx, config: Config, refused: RefusedRead) -> Failure:
    profile = profile_of(tx, config, refused.group)
    return Failure(
        id=derive_id(refused.id),
        profile=profile,
        run=None,
        topic=refused.topic,
        partition=None,
        offset=None,
        key=None,
        counter=None,
        total=None,
        attempt=1,
        age=max(0.0, tx.now - refused.happened),
        state="held",
        error=refused.error,
        traceback=None,
        behind=0,
        command=shlex.join(["tokenbus", "work", profile.partition(".")[0]]),
        refused="read",
        span=0,
    )


def failure(tx: Tx, config: Config, row: Any) -> Failure | None:
    """The report on a failed slice or a refusal. None if it has ended since it was read."""
    if isinstance(row, RefusedSend):
        return _refused_send(tx, config, row)
    if isinstance(row, RefusedRead):
        return _refused_read(tx, config, row)
    last = tx.one(
        "SELECT error, traceback FROM failures WHERE job = :job ORDER BY attempt DESC LIMIT 1",
        job=row.job or "",
    )
    if not last or not (job := _job(tx, config, row)):
        return None
    queued = tx.value(
        "SELECT sum(size) FROM slices WHERE grp = :grp AND queue = :queue", grp=row.grp, queue=row.queue
    )
    which = [job["run"]]
    if job["run"].startswith(LONE_RUN):
        typable = job["key"] and job["key"].isprintable() and job["key"].encode() == row.job_key
        which = ["--profile", job["profile"], *([f"--key={job['key']}"] if typable else [])]
    return Failure(
        **job,
        state="held" if row.state == "failed" else "dead" if row.state == "dead" else "retrying",
        error=last.error,
        traceback=last.traceback,
        behind=max(0, int(queued or 0) - row.span),
        command=shlex.join(["tokenbus", "retry", *which]),
        span=row.span,
    )


def _failures(tx: Tx, config: Config, rows: list[Any]) -> list[Failure]:
    return [each for row in rows[:SHOWN] if (each := failure(tx, config, row))]


def refused_fanouts(tx: Tx, config: Config, ids: list[str]) -> list[Failure]:
    """The reports on those of these fan-outs that are still refused."""
    return [_refused_send(tx, config, each) for fanout_id in ids for each in refusals.sends(tx, id=fanout_id)]


def refused_publications(tx: Tx, config: Config) -> tuple[int, list[Failure]]:
    """How many refused fan-outs belong to no profile, and the oldest of them."""
    oldest = refusals.sends(tx, owners=[""], limit=SHOWN)
    return refusals.count_sends(tx, ""), _failures(tx, config, oldest)


def _time(seconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds else None


def run_status(tx: Tx, config: Config, run: str) -> RunStatus | None:
    steps = tx.all(
        """SELECT coalesce(profile, topic) AS name, sum(total) AS total, sum(skipped) AS skipped,
                  sum(CASE WHEN grp IS NOT NULL THEN done WHEN sent < total - skipped THEN sent
                           ELSE total - skipped END) AS done, sum(documents) AS documents,
                  min(created) AS created, max(ended) AS ended, max(halt) AS halt, max(awaited) AS awaited,
                  max(CASE WHEN state <> 'done' THEN awaited ELSE 0 END) AS unfinished
           FROM fanouts WHERE run = :run GROUP BY coalesce(profile, topic) ORDER BY min(seq)""",
        run=run,
    )
    if not steps and not run.startswith(LONE_RUN):
        return None
    failing = list(
        tx.all(f"SELECT * FROM slices WHERE {_FAILING} AND job_run = :run ORDER BY id LIMIT {SHOWN}", run=run)
    )
    state: RunState = "done" if steps else "published"
    refused = refusals.holding_run(tx, run, SHOWN)
    failing += refused
    if any(step.unfinished for step in steps):
        blocking = blockers(tx, run) if any_failed(tx) else None
        state = "held" if blocking else "running"
        shown = {row.id for row in failing}
        failing += [row for row in blocking or () if row.id not in shown]
    elif refused:  # a subscriber's route, which the run does not wait for
        state = "held"
    if any(
        step.halt == Halt.RUN_CANCELLED or (step.halt == Halt.CANCELLED and step.awaited and state == "done")
        for step in steps
    ):
        state = "cancelled"
    notes = tx.all("SELECT kind, body FROM notes WHERE run = :run ORDER BY written LIMIT 200", run=run)
    return RunStatus(
        id=run,
        state=state,
        started=_time(min((step.created for step in steps), default=None)),
        ended=None
        if state in ("running", "held")
        else _time(max((step.ended or 0 for step in steps), default=None)),
        steps=[
            StepProgress(name=s.name, total=int(s.total), done=int(s.done), skipped=int(s.skipped))
            for s in steps
        ],
        documents=int(sum(step.documents for step in steps)),
        failures=_failures(tx, config, failing),
        warnings=[body for kind, body in notes if kind == "warning"],
        summaries=[json.decode(body) for kind, body in notes if kind == "summary"],
    )


def recent_runs(tx: Tx) -> list[str]:
    """The newest runs, after older ones that are unfinished."""
    newest = tx.column(f"SELECT run FROM fanouts WHERE root = 1 ORDER BY seq DESC LIMIT {SHOWN // 2}")
    unfinished = tx.column(f"SELECT DISTINCT run FROM fanouts WHERE state <> 'done' LIMIT {SHOWN}")
    return [*(run for run in unfinished if run not in newest), *dict.fromkeys(reversed(newest))]


def groups(tx: Tx, config: Config) -> dict[str, list[str]]:
    """The topics of each group: those of the project, and any other that the ledger knows."""
    found = {step.topic: step.topics for step in config.steps.values()}
    called = "SELECT DISTINCT grp, grp FROM fanouts WHERE state <> 'done' AND grp IS NOT NULL"
    for group, topic in (
        *tx.all("SELECT grp, topic FROM subscriptions ORDER BY grp, topic"),
        *tx.all(called),
    ):
        if topic not in found.setdefault(group, []):
            found[group].append(topic)
    return found


def lag(
    tx: Tx, step: Step | None, group: str, topics: list[str], bounds: Mapping[str, Mapping[int, Bounds]]
) -> int:
    """The group's unfinished messages: queued in the ledger, or unread on the bus."""
    count = int(tx.value("SELECT sum(size) FROM slices WHERE grp = :grp AND state <> 'dead'", grp=group) or 0)
    for topic in step.topics if step else topics:
        read = cursors.positions(tx, group, topic)
        if read or topic == group or not step or step.start == "earliest":
            count += sum(
                max(0, end - max(start, read.get(part, 0)))
                for part, (start, end) in bounds.get(topic, {}).items()
            )
    return count


def group_status(
    tx: Tx, config: Config, group: str, topics: list[str], bounds: Mapping[str, Mapping[int, Bounds]]
) -> GroupStatus:
    step = config.by_topic.get(group)
    running = tx.all(
        "SELECT * FROM slices WHERE state = 'running' AND grp || '' = :grp ORDER BY since", grp=group
    )
    failing = f"FROM slices WHERE {_FAILING} AND grp || '' = :grp"
    failed = int(tx.value(f"SELECT sum(span) {failing} AND state <> 'ready'", grp=group) or 0)
    unreadable = refusals.reads(tx, [group])
    refused = refusals.sends(tx, owners=[group], limit=SHOWN)
    oldest = tx.all(f"SELECT * {failing} ORDER BY since LIMIT {SHOWN}", grp=group)
    return GroupStatus(
        name=group,
        profile=profile_of(tx, config, group),
        in_project=step is not None,
        topics=topics,
        lag=lag(tx, step, group, topics, bounds),
        workers=workers.per_group(tx)[group],
        running=[JobStatus(**job) for row in running if (job := _job(tx, config, row))],
        failed=failed + len(unreadable) + (refusals.count_sends(tx, group) if refused else 0),
        failures=_failures(tx, config, [*unreadable, *refused, *oldest]),
        replaying=_replaying(tx, group),
    )
