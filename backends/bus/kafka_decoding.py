"""Decoding the record batches that a fetch has brought for one partition."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from aiokafka.errors import CorruptRecordException
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.memory_records import MemoryRecords

from tokenbus.backends.bus.kafka_internals import decode_leniently
from tokenbus.contracts.messages import Record

_HEADER = struct.Struct(">qi4xb6xi")
"""A batch's offset, its length after that field, its format, and from format 2 on its last offset's delta."""
_BEFORE_LENGTH = 12


class Batch(NamedTuple):
    records: list[Record]
    """Empty for a transaction's marker, and for a batch that was aborted."""
    next_offset: int
    size: int


class RecordSet:
    """The whole batches among a fetch's bytes. They stay encoded until they are read."""

    def __init__(self, data: bytes, aborted: Iterable[tuple[int, int]]) -> None:
        """`aborted` has the producer and the first offset of each aborted transaction among them."""
        self._data, self._aborted = data, aborted
        self.size = len(data)
        self.next_offset = max((offset for _, _, offset in self._spans()), default=None)
        """Where the next fetch begins. None if not one batch is whole."""

    def _spans(self) -> Iterator[tuple[int, int, int]]:
        """Give each batch's first byte, its end, and the offset after it. A broker may cut the last short."""
        start = 0
        while start + _HEADER.size <= self.size:
            offset, length, version, last_delta = _HEADER.unpack_from(self._data, start)
            if length <= 0:
                raise CorruptRecordException(f"the batch at offset {offset} has no length")
            end = start + _BEFORE_LENGTH + length
            if end > self.size:
                return
            # The older formats store their last offset. Format 2 keeps its delta through a compaction.
            yield start, end, offset + (last_delta if version >= 2 else 0) + 1
            start = end

    def batches(self) -> Iterator[Batch]:
        """Check and decode one batch after another."""
        encoded, aborts = MemoryRecords(self._data), _Aborts(self._aborted)
        for start, end, next_offset in self._spans():
            # In no variable, which would keep the decoded records in memory until the next batch is read.
            yield Batch(self._decode(encoded.next_batch(), aborts, start, end), next_offset, end - start)

    def _decode(self, batch: Any, aborts: "_Aborts", start: int, end: int) -> list[Record]:
        if not batch.validate_crc():
            raise CorruptRecordException("a batch of records fails its checksum")
        if not aborts.is_visible(batch):
            return []
        try:
            return list(batch)
        except UnicodeDecodeError:
            return decode_leniently(self._data[start:end])


class _Aborts:
    """Follows, batch by batch, which producers are within a transaction that was aborted."""

    def __init__(self, aborted: Iterable[tuple[int, int]]) -> None:
        self._ahead = sorted(((first, producer) for producer, first in aborted), reverse=True)
        self._producers: set[int] = set()

    def is_visible(self, batch: Any) -> bool:
        if not batch.is_transactional:
            return not batch.is_control_batch
        while self._ahead and self._ahead[-1][0] <= batch.base_offset:
            self._producers.add(self._ahead.pop()[1])
        if not batch.is_control_batch:
            return batch.producer_id not in self._producers
        if any(ControlRecord.parse(marker.key) == ABORT_MARKER for marker in batch):
            self._producers.discard(batch.producer_id)
        return False
