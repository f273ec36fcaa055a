"""Reads a batch of one model's parsed events, a field at a time.

`Columns` finds each field through a `FieldMapping`, and applies the parsers in parse.py. The decoder builds its tables
from the resulting columns.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from monitor.aggregates.bins import MAX_MAGNITUDE
from monitor.config.fields import EVENT_FIELDS
from monitor.config.source import EACH, steps
from monitor.config.spelling import MISSING
from monitor.core.arrays import Bools, Floats, Ints
from monitor.ingest.batch import Document, Unreadable
from monitor.ingest.calls import MESSAGE, PROBLEM, ROW
from monitor.ingest.envelopes import DEFAULTS, is_placeholder
from monitor.ingest.fields import INPUT_PARENTS, NEVER_ZERO, FieldMapping
from monitor.ingest.objects import ABSENT, Dicts, Objects
from monitor.ingest.parse import category, flag, normalize, number, short_repr
from monitor.ingest.paths import IN_MESSAGE, follow, follow_each, is_shared, leading_keys, value_at
from monitor.ingest.presence import UNSENT, Presence, ProtobufMessage, blanked, presences
from monitor.ingest.usual import NUMBER_TYPES, parse_usual, set_aside

T = TypeVar("T")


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

    def __init__(self, objects: Objects, mapping: FieldMapping) -> None:
        self.mapping = mapping
        self.problems: dict[int, Problem] = {}
        self._objects = objects
        self._size = len(objects)
        self._keys = objects.keys
        self._nested_cache: dict[tuple[str, ...], Objects] = {(): objects}

    def __len__(self) -> int:
        return self._size

    @property
    def documents(self) -> list[Document]:
        """The whole events, which must have been parsed into dicts."""
        assert isinstance(self._objects, Dicts)
        return self._objects.documents

    def read(
        self, name: str, parse: Callable[[Any], T], under: tuple[str, ...] = (), reason: str = ""
    ) -> list[T | None]:
        """Return a field's parsed values, with None where it is missing or bad. `reason` is that of a reject."""
        return self.parsed(self.raw(name, under), parse, reason or _reason(name), self.describe(name))

    def numbers(
        self, name: str, parse: Callable[[Any], float | None], under: tuple[str, ...] = (), reason: str = ""
    ) -> Floats:
        """Return a field's parsed values as an array, with NaN where it is missing or bad."""
        if not under and self.is_absent_from_batch(name):
            return np.full(len(self), np.nan)
        values, reason = self.raw(name, under), reason or _reason(name)
        if parse is number:
            # Plain numbers are converted at once. Only the other values, and those that are too large, are parsed.
            usual, odd_rows = set_aside(values, NUMBER_TYPES)
            if len(odd_rows) <= len(values) // 2:
                with suppress(OverflowError):
                    numbers = np.fromiter(usual, np.float64, len(usual))
                    if rows := odd_rows + np.flatnonzero(np.abs(numbers) >= MAX_MAGNITUDE).tolist():
                        parsed = self.parsed([values[row] for row in rows], parse, reason, self.describe(name), rows)
                        numbers[rows] = np.array(parsed, np.float64)
                    return numbers
        return np.fromiter(self.parsed(values, parse, reason, self.describe(name)), np.float64, len(values))

    def normalized(self, path: str) -> list[str | float]:
        """Return the values at a path in the form in which a filter compares them."""
        texts = self.parsed(self.at_path(path), category, "", path)
        by_text = {text: normalize(text or MISSING) for text in set(texts)}
        return list(map(by_text.__getitem__, texts))

    def has(self, name: str, under: tuple[str, ...] = ()) -> list[bool]:
        """Return whether each event has the field, even if its value is null."""
        return [value is not ABSENT for value in self.raw(name, under, ABSENT)]

    def is_absent_from_batch(self, name: str) -> bool:
        """Return True if the events' keys show that none has the field. False does not prove that any has it."""
        paths = self.mapping.paths(name)
        has_defaults = not self.mapping.source.is_plain
        return not (has_defaults or any(path in self._keys or steps(path)[0] in self._keys for path in paths))

    def raw(self, name: str, under: tuple[str, ...] = (), absent: object = None) -> list[Any]:
        """Return a field's unparsed values. `under` is ignored for a field whose path is configured."""
        values = self._own_values(name, under, absent)
        if self.has_protobuf and under != INPUT_PARENTS:
            values = blanked(values, self._is_unset(name, under))
        return self.with_defaults(name, values, absent)

    @cached_property
    def has_protobuf(self) -> bool:
        """Whether some event is, or is part of, a Protobuf message."""
        if not isinstance(self._objects, Dicts):
            return False
        messages = self._objects.values(MESSAGE) if self.mapping.source.has_rows else self.documents
        return ProtobufMessage in set(map(type, messages))

    def presence(self, name: str, under: tuple[str, ...] = ()) -> Ints:
        """Return the `Presence` of a field in each event."""
        nested = [] if self.mapping.is_remapped(name) else [f"{parent}.{name}" for parent in under]
        found = np.zeros(len(self), np.int64)
        for path in (*nested, *self.mapping.paths(name)[:1]):
            found = np.where(found == Presence.NO_FIELD, self._presence_at(path), found)
        return found

    def is_zero_by_default(self, path: str) -> Bools:
        """Return whether the value at a path is a plain Protobuf field at 0, which may not have been set."""
        return np.asarray(self._presence_at(path) == Presence.ZERO)

    def _presence_at(self, path: str) -> Ints:
        parent, _, key = (path := self.mapping.own_path(path)).rpartition(".")
        if not self.has_protobuf or not (is_shared(path) or steps(path)[0] in self._keys):
            return np.zeros(len(self), np.int64)
        return presences(self.at_path(parent) if parent else self.documents, key)

    def _is_unset(self, name: str, under: tuple[str, ...]) -> Bools:
        if missing := self.mapping.counts_as_missing(name):
            return np.isin(self.presence(name, under), missing)
        if self.mapping.kind == "outcome" and name in self.mapping.outcome_fields:
            # A retraction would otherwise be followed by the label 0.
            is_retraction: Bools = self.numbers("retract", flag) == 1
            return np.isin(self.presence(name, under), UNSENT) & is_retraction
        return np.zeros(len(self), bool)

    def _own_values(self, name: str, under: tuple[str, ...], absent: object) -> list[Any]:
        paths, under = self.mapping.paths(name), () if self.mapping.is_remapped(name) else under
        parents = [parent for parent in under if parent in self._keys]
        if parents and parents[0] == under[0] and (nested_values := self._nested(under[0]).values_of_all(name)):
            return nested_values
        values = self.at_path(paths[0], absent) if paths else [absent] * len(self)
        for parent in reversed(under):
            values = _overlaid(values, self._objects, f"{parent}.{name}")
            if parent in parents:
                values = _overlaid(values, self._nested(parent), name)
        return values

    def at_path(self, path: str, absent: object = None) -> list[Any]:
        """Return the values at a path. A key spelled like the whole path, as in a CSV header, takes precedence."""
        route = steps(path := self.mapping.own_path(path))
        if self.mapping.source.has_rows and is_shared(path):
            return self._shared_values(path, absent)
        if len(route) == 1 or route[0] not in self._keys:
            return self._objects.values(path, absent) if path in self._keys else [absent] * len(self)
        *parents, key = leading_keys(route)
        if rest := route[len(parents) + 1 :]:
            find = follow_each if EACH in rest else follow
            values = [find(value, rest, absent) for value in self._nested(*parents).values(key, None)]
        else:
            values = self._nested(*parents).values(key, absent)
        return _overlaid(values, self._objects, path)

    def interleaved(self, names: list[str], under: tuple[str, ...]) -> Iterator[Any]:
        """Iterate over what `raw` gives for several fields, event by event, which is faster than field by field.

        This fast path needs several fields under their default names, all in the same object of every plain event.
        Otherwise it raises KeyError, possibly midway, and the caller must use `raw`.
        """
        parents = [key for key in self._keys if key.partition(".")[0] in under]
        has_default_paths = all(
            self.mapping.paths(name) == steps(name) and not self.mapping.is_remapped(name) for name in names
        )
        is_plain = self.mapping.source.format == "plain"
        if len(names) < 2 or not has_default_paths or not is_plain or (parents and under[0] not in parents):
            raise KeyError(names)
        return (self._nested(under[0]) if parents else self._objects).interleaved(names)

    def with_defaults(self, name: str, values: list[Any], absent: object = None) -> list[Any]:
        """Fill the gaps in a field's values from the events' envelopes, such as `ts` from a CloudEvent's time.

        A placeholder, such as the 1970 timestamp in a row that Debezium deleted, counts as a gap.
        """
        if self.mapping.inherits(name) and any(gaps := [value in (None, "", absent) for value in values]):
            shared = self._shared_values(IN_MESSAGE + name, absent)
            if self.has_protobuf and name in NEVER_ZERO:
                shared = blanked(shared, self.is_zero_by_default(IN_MESSAGE + name))
            inherited = zip(values, shared, gaps, strict=True)
            values = [other if is_gap and other is not absent else value for value, other, is_gap in inherited]
        if self.mapping.source.format == "plain":
            return values
        return [
            defaults[name]
            if defaults.get(name) is not None and (value in (None, "", absent) or is_placeholder(value, defaults))
            else value
            for value, defaults in zip(values, self._objects.values(DEFAULTS), strict=True)
        ]

    def parsed(
        self, values: list[Any], parse: Callable[[Any], T], reason: str, field: str, rows: Sequence[int] = ()
    ) -> list[T | None]:
        """Parse a value for each event, or for each of the `rows`.

        A bad value rejects its row for `reason`, with a detail that names `field`.
        """
        results, odd_rows = parse_usual(values, parse)
        for at in odd_rows:
            try:
                results[at] = None if values[at] is None else parse(values[at])
            except ValueError as error:
                results[at] = None
                detail = f"{field}: {error}"
                is_list = type(values[at]) is list and str(error).startswith(short_repr(values[at]))
                if is_list and not self.mapping.source.has_rows:
                    detail += "; if each entry is an event, set `each`"
                self.reject(rows[at] if rows else at, reason, detail, values[at])
        return results

    def describe(self, name: str) -> str:
        """Return what a message calls a field: its path in the user's events."""
        return " and ".join(self.mapping.paths(name)) or name

    def reject(self, row: int, reason: str, detail: str, value: Any = None) -> None:
        """Mark a row as rejected, unless an earlier problem has done so."""
        self.problems.setdefault(row, Problem(reason, detail, value))

    @cached_property
    def row_numbers(self) -> list[int | None]:
        """Each event's number within its call, or None if it is its message's only event."""
        return self._objects.values(ROW, None) if self.mapping.source.has_rows else [None] * len(self)

    @cached_property
    def unreadable(self) -> dict[int, Unreadable]:
        """The rows that their adapter could not read."""
        problems = enumerate(self._objects.values(PROBLEM) if self.mapping.source.has_rows else ())
        return {row: problem for row, problem in problems if isinstance(problem, Unreadable)}

    def _shared_values(self, path: str, absent: object) -> list[Any]:
        """Return the values at a path that leads out of the row. The path is followed once for each call."""
        values, call, value = [], None, absent
        for event in self.documents:
            if (own := event.get(MESSAGE, event)) is not call:
                call, value = own, value_at(event, path, absent)
            values.append(value)
        return values

    def _nested(self, *keys: str) -> Objects:
        if keys not in self._nested_cache:
            self._nested_cache[keys] = self._nested(*keys[:-1]).nested(keys[-1])
        return self._nested_cache[keys]


def _reason(name: str) -> str:
    return f"bad_{name}" if name in EVENT_FIELDS else "bad_value"


def _overlaid(values: list[Any], objects: Objects, key: str) -> list[Any]:
    """Return the objects' values of a key, and the entry of `values` for an object that lacks the key."""
    if key not in objects.keys:
        return values
    if (own := objects.values_of_all(key)) is not None:
        return own
    return [other if value is ABSENT else value for value, other in zip(objects.values(key), values, strict=True)]
