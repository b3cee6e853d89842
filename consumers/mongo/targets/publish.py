"""Puts a run's rows into its table, in one transaction.

MySQL commits at each change of structure, so those all come first, and each is safe to repeat.
"""

import time
from dataclasses import replace
from typing import Any

from tokenbus.consumers.mongo.decode.values import family
from tokenbus.consumers.mongo.schema.columns import EXTRA, KEY_TYPE, Column, Schema
from tokenbus.consumers.mongo.sources import shards
from tokenbus.consumers.mongo.summary import summarize, unpublished
from tokenbus.consumers.mongo.targets.backfill import Backfill
from tokenbus.consumers.mongo.targets.base import Reference, Table
from tokenbus.consumers.mongo.targets.catalog import Catalog, Part, Run
from tokenbus.consumers.mongo.targets.gather import Gathering, Incoming
from tokenbus.consumers.mongo.targets.row_security import NEEDS, require_all_rows
from tokenbus.consumers.mongo.targets.row_warnings import warnings_about
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.mongo import ColumnType

NEWER = "newer"  # the staging table of the keys that newer runs have written since this one began


class Publisher:
    def __init__(self, catalog: Catalog, run: Run) -> None:
        self.catalog, self.target, self.run, self.table = catalog, catalog.target, run, run.table
        self.history = catalog.history(run.table)
        self.parts: list[Part] = catalog.parts(run)
        self.warnings: list[str] = []

    def publish(self) -> None:
        """Ends the run: afterwards it has its summary."""
        run, target = self.run, self.target
        newer = {"replace": self.history.written, "upsert": self.history.replaced, "append": 0}[run.mode]
        if newer > run.began:
            return self.end(unpublished(run, "a newer run has filled it in the meantime"))
        for column in Schema(target, self.table, self.history.columns).columns.values():
            if column.was:
                self._widen(column)
        schema = Schema(target, self.table, self.history.columns)
        gathering = Gathering(self.catalog, run, self.parts, schema)
        if not gathering.complete:
            return self.end(unpublished(run, "a part of the import was skipped"))
        require_all_rows(target, self.table, NEEDS[run.mode])
        backfill = Backfill(target, run, schema, self.history.backfilled)
        incoming = gathering.gather(backfill)
        references = target.references(self.table) if schema.exists and run.mode != "append" else []
        referred = any(not self._is_mine(reference.child) for reference in references)
        merges = run.mode == "upsert" or (referred and incoming.key is not None)
        if merges:
            require_all_rows(target, self.table, NEEDS["upsert"])
            self._one_per_key(incoming)
        filled = schema.exists and target.has_rows(self.table)
        self._note_selections(filled, gathering.shared_id)
        if filled and run.mode == "upsert" and incoming.key:
            self._need_keys(schema, incoming.key)
        if schema.exists:
            if run.mode != "append" or backfill.found or incoming.has(KEY_TYPE):
                target.allow_changes(self.table)
            self._alter(schema, incoming)
            backfill.prepare()
            if filled and run.mode == "replace" and any(part.missing for part in self.parts):
                self._keep_rows(incoming)
            elif filled and run.mode == "replace" and not incoming.rows:
                self.warnings.append(f'the query gave no documents, so "{self.table.name}" is now empty')
            if merges and incoming.key:
                target.index(self.table, incoming.key, f"tokenbus_key_{run.id}")
                if referred:
                    target.index(incoming.table, replace(incoming.key, limits=None), f"{run.prefix}key")
            if referred:
                target.freeze(self.table)
        superseded = run.mode == "upsert" and self._yield_to_newer(incoming)
        if referred:
            self._protect(references, incoming)
        moved: dict[str, int] = {}
        # Rows that get a new `_extra` need nothing from their old one. Where it stays, the new values must
        # win over those that come out of it.
        if schema.exists and incoming.has(EXTRA):
            self._write(schema, incoming, merge=merges and filled)
            moved = backfill.move()
        elif schema.exists:
            moved = backfill.move()
            self._write(schema, incoming, merge=merges and filled)
        new_key = incoming.key if merges and not schema.exists else None
        if new_key and not target.transactional_ddl:  # it commits, so it comes before the run's end
            target.index(incoming.table, new_key, f"tokenbus_key_{run.id}")
        if run.mode != "replace":
            self._tell_older(incoming)
        self.history.backfilled = sorted(backfill.done)
        self._remember(schema, filled, superseded)
        self.warnings += warnings_about(gathering, incoming)
        summary = summarize(run, schema, incoming, self.parts, self.warnings, backfill.tally, moved)
        self.end(summary, renaming=None if schema.exists else incoming.table.name)
        if not schema.exists:
            target.rename(incoming.table, self.table.name)
        if new_key and target.transactional_ddl:  # PostgreSQL names it after the table
            target.index(self.table, new_key, f"tokenbus_key_{run.id}")
        return None

    def end(self, summary: dict[str, Any] | None, renaming: str | None = None) -> None:
        self.run.summary, self.run.renaming = summary, renaming
        self.catalog.save_run(self.run)

    def _is_mine(self, table: Table) -> bool:
        return self.target.canonical(table) == self.target.canonical(self.table)

    def _note(self, column: Column) -> None:
        others = {known.label: known for known in self.history.columns}
        self.history.columns = list((others | {column.label: column}).values())
        if not self.target.transactional_ddl:
            self.catalog.save_history(self.table, self.history)

    def _widen(self, column: Column) -> None:
        def note(was: ColumnType | None) -> None:
            self._note(replace(column, was=was))

        if self.target.transactional_ddl:
            return self.target.widen(self.table, column, note)
        # The change of structure has been committed, so what goes with it must not be rolled back.
        try:
            self.target.widen(self.table, column, note)
        except DataError:
            self._note(replace(column, type=column.was or column.type, was=None))
            self.target.db.connection.commit()
            raise
        return self.target.db.connection.commit()

    def _alter(self, schema: Schema, incoming: Incoming) -> None:
        for column in incoming.columns:
            old = schema.before.get(column.label) if schema.columns.get(column.label) is column else None
            if column.name not in schema.existing:
                if schema.columns.get(column.label) is column:
                    self._note(replace(column, kinds=frozenset()))
                self.target.add(self.table, column)
            elif old and old.type != column.type:
                self._widen(replace(column, kinds=old.kinds, was=old.type))

    def _keep_rows(self, incoming: Incoming) -> None:
        suffix = f"_kept_{time.strftime('%Y%m%d', time.gmtime(self.run.began))}_{self.run.id[:6]}"
        kept = self.table.beside(self.target.shorten(self.table.name, len(suffix)) + suffix)
        self.target.drop(kept)
        statement = self.target.copy(self.table, kept)
        if incoming.rows:  # from the run's other collections
            statement = f"DELETE FROM {self.target.sql(self.table)}; {statement}"
        self.warnings.append(
            f'a collection is missing, so the rows that "{self.table.name}" held are kept in "{kept.name}"; '
            f"put them back with: {statement}"
        )

    def _note_selections(self, filled: bool, shared_id: str | None) -> None:
        """Record which queries fill the table, since each may select another document with the same `_id`."""
        earlier = self.history.selections if filled and self.run.mode != "replace" else []
        selections = dict.fromkeys([*earlier, *(part.selection for part in self.parts if part.selection)])
        if shared_id and len(selections) > 1:
            raise DataError(
                f"two documents of a sharded collection have the _id {shared_id}, and since several "
                f'queries fill "{self.table.name}" they could be merged into one row; {shards.ADVICE}'
            )
        self.history.selections = list(selections)[:2]

    def _key_text(self, key: Column, row: str = "") -> str:
        text = self.target.cast(row + self.target.quote(key.name), key.type, "text")
        return f"COALESCE({text}, '')"

    def _identity(self, incoming: Incoming, key: Column, row: str = "") -> str:
        """SQL for a value that is the same for one `_id`, in this run and in any other."""
        kind = row + KEY_TYPE if incoming.has(KEY_TYPE) else f"'{min(key.families, default='key')}'"
        kind = (
            f"CASE WHEN {row}{self.target.quote(key.name)} IS NULL THEN '' ELSE COALESCE({kind}, 'key') END"
        )
        return self.target.digest(kind, self._key_text(key, row))

    def _need_keys(self, schema: Schema, key: Column) -> None:
        """Rows that were imported without their `_id` would all arrive a second time."""
        target = self.target
        if key.name in schema.existing:
            second = f"SELECT 1 FROM {target.sql(self.table)} LIMIT 1 OFFSET 1"  # one `_id` may be null
            if (
                target.has_rows(self.table, f"{target.quote(key.name)} IS NOT NULL")
                or not target.run(second).first()
            ):
                return
        raise DataError(
            f'the rows of "{self.table.name}" have no "{key.name}" for an upsert to match on; '
            "empty the table first, or replace its rows once with an import that reads _id"
        )

    def _one_per_key(self, incoming: Incoming) -> None:
        """Refuse two documents with one key. One document that was read twice is kept once."""
        target, key = self.target, incoming.key
        if key is None:
            raise DataError(f'the imports into "{self.table.name}" must all read "_id" into the same column')
        name, source, by = target.quote(key.name), target.sql(incoming.table), self._identity(incoming, key)
        each = f"SELECT MIN({self._key_text(key)}) AS k, COUNT({name}) AS n FROM {source} GROUP BY {by}"
        if (found := target.run(f"{each} HAVING COUNT(*) > 1 LIMIT 1").first()) is None:
            return
        mixed = len(set(map(family, incoming.tally.kinds.get(key.label, ())))) > 1 and not incoming.has(
            KEY_TYPE
        )
        if mixed or not all(part.unique and part.source == self.parts[0].source for part in self.parts):
            which = f"have the _id {found.k[:100]}" if found.n else "have no _id"
            raise DataError(
                f'two documents {which} in the column "{key.name}" (field "_id"), '
                "and would be merged into one row; give each its own _id"
            )
        once, names = self.run.stage("once"), target.names(incoming.columns)
        target.drop(once)
        target.create(once, incoming.columns)
        numbered = (
            f"SELECT {names}, ROW_NUMBER() OVER (PARTITION BY {by}) AS {self.run.prefix}n FROM {source}"
        )
        incoming.rows = target.run(
            f"INSERT INTO {target.sql(once)} SELECT {names} "
            f"FROM ({numbered}) AS n WHERE {self.run.prefix}n = 1"
        ).rowcount
        incoming.table = once

    def _yield_to_newer(self, incoming: Incoming) -> bool:
        """Leave out the rows that a newer run has written. Gives whether there was one."""
        target, newer = self.target, self.run.stage(NEWER)
        if incoming.key is None or not target.has_rows(newer):
            return False
        target.allow_changes(incoming.table)
        keys = f"{self._identity(incoming, incoming.key, 't.')} IN (SELECT k FROM {target.sql(newer)})"
        if left := target.delete(incoming.table, keys):
            incoming.rows -= left
            self.warnings.append(f'{left:,} rows of "{self.table.name}" stay as a newer run has written them')
        return True

    def _tell_older(self, incoming: Incoming) -> None:
        target = self.target
        for run in self.catalog.runs() if incoming.key else ():
            older = self._is_mine(run.table) and run.began < self.run.began and run.summary is None
            if older and incoming.key and target.tables(run.table.schema, run.prefix + NEWER):
                keys = f"SELECT {self._identity(incoming, incoming.key)} FROM {target.sql(incoming.table)}"
                target.run(f"INSERT INTO {target.sql(run.stage(NEWER))} {keys}")

    def _matches(self, incoming: Incoming) -> list[str]:
        """The conditions under which the table's row `t` is the staged row `s`."""
        if (key := incoming.key) is None:
            return []
        name, same = self.target.quote(key.name), self.target.same(self.table, key)
        if incoming.has(KEY_TYPE):  # a row that was there before any import has no type
            same += f" AND COALESCE(t.{KEY_TYPE} = s.{KEY_TYPE}, 1 = 1)"
        matches = [same]  # and the null key apart, since an OR would defeat the index
        if self.target.has_rows(incoming.table, f"{name} IS NULL"):
            matches.append(f"t.{name} IS NULL AND s.{name} IS NULL")
        return matches

    def _protect(self, references: list[Reference], incoming: Incoming) -> None:
        """Refuse to delete or change what another table refers to, since that could cascade."""
        target, quote = self.target, self.target.quote
        match = next(iter(self._matches(incoming)), "1 = 0")
        staged = f"SELECT 1 FROM {target.sql(incoming.table)} AS s WHERE {match}"
        for child, columns, parents in references:
            joined = " AND ".join(
                f"c.{quote(c)} = t.{quote(p)}" for c, p in zip(columns, parents, strict=True)
            )
            written = [column for column in incoming.columns if column.name in parents]
            stays = "".join(f" AND {target.same(self.table, column)}" for column in written)
            lost = f"NOT EXISTS ({staged}{stays})" + (
                f" AND EXISTS ({staged})" if self.run.mode == "upsert" else ""
            )
            tables = f"{target.sql(child)} AS c JOIN {target.sql(self.table)} AS t ON {joined}"
            refers = "refers"
            if target.restricted(child, ["SELECT"]):  # a foreign key also acts on the rows that are hidden
                tables, refers = f"{target.sql(self.table)} AS t", "has row-level security, and may refer"
            if target.run(f"SELECT 1 FROM {tables} WHERE {lost} LIMIT 1").first():
                raise DataError(
                    f'the table "{child.name}" {refers} to rows of "{self.table.name}" that this import '
                    "would delete or change; remove those references first"
                    + (', or use mode = "upsert"' if self.run.mode == "replace" else "")
                )

    def _write(self, schema: Schema, incoming: Incoming, merge: bool) -> None:
        target = self.target
        table, source = target.sql(self.table), target.sql(incoming.table)
        values = {c.name: target.assign(f"s.{target.quote(c.name)}", c) for c in incoming.columns}
        insert = f"INSERT {target.strictly} INTO {table} ({target.names(incoming.columns)}) "
        insert += f"SELECT {', '.join(values.values())}"
        old = schema.before.get(incoming.key.label) if incoming.key else None
        if old and incoming.has(KEY_TYPE) and len(old.families) == 1 and (merge or self.run.mode == "append"):
            if KEY_TYPE not in schema.existing:
                require_all_rows(target, self.table, NEEDS["upsert"])
            unknown = f"{KEY_TYPE} IS NULL AND {target.quote(old.name)} IS NOT NULL"
            target.run(f"UPDATE {table} SET {KEY_TYPE} = '{old.families.pop()}' WHERE {unknown}")
        if not merge:
            if self.run.mode == "replace":
                target.run(f"DELETE FROM {table}")
            target.run(f"{insert} FROM {source} AS s")
            return
        matches = self._matches(incoming)
        if self.run.mode == "replace":
            gone = (f"NOT EXISTS (SELECT 1 FROM {source} AS s WHERE {match})" for match in matches)
            target.delete(self.table, " AND ".join(gone))
        assert incoming.key is not None
        if changes := {name: value for name, value in values.items() if name != incoming.key.name}:
            for match in matches:
                target.update(self.table, incoming.table, changes, match)
        new = (f"NOT EXISTS (SELECT 1 FROM {table} AS t WHERE {match})" for match in matches)
        target.run(f"{insert} FROM {source} AS s WHERE {' AND '.join(new)}")

    def _remember(self, schema: Schema, filled: bool, superseded: bool) -> None:
        history, run = self.history, self.run
        history.columns = list(schema.columns.values())
        history.written = max(history.written, run.began)
        if run.mode == "replace":
            history.replaced = run.began
        if run.mode == "replace" or not filled:
            history.marks = {}  # the rows that they stood for are gone
        for part in self.parts:
            if part.mark and not superseded and (part.query in history.marks or not part.partial):
                history.marks[part.query] = part.mark
        self.catalog.save_history(self.table, history)
