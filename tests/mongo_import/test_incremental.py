"""Incremental imports read what has changed, and miss nothing."""

from datetime import UTC, datetime, timedelta

import pytest

from tokenbus.contracts.errors import DataError

NOON = datetime(2024, 1, 1, 12)
EXACT = {"incremental": "at", "overlap": 0}


def hours(world, count=4):
    world.fill(*({"_id": n, "at": NOON + timedelta(hours=n), "v": 0} for n in range(count)))


def change(world, key, at, v=1):
    world.things.replace_one({"_id": key}, {"at": at, "v": v}, upsert=True)


def test_only_changes_are_read_and_deletions_are_not_seen(world):
    hours(world)
    assert world.run(**EXACT)["read"] == 4
    change(world, 0, NOON + timedelta(days=1))
    world.things.delete_one({"_id": 1})
    assert world.run(**EXACT)["read"] == 2  # with the one at the mark
    assert world.values("_id, v") == [(0, 1), (1, 0), (2, 0), (3, 0)]
    assert world.run(**EXACT)["read"] == 1


def test_a_change_in_the_millisecond_of_the_mark_arrives(world):
    hours(world)
    world.run(**EXACT)
    change(world, 0, NOON + timedelta(hours=3))
    world.run(**EXACT)
    assert world.sql("SELECT v FROM things WHERE _id = 0") == [(1,)]


def test_a_change_during_the_read_arrives_by_the_next_import(world):
    hours(world)
    scope = world.begin().plan(chunk_rows=1, **EXACT).load(1)
    change(world, 0, NOON + timedelta(days=1))  # in the range that has been read
    change(world, 3, NOON + timedelta(days=2))  # a later change, which this import does read
    scope.load().finish()
    assert world.values("_id, v") == [(0, 0), (1, 0), (2, 0), (3, 1)]
    world.run(**EXACT)
    assert world.values("_id, v") == [(0, 1), (1, 0), (2, 0), (3, 1)]


def test_a_failed_or_cancelled_import_does_not_move_the_mark(world):
    hours(world)
    settings = {**EXACT, "columns": {"v": "integer"}, "sample": 1}
    world.run(**settings)
    change(world, 0, NOON + timedelta(days=1))
    change(world, 9, NOON + timedelta(days=2), "no number")
    with pytest.raises(DataError):
        world.run(**settings)
    change(world, 9, NOON + timedelta(days=2))
    assert not world.begin().plan(**settings).load().finish(cancelled=True)["published"]
    assert world.run(**settings)["read"] == 3
    assert world.values("_id, v") == [(0, 1), (1, 0), (2, 0), (3, 0), (9, 1)]


def test_the_overlap_catches_a_late_commit(lite):
    hours(lite)
    lite.run(incremental="at")
    change(lite, 0, NOON + timedelta(hours=3, seconds=-60))
    change(lite, 1, NOON + timedelta(hours=3, seconds=-61))
    lite.run(incremental="at")
    assert lite.values("_id, v") == [(0, 1), (1, 0), (2, 0), (3, 0)]


def test_a_field_that_is_missing_or_of_another_type_is_always_read(lite):
    hours(lite)
    lite.run(**EXACT)
    lite.things.insert_many(
        [{"_id": 4}, {"_id": 5, "at": None}, {"_id": 6, "at": "2020"}, {"_id": 7, "at": 1}]
    )
    assert [lite.run(**EXACT)["read"] for _ in range(2)] == [5, 5]


def test_an_array_is_read_when_it_gains_a_new_value(lite):
    hours(lite)
    change(lite, 0, [NOON], 0)
    lite.run(**EXACT)
    change(lite, 0, [NOON, NOON + timedelta(days=1)])
    lite.run(**EXACT)
    assert lite.sql("SELECT v FROM things WHERE _id = 0") == [(1,)]


def test_an_index_on_the_field_spares_mongodb_the_rest(lite):
    hours(lite, 500)
    lite.things.create_index("at")
    lite.run(**EXACT)
    lite.mongo.command("profile", 2)
    lite.run(**EXACT)
    assert 0 < sum(each.get("docsExamined", 0) for each in lite.mongo.system.profile.find()) < 20


def test_a_date_in_the_future_hides_no_change(lite):
    hours(lite)
    change(lite, 9, datetime(2999, 1, 1))
    lite.run(incremental="at")
    change(lite, 0, datetime.now(UTC))
    lite.run(incremental="at")
    assert lite.sql("SELECT v FROM things WHERE _id = 0") == [(1,)]


def test_a_counter_serves_as_the_field(lite):
    lite.fill(*({"_id": n, "meta": {"version": n}} for n in range(5)))
    assert [lite.run(incremental="meta.version")["read"] for _ in range(2)] == [5, 1]


def test_each_query_has_its_own_mark(lite):
    hours(lite)
    query = {**EXACT, "filter": '{"_id": {"$gte": {least}}}'}
    assert [lite.run({"least": least}, **query)["read"] for least in (2, 0, 2, 0)] == [2, 4, 1, 1]


@pytest.mark.parametrize("statement", ["DELETE FROM things", "DROP TABLE things"])
def test_an_emptied_table_is_read_in_full(world, statement):
    hours(world)
    world.run(**EXACT)
    world.sql(statement)
    assert world.run(**EXACT)["rows"] == 4


def test_a_table_that_is_emptied_during_an_import_is_filled_by_the_next(lite):
    hours(lite)
    lite.run(**EXACT)
    scope = lite.begin().plan(**EXACT).load()
    lite.sql("DELETE FROM things")
    scope.finish()
    assert lite.run(**EXACT)["rows"] == 4
