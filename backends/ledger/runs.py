"""Runs: their list, their cancel mark, and the notes that their jobs leave."""

from collections.abc import Iterable

from sqlalchemy import ColumnElement, and_, func, select, update

from tokenbus.backends.ledger.tables import FANOUTS, NOTES, RUNS
from tokenbus.backends.ledger.transaction import P, Tx, among
from tokenbus.contracts.states import FanOutState


def is_awaited() -> ColumnElement[bool]:
    """Say that the run `P.run` still waits for a fan-out."""
    return and_(FANOUTS.c.run == P.run, FANOUTS.c.state != FanOutState.DONE, FANOUTS.c.is_awaited)


def begin(tx: Tx, run: str) -> None:
    """List a run. The same id may be published to several topics."""
    tx.upsert(RUNS, [{"id": run, "created": tx.now, "is_listed": True}], on=("id",), replacing=("is_listed",))


def reopen(tx: Tx, run: str) -> None:
    """Forget the cancel of a run that was only a delayed event, whose id is now published again."""
    tx.run(
        lambda: (
            update(RUNS)
            .where(RUNS.c.id == P.run, RUNS.c.cancelled.is_not(None))
            .where(~select(FANOUTS).where(FANOUTS.c.run == P.run).exists())
            .values(cancelled=None)
        ),
        run=run,
    )


def mark_cancelled(tx: Tx, run: str) -> None:
    row = {"id": run, "created": tx.now, "cancelled": tx.now}
    tx.upsert(RUNS, [row], on=("id",), replacing=("cancelled",))


def cancelled(tx: Tx, runs: Iterable[str]) -> set[str]:
    """Find the cancelled runs among these."""
    rows = tx.over(
        lambda: select(RUNS.c.id).where(among(RUNS.c.id, P.some), RUNS.c.cancelled.is_not(None)), runs
    )
    return {row.id for row in rows}


def note(tx: Tx, run: str, note_id: str, kind: str, body: str) -> None:
    row = {"run": run, "id": note_id, "kind": kind, "body": body, "written": tx.now}
    tx.upsert(NOTES, [row], replacing=("body",))


def notes_under(tx: Tx, run: str, prefix: str) -> dict[str, str]:
    """Give the bodies of a run's notes whose ids begin so, by the rest of their ids, oldest first."""
    rows = tx.all(
        lambda: (
            select(NOTES.c.id, NOTES.c.body)
            .where(NOTES.c.run == P.run, func.substr(NOTES.c.id, 1, func.length(P.prefix)) == P.prefix)
            .order_by(NOTES.c.written)
        ),
        run=run,
        prefix=prefix,
    )
    return {row.id.removeprefix(prefix): row.body for row in rows}
