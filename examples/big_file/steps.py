import shutil
from pathlib import Path

from pydantic import BaseModel

from tokenbus import tokens


class Order(BaseModel):
    id: int
    customer: str
    item: str
    cents: int


def split(job):
    job.db.exec_driver_sql("CREATE TABLE IF NOT EXISTS orders (run, id INT, customer, item, cents INT)")
    job.vars["parts"] = tokens.csv_chunks(size="500kB")


def load(job):
    rows = [(job.run, o.id, o.customer, o.item, o.cents) for o in job.rows(Order)]  # this job's rows only
    if rows:
        job.db.exec_driver_sql("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", rows)


def report(job):
    query = "SELECT count(*), total(cents) / 100 FROM orders WHERE run = ?"
    count, euros = job.db.exec_driver_sql(query, (job.run,)).one()
    print(f"{count:,} orders worth {euros:,.2f} EUR, in {job.vars['MSG_CALL_done']} parts")


def archive(job):
    with job.open() as source, Path(__file__).with_name(f"archive-{job.run}.csv.gz").open("wb") as copy:
        shutil.copyfileobj(source, copy)
