from dataclasses import dataclass

WRITERS = ["write", "branch", "report", "summary", "bulk", "tasks", "threads"]  # those with a transaction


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
    slow: int = 1
    slow_seconds: float = 2.5

    def jobs(self):
        """Profile by profile, the number of jobs in a run."""
        routes = "write", "shared", "branch", "awaited", "slow", "tasks", "threads", "leaky"
        calls = {name: getattr(self, name) for name in routes}
        once = dict.fromkeys(["split", "after", "report", "summary"], 1)
        return calls | once | {"leaf": sum(range(self.branch)), "audit": self.events, "bulk": self.events}

    @property
    def size(self):
        return sum(self.jobs().values())
