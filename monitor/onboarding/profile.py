"""Profiles the fields of sample events: which values each has, and whether it looks like a number, a time or an id.

`init` bases its guesses on these profiles, and `check` uses them to suggest a path.
"""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from monitor.config.source import EACH
from monitor.core.arrays import Floats
from monitor.ingest import parse
from monitor.ingest.batch import Document
from monitor.ingest.paths import IN_MESSAGE
from monitor.ingest.timestamps import DAY_OR_MONTH_FIRST, parse_timestamp

NEARLY_ALL = 0.95
"""A field is numeric, unique or a time if at least this share of its values is."""
MAX_DEPTH = 6
"""Objects that are nested deeper are not searched for fields."""
ATOMIC_KEYS = ("probabilities", "probs", "proba", "relevance", "items", "recommendations")
"""An object or a list under such a key is one field, whatever it contains."""
QUANTILE_KEY = re.compile(r"0\.\d+|[pP]\d+(?:[._]\d+)?")
"""Matches a key of a mapping of quantiles, such as 0.1 or p10."""
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_FORMATTED = re.compile(r"\W{0,2}\d[\d., ]*(?:[.,]\d+ ?\D{0,5}| \D{1,5})")
_TIME_WORDS = {"ts", "time", "timestamp", "date", "datetime", "at", "epoch"}
_ID_WORDS = {"id", "uuid", "guid", "key"}
_EPOCH_SECONDS = 1.2e9, 2.2e9
"""The years 2008 to 2039. Numbers in this range, in any unit, are taken for timestamps."""
_SPREADSHEET_DAYS = 36_526, 54_789  # the years 2000 to 2050
_MANY_VALUES = 50
"""How many of a field's values are tried as times.

It is also the number of distinct values above which a field counts as having many, as an id does.
"""


def words_of(path: str) -> list[str]:
    """Returns the words of a path, in lower case: `user.createdAt` gives user, created and at."""
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path.removeprefix(IN_MESSAGE)).lower())


def name_of(path: str) -> str:
    """Returns the last key of a path, in snake case: `user.createdAt` gives created_at."""
    return "_".join(words_of(_leaf_of(path)))


def _leaf_of(path: str) -> str:
    """Returns the last key of a path as it is written, without list indexes."""
    return re.sub(r"(\[\d+\])+$", "", path).rpartition(".")[2]


@dataclass(eq=False)
class FieldProfile:
    """One field of the sample. `path` is written as in the setting `fields`, such as `user.id` or `items[*].sku`."""

    path: str
    size: int  # the number of events in the sample
    values: dict[int, Any] = field(default_factory=dict)  # by row, where it is not missing

    def only(self, texts: Container[str]) -> "FieldProfile":
        """Returns the field with only the values whose text is in `texts`."""
        return FieldProfile(
            self.path, self.size, {row: value for row, value in self.values.items() if self.texts[row] in texts}
        )

    def without_null_words(self) -> "FieldProfile":
        """Returns the field without the words, such as NA, that mean a missing number, label or time."""
        kept = {
            row: value
            for row, value in self.values.items()
            if not (isinstance(value, str) and value.strip().lower() in parse.NULL_WORDS)
        }
        return self if len(kept) == len(self.values) else FieldProfile(self.path, self.size, kept)

    @cached_property
    def words(self) -> list[str]:
        return words_of(self.path)

    @property
    def leaf(self) -> str:
        return _leaf_of(self.path)

    @cached_property
    def name(self) -> str:
        return name_of(self.path)

    @property
    def is_input(self) -> bool:
        """Whether the field is under `features`. It is then an input of the model, whatever its name."""
        return self.words[:1] == ["features"]

    @cached_property
    def texts(self) -> dict[int, str]:
        """Each value as the text of a category, by row."""
        return {row: parse.category(value) for row, value in self.values.items()}

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.texts.values())

    @cached_property
    def is_structure(self) -> bool:
        first = next(iter(self.values.values()), None)
        return isinstance(first, list | dict) or (isinstance(first, str) and first.startswith(("[", "{")))

    def structures(self) -> Iterator[tuple[int, Any]]:
        """Yields each row that holds a list or an object, also as JSON text, with that value."""
        for row, value in self.values.items() if self.is_structure else ():
            with suppress(ValueError):
                yield row, parse.structure(value)

    @cached_property
    def lists(self) -> list[list[Any]]:
        return [value for _, value in self.structures() if isinstance(value, list)]

    @cached_property
    def entries(self) -> set[str]:
        """The distinct entries of all of the field's lists, as text."""
        return {str(entry) for entries in self.lists for entry in entries}

    @property
    def root(self) -> str:
        """The path of the list that the field is taken from, or else the field's own path."""
        return self.path.partition("[")[0]

    @cached_property
    def numbers_by_row(self) -> Floats:
        """One number for each row of the sample, with NaN where the value is missing or no number."""
        numbers = np.full(self.size, np.nan)
        for row, value in self.values.items():
            with suppress(ValueError):
                has_comma = isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value)
                numbers[row] = parse.number(value.replace(",", ".") if has_comma else value)
        return numbers

    @property
    def numbers(self) -> Floats:
        return self.numbers_by_row[~np.isnan(self.numbers_by_row)]

    @cached_property
    def is_numeric(self) -> bool:
        if self.is_structure:
            return False
        given = sum(count for text, count in self.counts.items() if text.lower() not in parse.NULL_WORDS)
        return len(self.numbers) >= NEARLY_ALL * given > 0

    @property
    def is_formatted(self) -> bool:
        """Whether most values are numbers with a unit or a currency sign, such as $12.50 or 12.5 kg."""
        return (
            not self.is_numeric
            and 2 * sum(bool(_FORMATTED.fullmatch(text)) for text in self.counts) > len(self.counts) > _MANY_VALUES
        )

    @property
    def is_whole(self) -> bool:
        return self.is_numeric and bool((self.numbers % 1 == 0).all())

    @property
    def is_probability(self) -> bool:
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
            # With a time's name, any number over 1e7 will do, which as epoch seconds is after April 1970.
            return not self._has_id_name and bool(is_epoch or (self._has_time_name and low > 1e7))
        tried = list(self.values.values())[:_MANY_VALUES]
        return sum(map(_is_time, tried)) >= NEARLY_ALL * len(tried)

    @property
    def is_day_number(self) -> bool:
        """Whether the values are dates as a spreadsheet saves them from cells that are formatted as numbers."""
        first, last = _SPREADSHEET_DAYS
        return (
            self.is_numeric and self._has_time_name and bool(first < self.numbers.min() and self.numbers.max() < last)
        )

    @property
    def is_id(self) -> bool:
        """Whether the field has an id's name, or is text or a running number that hardly repeats."""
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
        has_many = len(self.counts) > _MANY_VALUES and (self.is_whole or not self.is_numeric)
        return bool(_ID_WORDS & {words[0], words[-1]}) or self.name in ("index", "unnamed_0") or (numbered and has_many)


def _is_time(value: Any) -> bool:
    with suppress(ValueError):
        return (
            isinstance(value, date) or bool(DAY_OR_MONTH_FIRST.match(str(value))) or parse_timestamp(value) is not None
        )
    return False


def profile(documents: list[Document]) -> list[FieldProfile]:
    """Returns the events' fields in the order first seen, without the fields that are always missing."""
    fields: dict[str, FieldProfile] = {}
    for row, document in enumerate(documents):
        for path, value in _leaves(document.items(), "", MAX_DEPTH):
            if path and not parse.is_missing(value):
                if path not in fields:
                    fields[path] = FieldProfile(path, len(documents))
                fields[path].values[row] = value
    return [cleaned for raw in fields.values() if (cleaned := _drop_null_words(raw)).values]


def _drop_null_words(raw: FieldProfile) -> FieldProfile:
    """Drops words such as NA and None from among numbers, truth values or times. Elsewhere they may be categories."""
    cleaned = raw.without_null_words()
    return cleaned if cleaned is raw or not cleaned.values or cleaned.is_numeric or cleaned.is_time else raw


def _leaves(entries: Iterable[tuple[str, Any]], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yields the path and the value of each field within an object.

    Only the first entry is followed in a list of objects or lists, and in a list that holds a single float.
    """
    for key, value in entries:
        path = f"{prefix}{key}"
        yield from _keys_of_objects(path, value)
        while (
            key not in ATOMIC_KEYS
            and isinstance(value, list)
            and value
            and (isinstance(value[0], dict | list) or _is_one_number(value))
        ):
            path, value = f"{path}[0]", value[0]
        if isinstance(value, dict) and depth and key not in ATOMIC_KEYS and not _is_by_quantile(key, value):
            yield from _leaves(value.items(), f"{path}.", depth - 1)
        else:
            yield path, value


def _keys_of_objects(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields each key of a list of objects as a list of its own, with a path such as `slate[*].sku`."""
    if isinstance(value, str) and value.startswith("[{"):
        with suppress(ValueError):
            value = parse.structure(value)
    if isinstance(value, list) and len(value) > 1 and all(isinstance(entry, dict) for entry in value):
        for key in [key for key, first in value[0].items() if isinstance(first, str | int)]:
            yield f"{path}{EACH}.{key}", [entry.get(key) for entry in value]


def _is_by_quantile(key: str, value: dict[str, Any]) -> bool:
    """Whether an object is one field of quantiles. Under another name, keys such as p10 are fields of their own."""
    is_one_field = key == "quantiles" or any("." in str(name) for name in value)
    return is_one_field and all(QUANTILE_KEY.fullmatch(str(name)) for name in value)


def _is_one_number(value: list[Any]) -> bool:
    return len(value) == 1 and isinstance(value[0], float)
