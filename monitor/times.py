"""Instants and durations. Both are whole microseconds; instants count from the Unix epoch."""

import re
import time
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
DAWN = -(2**61)
"""Before every instant."""
FOREVER = 2**61
"""After every instant."""

_Instants = TypeVar("_Instants", int, Any)
_THURSDAY = 3
"""The day of the epoch, counted from Monday."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1000}
_TERM = r"(\d{1,30}(?:\.\d+)?)\s*(ms|[wdhms])\s*"


def now() -> int:
    return time.time_ns() // 1000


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
    if not re.fullmatch(f"(?:{_TERM})+", text):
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
