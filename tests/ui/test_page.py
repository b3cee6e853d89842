"""The web page in a real browser, served by the installed command."""

import signal
import threading
from contextlib import contextmanager

import pytest

from tests.site import Site

PASSWORD = "hunter2-secret"
MARKUP = '<img src=x onerror="document.title=1">\x1b[31m\u202e'
SETTINGS = f"""
[connections]
unused = "postgresql://etl:{PASSWORD}@127.0.0.1/none"

[profiles.split]
handler = "steps:split"
routes = [{{ target = "load", parameters = "parts", on_complete = "report" }}]

[profiles.load]
handler = "steps:load"
retries = 1
retry_delay = 0

[profiles.report]
handler = "steps:nothing"
subscribe = ["orders"]
"""
HANDLERS = """
def split(job):
    job.vars["parts"] = job.vars.pop("tokens")

def load(job):
    if job.counter == job.vars.get("MSG_CALL_slow"):
        wait_for(f"go-{job.run}")
    fixed = job.replayed or Path(f"fixed-{job.run}").exists()
    if job.counter == job.vars.get("MSG_CALL_bad") and not fixed:
        raise ValueError(f"no price in {job.token}")
    if job.replayed:
        wait_for("go-replay")
    note("replay" if job.replayed else job.run, job.counter)
"""


def link_of(site):
    return site.start("ui", "--port", 0).stdout.readline().strip()


@contextmanager
def working(project):
    worker = threading.Thread(target=project.work, kwargs={"processes": 2})
    worker.start()
    try:
        yield
    finally:
        while worker.is_alive():
            project.stop()
            worker.join(0.05)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """One project with a worker and a page. Each test has runs of its own."""
    with Site(tmp_path_factory.mktemp("shop")) as site:
        site.project = site.open(SETTINGS, HANDLERS)
        with working(site.project):
            site.link = link_of(site)
            yield site


def start(shop, page, run, tokens=range(10), **variables):
    shop.project.publish("split", id=run, vars={"tokens": list(tokens), **variables})
    page.open(shop.link)
    page.shows(f"· {run}", ".alarm h3")  # which moves the rest of the page down
    page.click(run)
    page.shows(run, "h1")


def cells(page):
    return page.script("return [...document.querySelectorAll('.strip rect')].map(e => e.classList[1])")


def test_a_failure_shows_its_cause_and_retry_frees_it(shop, page):
    start(shop, page, "monday", bad=4, supplier="Müller")
    page.shows("load, call 4 of 10 · holds 6 jobs")
    assert cells(page) == ["done"] * 3 + ["failed"] + ["waiting"] * 6
    facts = dict(zip(page.texts("dt"), page.texts("dd"), strict=True))
    assert (facts["Token"], facts["MSG_CALL_supplier"]) == ("3", "Müller")
    assert facts["Attempts"].count("ValueError: no price in 3") == 2
    assert "in load\n    raise ValueError" in page.texts("pre")[0]

    shop.touch("fixed-monday")
    page.click("Retry")
    page.shows("1 job will run again.", "output")
    page.until(lambda: cells(page) == ["done"] * 10 and "report" in page.texts("td"))
    assert shop.notes("monday") == list(range(1, 11))

    page.click("Replay", within='tr[td = "load"]')
    page.shows('"load" runs 10 messages again (run monday)', "dialog")
    page.click("Replay", within="dialog")
    page.shows("Replaying 10 messages as run", "output")
    page.click("Tokenbus", within="header")
    page.shows("load (newer work waits for a replay)", "td")
    shop.touch("go-replay")
    page.until(lambda: shop.notes("replay") == list(range(1, 11)))
    assert page.errors() == []


def test_skip_and_cancel_ask_first(shop, page):
    start(shop, page, "tuesday", bad=2)
    page.shows("holds 8 jobs")
    page.click("Cancel run")
    page.click("Go back", within="dialog")
    page.click("Skip")
    page.shows("passed over for good", "dialog")
    assert shop.project.status("tuesday").state == "held"
    page.click("Skip", within="dialog")
    page.until(lambda: cells(page) == ["done", "skipped"] + ["done"] * 8)

    start(shop, page, "wednesday", bad=3)
    page.shows("holds 7 jobs")
    page.click("Cancel run")
    page.click("Cancel run", within="dialog")
    page.until(lambda: cells(page) == ["done"] * 2 + ["cancelled"] * 8)
    assert shop.project.status("wednesday").state == "cancelled"
    assert shop.notes("wednesday") == [1, 2]


def test_the_overview_follows_a_run_by_itself(shop, page):
    shop.project.publish("split", id="thursday", vars={"tokens": list(range(1000)), "slow": 601})
    page.open(shop.link)
    page.shows("601 / 1,001", "tr")
    page.shows("1 running", ".node.running")
    page.shows(" left", "tr")
    assert sorted(page.texts(".node .name")) == ["load", "orders", "report", "split"]
    assert page.texts(".graph .label") == ["each of parts", "on_complete", ""]
    shop.touch("go-thursday")
    page.shows("1,002 / 1,002", "tr")
    assert page.script(
        "return Math.max(...[...document.querySelectorAll('.chart rect')].map(e => e.height.baseVal.value))"
    )
    assert page.errors() == []


def test_data_stays_text_and_passwords_stay_hidden(shop, page):
    run = "<b>a/b?c#d %41"
    start(shop, page, run, [f"{MARKUP} {PASSWORD}"], bad=1, note=MARKUP, big=2**63 - 1)
    shown = '<img src=x onerror="document.title=1">\\u001b[31m\\u202e'
    page.shows("· held")
    assert page.texts("h1") == [f"Run {run}"]
    assert {f"{shown} ***", shown, str(2**63 - 1)} <= set(page.texts("dd"))
    assert PASSWORD not in page.browser.page_source

    shop.project.publish("orders", MARKUP.encode() + b"\xff", key=MARKUP, headers={"login": PASSWORD})
    page.script("location.hash = '#/topic/orders'")
    page.shows(f"{shown}\\xff", "td")
    assert shown in page.texts("td")
    assert PASSWORD not in page.browser.page_source
    assert page.texts("main img, main b") == page.errors() == []
    shop.project.cancel(run)


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_it_fits_the_screen_and_follows_its_colours(shop, page, width, scheme):
    shop.project.publish("split", id=f"fits-{width}", vars={"tokens": ["x" * 300], "bad": 1})
    page.open(shop.link, width, scheme)
    for address, text in (("", "Throughput"), (f"run/fits-{width}", "· held"), ("topic/load", "xxx")):
        page.script("location.hash = arguments[0]", f"#/{address}")
        page.shows(text)
        assert page.script("return document.documentElement.scrollWidth") <= width
    red = page.script("return parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red > 128) == (scheme == "light")
    fetched = page.script("return performance.getEntriesByType('resource').map(each => each.name)")
    assert all(each.startswith(shop.link.partition("#")[0]) for each in fetched)
    shop.project.cancel(f"fits-{width}")


def test_an_import_and_a_page_that_loses_its_server(embedded, page, mongo, mongo_url):
    with mongo.client() as client:
        client[mongo_url.rsplit("/", 1)[1]].orders.insert_many([{"total": 1}, {"total": 2}, {"total": "n/a"}])
    project = embedded.open(f"""
        connections = {{ shop = "{mongo_url}", warehouse = "sqlite:///warehouse.db" }}
        [profiles.orders]
        mongo_import = {{ connection = "shop", collection = "orders", target = "warehouse", table = "t" }}
    """)
    server = embedded.start("ui", "--port", 0)
    project.publish("orders", id="nightly")
    link = server.stdout.readline().strip()
    page.open(link.partition("#")[0])
    page.shows("Open the link that tokenbus ui printed", "#trouble")
    page.open(link)
    page.click("nightly")
    page.shows("No worker serves orders.")
    project.work(drain=True, processes=1)
    page.shows('3 rows into "t"')
    page.shows('widened "total" to text')
    assert "token" not in page.browser.current_url

    server.send_signal(signal.SIGINT)
    assert server.wait() == 0
    page.shows("is tokenbus ui still running?", "#trouble")
    assert "Traceback" not in server.log.read_text()
