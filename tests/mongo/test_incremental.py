"""Incremental imports read what has changed, and miss nothing."""

import time
import uuid
from datetime import UTC, datetime, timedelta, timezone

import bson
import pytest
from bson.raw_bson import RawBSONDocument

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
    undefined = bson.encode({"_id": 8, "at": None}).replace(b"\nat", b"\6at")
    lite.things.insert_one(RawBSONDocument(undefined))
    assert [lite.run(**EXACT)["read"] for _ in range(2)] == [6, 6]
    lite.things.create_index("at")
    assert lite.run(**EXACT)["read"] == 6


@pytest.mark.parametrize(
    ("oldest", "old", "new"),
    [
        (datetime.min, NOON, NOON + timedelta(days=1)),
        (float("-inf"), -1, 2.5),
        (bson.Timestamp(0, 0), bson.Timestamp(100, 1), bson.Timestamp(200, 1)),
        tuple(bson.ObjectId(digit * 24) for digit in "012"),
        ("", "$a", "$b"),
    ],
    ids=["date", "number", "timestamp", "objectId", "string"],
)
def test_arrays_and_other_types_are_read_with_an_index_and_without(lite, oldest, old, new):
    lite.fill(*({"m": {"at": at}} for at in (oldest, old, new)))
    lite.run(incremental="m.at")
    lite.things.create_index("m.at")
    lite.things.insert_many(
        [{}, *({"m": {"at": at}} for at in (None, True, {}, bson.MinKey(), bson.MaxKey()))]
    )
    assert lite.run(incremental="m.at")["read"] == 7
    lite.things.insert_many([{"m": [{"at": old}]}, *({"m": {"at": at}} for at in ([], [old], [old, new]))])
    assert lite.run(incremental="m.at")["read"] == 11
    lite.things.drop_indexes()
    assert lite.run(incremental="m.at")["read"] == 11


@pytest.mark.parametrize(
    ("index", "query"),
    [(["at"], {}), (["v", "at"], {"filter": '{"v": 0}'}), (["at"], {"pipeline": '[{"$match": {"v": 0}}]'})],
)
def test_an_index_on_the_field_spares_mongodb_the_rest(lite, index, query):
    hours(lite, 500)
    lite.things.create_index(index)
    lite.run(**EXACT, **query)
    lite.mongo.command("profile", 2)
    lite.run(**EXACT, **query)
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


def test_a_field_that_no_document_has_draws_a_warning(lite):
    lite.fill({"at": 1})
    assert not lite.run(incremental="at")["warnings"]
    assert ['"att" gives no mark' in text for text in lite.run(incremental="att")["warnings"]] == [True]


def object_id(seconds, rest=0):
    return bson.ObjectId(int(seconds).to_bytes(4) + rest.to_bytes(8))


def ulid(seconds):
    number = seconds * 1000 << 80 | 12345
    return "".join("0123456789ABCDEFGHJKMNPQRSTVWXYZ"[number >> shift & 31] for shift in range(125, -1, -5))


def uuid_7(seconds):
    return str(uuid.UUID(int=seconds * 1000 << 80 | 7 << 76 | 2 << 62 | 12345))


INDIA = timezone(timedelta(hours=5, minutes=30))
# Each gives the value of a mark's field for a time, in seconds since 1970.
CLOCKS = {
    "objectId": object_id,
    "timestamp": lambda seconds: bson.Timestamp(seconds, 1),
    "ISO 8601": lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z"),
    "ISO 8601 with a space and a zone": lambda seconds: str(datetime.fromtimestamp(seconds, INDIA)),
}
LIKELY_CLOCKS = {
    "seconds": float,
    "milliseconds": lambda seconds: seconds * 1000,
    "nanoseconds": lambda seconds: seconds * 10**9,
    "objectId as text": lambda seconds: str(object_id(seconds)),
    "UUID": uuid_7,
    "ULID": ulid,
}


@pytest.mark.parametrize("overlap", [pytest.param(60, marks=pytest.mark.slow), 0])
def test_an_object_id_from_another_client_in_the_same_second_arrives(embedded, lite, overlap):
    second = time.time() - 5
    lite.fill({"_id": object_id(second, 2**63), "n": 0})
    command = lite.arguments("--incremental", "_id", "--overlap", overlap)
    embedded.command(*command)
    lite.things.insert_one({"_id": object_id(second, 1), "n": 1})
    embedded.command(*command)
    assert lite.values("n") == [(0,), (1,)]


@pytest.mark.parametrize("form", CLOCKS | LIKELY_CLOCKS)
def test_the_overlap_applies_to_every_mark_that_holds_a_time(lite, form):
    at, mark = (CLOCKS | LIKELY_CLOCKS)[form], int(time.time()) - 100
    lite.fill({"at": at(mark), "before": 0})
    lite.run(incremental="at")
    lite.things.insert_many({"at": at(mark - before), "before": before} for before in (60, 61))
    lite.run(incremental="at")
    assert lite.values('"before"') == [(0,), (60,)]


@pytest.mark.parametrize("form", CLOCKS)
def test_a_time_in_the_future_hides_no_change(lite, form):
    at, now = CLOCKS[form], int(time.time())
    lite.fill({"at": at(now + 10**7), "n": 0})
    lite.run(incremental="at")
    lite.things.insert_one({"at": at(int(time.time())), "n": 1})
    lite.run(incremental="at")
    assert lite.values("n") == [(0,), (1,)]
