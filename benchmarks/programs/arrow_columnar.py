"""A peer: pymongoarrow reads a collection, and pyarrow or DuckDB writes it. Arguments: URI, table, file."""

import sys

from arrow_read import read

uri, name, file = sys.argv[1:]
documents = read(uri, name)
if file.endswith(".parquet"):
    import pyarrow.parquet

    pyarrow.parquet.write_table(documents, file)
else:
    import duckdb

    with duckdb.connect(file) as db:
        db.register("documents", documents)
        db.execute(f"CREATE TABLE {name} AS FROM documents")
