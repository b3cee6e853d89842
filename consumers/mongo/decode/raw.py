"""BSON documents that keep their exact bytes."""

import base64
from collections.abc import Mapping
from typing import Any

import bson
from bson.codec_options import CodecOptions, DatetimeConversion
from bson.raw_bson import RawBSONDocument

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
