"""Turns documents into events."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenbus.consumers.mongo.decode import raw
from tokenbus.consumers.mongo.decode.extjson import canonical_json, id_text, to_json
from tokenbus.consumers.mongo.decode.scan import Batch
from tokenbus.consumers.mongo.reading import Reading
from tokenbus.contracts import limits
from tokenbus.contracts.errors import DataError

CONTENT_TYPES = {"json": "application/json", "bson": "application/bson"}


class DocumentEvent(NamedTuple):
    key: bytes
    value: bytes | None
    """None for a document that is gone."""


def events_of(batch: Batch, reading: Reading, collection: str) -> Iterator[DocumentEvent]:
    if not len(batch):
        return iter(())
    batch = reading.shaper().tables(batch)[()]
    if len(keys := raw.ids(batch)) != len(batch):
        raise DataError(f'a document of "{collection}" has no _id, which is to be the key of its event')
    values = batch.documents if reading.settings.format == "bson" else to_json(batch.as_cells())
    if len(large := np.flatnonzero(values.size > limits.EVENT_BYTES)):
        raise DataError(
            f'the event for _id {id_text(batch, int(large[0]))} of "{collection}" takes '
            f"{values.size[large[0]]:,} bytes, and the limit is {limits.EVENT_BYTES:,}; "
            "leave out its large fields with exclude or a pipeline"
        )
    return map(DocumentEvent, map(canonical_json, keys), values.tolist())


def deletion(key: bytes) -> DocumentEvent:
    """Give the event for an `_id`, as its BSON type and bytes, that is gone."""
    return DocumentEvent(canonical_json(key), None)
