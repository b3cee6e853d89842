"""Keeping a runner supplied with permits for the limited profiles whose jobs it holds."""

import math
from collections.abc import Callable

from tokenbus.backends.ledger import Permit, Request
from tokenbus.backends.processes import clock
from tokenbus.consumers.runner.allowance import Allowance
from tokenbus.consumers.runner.scheduler import Scheduler
from tokenbus.contracts.profile import Step

_ASK_AGAIN_SECONDS = 0.05
"""How soon a runner that has some of a profile's `max_running` asks for more."""


class Limiter:
    """`ask` gets a permit from the ledger. `give_up` has the runner give a profile's slices back."""

    def __init__(
        self,
        scheduler: Scheduler,
        ask: Callable[[Request], Permit | None],
        give_up: Callable[[Step], None],
    ) -> None:
        self._scheduler, self._ask, self._give_up = scheduler, ask, give_up
        self._asked_in_vain: dict[str, float] = {}

    def tend(self, now: float) -> float:
        """Ask for what a waiting job lacks. Gives the seconds until one may start, or until to ask again."""
        wait = math.inf
        for group, allowance in self._scheduler.allowances.items():
            if self._scheduler.has_job_to_start(group):
                wait = min(wait, self._supply(allowance, now))
        return wait

    def _supply(self, allowance: Allowance, now: float) -> float:
        step = allowance.step
        if allowance.has_a_place and (wait := allowance.seconds_to_slot(now)) < math.inf:
            return wait
        if not allowance.has_a_place and allowance.in_flight:  # the end of one of them frees a place anyway
            again = self._asked_in_vain.get(step.topic, 0) + _ASK_AGAIN_SECONDS
            if allowance.in_flight >= (step.max_running or 0):
                return math.inf
            if now < again:
                return again - now
        if not (permit := self._ask(allowance.request(self._scheduler.free_places(step)))):
            return math.inf
        allowance.add(permit, clock())
        if allowance.has_a_place and allowance.seconds_to_slot(clock()) < math.inf:
            return 0
        if not allowance.has_a_place and allowance.in_flight:
            self._asked_in_vain[step.topic] = now
        else:
            self._give_up(step)
        return 0

    def places_to_keep(self) -> dict[str, int]:
        """Give back the places that are not in use, and list by group how many are left."""
        kept = {}
        for group, allowance in self._scheduler.allowances.items():
            if allowance.step.max_running:
                kept[group] = allowance.places = allowance.in_flight
        return kept
