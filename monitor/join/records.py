"""Defines the fixed-size records that the join stores, and builds them from the decoder's tables.

There are two kinds of record: a prediction, and one field of an outcome. Their layouts are part of the stored format.
A stored record that lacks a newer field is padded with zeros.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from monitor.aggregates.deltas import CellDeltas
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Bools, Floats, Ints, run_starts
from monitor.core.times import DAY, HOUR, SECOND
from monitor.ingest.batch import MARKER, Events, text_hash
from monitor.join.codebook import Codebook
from monitor.join.dictionary import FieldLimits, TrafficCounts, in_known_spellings
from monitor.join.raw_inputs import RawInputs
from monitor.stats.projection import COMPONENTS

MAX_VERSIONS = 200
"""The most versions that have metrics of their own. The others are pooled as `__other__`."""
VERSION_STOPS_AFTER = HOUR
"""A version that has made no prediction for this long loses its place to a new version, if all the places are taken."""

FieldTraffic = defaultdict[str, TrafficCounts]
"""For each column whose values compete for places or bins, the decayed count of predictions with each value."""

_COMMON_FIELDS = [
    ("id_hi", "<u8"),  # the two halves of the id's 128-bit hash
    ("id_lo", "<u8"),  # in a join by unit, this is the unit's hash instead
    ("ts", "<i8"),  # the event's own timestamp
    ("arrival", "<i8"),  # when the event reached Kafka or the daemon
    ("expires", "<i8"),  # when the join forgets the record, by the model's confirmed clock
]

OUTCOME_FIELD = np.dtype(
    [
        *_COMMON_FIELDS,
        ("seq", "<i8"),  # the order of reading, which decides between equal timestamps
        ("identity", "<u8"),  # equal for all the fields of an outcome and of its duplicates
        ("field_id", "<u8"),  # the label, a business value, an item, a weight or a retraction
        ("value", "<f8"),
        ("first", "?"),  # whether this is the first field of its outcome
        ("inline", "?"),  # whether the outcome came inside a prediction
        ("matched", "?"),  # whether it has met a prediction
        ("lag", "<i8"),  # from its arrival until it was received, rounded to milliseconds so that it compresses
    ]
)


def prediction_dtype(settings: ModelSettings, codebook: Codebook) -> np.dtype:
    """Returns the layout of a model's predictions. It has room for everything that was ever configured."""
    depth = max(max(version.cutoffs, default=0) for version in codebook.settings_versions)
    levels = max((version.levels for version in codebook.settings_versions), key=len)
    output = replace(settings.ml_task, levels=levels).output_dtype(depth)
    segments, features = len(codebook.segment_fields), len(codebook.features)
    slots, inputs = codebook.experiment_slots, codebook.raw_inputs
    return _dtype(output, segments, features, slots, inputs, codebook.weighted, codebook.marks_unlabellable)


def prediction_size(settings: ModelSettings) -> int:
    """Returns the size of a prediction record in bytes, for a new model with one experiment."""
    depth, segments, features = max(settings.k, default=0), len(settings.segments), 1 + len(settings.features)
    features += len(COMPONENTS) * len(settings.embeddings)
    weighted, marked = settings.weight is not None, bool(settings.labels.possible_where)
    output = settings.ml_task.output_dtype(depth)
    inputs = RawInputs(settings.covariate_fields, settings.definitions.values())
    return _dtype(output, segments, features, 1, inputs, weighted, marked).itemsize


def _dtype(
    output: tuple[str, tuple[int]],
    segments: int,
    features: int,
    experiments: int,
    inputs: RawInputs,
    weighted: bool,
    marked: bool,
) -> np.dtype:
    return np.dtype(
        [
            *_COMMON_FIELDS,
            ("version_hash", "<u4"),  # tells apart even the versions that share the code of `__other__`
            ("version", "<u2"),  # the version's code
            ("settings_version", "<u2"),  # the code of the settings that the prediction was read under
            ("served", "<i2"),  # the predicted class
            ("output", *output),
            ("segments", "<u2", (segments,)),  # the code of its value in each segment field
            ("bins", "u1", (features,)),
            ("arms", "<u4", (experiments,)),  # for each experiment, the experiment's serial number and the arm
            ("unit", "<u8", (1,)),  # the unit's hash, or 0. Older records may have this array with no entry
            ("lag_seconds", "<u4"),  # from its arrival until it was received
            ("excess_weight", "<f8", (int(weighted),)),  # the weight less 1, so that padding means a weight of 1
            ("unlabellable", "?", (int(marked),)),  # it fails `labels.possible_where`, so that padding means it passes
            *inputs.fields,
        ]
    )


@dataclass(frozen=True)
class EncodedEvents:
    """One model's events as records, in the order in which they were read. This is the join's input."""

    predictions: Array
    outcome_fields: Array
    sampled_cells: Sequence[CellDeltas] = ()  # see `JoinDelta`
    data_warnings: Mapping[str, int] = field(default_factory=dict)
    details: pa.Table | None = None  # for each prediction, what only the row store needs; see `rows.capture`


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


def count_traffic(events: Iterable[Events], settings: ModelSettings, traffic: FieldTraffic) -> None:
    """Adds a batch's versions and segment values to `traffic`. Call this once for a batch, before encoding it."""
    places = {f"segment_{at}": segment.max for at, segment in enumerate(settings.segments.values())}
    for table in filter(None, (part.predictions for part in events)):
        last_arrival = int(table["arrival"].to_numpy().max())
        for column, count in {"version": MAX_VERSIONS, **places}.items():
            traffic[column].add(table[column], count, last_arrival)


def encode_predictions(
    table: pa.Table, settings: ModelSettings, codebook: Codebook, traffic: FieldTraffic, clock: int
) -> Array:
    """Returns a record for each prediction, and gives codes to new versions and segment values.

    `clock` is the model's confirmed clock. The records' `bins`, `arms` and `expires` are filled in later.
    """
    records = _copy_columns(table, prediction_dtype(settings, codebook), "served")
    records["settings_version"] = codebook.settings_version
    records["unit"][:, 0] = table["unit"].to_numpy()
    records["lag_seconds"] = np.maximum(table["lag"].to_numpy(), 0) // SECOND
    output = table["output"].combine_chunks().flatten().to_numpy(zero_copy_only=False).reshape(len(table), -1)
    records["output"][:, : output.shape[1]] = output
    if settings.weight:
        records["excess_weight"][:, 0] = table["weight"].to_numpy() - 1
    if "unlabellable" in table.column_names:
        records["unlabellable"][:, 0] = table["unlabellable"].to_numpy()
    codebook.raw_inputs.fill(records, table, settings)

    times = np.maximum(np.maximum(records["arrival"], records["ts"]), clock)
    needed_for = settings.labels.wait + 2 * settings.labels.grace + settings.timing.longest
    known = (entry.text for _, entry in codebook.versions.items())
    versions = in_known_spellings(table["version"], known, traffic["version"])
    distinct = versions.combine_chunks().dictionary_encode()
    hashes = np.array([hash_version(text) for text in distinct.dictionary.to_pylist()])
    records["version_hash"] = hashes[distinct.indices.to_numpy()]
    limits = FieldLimits(MAX_VERSIONS, fields=1, stopped_after=VERSION_STOPS_AFTER, needed_for=needed_for)
    records["version"] = codebook.versions.encode("", versions, times, traffic["version"], limits)
    for at, (name, segment) in enumerate(settings.segments.items()):
        column = f"segment_{at}"
        stopped_after, reference = max(settings.retention, DAY), settings.fairness.get(name)
        limits = FieldLimits(segment.max, len(settings.segments), stopped_after, needed_for, kept=reference)
        codes = codebook.segments.encode(name, table[column], times, traffic[column], limits)
        records["segments"][:, codebook.segment_fields.index(name)] = codes
    return records


def encode_outcome_fields(table: pa.Table) -> Array:
    """Returns a record for each outcome field. The joiner fills in `seq`, `matched` and `expires`.

    An outcome's identity is its event id or, if it has none, a hash of its timestamp and of all its fields.
    """
    fields = _copy_columns(table, OUTCOME_FIELD, "field_id", "value", "first", "inline")
    fields["lag"] = table["lag"].to_numpy() // 1000 * 1000
    # The hashes are summed, so that the order of an outcome's fields does not matter. Adding 0.0 turns -0.0 into 0.0.
    hashes = mix(fields["field_id"] ^ mix((fields["value"] + 0.0).view(np.uint64)))
    content = np.add.reduceat(hashes, np.flatnonzero(fields["first"]))[np.cumsum(fields["first"]) - 1]
    event_id = table["event_id"].to_numpy()
    fields["identity"] = np.where(event_id != 0, event_id, mix(content ^ fields["ts"].view(np.uint64)))
    return fields


def _copy_columns(table: pa.Table, dtype: np.dtype, *names: str) -> Array:
    records = np.zeros(len(table), dtype)
    for name in ("id_hi", "id_lo", "ts", "arrival", *names):
        records[name] = table[name].to_numpy()
    return records


def hash_version(name: str) -> int:
    """Returns the 32-bit hash that a record has as its `version_hash`."""
    return text_hash(name) >> 32


def own_weights(predictions: Array) -> Floats | None:
    """Returns the weights that the predictions came with, or None if all of them are 1."""
    excess = predictions["excess_weight"]
    return excess[:, 0] + 1 if excess.any() else None


def unlabellable(predictions: Array) -> Bools | None:
    """Marks the predictions that can never get a label. Returns None if there is no such prediction."""
    marks = predictions["unlabellable"]
    return marks[:, 0] if marks.size and marks.any() else None


def deadlines(predictions: Array, waits: Ints) -> Ints:
    """Returns the latest timestamp, inclusive, at which an outcome is in time for each prediction."""
    times: Ints = predictions["ts"] + waits[predictions["settings_version"]]
    return times


def id_hashes(records: Array) -> Array:
    """Returns a 64-bit hash of each record's id. In a join by unit, the unit is part of the id."""
    hashes: Array = records["id_hi"] ^ mix(records["id_lo"])
    return hashes


def is_dated(fields: Array) -> Bools:
    """Marks the outcome fields that a join by unit matches by their timestamps: all but inline fields and markers."""
    dated: Bools = ~fields["inline"] & (fields["field_id"] != MARKER)
    return dated


def received(records: Array) -> Ints:
    """Returns when each prediction or outcome field reached the monitor.

    That is later than the record's `arrival` if, for example, the producer gave the Kafka message the event's own time.
    """
    is_outcome = "lag" in (records.dtype.names or ())
    lag = records["lag"] if is_outcome else records["lag_seconds"].astype(np.int64) * SECOND
    times: Ints = records["arrival"] + lag
    return times


def mix(numbers: Array) -> Array:
    """Scrambles 64-bit integers with SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    mixed: Array = numbers + np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed
