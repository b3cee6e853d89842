"""Make a gzipped cp1252 CSV of 200,000 orders, and run the project in this folder on it."""

import csv
import gzip
import os
import random
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CUSTOMERS = ["Müller GmbH", "Café Noël", "Sørensen & Søn", "Peña, Ibáñez y Cía", "O’Brien Ltd"]
ITEMS = ["Gift card, 50 €", '27" monitor', "Desk lamp", "Chair\r\n(second floor)", "Crème brûlée set"]


def write_orders(path, count):
    pick = random.Random(1)
    with gzip.open(path, "wt", compresslevel=1, encoding="cp1252", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "customer", "item", "cents"])
        for number in range(1, count + 1):
            writer.writerow([number, pick.choice(CUSTOMERS), pick.choice(ITEMS), pick.randrange(100, 50_000)])


def main():
    orders = os.path.relpath(HERE / "orders.csv.gz")
    write_orders(orders, 200_000)
    project = ["-c", os.path.relpath(HERE / "tokenbus.toml")]
    command = [*project, "run", "split", orders]
    print(f"$ tokenbus {shlex.join(command)}", flush=True)
    return subprocess.call([sys.executable, "-m", "tokenbus", *command])


if __name__ == "__main__":
    sys.exit(main())
