"""Builds and changes many BSON documents at once, without decoding their values."""

from collections.abc import Iterable, Iterator

import numpy as np

from tokenbus.consumers.mongo.decode.paths import Found, Search
from tokenbus.consumers.mongo.decode.scan import Batch, Cells
from tokenbus.consumers.mongo.decode.spans import Spans, is_rising, starts, window


def _once_per_row(cells: Cells) -> Iterator[Cells]:
    """Part the cells so that no part has a row twice, as it would where a document repeats a name."""
    while not is_rising(cells.rows):
        first = np.unique(cells.rows, return_index=True)[1]
        yield cells[first]
        cells = cells[np.setdiff1d(np.arange(len(cells)), first, assume_unique=True)]
    yield cells


def assemble(count: int, fields: Iterable[tuple[bytes, Cells]]) -> Batch:
    """Make `count` documents, each with the cells of its row."""
    parts = [(name + b"\0", part) for name, cells in fields for part in _once_per_row(cells) if len(part)]
    sizes = np.full(count, 5)
    for name, cells in parts:
        sizes[cells.rows] += 1 + len(name) + cells.values.size
    out = np.zeros(int(sizes.sum()), np.uint8)
    at = starts(sizes)
    window(out, "<i4")[at] = sizes
    at += 4
    for name, cells in parts:
        here = at[cells.rows]
        out[here] = cells.codes
        window(out, f"V{len(name)}")[here + 1] = np.void(name)
        cells.values.copy_to(out, here + 1 + len(name))
        at[cells.rows] = here + 1 + len(name) + cells.values.size
    return Batch(out.tobytes())


def remove(search: Search, members: list[Found]) -> Batch:
    """The batch without these members, of which none lies within another."""
    return replace(search, members, [b""] * sum(len(each.cells) for each in members))


def replace(search: Search, members: list[Found], elements: list[bytes]) -> Batch:
    """The batch with an encoded element in the place of each of the members' values."""
    if not elements:
        return search.batch
    documents = search.batch.documents
    begin = np.concatenate([each.cells.values.start - (len(each.name) + 2) for each in members])
    end = np.concatenate([each.cells.values.start + each.cells.values.size for each in members])
    order = np.argsort(begin)
    begin, end, new = begin[order], end[order], Spans.of(elements)[order]

    data = np.concatenate([documents.data, new.data])
    growth = np.concatenate([[0], np.cumsum(new.size - (end - begin))])  # by all the edits before each
    for container in search.containers:
        first, last = np.searchsorted(begin, [container.start, container.start + container.size])
        window(data, "<i4")[container.start] = container.size + growth[last] - growth[first]

    # What stays and what is new take turns.
    start, size = np.empty((2, 2 * len(begin) + 1), np.int64)
    start[0::2] = np.concatenate([[0], end])
    size[0::2] = np.append(begin, documents.size.sum()) - start[0::2]
    start[1::2], size[1::2] = new.start + len(documents.data), new.size
    return Batch(Spans(data, start, size).joined())
