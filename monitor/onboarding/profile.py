"""What each field of some sample events looks like."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from monitor.config.source import EACH, Format
from monitor.core.arrays import Floats
from monitor.ingest import parse
from monitor.ingest.batch import Document, Kind
from monitor.ingest.envelopes import DEFAULTS, ENVELOPE, UNWRAPPERS
from monitor.ingest.timestamps import DAY_OR_MONTH_FIRST, instant

NEARLY_ALL = 0.95
DEEPEST = 6
WHOLE = ("probabilities", "probs", "proba", "relevance", "items", "recommendations")
"""Objects and lists that are one field, whatever their keys."""
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_FORMATTED = re.compile(r"\W{0,2}\d[\d., ]*(?:[.,]\d+ ?\D{0,5}| \D{1,5})")
_TIME_WORDS = {"ts", "time", "timestamp", "date", "datetime", "at", "epoch"}
_ID_WORDS = {"id", "uuid", "guid", "key"}
_EPOCH_SECONDS = 1.2e9, 2.2e9
_SPREADSHEET_DAYS = 36_526, 54_789  # the years 2000 to 2050
_TRIED_AS_TIMES = 50


@dataclass(eq=False)
class Field:
    path: str
    size: int  # of the sample
    values: dict[int, Any] = field(default_factory=dict)  # by row, where it is not missing

    def only(self, texts: Container[str]) -> "Field":
        return Field(self.path, self.size, {row: each for row, each in self.values.items() if self.texts[row] in texts})

    def known(self) -> "Field":
        """The field without the words, such as NA, that stand for no number, label or time."""
        kept = {
            row: value
            for row, value in self.values.items()
            if not (isinstance(value, str) and value.strip().lower() in parse.NULL_WORDS)
        }
        return self if len(kept) == len(self.values) else Field(self.path, self.size, kept)

    @cached_property
    def words(self) -> list[str]:
        """Of its whole path, in lower case."""
        return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.path).lower())

    @property
    def leaf(self) -> str:
        return re.sub(r"(\[\d+\])+$", "", self.path).rpartition(".")[2]

    @cached_property
    def name(self) -> str:
        """Its last key, in snake case."""
        return "_".join(Field(self.leaf, 0).words)

    @cached_property
    def texts(self) -> dict[int, str]:
        return {row: parse.category(value) for row, value in self.values.items()}

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.texts.values())

    @cached_property
    def is_structure(self) -> bool:
        first = next(iter(self.values.values()), None)
        return isinstance(first, list | dict) or (isinstance(first, str) and first.startswith(("[", "{")))

    @cached_property
    def lists(self) -> list[list[Any]]:
        found = []
        for value in self.values.values() if self.is_structure else ():
            with suppress(ValueError):
                found.append(parse.structure(value))
        return [each for each in found if isinstance(each, list)]

    @cached_property
    def entries(self) -> set[str]:
        """Of its lists."""
        return {str(entry) for entries in self.lists for entry in entries}

    @property
    def root(self) -> str:
        """The path of the list that it is taken from, or else its own."""
        return self.path.partition("[")[0]

    @cached_property
    def by_row(self) -> Floats:
        """NaN where it is no number."""
        numbers = np.full(self.size, np.nan)
        for row, value in self.values.items():
            with suppress(ValueError):
                has_comma = isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value)
                numbers[row] = parse.number(value.replace(",", ".") if has_comma else value)
        return numbers

    @property
    def numbers(self) -> Floats:
        return self.by_row[~np.isnan(self.by_row)]

    @cached_property
    def is_numeric(self) -> bool:
        given = sum(count for text, count in self.counts.items() if text.lower() not in parse.NULL_WORDS)
        return not self.is_structure and len(self.numbers) >= NEARLY_ALL * given > 0

    @property
    def is_formatted(self) -> bool:
        """As $12.50 and 12.5 kg are."""
        return (
            not self.is_numeric
            and 2 * sum(bool(_FORMATTED.fullmatch(text)) for text in self.counts) > len(self.counts) > _TRIED_AS_TIMES
        )

    @property
    def is_whole(self) -> bool:
        return self.is_numeric and bool((self.numbers % 1 == 0).all())

    @property
    def is_share(self) -> bool:
        return self.is_numeric and self.numbers.min() >= 0 and self.numbers.max() <= 1

    @property
    def is_unique(self) -> bool:
        return len(self.counts) >= NEARLY_ALL * len(self.values)

    @cached_property
    def is_time(self) -> bool:
        if self.is_numeric:
            low, high = self.numbers.min(), self.numbers.max()
            is_epoch = any(
                _EPOCH_SECONDS[0] * unit < low and high < _EPOCH_SECONDS[1] * unit for unit in (1, 1e3, 1e6, 1e9)
            )
            return not self._has_id_name and bool(is_epoch or (self._has_time_name and low > 1e7))
        tried = list(self.values.values())[:_TRIED_AS_TIMES]
        return sum(map(_is_time, tried)) >= NEARLY_ALL * len(tried)

    @property
    def is_day_number(self) -> bool:
        """A date as a spreadsheet saves it from a cell that is formatted as a number."""
        first, last = _SPREADSHEET_DAYS
        return (
            self.is_numeric and self._has_time_name and bool(first < self.numbers.min() and self.numbers.max() < last)
        )

    @property
    def is_id(self) -> bool:
        """By its name, or as text or a running number that hardly repeats."""
        is_serial = self.is_serial or not self.is_numeric
        return self._has_id_name or (len(self.values) > 1 and self.is_unique and not self.is_time and is_serial)

    @property
    def is_serial(self) -> bool:
        return self.is_whole and bool((np.diff(self.numbers) > 0).all())

    @property
    def _has_time_name(self) -> bool:
        return bool(_TIME_WORDS & {*self.words[-2:]})

    @property
    def _has_id_name(self) -> bool:
        words = self.name.split("_")
        numbered = words[-1] in ("number", "no", "nr", "ref") or words[-1].endswith("id")
        has_many = len(self.counts) > _TRIED_AS_TIMES and (self.is_whole or not self.is_numeric)
        return bool(_ID_WORDS & {words[0], words[-1]}) or self.name in ("index", "unnamed_0") or (numbered and has_many)


def _is_time(value: Any) -> bool:
    with suppress(ValueError):
        return isinstance(value, date) or bool(DAY_OR_MONTH_FIRST.match(str(value))) or instant(value) is not None
    return False


def opened(documents: list[Document], kind: Kind) -> tuple[Format, list[Document]]:
    """The format that opens most of them, and their events with what the envelopes offer."""
    for found, opener in UNWRAPPERS.items():
        events = [each for document in documents if isinstance(each := opener(document, kind), dict)]
        if 2 * len(events) > len(documents):
            offered = [{key: each[DEFAULTS].get(key) for key in ("id", "ts")} | each for each in events]
            return found, [{key: v for key, v in each.items() if not key.startswith(ENVELOPE[0])} for each in offered]
    return "plain", documents


def profile(documents: list[Document]) -> list[Field]:
    """In the order first seen, without those that are always missing."""
    fields: dict[str, Field] = {}
    for row, document in enumerate(documents):
        for path, value in _leaves(document.items(), "", DEEPEST):
            if path and not parse.is_missing(value):
                if path not in fields:
                    fields[path] = Field(path, len(documents))
                fields[path].values[row] = value
    return [found for each in fields.values() if (found := _without_null_words(each)).values]


def _without_null_words(each: Field) -> Field:
    """NA and None may be categories, but among numbers, truth values or times they are empty cells."""
    known = each.known()
    return known if known is each or not known.values or known.is_numeric or known.is_time else each


def _leaves(entries: Iterable[tuple[str, Any]], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """A list of objects, or of one number that is not whole, is gone into at its first entry."""
    for key, value in entries:
        path = f"{prefix}{key}"
        yield from _across(path, value)
        while (
            key not in WHOLE
            and isinstance(value, list)
            and value
            and (isinstance(value[0], dict | list) or _is_one_number(value))
        ):
            path, value = f"{path}[0]", value[0]
        if isinstance(value, dict) and depth and key not in WHOLE:
            yield from _leaves(value.items(), f"{path}.", depth - 1)
        else:
            yield path, value


def _across(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each key of a list of objects, as a list of its own."""
    if isinstance(value, str) and value.startswith("[{"):
        with suppress(ValueError):
            value = parse.structure(value)
    if isinstance(value, list) and len(value) > 1 and all(isinstance(entry, dict) for entry in value):
        for key in [key for key, first in value[0].items() if isinstance(first, str | int)]:
            yield f"{path}{EACH}.{key}", [entry.get(key) for entry in value]


def _is_one_number(value: list[Any]) -> bool:
    return len(value) == 1 and isinstance(value[0], float)
