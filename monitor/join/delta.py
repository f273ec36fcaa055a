"""Defines `JoinDelta`, the value that the join returns and that the later stages consume.

The buckets read a delta's cells, and the experiments read its row changes. In a cluster, each shard sends its delta to
the evaluator, which applies it as a single daemon would.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from monitor.aggregates.deltas import CellDeltas
from monitor.core.arrays import Array, stack
from monitor.core.times import MIN_TIME
from monitor.join.outcomes import KeyedRecords

PREDICTION_TIMES = np.dtype([("ts", "<i8"), ("arrival", "<i8"), ("version", "<u2"), ("lag_seconds", "<u4")])
"""The fields of `JoinDelta.predictions` that a consumer may rely on. A shard sends only these.

`lag_seconds` is the time from the arrival in Kafka until the monitor read the event.
"""
OUTCOME_TIMES = np.dtype([("ts", "<i8"), ("arrival", "<i8"), ("first", "?"), ("lag", "<i8")])
"""The fields of `JoinDelta.outcomes` that a consumer may rely on. A shard sends only these.

`first` marks the first field of an outcome. `lag` is as for a prediction, but in microseconds.
"""


class PredictionsAdded(NamedTuple):
    """Some ids got new predictions, and their outcomes did not change."""

    known: KeyedRecords  # the earlier predictions of those ids, by other versions
    new: KeyedRecords
    outcomes: KeyedRecords  # the outcome fields that those ids already had


class OutcomesChanged(NamedTuple):
    """The ids of some known predictions got new outcome fields."""

    predictions: KeyedRecords
    before: KeyedRecords
    after: KeyedRecords


RowChange = PredictionsAdded | OutcomesChanged
"""Joined rows before and after a change. A change has every version's prediction of each of its ids.

Within one change, a prediction and its outcome fields have the same `key_index`. In a join by id, that number stands
for the id. In a join by unit it stands for the prediction, which has its own copy of the fields that apply to it.
"""


@dataclass(frozen=True)
class JoinDelta:
    """What one batch of a model's events changed in the join. The default value changes nothing."""

    start: int = MIN_TIME
    """No event arrived before this time. The model's clock advances to it before the delta is applied."""
    predictions: Array = field(default_factory=lambda: np.empty(0, PREDICTION_TIMES))
    """The accepted predictions."""
    outcomes: Array = field(default_factory=lambda: np.empty(0, OUTCOME_TIMES))
    """One record for each outcome that was read, however many fields it has. Duplicate and late outcomes count."""
    row_changes: Sequence[RowChange] = ()
    """The changes in the order in which they were made."""
    cells: Sequence[CellDeltas] = ()
    """What the changes add to the buckets, in parts. Sum the parts with `combine`."""
    sampled_cells: Sequence[CellDeltas] = ()
    """The feature counts of the model's first predictions.

    A numeric feature's bins are fitted to a sample of those predictions, which can be counted only once the bins exist.
    """
    statuses: Mapping[str, int] = field(default_factory=dict)
    """How many events were accepted, duplicate, late and skipped. An inline outcome is not an event of its own."""
    late_outcomes: int = 0
    """How many of `outcomes` had a timestamp after the end of `labels.wait`, including inline outcomes."""
    predictions_read: int = 0
    """The number of predictions, whatever their status."""
    fields_read: int = 0
    """The number of outcome fields, whatever their status."""
    last_arrival: int = MIN_TIME
    """The latest arrival time of any event, whatever its status."""

    @property
    def is_empty(self) -> bool:
        parts = self.predictions, self.outcomes, self.row_changes, self.cells, self.sampled_cells, self.statuses
        return not any(len(part) for part in parts)


def merge_deltas(deltas: Iterable[JoinDelta]) -> JoinDelta:
    """Returns one delta with the effect of all the given deltas, in their order."""
    parts = list(deltas)
    if len(parts) < 2:
        return parts[0] if parts else JoinDelta()
    statuses = Counter[str]()
    for part in parts:
        statuses.update(part.statuses)
    return JoinDelta(
        start=min(part.start for part in parts),
        predictions=_concatenate([part.predictions for part in parts]),
        outcomes=_concatenate([part.outcomes for part in parts]),
        row_changes=[change for part in parts for change in part.row_changes],
        cells=[cells for part in parts for cells in part.cells],
        sampled_cells=[cells for part in parts for cells in part.sampled_cells],
        statuses=statuses,
        late_outcomes=sum(part.late_outcomes for part in parts),
        predictions_read=sum(part.predictions_read for part in parts),
        fields_read=sum(part.fields_read for part in parts),
        last_arrival=max(part.last_arrival for part in parts),
    )


def _concatenate(parts: Sequence[Array]) -> Array:
    """Concatenates arrays of records. Empty arrays are skipped, since an empty delta's default has another dtype."""
    filled = [part for part in parts if len(part)] or parts[:1]
    return filled[0] if len(filled) == 1 else stack(filled)
