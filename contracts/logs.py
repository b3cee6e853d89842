"""The log of an attempt, on its way to the ledger."""

from typing import Literal, NamedTuple

from msgspec import Struct

LogOutcome = Literal["done", "failed", "deferred", "interrupted"]
"""`deferred` has raised `Retry`. `interrupted` was cut short, and spends no retry."""


class LogHeading(Struct, array_like=True):
    """Whose log it is. The offsets and the span are those of a batch, or else of the one job."""

    run: str
    job: str
    attempt: int
    group_name: str
    topic: str
    partition: int
    first_offset: int
    last_offset: int
    span: int
    counter: int
    key: bytes | None


class LogPart(NamedTuple):
    """Some of a log's text. Its last part has the outcome and the duration."""

    log: int
    headings: list[LogHeading]
    started: float
    """By this host's `clock`."""
    position: int
    """How many characters the attempt had written before it."""
    text: str
    outcome: LogOutcome | None = None
    seconds: float | None = None


class LogGap(NamedTuple):
    """The middle of a log that is too long: the parts from one position up to another."""

    log: int
    headings: list[LogHeading]
    start: int
    end: int
