"""What a runner tells its supervisor, as one JSON object a line."""

from typing import Literal

from msgspec import Struct

from tokenbus.contracts.logs import LogHeading, LogOutcome


class Loaded(Struct, tag=True):
    """The runner has imported the handlers."""

    errors: list[str]


class JobsEnded(Struct, tag=True):
    """The ledger has applied outcomes of one profile."""

    profile: str
    done: int
    failed: int
    seconds: list[float]
    """The duration of each call of the handler that returned."""


class JobFailed(Struct, tag=True):
    """An attempt has failed. These are the fields of its line in the JSON log."""

    profile: str
    run: str
    job: str
    counter: int | None
    attempt: int
    error: str
    traceback: str | None
    state: Literal["retrying", "held", "dead"]


class OutageBegan(Struct, tag=True):
    """A step's jobs wait for something that is unavailable."""

    step: str
    what: str
    cause: str


class OutageEnded(Struct, tag=True):
    """A job of the step has run to its end, so it waits for nothing."""

    step: str


class OutboxFilled(Struct, tag=True):
    """There are fan-outs to send, and the runner has nothing else to add to them for now."""


class LedgerChanged(Struct, tag=True):
    """There may be new work for other runners, or none left at all."""


class LogBegan(Struct, tag=True):
    """An attempt has something to keep. `log` names it in the reports that follow."""

    log: int
    runner: str
    started: float
    limit: int
    headings: list[LogHeading]


class LogWritten(Struct, tag=True):
    log: int
    text: str


class LogEnded(Struct, tag=True):
    log: int
    outcome: LogOutcome
    seconds: float


class RunnerEnded(Struct, tag=True):
    """Its process is gone, and all its reports have been read. Its handle says this for it."""

    runner: str


LogReport = LogBegan | LogWritten | LogEnded | RunnerEnded
Report = Loaded | JobsEnded | JobFailed | OutageBegan | OutageEnded | OutboxFilled | LedgerChanged | LogReport
