"""What differs between the SQL databases that an import can fill, one file for each."""

from tokenbus.consumers.mongo.targets.base import Target


def target_for(dialect: str) -> type[Target]:
    """The class for a SQLAlchemy dialect's name. Each imports its own driver."""
    if dialect == "postgresql":
        from tokenbus.consumers.mongo.targets.postgresql import PostgreSQL

        return PostgreSQL
    if dialect == "sqlite":
        from tokenbus.consumers.mongo.targets.sqlite import SQLite

        return SQLite
    from tokenbus.consumers.mongo.targets.mysql import MySQL

    return MySQL
