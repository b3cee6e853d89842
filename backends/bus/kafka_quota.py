"""Keeping to a broker's quota: a client that is told to pause does so, and that is no outage."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiokafka.client import ConnectionGroup


class Throttle:
    """The pauses that brokers have asked of one client.

    A broker reads nothing from a connection during its pause. aiokafka would take that for a timeout, and
    send the same request on a new connection, which is charged to the quota again.
    """

    def __init__(self, network: Any) -> None:
        self._send, network.send = network.send, self._send_after_pause
        self._pauses: dict[object, float] = {}
        """For each connection, when its pause ends."""
        self._deadlines: dict[asyncio.Timeout, float] = {}

    @property
    def until(self) -> float:
        """When the last pause ends, by the event loop's clock."""
        return max(self._pauses.values(), default=0.0)

    async def _send_after_pause(self, node: int, request: Any, **options: Any) -> Any:
        loop, connection = asyncio.get_running_loop(), (node, options.get("group", ConnectionGroup.DEFAULT))
        while self._pauses and (pause := self._pauses.get(connection, 0) - loop.time()) > 0:
            await asyncio.sleep(pause)
        response = await self._send(node, request, **options)
        if milliseconds := getattr(response, "throttle_time_ms", 0):
            self._pauses[connection] = loop.time() + milliseconds / 1000
            for deadline in self._deadlines:
                self.renew(deadline)
        return response

    @contextmanager
    def excusing(self, deadline: asyncio.Timeout, seconds: float) -> Iterator[None]:
        """Keep the deadline at least these seconds beyond the end of any pause."""
        self._deadlines[deadline] = seconds
        try:
            if self._pauses:
                self.renew(deadline)
            yield
        finally:
            del self._deadlines[deadline]

    def renew(self, deadline: asyncio.Timeout) -> None:
        """Start the deadline's time afresh, since a broker has answered."""
        if not deadline.expired():
            start = max(asyncio.get_running_loop().time(), self.until)
            deadline.reschedule(start + self._deadlines[deadline])
