"""What a runner may still start of a profile with `rate_limit` or `max_running`. It does no I/O."""

import math
from collections import deque

from tokenbus.backends.ledger import Permit, Request
from tokenbus.backends.ledger.permits import AHEAD
from tokenbus.contracts.profile import Step

_LONGEST_LEAD = 2
_CONCURRENT_HORIZON = 0.1
"""How far ahead a runner takes slots, if waiting for them keeps no other job out of its process."""


def lead_after(permit: Permit, now: float, before: float) -> float:
    """Estimate how long the next permit will take to arrive, from one that has just done so."""
    return min(max(now - permit.granted, 0.8 * before), _LONGEST_LEAD)


class Allowance:
    def __init__(self, step: Step) -> None:
        self.step, self._rate = step, step.rate
        self.in_flight = self.places = 0
        self._slots: deque[float] = deque()
        self._wanted = 1
        """How many slots to ask for. It follows what was used, since an unused one is lost to all workers."""
        self._used = self._granted = 0
        self._lead = 0.0
        self.latest_start = math.inf
        """When the slot of the last attempt that was taken is over."""

    def request(self, jobs: int) -> Request:
        """Ask for leave to start about so many more jobs."""
        step, spacing = self.step, self._rate.spacing if self._rate else None
        if self._granted:
            self._wanted = min(2 * self._wanted, 1000) if self._used >= self._granted else max(1, self._used)
        self._used = self._granted = 0
        self.places = self.in_flight  # the ledger may give the others away, whatever it answers
        places = min(step.concurrency, self.in_flight + jobs)
        # A ledger that is far away is asked for more at a time.
        horizon = 4 * self._lead + (AHEAD + 0.005 if step.concurrency == 1 else _CONCURRENT_HORIZON)
        return Request(
            step.topic, step.max_running, places, self.in_flight, spacing, self._wanted, self._lead, horizon
        )

    def add(self, permit: Permit, now: float) -> None:
        self.places, self._lead = permit.places, lead_after(permit, now, self._lead)
        self._slots.extend(permit.slots)
        self._granted = len(permit.slots)

    @property
    def has_a_place(self) -> bool:
        return not self.step.max_running or self.in_flight < self.places

    def seconds_to_slot(self, now: float) -> float:
        """Give the wait for its next slot, which is endless if it has none. Past ones are dropped."""
        if not self._rate:
            return 0
        while self._slots and self._slots[0] + self._rate.tolerance < now:
            self._slots.popleft()
        return max(0, self._slots[0] - now) if self._slots else math.inf

    def take(self, now: float) -> bool:
        """Count an attempt as started, if one may start now."""
        if not self.has_a_place or self.seconds_to_slot(now):
            return False
        if self._rate:
            self.latest_start = self._slots.popleft() + self._rate.tolerance
        self.in_flight, self._used = self.in_flight + 1, self._used + 1
        return True
