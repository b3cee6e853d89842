"""Servers and publications that want a key on every table."""

import pytest
import sqlalchemy as sa

from tests.mongo.world import World
from tests.servers import MariaDB, MySQL

on_postgres = pytest.mark.parametrize("world", ["postgres"], indirect=True)


@on_postgres
@pytest.mark.parametrize("tables", [pytest.param("TABLE things", marks=pytest.mark.slow), "ALL TABLES"])
def test_every_mode_works_in_a_publication(world, tables):
    world.fill({"_id": 1, "v": {"json": 1}})
    world.run()
    assert world.sql("SELECT relreplident FROM pg_class WHERE relname = 'things'") == [("f",)]
    world.sql(f"CREATE PUBLICATION everything FOR {tables}")
    assert world.call()["rows"] == 1
    older = world.begin().plan(mode="upsert").load()
    world.sql("ALTER TABLE things REPLICA IDENTITY DEFAULT")  # as release 0.1.0 made it
    world.run(mode="upsert")
    older.finish()
    world.run(mode="append")
    assert world.values("_id") == [(1,), (1,)]


def test_an_upserts_index_has_no_staging_name(world):
    world.fill({"_id": 1})
    world.run(mode="upsert")
    [index] = sa.inspect(world.database.engine).get_indexes("things")
    assert index["column_names"] == ["_id"]
    assert "stage" not in index["name"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (MariaDB, "innodb_force_primary_key"),
        (MySQL, "sql_require_primary_key"),
    ],
)
def test_a_server_that_requires_primary_keys(embedded, mongo_url, kind, setting):
    server = embedded.enter_context(kind())
    world = embedded.enter_context(World(mongo_url, server.create_database()))
    world.fill({"_id": 1, "v": 1})
    world.run(table="older")
    server.execute(f"SET GLOBAL {setting} = ON")
    world.database.engine.dispose()

    embedded.command(*world.arguments("--mode", "upsert"))
    assert world.rows() == [{"_id": 1, "v": 1}]
    for table in ("things", "older"):
        world.fill({"_id": 2, "v": 2}, {"_id": 3, "v": "text", "late": 1})
        world.run(table=table, mode="upsert", sample=1)
        world.fill({"_id": 3, "late": 2})
        world.run(table=table, mode="append")
        rows = [(1, "1", None, None), (2, "2", None, None), (3, "text", None, 1), (3, None, None, 2)]
        assert world.values("*", table) == rows
    world.things.drop()
    _, kept = world.run()["warnings"]
    world.sql(kept.partition("put them back with: ")[2])
    assert world.values("*") == rows
