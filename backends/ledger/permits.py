"""`rate_limit`, `max_running` and `pause`: whether, when and how many attempts of a group may start."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, delete, func, or_, select, true, update

from tokenbus.backends.ledger import recording
from tokenbus.backends.ledger.tables import CLAIMS, GROUPS, PLACES, SLICES
from tokenbus.backends.ledger.transaction import P, Tx, among
from tokenbus.backends.processes import clock
from tokenbus.contracts.profile import Step

AHEAD = 0.045
"""How long before its next slot a rate-limited group can be claimed. A slower claim delays the slot."""


class Request(NamedTuple):
    """A runner's wish to start attempts of a limited group."""

    group: str
    max_running: int | None
    places: int
    """How many it wants in flight, with those that are."""
    in_flight: int
    spacing: float | None
    slots: int
    lead: float
    """The seconds that an answer takes to reach it. An earlier slot would be over by then."""
    horizon: float
    """It takes no slot that is more seconds beyond that."""


class Permit(NamedTuple):
    group: str
    places: int
    """It replaces the number that the claim had."""
    slots: list[float]
    """When attempts may start, by the runner's `clock`."""
    granted: float


def lock_for(group: str) -> str:
    return f"permits {group}"


def has_a_place() -> ColumnElement[bool]:
    """Say that the claims other than `P.epoch` have left some of a group's `max_running`."""
    is_full = select(func.sum(PLACES.c.taken) >= func.min(PLACES.c.most)).where(
        PLACES.c.group_name == GROUPS.c.name, PLACES.c.epoch != P.epoch
    )
    return or_(~GROUPS.c.has_max_running, func.coalesce(~is_full.scalar_subquery(), true()))


def next_slot() -> ColumnElement[float]:
    """Give the time from which a group's rate limit lets it be claimed."""
    return GROUPS.c.last_slot + GROUPS.c.spacing - GROUPS.c.lead - AHEAD


def configure(tx: Tx, steps: Sequence[Step]) -> None:
    """Take the limits of a starting worker, so that a new rate does not wait for a slot of the old one."""
    tx.update(
        GROUPS.c.name,
        {
            step.topic: {"spacing": step.rate.spacing if step.rate else 0.0}
            | {"has_max_running": bool(step.max_running)}
            for step in sorted(steps, key=lambda step: step.topic)
        },
    )


def grant(tx: Tx, epoch: int, request: Request) -> Permit:
    """Give a claim as much of what it asks for as the limits allow."""
    tx.lock([lock_for(request.group)])
    now, local = tx.time(), clock()
    places, slots = request.places, list[float]()
    if request.max_running:
        places = _take_places(tx, epoch, request, request.max_running)
    if request.spacing and places > request.in_flight:
        slots = _take_slots(tx, request, request.spacing, now + request.lead)
    return Permit(request.group, places, [slot - now + local for slot in slots], local)


def _take_slots(tx: Tx, request: Request, spacing: float, earliest: float) -> list[float]:
    last = tx.value(lambda: select(GROUPS.c.last_slot).where(GROUPS.c.name == P.name), name=request.group)
    first = max(earliest, last + spacing)
    count = min(request.slots, math.floor((earliest + request.horizon - first) / spacing) + 1)
    slots = [first + number * spacing for number in range(count)]
    changes = {"last_slot": slots[-1] if slots else last, "spacing": spacing, "lead": request.lead}
    tx.update(GROUPS.c.name, {request.group: changes})
    return slots


def grant_any(tx: Tx, epoch: int, request: Request) -> Permit | None:
    """Grant to a claim that is about to take slices. None if it could start no attempt of theirs."""
    permit = grant(tx, epoch, request)
    if permit.places > request.in_flight and (permit.slots or not request.spacing):
        return permit
    if request.max_running:
        keep_places(tx, epoch, {request.group: request.in_flight})
    return None


def grant_more(tx: Tx, epoch: int, request: Request) -> Permit | None:
    """Grant to a claim that stands. None if it is lost, or has to apply first."""
    if not tx.value(
        lambda: (
            select(CLAIMS.c.epoch).where(CLAIMS.c.epoch == P.epoch, ~CLAIMS.c.must_apply).with_for_update()
        ),
        epoch=epoch,
    ):
        return None
    return grant(tx, epoch, request)


def _take_places(tx: Tx, epoch: int, request: Request, most: int) -> int:
    group = request.group
    others = tx.value(
        lambda: select(func.sum(PLACES.c.taken)).where(
            PLACES.c.group_name == P.group, PLACES.c.epoch != P.epoch
        ),
        group=group,
        epoch=epoch,
    )
    taken = max(request.in_flight, min(request.places, most - int(others or 0)))
    row = {"group_name": group, "epoch": epoch, "taken": taken, "most": most}
    if taken:
        tx.upsert(PLACES, [row], replacing=("taken", "most"))
    else:
        keep_places(tx, epoch, {group: 0})
    return taken


def keep_places(tx: Tx, epoch: int, counts: dict[str, int]) -> None:
    """Give back all but so many of a claim's places in these groups."""
    rows = [{"epoch": epoch, "group": group, "taken": count} for group, count in counts.items()]
    tx.each(
        lambda: delete(PLACES).where(PLACES.c.group_name == P.group, PLACES.c.epoch == P.epoch),
        [row for row in rows if not row["taken"]],
    )
    tx.each(
        lambda: (
            update(PLACES)
            .where(PLACES.c.group_name == P.group, PLACES.c.epoch == P.epoch)
            .values(taken=P.taken)
        ),
        [row for row in rows if row["taken"]],
    )


def release(tx: Tx, epoch: int) -> None:
    tx.run(lambda: delete(PLACES).where(PLACES.c.epoch == P.epoch), epoch=epoch)


def recall_slices(tx: Tx, groups: Collection[str]) -> None:
    """Have the runners of these groups start no more of their slices' jobs. Only with the whole lock."""
    rows = tx.over(
        lambda: select(SLICES.c.epoch).where(SLICES.c.epoch.is_not(None), among(SLICES.c.group_name, P.some)),
        groups,
    )
    recording.summon(tx, {row.epoch for row in rows})


def paused_among(tx: Tx, groups: Collection[str]) -> list[str]:
    rows = tx.over(
        lambda: select(GROUPS.c.name).where(among(GROUPS.c.name, P.some), GROUPS.c.is_paused), groups
    )
    return [row.name for row in rows]
