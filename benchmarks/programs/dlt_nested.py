"""A peer: dlt flattens subdocuments and makes child tables of arrays. Arguments: URI, table, target."""

import sys

import dlt
import pymongo

uri, name, target = sys.argv[1:]


def pages():
    """dlt takes apart only Python objects, not Arrow tables."""
    cursor = pymongo.MongoClient(uri).get_default_database()[name].find(batch_size=10_000)
    while page := cursor.to_list(10_000):
        yield [each | {"_id": str(each["_id"]), "total": each["total"].to_decimal()} for each in page]


pipeline = dlt.pipeline("orders", destination=dlt.destinations.postgres(target), dataset_name="public")
pipeline.run(pages(), table_name=name, write_disposition="replace", loader_file_format="csv")
