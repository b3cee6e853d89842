"""Refuse a CSV file that is not RFC 4180 where a setting that was left out would read it in another way."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokenbus.contracts import limits
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.fanout import Dialect
from tokenbus.producers.files.layout import end_of
from tokenbus.producers.files.records import Record, parse_records
from tokenbus.producers.files.units import CodeUnits


class _Alternative(NamedTuple):
    """A setting's other value, with the signs that a block may need it: a quick one, and an exact one."""

    name: str
    value: Any
    usual: Any
    hint: bytes
    sign: bytes


def _alternatives(dialect: Dialect) -> list[_Alternative]:
    quote, delimiter = dialect.quote.encode(), str(dialect.delimiter).encode()
    edge = re.escape(delimiter) + rb"\r\n"
    found = [
        _Alternative("escapechar", "\\", "", b"\\", rb"\\[%s%s]" % (re.escape(quote), edge)),
        _Alternative("quotechar", "'", '"', b"'", rb"'(?<![^%s ]')" % edge),
    ]
    if quote and delimiter != b" ":
        sign = rb"(?:\A|[%s]) ++%s" % (edge, re.escape(quote))
        found.insert(1, _Alternative("skipinitialspace", True, False, b" " + quote, sign))
    taken = dialect.delimiter, dialect.quote, dialect.escapechar
    return [each for each in found if getattr(dialect, each.name) is None and each.value not in taken]


class QuotingCheck:
    """Checks the records in a range of a file.

    With `width` they are a table's rows, and a setting also counts if it would only change their values.
    """

    def __init__(
        self, units: CodeUnits, span: range, dialect: Dialect, has_header: bool, width: int = 0
    ) -> None:
        self._units, self._span, self._dialect = units, span, dialect
        self._has_header, self._width = has_header, width
        self._compares_values = width > 0
        self._unseen = _alternatives(dialect)
        self._seen: list[_Alternative] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Look at what the body reads, which is all of the range, so that most files are read only once."""
        self._units.watcher = self._notice
        try:
            yield
        except DataError:
            self._compares_values = True  # a missing setting may explain the error
            self._refuse_if_doubtful()
            raise
        self._refuse_if_doubtful()

    def _notice(self, block: bytes) -> None:
        for each in [each for each in self._unseen if each.hint in block and re.search(each.sign, block)]:
            self._unseen.remove(each)
            self._seen.append(each)

    def _refuse_if_doubtful(self) -> None:
        self._units.watcher = None
        if not self._seen or self._is_regular():
            return
        for count in range(1, len(self._seen) + 1):
            for changes in itertools.combinations(self._seen, count):
                other = replace(self._dialect, **{each.name: each.value for each in changes})
                if record := self._first_difference(other):
                    raise self._doubtful(record, changes) from None

    def _is_regular(self) -> bool:
        """Tell whether every record keeps to the dialect, and has as many fields as the first."""
        first = next(parse_records(self._units, self._span, self._dialect), None)
        width = self._width or (len(first.fields) if first else 1)
        delimiter = re.escape(str(self._dialect.delimiter))
        row = _record_pattern(self._dialect, f"{{{width - 1}}}")
        rows = re.compile(rf"(?:(?:{row}|[ \t{delimiter}]*+)[\r\n]++)*+".encode(), re.DOTALL)
        rest = b""
        for _, block in self._units.blocks(self._span):
            rest += block
            rest = rest[end_of(rows, rest, 0, len(rest)) :]
            if len(rest) > limits.RECORD_BYTES:
                return False
        return rows.fullmatch(rest + b"\n") is not None

    def _first_difference(self, other: Dialect) -> Record | None:
        """Find the first record that another dialect reads differently, and without a fault."""
        ours, theirs = (
            re.compile(_record_pattern(each, "*+") + r"[\r\n]*+", re.DOTALL)
            for each in (self._dialect, other)
        )
        our_records = parse_records(self._units, self._span, self._dialect)
        width = self._width
        for our, their in zip(our_records, parse_records(self._units, self._span, other), strict=False):
            if self._has_header:
                width = width or len(their.fields)
            is_cut_differently = our.lines != their.lines or our.is_closed != their.is_closed
            is_faulty = self._compares_values and our.fields != their.fields and not _fits(our, ours, width)
            if (is_cut_differently or is_faulty) and _fits(their, theirs, width):
                return our
            if is_cut_differently:
                break
        return None

    def _doubtful(self, record: Record, changes: tuple[_Alternative, ...]) -> DataError:
        other = ", ".join(f"{each.name}={each.value!r}" for each in changes)
        usual = ", ".join(f"{each.name}={each.usual!r}" for each in changes)
        return DataError(
            f"the file is not standard CSV, and line {self._units.line_at(record.offset):,} reads "
            f"differently with {other}; pass that to csv_chunks or job.rows, or else {usual}"
        )


def _fits(record: Record, pattern: re.Pattern[str], width: int) -> bool:
    return (
        record.is_closed
        and width in (0, len(record.fields))
        and bool(pattern.fullmatch("".join(record.lines)))
    )


def _record_pattern(dialect: Dialect, repeat: str) -> str:
    """Match a record with no stray quote. `repeat` says how many fields follow its first."""
    delimiter, quote = re.escape(str(dialect.delimiter)), re.escape(dialect.quote)
    escape = re.escape(dialect.escapechar or "")
    escaped = f"|{escape}." if escape else ""
    field = rf"(?:[^{delimiter}{quote}{escape}\r\n]++{escaped})*+"
    if quote:
        doubled = "" if dialect.doublequote is False else f"|{quote}{quote}"
        spaces = " *+" if dialect.skipinitialspace else ""
        field = f"(?:{spaces}{quote}(?:[^{quote}{escape}]++{doubled}{escaped})*+{quote}|{field})"
    return f"{field}(?:{delimiter}{field}){repeat}"
