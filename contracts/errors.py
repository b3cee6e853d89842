"""The errors that Tokenbus raises on purpose. Each says what happened, where, and what to do."""

import importlib
from types import ModuleType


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


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f'{error.name} is not installed; in the Tokenbus checkout, run: pip install ".[{extra}]"'
        ) from None
