"""Formats times, numbers and users' text for the page, and makes its element ids.

`render` registers most of these functions as the templates' filters. Times are microseconds, and are shown in UTC.
"""

import re

import xxhash

from monitor.config.spelling import MISSING, OTHER
from monitor.core.times import to_datetime
from monitor.export.format import UNDEFINED, literal, number
from monitor.tasks.metric import Better

_ISO_TIME = re.compile(r"(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)(?:\.\d+)?Z")
_OPERATOR = re.compile(r"(>=|<=|!=|=|>|<)")
_WITHIN_A_DAY = re.compile(r"(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d) to \1 ")


def visible(text: str) -> str:
    """Escapes newlines and other control characters, as the terminal does."""
    return text if text.isprintable() else literal(text).plain


def value_name(value: str) -> str:
    """Shows a segment's or a feature's value, with plainer names for `__missing__` and `__other__`."""
    return {MISSING: "(missing)", OTHER: "(other)"}.get(value, value)


def condition_name(condition: str) -> str:
    """Shows a filter as its chip does: `amount=__missing__` is "amount = (missing)"."""
    field, *rest = _OPERATOR.split(condition, maxsplit=1)
    return f"{field} {rest[0]} {restyle_times(value_name(rest[1]))}" if rest else condition


def timestamp(time: int) -> str:
    """Formats a time as in "2026-03-01 12:00:00"."""
    return to_datetime(time).replace(tzinfo=None).isoformat(" ", "seconds")


def time_range(start: int, end: int) -> str:
    """Formats two times. Within one day the date is given once, as in "2026-03-01 12:00:00 to 13:00:00"."""
    last = to_datetime(end)
    same_day = to_datetime(start).date() == last.date()
    return f"{timestamp(start)} to {last.time().isoformat('seconds') if same_day else timestamp(end)}"


def restyle_times(text: str) -> str:
    """Rewrites the ISO 8601 times in a sentence, such as an alert's summary, to look like those of `time_range`."""
    return _WITHIN_A_DAY.sub(r"\1 \2 to ", _ISO_TIME.sub(r"\1 \2", text))


def share(value: float | None) -> str:
    """Formats a percentage. A share between 0 and 1 is never rounded to 0% or 100%: 0.00001 is "<0.1%"."""
    if value is None:
        return UNDEFINED
    if 0 < value < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= value < 1 - 1e-12 else f"{value:.1%}"


def signed(value: float | None) -> str:
    return f"+{number(value)}" if value is not None and value > 0 else number(value)


def p_value(p: float | None) -> str:
    if p is None:
        return UNDEFINED
    return "<1e-99" if p < 1e-99 else f"{p:.2g}"


def direction(better: Better | None) -> str:
    return f"{better} is better" if better else ""


def element_id(*names: object) -> str:
    """Makes an HTML id that stays the same from one refresh to the next, whatever characters the names hold."""
    return "k" + xxhash.xxh3_64_hexdigest(ascii(names).encode())
