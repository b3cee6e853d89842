"""Cut a line or CSV file between records, and read one such chunk."""

import io
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

from tokenbus.contracts.errors import DataError
from tokenbus.producers.records import Records

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


@dataclass(frozen=True)
class Chunks:
    """A recipe for a token list. A route applies it to the very bytes that its follow-up receives."""

    size: int
    csv: bool = False
    header: bool = False
    delimiter: str | None = None
    skip_lines: int | None = None

    def cut(self, stream: BinaryIO, encoding: str) -> Iterator[dict[str, int]]:
        """Give one token per chunk of a seekable stream. A chunk ends with the record that reaches `size`.

        A token stands for the bytes before `header` (the BOM and the header row), then those from
        `start` to `end`. What is above the first row (blank or skipped lines, a `sep=` line) lies from
        `bom` to `skip`, and is left out; most files have no such lines, and their tokens no such keys.
        """
        records = Records(stream, encoding)
        if self.csv:
            first, delimiters = records.csv_start(self.delimiter, self.skip_lines or 0)
            if self.header and self.skip_lines is None:
                records.refuse_title(first, delimiters[0])
            readings = [records.boundaries(first, self.size, self.header, each) for each in delimiters]
            boundaries = _agreed(readings, delimiters)
        else:
            first = records.bom
            boundaries = records.boundaries(first, self.size, self.header, None)
        start = next(boundaries, first) if self.header else first
        head = {"header": start}
        if first > records.bom:
            head |= {"bom": records.bom, "skip": first}
        for end in boundaries:
            yield {**head, "start": start, "end": end}
            start = end


def _agreed(readings: list[Iterator[int]], delimiters: list[str]) -> Iterator[int]:
    """Where several delimiters fit a file, which one is meant matters only if they cut it differently."""
    for boundaries in itertools.zip_longest(*readings):
        if len(set(boundaries)) > 1:
            raise DataError(
                f"the CSV file's delimiter could be {' or '.join(map(repr, delimiters))}, and its quotes "
                f"read differently with each; name it, as in csv_chunks(delimiter={delimiters[-1]!r})"
            )
        yield boundaries[0]


def window(stream: BinaryIO, token: object) -> BinaryIO:
    """Give a seekable view of a chunk, its header first. Closing it closes `stream`."""
    try:
        spans = _spans(token, stream.seek(0, io.SEEK_END))
    except BaseException:
        stream.close()
        raise
    return io.BufferedReader(_Window(stream, spans), 128 * 1024)


def _spans(token: object, size: int) -> list[range]:
    if isinstance(token, Mapping):
        marks: list[Any] = [
            token.get("bom", 0),
            token.get("skip", 0),
            *map(token.get, ("header", "start", "end")),
        ]
        if all(type(mark) is int for mark in marks) and sorted([0, *marks, size]) == [0, *marks, size]:
            bom, skip, header, start, end = marks
            return [range(bom), range(skip, header), range(start, end)]
    raise DataError(f"the token {token!r:.200} is not a chunk of this payload of {size:,} bytes")


class _Window(io.RawIOBase):
    def __init__(self, stream: BinaryIO, spans: list[range]) -> None:
        self._stream = stream
        self._spans = spans
        self._size = sum(map(len, spans))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise ValueError(f"negative seek position {position}")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer)
        data = self._read(len(target))
        target[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._read(self._size), b""))

    def _read(self, count: int) -> bytes:
        offset = self._position
        for span in self._spans:
            if wanted := span[offset : offset + count]:
                self._stream.seek(wanted.start)
                if not (data := self._stream.read(len(wanted))):
                    raise DataError(f"the payload ends at byte {wanted.start:,}, before its chunk does")
                self._position += len(data)
                return data
            offset -= len(span)
        return b""

    def close(self) -> None:
        self._stream.close()
        super().close()
