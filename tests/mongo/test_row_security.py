"""PostgreSQL's row-level security hides rows without an error. An import refuses to leave them behind."""

import pytest

import tokenbus
from tests.mongo.world import World
from tests.servers.base import PASSWORD, USER, fresh_name

pytestmark = pytest.mark.parametrize("world", ["postgres"], indirect=True)
READ_AND_INSERT = ["FOR SELECT USING (true)", "FOR INSERT WITH CHECK (true)"]


@pytest.fixture
def etl(world):
    """A user who does not own `things`. The table holds version 1, and the collection version 2."""
    world.fill({"_id": 0, "v": 1}, {"_id": 1, "v": 1})
    world.run(mode="upsert")
    world.things.update_many({}, {"$set": {"v": 2}})
    user = fresh_name()
    world.sql(
        f"CREATE USER {user} PASSWORD '{PASSWORD}'",
        f"GRANT ALL ON SCHEMA public TO {user}",
        f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {user}",
        f"ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {user}",
    )
    with World(world.mongo_url, world.target_url.replace(USER, user, 1)) as other:
        yield other
    world.sql(f"DROP OWNED BY {user}", f"DROP USER {user}")


def protect(world, policies, table="things"):
    world.sql(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")
    for number, policy in enumerate(policies):
        world.sql(f"CREATE POLICY p{number} ON {table} {policy}")


@pytest.mark.parametrize(("mode", "command"), [("replace", "DELETE"), ("upsert", "UPDATE")])
def test_the_command_fails_without_a_policy_to_change_rows(embedded, world, etl, mode, command):
    protect(world, READ_AND_INSERT)
    told = embedded.command(*etl.arguments("--mode", mode), status=1).stderr
    assert f'row-level security may hide rows of "things" from this user\'s {command},' in told
    assert (world.values("v"), world.tables()) == ([(1,), (1,)], ["things"])


@pytest.mark.parametrize(
    "policies",
    [
        ["USING (_id = 0) WITH CHECK (true)"],
        ["USING (true)", "AS RESTRICTIVE FOR DELETE USING (_id = 0)"],
        [*READ_AND_INSERT, f"TO {USER} USING (true)"],
    ],
)
def test_a_policy_for_some_rows_is_refused_even_if_it_comes_during_the_import(world, etl, policies):
    loaded = etl.begin().plan().load()
    protect(world, policies)
    with pytest.raises(tokenbus.TokenbusError, match="row-level security"):
        loaded.finish()
    assert world.values("v") == [(1,), (1,)]


def test_an_append_needs_only_to_insert_and_a_policy_for_all_rows_allows_every_mode(world, etl):
    protect(world, READ_AND_INSERT)
    etl.run(mode="append")
    assert len(world.rows()) == 4
    world.sql("CREATE POLICY everything ON things USING (true)")
    for mode in ("replace", "upsert"):
        etl.run(mode=mode)
    assert world.values("v") == [(2,), (2,)]


def test_replace_does_not_cascade_into_rows_that_it_cannot_see(world, etl):
    world.sql(
        "ALTER TABLE things ADD PRIMARY KEY (_id)",
        "CREATE TABLE notes (thing bigint REFERENCES things ON DELETE CASCADE)",
        "INSERT INTO notes VALUES (1)",
    )
    protect(world, [], "notes")
    etl.run()
    world.things.delete_one({"_id": 1})
    with pytest.raises(tokenbus.TokenbusError, match='"notes" has row-level security, and may refer'):
        etl.run()
    assert world.values("thing", "notes") == [(1,)]
