"""A fan-out and a job's route plan, as the ledger and receipts store them (MessagePack maps)."""

import hashlib
from typing import Any, Literal

from msgspec import Struct

from tokenbus.contracts.profile import Step

Form = Literal["single", "tokens", "chunks", "event", "lines"]
"""One call; a call per token; a call per chunk of the payload; one value; or a value per line."""
Role = Literal["call", "completion", "alert", "closing", "replay"]


def derive_id(*parts: object) -> str:
    """An id that is the same each time, so that a second attempt cannot start the same work twice."""
    return hashlib.blake2b(repr(parts).encode(errors="backslashreplace"), digest_size=10).hexdigest()


class Target(Struct, omit_defaults=True):
    """Where messages go. A profile's group counts them; a bare topic has no group."""

    topic: str
    profile: str | None = None
    backup_days: float = 0
    single: bool = False

    @classmethod
    def of(cls, step: Step) -> "Target":
        return cls(step.topic, step.name, step.backup_days, step.single_instance)

    @property
    def group(self) -> str | None:
        return self.topic if self.profile else None


class Listed(Struct, omit_defaults=True):
    """A variable that holds a whole token list: as JSON when short, else as its spool file."""

    count: int
    json: bytes | None = None
    file: str | None = None


class FanOut(Struct, kw_only=True, omit_defaults=True):
    """Everything that Tokenbus sends is one, a single call included. It never changes once begun."""

    id: str
    run: str
    target: Target
    role: Role = "call"
    caller: str | None = None
    route: str | None = None
    parent: str | None = None
    """The fan-out whose completion waits for this one."""
    scope: str | None = None
    """The outermost fan-out with a token list, which may be this one."""
    depth: int = 0
    began: float = 0
    """When the run began, by the ledger's clock."""
    awaited: bool = True
    """False below a topic's subscriber, for which no run waits."""

    form: Form = "single"
    total: int = 1
    outbox: bytes | None = None
    """The tokens or values, one a line, when they are few."""
    spool: str | None = None
    """The stored file that holds them otherwise."""
    payload: str | None = None
    tombstone: bool = False
    """It hands on a record that had no value. As an event it has none either."""
    headers: list[tuple[str, bytes]] = []
    encoding: str | None = None
    """What lines, which are spooled as UTF-8, are sent as."""

    key: bytes | None = None
    carries_key: bool = False
    """The key is an event's, which routes with no tokens pass on."""
    ordered: bool = True
    lanes: int = 1

    variables: bytes = b"{}"
    lists: dict[str, Listed] = {}
    overrides: dict[str, Any] = {}
    """Variables that were known only after the handler: counters, and what on_complete is told."""
    token_variable: str | None = None
    counter_variable: str | None = None

    waited_for: bool = False
    on_complete: Target | None = None
    closer: "FanOut | None" = None
    """A job to run once when the scope has ended, before the scope's on_complete."""
    closes: str | None = None
    """For a closing job: its scope."""
    routes: bool = True
    """False for a replay whose jobs take no routes."""

    @property
    def call_files(self) -> list[str]:
        """The stored files that its calls need."""
        return [name for name in (self.payload, self.spool) if name]

    @property
    def list_files(self) -> list[str]:
        """The stored files that its variables refer to."""
        return [listed.file for listed in self.lists.values() if listed.file]


class Leg(Struct, kw_only=True, omit_defaults=True):
    """One route of one job, made ready: its fan-outs (one a sheet), or why it has none."""

    route: str
    on_success: str | None = None
    on_error: str | None = None
    counter: str | None = None
    fanouts: list[FanOut] = []
    error: str | None = None


class Plan(Struct, kw_only=True):
    """What follows a finished handler."""

    version: int = 1
    legs: list[Leg] = []
    void: bool = False
    """The job's transaction was rolled back, so only its on_error routes run."""
    results: bytes | None = None
    """For a closing job: the variables that it set, for the scope's on_complete."""


class Answer(Struct):
    """How a synchronous fan-out ended."""

    error: str | None = None
    counter: int | None = None
