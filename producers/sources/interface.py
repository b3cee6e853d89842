"""What a worker asks of a source."""

from abc import ABC, abstractmethod
from collections.abc import Callable


class Source(ABC):
    """It runs on the one worker that has its lease. The ledger can keep its position."""

    name: str

    @abstractmethod
    async def run(self, on_progress: Callable[[], None]) -> None:
        """Work until cancelled. After an OutageError it is called again.

        `on_progress` tells the worker that the source is working, and may have started events.
        """

    @abstractmethod
    async def is_drained(self) -> bool:
        """Tell whether nothing is waiting in it. Any worker may ask."""
