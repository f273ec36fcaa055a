"""Parses the timestamps of events into microseconds since the Unix epoch.

Arrow and numpy convert a whole column of ISO 8601 texts or epoch numbers at once. Any other column is parsed value by
value, with `strptime`, `fromisoformat` or dateutil. The code around those libraries refuses what they would guess at,
such as the order of day and month in 03/04/2026, or the offset of the zone CST.
"""

# A datetime is naive here until `parse_timestamp` gives it the configured zone.
# ruff: noqa: DTZ001, DTZ007, DTZ901

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, tzinfo
from decimal import Decimal
from functools import partial
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from monitor.config.source import EPOCH_UNITS, Time
from monitor.core.arrays import Array, Ints
from monitor.core.times import SECOND, from_datetime
from monitor.ingest.batch import NO_TIME
from monitor.ingest.parse import NULL_WORDS, number, short_repr
from monitor.ingest.usual import of_usual_type

DAY_OR_MONTH_FIRST = re.compile(r"(\d{1,2})([/-])(\d{1,2})\2(\d{4}|\d{2})(?!\d)")
"""Matches a date such as 03/04/2026 or 3-4-26. The groups are the first part, the separator, the second, the year."""

_MIN_TIMESTAMP, _MAX_COLUMN_TIMESTAMP, _MAX_TIMESTAMP = (from_datetime(datetime(y, 1, 1)) for y in (1900, 2200, 9000))
_EPOCH_UNITS_BY_SIZE = (1e11, SECOND), (1e14, 1000), (1e17, 1)
"""Pairs of a limit and the microseconds in a unit, for inferring an epoch number's unit from its size.

A number under 1e11 is in seconds, under 1e14 in milliseconds, under 1e17 in microseconds, and otherwise in nanoseconds.
"""
_EPOCH_TEXT = re.compile(r"(?!\d{8}$)-?\d+(?:\.\d*)?")  # eight digits are a date, such as 20260301
_DOTTED_DATE = re.compile(r"\d{1,2}\.\d{1,2}\.\d{4}")  # always has the day first
_YEAR_OR_MONTH_NAME = re.compile(r"(?<![\d+])(19|2\d)\d\d(?!\d)|[A-Za-z]{3}")
"""A free-form date must have one of these. Otherwise dateutil would read a date into text such as 1.2.10."""
_ZONE_NAME_BESIDE_OFFSET = re.compile(r"(?:GMT|UTC)(?=[+-]\d)| \([\w ]+\)$")
"""Removed before parsing, because dateutil reads GMT+0500 as POSIX does: five hours behind UTC instead of ahead."""
_NANOSECONDS = re.compile(r"\.\d{7}")
_MAX_TEXT_LENGTH = 80
_PIECE_SIZE = 128
_NO_DATE = datetime.min


class OutOfRange(ValueError):
    """A timestamp lies outside the years 1900 to 9000, as when an epoch number is read in the wrong unit."""


def timestamp_parser(time: Time) -> Callable[[Any], int | None]:
    """Return a parser of single timestamps that applies a model's `time` settings."""
    return parse_timestamp if time == Time() else partial(parse_timestamp, pattern=time.format, zone=time.tzinfo)


def parse_usual_times(values: list[Any], time: Time) -> tuple[Ints, list[int]]:
    """Parse as much of a column as `parse_column` can, with NO_TIME for None. Returns the rows that are left, too.

    The caller parses the remaining rows one by one. They are the values of an unusual type, and each piece of up to
    128 rows that has any other unusual value.
    """
    if (times := parse_column(values, time)) is not None:
        return times, []
    times, (_, usual, odd_rows) = np.full(len(values), NO_TIME), of_usual_type(values)
    if NoneType in map(type, usual):
        rows = [row for row, value in enumerate(usual) if value is not None]
        if rows:
            times[rows], left = parse_usual_times([usual[row] for row in rows], time)
            odd_rows += [rows[at] for at in left]
        return times, odd_rows
    if len(values) <= _PIECE_SIZE:
        return times, list(range(len(values)))
    size = max(len(values) // 8 + 1, _PIECE_SIZE)
    for start in range(0, len(values), size):
        times[start : start + size], left = parse_usual_times(values[start : start + size], time)
        odd_rows += [start + at for at in left]
    return times, odd_rows


def parse_column(values: list[Any], time: Time) -> Ints | None:
    """Parse a whole column at once, with the same result as `parse_timestamp` gives for each value.

    Returns None unless the values are all epoch numbers or all plain ISO 8601, and all in the years 1900 to 2199. The
    caller then parses them one by one.
    """
    types = set(map(type, values))
    is_in_unit = time.format in EPOCH_UNITS and types == {int}
    if (time.format and not is_in_unit) or types not in ({str}, {int}, {float}):
        return None
    with suppress(ValueError, OverflowError):
        if types == {str}:
            times = _iso_column(values, time.tzinfo)
        elif time.format:
            times = _column_in_unit(np.array(values, np.int64), EPOCH_UNITS[time.format])
        else:
            times = _epoch_column(np.array(values, *types))
        if times is not None and times.min() >= _MIN_TIMESTAMP and times.max() < _MAX_COLUMN_TIMESTAMP:
            return times
    return None


def _iso_column(values: list[str], zone: tzinfo) -> Ints | None:
    """Convert ISO 8601 texts with Arrow. Raises ValueError if some have a UTC offset and others do not."""
    has_offset = datetime.fromisoformat(values[0]).tzinfo is not None
    if not has_offset and zone is not UTC:
        return None
    texts, utc = pa.array(values, pa.string()), "UTC" if has_offset else None
    if not any(map(_NANOSECONDS.search, values[:: len(values) // 8 + 1])):
        return np.asarray(texts.cast(pa.timestamp("us", utc)).view(pa.int64()).to_numpy())
    # Java writes nanoseconds. In 64 bits, they overflow not far outside the years 1900 to 2199.
    first, last = pc.min_max(texts).as_py().values()
    if not "19" < first <= last < "22":
        return None
    times: Ints = texts.cast(pa.timestamp("ns", utc)).view(pa.int64()).to_numpy() // 1000
    return times


def _column_in_unit(numbers: Ints, nanoseconds: int) -> Ints | None:
    """Convert whole epoch numbers of a known unit, or return None if any is negative or would overflow."""
    return numbers * nanoseconds // 1000 if numbers.min() >= 0 and numbers.max() < 2**63 // nanoseconds else None


def _epoch_column(numbers: Array) -> Ints | None:
    """Convert epoch numbers, or return None unless they are all in the same unit."""
    for limit, factor in _EPOCH_UNITS_BY_SIZE:
        # Each unit's range starts where the previous unit's ends, at a thousandth of its limit.
        if limit / 1000 <= numbers.min() and numbers.max() < limit:
            scaled: Array = numbers * factor
            return (scaled if scaled.dtype == np.int64 else np.rint(scaled)).astype(np.int64)
    # Numbers past the last limit are in nanoseconds.
    return numbers // 1000 if numbers.dtype == np.int64 and numbers.min() >= _EPOCH_UNITS_BY_SIZE[-1][0] else None


def parse_timestamp(value: Any, pattern: str | None = None, zone: tzinfo = UTC) -> int | None:
    """Parse one timestamp. Returns None for a missing value, and raises ValueError for a bad or ambiguous one.

    `pattern` is the setting `time.format`: a `strptime` pattern, or the unit of epoch numbers. `zone` applies only to
    a timestamp that has no offset of its own.
    """
    if isinstance(value, str):
        value = _parse_text(value.strip(), pattern)
    elif pattern and pattern not in EPOCH_UNITS and type(value) is int:
        value = _parse_text(str(value), pattern)
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        timestamp = from_datetime(moment if moment.tzinfo else moment.replace(tzinfo=zone))
    elif value is None:
        return None
    elif isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise ValueError(f"{short_repr(value)} is not a time")
    elif number(value) is None:
        return None
    elif pattern in EPOCH_UNITS:
        # EPOCH_UNITS is in nanoseconds, and the result is in microseconds.
        timestamp = int(Decimal(value) * EPOCH_UNITS[pattern] / 1000)
    else:
        factor = next((factor for limit, factor in _EPOCH_UNITS_BY_SIZE if abs(float(value)) < limit), None)
        timestamp = round(value * factor) if factor else int(value // 1000)
    if not _MIN_TIMESTAMP <= timestamp < _MAX_TIMESTAMP:
        unit = f", if it is in {pattern} as `time.format` says" if pattern in EPOCH_UNITS else ""
        raise OutOfRange(f"{value} is not between the years 1900 and 9000{unit}")
    return timestamp


def _parse_text(text: str, pattern: str | None) -> datetime | Decimal | None:
    """Parse text into a datetime or an epoch number.

    ISO 8601 is read even under a `pattern`, so that a format meant for one file does not reject events with ordinary
    timestamps.
    """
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
    return _parse_free_form(text)


def _parse_free_form(text: str) -> datetime:
    """Parse text such as `4 Mar 2026 2:05 PM` with dateutil. The text must state its year and its day."""

    def require_offset(zone_name: str | None, seconds: int | None) -> int | None:
        if zone_name and seconds is None:
            raise LookupError(zone_name)
        return seconds

    parse = partial(
        parser.parse,
        _ZONE_NAME_BESIDE_OFFSET.sub("", text[:_MAX_TEXT_LENGTH]),
        dayfirst=bool(_DOTTED_DATE.match(text)),
        tzinfos=require_offset,
    )
    try:
        # dateutil takes a missing part from `default`. If another default day changes the result, the text has no day.
        moment = parse(default=_NO_DATE)
        if moment.day == _NO_DATE.day and parse(default=_NO_DATE.replace(day=2)) != moment:
            moment = _NO_DATE
    except LookupError as zone_name:
        raise ValueError(
            f"the zone {zone_name} in {short_repr(text)} is ambiguous; set `time.format` and `time.zone`"
        ) from None
    except (ValueError, ArithmeticError):
        moment = _NO_DATE
    if moment.year == _NO_DATE.year or not _YEAR_OR_MONTH_NAME.search(text) or len(text) > _MAX_TEXT_LENGTH:
        raise ValueError(
            f"{short_repr(text)} is not a time like 2026-03-01T12:00:00Z or an epoch number; for other forms, set "
            "`time.format`"
        )
    return moment
