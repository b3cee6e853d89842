"""Profiles and their routes, as the project file holds them."""

import codecs
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

from tokenbus.contracts import limits
from tokenbus.contracts.described import describe_fields
from tokenbus.contracts.functions import reference_to
from tokenbus.contracts.mongo import MongoImport
from tokenbus.contracts.rate import Rate
from tokenbus.contracts.schedule import Schedule, zone
from tokenbus.contracts.text import suggestion
from tokenbus.contracts.variables import PLACEHOLDER, called

NAME = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,99}$"
TOPIC = r"^[A-Za-z0-9_-][A-Za-z0-9._-]{0,248}$"
START = r"^(earliest|latest|group:[^\x00-\x1f]{1,255})$"
Start = Annotated[str, StringConstraints(pattern=START)]
Name = Annotated[str, StringConstraints(pattern=NAME)]
Topic = Annotated[str, StringConstraints(pattern=TOPIC)]
Function = Annotated[str, StringConstraints(pattern=r"^[\w.-]+:[\w.]+$")]
Text = Annotated[str, StringConstraints(min_length=1)]
if TYPE_CHECKING:  # what may be given; validation makes text and a number of them
    FunctionOrName = str | Callable[..., Any]
    Size = int | str
else:
    FunctionOrName, Size = Function, ByteSize


def check_event_type(name: object) -> None:
    """Raise ValueError unless a user's event may have this type."""
    if not (isinstance(name, str) and 0 < len(name) <= limits.TYPE_CHARACTERS and name.isprintable()):
        raise ValueError(f"an event's type takes 1 to {limits.TYPE_CHARACTERS} printable characters")
    if name.startswith("tokenbus."):
        raise ValueError(f'the type "{name}" begins with "tokenbus.", which is kept for Tokenbus\'s own')


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        json_schema_extra=describe_fields,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,
    )


class Route(Settings):
    """A call from a finished handler to a follow-up profile. With a token list, it is a fan-out."""

    name: Text | None = None
    """What `on_success` and `on_error` refer to. Default: the target or topic."""
    target: str | None = None
    """The profile to call."""
    topic: Topic | None = None
    """The topic to publish events to, in place of a target."""
    parameters: Text | None = None
    """The variable with the token list. Without it, the route makes one call."""
    delimiter: Text = ";"
    """Where a token list that is text is cut."""
    counter: Text | None = None
    """A variable for the number of the call, from 1."""
    msgtype: Literal["persistent", "asynchronous", "synchronous"] = "persistent"
    """Calls run in order, side by side, or in order while the caller waits."""
    content: Literal["as_received", "unpacked", "output"] = "as_received"
    """The follow-up's payload: this job's byte for byte, this job's unpacked, or what the handler wrote."""
    per_sheet: bool = False
    """Run an `output` route once for each sheet."""
    lanes: int = Field(default=1, ge=1, le=1000)
    """Deal the tokens in turn to this many keys, each in order."""
    key: Text | None = None
    """Fan-outs of one key run one after another. It may hold `{name}` variables."""
    on_complete: str | None = None
    """A profile to call once, when every call and all that follows from it is done or skipped."""
    results: bool = False
    """Keep what each call returns, for `job.results()` in `on_complete`."""
    on_success: str | None = None
    """Run only if this earlier route succeeded."""
    on_error: str | None = None
    """Run only if this earlier route ended in error."""

    @property
    def waits(self) -> bool:
        return self.msgtype == "synchronous"

    @property
    def ordered(self) -> bool:
        return self.msgtype != "asynchronous"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        in_key = {called(path.split(".")[0]) for path in PLACEHOLDER.findall(self.key or "")}
        own = {called(name) for name in (self.parameters, self.counter) if name}
        for wrong, why in (
            ((self.target is None) == (self.topic is None), "a route needs either a target or a topic"),
            (self.on_success and self.on_error, "a route takes on_success or on_error, not both"),
            (self.per_sheet and self.content != "output", 'per_sheet needs content = "output"'),
            (self.topic and self.waits, "a route to a topic cannot be synchronous: nobody answers an event"),
            (self.lanes > 1 and self.msgtype != "persistent", 'lanes need msgtype = "persistent"'),
            (self.lanes > 1 and not self.parameters, "lanes need a token list; set parameters"),
            (self.results and not self.on_complete, "results are kept for on_complete; name that profile"),
            (self.results and self.topic, "nobody answers an event, so a route to a topic has no results"),
            (self.key and not self.ordered, "asynchronous calls run in any order, so they take no key"),
            (self.counter and len(own) == 1 and self.parameters, "counter and parameters must differ"),
            (in_key & own, "a key is the same for all calls, so it cannot hold the token or the counter"),
        ):
            if wrong:
                raise ValueError(why)
        return self


class FinalizedRoute(Route):
    """A built-in step's route, whose calls run side by side while the caller waits, and need a last job."""

    finalizer: str
    """The step that runs once when the root fan-out has ended."""

    @property
    def waits(self) -> bool:
        return True


class Profile(Settings):
    """A named step: a Python handler or a MongoDB import, then its routes."""

    handler: FunctionOrName | None = None
    """A plain or async function of a Job, as `module:function`."""
    mongo_import: MongoImport | None = None
    """Import a MongoDB collection, in place of a handler."""
    routes: list[Route] = []
    """What follows the handler, in this order."""
    subscribe: list[Topic] = []
    """Topics to read besides the profile's own, named as Kafka has them."""
    start: Start = "earliest"
    """Where a new subscription begins: "earliest", "latest", or "group:NAME" for a Kafka group's offsets."""
    types: list[Text] = []
    """Run jobs only for events of these types, and for calls. Default: for all events."""
    schedule: str | None = None
    """A cron line, or an interval such as "every 30s". Workers start one run for each tick."""
    timezone: str = "UTC"
    """The zone of the cron line, such as "Europe/Berlin"."""
    rate_limit: str | None = None
    """The most attempts across all workers, evenly spaced, such as "10/s", "30/m" or "500/h"."""
    max_running: int | None = Field(default=None, ge=1, le=1_000_000)
    """The most handlers at work at once, across all workers."""
    batch: int | None = Field(default=None, ge=1, le=100_000)
    """The handler gets a list of up to this many jobs."""
    concurrency: int = Field(default=1, ge=1, le=10_000)
    """The jobs at once in one process: tasks for an async handler, threads for a plain one."""
    lifespan: FunctionOrName | None = None
    """A context manager, as `module:function`, that each process enters once. It gives `job.state`."""
    group: Name | None = None
    """Names the profile's topic and consumer group. Default: the profile's name."""
    transaction: str | None = None
    """A name in [connections]. It gives the handler `job.db`."""
    pool_size: int = Field(default=5, ge=1, le=100)
    """The profile's open transactions in one process. On SQLite it is always 1."""
    single_instance: bool = False
    """Give all the profile's jobs one key."""
    unpack: bool = False
    """Decompress the payload before the handler sees it."""
    unpack_limit: Size | None = Field(default=None, gt=0)
    """What an archive may unpack to. Default: 1 GB, or 200 times its size if that is more."""
    encoding: str = "utf-8"
    """The encoding of the profile's payload and output."""
    backup_days: float = Field(default=7, ge=0, le=36_500)
    """How long a payload is kept after its jobs have ended."""
    retries: int = Field(default=0, ge=0)
    """How often a failed job runs again by itself."""
    retry_delay: float = Field(default=1, ge=0, le=86_400)
    """The seconds before the first retry. The wait doubles each time."""
    retry_for: float = Field(default=86_400, ge=0, le=limits.DELAY_SECONDS)
    """The seconds for which a job may go on raising `Retry`."""
    on_failure: Literal["hold", "continue"] = "hold"
    """Whether a job that has spent its retries holds its key, or is kept as a dead letter."""
    alert: str | None = None
    """A profile to call when a job has spent its retries."""
    lease: float = Field(default=10, ge=1, le=604_800)
    """The seconds for which a job stays with a worker that the ledger does not hear from."""
    timeout: float | None = Field(default=None, gt=0)
    """The seconds after which a handler is stopped and its job fails."""
    memory_limit: Size | None = Field(default=None, gt=0)
    """The resident memory, such as "2GB", at which a handler is stopped and its job fails."""
    log_limit: int = Field(default=100_000, ge=0, le=10_000_000)
    """The characters that are kept of what an attempt prints: its first and its last. 0 keeps no log."""

    @field_validator("log_limit")
    @classmethod
    def _has_room(cls, limit: int) -> int:
        if 0 < limit < 100:
            raise ValueError("it takes at least 100 characters, or 0 to keep no log")
        return limit

    @field_validator("handler", "lifespan", mode="before")
    @classmethod
    def _name_function(cls, value: str | Callable[..., Any] | None) -> Any:
        return reference_to(value) if callable(value) else value

    @field_validator("types")
    @classmethod
    def _users_types(cls, types: list[str]) -> list[str]:
        for each in types:
            check_event_type(each)
        return types

    @field_validator("schedule")
    @classmethod
    def _has_ticks(cls, rule: str | None) -> str | None:
        if rule is not None:
            Schedule(rule, "UTC").check()
        return rule

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        zone(name)
        return name

    @field_validator("rate_limit")
    @classmethod
    def _is_rate(cls, text: str | None) -> str | None:
        if text is not None:
            Rate.parse(text)
        return text

    @field_validator("encoding")
    @classmethod
    def _text_encoding(cls, value: str) -> str:
        try:
            "a".encode(codecs.lookup(value).name)
        except LookupError:
            raise ValueError(f'"{value}" is no text encoding; try "utf-8", "cp1252" or "utf-16"') from None
        return value

    @field_validator("routes")
    @classmethod
    def _name_routes(cls, routes: list[Route]) -> list[Route]:
        """Message ids derive from route names, so each route gets one of its own."""
        given = [route.name for route in routes if route.name]
        named: dict[str, Route] = {}
        for number, route in enumerate(routes, 1):
            if route.name in named:
                raise ValueError(f'two routes have the name "{route.name}"')
            if (after := route.on_success or route.on_error) and after not in named:
                raise ValueError(
                    f'route {number} follows "{after}", which is no earlier route{suggestion(after, named)}'
                )
            name = stem = route.name or route.target or str(route.topic)
            twins = 1
            while not route.name and (name in named or name in given):
                twins += 1
                name = f"{stem}#{twins}"
            named[name] = route.model_copy(update={"name": name})
        return list(named.values())

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.handler is None) == (self.mongo_import is None):
            raise ValueError('a profile needs either handler = "module:function" or a mongo_import table')
        if self.mongo_import and (self.batch or self.transaction):
            raise ValueError("an import takes neither batch nor transaction; its target is its database")
        if self.mongo_import and (self.concurrency > 1 or self.lifespan):
            raise ValueError("an import takes neither concurrency nor lifespan; lanes sets its loads at once")
        if (
            self.mongo_import
            and self.mongo_import.follow
            and (self.routes or self.schedule or self.subscribe)
        ):
            raise ValueError(
                "an import that follows runs no jobs, so it takes no routes, schedule or subscribe"
            )
        if self.timezone != "UTC" and not self.schedule:
            raise ValueError("timezone is that of a schedule; set one, or leave it out")
        if self.batch and any(route.waits for route in self.routes):
            raise ValueError("a batch cannot wait for a synchronous route; leave out one of them")
        return self


class Step(Profile):
    """A profile as the engine runs it. A built-in job, such as an import, may be several steps."""

    if TYPE_CHECKING:
        handler: str | None
        lifespan: str | None
        unpack_limit: int | None
        memory_limit: int | None

    name: str
    owner: str
    """The profile in the project file that this step belongs to."""
    topic: str
    """The name of both its topic and its consumer group."""
    is_built_in: bool = False
    """Its handler is Tokenbus's own, which needs no user's module and reaches no other SQL server."""
    is_finalizer: bool = False
    """Its jobs clean up after a root fan-out, so they run even if that is cancelled."""
    connections: list[str] = []
    """Those that it uses, with its `transaction`."""
    replay_refusal: str | None = None
    """Why its jobs must not be replayed."""
    is_internal: bool = False
    """Only its profile's other steps call it, and its refusal is only of a replay by itself."""
    source: str | None = None
    """A class, as `module:name`, of a source that one of its workers runs. It is named like the topic."""
    has_results: bool = False
    """A route keeps what its handler returns."""

    @property
    def rate(self) -> Rate | None:
        return Rate.parse(self.rate_limit) if self.rate_limit else None

    @property
    def is_limited(self) -> bool:
        """Whether its attempts need the ledger's permission to start."""
        return bool(self.rate_limit or self.max_running)

    @property
    def has_internal_routes(self) -> bool:
        """Whether its routes are part of a built-in job, and so run even in a replay without routes."""
        return any(isinstance(route, FinalizedRoute) for route in self.routes)

    @property
    def topics(self) -> list[str]:
        return list(dict.fromkeys([self.topic, *self.subscribe]))
