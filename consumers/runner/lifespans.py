"""Lifespans: context managers that a process enters before its first job, and leaves when it stops."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

from tokenbus.backends.processes import clock
from tokenbus.consumers.runner.event_loop import EventLoop
from tokenbus.consumers.runner.handlers import summary, trace
from tokenbus.contracts.errors import OutageError

_FIRST_WAIT = 0.5
_SLOW_SECONDS = 10


class NotEnteredError(Exception):
    """An async lifespan is still on its way to its `yield`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def outage_of(name: str, cause: str) -> OutageError:
    return OutageError(f'the lifespan "{name}"', cause)


class _Plain:
    has_ended = False

    def __init__(self, manager: AbstractContextManager[Any]) -> None:
        self._manager, self._state = manager, manager.__enter__()

    def state(self) -> Any:
        return self._state

    def leave(self) -> None:
        self._manager.__exit__(None, None, None)


class _Async:
    """It is entered and left in one task, as task groups and cancel scopes demand."""

    def __init__(
        self,
        name: str,
        manager: AbstractAsyncContextManager[Any],
        events: EventLoop,
        on_lost: Callable[[str], None],
    ) -> None:
        self._name, self._events, self._on_lost, self._began = name, events, on_lost, clock()
        self._entered, self._leaving = events.loop.create_future(), asyncio.Event()
        self.has_ended = False
        self._task = events.loop.create_task(self._hold(manager))
        events.complete(asyncio.wait([self._entered], timeout=_FIRST_WAIT))

    async def _hold(self, manager: AbstractAsyncContextManager[Any]) -> None:
        try:
            async with manager as state:
                self._entered.set_result(state)
                try:
                    await self._leaving.wait()
                except asyncio.CancelledError:  # as a task group does when one of its tasks fails
                    self.has_ended = True
                    self._on_lost(self._name)
                    raise
        except BaseException as error:
            if self._entered.done():
                _show(self._name, error)
            elif not self._leaving.is_set():
                self._entered.set_exception(error)

    def state(self) -> Any:
        if not self._entered.done():
            raise NotEnteredError(clock() - self._began)
        return self._entered.result()

    def leave(self) -> None:
        self._leaving.set()
        if not self._entered.done():
            self._task.cancel()
        self._events.complete(self._task)


class Lifespans:
    """`on_lost` is given the name of one that ends by itself after its `yield`."""

    def __init__(self, events: EventLoop, on_lost: Callable[[str], None]) -> None:
        self._events, self._on_lost = events, on_lost
        self._open: dict[str, _Plain | _Async] = {}

    def state(self, name: str, function: Callable[[], Any]) -> Any:
        """Give what the lifespan yields, entering it at first use. One that raises is an outage."""
        try:
            if name not in self._open or self._open[name].has_ended:
                self._open[name] = self._enter(name, function())
            return self._open[name].state()
        except NotEnteredError as waiting:
            if waiting.seconds > _SLOW_SECONDS:
                raise outage_of(name, f"it has not yielded within {_SLOW_SECONDS} seconds") from None
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self._open.pop(name, None)
            raise outage_of(name, summary(error)) from None

    def _enter(self, name: str, manager: Any) -> _Plain | _Async:
        if isinstance(manager, AbstractAsyncContextManager):
            return _Async(name, manager, self._events, self._on_lost)
        if isinstance(manager, AbstractContextManager):
            return _Plain(manager)
        raise TypeError(f"it gave a {type(manager).__name__}, which is no context manager")

    def close(self) -> None:
        """Leave each lifespan, the last one first."""
        while self._open:
            name, lifespan = self._open.popitem()
            try:
                lifespan.leave()
            except Exception as error:
                _show(name, error)


def _show(name: str, error: BaseException) -> None:
    print(f'The lifespan "{name}" ended with an error:\n{trace(error)}', end="", file=sys.stderr)
