"""Publishes each run whose number it reads, and prints the number once that is acknowledged."""

import json
import sys
import time
from pathlib import Path

import tokenbus

plan = json.loads(Path("plan.json").read_text())
project = tokenbus.Project("tokenbus.toml")


def publish(*arguments, **options):
    while True:
        try:
            return project.publish(*arguments, **options)
        except tokenbus.OutageError:
            time.sleep(0.25)


for run in map(int, sys.stdin):
    payload = b"run %d\n" % run + bytes(600_000)  # too big to travel inside a message
    publish("split", payload, id=f"split-{run}", vars={"run": str(run)})
    events = b"".join(b"%d %d\n" % (run, position) for position in range(plan["events"]))
    publish(plan["topic"], events, id=f"events-{run}", key=f"run-{run}", lines=True)
    print(run, flush=True)
