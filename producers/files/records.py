"""Find where the records of a line or CSV file start."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from tokenbus.contracts import limits
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.fanout import Dialect
from tokenbus.producers.files.dialect import reader
from tokenbus.producers.files.layout import end_of
from tokenbus.producers.files.units import CodeUnits

_LINE_START = re.compile(rb"(?<![^\r\n])[^\r\n]")


class Record(NamedTuple):
    offset: int
    lines: list[str]
    fields: list[str]
    is_closed: bool
    """False if the file ends, or the limit is reached, inside its quotes."""


def boundaries(
    units: CodeUnits, span: range, size: int, header: bool, dialect: Dialect | None
) -> Iterator[int]:
    """Give the end of the header row, if any, then of each chunk. With no dialect, each line is a record.

    A boundary is the first byte of a record or the end of the range, so empty lines join the chunk
    before them and a CRLF is never split.
    """
    goal = span.start + (1 if header else size)
    if dialect and (dialect.escapechar or dialect.skipinitialspace or dialect.doublequote is False):
        yield from _parsed_boundaries(units, span, goal, size, dialect)
    else:
        quotes = _Quotes(units, dialect) if dialect and dialect.quote else None
        yield from _scanned_boundaries(units, span, goal, size, quotes)
    if span:
        yield span.stop


def parse_records(units: CodeUnits, span: range, dialect: Dialect) -> Iterator[Record]:
    """Give the records as the csv module reads them, but for empty lines. It is slower than scanning."""
    taken: list[str] = []
    length, is_closed = 0, True

    def lines() -> Iterator[str]:
        nonlocal length, is_closed
        for _, block in units.blocks(span):
            for line in block.splitlines(keepends=True):
                if length + len(line) > limits.RECORD_BYTES:
                    is_closed = False
                    return
                length += len(line)
                taken.append(text := line.decode("latin-1"))
                yield text
        is_closed = False  # the reader asks for a line only while its record lacks an end

    offset = span.start
    for row in reader(lines(), dialect):
        if row:
            yield Record(offset, taken, row, is_closed)
        offset += length * units.width
        taken, length = [], 0


def _parsed_boundaries(
    units: CodeUnits, span: range, goal: int, size: int, dialect: Dialect
) -> Iterator[int]:
    for record in parse_records(units, span, dialect):
        # A quote that is left open is ended by the next field's, which text then follows.
        if not record.is_closed or (len(record.lines) > 1 and not _is_strict(record, dialect)):
            raise _unclosed(units, record.offset, dialect)
        if record.offset >= goal:
            yield record.offset
            goal = record.offset + size


def _is_strict(record: Record, dialect: Dialect) -> bool:
    try:
        next(reader(record.lines, dialect, strict=True))
    except csv.Error:
        return False
    return True


def _scanned_boundaries(
    units: CodeUnits, span: range, goal: int, size: int, quotes: "_Quotes | None"
) -> Iterator[int]:
    width = units.width
    for offset, block in units.blocks(span):
        scanned = 0
        while line := _LINE_START.search(block, max(0, -((offset - goal) // width))):
            if quotes:
                quotes.scan(block, scanned, line.start(), offset)
            scanned = line.start()
            if quotes and quotes.opened is not None:
                closing = block.find(quotes.quote, scanned)
                goal = offset + (closing + 1 or len(block)) * width
            else:
                yield offset + scanned * width
                goal = offset + scanned * width + size
        if quotes:
            quotes.scan(block, scanned, len(block), offset)
    if quotes and quotes.opened is not None:
        raise quotes.unclosed()


class _Quotes:
    """Follows quotes as the csv module does by default: one opens a field only at the field's start."""

    def __init__(self, units: CodeUnits, dialect: Dialect) -> None:
        self.opened: int | None = None
        """The offset of the quote that is open."""
        self.quote = dialect.quote.encode()
        self._units, self._dialect = units, dialect
        parts = {b"q": re.escape(self.quote), b"edge": re.escape(str(dialect.delimiter).encode()) + rb"\r\n"}
        parts[b"inside"] = rb"[^%(q)s]*+(?:%(q)s%(q)s[^%(q)s]*+)*%(q)s" % parts
        parts[b"text"] = (b"" if dialect.delimiter == " " else rb" *+") + rb"[^%(edge)s]" % parts
        stray = rb"(?<=[^%(edge)s])%(q)s"
        field = rb"%(q)s%(inside)s(?!%(text)s)"
        field_then_text = rb"%(q)s[^%(q)s\r\n]*+(?:%(q)s%(q)s[^%(q)s\r\n]*+)*%(q)s(?!%(q)s)"
        # The bound keeps the matcher's memory flat.
        closed = rb"(?:(?:" + b"|".join((stray, field, field_then_text)) + rb")[^%(q)s]*+){0,500}"
        self._closed = re.compile(closed % parts)
        self._closing = re.compile(rb"%(inside)s(?!%(q)s)(%(text)s)?" % parts)

    def scan(self, block: bytes, start: int, end: int, offset: int) -> None:
        """Move over whole lines of the block at `offset`."""
        while (start := block.find(self.quote, start, end)) >= 0:
            if self.opened is None:
                after = end_of(self._closed, block, start, end)
                if after == start:
                    self.opened, after = offset + start * self._units.width, start + 1
            elif closing := self._closing.match(block, start, end):
                # Text after the closing quote of several lines: that quote opens another field.
                if closing[1]:
                    raise self.unclosed()
                self.opened, after = None, closing.end()
            else:
                return
            start = after

    def unclosed(self) -> DataError:
        return _unclosed(self._units, self.opened or 0, self._dialect)


def _unclosed(units: CodeUnits, offset: int, dialect: Dialect) -> DataError:
    written = (dialect.escapechar or dialect.quote) + dialect.quote
    return DataError(
        f"the quote that opens a field on line {units.line_at(offset):,} is never closed (with delimiter "
        f"{dialect.delimiter!r}); inside quotes, write a quote as {written}. "
        'If quotes are plain text in this file, pass quotechar=""'
    )
