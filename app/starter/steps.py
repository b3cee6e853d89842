"""The handlers. tokenbus.toml says which follows which."""

from pydantic import BaseModel

from tokenbus import Job, tokens


class Order(BaseModel):
    id: int
    cents: int


def split(job: Job) -> None:
    last = int(job.vars.get("last", 1000))
    job.vars["ranges"] = tokens.number_ranges(1, last, size=250)


def add(job: Job) -> None:
    numbers = range(job.token["start"], job.token["end"])
    print(f"range {job.counter}: {numbers[0]} to {numbers[-1]} add up to {sum(numbers):,}")


def report(job: Job) -> None:
    print(f"all {job.vars['MSG_CALL_done']} ranges are done")


def total(job: Job) -> int:
    cents = sum(order.cents for order in job.rows(Order))  # CSV or JSON Lines, also from an archive
    print(f"the orders in {job.filename or 'the input'} add up to {cents:,} cents")
    return cents
