"""Searching a topic from its end backwards, a page at a time."""

import heapq
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import aclosing
from itertools import islice

from tokenbus.backends.bus import Bounds
from tokenbus.backends.stores import Stores
from tokenbus.contracts.messages import Message
from tokenbus.contracts.pages import cursor_of, read_cursor
from tokenbus.contracts.status import Page, StoredMessage
from tokenbus.producers.replay import Span
from tokenbus.producers.tail import Placed, shown

_RECORDS_A_ROUND = 100_000


async def search(
    stores: Stores,
    span: Span,
    matches: Callable[[Message], bool],
    limit: int,
    after: str | None,
    seconds: float,
) -> Page[StoredMessage]:
    """List a span's matching messages, each partition's newest first.

    After about so many seconds it gives what it has, and where to go on.
    """
    deadline, whole = time.monotonic() + seconds, await span.ranges(stores, whole=False)
    newest = {part: each.end for part, each in whole.items()}
    ends, reach = read_cursor(after, tuple[dict[int, int], int]) if after else (newest, 0)
    left, reach = _unsearched(whole, ends), max(reach, limit)
    found: list[Placed] = []
    while left:
        began, cpu = time.monotonic(), time.process_time()
        window = {part: Bounds(max(start, end - reach), end) for part, (start, end) in left.items()}
        taken, ends = await _newest_in(stores, span, window, matches, limit - len(found))
        found, left = found + taken, _unsearched(whole, ends)
        if len(found) == limit:
            reach = 0  # the next page may be as quick to fill
            break
        # Few messages match, so reach further back, unless they are so large that this is much work.
        if time.process_time() - cpu < 2 * seconds:
            reach = min(8 * reach, max(limit, _RECORDS_A_ROUND // len(window)))
        if time.monotonic() + (time.monotonic() - began) > deadline:
            break
    found.sort(key=lambda each: (each[1].timestamp, each[0], each[1].offset), reverse=True)
    return Page(
        items=[shown(span, *each) for each in found],
        next=cursor_of(({part: each.end for part, each in left.items()}, reach)) if left else None,
        searched=1 - _size(left) / max(1, _size(whole)),
    )


def _unsearched(whole: Mapping[int, Bounds], ends: Mapping[int, int]) -> dict[int, Bounds]:
    ranges = {part: Bounds(start, min(end, ends.get(part, 0))) for part, (start, end) in whole.items()}
    return {part: each for part, each in ranges.items() if each.start < each.end}


def _size(ranges: Mapping[int, Bounds]) -> int:
    return sum(max(0, end - start) for start, end in ranges.values())


async def _newest_in(
    stores: Stores, span: Span, window: Mapping[int, Bounds], matches: Callable[[Message], bool], count: int
) -> tuple[list[Placed], dict[int, int]]:
    """Take the newest matches in a window. Also gives the offsets before which the search goes on."""
    newest = {part: deque[Placed](maxlen=count + 1) for part in window}
    async with aclosing(span.read(stores, window, envelopes=True)) as reading:
        async for part, messages in reading:
            newest[part].extend((part, each) for each in messages if matches(each))
    in_time = heapq.merge(*map(reversed, newest.values()), key=lambda each: each[1].timestamp, reverse=True)
    taken = list(islice(in_time, count))
    for part, _ in taken:
        newest[part].pop()
    return taken, {
        part: rest[-1][1].offset + 1 if rest else window[part].start for part, rest in newest.items()
    }
