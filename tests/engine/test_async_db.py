"""`job.async_db` among the things that async handlers do: savepoints, cancels, streams and routes."""

import pytest

from tests.engine.test_concurrency import JOB, events

SETTINGS = JOB + 'transaction = "shop"\nconcurrency = 50\n'
HELPERS = """
        import asyncio
        from sqlalchemy import text

        async def insert(db, name):
            await db.execute(text("INSERT INTO booked (name) VALUES (:name)"), {"name": name})
"""
on_postgresql = pytest.mark.parametrize("shop", ["postgres_url"], indirect=True)


@pytest.mark.parametrize("shop", ["sqlite"], indirect=True)
def test_jobs_that_wait_for_sqlites_lock_do_not_keep_its_holder_from_its_routes(embedded, shop):
    handlers = """
        async def job(job):
            await insert(job.async_db, job.key)
            job.output().write("done")
    """
    route = 'routes = [{ topic = "done", content = "output" }]'
    project = embedded.open(SETTINGS + route, HELPERS + handlers)
    for key in range(60):  # on many partitions, each of which looks for its receipts
        project.publish("job", key=str(key))
    assert embedded.start("work", "--drain", "--processes", 1).wait(60) == 0
    assert sorted(map(int, shop.names())) == list(range(60))


def test_a_savepoint_may_be_the_first_statement(embedded, shop):
    handlers = """
        async def job(job):
            async with job.async_db.begin_nested() as savepoint:
                await insert(job.async_db, "undone")
                await savepoint.rollback()
            await insert(job.async_db, "kept")
    """
    assert embedded.open(SETTINGS, HELPERS + handlers).run("job", processes=1).ok
    assert shop.names() == ["kept"]


@on_postgresql
@pytest.mark.parametrize(("then", "error"), [("raise", "TimeoutError"), ("pass", "undid the transaction")])
def test_a_cancelled_statement_fails_its_job_and_is_no_outage(embedded, shop, then, error):
    handlers = f"""
        async def job(job):
            note(job.attempt)
            await insert(job.async_db, "undone")
            try:
                await asyncio.wait_for(job.async_db.execute(text("SELECT pg_sleep(60)")), 0.1)
            except TimeoutError:
                {then}
    """
    assert error in embedded.open(SETTINGS, HELPERS + handlers).run("job", processes=1).cause
    assert (embedded.notes(), shop.names()) == ([1], [])


@on_postgresql
def test_a_timeout_ends_the_statement_of_a_task_that_the_job_started(embedded, shop):
    handlers = """
        async def job(job):
            await asyncio.wait([asyncio.create_task(job.async_db.execute(text("SELECT pg_sleep(600)")))])
    """
    project = embedded.open(SETTINGS + "timeout = 1", HELPERS + handlers)
    assert "timeout" in project.run("job", processes=1).cause


@on_postgresql
def test_a_stream_that_a_job_left_open_does_not_reach_the_next_job(embedded, shop):
    handlers = """
        streams = []

        async def job(job):
            await insert(job.async_db, job.read().decode())
            if streams:
                await asyncio.gather(streams[0].fetchmany(5000), return_exceptions=True)
            else:
                streams.append(await job.async_db.stream(text("SELECT generate_series(1, 10000)")))
    """
    project = embedded.open(SETTINGS, HELPERS + handlers)
    events(embedded, project, 2, keys=1)
    assert project.work(drain=True, processes=1).ok
    assert shop.names() == ["0", "1"]


@pytest.mark.parametrize("shop", ["sqlite"], indirect=True)
def test_job_db_is_refused_on_the_event_loop_also_behind_a_plain_decorator(embedded, shop):
    handlers = """
        async def inner(job):
            job.db

        def job(job):
            return inner(job)
    """
    assert "use: await job.async_db" in embedded.open(SETTINGS, handlers).run("job", processes=1).cause
