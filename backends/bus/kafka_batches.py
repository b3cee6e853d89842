"""Whole record batches, through aiokafka's private parts. Its wrappers cost more than a record's coding."""

import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from aiokafka.consumer import fetcher
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.record import default_records

from tokenbus.contracts.messages import Outgoing, Record


class Batcher:
    """Cuts one partition's records into batches for the producer's `send_batch`."""

    def __init__(self, records: Iterable[Outgoing]) -> None:
        self._records = iter(records)
        self._returned: list[Outgoing] = []
        """Those that come before the rest."""

    def take(self, size: int) -> Any:
        """The next batch, or None at the end. It takes its first record whatever its size."""
        now, batch, count = int(time.time() * 1000), BatchBuilder(size, 0), 0
        append, returned = batch._builder.append, iter(self._returned)
        self._returned = []
        for key, value, headers in chain(returned, self._records):
            if append(count, now, key, value, headers) is None:
                self._returned = [(key, value, headers), *returned]
                break
            count += 1
        batch._relative_offset = count
        return batch if count else None

    def put_back(self, batch: Any) -> list[Outgoing]:
        """Have a batch's records come next again, and give them.

        They are read back from its bytes, since keeping them would slow every send.
        """
        if batch is None:
            return []
        stored = default_records.DefaultRecordBatch(bytes(batch._build()))
        records: list[Outgoing] = [(each.key, each.value, each.headers) for each in stored]
        self._returned[:0] = records
        return records


def whole_batches(value: bytes) -> bytes:
    """As a consumer's value_deserializer, this makes it return a Batch in place of each record."""
    return value


class Batch(NamedTuple):
    offset: int
    """That of its last record."""
    records: list[Record]
    """The first batch of a fetch may begin before the consumer's position."""


class _Fetch(fetcher.MemoryRecords):  # type: ignore[misc]
    """It keeps its bytes."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.data = data

    def read_leniently(self, number: int) -> list[Record]:
        """One batch, in which a header's name is not UTF-8. Such bytes are spelled out, as in "\\xff"."""
        start = end = 0
        for _ in range(number + 1):
            start, end = end, end + 12 + int.from_bytes(self.data[end + 8 : end + 12])
        batch = iter(default_records._DefaultRecordBatchPy(self.data[start:end]))
        batch._buffer = _Lenient(batch._buffer)
        return list(batch)


class _Lenient(bytearray):
    def __getitem__(self, at: Any) -> Any:
        return _Lenient(super().__getitem__(at)) if isinstance(at, slice) else super().__getitem__(at)

    def decode(self, *_: Any, **__: Any) -> str:
        return super().decode(errors="backslashreplace")


class _Stream:
    """Stands for a fetch's records, and for the current batch among them, so that aiokafka still checks
    each batch and leaves out those of aborted transactions.
    """

    def __init__(self, fetched: _Fetch) -> None:
        self._fetched, self.has_next, self._number = fetched, fetched.has_next, -1

    def next_batch(self) -> "_Stream":
        self._batch, self._number = self._fetched.next_batch(), self._number + 1
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def __next__(self) -> Any:
        return next(self._batch)

    def __iter__(self) -> Iterator[Batch]:
        try:
            records = list(self._batch)
        except UnicodeDecodeError:
            records = self._fetched.read_leniently(self._number)
        if records:
            yield Batch(records[-1].offset, records)


_usual = fetcher.PartitionRecords


def _partition_records(place: Any, fetched: Any, *rest: Any) -> Any:
    """The other consumers of this process stay as they are."""
    if whole_batches not in rest:
        return _usual(place, fetched, *rest)
    records = _usual(place, _Stream(fetched), *rest)
    records._consumer_record = lambda _, batch: batch
    return records


fetcher.PartitionRecords, fetcher.MemoryRecords = _partition_records, _Fetch
