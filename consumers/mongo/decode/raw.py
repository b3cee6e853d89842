"""BSON documents that keep their exact bytes."""

import base64
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import bson
import numpy as np
from bson.codec_options import CodecOptions, DatetimeConversion
from bson.raw_bson import RawBSONDocument

from tokenbus.consumers.mongo.decode.scan import ARRAY, Batch

Document = Mapping[str, Any]

# Raw documents pass through unchanged, so a bound or a mark keeps its exact BSON type.
RAW: CodecOptions[RawBSONDocument] = CodecOptions(
    document_class=RawBSONDocument,
    datetime_conversion=DatetimeConversion.DATETIME_MS,
    unicode_decode_error_handler="surrogateescape",
)


def pack(document: Document) -> str:
    return base64.b64encode(bson.encode(document)).decode()


def unpack(text: str) -> RawBSONDocument:
    return RawBSONDocument(base64.b64decode(text), RAW)


def document(elements: bytes) -> bytes:
    """The document that holds these encoded elements."""
    return struct.pack("<i", len(elements) + 5) + elements + b"\0"


def ids(batch: Batch) -> list[bytes]:
    """Each `_id` of the batch, as its BSON type and bytes."""
    if not (cells := batch.fields.get(b"_id")):
        return []
    return cells[np.argsort(cells.rows)].typed()


def with_ids(keys: Iterable[bytes]) -> Batch:
    """A document for each `_id`, with no other field."""
    return Batch(b"".join(document(b"%b_id\0%b" % (key[:1], key[1:])) for key in keys))


def among(keys: Iterable[bytes]) -> Document:
    """The condition that a document has one of these `_id`s."""
    items = b"".join([b"%b%d\0%b" % (key[:1], index, key[1:]) for index, key in enumerate(keys)])
    return {"_id": RawBSONDocument(document(b"%c$in\0%b" % (ARRAY, document(items))), RAW)}
