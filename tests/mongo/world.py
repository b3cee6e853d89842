"""Calls the import's handlers one by one on real servers, so that a test decides what happens in between.

test_engine.py and test_command.py run them through the engine instead.
"""

import asyncio
import itertools
import time
import uuid
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import pymongo
import pytest
import sqlalchemy as sa

import tokenbus
from tokenbus.consumers.mongo import steps
from tokenbus.consumers.mongo.sources import server
from tokenbus.consumers.mongo.targets import target_for
from tokenbus.consumers.mongo.targets.catalog import Catalog
from tokenbus.consumers.mongo.task import open_database
from tokenbus.contracts.config import Config
from tokenbus.contracts.variables import handed_on

# A parameter of the fixture `world`. MySQL itself must be downloaded, so it runs with the slow tests.
MYSQL_8 = pytest.param("mysql", marks=pytest.mark.slow)


def others_when_slow(target, fixture="world"):
    """For a long test: it runs on this target by default, and on the others with the slow tests."""
    targets = [
        name if name == target else pytest.param(name, marks=pytest.mark.slow)
        for name in ("sqlite", "postgres", "mariadb", "mysql")
    ]
    return pytest.mark.parametrize(fixture, targets, indirect=True)


def counts(summary):
    return summary["added"], summary["changed"], summary["removed"]


def numbered(documents):
    return [{**document, "n": n} for n, document in enumerate(documents)]


class World(ExitStack):
    def __init__(self, mongo_url, target_url):
        super().__init__()
        self.mongo_url, self.target_url = mongo_url, target_url
        self.mongo = self.enter_context(pymongo.MongoClient(mongo_url)).get_default_database("shop")
        self.things = self.mongo.things
        self.database = open_database(target_url, "the target")
        self.dialect = self.database.engine.dialect.name
        self.loop = self.enter_context(asyncio.Runner())
        self.callback(self.database.engine.dispose)
        self.callback(lambda: self.loop.run(self._disconnect()))
        self.open_scopes = set()

    async def _disconnect(self):
        server.disconnect()

    def fill(self, *documents):
        self.things.delete_many({})
        if documents:
            self.things.insert_many(documents)
        return documents

    def begin(self):
        return Scope(self)

    def run(self, variables=None, **settings):
        """One whole import of `things`. Gives its summary."""
        scope = self.begin()
        try:
            scope.plan(variables, **settings).load()
            return scope.finish()
        finally:
            self.open_scopes.discard(scope.id)

    def call(self, collection="things", **settings):
        """One whole import through the public API. Gives its summary."""
        return tokenbus.import_collection(
            self.mongo_url, collection, to=self.target_url, **{"processes": 1, **settings}
        )

    def arguments(self, *flags, collection="things"):
        """The same import as arguments of the command."""
        return "import", self.mongo_url, collection, "--to", self.target_url, "--processes", 1, *flags

    def sql(self, *statements):
        """Run statements, with names in double quotes on every database. Gives the last one's rows."""
        with self.database.engine.begin() as db:
            for statement in statements:
                text = statement.replace('"', "`") if self.dialect == "mysql" else statement
                result = db.exec_driver_sql(text, execution_options={"no_parameters": True})
            return [tuple(row) for row in result] if result.returns_rows else None

    def values(self, columns, table="things"):
        return sorted(self.sql(f"SELECT {columns} FROM {table}"), key=repr)

    def columns(self, table="things"):
        """The columns that imports have filled, by field."""
        with self.database.engine.connect() as db:
            target = target_for(self.dialect)(db)
            return {c.label: c for c in Catalog(target).history(target.locate(None, table)).columns}

    def rows(self, table="things"):
        with self.database.engine.connect() as db:
            if self.dialect == "postgresql":  # JSON as its text, as the other databases give it
                from psycopg.types.string import TextLoader

                db.connection.driver_connection.adapters.register_loader("json", TextLoader)
            if self.dialect == "duckdb":  # through Arrow, since its own rows need pytz
                return db.connection.driver.sql(f"FROM {table}").to_arrow_table().to_pylist()
            return [dict(row) for row in db.exec_driver_sql(f"SELECT * FROM {table}").mappings()]

    def dump(self):
        """All that the target holds, also in Tokenbus's own tables, as text."""
        rows = (row for table in self.tables(own=True) for row in self.sql(f'SELECT * FROM "{table}"'))
        return repr([[bytes(v) if isinstance(v, memoryview) else v for v in row] for row in rows])

    def tables(self, own=False):
        if self.dialect == "duckdb":
            names = {name for (name,) in self.sql("SELECT table_name FROM duckdb_tables()")}
        else:
            names = set(sa.inspect(self.database.engine).get_table_names())
        return sorted(names if own else names - {"tokenbus_imports", "tokenbus_receipts"})


class Scope:
    """Imports that fill a table together."""

    def __init__(self, world):
        self.world, self.id, self.began = world, uuid.uuid4().hex, time.time()
        self.warnings, self.plans, self.waiting = [], [], []
        self.read = 0
        self._ids = itertools.count()
        world.open_scopes.add(self.id)

    def count(self, documents):
        self.read += documents

    def _job(self, config, variables, **more):
        step = SimpleNamespace(
            config=config,
            profile=config.profiles["things"],
            database=self.world.database,
            root=self.id,
            nested=False,
            is_published_directly=False,
            began=self.began,
            ledger_id="test",
            is_open=self.world.open_scopes.__contains__,
            warn=self.warnings.append,
            count=self.count,
            summary=lambda summary: setattr(self, "summary", summary),
            **{"cancelled": False, "skipped": set(), "earlier_results": {}, **more},
        )
        return SimpleNamespace(id=f"{self.id}{next(self._ids)}", vars=dict(variables), step=step)

    def plan(self, variables=None, **settings):
        settings = {"connection": "mongo", "target": "sql", "collection": "things", **settings}
        connections = {"mongo": self.world.mongo_url, "sql": self.world.target_url}
        config = Config(connections=connections, profiles={"things": {"mongo_import": settings}})
        job = self._job(config, variables or {})
        self.world.loop.run(steps.plan(job))
        tokens = job.vars.pop("ranges")
        self.plans.append((config, handed_on(job.vars)))
        self.waiting += [(*self.plans[-1], token) for token in tokens]
        return self

    def load(self, count=None):
        for config, variables, token in self.waiting[:count]:
            job = self._job(config, variables)
            is_duckdb = self.world.dialect == "duckdb"  # whose loads have no transaction of the engine's
            with nullcontext() if is_duckdb else self.world.database.engine.begin() as job.db:
                job.token = token
                self.world.loop.run(steps.load(job))
            self.waiting.pop(0)
        return self

    def finish(self, **outcome):
        self.world.loop.run(steps.finish(self._job(*self.plans[0], **outcome)))
        return {**self.summary, "warnings": self.warnings, "read": self.read}
