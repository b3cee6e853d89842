"""A peer: dlt at its fastest, with Arrow tables as Parquet through ADBC. Arguments: URI, table, target."""

import os
import sys

import dlt
from arrow_read import read

os.environ["DATA_WRITER__FILE_MAX_ITEMS"] = "250000"  # several files, which it loads side by side
uri, name, target = sys.argv[1:]
pipeline = dlt.pipeline("orders", destination=dlt.destinations.postgres(target), dataset_name="public")
parts = read(uri, name).to_batches(50_000)
pipeline.run(
    iter(parts),
    table_name=name,
    write_disposition="replace",
    loader_file_format="parquet",
)
