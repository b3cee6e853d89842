"""Token lists, variables, message types and chained routes."""

import pytest

from tests.site import kafka_when_slow, until

FAN_OUT = """
    [profiles.split]
    handler = "steps:split"
    [[profiles.split.routes]]
    target = "load"
    parameters = "parts"
    on_complete = "report"
    {route}
    [profiles.load]
    handler = "steps:load"
    {load}
    [profiles.report]
    handler = "steps:report"
"""
REPORT = """
        def report(job):
            note("report", job.vars["MSG_CALL_done"], job.vars["MSG_CALL_skipped"])
"""


def fan_out(route="", load=""):
    return FAN_OUT.format(route=route, load=load)


@kafka_when_slow
def test_each_kind_of_token_list(site):
    project = site.open(
        fan_out(),
        """
        LISTS = {
            "text": " a; b ;;a;",
            "list": [1, "x;y", {"k": [None]}, 2**63, 0.1, "line\\nbreak"],
            "generator": (n for n in range(3)),
            "empty": [],
        }
        def split(job):
            job.vars["parts"] = LISTS[job.vars["kind"]]
        def load(job):
            assert job.vars["MSG_CALL_parts"] == job.token
            note(job.vars["MSG_CALL_kind"], job.counter, job.token)
        def report(job):
            note(job.vars["MSG_CALL_kind"], "done", job.vars["MSG_CALL_done"], job.read().decode())
        """,
    )
    for kind in ("text", "list", "generator", "empty"):
        project.publish("split", b"payload", vars={"kind": kind})
    assert project.work(drain=True).ok
    assert site.notes("text") == [[1, "a"], [2, "b"], [3, "a"], ["done", 3, ""]]
    assert [note[1] for note in site.notes("list")] == [1, "x;y", {"k": [None]}, 2**63, 0.1, "line\nbreak", 6]
    assert site.notes("generator") == [[1, 0], [2, 1], [3, 2], ["done", 3, ""]]
    assert site.notes("empty") == [["done", 0, ""]]


@kafka_when_slow
def test_variables_keep_one_prefix_and_a_chained_route_sees_the_whole_list(site):
    project = site.open(
        """
        [profiles.a]
        handler = "steps:a"
        routes = [
            { name = "each", target = "b", parameters = "parts", counter = "n" },
            { target = "after", on_success = "each" },
            { name = "never", target = "c", on_error = "each" },
            { target = "c", on_success = "never" },
        ]
        [profiles.b]
        handler = "steps:b"
        routes = [{ target = "c" }]
        [profiles.c]
        handler = "steps:c"
        [profiles.after]
        handler = "steps:after"
        """,
        """
        def a(job):
            note("a", dict(job.vars))
            job.vars.update(parts="p;q", x="from a", n="stale")
        def b(job):
            job.vars["x"] = "from b"
        def c(job):
            note("c", job.vars)
        def after(job):
            note("after", job.vars["MSG_CALL_parts"], job.vars["MSG_CALL_n"])
        """,
    )
    assert project.run("a", vars={"day": "monday"}).ok
    assert site.notes("a") == [{"day": "monday"}]
    shared = {"MSG_CALL_day": "monday", "MSG_CALL_x": "from b"}
    assert sorted(site.notes("c"), key=str) == [
        {**shared, "MSG_CALL_parts": "p", "MSG_CALL_n": 1},
        {**shared, "MSG_CALL_parts": "q", "MSG_CALL_n": 2},
    ]
    assert site.notes("after") == [["p;q", 2]]


@kafka_when_slow
def test_a_long_list_reaches_a_chained_route_by_reference_and_no_message_grows(site):
    project = site.open(
        """
        [profiles.a]
        handler = "steps:a"
        routes = [{ target = "b", parameters = "parts" }, { target = "c", on_success = "b" }]
        [profiles.b]
        handler = "steps:nothing"
        [profiles.c]
        handler = "steps:c"
        """,
        """
        def a(job):
            job.vars.update(parts=(f"{n:0>500}" for n in range(3000)), wide="w" * 500_000)
        def c(job):
            parts = job.vars["MSG_CALL_parts"]
            note(len(parts), sum(map(int, parts)), len(job.vars["MSG_CALL_wide"]))
        """,
    )
    assert project.run("a", b"p" * 2_000_000).ok
    assert site.notes() == [[3000, sum(range(3000)), 500_000]]
    assert max(len(message.value) for topic in "abc" for message in project.tail(topic)) < 700


@kafka_when_slow
def test_a_route_in_error_runs_its_error_route_and_fails_its_job(site):
    project = site.open(
        """
        [profiles.a]
        handler = "steps:a"
        routes = [
            { name = "each", target = "b", parameters = "parts" },
            { target = "b", on_success = "each" },
            { target = "rescue", on_error = "each" },
        ]
        [profiles.b]
        handler = "steps:b"
        [profiles.rescue]
        handler = "steps:rescue"
        """,
        """
        def a(job):
            job.vars["prats"] = "1;2"
        def b(job):
            note("b")
        def rescue(job):
            note("rescue")
        """,
    )
    status = project.run("a")
    assert status.state == "held"
    assert (
        '"parts", which holds the token list, is not set; did you mean "prats"?' in status.failures[0].error
    )
    assert site.notes() == ["rescue"]


def test_a_synchronous_route_stops_at_a_failure_and_a_retry_goes_on_there(site):
    project = site.open(
        """
        [profiles.a]
        handler = "steps:a"
        routes = [
            { name = "each", target = "b", parameters = "parts", counter = "n", msgtype = "synchronous" },
            { target = "won", on_success = "each" },
            { target = "lost", on_error = "each" },
        ]
        [profiles.b]
        handler = "steps:b"
        [profiles.won]
        handler = "steps:end"
        [profiles.lost]
        handler = "steps:end"
        """,
        """
        def a(job):
            note("a")
            job.vars["parts"] = range(1, 5)
        def b(job):
            note("b", job.token)
            assert job.token != 3 or Path("fixed").exists(), "three is bad"
        def end(job):
            note(job.profile, job.vars["MSG_CALL_n"])
        """,
    )
    held = project.run("a", processes=1)
    assert site.notes() == ["a", ["b", 1], ["b", 2], ["b", 3], ["lost", 3]]
    assert any("call 3 of 4 failed: AssertionError: three is bad" in each.error for each in held.failures)
    site.touch("fixed")
    assert project.retry(held.id)
    assert project.run("a", id=held.id, processes=1).ok
    assert site.notes()[5:] == [["b", 3], ["b", 4], ["won", 4]]


@pytest.mark.parametrize("route", ['msgtype = "asynchronous"', "lanes = 2"])
@kafka_when_slow
def test_calls_run_side_by_side(site, route):
    project = site.open(
        fan_out(route),
        """
        def split(job):
            job.vars["parts"] = [0, 1]
        def load(job):
            Path(f"began-{job.token}").touch()
            wait_for(f"began-{1 - job.token}")
        """
        + REPORT,
    )
    assert project.run("split", processes=2).ok
    assert site.notes() == [["report", 2, 0]]


def test_on_complete_waits_for_all_that_follows_and_an_empty_child_completes_once(site):
    project = site.open(
        fan_out(load='routes = [{ target = "leaf", parameters = "leaves", on_complete = "inner" }]')
        + """
    [profiles.leaf]
    handler = "steps:leaf"
    [profiles.inner]
    handler = "steps:inner"
        """,
        """
        def split(job):
            job.vars["parts"] = [2, 0, 3]
        def load(job):
            job.vars["leaves"] = range(job.token)
        def leaf(job):
            note("leaf")
        def inner(job):
            note("inner", job.vars["MSG_CALL_done"])
        """
        + REPORT,
    )
    assert project.run("split").ok
    assert sorted(site.notes("inner")) == [0, 2, 3]
    assert len(site.notes("leaf")) == 5
    assert site.notes("report") == [[3, 0]]
    assert site.notes()[-1] == ["report", 3, 0]


@pytest.mark.parametrize(
    ("route", "load"),
    [('key = "shop-{shop}"', ""), ('key = "shop-{shop}"\n    lanes = 2', ""), ("", "single_instance = true")],
    ids=["key", "key with lanes", "single_instance"],
)
def test_tuesday_waits_behind_a_held_monday(site, route, load):
    project = site.open(
        fan_out(route, load),
        """
        def split(job):
            job.vars["parts"] = [1, 2, 3]
        def load(job):
            day = job.vars["MSG_CALL_day"]
            assert (day, job.token) != ("monday", 3) or Path("fixed").exists()
            note("load", day)
        """
        + REPORT,
    )
    monday = project.run("split", vars={"shop": 1, "day": "monday"})
    tuesday = project.run("split", vars={"shop": 1, "day": "tuesday"})
    assert (monday.state, tuesday.state) == ("held", "held")
    assert [each.run for each in tuesday.failures] == [monday.id]
    assert site.notes("load") == ["monday"] * 2
    site.touch("fixed")
    project.retry(monday.id)
    assert project.run("split", id=tuesday.id).ok
    assert site.notes("load") == ["monday"] * 3 + ["tuesday"] * 3


@pytest.mark.parametrize("lanes", [1, 4])
def test_ten_thousand_tokens_with_two_workers_keep_their_order_and_never_overlap(site, lanes):
    project = site.open(
        fan_out(f"lanes = {lanes}"),
        """
        def split(job):
            job.vars["parts"] = range(10_000)
        def load(job):
            note("edge", job.counter)
            note("edge", job.counter)
        """
        + REPORT,
    )
    workers = [site.start("work", "--processes", 1) for _ in range(2)]
    until(lambda: all("working on" in worker.log.read_text() for worker in workers))
    run = project.publish("split")
    until(lambda: project.status(run).ok)
    edges = site.notes("edge")
    for lane in range(lanes):
        own = [counter for counter in edges if (counter - 1) % lanes == lane]
        assert own == [counter for counter in range(lane + 1, 10_001, lanes) for _ in range(2)]
    assert site.notes("report") == [[10_000, 0]]


@kafka_when_slow
def test_a_begun_fan_out_keeps_its_plan_and_work_for_a_missing_profile_is_named(site):
    handlers = (
        """
        def split(job):
            job.vars["parts"] = [1, 2]
        def load(job):
            note(job.profile, job.token)
        """
        + REPORT
    )
    old = site.open(fan_out(), handlers)
    run = old.publish("split")
    old.work("split", drain=True)
    new = site.open(
        fan_out().replace('"load"', '"other"').replace("profiles.load", "profiles.other"), handlers
    )
    assert new.work(drain=True).ok
    assert site.notes() == []
    assert 'no profile "load", for which 2 messages wait' in new.status().warnings[0]
    assert any('no profile "load"' in line for line in new.check())

    renamed = fan_out(load='group = "load"').replace("profiles.load", "profiles.store")
    assert site.open(renamed.replace('target = "load"', 'target = "store"'), handlers).work(drain=True).ok
    assert site.notes() == [["store", 1], ["store", 2], ["report", 2, 0]]
    assert old.status(run).ok
