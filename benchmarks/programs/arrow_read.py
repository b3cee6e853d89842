"""How the Python peers read a collection: with pymongoarrow, which is their fastest way."""

import gc

import orjson
import pyarrow as pa
import pymongo
from pymongoarrow.api import find_arrow_all
from pymongoarrow.types import Decimal128Type, ObjectIdType


def plain(column):
    """The column in a type that the peers can write."""
    if isinstance(column.type, ObjectIdType):
        ids = column.combine_chunks().storage
        digits = pa.py_buffer(ids.buffers()[1].to_pybytes().hex().encode())
        return pa.Array.from_buffers(pa.binary(24), len(ids), [None, digits]).cast(pa.string())
    if isinstance(column.type, Decimal128Type):
        return pa.array([value.to_decimal() for value in column.to_pylist()])
    if pa.types.is_nested(column.type):
        return pa.array(list(map(orjson.dumps, column.to_pylist())), pa.string())
    return column


def read(uri, name):
    gc.disable()  # for speed; on nested documents it costs memory
    found = find_arrow_all(pymongo.MongoClient(uri).get_default_database()[name], {})
    return pa.table(list(map(plain, found.columns)), found.column_names)
