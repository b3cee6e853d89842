"""A job's payload: the record's value or a stored file, unpacked and cut to its chunk where that is asked."""

import io
import os
import shutil
from typing import BinaryIO

from tokenbus.backends.payloads import disk, scratch
from tokenbus.consumers.context import Context
from tokenbus.contracts.messages import Kind, Message
from tokenbus.producers.chunks import window
from tokenbus.producers.unpack import is_packed, unpacked


class Payload:
    def __init__(self, message: Message, context: Context) -> None:
        self._message, self._context = message, context

    @property
    def exists(self) -> bool:
        return bool(self._message.payload if self._message.kind == Kind.CALL else self._message.value)

    @property
    def is_tombstone(self) -> bool:
        """Whether it is a record with no value, or a call that hands one on."""
        if self._message.kind != Kind.CALL:
            return self._message.value is None
        source = None if self._message.payload else self._context.source(self._message)
        return source is not None and source.tombstone

    @property
    def backup(self) -> str | None:
        return None if self._is_chunk() else self._message.payload

    @property
    def value(self) -> bytes | None:
        return None if self._message.kind else self._message.value

    def header(self, name: str) -> bytes | None:
        return self._message.header(name)

    def _is_chunk(self) -> bool:
        source = self._context.source(self._message) if self._message.payload else None
        return source is not None and source.form == "chunks"

    def _whole(self) -> BinaryIO:
        message = self._message
        if message.payload:
            return self._context.stores.payloads.open(message.payload)
        return io.BytesIO(message.value if message.value and message.kind == Kind.EVENT else b"")

    def open_raw(self) -> BinaryIO:
        """What routes hand on. A job with a chunk has received only that."""
        return self.open() if self._is_chunk() else self._whole()

    def open(self) -> BinaryIO:
        stream = self._whole()
        if self._context.step.unpack and is_packed(stream):
            stream = self._unpacked(stream)
        return window(stream, self._message.token) if self._is_chunk() else stream

    def _unpacked(self, packed: BinaryIO) -> BinaryIO:
        """The calls of a fan-out share a payload, so a runner keeps the last one that it unpacked."""
        context, cache = self._context, self._context.cache.unpacked
        name = self._message.payload or context.partition.job_id(self._message)
        with packed, context.cache.unpacking:
            if name not in cache:
                cache.clear()
                plain = scratch(context.stores.config)
                with disk(context.stores.config.home):
                    shutil.copyfileobj(unpacked(packed, context.step.unpack_limit), plain, 1024 * 1024)
                    plain.flush()
                cache[name] = plain
            return io.BufferedReader(_Shared(cache[name]), 256 * 1024)


class _Shared(io.RawIOBase):
    """Reads a file that has no name, at a position of its own."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, os.fstat(self._file.fileno()).st_size)[whence]
        return self._position

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        count = os.preadv(self._file.fileno(), [buffer], self._position)
        self._position += count
        return count
