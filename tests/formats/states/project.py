"""The project that each archive holds. Its jobs are named by their token, or else by their payload."""

SETTINGS = """
    history_days = 36500
    kafka.partitions = 2
    [connections]
    w = "${WAREHOUSE}"

    [profiles.split]
    handler = "steps:split"
    [[profiles.split.routes]]
    target = "load"
    parameters = "parts"
    counter = "n"
    key = "{lanes}"
    lanes = 2
    on_complete = "report"

    [profiles.cut]
    handler = "steps:cut"
    [[profiles.cut.routes]]
    target = "load"
    parameters = "parts"
    msgtype = "asynchronous"
    on_complete = "report"
    [[profiles.cut.routes]]
    topic = "NS.events"
    content = "output"

    [profiles.load]
    handler = "steps:write"
    transaction = "w"
    alert = "notify"
    backup_days = 36500

    [profiles.caller]
    handler = "steps:split"
    [[profiles.caller.routes]]
    target = "callee"
    parameters = "parts"
    counter = "n"
    msgtype = "synchronous"
    [[profiles.caller.routes]]
    target = "after"
    on_success = "callee"
    [[profiles.caller.routes]]
    target = "notify"
    on_error = "callee"

    [profiles.waiter]
    handler = "steps:split"
    [[profiles.waiter.routes]]
    target = "callee"
    parameters = "parts"
    counter = "n"
    msgtype = "synchronous"
    [[profiles.waiter.routes]]
    target = "after"
    on_success = "callee"

    [profiles.book]
    handler = "steps:book"
    transaction = "w"
    [[profiles.book.routes]]
    name = "long"
    target = "load"
    parameters = "parts"
    key = "booked"
    on_complete = "report"
    [[profiles.book.routes]]
    name = "short"
    target = "after"
    parameters = "few"

    [profiles.callee]
    handler = "steps:run"
    backup_days = 36500

    [profiles.after]
    handler = "steps:run"
    backup_days = 36500

    [profiles.notify]
    handler = "steps:run"
    backup_days = 36500

    [profiles.report]
    handler = "steps:run"

    [profiles.crash]
    handler = "steps:run"

    [profiles.later]
    handler = "steps:run"
    retries = 1
    retry_delay = 86400

    [profiles.overdue]
    handler = "steps:run"
    retries = 1
    retry_delay = 600

    [profiles.batch]
    handler = "steps:batch"
    batch = 3

    [profiles.sweep]
    handler = "steps:batch"
    batch = 3
    on_failure = "continue"

    [profiles.audit]
    handler = "steps:run"
    subscribe = ["NS.events"]
    on_failure = "continue"
    alert = "notify"
    backup_days = 0

    [profiles.single]
    handler = "steps:run"
    subscribe = ["NS.orders"]
    single_instance = true

    [profiles.index]
    handler = "steps:run"
    subscribe = ["NS.prices"]

    [profiles.meter]
    handler = "steps:run"
    subscribe = ["NS.readings"]

    [profiles.purge]
    handler = "steps:run"
    subscribe = ["NS.spam"]
"""

# Until the file `fixed` exists, a job's name says how it misbehaves. Dots pad a name to a wanted size.
HANDLERS = """
    import signal

    from sqlalchemy import text

    from tokenbus import tokens


    def fixed():
        return Path("fixed").exists()


    def short(value):
        if isinstance(value, str):
            name = value.rstrip(".")
            return value if name == value else f"{name}<{len(value)}>"
        if value is None or isinstance(value, int | dict):
            return value
        return [short(each) for each in value]


    def name_of(job):
        return short(job.token if isinstance(job.token, str) else job.read().decode().strip())


    def pause(name, until):
        note("paused", name)
        wait_for(until)


    def misbehave(job, name):
        bad = name.startswith("bad") or (name.startswith("stale") and job.replayed)
        if name.startswith("hopeless") or (bad and not fixed()):
            raise ValueError(name)
        if name.startswith("fatal") and not fixed():
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        if name.startswith("slow") and not fixed():
            pause(name, until="ledger-locked")
        if name.startswith("endless") and not fixed():
            pause(name, until="fixed")


    def run(job):
        name = name_of(job)
        misbehave(job, name)
        facts = {
            "name": name,
            "id": job.id,
            "profile": job.profile,
            "run": job.run,
            "key": job.key,
            "counter": job.counter,
            "attempt": job.attempt,
            "replayed": job.replayed,
            "payload": short(job.read().decode()),
            "headers": job.headers,
            "vars": {each: short(value) for each, value in job.vars.items()},
        }
        note("job", facts)


    def write(job):
        run(job)
        job.db.execute(text("INSERT INTO written VALUES (:name)"), {"name": name_of(job)})


    def batch(jobs):
        for job in jobs:
            misbehave(job, name_of(job))
        note("batch", [name_of(job) for job in jobs])
        for job in jobs:
            run(job)


    def set_parts(job):
        names, size = job.vars.pop("names"), job.vars.pop("size", 0)
        job.vars["parts"] = [name.ljust(size, ".") for name in names]


    def split(job):
        run(job)
        if job.run != "route-error" or fixed():
            set_parts(job)


    def cut(job):
        run(job)
        job.vars["parts"] = tokens.line_chunks(size=1)
        job.output().write("sheet")


    def book(job):
        def few():  # read after the long list is stored, and just before job.db is committed
            pause("booking", until="ledger-locked")
            yield from ("few1", "few2")

        write(job)
        set_parts(job)
        job.vars["few"] = few()
"""
