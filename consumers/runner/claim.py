"""A runner's claim on slices. `Claim` owns the second half of the commit order (`execution.py` the first):

4. Record the outcome, without waiting for the disk. Only then is its place free, and its key goes on.
5. Apply the recorded outcomes in one durable transaction, which also starts their fan-outs.
6. Delete their receipts.
"""

import secrets
from collections.abc import Sequence

from tokenbus.backends.ledger import (
    Applied,
    Claimed,
    Demand,
    Holder,
    Ledger,
    Permit,
    Recorded,
    Request,
    Settlement,
)
from tokenbus.contracts.errors import OutageError
from tokenbus.contracts.outcomes import Outcome

_RECORDED_BYTES = 4 * 1024 * 1024


class Claim:
    """It begins with the first slice, under a new epoch, and ends when the last one is given back."""

    def __init__(self, ledger: Ledger, worker: str, runner: str) -> None:
        self._ledger, self._worker, self._runner = ledger, worker, runner
        self.epoch = 0
        self.applied = 0
        self.outcomes: list[Outcome] = []
        """Those that are not applied yet.

        They are kept, since a crash of the ledger may undo their record.
        """
        self.must_apply = False
        """No job may start until the ledger has applied the outcomes, and told what the runner holds."""
        self._is_unsure = False
        self._recorded_bytes = 0

    def take(self, demands: Sequence[Demand], lease: float) -> Claimed | None:
        """Add slices for the first demand that has any. None if the ledger did not say what it added."""
        holder = Holder(self.epoch or secrets.randbits(52) + 1, self._worker, self._runner, lease)
        try:
            claimed = self._ledger.claim(holder, demands, is_new=not self.epoch)
        except OutageError:  # it may have been committed all the same
            claimed = None
        if claimed is None:
            self.must_apply = self._is_unsure = True
        if claimed is None or claimed.slices:
            self.epoch = holder.epoch
        return claimed

    def permit(self, request: Request) -> Permit | None:
        """Ask for leave to start more jobs of a limited profile. With None, the runner `must_apply`."""
        try:
            permit = self._ledger.permit(self.epoch, request)
        except OutageError:
            permit = None
        self.must_apply |= permit is None
        return permit

    def record(self, outcomes: list[Outcome]) -> None:
        """Append outcomes to the ledger.

        If that fails, or the ledger asks for it, the runner `must_apply`.
        """
        try:
            answer, size = self._ledger.record(self.epoch, outcomes)
        except OutageError:
            self.must_apply = True
            return
        self._recorded_bytes += size
        if answer is not Recorded.GO_ON or self._recorded_bytes > _RECORDED_BYTES:
            self.must_apply = True

    def settlement(self, lease: float) -> Settlement:
        """Begin the description of the next `apply`, which stays the same however often that is tried."""
        holder = Holder(self.epoch, self._worker, self._runner, lease)
        return Settlement(holder, self.applied + 1, self.outcomes, is_unsure=self._is_unsure)

    def apply(self, settlement: Settlement) -> Applied | None:
        """Apply the outcomes. None if the claim has ended before: it is lost, or this is a second try."""
        applied = self._ledger.apply(settlement)
        self.outcomes, self._recorded_bytes = [], 0
        self.must_apply = self._is_unsure = False
        self.applied = settlement.number
        if applied is None or applied.has_ended:
            self.epoch = self.applied = 0
        return applied
