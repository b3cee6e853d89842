"""Who may use the page's server, and what it says to a wrong request."""

import json
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from tests.site import Site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("access")) as made:
        made.project = made.open('profiles.load.handler = "steps:nothing"')
        made.server = made.start("ui", "--port", 0)
        made.project.publish("load", id="waiting")
        made.link = urlsplit(made.server.stdout.readline().strip())
        yield made


def ask(site, path, body=None, **headers):
    headers = {"authorization": f"Bearer {site.link.fragment.removeprefix('token=')}", **headers}
    connection = HTTPConnection("127.0.0.1", site.link.port)
    connection.request("GET" if body is None else "POST", path, body, headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_it_listens_on_loopback_only(site):
    sockets = psutil.Process(site.server.pid).net_connections()
    assert [each.laddr for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", site.link.port)]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": ""}, 401),
        ({"authorization": "Bearer wrông"}, 401),
        ({"host": "other.example"}, 403),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_others_can_neither_read_nor_act(site, headers, status):
    assert ask(site, "/api/overview", **headers)[0] == status
    assert (
        ask(site, "/api/action", '{"verb": "pause", "filters": {"profile": "load"}}', **headers)[0] == status
    )
    assert ask(site, "/api/overview")[0] == 200
    assert site.project.status("waiting").state == "running"


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("run?name=none", None, 'there is no run "none"'),
        ("run?name=%00", None, "names no run"),
        ("topic?name=none", None, 'there is no topic "none"'),
        ("action", "{", "that is no action"),
        ("action", " " * 20_000, "up to 16,384 bytes"),
        ("nothing", None, "there is no such page"),
        ("runs?colour=red", None, "wrong filter: colour"),
        ("runs?from=noon", None, '"noon" is no time'),
        ("failures?key=%00&text=%00&cause=%00&after=x", None, "is no page of this list"),
        ("message?name=load&at=0:99", None, "holds no message 0:99"),
        ("action", '{"verb": "cancel"}', "cancel needs a run"),
        ("action", '{"verb": "confirm", "ticket": "old"}', "has been answered already"),
        (
            "action",
            '{"verb": "replay", "filters": {"topic": "load", "profile": "load"}}',
            "nothing to replay",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_request_is_told_why(site, path, body, cause):
    status, answer = ask(site, f"/api/{path}", body)
    assert status == 400
    assert cause in json.loads(answer)["error"]


def test_a_port_in_use_is_a_wrong_call(site):
    assert (
        "choose another with --host or --port"
        in site.command("ui", "--port", site.link.port, status=2).stderr
    )


def test_a_question_is_answered_once(site):
    site.project.publish("load", id="unwanted")
    _, answer = ask(site, "/api/action", '{"verb": "cancel", "filters": {"run": "unwanted"}}')
    assert site.project.status("unwanted").state == "running"
    confirmation = json.dumps({"verb": "confirm", "ticket": json.loads(answer)["ticket"]})
    assert [ask(site, "/api/action", confirmation)[0] for _ in range(2)] == [200, 400]
    assert site.project.status("unwanted").state == "cancelled"
