"""The table in which imports keep their records, in the target database."""

import sqlalchemy as sa

from tokenbus.backends.sql.database import Server

# One row per record. `owner` is a table's or a run's id, and `name` tells records of one kind apart.
RECORDS = sa.Table(
    "tokenbus_imports",
    sa.MetaData(),
    sa.Column("kind", sa.String(8), primary_key=True),
    sa.Column("owner", sa.String(16), primary_key=True),
    sa.Column("name", sa.String(64), primary_key=True),
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("seconds", sa.Double),
    sa.Column("body", sa.LargeBinary(2**32 - 1), nullable=False),
    mysql_engine="InnoDB",
)


def forget(database: Server, ledger: str) -> None:
    """Remove the last record of each of a ledger's runs, which have all ended and cleaned up."""
    with database.watched(), database.engine.begin() as db:
        db.execute(RECORDS.delete().where(RECORDS.c.kind == "run", RECORDS.c.name == ledger))
