"""Decides which models each parsed record belongs to, and whether as a prediction or an outcome.

The work for a record does not grow with the number of models. An envelope is unwrapped once, and a model's name or a
filter's path is read once. Each model then looks up its records by those values.

A message that holds several events is a *call*. Each of its rows is routed alone.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np

from monitor.config.model import ModelSettings
from monitor.config.source import Format
from monitor.core.arrays import Ints
from monitor.ingest.batch import KINDS, Document, Kind, Records, Share, Unreadable
from monitor.ingest.columns import Columns
from monitor.ingest.fields import FieldMapping
from monitor.ingest.objects import Parsed
from monitor.ingest.outputs import with_named_outputs
from monitor.ingest.selection import ANY_MODEL, RowsByValue, Selector, model_names, row_keys, rows_left_over
from monitor.ingest.structs import Wanted, wanted_keys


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
    """The number of records and rows that are left out on purpose: filtered by `where`, or holding no event."""
    filtered: list[Ints] = field(default_factory=list)
    """The skipped records that are not tombstones."""
    filtered_rows: list[int] = field(default_factory=list)
    """The record of each skipped row of a call."""
    unknown_rows: list[tuple[int, str, Document]] = field(default_factory=list)
    """The other rows that belong to no model, each as its record, the model name that it gives, and its content."""

    def cut_to(self, share: Share) -> "Routed":
        """Return only the share's events. If the records are reread, their rejects and skips are left out too."""
        events = [each for each in self.events if share.models is None or each[0] in share.models]
        return Routed(events) if share.is_reread else replace(self, events=events)

    def unclaimed(self) -> Iterator[tuple[str, Ints]]:
        """Yield the records that no model took and that another model might, each group with its reason."""
        yield from (("skipped", indexes) for indexes in self.filtered if len(indexes))
        for reason, rejected in (("unknown_model", self.unknown), ("bad_envelope", self.bad_envelopes)):
            if rejected:
                yield reason, np.fromiter(rejected, np.int64, len(rejected))

    def unclaimed_rows(self) -> Iterator[tuple[str, Ints]]:
        """Yield the record of each row that no model took, in groups by reason."""
        unknown = [index for index, _, _ in self.unknown_rows]
        for reason, indexes in (("skipped", self.filtered_rows), ("unknown_model", unknown)):
            if indexes:
                yield reason, np.array(indexes, np.int64)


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

    @cached_property
    def formats(self) -> set[Format]:
        """The formats of the models that select their events."""
        return {mapping.source.format for _, mapping in self.selecting}

    @cached_property
    def counts(self) -> Counter[tuple[Format, Kind]]:
        """The number of selecting models for each format and kind of event."""
        return Counter((mapping.source.format, mapping.kind) for _, mapping in self.selecting)

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self.selecting} | self.plain.keys()


class EventRouter:
    """Decides which models each record belongs to.

    A model with its own topic, envelope format or `where` filter selects its events, and several models may select the
    same record. Each remaining record goes to the model that its `model` field names. A record may omit that field if
    only one model could be meant.

    `removed` maps each model that has left the configuration to the models that ran beside it. Those models still
    refuse a record that names the removed model, as they did while it ran.
    """

    def __init__(self, models: Mapping[str, ModelSettings], removed: Mapping[str, Set[str]] | None = None) -> None:
        removed = removed or {}
        self._models = models
        self._known_names = models.keys() | removed.keys()
        self._accepted_names = {
            name: [name, "", ANY_MODEL, *(other for other, beside in removed.items() if name not in beside)]
            for name in models
        }
        self.mappings = {(name, kind): FieldMapping(model, kind) for name, model in models.items() for kind in KINDS}
        self._readers: dict[tuple[str | None, Kind | None, Format | None], Readers] = {}

    def models_reading(self, records: Records) -> Iterator[tuple[str, Kind]]:
        """Yield each model that reads the records' source, with the kind of event that it expects there."""
        for (name, kind), mapping in self.mappings.items():
            if records.format not in (None, mapping.source.format):
                continue
            topics = mapping.source.topics
            if (records.topic in topics) if topics and records.topic else (kind == records.kind):
                yield name, kind

    def readers_of(self, records: Records) -> Readers:
        """Return the readers of the records' source. They are worked out once for each source."""
        if (source := (records.topic, records.kind, records.format)) not in self._readers:
            selecting, plain, routes = [], {}, set[tuple[str, ...]]([("model",)])
            for name, kind in self.models_reading(records):
                mapping = self.mappings[name, kind]
                routes |= mapping.routes()
                if mapping.source.where or not mapping.source.is_plain or records.topic in mapping.source.topics:
                    selecting.append((name, mapping))
                else:
                    plain[name] = mapping
            has_envelopes = any(not mapping.source.is_plain for _, mapping in selecting)
            self._readers[source] = Readers(selecting, plain, wanted_keys(routes), has_envelopes)
        return self._readers[source]

    def route(self, parsed: Parsed, records: Records) -> Routed:
        """Route the parsed records. They must be `Dicts` if the source's readers have envelopes."""
        readers, routed = self.readers_of(records), Routed()
        is_selected, is_skipped, is_taken_whole, is_split = np.zeros((4, len(records.payloads)), bool)
        # Models that find the event and its model's name in the same way share the work of selecting.
        selectors: dict[Hashable, Selector] = {}
        last_reader: dict[Selector, tuple[str, Kind]] = {}
        for name, mapping in readers.selecting:
            way = mapping.kind, mapping.source.layout, mapping.paths("model"), mapping.shared_paths
            if way not in selectors:
                selectors[way] = Selector(parsed, mapping, self._known_names)
            selector = selectors[way]
            last_reader.pop(selector, None)
            last_reader[selector] = name, mapping.kind
            if len(rows := selector.select(name, self._names_for(name, mapping, readers), mapping)):
                events = with_named_outputs(selector.events.take(rows), mapping, self._models[name].ml_task)
                routed.events.append((name, mapping.kind, events))
                is_selected[events.indexes] = True
                if not mapping.source.has_rows:
                    is_taken_whole[events.indexes] = True

        bad_envelopes: dict[int, tuple[str, Kind, Unreadable]] = {}
        for selector, (name, kind) in last_reader.items():
            is_skipped[selector.skipped_unless_selected] = True
            is_split[selector.split] = True
            for index, problem in selector.bad_envelopes.items():
                bad_envelopes[index] = selector.meant_for.get(index, name), kind, problem

        remaining = parsed.take(np.flatnonzero(~is_selected[parsed.indexes])) if selectors else parsed
        for name, rows in _group_by_model(remaining, readers.plain, records.kind or "prediction"):
            if name in readers.plain:
                routed.events.append((name, readers.plain[name].kind, remaining.take(rows)))
                is_taken_whole[remaining.indexes[rows]] = True
                continue
            indexes = remaining.indexes[rows]
            indexes = indexes[~is_split[indexes]]
            routed.filtered.append(indexes[is_skipped[indexes]])
            routed.skipped += len(routed.filtered[-1])
            for index in indexes[~is_skipped[indexes]].tolist():
                if index in bad_envelopes:
                    routed.bad_envelopes[index] = bad_envelopes[index]
                else:
                    routed.unknown[index] = name
        if splitting := [selector for selector in selectors.values() if len(selector.split)]:
            routed.filtered_rows, routed.unknown_rows = rows_left_over(splitting, is_taken_whole)
            routed.skipped += len(routed.filtered_rows)
        return routed

    def _names_for(self, model: str, mapping: FieldMapping, readers: Readers) -> list[Hashable]:
        """Return the model names that a record may give, for a selecting model to take it."""
        if mapping.source.is_ambiguous_among_models and readers.counts[mapping.source.format, mapping.kind] > 1:
            return [model]
        return [model, ""] if mapping.source.is_shared_by_services else self._accepted_names[model]

    def claimed(self, routed: Routed, share: Share) -> Iterator[tuple[str, Ints]]:
        """Yield each model of a share with the record of each of its events, for `Batch.claimed`."""
        others: dict[Hashable, list[Ints]] = {}
        own = []
        for name, kind, events in routed.events:
            source = self.mappings[name, kind].source
            if share.models is None or name in share.models:
                own.append((name, source, events))
            elif source.has_rows:
                others.setdefault((source.format, source.each), []).append(row_keys(events))
        for name, source, events in own:
            if not source.has_rows:
                yield name, events.indexes
                continue
            keys, taken = row_keys(events), others.setdefault((source.format, source.each), [])
            yield name, events.indexes[~np.isin(keys, np.concatenate([keys[:0], *taken]))]
            taken.append(keys)


def _group_by_model(parsed: Parsed, models: Mapping[str, FieldMapping], kind: Kind) -> list[tuple[str, Ints]]:
    """Return the rows of the records by the model that they name, which need not be one of `models`.

    Each model may map `model` to a different path. The first path whose value is one of `models` decides.
    """
    if not len(parsed.indexes):
        return []
    mappings = list(models.values()) or [FieldMapping(ModelSettings(), kind)]
    distinct = {mapping.paths("model"): mapping for mapping in mappings}.values()
    names, *other_fields = (model_names(Columns(parsed.objects, mapping)) for mapping in distinct)
    for others in other_fields:
        names = [name if name in models or not other else other for name, other in zip(names, others, strict=True)]
    default = next(iter(models)) if len(models) == 1 else ""
    if names.count(names[0]) == len(names):
        return [(names[0] or default, np.arange(len(names)))]
    by_name = RowsByValue([name or default for name in names] if default else names)
    return [(cast(str, name), by_name.rows([name])) for name in by_name.codes]
