"""What imports keep in the target database: each table's columns and marks, and each unfinished run."""

import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from tokenbus.consumers.mongo.decode.rows import Tally
from tokenbus.consumers.mongo.schema.columns import Column, Layout
from tokenbus.consumers.mongo.targets.base import Table, Target
from tokenbus.consumers.mongo.targets.records import RECORDS
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.mongo import Mode

T = TypeVar("T")

FORMAT = 1
_ABANDONED_SECONDS = 30 * 86_400  # for runs of other ledgers, which cannot be asked
_PIECE_BYTES = 1 << 20  # well below MySQL's largest statement


def digest(*parts: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="deterministic")).hexdigest()[:16]


def _readable(format_: int, body: bytes) -> bytes:
    if format_ > FORMAT:
        raise DataError(f"{RECORDS.name} was written by a newer Tokenbus; upgrade this one")
    return body


@dataclass
class History:
    """What earlier imports have left of a table."""

    columns: list[Column] = field(default_factory=list)
    marks: dict[str, str] = field(default_factory=dict)  # by query
    written: float = 0  # when the newest run that was published began
    replaced: float = 0  # the same, among those that replaced the rows
    backfilled: list[str] = field(default_factory=list)  # labels whose values have been taken out of `_extra`
    selections: list[str] = field(default_factory=list)  # up to two of the `Part.selection`s of its rows


@dataclass
class Run:
    """All imports into one table under one scope."""

    id: str
    table: Table
    scope: str
    ledger: str
    began: float
    mode: Mode
    shared: dict[str, str]  # the variables that are the same in all its parts, each with a digest
    summary: dict[str, Any] | None = None  # set when it has ended
    renaming: str | None = None  # it has not ended while this table exists

    @property
    def prefix(self) -> str:
        return f"tokenbus_stage_{self.id}_"

    def stage(self, name: str) -> Table:
        return self.table.beside(self.prefix + name)


@dataclass(frozen=True)
class Part:
    """One import of a run."""

    id: str
    layout: Layout
    planned: float
    ranges: int
    source: str
    missing: bool
    unique: bool  # two of its documents with one `_id` are the same document
    query: str  # a digest
    mark: str | None
    partial: bool  # it read from a mark
    time_limit: float | None
    selection: str = ""  # a digest of the collection and the filter or pipeline

    @property
    def stage(self) -> str:
        return digest(
            [(c.name, c.label, c.type, c.limits) for c in self.layout.columns],
            self.layout.key,
            self.layout.key_family,
        )


@dataclass(frozen=True)
class Loaded:
    """What one load has done."""

    part: str
    staged: int
    aside: int
    tally: Tally
    shared_id: str | None = None  # an `_id` that a document outside the query has too, on another shard
    reading: tuple[float, float] | None = None  # when it began and ended


class Catalog:
    def __init__(self, target: Target) -> None:
        self.target, self._db = target, target.db

    def exists(self) -> bool:
        return sa.inspect(self._db).has_table(RECORDS.name)

    def create(self) -> None:
        RECORDS.create(self._db, checkfirst=True)

    def _where(self, kind: str, owner: str, prefix: str = "") -> list[sa.ColumnElement[bool]]:
        return [RECORDS.c.kind == kind, RECORDS.c.owner == owner, RECORDS.c.name.like(f"{prefix}%")]

    def _add(self, kind: str, owner: str, name: str, body: bytes, seconds: float | None = None) -> None:
        row = {"kind": kind, "owner": owner, "name": name, "format": FORMAT, "seconds": seconds, "body": body}
        self._db.execute(RECORDS.insert(), row)

    def _put(self, kind: str, owner: str, name: str, value: Any, seconds: float | None = None) -> None:
        key = (RECORDS.c.kind == kind, RECORDS.c.owner == owner, RECORDS.c.name == name)
        body = msgspec.json.encode(value)
        update = RECORDS.update().where(*key).values(format=FORMAT, body=body, seconds=seconds)
        if not self._db.execute(update).rowcount:
            self._add(kind, owner, name, body, seconds)

    def _bodies(
        self, kind: str, owner: str, prefix: str = "", page: int = 200
    ) -> Iterator[tuple[str, bytes]]:
        after = ""
        query = sa.select(RECORDS.c.name, RECORDS.c.format, RECORDS.c.body).where(
            *self._where(kind, owner, prefix)
        )
        while True:
            rows = self._db.execute(query.where(RECORDS.c.name > after).order_by("name").limit(page)).all()
            for after, format_, body in rows:
                yield after, _readable(format_, body)
            if len(rows) < page:
                return

    def _get(self, type_: type[T], kind: str, owner: str) -> Iterator[T]:
        return (msgspec.json.decode(body, type=type_) for _, body in self._bodies(kind, owner))

    def history(self, table: Table) -> History:
        return next(self._get(History, "table", digest(self.target.canonical(table))), History())

    def save_history(self, table: Table, history: History) -> None:
        self._put("table", digest(self.target.canonical(table)), "history", history)

    def run(self, id_: str) -> Run | None:
        return next(self._get(Run, "run", id_), None)

    def runs(self) -> list[Run]:
        """A newer release's run is refused, not passed over: it may be filling the same table."""
        rows = self._db.execute(sa.select(RECORDS.c.format, RECORDS.c.body).where(RECORDS.c.kind == "run"))
        return [msgspec.json.decode(_readable(*row), type=Run) for row in rows.all()]

    def save_run(self, run: Run) -> None:
        self._put("run", run.id, run.ledger, run)

    def parts(self, run: Run) -> list[Part]:
        return sorted(self._get(Part, "part", run.id), key=lambda part: part.planned)

    def save_part(self, run: Run, part: Part, seconds: float) -> None:
        self._put("part", run.id, part.id, part, seconds)

    def loads(self, run: Run) -> Iterator[Loaded]:
        return self._get(Loaded, "load", run.id)

    def save_load(self, run: Run, job: str, loaded: Loaded, seconds: float) -> None:
        self._add("load", run.id, loaded.part + digest(job), msgspec.json.encode(loaded), seconds)

    def seconds(self, run: Run, part: str) -> float:
        """How long MongoDB has read for this part."""
        total = sa.select(sa.func.sum(RECORDS.c.seconds))
        return sum(self._db.scalar(total.where(*self._where(k, run.id, part))) or 0 for k in ("part", "load"))

    def set_aside(self, run: Run, part: str, job: str, number: int, documents: bytes) -> None:
        for piece, at in enumerate(range(0, len(documents), _PIECE_BYTES)):
            name = f"{part}{digest(job)}{number:010}{piece:04}"
            self._add("aside", run.id, name, documents[at : at + _PIECE_BYTES])

    def aside(self, run: Run, part: Part) -> Iterator[bytes]:
        """The part's documents that were set aside, in batches."""
        pieces: list[bytes] = []
        size = 0
        for name, body in self._bodies("aside", run.id, part.id, page=8):
            if name.endswith("0000") and size >= _PIECE_BYTES:
                yield b"".join(pieces)
                pieces, size = [], 0
            pieces.append(body)
            size += len(body)
        if pieces:
            yield b"".join(pieces)

    def clear(self, run: Run, *more: str) -> None:
        """Drop the run's staging tables and records. Its own record stays, unless `more` names it."""
        for name in self.target.tables(run.table.schema, run.prefix):
            self.target.drop(run.table.beside(name))
        kinds = ("part", "load", "aside", *more)
        self._db.execute(RECORDS.delete().where(RECORDS.c.kind.in_(kinds), RECORDS.c.owner == run.id))

    def sweep(self, ledger: str, is_open: Callable[[str], bool]) -> None:
        """Remove what is left of runs that have ended."""
        is_open = cache(is_open)  # a fan-out may have a run for each of many tables
        for run in self.runs():
            ended = (
                not is_open(run.scope)
                if run.ledger == ledger
                else time.time() - run.began > _ABANDONED_SECONDS
            )
            if ended:
                self.clear(run, "run")
