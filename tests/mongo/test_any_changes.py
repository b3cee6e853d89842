"""Whatever changes before, during and after the first load, the tables end equal to the query's result."""

import itertools

import bson
import pytest
from bson.codec_options import CodecOptions, DatetimeConversion
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.mongo.oracle import assert_holds, assert_row, hashed
from tests.mongo.test_any_documents import SCALARS, scalars
from tests.mongo.test_ranges import IDS
from tests.mongo.world import World, others_when_slow

KEYS = [key for key in IDS if key != "b" * 13_000] + [1.0, bson.Decimal128("1.0"), 0.1, 1e20, 2, "a\0"]
OPTIONS = CodecOptions(datetime_conversion=DatetimeConversion.DATETIME_MS)
QUERIES = [
    ({}, []),
    ({"filter": '{"k": {"$lt": 2}}'}, [{"$match": {"k": {"$lt": 2}}}]),
    (
        {"pipeline": '[{"$set": {"twice": {"$add": ["$k", "$k"]}}}, {"$match": {"twice": {"$ne": 2}}}]'},
        [{"$set": {"twice": {"$add": ["$k", "$k"]}}}, {"$match": {"twice": {"$ne": 2}}}],
    ),
]
SHAPING = {
    "exclude": ["items.b", "gone"],
    "hash": ["k", "sub.a"],
    "flatten": ["sub"],
    "explode": ["items"],
    "misfits": "extra",
    "deletes": "soft",
    "names": "snake",
}

leaves = st.one_of(st.none(), *SCALARS[:-1]) | st.sampled_from([bson.MinKey(), bson.Timestamp(5, 6), [1], []])
members = st.fixed_dictionaries({}, optional={"a": leaves, "b": leaves})
fields = {
    "v": scalars,
    "gone": leaves,
    "sub": members | leaves,
    "items": st.lists(members | leaves, max_size=3),
}
bodies = st.fixed_dictionaries({"k": st.integers(0, 2)}, optional=fields)
changes = st.tuples(
    st.sampled_from(["insert", "insert", "set", "replace", "delete"]), st.integers(0, 4), bodies
)
rounds = st.lists(st.lists(changes, min_size=1, max_size=3), max_size=3)  # several changes are a transaction


def apply(world, keys, numbers, transactions):
    def change(session, verb, which, body):
        key, things = {"_id": {"$eq": keys[which % len(keys)]}}, world.things
        if verb == "insert" and not things.count_documents(key, session=session):
            things.insert_one({"_id": key["_id"]["$eq"], "n": next(numbers), **body}, session=session)
        elif verb == "set":
            things.update_one(key, {"$set": body}, session=session)
        elif verb == "replace":
            things.replace_one(key, {"n": next(numbers), **body}, session=session)
        elif verb == "delete":
            things.delete_one(key, session=session)

    for first, *others in transactions:
        if not others:
            change(None, *first)
            continue
        with world.mongo.client.start_session() as session, session.start_transaction():
            for each in (first, *others):
                change(session, *each)


def edited(value, path, edit):
    """The value with `edit` applied to the member at the path, through arrays. None removes the member."""
    if isinstance(value, list):
        return [edited(item, path, edit) for item in value]
    if not isinstance(value, dict) or path[0] not in value:
        return value
    if path[1:]:
        return value | {path[0]: edited(value[path[0]], path[1:], edit)}
    return (
        value | {path[0]: edit(value[path[0]])} if edit else {k: v for k, v in value.items() if k != path[0]}
    )


def spread(name, value):
    if isinstance(value, dict):
        return {f"{name}.{member}": inner for member, inner in value.items()}
    return {} if value is None else {name: value}


def shaped(document, shaping):
    """The document's row and its child rows, by label."""
    for setting, edit in (("exclude", None), ("hash", hashed)):
        for path in shaping.get(setting, ()):
            document = edited(document, path.split("."), edit)
    if "flatten" in shaping:
        document |= spread("sub", document.pop("sub", None))
    items = document.pop("items", []) if "explode" in shaping else []
    own = {"_id": document["_id"]}
    return document, [own | {r"\_index": index} | spread("items", item) for index, item in enumerate(items)]


def assert_equal(world, stages, shaping):
    results = world.things.with_options(codec_options=OPTIONS).aggregate(stages)
    expected = [shaped(document, shaping) for document in results]
    assert_holds(world, [row for row, _ in expected])
    if "explode" not in shaping:
        return
    parents = {row["n"]: repr((row["_id"], row.get("_id_type"))) for row in world.rows()}
    rows = [row for row in world.rows("things__items") if not row.get("_deleted_at")]
    children = {(repr((row["_parent_id"], row.get("_parent_id_type"))), row["_index"]): row for row in rows}
    assert len(rows) == sum(len(items) for _, items in expected)
    for parent, items in expected:
        for index, item in enumerate(items):
            assert_row(world.columns("things__items"), children[parents[parent["n"]], index], item)


def check(world, keys, query, chosen, before, during, after):
    shaping = {name: SHAPING[name] for name in chosen}
    call = {"mode": "sync", "hash_key": "the-key", "chunk_rows": 2, **query[0], **shaping}
    world.sql(*(f"DROP TABLE IF EXISTS {name}" for name in ("things", "things__items", "tokenbus_imports")))
    world.fill({"_id": bson.ObjectId(bytes(12)), "n": -1, "k": 0, "sub": {"a": 1}})  # each hashed path occurs
    numbers = itertools.count()
    apply(world, keys, numbers, before)
    first = world.begin().plan(**call).load(1)
    apply(world, keys, numbers, during)
    first.load().finish()
    for transactions in after:
        apply(world, keys, numbers, transactions)
        assert world.run(**call)["full_read"] in (None, "its _id has a new type")
        assert_equal(world, query[1], shaping)
    report = world.call(verify=True, **call)
    assert report["equal"], report["text"]


def cases(examples):
    options = settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # shrinking would take many minutes
    )
    arguments = given(
        keys=st.lists(st.sampled_from(KEYS), min_size=2, max_size=5),
        query=st.sampled_from(QUERIES),
        chosen=st.sets(st.sampled_from(sorted(SHAPING)), min_size=1) | st.just(SHAPING),
        before=rounds,
        during=rounds,
        after=st.lists(rounds, min_size=1, max_size=3),
    )
    return lambda test: options(arguments(test))


@others_when_slow("sqlite", "synced")
@cases(5)
def test_the_tables_end_equal(synced, keys, query, chosen, before, during, after):
    check(synced, keys, query, chosen, before, during, after)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("target", ["sqlite", "postgres", "mariadb"])
def test_the_tables_end_equal_in_more_cases_on_three_members(request, three_members, target):
    @cases(60)
    def each_case(keys, query, chosen, before, during, after):
        check(world, keys, query, chosen, before, during, after)

    with three_members.database() as url, World(url, request.getfixturevalue(f"{target}_url")) as world:
        each_case()
