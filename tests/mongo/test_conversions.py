"""Values that a column of the user's takes in another spelling: arrays, and times as text."""

import uuid
from datetime import UTC, datetime
from decimal import Decimal

import bson
import pytest

import tokenbus
from tests.mongo.world import others_when_slow

on_postgres = pytest.mark.parametrize("world", ["postgres"], indirect=True)
NOON = datetime(2024, 1, 31, 12, tzinfo=UTC)
TIMESTAMP = {"postgresql": "timestamp", "mysql": "datetime(6)", "sqlite": "datetime"}


def times(world, table="things"):
    """The column `at`, in the order of `_id`."""
    stored = [at for (at,) in world.sql(f"SELECT at FROM {table} ORDER BY _id")]
    moments = [datetime.fromisoformat(at) if isinstance(at, str) else at for at in stored]
    return [at if at.tzinfo else at.replace(tzinfo=UTC) for at in moments]


@on_postgres
def test_arrays_load_into_array_columns(embedded, world):
    key, name = bson.ObjectId(), uuid.UUID(int=7)
    awkward = ["a", "", "NULL", None, 'q"\\', "{x,y}", " é "]
    arrays = {  # by type: the array in MongoDB, and in PostgreSQL
        "text": ([*awkward, key], [*awkward, str(key)]),
        "varchar(2)": (["ab"], ["ab"]),
        "integer": ([*range(12), 2.0], [*range(12), 2]),
        "float8": ([0.1, 1, float("inf")], [0.1, 1, float("inf")]),
        "numeric": ([bson.Decimal128("1.50"), 2], [Decimal("1.50"), 2]),
        "boolean": ([True, False], [True, False]),
        "timestamptz": ([NOON, "2024-01-31T13:00+01:00"], [NOON, NOON]),
        "uuid": ([bson.Binary.from_uuid(name)], [name]),
        "bytea": ([b"\0\\"], [b"\0\\"]),
        "jsonb": ([{"a": "b"}, "c"], [{"a": "b"}, "c"]),
    }
    columns = ", ".join(f'"{type_}" {type_}[]' for type_ in arrays)
    world.sql(f"CREATE TABLE things (_id bigint, {columns})")
    full = {type_: given for type_, (given, _) in arrays.items()}
    world.fill({"_id": 0}, {"_id": 1} | dict.fromkeys(arrays, ()), *({"_id": n} | full for n in range(2, 40)))
    embedded.command(*world.arguments())
    world.run(mode="upsert", columns={"text": "json"})
    rows = [list(row[1:]) for row in world.sql("SELECT * FROM things ORDER BY _id")]
    assert rows == [[None] * 10, [[]] * 10, *[[stored for _, stored in arrays.values()]] * 38]


@on_postgres
def test_an_array_column_refuses_what_it_would_change(world):
    world.sql("CREATE TABLE things (v varchar(3)[])")
    for value in (["a", 1], ["abcd"], [["a"]], ["a\0"], {"0": "a"}, "{a}"):
        world.fill({"_id": 0, "v": ["a"]}, {"_id": 1, "v": value})
        with pytest.raises(
            tokenbus.TokenbusError, match=r'_id 1, field "v": .*varying\(3\)\[\]\) cannot hold'
        ):
            world.run()


@others_when_slow("mariadb")
def test_iso_8601_text_loads_into_a_timestamp_column(world):
    texts = {
        "2024-01-31T12:00:00Z": NOON,
        "2024-01-31 12:00": NOON,
        "2024-01-31T17:30:00.120+05:30": NOON.replace(microsecond=120_000),
        "2024-01-31": NOON.replace(hour=0),
        NOON: NOON,
    }
    world.fill(*({"_id": n, "at": text} for n, text in enumerate(texts)))
    world.run(table="declared", columns={"_id": "integer", "at": "timestamp"})
    assert times(world, "declared") == list(texts.values())

    world.sql(f"CREATE TABLE things (_id bigint, at {TIMESTAMP[world.dialect]})")
    world.things.insert_one({"_id": 9, "at": "1969-12-31T23:59:59.123456000Z"})
    world.call()
    assert times(world) == [*texts.values(), datetime(1969, 12, 31, 23, 59, 59, 123456, UTC)]


def test_a_timestamp_column_refuses_other_text_and_what_it_would_round(world):
    world.sql(
        f"CREATE TABLE things (at {'timestamp(3)' if world.dialect == 'postgresql' else 'datetime(3)'})"
    )
    misfits = ["2024-02-30", "31/01/2024", "now", "2024-01-31T12:00:00.1234567Z", "0001-01-01T00:00+01:00"]
    if world.dialect != "sqlite":  # which has no sizes
        misfits.append("2024-01-31T12:00:00.1234Z")
    for text in misfits:
        world.fill({"_id": 0, "at": "2024-01-31"}, {"_id": 1, "at": text})
        with pytest.raises(tokenbus.TokenbusError, match=r'_id 1, field "at": .* cannot hold'):
            world.run()


@pytest.mark.parametrize("world", ["sqlite", "postgres"], indirect=True)
def test_microseconds_survive_a_widening_to_text(world):
    world.fill({"at": "2024-01-31T12:00:00.000001Z"}, {"at": "2024-01-31T12:00:00Z"})
    world.run(columns={"at": "timestamp"})
    world.fill({"at": "later"})
    world.run(mode="append")
    assert world.values("at") == [("2024-01-31T12:00:00.000001Z",), ("2024-01-31T12:00:00.000Z",), ("later",)]
