"""A `rate_limit`, as the spacing of attempts."""

import re
from typing import NamedTuple

_RATE = re.compile(r"([0-9]{1,9})\s*/\s*([smh])")
_PERIODS = {"s": 1, "m": 60, "h": 3600}
# An attempt starts a little after its slot. So that late and punctual ones together never pass the limit,
# slots are further apart than it asks, by more than an attempt may be late.
_STRETCH, _LATENESS = 1.06, 0.025


class Rate(NamedTuple):
    attempts: int
    period: float

    @classmethod
    def parse(cls, text: str) -> "Rate":
        if not (match := _RATE.fullmatch(text.strip())) or not int(match[1]):
            raise ValueError(
                f'"{text}" is no rate; write a whole number from 1, as in "10/s", "30/m" or "500/h"'
            )
        return cls(int(match[1]), _PERIODS[match[2]])

    @property
    def spacing(self) -> float:
        """The seconds from one slot to the next."""
        return _STRETCH * self.period / self.attempts

    @property
    def tolerance(self) -> float:
        """The seconds after its slot within which an attempt has to start."""
        return _LATENESS * self.period
