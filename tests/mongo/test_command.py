"""`tokenbus import` and `import_collection`."""

import asyncio
import re

import pytest

import tokenbus
from tests.mongo.oracle import assert_holds
from tests.mongo.world import numbered, others_when_slow
from tokenbus.cli.importing import import_command


def call(world, *flags):
    return "import", world.mongo_url, "things", "--to", world.target_url, *flags


@others_when_slow("mariadb")
def test_one_command_imports_and_leaves_nothing_else(embedded, world, state):
    documents = world.fill(*numbered([{"_id": n, "v": n} for n in range(5)] + [{"_id": 5, "v": "x", "w": 1}]))
    (embedded.folder / "numpy.py").write_text("raise SystemExit('a file in the folder was run')")
    done = embedded.command(*call(world, "--sample", 2, "--chunk-rows", 2))
    assert_holds(world, documents)
    assert re.fullmatch(
        r'6 rows into "things" \(replace\) in [\d.]+ s\n'
        r'  widened "v" to text: text beside integer, 1 value, such as at _id 5\n'
        r'  set "w" aside in _extra, as it has no column: 1 value, such as at _id 5\n',
        done.stdout,
    )
    assert (world.tables(), list(state.iterdir())) == (["things"], [])
    assert world.values("kind", "tokenbus_imports") == [("table",)]
    assert not (embedded.folder / ".tokenbus").exists()


def test_each_setting_is_a_flag():
    flags = {*import_command.__annotations__, "columns", "connection", "target"}
    assert tokenbus.MongoImport.model_fields.keys() - {"source", "topic", "format"} <= flags


def test_flags_variables_and_a_relative_target(embedded, lite):
    lite.fill(*numbered({"in": {"v": n}, "other": 1} for n in range(6)))
    flags = ["--filter", '{"n": {"$gte": {least}}}', "--var", "least=3", "--limit", 2, "--table", "t{least}"]
    flags += ["--column", "n:integer", "--column", "a:b:float=in.v", "--to", "sqlite:///target.db"]
    embedded.command("import", lite.mongo_url, "things", *flags)
    assert lite.rows("t3") == [{"n": 3, "a:b": 3.0}, {"n": 4, "a:b": 4.0}]


def test_a_dry_run_prints_the_query_the_columns_and_the_plan(embedded, lite, state):
    lite.fill(*numbered([{"v": 0.5}] * 6))
    flags = ["--dry-run", "--chunk-rows", 2, "--filter", '{"v": {v}}', "--var", "v=0.5"]
    assert embedded.command(*call(lite, *flags)).stdout.splitlines() == [
        f'query: {lite.mongo.name}.things with the filter {{"v": 0.5}}',
        'table: "things", which would be created (replace)',
        "columns, as far as the sample shows:",
        '  "_id"  TEXT',
        '  "v"    REAL (float)',
        '  "n"    INTEGER',
        "plan: 3 ranges of _id, over about 6 documents",
    ]
    assert list(embedded.folder.iterdir()) == []


def test_a_dry_run_writes_nothing_and_knows_the_table(world):
    world.sql("CREATE TABLE things (v varchar(9))")
    world.fill({"v": "x"})
    facts = tokenbus.import_collection(world.mongo_url, "things", to=world.target_url, limit=1, dry_run=True)
    assert [column["name"] for column in facts["columns"]] == ["_id", "v"]
    assert "(9)" in facts["columns"][1]["sql"]
    assert facts["text"].endswith("one job, since it has a limit")
    assert (world.tables(own=True), world.rows()) == (["things"], [])


@pytest.mark.parametrize(("world", "scheme"), [("postgres",) * 2, ("mariadb",) * 2], indirect=["world"])
def test_the_other_spellings_of_a_url(world, scheme):
    world.fill({"v": 1})
    to = f"{scheme}://{world.target_url.partition('://')[2]}"
    assert not tokenbus.import_collection(world.mongo_url, "things", to=to, dry_run=True)["exists"]


def test_two_equal_calls_from_async_code_take_turns(lite, state):
    lite.fill(*numbered([{}] * 3))

    async def twice():
        options = {"to": lite.target_url, "mode": "append", "processes": 1}
        return await asyncio.gather(
            *(tokenbus.import_collection.aio(lite.mongo_url, "things", **options) for _ in range(2))
        )

    assert [summary["rows"] for summary in asyncio.run(twice())] == [3, 3]
    assert (len(lite.rows()), list(state.iterdir())) == (6, [])


@pytest.mark.parametrize("world", ["mariadb"], indirect=True)
def test_a_failed_import_tells_its_cause_once_and_cleans_up(embedded, world, state):
    world.fill({"v": 1})
    world.run()
    world.fill(*({"_id": n, "v": 2 if n < 5 else "x"} for n in range(7)))
    done = embedded.command(*call(world, "--column", "v:integer", "--chunk-rows", 1), status=1)
    assert len(re.findall(r'error: _id [56], field "v"', done.stderr)) == done.stderr.count("error:") == 1
    assert (world.values("v"), world.tables(), list(state.iterdir())) == ([(1,)], ["things"], [])


def test_a_query_that_fails_in_the_last_range_is_not_kept_for_later(lite, state):
    lite.fill(*({"_id": n, "v": "1" if n < 5 else "x"} for n in range(6)))
    settings = {"pipeline": '[{"$set": {"v": {"$toInt": "$v"}}}]', "chunk_rows": 2, "sample": 1, "lanes": 1}
    with pytest.raises(tokenbus.TokenbusError, match="Failed to parse number"):
        tokenbus.import_collection(lite.mongo_url, "things", to=lite.target_url, **settings)
    assert (lite.tables(), list(state.iterdir())) == ([], [])


def test_a_view_as_target_raises_in_python(lite):
    lite.fill({"v": 2})
    lite.sql("CREATE VIEW things AS SELECT 1 AS v")
    with pytest.raises(tokenbus.TokenbusError, match=r'^the target "things" is a view; import into a table$'):
        tokenbus.import_collection(lite.mongo_url, "things", to=lite.target_url, processes=1)
    assert lite.values("v") == [(1,)]


def test_a_typo_in_the_filter_is_a_wrong_call(embedded, lite):
    done = embedded.command(*call(lite, "--filter", '{"a": 1,}'), status=2)
    assert done.stderr.startswith("error: filter: it is not JSON at line 1, column ")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"pipeline": '[{"$out": "copy"}]'}, "$out writes to MongoDB"),
        ({"filter": '{"a": "{regoin}"}', "vars": {"region": 1}}, 'did you mean "region"?'),
        ({"chunk_row": 5}, 'no setting "chunk_row"; did you mean "chunk_rows"?'),
        ({"limit": -1}, "limit: Input should be greater"),
        ({"columns": {"a": "string"}}, "columns.a: Input should be 'text'"),
        ({"columns": {"a": {"type": "string"}}}, "Input should be 'text'"),
        ({"incremental": "at", "mode": "append"}, "an incremental import upserts"),
        ({"uri": "localhost"}, "begins with mongodb://"),
        ({"to": "shop.db"}, "is no database URL"),
        ({"to": "postgresql://user:se@127.0.0.1/9@127.0.0.1/shop"}, "%40"),
        ({"to": "${UNSET_TARGET}"}, "the environment variable UNSET_TARGET"),
    ],
)
def test_a_wrong_call_is_refused_at_once(lite, state, given, message):
    with pytest.raises(tokenbus.UsageError, match=re.escape(message)):
        tokenbus.import_collection(**{"uri": lite.mongo_url, "to": lite.target_url, **given}, collection="c")
    assert not list(state.glob("*"))


@others_when_slow("postgres")
def test_a_typo_in_the_collection_names_the_nearest_and_the_way_back(embedded, world):
    world.fill({"_id": 1, "v": "kept"})
    world.run()
    told = embedded.command(*world.arguments("--table", "things", collection="thnigs")).stderr
    assert 'does not exist, so it gives no rows; did you mean "things"?' in told
    assert world.rows() == []
    world.sql(re.search("put them back with: (.*)", told)[1])
    assert world.rows() == [{"_id": 1, "v": "kept"}]


def test_the_way_back_suits_a_users_table_and_a_run_with_other_collections(world):
    own = {"postgresql": "GENERATED ALWAYS AS IDENTITY", "mysql": "INVISIBLE", "sqlite": ""}[world.dialect]
    world.sql(
        f"CREATE TABLE things (v bigint, own bigint {own}, twice bigint GENERATED ALWAYS AS (2 * v) STORED)"
    )
    world.sql(
        "INSERT INTO things (v) VALUES (4)"
        if "IDENTITY" in own
        else "INSERT INTO things (v, own) VALUES (4, 1)"
    )
    world.fill({"v": 5})
    scope = world.begin().plan().plan(collection="other", table="things")
    _, kept = scope.load().finish()["warnings"]
    world.sql(*kept.partition("put them back with: ")[2].split("; "))
    assert world.values("v, own, twice") == [(4, 1, 8)]


def test_a_wrong_case_or_database_is_named_too(lite):
    lite.fill({})
    assert lite.call("THINGS", dry_run=True)["warnings"][0].endswith('did you mean "things"?')
    [warning] = lite.call(database=lite.mongo.name + "s", dry_run=True)["warnings"]
    assert warning.endswith(f'shows no collections; did you mean "{lite.mongo.name}"?')


def test_a_declared_field_that_no_document_has_draws_a_warning(lite):
    lite.fill({"at": 0, "address": {"city": "Gent"}}, {"at": 1, "late": 1}, {"at": 2})
    columns = {"late": "integer", "city": {"type": "text", "field": "address.ctiy"}}
    for dry_run in (True, False):
        [warning] = lite.call(columns=columns, incremental="at", dry_run=dry_run)["warnings"]
        assert 'the declared field "address.ctiy", so the column "city" gets only NULLs' in warning
    assert lite.run(table="sampled", columns={"late": "integer"}, sample=1)["warnings"] == []
    assert lite.run(columns=columns, incremental="at")["warnings"] == []  # it reads only the last
