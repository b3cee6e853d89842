"""`work --metrics`, its health check, and OpenTelemetry spans."""

import json
import re
import subprocess
import sys
from collections import Counter
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import PostgreSQL
from tests.servers.base import PASSWORD
from tests.site import Site, until
from tokenbus import Project, UsageError
from tokenbus.metrics import serving


class Probe:
    """A worker with `--metrics`, as Prometheus and a health probe see it."""

    def __init__(self, site):
        self.worker = site.start("work", "--metrics", 0, "--processes", 2)
        found = until(lambda: re.search(r"http://127.0.0.1:(\d+)/metrics", self.worker.log.read_text()))
        self.port = int(found[1])

    def get(self, path):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status, response.read().decode()

    def metrics(self):
        """Each value by its name and its labels' values, such as "jobs_total done load"."""
        return {
            " ".join([sample.name.removeprefix("tokenbus_"), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
        }

    def reaches(self, expected):
        until(lambda: expected.items() <= self.metrics().items())


def test_metrics_count_jobs_lag_and_what_is_stuck(embedded):
    project = embedded.open(
        """
        profiles.load = { handler = "steps:load", retries = 1, retry_delay = 0 }
        profiles.audit = { handler = "steps:load", on_failure = "continue" }
        """,
        """
        def load(job):
            if job.token == "slow":
                wait_for("go")
                time.sleep(0.11)
            assert job.token != "bad"
        """,
    )
    probe = Probe(embedded)
    probe.reaches({"healthy": 1, "jobs_total failed load": 0, "lag load": 0})
    assert (probe.get("/health"), probe.get("/")[0]) == ((200, "ok\n"), 404)

    held = project.publish("load", tokens=["a", "b", "bad", "c", "d"])
    project.publish("audit", tokens=["bad", "bad", "a", "slow"])
    stuck = {"jobs_total done load": 2, "jobs_total failed load": 2, "lag load": 3, "held_keys load": 1}
    probe.reaches(stuck | {"dead_letters audit": 2, "held_keys audit": 0, "running_jobs audit": 1})
    assert probe.get("/health")[0] == 200  # a failed job is no fault of the worker's

    project.skip(held)
    embedded.touch("go")
    probe.reaches({"jobs_total done load": 4, "lag load": 0, "held_keys load": 0, "jobs_total done audit": 2})
    metrics = probe.metrics()
    assert metrics["job_duration_seconds_count audit"] == 2
    assert metrics["job_duration_seconds_bucket 0.1 audit"] < 2


def test_health_follows_an_outage_of_the_ledger(tmp_path):
    with PostgreSQL() as server, Site(tmp_path, ledger=server.url) as site:
        site.write('profiles.load = { handler = "steps:nothing", lease = 2 }', "")
        probe = Probe(site)
        probe.reaches({"healthy": 1, "lag load": 0})

        with server.frozen():
            until(lambda: probe.get("/health")[0] == 503)
        probe.reaches({"healthy": 1})

        server.stop()
        cause = until(lambda: re.search("the ledger.* is unavailable.*", probe.get("/health")[1]))[0]
        assert PASSWORD not in cause
        metrics = probe.metrics()
        assert (metrics["healthy"], metrics["jobs_total done load"]) == (0, 0)
        assert "lag load" not in metrics

        server.start()
        probe.reaches({"healthy": 1, "lag load": 0})


@pytest.mark.parametrize("address", ["", "http", "127.0.0.1:", ":9464", "70000", "127.0.0.1:-1"])
def test_a_wrong_address_names_the_flag(embedded, address):
    with pytest.raises(UsageError, match="--metrics"), serving(embedded.open(""), address):
        pass


SDK = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

provider = TracerProvider()
exporter = ConsoleSpanExporter(out=open("spans", "a"), formatter=lambda span: span.to_json(None) + "\\n")
provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("test")
"""
TRACED = """
connections.unused = "postgresql://etl:hunter2-secret@127.0.0.1/none"
profiles.report.handler = "plain:nothing"
profiles.notify.handler = "plain:nothing"
profiles.audit = { handler = "plain:nothing", subscribe = ["orders"], batch = 10 }
profiles.load = { handler = "steps:load", retries = 1, retry_delay = 0 }
profiles.archive = { handler = "steps:archive", alert = "notify" }

[profiles.split]
handler = "steps:split"
routes = [{ target = "load", parameters = "parts", on_complete = "report" }, { target = "archive" }]
"""
HANDLERS = """
from sdk import tracer

def split(job):
    job.vars["parts"] = "a;b;c"

async def load(job):
    with tracer.start_as_current_span("query"):
        pass
    if job.token == "b" and job.attempt == 1:
        raise ValueError("no login with hunter2-secret")

def archive(job):
    raise OSError
"""
PUBLISHER = """
from sdk import tracer
from tokenbus import Project

with Project() as project:
    with tracer.start_as_current_span("request"):
        project.publish("split")
    for _ in range(2):
        project.publish("orders", b"", key="one")
    project.publish("orders", b"", key="one", headers={"traceparent": "no such thing"})
"""


def test_spans_follow_a_publish_through_the_fan_out(embedded):
    embedded.write(TRACED, HANDLERS)
    (embedded.folder / "sdk.py").write_text(SDK)
    (embedded.folder / "plain.py").write_text("def nothing(job): pass")  # imported before the SDK is set up
    subprocess.run([sys.executable, "-c", PUBLISHER], cwd=embedded.folder, check=True)
    embedded.command("work", "--drain", "--processes", 1, status=1)

    written = (embedded.folder / "spans").read_text()
    spans = {span["context"]["span_id"]: span for span in map(json.loads, written.splitlines())}
    tree = Counter((spans.get(span["parent_id"], {}).get("name"), span["name"]) for span in spans.values())
    assert tree == {
        (None, "request"): 1,
        ("request", "publish split"): 1,
        ("publish split", "process split"): 1,
        ("process split", "process load"): 4,
        ("process load", "query"): 4,
        ("process split", "process report"): 1,
        ("process split", "process archive"): 1,
        ("process split", "process notify"): 1,
        (None, "publish orders"): 3,
        (None, "process audit"): 1,
    }
    loads = [span for span in spans.values() if span["name"] == "process load"]
    assert [
        (span["attributes"]["tokenbus.counter"], span["attributes"]["tokenbus.attempt"], span["status"])
        for span in loads
    ] == [
        (1, 1, {"status_code": "UNSET"}),
        (2, 1, {"status_code": "ERROR", "description": "ValueError: no login with ***"}),
        (2, 2, {"status_code": "UNSET"}),
        (3, 1, {"status_code": "UNSET"}),
    ]
    assert "hunter2" not in written
    [batch] = (span for span in spans.values() if span["name"] == "process audit")
    assert [spans[link["context"]["span_id"]]["name"] for link in batch["links"]] == ["publish orders"] * 2


def test_with_no_sdk_nothing_is_imported_and_the_header_still_travels(embedded):
    parent = f"00-{'1' * 32}-{'2' * 16}-01"
    embedded.write(
        """
        profiles.split = { handler = "steps:look", routes = [{ target = "load" }] }
        profiles.load.handler = "steps:look"
        """,
        """
        import sys

        def look(job):
            note(job.headers["traceparent"], [name for name in sys.modules if "opentelemetry" in name])
        """,
    )
    with Project(embedded.folder) as project:
        project.publish("split", headers={"traceparent": parent})
        project.work(drain=True, processes=1)
    assert embedded.notes() == [[parent, []]] * 2
