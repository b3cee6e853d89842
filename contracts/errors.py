"""The errors that Tokenbus raises on purpose. Each says what happened, where, and what to do."""

import importlib
import math
from datetime import timedelta
from types import ModuleType

from tokenbus.contracts import limits


class TokenbusError(Exception):
    """Shown to the user as its message alone, with no traceback."""

    exit_status = 1


class UsageError(TokenbusError):
    """A wrong call or project file."""

    exit_status = 2


class DataError(TokenbusError):
    """A payload, token or document cannot be handled as it is. It fails its job."""


class OutageError(TokenbusError):
    """A server or a disk cannot be used now. A worker waits for it and spends no retries.

    `is_storage_fault` marks a disk that is full, read-only or damaged. Its server still accepts connections,
    so reaching it does not show that the outage is over.
    """

    def __init__(self, what: str, cause: str, *, is_storage_fault: bool = False) -> None:
        super().__init__(f"{what} is unavailable: {cause}")
        self.what = what
        self.cause = cause
        self.is_storage_fault = is_storage_fault


class Retry(Exception):
    """Raised by a handler: roll this attempt back, and run the next one after so many seconds."""

    def __init__(self, after: float | timedelta) -> None:
        self.after = as_seconds(after, "after")
        super().__init__(self.after)


class Reject(Exception):
    """Raised by a handler: fail this job at once, whatever `retries` says."""

    def __init__(self, reason: object) -> None:
        super().__init__(reason)


def as_seconds(wait: float | timedelta, name: str) -> float:
    """Give the length of a wait, within the limit. One that is over already is 0."""
    seconds = wait.total_seconds() if isinstance(wait, timedelta) else wait
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or math.isnan(seconds):
        raise UsageError(f"{name} takes seconds or a timedelta, not {wait!r:.100}")
    if seconds > limits.DELAY_SECONDS:
        raise UsageError(f"{name} is past the limit of {limits.DELAY_SECONDS // 86_400:,} days from now")
    return max(0.0, float(seconds))


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f'{error.name} is not installed; in the Tokenbus checkout, run: pip install ".[{extra}]"'
        ) from None
