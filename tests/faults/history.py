"""What the handlers wrote, and what the harness did meanwhile. All times are of the monotonic clock."""

import json
from collections import defaultdict
from dataclasses import dataclass
from sys import intern

CONCURRENT = ("tasks", "threads")


@dataclass(slots=True, eq=False)
class Attempt:
    start: float
    pid: int
    profile: str
    run: int
    lane: int
    position: int
    fact: str | None = None  # the token list and the number of lanes that it came from
    end: float | None = None  # or its last sign of life
    returned: bool = False
    succeeded: bool = False

    @property
    def job(self):
        return self.profile, self.run, self.lane, self.position

    def __str__(self):
        return f"{self.job} in process {self.pid} from {self.start:.3f} to {self.end and round(self.end, 3)}"


class History:
    def __init__(self):
        self.attempts = []
        self.done = set()  # jobs whose handler has returned
        self.complaints = []
        self.current = {}  # by process id and the attempt's number there
        self.freezes = []  # (process id, from, to)
        self.orphans = []  # (process id, when its supervisor was killed)
        self.ledger_crashes = []
        self.rest = b""

    def read(self, data):
        *lines, self.rest = (self.rest + data).split(b"\n")
        for line in lines:
            # A process killed in the middle of its write leaves half a line before the next one.
            while True:
                try:
                    self.add(*json.loads(line))
                    break
                except json.JSONDecodeError:
                    line = line[line.index(b"[", 1) :]

    def add(self, when, pid, kind, *fields):
        if kind == "start":
            attempt = Attempt(when, pid, *(intern(f) if isinstance(f, str) else f for f in fields[1:]))
            self.current[pid, fields[0]] = attempt
            self.attempts.append(attempt)
        elif kind in ("end", "failed"):
            attempt = self.current.pop((pid, fields[0]))
            attempt.end, attempt.returned, attempt.succeeded = when, True, kind == "end"
            if attempt.succeeded:
                self.done.add(attempt.job)
        elif kind == "alive":
            self.current[pid, fields[0]].end = when
        elif kind == "batch":
            self.done.update(map(tuple, fields[0]))
        else:
            self.complaints.append(fields[0])

    def by(self, key):
        groups = defaultdict(list)
        for attempt in sorted(self.attempts, key=lambda attempt: attempt.start):
            groups[key(attempt)].append(attempt)
        return groups

    def thawed(self):
        """For each freeze of a process, the attempts that it was in or was about to begin."""
        processes, found = self.by(lambda attempt: attempt.pid), set()
        for pid, frozen, _ in self.freezes:
            own = (a for a in processes[pid] if abs(a.start - frozen) < 60)  # process ids come round again
            later = [a for a in own if not a.returned or a.end > frozen]
            found.update(later[:1])
            lanes = {attempt.job[:3]: attempt for attempt in reversed(later) if attempt.profile in CONCURRENT}
            found.update(
                attempt
                for attempt in lanes.values()
                if attempt.start < frozen or attempt.profile == "threads"
            )
        return found
