"""Connections as users have them, and MongoDB's failures."""

import socket
import threading
from urllib.parse import urlsplit

import dns.message
import dns.resolver
import dns.rrset
import pytest

from tests.mongo.world import World, numbered
from tests.servers import MongoDB
from tests.servers.base import PASSWORD, USER
from tokenbus.contracts.errors import DataError, TokenbusError, UsageError


@pytest.fixture(scope="module")
def guarded():
    """With logins and TLS. It is this module's own, so its fail points disturb nobody."""
    with MongoDB(auth=True, tls=True) as server:
        yield server


@pytest.fixture
def filled(guarded, sqlite_url):
    """A table with version 1 of the documents, which have since become version 2."""
    with guarded.database() as url, World(url, sqlite_url) as world:
        world.fill(*numbered([{"v": 1}] * 6))
        world.run()
        world.things.update_many({}, {"$set": {"v": 2}})
        yield world
        assert world.mongo.client.admin.command("configureFailPoint", "failCommand", mode="off")


def reader(world, collection):
    """The URL of a user who may only read one collection."""
    privilege = {"resource": {"db": world.mongo.name, "collection": collection}, "actions": ["find"]}
    world.mongo.command("createRole", "reader", privileges=[privilege], roles=[])
    world.mongo.command("createUser", "reader", pwd="p@ss/word", roles=["reader"])
    return world.mongo_url.replace(f"{USER}:{PASSWORD}", "reader:p%40ss%2Fword").replace(
        "authSource=admin&", ""
    )


def test_a_user_who_may_only_read_the_collection(filled):
    filled.mongo_url = reader(filled, "things")
    scope = filled.begin().plan(chunk_rows=2, incremental="v")
    assert len(scope.waiting) == 3
    scope.load().finish()
    assert filled.values("v") == [(2,)] * 6


def test_a_collection_that_the_user_may_not_read_is_not_missing(filled):
    filled.mongo_url = reader(filled, "other")
    with pytest.raises(DataError, match="not authorized"):
        filled.run()
    assert filled.values("v") == [(1,)] * 6


def test_a_wrong_password_is_an_error_without_it(embedded, filled):
    url = filled.mongo_url.replace(PASSWORD, "wrong-secret")
    done = embedded.command("import", url, "things", "--to", filled.target_url, status=1)
    assert "error: MongoDB refused the login" in done.stderr
    assert "secret" not in done.stderr + done.stdout
    assert "Traceback" not in done.stderr
    assert filled.values("v") == [(1,)] * 6


def test_an_unreachable_server_is_an_error_without_the_password(embedded, filled):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        url = f"mongodb://user:the-secret@127.0.0.1:{port}/shop?serverSelectionTimeoutMS=200"
        done = embedded.command("import", url, "things", "--to", filled.target_url, status=1)
    assert f"error: MongoDB cannot be reached: 127.0.0.1:{port}" in done.stderr
    assert "secret" not in done.stderr + done.stdout
    assert filled.values("v") == [(1,)] * 6


def test_an_untrusted_certificate_is_named(filled):
    filled.mongo_url = filled.mongo_url.partition("&tlsCAFile")[0] + "&serverSelectionTimeoutMS=700"
    with pytest.raises(TokenbusError, match="certificate verify failed"):
        filled.run()


@pytest.mark.parametrize("password", ["se/cret", "se@cret", "se?cret", "se#c%ret", "se:cret"])
def test_a_password_that_was_not_escaped_is_not_shown(lite, password):
    lite.mongo_url = lite.mongo_url.replace("://", f"://user:{password}@")
    with pytest.raises(UsageError, match="URL is not valid") as raised:
        lite.run()
    assert "cret" not in str(raised.value)


def test_the_database_comes_from_the_url_or_the_setting(lite):
    lite.fill({"v": 1})
    lite.mongo_url = urlsplit(lite.mongo_url)._replace(path="/").geturl()
    with pytest.raises(UsageError, match="names no database"):
        lite.run()
    assert lite.run({"name": lite.mongo.name}, database="{name}")["rows"] == 1


def test_the_time_limit_counts_over_all_ranges(filled):
    slow = {"failCommands": ["find"], "blockConnection": True, "blockTimeMS": 200, "appName": "tokenbus"}
    scope = filled.begin().plan(chunk_rows=1, time_limit=0.9)
    filled.mongo.client.admin.command("configureFailPoint", "failCommand", mode="alwaysOn", data=slow)
    with pytest.raises(DataError, match=r"the time limit of 0\.9 seconds ran out"):
        scope.load()
    assert filled.values("v") == [(1,)] * 6


def test_the_time_limit_stops_a_slow_query(filled):
    with pytest.raises(DataError, match=r"the time limit of 0\.2 seconds ran out"):
        filled.run(filter='{"$where": "sleep(60000) || true"}', time_limit=0.2)
    assert filled.values("v") == [(1,)] * 6


def test_a_killed_cursor_is_not_the_end_of_the_data(filled):
    filled.fill(*numbered([{"v": 2, "bulk": "x" * 1_000_000}] * 12))
    scope, admin, killed = filled.begin().plan(), filled.mongo.client.admin, []

    def kill(_):
        mine = {"$match": {"type": "idleCursor", "ns": filled.things.full_name}}
        while not killed:
            for found in admin.aggregate([{"$currentOp": {"idleCursors": True}}, mine]):
                answer = filled.mongo.command("killCursors", "things", cursors=[found["cursor"]["cursorId"]])
                killed.extend(answer["cursorsKilled"])

    scope.count = kill
    with pytest.raises(TokenbusError, match="MongoDB broke off reading"):
        scope.load()
    assert filled.values("v") == [(1,)] * 6
    del scope.count
    assert scope.load().finish()["rows"] == len(filled.rows()) == 12


def test_a_replica_set_also_through_srv_records(sqlite_url, monkeypatch):
    with MongoDB(replica_set=True) as server, World(server.create_database(), sqlite_url) as world:
        world.fill(*numbered([{}] * 3))
        name = world.mongo.name
        world.mongo_url = (
            f"mongodb://127.0.0.1:{server.port}/{name}?replicaSet=tokenbus&readPreference=nearest"
        )
        assert world.run(chunk_rows=1)["rows"] == 3

        records = {"SRV": f"0 0 {server.port} one.db.tokenbus.test.", "TXT": '"replicaSet=tokenbus"'}
        with socket.socket(type=socket.SOCK_DGRAM) as names:
            names.bind(("127.0.0.1", 0))
            threading.Thread(target=answer_dns, args=(names, records), daemon=True).start()
            resolver = dns.resolver.Resolver(configure=False)
            resolver.nameservers, resolver.port = ["127.0.0.1"], names.getsockname()[1]
            monkeypatch.setattr(dns.resolver, "default_resolver", resolver)
            look_up = socket.getaddrinfo
            monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: look_up("127.0.0.1", *a, **k))
            world.mongo_url = f"mongodb+srv://db.tokenbus.test/{name}?tls=false"
            assert world.run(chunk_rows=1)["rows"] == 3


def answer_dns(names, records):
    while records:
        data, asker = names.recvfrom(512)
        response = dns.message.make_response(dns.message.from_wire(data))
        [question] = response.question
        type_ = question.rdtype.name
        response.answer.append(dns.rrset.from_text(question.name, 3600, "IN", type_, records.pop(type_)))
        names.sendto(response.to_wire(), asker)
