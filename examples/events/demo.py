"""Publish events to two groups, lose one group's table, and build it again with a replay."""

import sqlite3
from contextlib import closing
from pathlib import Path

from steps import OrderChanged

from tokenbus import Project

HERE = Path(__file__).parent
CHANGES = [("A-1", "placed"), ("A-2", "placed"), ("A-1", "paid"), ("A-2", "cancelled"), ("A-1", "shipped")]


def show(title, shop):
    orders = dict(shop.execute("SELECT id, status FROM orders ORDER BY id"))
    (audited,) = shop.execute("SELECT count(*) FROM audit").fetchone()
    print(f"{title}: {orders}, {audited} events audited")


def main():
    with Project(HERE / "tokenbus.toml") as project, closing(sqlite3.connect(HERE / "shop.db")) as shop:
        for order, status in CHANGES:
            project.publish("orders.changed", OrderChanged(order=order, status=status), key=order)
        project.work(drain=True)
        show("After the events", shop)

        with shop:
            shop.execute("DELETE FROM orders")
        show("After the mishap", shop)

        project.replay("orders.changed", profile="latest")  # audit sees none of this
        project.work(drain=True)
        show("After the replay", shop)


if __name__ == "__main__":
    main()
