import pytest
from sqlalchemy import create_engine

from tokenbus.backends import sql


class Shop:
    """A database for `job.db`, with a table of names in the order of their writing."""

    def __init__(self, url):
        self.url = url
        self.engine = create_engine(sql.connect(url).engine.url, isolation_level="AUTOCOMMIT")
        serial = "integer" if url.startswith("sqlite") else "serial"
        self.run(f"CREATE TABLE booked (id {serial} PRIMARY KEY, name varchar(40))")

    def run(self, statement):
        with self.engine.connect() as db:
            result = db.exec_driver_sql(statement)
            return result.scalars().all() if result.returns_rows else None

    def names(self):
        return self.run("SELECT name FROM booked ORDER BY id")


@pytest.fixture(params=["sqlite", "postgres_url", "mariadb_url"])
def shop(request, embedded):
    """The connection "shop" of the embedded project, on each kind of database."""
    is_file = request.param == "sqlite"
    made = Shop(f"sqlite:///{embedded.folder}/shop.db" if is_file else request.getfixturevalue(request.param))
    embedded.stores["connections.shop"] = made.url
    yield made
    made.engine.dispose()
