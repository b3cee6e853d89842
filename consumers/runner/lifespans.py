"""Lifespans: context managers that a process enters before its first job, and leaves when it stops."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from tokenbus.consumers.runner.event_loop import EventLoop
from tokenbus.consumers.runner.handlers import summary, trace
from tokenbus.contracts.errors import OutageError


class _Entered(NamedTuple):
    state: Any
    leave: Callable[[], object]


class Lifespans:
    def __init__(self, events: EventLoop) -> None:
        self._events = events
        self._entered: dict[str, _Entered] = {}

    def state(self, name: str, function: Callable[[], Any]) -> Any:
        """Give what the lifespan yields, entering it at first use. One that raises is an outage."""
        if name not in self._entered:
            try:
                self._entered[name] = self._enter(name, function())
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                raise OutageError(f'the lifespan "{name}"', summary(error)) from None
        return self._entered[name].state

    def _enter(self, name: str, manager: Any) -> _Entered:
        if isinstance(manager, AbstractAsyncContextManager):
            return self._events.complete(self._enter_async(name, manager))
        if isinstance(manager, AbstractContextManager):
            return _Entered(manager.__enter__(), partial(manager.__exit__, None, None, None))
        raise TypeError(f"it gave a {type(manager).__name__}, which is no context manager")

    async def _enter_async(self, name: str, manager: AbstractAsyncContextManager[Any]) -> _Entered:
        """Enter and leave it in one task, as task groups and cancel scopes demand."""
        entered, leaving = asyncio.Future[Any](), asyncio.Event()

        async def hold() -> None:
            try:
                async with manager as state:
                    entered.set_result(state)
                    await leaving.wait()
            except BaseException as error:
                if not entered.done():
                    entered.set_exception(error)
                else:
                    _show(name, error)
            finally:
                self._entered.pop(
                    name, None
                )  # if a task of its own has ended it, the next job enters it anew

        def leave() -> None:
            leaving.set()
            self._events.complete(task)

        task = asyncio.create_task(hold())
        return _Entered(await entered, leave)

    def close(self) -> None:
        """Leave each lifespan, the last one first."""
        while self._entered:
            name, entered = self._entered.popitem()
            try:
                entered.leave()
            except Exception as error:
                _show(name, error)


def _show(name: str, error: BaseException) -> None:
    print(f'The lifespan "{name}" ended with an error:\n{trace(error)}', end="", file=sys.stderr)
