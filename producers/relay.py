"""The relay sends the outbox to the bus, the fan-outs of a key one after another."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import chain
from weakref import WeakValueDictionary

from tokenbus.backends.ledger import outbox
from tokenbus.backends.ledger.outbox import Sending
from tokenbus.backends.stores import Stores
from tokenbus.contracts import messages
from tokenbus.contracts.errors import DataError, OutageError, TokenbusError
from tokenbus.contracts.fanout import FanOut
from tokenbus.contracts.messages import Outgoing
from tokenbus.producers import spool

_ROUND_RECORDS = 100_000
_ROUND_BYTES = 4 * 1024 * 1024
_TOPIC_SECONDS = 5
Dealt = dict[int, list[Iterable[Outgoing]]]


@lru_cache(maxsize=16_384)
def partition_of(key: bytes, partitions: int) -> int:
    """Where Kafka's own clients put this key."""
    from aiokafka.partitioner import murmur2  # slow to import, and needed only for a user's key

    return int(murmur2(key) & 0x7FFFFFFF) % partitions


class Relay:
    def __init__(self, stores: Stores, name: str) -> None:
        self._stores, self.name = stores, name
        self._partitions: dict[str, int] = {}
        self._asked: dict[str, float] = {}
        self._turns = WeakValueDictionary[object, asyncio.Lock]()
        self._stuck: tuple[str, int, TokenbusError] | None = None

    async def partitions(self, topic: str) -> int:
        if time.monotonic() > self._asked.get(topic, -_TOPIC_SECONDS) + _TOPIC_SECONDS:
            self._partitions[topic] = (await self._stores.ensure(topic)).partitions
            self._asked[topic] = time.monotonic()
        return self._partitions[topic]

    async def send(self, topic: str, records: Mapping[int, Iterable[Outgoing]]) -> None:
        try:
            await self._stores.bus.send(topic, records)
        except OutageError:
            self._asked.pop(topic, None)  # it may have been deleted
            raise

    async def round(self) -> bool:
        """Send a part of each fan-out that is due. False when no more seems to be."""
        taken = await self._stores.ledger.writing(outbox.take, self.name, self._partitions)
        await self._send_parts(taken)
        return len(taken) > 1 or not all(each.is_whole for each in taken)

    async def _send_parts(self, taken: list[Sending]) -> None:
        ledger = self._stores.ledger
        by_topic: dict[str, list[Sending]] = defaultdict(list)
        for sending in taken:
            by_topic[sending.fanout.target.topic].append(sending)
        failure = None
        for topic, sendings in by_topic.items():
            place = sendings[0].fanout.id, sendings[0].sent
            try:
                await self._send_topic(topic, sendings)
            except TokenbusError as error:  # one topic's trouble must not stop the others
                await ledger.writing(outbox.give_back, self.name, topic, pause=1)
                failure = OutageError("a token list", str(error)) if isinstance(error, DataError) else error
                self._stuck = (*place, failure)
        if failure:
            raise failure

    async def raise_if_stuck(self) -> None:
        """A round passes over a fan-out that has just failed, which does not mean that the outage is over."""
        if self._stuck:
            fanout_id, sent, failure = self._stuck
            if await self._stores.ledger.reading(outbox.stands_at, fanout_id, sent):
                raise failure.with_traceback(None)
            self._stuck = None

    async def _send_topic(self, topic: str, sendings: list[Sending]) -> None:
        await self.partitions(topic)
        if not all(sending.partitions for sending in sendings):
            return  # the next round stores the number, before anything is sent by it
        records: Dealt = defaultdict(list)
        advanced, unfinished_keys = [], set[bytes | None]()
        long_ones = sum(sending.fanout.spool is not None for sending in sendings)
        count = size = 0
        for sending in sendings:
            key = messages.shared_key(sending.fanout)
            if (
                count >= _ROUND_RECORDS
                or size >= _ROUND_BYTES
                or (key is not None and key in unfinished_keys)
            ):
                unfinished_keys.add(key)
                continue
            items = await self._next_items(sending, max(1, long_ones))
            self._deal(sending, items, records)
            count, size = count + len(items), size + sum(map(len, items))
            advanced.append(sending)
            if not sending.is_whole:
                unfinished_keys.add(key)
        await self.send(topic, {part: chain.from_iterable(lanes) for part, lanes in records.items()})
        await self._stores.ledger.writing(outbox.record, advanced)

    async def _next_items(self, sending: Sending, share: int) -> list[bytes]:
        fanout, position = sending.fanout, sending.spooled
        usual = position / sending.sent if sending.sent else 2
        most = int(min(_ROUND_BYTES, usual * _ROUND_RECORDS) / (share + 1)) + 1
        if fanout.spool:
            items, sending.spooled = await asyncio.to_thread(
                spool.read, self._stores.payloads, fanout, position, most
            )
        else:
            items, sending.spooled = spool.read(self._stores.payloads, fanout, position, spool.INLINE_BYTES)
        return items

    def _deal(self, sending: Sending, items: list[bytes], records: Dealt) -> None:
        fanout, lanes = sending.fanout, sending.fanout.lanes
        key = messages.shared_key(fanout)
        # Lanes take neighbouring partitions, so that they do run side by side.
        first = int(fanout.id, 16) if key is None else partition_of(key, sending.partitions)
        for skip in range(min(lanes, len(items))):
            lane = (sending.sent + skip) % lanes
            counters = range(sending.sent + skip + 1, sending.sent + len(items) + 1, lanes)
            partition = (first + lane) % sending.partitions % self._partitions[fanout.target.topic]
            records[partition].append(messages.encode(fanout, lane, counters, items[skip::lanes]))
        sending.sent += len(items)

    async def deliver(self, fanout: FanOut) -> None:
        """Return when the bus has this fan-out, or it waits in the outbox for the lanes of an earlier one."""
        ledger, key = self._stores.ledger, messages.shared_key(fanout)
        # The outbox's lease keeps other processes out; this keeps out the other tasks of this one.
        turn = self._turns.setdefault(
            (fanout.target.topic, fanout.id if key is None else key), asyncio.Lock()
        )
        async with turn:
            while True:
                taken = await ledger.writing(outbox.take, self.name, self._partitions, fanout.id)
                await self._send_parts(taken)
                if any(each.fanout.id == fanout.id and each.is_whole for each in taken):
                    return
                if not await ledger.reading(outbox.is_on_its_way, fanout.id):
                    return
                if not taken:  # another process is sending it, or an earlier one of its key
                    await asyncio.sleep(0.02)
