"""Finds where each prediction's span ends under `applies_to: latest`.

A prediction's *successor* is the same version's next prediction for the unit, by timestamp. Predictions with equal
timestamps have the same successor, so they share their outcomes.

A prediction that arrived after its successor also expires after it. The prediction's span must not grow then, or a
correction would subtract cells that were never added. A *marker* therefore keeps the successor's time for as long as
needed. A marker is stored as an outcome field with the field id MARKER, and with the version's hash as its identity.
"""

import numpy as np

from monitor.core.arrays import Array, Ints, group_max, run_starts
from monitor.core.times import MIN_TIME
from monitor.ingest.batch import MARKER
from monitor.join.outcomes import KeyedRecords
from monitor.join.records import OUTCOME_FIELD, deadlines


class Successors:
    """The successors of all the predictions of some units. `fields` has those units' stored outcome fields."""

    def __init__(self, predictions: KeyedRecords, fields: KeyedRecords, waits: Ints) -> None:
        self._predictions = records = predictions.records
        markers = fields.where(fields.records["field_id"] == MARKER)
        versions = np.concatenate([records["version_hash"], markers.records["identity"].astype(np.uint32)])
        series = np.concatenate([predictions.key_index, markers.key_index]) << 32 | versions
        times = np.concatenate([records["ts"], markers.records["ts"]])
        self._expiries = np.concatenate([records["expires"], markers.records["expires"]])

        # A *moment* is one timestamp of one version and unit. The moments are numbered in order.
        order = np.lexsort((times, series))
        is_first = run_starts(series[order], times[order])
        self._moment = np.empty(len(order), np.int64)
        self._moment[order] = np.cumsum(is_first) - 1
        moment_series, self._times = series[order[is_first]], times[order[is_first]]

        own = self._moment[: len(records)]
        self._next = np.minimum(own + 1, len(self._times) - 1)
        deadline, next_time = deadlines(records, waits), self._times[self._next]
        self._is_cut = (self._next > own) & (moment_series[self._next] == moment_series[own]) & (next_time <= deadline)
        self.span_ends: Ints = np.where(self._is_cut, next_time - 1, deadline)
        """The last timestamp of each prediction's span."""

    def missing_markers(self) -> Array:
        """Returns a marker for each successor that would otherwise expire before a prediction whose span it ends."""
        expires, moments = self._predictions["expires"], len(self._times)
        kept_until = group_max(self._moment, self._expiries, moments, MIN_TIME)
        outlives = np.flatnonzero(self._is_cut & (expires > kept_until[self._next]))
        successors, first, which = np.unique(self._next[outlives], return_index=True, return_inverse=True)
        examples = self._predictions.take(outlives[first])
        markers = np.zeros(len(successors), OUTCOME_FIELD)
        markers["id_lo"], markers["identity"] = examples["id_lo"], examples["version_hash"]
        markers["ts"], markers["field_id"] = self._times[successors], MARKER
        markers["expires"] = group_max(which, expires[outlives], len(successors), MIN_TIME)
        return markers
