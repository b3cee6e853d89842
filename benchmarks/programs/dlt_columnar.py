"""A peer: dlt loads Arrow tables into DuckDB, or into Parquet files. Arguments: URI, table, file."""

import sys
from pathlib import Path

import dlt
from arrow_read import read

uri, name, file = sys.argv[1:]
if file.endswith(".parquet"):
    destination = dlt.destinations.filesystem(Path(file).parent.as_uri())
else:
    destination = dlt.destinations.duckdb(file)
pipeline = dlt.pipeline("copy", destination=destination, dataset_name="main")
parts = read(uri, name).to_batches(50_000)
pipeline.run(iter(parts), table_name=name, write_disposition="replace", loader_file_format="parquet")
