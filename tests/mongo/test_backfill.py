"""A field that gets a column takes its values out of `_extra`."""

import json

import bson
import pytest
from bson.raw_bson import RawBSONDocument

import tokenbus
from tests.mongo.oracle import assert_holds
from tests.mongo.test_values import NAN, USUAL, YEAR_0, raw
from tests.mongo.world import numbered, others_when_slow


def append(world, *documents, **settings):
    """Append these documents. Only the fields of the first get columns."""
    world.fill(*documents)
    return world.run(mode="append", sample=1, **settings)


@others_when_slow("sqlite")
def test_an_incremental_import_leaves_no_field_split(embedded, world):
    world.fill(*({"_id": n, "at": n} | ({"tier": "gold"} if n >= 1000 else {}) for n in range(1500)))
    world.run(incremental="at")
    world.things.insert_one({"_id": 1500, "at": 1500, "tier": "gold"})
    done = embedded.command(*world.arguments("--incremental", "at"))
    assert world.sql("SELECT count(*), count(tier), count(_extra) FROM things") == [(1501, 501, 0)]
    assert 'moved "tier" from _extra to its column: 499 values' in done.stdout


def test_every_type_moves_and_widens_its_column_as_it_would_have(world):
    values = USUAL | {
        "id": bson.ObjectId(),
        "whole": 1.0,
        "large": "😀" * 70_000,
        "nested": {"z": [USUAL["timestamp"], None, 1e20, NAN], "a": {"$ref": "c", "$id": 1}},
        "look-alike": {"$date": "soon"},
        "old binary": bson.Binary(b"x", 2),
        "null": None,
        "a'\"%\\:b": 1,
        "é": "no letters",
    }
    mixed = {"number": 2**60, "anything": True}
    odd = {"float": NAN, "timestamp": YEAR_0, "text": "a\0b"}  # which some databases cannot hold
    old = numbered([{}, values | mixed | {"stays": [1.0]}, odd, {"stays": 2}])
    append(world, *old)
    new = {"n": 4, **values, "number": 0.5, "anything": 7}
    summary = append(world, new)
    assert_holds(world, [*old, new])
    left = [json.loads(row["_extra"] or "{}") for row in sorted(world.rows(), key=lambda row: row["n"])]
    assert (left[1], left[3], left[4]) == ({"stays": [1.0]}, {"stays": 2}, {})
    types = {label: column.type for label, column in world.columns().items()}
    assert (
        types.items() >= ({name: name for name in USUAL} | {"number": "decimal", "anything": "text"}).items()
    )
    assert {each["column"] for each in summary["widened"]} == {"number", "anything"}
    assert world.tables() == ["things"]


def test_rows_need_no_key_of_their_own(world):
    for _ in range(2):
        append(world, {"_id": 0}, {"_id": 1, "v": "a"}, {"_id": 2, "v": "A"}, {"_id": 3, "v": "a"})
    append(world, {"_id": 1, "v": "new"})
    expected = [(0, None), (1, "a"), (2, "A"), (3, "a")] * 2 + [(1, "new")]
    assert world.values("_id, v") == sorted(expected, key=repr)


def test_a_table_that_is_split_already_is_mended_and_a_repeated_name_keeps_both_values(lite):
    repeated = RawBSONDocument(raw(*(bson.encode(part)[4:-1] for part in ({"_id": 1, "v": 1}, {"v": 2}))))
    append(lite, {"_id": 0, "v": 0}, repeated)
    # As release 0.1.0 leaves such a table.
    lite.sql(
        """INSERT INTO things VALUES (2, NULL, '{"v":2}')""",
        "UPDATE tokenbus_imports SET body = CAST(json_remove(CAST(body AS TEXT), '$.backfilled') AS BLOB)",
    )
    append(lite, {"_id": 3})
    assert lite.values("_id, v, _extra") == [(0, 0, None), (1, 1, '{"v":2}'), (2, 2, None), (3, None, None)]


def test_a_declared_column_takes_its_values_and_newer_ones_win(world):
    world.fill({"_id": 0}, *({"_id": n, "v": n, "other": 1} for n in (1, 2, 3)))
    world.run(sample=1)
    world.fill({"_id": 1}, {"_id": 2, "v": 20})
    world.run(mode="upsert", columns={"v": "float"})
    assert world.values("_id, v") == [(0, None), (1, None), (2, 20), (3, 3)]
    assert {row["_extra"] for row in world.rows()} == {None, '{"other":1}'}


def test_a_users_column_refuses_an_old_value_until_its_document_is_fixed(world):
    world.fill({"_id": 0}, {"_id": 1, "v": 1}, {"_id": 2, "v": "two"})
    world.run(sample=1)
    world.sql("ALTER TABLE things ADD COLUMN v integer")
    world.fill({"_id": 3, "v": 3})
    with pytest.raises(tokenbus.TokenbusError, match=r'in _extra: _id 2, field "v": .* cannot hold "two"'):
        world.run(mode="upsert")
    assert world.values("count(v), count(_extra)") == [(0, 2)]
    world.things.insert_one({"_id": 2, "v": 2})
    world.run(mode="upsert")
    assert world.values("_id, v, _extra") == [(0, None, None), (1, 1, None), (2, 2, None), (3, 3, None)]
