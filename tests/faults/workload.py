from dataclasses import dataclass

# Those with a transaction. The second line has the ways by which events reach the profile `collect`.
WRITERS = ["write", "branch", "report", "summary", "bulk", "tasks", "threads"]
WRITERS += ["published", "routed", "delayed", "outboxed"]
MAX_RUNNING = 4  # of the profile `threads`


@dataclass(frozen=True)
class Workload:
    """How many calls of each route, and how many events, one run has."""

    write: int = 700
    shared: int = 500
    branch: int = 8
    awaited: int = 60
    events: int = 600
    tasks: int = 400
    threads: int = 100
    leaky: int = 10
    delayed: int = 20
    outboxed: int = 30
    slow: int = 1
    slow_seconds: float = 2.5

    def jobs(self):
        """Profile by profile, the number of jobs in a run."""
        routes = "write", "shared", "branch", "awaited", "slow", "tasks", "threads", "leaky"
        calls = {name: getattr(self, name) for name in routes}
        once = dict.fromkeys(["split", "after", "report", "summary"], 1)
        collected = {"published": self.tasks, "routed": self.events}
        collected |= {"delayed": self.delayed, "outboxed": self.outboxed}
        return (
            calls
            | once
            | collected
            | {"leaf": sum(range(self.branch)), "audit": self.events, "bulk": self.events}
        )

    @property
    def size(self):
        return sum(self.jobs().values())
