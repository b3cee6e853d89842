"""Reading the logs of attempts: whole, or as they grow."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, select

from tokenbus.backends.ledger import workers
from tokenbus.backends.ledger.partitions import Partition
from tokenbus.backends.ledger.queries import jobs
from tokenbus.backends.ledger.tables import FAILURES, LOGS, WORKERS
from tokenbus.backends.ledger.transaction import P, Row, Tx, among
from tokenbus.contracts.config import Config
from tokenbus.contracts.pages import cursor_of, read_cursor
from tokenbus.contracts.status import AttemptLog, Page, time_of

_PARTS_A_READ = 2000


@dataclass(frozen=True)
class LogFilter:
    run: str
    job: str | None = None
    groups: tuple[str, ...] = ()

    @property
    def values(self) -> dict[str, Any]:
        return asdict(self) | {"groups": list(self.groups)}

    @property
    def conditions(self) -> list[ColumnElement[bool]]:
        given = [(LOGS.c.job == P.job, self.job), (among(LOGS.c.group_name, P.groups), self.groups)]
        return [LOGS.c.run == P.run, *(test for test, value in given if value)]


def page(tx: Tx, config: Config, chosen: LogFilter, limit: int, after: str | None) -> Page[AttemptLog]:
    """List whole logs, in the order in which they began to be stored."""
    statement = select(LOGS).where(*chosen.conditions, LOGS.c.position == 0, LOGS.c.seq > P.after)
    firsts = tx.all(
        statement.order_by(LOGS.c.seq).limit(limit + 1),
        after=read_cursor(after, int) if after else 0,
        **chosen.values,
    )
    found = _whole(tx, config, firsts[:limit])
    if len(firsts) > limit:
        return Page(items=found, next=cursor_of(firsts[limit - 1].seq))
    if chosen.job and not after:
        found = _with_silent_failures(tx, config, chosen, found)
    return Page(items=found)


def of_message(
    tx: Tx, config: Config, partition: Partition, offset: int, chosen: LogFilter
) -> list[AttemptLog]:
    """List the attempts of a message's job, with those of the batches that may have held it."""
    firsts = tx.all(lambda: select(LOGS).where(LOGS.c.job == P.job, LOGS.c.position == 0), job=chosen.job)
    batches = tx.all(
        lambda: (
            select(LOGS)
            .where(LOGS.c.span > 1, LOGS.c.group_name == P.group, LOGS.c.topic == P.topic)
            .where(LOGS.c.partition == P.number, LOGS.c.last_offset >= P.offset, LOGS.c.position == 0)
            .order_by(*LOGS.c["group_name", "topic", "partition", "last_offset"])
            .limit(200)
        ),
        offset=offset,
        **partition._asdict(),
    )
    logs = {row.log: row for row in (*(each for each in batches if each.first_offset <= offset), *firsts)}
    found = _whole(tx, config, sorted(logs.values(), key=lambda row: row.started))
    return _with_silent_failures(tx, config, chosen, found)


def newer(
    tx: Tx, config: Config, chosen: LogFilter, after: int, reached: dict[tuple[str, int], int]
) -> tuple[list[AttemptLog], int]:
    """Give what has been stored since a row, by attempt, and the last row.

    It keeps in `reached` how far each unfinished log has been given.
    """
    statement = select(LOGS).where(*chosen.conditions, LOGS.c.seq > P.after).order_by(LOGS.c.seq)
    rows = tx.all(statement.limit(_PARTS_A_READ), after=after, **chosen.values)
    parts: dict[tuple[str, int], list[Row]] = defaultdict(list)
    for row in rows:
        parts[row.job, row.log].append(row)
    found = _reports(tx, config, [(own, reached.pop(name, 0)) for name, own in parts.items()])
    reached |= {
        name: own[-1].position + len(own[-1].text) for name, own in parts.items() if not own[-1].outcome
    }
    return found, rows[-1].seq if rows else after


def _whole(tx: Tx, config: Config, firsts: Sequence[Row]) -> list[AttemptLog]:
    later: dict[tuple[str, int], list[Row]] = defaultdict(list)
    for row in tx.over(
        lambda: select(LOGS).where(among(LOGS.c.job, P.some), LOGS.c.position > 0).order_by(LOGS.c.position),
        {row.job for row in firsts if not row.outcome},
    ):
        later[row.job, row.log].append(row)
    return _reports(tx, config, [([first, *later[first.job, first.log]], 0) for first in firsts])


def _reports(tx: Tx, config: Config, logs: list[tuple[list[Row], int]]) -> list[AttemptLog]:
    """Report on logs, each given as parts in order and the position from which these are expected."""
    if not logs:
        return []
    alive = set(tx.column(lambda: select(WORKERS.c.id).where(workers.is_alive())))
    failed = tx.over(
        lambda: select(FAILURES).where(among(FAILURES.c.job, P.some)),
        {parts[-1].job for parts, _ in logs if parts[-1].outcome in ("done", "failed", "interrupted")},
    )
    errors = {(row.job, row.attempt): row for row in failed}
    found = []
    for parts, position in logs:
        last = parts[-1]
        failure = errors.get((last.job, last.attempt)) if last.outcome else None
        outcome: Any = last.outcome or ("running" if last.worker in alive else "interrupted")
        found.append(
            AttemptLog(
                **_heading(tx, config, last),
                started=time_of(last.started),
                seconds=last.seconds,
                outcome="failed" if failure else outcome,
                text=_text(parts, position),
                error=failure and failure.error,
                traceback=failure and failure.traceback,
            )
        )
    return found


def _heading(tx: Tx, config: Config, row: Row) -> dict[str, Any]:
    """Say whose attempt a log's or a failure's row is about."""
    own = {name: getattr(row, name) for name in ("run", "job", "attempt", "span")}
    profile = jobs.profile_of(tx, config, row.group_name)
    return own | {"profile": profile, "counter": row.counter or None, "key": jobs.key_text(row.key)}


def _text(parts: Sequence[Row], position: int) -> str:
    pieces = []
    for part in parts:
        if part.position > position:
            pieces.append(f"\n… [{part.position - position:,} characters left out] …\n")
        pieces.append(part.text)
        position = part.position + len(part.text)
    return "".join(pieces)


def _with_silent_failures(
    tx: Tx, config: Config, chosen: LogFilter, found: list[AttemptLog]
) -> list[AttemptLog]:
    """Add a job's failed attempts that have no log, such as those that were killed before they spoke."""
    logged = {each.attempt for each in found if each.job == chosen.job}
    silent = [
        AttemptLog(**_heading(tx, config, row), outcome="failed", error=row.error, traceback=row.traceback)
        for row in jobs.attempts(tx, str(chosen.job))
        if row.attempt not in logged and row.run == chosen.run
        if not chosen.groups or row.group_name in chosen.groups
    ]
    return sorted([*found, *silent], key=lambda each: each.attempt) if silent else found
