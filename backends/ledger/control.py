"""`retry`, `skip`, `pause` and `resume`. They have the ledger to themselves, for a bounded step at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, and_, or_, select, update

from tokenbus.backends.ledger import claims, failures, fanouts, permits, refusals, subscriptions
from tokenbus.backends.ledger.partitions import Partition
from tokenbus.backends.ledger.queues import Queues
from tokenbus.backends.ledger.slices import Slice
from tokenbus.backends.ledger.tables import FAILURES, FANOUTS, GROUPS, SLICES
from tokenbus.backends.ledger.transaction import P, Row, Tx, among
from tokenbus.contracts.messages import Message
from tokenbus.contracts.profile import Step
from tokenbus.contracts.states import FanOutState, Halt, Sharing, SliceState

_SLICES_A_STEP, _MESSAGES_A_STEP = 1000, 50_000


def has_failed() -> ColumnElement[bool]:
    """Say that a slice's first job has spent its retries."""
    return and_(SLICES.c.spent > 0, SLICES.c.state.in_([SliceState.HELD, SliceState.DEAD]))


def is_failing() -> ColumnElement[bool]:
    """Say that a slice's first job has spent its retries, or waits for the next one."""
    return and_(SLICES.c.spent > 0, SLICES.c.state.in_([SliceState.HELD, SliceState.DEAD, SliceState.READY]))


@dataclass(frozen=True)
class Selection:
    """A run, or a profile's groups with or without a key, or one job."""

    run: str | None = None
    groups: tuple[str, ...] = ()
    key: bytes | None = None
    job: str | None = None

    def _rows(self, tx: Tx, began: float, *conditions: ColumnElement[bool], after: int = 0) -> list[Row]:
        """Read some of the selected slices that were failing when the command began, oldest first."""
        in_lanes = select(FAILURES).join(FANOUTS, FANOUTS.c.id == FAILURES.c.fanout)
        in_lanes = in_lanes.where(FAILURES.c.job == SLICES.c.job, FANOUTS.c.lanes > 1, FANOUTS.c.key == P.key)
        given = [
            (SLICES.c.job_run == P.run, self.run),
            (among(SLICES.c.group_name, P.groups), self.groups or None),
            (SLICES.c.job == P.job, self.job),
            (or_(SLICES.c.job_key == P.key, in_lanes.exists()), self.key),
        ]
        statement = select(SLICES).where(
            is_failing(), SLICES.c.since <= P.began, SLICES.c.id > P.after, *conditions
        )
        statement = statement.where(*(test for test, value in given if value is not None))
        values = {"run": self.run, "groups": list(self.groups), "job": self.job, "key": self.key}
        return tx.all(
            statement.order_by(SLICES.c.id).limit(_SLICES_A_STEP), began=began, after=after, **values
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

    def refused(self, tx: Tx) -> list[refusals.RefusedSend]:
        """List the selected fan-outs that the bus has refused."""
        return refusals.sends(tx, run=self.run, owners=self.groups, key=self.key, id=self.job)


def _within_a_step(rows: list[Row]) -> list[Row]:
    messages = 0
    for count, row in enumerate(rows):
        if messages >= _MESSAGES_A_STEP:
            return rows[:count]
        messages += row.size
    return rows


def retry(tx: Tx, selection: Selection, single_instance: Collection[str]) -> int:
    """Let the selected jobs run again, with their retries renewed. Gives their number."""
    count = 0
    for rows in selection.steps(tx):
        queues = Queues(tx)
        failed = queues.load(rows)
        for each in failed:
            count += each.first_job.span
            failures.renew(queues, each, tx.now)
        _requeue(queues, [each for each in failed if each.state == SliceState.DEAD], single_instance)
        queues.flush()
        claims.ask_for_fresh_code(tx)
    for refused in selection.refused(tx):
        refusals.retry(tx, refused.id)
        count += 1
    return count


def _requeue(queues: Queues, dead: list[Slice], single_instance: Collection[str]) -> None:
    """Queue dead letters behind their keys' newer jobs. Those of one partition share slices."""

    def place(partition: Partition) -> tuple[bytes, Sharing]:
        if partition.group in single_instance:
            return partition.single_queue, Sharing.SINGLE_INSTANCE
        return partition.shared_queue, Sharing.PARTITION

    gathered: dict[Partition, list[Message]] = defaultdict(list)
    for each in dead:
        messages = each.messages
        if each.first_job.plan:  # only a slice's first job can have one
            queues.move(each, messages, *place(each.partition))
        else:
            gathered[each.partition] += messages
            each.remove(messages)
    for partition, messages in gathered.items():
        for in_order in _rising(messages):
            queues.append_all(partition, *place(partition), in_order)


def _rising(messages: list[Message]) -> Iterator[list[Message]]:
    """Sort messages by offset, into as few lists as hold no offset twice. A topic made anew repeats them."""
    while messages:
        firsts = {message.offset: message for message in reversed(messages)}
        yield [firsts[offset] for offset in sorted(firsts)]
        messages = [message for message in messages if firsts[message.offset] is not message]


def skip(tx: Tx, selection: Selection) -> int:
    """Pass over the selected jobs. Gives their number."""
    count = sum(_skip(tx, rows) for rows in selection.steps(tx))
    return count + sum(refusals.skip(tx, each) for each in selection.refused(tx))


def _skip(tx: Tx, rows: list[Row]) -> int:
    queues, count = Queues(tx), 0
    for row in rows:
        if row.waits_for:  # its route has ended, so the calls after the failed one never run
            tx.run(
                lambda: (
                    update(FANOUTS)
                    .where(FANOUTS.c.id == P.id, FANOUTS.c.halt.is_(None))
                    .where(FANOUTS.c.state.in_([FanOutState.UNSENT, FanOutState.SENT]))
                    .values(halt=Halt.SKIPPED)
                ),
                id=row.waits_for,
            )
        if row.fails:
            fanouts.withdraw_answer(tx, row.fails)
    tx.over(
        lambda: update(FAILURES).where(among(FAILURES.c.job, P.some)).values(is_skipped=True),
        (r.job for r in rows),
    )
    for each in queues.load(rows):
        count += queues.pass_over(each, {message.offset for message in each.messages[: each.first_job.span]})
        if each.state != SliceState.DEAD:
            queues.release(each)
    queues.flush()
    for row in rows:
        if calls := failures.failed_calls(tx, row.waits_for):
            _skip(tx, calls)
    tx.flush()
    return count


def set_paused(tx: Tx, steps: Sequence[Step], *, is_paused: bool) -> bool:
    """Pause or resume the steps of a profile. False if they were so already."""
    groups = [step.topic for step in steps]
    was_paused = bool(permits.paused_among(tx, groups))
    subscriptions.add_groups(tx, steps)
    tx.update(GROUPS.c.name, {group: {"is_paused": is_paused} for group in groups})
    if is_paused:
        permits.recall_slices(tx, groups)
    else:
        claims.ask_for_fresh_code(tx)
    return was_paused != is_paused
