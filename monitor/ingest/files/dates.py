"""Rewrites a file's dates such as 03/04/2026, and refuses times that may be a spreadsheet's day numbers.

Only the rest of the file can show whether the day or the month comes first. DuckDB's detection of dates is no
substitute: where the file is ambiguous, it silently picks an order.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from re import Match

from monitor.ingest.batch import Document, Row
from monitor.ingest.parse import NULL_WORDS
from monitor.ingest.timestamps import DAY_OR_MONTH_FIRST

_MONTHS = 12
_FIRST_SERIAL_DATE, _LAST_SERIAL_DATE = 32_874, 54_789
"""1990-01-01 and 2050-01-01 as a spreadsheet numbers its days."""


def with_clear_dates(
    rows: Iterable[Row], columns: Collection[str], reread: Callable[[], Iterable[Row]]
) -> Iterator[Row]:
    """Yield the rows with the dates in `columns` rewritten. `reread` gives all rows of the file once more."""
    return _with_iso_dates(_without_serial_dates(rows, columns, reread), columns, reread)


def _without_serial_dates(
    rows: Iterable[Row], columns: Collection[str], reread: Callable[[], Iterable[Row]]
) -> Iterator[Row]:
    """Yield the rows, or raise ValueError if all of a column's timestamps may be a spreadsheet's day numbers.

    A spreadsheet that loses a column's date format saves 24 March 2026 as 46105. Read as epoch seconds, years of events
    would fall into a few minutes of 1970. The file is read a second time only if a column's first value may be a day
    number.
    """
    unseen = set(columns)
    for row in rows:
        line, content, _ = row
        if unseen and isinstance(content, dict):
            for name in [name for name in unseen if content.get(name) not in (None, "")]:
                unseen.remove(name)
                if _may_be_serial_date(content[name]) and all(map(_may_be_serial_date, _column(reread(), name))):
                    raise ValueError(
                        f"line {line}: {name} is {content[name]}, which may be a spreadsheet's day number or seconds "
                        "since 1970. Format the column as dates and save it again, or set `time: {format: s}`"
                    )
        yield row


def _column(rows: Iterable[Row], name: str) -> Iterator[object]:
    """Yield the values of a column that are not missing."""
    values = (content.get(name) for _, content, _ in rows if isinstance(content, dict))
    return (value for value in values if value is not None and str(value).strip().lower() not in NULL_WORDS)


def _may_be_serial_date(value: object) -> bool:
    try:
        return _FIRST_SERIAL_DATE <= float(str(value).replace(",", ".")) < _LAST_SERIAL_DATE
    except ValueError:
        return False


def _with_iso_dates(
    rows: Iterable[Row], columns: Collection[str], reread: Callable[[], Iterable[Row]]
) -> Iterator[Row]:
    """Yield the rows, with each date such as 25/03/2026 in `columns` rewritten as 2026-03-25.

    At the first such date, `reread` gives the whole file once more to infer the order of day and month.
    """
    is_day_first = cache(partial(_is_day_first, reread, columns))
    for row in rows:
        line, content, size = row
        if isinstance(content, dict) and (dates := _ambiguous_dates(content, columns)):
            yield line, content | {name: _iso_date(date, is_day_first()) for name, date in dates}, size
        else:
            yield row


def _ambiguous_dates(document: Document, columns: Collection[str]) -> list[tuple[str, Match[str]]]:
    texts = [(name, text) for name in columns if isinstance(text := document.get(name), str)]
    return [(name, date) for name, text in texts if (date := DAY_OR_MONTH_FIRST.match(text))]


def _iso_date(date: Match[str], is_day_first: bool) -> str:
    """Put a date's year first, and keep the time of day after it. A two-digit year is in the 2000s."""
    first, _, second, year = date.groups()
    day, month = (first, second) if is_day_first else (second, first)
    if len(year) == 2:
        year = f"20{year}"
    return f"{year}-{month:0>2}-{day:0>2}{date.string[date.end() :]}"


def _is_day_first(read: Callable[[], Iterable[Row]], columns: Collection[str]) -> bool:
    """Infer the order of a file's dates: the day is the part that exceeds 12 in some date.

    Raises ValueError if neither part does, if both do, or if the year may come first.
    """
    example, dates = "", set[tuple[int, ...]]()
    for line, content, _ in read():
        if isinstance(content, dict):
            for name, date in _ambiguous_dates(content, columns):
                dates.add(tuple(map(int, date.group(1, 3, 4))))
                example = example or f"line {line}: {name} is {date.string}"
    firsts, seconds, years = map(set, zip(*dates, strict=True))
    # A year varies less than a day. In 26/03/01 and 26/03/02, the year probably comes first.
    year_may_be_first = max(years) < 100 and len(years) > len(firsts)
    if (max(firsts) > _MONTHS) == (max(seconds) > _MONTHS) or year_may_be_first:
        raise ValueError(
            f"{example}, and the file's dates do not show the order of day, month and year. "
            'Write them like 2026-03-04, or give the model a format, as in `time: {format: "%d/%m/%Y %H:%M"}`'
        )
    return bool(max(firsts) > _MONTHS)
