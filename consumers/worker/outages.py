"""Waiting out outages, and saying so once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar

from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import OutageError

T = TypeVar("T")
log = logging.getLogger("tokenbus")


class Outages:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._seen_by: dict[Hashable, str] = {}
        self.current: dict[str, str] = {}
        """What is unavailable now, with the cause."""

    def report(self, witness: Hashable, what: str, cause: str) -> None:
        before, self._seen_by[witness] = self._seen_by.get(witness), what
        if what not in self.current:
            self.current[what] = self._config.redact(cause)
            log.warning(
                "%s is unavailable: %s; waiting for it, and nothing is lost", what, self.current[what]
            )
        self._clear(before)

    def has_seen(self, witness: Hashable) -> bool:
        return witness in self._seen_by

    def over(self, witness: Hashable) -> None:
        self._clear(self._seen_by.pop(witness, None))

    def _clear(self, what: str | None) -> None:
        if what in self.current and what not in self._seen_by.values():
            del self.current[what]
            log.info("%s is back", what)

    async def persist(self, work: Callable[[], Awaitable[T]], witness: Hashable = None) -> T:
        """Try until it works. Long work with a `witness` of its own calls `over` when it is going again."""
        witness = witness or object()
        try:
            while True:
                try:
                    return await work()
                except OutageError as outage:
                    self.report(witness, outage.what, outage.cause)
                await asyncio.sleep(0.25)
        finally:
            self.over(witness)
