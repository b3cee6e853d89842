"""How an attempt ended, as a runner records it in the ledger (MessagePack arrays).

An outcome holds all that is needed to apply it, so a worker with another project file can do that.
"""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tokenbus.contracts.config import Config
from tokenbus.contracts.fanout import Plan, Target
from tokenbus.contracts.profile import Step

_LONGEST_RETRY_DELAY = 86_400


class JobRange(NamedTuple):
    """One job, or the jobs of one batch: those of a slice from one offset to another."""

    slice: int
    first: int
    last: int


class FailurePolicy(Struct, array_like=True):
    """What a profile's settings say about a job that fails."""

    step: str
    profile: str
    retries: int
    retry_delay: float
    continues: bool
    """Whether the job becomes a dead letter once its retries are spent, or else holds its key."""
    is_batch: bool
    alert: Target | None

    @classmethod
    def of(cls, config: Config, step: Step) -> "FailurePolicy":
        alert = Target.of(config.step(step.alert)) if step.alert else None
        continues = step.on_failure == "continue"
        return cls(step.name, step.owner, step.retries, step.retry_delay, continues, bool(step.batch), alert)

    def without_retries(self) -> "FailurePolicy":
        return replace(self, retries=0)

    def delay(self, failures: int) -> float:
        """Give the seconds to wait after this many failures in a row."""
        return float(min(self.retry_delay * 2 ** min(failures - 1, 60), _LONGEST_RETRY_DELAY))


class _Outcome(Struct, array_like=True, omit_defaults=True, gc=False):
    slice: int
    first: int
    last: int


class Done(_Outcome, tag=0):
    """The handler returned, and all its routes can be started without waiting for any."""

    plans: dict[int, Plan] | None = None
    """By the offset of their job."""


class Routing(_Outcome, tag=1):
    """The handler returned, and its routes decide whether the job is done, waits or fails."""

    plans: dict[int, Plan]
    policy: FailurePolicy


class Failed(_Outcome, tag=2):
    """The attempt spends a retry. Its texts are free of passwords, and within their limits."""

    error: str
    traceback: str | None
    policy: FailurePolicy


class Deferred(_Outcome, tag=4):
    """The handler has raised `Retry`. The job runs again and spends no retry, until `retry_for` is over."""

    after: float
    retry_for: float
    waits: bool
    """False in a sandbox, where the time only counts toward `retry_for`."""
    policy: FailurePolicy


class Interrupted(_Outcome, tag=3):
    """The attempt was cut short through no known fault of its job, which runs again and spends no retry."""

    has_started: bool = True
    company: int = 0
    """If the job may be the cause: the most jobs that its process may run at once, itself included."""


Outcome = Done | Routing | Failed | Deferred | Interrupted
