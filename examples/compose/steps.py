from pydantic import BaseModel


class OrderChanged(BaseModel):
    order: str
    status: str


def latest(job):
    """Keep each order's current status. Events of one key arrive in order, so the last one wins."""
    event = job.parse(OrderChanged)
    job.db.exec_driver_sql("CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, status TEXT)")
    job.db.exec_driver_sql("REPLACE INTO orders VALUES (?, ?)", (event.order, event.status))


def audit(jobs):
    """Keep every event, exactly once."""
    db = jobs[0].db
    db.exec_driver_sql("CREATE TABLE IF NOT EXISTS audit (key TEXT, event TEXT)")
    db.exec_driver_sql("INSERT INTO audit VALUES (?, ?)", [(job.key, job.read().decode()) for job in jobs])
