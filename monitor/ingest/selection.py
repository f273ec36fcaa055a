"""Selects the events of the models that have their own topic, `format` or `where`, for `routing.EventRouter`.

Models that unpack messages in the same way share one `Selector`. It reads each filter's path once, and indexes the
events by their values there. Selecting for one more model is then a lookup.
"""

from collections.abc import Hashable, Iterable, Sequence, Set
from typing import cast

import numpy as np

from monitor.config.spelling import MISSING_WORDS
from monitor.core.arrays import Bools, Ints, stable_order
from monitor.ingest import parse
from monitor.ingest.adapters import unpack_all
from monitor.ingest.batch import Document
from monitor.ingest.calls import MAX_ROWS, ROW
from monitor.ingest.columns import Columns
from monitor.ingest.fields import FieldMapping
from monitor.ingest.objects import Dicts, Parsed
from monitor.ingest.paths import is_shared

ANY_MODEL = object()
"""A wildcard. It replaces a record's model name, or its value at a filter's path, where every model accepts it."""


class RowsByValue:
    """Finds the rows of a column that have some values, in time that depends only on how many rows that is."""

    def __init__(self, column: Sequence[Hashable]) -> None:
        self.codes = {value: code for code, value in enumerate(dict.fromkeys(column))}
        """The distinct values in order of their first rows, each with its number."""
        self._column = np.fromiter(map(self.codes.__getitem__, column), np.int64, len(column))
        self._order = stable_order(self._column)
        self._edges = [0, *np.bincount(self._column).cumsum().tolist()]

    def count(self, values: Iterable[Hashable]) -> int:
        return sum(self._edges[code + 1] - self._edges[code] for code in self._codes_of(values))

    def rows(self, values: Iterable[Hashable]) -> Ints:
        """Return the rows that have one of the values, in ascending order."""
        parts = [self._order[self._edges[code] : self._edges[code + 1]] for code in self._codes_of(values)]
        return parts[0] if len(parts) == 1 else np.sort(np.concatenate([self._order[:0], *parts]))

    def among(self, rows: Ints, values: Iterable[Hashable]) -> Ints:
        """Return those of the `rows` that have one of the values."""
        is_wanted = np.zeros(len(self.codes), bool)
        is_wanted[list(self._codes_of(values))] = True
        chosen: Ints = rows[is_wanted[self._column[rows]]]
        return chosen

    def _codes_of(self, values: Iterable[Hashable]) -> set[int]:
        return {self.codes[value] for value in values if value in self.codes}


class Selector:
    """Selects the events of the models that share a kind of event, a layout of messages and a path for `model`."""

    def __init__(self, parsed: Parsed, mapping: FieldMapping, models: Set[str]) -> None:
        contents, self.source = unpack_all(parsed, mapping), mapping.source
        self.events, self.bad_envelopes = contents.events, contents.bad_envelopes
        self._empty = np.array(contents.empty, np.int64)
        self._columns = Columns(self.events.objects, mapping)
        self.names = model_names(self._columns)
        self._by_name = RowsByValue([name if name in models or not name else ANY_MODEL for name in self.names])
        self._by_path: dict[str, RowsByValue] = {}
        self.is_taken = np.zeros(len(self.names), bool)
        self.is_row = np.zeros(len(self.names), bool)
        """Marks the events that are rows of a call. The others are whole messages, or stand for bad envelopes."""
        if self.source.has_rows:
            self.is_row = ~np.isin(self.events.indexes, list(self.bad_envelopes))
        self.meant_for: dict[int, str] = {}
        """The bad envelopes that pass a model's filter, each with that model."""

    @property
    def has_filter(self) -> bool:
        return bool(self._by_path)

    @property
    def split(self) -> Ints:
        """The index of each row's record."""
        indexes: Ints = self.events.indexes[self.is_row]
        return indexes

    def select(self, model: str, names: list[Hashable], mapping: FieldMapping) -> Ints:
        """Return the rows of `events` that pass a model's filter and give one of the model names that it accepts."""
        conditions: list[tuple[RowsByValue, list[Hashable]]] = [(self._by_name, names)]
        conditions += [(self._at(path), [*allowed, ANY_MODEL]) for path, allowed in mapping.where.items()]
        (narrowest, values), *others = sorted(conditions, key=lambda each: each[0].count(each[1]))
        rows = narrowest.rows(values)
        for column, values in others:
            rows = column.among(rows, values)
        if self.source.has_rows:
            self.meant_for |= dict.fromkeys(self.events.indexes[rows[~self.is_row[rows]]].tolist(), model)
            rows = rows[self.is_row[rows]]
            self.is_taken[rows] = True
        return rows

    @property
    def skipped_unless_selected(self) -> Ints:
        """The indexes of the records that hold no event and, if any of the models has a filter, of all events."""
        if not self.has_filter:
            return self._empty
        indexes = self.events.indexes
        unwanted = indexes[~np.isin(indexes, list(self.meant_for))] if self.meant_for else indexes
        return np.concatenate([self._empty, unwanted])

    def _at(self, path: str) -> RowsByValue:
        """Return the events, indexed by their values at a filter's path.

        A deleted database row with no value there passes any filter, since a delete may carry only the primary key.
        An unreadable row of a call passes too, since its values are unknown.
        """
        if path not in self._by_path:
            columns = self._columns
            column: list[Hashable] = [*columns.normalized(path)]
            if any(deleted := columns.with_defaults("retract", [None] * len(columns))):
                for row, (value, is_deleted) in enumerate(zip(columns.at_path(path), deleted, strict=True)):
                    if is_deleted and value in (None, ""):
                        column[row] = ANY_MODEL
            if columns.unreadable and not is_shared(path):
                for row in columns.unreadable:
                    column[row] = ANY_MODEL
            self._by_path[path] = RowsByValue(column)
        return self._by_path[path]


def row_keys(events: Parsed) -> Ints:
    """Return a number for each row of some calls, which is the same for all models that split the calls alike."""
    rows = np.array([row or 0 for row in events.objects.values(ROW, None)], np.int64)
    return events.indexes * MAX_ROWS + rows


def rows_left_over(
    selectors: list[Selector], is_taken_whole: Bools
) -> tuple[list[int], list[tuple[int, str, Document]]]:
    """Return the rows that no model took, as `Routed.filtered_rows` and `Routed.unknown_rows`.

    A row counts once, however many models have turned it down. It does not count if a model took its whole message.
    """
    filtered, unknown = list[int](), list[tuple[int, str, Document]]()
    by_list: dict[Hashable, list[Selector]] = {}
    for selector in sorted(selectors, key=lambda selector: not selector.has_filter):
        by_list.setdefault((selector.source.format, selector.source.each), []).append(selector)
    for alike in by_list.values():
        if all(selector.is_taken.all() for selector in alike):
            continue
        keys = [row_keys(selector.events) for selector in alike]
        counted = np.concatenate([own[selector.is_taken] for selector, own in zip(alike, keys, strict=True)])
        for selector, own in zip(alike, keys, strict=True):
            indexes, documents = selector.events.indexes, cast(Dicts, selector.events.objects).documents
            rows = np.flatnonzero(selector.is_row & ~is_taken_whole[indexes] & ~np.isin(own, counted))
            counted = np.concatenate([counted, own[rows]])
            if selector.has_filter:
                filtered += indexes[rows].tolist()
            else:
                unknown += [(int(indexes[row]), selector.names[row], documents[row]) for row in rows.tolist()]
    return filtered, unknown


def model_names(columns: Columns) -> list[str]:
    """Return the model name that each event gives, or an empty name."""
    if columns.is_absent_from_batch("model"):
        return [""] * len(columns)
    values = columns.raw("model")
    return [value if type(value) is str and value not in MISSING_WORDS else _as_name(value) for value in values]


def _as_name(value: object) -> str:
    try:
        return "" if value is None else parse.name(value) or ""
    except ValueError:
        return parse.short_repr(value)
