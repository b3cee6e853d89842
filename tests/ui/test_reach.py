"""Everything can be reached and read."""

import pytest
from pymongo import MongoClient

from tests.servers.mongodb import MongoReplicaSet
from tests.site import kafka_when_slow, until
from tests.ui.shop import HANDLERS, PASSWORD, SETTINGS, link_of
from tokenbus import Event

MARKUP = '<img src=x onerror="document.title=1">\x1b[31m\u202e'
SHOWN_MARKUP = '<img src=x onerror="document.title=1">\\u001b[31m\\u202e'


def through_all_pages(page, selector):
    found = []

    def new_page():
        texts = page.texts(f"main:not(:has(.searching)) {selector}")
        return texts if texts and texts[0] not in found else None

    while True:
        found.extend(page.until(new_page))
        if "Older" not in page.texts("main a"):
            return found
        page.click("Older")


@kafka_when_slow
def test_any_run_failure_or_event_can_be_found(site, page):
    project, topic = site.open(SETTINGS, HANDLERS), f"{site.prefix}many"
    for number in range(299):
        project.publish("report", id=f"report-{number}")
    events = [Event(f"{'bad' if n < 200 else 'good'} {n}", key=f"k{n}") for n in range(500)]
    project.publish_many(topic, events, id="events")
    project.work("many", drain=True, processes=1)
    link = link_of(site)

    page.visit(link, "runs")
    assert through_all_pages(page, "td:first-child") == [
        "events",
        *(f"report-{n}" for n in range(298, -1, -1)),
    ]
    page.visit(link, "failures")
    assert sorted(through_all_pages(page, ".brief code")) == sorted(f"k{n}" for n in range(200))
    page.visit(link, f"topic/{topic}")
    assert sorted(through_all_pages(page, "[data-label=Value]")) == sorted(each.data for each in events)

    for address, name, text, selector, found in (
        ("runs", "text", "rt-7", "td:first-child", [*(f"report-{n}" for n in range(79, 69, -1)), "report-7"]),
        ("failures", "key", "k17", ".brief code", ["k17"]),
        (f"topic/{topic}", "text", "GOOD 321", "[data-label=Key]", ["k321"]),
    ):
        page.visit(link, address)
        page.fill(name, text)
        page.click("Search")
        page.until(lambda: page.texts(selector) == found)  # noqa: B023
        page.browser.refresh()
        page.until(lambda: page.texts(selector) == found)  # noqa: B023
    assert page.errors() == []


def test_a_link_outlasts_the_question_for_the_token(shop, page):
    shop.project.publish("report", id="linked")
    base = shop.link.partition("#")[0]
    for give_token in (lambda: page.browser.get(shop.link), lambda: page.fill("token", f"{shop.link}\n")):
        page.visit(shop.link, "topics")
        page.script("localStorage.clear()")
        page.open(f"{base}#/run/linked")
        page.shows("Open the link that tokenbus ui printed", "#trouble")
        give_token()
        page.shows("Run linked", "h1")
        assert "token" not in page.browser.current_url


def test_a_message_is_shown_as_it_was_sent_with_what_each_profile_made_of_it(shop, page):
    topic, text = f"{shop.prefix}orders", "bad   spaces\n\tand a line " + "x" * 800 + " end"
    values = {
        "text": text,
        "binary": b"\x00\xff\x10 ok",
        "markup": f"{MARKUP} {PASSWORD}",
        "large": "y" * 600_000,
    }
    for key, value in values.items():
        shop.project.publish(topic, value, key=f"{key}  key", headers={"login": PASSWORD}, id=f"sent-{key}")
    until(lambda: shop.project.status("sent-text").failed and shop.notes("sent-large"))

    def value_of(key, selector=".sent pre"):
        page.visit(shop.link, f"topic/{topic}?run=sent-{key}")
        page.element("td:first-child a").click()
        return page.element(selector).get_property("innerText")

    assert value_of("text") == text
    page.until(
        lambda: (
            dict(zip(page.texts(".job h2"), page.texts(".job > .row .state"), strict=True))
            == {"report": "done", "pay": "held"}
        )
    )
    assert page.element("dd .value").text == "text  key"
    assert value_of("binary") == "00 ff 10 20 6f 6b" and "binary, 6 bytes" in page.texts(".tag")
    assert value_of("large", ".sent + section pre") == values["large"]
    assert value_of("markup") == f"{SHOWN_MARKUP} ***"
    assert PASSWORD not in page.browser.page_source and page.texts("main img") == []

    page.shows("done", ".job:last-child")
    page.click("Run again", within='section[.//h2 = "report"]')
    page.confirm("Run again", '"report" runs 1 message', "Replaying 1 message")
    shop.project.cancel("sent-text")


def test_data_stays_text_and_passwords_stay_hidden(shop, page):
    run = "<b>a/b?c#d %41+&"
    variables = {"tokens": [f"{MARKUP} {PASSWORD}"], "bad": 1, "note": MARKUP, "big": 2**63 - 1}
    shop.project.publish("split", id=run, vars=variables)
    page.visit(shop.link, "runs?state=held")
    page.click(run)
    page.shows("looking for the price of <img", "pre.log")
    assert page.texts("h1") == [f"Run {run}"]
    assert page.texts("pre.log")[0].endswith('">\\x1b[31m\\u202e ***\n')
    assert PASSWORD not in page.browser.page_source
    page.element(".failure h3 a").click()
    page.shows("Message", "h1")
    assert {f"{SHOWN_MARKUP} ***", SHOWN_MARKUP, str(2**63 - 1)} <= set(page.texts("dd"))
    assert PASSWORD not in page.browser.page_source
    assert page.texts("main img, main b") == page.errors() == []
    shop.project.cancel(run)


def test_long_names_many_profiles_and_a_long_error_fit_any_screen(embedded, page):
    names = [f"customer_invoice_reconciliation_for_region_{number}" for number in range(30)]
    topic = "customer.invoices." + "long" * 20
    profiles = "".join(f'profiles.{name}.handler = "steps:pay"\n' for name in names)
    project = embedded.open(f'{profiles}profiles.{names[0]}.subscribe = ["{topic}"]', HANDLERS)
    run = project.publish(topic, "bad and long", key="k" * 500, id="r" * 150)
    project.work(names[0], drain=True, processes=1)
    link, [failure] = link_of(embedded), project.failures().items
    message = f"message/{topic}?at={failure.partition}:{failure.offset}"

    for width, scheme in ((1280, "light"), (360, "dark")):
        page.visit(link, "", width, scheme)
        page.shows("Throughput")
        assert page.element("h2", "Runs").location["y"] < 900
        shown = page.script(
            "return [...document.querySelectorAll('.node')].map(n => [...n.querySelectorAll('.name')]"
            ".filter(line => line.getBBox().width < n.querySelector('rect').getBBox().width - 12)"
            ".map(line => line.textContent).join(''))"
        )
        assert sorted(shown) == sorted([*names, topic])
        for address in ("", "runs", f"run/{run}", "failures", "topics", f"topic/{topic}", message, "replay"):
            page.go(address)
            assert page.script("return document.documentElement.scrollWidth") <= width, address
            cut_off = "e => e.textContent && (!e.offsetWidth || e.getBoundingClientRect().right > innerWidth)"
            assert (
                page.script(f"return [...document.querySelectorAll('td')].filter({cut_off}).length") == 0
            ), address
        red = page.script("return parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
        assert (red > 128) == (scheme == "light")
    fetched = page.script("return performance.getEntriesByType('resource').map(each => each.name)")
    assert all(each.startswith(link.partition("#")[0]) for each in fetched) and page.errors() == []


@pytest.mark.parametrize("mode", ["replace", pytest.param("sync", marks=pytest.mark.slow)])
def test_an_import_shows_all_its_changed_columns(embedded, page, mongo, mongo_url, mode):
    with mongo.client() as client:
        documents = [{f"f{number}": value for number in range(27)} for value in (1, 2, "n/a")]
        client[mongo_url.rsplit("/", 1)[1]].orders.insert_many(documents)
    project = embedded.open(f"""
        connections = {{ shop = "{mongo_url}", warehouse = "sqlite:///warehouse.db" }}
        [profiles.orders.mongo_import]
        connection = "shop"
        collection = "orders"
        target = "warehouse"
        table = "t"
        mode = "{mode}"
    """)
    project.publish("orders", id="nightly")
    page.visit(link_of(embedded), "run/nightly")
    page.shows("No worker serves orders.")
    project.work(drain=True, processes=1)
    page.shows('3 rows into "t"')
    assert sorted(page.texts("[data-label=Field]")) == sorted(f"f{number}" for number in range(27))
    assert all(each.startswith("widened to text") for each in page.texts("[data-label=Change]"))
    assert " more" not in page.texts("main")[0]
    page.go("")
    assert ("syncs, at most" in page.row("orders")[0]) == (mode == "sync")


@pytest.mark.slow
def test_a_follower_shows_how_far_behind_it_is(embedded, page):
    with MongoReplicaSet.shared(members=1) as server, server.database() as url, MongoClient(url) as client:
        client.get_default_database().orders.insert_one({})
        embedded.write(f"""
            connections = {{ shop = "{url}", warehouse = "sqlite:///warehouse.db" }}
            [profiles.orders.mongo_import]
            connection = "shop"
            collection = "orders"
            target = "warehouse"
            mode = "sync"
            follow = true
        """)
        embedded.start("work", "--processes", 1)
        page.visit(link_of(embedded), "")
        page.shows("follows, at most")
