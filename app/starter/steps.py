"""The handlers. tokenbus.toml says which follows which."""

from tokenbus import Job, tokens


def split(job: Job) -> None:
    last = int(job.vars.get("last", 1000))
    job.vars["ranges"] = tokens.number_ranges(1, last, size=250)


def add(job: Job) -> None:
    numbers = range(job.token["start"], job.token["end"])
    print(f"range {job.counter}: {numbers[0]} to {numbers[-1]} add up to {sum(numbers):,}")


def report(job: Job) -> None:
    print(f"all {job.vars['MSG_CALL_done']} ranges are done")
