"""Run these with: pytest examples/events"""

from pathlib import Path

import pytest

from tokenbus.testing import Sandbox

ORDERS = "SELECT id, status FROM orders ORDER BY id"


@pytest.fixture
def project():
    with Sandbox(Path(__file__).parent) as sandbox:
        for order, status in [("A-1", "placed"), ("A-2", "placed"), ("A-1", "paid")]:
            sandbox.publish("orders.changed", {"order": order, "status": status}, key=order)
        yield sandbox


def test_a_replay_rebuilds_one_group_and_leaves_the_other_alone(project):
    project.work(drain=True)
    project.query("shop", "DELETE FROM orders")

    assert project.replay("orders.changed", profile="latest").messages == 3
    project.work(drain=True)
    assert project.query("shop", ORDERS) == [("A-1", "paid"), ("A-2", "placed")]
    assert project.query("shop", "SELECT count(*) FROM audit") == [(3,)]


def test_a_bad_event_holds_its_own_key_only(project):
    project.publish("orders.changed", {"order": "A-1"}, key="A-1")
    for order in ("A-1", "A-2"):
        project.publish("orders.changed", {"order": order, "status": "shipped"}, key=order)
    assert not project.work(drain=True).ok
    assert project.query("shop", ORDERS) == [("A-1", "paid"), ("A-2", "shipped")]

    project.skip(profile="latest", key="A-1")
    assert project.work(drain=True).ok
    assert project.query("shop", ORDERS) == [("A-1", "shipped"), ("A-2", "shipped")]
