"""Decides which models each parsed record belongs to, and whether as a prediction or an outcome.

The work for a record does not grow with the number of models. An envelope is unwrapped once, and a model's name or a
filter's path is read once. Each model then looks up its records by those values.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from monitor.config.model import ModelSettings
from monitor.config.source import Format
from monitor.config.spelling import MISSING_WORDS
from monitor.core.arrays import Ints, stable_order
from monitor.ingest import parse
from monitor.ingest.batch import KINDS, Kind, Records, Share, Unreadable
from monitor.ingest.envelopes import UNWRAPPERS
from monitor.ingest.fields import Columns, FieldMapping
from monitor.ingest.objects import Dicts, Parsed
from monitor.ingest.structs import Wanted, wanted_keys

_ANY_MODEL = object()
"""Stands for a record's model name, or its value at a filter's path, if no model turns the record down for it."""


@dataclass
class Routed:
    """Where a batch's records belong, by their index in it. One record may be an event of several models."""

    events: list[tuple[str, Kind, Parsed]] = field(default_factory=list)
    """The events of each model and kind."""
    bad_envelopes: dict[int, tuple[str, Kind, Unreadable]] = field(default_factory=dict)
    """The records that no model took because of a bad envelope, each with a model that failed to unwrap it."""
    unknown: dict[int, str] = field(default_factory=dict)
    """The other records that belong to no model, each with the model name that it gives, or an empty name."""
    skipped: int = 0
    """The number of records that are left out on purpose: filtered by `where`, or holding no event."""
    filtered: list[Ints] = field(default_factory=list)
    """The skipped records that are not tombstones."""

    def cut_to(self, share: Share) -> "Routed":
        """Return what a share has of these records."""
        events = [each for each in self.events if share.models is None or each[0] in share.models]
        return Routed(events) if share.is_reread else replace(self, events=events)

    def unclaimed(self) -> Iterator[tuple[str, Ints]]:
        """Yield the records that no model took and that another model might, each group with its reason."""
        yield from (("skipped", indexes) for indexes in self.filtered if len(indexes))
        for reason, rejected in (("unknown_model", self.unknown), ("bad_envelope", self.bad_envelopes)):
            if rejected:
                yield reason, np.fromiter(rejected, np.int64, len(rejected))


@dataclass(frozen=True)
class Readers:
    """The models that read one source."""

    selecting: list[tuple[str, FieldMapping]]
    """The models that select their events, each with the mapping of the kind of event that it expects here."""
    plain: dict[str, FieldMapping]
    """The models that get the remaining records that name them."""
    wanted: Wanted
    """The keys that any of the models reads."""
    has_envelopes: bool

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self.selecting} | self.plain.keys()


class EventRouter:
    """Decides which models each record belongs to.

    A model with its own topic, envelope format or `where` filter selects its events, and several models may select the
    same record. Each remaining record goes to the model that its `model` field names. A record may omit that field if
    only one model could be meant.

    `removed` has the models that have left the configuration, each with those that ran beside it. These do not select
    the records that name the removed model, just as they did not before.
    """

    def __init__(self, models: Mapping[str, ModelSettings], removed: Mapping[str, Set[str]] | None = None) -> None:
        removed = removed or {}
        self._known_names = models.keys() | removed.keys()
        self._accepted_names = {
            name: [name, _ANY_MODEL, *(other for other, beside in removed.items() if name not in beside)]
            for name in models
        }
        self.mappings = {(name, kind): FieldMapping(model, kind) for name, model in models.items() for kind in KINDS}
        self._readers: dict[tuple[str | None, Kind | None], Readers] = {}

    def readers(self, records: Records) -> Iterator[tuple[str, Kind]]:
        """Yield each model that reads the records' source, with the kind of event that it expects there."""
        for (name, kind), mapping in self.mappings.items():
            topics = mapping.source.topics
            if (records.topic in topics) if topics and records.topic else (kind == records.kind):
                yield name, kind

    def readers_of(self, records: Records) -> Readers:
        """Return the readers of the records' source. They are worked out once for each source."""
        if (source := (records.topic, records.kind)) not in self._readers:
            selecting, plain, routes = [], {}, set[tuple[str, ...]]([("model",)])
            for name, kind in self.readers(records):
                mapping = self.mappings[name, kind]
                routes |= mapping.routes()
                if mapping.source.where or mapping.source.format != "plain" or records.topic in mapping.source.topics:
                    selecting.append((name, mapping))
                else:
                    plain[name] = mapping
            has_envelopes = any(mapping.source.format != "plain" for _, mapping in selecting)
            self._readers[source] = Readers(selecting, plain, wanted_keys(routes), has_envelopes)
        return self._readers[source]

    def route(self, parsed: Parsed, records: Records) -> Routed:
        """Route the parsed records. They must be `Dicts` if the source's readers have envelopes."""
        readers, routed = self.readers_of(records), Routed()
        is_selected, is_skipped = np.zeros((2, len(records.payloads)), bool)
        # Models that find the event and its model's name in the same way share the work of selecting.
        selectors: dict[Hashable, _Selector] = {}
        last_reader: dict[_Selector, tuple[str, Kind]] = {}
        for name, mapping in readers.selecting:
            if (way := (mapping.kind, mapping.source.format, mapping.paths("model"))) not in selectors:
                selectors[way] = _Selector(parsed, mapping, self._known_names)
            selector = selectors[way]
            last_reader.pop(selector, None)
            last_reader[selector] = name, mapping.kind
            if len(rows := selector.select(self._accepted_names[name], mapping)):
                routed.events.append((name, mapping.kind, events := selector.events.take(rows)))
                is_selected[events.indexes] = True

        bad_envelopes: dict[int, tuple[str, Kind, Unreadable]] = {}
        for selector, (name, kind) in last_reader.items():
            is_skipped[selector.skipped_unless_selected] = True
            bad_envelopes |= {index: (name, kind, problem) for index, problem in selector.bad_envelopes.items()}

        remaining = parsed.take(np.flatnonzero(~is_selected[parsed.indexes])) if selectors else parsed
        for name, rows in _group_by_model(remaining, readers.plain, records.kind or "prediction"):
            if name in readers.plain:
                routed.events.append((name, readers.plain[name].kind, remaining.take(rows)))
                continue
            indexes = remaining.indexes[rows]
            routed.filtered.append(indexes[is_skipped[indexes]])
            routed.skipped += len(routed.filtered[-1])
            for index in indexes[~is_skipped[indexes]].tolist():
                if index in bad_envelopes:
                    routed.bad_envelopes[index] = bad_envelopes[index]
                else:
                    routed.unknown[index] = name
        return routed


class _RowsByValue:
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


class _Selector:
    """Selects the events of the models that share a kind of event, an envelope format and a path for `model`."""

    def __init__(self, parsed: Parsed, mapping: FieldMapping, models: Set[str]) -> None:
        self.events, self._empty, self.bad_envelopes = _unwrap(parsed, mapping.source.format, mapping.kind)
        self._columns = Columns(self.events.objects, mapping)
        self._by_name = _RowsByValue([name if name in models else _ANY_MODEL for name in _model_names(self._columns)])
        self._by_path: dict[str, _RowsByValue] = {}

    def select(self, names: list[Hashable], mapping: FieldMapping) -> Ints:
        """Return the rows of `events` that pass a model's filter and give one of the model names that it accepts."""
        conditions: list[tuple[_RowsByValue, list[Hashable]]] = [(self._by_name, names)]
        conditions += [(self._at(path), [*allowed, _ANY_MODEL]) for path, allowed in mapping.where.items()]
        (narrowest, values), *others = sorted(conditions, key=lambda each: each[0].count(each[1]))
        rows = narrowest.rows(values)
        for column, values in others:
            rows = column.among(rows, values)
        return rows

    @property
    def skipped_unless_selected(self) -> Ints:
        """The indexes of the records that hold no event and, if any of the models has a filter, of all events."""
        return np.concatenate([self._empty, self.events.indexes]) if self._by_path else self._empty

    def _at(self, path: str) -> _RowsByValue:
        """A deleted database row passes a filter if it has no value there: a delete may carry only the primary key."""
        if path not in self._by_path:
            columns = self._columns
            column: list[Hashable] = [*columns.normalized(path)]
            if any(deleted := columns.with_defaults("retract", [None] * len(columns))):
                for row, (value, is_deleted) in enumerate(zip(columns.at_path(path), deleted, strict=True)):
                    if is_deleted and value in (None, ""):
                        column[row] = _ANY_MODEL
            self._by_path[path] = _RowsByValue(column)
        return self._by_path[path]


def _unwrap(parsed: Parsed, envelope: Format, kind: Kind) -> tuple[Parsed, Ints, dict[int, Unreadable]]:
    """Return the events in some records, the indexes of the records that hold none, and the bad envelopes by index."""
    if envelope not in UNWRAPPERS:
        return parsed, parsed.indexes[:0], {}
    unwrap, indexes = UNWRAPPERS[envelope], parsed.indexes
    results = [unwrap(message, kind) for message in cast(Dicts, parsed.objects).documents]
    events = {row: result for row, result in enumerate(results) if isinstance(result, dict)}
    return (
        Parsed(indexes[list(events)], Dicts(list(events.values()))),
        indexes[[row for row, result in enumerate(results) if result is None]],
        {int(indexes[row]): result for row, result in enumerate(results) if isinstance(result, Unreadable)},
    )


def _group_by_model(parsed: Parsed, models: Mapping[str, FieldMapping], kind: Kind) -> list[tuple[str, Ints]]:
    """Return the rows of the records by the model that they name, which need not be one of `models`.

    Each model may map `model` to a different path. The first path whose value is one of `models` decides.
    """
    if not len(parsed.indexes):
        return []
    mappings = list(models.values()) or [FieldMapping(ModelSettings(), kind)]
    distinct = {mapping.paths("model"): mapping for mapping in mappings}.values()
    names, *other_fields = (_model_names(Columns(parsed.objects, mapping)) for mapping in distinct)
    for others in other_fields:
        names = [name if name in models or not other else other for name, other in zip(names, others, strict=True)]
    default = next(iter(models)) if len(models) == 1 else ""
    if names.count(names[0]) == len(names):
        return [(names[0] or default, np.arange(len(names)))]
    by_name = _RowsByValue([name or default for name in names] if default else names)
    return [(cast(str, name), by_name.rows([name])) for name in by_name.codes]


def _model_names(columns: Columns) -> list[str]:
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
