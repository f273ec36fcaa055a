"""Instants and durations. Both are whole microseconds; instants count from the Unix epoch."""

import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MIN_TIME = -(2**61)
"""Before every instant."""
MAX_TIME = 2**61
"""After every instant."""
MIN_JUMP = MINUTE
"""A smaller step of the system's clock is a correction, and is followed at once."""
JUMP_SETTLES = HOUR
MAX_JUMP_FOLLOWED = DAY
"""The default `grace`: an id that such a jump expires was past its `wait` anyway."""

_Instants = TypeVar("_Instants", int, Any)
_THURSDAY = 3
"""The day of the epoch, counted from Monday."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1000}
_TERM = r"(\d{1,30}(?:\.\d+)?)\s*(ms|[wdhms])\s*"
DURATION_PATTERN = f"(?:{_TERM})+"


class WallClock:
    """The system's clock, held against the monotonic one. After a jump it goes on counting as if there were none.

    To follow a wrong jump forwards would expire ids for good. One that lasts may be true, as after a paused machine.
    """

    def __init__(self) -> None:
        self.offset = 0
        """How far the system's clock is ahead of this one."""
        self.jumps = 0
        self._jumped = 0
        self.follow_system()

    def follow_system(self) -> None:
        self._origin, self.offset = time.time_ns() // 1000 - time.monotonic_ns() // 1000, 0

    def now(self) -> int:
        elapsed, system = time.monotonic_ns() // 1000, time.time_ns() // 1000
        offset = system - elapsed - self._origin
        if abs(offset - self.offset) > MIN_JUMP:
            self.offset, self._jumped, self.jumps = offset, elapsed, self.jumps + 1
        settled = 0 < offset <= MAX_JUMP_FOLLOWED and elapsed - self._jumped >= JUMP_SETTLES
        if settled or abs(offset) <= MIN_JUMP:
            self._origin, self.offset = system - elapsed, 0
            return system
        return self._origin + elapsed


WALL = WallClock()


@dataclass
class UndoPeriod:
    """The day for which an edit of the configuration destroys nothing, so that a mistake can be taken back."""

    start: int | None = None  # by the wall clock; None until the daemon has run with the edit

    @property
    def end(self) -> int:
        return MAX_TIME if self.start is None else self.start + DAY

    def begin(self, wall: int) -> None:
        """May be called again. An earlier time then replaces one that a wrong clock gave."""
        self.start = wall if self.start is None else min(self.start, wall)

    def describe_end(self) -> str:
        return "for 24 hours" if self.start is None else f"until {iso(floor(self.end, MINUTE))}"


def now() -> int:
    return WALL.now()


def monotonic_us() -> int:
    """Returns the monotonic clock in microseconds. Only the difference between two readings has a meaning."""
    return time.monotonic_ns() // 1000


def floor(instant: int, step: int) -> int:
    return instant // step * step


def ceil(instant: int, step: int) -> int:
    return -floor(-instant, step)


def is_weekend(instant: _Instants) -> _Instants:
    """1 on Saturday and Sunday in UTC, and otherwise 0."""
    return (instant // DAY + _THURSDAY) % 7 // 5


def from_datetime(moment: datetime) -> int:
    """A time with no zone is UTC, whatever the machine's zone."""
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND


def to_datetime(instant: int) -> datetime:
    return _EPOCH + instant * _MICROSECOND


def iso(instant: int) -> str:
    return to_datetime(instant).isoformat().replace("+00:00", "Z")


def parse_duration(text: str) -> int:
    if not re.fullmatch(DURATION_PATTERN, text):
        raise ValueError(f"{text!r} is not a duration; write a number and a unit, such as 30s, 5m, 6h or 7d")
    return sum(round(float(number) * _UNITS[unit]) for number, unit in re.findall(_TERM, text))


def format_duration(duration: int) -> str:
    """Exactly, in the largest unit that divides it."""
    for unit in ("d", "h", "m"):
        if duration and duration % _UNITS[unit] == 0:
            return f"{duration // _UNITS[unit]}{unit}"
    return f"{duration / SECOND:.12g}s"


def about(duration: int) -> str:
    """Roughly, for a sentence."""
    unit = next((unit for unit in ("d", "h", "m") if duration >= 2 * _UNITS[unit]), "s")
    return f"{round(duration / _UNITS[unit])}{unit}"
