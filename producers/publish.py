"""`publish`: from what a user hands in to messages on the bus."""

import asyncio
import io
import os
import random
import re
import secrets
import shlex
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any, BinaryIO, cast

from msgspec.structs import replace
from pydantic import BaseModel

from tokenbus.backends import tracing
from tokenbus.backends.bus import RefusedError
from tokenbus.backends.ledger import files
from tokenbus.backends.processes import Identity
from tokenbus.backends.stores import Stores
from tokenbus.contracts import limits, messages, variables
from tokenbus.contracts.errors import DataError, OutageError, UsageError
from tokenbus.contracts.fanout import FanOut, Target, derive_id, new_digest
from tokenbus.contracts.profile import TOPIC
from tokenbus.producers import spool
from tokenbus.producers.lines import read_lines
from tokenbus.producers.relay import Relay
from tokenbus.producers.rounds import partition_of

Data = bytes | str | os.PathLike[str] | IO[bytes] | BaseModel | Mapping[str, Any] | list[Any] | None
"""Bytes, text, a file's path, an open binary file, or something to write as JSON."""
Tokens = Iterable[Any] | os.PathLike[str] | IO[bytes]
"""JSON values, text to cut at `;`, or a file with one token a line."""
_DELAYED_KEYS_SECONDS, _LEDGER_OUTAGE_SECONDS = 1, 30


@dataclass
class Publication:
    topic: str
    data: Data = None
    key: str | bytes | None = None
    id: str | None = None
    headers: Mapping[str, str | bytes] = field(default_factory=dict)
    vars: Mapping[str, Any] = field(default_factory=dict)
    tokens: Tokens | None = None
    lines: bool = False
    stored: bool = False
    """Store the payload however small it is, so that `backup_days` decides how long it stays."""


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"


def opened(data: Any, encoding: str) -> AbstractContextManager[BinaryIO]:
    if isinstance(data, os.PathLike):
        try:
            return open(data, "rb")
        except OSError as error:
            raise UsageError(f"cannot read {data}: {error.strerror}") from None
    if isinstance(data, io.TextIOBase):
        raise UsageError('open the file in binary mode ("rb"), or pass its path')
    return (
        nullcontext(cast(BinaryIO, data)) if hasattr(data, "read") else io.BytesIO(_as_bytes(data, encoding))
    )


def _as_bytes(data: Any, encoding: str) -> bytes:
    if data is None or isinstance(data, bytes | bytearray | memoryview):
        return bytes(data or b"")
    if isinstance(data, BaseModel):
        data = data.model_dump_json(by_alias=True)
    elif not isinstance(data, str):
        data = variables.to_json(data, "the data").decode()
    try:
        return str(data).encode(encoding)
    except UnicodeEncodeError as error:
        raise DataError(f"the data does not fit the profile's encoding: {error}") from None


def header_list(given: Mapping[str, str | bytes]) -> list[tuple[str, bytes]]:
    if taken := messages.OWN_HEADERS.intersection(given):
        raise UsageError(f'Tokenbus sets the header "{min(taken)}" itself')
    if not all(isinstance(value, str | bytes) for value in given.values()):
        raise UsageError("the value of a header must be text or bytes")
    headers = {
        name: v if isinstance(v, bytes) else v.encode(errors="surrogateescape") for name, v in given.items()
    }
    if (
        size := sum(len(name.encode()) + len(value) for name, value in headers.items())
    ) > limits.HEADERS_BYTES:
        raise UsageError(f"the headers take {size:,} bytes, and the limit is {limits.HEADERS_BYTES:,}")
    return list(headers.items())


class Publisher:
    def __init__(self, stores: Stores) -> None:
        self._stores, self._config = stores, stores.config
        self._relay = Relay(stores, f"publisher-{secrets.token_hex(6)}")
        self._delayed_keys: dict[str, tuple[float, set[bytes]]] = {}
        """For each topic: until when this is trusted, and the keys that wait for a refused fan-out."""

    @cached_property
    def _process(self) -> Identity:
        return Identity.of()

    async def publish(self, what: Publication, *, deliver: bool = True) -> str:
        """Gives the run's id. Without `deliver` the messages stay in the outbox, for a worker to send."""
        try:
            with tracing.publish_span(self._config, what.topic) as traceparent:
                if traceparent:
                    what.headers = {"traceparent": traceparent, **what.headers}
                return await self._publish(what, deliver)
        except DataError as error:
            raise UsageError(str(error)) from None
        except UnicodeEncodeError as error:
            raise UsageError(f"{error.object[:100]!r} is not valid text") from None

    async def _publish(self, what: Publication, deliver: bool) -> str:
        step = self._config.step_on(what.topic)
        if not step and not re.fullmatch(TOPIC, what.topic):
            raise UsageError(f'"{what.topic[:300]}" is no topic name: use letters, digits, ".", "_" and "-"')
        if what.topic == f"{self._config.prefix}_ledger":
            raise UsageError(f'the topic "{what.topic}" is Tokenbus\'s own')
        if not isinstance(what.id, str | None):
            raise UsageError(f"an id must be text, not {type(what.id).__name__}")
        if what.lines and what.tokens is not None:
            raise UsageError("publish takes tokens or lines, not both")
        if what.id is not None and not (0 < len(what.id) <= limits.ID_CHARACTERS and what.id.isprintable()):
            raise UsageError(f"an id takes 1 to {limits.ID_CHARACTERS} printable characters")
        key = None if what.key is None else messages.key_bytes(what.key)
        headers = header_list(what.headers)
        if isinstance(what.data, BaseModel | Mapping | list) and "content-type" not in what.headers:
            headers.append(("content-type", b"application/json"))
        target = Target.of(step) if step else Target(what.topic, backup_days=self._config.history_days)
        partitions = await self._relay.partitions(target.topic)

        in_memory = not isinstance(what.data, os.PathLike) and not hasattr(what.data, "read")
        if in_memory and not (step or what.id or what.vars or what.lines) and what.tokens is None:
            what.data = value = _as_bytes(what.data, "utf-8")
            if len(value) <= limits.EVENT_BYTES and not (
                key is not None and await self._is_delayed(target.topic, key)
            ):
                run = messages.LONE_RUN + secrets.token_hex(10)
                partition = random.randrange(partitions) if key is None else partition_of(key, partitions)
                await self._relay.send(
                    target.topic, {partition: [messages.lone_event(run, key, value, headers)]}
                )
                return run

        run = what.id or new_run_id()
        fanout = FanOut(
            id=derive_id(self._stores.ledger.id, target.topic, run),
            run=run,
            target=target,
            key=key,
            carries_key=key is not None,
            headers=headers,
            variables=variables.pack(what.vars),
        )
        await asyncio.to_thread(self._record, fanout, what, step.encoding if step else None)
        if deliver and not await self._relay.deliver(fanout):
            await self._raise_if_held(fanout)
        return run

    async def _is_delayed(self, topic: str, key: bytes) -> bool:
        """Whether an event of this key must go through the outbox, to stay behind a refused fan-out."""
        expires, keys = self._delayed_keys.get(topic, (0.0, set()))
        if time.monotonic() > expires:
            try:
                keys = await asyncio.wait_for(self._stores.ledger.delayed_keys.aio(topic), 2)
                trusted = _DELAYED_KEYS_SECONDS
            except (OutageError, TimeoutError):  # a lone event needs no ledger otherwise
                trusted = _LEDGER_OUTAGE_SECONDS
            self._delayed_keys[topic] = time.monotonic() + trusted, keys
        return key in keys

    async def _raise_if_held(self, fanout: FanOut) -> None:
        if not (refused := await self._stores.ledger.refusal_holding.aio(fanout.id)):
            return
        self._delayed_keys.pop(refused.topic, None)
        if refused.id == fanout.id:
            fate = f"Run {fanout.run} is held, with what is unsent of it"
        else:
            fate = f"That holds run {refused.run}, and run {fanout.run} is queued behind it on the same key"
        command = shlex.join(["tokenbus", "retry", refused.run])
        raise RefusedError(
            f"{refused.error}. {fate}. Fix the cause and retry (or skip, or cancel): {command}"
        )

    def _record(self, fanout: FanOut, what: Publication, encoding: str | None) -> None:
        ledger = self._stores.ledger
        if what.id and ledger.is_published(fanout.id):
            if ledger.refusal_holding(fanout.id):  # repeating the publish tries it again
                ledger.retry_send(fanout.id)
            return
        holder = files.publisher(time.time(), self._process)
        try:
            fanout = self._filled(fanout, what, encoding, holder)
        except BaseException:
            ledger.release_files([holder])
            raise
        topic, steps = fanout.target.topic, self._config.steps.values()
        ledger.publish(fanout, holder, [s for s in steps if topic in s.subscribe and s.start != "latest"])

    def _filled(self, fanout: FanOut, what: Publication, setting: str | None, holder: str) -> FanOut:
        encoding = setting or "utf-8"
        with opened(what.data, encoding) as source:
            if what.lines:
                name = str(what.data) if isinstance(what.data, os.PathLike) else "the input"
                lines = spool.write(self._stores, holder, read_lines(source, setting, name))
                fanout = replace(fanout, form="lines", encoding=None if encoding == "utf-8" else encoding)
                lines.fill(fanout)
                return fanout
            if what.tokens is not None:
                fanout = replace(fanout, form="tokens", token_variable=variables.called("token"))
                self._tokens(what.tokens, setting, holder).fill(fanout)
            head = bytearray()
            while len(head) <= limits.EVENT_BYTES and (more := source.read(limits.EVENT_BYTES + 1)):
                head += more
            if what.tokens is None and not what.stored and len(head) <= limits.EVENT_BYTES:
                fanout.name_list(new_digest(bytes(head)).digest())
                return replace(fanout, form="event", outbox=bytes(head))
            fanout = replace(
                fanout, headers=[header for header in fanout.headers if header[0] != "content-type"]
            )
            if what.data is None:
                return fanout
            with self._stores.new_file("payload", holder) as (name, sink):
                sink.write(head)
                shutil.copyfileobj(source, sink, 1024 * 1024)
            return replace(fanout, payload=name)

    def _tokens(self, tokens: Tokens, encoding: str | None, holder: str) -> spool.Spool:
        if not isinstance(tokens, os.PathLike) and not hasattr(tokens, "read"):
            return spool.tokens(self._stores, holder, tokens, "tokens")
        name = str(tokens) if isinstance(tokens, os.PathLike) else "the token file"
        with opened(tokens, "utf-8") as source:
            trimmed = (
                line.decode().strip() for block in read_lines(source, encoding, name) for line in block
            )
            return spool.tokens(self._stores, holder, filter(None, trimmed), name)
