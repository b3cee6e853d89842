"""Lifespans, and the event loop between jobs."""

import pytest

from tests.site import until
from tokenbus import UsageError
from tokenbus.testing import Sandbox

TWO = """
    [profiles.one]
    handler = "steps:one"
    lifespan = "steps:clients"
    concurrency = 3
    [profiles.two]
    handler = "steps:two"
    lifespan = "steps:clients"
"""
HANDLERS = """
    import asyncio, contextlib

    @contextlib.{decorator}
    {define} clients():
        if Path("down").exists():
            raise ConnectionError("no route to the API")
        note("entered")
        yield ["client"]
        note("left")

    async def one(job):
        note("one", job.state)

    def two(job):
        note("two", job.state)
"""
KINDS = [
    HANDLERS.format(decorator="contextmanager", define="def"),
    HANDLERS.format(decorator="asynccontextmanager", define="async def"),
]


@pytest.mark.parametrize("handlers", KINDS, ids=["plain", "async"])
@pytest.mark.parametrize("sandboxed", [False, True], ids=["worker", "sandbox"])
def test_profiles_share_a_lifespan_that_is_entered_once_and_left_at_the_end(embedded, handlers, sandboxed):
    project = embedded.open(TWO, handlers)
    if sandboxed:
        project = embedded.enter_context(Sandbox(embedded.folder))
    for profile in ("one", "two", "one"):
        project.publish(profile)
    assert project.work(drain=True, processes=1).ok
    first, *jobs, last = embedded.notes()
    assert (first, last) == ("entered", "left")
    assert sorted(jobs) == [["one", ["client"]], ["one", ["client"]], ["two", ["client"]]]


@pytest.mark.parametrize("handlers", KINDS, ids=["plain", "async"])
def test_a_lifespan_that_raises_pauses_its_profiles_and_fails_no_job(embedded, handlers):
    project = embedded.open(TWO + '[profiles.free]\nhandler = "steps:nothing"', handlers)
    embedded.touch("down")
    paused, free = project.publish("two"), project.publish("free")
    worker = embedded.start("work", "--processes", 1)
    cause = 'the lifespan "steps:clients" is unavailable: ConnectionError: no route to the API'
    until(lambda: cause in worker.log.read_text() and project.status(free).ok)
    assert (project.status(paused).state, project.status(paused).failures) == ("running", [])
    (embedded.folder / "down").unlink()
    until(lambda: project.status(paused).ok and "is back" in worker.log.read_text())
    assert worker.log.read_text().count(cause) == 1


def test_the_event_loop_keeps_running_between_jobs(embedded):
    handlers = """
        import asyncio, contextlib

        async def keep_alive():
            while True:
                await asyncio.sleep(0.01)
                note("ping")

        @contextlib.asynccontextmanager
        async def clients():
            async with asyncio.TaskGroup() as tasks:
                pinging = tasks.create_task(keep_alive())
                yield
                pinging.cancel()
            note("left")
    """
    project = embedded.open('[profiles.job]\nhandler = "steps:nothing"\nlifespan = "steps:clients"', handlers)
    run, worker = project.publish("job"), embedded.start("work", "--processes", 1)
    until(lambda: project.status(run).ok)
    pings = len(embedded.notes())
    until(lambda: len(embedded.notes()) > pings + 20)
    worker.terminate()
    assert (worker.wait(), embedded.notes()[-1]) == (0, "left")


@pytest.mark.parametrize(
    ("lifespan", "error"),
    [
        ("def clients(): yield", "is no context manager"),
        ("async def clients(): pass", "is no context manager"),
        ("def clients(app): pass", "must take no arguments"),
        ("def client(): pass", 'has no function "clients"; did you mean "client"'),
    ],
)
def test_check_refuses_a_lifespan_that_cannot_work(embedded, lifespan, error):
    project = embedded.open('[profiles.job]\nhandler = "steps:nothing"\nlifespan = "steps:clients"', lifespan)
    with pytest.raises(UsageError, match=error):
        project.check(offline=True)


def test_a_lifespan_that_a_task_of_its_own_ends_is_entered_anew_and_fails_no_job(embedded):
    handlers = """
        import asyncio, contextlib

        async def fail_once():
            if not Path("failed").exists():
                await asyncio.sleep(0.1)
                Path("failed").touch()
                raise ConnectionError("the token could not be renewed")

        @contextlib.asynccontextmanager
        async def clients():
            client = {"is_open": True}
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(fail_once())
                try:
                    yield client
                finally:
                    client["is_open"] = False

        async def one(job):
            await asyncio.sleep(0.02)
            assert job.state["is_open"]
            note(job.token)

        two = one
    """
    project = embedded.open(TWO, handlers)
    project.publish("one", tokens=range(20))
    assert project.work(drain=True, processes=1).ok
    assert (embedded.folder / "failed").exists() and embedded.notes() == list(range(20))


def test_an_async_lifespan_that_hangs_holds_up_neither_other_profiles_nor_a_stop(embedded):
    handlers = """
        import asyncio, contextlib

        @contextlib.asynccontextmanager
        async def clients():
            note("entering")
            await asyncio.Event().wait()
            yield

        one = two = nothing
    """
    project = embedded.open(TWO + '[profiles.free]\nhandler = "steps:nothing"', handlers)
    project.publish("one")
    worker = embedded.start("work", "--processes", 1)
    until(embedded.notes)
    free = project.publish("free")
    until(lambda: project.status(free).ok)
    worker.terminate()
    assert (worker.wait(20), embedded.notes()) == (0, ["entering"])
