"""Dates such as 03/04/2026, whose order of day and month the rest of their file may settle."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from re import Match

from monitor.events.batch import Row
from monitor.events.instants import DAY_OR_MONTH_FIRST

MONTHS = 12


def year_first(rows: Iterable[Row], columns: Collection[str], read_again: Callable[[], Iterable[Row]]) -> Iterator[Row]:
    """Rewrites them in those columns. Raises ValueError if no date of the file tells the order."""
    is_day_first = cache(partial(_is_day_first, read_again, columns))
    for row in rows:
        for name, found in _dates(row, columns):
            first, _, second, year = found.groups()
            day, month = (first, second) if is_day_first() else (second, first)
            assert isinstance(row[1], dict)
            row[1][name] = f"{'20' * (len(year) == 2)}{year}-{month:0>2}-{day:0>2}{found.string[found.end() :]}"
        yield row


def _dates(row: Row, columns: Collection[str]) -> list[tuple[str, Match[str]]]:
    document = row[1] if isinstance(row[1], dict) else {}
    texts = [(name, text) for name in columns if isinstance(text := document.get(name), str)]
    return [(name, found) for name, text in texts if (found := DAY_OR_MONTH_FIRST.match(text))]


def _is_day_first(read: Callable[[], Iterable[Row]], columns: Collection[str]) -> bool:
    example, dates = "", set[tuple[int, ...]]()
    for row in read():
        for name, found in _dates(row, columns):
            dates.add(tuple(map(int, found.group(1, 3, 4))))
            example = example or f"line {row[0]}: {name} is {found.string}"
    firsts, seconds, years = map(set, zip(*dates, strict=True))
    # In 26/03/01 and 26/03/02, the year comes first.
    year_may_be_first = max(years) < 100 and len(years) > len(firsts)
    if (max(firsts) > MONTHS) == (max(seconds) > MONTHS) or year_may_be_first:
        raise ValueError(
            f"{example}, and the file's dates do not tell in which order the day, the month and the year come. "
            'Write them like 2026-03-04, or say it in the model, as in `time: {format: "%d/%m/%Y %H:%M"}`'
        )
    return bool(max(firsts) > MONTHS)
