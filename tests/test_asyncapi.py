import json
import shutil
import subprocess

import pytest

from tests.servers import Unavailable
from tests.servers.programs import cached, run
from tokenbus.asyncapi import document
from tokenbus.contracts.project_file import parse

PARSER = "@asyncapi/parser@3.6.6"
CHECK = """
const { Parser } = require("@asyncapi/parser");
const documents = JSON.parse(require("fs").readFileSync(0, "utf8"));
Promise.all(documents.map((each) => new Parser().parse(JSON.stringify(each)))).then((results) =>
  console.log(JSON.stringify(results.map(({ document, diagnostics }) => ({
    operations: document ? document.operations().length : null,
    errors: diagnostics.filter((each) => each.severity === 0).map((each) => each.message),
  })))));
"""
KAFKA = """
bus = "kafka://one:9093,two:9093"
namespace = "acme"
kafka = { username = "etl", password = "kafka-secret" }
"""
PROFILES = """
[connections]
shop = "mongodb://reader:mongo-secret@localhost/shop"
warehouse = "postgresql://etl:${NOT_SET}@localhost/warehouse"

[profiles.split]
handler = "steps:split"
alert = "audit"
routes = [{ target = "orders", parameters = "regions", on_complete = "audit" }, { topic = "orders.split" }]

[profiles.audit]
handler = "steps:audit"
subscribe = ["orders.created"]
group = "checks"

[profiles.orders.mongo_import]
connection = "shop"
collection = "orders"
target = "warehouse"
table = "orders"
"""


def described(text):
    return document(parse(text.encode(), "tokenbus.toml"))


def test_the_official_parser_accepts_it():
    if not shutil.which("npm"):
        raise Unavailable("npm was not found: install Node.js")
    install = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", PARSER, "--prefix"]
    folder = cached(PARSER.replace("/", "-"), lambda folder: run(*install, folder))
    good = [described(text) for text in (KAFKA + PROFILES, PROFILES, "")]
    broken = {**good[0], "channels": {}}
    printed = subprocess.check_output(
        ["node", "-e", CHECK], input=json.dumps([*good, broken]), cwd=folder, text=True
    )
    *accepted, refused = json.loads(printed)
    assert accepted == [{"operations": len(each["operations"]), "errors": []} for each in good]
    assert refused["errors"]


@pytest.mark.parametrize(
    ("profile", "action", "topics"),
    [
        ("split", "receive", {"acme.split"}),
        ("split", "send", {"acme.orders", "acme.checks", "orders.split"}),
        ("audit", "receive", {"acme.checks", "orders.created"}),
        ("audit", "send", set()),
        ("orders", "send", {"acme.orders._load", "acme.orders._finish"}),
    ],
)
def test_each_profile_has_its_topics(profile, action, topics):
    found = described(KAFKA + PROFILES)
    assert topics == {
        found["channels"][each["channel"]["$ref"].removeprefix("#/channels/")]["address"]
        for each in found["operations"].values()
        if each["action"] == action and each["tags"] == [{"name": profile}]
    }


def test_it_names_brokers_and_groups_and_no_login():
    found = described(KAFKA + PROFILES)
    assert list(found["servers"].values()) == [
        {"host": "one:9093", "protocol": "kafka-secure"},
        {"host": "two:9093", "protocol": "kafka-secure"},
    ]
    bindings = found["operations"]["audit:receive:orders.created"]["bindings"]
    assert bindings["kafka"]["groupId"]["enum"] == ["acme.checks"]
    assert "secret" not in json.dumps(found)
