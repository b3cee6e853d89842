"""Run these with: pytest examples/shop"""

from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import httpx
import pytest
import steps
from fastapi.testclient import TestClient
from model import Order, Paid, tables
from service import make_app
from sqlalchemy import create_engine

from tokenbus.testing import Sandbox, make_job, published


def provider(request):
    return httpx.Response(402 if b"expired" in request.content else 200)


def client():
    return nullcontext(httpx.AsyncClient(base_url="http://provider", transport=httpx.MockTransport(provider)))


@pytest.fixture
def shop():
    """A sandbox in which Ann has paid for her order, and Bob's card was declined."""
    with Sandbox(Path(__file__).parent, lifespans={"pay": client}) as sandbox:
        engine = create_engine(sandbox.config.connections["shop"])
        tables.create_all(engine)
        web = TestClient(make_app(sandbox, engine))
        for customer, card in (("ann", "valid"), ("bob", "expired")):
            assert web.post("/orders", json={"customer": customer, "cents": 250, "card": card}).is_success
        sandbox.work(drain=True)
        yield sandbox


def test_a_paid_order_is_announced_and_totalled(shop):
    assert [event.parse(Paid) for event in shop.published("payments")] == [Paid(order=1, cents=250)]
    assert shop.query("shop", "SELECT * FROM customer_totals") == [("ann", 250)]


def test_only_an_unpaid_order_gets_a_reminder_after_an_hour(shop):
    reminded = "SELECT customer FROM orders WHERE is_reminded"
    assert shop.query("shop", reminded) == []
    shop.advance(timedelta(hours=1))
    shop.work(drain=True)
    assert shop.query("shop", reminded) == [("bob",)]


def test_the_report_comes_at_night(shop, capsys):
    shop.advance(timedelta(hours=25))
    shop.work(drain=True)
    assert "the shop has taken 2.50 EUR" in capsys.readouterr().out


def test_a_reminder_keeps_its_customers_key():
    job = make_job(key="ann")
    steps.plan_reminder(job, Order(id=1, customer="ann", cents=250, card="valid"))
    assert [(event.topic, event.key, event.delay) for event in published(job)] == [("reminders", "ann", 3600)]
