"""How sample events decode under a configuration."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from monitor.config.model import ModelSettings
from monitor.config.spelling import CROSS
from monitor.core.arrays import Ints
from monitor.core.times import iso
from monitor.ingest import parse
from monitor.ingest.batch import KINDS, NO_TIME, Batch, Document, Kind, Records, Reject
from monitor.ingest.decoder import Decoder
from monitor.ingest.fields import Columns, FieldMapping
from monitor.ingest.json import read_json
from monitor.ingest.tables import ID_SEPARATOR, read_ids
from monitor.ingest.timestamps import reader

PROFILED = 200
OUTPUTS = {
    "binary": ("score", "prediction"),
    "multiclass": ("probabilities", "prediction"),
    "regression": ("prediction",),
    "ranking": ("items",),
}
UNDER = ("features", "segments", "values")


@dataclass
class Side:
    """A model's sample of one kind."""

    columns: Columns
    rejects: list[Reject]
    offered: list[Document]  # the first messages that it might have come from, as they were sent
    ids: list[str | None] = field(init=False)

    def __post_init__(self) -> None:
        self.ids = read_ids(self.columns)

    def present(self, name: str) -> list[object]:
        if name == "id":
            return [key.replace(ID_SEPARATOR, ", ") for key in self.ids if key is not None]
        return [value for value in self.columns.raw(name, UNDER) if not parse.is_missing(value)]

    @property
    def is_all_rejected(self) -> bool:
        return len(self.rejects) >= len(self.columns) > 0

    @property
    def times(self) -> dict[str, int]:
        """By id."""
        times = self.columns.read("ts", reader(self.columns.mapping.time))
        return {key: time for key, time in zip(self.ids, times, strict=True) if key and time is not None}


class Diagnosis:
    def __init__(self, models: Mapping[str, ModelSettings], sample: Sequence[Records]) -> None:
        decoder, self.batch = Decoder(models), Batch()
        documents: dict[tuple[str, Kind], list[Document]] = defaultdict(list)
        self.read = sum(len(records.payloads) for records in sample)
        for records in sample:
            self.batch.extend(decoder.decode(records))
            for name, kind, found in decoder.route(records)[0].events:
                documents[name, kind] += found.values()
        self.sides = {
            (name, kind): Side(
                Columns(documents[name, kind], FieldMapping(model, kind)),
                [each for each in self.batch.rejects if (each.model, each.kind) == (name, kind)],
                [
                    each
                    for records in sample
                    if (name, kind) in decoder.router.readers(records)
                    for each in _first(records)
                ],
            )
            for name, model in models.items()
            for kind in KINDS
        }
        self._models = models

    def field_rows(self, name: str, kind: Kind) -> Iterator[list[str]]:
        """Each field that is there or is configured: its name, its path, the share that has it, and an example."""
        side, model = self.sides[name, kind], self._models[name]
        for each in fields_of(model, kind):
            values = side.present(each)
            if values or is_expected(each, model, side, kind):
                example = parse.short_repr(values[0]) if values else ""
                with suppress(ValueError):
                    time = (
                        reader(side.columns.mapping.time)(values[0])
                        if values and each in ("ts", "outcome_ts")
                        else None
                    )
                    example += f", which is {iso(time)}" if time is not None and iso(time) not in example else ""
                yield [each, side.columns.describe(each), f"{len(values) / len(side.columns):.0%}", example]

    def times(self, name: str) -> Ints:
        """Of the predictions that decode."""
        tables: list[pa.Table] = [
            events.predictions for of, events in self.batch.events if of == name and events.predictions
        ]
        times: Ints = np.concatenate([np.empty(0, np.int64), *(table["ts"].to_numpy() for table in tables)])
        return times.compress(times != NO_TIME)

    def counts(self) -> Iterator[str]:
        yield f"Samples: {self.read:,} read, {len(self.batch.rejects):,} rejected, {self.batch.skipped:,} skipped."
        for reason, count in Counter(each.reason for each in self.batch.rejects).most_common():
            first = next(each for each in self.batch.rejects if each.reason == reason)
            yield f"  {count:,} as {reason}, such as {first.origin}: {first.detail}"
        for name in self._models:
            served, known = (self.sides[name, kind] for kind in KINDS)
            met = f"{joined(served, known):,} of {len(known.ids):,} outcomes"
            yield f"{name}: {met} meet one of {len(served.ids):,} predictions."


def _first(records: Records) -> list[Document]:
    values = (read_json(each) if isinstance(each, bytes) else each for each in records.payloads[:PROFILED])
    return [each for each in values if isinstance(each, dict)]


def joined(served: Side, known: Side) -> int:
    made = set(served.ids) - {None}
    return sum(key in made for key in known.ids)


def outcome_fields(model: ModelSettings) -> list[str]:
    return [
        *(["relevance", "item", "grade"] if model.task == "ranking" else ["label"] * bool(model.task)),
        *model.values,
    ]


def fields_of(model: ModelSettings, kind: Kind) -> list[str]:
    if kind == "outcome":
        return ["id", "model", "ts", *outcome_fields(model), "event_id", "retract"]
    inputs = [*OUTPUTS.get(model.task or "", ("score",)), *model.inputs, "arm", "unit"]
    return ["id", "model", "version", "ts", *inputs, *outcome_fields(model), "outcome_ts"]


def is_expected(name: str, model: ModelSettings, side: Side, kind: Kind) -> bool:
    """A path that was given for both kinds is expected of the kind that the field belongs to."""
    layout = side.columns.mapping
    if not layout.paths(name):
        return False
    if name in outcome_fields(model):
        return kind == "outcome" and (layout.is_moved(name) or name in model.values)
    return layout.is_moved(name) or (kind == "prediction" and name in _needed_inputs(model, side))


def _needed_inputs(model: ModelSettings, side: Side) -> set[str]:
    """A segment such as country/device needs its parts, unless the events have a field with that very name."""
    needed = set(model.features)
    for name in model.segments:
        is_crossed = CROSS in name and not side.columns.mapping.is_moved(name) and not side.present(name)
        needed.update(name.split(CROSS) if is_crossed else [name])
    return needed
