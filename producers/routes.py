"""Making a finished handler's routes ready: token lists spooled, payloads converted, fan-outs described."""

import io
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

from msgspec.structs import replace

from tokenbus.backends.payloads import scratch
from tokenbus.backends.stores import Stores
from tokenbus.contracts import limits, messages, variables
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.fanout import FanOut, Leg, Listed, Plan, Role, Target, derive_id, new_digest
from tokenbus.contracts.profile import FinalizedRoute, Route, Step
from tokenbus.contracts.text import suggestion
from tokenbus.producers import spool
from tokenbus.producers.bundler import make_bundle, marked_as_event
from tokenbus.producers.chunks import Chunks
from tokenbus.producers.recode import recode
from tokenbus.producers.spool import Spool, TokenList
from tokenbus.producers.unpack import is_packed, unpacked


@dataclass
class Origin:
    """Where a job stands in its run, which its routes inherit."""

    job: str
    run: str
    parent: str | None = None
    root: str | None = None
    depth: int = 0
    began: float = 0
    awaited: bool = False
    role: Role = "call"
    key: bytes | None = None
    """An event's key."""
    trace: Sequence[tuple[str, bytes]] = ()

    def follow_up(self, fanout_id: str, target: Target, caller: str) -> FanOut:
        """Begin to describe a fan-out that the job starts."""
        if self.depth >= limits.ROUTE_DEPTH:
            raise DataError(
                f"this chain of routes is at the limit of {limits.ROUTE_DEPTH:,} calls; is it a loop?"
            )
        return FanOut(
            id=fanout_id,
            run=self.run,
            target=target,
            role=self.role,
            caller=caller,
            parent=self.parent,
            root=self.root,
            depth=self.depth + 1,
            began=self.began,
            awaited=self.awaited,
        )

    def fanout_id(self, route: Route, sheet: int = 0) -> str:
        return derive_id(self.job, route.name, sheet)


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

    def header(self, name: str) -> bytes | None: ...

    def open_raw(self) -> BinaryIO: ...


class Preparation:
    def __init__(
        self,
        stores: Stores,
        step: Step,
        origin: Origin,
        received: Received,
        values: dict[str, Any],
        sheets: Sequence[BinaryIO],
    ) -> None:
        self._stores, self._step, self._origin, self._config = stores, step, origin, stores.config
        self._received, self._values, self._sheets = received, values, sheets
        self._spools: dict[tuple[str, str], Spool | DataError] = {}
        self._lists: dict[str, Listed] = {}
        self._payloads: dict[object, str] = {}

    def plan(self) -> Plan:
        routes = self._step.routes
        for route in routes if self._values else ():  # first of all, since every route's calls see every list
            self._spool_variable(route)
        legs: list[tuple[Route, Leg]] = []
        possible: dict[str | None, set[str]] = {}
        for route in routes:
            after, needed = (route.on_error, "error") if route.on_error else (route.on_success, "success")
            if after and needed not in possible.get(after, ()):
                continue
            counter = route.counter and variables.called(route.counter)
            leg = Leg(
                route=str(route.name), on_success=route.on_success, on_error=route.on_error, counter=counter
            )
            try:
                sheets = [[sheet] for sheet in self._sheets] if route.per_sheet else [list(self._sheets)]
                leg.fanouts = [self._fanout(route, number, each) for number, each in enumerate(sheets)]
            except DataError as error:
                leg.error = str(error)
            possible[route.name] = (
                {"error"} if leg.error else {"success", "error"} if route.waits else {"success"}
            )
            legs.append((route, leg))
        self._add_variables(legs)
        return Plan(legs=[leg for _, leg in legs])

    def _spool_variable(self, route: Route) -> None:
        name = route.parameters
        value = self._values.get(name or "")
        if not name or value is None or isinstance(value, Chunks) or self._spool_key(route) in self._spools:
            return
        try:
            spooled = spool.tokens(
                self._stores, self._origin.job, value, f'the variable "{name}"', route.delimiter
            )
        except DataError as error:
            self._spools[self._spool_key(route)] = error
            return
        self._spools[self._spool_key(route)] = spooled
        as_text = isinstance(value, str) and len(value) <= spool.INLINE_BYTES
        self._lists.setdefault(
            name, Listed(spooled.total, variables.to_json(value, name)) if as_text else spooled.listed()
        )

    def _spool_key(self, route: Route) -> tuple[str, str]:
        name = str(route.parameters)
        return name, route.delimiter if isinstance(self._values[name], str) else ""

    def _fanout(self, route: Route, number: int, sheets: list[BinaryIO]) -> FanOut:
        origin = self._origin
        callee = self._config.step(route.target) if route.target else None
        target = (
            Target.of(callee) if callee else Target(str(route.topic), backup_days=self._config.history_days)
        )
        fanout = origin.follow_up(origin.fanout_id(route, number), target, self._step.name)
        fanout.route, fanout.headers = route.name, self._headers(route)
        fanout.ordered, fanout.waited_for, fanout.keeps_results = route.ordered, route.waits, route.results
        fanout.counter_variable = route.counter and variables.called(route.counter)
        if route.on_complete:
            fanout.on_complete = Target.of(self._config.step(route.on_complete))
        if route.key:
            fanout.key = messages.key_bytes(variables.fill(route.key, self._values))
        elif not route.parameters and route.ordered and origin.key is not None:
            fanout.key, fanout.carries_key = messages.key_bytes(origin.key), True
        name = route.parameters
        if name and self._values.get(name) is None:
            hint = suggestion(name, self._values.keys() - {name})
            raise DataError(f'the variable "{name}", which holds the token list, is not set{hint}')
        encoding = callee.encoding if callee else "utf-8"
        # A handler that writes output has replaced the tombstone; one that writes none hands it on.
        fanout.tombstone = not (route.content == "output" and sheets) and self._received.is_tombstone
        if not callee and not name:
            self._fill_event(fanout, route, sheets)
        elif not fanout.tombstone and not isinstance(route, FinalizedRoute):
            fanout.payload = self._payload(route, sheets, encoding)
        if name:
            self._fill_tokens(fanout, route, callee, encoding)
        return fanout

    def _headers(self, route: Route) -> list[tuple[str, bytes]]:
        """Give the trace, and what still describes a payload that is handed on as it came."""
        headers = list(self._origin.trace)
        if route.content == "as_received" and not isinstance(route, FinalizedRoute):
            is_event = route.topic and not route.parameters
            for name in ("content-type", "ce_type") if is_event else ("content-type",):
                if (value := self._received.header(name)) and not value.startswith(b"tokenbus."):
                    headers.append((name, value))
        return headers

    def _fill_tokens(self, fanout: FanOut, route: Route, callee: Step | None, encoding: str) -> None:
        name = str(route.parameters)
        if isinstance(recipe := self._values[name], Chunks):
            fanout.form, spooled = "chunks", self._chunks(recipe, fanout.payload, callee, encoding)
            self._lists.setdefault(name, spooled.listed())
        elif isinstance(found := self._spools[self._spool_key(route)], DataError):
            raise found
        else:
            fanout.form, spooled = "tokens", found
        fanout.token_variable = variables.called(name)
        lanes = route.lanes if route.ordered else self._config.kafka.partitions
        fanout.lanes = 1 if fanout.target.single else lanes
        spooled.fill(fanout)

    def _chunks(self, recipe: Chunks, payload: str | None, callee: Step | None, encoding: str) -> Spool:
        """Cut the very bytes that the follow-up will open."""
        if not payload:
            raise DataError("the job has no payload to cut into chunks")
        with self._stores.payloads.open(payload) as stored, scratch(self._config) as plain:
            source = stored
            if callee and callee.unpack and is_packed(stored):
                shutil.copyfileobj(unpacked(stored, callee.unpack_limit), plain, 1024 * 1024)
                plain.seek(0)
                source = plain
            return spool.tokens(self._stores, self._origin.job, recipe.cut(source, encoding), "the chunks")

    def _write(self, route: Route, sheets: list[BinaryIO], encoding: str, sink: BinaryIO) -> None:
        if route.content == "output":
            for sheet in sheets:
                sheet.seek(0)
            recode(sheets, sink, self._step.encoding, encoding)
            return
        with self._received.open_raw() as source:
            if route.content == "as_received":
                shutil.copyfileobj(source, sink, 1024 * 1024)
            else:
                recode([unpacked(source, self._step.unpack_limit)], sink, self._step.encoding, encoding)

    def _payload(self, route: Route, sheets: list[BinaryIO], encoding: str) -> str | None:
        """The stored payload of a route's calls. Routes that need the same bytes share them."""
        if route.content != "output":
            if not self._received.exists:
                return None
            if self._received.backup and (route.content == "as_received" or self._is_as_wanted(encoding)):
                return self._received.backup
        same = (
            route.content if route.content == "as_received" else (route.content, encoding, *map(id, sheets))
        )
        if same not in self._payloads:
            with self._stores.new_file("payload", self._origin.job) as (name, sink):
                self._write(route, sheets, encoding, sink)
            self._payloads[same] = name
        return self._payloads[same]

    def _is_as_wanted(self, encoding: str) -> bool:
        with self._received.open_raw() as source:
            return encoding == self._step.encoding and not is_packed(source)

    def _fill_event(self, fanout: FanOut, route: Route, sheets: list[BinaryIO]) -> None:
        """A small event is the record's value, so that any client can read it."""
        fanout.is_streamed = route.topic not in self._config.unbundled_topics
        try:
            value = self._small_value(route, sheets)
        except OverflowError:
            fanout.payload, fanout.headers = (
                self._payload(route, sheets, "utf-8"),
                marked_as_event(fanout.headers),
            )
            return
        fanout.form, fanout.outbox = "event", value
        if fanout.is_streamed:
            make_bundle(fanout)
        else:
            fanout.name_list(new_digest(fanout.outbox).digest())

    def _small_value(self, route: Route, sheets: list[BinaryIO]) -> bytes:
        """Give a route's content, or raise OverflowError if a record cannot hold it."""
        at_hand = self._received.value if route.content == "as_received" else None
        if at_hand is not None and len(at_hand) <= limits.EVENT_BYTES:
            return at_hand
        sink = _Small()
        self._write(route, sheets, "utf-8", sink)
        return sink.getvalue()

    def _add_variables(self, legs: list[tuple[Route, Leg]]) -> None:
        if not self._values:
            return
        listed = {route.parameters for route in self._step.routes}
        values = {**self._values, **self._lists}
        for name, value in self._values.items():
            if isinstance(value, TokenList) and name not in self._lists:
                values[name] = value.listed
            elif name in listed and name not in self._lists:
                del values[name]
        cleared = set[str | None]()
        for route, leg in legs:
            cleared.add(leg.counter)
            try:
                handed = {
                    name: value for name, value in variables.handed_on(values).items() if name not in cleared
                }
                lists = {name: value for name, value in handed.items() if isinstance(value, Listed)}
                packed = variables.pack({name: value for name, value in handed.items() if name not in lists})
            except DataError as error:
                leg.fanouts, leg.error = [], leg.error or str(error)
                continue
            for fanout in leg.fanouts:
                fanout.variables, fanout.lists = packed, lists
                if isinstance(route, FinalizedRoute):
                    fanout.finalizer = self._finalizer(route, fanout)

    def _finalizer(self, route: FinalizedRoute, calls: FanOut) -> FanOut:
        return replace(
            calls,
            id=derive_id(calls.root, route.finalizer, self._values.get("closing_key")),
            target=Target.of(self._config.step(route.finalizer)),
            role="closing",
            parent=calls.root,
            finalizes=calls.root,
            root=None,
            form="single",
            total=1,
            list_id=None,
            outbox=None,
            spool=None,
            lanes=1,
            lists={},
            token_variable=None,
            waited_for=False,
        )


class _Small(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > limits.EVENT_BYTES:
            raise OverflowError
        return super().write(data)
