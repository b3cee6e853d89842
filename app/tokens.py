"""Token lists for a fan-out: ranges of numbers or dates, chunks of a file, and members of an archive.

A range is `{"start": …, "end": …}`. It includes its start and excludes its end, which is the next
range's start: select with `start <= x < end`, and no value falls between two ranges.
"""

import calendar
import operator
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta

from pydantic import ByteSize, TypeAdapter, ValidationError

from tokenbus.contracts.errors import UsageError
from tokenbus.contracts.fanout import Dialect
from tokenbus.producers.files.chunks import Chunks
from tokenbus.producers.files.dialect import checked, checked_skip_lines
from tokenbus.producers.files.members import Members

__all__ = ["Chunks", "Members", "csv_chunks", "date_ranges", "line_chunks", "members", "number_ranges"]


def number_ranges(first: int, last: int, size: int) -> Iterator[dict[str, int]]:
    """Cover `first` to `last`, both included, with ranges of `size` numbers.

    >>> list(number_ranges(1, 1500, 1000))
    [{'start': 1, 'end': 1001}, {'start': 1001, 'end': 1501}]
    """
    first, end, size = _whole("first", first), _whole("last", last) + 1, _positive("size", size)
    return ({"start": start, "end": min(start + size, end)} for start in range(first, end, size))


def date_ranges(
    first: date | str, last: date | str, *, days: int = 0, weeks: int = 0, months: int = 0, years: int = 0
) -> Iterator[dict[str, str]]:
    """Cover the days from `first` to `last`, both included, in steps of one unit (by default, a day).

    A datetime stands for its whole day, in UTC if it has a zone.

    >>> list(date_ranges("2026-01-01", "2026-02-10", months=1))
    [{'start': '2026-01-01', 'end': '2026-02-01'}, {'start': '2026-02-01', 'end': '2026-02-11'}]
    """
    steps = {"days": days, "weeks": weeks, "months": months, "years": years}
    step = {unit: _positive(unit, count) for unit, count in steps.items() if count != 0} or {"days": 1}
    if len(step) > 1:
        raise UsageError("date_ranges takes only one of days, weeks, months and years")
    start, final = _day("first", first), _day("last", last)
    if final == date.max:
        raise UsageError(f"last must be before {date.max}")
    days, weeks, months, years = (step.get(unit, 0) for unit in steps)
    return _date_ranges(start, final + timedelta(1), days + 7 * weeks, months + 12 * years)


def line_chunks(size: int | str = "8MB") -> Chunks:
    """Cut the follow-up's payload between lines, into chunks of about `size` bytes.

    In the follow-up job, `job.rows()`, `job.open()` and `job.open_text()` read that job's chunk only.
    """
    return Chunks(_bytes(size))


def csv_chunks(
    size: int | str = "8MB",
    header: bool = True,
    *,
    delimiter: str | None = None,
    skip_lines: int | None = None,
    quotechar: str | None = None,
    escapechar: str | None = None,
    doublequote: bool | None = None,
    skipinitialspace: bool | None = None,
) -> Chunks:
    """Cut the follow-up's payload between CSV records, into chunks of about `size` bytes.

    In the follow-up job, `job.rows()` reads that job's chunk; `job.open()` and `job.open_text()` read the
    header row and the chunk. `delimiter` is needed only where the first rows do not show a comma, semicolon,
    tab or bar to be it. `skip_lines` leaves out that many lines at the top, such as a title. The other
    settings are those of the csv module, and "" stands for no such character.
    """
    dialect = checked(Dialect(delimiter, quotechar, escapechar, doublequote, skipinitialspace))
    return Chunks(_bytes(size), dialect, header, checked_skip_lines(skip_lines))


def members(pattern: str = "*") -> Members:
    """Make one call for each file in a zip or tar whose base name matches, in either case, in name order.

    That file is the call's payload, and `job.filename` its name.
    """
    if not isinstance(pattern, str) or not pattern or "/" in pattern:
        raise UsageError(f'members takes a pattern for base names, such as "*.csv", not {pattern!r}')
    return Members(pattern)


def _date_ranges(first: date, end: date, days: int, months: int) -> Iterator[dict[str, str]]:
    start, count = first, 0
    while start < end:
        count += 1
        # Each step counts from the first day, so that 31 January leads to 28 February, then 31 March.
        year, month = divmod(first.year * 12 + first.month - 1 + count * months, 12)
        if year > end.year or count * days > (end - first).days:
            stop = end
        else:
            day = min(first.day, calendar.monthrange(year, month + 1)[1])
            stop = min(end, date(year, month + 1, day) + timedelta(count * days))
        yield {"start": start.isoformat(), "end": stop.isoformat()}
        start = stop


def _day(name: str, value: date | str) -> date:
    if not isinstance(value, date):
        try:
            value = datetime.fromisoformat(value)
        except (TypeError, ValueError):
            raise UsageError(f'{name} must be a date, such as "2026-01-31", not {value!r}') from None
    if isinstance(value, datetime):
        return (value.astimezone(UTC) if value.tzinfo else value).date()
    return value


def _whole(name: str, value: int) -> int:
    try:
        return int(value) if isinstance(value, str) else operator.index(value)  # a --var is text
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be a whole number, not {value!r}") from None


def _positive(name: str, value: int) -> int:
    if (number := _whole(name, value)) < 1:
        raise UsageError(f"{name} must be at least 1, not {value!r}")
    return number


def _bytes(size: int | str) -> int:
    try:
        return _positive("size", int(TypeAdapter(ByteSize).validate_python(size)))
    except ValidationError:
        raise UsageError(f'size must be a number of bytes, or text such as "8MB", not {size!r}') from None
