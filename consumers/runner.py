"""A runner claims slices and runs their jobs, one at a time."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, TypeVar

from tokenbus.backends.ledger import Tx, claims
from tokenbus.backends.stores import Stores
from tokenbus.consumers.handlers import Handlers
from tokenbus.consumers.slot import Slot, clock
from tokenbus.consumers.transaction import Transaction
from tokenbus.consumers.turn import Turn
from tokenbus.contracts.errors import OutageError
from tokenbus.contracts.fanout import derive_id
from tokenbus.contracts.messages import foothold
from tokenbus.contracts.profile import Step

T = TypeVar("T")
_STRIKES = 5


def session_of(runner: str) -> str:
    return f"tokenbus {derive_id(runner)}"


class Runner:
    """As it stands it serves in its caller's process, with nobody to report to and no lease to lose."""

    signalled = 0.0
    """When its process last got SIGTERM or SIGINT, as the handler's subprocesses may have."""

    def __init__(self, stores: Stores, steps: Sequence[Step], worker: str, name: str, slot: Slot) -> None:
        self.stores, self.worker, self.name, self.slot = stores, worker, name, slot
        self.steps = {step.topic: step for step in steps}
        self.handlers = Handlers(stores.config.root)
        self.unpacked: dict[str, BinaryIO] = {}
        self.paused: set[str] = set()
        """The steps whose last turn ended in an outage."""
        self.shortest_lease = min(step.lease for step in steps)
        self._transactions: dict[str, Transaction] = {}
        self._strikes = ("", 0)
        self._retried: str | None = None
        self._unsure = False
        self._foothold: list[int] = []
        self.coming: claims.Claim | bool | None = None
        """What `claims.claim` gave in the transaction that ended the last turn, if it was asked."""

    @property
    def holds_claim(self) -> bool:
        """Then it owes a turn even after a stop, which gives the claim back."""
        return isinstance(self.coming, claims.Claim)

    def tell(self, news: dict[str, Any]) -> None:
        """Report to the supervisor."""

    def mind_lease(self) -> float:
        """Return, with the time, only while the lease is safe."""
        return clock()

    def may_start(self) -> bool:
        return not self.slot.stop

    def restart(self, claim: claims.Claim) -> None:
        """Give the claim back and make way for a new process, since a `retry` runs the code as it is now."""

    def transaction(self, connection: str) -> Transaction:
        if connection not in self._transactions:
            database = self.stores.database(connection, session_of(self.name))
            self._transactions[connection] = Transaction(database, self.slot.off_the_clock)
        return self._transactions[connection]

    def patiently(self, work: Callable[..., T], *args: Any) -> T:
        """Do it as soon as the ledger is back. The supervisor reports the outage, and minds the lease."""
        while True:
            try:
                return work(*args)
            except OutageError:
                self._unsure = True
                time.sleep(0.1)

    def is_to_blame(self, job: str, outage: OutageError, transaction: Transaction | None) -> bool:
        """A job that meets the same trouble again and again, in a database that is up, is no outage."""
        if not transaction or outage.what != transaction.database.what or outage.is_storage_fault:
            return False
        with suppress(OutageError):
            transaction.database.engine.dispose()
            transaction.database.ping()
            self._strikes = (job, self._strikes[1] + 1 if self._strikes[0] == job else 1)
            return self._strikes[1] >= _STRIKES
        return False

    def claim(self, tx: Tx) -> claims.Claim | bool:
        """Only for a runner that holds no claim, as far as it knows."""
        if self._unsure:  # a claim may have been committed although its answer was lost
            claims.take_back(tx, "runner = :runner", runner=self.name)
        return claims.claim(tx, self.worker, self.name, self.steps)

    def _claim(self) -> claims.Claim | bool:
        found, self.coming = self.coming, None
        if not isinstance(found, claims.Claim):
            with self.stores.ledger.write() as tx:
                found = self.claim(tx)
        self._unsure = False
        return found

    def turn(self) -> bool:
        """Work for a moment. False when there is nothing to do."""
        slot = self.slot
        slot.lease = self.shortest_lease
        try:
            claim = self._claim()
        except OutageError:
            self._unsure, claim, slot.lease = True, True, 0  # nobody would wake it for a claim that it holds
            time.sleep(0.1)
        if isinstance(claim, bool):
            self.coming = claim
        else:
            self._run(claim)
        slot.epoch, slot.lease = 0, self.shortest_lease if self.holds_claim else 0
        if self.coming is False:
            self.unpacked.clear()
        return self.coming is not False

    def _run(self, claim: claims.Claim) -> None:
        slot, step = self.slot, self.steps[claim.place.grp]
        slot.position, slot.span = claim.messages[0].offset, 1  # first, or it would be another claim's
        slot.lease, slot.epoch, slot.step = step.lease, claim.epoch, list(self.steps).index(step.topic)
        if claim.retried != self._retried and claim.retried and self.handlers.changed():
            self.restart(claim)
        self._retried = claim.retried
        self.paused.discard(step.name)
        self._foothold = foothold(claim.messages)
        turn = Turn(self, claim)
        turn.run()
        over = step.name if step.name not in self.paused else None
        send = turn.has_filled_outbox and not self.coming  # else fan-outs gather, and go out together
        self.tell({"tally": vars(turn.tally), "failure": turn.failure, "over": over, "send": send})

    def close(self) -> None:
        for transaction in self._transactions.values():
            transaction.abort()
            transaction.database.engine.dispose()
