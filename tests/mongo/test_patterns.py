"""A pattern imports each collection that it matches into a table of its own."""

import pytest

import tokenbus


def test_a_table_for_each_match_without_system_collections(world):
    for name in ("orders_a", "orders_b", "other"):
        world.mongo[name].insert_many({"_id": n} for n in range(len(name)))
    world.mongo.create_collection("orders_view", viewOn="other")  # which makes system.views
    summary = world.run(collection="*", table="raw_{collection}", chunk_rows=4)
    assert {each["table"]: each["rows"] for each in summary["summaries"]} == {
        "raw_orders_a": 8,
        "raw_orders_b": 8,
        "raw_orders_view": 5,
        "raw_other": 5,
    }
    assert (summary["rows"], summary["text"].count(" into "), len(world.tables())) == (26, 4, 4)


def test_a_star_in_a_variable_is_only_itself(lite):
    for name in ("a*_1", "ab_1"):
        lite.mongo[name].insert_one({})
    lite.run({"v": "a*"}, collection="{v}_*")
    assert lite.tables() == ["a*_1"]
    assert "no collection of" in lite.run(collection="x*")["warnings"][0]


def test_a_hashed_path_needs_to_match_in_only_one_collection(lite):
    lite.mongo.people.insert_one({"email": "SECRET"})
    lite.fill({"v": 1})
    with pytest.raises(tokenbus.UsageError, match='hash names "mail"'):
        lite.run(collection="*", hash=["mail"], hash_key="key")
    assert lite.run(collection="*", hash=["email"], hash_key="key")["rows"] == 2
    assert "SECRET" not in lite.dump()


def test_two_collections_never_share_a_table(lite):
    lite.mongo.a.insert_one({})
    lite.mongo.A.insert_one({})
    with pytest.raises(tokenbus.UsageError, match="would both fill the table"):
        lite.run(collection="*")
    with pytest.raises(tokenbus.UsageError, match=r"table needs \{collection\}"):
        lite.call("*", table="all")


def test_a_sync_takes_in_new_collections_and_one_that_fails_stops_no_other(embedded, synced_lite, state):
    world, mongo = synced_lite, synced_lite.mongo
    command = world.arguments("--mode", "sync", "--column", "v:integer", collection="*")
    for name, value in (("good", 1), ("dropped", 1), ("bad", "text")):
        mongo[name].insert_one({"v": value})
    assert 'failed for "bad": _id' in embedded.command(*command, status=1).stderr
    assert world.tables() == ["dropped", "good"]
    mongo.dropped.drop()
    for name in ("good", "bad", "later"):
        mongo[name].replace_one({}, {"v": 2}, upsert=True)
    done = embedded.command(*command, status=1)
    assert 'failed for "dropped": the collection' in done.stderr
    assert done.stdout.count("1 row into") == 3
    assert [world.values("v", name) for name in world.tables()] == [[(2,)], [(1,)], [(2,)], [(2,)]]
    world.sql("DROP TABLE dropped")
    assert (
        world.run(mode="sync", collection="*", columns={"v": "integer"})["rows"],
        list(state.iterdir()),
    ) == (0, [])


@pytest.mark.slow
def test_a_fan_out_over_databases_fills_each_table_once(embedded, lite, mongo):
    other = embedded.enter_context(mongo.database()).rpartition("/")[2]
    for database, names in ((lite.mongo, "ab"), (lite.mongo.client[other], "bc")):
        for name in names:
            database[name].insert_one({"items": [1]})
    project = embedded.open(
        f"""
        connections = {{ mongo = "{lite.mongo_url}", sql = "{lite.target_url}" }}
        profiles.report.handler = "steps:report"
        [profiles.tenants]
        handler = "steps:tenants"
        routes = [{{ target = "all", parameters = "tenant", on_complete = "report" }}]
        [profiles.all.mongo_import]
        connection = "mongo"
        database = "{{tenant}}"
        collection = "*"
        target = "sql"
        explode = ["items"]
        """,
        f"""
        def tenants(job):
            job.vars["tenant"] = ["{lite.mongo.name}", "{other}"]

        def report(job):
            note({{each["table"]: each["rows"] for each in job.vars["MSG_CALL_summaries"]}})
        """,
    )
    assert project.run("tenants", processes=1).ok
    assert (embedded.notes(), len(lite.rows("b__items"))) == ([{"a": 1, "b": 2, "c": 1}], 2)
