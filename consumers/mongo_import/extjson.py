"""BSON values as relaxed Extended JSON, many at a time."""

import base64
import math
import re
from datetime import datetime
from typing import Any

import bson
import msgspec
import numpy as np
from bson import json_util
from bson.codec_options import CodecOptions, DatetimeConversion, TypeDecoder, TypeRegistry

from tokenbus.consumers.mongo_import.scan import Cells
from tokenbus.consumers.mongo_import.spans import Spans, starts, window
from tokenbus.consumers.mongo_import.values import decimal128

_EPOCH = datetime(1970, 1, 1)
_NOT_FINITE = re.compile(rb"[\xf0-\xff][\x7f\xff]")  # the last two bytes of such a double


# msgspec has its own spelling for dates and bytes, so these two are replaced while decoding.
class _Dates(TypeDecoder):
    bson_type = datetime

    def transform_bson(self, value: datetime) -> Any:
        if value < _EPOCH:
            return _spell(bson.DatetimeMS(value))
        return {"$date": value.isoformat("T", "milliseconds" if value.microsecond else "seconds") + "Z"}


class _Bytes(TypeDecoder):
    bson_type = bytes

    def transform_bson(self, value: bytes) -> Any:
        return _spell(value)


_OPTIONS: CodecOptions[dict[str, Any]] = CodecOptions(
    datetime_conversion=DatetimeConversion.DATETIME_AUTO,
    unicode_decode_error_handler="surrogateescape",
    type_registry=TypeRegistry([_Dates(), _Bytes()]),
)


def _spell(value: Any) -> Any:
    kind = type(value)
    if kind is bson.ObjectId:
        return {"$oid": value.binary.hex()}
    if kind is bson.Int64:
        return int(value)
    if kind is bson.Decimal128:
        return {"$numberDecimal": str(decimal128(int.from_bytes(value.bid, "little")))}
    if kind is bson.DBRef:
        return _careful(dict(value.as_doc()))
    if kind is bson.Code:
        return _careful({"$code": str(value)} | ({} if value.scope is None else {"$scope": value.scope}))
    return _careful(json_util.default(value, json_util.RELAXED_JSON_OPTIONS))


def _invalid(text: str) -> str | None:
    """The bytes of a string in base64, if they are not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return base64.b64encode(text.encode(errors="surrogateescape")).decode()
    return None


def key_text(name: str) -> str:
    return name if (raw := _invalid(name)) is None else f"$invalidUtf8:{raw}"


def _careful(value: Any) -> Any:
    """Spell what JSON has no word for: NaN, the infinities and invalid UTF-8."""
    if isinstance(value, dict):
        return {key_text(key): _careful(item) for key, item in value.items()}
    if type(value) is list:
        return [_careful(item) for item in value]
    if type(value) is float and not math.isfinite(value):
        return json_util.default(value, json_util.RELAXED_JSON_OPTIONS)
    if type(value) is str and (raw := _invalid(value)) is not None:
        return {"$invalidUtf8": raw}
    return value


_ENCODER = msgspec.json.Encoder(enc_hook=_spell)


def _decode(cells: Cells) -> list[Any]:
    """Decode the cells in one call, as the elements of one array, whose names the decoder ignores."""
    sizes = cells.values.size + 2
    at = starts(sizes) + 10
    out = np.zeros(int(sizes.sum()) + 12, np.uint8)
    window(out, "<i4")[[0, 6]] = len(out), len(out) - 7
    out[4] = 4
    out[at] = cells.codes
    cells.values.copy_to(out, at + 2)
    values: list[Any] = bson.decode(out.tobytes(), _OPTIONS)[""]
    return values


def to_json(cells: Cells) -> Spans:
    values = _decode(cells)
    try:
        text = _ENCODER.encode_lines(values)
    except UnicodeEncodeError:
        text = _ENCODER.encode_lines(map(_careful, values))
    else:
        if b"null" in text:  # which is also how msgspec writes NaN
            lines = text.split(b"\n")[:-1]
            doubtful = np.flatnonzero([b"null" in line for line in lines])
            for index, raw in zip(doubtful.tolist(), cells.values[doubtful].tolist(), strict=True):
                if _NOT_FINITE.search(raw):
                    lines[index] = _ENCODER.encode(_careful(values[index]))
            return Spans.of(lines)
    data = np.frombuffer(text, np.uint8)
    end = np.flatnonzero(data == 10)
    size = np.diff(end, prepend=-1) - 1
    return Spans(data, end - size, size)
