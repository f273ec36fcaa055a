"""Turns what the join has accepted and changed into entries of the two streams in `schema`.

The join's records have neither the id's text nor the features' values. Those *details* travel beside the records, and
are picked up once the join has said which predictions it accepts. Revisions come from `EffectiveOutcomes`, as the cells
do, so corrections, retractions and the join by unit need no code here.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monitor.config.spelling import OTHER
from monitor.core.arrays import Array, Floats, stack
from monitor.core.times import DAY
from monitor.ingest.batch import NO_TIME
from monitor.join.codebook import Codebook
from monitor.join.delta import OutcomesChanged, RowChange
from monitor.join.matcher import key_count
from monitor.join.outcomes import EffectiveOutcomes, KeyedRecords, OutcomeColumn
from monitor.join.records import EncodedEvents, mix
from monitor.rows import schema
from monitor.rows.sampling import Sampler, priorities

_COPY_FIELDS = ("id_hi", "id_lo", "version_hash", "ts", "arrival")
"""If these are equal row by row, the join has accepted a whole batch in the order in which it was read."""


def prediction_details(table: pa.Table, records: Array, codebook: Codebook) -> pa.Table:
    """Returns the details of the decoder's predictions. `records` are the same predictions, encoded."""
    settings = codebook.settings
    # A version is spelled as in the report. One that is pooled there keeps its own name.
    codes = pa.array(np.ascontiguousarray(records["version"])).dictionary_encode()
    names = [codebook.versions[code].text for code in codes.dictionary.to_pylist()]
    versions = pa.array([None if name == OTHER else name for name in names], pa.string()).take(codes.indices)
    if versions.null_count:
        versions = pc.coalesce(versions, table["version"])
    columns = {"id": table["id"], "version": versions, "arm": table["arm"]}
    for at, (name, kind) in enumerate(settings.features.items()):
        if kind != "embedding":
            columns[schema.feature_column(name, kind)] = table[f"feature_{at}"]
    for at, name in enumerate(settings.segments):
        columns[schema.segment_column(name)] = table[f"segment_{at}"]
    return pa.table(columns)


def kept_predictions(accepted: Array, batch: EncodedEvents, codebook: Codebook, sampler: Sampler) -> pa.Table | None:
    """Counts the accepted predictions of a batch, and returns those that the sample keeps."""
    assert batch.details is not None
    priority = priorities(accepted, codebook.settings.ml_task)
    sampler.count(accepted["ts"], priority)
    is_kept = sampler.keeps(accepted["ts"], priority)
    if not is_kept.any():
        return None
    records = accepted if is_kept.all() else accepted.compress(is_kept)
    keys = schema.row_keys(records)
    details = batch.details
    if not all(np.array_equal(accepted[name], batch.predictions[name]) for name in _COPY_FIELDS):
        # Of several copies, the join accepts the first that arrived. The copies' features may differ.
        details = details.take(schema.first_positions(_copy_hashes(records), _copy_hashes(batch.predictions)))
    elif len(records) < len(accepted):
        details = details.take(np.flatnonzero(is_kept))

    columns: dict[str, Any] = {"key": keys, "ts": records["ts"].copy(), "priority": priority[is_kept]}
    columns |= {"served": records["served"].copy(), "output": schema.to_lists(records["output"])}
    if records["unit"].any():
        columns["unit"] = records["unit"][:, 0].copy()
    if codebook.weighted:
        columns["weight"] = records["excess_weight"][:, 0] + 1
    if codebook.marks_unlabellable:
        columns["unlabellable"] = records["unlabellable"][:, 0].copy()
    if codebook.settings.ml_task.has_graded_items:
        depths = np.array([max(version.cutoffs) for version in codebook.settings_versions], np.uint16)
        columns["depth"] = depths[records["settings_version"]]
    for name, code in codebook.value_codes.items():
        expects = np.array([code in version.values for version in codebook.settings_versions])
        columns[schema.value_columns(name)[0]] = expects[records["settings_version"]]
    # In a cluster, the details may have been read under earlier settings.
    allowed, named = schema.columns_of(codebook.settings), zip(details.column_names, details.columns, strict=True)
    return pa.table(columns | {name: column for name, column in named if name in allowed})


def revised_rows(change: RowChange) -> tuple[KeyedRecords, KeyedRecords]:
    """Returns the predictions that need a revision after a change, and their outcome fields."""
    if isinstance(change, OutcomesChanged):
        return change.predictions, change.after
    has_outcome = np.zeros(key_count(change.new, change.outcomes), bool)
    has_outcome[change.outcomes.key_index] = True
    return change.new.where(has_outcome[change.new.key_index]), change.outcomes


def kept_revisions(
    changes: Sequence[tuple[KeyedRecords, KeyedRecords]], codebook: Codebook, sampler: Sampler
) -> pa.Table | None:
    """Returns the revisions of the kept rows, in the order of the changes. Each change is from `revised_rows`."""
    task = codebook.settings.ml_task
    offsets = np.cumsum([0, *(key_count(*change) for change in changes)]).tolist()
    predictions, fields = (_renumbered(parts, offsets) for parts in zip(*changes, strict=True))
    priority = priorities(predictions.records, task)
    is_kept = sampler.keeps(predictions.records["ts"], priority)
    if not is_kept.any():
        return None
    predictions, is_needed = predictions.where(is_kept), np.zeros(offsets[-1], bool)
    is_needed[predictions.key_index] = True
    outcomes = EffectiveOutcomes(predictions, fields.where(is_needed[fields.key_index]), codebook.settings, codebook)

    records, size = predictions.records, len(predictions)
    columns: dict[str, Any] = {"key": schema.row_keys(records), "ts": records["ts"] // DAY * DAY}
    columns |= {"priority": priority[is_kept], "label": _or_nan(outcomes.labels)}
    if codebook.weighted:
        columns["label_weight"] = _or_ones(outcomes.weights(), size)
    times = np.full(size, NO_TIME)
    for name, code in codebook.value_codes.items():
        (_, value, weight), column = schema.value_columns(name), outcomes.values(code)
        columns[value] = _or_nan(column)
        if codebook.weighted:
            columns[weight] = _or_ones(outcomes.weights(code), size)
        times[column.present] = np.maximum(times[column.present], outcomes.timestamps(column))
    times[outcomes.labels.present] = outcomes.timestamps(outcomes.labels)
    columns["outcome_ts"] = times
    if task.has_graded_items:
        grades = outcomes.grades(np.ones(size, bool))
        starts = grades.row.searchsorted(np.arange(size + 1)).astype(np.int32)
        columns["items"] = pa.ListArray.from_arrays(starts, grades.item)
        columns["grades"] = pa.ListArray.from_arrays(starts, grades.grade)
    return pa.table(columns)


def _copy_hashes(predictions: Array) -> Array:
    """Returns a hash of each prediction's id, version, timestamp and arrival."""
    hashes: Array = mix(schema.row_keys(predictions) ^ predictions["arrival"].view(np.uint64))
    return hashes


def _renumbered(parts: Sequence[KeyedRecords], offsets: Sequence[int]) -> KeyedRecords:
    """Concatenates the records of several changes. The offsets keep their keys apart."""
    if len(parts) == 1:
        return parts[0]
    keys = np.concatenate([part.key_index + offset for part, offset in zip(parts, offsets, strict=False)])
    return KeyedRecords(keys, stack([part.records for part in parts]))


def _or_nan(column: OutcomeColumn) -> Floats:
    filled = np.full(len(column.present), np.nan)
    filled[column.present] = column.value
    return filled


def _or_ones(weights: Floats | None, size: int) -> Floats:
    return np.ones(size) if weights is None else weights
