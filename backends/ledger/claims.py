"""Claims: which slices can run, and a runner's taking them under a lease."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, and_, or_, select, update

from tokenbus.backends.ledger import cancelled, key_barriers, permits
from tokenbus.backends.ledger.barriers import PARKED
from tokenbus.backends.ledger.partitions import Partition
from tokenbus.backends.ledger.queues import Queues
from tokenbus.backends.ledger.slices import Slice
from tokenbus.backends.ledger.tables import CLAIMS, GROUPS, SLICES
from tokenbus.backends.ledger.transaction import P, Row, Tx, among
from tokenbus.contracts.messages import Message
from tokenbus.contracts.states import Sharing, SliceState

_MOST_SLICES = 500


class Holder(NamedTuple):
    """Who holds a claim, and for how many seconds after its worker's last heartbeat."""

    epoch: int
    worker: str
    runner: str
    lease: float


class Demand(NamedTuple):
    """A runner's wish for about this many jobs of a group. With none, it only asks whether there are any."""

    group: str
    jobs: int
    concurrency: int
    batch: int | None
    lease: float
    request: permits.Request | None = None
    """Set for a group with limits."""


class ClaimedSlice:
    """A slice as its runner sees it."""

    def __init__(self, held: Slice, *, is_rearranged: bool = False, is_closed: bool = False) -> None:
        self._slice = held
        self.id: int = held.id
        self.partition: Partition = held.partition
        self.sharing: Sharing = held.sharing
        self.parts = held.split.parts if held.split else ()
        """The last offset of each part of a failed batch, which runs by itself."""
        self.is_rearranged = is_rearranged
        """It has changed by more than the end of jobs that were done."""
        self.is_closed = is_closed
        """None of its jobs may start. The runner has it only for those in flight."""

    @property
    def messages(self) -> list[Message]:
        return self._slice.messages

    def plan_of(self, message: Message) -> bytes | None:
        """Give the stored route plan of a job whose handler has run, and whose routes go on."""
        return self._slice.first_job.plan if message.offset == self._slice.low else None


@dataclass
class Claimed:
    slices: list[ClaimedSlice]
    """All of one group, in the order in which they are to run."""
    ready: set[str]
    """The groups that may have more."""
    code_version: int
    """It changes with each `retry` and `replay`, which is when a runner looks for edited handlers."""
    permit: permits.Permit | None = None
    """For slices of a group with limits."""
    next_slot: float = math.inf
    """The seconds until a group that has work, and waits for its rate limit, can be claimed."""


def runner_lock(runner: str) -> str:
    """Name the lock that keeps a transaction whose answer was lost from committing after the next one."""
    return f"runner {runner}"


def may_run() -> ColumnElement[bool]:
    """Say that a slice is first in its queue, waits only for time, and is held by no barrier or pause."""
    return and_(
        SLICES.c.state == SliceState.READY,
        SLICES.c.group_name == GROUPS.c.name,
        SLICES.c.gate == GROUPS.c.replay,
        SLICES.c.due < PARKED,
        ~GROUPS.c.is_paused,
    )


def is_running() -> ColumnElement[bool]:
    return SLICES.c.epoch.is_not(None)


def _groups_with_work() -> Select[Any]:
    other = SLICES.alias("other")
    beside = select(other).where(
        other.c.epoch.is_not(None), other.c.group_name == GROUPS.c.name, other.c.replay != GROUPS.c.replay
    )
    # A subquery with an order and a limit stops at its first row, where a join might read them all.
    first_due = select(SLICES.c.due).where(may_run()).order_by(SLICES.c.due).limit(1).scalar_subquery()
    return select(
        *GROUPS.c["name", "replay", "code_version", "has_key_barriers"],
        permits.next_slot().label("next_slot"),
    ).where(
        among(GROUPS.c.name, P.groups),
        first_due <= P.now,
        or_(GROUPS.c.replay == "", ~beside.exists()),  # a replay never runs beside the group's other work
        permits.has_a_place(),
    )


def ready_groups(tx: Tx, groups: Sequence[str]) -> list[Row]:
    """Find the groups among these that have a slice to claim now."""
    rows = tx.all(_groups_with_work, groups=list(groups), epoch=0)
    return [row for row in rows if row.next_slot <= tx.now]


def claim(tx: Tx, holder: Holder, demands: Sequence[Demand], *, is_new: bool) -> Claimed | None:
    """Claim the slices that have waited longest, for the first demand that has any.

    None if the claim is lost.
    """
    with_work = tx.all(_groups_with_work, groups=[demand.group for demand in demands], epoch=holder.epoch)
    groups = {row.name: row for row in with_work if row.next_slot <= tx.now}
    later = [row.next_slot - tx.now for row in with_work if row.name not in groups]
    found = Claimed([], set(groups), 0, next_slot=min(later, default=math.inf))
    for demand in demands:
        if demand.group not in found.ready or not demand.jobs:
            continue
        group = groups[demand.group]
        rows, has_more = _longest_waiting(tx, demand, group.replay)
        if not rows:  # other runners are claiming them
            found.ready.remove(demand.group)
            continue
        lease = min(holder.lease, demand.lease)
        if not is_new and not _renew(tx, holder.epoch, lease):
            return None
        if demand.request:
            found.permit = permits.grant_any(tx, holder.epoch, demand.request)
            if not found.permit:  # another runner has just taken what there was
                found.ready.remove(demand.group)
                found.next_slot = min(found.next_slot, demand.request.spacing or math.inf)
                continue
        taken, has_moved_any = _take(tx, holder.epoch, demand, rows, has_key_barriers=group.has_key_barriers)
        if taken and is_new:
            tx.insert(CLAIMS, [holder._replace(lease=lease)._asdict()])
        elif is_new and found.permit:
            permits.release(tx, holder.epoch)
        if not has_more and not has_moved_any:
            found.ready.remove(demand.group)
        found.slices, found.code_version = list(map(ClaimedSlice, taken)), group.code_version
        break
    return found


def _renew(tx: Tx, epoch: int, lease: float) -> bool:
    return bool(
        tx.value(
            lambda: (
                update(CLAIMS)
                .where(CLAIMS.c.epoch == P.epoch)
                .values(lease=P.lease)
                .returning(CLAIMS.c.epoch)
            ),
            epoch=epoch,
            lease=lease,
        )
    )


def _longest_waiting(tx: Tx, demand: Demand, replay: str) -> tuple[list[Row], bool]:
    """Lock enough slices for a demand, and tell whether the group may have more."""

    def longest_waiting() -> Select[tuple[int]]:
        is_due = SLICES.c.state == SliceState.READY, SLICES.c.gate == P.replay, SLICES.c.due <= P.now
        rows = select(SLICES).where(SLICES.c.group_name == P.group, *is_due).order_by(SLICES.c.due)
        return rows.limit(P.most).with_for_update(skip_locked=True)

    found: list[Row] = []
    jobs, most = 0, 1  # the first is often enough, and what is locked in vain is hidden from other runners
    while True:
        rows = tx.all(longest_waiting, group=demand.group, replay=replay, most=len(found) + most)
        seen = {row.id for row in found}
        for row in rows:
            if row.id not in seen and jobs < demand.jobs:
                found.append(row)
                jobs += _jobs_in(row, demand)
        if len(rows) < len(seen) + most:
            return found, len(rows) > len(found)
        if jobs >= demand.jobs or len(found) >= _MOST_SLICES:
            return found, True
        most = min(_MOST_SLICES - len(found), -(-(demand.jobs - jobs) * len(found) // jobs))


def _jobs_in(row: Row, demand: Demand) -> int:
    """Count the jobs or batches of a slice that could use a runner: at once, or else one after another."""
    if demand.concurrency == 1:
        return -(-int(row.size) // (demand.batch or 1))
    return int(row.size) if row.sharing == Sharing.PARTITION and not demand.batch else 1


def _take(
    tx: Tx, epoch: int, demand: Demand, rows: list[Row], *, has_key_barriers: bool
) -> tuple[list[Slice], bool]:
    """Put slices under an epoch. Gives those that are left of them, and whether messages went elsewhere."""
    queues = Queues(tx)
    taken = queues.load(sorted(rows, key=lambda row: row.id))
    size = sum(each.size for each in taken)
    make_runnable(queues, taken, find_busy=not demand.batch)
    if has_key_barriers:
        taken = key_barriers.hold_back(queues, taken)
    taken = [each for each in taken if each.size]
    for each in taken:
        each.move_to(SliceState.RUNNING)
        each.epoch, each.since = epoch, tx.now
        each.concurrency, each.batch = demand.concurrency, demand.batch or 0
    queues.flush()
    return taken, sum(each.size for each in taken) < size


def make_runnable(queues: Queues, coming: list[Slice], *, find_busy: bool) -> None:
    """Rid slices that are about to run of what is cancelled, and of keys that have a queue of their own."""
    for each, offsets in cancelled.messages(queues.tx, coming).items():
        queues.pass_over(each, offsets)
    for each in coming:
        if each.size and each.has_many_keys:
            _hand_over_keys(queues, each, find_busy=find_busy)


def _hand_over_keys(queues: Queues, shared: Slice, *, find_busy: bool) -> None:
    if apart := queues.keys_apart(shared.partition, lambda: shared.messages, find_busy=find_busy):
        queues.hand_over(shared, lambda message: message.key in apart)


def ask_for_fresh_code(tx: Tx) -> None:
    """Have each runner look for edited handlers before its next job."""
    tx.run(lambda: update(GROUPS).values(code_version=GROUPS.c.code_version + 1))
