"""The page with 100,000 runs, 50,000 failures and 1,000,000 messages."""

import json
import os
import time
from urllib.request import Request, urlopen

import pytest
from sqlalchemy import create_engine

from tests.site import a_second
from tests.ui.shop import link_of
from tokenbus import Event

SETTINGS = """
    outboxes = ["shop"]
    connections.shop = "sqlite:///shop.db"
    profiles.pay = { handler = "steps:pay", on_failure = "continue", concurrency = 50 }
    profiles.idle = { handler = "steps:nothing" }
"""
HANDLERS = """
    async def pay(job):
        number = int(job.run.removeprefix("run-"))
        if number % 2:
            raise TimeoutError(f"no answer for order {number}") if number % 10 == 1 else KeyError(number)
"""
ADDRESSES = [
    *("overview", "run?name=run-7", "logs?name=run-7", "topics"),
    *("runs", "runs?text=run-77777", "runs?profile=idle", "runs?to=2020-01-01"),
    *(f"runs?state={state}" for state in ("held", "running", "done", "cancelled", "failed")),
    *("failures", "failures?text=order+77771", "failures?key=k77771", "failures?cause=KeyError:+%E2%80%A6"),
    *("failures?state=skipped", "failures?profile=pay&state=dead"),
    *("topic?name=NS.ticks", "topic?name=NS.ticks&key=k7", "topic?name=NS.ticks&text=needle"),
    "message?name=pay&at=0:5",
]


def fill(site):
    project = site.open(SETTINGS, HANDLERS)
    project.check()
    with create_engine(f"sqlite:///{site.folder}/shop.db").begin() as db:
        for number in range(100_000):
            project.publish("pay", key=f"k{number}", id=f"run-{number}", db=db)
    assert project.work(drain=True, processes=1).failed == 50_000
    ticks = (Event("needle" if n == 3 else f'{{"price": {n}}}', key=f"k{n % 1000}") for n in range(10**6))
    project.publish_many(f"{site.prefix}ticks", ticks)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_each_list_answers_within_a_second_or_shows_its_progress(site, page):
    fill(site)
    link = link_of(site)
    base, _, token = link.partition("#token=")

    def seconds(address):
        request = Request(
            f"{base}api/{address.replace('NS.', site.prefix)}", headers={"Authorization": f"Bearer {token}"}
        )
        began = time.monotonic()
        with urlopen(request) as response:
            json.load(response)
        return time.monotonic() - began

    took = {address: round(min(seconds(address), seconds(address)), 2) for address in ADDRESSES}
    print(took, "at a load of", os.getloadavg()[0])
    assert max(took.values()) < a_second(), took

    page.visit(link, f"topic/{site.prefix}ticks?text=needle")
    page.shows("searched ", ".searching", seconds=5)
    page.until(lambda: page.texts("[data-label=Value]") == ["needle"] and not page.texts(".searching"), 400)
    page.go("failures")
    page.shows("50,000 jobs", "h1")
    assert page.texts("[data-label=Jobs]") == ["40,000", "10,000"]
    page.click("Skip these", within='tr[contains(., "TimeoutError")]')
    page.confirm("Skip these", "This drops 10,000 jobs", "Skipped 10,000 jobs", seconds=300)
    page.shows("40,000 jobs", "h1")
