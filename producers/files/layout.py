"""What the top of a CSV file shows: where its first row is, its delimiter, and a title above its header."""

import io
import itertools
import re
import statistics
from typing import NamedTuple

from msgspec.structs import replace

from tokenbus.contracts.errors import DataError
from tokenbus.contracts.fanout import Dialect
from tokenbus.producers.files.dialect import is_blank, reader
from tokenbus.producers.files.units import CodeUnits

_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(rb'("?)sep=([^\r\n"\x80-\xff])\1\2*(?:[\r\n]|\Z)', re.IGNORECASE)
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,:/-]*\s*")
_SAMPLE_ROWS, _MOST_TITLES = 100, 20
JSON_OBJECT = re.compile(r'\s*\{\s*["}]')
_NOT_CSV = {
    JSON_OBJECT: "JSON, not CSV; cut JSON Lines with line_chunks, and give job.rows no CSV settings",
    re.compile(r'\s*\[(?:[\s\[]*(?:"|\{\s*["}])|\s*\]\s*\Z)'): (
        "a JSON array, not CSV or JSON Lines of objects; read it with job.parse or job.open_text"
    ),
    re.compile(r"\s*<(?:\?xml\s|!doctype\s|html[\s>])", re.IGNORECASE): (
        "XML or HTML, not CSV; save it as CSV, or read it with job.open_text"
    ),
}


class Layout(NamedTuple):
    first: int
    """The offset of the first row."""
    dialects: list[Dialect]
    """The given dialect, with each of the delimiters that fit the file best."""


def find_layout(units: CodeUnits, dialect: Dialect, skip_lines: int | None, has_header: bool) -> Layout:
    """Pass over skipped and blank lines and a `sep=` line. Without `skip_lines`, a title is refused."""
    first, to_skip = units.bom, skip_lines or 0
    blank = _blank_lines(dialect, has_header)
    for _, block in units.blocks(range(first, units.size)):
        skipped = block.splitlines(keepends=True)[:to_skip] if to_skip else []
        to_skip -= len(skipped)
        above = end_of(blank, block, sum(map(len, skipped)), len(block))
        if named := _SEP_LINE.match(block, above):
            dialect = replace(dialect, delimiter=dialect.delimiter or named[2].decode())
            above = end_of(blank, block, named.end(), len(block))
        first += above * units.width
        if above < len(block):
            break
    if has_header:
        refuse_other_format(units.sample(first))
    dialects = likely_dialects(units, first, dialect)
    if has_header and skip_lines is None:
        for each in dialects:
            _refuse_title(units, first, each)
    return Layout(first, dialects)


def refuse_other_format(start: str) -> None:
    """Raise if a text is JSON, XML or HTML. On one line, it would pass for a header with no rows."""
    for pattern, what in _NOT_CSV.items():
        if pattern.match(start):
            raise DataError(f"the payload is {what}")


def likely_dialects(units: CodeUnits, first: int, dialect: Dialect) -> list[Dialect]:
    """Fill in the delimiters under which the most rows have the same number of fields, two or more."""
    if dialect.delimiter:
        return [dialect]
    sample, scores = units.sample(first), {}
    for delimiter in _DELIMITERS:
        if delimiter in sample and delimiter not in (dialect.quote, dialect.escapechar):
            rows = _first_rows(sample, replace(dialect, delimiter=delimiter))
            widths = [len(row) for _, row in rows] or [0]
            usual = widths[0], statistics.mode(widths)  # the first row may be a title
            scores[delimiter] = max(widths.count(each) if each > 1 else 0 for each in usual) / len(widths)
    best = max(scores.values(), default=0)
    found = [each for each, score in scores.items() if score == best] if best else [","]
    return [replace(dialect, delimiter=each) for each in found]


def doubtful_delimiter(dialects: list[Dialect], why: str, function: str) -> DataError:
    return DataError(
        f"the CSV file's delimiter could be {' or '.join(repr(each.delimiter) for each in dialects)}, "
        f"and {why} with each; name it, as in {function}(delimiter={dialects[-1].delimiter!r})"
    )


def end_of(pattern: re.Pattern[bytes], block: bytes, start: int, end: int) -> int:
    """Give the position after what a pattern matches at `start`."""
    match = pattern.match(block, start, end)
    return match.end() if match else start


def _blank_lines(dialect: Dialect, has_header: bool) -> re.Pattern[bytes]:
    """Match empty lines, and above a header also the rows of empty cells that a spreadsheet writes."""
    if not has_header:
        return re.compile(rb"(?: *+[\r\n]++)*+")
    delimiters = re.escape((dialect.delimiter or _DELIMITERS).encode())
    return re.compile(rb'(?:(?:[ \t%s]++|""(?!"))*+[\r\n]++)*+' % delimiters)


def _first_rows(sample: str, dialect: Dialect) -> list[tuple[int, list[str]]]:
    """Give the first rows that are not blank, each with the number of lines above it."""
    rows, found, above = reader(io.StringIO(sample, newline=""), dialect), [], 0
    for row in itertools.islice(rows, 10 * _SAMPLE_ROWS):
        if not is_blank(row):
            found.append((above, row))
        if len(found) == _SAMPLE_ROWS:
            break
        above = rows.line_num
    return found


def _refuse_title(units: CodeUnits, first: int, dialect: Dialect) -> None:
    """Raise if the first row is a title, which would leave every chunk but one without the real header."""
    found = _first_rows(units.sample(first), dialect)
    rows = [row for _, row in found]
    if index := _header_index(rows):
        title, above = units.line_at(first), found[index][0]
        count = len(_filled(rows[0]))
        fields = "one field" if count == 1 else f"{count:,} fields"
        raise DataError(
            f"line {title:,} has {fields}, like a title, and line "
            f"{title + above:,} has {len(rows[index]):,}; say how many lines are above the header, in "
            f"csv_chunks or job.rows: skip_lines={title + above - 1}, "
            f"or skip_lines={title - 1} if line {title:,} is the header"
        )


def _header_index(rows: list[list[str]]) -> int:
    """Find the row that looks like the header of those below it; 0 if no later one does."""
    if len(rows) < 2:
        return 0
    width = max(statistics.multimode(map(len, rows[len(rows) // 2 :])))
    last_used = max(
        place for row in rows if len(row) == width for place, cell in enumerate(row) if cell.strip()
    )
    names = next((index for index, row in enumerate(rows) if _has_names(row, width)), 0)
    has_numbers_below = any(_NUMBER.fullmatch(cell) for each in rows[names + 1 :][:3] for cell in each)
    for index, row in enumerate(rows[:_MOST_TITLES]):
        is_narrow = len(row) <= last_used or (last_used > 0 and is_blank(row[1:]))
        is_padded = not row[-1].strip() or len(_filled(row)) <= min(width - 2, width / 2)
        is_wide = len(row) > width and sum(len(each) > width for each in rows) == 1
        if not (is_narrow or ((is_padded or is_wide) and index < names and has_numbers_below)):
            return index
    return 0


def _has_names(row: list[str], width: int) -> bool:
    return len(row) == len(_filled(row)) == width and not any(map(_NUMBER.fullmatch, row))


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell.strip()]
