"""A ledger transaction, and how it runs SQLAlchemy Core statements.

A statement is given as a lambda, and its values by name:

    tx.one(lambda: select(SLICES).where(SLICES.c.id == P.id), id=7)

It is built and compiled once, and then goes straight to the driver. A fan-out takes dozens of statements,
and building and executing each through SQLAlchemy would cost several times what the database does.
"""

import importlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Protocol, Self, TypeVar

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    Connection,
    Table,
    Text,
    cast,
    func,
    insert,
    literal_column,
    update,
)

from tokenbus.backends.sql.database import Access, LedgerDatabase, in_parts

Statement = Callable[[], ClauseElement] | ClauseElement
"""A lambda that uses no local variable; or a statement itself, where its shape depends on the call."""
Row = Any
"""A named tuple."""

_COMPILED: dict[Hashable, str] = {}


class _Parameters:
    def __getattr__(self, name: str) -> ColumnElement[Any]:
        return literal_column(f":{name}")


P = _Parameters()
"""`P.name` stands for the value of that name. `P.now` is the ledger's time."""


def among(column: ColumnElement[Any], values: ColumnElement[Any]) -> ColumnElement[bool]:
    """Test a column against a parameter that is a list."""
    return column.bool_op("IN")(values)


def contains(column: ColumnElement[Any], text: ColumnElement[Any]) -> ColumnElement[bool]:
    """Test whether a column has a parameter's text in it, in any case. Unlike LIKE, it knows no wildcards."""
    lowered = func.lower(column)
    return func.replace(lowered, func.lower(cast(text, Text)), "") != lowered


class Pending(Protocol):
    """Changes that gather during a transaction, to be written together before it commits."""

    def __init__(self, tx: "Tx") -> None: ...

    def flush(self) -> None: ...


Gathered = TypeVar("Gathered", bound=Pending)


class Tx:
    """`skew` is added to the database's time."""

    def __init__(self, connection: Connection, database: LedgerDatabase, access: Access, skew: float) -> None:
        self.outcome_files = database.outcome_files
        self.after_commit: list[Callable[[], None]] = []
        self._skew = skew
        self._connection, self._database, self._access = connection, database, access
        self._driver = connection.connection
        self.dialect = database.engine.dialect.name
        self.now = math.nan
        self.has_work = self.has_filled_outbox = False
        """Whether it has given a runner, or the relay, something new to do."""
        self._locks: set[str] = set()
        self._pending: dict[type[Pending], Pending] = {}

    def begin(self, locks: Collection[str] = ()) -> Self:
        self.now = self._database.begin(self._connection, self._access, locks) + self._skew
        self._locks, self._began = set(locks), time.monotonic()
        return self

    def time(self) -> float:
        """Give the ledger's time, which has moved on since `now`."""
        return self.now + time.monotonic() - self._began

    def flush(self) -> None:
        """Write the pending changes."""
        for pending in list(self._pending.values()):
            pending.flush()

    def commit(self) -> None:
        self.flush()
        self._database.execute(self._driver, "COMMIT", {})
        while self.after_commit:
            self.after_commit.pop()()

    def next_step(self) -> None:
        """Commit what has been done, let others at the ledger, and go on in a new transaction."""
        self.commit()
        time.sleep(0.005)
        self.begin()

    def pending(self, kind: type[Gathered]) -> Gathered:
        """Give this transaction's one instance of a kind of pending changes."""
        if kind not in self._pending:
            self._pending[kind] = kind(self)
        found: Gathered = self._pending[kind]  # type: ignore[assignment]
        return found

    def lock(self, names: Iterable[str]) -> None:
        """Wait until no other transaction has any of these names, and keep them to the end."""
        if self._access is not Access.EXCLUSIVE and (new := set(names) - self._locks):
            self._database.lock(self._connection, new)
            self._locks |= new

    def _sql(self, statement: Statement, key: Hashable = None) -> str:
        if isinstance(statement, ClauseElement):
            dialect = _compiling_dialect(self.dialect)
            return str(statement.compile(dialect=dialect, compile_kwargs={"literal_binds": True}))
        name = self.dialect, key or statement.__code__
        if name not in _COMPILED:
            assert key or not statement.__closure__, "a local variable would stay as it is now; use P"
            _COMPILED[name] = self._sql(statement())
        return _COMPILED[name]

    def all(self, statement: Statement, /, **values: Any) -> list[Row]:
        return self._database.execute(self._driver, self._sql(statement), {"now": self.now, **values})

    def run(self, statement: Statement, /, **values: Any) -> None:
        self.all(statement, **values)

    def one(self, statement: Statement, /, **values: Any) -> Row:
        """Give the first row, or None."""
        return next(iter(self.all(statement, **values)), None)

    def column(self, statement: Statement, /, **values: Any) -> list[Any]:
        return [row[0] for row in self.all(statement, **values)]

    def value(self, statement: Statement, /, **values: Any) -> Any:
        return next(iter(self.column(statement, **values)), None)

    def over(self, statement: Statement, some: Iterable[Any], /, **values: Any) -> list[Row]:
        """Run a statement that has `among(…, P.some)`, for however many values, or not at all for none."""
        return [row for part in in_parts(list(some)) for row in self.all(statement, some=part, **values)]

    def each(self, statement: Statement, rows: Sequence[Mapping[str, Any]], key: Hashable = None) -> None:
        """Run a statement once for each set of values, in one round trip."""
        sql = self._sql(statement, key)
        if len(rows) == 1:
            self._database.execute(self._driver, sql, {"now": self.now, **rows[0]})
        elif rows:
            self._database.execute_many(self._driver, sql, [{"now": self.now, **row} for row in rows])

    def insert(self, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
        """Insert rows that all have the same columns."""
        if rows and not self._database.copy(self._driver, table.name, rows):
            names = tuple(rows[0])
            self.each(lambda: insert(table).inline().values(_named(names)), rows, ("insert", table, names))

    def upsert(
        self,
        table: Table,
        rows: Sequence[Mapping[str, Any]],
        *,
        replacing: tuple[str, ...] = (),
        adding: tuple[str, ...] = (),
        on: tuple[str, ...] = (),
    ) -> None:
        """Insert rows. Where one has the primary key of another, or else the columns `on`, update that."""
        names = tuple(rows[0]) if rows else ()

        def build() -> ClauseElement:
            module = importlib.import_module(f"sqlalchemy.dialects.{self.dialect}")
            new = module.insert(table).inline().values(_named(names))
            changes = {name: new.excluded[name] for name in replacing}
            changes |= {name: table.c[name] + new.excluded[name] for name in adding}
            unique = on or table.primary_key.columns.keys()
            built: ClauseElement = (
                new.on_conflict_do_update(index_elements=unique, set_=changes)
                if changes
                else new.on_conflict_do_nothing()
            )
            return built

        if rows:
            self.each(build, rows, ("upsert", table, names, replacing, adding))

    def update(self, key: ColumnElement[Any], changes: Mapping[Any, Mapping[str, Any]]) -> None:
        """Change rows, given by their value of the key column. Rows that change alike share a statement."""
        alike: dict[tuple[tuple[str, Any], ...], list[Any]] = defaultdict(list)
        for row, values in changes.items():
            if values:
                alike[tuple(values.items())].append(row)
        singles: dict[tuple[str, ...], list[dict[str, Any]]] = defaultdict(list)
        for items, rows in alike.items():
            values = dict(items)
            if len(rows) == 1:
                singles[tuple(values)].append({**values, "this": rows[0]})
            else:
                for part in in_parts(rows):
                    self._update(key, tuple(values), [{**values, "some": part}], is_list=True)
        for names, many in singles.items():
            self._update(key, names, many, is_list=False)

    def _update(self, key: Any, names: tuple[str, ...], rows: list[dict[str, Any]], *, is_list: bool) -> None:
        def build() -> ClauseElement:
            return (
                update(key.table)
                .where(among(key, P.some) if is_list else key == P.this)
                .values(_named(names))
            )

        self.each(build, rows, ("update", key.table, key.name, names, is_list))


def _named(names: Iterable[str]) -> dict[str, ColumnElement[Any]]:
    return {name: getattr(P, name) for name in names}


@cache
def _compiling_dialect(name: str) -> Any:
    """Make a dialect that leaves `:name` and `%` as they are, whatever the driver's own placeholders."""
    return importlib.import_module(f"sqlalchemy.dialects.{name}").dialect(paramstyle="named")
