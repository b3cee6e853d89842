"""MongoDB's own tools, documents that are hard to copy, and a way to read a dump without an import."""

import asyncio
import io
import struct
import tempfile
from contextlib import nullcontext
from datetime import datetime

import bson
from bson.raw_bson import RawBSONDocument

from tests.servers.mongodb import tool
from tests.servers.programs import run
from tokenbus.consumers.mongo.decode.raw import RAW, document
from tokenbus.consumers.mongo.dumps.choice import Wanted
from tokenbus.consumers.mongo.dumps.index import DumpIndex
from tokenbus.consumers.mongo.dumps.reader import DumpReader


def mongo_tool(name, url, *arguments):
    run(tool(name), "--quiet", "--uri", url, *arguments)


def element(name, value):
    return bson.encode({name: value})[4:-1]


def text(value):
    return struct.pack("<i", len(value) + 1) + value + b"\0"


def ordinary(n):
    return bson.encode(
        {
            "_id": bson.ObjectId(b"%012d" % n),
            "n": n,
            "name": f'Zoë "{n}" {{\\}}\n',
            "price": n / 4,
            "long": bson.Int64(2**40 + n),
            "at": datetime(2024, 1, 1, microsecond=n % 1000 * 1000),
            "total": bson.Decimal128(f"{n}.50"),
            "items": [{"sku": n, "tags": []}, None, {}],
            "bytes": bson.Binary(b"\0\xff", 128),
        }
    )


# What Extended JSON can spell, although PyMongo has no class for it, or reorders it.
DEPRECATED = [
    document(element("_id", 1) + element("a", 1) + element("a", "again")),
    document(element("_id", 2) + b"\x0es\0" + text(b"symbol") + b"\x06u\0"),
    document(element("_id", 3) + b"\x0cp\0" + text(b"shop.things") + bytes(range(12))),
    bson.encode({"_id": 4, "ref": {"$ref": "things", "$id": 1, "z": 1, "$db": "shop"}}),
    bson.encode({"_id": 5, "code": bson.Code("f()", {"x": [1]}), "regex": bson.Regex("^a", "im")}),
    bson.encode({"_id": 6, "old": bson.DatetimeMS(-(10**15)), "keys": [bson.MinKey(), bson.MaxKey()]}),
    bson.encode({"_id": 7, "odd": [float("inf"), -0.0, 1e20, 2.0], "query": {"$regex": "a", "$ne": "b"}}),
]
# What only a copy of the bytes keeps.
ONLY_AS_BYTES = [
    document(element("_id", 8) + b"\x01nan\0" + struct.pack("<Q", 0x7FF8_0000_DEAD_BEEF)),
    document(element("_id", 9) + b"\x02bad\0" + text(b"\xff\xfe")),
    document(element("_id", 13) + b"\x04odd\0" + document(b"\x050\0\x07\0\0\0\x02\x09\0\0\0abc")),
    bson.encode({"_id": 10, "zero": bson.Timestamp(0, 0)}),
]


def largest(id_):
    """A document of exactly 16 MB."""
    return bson.encode({"_id": id_, "b": bytes(16 * 1024 * 1024 - len(bson.encode({"_id": id_, "b": b""})))})


def insert(collection, documents):
    for each in ([d for d in documents if len(d) < 2**20], *([d] for d in documents if len(d) >= 2**20)):
        if each:
            raw = [RawBSONDocument(data, RAW) for data in each]
            reply = collection.database.command(
                "insert", collection.name, documents=raw, bypassEmptyTsReplacement=True
            )
            assert reply["n"] == len(each)


def stored(collection):
    """Each document's bytes, sorted."""
    return sorted(bytes(each.raw) for each in collection.with_options(codec_options=RAW).find())


def split(data):
    return [bytes(each.raw) for each in bson.decode_all(data, RAW)]


def read_dump(source, database=None, chunk_rows=100_000, limit=0):
    """Each collection's documents, from a path or from bytes."""
    unpacked, wanted = io.BytesIO(), Wanted(database, lambda _: True, None, chunk_rows, limit)
    with DumpIndex(wanted, lambda: nullcontext(unpacked), tempfile.TemporaryFile, 50_000_000) as index:
        if isinstance(source, bytes):
            index.add_payload(io.BytesIO(source), "things", is_stored=False)
        else:
            index.add_path(source)
    reader = DumpReader(lambda: io.BytesIO(unpacked.getvalue()))

    async def documents(ranges):
        return [
            d for each in ranges async for batch in reader.batches(each) for d in batch.documents.tolist()
        ]

    return {name: asyncio.run(documents(each.ranges)) for name, each in index.collections.items()}
