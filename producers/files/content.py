"""What a route hands on: the job's payload or its sheets, unpacked, converted and stored."""

import io
import shutil
from collections.abc import Sequence
from functools import partial
from typing import Any, BinaryIO, NamedTuple, Protocol

from tokenbus.backends.payloads import scratch
from tokenbus.backends.stores import Stores
from tokenbus.contracts import limits
from tokenbus.contracts.profile import Route, Step
from tokenbus.producers.files.members import Members
from tokenbus.producers.files.recode import is_same_encoding, recode
from tokenbus.producers.files.unpack import Unpacker, is_packed

_COPY_BYTES = 1024 * 1024


class Received(Protocol):
    """A job's payload as it came."""

    @property
    def exists(self) -> bool: ...

    @property
    def is_tombstone(self) -> bool:
        """It stands for a record with no value, which deletes its key on a compacted topic."""

    @property
    def backup(self) -> str | None:
        """Its name in the payload store, if it is a whole file there."""

    @property
    def value(self) -> bytes | None:
        """Its bytes, if they are an event's value."""

    def headers(self) -> dict[str, bytes | None]:
        """Give its message's headers; for a member of an archive, only its name."""

    def open_raw(self) -> BinaryIO: ...


class Sheet(NamedTuple):
    """What a handler has written to one `job.output()`."""

    file: BinaryIO
    is_binary: bool


class Content:
    """Stores what the routes of one job hand on. Routes that need the same bytes share them."""

    def __init__(self, stores: Stores, step: Step, job: str, received: Received) -> None:
        self._stores, self._step, self._job, self._received = stores, step, job, received
        self._stored: dict[object, str] = {}

    def small_value(self, route: Route, sheets: Sequence[Sheet]) -> bytes:
        """Give a route's content, or raise OverflowError if a record cannot hold it."""
        at_hand = self._received.value if route.content == "as_received" else None
        if at_hand is not None and len(at_hand) <= limits.EVENT_BYTES:
            return at_hand
        sink = _Small()
        self._write(route, sheets, "utf-8", sink, as_text=False)
        return sink.getvalue()

    def payload(
        self, route: Route, sheets: Sequence[Sheet], encoding: str, *, as_text: bool = False
    ) -> str | None:
        """Give the stored payload of a route's calls. With `as_text`, "unpacked" removes every layer."""
        if route.content != "output":
            if not self._received.exists:
                return None
            if self._received.backup and (
                route.content == "as_received" or self._is_as_wanted(encoding, as_text)
            ):
                return self._received.backup
        same: object = route.content
        if route.content != "as_received":
            same = (route.content, encoding, as_text, *map(id, sheets))
        if same not in self._stored:
            with self._stores.new_file("payload", self._job) as (name, sink):
                self._write(route, sheets, encoding, sink, as_text=as_text)
            self._stored[same] = name
        return self._stored[same]

    def text_payload(
        self, route: Route, sheets: Sequence[Sheet], encoding: str, limit: int | None
    ) -> str | None:
        """Give a stored payload to cut. An archive is unpacked here, so that a call reads only its chunk."""
        if not (payload := self.payload(route, sheets, encoding, as_text=True)):
            return None
        if (payload, limit) not in self._stored:
            with self._stores.payloads.open(payload) as stored:
                if not is_packed(stored, as_text=True):
                    return payload
                with self._stores.new_file("payload", self._job) as (name, sink):
                    text = self._unpacker(stored, limit).content(stored, as_text=True)
                    shutil.copyfileobj(text, sink, _COPY_BYTES)
            self._stored[payload, limit] = name
        return self._stored[payload, limit]

    def members(
        self, recipe: Members, route: Route, sheets: Sequence[Sheet], encoding: str
    ) -> tuple[str, list[dict[str, Any]]]:
        """Store the matching files of an archive as one payload, and give it with their tokens."""
        if route.content == "output":
            archive = self._stores.payloads.open(str(self.payload(route, sheets, encoding)))
        else:
            archive = self._received.open_raw()
        with archive, self._stores.new_file("payload", self._job) as (name, sink):
            unpacker = self._unpacker(archive, self._step.unpack_limit)

            def write(member: BinaryIO, sink: BinaryIO, depth: int) -> None:
                if route.content == "unpacked":
                    self._convert(unpacker, member, encoding, sink, as_text=False, depth=depth)
                else:
                    shutil.copyfileobj(member, sink, _COPY_BYTES)

            return name, recipe.extract(unpacker, archive, sink, write)

    def _is_as_wanted(self, encoding: str, as_text: bool) -> bool:
        with self._received.open_raw() as source:
            return encoding == self._step.encoding and not is_packed(source, as_text=as_text)

    def _write(
        self, route: Route, sheets: Sequence[Sheet], encoding: str, sink: BinaryIO, *, as_text: bool
    ) -> None:
        if route.content == "output":
            for sheet in sheets:
                sheet.file.seek(0)
            binary = {sheet.file for sheet in sheets if sheet.is_binary}
            recode([sheet.file for sheet in sheets], sink, self._step.encoding, encoding, binary)
            return
        with self._received.open_raw() as source:
            if route.content == "as_received":
                shutil.copyfileobj(source, sink, _COPY_BYTES)
            else:
                unpacker = self._unpacker(source, self._step.unpack_limit)
                self._convert(unpacker, source, encoding, sink, as_text=as_text)

    def _convert(
        self,
        unpacker: Unpacker,
        source: BinaryIO,
        encoding: str,
        sink: BinaryIO,
        *,
        as_text: bool,
        depth: int = 0,
    ) -> None:
        """Write a file as "unpacked" hands it on. Only text can be converted, so that removes every layer."""
        as_text = as_text or not is_same_encoding(self._step.encoding, encoding)
        recode([unpacker.content(source, as_text=as_text, depth=depth)], sink, self._step.encoding, encoding)

    def _unpacker(self, stream: BinaryIO, limit: int | None) -> Unpacker:
        return Unpacker(stream, limit, partial(scratch, self._stores.config))


class _Small(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > limits.EVENT_BYTES:
            raise OverflowError
        return super().write(data)
