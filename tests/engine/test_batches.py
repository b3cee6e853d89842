"""A failed batch is halved until the jobs that fail stand alone."""

import pytest

from tests.engine.conftest import Shop
from tests.engine.test_groups import append

BATCH = """
    alert = "notify"
    [profiles.notify]
    handler = "steps:notify"
    [profiles.job]
    handler = "steps:job"
    batch = 500
    retry_delay = 0
"""
HANDLERS = """
    from sqlalchemy import text

    def notify(job):
        note("alert", job.vars["MSG_CALL_error"])

    def job(jobs):
        numbers = [int(job.read()) for job in jobs]
        note("batch", numbers)
        if {writes}:
            rows = [{{"name": str(n)}} for n in numbers]
            jobs[0].db.execute(text("INSERT INTO booked (name) VALUES (:name)"), rows)
        if not Path("fixed").exists() and (bad := [n for n in numbers if {is_bad}]):
            {misdeed}
        note("done", numbers)
"""


def open_project(
    site, is_bad, settings="", misdeed='raise ValueError(f"{bad[0]} is bad")', count=500, keys=50
):
    writes = "transaction" in settings
    project = site.open(BATCH + settings, HANDLERS.format(is_bad=is_bad, misdeed=misdeed, writes=writes))
    append(project, f"{site.prefix}job", [(b"%d" % (n % keys), b"%d" % n, []) for n in range(count)])
    return project


def done(site):
    return [number for numbers in site.notes("done") for number in numbers]


def work(project):
    return next(group for group in project.work(drain=True, processes=1).groups if group.profile == "job")


def test_one_bad_event_holds_its_key_and_the_others_are_written_once(site):
    shop = Shop(f"sqlite:///{site.folder}/shop.db")
    site.stores["connections.shop"] = shop.url
    project = open_project(site, "n == 317", 'transaction = "shop"\nretries = 1', count=600)
    [failure] = work(project).failures
    held = list(range(317, 600, 50))
    assert (failure.key, failure.offset, failure.span, failure.behind) == ("17", 317, 1, len(held) - 1)
    assert (failure.error, site.notes("alert")) == ("ValueError: 317 is bad", ["ValueError: 317 is bad"])
    assert list(map(int, shop.names())) == [n for n in range(600) if n not in held]
    batches = site.notes("batch")
    assert batches[0] == batches[1] == list(range(500))  # the retry, and then each part once
    assert len({tuple(batch) for batch in batches}) == len(batches) - 1 < 25
    assert 'job 0:317, key "17": ValueError: 317 is bad' in site.command("status").stdout

    site.touch("fixed")
    assert project.retry(profile="job") == 1 and not work(project).failed
    assert list(map(int, shop.names()))[-len(held) :] == held and len(shop.names()) == 600


def test_bad_events_become_dead_letters_and_their_keys_go_on(embedded):
    project = open_project(embedded, "n in (100, 101, 102, 103, 499)", 'on_failure = "continue"')
    failures = work(project).failures
    assert [(each.offset, each.state, each.span) for each in failures] == [
        (offset, "dead", 1) for offset in (100, 101, 102, 103, 499)
    ]
    assert done(embedded) == [*range(100), *range(104, 499)]
    assert embedded.notes("alert") == ["ValueError: 100 is bad"]


@pytest.mark.parametrize("settings", ["", 'on_failure = "continue"'], ids=["hold", "continue"])
def test_when_three_fail_alone_before_any_succeeds_the_rest_fails_as_one_batch(embedded, settings):
    project = open_project(embedded, "True", settings, keys=500)
    group = work(project)
    assert sorted((each.offset, each.span) for each in group.failures) == [(0, 1), (1, 1), (2, 1), (3, 497)]
    assert (group.failed, len(embedded.notes("alert"))) == (500, 1)
    assert len(embedded.notes("batch")) < 16
    assert "a batch of 497 jobs" in embedded.command("status").stdout

    embedded.touch("fixed")
    assert project.retry(profile="job") == 500 and not work(project).failed
    assert sorted(done(embedded)) == list(range(500))


def test_a_batch_that_ends_its_process_is_halved_too(embedded):
    project = open_project(embedded, "n == 5", misdeed="os._exit(3)", count=8)
    [failure] = work(project).failures
    assert (failure.offset, failure.error) == (5, "the handler's process exited with status 3")
    assert done(embedded) == [0, 1, 2, 3, 4, 6, 7]


def test_a_single_instance_stops_at_its_bad_event(embedded):
    project = open_project(embedded, "n == 5", "single_instance = true", count=8)
    assert ([each.offset for each in work(project).failures], done(embedded)) == ([5], [0, 1, 2, 3, 4])
    assert project.skip(profile="job") == 1 and not work(project).failed
    assert done(embedded) == [0, 1, 2, 3, 4, 6, 7]
