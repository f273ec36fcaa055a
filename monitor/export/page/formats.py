"""Times, numbers and users' text as the page writes them."""

import re
from datetime import datetime
from urllib.parse import urlencode

import xxhash

from monitor.config.spelling import MISSING, OTHER
from monitor.core.times import from_datetime, to_datetime
from monitor.export.format import UNDEFINED, literal, number
from monitor.tasks.metric import Better

_ISO_TIME = re.compile(r"(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)(?:\.\d+)?Z")
_WITHIN_A_DAY = re.compile(r"(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d) to \1 ")


def visible(text: str) -> str:
    """A newline or another control character is spelled out, as in the terminal."""
    return text if text.isprintable() else literal(text).plain


def value_name(value: str) -> str:
    return {MISSING: "(missing)", OTHER: "(other)"}.get(value, value)


def instant(time: str) -> int:
    return from_datetime(datetime.fromisoformat(time))


def moment(time: str | int) -> str:
    """In UTC, to the second."""
    found = to_datetime(instant(time) if isinstance(time, str) else time)
    return found.replace(tzinfo=None).isoformat(" ", "seconds")


def period(start: str | int, end: str | int) -> str:
    (day, time), (last_day, last_time) = moment(start).split(), moment(end).split()
    return f"{day} {time} to {last_time}" if day == last_day else f"{day} {time} to {last_day} {last_time}"


def sentence(text: str) -> str:
    """With its times as the rest of the page has them."""
    return _WITHIN_A_DAY.sub(r"\1 \2 to ", _ISO_TIME.sub(r"\1 \2", text))


def thousands(amount: int) -> str:
    return f"{amount:,}"


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def share(value: float | None) -> str:
    """What is neither none nor all is never rounded to look so."""
    if value is None:
        return UNDEFINED
    return "<0.1%" if 0 < value < 0.0005 else ">99.9%" if 0.9995 <= value < 1 - 1e-12 else f"{value:.1%}"


def signed(value: float | None) -> str:
    return "+" * (value is not None and value > 0) + number(value)


def p_value(p: float | None) -> str:
    return UNDEFINED if p is None else "<1e-99" if p < 1e-99 else f"{p:.2g}"


def direction(better: Better | None) -> str:
    return f"{better} is better" if better else ""


def key(*names: object) -> str:
    """An element's id, which stays the same from one refresh to the next whatever characters the names hold."""
    return "k" + xxhash.xxh3_64_hexdigest(ascii(names).encode())


def query(model: str, version: str | None = None, everything: bool = False) -> str:
    chosen = {"model": model, "version": version, "span": "all" if everything else None}
    return urlencode({name: text for name, text in chosen.items() if text is not None}, errors="backslashreplace")
