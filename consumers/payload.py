"""A job's payload: the record's value or a stored file, unpacked and cut to its part where that is asked."""

import io
import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

from tokenbus.backends.payloads import disk, scratch
from tokenbus.consumers.context import Context
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.fanout import FanOut
from tokenbus.contracts.messages import Kind, Message
from tokenbus.producers.files.chunks import window
from tokenbus.producers.files.filenames import FILENAME
from tokenbus.producers.files.rows import RowOptions, Table
from tokenbus.producers.files.streams import shared
from tokenbus.producers.files.unpack import is_packed, unpacked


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
        return None if self._cutter() else self._message.payload

    @property
    def value(self) -> bytes | None:
        return None if self._message.kind else self._message.value

    def headers(self) -> dict[str, bytes | None]:
        if self._message.payload and (cutter := self._cutter()) and cutter.has_members:
            return {FILENAME: self._member()["name"].encode(errors="replace")}
        return dict(self._message.headers)

    def open_raw(self) -> BinaryIO:
        """Open what routes hand on. A job with a chunk or a member has received only that."""
        return self.open() if self._is_chunk() else self._file()

    def open(self) -> BinaryIO:
        stream = self._unpacked(as_text=False) if self._context.step.unpack else self._file()
        return window(stream, self._message.token) if self._is_chunk() else stream

    def open_for_text(self) -> BinaryIO:
        """Open it with no archive left around it."""
        return self.open() if self._is_chunk() else self._unpacked(as_text=True)

    def rows(self, options: RowOptions) -> Iterator[Any]:
        step, cutter = self._context.step, self._cutter()
        if cutter and not cutter.has_members:
            token, dialect = self._message.token, cutter.dialect
            # Release 0.1.0 left the archive in the store for a profile that unpacks.
            stream = self._unpacked(as_text=False) if step.unpack else self._file()
        else:
            token, dialect, stream = None, None, self._unpacked(as_text=True)
        with stream:
            yield from Table(stream, step.encoding, options, token, dialect).rows()

    def _cutter(self) -> FanOut | None:
        return self._context.cutter(self._message)

    def _is_chunk(self) -> bool:
        source = self._context.source(self._message) if self._message.payload else None
        return source is not None and source.form == "chunks"

    def _member(self) -> dict[str, Any]:
        token = self._message.token
        if not (isinstance(token, dict) and isinstance(token.get("name"), str)):
            raise DataError(f"the token {token!r:.200} is not a member of an archive")
        return token

    def _file(self) -> BinaryIO:
        """Open the record's value, the stored file, or the job's member in that."""
        message = self._message
        if not message.payload:
            return io.BytesIO(message.value if message.value and message.kind == Kind.EVENT else b"")
        cutter = self._cutter()
        token = {**self._member(), "header": 0} if cutter and cutter.has_members else None
        stream = self._context.stores.payloads.open(message.payload)
        return window(stream, token) if token else stream

    def _unpacked(self, *, as_text: bool) -> BinaryIO:
        """Open the file's content. Calls share a payload, so a runner keeps the last one that it unpacked."""
        stream = self._file()
        if not is_packed(stream, as_text=as_text):
            return stream
        context, cache, config = self._context, self._context.cache.unpacked, self._context.stores.config
        cutter = self._cutter()
        is_shared = not (cutter and cutter.has_members)
        name = (is_shared and self._message.payload) or context.partition.job_id(self._message)
        with stream, context.cache.unpacking:
            if (name, as_text) not in cache:
                if (name, not as_text) not in cache:
                    cache.clear()
                plain, limit = scratch(config), context.step.unpack_limit
                with disk(config.home):
                    content = unpacked(stream, limit, as_text=as_text, scratch=partial(scratch, config))
                    shutil.copyfileobj(content, plain, 1024 * 1024)
                    plain.flush()
                cache[name, as_text] = plain
            return shared(cache[name, as_text])
