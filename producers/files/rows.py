"""Read a CSV or JSON Lines file, or one chunk of it, as dicts or models."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, TextIO

from msgspec import DecodeError, json
from msgspec.structs import asdict, replace

from tokenbus.contracts import limits
from tokenbus.contracts.errors import DataError, UsageError
from tokenbus.contracts.fanout import Dialect
from tokenbus.producers.files.chunks import spans_of
from tokenbus.producers.files.dialect import checked, is_blank, reader
from tokenbus.producers.files.layout import (
    JSON_OBJECT,
    doubtful_delimiter,
    find_layout,
    likely_dialects,
    refuse_other_format,
)
from tokenbus.producers.files.models import ModelReader, RowError
from tokenbus.producers.files.quoting import QuotingCheck
from tokenbus.producers.files.recode import Decoder, count_line_breaks
from tokenbus.producers.files.records import boundaries
from tokenbus.producers.files.streams import joined
from tokenbus.producers.files.units import CodeUnits, line_too_long

# A program that takes a BOM for text saves it as part of the first name.
_INVISIBLE = str.maketrans("", "", "\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}")
_decode_object = json.Decoder(dict[str, Any]).decode


@dataclass(frozen=True)
class RowOptions:
    """The arguments of `job.rows`."""

    model: ModelReader | None
    dialect: Dialect
    skip_lines: int | None
    fieldnames: Sequence[str] | None


class Table:
    """The rows of a seekable file that is no archive. `token` selects a chunk, which `cut_by` has cut."""

    def __init__(
        self, stream: BinaryIO, encoding: str, options: RowOptions, token: object, cut_by: Dialect | None
    ) -> None:
        self._stream, self._encoding, self._options, self._cut_by = stream, encoding, options, cut_by
        self._units = units = CodeUnits(stream, encoding)
        self._is_chunk = token is not None
        self._header, self._rows = range(units.bom, units.bom), range(units.bom, units.size)
        if token is not None:
            _, header, self._rows = spans_of(token, units.size)
            self._header = range(max(header.start, units.bom), header.stop)

    def rows(self) -> Iterator[Any]:
        options = self._options
        if options.dialect == Dialect() and options.skip_lines is None and options.fieldnames is None:
            start = self._units.sample(self._header.start)
            if JSON_OBJECT.match(start):
                return self._json_rows()
            refuse_other_format(start)
        dialect = self._chunk_dialect() if self._is_chunk else self._find_header()
        names = self._names(dialect)
        self._check_quoting(dialect, len(names))
        return self._csv_rows(dialect, names)

    def _find_header(self) -> Dialect:
        """Part a whole file into its header and its rows, and give its dialect."""
        units, options = self._units, self._options
        has_header = options.fieldnames is None
        first, dialects = find_layout(units, options.dialect, options.skip_lines, has_header)
        dialect, start = _only(dialects), first
        if has_header:
            span = range(first, units.size)
            start = next(boundaries(units, span, units.size, True, dialect), first)
        self._header, self._rows = range(first, start), range(start, units.size)
        return dialect

    def _chunk_dialect(self) -> Dialect:
        """Give the dialect that the chunk was cut by, with the handler's own settings over it."""
        options = self._options
        if self._header and options.fieldnames is not None:
            raise UsageError("fieldnames is for a file with no header; cut it with csv_chunks(header=False)")
        if not self._header and options.fieldnames is None:
            raise DataError(
                "this chunk has no header; cut the file with csv_chunks(), "
                "or name its columns with job.rows(fieldnames=[…])"
            )
        if options.skip_lines and self._header.start == self._units.bom:
            raise UsageError("this job has a chunk, so pass skip_lines to csv_chunks")
        given = {name: value for name, value in asdict(options.dialect).items() if value is not None}
        dialect = checked(replace(self._cut_by or Dialect(), **given))
        return _only(likely_dialects(self._units, self._header.start, dialect))

    def _names(self, dialect: Dialect) -> list[str]:
        if self._options.fieldnames is not None:
            names = list(self._options.fieldnames)
        else:
            with self._text(self._header) as text:
                names = [name.translate(_INVISIBLE).strip() for name in next(reader(text, dialect), [])]
        if any("\0" in name for name in names):
            raise DataError("the header has NUL bytes, so the payload is not CSV, or has another encoding")
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise DataError(f"the header has the name {name!r:.100} {count} times; rename a column")
        return names

    def _check_quoting(self, dialect: Dialect, width: int) -> None:
        """Refuse a quote that is never closed, or quotes that a missing setting would explain."""
        # A chunk's header is not next to its rows, and has been checked by the cut.
        start = self._rows.start if self._is_chunk else self._header.start
        span = range(start, self._rows.stop)
        with QuotingCheck(self._units, span, dialect, bool(self._header), width).watching():
            for _ in boundaries(self._units, span, self._units.size, False, dialect):
                pass

    def _csv_rows(self, dialect: Dialect, names: list[str]) -> Iterator[Any]:
        model, width = self._options.model, len(names)
        try:
            convert = model.for_columns(names) if model else None
        except RowError as error:
            raise DataError(f"the header: {error}") from None
        unnamed = [place for place, name in enumerate(names) if not name]
        with self._text(self._rows) as text:
            records, row = reader(text, dialect), list[str]()
            try:
                for row in records:
                    if not (len(row) == width and row[0].strip()):
                        if is_blank(row):
                            continue
                        if len(row) != width:
                            raise _wrong_width(row, width)
                    if convert:
                        yield convert(row)
                    elif unnamed:
                        yield _without_unnamed(names, row, unnamed)
                    else:
                        yield dict(zip(names, row))  # noqa: B905  (the lengths are equal, and a keyword costs time)
            except csv.Error as error:
                raise DataError(f"line {self._line(records.line_num):,}: {error}") from None
            except RowError as error:
                first_line = records.line_num - sum(map(count_line_breaks, row))
                raise DataError(f"line {self._line(first_line):,}: {error}") from None

    def _json_rows(self) -> Iterator[Any]:
        if self._header:  # release 0.1.0 let csv_chunks cut JSON Lines
            raise DataError("the payload is JSON Lines, which has no header; cut it with line_chunks")
        convert = self._options.model.from_json if self._options.model else _decode_object
        with self._text(self._rows) as text:
            for number, line in enumerate(iter(partial(text.readline, limits.RECORD_BYTES + 1), ""), 1):
                if len(line) > limits.RECORD_BYTES:
                    raise line_too_long(self._line(number))
                try:
                    if not line.isspace():
                        yield convert(line)
                except (DecodeError, RecursionError) as error:
                    cause = f"JSON Lines has one object on each line: {error}"
                    raise DataError(f"line {self._line(number):,}: {cause}") from None
                except RowError as error:
                    raise DataError(f"line {self._line(number):,}: {error}") from None

    def _line(self, number: int) -> int:
        """Turn the number of a line among the rows into that in the whole file."""
        return self._units.line_at(self._rows.start) + number - 1

    @contextmanager
    def _text(self, span: range) -> Iterator[TextIO]:
        try:
            with io.TextIOWrapper(
                joined(self._stream, [span], closes=False), self._units.codec, newline=""
            ) as text:
                yield text
        except UnicodeDecodeError:
            self._stream.seek(0)
            for _ in Decoder(self._stream, self._encoding):  # raises the error with its place in the file
                pass
            raise


def _only(dialects: list[Dialect]) -> Dialect:
    if len(dialects) > 1:
        raise doubtful_delimiter(dialects, "its rows read differently", "job.rows")
    return dialects[0]


def _wrong_width(row: list[str], width: int) -> RowError:
    fields = "1 field" if len(row) == 1 else f"{len(row):,} fields"
    return RowError(
        f"the record has {fields}, and the header has {width:,}: {row!r:.200}; fix it, "
        "or pass the file's delimiter, or skip_lines if a title is above the header"
    )


def _without_unnamed(names: list[str], row: list[str], unnamed: list[int]) -> dict[str, str]:
    """Leave out the empty cells of columns with no name, which spreadsheets add. One may have a value."""
    record = dict(zip(names, row, strict=True))
    filled = [place for place in unnamed if row[place].strip()]
    if not filled:
        del record[""]
    elif len(unnamed) > 1:
        raise RowError(f"column {filled[0] + 1:,} has a value, and no name in the header")
    return record
