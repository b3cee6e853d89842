"""A table that handlers fill through job.db."""

import sqlalchemy as sa

INSERT = """
from sqlalchemy import text


def insert(job):
    job.db.execute(text("INSERT INTO numbers (n) VALUES (:n)"), {"n": job.counter})


"""
TABLE = sa.Table(
    "numbers", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), sa.Column("n", sa.Integer)
)


class Rows:
    def __init__(self, url):
        self.url = url
        drivers = url.replace("postgresql:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
        self.engine = sa.create_engine(drivers, poolclass=sa.NullPool)
        TABLE.create(self.engine)

    def __call__(self):
        """The numbers in the order of their writing."""
        with self.engine.connect() as connection:
            return list(connection.scalars(sa.select(TABLE.c.n).order_by(TABLE.c.id)))
