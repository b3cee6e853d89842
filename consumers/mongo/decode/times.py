"""Reads the time that a value holds: ISO 8601 text, an ObjectId, a count since 1970."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import bson

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ISO = re.compile(
    r"(?P<day>\d{4}-\d\d-\d\d)"
    r"(?:(?P<clock>[T ]\d\d:\d\d(?::\d\d)?)(?:(?<=:\d\d:\d\d)[.,]\d{1,6}0*)?(?:Z|[+-]\d\d(?::?\d\d)?)?)?",
    re.ASCII,
)
_OBJECT_ID = re.compile("[0-9a-f]{24}")
_UUID_7 = re.compile("[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
_BASE_32 = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_ULID = re.compile(f"[{_BASE_32}]{{26}}")
_YEAR_2010_MS = 1_262_304_000_000
_DAY_MS = 86_400_000


class Time(NamedTuple):
    """The time in a value."""

    milliseconds: int  # since 1970
    lowest: Callable[[int], Any]  # a value of the same form, below or at all that hold the given time


def parse_iso(text: str) -> datetime | None:
    """ISO 8601 text as a time, in UTC unless it names a zone. None for other text, or finer than 1 µs."""
    if not _ISO.fullmatch(text):
        return None
    try:
        moment = datetime.fromisoformat(text)
        moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        moment.astimezone(UTC)  # which must lie in the years 1 to 9999 too
    except (ValueError, OverflowError):
        return None
    return moment


def microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1)


def _seconds(milliseconds: int) -> int:
    return max(milliseconds // 1000, 0)


def _lowest_object_id(milliseconds: int) -> bson.ObjectId:
    return bson.ObjectId(_seconds(milliseconds).to_bytes(4) + bytes(8))


def _lowest_uuid(milliseconds: int) -> str:
    digits = f"{max(milliseconds, 0):012x}"
    return f"{digits[:8]}-{digits[8:]}"


def _lowest_ulid(milliseconds: int) -> str:
    return "".join(_BASE_32[max(milliseconds, 0) >> shift & 31] for shift in range(45, -1, -5))


def _time_in_iso(text: str) -> Time | None:
    if not (moment := parse_iso(text)) or not (parts := _ISO.fullmatch(text)):
        return None
    clock = parts["clock"] or ""

    def lowest(milliseconds: int) -> str:
        try:
            local = (_EPOCH + timedelta(milliseconds=milliseconds)).astimezone(moment.tzinfo)
        except OverflowError:
            return ""
        # Without its fraction and zone, it sorts before all that begins with it.
        return local.isoformat(clock[:1] or "T")[: len(parts["day"] + clock)]

    return Time(microseconds(moment) // 1000, lowest)


def time_in(value: Any) -> Time | None:
    """The time in a date, an ObjectId, a BSON timestamp or ISO 8601 text."""
    if isinstance(value, bson.DatetimeMS):
        return Time(int(value), lambda milliseconds: bson.DatetimeMS(max(milliseconds, -(2**63))))
    if isinstance(value, bson.ObjectId):
        return Time(int.from_bytes(value.binary[:4]) * 1000, _lowest_object_id)
    if isinstance(value, bson.Timestamp):
        return Time(value.time * 1000, lambda milliseconds: bson.Timestamp(_seconds(milliseconds), 0))
    return _time_in_iso(value) if isinstance(value, str) else None


def _count_since_1970(number: int | float, per_second: int) -> Time:
    return Time(int(number * 1000 // per_second), lambda milliseconds: milliseconds * per_second // 1000)


def _readings(value: Any) -> list[Time]:
    """Each time that a number or an id in text could stand for."""
    if isinstance(value, bson.Decimal128):
        value = float(value.to_decimal()) if value.to_decimal().is_finite() else None
    if isinstance(value, int | float) and 0 < value < 2**63:
        return [_count_since_1970(value, 1000**power) for power in range(4)]  # seconds to nanoseconds
    if not isinstance(value, str):
        return []
    if _OBJECT_ID.fullmatch(value):
        return [Time(int(value[:8], 16) * 1000, lambda milliseconds: str(_lowest_object_id(milliseconds)))]
    if _UUID_7.fullmatch(value):
        return [Time(int(value[:8] + value[9:13], 16), _lowest_uuid)]
    if _ULID.fullmatch(value):
        digits = [_BASE_32.index(digit) for digit in reversed(value[:10])]
        return [Time(sum(digit * 32**place for place, digit in enumerate(digits)), _lowest_ulid)]
    return []


def likely_time_in(value: Any, now: int) -> Time | None:
    """The time in a number or an id in text, if it reads as one between 2010 and tomorrow."""
    return next(
        (time for time in _readings(value) if _YEAR_2010_MS <= time.milliseconds <= now + _DAY_MS), None
    )
