"""Find where the records of a line or CSV file start, without parsing their fields."""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator
from typing import BinaryIO

from tokenbus.contracts.errors import DataError
from tokenbus.producers.recode import HEAD, count_line_breaks, text_start

MAX_LINE = 32 * 1024 * 1024
_BLOCK = 256 * 1024
_SAMPLE = 64 * 1024
_DELIMITERS = ",;\t|"
_LINE_START = re.compile(rb"(?<![^\r\n])[^\r\n]")
_BLANK_LINES = re.compile(rb"(?: *+[\r\n]++)*")
_SEP_LINE = re.compile(rb'("?)sep=([^\r\n"\x80-\xff])\1\2*(?:[\r\n]|\Z)', re.IGNORECASE)
_NOT_ZERO = bytes([0] + [0x80] * 255)


class Records:
    """A seekable text file, seen as one byte per code unit so that one scanner serves every encoding."""

    def __init__(self, stream: BinaryIO, encoding: str) -> None:
        self._stream = stream
        stream.seek(0)
        codec, self.bom = text_start(stream.read(HEAD), encoding)
        self._newline = "\n".encode(codec)
        self._width = len(self._newline)
        # In these, a line break or a quote is another byte, or its byte also occurs inside characters.
        if b"\n" not in self._newline or codec.startswith(("iso2022", "utf-7", "hz", "johab")):
            raise DataError(
                f'text in {encoding} cannot be cut into chunks; set encoding = "utf-8" on the target, '
                'and content = "unpacked" on the route'
            )

    def csv_start(self, delimiter: str | None, skip_lines: int) -> tuple[int, list[str]]:
        """Give the offset of the first row, and the delimiters that fit the file best."""
        first = self.bom
        for _, block in self._blocks(first):
            above = sum(map(len, lines := block.splitlines(keepends=True)[:skip_lines]))
            skip_lines -= len(lines)
            above = _end(_BLANK_LINES, block, above, len(block))
            if named := _SEP_LINE.match(block, above):
                delimiter = delimiter or named[2].decode()
                above = _end(_BLANK_LINES, block, named.end(), len(block))
            first += above * self._width
            if above < len(block):
                break
        return first, [delimiter] if delimiter else _likely_delimiters(self._sample(first))

    def refuse_title(self, first: int, delimiter: str) -> None:
        """A title taken for the header would leave every chunk but the first without the real one."""
        rows = csv.reader(io.StringIO(self._sample(first), newline=""), delimiter=delimiter)
        above = 0
        for row in itertools.islice(rows, 20):
            if any(row[1:]):
                break
            above = rows.line_num
        else:
            return
        if above:
            title = self.line_at(first // self._width)
            raise DataError(
                f"line {title:,} has one field, like a title, and line {title + above:,} has {len(row):,}; "
                f"say how many lines are above the header: csv_chunks(skip_lines={title + above - 1}), "
                f"or skip_lines={title - 1} if line {title:,} is the header"
            )

    def boundaries(self, first: int, size: int, header: bool, delimiter: str | None) -> Iterator[int]:
        """Give the end of the header row, if any, then of each chunk. With no delimiter, quotes are text.

        A boundary is the first byte of a record or the end of the file, so blank lines join the chunk
        before them and a CRLF is never split.
        """
        quotes = _Quotes(delimiter, self) if delimiter else None
        goal = first + (1 if header else size)
        for offset, block in self._blocks(first):
            units, scanned = offset // self._width, 0
            while line := _LINE_START.search(block, max(0, -(-goal // self._width) - units)):
                if quotes:
                    quotes.scan(block, scanned, line.start(), units)
                scanned = line.start()
                if quotes and quotes.opened is not None:
                    closing = block.find(b'"', scanned)
                    goal = (units + (closing + 1 or len(block))) * self._width
                else:
                    yield (units + scanned) * self._width
                    goal = (units + scanned) * self._width + size
            if quotes:
                quotes.scan(block, scanned, len(block), units)
        if quotes and quotes.opened is not None:
            raise quotes.unclosed()
        if (end := self._stream.seek(0, io.SEEK_END)) > first:
            yield end

    def line_at(self, unit: int) -> int:
        """Count the lines up to a code unit. Only errors need that, so the scan does not."""
        line, last = 1, ""
        for offset in range(0, unit * self._width, _BLOCK * self._width):
            text = last + self._read(offset, min(_BLOCK, unit - offset // self._width)).decode("latin-1")
            line += count_line_breaks(text) - count_line_breaks(last)
            last = text[-1:]
        return line

    def _sample(self, offset: int) -> str:
        return self._read(offset, _SAMPLE).decode("latin-1")

    def _blocks(self, offset: int) -> Iterator[tuple[int, bytes]]:
        """Give blocks of whole lines, each with its offset."""
        count = _BLOCK
        while block := self._read(offset, count):
            end = len(block)
            if end == count:
                end = block.rfind(b"\n") + 1
                end = block.rfind(b"\r", end, -1) + 1 or end  # a last CR may be half of a CRLF
            if end:
                yield offset, block[:end]
                offset, count = offset + end * self._width, _BLOCK
            elif count < MAX_LINE:
                count *= 2
            else:
                line = self.line_at(offset // self._width)
                raise DataError(f"line {line:,} is longer than 32 MB, so the file cannot be cut into chunks")

    def _read(self, offset: int, count: int) -> bytes:
        """Read `count` code units. ASCII stays itself, and any other unit becomes a byte above 127."""
        self._stream.seek(offset)
        data = self._stream.read(count * self._width)
        while len(data) < count * self._width and (
            more := self._stream.read(count * self._width - len(data))
        ):
            data += more
        if self._width == 1:
            return data
        count, merged = len(data) // self._width, 0
        for index, is_low in enumerate(self._newline):
            column = data[index : count * self._width : self._width]
            merged |= int.from_bytes(column if is_low else column.translate(_NOT_ZERO))
        return merged.to_bytes(count)


class _Quotes:
    """Follows quotes as the csv module does: one opens a field only at the field's start."""

    def __init__(self, delimiter: str, records: Records) -> None:
        self.opened: int | None = None
        self._delimiter = delimiter
        self._records = records
        edge = re.escape(delimiter.encode()) + rb"\r\n"
        inside = rb'[^"]*+(?:""[^"]*+)*"'
        stray = rb'(?<=[^%s])"' % edge
        field = rb'"%s(?![^%s ])' % (inside, edge)
        field_then_text = rb'"[^"\r\n]*+(?:""[^"\r\n]*+)*"(?!")'
        # The bound keeps the matcher's memory flat.
        self._closed = re.compile(rb'(?:(?:%s|%s|%s)[^"]*+){0,500}' % (stray, field, field_then_text))
        self._closing = re.compile(rb'%s(?!")([^%s ])?' % (inside, edge))

    def scan(self, block: bytes, start: int, end: int, units: int) -> None:
        """Move over whole lines of a block that has `units` code units before it."""
        while (start := block.find(b'"', start, end)) >= 0:
            if self.opened is None:
                after = _end(self._closed, block, start, end)
                if after == start:
                    self.opened, after = units + start, start + 1
            elif closing := self._closing.match(block, start, end):
                # Text right after the closing quote of several lines: that quote opens another field.
                if closing[1]:
                    raise self.unclosed()
                self.opened, after = None, closing.end()
            else:
                return
            start = after

    def unclosed(self) -> DataError:
        return DataError(
            f"the quote that opens a field on line {self._records.line_at(self.opened or 0):,} is never "
            f'closed (with delimiter {self._delimiter!r}); inside quotes, write a quote as "". '
            "If quotes are plain text in this file, use line_chunks"
        )


def _end(pattern: re.Pattern[bytes], block: bytes, start: int, end: int) -> int:
    match = pattern.match(block, start, end)
    return match.end() if match else start


def _likely_delimiters(sample: str) -> list[str]:
    """Give the delimiters under which the most rows have the same number of fields, two or more."""
    scores = {}
    for delimiter in filter(sample.__contains__, _DELIMITERS):
        rows = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter)
        widths = [len(row) for row in itertools.islice(filter(None, rows), 100)]
        usual = widths[0] if widths[0] > 1 else statistics.mode(widths)  # the first row may be a title
        scores[delimiter] = widths.count(usual) / len(widths) if usual > 1 else 0
    best = max(scores.values(), default=0)
    return [each for each, score in scores.items() if score == best] if best else [","]
