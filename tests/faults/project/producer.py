"""Publishes each run whose number it reads, and prints the number once that is acknowledged."""

import json
import sys
from pathlib import Path

import tokenbus

plan = json.loads(Path("plan.json").read_text())
project = tokenbus.Project("tokenbus.toml")
for run in map(int, sys.stdin):
    payload = b"run %d\n" % run + bytes(600_000)  # too big to travel inside a message
    project.publish("split", payload, id=f"split-{run}", vars={"run": str(run)})
    events = b"".join(b"%d %d\n" % (run, position) for position in range(plan["events"]))
    project.publish(plan["topic"], events, id=f"events-{run}", key=f"run-{run}", lines=True)
    print(run, flush=True)
