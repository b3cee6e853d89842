"""What a runner and its supervisor know of each other at every moment, in shared memory.

It outlives the runner, so the supervisor can read from it which jobs were in flight at a crash.
"""

import ctypes
import math
import mmap
import struct
from collections.abc import Sequence
from typing import NamedTuple

from tokenbus.contracts.outcomes import JobRange
from tokenbus.contracts.profile import Step

SAFE_SHARE = 0.8
"""A handler is stopped when this share of its lease has passed with no renewal."""


class Header(ctypes.Structure):
    """The state of the runner as a whole."""

    _fields_ = (
        ("renewed", ctypes.c_double),
        ("stop", ctypes.c_int64),
        ("lease", ctypes.c_double),
        ("epoch", ctypes.c_int64),
        ("applied", ctypes.c_int64),
        ("memory_limit", ctypes.c_int64),
        ("wants_work", ctypes.c_int64),
        ("is_idle", ctypes.c_int64),
        ("is_exclusive", ctypes.c_int64),
        ("is_paused", ctypes.c_int64),
        ("responded", ctypes.c_double),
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
    applied: int
    """How often it has applied outcomes under this epoch."""
    memory_limit: int
    """The lowest among the profiles of its claim; else 0."""
    wants_work: int
    """It has a free place, and found nothing to claim."""
    is_idle: int
    is_exclusive: int
    """Its job has the process to itself, so no other starts before that one is recorded."""
    is_paused: int
    """It waits for the ledger or a lifespan, which counts toward no job's timeout."""
    responded: float
    """When its event loop was last seen to turn."""
    lapsed: int

    def has_lapsed(self, now: float) -> bool:
        lease = self.lease
        return lease > 0 and now > self.renewed + lease * SAFE_SHARE


class InFlight(NamedTuple):
    """A job or batch that has a place."""

    slice: int
    first: int
    last: int
    step: int
    """Its index among the worker's steps."""
    started: float
    """When its attempt began; 0 once that has ended."""
    deadline: float
    """When its process is killed, unless the attempt has ended."""

    @property
    def jobs(self) -> JobRange:
        return JobRange(self.slice, self.first, self.last)


_PLACE = struct.Struct("qqqqdd")
_FIELDS, _STARTED, _DEADLINE = 6, 4, 5
_PLACES_AT = ctypes.sizeof(Header)


def place_count(steps: Sequence[Step]) -> int:
    """Count the jobs that one process can run at once."""
    return max(1, sum(step.concurrency for step in steps if step.concurrency > 1))


def initial_bytes(steps: Sequence[Step]) -> bytes:
    return bytes(_PLACES_AT) + _PLACE.pack(0, 0, 0, 0, 0, math.inf) * place_count(steps)


class SharedState:
    """The header, and a place for each job that can be in flight."""

    def __init__(self, memory: mmap.mmap | bytearray, size: int) -> None:
        self.header = Header.from_buffer(memory)
        self._places = memoryview(memory)[_PLACES_AT:size]
        self._ids, self._times = self._places.cast("q"), self._places.cast("d")

    def occupy(self, place: int, slice_id: int, first: int, last: int, step: int, started: float) -> None:
        _PLACE.pack_into(self._places, place * _PLACE.size, slice_id, first, last, step, started, math.inf)

    def move(self, place: int, slice_id: int) -> None:
        self._ids[place * _FIELDS] = slice_id

    def set_deadline(self, place: int, deadline: float) -> None:
        self._times[place * _FIELDS + _DEADLINE] = deadline

    def end(self, place: int) -> None:
        """Mark the attempt as ended. It keeps its place until its outcome is recorded."""
        self._times[place * _FIELDS + _DEADLINE] = math.inf
        self._times[place * _FIELDS + _STARTED] = 0

    def vacate(self, place: int) -> None:
        self._ids[place * _FIELDS] = 0

    def next_deadline(self) -> float:
        return min(self._times[_DEADLINE::_FIELDS])

    def in_flight(self) -> list[InFlight]:
        return [InFlight(*place) for place in _PLACE.iter_unpack(bytes(self._places)) if place[0]]
