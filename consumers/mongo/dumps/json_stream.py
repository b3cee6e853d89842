"""Cuts what mongoexport writes between its documents: JSON Lines, an array, and either with `--pretty`."""

import codecs
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from tokenbus.consumers.mongo.decode.scan import BATCH_BYTES
from tokenbus.consumers.mongo.decode.spans import Array
from tokenbus.consumers.mongo.dumps.blocks import Block, cut_short, damaged
from tokenbus.consumers.mongo.dumps.json_documents import to_bson

MAX_DOCUMENT_BYTES = 128 << 20
_QUOTE, _OPEN, _CLOSE, _LINE_BREAK = b'"{}\n'
_IS_MARK = np.zeros(256, bool)
_IS_MARK[[_QUOTE, _OPEN, _CLOSE, _LINE_BREAK]] = True


def _ends(data: bytes) -> tuple[Array, bool]:
    """Find where each outermost object ends, and tell whether what follows the last one cannot be JSON."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    octets = np.frombuffer(data, np.uint8)
    at = np.flatnonzero(_IS_MARK[octets])
    marks = octets[at]
    in_string = np.logical_xor.accumulate(marks == _QUOTE)
    steps = ((marks == _OPEN).astype(np.int8) - (marks == _CLOSE)) * ~in_string
    depth = np.cumsum(steps, dtype=np.int32)
    faults = np.flatnonzero((depth < 0) | (in_string & (marks == _LINE_BREAK)))
    is_end = (steps < 0) & (depth == 0)
    if len(faults):
        is_end[faults[0] :] = False
    return at[is_end] + 1, bool(len(faults))


def json_blocks(stream: BinaryIO, file: str) -> Iterator[Block]:
    """Give blocks of whole objects, with the commas and spaces between them."""
    data = stream.read(BATCH_BYTES)
    rest = data.removeprefix(codecs.BOM_UTF8).lstrip()
    ending = b"]" if rest.startswith(b"[") else b""
    rest = rest[len(ending) :]
    offset = len(data) - len(rest)
    while True:
        ends, is_damaged = _ends(rest)
        if len(ends):
            end = int(ends[-1])
            yield Block(rest[:end], offset, len(ends))
            rest, offset = rest[end:], offset + end
        is_too_long = len(rest) > MAX_DOCUMENT_BYTES
        if is_damaged or is_too_long or not (more := stream.read(max(BATCH_BYTES, len(rest)))):
            break
        rest += more
    if rest.strip() == ending:
        return
    to_bson(rest, file, offset, may_be_cut=True)  # which names the fault, if it lies before the end
    offset += len(rest) - len(rest.lstrip(b", \t\r\n"))
    if is_too_long:
        raise damaged(file, offset, f"it is past the limit of {MAX_DOCUMENT_BYTES >> 20} MB of JSON")
    raise cut_short(file, offset, "inside the document" if b"{" in rest else "inside its array")
