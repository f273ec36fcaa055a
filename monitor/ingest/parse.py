"""Parses the value of one field of an event: an id, a name, a number, a list or a class.

The same value arrives in many forms, because it may come from JSON, a CSV cell, Parquet, Avro or Protobuf. Each parser
here accepts all of those forms. It returns None for a missing value, and raises a ValueError that says what is wrong
with a bad one. `columns.Columns` applies the parsers to whole columns.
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

from monitor.aggregates.bins import MAX_MAGNITUDE
from monitor.config.spelling import MISSING, MISSING_WORDS, OTHER, canonical_text

MAX_NAME_LENGTH = 200
MAX_ID_LENGTH = 10_000
NULL_WORDS = frozenset({"", "nan", "null", "none", "na", "n/a", "#n/a", "<na>", "nat", "\\n"})
"""How exports write a missing number, label or timestamp, in lower case.

Names and categories use the shorter list MISSING_WORDS, because NA may be a country and None a plan.
"""

_TRUTH_WORDS = {"true": 1, "false": 0, "t": 1, "f": 0, "yes": 1, "no": 0}
_MAX_NUMBER_LENGTH = 80
_MAX_PYTHON_LITERAL_LENGTH = 100_000
_MAX_CLASSES_LISTED = 10
_canonical_name = lru_cache(maxsize=16_384)(canonical_text)

_GROUP_SEPARATORS = " \xa0\u202f\u2009'\u2019"
"""The spaces and apostrophes that separate thousands, as in 1 234 and 1'234."""
_GROUPS = r"[1-9]\d{0,2}(?:%s\d{3})+"
"""Matches digits in groups of three, as in 1,234,567, once the separator is filled in for %s."""
_SPACED_GROUPS = _GROUPS % f"[{_GROUP_SEPARATORS}]"
_INDIAN_GROUPS = r"[1-9]\d?(?:,\d\d)+,\d{3}"
_WITH_DECIMAL_POINT = re.compile(rf"[-+]?(?:\d+|{_GROUPS % ','}|{_INDIAN_GROUPS}|{_SPACED_GROUPS})(?:\.\d+)?")
_WITH_DECIMAL_COMMA = re.compile(rf"[-+]?(?:\d+|{_GROUPS % '[.]'}|{_SPACED_GROUPS})(?:,\d+(?:[eE][-+]?\d+)?)?")
_TO_ASCII_SIGNS = str.maketrans("\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH FULL STOP}", "--.")


def short_repr(value: object) -> str:
    """Return the value's repr, truncated to 60 characters for use in a message."""
    try:
        text = repr(value)
    except RecursionError:
        text = reprlib.repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def is_missing(value: Any) -> bool:
    """Return whether the value is null, NaN, an empty cell or an export's word for an empty cell."""
    if isinstance(value, str):
        return value.strip() in MISSING_WORDS
    return value is None or (isinstance(value, float) and math.isnan(value))


def identifier(value: Any) -> str | None:
    """Parse an id. Text stays as it is and a whole number becomes its digits, so 7 matches "7" but not "007"."""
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
    """Parse an id as `identifier` does, but read an export's word for an empty cell, such as NULL, as missing."""
    text = identifier(value)
    return None if text in MISSING_WORDS else text


def joined_unit(value: Any) -> str | None:
    """Parse a unit that outcomes are joined by. "7.0" is 7, since pandas writes it so in a column that has gaps."""
    text = optional_id(value)
    return text[:-2] if text and text.endswith(".0") and text[:-2].isdecimal() else text


def name(value: Any) -> str | None:
    """Parse a version, a class or a category as text. The number 2.0 becomes "2", and True becomes "true"."""
    if isinstance(value, str):
        return None if value.strip() in MISSING_WORDS else value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float | Decimal):
        if not math.isfinite(value):
            return None
        return str(int(value)) if value == int(value) else str(value)
    return optional_id(value)


def version(value: Any) -> str | None:
    """Parse the name of a version or an arm, which keeps the spelling that it came in."""
    text = name(value)
    if text and len(text) > MAX_NAME_LENGTH:
        raise ValueError(f"{short_repr(text)} is longer than {MAX_NAME_LENGTH} characters")
    return text


def category(value: Any) -> str:
    """Parse a segment value or a categorical feature into its canonical spelling.

    This never raises, because a bad category is no reason to lose the prediction. A missing value becomes MISSING, and
    an overlong or unparsable value becomes OTHER.
    """
    try:
        text = name(value)
    except ValueError:
        return OTHER
    if text is None:
        return MISSING
    if len(text) > MAX_ID_LENGTH:
        # Unicode normalization takes quadratic time on a long run of accents, so it must not see such a text.
        return OTHER
    text = _canonical_name(text) if len(text) <= MAX_NAME_LENGTH else canonical_text(text)
    return text if len(text) <= MAX_NAME_LENGTH else OTHER


def number(value: Any) -> float | None:
    """Parse a number. Text may also be a truth value, or use a decimal comma or thousands separators."""
    if type(value) is not float:
        if isinstance(value, str):
            word = value.strip().lower()
            if word in NULL_WORDS:
                return None
            value = _TRUTH_WORDS.get(word, value)
        try:
            value = float(value)
        except (ValueError, TypeError, OverflowError):
            value = _number_with_separators(value)
    if -MAX_MAGNITUDE < value < MAX_MAGNITUDE:
        return value  # type: ignore[no-any-return]
    if math.isnan(value):
        return None
    raise ValueError(f"{value} is too large; the limit is {MAX_MAGNITUDE:g}")


def _number_with_separators(value: Any) -> float:
    meanings = sorted(set(number_readings(value).values())) if isinstance(value, str) else []
    if len(meanings) > 1:
        raise ValueError(f"{short_repr(value)} may be {' or '.join(meanings)}; write it without thousands separators")
    if not meanings:
        raise ValueError(f"{short_repr(value)} is not a number")
    return float(meanings[0])


def number_readings(text: str) -> dict[str, str]:
    """Return `text` as a plain number, for each decimal mark that it could have been written with.

    >>> number_readings("1,234.5"), number_readings("0,5"), number_readings("1,234"), number_readings("1,2,3")
    ({'.': '1234.5'}, {',': '0.5'}, {'.': '1234', ',': '1.234'}, {})
    """
    if len(text) > _MAX_NUMBER_LENGTH:
        return {}
    text, readings = text.strip().translate(_TO_ASCII_SIGNS), {}
    if _WITH_DECIMAL_POINT.fullmatch(text):
        readings["."] = re.sub(f"[,{_GROUP_SEPARATORS}]", "", text)
    if _WITH_DECIMAL_COMMA.fullmatch(text):
        readings[","] = re.sub(f"[.{_GROUP_SEPARATORS}]", "", text).replace(",", ".")
    return readings


def flag(value: Any) -> bool:
    """Parse a truth value. A missing value is false."""
    parsed = number(value)
    if parsed not in (None, 0, 1):
        raise ValueError(f"{short_repr(value)} is neither true nor false")
    return bool(parsed)


def structure(value: Any) -> Any:
    """Parse a list or a mapping. A CSV cell may hold it as JSON, or as the Python literal that pandas writes."""
    if isinstance(value, str):
        try:
            value = None if value.strip().lower() in NULL_WORDS else json.loads(value)
        except (ValueError, RecursionError):
            value = _python_literal(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is not None and not isinstance(value, list | dict):
        raise ValueError(f"{short_repr(value)} is neither a JSON list nor an object")
    return value


def _python_literal(text: str) -> Any:
    """Return the list or dict whose repr is exactly `text`, or else `text` itself.

    Without the exact match, numpy's ['a' 'b'] would be read as ['ab'].
    """
    if text.startswith(("[", "{")) and len(text) <= _MAX_PYTHON_LITERAL_LENGTH:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if repr(value := ast.literal_eval(text)) == text:
                return value
    return text


def class_reader(classes: Sequence[str], binary: bool) -> Callable[[Any], int | None]:
    """Return a parser that gives the index of a class in `classes`.

    A class's exact name always matches. Another spelling, such as `Fraud` for `fraud`, matches if it fits only one
    class. If `binary`, 0 and 1 (or false and true) also mean the first and the second class, unless a class is itself
    named like 0 or 1.
    """
    by_exact_name = {text: index for index, text in enumerate(classes)}
    normalized = [normalize(text) for text in classes]
    by_normalized = {
        key: index for index, key in enumerate(normalized) if normalized.count(key) == 1 and key != MISSING
    }
    if binary and not {0, 1} & set(normalized):
        by_normalized |= {0: 0, 1: 1}

    @lru_cache(maxsize=4096, typed=True)
    def class_index(value: Any) -> int | None:
        text = value if isinstance(value, str) else name(value) or ""
        index = by_exact_name.get(text, by_normalized.get(normalize(text)))
        if index is None and text.strip().lower() not in NULL_WORDS:
            listed = [*classes[:_MAX_CLASSES_LISTED], "..."] if len(classes) > _MAX_CLASSES_LISTED else classes
            raise ValueError(f"{short_repr(value)} is not one of the model's `classes` ({', '.join(listed)})")
        return index

    def read(value: Any) -> int | None:
        # The cache cannot hash a list or a dict, and must not keep a long text alive.
        is_bulky = isinstance(value, list | dict) or (isinstance(value, str) and len(value) > MAX_ID_LENGTH)
        return class_index(short_repr(value) if is_bulky else value)

    return read


def normalize(text: str) -> str | float:
    """Return a key that is equal for texts that differ only in case, or that spell the same number or truth value.

    >>> normalize("Fraud") == normalize("fraud"), normalize("1.0") == normalize("yes")
    (True, True)
    """
    word = canonical_text(text).casefold()
    if re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?", word):
        return float(word)
    return _TRUTH_WORDS.get(word, word)
