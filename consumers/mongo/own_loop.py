"""Running a follower beside a worker's own event loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from tokenbus.consumers.mongo.sources import server

T = TypeVar("T")


async def in_own_loop(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run a coroutine that blocks on SQL in a thread of its own. Cancelling it waits until it has ended."""
    started: Future[asyncio.Task[Any]] = Future()
    ended: Future[T] = Future()

    async def main() -> T:
        if task := asyncio.current_task():
            started.set_result(task)
        try:
            return await work()
        finally:
            server.disconnect()

    def run() -> None:
        try:
            ended.set_result(asyncio.run(main()))
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=run, name="tokenbus-follow", daemon=True).start()
    result = asyncio.wrap_future(ended)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        with suppress(RuntimeError):  # its loop has just closed
            started.result().get_loop().call_soon_threadsafe(started.result().cancel)
        await asyncio.gather(result, return_exceptions=True)
        raise
