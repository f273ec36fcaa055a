"""Parses the usual values of a column all at once, and leaves the odd ones to be parsed singly.

A column's values nearly all have one type. The shortcuts here apply to that type, and give what the parsers in parse.py
would. An odd or bad value is set aside, so that it does not slow the rest of its column.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any, TypeVar

from monitor.config.spelling import MISSING_WORDS
from monitor.ingest.parse import MAX_ID_LENGTH, optional_id

T = TypeVar("T")
NUMBER_TYPES = frozenset[type]({float, int, NoneType})
_CACHEABLE_TYPES = (str, int, bool, NoneType)
"""A column of one such type is parsed once per distinct value. Mixed types cannot be cached, because 1 == True."""
_MISSING_LENGTHS = frozenset(map(len, MISSING_WORDS))


def set_aside(values: list[Any], types: frozenset[type]) -> tuple[list[Any], list[int]]:
    """Return the values with None in place of each that has none of the `types`, and the rows of those."""
    if types.issuperset(map(type, values)):
        return values, []
    usual, odd_rows = values.copy(), [row for row, value in enumerate(values) if type(value) not in types]
    for row in odd_rows:
        usual[row] = None
    return usual, odd_rows


def of_usual_type(values: list[Any]) -> tuple[type, list[Any], list[int]]:
    """Return the commonest type apart from None's, and what `set_aside` gives for that type and None."""
    types = set(map(type, values)) - {NoneType}
    if len(types) < 2:
        return types.pop() if types else NoneType, values, []
    usual = max(types, key=Counter(map(type, values)).__getitem__)
    return usual, *set_aside(values, frozenset({usual, NoneType}))


def parse_usual(values: list[Any], parse: Callable[[Any], T]) -> tuple[list[T | None], Sequence[int]]:
    """Return a result for each value, with None for None, and the rows that the caller must still parse singly."""
    kind, usual, odd_rows = of_usual_type(values)
    if parse is optional_id and kind is str:
        return usual.copy(), odd_rows + _odd_ids(usual)
    if parse is optional_id and kind is int:
        with suppress(ValueError):
            texts: list[Any] = [None if value is None else str(value) for value in usual]
            return texts, odd_rows + _odd_ids(texts)
    # Values that repeat, such as classes and categories, are parsed once each.
    if kind in _CACHEABLE_TYPES and len(distinct := set(usual)) <= max(len(usual) // 2, 1):
        results: dict[Any, T | None] = {None: None}
        for value in distinct - {None}:
            with suppress(ValueError):
                results[value] = parse(value)
        if bad := distinct - results.keys():
            odd_rows += [row for row, value in enumerate(usual) if value in bad]
        return list(map(results.get, usual)), odd_rows
    return [None] * len(values), range(len(values))


def _odd_ids(texts: list[str | None]) -> list[int]:
    """Return the rows of the texts that are too long for an id, or that are a word for an empty cell."""
    lengths = set(map(len, filter(None, texts)))
    may_be_missing = not all(texts) or not _MISSING_LENGTHS.isdisjoint(lengths)
    if max(lengths, default=0) <= MAX_ID_LENGTH and (not may_be_missing or MISSING_WORDS.isdisjoint(texts)):
        return []
    return [row for row, text in enumerate(texts) if text in MISSING_WORDS or len(text or "") > MAX_ID_LENGTH]
