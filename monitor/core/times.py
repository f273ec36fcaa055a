"""Defines instants, durations and the daemon's wall clock, and converts times to and from text.

Instants and durations are both whole microseconds. An instant counts from the Unix epoch.
"""

import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
MIN_TIME = -(2**61)
"""A time before every real instant. It also marks a time that is not known yet."""
MAX_TIME = 2**61
"""A time after every real instant."""
MIN_JUMP = MINUTE
"""A step of the system clock up to this size is an ordinary correction, and is followed at once."""
JUMP_SETTLES = HOUR
"""A forward jump that has lasted this long is taken to be right."""
MAX_JUMP_FOLLOWED = DAY
"""A larger jump is never followed. It equals the default `grace`, so a followed jump expires only ids past `wait`."""

_Instants = TypeVar("_Instants", int, Any)
_THURSDAY = 3
"""The weekday of the Unix epoch, with Monday as 0."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1000}
_TERM = r"(\d{1,30}(?:\.\d+)?)\s*(ms|[wdhms])\s*"
DURATION_PATTERN = f"(?:{_TERM})+"


def monotonic_us() -> int:
    """Returns the monotonic clock in microseconds. Only the difference between two readings has a meaning."""
    return time.monotonic_ns() // 1000


class WallClock:
    """The system clock, checked against the monotonic clock. It ignores a jump of the system clock, at least at first.

    Following a wrong jump forwards would expire ids for good. But a jump may be right, as after a virtual machine was
    paused. So a jump of 5 hours ahead is followed after an hour, while a jump back, or of 2 days ahead, never is.

    A daemon has one such clock, and hands it to each of its parts that needs the time.
    """

    def __init__(self) -> None:
        self.offset = 0
        """How far the system clock is ahead of this clock, as of the last reading."""
        self.jumps = 0
        """How many jumps this clock has noticed."""
        self._jumped_at = 0
        self.follow_system()

    def follow_system(self) -> None:
        """Sets this clock to the system clock, however far that has jumped."""
        self._origin, self.offset = time.time_ns() // 1000 - monotonic_us(), 0

    def now(self) -> int:
        elapsed, system = monotonic_us(), time.time_ns() // 1000
        offset = system - elapsed - self._origin
        if abs(offset - self.offset) > MIN_JUMP:
            self.offset, self._jumped_at, self.jumps = offset, elapsed, self.jumps + 1
        settled = 0 < offset <= MAX_JUMP_FOLLOWED and elapsed - self._jumped_at >= JUMP_SETTLES
        if settled or abs(offset) <= MIN_JUMP:
            self._origin, self.offset = system - elapsed, 0
            return system
        return self._origin + elapsed


@dataclass
class UndoPeriod:
    """The 24 hours in which an edit of the configuration destroys nothing, so that a mistake can be undone."""

    start: int | None = None  # by the wall clock; None until the daemon has run with the edit

    @property
    def end(self) -> int:
        return MAX_TIME if self.start is None else self.start + DAY

    def begin(self, wall: int) -> None:
        """Starts the period. A later call with an earlier time moves the start back, as the clock was wrong."""
        self.start = wall if self.start is None else min(self.start, wall)

    def describe_end(self) -> str:
        return "for 24 hours" if self.start is None else f"until {iso(floor(self.end, MINUTE))}"


def now() -> int:
    """Returns the system clock as it is, for a short command. A part of the daemon reads its `WallClock` instead."""
    return time.time_ns() // 1000


def floor(instant: int, step: int) -> int:
    return instant // step * step


def ceil(instant: int, step: int) -> int:
    return -floor(-instant, step)


def is_weekend(instant: _Instants) -> _Instants:
    """Returns 1 for an instant on a Saturday or Sunday in UTC, and otherwise 0. It also takes an array."""
    return (instant // DAY + _THURSDAY) % 7 // 5


def from_datetime(moment: datetime) -> int:
    """Returns a datetime's instant. A datetime with no zone is read as UTC, whatever the machine's zone."""
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND


def to_datetime(instant: int) -> datetime:
    return _EPOCH + instant * _MICROSECOND


def iso(instant: int) -> str:
    return to_datetime(instant).isoformat().replace("+00:00", "Z")


def parse_duration(text: str) -> int:
    """Parses a duration such as `90s` or `1d 12h`. Raises ValueError."""
    if not re.fullmatch(DURATION_PATTERN, text):
        raise ValueError(f"{text!r} is not a duration; write a number and a unit, such as 30s, 5m, 6h or 7d")
    return sum(round(float(number) * _UNITS[unit]) for number, unit in re.findall(_TERM, text))


def format_duration(duration: int) -> str:
    """Formats a duration exactly, in the largest unit that divides it: 36 hours are `36h`, and 48 hours are `2d`."""
    for unit in ("d", "h", "m"):
        if duration and duration % _UNITS[unit] == 0:
            return f"{duration // _UNITS[unit]}{unit}"
    return f"{duration / SECOND:.12g}s"


def about(duration: int) -> str:
    """Formats a duration roughly, for a sentence: 80 minutes are `80m`, and 130 minutes are `2h`."""
    unit = next((unit for unit in ("d", "h", "m") if duration >= 2 * _UNITS[unit]), "s")
    return f"{round(duration / _UNITS[unit])}{unit}"
