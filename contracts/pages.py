"""What the lists share: the size of a page, the cursor to the next one, and the times that they take."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from datetime import UTC, datetime
from typing import TypeVar

from msgspec import msgpack

from tokenbus.contracts import limits
from tokenbus.contracts.errors import UsageError

T = TypeVar("T")
Moment = str | datetime | None
"""A time, which is UTC unless it names a zone."""


def checked_limit(limit: int) -> int:
    if not 1 <= limit <= limits.PAGE_ITEMS:
        raise UsageError(f"limit takes a number from 1 to {limits.PAGE_ITEMS:,}")
    return limit


def cursor_of(place: object) -> str:
    """Make a word of a place in a list. It begins with a letter, so that it cannot pass for an option."""
    return "p" + urlsafe_b64encode(msgpack.encode(place)).decode().rstrip("=")


def read_cursor(cursor: str, kind: type[T]) -> T:
    try:
        return msgpack.decode(urlsafe_b64decode(cursor[1:] + "=="), type=kind)
    except ValueError:
        raise UsageError(f'"{cursor[:100]}" is no page of this list; take it from the page before') from None


def seconds_of(moment: Moment) -> float | None:
    if moment is None:
        return None
    try:
        time = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    except ValueError:
        raise UsageError(f'"{moment!s:.100}" is no time such as 2027-01-31T09:00') from None
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
