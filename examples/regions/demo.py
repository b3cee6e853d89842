"""Import orders region by region. SHOP_URL names a MongoDB database, which gets some if it has none."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pymongo


def add_orders(url, count):
    pick = random.Random(1)
    with pymongo.MongoClient(url) as client:
        orders = client.get_default_database().orders
        if orders.find_one() is None:
            orders.insert_many(
                {
                    "region": ("north", "east", "south", "west")[number % 4],
                    "cents": pick.randrange(100, 50_000),
                    "customer": {"name": f"Customer {pick.randrange(500)}"},
                }
                for number in range(count)
            )


def main():
    if "SHOP_URL" not in os.environ:
        return "Set SHOP_URL to a MongoDB database, such as mongodb://localhost/shop"
    add_orders(os.environ["SHOP_URL"], 20_000)
    project = Path(__file__).with_name("tokenbus.toml")
    return subprocess.call([sys.executable, "-m", "tokenbus", "-c", project, "run", "regions"])


if __name__ == "__main__":
    sys.exit(main())
