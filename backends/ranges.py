"""A file object over a function that reads ranges of bytes."""

import errno
import io
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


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
