"""An attempt stands alone: what ends it, and what it leaves running, touches no other job."""

from collections import Counter

import pytest

from tokenbus import UsageError

JOB = '[profiles.job]\nhandler = "steps:job"\n'


@pytest.mark.parametrize("concurrency", [1, 8])
def test_no_event_is_lost_when_leaking_handlers_are_killed(embedded, concurrency):
    embedded.stores["kafka.partitions"] = 60
    project = embedded.open(
        JOB + f'memory_limit = "120MB"\nretries = 50\nretry_delay = 0\nconcurrency = {concurrency}',
        """
        leaked = []

        def job(job):
            leaked.append(b"x" * 5_000_000)
            note(job.key, os.getpid())
        """,
    )
    keys = [f"key-{number}" for number in range(240)]
    for key in keys:
        project.publish("job", key=key)
    embedded.command("work", "--drain")
    assert {key for key, _ in embedded.notes()} == set(keys)
    assert len({process for _, process in embedded.notes()}) > 2


def test_a_task_that_a_failed_attempt_left_writes_nothing(embedded, shop):
    project = embedded.open(
        JOB + 'transaction = "shop"\nretries = 1\nretry_delay = 0',
        """
        import asyncio

        async def book(job):
            await asyncio.sleep(0.05)
            job.db.exec_driver_sql("INSERT INTO booked (name) VALUES ('order')")

        async def notify(job):
            if job.attempt == 1:
                raise ConnectionError

        async def job(job):
            await asyncio.gather(book(job), notify(job))
        """,
    )
    assert project.run("job", processes=1).ok
    assert shop.names() == ["order"]


@pytest.mark.parametrize("ending", ["return", "raise ValueError"])
def test_a_thread_that_an_attempt_left_changes_nothing(embedded, shop, ending):
    project = embedded.open(
        JOB + 'transaction = "shop"\non_failure = "continue"',
        f"""
        import threading

        LATE = "INSERT INTO booked (name) VALUES ('late')"

        def late(job, db, cursor):
            wait_for("second")
            for write in (
                lambda: job.db.exec_driver_sql(LATE),
                lambda: db.exec_driver_sql(LATE),
                lambda: db.connection.cursor().execute(LATE),
                lambda: cursor.execute(LATE),
                lambda: job.output().write("late"),
            ):
                try:
                    write()
                except Exception as error:
                    note("refused", str(error))
            db.rollback()
            db.close()
            Path("tried").touch()

        def job(job):
            if job.token == "first":
                threading.Thread(target=late, args=(job, job.db, job.db.connection.cursor())).start()
                {ending}
            job.db.exec_driver_sql("INSERT INTO booked (name) VALUES ('second')")
            Path("second").touch()
            wait_for("tried")
        """,
    )
    project.publish("job", tokens="first;second")
    project.work(drain=True, processes=1)
    assert shop.names() == ["second"]
    refusals = embedded.notes("refused")
    assert len(refusals) == 5 and "has ended" in refusals[0]


DECORATOR = """
        import functools

        def logged(function):
            @functools.wraps(function)
            def wrapper(job):
                {call}
            return wrapper
"""


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("call", ["return function(job)", "function(job)"])
def test_a_handler_that_yields_behind_a_decorator_is_refused(embedded, kind, call):
    handler = f"""
        @logged
        {kind} job(job):
            yield 1
    """
    with pytest.raises(UsageError, match="yields, so it would never run"):
        embedded.open(JOB, DECORATOR.format(call=call) + handler).run("job")


@pytest.mark.parametrize(
    ("handler", "error"),
    [
        ("def job(job): return (note(each) for each in 'ab')", "yields"),
        ("async def job(job): return (note(each) for each in 'ab')", "yields"),
        ("@logged\n        async def job(job): note('ran')", "never awaited"),
    ],
)
def test_a_job_whose_code_never_ran_fails(embedded, handler, error):
    project = embedded.open(JOB, DECORATOR.format(call="function(job)") + f"\n        {handler}")
    [failure] = project.run("job").failures
    assert error in failure.error and embedded.notes() == []


@pytest.mark.parametrize(
    "wrapper",
    [
        "def wrapper(job): return function(job)",
        "def wrapper(job): asyncio.run(function(job))",
        "async def wrapper(job): return function(job)",
    ],
)
def test_an_async_handler_runs_behind_any_decorator_that_hands_it_on(embedded, wrapper):
    handlers = f"""
        import asyncio, functools

        def logged(function):
            {wrapper}
            return functools.wraps(function)(wrapper)

        @logged
        async def job(job):
            await asyncio.sleep(0)
            note("ran")
    """
    assert embedded.open(JOB, handlers).run("job").ok
    assert embedded.notes() == ["ran"]


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(0)", 0), ("sys.exit(3)", 3), ("raise ValueError", 1), ("return", 0)]
)
def test_a_forked_child_ends_as_it_would_in_a_script(embedded, kind, ending, status):
    handlers = f"""
        import sys

        {kind} job(job):
            if not (child := os.fork()):
                {ending}
            note(job.token, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    project = embedded.open(JOB, handlers)
    run = project.publish("job", tokens="a;b")
    assert project.work(drain=True, processes=1).ok and project.status(run).ok
    assert embedded.notes() == [["a", status], ["b", status]]


@pytest.mark.parametrize(
    "helper",
    [
        "pool = ProcessPoolExecutor(2); use = lambda: pool.submit(abs, -1).result()",
        "pool = multiprocessing.Pool(2); use = lambda: pool.apply(abs, [-1])",
        "use = lambda: multiprocessing.Process(target=wait_for, args=['never']).start()",
        "use = lambda: ThreadPoolExecutor().submit(wait_for, 'never')",
        pytest.param("use = lambda: atexit.register(wait_for, 'never')", marks=pytest.mark.slow),
    ],
    ids=["process pool", "multiprocessing pool", "process", "thread pool", "exit function"],
)
def test_run_exits_whatever_a_handler_keeps_running(embedded, helper):
    handlers = f"""
        import atexit, multiprocessing
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

        {helper}

        def job(job):
            use()
            atexit.register(note, "exit")
            note("job")
    """
    embedded.write(JOB, handlers)
    embedded.command("run", "job", timeout=60)
    assert Counter(embedded.notes()) == {"job": 1, "exit": 1}
