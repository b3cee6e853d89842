"""The ticks of a schedule, as seconds since 1970."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from typing import NamedTuple

_INTERVAL = re.compile(r"every\s+([0-9]{1,8})\s*([smhd])", re.IGNORECASE)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_LONGEST_INTERVAL = 366 * 86_400


def zone(name: str) -> tzinfo:
    """Find a time zone by its IANA name, or raise ValueError."""
    if name == "UTC":
        return UTC
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f'there is no time zone "{name}"; name one such as "Europe/Berlin"') from None


class Schedule(NamedTuple):
    """A cron line in a time zone, or an interval, whose ticks are its multiples since 1970."""

    rule: str
    timezone: str

    def check(self) -> None:
        """Raise ValueError, with the cause, unless it has a next tick."""
        from cronsim import CronSimError

        advice = 'write a cron line such as "0 2 * * *", or an interval such as "every 30s" (s, m, h or d)'
        if (interval := self._interval) is not None:
            if not 0 < interval <= _LONGEST_INTERVAL:
                raise ValueError("an interval lasts from a second to 366 days")
        elif len(self.rule.split()) != 5:
            raise ValueError(f'"{self.rule}" is no schedule; {advice}')
        try:
            self.next_after(datetime.now(UTC).timestamp())
        except CronSimError as error:
            raise ValueError(f'"{self.rule}" is no schedule: {str(error).lower()}; {advice}') from None
        except StopIteration:
            raise ValueError(f'"{self.rule}" names no day that will ever come') from None

    def next_after(self, time: float) -> float:
        if interval := self._interval:
            return (time // interval + 1) * interval
        # In the hour that is repeated, the first that cronsim finds may lie in the past.
        return next(tick for tick in self._cron_ticks(time, reverse=False) if tick > time)

    def latest(self, missed: float, now: float) -> float:
        """Give the last tick up to now. `missed` is one of them."""
        if interval := self._interval:
            return max(missed, now // interval * interval)
        return max(missed, next(tick for tick in self._cron_ticks(now + 1, reverse=True) if tick <= now))

    def local(self, tick: float) -> datetime:
        return datetime.fromtimestamp(tick, zone(self.timezone))

    @property
    def _interval(self) -> int | None:
        match = _INTERVAL.fullmatch(self.rule.strip())
        return int(match[1]) * _SECONDS[match[2].lower()] if match else None

    def _cron_ticks(self, start: float, *, reverse: bool) -> Iterator[float]:
        from cronsim import CronSim

        return (tick.timestamp() for tick in CronSim(self.rule, self.local(start), reverse=reverse))
