"""examples/regions, tested as its user would test it."""

import runpy
from pathlib import Path

from tokenbus.testing import Sandbox

EXAMPLE = Path(__file__).parents[2] / "examples/regions"


def test_all_regions_fill_the_table_together(mongo_url, capsys):
    runpy.run_path(EXAMPLE / "demo.py")["add_orders"](mongo_url, 40)
    count = "SELECT region, count(*) FROM orders GROUP BY region ORDER BY region"
    with Sandbox(EXAMPLE, connections={"shop": mongo_url}) as project:
        assert project.run("regions").ok
        assert project.query("warehouse", count) == [("east", 10), ("north", 10), ("south", 10), ("west", 10)]
        printed = capsys.readouterr().out
        assert printed.startswith('40 rows into "orders" (replace)')
        assert printed.count("10 orders worth") == 4

        assert project.run("regions", vars={"region": "north"}).ok
        assert project.query("warehouse", count) == [("north", 10)]
