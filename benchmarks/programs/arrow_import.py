"""A peer: pymongoarrow reads a collection into Arrow, and ADBC writes that. Arguments: URI, table, target."""

import sys

from arrow_read import read


def connect(url):
    if url.startswith("sqlite:///"):
        from adbc_driver_sqlite import dbapi
    else:
        from adbc_driver_postgresql import dbapi
    return dbapi.connect(url.removeprefix("sqlite:///"))


uri, name, target = sys.argv[1:]
table = read(uri, name)
with connect(target) as connection, connection.cursor() as cursor:
    cursor.adbc_ingest(name, table, mode="replace")
    connection.commit()
