"""One project for the browser tests, with a worker and a page. Each test has runs and profiles of its own."""

import threading
from contextlib import contextmanager

PASSWORD = "hunter2-secret"
SETTINGS = f"""
connections.unused = "postgresql://etl:{PASSWORD}@127.0.0.1/none"

[profiles]
load = {{ handler = "steps:load", retries = 1, retry_delay = 0 }}
report = {{ handler = "steps:nothing", subscribe = ["NS.orders"] }}
pay = {{ handler = "steps:pay", subscribe = ["NS.orders", "NS.payments"] }}
many = {{ handler = "steps:pay", subscribe = ["NS.many"] }}
index = {{ handler = "steps:index", subscribe = ["NS.prices", "NS.quotes"] }}
bulk = {{ handler = "steps:bulk", batch = 300, on_failure = "continue" }}
nightly = {{ handler = "steps:nothing", schedule = "0 2 29 2 *" }}

[profiles.split]
handler = "steps:split"
routes = [{{ target = "load", parameters = "parts", on_complete = "report" }}]

[profiles.caller]
handler = "steps:split"
routes = [{{ target = "load", parameters = "parts", msgtype = "synchronous" }}]
"""
HANDLERS = """
def split(job):
    job.vars["parts"] = job.vars.pop("tokens", None) or range(job.vars["calls"])

def load(job):
    if job.counter == job.vars.get("MSG_CALL_slow"):
        wait_for(f"go-{job.run}")
    fixed = job.replayed or Path(f"fixed-{job.run}").exists()
    if job.counter == job.vars.get("MSG_CALL_bad") and not fixed:
        print("looking for the price of", job.token)
        raise ValueError(f"no price in {job.token}")
    if job.replayed:
        wait_for("go-replay")
    if "MSG_CALL_calls" not in job.vars:
        note("replay" if job.replayed else job.run, job.counter)

def pay(job):
    if job.read().startswith(b"bad") and not Path(f"fixed-{job.run}").exists():
        if job.read() == b"bad card":
            raise PermissionError(f"card {job.key} was declined")
        more_lines = "\\n  in a stack" * 39 if job.read() == b"bad and long" else ""
        raise TimeoutError(f"no answer for {job.key}{more_lines}")
    note(job.run, job.key)

def index(job):
    note(f"{job.topic} again" if job.replayed else job.topic, job.key)

def bulk(jobs):
    raise ConnectionError("the warehouse is down")
"""


def link_of(site):
    site.server = site.start("ui", "--port", 0)
    return site.server.stdout.readline().strip()


@contextmanager
def working(project, processes=1):
    worker = threading.Thread(target=project.work, kwargs={"processes": processes})
    worker.start()
    try:
        yield
    finally:
        while worker.is_alive():
            project.stop()
            worker.join(0.05)
