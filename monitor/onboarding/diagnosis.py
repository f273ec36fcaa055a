"""Decodes sample events under a configuration with the daemon's own decoder, for `check`.

The result keeps each model's raw fields beside its rejects, so that `mistakes.py` can look for the cause.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import product
from typing import cast

import numpy as np

from monitor.config.model import ModelSettings
from monitor.config.spelling import CROSS
from monitor.config.typos import intended_name
from monitor.core.arrays import Array, Ints
from monitor.core.times import iso
from monitor.ingest import parse
from monitor.ingest.batch import KINDS, NO_TIME, BadValue, Batch, Document, Events, Kind, Records, Reject
from monitor.ingest.columns import Columns
from monitor.ingest.decoder import Decoder
from monitor.ingest.envelopes import message_at
from monitor.ingest.fields import INPUT_PARENTS, VALUE_PARENTS, FieldMapping
from monitor.ingest.kserve.sorted_pairing import SortedPairing
from monitor.ingest.objects import Dicts
from monitor.ingest.tables import ID_SEPARATOR, read_ids
from monitor.ingest.timestamps import timestamp_parser
from monitor.onboarding.profile import profile
from monitor.onboarding.unpacking import as_rows

MAX_PROFILED = 200
"""The number of sample events whose fields are profiled, in order to suggest another path or setting."""
NESTED_OBJECTS = (*INPUT_PARENTS, *VALUE_PARENTS)
"""The objects in which a field may be, besides the top level of the event."""
UNIT_JOIN_FIELDS = ("unit", "ts")
"""With `join_on: unit`, both kinds of event need these fields."""


@dataclass
class DecodedSample:
    """One model's sample predictions, or its sample outcomes."""

    columns: Columns
    rejects: list[Reject]
    bad_values: list[BadValue]
    first_messages: list[Document]  # the first messages of the sample's sources, before unwrapping and routing
    events: list[Events]  # what the decoder accepted
    joins_on: str  # `id` or `unit`

    @cached_property
    def keys(self) -> list[str | None]:
        """Each event's id, or its unit if the model joins by unit."""
        return read_ids(self.columns, self.joins_on)

    def present(self, name: str) -> list[object]:
        """Returns the raw values of a field, without the missing ones."""
        if name in ("id", "unit"):
            return [key.replace(ID_SEPARATOR, ", ") for key in read_ids(self.columns, name) if key is not None]
        return [value for value in self.columns.raw(name, NESTED_OBJECTS) if not parse.is_missing(value)]

    def present_at(self, path: str) -> list[object]:
        """Returns the raw values at a path, without the missing ones."""
        return [value for value in self.columns.at_path(path) if not parse.is_missing(value)]

    def decoded(self, name: str, of_outcomes: bool = False) -> Array:
        """Returns a column of the accepted predictions, or of the outcome fields. `Events` lists the columns."""
        tables = [events.outcome_fields if of_outcomes else events.predictions for events in self.events]
        parts = [table[name].to_numpy() for table in tables if table]
        return np.concatenate(parts) if parts else np.empty(0, np.uint64)

    @property
    def is_all_rejected(self) -> bool:
        return bool(self.rejects) and not any(events.predictions or events.outcome_fields for events in self.events)

    @cached_property
    def rows(self) -> list[Document]:
        """The events, with the paths that `fields` may give. The decoder's own keys in a call's rows are left out."""
        mapping, events = self.columns.mapping, self.columns.documents
        return as_rows(events, mapping.source, mapping.kind) if mapping.source.has_rows else events

    @cached_property
    def times(self) -> list[int | None]:
        """Each event's timestamp, or None if it has none that can be read."""
        return self.columns.read("ts", timestamp_parser(self.columns.mapping.time))

    @property
    def timed_keys(self) -> list[tuple[int, str]]:
        """The timestamp and the key of each event that has both."""
        return [(time, key) for time, key in zip(self.times, self.keys, strict=True) if key and time is not None]


class Diagnosis:
    """Decodes the samples once. `samples` has a `DecodedSample` for each model and kind of event."""

    def __init__(self, models: Mapping[str, ModelSettings], sources: Sequence[Records]) -> None:
        decoder, self.batch = Decoder(models), Batch()
        documents: dict[tuple[str, Kind], list[Document]] = defaultdict(list)
        self.read = sum(len(records.payloads) for records in sources)
        decoded: dict[tuple[str, Kind], list[Events]] = defaultdict(list)
        pairing = SortedPairing(models, decoder)
        pieces = [piece for records in sources for piece in pairing.split(records)]
        for calls, statuses in pairing.finish():
            pieces += calls
            self.batch.extend(statuses)
        self.halves = pairing.counts
        for piece in pieces:
            self.batch.extend(batch := piece.decode())
            for name, events in batch.events:
                decoded[name, "prediction" if events.predictions else "outcome"].append(events)
            for name, kind, routed in piece.decoder.route(piece.records)[0].cut_to(piece.share).events:
                documents[name, kind] += cast(Dicts, routed.objects).documents
        self.samples: dict[tuple[str, Kind], DecodedSample] = {}
        for name, kind in product(models, KINDS):
            own_sources = [records for records in sources if (name, kind) in decoder.router.models_reading(records)]
            self.samples[name, kind] = DecodedSample(
                Columns(Dicts(documents[name, kind]), FieldMapping(models[name], kind)),
                [reject for reject in self.batch.rejects if (reject.model, reject.kind) == (name, kind)],
                [bad for bad in self.batch.bad_values if (bad.model, bad.kind) == (name, kind)],
                [message for records in own_sources for message in _first_messages(records)],
                decoded[name, kind],
                models[name].labels.join_on,
            )
        self._models = models

    def field_rows(self, name: str, kind: Kind) -> Iterator[list[str]]:
        """Yields a table row for each field that is present or configured: name, path, share present, example."""
        sample, model = self.samples[name, kind], self._models[name]
        for field_name in readable_fields(model, kind):
            values = sample.present(field_name)
            if values or is_expected(field_name, model, sample, kind):
                example = _example(field_name, values[0], sample) if values else ""
                share = f"{len(values) / len(sample.columns):.0%}"
                yield [field_name, sample.columns.describe(field_name), share, example]
        settings = [("weight", model.weight)] if model.weight else []
        if kind == "prediction":
            settings += [("possible_where", path) for path in model.labels.possible_where]
        for setting, path in settings:
            values = sample.present_at(path)
            example = parse.short_repr(values[0]) if values else ""
            yield [setting, path, f"{len(values) / len(sample.columns):.0%}", example]

    def times(self, name: str) -> Ints:
        """Returns the timestamps of the model's predictions that were decoded."""
        times: Ints = self.samples[name, "prediction"].decoded("ts").astype(np.int64)
        return times.compress(times != NO_TIME)

    def counts(self) -> Iterator[str]:
        """Yields lines that say how many samples were read, rejected and joined."""
        has_rows = any(sample.columns.mapping.source.has_rows for sample in self.samples.values())
        held = f", which hold {self.batch.count:,} events" if has_rows else ""
        left_out = f"{len(self.batch.rejects):,} rejected, {self.batch.skipped:,} skipped"
        yield f"Samples: {self.read:,} read{held}, {left_out}."
        for reason, count in Counter(reject.reason for reject in self.batch.rejects).most_common():
            first = next(reject for reject in self.batch.rejects if reject.reason == reason)
            yield f"  {count:,} rejected as {reason}, such as {first.origin}: {first.detail}"
        for name in self._models:
            if halves := self.halves.get(name):
                yield describe_halves(name, halves.paired, halves.lone_responses, halves.lone_requests)
            predictions, outcomes = (self.samples[name, kind] for kind in KINDS)
            joined = f"{count_joined(predictions, outcomes):,} of {len(outcomes.keys):,} outcomes"
            yield f"{name}: {joined} match one of {len(predictions.keys):,} predictions."


def describe_halves(model: str, paired: int, lone_responses: int, lone_requests: int) -> str:
    return (
        f"{model}: {paired:,} of {paired + lone_responses:,} KServe responses have their request, and "
        f"{lone_requests:,} requests have no response."
    )


def _example(field_name: str, value: object, sample: DecodedSample) -> str:
    """Shows a value. A timestamp is also shown as it is understood, unless it is written that way already."""
    example = str(value) if isinstance(value, date) else parse.short_repr(value)
    if field_name in ("ts", "outcome_ts"):
        with suppress(ValueError):
            time = timestamp_parser(sample.columns.mapping.time)(value)
            if time is not None and iso(time) not in example:
                return f"{example}, which is {iso(time)}"
    return example


def _first_messages(records: Records) -> list[Document]:
    messages = (message_at(records, index) for index in range(min(len(records.payloads), MAX_PROFILED)))
    return [message for message in messages if message is not None]


def count_joined(predictions: DecodedSample, outcomes: DecodedSample) -> int:
    """Counts the outcomes whose id, or whose unit in a join by unit, is also a prediction's."""
    predicted = set(predictions.keys) - {None}
    return sum(key in predicted for key in outcomes.keys)


def suggest_path(wanted: str, *samples: DecodedSample) -> str:
    """Returns a sentence with the events' path that `wanted` probably means, or else with all their paths."""
    fields = [field for sample in samples for field in profile(sample.rows[:MAX_PROFILED])]
    paths = list(dict.fromkeys(field.path for field in fields))
    intended = next((path for path in paths if path.endswith(f".{wanted}")), None) or intended_name(wanted, paths)
    return f"Did you mean {intended}?" if intended else f"They have {', '.join(paths[:20])}."


def outcome_fields(model: ModelSettings) -> list[str]:
    if model.task == "ranking":
        return ["relevance", "item", "grade", *model.values]
    return ["label", *model.values] if model.task else [*model.values]


def readable_fields(model: ModelSettings, kind: Kind) -> list[str]:
    """Lists the fields that the decoder reads from this kind of event."""
    if kind == "outcome":
        return [model.labels.join_on, "model", "ts", *outcome_fields(model), "event_id", "retract"]
    inputs = [*model.ml_task.answer_fields, *model.ml_task.output_fields, *model.inputs, "arm", "unit"]
    inputs += [name for name in model.covariate_fields if name not in inputs]
    return ["id", "model", "version", "ts", *inputs, *outcome_fields(model), "outcome_ts"]


def is_expected(name: str, model: ModelSettings, sample: DecodedSample, kind: Kind) -> bool:
    """Whether the configuration implies that this kind of event has the field.

    A path that is configured for both kinds is expected only in the kind of event that the field belongs to.
    """
    mapping = sample.columns.mapping
    if not mapping.paths(name):
        return False
    if model.labels.join_on == "unit" and name in UNIT_JOIN_FIELDS:
        return True
    if name in outcome_fields(model):
        return kind == "outcome" and (mapping.is_remapped(name) or name in model.values)
    return mapping.is_remapped(name) or (kind == "prediction" and name in _needed_inputs(model, sample))


def _needed_inputs(model: ModelSettings, sample: DecodedSample) -> set[str]:
    """Returns the fields that the predictions need for the model's features, segments and covariates.

    A segment such as country/device needs its parts, unless the events have a field with that very name.
    """
    needed = {*model.features, *model.covariate_fields}
    for name in model.segments:
        is_crossed = CROSS in name and not sample.columns.mapping.is_remapped(name) and not sample.present(name)
        needed.update(name.split(CROSS) if is_crossed else [name])
    return needed
