"""SQL that tells which rows have the same `_id`. The table's row is `t`, and the staged one is `s`."""

from collections.abc import Sequence
from dataclasses import replace

from tokenbus.consumers.mongo.decode.values import wider
from tokenbus.consumers.mongo.schema.columns import Column
from tokenbus.consumers.mongo.targets.base import Table, Target
from tokenbus.consumers.mongo.targets.gather import Incoming
from tokenbus.consumers.mongo.targets.state import Run


def any_of(conditions: Sequence[str]) -> str:
    """Join conditions by OR, as a balanced tree, since SQLite limits an expression's depth."""
    if len(conditions) <= 1:
        return f"({conditions[0]})" if conditions else "(1 = 0)"
    half = len(conditions) // 2
    return f"({any_of(conditions[:half])} OR {any_of(conditions[half:])})"


def key_of(rows: Incoming) -> Column:
    assert rows.key is not None
    return rows.key


def _key_text(target: Target, key: Column, row: str = "") -> str:
    return f"COALESCE({target.cast(row + target.quote(key.name), key.type, 'text')}, '')"


def identity(target: Target, rows: Incoming, row: str = "") -> str:
    """SQL for a value that is the same for one `_id`, in this run and in any other."""
    key = key_of(rows)
    kind = row + rows.key_type if rows.key_type else f"'{min(key.families, default='key')}'"
    kind = f"CASE WHEN {row}{target.quote(key.name)} IS NULL THEN '' ELSE COALESCE({kind}, 'key') END"
    return target.digest(kind, _key_text(target, key, row))


def matches(target: Target, table: Table, rows: Incoming) -> list[str]:
    """The conditions under which a row of the table has the key of one of these rows."""
    return _with_types_and_null(target, target.same(table, key_of(rows)), rows, rows) if rows.key else []


def child_matches(target: Target, child: Incoming, parents: Incoming) -> list[str]:
    """The conditions under which a row of a child table belongs to one of these rows."""
    mine, theirs = key_of(child), key_of(parents)
    common = wider(mine.type, theirs.type)  # they differ only where the user has made one of them
    left = target.cast(f"t.{target.quote(mine.name)}", mine.type, common)
    right = target.cast(f"s.{target.quote(theirs.name)}", theirs.type, common)
    return _with_types_and_null(target, f"{left} = {right}", child, parents)


def _with_types_and_null(target: Target, same: str, old: Incoming, new: Incoming) -> list[str]:
    if old.key_type and new.key_type:  # a row that was there before any import has no type
        same += f" AND COALESCE(t.{old.key_type} = s.{new.key_type}, 1 = 1)"
    old_name, new_name = (target.quote(key_of(rows).name) for rows in (old, new))
    if target.has_rows(new.table, f"{new_name} IS NULL"):  # apart, since an OR would defeat the index
        return [same, f"t.{old_name} IS NULL AND s.{new_name} IS NULL"]
    return [same]


def repeated_key(target: Target, rows: Incoming) -> str | None:
    """What two of the rows have in common, as in "two documents have …". None if each has its own key."""
    key = key_of(rows)
    found = target.run(
        f"SELECT MIN({_key_text(target, key)}) AS k, COUNT({target.quote(key.name)}) AS n "
        f"FROM {target.sql(rows.table)} GROUP BY {identity(target, rows)} HAVING COUNT(*) > 1 LIMIT 1"
    ).first()
    if found is None:
        return None
    return f"the _id {found.k[:100]}" if found.n else "no _id"


def once_each(target: Target, run: Run, rows: Incoming, within: Sequence[Column] = ()) -> Incoming:
    """The rows in another staging table, with one for each key and value of the columns `within`."""
    once, names = run.stage("once"), target.names(rows.columns)
    target.drop(once)
    target.create(once, rows.columns)
    by = ", ".join([identity(target, rows), *(target.quote(column.name) for column in within)])
    number = f"ROW_NUMBER() OVER (PARTITION BY {by})"
    numbered = f"SELECT {names}, {number} AS {run.prefix}n FROM {target.sql(rows.table)}"
    count = target.run(
        f"INSERT INTO {target.sql(once)} SELECT {names} FROM ({numbered}) AS n WHERE {run.prefix}n = 1"
    ).rowcount
    return replace(rows, table=once, rows=count)
