"""Cutting a collection: each document arrives once."""

import uuid
from datetime import datetime

import bson
import pytest

from tests.mongo.oracle import assert_holds
from tests.mongo.world import numbered
from tokenbus.contracts.errors import DataError

IDS = [
    *(bson.MinKey(), None, float("nan"), float("-inf"), -1, 0.5, 1, bson.Int64(2**53 + 1)),
    *(bson.Decimal128("1E+400"), float("inf"), "", "$region", "1", "A", "a", "a ", "b" * 13_000, "é"),
    *({}, {"a": 1}, {"a": "$b"}, {"b": [1]}, b"", b"\0", bson.Binary(b"\0", 128), bson.Binary(b"x" * 16, 3)),
    *(
        bson.Binary.from_uuid(uuid.UUID(int=1)),
        bson.ObjectId(b"a" * 12),
        bson.ObjectId(b"b" * 12),
        False,
        True,
    ),
    *(bson.DatetimeMS(-(2**62)), datetime(2024, 1, 1), bson.DatetimeMS(2**62), bson.Timestamp(1, 1)),
    *(bson.Code("f()"), bson.Code("g()", {"x": 1}), bson.MaxKey()),
]


def each_once(world, count, table="things"):
    assert sorted(n for (n,) in world.sql(f"SELECT n FROM {table}")) == list(range(count))


@pytest.mark.parametrize("mode", ["replace", "upsert"])
def test_ids_of_every_type_in_ranges_of_one(world, mode):
    world.fill(*numbered({"_id": key} for key in IDS))
    scope = world.begin().plan(chunk_rows=1, mode=mode)
    assert len(scope.waiting) >= len(IDS) - 1
    assert scope.load().finish()["read"] == len(IDS)
    each_once(world, len(IDS))
    world.run(mode=mode)
    each_once(world, len(IDS))


@pytest.mark.parametrize("pipeline", [None, '[{"$match": {"n": {"$gte": 0}}}, {"$set": {"_id": "$n"}}]'])
def test_a_collation_does_not_upset_the_ranges(world, pipeline):
    world.mongo.create_collection(
        "things", collation={"locale": "de", "strength": 2, "numericOrdering": True}
    )
    keys = ["a", "B", "c", "D", "ä", "Z", "10", "9", "100", 5, {"k": "a"}, {"k": "B"}, bson.ObjectId()]
    world.fill(*numbered({"_id": key} for key in keys))
    assert world.run(chunk_rows=1, pipeline=pipeline)["read"] == len(keys)
    each_once(world, len(keys))


def test_a_view_streams_as_one_job(world):
    world.fill(*numbered([{}] * 9))
    world.mongo.create_collection("few", viewOn="things", pipeline=[{"$match": {"n": {"$lt": 5}}}])
    scope = world.begin().plan(collection="few", chunk_rows=1)
    assert len(scope.waiting) == 1
    scope.load().finish()
    each_once(world, 5, "few")


def test_a_time_series(world):
    world.mongo.create_collection("things", timeseries={"timeField": "at", "metaField": "sensor"})
    documents = numbered({"at": datetime(2024, 1, 1 + n), "sensor": n % 2} for n in range(9))
    world.things.insert_many(documents)
    world.run(chunk_rows=1)
    assert_holds(world, documents)


def test_an_empty_collection_gives_an_empty_table(world):
    world.mongo.create_collection("things")
    assert (world.run()["warnings"], world.rows()) == ([], [])
    world.fill({"_id": 1, "n": 0})
    world.run()
    assert world.rows() == [{"_id": 1, "n": 0}]
    world.fill()
    assert (world.run()["rows"], world.rows(), world.tables()) == (0, [], ["things"])


def test_a_missing_collection_is_a_warning_and_the_old_rows_are_kept_aside(world):
    world.fill(*numbered([{}] * 3))
    world.run()
    world.things.drop()
    missing, kept = world.run()["warnings"]
    assert "does not exist" in missing
    assert world.rows() == []
    [side] = set(world.tables()) - {"things"}
    assert side in kept
    each_once(world, 3, side)


def test_a_collection_that_is_dropped_meanwhile_fails_the_import(lite):
    lite.fill(*numbered([{}] * 4))
    scope = lite.begin().plan(chunk_rows=1).load(1)
    lite.things.drop()
    with pytest.raises(DataError, match="dropped during the import"):
        scope.load()


def test_documents_beyond_the_planned_ends_arrive(lite):
    lite.fill(*({"_id": n, "n": n} for n in range(1, 5)))
    scope = lite.begin().plan(chunk_rows=1)
    lite.things.insert_many([{"_id": 0, "n": 0}, {"_id": "last", "n": 5}])
    scope.load().finish()
    each_once(lite, 6)


@pytest.mark.parametrize(
    ("settings", "numbers"),
    [
        ({"limit": 4}, [0, 1, 2, 3]),
        ({"pipeline": '[{"$sort": {"n": -1}}]', "limit": 2}, [7, 8]),
        ({"pipeline": '[{"$skip": 7}]'}, [7, 8]),
        ({"pipeline": '[{"$group": {"_id": null, "n": {"$sum": "$n"}}}]'}, [36]),
    ],
)
def test_what_cutting_would_change_is_not_cut(lite, settings, numbers):
    lite.fill(*numbered([{}] * 9))
    lite.run(chunk_rows=2, **settings)
    assert lite.values("n") == [(n,) for n in numbers]


def test_planning_neither_counts_nor_scans_and_each_load_uses_the_index(lite):
    lite.fill(*numbered([{}] * 40_000))

    def examined(work):
        lite.mongo.command("profile", 2)
        result = work()
        lite.mongo.command("profile", 0)
        entries = list(lite.mongo.system.profile.find())
        lite.mongo.system.profile.drop()
        return result, sum(max(each.get("docsExamined", 0), each.get("keysExamined", 0)) for each in entries)

    scope, planning = examined(lambda: lite.begin().plan(chunk_rows=5000))
    assert 1000 <= planning < 2000
    assert 6 <= len(scope.waiting) <= 10
    assert 40_000 <= examined(scope.load)[1] < 40_100
    assert scope.finish()["rows"] == 40_000
