"""A project's event loop, in a thread of its own, which plain and async code both reach."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

import uvloop

from tokenbus.contracts.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")


class Portal:
    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="tokenbus", daemon=True)
        self._thread.start()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        if threading.current_thread() is self._thread:
            work.close()
            raise UsageError("an observer runs in the project's own loop, so it cannot wait for the project")
        unwound = threading.Event()

        async def watched() -> T:
            try:
                return await work
            finally:
                unwound.set()

        future = asyncio.run_coroutine_threadsafe(watched(), self.loop)
        try:
            while not future.done():  # in steps, or a signal that another thread got would never be handled
                with suppress(TimeoutError):
                    future.exception(0.25)
            return future.result()
        finally:
            if future.cancel():  # Ctrl-C: no runner may outlive the call
                unwound.wait(5)

    async def acall(self, work: Coroutine[Any, Any, T]) -> T:
        if threading.current_thread() is self._thread:
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class Host(Protocol):
    def call(self, work: Coroutine[Any, Any, T]) -> T: ...

    async def acall(self, work: Coroutine[Any, Any, T]) -> T: ...


H = TypeVar("H", bound=Host)


class Bound(Generic[P, T]):
    """Call it to block, or await its `aio`."""

    def __init__(self, host: Host, work: Callable[P, Coroutine[Any, Any, T]]) -> None:
        self.host, self.__wrapped__, self.__doc__ = host, work, work.__doc__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.host.call(self.__wrapped__(*args, **kwargs))

    async def aio(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.host.acall(self.__wrapped__(*args, **kwargs))


class Command(Generic[H, P, T]):
    """A method that is written once, as a coroutine, and serves both kinds of caller."""

    def __init__(self, method: Callable[Concatenate[H, P], Coroutine[Any, Any, T]]) -> None:
        self.method = method
        functools.update_wrapper(self, method)  # type: ignore[arg-type]

    def __get__(self, host: H | None, owner: object = None) -> Bound[P, T]:
        return self if host is None else self.bind(host)  # type: ignore[return-value]

    def bind(self, host: H) -> Bound[P, T]:
        return Bound(host, self.method.__get__(host))
