"""Bounds the time and the memory that busy units take in a join by unit.

Each event makes the join look up all that it remembers of the event's unit. An outcome also makes it count again the
predictions that the outcome applies to, each with all its outcome fields. So there is a limit on a unit's records, and
one on its *pairs*: its predictions times its outcome fields. Under `applies_to: latest`, only predictions with equal
timestamps share outcomes, so only those multiply.

Predictions are turned away at half the limit on pairs. That leaves room for the outcomes of the predictions that were
taken, since a missing outcome would make their figures wrong. The limits depend only on the stored records, so a
restart changes nothing.
"""

import numpy as np

from monitor.core.arrays import Array, Bools, Ints, group_max, run_ends, run_starts
from monitor.join.index import BY_UNIT, Index, Keys
from monitor.join.matcher import key_count
from monitor.join.outcomes import KeyedRecords
from monitor.join.records import id_hashes, is_dated, mix

MAX_RECORDS = 20_000
"""The most predictions, and the most outcome fields, that the join remembers of one unit."""
MAX_PAIRS = 1_000_000
RECORDS_PER_PART = 250_000
"""About this many stored records and pairs are in memory at once, unless a single unit has more."""


def has_room_for_predictions(known: KeyedRecords, new: KeyedRecords, fields: KeyedRecords, only_latest: bool) -> Bools:
    """Marks the new predictions that fit, in order of arrival."""
    units = key_count(known, new, fields)
    stored = np.bincount(known.key_index, minlength=units)
    allowed = MAX_PAIRS // 2 // np.maximum(_dated_fields(fields, units), 1)
    fits = np.ones(len(new), bool)
    if (stored + np.bincount(new.key_index, minlength=units) > np.minimum(allowed, MAX_RECORDS)).any():
        fits = _count_so_far(_sharing_groups(known + new, only_latest))[len(known) :] <= allowed[new.key_index]
        unit = new.key_index[fits]
        fits[fits] = stored[unit] + _count_so_far(unit) <= MAX_RECORDS
    return fits


def has_room_for_outcomes(
    predictions: KeyedRecords, before: KeyedRecords, new: KeyedRecords, only_latest: bool
) -> Bools:
    """Marks the new outcome fields that fit, in order of arrival.

    Inline fields make no pairs, and are counted apart. They always fit if their prediction was taken.
    """
    units = key_count(predictions, before, new)
    inline, unit = new.records["inline"], new.key_index
    stored_inline = np.bincount(before.key_index[before.records["inline"]], minlength=units)
    stored = np.where(inline, stored_inline[unit], _dated_fields(before, units)[unit])
    # Each field is judged by the count after the last field of its outcome.
    outcome = np.cumsum(new.records["first"]) - 1
    count = stored + _count_so_far(2 * unit + inline)[run_ends(outcome)][outcome]
    sharing = np.bincount(predictions.key_index, minlength=units)
    if only_latest and (count * sharing[unit] > MAX_PAIRS).any():
        sharing = group_max(predictions.key_index, _count_so_far(_sharing_groups(predictions, True)), units, 0)
    fits: Bools = (count <= MAX_RECORDS) & (inline | (count * sharing[unit] <= MAX_PAIRS))
    if (doubtful := inline & ~fits).any():
        fits[doubtful] = np.isin(id_hashes(new.records.compress(doubtful)), id_hashes(predictions.records))
    return fits


def split(chunk: Array, are_predictions: bool, predictions: Index, fields: Index, only_latest: bool) -> list[Array]:
    """Splits a chunk by unit into parts that each need about RECORDS_PER_PART. Each part keeps its order."""
    keys, unit = Keys.from_records(chunk, BY_UNIT)
    new, stored_predictions, stored_fields = np.bincount(unit), predictions.count(keys), fields.count(keys)
    pairs = new * stored_fields if are_predictions else stored_predictions * (stored_fields + new)
    needed = stored_predictions + stored_fields + (0 if only_latest else np.minimum(pairs, MAX_PAIRS))
    part = (np.cumsum(needed) // RECORDS_PER_PART)[unit]
    if not part.any():
        return [chunk]
    order = np.argsort(part, kind="stable")
    return np.split(chunk.take(order), np.flatnonzero(run_starts(part[order]))[1:])


def _dated_fields(fields: KeyedRecords, units: int) -> Ints:
    """Counts each unit's outcome fields that are matched by time."""
    return np.bincount(fields.key_index[is_dated(fields.records)], minlength=units)


def _sharing_groups(predictions: KeyedRecords, only_latest: bool) -> Array:
    """Returns a number for each prediction, which is equal for the predictions that may share an outcome."""
    records = predictions.records
    return records["id_lo"] ^ mix(records["ts"].view(np.uint64)) if only_latest else predictions.key_index


def _count_so_far(groups: Array) -> Ints:
    """Counts each entry's group up to and including the entry: [7, 8, 7] gives [1, 1, 2]."""
    order, position = np.argsort(groups, kind="stable"), np.arange(len(groups))
    counts = np.empty(len(groups), np.int64)
    counts[order] = position + 1 - np.maximum.accumulate(np.where(run_starts(groups[order]), position, 0))
    return counts
