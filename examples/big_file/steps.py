import csv
import shutil
from pathlib import Path

from tokenbus import tokens


def split(job):
    job.db.exec_driver_sql("CREATE TABLE IF NOT EXISTS orders (run, id INT, customer, item, cents INT)")
    job.vars["parts"] = tokens.csv_chunks(size="500kB")


def load(job):
    with job.open_text() as part:  # the header, and this job's rows only
        rows = [(job.run, r["id"], r["customer"], r["item"], r["cents"]) for r in csv.DictReader(part)]
    job.db.exec_driver_sql("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", rows)


def report(job):
    query = "SELECT count(*), total(cents) / 100 FROM orders WHERE run = ?"
    count, euros = job.db.exec_driver_sql(query, (job.run,)).one()
    print(f"{count:,} orders worth {euros:,.2f} EUR, in {job.vars['MSG_CALL_done']} parts")


def archive(job):
    with job.open() as source, Path(__file__).with_name(f"archive-{job.run}.csv.gz").open("wb") as copy:
        shutil.copyfileobj(source, copy)
