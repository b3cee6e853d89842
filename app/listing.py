"""`runs`, `failures` and `logs`: all that the ledger keeps, a page at a time."""

import asyncio
import time
from collections.abc import Callable

from tokenbus import operations
from tokenbus.backends.ledger import LogFilter
from tokenbus.backends.stores import Stores
from tokenbus.choices import Choice, RunChoice
from tokenbus.contracts.pages import checked_limit
from tokenbus.contracts.status import AttemptLog, Failure, Page, RunSummary

SEARCH_SECONDS = 0.4
"""How long a search goes on before it tells how far it is."""
_POLL_SECONDS = 0.3
_LAST_WORDS_SECONDS = 1.5
"""How long after a run's end its last logs may still arrive."""


async def search_runs(stores: Stores, choice: RunChoice, limit: int, after: str | None) -> Page[RunSummary]:
    """Search for a moment. The page may have fewer runs than the limit, and still a next one."""
    chosen = await choice.filter(stores)
    return await stores.ledger.list_runs.aio(
        stores.config, chosen, checked_limit(limit), after, SEARCH_SECONDS
    )


async def runs(
    stores: Stores, choice: RunChoice, limit: int, after: str | None, progress: Callable[[float], None] | None
) -> Page[RunSummary]:
    page = await search_runs(stores, choice, limit, after)
    found = page.items
    while page.next and len(found) < limit:
        if progress:
            progress(page.searched)
        page = await search_runs(stores, choice, limit - len(found), page.next)
        found += page.items
    return Page(items=found, next=page.next)


async def failures(stores: Stores, choice: Choice, limit: int, after: str | None) -> Page[Failure]:
    selection = await choice.selection(stores)
    page = await stores.ledger.list_failures.aio(stores.config, selection, checked_limit(limit), after)
    if choice.run and not page.items:
        await operations.run_status(stores, choice.run)  # which raises if there is no such run
    return page


async def logs(
    stores: Stores,
    run: str,
    choice: Choice,
    limit: int,
    after: str | None,
    follow: Callable[[AttemptLog], None] | None,
) -> Page[AttemptLog]:
    if not after:
        await operations.run_status(stores, run)
    selection = await choice.selection(stores)
    chosen = LogFilter(run, selection.job, selection.groups)
    if not follow:
        return await stores.ledger.list_logs.aio(stores.config, chosen, checked_limit(limit), after)
    await _follow(stores, chosen, follow)
    return Page(items=[])


async def _follow(stores: Stores, chosen: LogFilter, show: Callable[[AttemptLog], None]) -> None:
    last_row, last_sign_of_life = 0, time.monotonic()
    reached: dict[tuple[str, int], int] = {}
    while time.monotonic() < last_sign_of_life + _LAST_WORDS_SECONDS:
        while True:
            found, last_row = await stores.ledger.newer_logs.aio(stores.config, chosen, last_row, reached)
            if not found:
                break
            for each in found:
                show(each)
            last_sign_of_life = time.monotonic()
        status = await operations.run_status(stores, chosen.run)
        await asyncio.sleep(_POLL_SECONDS)
        # A run does not know when the subscribers of its events are done.
        has_events = any(step.kind == "events" for step in status.steps)
        if status.state not in ("done", "cancelled") or (has_events and status.state == "done"):
            last_sign_of_life = time.monotonic()
