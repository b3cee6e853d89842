"""The soak: many faults over many jobs, on both buses and both ledgers."""

import argparse
import math
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.faults.faults import draw
from tests.faults.storm import STORES, Outcome, Plan, storm
from tests.faults.workload import Workload

parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
parser.add_argument("--faults", type=int, default=1_000)
parser.add_argument("--jobs", type=int, default=1_000_000)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--lease", type=float, default=Plan.lease, help="in seconds")
parser.add_argument(
    "--stores", nargs="+", default=STORES, help="each is BUS-LEDGER-TARGET[-apart]: %(default)s"
)
options = parser.parse_args()

dice, sites = random.Random(options.seed), len(options.stores)
faults = {stores: draw(stores, math.ceil(options.faults / sites), dice) for stores in options.stores}
runs = math.ceil(options.jobs / sites / Workload().size)
folder, began = Path(tempfile.mkdtemp(prefix="tokenbus-soak-")), time.monotonic()
print(f"Histories and logs are in {folder}, and stay there if a check fails.", file=sys.stderr)


def report(line):
    print(f"{time.monotonic() - began:5.0f} s  {line}", file=sys.stderr)


# With more than one site for each core, leases run out for want of CPU, and runners do little but restart.
outcome, rounds = Outcome([], Counter(), 0, 0), math.ceil(sites / (os.cpu_count() or 1))
for first in range(rounds):
    some = {stores: faults[stores] for stores in options.stores[first::rounds]}
    part = storm(Plan(faults=some, runs=runs, seed=options.seed, lease=options.lease), folder, report)
    outcome.violations += part.violations
    outcome.faults += part.faults
    outcome.jobs += part.jobs

for name, count in outcome.faults.most_common():
    print(f"{count:6} {name.replace('_', ' ')}")
print(*outcome.violations, sep="\n")
print(
    f"Seed {options.seed}: {outcome.faults.total():,} faults over {outcome.jobs:,} jobs "
    f"in {(time.monotonic() - began) / 60:.1f} minutes, {len(outcome.violations):,} violations."
)
if outcome.violations:
    sys.exit(1)
shutil.rmtree(folder)
