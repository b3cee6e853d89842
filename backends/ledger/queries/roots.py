"""What a built-in job asks of the root fan-out that it runs under."""

from collections.abc import Callable
from typing import NamedTuple

from sqlalchemy import select

from tokenbus.backends.ledger import progress, queues
from tokenbus.backends.ledger.tables import FANOUTS, SLICES
from tokenbus.backends.ledger.transaction import P, Tx, among
from tokenbus.contracts.states import FanOutState, Halt


class RootProgress(NamedTuple):
    is_cancelled: bool
    incomplete: set[str]
    """The profiles of which a job under it was skipped or cancelled."""
    results: bytes | None
    """What its earlier finalizers have left, as JSON."""


def root_progress(tx: Tx, root: str) -> RootProgress:
    row = tx.one(
        lambda: select(*FANOUTS.c["profile", "skipped", "halt", "incomplete", "results"]).where(
            FANOUTS.c.id == P.id
        ),
        id=root,
    )
    if not row:
        return RootProgress(False, set(), None)
    return RootProgress(row.halt == Halt.CANCELLED, progress.incomplete_of(row), row.results)


def is_open(tx: Tx, root: str, groups: list[str], would_start: Callable[[str, str], bool]) -> bool:
    """Tell whether a fan-out is unfinished, or a job of these groups may yet start it."""
    if state := tx.value(lambda: select(FANOUTS.c.state).where(FANOUTS.c.id == P.id), id=root):
        return bool(state != FanOutState.DONE)
    rows = tx.all(
        lambda: select(SLICES).where(among(SLICES.c.group_name, P.groups), SLICES.c.state != "behind"),
        groups=groups,
    )
    return any(
        would_start(each.partition.group, each.partition.job_id(message))
        for each in queues.load(tx, rows)
        for message in each.messages
    )
