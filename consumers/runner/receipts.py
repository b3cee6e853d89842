"""Which jobs of a slice have committed `job.db` before, and so must not run again."""

import threading
from bisect import bisect_right
from operator import attrgetter

from tokenbus.consumers.runner.job_database import JobDatabase
from tokenbus.consumers.runner.scheduler import HeldSlice
from tokenbus.contracts.messages import Message

_AHEAD = 250
"""How many later jobs are looked up together with the one that is about to run."""


class Receipts:
    def __init__(self, database: JobDatabase, held: HeldSlice) -> None:
        self._database, self._held = database, held
        self._lock = threading.Lock()
        self._covered = -1
        """All jobs up to this offset have been looked up."""
        self._found: dict[int, bytes | None] = {}

    def covers(self, messages: list[Message]) -> bool:
        return messages[-1].offset <= self._covered

    def look_up(self, messages: list[Message]) -> None:
        with self._lock:
            if self.covers(messages):  # by another thread, meanwhile
                return
            claimed, offset = self._held.claimed, attrgetter("offset")
            start = bisect_right(claimed.messages, self._covered, key=offset)
            end = bisect_right(claimed.messages, messages[-1].offset, key=offset) + _AHEAD
            # The job itself may have left the slice for a queue of its own since it began.
            asked = {claimed.partition.job_id(m): m.offset for m in (*claimed.messages[start:end], *messages)}
            self._found |= {asked[job]: plan for job, plan in self._database.receipts(list(asked)).items()}
            self._covered = max(asked.values())

    def among(self, messages: list[Message]) -> dict[int, bytes | None]:
        """Give the route plan, by offset, of each of these jobs that has a receipt."""
        found = self._found
        return {m.offset: found[m.offset] for m in messages if m.offset in found} if found else {}
