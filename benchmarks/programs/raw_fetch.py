"""The floor of a copy: fetches a collection's raw batches, and counts their bytes. Arguments: URI, name."""

import sys

import pymongo

uri, name = sys.argv[1:]
print(sum(map(len, pymongo.MongoClient(uri).get_default_database()[name].find_raw_batches())))
