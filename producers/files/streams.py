"""Binary streams over ranges of a file, and over blocks that come one after another."""

import errno
import io
import os
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import IO, TYPE_CHECKING, BinaryIO

from tokenbus.contracts.errors import DataError
from tokenbus.producers.files.formats import MAGIC_LENGTH

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK = 256 * 1024
Blocks = Generator[bytes, None, None]


def blocks_of(stream: IO[bytes], size: int = BLOCK) -> Iterator[bytes]:
    return iter(partial(stream.read, size), b"")


def joined(stream: BinaryIO, spans: list[range], *, closes: bool = True) -> BinaryIO:
    """Give a seekable view of some ranges of a stream, one after another.

    With `closes`, closing it closes `stream`.
    """

    def read_at(position: int, count: int) -> bytes:
        for span in spans:
            if wanted := span[position : position + count]:
                stream.seek(wanted.start)
                if not (data := stream.read(len(wanted))):
                    raise DataError(f"the payload ends at byte {wanted.start:,}, before its chunk does")
                return data
            position -= len(span)
        return b""

    view = RangeReader(sum(map(len, spans)), read_at, stream.close if closes else None)
    return io.BufferedReader(view, BLOCK // 2)


def shared(file: BinaryIO) -> BinaryIO:
    """Give a view of a file on disk with a position of its own. Closing it leaves `file` open."""

    def read_at(position: int, count: int) -> bytes:
        return os.pread(file.fileno(), count, position)

    return io.BufferedReader(RangeReader(os.fstat(file.fileno()).st_size, read_at), BLOCK)


def chained(blocks: Blocks) -> BinaryIO:
    """Give a forward-only stream of some blocks, whose `peek` shows enough to tell its format."""
    return io.BufferedReader(_BlockReader(blocks), BLOCK)


class RangeReader(io.RawIOBase):
    """A seekable file of `size` bytes. `read_at(position, count)` gives up to `count` of them."""

    def __init__(
        self, size: int, read_at: Callable[[int, int], bytes], on_close: Callable[[], None] | None = None
    ) -> None:
        self._size, self._read_at, self._on_close = size, read_at, on_close
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:  # as a file on disk does, which zipfile counts on
            raise OSError(errno.EINVAL, "a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer)
        data = self._next(len(target))
        target[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(partial(self._next, self._size), b""))

    def _next(self, most: int) -> bytes:
        count = min(most, self._size - self._position)
        data = self._read_at(self._position, count) if count > 0 else b""
        self._position += len(data)
        return data

    def close(self) -> None:
        if self._on_close:
            self._on_close()
        super().close()


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")
        self._failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._failure:  # a generator that has raised would read as a clean end
            raise self._failure
        try:
            while len(self._rest) < MAGIC_LENGTH and (block := next(self._blocks, None)) is not None:
                self._rest = memoryview(bytes(self._rest) + block)
        except Exception as error:
            self._failure = error
            raise
        target = memoryview(buffer)
        count = min(len(target), len(self._rest))
        target[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count

    def close(self) -> None:
        self._blocks.close()
        super().close()
