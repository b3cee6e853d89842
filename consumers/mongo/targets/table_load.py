"""One table's share of a run: its staged rows, the changes to its structure, and its history."""

import time
from dataclasses import replace

from tokenbus.consumers.mongo.schema.columns import Column, Schema
from tokenbus.consumers.mongo.targets.backfill import Backfill
from tokenbus.consumers.mongo.targets.catalog import Catalog
from tokenbus.consumers.mongo.targets.gather import Gathering, Incoming, Staged
from tokenbus.consumers.mongo.targets.row_security import NEEDS, require_all_rows
from tokenbus.consumers.mongo.targets.state import Run
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.mongo import ColumnType

KEPT_SUFFIX = r"_kept_\d{8}_[0-9a-f]{6}"
"""A regex for the end of a side table's name."""
KEPT_SUFFIX_LENGTH = 21


class TableLoad:
    incoming: Incoming
    backfill: Backfill

    def __init__(self, catalog: Catalog, staged: Staged, run: Run) -> None:
        self.catalog, self.target, self.run, self.table = catalog, catalog.target, run, run.table
        self.history = catalog.history(run.table)
        self.schema = self._schema()
        if unfinished := [column for column in self.schema.columns.values() if column.was]:
            for column in unfinished:
                self._widen(column)
            self.schema = self._schema()
        self.gathering = Gathering(catalog, staged, run, self.schema)
        self.exists = self.schema.exists
        """False if the staging table is to become the table."""
        self.filled = self.exists and self.target.has_rows(self.table)
        self.moved: dict[str, int] = {}
        """How many values of each field have left `_extra`."""

    def _schema(self) -> Schema:
        return Schema(self.target, self.table, self.history.columns, self.run.shaping)

    def gather(self, keeps_rows: bool, parent_key: Column | None = None) -> None:
        """Settle the columns, and bring all new rows into one staging table."""
        require_all_rows(self.target, self.table, NEEDS[self.run.mode])
        self.backfill = Backfill(self.target, self.run, self.schema, self.history.backfilled, keeps_rows)
        self.incoming = self.gathering.gather(self.backfill, parent_key)

    def create(self) -> None:
        """Make the table, empty, where it cannot appear in one transaction with others."""
        for column in self.schema.columns.values():
            self._note(column)
        self.target.create(self.table, self.incoming.columns)
        self.exists = True

    def alter(self) -> None:
        """Add and widen the columns of a table that exists."""
        schema, incoming = self.schema, self.incoming
        if self.run.mode != "append" or self.backfill.found or incoming.key_type:
            self.target.allow_changes(self.table)
        for column in incoming.columns:
            is_field = schema.columns.get(column.label) is column
            old = schema.before.get(column.label) if is_field else None
            if column.name not in schema.existing:
                if is_field:
                    self._note(replace(column, kinds=frozenset()))
                self.target.add(self.table, column)
            elif old and old.type != column.type:
                self._widen(replace(column, kinds=old.kinds, was=old.type))
        self.backfill.prepare()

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

    def index_key(self) -> None:
        if key := self.incoming.key:
            table = self.table if self.exists else self.incoming.table
            self.target.index(table, key, f"tokenbus_key_{self.run.id}")

    def keep_rows(self, leaves_rows: bool) -> str:
        """Copy the rows to a side table, since their collection is missing. Gives the warning about that."""
        suffix = f"_kept_{time.strftime('%Y%m%d', time.gmtime(self.run.began))}_{self.run.id[:6]}"
        kept = self.table.beside(self.target.shorten(self.table.name, KEPT_SUFFIX_LENGTH) + suffix)
        self.target.drop(kept)
        statement = self.target.copy(self.table, kept)
        if leaves_rows or self.incoming.rows:  # from the run's other collections
            statement = f"DELETE FROM {self.target.sql(self.table)}; {statement}"
        return (
            f'a collection is missing, so the rows that "{self.table.name}" held are kept in "{kept.name}"; '
            f"put them back with: {statement}"
        )

    def type_old_keys(self) -> None:
        """Give the old rows their key's type, if keys of a second type have come."""
        key, key_type = self.incoming.key, self.incoming.key_type
        old = self.schema.before.get(key.label) if key else None
        if old and key_type and self.filled and len(old.families) == 1:
            if key_type not in self.schema.existing:
                require_all_rows(self.target, self.table, NEEDS["upsert"])
            unknown = f"{key_type} IS NULL AND {self.target.quote(old.name)} IS NOT NULL"
            self.target.set(self.table, {key_type: f"'{old.families.pop()}'"}, unknown)

    @property
    def staged_values(self) -> dict[str, str]:
        """For each column, SQL for its value from the staged row `s`."""
        target = self.target
        return {c.name: target.assign(f"s.{target.quote(c.name)}", c) for c in self.incoming.columns}

    def insert(self, where: str = "1 = 1") -> None:
        """Add the staged rows `s` that meet a condition."""
        target = self.target
        target.run(
            f"INSERT {target.strictly} INTO {target.sql(self.table)} ({target.names(self.incoming.columns)}) "
            f"SELECT {', '.join(self.staged_values.values())} "
            f"FROM {target.sql(self.incoming.table)} AS s WHERE {where}"
        )

    def remember(self) -> None:
        """Record the columns, and all else that was set in the history."""
        history, shaping = self.history, self.run.shaping
        history.columns = list(self.schema.columns.values())
        history.backfilled = sorted(self.backfill.done)
        history.has_paths |= shaping.has_paths
        self.catalog.save_history(self.table, history)

    def install(self) -> None:
        """Give the staging table the name of a table that does not exist yet."""
        self.target.rename(self.incoming.table, self.table.name)
        self.exists = True
