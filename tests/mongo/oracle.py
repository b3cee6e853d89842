"""Reads documents back from a table, with PyMongo's own Extended JSON as the reference."""

import hmac
import json
import math
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import bson
from bson import json_util


def same_json(value, stored):
    def spelled(tree):
        return json.dumps(tree)  # keeps the order of keys, and 1 apart from 1.0

    return spelled(
        json.loads(json_util.dumps(value, json_options=json_util.RELAXED_JSON_OPTIONS))
    ) == spelled(stored)


def same(value, stored):
    """Whether a column's value gives the document's back."""
    if value is None or stored is None:
        return value is stored
    if isinstance(value, bool):
        return stored in (value, str(value).lower())
    if isinstance(value, float):
        return math.isnan(float(stored)) if math.isnan(value) else float(stored) == value
    if isinstance(value, int):
        return Decimal(stored) == int(value)
    if isinstance(value, bson.Decimal128):
        exact = value.to_decimal()
        return (
            Decimal(stored).is_nan()
            if exact.is_nan()
            else not isinstance(stored, float) and Decimal(stored) == exact
        )
    if isinstance(value, bson.DatetimeMS | datetime):
        moment = datetime.fromisoformat(stored) if isinstance(stored, str) else stored
        wanted = value if isinstance(value, bson.DatetimeMS) else bson.DatetimeMS(value)
        return bson.DatetimeMS(moment if moment.tzinfo else moment.replace(tzinfo=UTC)) == wanted
    if isinstance(value, bson.Binary) and value.subtype == 4:
        return str(stored) == str(uuid.UUID(bytes=bytes(value)))
    if isinstance(value, bytes):
        return stored in (bytes(value), value.hex())
    if type(value) in (str, bson.ObjectId):
        return stored == str(value)
    return same_json(value, json.loads(stored))


def assert_row(columns, row, document):
    """Every value of the document is in the row, and nothing else is."""
    row, names = dict(row), {label: column.name for label, column in columns.items()}
    extra = json.loads(row.pop("_extra", None) or "{}")
    id_type = row.pop("_id_type", None) or row.pop("_parent_id_type", None)
    for field, value in document.items():
        stored = row.pop(names[field]) if field in names else None
        if field in extra:
            assert stored is None
            assert same_json(value, extra.pop(field)), (field, value)
        elif field == "_id" and (id_type == "json" or columns["_id"].kinds == {"json"}):
            assert value is None or same_json(value, json.loads(stored)), (value, stored)
        else:
            assert field in names or value is None, field
            assert same(value, stored), (field, value, stored)
    assert not extra
    assert all(value is None for value in row.values()), row


def assert_holds(world, documents, key="n"):
    """The table holds these documents, apart from its soft-deleted rows. `key` numbers the documents."""
    columns, rows = world.columns(), [row for row in world.rows() if not row.get("_deleted_at")]
    assert sorted(row[key] for row in rows) == sorted(document[key] for document in documents)
    by_key = {row[key]: row for row in rows}
    for document in documents:
        assert_row(columns, by_key[document[key]], document)


def hashed(value, key="the-key"):
    """What `hash` is to make of a value."""
    if value is None:
        return None
    options = {
        "json_options": json_util.CANONICAL_JSON_OPTIONS,
        "separators": (",", ":"),
        "ensure_ascii": False,
    }
    text = value if type(value) is str else json_util.dumps(value, **options)
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()
