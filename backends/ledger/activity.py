"""What the web page and the metrics read beyond `status`: throughput, a job's history, each call's state."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import json

from tokenbus.backends.bus import Bounds
from tokenbus.backends.ledger import fanouts, reports, slices
from tokenbus.backends.ledger.connection import Tx
from tokenbus.backends.ledger.fanouts import Halt
from tokenbus.contracts.fanout import FanOut
from tokenbus.contracts.profile import Step

STATES = ("done", "skipped", "cancelled", "failed", "running", "waiting")
CELLS = 200
_SHOWN_AS = {"running": "running", "waiting": "running", "failed": "failed", "dead": "failed"}
"""A job that waits for its synchronous route has begun, so it counts as running."""
_STRIPS = 12
_QUEUED = 50_000
"""The most queued messages to look at. Beyond them, a strip goes by the fan-out's counts."""


class Cell(NamedTuple):
    first: int
    last: int
    counts: dict[str, int]


class Strip(NamedTuple):
    fanout: FanOut
    counts: dict[str, int]
    cells: list[Cell]


class Progress(NamedTuple):
    """A run's calls to one profile, or its events to one topic."""

    name: str
    topic: str
    group: str | None
    called: bool
    """It is a profile, and the run has sent it messages of its own, which a replay does not."""
    counts: Counter[str]


def steps(tx: Tx, run: str) -> list[Progress]:
    done = "CASE WHEN grp IS NULL THEN sent ELSE done END"
    rows = tx.all(
        f"""SELECT coalesce(profile, topic) AS name, topic, grp, sum(total) AS total, sum({done}) AS done,
                   sum(CASE WHEN halt > 1 THEN 0 ELSE skipped END) AS skipped,
                   sum(CASE WHEN halt > 1 THEN total - {done} ELSE 0 END) AS cancelled,
                   max(CASE WHEN role = 'replay' THEN 0 ELSE total END) AS own
            FROM fanouts WHERE run = :run AND topic <> '-' GROUP BY profile, topic, grp ORDER BY min(seq)""",
        run=run,
    )
    active = tx.all(
        """SELECT grp, state, sum(span) FROM slices WHERE state IN ('running', 'waiting', 'failed', 'dead')
           AND coalesce(job_run, run) = :run GROUP BY grp, state""",
        run=run,
    )
    found = []
    for row in rows:
        counts = Counter({name: int(getattr(row, name)) for name in ("done", "skipped", "cancelled")})
        for group, state, jobs in active:
            if group == row.grp:
                counts[_SHOWN_AS[state]] += min(int(jobs), int(row.total) - counts.total())
        counts["waiting"] = int(row.total) - counts.total()
        found.append(Progress(row.name, row.topic, row.grp, bool(row.grp and row.own), +counts))
    return found


def backlog(
    tx: Tx, served: Sequence[Step], bounds: Mapping[str, Mapping[int, Bounds]]
) -> dict[str, Counter[str]]:
    """For each profile: its lag, running jobs, held keys and dead letters."""
    found: dict[str, Counter[str]] = {step.owner: Counter() for step in served}
    owners = {step.topic: step.owner for step in served}
    for step in served:
        found[step.owner]["lag"] += reports.lag(tx, step, step.topic, step.topics, bounds)
    for group, state, count, jobs in tx.all(
        "SELECT grp, state, count(*), sum(span) FROM slices WHERE state IN ('running', 'failed', 'dead')"
        " AND grp || '' IN :groups GROUP BY grp, state",
        groups=list(owners),
    ):
        name = {"running": "running_jobs", "failed": "held_keys", "dead": "dead_letters"}[state]
        found[owners[group]][name] += int(jobs if state == "dead" else count)
    return found


def throughput(tx: Tx, minutes: int) -> list[tuple[int, int]]:
    """The start of each of the last minutes, with the jobs that finished in it."""
    last = int(tx.now // 60)
    done = dict(
        tx.all(
            "SELECT minute, sum(done) FROM ticks WHERE minute > :first GROUP BY minute", first=last - minutes
        )
    )
    return [(minute * 60, int(done.get(minute, 0))) for minute in range(last - minutes + 1, last + 1)]


def done_in_a_day(tx: Tx) -> dict[str, int]:
    sql = "SELECT grp, sum(done) FROM ticks WHERE minute > :first GROUP BY grp"
    return {group: int(done) for group, done in tx.all(sql, first=int(tx.now // 60) - 24 * 60)}


def attempts(tx: Tx, job: str) -> list[Any]:
    """A job's latest failed attempts, newest first."""
    sql = "SELECT attempt, happened, error FROM failures WHERE job = :job ORDER BY attempt DESC LIMIT 10"
    return list(tx.all(sql, job=job))


def variables(tx: Tx, job: str) -> dict[str, Any]:
    """What a failed job was called with. A token list is told by its length."""
    row = tx.one(
        "SELECT pos, body FROM slices s JOIN bodies b ON b.id = s.id"
        " WHERE state IN ('failed', 'dead', 'ready') AND job = :job",
        job=job,
    )
    message = row and next((each for each in slices.decode(row.body) if each.offset >= row.pos), None)
    if not message or not (fanout := fanouts.get(tx, message.fanout)):
        return {}
    found: dict[str, Any] = json.decode(fanout.variables) | fanout.overrides
    found |= {name: f"({listed.count:,} tokens)" for name, listed in fanout.lists.items()}
    own = {fanout.token_variable: message.token, fanout.counter_variable: message.counter}
    return found | {name: value for name, value in own.items() if name}


def strips(tx: Tx, run: str) -> tuple[list[Strip], int]:
    """The run's fan-outs that most need a look, and how many it has in all."""
    theirs = "FROM fanouts f WHERE run = :run AND total > 1 AND role = 'call'"
    failed = "EXISTS (SELECT 1 FROM failures WHERE fanout = f.id)"
    rows = tx.all(
        f"SELECT seq, id, grp, state, halt, total, sent, done, skipped, spec {theirs}"
        f" ORDER BY state <> 'open', NOT {failed}, seq LIMIT {_STRIPS}",
        run=run,
    )
    queues = {
        group: _Queued(tx, group, run) for group in {r.grp for r in rows if r.grp and r.state == "open"}
    }
    found = [_strip(tx, row, queues.get(row.grp)) for row in sorted(rows, key=lambda row: row.seq)]
    return found, int(tx.value(f"SELECT count(*) {theirs}", run=run))


class _Queued:
    """The calls of one run that wait in a group's slices: each one's state by fan-out and counter."""

    def __init__(self, tx: Tx, group: str, run: str) -> None:
        sizes = tx.all(
            "SELECT id, size FROM slices WHERE grp = :grp AND replay = '' AND coalesce(run, :run) = :run"
            " ORDER BY state = 'behind', id LIMIT 5001",
            grp=group,
            run=run,
        )
        ids, seen = [], 0
        for slice_id, size in sizes[:5000]:
            if (seen := seen + size) <= _QUEUED:
                ids.append(slice_id)
        self.complete = len(ids) == len(sizes)
        self.states: dict[str | None, dict[int, str]] = {}
        sql = "SELECT state, pos, span, body FROM slices s JOIN bodies b ON b.id = s.id WHERE s.id IN :ids"
        for row in tx.all(sql, ids=ids):
            head = "dead" if row.state == "dead" else _SHOWN_AS.get(row.state)
            for index, message in enumerate(
                each for each in slices.decode(row.body) if each.offset >= row.pos
            ):
                state = head if head and index < row.span else "waiting"
                self.states.setdefault(message.fanout, {})[message.counter] = state


def _strip(tx: Tx, row: Any, queued: _Queued | None) -> Strip:
    fanout = fanouts.decode(row.spec)
    sql = "SELECT DISTINCT counter FROM failures WHERE fanout = :id AND grp = :grp AND skipped = 1"
    states = dict.fromkeys(tx.column(sql, id=row.id, grp=row.grp or ""), "skipped")
    rest = "waiting"
    if not row.grp:
        reached, rest = [row.sent], "cancelled" if row.halt else rest
    elif row.halt:
        reached, rest = [row.done + len(states)], "skipped" if row.halt == Halt.PASSING else "cancelled"
    elif row.state != "open" or not queued:
        reached = [row.total]
    else:
        states |= queued.states.get(row.id, {})
        reached = _reached(tx, row, fanout, states, queued.complete)
    cells = list(_cells(row.total, reached, states, rest))
    return Strip(fanout, sum((Counter(cell.counts) for cell in cells), Counter()), cells)


def _reached(tx: Tx, row: Any, fanout: FanOut, states: dict[int, str], complete: bool) -> list[int]:
    """For each lane, the counter up to which a call that is not queued has finished."""
    taken = dict(
        tx.all("SELECT lane, counter FROM lanes WHERE fanout = :id AND grp = :grp", id=row.id, grp=row.grp)
    )
    reached = [taken.get(lane, 0) for lane in range(fanout.lanes)]
    if complete:
        return reached
    heads = {
        (counter - 1) % fanout.lanes: counter
        for counter in sorted(states, reverse=True)
        if fanout.ordered and states[counter] not in ("dead", "skipped")
    }
    # The lanes whose next call was not seen share what is left of the fan-out's count.
    finished = row.done + row.skipped - sum((head - 1) // fanout.lanes for head in heads.values())
    share = -(-finished // max(1, fanout.lanes - len(heads)))
    return [heads.get(lane, min(last, share * fanout.lanes)) for lane, last in enumerate(reached)]


def _cells(total: int, reached: list[int], states: dict[int, str], rest: str) -> Iterator[Cell]:
    size, lanes = -(-total // CELLS), len(reached)
    known: dict[int, Counter[str]] = {}
    for counter, state in states.items():
        counts = known.setdefault((counter - 1) // size, Counter())
        counts["failed" if state == "dead" else state] += 1
        counts["done" if counter <= reached[(counter - 1) % lanes] else rest] -= 1
    for index, first in enumerate(range(1, total + 1, size)):
        last = min(first + size - 1, total)
        starts = range(first, min(first + lanes, last + 1))
        done = sum(len(range(start, min(last, reached[(start - 1) % lanes]) + 1, lanes)) for start in starts)
        counts = Counter({"done": done, rest: last - first + 1 - done})
        counts.update(known.get(index, {}))
        yield Cell(first, last, +counts)
