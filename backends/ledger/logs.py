"""Storing what attempts have printed."""

from collections.abc import Sequence

from msgspec.structs import asdict
from sqlalchemy import delete

from tokenbus.backends.ledger.tables import LOGS
from tokenbus.backends.ledger.transaction import P, Tx
from tokenbus.backends.processes import clock
from tokenbus.contracts import limits
from tokenbus.contracts.logs import LogGap, LogPart

LOCK = "logs"
"""One writer at a time, so that rows commit in their order and `logs --follow` passes over none."""


def append(tx: Tx, worker: str, parts: Sequence[LogPart], gaps: Sequence[LogGap]) -> None:
    """Store parts of logs, each once, and delete what their jobs' limits no longer allow."""
    clock_to_ledger = tx.time() - clock()
    rows = [
        asdict(heading)
        | {"log": part.log, "worker": worker, "started": part.started + clock_to_ledger}
        | {"position": part.position, "text": part.text, "outcome": part.outcome, "seconds": part.seconds}
        for part in parts
        for heading in part.headings
    ]
    tx.upsert(LOGS, rows, on=("job", "log", "position"))
    tx.each(
        lambda: delete(LOGS).where(
            LOGS.c.job == P.job, LOGS.c.log == P.log, LOGS.c.position >= P.start, LOGS.c.position < P.end
        ),
        [
            {"job": heading.job, "log": gap.log, "start": gap.start, "end": gap.end}
            for gap in gaps
            for heading in gap.headings
        ],
    )
    tx.each(
        lambda: delete(LOGS).where(LOGS.c.job == P.job, LOGS.c.attempt <= P.attempt),
        [
            {"job": heading.job, "attempt": heading.attempt - limits.LOGGED_ATTEMPTS}
            for part in parts
            for heading in part.headings
            if part.position == 0 and heading.attempt > limits.LOGGED_ATTEMPTS
        ],
    )
