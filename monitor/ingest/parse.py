"""One field's value, from any of the ways it is written. None is absent; ValueError says what is wrong.

Numbers that are written with a decimal comma or with thousands separators.
"""

import ast
import json
import math
import re
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

from monitor.aggregates.bins import LARGEST
from monitor.config.spelling import MISSING, MISSING_WORDS, OTHER, canonical_text

_SPACES = " \xa0\u202f\u2009'\u2019"
_GROUPS = r"[1-9]\d{0,2}(?:%s\d{3})+"
_INDIAN_GROUPS = r"[1-9]\d?(?:,\d\d)+,\d{3}"
_WITH_POINT = re.compile(rf"[-+]?(?:\d+|{_GROUPS % ','}|{_INDIAN_GROUPS}|{_GROUPS % f'[{_SPACES}]'})(?:\.\d+)?")
_WITH_COMMA = re.compile(rf"[-+]?(?:\d+|{_GROUPS % '[.]'}|{_GROUPS % f'[{_SPACES}]'})(?:,\d+(?:[eE][-+]?\d+)?)?")
_PLAIN_SIGNS = str.maketrans("\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH FULL STOP}", "--.")
_LONGEST = 80

MAX_NAME_LENGTH = 200
MAX_ID_LENGTH = 10_000
NULL_WORDS = frozenset({"", "nan", "null", "none", "na", "n/a", "#n/a", "<na>", "nat", "\\n"})
"""How exports write an absent number, label or time. In a segment, NA and None are ordinary values."""

_LONGEST_PYTHON_LIST = 100_000
_TRUTH = {"true": 1, "false": 0, "t": 1, "f": 0, "yes": 1, "no": 0}


def readings(text: str) -> dict[str, str]:
    """Returns `text` as a plain number, for each decimal mark that it could have been written with.

    >>> readings("1,234.5"), readings("0,5"), readings("1,234"), readings("1,2,3")
    ({'.': '1234.5'}, {',': '0.5'}, {'.': '1234', ',': '1.234'}, {})
    """
    if len(text) > _LONGEST:
        return {}
    text, found = text.strip().translate(_PLAIN_SIGNS), {}
    if _WITH_POINT.fullmatch(text):
        found["."] = re.sub(f"[,{_SPACES}]", "", text)
    if _WITH_COMMA.fullmatch(text):
        found[","] = re.sub(f"[.{_SPACES}]", "", text).replace(",", ".")
    return found


def short_repr(value: object) -> str:
    try:
        text = repr(value)
    except RecursionError:
        text = reprlib.repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def is_missing(value: Any) -> bool:
    """Whether the value is null, NaN, an empty cell or an export's word for one."""
    if isinstance(value, str):
        return value.strip() in MISSING_WORDS
    return value is None or (isinstance(value, float) and math.isnan(value))


def identifier(value: Any) -> str | None:
    """Text as it is, and a whole number as its digits."""
    if isinstance(value, str):
        if len(value) > MAX_ID_LENGTH:
            raise ValueError(f"{short_repr(value)} is longer than {MAX_ID_LENGTH:,} characters")
        return value or None
    if value is None:
        return None
    if type(value) is int or isinstance(value, UUID):
        return str(value)
    if isinstance(value, bytes):
        return identifier(value.decode())
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, float) and abs(value) > 2**53:
        raise ValueError(f"{value!r} is a floating-point number that has lost digits; send it as text")
    if isinstance(value, float | Decimal) and math.isfinite(value) and value == int(value):
        return str(int(value))
    raise ValueError(f"{short_repr(value)} is neither text nor a whole number")


def optional_id(value: Any) -> str | None:
    """As `identifier`, for a whole field: an export's word for an empty cell, such as NULL, is no id."""
    text = identifier(value)
    return None if text in MISSING_WORDS else text


def name(value: Any) -> str | None:
    """A version, a class or a category, as text."""
    if isinstance(value, str):
        return None if value.strip() in MISSING_WORDS else value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float | Decimal):
        return None if not math.isfinite(value) else str(int(value)) if value == int(value) else str(value)
    return optional_id(value)


def version(value: Any) -> str | None:
    text = name(value)
    if text and len(text) > MAX_NAME_LENGTH:
        raise ValueError(f"{short_repr(text)} is longer than {MAX_NAME_LENGTH} characters")
    return text


def category(value: Any) -> str:
    """An odd value is no reason to lose the prediction, so it goes with the overflow."""
    try:
        text = name(value)
    except ValueError:
        return OTHER
    if text is None:
        return MISSING
    if len(text) > MAX_ID_LENGTH:
        # Normalising a run of accents takes the square of its length.
        return OTHER
    text = canonical_text(text)
    return text if len(text) <= MAX_NAME_LENGTH else OTHER


def number(value: Any) -> float | None:
    if type(value) is not float:
        if isinstance(value, str):
            word = value.strip().lower()
            if word in NULL_WORDS:
                return None
            value = _TRUTH.get(word, value)
        try:
            value = float(value)
        except (ValueError, TypeError, OverflowError):
            value = _with_separators(value)
    if -LARGEST < value < LARGEST:
        return value  # type: ignore[no-any-return]
    if math.isnan(value):
        return None
    raise ValueError(f"{value} is too large; the limit is {LARGEST:g}")


def _with_separators(value: Any) -> float:
    found = sorted(set(readings(value).values())) if isinstance(value, str) else []
    if len(found) > 1:
        raise ValueError(f"{short_repr(value)} may be {' or '.join(found)}; write it without thousands separators")
    if not found:
        raise ValueError(f"{short_repr(value)} is not a number")
    return float(found[0])


def flag(value: Any) -> bool:
    found = number(value)
    if found not in (None, 0, 1):
        raise ValueError(f"{short_repr(value)} is neither true nor false")
    return bool(found)


def structure(value: Any) -> Any:
    """A list or a mapping, which a CSV cell holds as JSON or as pandas writes it."""
    if isinstance(value, str):
        try:
            value = None if value.strip().lower() in NULL_WORDS else json.loads(value)
        except (ValueError, RecursionError):
            value = _python_structure(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is not None and not isinstance(value, list | dict):
        raise ValueError(f"{short_repr(value)} is neither a JSON list nor an object")
    return value


def _python_structure(text: str) -> Any:
    """Reads only what Python itself would have written: numpy's ['a' 'b'] would otherwise pass for ['ab']."""
    if text.startswith(("[", "{")) and len(text) <= _LONGEST_PYTHON_LIST:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if repr(value := ast.literal_eval(text)) == text:
                return value
    return text


def class_reader(classes: Sequence[str], binary: bool) -> Callable[[Any], int | None]:
    """Gives a class's position. Its exact name wins; then other spellings, where they can mean one class only."""
    exact = {text: at for at, text in enumerate(classes)}
    spellings = [normalize(text) for text in classes]
    loose = {each: at for at, each in enumerate(spellings) if spellings.count(each) == 1 and each != MISSING}
    if binary and not {0, 1} & set(spellings):
        loose |= {0: 0, 1: 1}

    @lru_cache(maxsize=4096, typed=True)
    def position(value: Any) -> int | None:
        text = value if isinstance(value, str) else name(value) or ""
        found = exact.get(text, loose.get(normalize(text)))
        if found is None and text.strip().lower() not in NULL_WORDS:
            known = ", ".join(classes[:10]) + ", ..." * (len(classes) > 10)
            raise ValueError(f"{short_repr(value)} is not one of the model's `classes` ({known})")
        return found

    def read(value: Any) -> int | None:
        # The cache takes no list, and would keep a long text.
        is_bulky = isinstance(value, list | dict) or (isinstance(value, str) and len(value) > MAX_ID_LENGTH)
        return position(short_repr(value) if is_bulky else value)

    return read


def normalize(text: str) -> str | float:
    """The same for texts that differ only in case, or are one number or truth value."""
    word = canonical_text(text).casefold()
    if re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?", word):
        return float(word)
    return _TRUTH.get(word, word)
