"""What a runner and its supervisor know of each other at every moment, in shared memory."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

# Unlike the monotonic clock, this one goes on while the machine sleeps, as a lease does.
clock = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))

IMPORTING = "TOKENBUS_IMPORTING_HANDLERS"
"""Set in a runner meanwhile, so that a script with no main guard cannot start runners for ever."""
SAFE_SHARE = 0.8
"""A handler is stopped when this share of its lease has passed with no renewal."""


class Slot(ctypes.Structure):
    _fields_ = (
        ("renewed", ctypes.c_double),
        ("stop", ctypes.c_int64),
        ("lease", ctypes.c_double),
        ("epoch", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("position", ctypes.c_int64),
        ("started", ctypes.c_double),
        ("waiting", ctypes.c_int64),
        ("span", ctypes.c_int64),
        ("idle", ctypes.c_int64),
        ("lapsed", ctypes.c_int64),
    )

    # Written by the supervisor.
    renewed: float
    """When the last heartbeat that reached the ledger set out."""
    stop: int
    # Written by the runner.
    lease: float
    """The lease of its claim, from before it asks for one; else 0."""
    epoch: int
    step: int
    position: int
    started: float
    """When the handler started; 0 between jobs."""
    waiting: int
    span: int
    idle: int
    lapsed: int

    def has_lapsed(self, now: float) -> bool:
        lease = self.lease
        return lease > 0 and now > self.renewed + lease * SAFE_SHARE

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Waiting for a lock does not count towards a job's timeout."""
        self.waiting, since = 1, clock()
        try:
            yield
        finally:
            if self.started:
                self.started += clock() - since
            self.waiting = 0
