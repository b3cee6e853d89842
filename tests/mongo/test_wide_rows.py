"""Documents with more fields than a row of MySQL or MariaDB has room for."""

import uuid

import bson
import pytest

from tests.mongo.oracle import assert_holds
from tests.mongo.world import MYSQL_8, numbered

pytestmark = pytest.mark.parametrize("world", ["mariadb", MYSQL_8], indirect=True)
LONGEST_INLINE = "x" * 40


def fields(value, count=330):
    return {f"f{n}": value for n in range(count)}


def test_a_text_field_of_its_own_in_each_document(embedded, world):
    documents = world.fill(*numbered({f"f{n}": LONGEST_INLINE} for n in range(300)))
    embedded.command(*world.arguments())
    assert_holds(world, documents)
    is_mariadb = world.database.engine.dialect.is_mariadb
    assert len(world.columns()) == (302 if is_mariadb else 194)


@pytest.mark.parametrize(
    ("value", "least"),
    [
        (LONGEST_INLINE, 190),
        (1, 332),
        (bson.Decimal128("0.1"), 260),
        (bson.Binary.from_uuid(uuid.UUID(int=7)), 55),
    ],
    ids=["text", "integer", "decimal", "uuid"],
)
def test_a_row_has_as_many_columns_as_their_types_leave_room_for(world, value, least):
    documents = world.fill({"n": 0} | fields(value))
    for _ in range(2):
        world.run(mode="upsert")
        assert_holds(world, documents)
    assert len(world.columns()) >= least


@pytest.mark.parametrize("together", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_values_go_into_extra_where_the_row_has_no_room_to_widen(world, together):
    documents = [{"n": 0} | fields(1, 210), {"n": 1} | fields(LONGEST_INLINE, 210)]
    for some in [documents] if together else [documents[:1], documents[1:]]:
        world.fill(*some)
        summary = world.run(mode="append", sample=1)
    assert_holds(world, documents)
    assert {each["to"] for each in summary["widened"]} == {"text"}
    assert {each["reason"] for each in summary["set_aside"]} == {"the database cannot hold the value"}
    assert len(summary["widened"]) + len(summary["set_aside"]) == 210
