"""A sharded collection may hold one `_id` on each shard. An upsert never merges the two."""

import pytest

import tokenbus
from tests.mongo.world import World
from tests.servers import ShardedMongoDB

NORTH, SOUTH = '{"region": "north"}', '{"region": "south"}'


@pytest.fixture(scope="module")
def cluster():
    with ShardedMongoDB() as server:
        yield server


@pytest.fixture
def sharded(cluster, sqlite_url):
    """`things` has the north on one shard and the south on the other."""
    with cluster.database() as url, World(url, sqlite_url) as world:
        admin, name = world.mongo.client.admin, world.things.full_name
        admin.command("enableSharding", world.mongo.name, primaryShard=cluster.shards[0])
        admin.command("shardCollection", name, key={"region": 1})
        admin.command("moveRange", name, min={"region": "p"}, max={"region": "z"}, toShard=cluster.shards[1])
        yield world


def add(world, region, ids, at=0):
    world.things.insert_many({"_id": n, "region": region, "at": at} for n in ids)


@pytest.mark.slow
def test_an_upsert_fails_and_the_other_modes_keep_both(embedded, sharded):
    add(sharded, "north", range(100))
    add(sharded, "south", range(100))
    for flags in ([], ["--filter", '{"at": 0}', "--chunk-rows", 50]):
        done = embedded.command(*sharded.arguments("--mode", "upsert", *flags), status=1)
        assert "have the _id" in done.stderr
        assert sharded.tables() == []
    assert sharded.run(chunk_rows=30)["rows"] == len(sharded.rows()) == 200
    own_ids = '[{"$set": {"_id": {"id": "$_id", "shard": "$region"}}}]'
    assert sharded.run(mode="upsert", table="apart", pipeline=own_ids)["rows"] == 200


@pytest.mark.parametrize("query", [{}, {"pipeline": '[{"$set": {"more": 1}}]'}])
def test_an_incremental_import_fails_on_the_id_of_a_document_that_it_does_not_read(sharded, query):
    add(sharded, "north", [1, 2])
    add(sharded, "south", [3], at=1)
    assert [sharded.run(incremental="at", **query)["rows"] for _ in range(2)] == [3, 1]
    add(sharded, "south", [2], at=2)
    with pytest.raises(tokenbus.TokenbusError, match="have the _id 2, and would be merged"):
        sharded.call(incremental="at", **query)
    assert sharded.values("_id, region") == [(1, "north"), (2, "north"), (3, "south")]


def test_each_shard_may_have_its_own_table_but_they_may_not_share_one(sharded):
    add(sharded, "north", [1])
    add(sharded, "south", [1])
    for _ in range(2):
        sharded.run(mode="upsert", filter=NORTH)
    with pytest.raises(tokenbus.TokenbusError, match="have the _id 1, and since several queries fill"):
        sharded.run(mode="upsert", filter=SOUTH)
    assert sharded.values("region") == [("north",)]
    together = sharded.begin()
    for region in (NORTH, SOUTH):
        together.plan(mode="upsert", table="both", filter=region)
    with pytest.raises(tokenbus.TokenbusError, match="have the _id 1"):
        together.load().finish()


def test_a_document_that_two_parts_read_is_still_one_row(sharded):
    add(sharded, "north", [1])
    add(sharded, "south", [2])
    scope = sharded.begin().plan(mode="upsert", filter=NORTH).plan(mode="upsert", filter='{"at": 0}')
    assert scope.load().finish()["rows"] == 2


@pytest.mark.slow
def test_a_sync_follows_a_document_to_another_shard_and_fails_on_a_shared_id(sharded):
    add(sharded, "north", [1, 2])
    add(sharded, "south", [3])
    sharded.run(mode="sync")
    sharded.things.update_one({"_id": 1, "region": "north"}, {"$set": {"region": "south"}})
    sharded.things.delete_one({"_id": 3})
    assert sharded.run(mode="sync")["full_read"] is None
    add(sharded, "south", [2])
    with pytest.raises(tokenbus.DataError, match="two documents have the _id 2"):
        sharded.run(mode="sync")
    assert sharded.values("_id, region") == [(1, "south"), (2, "north")]


def test_replacing_one_region_does_not_delete_anothers_document_of_the_same_id(sharded):
    add(sharded, "north", [1])
    add(sharded, "south", [1])
    sharded.run(mode="replace_where", filter=NORTH)
    with pytest.raises(tokenbus.DataError, match="have the _id 1, and since several queries fill"):
        sharded.run(mode="replace_where", filter=SOUTH)
