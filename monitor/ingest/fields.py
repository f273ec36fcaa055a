"""Where a model's fields are in its events, and reading them a column at a time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from types import NoneType
from typing import Any, TypeVar

import numpy as np

from monitor.aggregates.bins import LARGEST
from monitor.config.model import EVENT_FIELDS, ModelSettings
from monitor.config.source import EACH, steps
from monitor.config.spelling import MISSING_WORDS
from monitor.core.arrays import Floats
from monitor.ingest.batch import Document, Kind
from monitor.ingest.envelopes import DEFAULTS, HEADERS, KEY, is_filler
from monitor.ingest.parse import MAX_ID_LENGTH, number, optional_id, structure

T = TypeVar("T")
_ABSENT = object()
_PARSED_ONCE: tuple[set[type], ...] = (set(), {str}, {int}, {bool})


class FieldMapping:
    """Of a model's predictions, or of its outcomes."""

    def __init__(self, settings: ModelSettings, kind: Kind) -> None:
        self.kind = kind
        self.source = settings.predictions if kind == "prediction" else settings.outcomes
        self.time = self.source.time or settings.time
        self._given = settings.fields | self.source.fields
        self._stated = [*self.source.where, *(path for paths in self._given.values() for path in paths or ())]
        # A part of an id, such as the time, stays what it is.
        self._claimed = {paths[0] for paths in self._given.values() if paths and len(paths) == 1}

    @property
    def reads_envelope(self) -> bool:
        """That is, a message's key or headers."""
        return self.source.format == "cloudevents" or any(path.startswith((KEY, HEADERS)) for path in self._stated)

    @property
    def reads_key(self) -> bool:
        return any(path.startswith(KEY) for path in self._stated)

    def paths(self, name: str) -> tuple[str, ...]:
        """Empty for a field that is ignored, or whose usual place `fields` gives to another."""
        if name in self._given:
            return self._given[name] or ()
        return () if name in EVENT_FIELDS and name in self._claimed else (name,)

    def is_moved(self, name: str) -> bool:
        return name in self._given


class Columns:
    """Some events of one model. `problems` gathers the first thing wrong with each, as (reason, detail)."""

    def __init__(self, documents: list[Document], mapping: FieldMapping) -> None:
        self.documents = documents
        self.mapping = mapping
        self.problems: dict[int, tuple[str, str]] = {}
        # An envelope's event may be a Parquet map, whose keys need not be text.
        self._keys = {key for key in set[object]().union(*documents) if isinstance(key, str)}
        self._held: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return len(self.documents)

    def at(self, path: str, absent: object = None) -> list[Any]:
        """A key spelt like the whole path, as in a CSV header, comes before the path's steps."""
        route = steps(path)
        if len(route) > 1 and route[0] in self._keys:
            follow = _follow_each if EACH in route else _follow
            return [d[path] if path in d else follow(d, route, absent) for d in self.documents]
        if path not in self._keys:
            return [absent] * len(self)
        return _in_all(self.documents, path) or [d.get(path, absent) for d in self.documents]

    def raw(self, name: str, under: tuple[str, ...] = (), absent: object = None) -> list[Any]:
        """Looks in each of the objects `under`, then at the top level, unless `fields` says where."""
        paths, under = self.mapping.paths(name), () if self.mapping.is_moved(name) else under
        if under and (everywhere := _in_all(self._holders(under[0]), name)):
            return self.or_default(name, everywhere, absent)
        found = self.at(paths[0], absent) if paths else [absent] * len(self)
        for holder in reversed(under):
            if (flattened := f"{holder}.{name}") in self._keys:
                found = [d.get(flattened, value) for d, value in zip(self.documents, found, strict=True)]
            if holder in self._keys:
                found = [
                    inner[name] if type(inner) is dict and name in inner else value
                    for inner, value in zip(self._holders(holder), found, strict=True)
                ]
        return self.or_default(name, found, absent)

    def together(self, names: list[str], under: tuple[str, ...]) -> Iterator[Any]:
        """What `raw` gives for those names, event by event. Raises KeyError or TypeError if they are apart."""
        holders = [key for key in self._keys if key.partition(".")[0] in under]
        usual = all(self.mapping.paths(name) == steps(name) and not self.mapping.is_moved(name) for name in names)
        if (
            len(names) < 2
            or not usual
            or (holders and under[0] not in holders)
            or self.mapping.source.format != "plain"
        ):
            raise KeyError(names)
        return chain.from_iterable(map(itemgetter(*names), self._holders(under[0]) if holders else self.documents))

    def or_default(self, name: str, found: list[Any], absent: object = None) -> list[Any]:
        """Fills the gaps with what the events' envelopes offer."""
        if self.mapping.source.format == "plain":
            return found
        offers = (document[DEFAULTS] for document in self.documents)
        return [
            offer[name] if offer.get(name) is not None and (own in (None, "", absent) or is_filler(own, offer)) else own
            for own, offer in zip(found, offers, strict=True)
        ]

    def lacks(self, name: str) -> bool:
        """A quick way to tell that no event has the field."""
        paths = self.mapping.paths(name)
        offered = self.mapping.source.format != "plain"
        return not (offered or any(path in self._keys or steps(path)[0] in self._keys for path in paths))

    def has(self, name: str, under: tuple[str, ...] = ()) -> list[bool]:
        """True also where the field is null."""
        return [value is not _ABSENT for value in self.raw(name, under, _ABSENT)]

    def read(self, name: str, parse: Callable[[Any], T], under: tuple[str, ...] = ()) -> list[T | None]:
        reason = f"bad_{name}" if name in EVENT_FIELDS else "bad_value"
        return self.parsed(self.raw(name, under), parse, reason, self.describe(name))

    def numbers(self, name: str, parse: Callable[[Any], float | None], under: tuple[str, ...] = ()) -> Floats:
        """As `read`, with NaN for what is absent."""
        if not under and self.lacks(name):
            return np.full(len(self), np.nan)
        if parse is number and set(map(type, values := self.raw(name, under))) <= {float, int, NoneType}:
            with suppress(OverflowError):
                if not (np.abs(found := np.array(values, np.float64)) >= LARGEST).any():
                    return found
        return np.array(self.read(name, parse, under), np.float64)

    def parsed(self, values: list[Any], parse: Callable[[Any], T], reason: str, place: str) -> list[T | None]:
        kinds = set(map(type, values)) - {NoneType}
        if parse is optional_id and kinds == {str} and _are_ids(values):
            return values
        # What repeats, such as classes and categories, is parsed once. One type at a time: 1 and True are one key.
        if kinds in _PARSED_ONCE and len(distinct := set(values)) <= len(values) // 2:
            with suppress(ValueError):
                known = {value: None if value is None else parse(value) for value in distinct}
                return list(map(known.__getitem__, values))
        found: list[T | None] = [None] * len(values)
        for row, value in enumerate(values):
            if value is not None:
                try:
                    found[row] = parse(value)
                except ValueError as error:
                    self.reject(row, reason, f"{place}: {error}")
        return found

    def describe(self, name: str) -> str:
        return " and ".join(self.mapping.paths(name)) or name

    def reject(self, row: int, reason: str, detail: str) -> None:
        self.problems.setdefault(row, (reason, detail))

    def _holders(self, key: str) -> list[Any]:
        if key not in self._held:
            self._held[key] = self.at(key)
        return self._held[key]


def _are_ids(texts: list[str | None]) -> bool:
    return MISSING_WORDS.isdisjoint(texts) and max(map(len, filter(None, texts))) <= MAX_ID_LENGTH


def _in_all(objects: list[Any], key: str) -> list[Any] | None:
    """Each one's value, if each is an object that has one. That is the usual case, and needs no loop in Python."""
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
    """An entry that lacks the rest of the path gives None, so that those after it keep their places."""
    if EACH not in route:
        return _follow(node, route, absent)
    at = route.index(EACH)
    entries = _follow(node, route[:at], None)
    with suppress(ValueError):
        entries = structure(entries)
    return [_follow_each(entry, route[at + 1 :], None) for entry in entries] if isinstance(entries, list) else absent
