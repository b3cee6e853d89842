"""What follows an order: its payment, a reminder unless it is paid, totals, and a nightly report."""

import os
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

import httpx
from model import Order, Paid, customer_totals, orders
from sqlalchemy import func, select
from sqlalchemy.dialects.sqlite import insert

from tokenbus import Job, Reject, Retry


@asynccontextmanager
async def payment_client() -> AsyncIterator[httpx.AsyncClient]:
    async with httpx.AsyncClient(base_url=os.environ["PAYMENT_URL"], trust_env=False) as client:
        yield client


async def pay(job: Job, order: Order) -> None:
    # The job's id is the same on every attempt, so the provider charges once.
    charge = {"reference": job.id, "card": order.card, "cents": order.cents}
    reply = await job.state.post("/charges", json=charge)
    if reply.status_code == 429:
        raise Retry(after=float(reply.headers["retry-after"]))
    if reply.status_code == 402:
        raise Reject("card declined")
    reply.raise_for_status()
    await job.async_db.execute(orders.update().where(orders.c.id == order.id).values(is_paid=True))
    job.publish("payments", Paid(order=order.id, cents=order.cents), type="order.paid")


def plan_reminder(job: Job, order: Order) -> None:
    job.publish("reminders", order, delay=timedelta(hours=1))


def remind(job: Job, order: Order) -> None:
    unpaid = orders.update().where(orders.c.id == order.id, ~orders.c.is_paid)
    if job.db.execute(unpaid.values(is_reminded=True)).rowcount:
        print(f"{order.customer}, order {order.id} is still unpaid")


def totals(jobs: list[Job]) -> None:
    sums: Counter[str | None] = Counter()
    for job in jobs:
        sums[job.key] += job.parse(Paid).cents
    new = insert(customer_totals)
    add = new.on_conflict_do_update(
        index_elements=["customer"], set_={"cents": customer_totals.c.cents + new.excluded.cents}
    )
    jobs[0].db.execute(add, [{"customer": customer, "cents": cents} for customer, cents in sums.items()])


def report(job: Job) -> None:
    cents = job.db.scalar(select(func.sum(customer_totals.c.cents))) or 0
    print(f"Up to {job.vars['scheduled']}, the shop has taken {cents / 100:,.2f} EUR")
