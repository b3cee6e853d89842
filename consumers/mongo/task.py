"""An import's settings with its variables filled in: what it reads, how it shapes that, and where to."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenbus.backends.sql import Database
from tokenbus.consumers.mongo.decode.paths import Path
from tokenbus.consumers.mongo.decode.shaper import Shaper
from tokenbus.consumers.mongo.schema.columns import EXTRA, Declared
from tokenbus.consumers.mongo.schema.shaping import KEY_TYPE, Shaping
from tokenbus.consumers.mongo.sources.changes import ChangeStream
from tokenbus.consumers.mongo.sources.query import Lookup, Query, fill, parse, regex_text
from tokenbus.consumers.mongo.sources.server import Source
from tokenbus.consumers.mongo.targets import where
from tokenbus.consumers.mongo.targets.base import Table, Target
from tokenbus.consumers.mongo.targets.state import digest
from tokenbus.contracts.config import Config, expand
from tokenbus.contracts.errors import DataError, UsageError
from tokenbus.contracts.mongo import MongoImport

_NOT_MONGODBS_OWN = r"(?!system\.|tmp\.agg_out\.|tmp\w{5}\.renameCollection|enxcol_\.)"


@dataclass(frozen=True)
class Scope:
    """What the runs of an import belong to: a root fan-out, or a process that works without the engine."""

    id: str
    ledger: str
    began: float
    is_open: Callable[[str], bool]  # for the id of another scope of the same ledger
    is_leased: bool = False


def hash_key(settings: MongoImport) -> bytes:
    if not settings.hash:
        return b""
    if not (key := expand(settings.hash_key or "", "hash_key")):
        raise UsageError("hash_key is empty; hash needs a key")
    return key.encode(errors="surrogateescape")


def _declared_columns(settings: MongoImport) -> dict[str, Declared]:
    declared = {
        name: Declared(tuple(column.field.split(".")) if column.field else (name,), column.type)
        for name, column in settings.declared.items()
    }
    if kept := {EXTRA, KEY_TYPE}.intersection(declared):
        raise UsageError(
            f'the column name "{kept.pop()}" is Tokenbus\'s own; choose another, and set its field'
        )
    needs_key = settings.mode not in ("replace", "append")
    if declared and needs_key and all(rule.path != ("_id",) for rule in declared.values()):
        if "_id" in declared:
            raise UsageError(
                f'mode = "{settings.mode}" matches on the field "_id", so declare a column that reads it'
            )
        return {"_id": Declared(("_id",), None), **declared}
    return declared


class Task:
    def __init__(self, config: Config, settings: MongoImport, variable: Lookup, database: Database) -> None:
        self.config, self.settings, self.database, self._variable = config, settings, database, variable
        self.declared = _declared_columns(settings)
        self.query = self._query()
        self._key = hash_key(settings)
        self.shaping = Shaping.of(settings, self._key)
        if settings.mode == "replace_where" and not list(where.conditions(self.query.filter)):
            raise UsageError('an empty filter selects the whole table; use mode = "replace" for that')

    def _query(self) -> Query:
        fields = {rule.path[0] for rule in self.declared.values()}
        plain = fields and not any(re.search(r"^\$|[.\0]|^$", name) for name in fields)
        projection = dict.fromkeys(sorted(fields), 1) if plain else None
        if isinstance(parsed := parse(self.settings, self._variable), list):
            return Query({}, list(parsed), self.settings.limit, projection)
        return Query(parsed, None, self.settings.limit, projection)

    @cached_property
    def collection(self) -> str:
        """The collection's name, or the pattern."""
        return fill(self.settings.collection, self._variable)

    @cached_property
    def regex(self) -> str | None:
        """For a pattern: what the collections' names match. A `*` in a variable is only itself."""
        if not self.settings.is_pattern:
            return None
        pieces = (regex_text(fill(piece, self._variable)) for piece in self.settings.collection.split("*"))
        return f"(?s)^{_NOT_MONGODBS_OWN}{'.*'.join(pieces)}(?!.)"

    @cached_property
    def id(self) -> str:
        """The same for all imports that read the same collections into the same tables."""
        return digest(
            self.source().database.name, self.regex or self.collection, self.table_name(self.collection)
        )

    def source(self, collection: str | None = None) -> Source:
        """A collection; with none named, any of the database, for what concerns all."""
        settings = self.settings
        database = fill(settings.database, self._variable) if settings.database else None
        name = collection or ("any" if self.regex else self.collection)
        url = self.config.connection(settings.connection)
        return Source(url, database, name, settings.time_limit, is_private=bool(self.shaping.concealed))

    async def stream(self) -> ChangeStream:
        source = self.source()
        await source.connect()
        return ChangeStream(source, self.regex)

    async def collections(self) -> list[str]:
        if self.regex is None:
            return [self.collection]
        return sorted(filter(re.compile(self.regex).match, await self.source().names()))

    def shaper(self, arrays: Iterable[Path]) -> Shaper:
        return Shaper(self.shaping, self._key, arrays)

    def table_name(self, collection: str) -> tuple[str | None, str]:
        """The schema and the table. Only a dot that the user wrote parts them, not one in a variable."""
        if self.settings.table is None:
            return None, collection

        def variable(name: str) -> Any:
            if name != "collection":
                return self._variable(name)
            with suppress(DataError):  # the user's own variable of that name comes first
                if not self.regex:
                    return self._variable(name)
            return collection

        parts = re.split(r"\.(?![\w.]*\})", self.settings.table, maxsplit=1)
        *schema, name = (fill(part, variable) for part in parts)
        return schema[0] if schema else None, name

    def table(self, target: Target, collection: str) -> Table:
        schema, name = self.table_name(collection)
        for part in (name,) if schema is None else (schema, name):
            if not part or "\0" in part or target.shorten(part) != part:
                raise UsageError(f'the database would refuse or shorten the name "{part}"; set another table')
        if re.match("tokenbus_(stage_|imports$|receipts$)", name.lower()):
            raise UsageError(f'the table name "{name}" is Tokenbus\'s own; set another table')
        return target.locate(schema, name)
