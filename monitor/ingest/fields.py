"""Finds a model's fields in its events, and reads them a column at a time.

`FieldMapping` says where each field is, according to the setting `fields`. `Columns` follows that mapping through a
batch of parsed events, and applies the parsers in parse.py. The decoder builds its tables from the resulting columns.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from monitor.aggregates.bins import MAX_MAGNITUDE
from monitor.config.model import EVENT_FIELDS, ModelSettings
from monitor.config.source import EACH, steps
from monitor.config.spelling import MISSING_WORDS
from monitor.core.arrays import Floats
from monitor.ingest.batch import Document, Kind
from monitor.ingest.envelopes import DEFAULTS, HEADERS, KEY, is_placeholder
from monitor.ingest.parse import MAX_ID_LENGTH, number, optional_id, structure

T = TypeVar("T")
_ABSENT = object()
_CACHEABLE_TYPES: tuple[set[type], ...] = (set(), {str}, {int}, {bool})
"""A column of one such type is parsed once per distinct value. Mixed types cannot be cached, because 1 == True."""


class FieldMapping:
    """Says where each field is in a model's predictions, or in its outcomes."""

    def __init__(self, settings: ModelSettings, kind: Kind) -> None:
        self.kind = kind
        self.source = settings.predictions if kind == "prediction" else settings.outcomes
        self.time = self.source.time or settings.time
        self.joins_by_unit = settings.labels.join_on == "unit"
        self._configured = settings.fields | self.source.fields
        self.plain_paths = [*self.source.where, *filter(None, [settings.weight])]
        """The paths that settings other than `fields` name."""
        if kind == "prediction":
            self.plain_paths += settings.labels.possible_where
        self._all_paths = [*self.plain_paths, *(path for paths in self._configured.values() for path in paths or ())]
        # A path in a composite id stays available to other fields: with `id: [customer, ts]`, `ts` is still read.
        self._taken_paths = {paths[0] for paths in self._configured.values() if paths and len(paths) == 1}

    @property
    def reads_key_or_headers(self) -> bool:
        """Whether decoding needs the key or the headers of a Kafka message."""
        return self.source.format == "cloudevents" or any(path.startswith((KEY, HEADERS)) for path in self._all_paths)

    @property
    def reads_key(self) -> bool:
        return any(path.startswith(KEY) for path in self._all_paths)

    def paths(self, name: str) -> tuple[str, ...]:
        """Return the paths of a field. Only a composite id or unit has more than one.

        A field has none if `fields` maps it to null, or if another field is mapped to its default path. With
        `fields: {score: prediction}`, for example, the field `prediction` has no path.
        """
        if name in self._configured:
            return self._configured[name] or ()
        return () if name in EVENT_FIELDS and name in self._taken_paths else (name,)

    def is_remapped(self, name: str) -> bool:
        """Return whether the setting `fields` gives the field a path of its own, or ignores it."""
        return name in self._configured


class Problem(NamedTuple):
    reason: str
    detail: str
    value: Any  # the value that could not be parsed, or None for any other problem


class Columns:
    """A batch of one model's events, read field by field. A field is read as one value per event.

    A bad value raises nothing. It reads as None, and `problems` keeps the first problem of each row. The
    decoder rejects those rows once all fields are read.

    The argument `under` names nested objects, such as `features`, in which to look first. For each of them, the nested
    value is tried and then the flat key `features.name`. The event's top level is tried last.
    The argument `absent` is the value to give for an event that lacks the field.
    """

    def __init__(self, documents: list[Document], mapping: FieldMapping) -> None:
        self.documents = documents
        self.mapping = mapping
        self.problems: dict[int, Problem] = {}
        # The event in an envelope may be a Parquet map, whose keys need not be text.
        self._keys = {key for key in set[object]().union(*documents) if isinstance(key, str)}
        self._nested_cache: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return len(self.documents)

    def read(
        self, name: str, parse: Callable[[Any], T], under: tuple[str, ...] = (), reason: str = ""
    ) -> list[T | None]:
        """Return a field's parsed values, with None where it is missing or bad. `reason` is that of a reject."""
        reason = reason or (f"bad_{name}" if name in EVENT_FIELDS else "bad_value")
        return self.parsed(self.raw(name, under), parse, reason, self.describe(name))

    def numbers(
        self, name: str, parse: Callable[[Any], float | None], under: tuple[str, ...] = (), reason: str = ""
    ) -> Floats:
        """Return a field's parsed values as an array, with NaN where it is missing or bad."""
        if not under and self.is_absent_from_batch(name):
            return np.full(len(self), np.nan)
        # A fast path for a column of plain numbers, none of which is too large.
        if parse is number and set(map(type, values := self.raw(name, under))) <= {float, int, NoneType}:
            with suppress(OverflowError):
                numbers = np.array(values, np.float64)
                if not (np.abs(numbers) >= MAX_MAGNITUDE).any():
                    return numbers
        return np.array(self.read(name, parse, under, reason), np.float64)

    def has(self, name: str, under: tuple[str, ...] = ()) -> list[bool]:
        """Return whether each event has the field, even if its value is null."""
        return [value is not _ABSENT for value in self.raw(name, under, _ABSENT)]

    def is_absent_from_batch(self, name: str) -> bool:
        """Return True if the events' keys show that none has the field. False does not prove that any has it."""
        paths = self.mapping.paths(name)
        has_defaults = self.mapping.source.format != "plain"
        return not (has_defaults or any(path in self._keys or steps(path)[0] in self._keys for path in paths))

    def raw(self, name: str, under: tuple[str, ...] = (), absent: object = None) -> list[Any]:
        """Return a field's unparsed values. `under` is ignored for a field whose path is configured."""
        paths, under = self.mapping.paths(name), () if self.mapping.is_remapped(name) else under
        if under and (nested_values := _get_from_all(self._nested(under[0]), name)):
            return self.with_defaults(name, nested_values, absent)
        values = self.at_path(paths[0], absent) if paths else [absent] * len(self)
        for parent in reversed(under):
            if (flattened := f"{parent}.{name}") in self._keys:
                values = [d.get(flattened, value) for d, value in zip(self.documents, values, strict=True)]
            if parent in self._keys:
                values = [
                    nested[name] if type(nested) is dict and name in nested else value
                    for nested, value in zip(self._nested(parent), values, strict=True)
                ]
        return self.with_defaults(name, values, absent)

    def at_path(self, path: str, absent: object = None) -> list[Any]:
        """Return the values at a path. A key spelled like the whole path, as in a CSV header, takes precedence."""
        route = steps(path)
        if len(route) > 1 and route[0] in self._keys:
            follow = _follow_each if EACH in route else _follow
            return [d[path] if path in d else follow(d, route, absent) for d in self.documents]
        if path not in self._keys:
            return [absent] * len(self)
        return _get_from_all(self.documents, path) or [d.get(path, absent) for d in self.documents]

    def interleaved(self, names: list[str], under: tuple[str, ...]) -> Iterator[Any]:
        """Iterate over what `raw` gives for several fields, event by event, which is faster than field by field.

        This fast path needs several fields under their default names, all in the same object of every plain event.
        Otherwise it raises KeyError or TypeError, possibly midway, and the caller must use `raw`.
        """
        parents = [key for key in self._keys if key.partition(".")[0] in under]
        has_default_paths = all(
            self.mapping.paths(name) == steps(name) and not self.mapping.is_remapped(name) for name in names
        )
        is_plain = self.mapping.source.format == "plain"
        if len(names) < 2 or not has_default_paths or not is_plain or (parents and under[0] not in parents):
            raise KeyError(names)
        return chain.from_iterable(map(itemgetter(*names), self._nested(under[0]) if parents else self.documents))

    def with_defaults(self, name: str, values: list[Any], absent: object = None) -> list[Any]:
        """Fill the gaps in a field's values from the events' envelopes, such as `ts` from a CloudEvent's time.

        A placeholder, such as the 1970 timestamp in a row that Debezium deleted, counts as a gap.
        """
        if self.mapping.source.format == "plain":
            return values
        return [
            defaults[name]
            if defaults.get(name) is not None and (value in (None, "", absent) or is_placeholder(value, defaults))
            else value
            for value, defaults in zip(values, map(itemgetter(DEFAULTS), self.documents), strict=True)
        ]

    def parsed(self, values: list[Any], parse: Callable[[Any], T], reason: str, field: str) -> list[T | None]:
        """Parse one value per event. A bad value rejects its row for `reason`, with a detail that names `field`."""
        types = set(map(type, values)) - {NoneType}
        # A fast path for ids that are already valid text.
        if parse is optional_id and types == {str} and _are_valid_ids(values):
            return values
        # Values that repeat, such as classes and categories, are parsed once each.
        if types in _CACHEABLE_TYPES and len(distinct := set(values)) <= len(values) // 2:
            with suppress(ValueError):
                by_value = {value: None if value is None else parse(value) for value in distinct}
                return list(map(by_value.__getitem__, values))
        results: list[T | None] = [None] * len(values)
        for row, value in enumerate(values):
            if value is not None:
                try:
                    results[row] = parse(value)
                except ValueError as error:
                    self.reject(row, reason, f"{field}: {error}", value)
        return results

    def describe(self, name: str) -> str:
        """Return what a message calls a field: its path in the user's events."""
        return " and ".join(self.mapping.paths(name)) or name

    def reject(self, row: int, reason: str, detail: str, value: Any = None) -> None:
        """Mark a row as rejected, unless an earlier problem has done so."""
        self.problems.setdefault(row, Problem(reason, detail, value))

    def _nested(self, key: str) -> list[Any]:
        if key not in self._nested_cache:
            self._nested_cache[key] = self.at_path(key)
        return self._nested_cache[key]


def _are_valid_ids(texts: list[str | None]) -> bool:
    return MISSING_WORDS.isdisjoint(texts) and max(map(len, filter(None, texts))) <= MAX_ID_LENGTH


def _get_from_all(objects: list[Any], key: str) -> list[Any] | None:
    """Return each object's value for `key`, or None if any lacks it. This is the usual case, without a Python loop."""
    try:
        return list(map(itemgetter(key), objects))
    except (KeyError, TypeError):
        return None


def _follow(node: Any, route: tuple[str | int, ...], absent: object) -> Any:
    for step in route:
        if not isinstance(node, list if isinstance(step, int) else dict):
            return absent
        try:
            node = node[step]  # type: ignore[index]
        except LookupError:
            return absent
    return node


def _follow_each(node: Any, route: tuple[str | int, ...], absent: object) -> Any:
    """Follow a path such as `slate[*].sku`, which gives a list.

    An entry that lacks the rest of the path gives None, so that the entries after it keep their ranks.
    """
    if EACH not in route:
        return _follow(node, route, absent)
    split = route.index(EACH)
    entries = _follow(node, route[:split], None)
    with suppress(ValueError):
        entries = structure(entries)
    return [_follow_each(entry, route[split + 1 :], None) for entry in entries] if isinstance(entries, list) else absent
