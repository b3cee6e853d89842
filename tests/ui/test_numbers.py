"""Every number and state is true, and the same as in `status`."""

import signal
import time

import psutil
import pytest

from tests.servers import PostgreSQL
from tests.servers.base import fresh_name
from tests.site import kafka_when_slow, until
from tests.ui.shop import HANDLERS, SETTINGS, link_of
from tokenbus import Event


def test_the_overview_follows_a_run_by_itself(shop, page):
    shop.project.publish("split", id="thursday", vars={"tokens": list(range(1000)), "slow": 601})
    page.visit(shop.link, "")
    page.shows("601 / 1,001", "tr")
    page.shows("1 running", ".node.running")
    assert page.row("load")[3:5] == ["1", "399"]
    shop.touch("go-thursday")
    page.shows("1,002 / 1,002", "tr")
    assert page.script(
        "return Math.max(...[...document.querySelectorAll('.chart rect')].map(e => e.height.baseVal.value))"
    )
    assert page.errors() == []


def test_held_jobs_do_not_count_as_waiting_and_their_run_shows_them(shop, page):
    events = [Event("bad" if n < 113 else "good", key=f"k{n}") for n in range(300)]
    shop.project.publish_many(f"{shop.prefix}many", events, id="events")
    until(lambda: len(shop.notes("events")) == 187)
    page.visit(shop.link, "")
    page.until(lambda: page.row("many")[3:6] == ["0", "0", "113"])
    [group] = [each for each in shop.project.status().groups if each.profile == "many"]
    assert (group.waiting, group.failed) == (0, 113)
    assert page.row("events")[2] == "done113 failed" and not page.texts("tr:has([href$=events]) .state.done")

    page.element(".node.failed", "many").click()
    page.shows("113 jobs", "h1")
    page.visit(shop.link, "run/events")
    page.click("113 failed", within='tr[td = "many"]')
    page.shows("113 jobs", "h1")
    shop.project.cancel("events")


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("calls", "bad"), [(4000, 2457), pytest.param(200_000, 123_457, marks=pytest.mark.slow)]
)
def test_no_call_after_a_failed_one_is_ever_green(shop, page, calls, bad):
    run, ledger = f"ordered-{calls}", shop.project.stores.ledger
    shop.project.publish("split", id=run, vars={"calls": calls, "bad": bad})
    page.visit(shop.link, f"run/{run}")
    failed_cell = (bad - 1) // (calls // 200)

    def is_held():
        """Look again and again, while the fan-out is being sent, read and run."""
        for strip in ledger.run_strips(run)[0]:
            assert not any(cell.counts.get("done") for cell in strip.cells[failed_cell + 1 :])
        assert "done" not in page.cells()[failed_cell + 1 :]
        title = page.texts("main > .row")
        assert not any("failed" in each and " left" in each for each in title)
        return any("held1 failed" in each for each in title)

    until(is_held, 500, every=calls / 400_000)
    assert page.cells() == ["done"] * failed_cell + ["failed"] + ["waiting"] * (199 - failed_cell)
    page.element(".strip .failed").click()
    page.shows(f"load, call {bad:,} of {calls:,}", ".failure")
    shop.project.cancel(run)


@kafka_when_slow
def test_a_killed_worker_a_new_profile_and_a_frozen_server(site, page):
    slow = f'profiles.slow = {{ handler = "steps:slow", lease = {3600 if site.prefix else 4} }}\n'
    project = site.open(slow, 'def slow(job):\n    note("began")\n    wait_for("never")')
    project.publish("slow", id="cut")
    worker = site.start("work", "--processes", 1)
    page.visit(link_of(site), "")
    until(site.notes)
    page.shows("1 running", ".node")
    worker.kill()
    page.shows('A worker has died or fallen silent with jobs of "slow" in flight', "#notices")
    page.until(lambda: page.row("slow")[2:5] == ["none", "0", "1"])
    assert page.texts(".node.running") == [] and "no worker" in page.row("cut")

    site.write(slow + "profiles.added = { handler = ")
    page.shows("The page shows the project as it was", "#notices")
    site.open(slow + 'profiles.added.handler = "steps:nothing"').publish("added")
    page.until(lambda: page.row("added")[3:5] == ["0", "1"])
    assert "drop them" not in page.texts("body")[0] and "as it was" not in page.texts("#notices")[0]

    server = psutil.Process(site.server.pid)
    server.suspend()
    try:
        page.shows("not updating", "#live", seconds=10)
        assert "frozen" in page.texts("#trouble")[0]
    finally:
        server.resume()
    page.shows("live", "#live", seconds=5)
    project.cancel("cut")
    page.until(lambda: page.row("cut")[2] == "cancelled", seconds=10)

    site.server.send_signal(signal.SIGINT)
    assert site.server.wait() == 0
    page.shows("is tokenbus ui still running?", "#trouble")
    assert "Traceback" not in site.server.log.read_text()


CROSSINGS = """
    const found = [];
    for (const route of document.querySelectorAll("[data-route]")) {
      const path = route.querySelector("path"), svg = path.ownerSVGElement;
      const boxes = [...svg.querySelectorAll(".node")].map((node) => {
        const { e: x, f: y } = node.transform.baseVal[0].matrix;
        const { width, height } = node.querySelector("rect").getBBox();
        return { name: node.querySelector("title").textContent.split(":")[0], x, y, width, height };
      });
      const at = (length, margin) => {
        const point = path.getPointAtLength(length);
        return boxes.filter((box) => point.x > box.x - margin && point.x < box.x + box.width + margin &&
          point.y > box.y - margin && point.y < box.y + box.height + margin).map((box) => box.name);
      };
      const ends = [...at(0, 3), ...at(path.getTotalLength(), 3)], behind = new Set();
      for (let length = 4; length < path.getTotalLength() - 4; length += 2) {
        at(length, 2).forEach((name) => behind.add(name));
      }
      if (path.classList.contains("back")) ends.reverse();
      found.push([route.dataset.route, ends.join(" "), [...behind]]);
    }
    return found;
"""


def test_each_arrow_can_be_followed(embedded, page):
    routes = {"a": "bcdf", "b": "ce", "c": "f", "d": "fa", "e": "", "f": "b"}
    expected = [f"{name} {target}" for name, targets in routes.items() for target in targets]
    profiles = [f'[profiles.{name}]\nhandler = "steps:nothing"\n' for name in routes]
    calls = [
        f'[[profiles.{name}.routes]]\ntarget = "{target}"\n' for name, target in map(str.split, expected)
    ]
    embedded.write("".join([*profiles, *calls]), "")
    page.visit(link_of(embedded), "")
    page.shows("idle", ".node")
    assert sorted(page.script(CROSSINGS)) == [[route, route, []] for route in sorted(expected)]


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("how", ["killed", "frozen"])
@pytest.mark.parametrize("what", ["Kafka", "ledger"])
def test_an_outage_is_shown_and_left_behind(request, embedded, page, what, how):
    site = embedded
    server = request.getfixturevalue("own_kafka") if what == "Kafka" else site.enter_context(PostgreSQL())
    bus = server.url if what == "Kafka" else request.getfixturevalue("kafka").url
    ledger = request.getfixturevalue("postgres_url") if what == "Kafka" else server.create_database()
    site.stores |= {"bus": bus, "ledger": ledger, "namespace": fresh_name(), "kafka.partitions": 2}
    site.prefix = f"{site.stores['namespace']}."
    project = site.open(SETTINGS, HANDLERS)
    project.publish_many(f"{site.prefix}payments", [Event("bad", key=key) for key in "ab"], id="day")
    project.work("pay", drain=True, processes=1)
    page.visit(link_of(site), "")
    page.until(lambda: page.row("pay")[5] == "2")

    if how == "frozen":
        (outage := server.frozen()).__enter__()
    else:
        server.kill()
    try:
        began = time.monotonic()
        page.until(lambda: page.texts("#live") != ["live"] or "unavailable" in page.texts("#notices")[0])
        assert time.monotonic() - began < 10  # a slow page asks every 4 s, and waits for 3
        if what == "Kafka":  # the ledger still tells what has failed, and frees it
            page.shows("is unavailable", "#notices")
            page.element(".failure h3 a").click()
            page.shows("this is the ledger's copy", "#notices")
            assert page.texts(".sent pre") == ["bad"]
            page.click("Skip")
            page.confirm("Skip", "This drops 1 job", "Skipped 1 job.")
            page.click("Overview", within="header")
        else:
            page.click("Retry")
            page.shows("ledger", "output")
            assert "unavailable" in page.texts("output")[0] and page.row("pay")[5] == "2"
    finally:
        outage.__exit__(None, None, None) if how == "frozen" else server.start()
    page.until(lambda: page.texts("#live") == ["live"] and "unavailable" not in page.texts("#notices")[0])
    page.until(lambda: page.row("pay")[5] == ("1" if what == "Kafka" else "2"))
    assert "Traceback" not in site.server.log.read_text()
