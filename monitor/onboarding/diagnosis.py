"""Decodes sample events under a configuration with the daemon's own decoder, for `check`.

The result keeps each model's raw fields beside its rejects, so that `mistakes.py` can look for the cause.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import pyarrow as pa

from monitor.config.model import ModelSettings
from monitor.config.spelling import CROSS
from monitor.core.arrays import Ints
from monitor.core.times import iso
from monitor.ingest import parse
from monitor.ingest.batch import KINDS, NO_TIME, BadValue, Batch, Document, Kind, Records, Reject
from monitor.ingest.decoder import Decoder
from monitor.ingest.fields import Columns, FieldMapping
from monitor.ingest.json import read_json
from monitor.ingest.tables import ID_SEPARATOR, read_ids
from monitor.ingest.timestamps import timestamp_parser

MAX_PROFILED = 200
"""The number of sample events whose fields are profiled, in order to suggest another path or setting."""
OUTPUT_FIELDS = {
    "binary": ("score", "prediction"),
    "multiclass": ("probabilities", "prediction"),
    "regression": ("prediction",),
    "ranking": ("items",),
}
"""The fields that can hold a model's output, by task. The usual one comes first."""
NESTED_OBJECTS = ("features", "segments", "values")
"""The objects in which a field may be, besides the top level of the event."""


@dataclass
class DecodedSample:
    """One model's sample predictions, or its sample outcomes."""

    columns: Columns
    rejects: list[Reject]
    bad_values: list[BadValue]
    first_messages: list[Document]  # the first messages of the sample's sources, before unwrapping and routing
    ids: list[str | None] = field(init=False)

    def __post_init__(self) -> None:
        self.ids = read_ids(self.columns)

    def present(self, name: str) -> list[object]:
        """Returns the raw values of a field, without the missing ones."""
        if name == "id":
            return [key.replace(ID_SEPARATOR, ", ") for key in self.ids if key is not None]
        return [value for value in self.columns.raw(name, NESTED_OBJECTS) if not parse.is_missing(value)]

    @property
    def is_all_rejected(self) -> bool:
        return len(self.rejects) >= len(self.columns) > 0

    @property
    def times(self) -> dict[str, int]:
        """The timestamp of each event, by id. Events that lack either are left out."""
        times = self.columns.read("ts", timestamp_parser(self.columns.mapping.time))
        return {key: time for key, time in zip(self.ids, times, strict=True) if key and time is not None}


class Diagnosis:
    """Decodes the samples once. `samples` has a `DecodedSample` for each model and kind of event."""

    def __init__(self, models: Mapping[str, ModelSettings], sources: Sequence[Records]) -> None:
        decoder, self.batch = Decoder(models), Batch()
        documents: dict[tuple[str, Kind], list[Document]] = defaultdict(list)
        self.read = sum(len(records.payloads) for records in sources)
        for records in sources:
            self.batch.extend(decoder.decode(records))
            for name, kind, routed in decoder.route(records)[0].events:
                documents[name, kind] += routed.values()
        self.samples: dict[tuple[str, Kind], DecodedSample] = {}
        for name, kind in product(models, KINDS):
            own_sources = [records for records in sources if (name, kind) in decoder.router.readers(records)]
            self.samples[name, kind] = DecodedSample(
                Columns(documents[name, kind], FieldMapping(models[name], kind)),
                [reject for reject in self.batch.rejects if (reject.model, reject.kind) == (name, kind)],
                [bad for bad in self.batch.bad_values if (bad.model, bad.kind) == (name, kind)],
                [message for records in own_sources for message in _first_messages(records)],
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

    def times(self, name: str) -> Ints:
        """Returns the timestamps of the model's predictions that were decoded."""
        tables: list[pa.Table] = [
            events.predictions for model_name, events in self.batch.events if model_name == name and events.predictions
        ]
        times: Ints = np.concatenate([np.empty(0, np.int64), *(table["ts"].to_numpy() for table in tables)])
        return times.compress(times != NO_TIME)

    def counts(self) -> Iterator[str]:
        """Yields lines that say how many samples were read, rejected and joined."""
        yield f"Samples: {self.read:,} read, {len(self.batch.rejects):,} rejected, {self.batch.skipped:,} skipped."
        for reason, count in Counter(reject.reason for reject in self.batch.rejects).most_common():
            first = next(reject for reject in self.batch.rejects if reject.reason == reason)
            yield f"  {count:,} as {reason}, such as {first.origin}: {first.detail}"
        for name in self._models:
            predictions, outcomes = (self.samples[name, kind] for kind in KINDS)
            joined = f"{count_joined(predictions, outcomes):,} of {len(outcomes.ids):,} outcomes"
            yield f"{name}: {joined} meet one of {len(predictions.ids):,} predictions."


def _example(field_name: str, value: object, sample: DecodedSample) -> str:
    """Shows a value. A timestamp is also shown as it is understood, unless it is written that way already."""
    example = parse.short_repr(value)
    if field_name in ("ts", "outcome_ts"):
        with suppress(ValueError):
            time = timestamp_parser(sample.columns.mapping.time)(value)
            if time is not None and iso(time) not in example:
                return f"{example}, which is {iso(time)}"
    return example


def _first_messages(records: Records) -> list[Document]:
    values = (read_json(value) if isinstance(value, bytes) else value for value in records.payloads[:MAX_PROFILED])
    return [value for value in values if isinstance(value, dict)]


def count_joined(predictions: DecodedSample, outcomes: DecodedSample) -> int:
    """Counts the outcomes whose id is also a prediction's."""
    prediction_ids = set(predictions.ids) - {None}
    return sum(key in prediction_ids for key in outcomes.ids)


def outcome_fields(model: ModelSettings) -> list[str]:
    if model.task == "ranking":
        return ["relevance", "item", "grade", *model.values]
    return ["label", *model.values] if model.task else [*model.values]


def readable_fields(model: ModelSettings, kind: Kind) -> list[str]:
    """Lists the fields that the decoder reads from this kind of event."""
    if kind == "outcome":
        return ["id", "model", "ts", *outcome_fields(model), "event_id", "retract"]
    inputs = [*OUTPUT_FIELDS.get(model.task or "", ("score",)), *model.inputs, "arm", "unit"]
    return ["id", "model", "version", "ts", *inputs, *outcome_fields(model), "outcome_ts"]


def is_expected(name: str, model: ModelSettings, sample: DecodedSample, kind: Kind) -> bool:
    """Whether the configuration implies that this kind of event has the field.

    A path that is configured for both kinds is expected only in the kind of event that the field belongs to.
    """
    mapping = sample.columns.mapping
    if not mapping.paths(name):
        return False
    if name in outcome_fields(model):
        return kind == "outcome" and (mapping.is_remapped(name) or name in model.values)
    return mapping.is_remapped(name) or (kind == "prediction" and name in _needed_inputs(model, sample))


def _needed_inputs(model: ModelSettings, sample: DecodedSample) -> set[str]:
    """Returns the fields that the predictions need for the model's features and segments.

    A segment such as country/device needs its parts, unless the events have a field with that very name.
    """
    needed = set(model.features)
    for name in model.segments:
        is_crossed = CROSS in name and not sample.columns.mapping.is_remapped(name) and not sample.present(name)
        needed.update(name.split(CROSS) if is_crossed else [name])
    return needed
