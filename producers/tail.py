"""`tail`: a topic's messages, for people to read."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import aclosing

from tokenbus.backends.bus import Bounds
from tokenbus.backends.stores import Stores
from tokenbus.contracts.errors import UsageError
from tokenbus.contracts.messages import Message
from tokenbus.contracts.status import StoredMessage
from tokenbus.producers.replay import Span

Placed = tuple[int, Message]


async def tail(
    stores: Stores, span: Span, limit: int, follow: Callable[[StoredMessage], None] | None
) -> list[StoredMessage]:
    if limit < 1:
        raise UsageError("limit takes a number from 1")
    if follow and span.end is not None:
        raise UsageError("following a topic has no end; leave out one of them")
    ranges = await span.ranges(stores, whole=False)
    found = await (_last if span.start is None else _first)(stores, span, ranges, limit)
    stored = [shown(span, *each) for each in found]
    if not follow:
        return stored
    for message in stored if span.start is None else ():
        follow(message)
    read = {part: bounds.end if span.start is None else bounds.start for part, bounds in ranges.items()}
    while True:
        now = await stores.bus.bounds(span.topic)
        new = {part: Bounds(max(read[part], low), high) for part, (low, high) in now.items() if part in read}
        async for part, messages in span.read(stores, new, envelopes=True):
            for each in messages:
                follow(shown(span, part, each))
        read |= {part: bounds.end for part, bounds in new.items()}
        await asyncio.sleep(0.2)


def _in_time(found: list[Placed]) -> list[Placed]:
    return sorted(found, key=lambda each: (each[1].timestamp, each[0], each[1].offset))


async def _first(stores: Stores, span: Span, ranges: Mapping[int, Bounds], limit: int) -> list[Placed]:
    found: list[Placed] = []
    for part, bounds in ranges.items():
        own: list[Placed] = []
        async with aclosing(span.read(stores, {part: bounds}, envelopes=True)) as reading:
            async for _, messages in reading:
                own += [(part, message) for message in messages]
                if len(own) >= limit:
                    break
        found = _in_time(found + own[:limit])[:limit]
    return found


async def _last(stores: Stores, span: Span, ranges: Mapping[int, Bounds], limit: int) -> list[Placed]:
    """Reach further back until there are enough, since offsets have gaps and a filter passes few."""
    found: list[Placed] = []
    counts, reach = dict.fromkeys(ranges, 0), limit
    while ranges:
        window = {part: Bounds(max(start, end - reach), end) for part, (start, end) in ranges.items()}
        async for part, messages in span.read(stores, window, envelopes=True):
            counts[part] += len(messages)
            found = _in_time(found + [(part, message) for message in messages])[-limit:]
        ranges = {
            part: Bounds(start, window[part].start)
            for part, (start, _) in ranges.items()
            if counts[part] < limit and start < window[part].start
        }
        reach *= 20
    return found


def shown(span: Span, partition: int, message: Message) -> StoredMessage:
    return StoredMessage(
        partition=partition,
        offset=message.offset,
        time=message.time,
        key=message.key,
        value=message.value,
        headers=list(message.headers),
        run=message.run_id(span.topic, partition),
        counter=message.counter or None,
        token=message.token,
    )
