"""A ledger that is restored from a backup, records that a group never sees, and very many dead letters."""

import shutil
import time

import pytest

from tests.engine.test_groups import append
from tests.servers.base import fresh_name
from tests.site import kafka_when_slow, until

SPLIT = """
    [profiles.split]
    handler = "steps:split"
    routes = [{ target = "load", parameters = "parts" }]
    [profiles.load]
    handler = "steps:load"
"""
HANDLERS = """
    def split(job):
        job.vars["parts"] = [f"{token:.<{int(job.vars['size'])}}" for token in Path("tokens").read_text()]
    def load(job):
        note(job.token[0], job.id)
"""


@pytest.fixture(params=["embedded", "kafka"])
def restorable(request, embedded):
    """A project whose SQLite ledger lies in a folder of its own."""
    embedded.stores["ledger"] = "sqlite:///ledger/ledger.db"
    if request.param == "kafka":
        embedded.stores |= {"bus": request.getfixturevalue("kafka").url, "namespace": fresh_name()}
    return embedded


def run_again_after_a_restore(site, tokens, size):
    """The caller makes a, b and c, and then the ledger goes back to before it ran. Gives the first calls."""
    site.write(SPLIT, HANDLERS)
    (site.folder / "tokens").write_text("abc")
    site.command("publish", "split", "--id", "run", "--var", f"size={size}")
    shutil.copytree(site.folder / "ledger", site.folder / "backup")
    site.command("work", "--drain")
    first = site.notes()
    shutil.rmtree(site.folder / "ledger")
    shutil.move(site.folder / "backup", site.folder / "ledger")
    (site.folder / "notes").unlink()
    (site.folder / "tokens").write_text(tokens)
    site.command("work", "split", "--drain")
    return first


@pytest.mark.parametrize("size", [1, 30_000], ids=["inline", "stored"])
def test_after_a_restore_a_call_belongs_to_the_list_that_its_fan_out_holds(restorable, size):
    first = run_again_after_a_restore(restorable, "defg", size)
    worker = restorable.command("work", "--drain", status=1)
    assert [token for token, _ in restorable.notes()] == list("defg")
    assert not {job for _, job in first} & {job for _, job in restorable.notes()}
    assert "a token list, that this ledger does not know" in worker.stderr
    restorable.command("skip", "--profile", "load")
    assert "is done" in restorable.command("status", "run").stdout
    assert restorable.command("replay", "load", "--profile", "load", "--dry-run").stdout.startswith("4 ")


@pytest.mark.parametrize("size", [1, 30_000], ids=["inline", "stored"])
def test_after_a_restore_the_same_list_runs_once_more_under_the_same_job_ids(restorable, size):
    first = run_again_after_a_restore(restorable, "abc", size)
    restorable.command("work", "--drain")
    assert restorable.notes() == first


SUBSCRIBER = '[profiles.job]\nhandler = "steps:nothing"\nsubscribe = ["NS.orders"]\nbackup_days = 0\n'


def lose_all_records(project, topic):
    bus = project.stores.bus
    ends = {number: bounds.end for number, bounds in project.call(bus.bounds(topic)).items()}
    project.call(bus.trim(topic, ends))


def test_a_payload_goes_when_its_subscriber_starts_behind_it(site):
    site.open(SUBSCRIBER).publish(f"{site.prefix}orders", bytes(600_000))
    project = site.open(SUBSCRIBER + 'start = "latest"')
    assert len(site.stored()) == 1
    assert project.work(drain=True).ok and site.stored() == []


@pytest.mark.parametrize("topic", ["orders", "job"])
def test_a_payload_goes_when_its_record_is_lost(site, topic):
    project = site.open(SUBSCRIBER)
    project.work(drain=True)
    run = project.publish(site.prefix + topic, bytes(600_000))
    lose_all_records(project, site.prefix + topic)
    [failure] = project.work(drain=True).groups[0].failures
    assert "were deleted before they were read" in failure.error
    assert project.skip(profile="job") == 1
    assert project.work(drain=True).ok and project.status(run).ok and site.stored() == []


def test_a_payload_stays_for_a_subscriber_that_has_read_it_and_failed(site):
    settings = SUBSCRIBER.replace("nothing", "job") + 'on_failure = "continue"'
    project, topic = (
        site.open(settings, "def job(job): note(len(job.read()) // int(Path('n').read_text()))"),
        "orders",
    )
    project.publish(site.prefix + topic, bytes(600_000), key="k")
    project.work(drain=True)
    project.publish(site.prefix + topic, bytes(600_000), key="k")
    lose_all_records(project, site.prefix + topic)
    assert project.work(drain=True).groups[0].failed == 2
    (site.folder / "n").write_text("1")
    project.retry(profile="job", key="k")
    project.skip(profile="job")
    assert project.work(drain=True).ok and (site.notes(), site.stored()) == ([600_000], [])


def test_a_payload_goes_when_its_calls_are_cancelled_before_a_subscriber_sees_them(embedded):
    listener = '[profiles.other]\nhandler = "steps:nothing"\nsubscribe = ["job"]\nbackup_days = 0\n'
    project = embedded.open(SUBSCRIBER + listener)
    project.publish("job", bytes(600_000))
    project.cancel(profile="job")
    assert embedded.stored() == []


@pytest.mark.timeout(900)
@pytest.mark.parametrize("count", [2500, pytest.param(50_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("command", ["retry", "skip"])
@kafka_when_slow
def test_many_dead_letters_are_freed_beside_a_running_job(site, command, count):
    settings = """
        [profiles.job]
        handler = "steps:job"
        on_failure = "continue"
        concurrency = 500
        [profiles.long]
        handler = "steps:long"
        lease = 3
    """
    handlers = """
        async def job(job):
            assert Path("fixed").exists()
            note("job", int(job.read()))
        def long(job):
            note("long", job.attempt)
            wait_for("go")
    """
    project = site.open(settings, handlers)
    append(project, f"{site.prefix}job", [(b"%d" % (n % 1000), b"%d" % n, []) for n in range(count)])
    assert project.work("job", drain=True).groups[0].failed == count
    run = project.publish("long")
    site.start("work", "long", "--processes", 1)
    until(lambda: site.notes("long"))

    began = time.monotonic()
    assert site.command(command, "--profile", "job").stdout.startswith(f"{count:,} jobs")
    print(f"{command} took {time.monotonic() - began:.1f} s")
    site.touch("go")
    until(lambda: project.status(run).ok)
    site.touch("fixed")
    assert project.work("job", drain=True).ok and site.notes("long") == [1]
    in_order_of_keys = sorted(site.notes("job"), key=lambda number: number % 1000)
    assert in_order_of_keys == sorted(range(count if command == "retry" else 0), key=lambda n: n % 1000)
