"""Publishes each run whose number it reads, and prints the number once that is acknowledged."""

import json
import sys
from pathlib import Path

from outages import persist
from sqlalchemy import text

import tokenbus
from tokenbus.producers.sources.outbox_table import OutboxTable

plan = json.loads(Path("plan.json").read_text())
project = tokenbus.Project("tokenbus.toml")
engine = project.stores.database("target").engine
persist(OutboxTable(project.stores, "target").create)


def publish_in_transaction(run):
    """A row tells the next try that this one has committed."""
    with engine.begin() as db:
        if db.execute(
            text("INSERT INTO outboxed VALUES (:run) ON CONFLICT DO NOTHING"), {"run": run}
        ).rowcount:
            for position in range(plan["outboxed"]):
                project.publish(
                    plan["results"], f"{run} {position}", key=f"run-{run}", type="outboxed", db=db
                )


for run in map(int, sys.stdin):
    payload = b"run %d\n" % run + bytes(600_000)  # too big to travel inside a message
    persist(project.publish, "split", payload, id=f"split-{run}", vars={"run": str(run)})
    events = b"".join(b"%d %d\n" % (run, position) for position in range(plan["events"]))
    persist(project.publish, plan["topic"], events, id=f"events-{run}", key=f"run-{run}", lines=True)
    persist(publish_in_transaction, run)
    print(run, flush=True)
