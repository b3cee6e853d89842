"""A runner's turn on one claim. This file owns the commit order:

1. Run the handler, unless the job has a receipt.
2. Store its token lists and sheets.
3. Check the lease; commit `job.db` together with the receipt.
4. In one ledger transaction, and only while the claim is ours: start its fan-outs and move past the job.
"""

import errno
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec import msgpack
from sqlalchemy.exc import IntegrityError

from tokenbus.backends import tracing
from tokenbus.backends.ledger import Tx, claims, fanouts, files, outcomes
from tokenbus.backends.ledger.claims import Claim
from tokenbus.backends.ledger.outcomes import Failed
from tokenbus.backends.ledger.slices import Slice
from tokenbus.consumers.context import Attempt, Context
from tokenbus.consumers.handlers import describe
from tokenbus.consumers.job import Job
from tokenbus.consumers.payload import Payload
from tokenbus.consumers.slot import clock
from tokenbus.contracts import variables
from tokenbus.contracts.errors import OutageError
from tokenbus.contracts.fanout import Answer, FanOut, Plan
from tokenbus.contracts.messages import Message
from tokenbus.producers.plan import cannot_succeed, follow
from tokenbus.producers.routes import Preparation

if TYPE_CHECKING:
    from tokenbus.consumers.runner import Runner

SECONDS = 0.25
"""After this long a runner gives its slice back, so that keys take turns and counts stay fresh."""
_SLOW_JOB = 0.002
_OUTAGE_PAUSE = 0.5
_GROUP_SECONDS = 0.01
_RECEIPTS_AT_ONCE = 250

Plans = dict[int, Plan]
"""By the offset of their job."""
_decode_plan = msgpack.Decoder(Plan).decode


class _Ended(Exception):
    """The claim has been given back, or is lost."""


@dataclass
class Tally:
    profile: str
    done: int = 0
    failed: int = 0
    seconds: list[float] = field(default_factory=list)
    """The duration of each call of the handler."""


class Turn:
    def __init__(self, runner: "Runner", claim: Claim) -> None:
        self._runner, self._claim, self._slot, self._ledger = runner, claim, runner.slot, runner.stores.ledger
        self._step = step = runner.steps[claim.place.grp]
        self._context = Context(runner.stores, step, claim.place, None, runner.unpacked)
        self._receipts: dict[str, bytes | None] = {}
        self._recorded: list[str] = []
        """Jobs with a receipt that the ledger has been told of."""
        self._durable = 0
        """How many of those it has on disk."""
        self._position = claim.messages[0].offset
        self.tally = Tally(step.owner)
        self.failure: outcomes.Told | None = None
        self.has_filled_outbox = False

    def run(self) -> None:
        try:
            self._run_jobs()
        except _Ended:
            if self._context.transaction:
                self._context.transaction.forget(self._recorded[: self._durable])
        finally:
            self._context.end_jobs()

    def _run_jobs(self) -> None:
        claim, step, slot, context, tally = self._claim, self._step, self._slot, self._context, self.tally
        messages, size = claim.messages, step.batch or 1
        context.attempt = claim.attempt + 1
        began, index, looked, advanced = clock(), 0, 0, 0.0
        while index < len(messages) and not slot.stop:
            if index + size > looked and looked < len(messages):
                looked = index + max(size, _RECEIPTS_AT_ONCE) if step.transaction else len(messages)
                handler = self._guarded(
                    self._open, messages[index : index + size], messages[index:looked], started=False
                )
            group = messages[index : index + size]
            if unreadable := [message for message in group if message.problem]:
                group = group[: max(1, group.index(unreadable[0]))]
                if group[0].problem:
                    self._fail(Failed(group[0].problem))
            if index == 0 and claim.plan:
                group = group[:1]
                plans = {group[0].offset: _decode_plan(claim.plan)}
            else:
                plans = self._guarded(self._execute, group, handler)
            index += len(group)
            position = messages[index].offset if index < len(messages) else group[-1].offset + 1
            if plans:
                stop = self._write(self._conclude, group, plans, position)
                if stop is not None and index < len(messages):
                    self._runner.tell({"poke": True})
            elif context.transaction and clock() < advanced + _GROUP_SECONDS:
                stop = 0  # its receipt keeps it from running again, so the ledger can hear of it later
            else:
                stop = self._runner.patiently(self._ledger.advance, claim.epoch, position)
                advanced = clock()
            if stop is None:
                raise _Ended
            self._position = position
            tally.done += len(group)
            if tally.seconds or plans:  # until then, receipts have passed over jobs that a crash left
                context.attempt = 1
            if context.transaction:
                self._recorded += map(claim.place.job_id, group)
                self._durable = len(self._recorded) if plans else self._durable
            if self._runner.coming is not None:
                raise _Ended
            if stop or clock() - began > SECONDS:
                break
        slow = not step.batch and clock() - began > index * _SLOW_JOB + SECONDS / 2
        self._end(claims.release, slow=slow)

    def _open(self, _: Sequence[Message], coming: Sequence[Message]) -> Callable[[Any], Any]:
        if self._step.transaction:
            transaction = self._context.transaction = self._runner.transaction(self._step.transaction)
            self._receipts = transaction.receipts([*map(self._claim.place.job_id, coming)])
        return tracing.job_span(self._runner.stores.config, self._step, self._runner.handlers.get(self._step))

    def _guarded(
        self, work: Callable[..., Any], group: Sequence[Message], *args: Any, started: bool = True
    ) -> Any:
        """Whatever goes wrong in here is the job's failure, or an outage that it waits out."""
        try:
            return work(group, *args)
        except _Ended:
            raise
        except BaseException as error:
            interrupted, self._slot.started = 0 < self._slot.started < self._runner.signalled, 0
            outage = self._outage(error)
            if self._context.transaction:
                self._context.transaction.abort()
            if interrupted:
                self._end(claims.release, started=True)
            if outage and not (
                started
                and self._runner.is_to_blame(
                    self._claim.place.job_id(group[0]), outage, self._context.transaction
                )
            ):
                self._runner.tell({"outage": [self._step.name, outage.what, outage.cause]})
                self._runner.paused.add(self._step.name)
                self._end(claims.release, pause=_OUTAGE_PAUSE, started=started)
            failed = describe(error, self._step)
        failed.span = len(group)
        return self._fail(failed)

    def _outage(self, error: BaseException) -> OutageError | None:
        causes = [error]
        while len(causes) < 20 and (cause := causes[-1].__cause__ or causes[-1].__context__):
            causes.append(cause)
        if outage := next((each for each in causes if isinstance(each, OutageError)), None):
            return outage
        has_sheets = any(view.sheets for view in self._context.views.values())
        if has_sheets and isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return OutageError(f"the disk of {self._runner.stores.config.home}", str(error.strerror))
        transaction = self._context.transaction
        return transaction.outage(causes, trusted=bool(self._step.mongo_import)) if transaction else None

    def _execute(self, group: list[Message], handler: Callable[[Any], Any]) -> Plans:
        context, slot, step = self._context, self._slot, self._step
        plans: Plans = {}
        slot.position, slot.span = group[0].offset, len(group)
        if self._receipts:
            found = {
                m.offset: self._receipts[job]
                for m in group
                if (job := context.place.job_id(m)) in self._receipts
            }
            plans = {offset: _decode_plan(plan) for offset, plan in found.items() if plan}
            if not (group := [message for message in group if message.offset not in found]):
                return plans
        attempt = Attempt()
        jobs = list(map(Job, group, repeat(context), repeat(attempt)))
        started = slot.started = self._runner.mind_lease()
        try:
            handler(jobs.copy() if step.batch else jobs[0])
            if step.routes or (step.mongo_import and jobs[0].step.closes):
                plans |= {
                    each.offset: self._prepare(each, job) for each, job in zip(group, jobs, strict=True)
                }
        finally:
            attempt.ended = True
        slot.started = 0
        self.tally.seconds.append(clock() - started)
        if context.views:
            context.end_jobs()
        if context.transaction:
            self._commit(group, plans)
        return plans

    def _prepare(self, message: Message, job: Job) -> Plan:
        context, view = self._context, job.step
        plan = Plan()
        if view.routes and not (context.replay and not context.replay.routes and not _is_plan(self._step)):
            received = Payload(message, context)
            plan = Preparation(
                context.stores, self._step, view.origin, received, job.vars, view.finished_sheets()
            ).plan()
        if view.closes:
            own = {name: value for name, value in job.vars.items() if not name.startswith(variables.PREFIX)}
            plan.results = variables.pack(variables.handed_on(own))
        return plan

    def _commit(self, group: list[Message], plans: Plans) -> None:
        transaction, place = self._context.transaction, self._claim.place
        assert transaction
        fresh = [plans[message.offset] for message in group if message.offset in plans]
        if any(map(cannot_succeed, fresh)):  # a retry has to run the handler again, so nothing of it may stay
            transaction.abort()
            for plan in fresh:
                plan.void = True
            return
        receipts = [
            (place.job_id(m), msgpack.encode(plans[m.offset]) if m.offset in plans else None) for m in group
        ]
        self._runner.mind_lease()
        try:
            transaction.commit(receipts)
        except IntegrityError:
            transaction.abort()
            if not transaction.receipts([job for job, _ in receipts]):
                raise
            self._end(claims.release)  # an earlier attempt committed at the last moment

    def _conclude(self, tx: Tx, group: list[Message], plans: Plans, position: int) -> int | None:
        """Gives the slice's stop flag, or None when the claim has ended."""
        if not (piece := self._held(tx)):
            return None
        if not piece.messages or piece.messages[0].offset >= position:  # a commit whose answer was lost
            return 1
        place, overtaken = self._claim.place, set[int]()
        for message in group:
            if not (plan := plans.get(message.offset)):
                continue
            cancelled = fanouts.is_cancelled(tx, place.run_id(message), place.replay or message.fanout)
            if cancelled:
                overtaken.add(message.offset)

            def send(fanout: FanOut, cancelled: bool = cancelled) -> Answer | None:
                fanouts.start(tx, fanout, cancelled=cancelled)
                return fanouts.answer(tx, fanout) if fanout.waited_for and not cancelled else Answer()

            verdict = follow(plan, send)
            if verdict.error and not cancelled:
                keep = msgpack.encode(plan) if verdict.waits_for else None
                piece.job |= {"plan": keep, "waits_for": verdict.waits_for}
                self._record_failure(piece, Failed(verdict.error, span=len(group)))
                return None
            if verdict.waits_for and not cancelled:
                outcomes.wait(piece, msgpack.encode(plan), verdict.waits_for)
                return None
            if plan.results and (source := fanouts.get(tx, message.fanout)) and source.closes:
                fanouts.add_results(tx, source.closes, plan.results)
        for message in group:
            files.release(tx, place.job_id(message))
        if any(plan.void for plan in plans.values()):  # rolled back for a job that is cancelled by now
            piece.pass_over(lambda message: message.offset in overtaken)
            claims.release(piece, started=True)
            return None
        piece.settle(position)
        piece.save()
        if piece.row.stop:
            fanouts.end_cancelled(tx)
        if not piece.messages:
            self._claim_next(tx)
        return int(piece.row.stop)

    def _fail(self, failed: Failed) -> NoReturn:
        self._end(self._record_failure, failed)

    def _record_failure(self, piece: Slice, failed: Failed) -> None:
        self.failure = outcomes.fail(piece, self._runner.stores.config, self._step, failed)
        self.tally.failed = 1

    def _write(self, work: Callable[..., Any], *args: Any, **options: Any) -> Any:
        def attempt() -> Any:
            self._runner.coming = None
            with self._ledger.write() as tx:
                result = work(tx, *args, **options)
            self.has_filled_outbox |= tx.has_filled_outbox
            return result

        return self._runner.patiently(attempt)

    def _claim_next(self, tx: Tx) -> None:
        """It saves a commit. But deleting receipts, which comes first, can take any time."""
        if not self._step.transaction and self._runner.may_start():
            self._runner.coming = self._runner.claim(tx)

    def _end(self, work: Callable[..., Any], *args: Any, **options: Any) -> NoReturn:
        def last(tx: Tx) -> None:
            if piece := self._held(tx):
                work(piece, *args, **options)
            self._claim_next(tx)

        self._write(last)
        raise _Ended

    def _held(self, tx: Tx) -> Slice | None:
        """The slice at the position that this runner knows, whose record a ledger crash may have undone."""
        piece = claims.held(tx, self._claim.epoch, self._claim.messages)
        if piece:
            piece.settle(self._position)
            self._durable = len(self._recorded)
        return piece


def _is_plan(step: Any) -> bool:
    """An import's way to its own loads is no route of the user's."""
    return bool(step.mongo_import and step.name == step.owner)
