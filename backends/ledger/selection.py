"""Which failed jobs a command is about. `failures` lists the very ones that `retry` and `skip` change."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from sqlalchemy import ColumnElement, FromClause, and_, func, or_, select

from tokenbus.backends.ledger import refusals
from tokenbus.backends.ledger.refusals import RefusedRead, RefusedSend
from tokenbus.backends.ledger.tables import FAILURES, FANOUTS, SLICES
from tokenbus.backends.ledger.transaction import P, Row, Tx, among, contains
from tokenbus.contracts.causes import cause_of
from tokenbus.contracts.states import SliceState
from tokenbus.contracts.status import FailureState

SHOWN_STATES: dict[SliceState, FailureState] = {
    SliceState.HELD: "held",
    SliceState.DEAD: "dead",
    SliceState.READY: "retrying",
}
_SLICES_A_STEP, _MESSAGES_A_STEP = 1000, 50_000


def has_failed() -> ColumnElement[bool]:
    """Say that a slice's first job has spent its retries."""
    return and_(SLICES.c.spent > 0, SLICES.c.state.in_([SliceState.HELD, SliceState.DEAD]))


def is_failing() -> ColumnElement[bool]:
    """Say that a slice's first job has spent its retries, or waits for the next one."""
    return and_(SLICES.c.spent > 0, SLICES.c.state.in_(list(SHOWN_STATES)))


def is_last_attempt() -> ColumnElement[bool]:
    """Say that a failure is the latest of its job."""
    later = FAILURES.alias("later")
    return (
        ~select(later.c.job)
        .where(later.c.job == FAILURES.c.job, later.c.attempt > FAILURES.c.attempt)
        .exists()
    )


def slices_with_failures() -> FromClause:
    """Join each slice to the latest failure of its first job, if that is known."""
    return SLICES.outerjoin(FAILURES, and_(FAILURES.c.job == SLICES.c.job, is_last_attempt()))


@dataclass(frozen=True)
class Selection:
    """The failures that match all that is given. Times are those of the last failed attempt."""

    run: str | None = None
    groups: tuple[str, ...] = ()
    key: bytes | None = None
    job: str | None = None
    state: str | None = None
    start: float | None = None
    end: float | None = None
    error: str | None = None
    """Text that the error contains."""
    cause: str | None = None
    fanout: str | None = None
    """With the next two: the calls of a fan-out from one counter to another."""
    first: int = 0
    last: int = 0

    @property
    def values(self) -> dict[str, Any]:
        """The parameters of its conditions."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        stem = self.key or b""  # the keys of its lanes go on with "/", which "0" follows
        return own | {"groups": list(self.groups), "lanes_from": stem + b"/", "lanes_to": stem + b"0"}

    def _conditions(self, *, of_slices: bool) -> list[ColumnElement[bool]]:
        own = ("job_run", "group_name", "job", "job_key", "since")
        past = ("run", "group_name", "job", "key", "happened")
        run, group, job, key, time = SLICES.c[own] if of_slices else FAILURES.c[past]
        in_lanes = select(FANOUTS.c.id).where(
            FANOUTS.c.id == FAILURES.c.fanout, FANOUTS.c.lanes > 1, FANOUTS.c.key == P.key
        )
        given = [
            (run == P.run, self.run),
            (among(group, P.groups), self.groups or None),
            (job == P.job, self.job),
            (or_(key == P.key, and_(key.between(P.lanes_from, P.lanes_to), in_lanes.exists())), self.key),
            (time >= P.start, self.start),
            (time <= P.end, self.end),
            (contains(FAILURES.c.error, P.error), self.error),
            (func.coalesce(FAILURES.c.cause, "") == P.cause, self.cause),
            (and_(FAILURES.c.fanout == P.fanout, FAILURES.c.counter.between(P.first, P.last)), self.fanout),
        ]
        return [test for test, value in given if value is not None]

    def of_slices(self) -> ColumnElement[bool]:
        """Say that a row of `slices_with_failures` is selected."""
        states = [state for state, shown in SHOWN_STATES.items() if self.state in (None, shown)]
        return and_(SLICES.c.spent > 0, SLICES.c.state.in_(states), *self._conditions(of_slices=True))

    def of_skipped(self) -> ColumnElement[bool]:
        """Say that a failure is the last of a selected job that was skipped."""
        return and_(FAILURES.c.is_skipped, is_last_attempt(), *self._conditions(of_slices=False))

    def _rows(self, tx: Tx, began: float, *conditions: ColumnElement[bool], after: int = 0) -> list[Row]:
        """Read some of the selected slices that were failing when the command began, oldest first."""
        statement = (
            select(SLICES)
            .select_from(slices_with_failures())
            .where(self.of_slices(), SLICES.c.since <= P.began, SLICES.c.id > P.after, *conditions)
        )
        return tx.all(
            statement.order_by(SLICES.c.id).limit(_SLICES_A_STEP), began=began, after=after, **self.values
        )

    def steps(self, tx: Tx) -> Iterator[list[Row]]:
        """Give the selected slices in groups.

        The ledger is let go between them, when it has been long enough.
        """
        began, is_caller = tx.now, SLICES.c.waits_for.is_not(None)
        # Callers come first, from the outermost on, since each takes its failed calls with it.
        for condition in (and_(is_caller, SLICES.c.fails.is_(None)), is_caller):
            while rows := self._rows(tx, began, condition):
                for row in rows[:50]:
                    if still := self._rows(tx, began, SLICES.c.id == row.id):
                        yield still
                tx.next_step()
        after = 0
        while rows := _within_a_step(self._rows(tx, began, after=after)):
            yield rows
            after = rows[-1].id
            tx.next_step()

    def refused(self, tx: Tx) -> list[RefusedSend]:
        """List the selected fan-outs that the bus has refused."""
        found = refusals.sends(tx, run=self.run, owners=self.groups, key=self.key, id=self.job)
        return [each for each in found if self._selects(each)]

    def unreadable(self, tx: Tx) -> list[RefusedRead]:
        """List the selected subscriptions that the bus has refused."""
        if self.run or self.job or self.key is not None:
            return []
        return [each for each in refusals.reads(tx, self.groups or None) if self._selects(each)]

    def _selects(self, refusal: RefusedSend | RefusedRead) -> bool:
        return (
            self.state in (None, "held")
            and self.fanout is None
            and (self.start is None or refusal.happened >= self.start)
            and (self.end is None or refusal.happened <= self.end)
            and (self.error or "").lower() in refusal.error.lower()
            and self.cause in (None, cause_of(refusal.error))
        )


def _within_a_step(rows: list[Row]) -> list[Row]:
    messages = 0
    for count, row in enumerate(rows):
        if messages >= _MESSAGES_A_STEP:
            return rows[:count]
        messages += row.size
    return rows
