"""A time, from any of the ways it is written. None is absent; ValueError says what is wrong."""

# A time is naive here until `instant` gives it the zone that was stated.
# ruff: noqa: DTZ001, DTZ007, DTZ901

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, tzinfo
from decimal import Decimal
from functools import partial
from typing import Any

from dateutil import parser

from monitor.config.source import EPOCH_UNITS, Time
from monitor.events.parse import NULL_WORDS, number, shown
from monitor.times import SECOND, from_datetime

DAY_OR_MONTH_FIRST = re.compile(r"(\d{1,2})([/-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_EARLIEST, _LATEST = (from_datetime(datetime(year, 1, 1, tzinfo=UTC)) for year in (1900, 9000))
_EPOCH_TEXT = re.compile(r"(?!\d{8}$)-?\d+(?:\.\d*)?")  # eight digits are a date
_DOTTED = re.compile(r"\d{1,2}\.\d{1,2}\.\d{4}")
_YEAR = re.compile(r"(?<![\d+])(19|2\d)\d\d(?!\d)|[A-Za-z]{3}")
_BEFORE_AN_OFFSET = re.compile(r"(?:GMT|UTC)(?=[+-]\d)| \([\w ]+\)$")
"""dateutil takes GMT+0500 as POSIX does, for the opposite of what its writers mean."""
_LONGEST = 80
_NO_DATE = datetime.min


def reader(time: Time) -> Callable[[Any], int | None]:
    return instant if time == Time() else partial(instant, pattern=time.format, zone=time.tzinfo)


def instant(value: Any, pattern: str | None = None, zone: tzinfo = UTC) -> int | None:
    if isinstance(value, str):
        value = _from_text(value.strip(), pattern)
    elif pattern and pattern not in EPOCH_UNITS and type(value) is int:
        value = _from_text(str(value), pattern)
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        found = from_datetime(moment if moment.tzinfo else moment.replace(tzinfo=zone))
    elif value is None:
        return None
    elif isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise ValueError(f"{shown(value)} is not a time")
    elif number(value) is None:
        return None
    elif pattern in EPOCH_UNITS:
        found = int(Decimal(value) * EPOCH_UNITS[pattern] / 1000)
    else:
        size = abs(float(value))
        found = (
            int(value // 1000)
            if size >= 1e17
            else round(value * (SECOND if size < 1e11 else 1000 if size < 1e14 else 1))
        )
    if not _EARLIEST <= found < _LATEST:
        unit = f", if it is in {pattern} as `time.format` says" * (pattern in EPOCH_UNITS)
        raise ValueError(f"{value} is not between the years 1900 and 9000{unit}")
    return found


def _from_text(text: str, pattern: str | None) -> datetime | Decimal | None:
    """ISO 8601 is always read, so that a stated format for one file does not shut out plain events."""
    if pattern and pattern not in EPOCH_UNITS:
        try:
            return datetime.strptime(text, pattern)
        except ValueError:
            pass
    elif _EPOCH_TEXT.fullmatch(text):
        return Decimal(text)
    try:
        return datetime.fromisoformat(text.removesuffix(" UTC"))
    except ValueError:
        if text.lower() in NULL_WORDS:
            return None
    if pattern:
        raise ValueError(f"{shown(text)} does not fit `time.format`, which is {pattern}")
    if DAY_OR_MONTH_FIRST.match(text):
        raise ValueError(
            f'{shown(text)} may have its day or its month first; say which, as in `time: {{format: "%d/%m/%Y"}}`'
        )
    return _spelt_out(text)


def _spelt_out(text: str) -> datetime:
    def offset(name: str | None, seconds: int | None) -> int | None:
        if name and seconds is None:
            raise LookupError(name)
        return seconds

    read = partial(
        parser.parse, _BEFORE_AN_OFFSET.sub("", text[:_LONGEST]), dayfirst=bool(_DOTTED.match(text)), tzinfos=offset
    )
    try:
        found = read(default=_NO_DATE)
        if found.day == _NO_DATE.day and read(default=_NO_DATE.replace(day=2)) != found:
            found = _NO_DATE
    except LookupError as name:
        raise ValueError(
            f"the zone {name} in {shown(text)} can mean several; give `time.format` and `time.zone`"
        ) from None
    except (ValueError, ArithmeticError):
        found = _NO_DATE
    if found.year == _NO_DATE.year or not _YEAR.search(text) or len(text) > _LONGEST:
        raise ValueError(
            f"{shown(text)} is not a time like 2026-03-01T12:00:00Z, nor an epoch; `time.format` reads others"
        )
    return found
