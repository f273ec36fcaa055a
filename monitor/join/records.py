"""The records that the join remembers, and making them from decoded events. Their fields are part of the format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from monitor.aggregates.deltas import CellDeltas
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Ints, run_starts
from monitor.core.times import DAY, HOUR, SECOND
from monitor.ingest.batch import Events, text_hash
from monitor.join.codebook import Codebook
from monitor.join.dictionary import Limits, TrafficCounts, in_known_spellings

MAX_VERSIONS = 200
VERSION_STOPS_AFTER = HOUR

FieldTraffic = defaultdict[str, TrafficCounts]
"""By a name for each column whose values are counted."""

_SHARED = [("hi", "<u8"), ("lo", "<u8"), ("ts", "<i8"), ("arrival", "<i8"), ("expires", "<i8")]

OUTCOME_FIELD = np.dtype(
    [
        *_SHARED,
        ("seq", "<i8"),  # the order of reading
        ("identity", "<u8"),  # equal for the facts of an event and of its repeats
        ("slot", "<u8"),
        ("value", "<f8"),
        ("first", "?"),
        ("carried", "?"),
        ("held", "?"),  # it has met a prediction
        ("lag", "<i8"),  # from its arrival until it was received, in whole milliseconds so that it compresses
    ]
)


@dataclass(frozen=True)
class EncodedEvents:
    """One model's events as records, in the order in which they were read. This is the join's input."""

    predictions: Array
    outcome_fields: Array
    sampled_cells: Sequence[CellDeltas] = ()  # see `JoinDelta`
    data_warnings: Mapping[str, int] = field(default_factory=dict)


def chunks(predictions: Array, outcome_fields: Array, size: int) -> Iterator[tuple[bool, Array]]:
    """Yields chunks of about `size` records, predictions first, each with whether it holds predictions.

    The fields of one outcome stay in one chunk, which may therefore be larger.
    """
    for start in range(0, len(predictions), size):
        yield True, predictions[start : start + size]
    if len(outcome_fields):
        starts = np.flatnonzero(outcome_fields["first"])
        for chunk in np.split(outcome_fields, starts[run_starts(starts // size)][1:]):
            yield False, chunk


def prediction_dtype(settings: ModelSettings, codebook: Codebook) -> np.dtype:
    depth = max(max(epoch.cutoffs, default=0) for epoch in codebook.epochs)
    return _dtype(settings, depth, len(codebook.segment_fields), len(codebook.features), codebook.experiment_slots)


def prediction_size(settings: ModelSettings) -> int:
    """In bytes, for a new model with one experiment."""
    return _dtype(settings, max(settings.k, default=0), len(settings.segments), 1 + len(settings.features), 1).itemsize


def _dtype(settings: ModelSettings, depth: int, segments: int, features: int, experiments: int) -> np.dtype:
    return np.dtype(
        [
            *_SHARED,
            ("scorer", "<u4"),  # the version's hash, which tells apart even the versions that share OTHER
            ("version", "<u2"),
            ("epoch", "<u2"),
            ("served", "<i2"),
            ("output", *settings.ml_task.output_dtype(depth)),
            ("segments", "<u2", (segments,)),
            ("bins", "u1", (features,)),
            ("arms", "<u4", (experiments,)),  # in each experiment: its serial number, and the arm
            ("unit", "<u8", (min(experiments, 1),)),  # a hash, or 0
            ("lag_seconds", "<u4"),  # from its arrival until it was received
        ]
    )


def _copied(table: pa.Table, dtype: np.dtype, *names: str) -> Array:
    records = np.zeros(len(table), dtype)
    for name in ("hi", "lo", "ts", "arrival", *names):
        records[name] = table[name].to_numpy()
    return records


def count_traffic(events: Iterable[Events], settings: ModelSettings, traffic: FieldTraffic) -> None:
    """Counts each version and segment value, once for each batch and before it is encoded."""
    places = {f"segment_{at}": segment.max for at, segment in enumerate(settings.segments.values())}
    for table in filter(None, (part.predictions for part in events)):
        clock = int(table["arrival"].to_numpy().max())
        for column, count in {"version": MAX_VERSIONS, **places}.items():
            traffic[column].add(table[column], count, clock)


def encode_predictions(
    table: pa.Table, settings: ModelSettings, codebook: Codebook, traffic: FieldTraffic, clock: int
) -> Array:
    """Without their `bins`, `arms` and `unit`."""
    records = _copied(table, prediction_dtype(settings, codebook), "served")
    times = np.maximum(np.maximum(records["arrival"], records["ts"]), clock)
    needed_for = settings.labels.wait + 2 * settings.labels.grace + settings.timing.longest
    known = (word.text for _, word in codebook.versions.items())
    names = in_known_spellings(table["version"], known, traffic["version"])
    versions = names.combine_chunks().dictionary_encode()
    hashes = np.array([text_hash(text) >> 32 for text in versions.dictionary.to_pylist()])
    records["scorer"] = hashes[versions.indices.to_numpy()]
    limits = Limits(MAX_VERSIONS, 1, VERSION_STOPS_AFTER, needed_for)
    records["version"] = codebook.versions.encode("", names, times, traffic["version"], limits)
    records["epoch"] = codebook.epoch
    records["lag_seconds"] = np.maximum(table["lag"].to_numpy(), 0) // SECOND
    output = table["output"].combine_chunks().flatten().to_numpy(zero_copy_only=False).reshape(len(table), -1)
    records["output"][:, : output.shape[1]] = output
    for at, (name, segment) in enumerate(settings.segments.items()):
        column = f"segment_{at}"
        limits = Limits(segment.max, len(settings.segments), max(settings.retention, DAY), needed_for)
        codes = codebook.segments.encode(name, table[column], times, traffic[column], limits)
        records["segments"][:, codebook.segment_fields.index(name)] = codes
    return records


def encode_facts(table: pa.Table) -> Array:
    """Without their `seq`."""
    facts = _copied(table, OUTCOME_FIELD, "slot", "value", "first", "carried")
    facts["lag"] = table["lag"].to_numpy() // 1000 * 1000
    # A sum, so that the order of an event's fields does not matter. Adding 0.0 makes -0.0 the same as 0.0.
    each = mix(facts["slot"] ^ mix((facts["value"] + 0.0).view(np.uint64)))
    content = np.add.reduceat(each, np.flatnonzero(facts["first"]))[np.cumsum(facts["first"]) - 1]
    event_id = table["event_id"].to_numpy()
    facts["identity"] = np.where(event_id != 0, event_id, mix(content ^ facts["ts"].view(np.uint64)))
    return facts


def received(records: Array) -> Ints:
    """When each prediction or fact reached the monitor. That is after its arrival if Kafka has the event's own time."""
    is_fact = "lag" in (records.dtype.names or ())
    times: Ints = records["arrival"] + (records["lag"] if is_fact else records["lag_seconds"].astype(np.int64) * SECOND)
    return times


def mix(numbers: Array) -> Array:
    """SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ numbers >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ numbers >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = numbers ^ numbers >> np.uint64(31)
    return mixed
