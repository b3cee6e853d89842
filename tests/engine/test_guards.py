"""Stated limits, forged messages and passwords."""

import json

import pytest

from tests.engine.test_groups import append
from tests.engine.test_routes import REPORT, fan_out
from tokenbus import UsageError


def test_a_job_past_a_limit_fails_with_the_limit_named(embedded):
    project = embedded.open(
        fan_out('key = "{key}"'),
        """
        CASES = {
            "token": {"parts": ["ok", "t" * 70_000]},
            "variables": {"big": "v" * 1_100_000},
            "key": {"key": "k" * 1025},
            "nan": {"parts": [float("nan")]},
            "object": {"thing": object()},
            "number": {"parts": 7},
        }
        def split(job):
            job.vars.update({"parts": [1], "key": "k"} | CASES[job.key])
        def load(job):
            note("load")
        """
        + REPORT,
    )
    expected = {
        "token": "number 2, takes 70,002 bytes, and the limit is 65,536",
        "variables": 'the limit is 1,048,576; the largest is "MSG_CALL_big"',
        "key": "the key takes 1,025 bytes, and the limit is 1,024",
        "nan": "is not a JSON value",
        "object": '"MSG_CALL_thing" is not a JSON value',
        "number": "a token list is text, a list or a generator",
    }
    for case in expected:
        project.publish("split", key=case)
    errors = {failure.key: failure.error for failure in project.work(drain=True).groups[0].failures}
    assert {case: text for case, text in expected.items() if text in errors[case]} == expected, errors
    assert embedded.notes() == []


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ({"key": "k" * 2000}, "the limit is 1,024"),
        ({"key": 7}, "text or bytes"),
        ({"tokens": ["t" * 70_000]}, "the limit is 65,536"),
        ({"vars": {"v": "v" * 2_000_000}}, "the limit is 1,048,576"),
        ({"headers": {"h": "h" * 70_000}}, "the limit is 65,536"),
        ({"headers": {"ce_type": "mine"}}, "sets the header"),
        ({"id": "line\nbreak"}, "printable"),
        ({"data": {"x": float("inf")}}, "not a JSON value"),
        ({"id": 5}, "must be text"),
        ({"vars": {"\udcff": 1}}, "not valid text"),
        ({"headers": {"\udcff": "v"}}, "not valid text"),
        ({"topic": "_ledger"}, "Tokenbus's own"),
        ({"topic": "no spaces"}, "no topic name"),
    ],
)
def test_a_wrong_publish_is_refused_and_leaves_nothing(embedded, call, error):
    project = embedded.open("")
    with pytest.raises(UsageError, match=error):
        project.publish(**{"topic": "events", **call})
    assert (project.status().runs, embedded.stored()) == ([], [])


@pytest.mark.slow
def test_an_endless_loop_of_routes_stops_at_the_limit(embedded):
    project = embedded.open('[profiles.loop]\nhandler = "steps:nothing"\nroutes = [{ target = "loop" }]')
    status = project.run("loop", processes=1)
    assert status.steps[0].done == 1000
    assert "limit of 1,000 calls; is it a loop?" in status.failures[0].error
    project.cancel(status.id)
    assert project.status(status.id).ended


def test_forged_records_become_dead_letters_and_nothing_else(site):
    project = site.open(
        '[profiles.open]\nhandler = "steps:see"\n[profiles.secret]\nhandler = "steps:nothing"',
        """
        def see(job):
            note(job.read().decode())
        """,
    )
    project.run("secret", b"for secret alone")
    project.run("open", b"honest")
    [theirs], [own] = project.tail("secret"), project.tail("open")
    payload = json.loads(theirs.value)["payload"]
    unknown = dict(own.headers) | {"ce_source": b"/tokenbus/run/" + b"0" * 20 + b"/0"}
    second = dict(own.headers) | {"ce_sequence": b"2"}
    forged = [
        (theirs.value, dict(theirs.headers)),
        ({"counter": 1, "payload": payload}, dict(own.headers)),
        ({"counter": 2, "payload": payload}, second),
        ({"counter": 1, "payload": payload}, unknown),
        ({"counter": 1, "payload": "../../tokenbus.toml"}, unknown),
        ({"counter": 1, "handler": "os:abort"}, dict(own.headers)),
        (b"\xff not JSON", dict(own.headers)),
        (b"[" * 100_000, dict(own.headers)),
        (own.value, dict(own.headers) | {"ce_type": b"tokenbus.call.v2"}),
    ]
    records = [
        (None, value if isinstance(value, bytes) else json.dumps(value).encode(), list(headers.items()))
        for value, headers in forged
    ]
    append(project, f"{site.prefix}open", [*records, (None, b"plain event", [])])
    [group] = project.work("open", drain=True).groups
    assert site.notes() == ["honest", "plain event"]
    assert [failure.state for failure in group.failures] == ["dead"] * len(forged)
    assert project.skip(profile="open") == len(forged)


def test_a_configured_password_appears_nowhere(embedded, monkeypatch):
    monkeypatch.setenv("PW", "s3cr@t/word")
    embedded.write(
        """
        alert = "notify"
        [connections]
        w = "postgresql://etl:${PW}@127.0.0.1:1/w"
        [profiles.job]
        handler = "steps:job"
        [profiles.notify]
        handler = "steps:notify"
        """,
        """
        def job(job):
            raise ValueError("cannot log in with " + os.environ["PW"] + " or s3cr%40t%2Fword")
        def notify(job):
            note(job.vars)
        """.replace(' or s3cr%40t%2Fword"', ' or s3" + "cr%40t%2Fword"'),
    )
    run = embedded.command("run", "job", status=1)
    assert "cannot log in with *** or ***" in run.stderr
    shown = [run.stderr, embedded.command("status", "--json").stdout, embedded.command("asyncapi").stdout]
    kept = [
        file.read_bytes()
        for file in (*(embedded.folder / ".tokenbus").glob("*.db*"), embedded.folder / "notes")
    ]
    assert not any("s3cr" in text for text in shown) and not any(b"s3cr" in data for data in kept)
