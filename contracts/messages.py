"""Messages: CloudEvents in binary mode on the bus, and the form in which the ledger queues them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from enum import IntEnum
from functools import lru_cache
from typing import Any, Protocol
from urllib.parse import quote, unquote

from msgspec import Struct, json
from pydantic import BaseModel, ConfigDict, ValidationError

from tokenbus.contracts import limits
from tokenbus.contracts.described import describe_fields
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.fanout import FanOut, derive_id
from tokenbus.contracts.text import printable

CALL_TYPE = b"tokenbus.call.v1"
EVENT_TYPE = b"tokenbus.event.v1"
OWN_HEADERS = frozenset({"ce_specversion", "ce_type", "ce_source", "ce_id", "ce_sequence"})
SINGLE_KEY = b"single_instance"
LONE_RUN = "event-"
"""How the id of a run starts that is one event, of which the ledger keeps no record."""

Headers = Sequence[tuple[str, bytes | None]]
Outgoing = tuple[bytes | None, bytes | None, Headers]
"""A record to send: key, value, headers."""

_YEAR_9999 = 253_402_214_400
_SOURCE = re.compile(rb"/tokenbus/([\w%.~-]{1,2400})(?:/([0-9a-f]{20})/(\d{1,5}))?")
_LIST = re.compile(rb"([0-9a-f]{20})-")


class Call(BaseModel):
    """The data of a call. Its variables stay in the ledger, so its size depends on the token alone."""

    model_config = ConfigDict(extra="forbid", json_schema_extra=describe_fields, defer_build=True)

    counter: int
    """The number of the call in its fan-out, from 1."""
    payload: str | None = None
    """The name of the payload in the payload store."""
    token: Any = None
    """Any JSON value."""


class Record(Protocol):
    """What a bus returns."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


class Kind(IntEnum):
    EVENT = 0
    CALL = 1
    UNREADABLE = 2
    LOSS = 3
    """No record, but the report that some are gone."""


class Message(Struct, array_like=True, omit_defaults=True, gc=False):
    """A record as the ledger queues it. Fields may be added at the end only."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers = ()
    kind: Kind = Kind.EVENT
    run: str | None = None
    fanout: str | None = None
    lane: int = 0
    counter: int = 0
    payload: str | None = None
    problem: str | None = None
    list_id: str | None = None
    """That of its fan-out's tokens or values, where it is not the fan-out's own id."""
    attempts: int = 0
    """How often its job has started."""
    company: int = 0
    """If its job may have ended a process: the most jobs that may run there at once, itself included."""

    def identify(self, topic: str, partition: int) -> str:
        """The message's id. The timestamp tells it from a record of an earlier topic of this name."""
        if sender := self.list_id or self.fanout:
            return f"{sender}-{self.counter}"
        return f"{topic}-{partition}-{self.offset}-{self.timestamp}"

    def job_id(self, group: str, topic: str, partition: int, replay: str) -> str:
        return derive_id(group, self.identify(topic, partition), replay)

    def run_id(self, topic: str, partition: int) -> str:
        """Another client's record starts a run of its own."""
        return self.run or LONE_RUN + derive_id(self.identify(topic, partition))

    @property
    def time(self) -> datetime:
        """Another client may have written any number here."""
        return datetime.fromtimestamp(min(max(self.timestamp, 0) / 1000, _YEAR_9999), UTC)

    @property
    def token(self) -> Any:
        return json.decode(self.value).get("token") if self.kind == Kind.CALL and self.value else None

    def refused(self, why: str) -> "Message":
        """The same record as a dead letter: it belongs to no run, and holds no key."""
        problem = f"the message at offset {self.offset} cannot be read: {printable(why)}"
        return Message(
            self.offset, self.timestamp, None, self.value, self.headers, Kind.UNREADABLE, problem=problem
        )


def key_bytes(key: str | bytes) -> bytes:
    if not isinstance(key, str | bytes):
        raise DataError(f"a key must be text or bytes, not {type(key).__name__}")
    data = key if isinstance(key, bytes) else key.encode(errors="surrogateescape")
    if len(data) > limits.KEY_BYTES:
        raise DataError(f"the key takes {len(data):,} bytes, and the limit is {limits.KEY_BYTES:,}")
    return data


def _envelope(kind: bytes, run: str, lane: str = "") -> list[tuple[str, bytes | None]]:
    source = f"/tokenbus/{quote(run, safe='')}{lane}".encode()
    return [("ce_specversion", b"1.0"), ("ce_type", kind), ("ce_source", source)]


def lone_event(run: str, key: bytes | None, value: bytes, headers: Headers) -> Outgoing:
    """An event that stands for itself, with no row in the ledger."""
    return key, value, [*_envelope(EVENT_TYPE, run), ("ce_id", run.encode()), *headers]


def shared_key(fanout: FanOut) -> bytes | None:
    """The key that the fan-out has in common with others, if any."""
    return SINGLE_KEY if fanout.target.single else fanout.key


def lane_key(fanout: FanOut, lane: int) -> bytes | None:
    key = shared_key(fanout)
    if key is None and fanout.ordered and fanout.total > 1:
        key = fanout.id.encode()
    return key + b"/%d" % lane if key is not None and fanout.lanes > 1 else key


def encode(fanout: FanOut, lane: int, counters: range, items: list[bytes]) -> Iterator[Outgoing]:
    """The records of one lane, from counters with their tokens (as JSON) or values."""
    is_call = fanout.form not in ("event", "lines")
    shared = [
        *_envelope(CALL_TYPE if is_call else EVENT_TYPE, fanout.run, f"/{fanout.id}/{lane}"),
        *fanout.headers,
    ]
    key, name = lane_key(fanout, lane), (fanout.list_id or fanout.id).encode() + b"-"
    numbers = json.encode(list(counters))[1:-1].split(b",")
    if is_call:
        shared.append(("content-type", b"application/json"))
        payload = b',"payload":"%s"' % fanout.payload.encode() if fanout.payload else b""
        value = b'{"counter":%s' + payload + (b"%s}" if fanout.form == "single" else b',"token":%s}')
        items = list(map(value.__mod__, zip(numbers, items, strict=True)))
    elif fanout.encoding:
        items = [line.decode().encode(fanout.encoding) for line in items]
    values = [None] if fanout.tombstone and not is_call else items
    return (  # one at a time, or the garbage collector would take longer than the sending
        (key, item, [*shared, ("ce_id", name + number), ("ce_sequence", number.zfill(12))])
        for number, item in zip(numbers, values, strict=True)
    )


def decode(records: Iterable[Record]) -> list[Message]:
    """Whatever a record holds, it becomes a message: a call, an event, or one that cannot be read."""
    return [
        _with_headers(each) if each.headers else Message(each.offset, each.timestamp, each.key, each.value)
        for each in records
    ]


@lru_cache(maxsize=1024)
def _source(source: bytes, id_start: bytes) -> tuple[str, str | None, int, str | None] | None:
    """Read the run, the fan-out, the lane and the token list from `ce_source` and the start of `ce_id`."""
    match = _SOURCE.fullmatch(source)
    if not match or not (run := unquote(match[1].decode())).isprintable():
        return None
    if not match[2]:
        return run, None, 0, None
    listed = _LIST.fullmatch(id_start)
    return (
        run,
        match[2].decode(),
        int(match[3]),
        listed[1].decode() if listed and listed[1] != match[2] else None,
    )


def _with_headers(record: Record) -> Message:
    message = Message(record.offset, record.timestamp, record.key, record.value, record.headers)
    headers = dict(record.headers)
    kind = headers.get("ce_type") or b""
    if not kind.startswith(b"tokenbus."):
        return message
    if kind not in (CALL_TYPE, EVENT_TYPE):
        return message.refused(f"this release knows no type {kind[:100].decode(errors='replace')}")
    if not (source := _source(headers.get("ce_source") or b"", (headers.get("ce_id") or b"")[:21])):
        return message.refused("its ce_source names no run")
    message.run, message.fanout, message.lane, message.list_id = source
    if message.fanout or kind == CALL_TYPE:
        sequence = headers.get("ce_sequence") or b""
        if not (message.fanout and sequence.isdigit() and len(sequence) < 19):
            return message.refused("it names no fan-out or no counter")
        message.counter = int(sequence)
    if kind == CALL_TYPE:
        try:
            call = Call.model_validate_json(record.value or b"")
        except ValidationError as error:
            first = error.errors()[0]
            return message.refused(f"its data is no call: {first['msg']} {str(list(first['loc']))[:100]}")
        if call.counter != message.counter:
            return message.refused("its counter differs from its ce_sequence")
        message.kind, message.payload = Kind.CALL, call.payload
    message.headers = [header for header in record.headers if header[0] not in OWN_HEADERS]
    return message
