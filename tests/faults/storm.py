"""Runs sites side by side, spreads their faults evenly over their jobs, and checks the outcome."""

import random
import sched
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from tests.faults.faults import Faults, Servers
from tests.faults.site import Site
from tests.faults.workload import Workload

# The bus, the ledger and the database behind job.db. With "apart", each worker acts as a host of its own.
STORES = [
    "embedded-sqlite-sqlite",
    "embedded-postgres-sqlite",
    "kafka-sqlite-postgres",
    "kafka-postgres-postgres-apart",
]


@dataclass
class Plan:
    """The seed fixes the faults, their order and their lengths; the moment within a job is the machine's."""

    faults: dict[str, list[str]]  # for each site's stores
    runs: int  # on each site, at least
    seed: int = 1
    workload: Workload = field(default_factory=Workload)
    lease: float = 2
    freezes: tuple = (0.2, 0.9, 1.3, 2)  # their lengths, in leases
    patience: float = 120  # seconds with the servers up and no job finished, before a site counts as stuck
    sabotage: str = ""  # a function of project/tampering.py


@dataclass
class Outcome:
    violations: list[str]
    faults: Counter
    jobs: int
    attempts: int


class Course:
    """One site's way through its faults."""

    def __init__(self, site, timers):
        self.site, self.names = site, deque(site.plan.faults[site.name])
        self.total, self.dealt = len(self.names), Counter()
        dice = random.Random(f"{site.plan.seed} {site.name}")
        self.faults = Faults(site, dice, lambda seconds, action: timers.enter(seconds, 0, action))
        self.best, self.moved, self.stuck = 0, time.monotonic(), False
        self.stepped = self.moved

    def step(self):
        """Return whether the site is still at work."""
        site, now = self.site, time.monotonic()
        site.tend()
        if self.names and site.progress * site.runs > site.runs - 0.5:
            site.runs += 1  # the work must outlast the faults
        if len(site.history.done) > self.best:
            self.best, self.moved = len(site.history.done), now
        elif site.servers.busy:  # the time for which the harness keeps a server down does not count
            self.moved += now - self.stepped
        elif site.progress < 1 and now - self.moved > site.plan.patience and not self.stuck:
            site.problems.append(f"stuck: no job finished for {site.plan.patience} s after {self.moved:.3f}")
            self.stuck = True
        self.stepped = now
        if self.stuck or site.progress >= 1:
            return False
        due = 0.9 * site.plan.runs * site.plan.workload.size * (self.dealt.total() + 0.5) / self.total
        if self.names and self.best > due:
            if getattr(self.faults, self.names[0])():
                self.dealt[self.names[0]] += 1
                with open(site.folder / "logs/faults.log", "a") as log:
                    print(f"{now:.3f} {time.strftime('%X')} {self.names.popleft()}", file=log)
            else:
                self.names.rotate(-1)
        return True


def storm(plan, folder, report=lambda line: None):
    timers, sites = sched.scheduler(time.monotonic), []
    with Servers() as servers:
        for stores in plan.faults:
            sites.append(Site(stores, folder, servers, plan))
            servers.callback(sites[-1].close)
            if sites[-1].ledger == "postgres":
                sites[-1].history.ledger_crashes = servers.crashes
        courses, next_report = [Course(site, timers) for site in sites], 0
        turns = deque(courses)  # so that no site always wins when both want to restart a server
        while sum(course.step() for course in turns) or servers.busy or not timers.empty():
            turns.rotate()
            timers.run(blocking=False)
            if time.monotonic() > next_report:
                next_report = time.monotonic() + 30
                report(", ".join(f"{c.site.name} {c.site.progress:.0%} ({c.dealt.total()})" for c in courses))
            time.sleep(0.03)
        return Outcome(
            [f"{site.name}: {line}" for site in sites for line in site.finish()],
            sum((course.dealt for course in courses), Counter()),
            sum(len(site.history.done) for site in sites),
            sum(len(site.history.attempts) for site in sites),
        )
