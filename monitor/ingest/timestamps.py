"""A time, from any of the ways it is written. None is absent; ValueError says what is wrong."""

# A time is naive here until `instant` gives it the zone that was stated.
# ruff: noqa: DTZ001, DTZ007, DTZ901

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, tzinfo
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from monitor.config.source import EPOCH_UNITS, Time
from monitor.core.arrays import Array, Ints
from monitor.core.times import SECOND, from_datetime
from monitor.ingest.parse import NULL_WORDS, number, short_repr

DAY_OR_MONTH_FIRST = re.compile(r"(\d{1,2})([/-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
_EARLIEST, _LATEST_IN_A_COLUMN, _LATEST = (from_datetime(datetime(year, 1, 1)) for year in (1900, 2200, 9000))
_EPOCH_SIZES = (1e11, SECOND), (1e14, 1000), (1e17, 1)
"""An epoch under each size, and the microseconds in its unit. A larger one is in nanoseconds."""
_EPOCH_TEXT = re.compile(r"(?!\d{8}$)-?\d+(?:\.\d*)?")  # eight digits are a date
_DOTTED = re.compile(r"\d{1,2}\.\d{1,2}\.\d{4}")
_YEAR = re.compile(r"(?<![\d+])(19|2\d)\d\d(?!\d)|[A-Za-z]{3}")
_BEFORE_AN_OFFSET = re.compile(r"(?:GMT|UTC)(?=[+-]\d)| \([\w ]+\)$")
"""dateutil takes GMT+0500 as POSIX does, for the opposite of what its writers mean."""
_LONGEST = 80
_NO_DATE = datetime.min


def reader(time: Time) -> Callable[[Any], int | None]:
    return instant if time == Time() else partial(instant, pattern=time.format, zone=time.tzinfo)


def column(values: list[Any], time: Time) -> Ints | None:
    """What `instant` gives for each, if all are epochs or all are plain ISO 8601, from the years 1900 to 2199."""
    kinds = set(map(type, values))
    if time.format or kinds not in ({str}, {int}, {float}):
        return None
    with suppress(ValueError, OverflowError):
        found = _from_iso(pa.array(values), time.tzinfo) if kinds == {str} else _from_epochs(np.array(values, *kinds))
        if found is not None and found.min() >= _EARLIEST and found.max() < _LATEST_IN_A_COLUMN:
            return found
    return None


def _from_iso(texts: pa.Array, zone: tzinfo) -> Ints | None:
    """Raises ValueError unless all have an offset, or none has."""
    first, last = pc.min_max(texts).as_py().values()
    has_offset = datetime.fromisoformat(first).tzinfo is not None
    # Nanoseconds, which Java writes, overflow outside these years.
    if not ("19" < first <= last < "22" and (has_offset or zone is UTC)):
        return None
    found: Ints = texts.cast(pa.timestamp("ns", "UTC" if has_offset else None)).cast(pa.int64()).to_numpy() // 1000
    return found


def _from_epochs(numbers: Array) -> Ints | None:
    """All must be in one unit."""
    for limit, factor in _EPOCH_SIZES:
        if limit / 1000 <= numbers.min() and numbers.max() < limit:
            scaled: Array = numbers * factor
            return (scaled if scaled.dtype == np.int64 else np.rint(scaled)).astype(np.int64)
    return numbers // 1000 if numbers.dtype == np.int64 and numbers.min() >= _EPOCH_SIZES[-1][0] else None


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
        raise ValueError(f"{short_repr(value)} is not a time")
    elif number(value) is None:
        return None
    elif pattern in EPOCH_UNITS:
        found = int(Decimal(value) * EPOCH_UNITS[pattern] / 1000)
    else:
        factor = next((factor for limit, factor in _EPOCH_SIZES if abs(float(value)) < limit), None)
        found = round(value * factor) if factor else int(value // 1000)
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
        raise ValueError(f"{short_repr(text)} does not fit `time.format`, which is {pattern}")
    if DAY_OR_MONTH_FIRST.match(text):
        raise ValueError(
            f'{short_repr(text)} may have its day or its month first; say which, as in `time: {{format: "%d/%m/%Y"}}`'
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
            f"the zone {name} in {short_repr(text)} can mean several; give `time.format` and `time.zone`"
        ) from None
    except (ValueError, ArithmeticError):
        found = _NO_DATE
    if found.year == _NO_DATE.year or not _YEAR.search(text) or len(text) > _LONGEST:
        raise ValueError(
            f"{short_repr(text)} is not a time like 2026-03-01T12:00:00Z, nor an epoch; `time.format` reads others"
        )
    return found
