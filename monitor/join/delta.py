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
"""The fields of `JoinDelta.predictions` that a consumer may rely on. A shard sends only these."""
OUTCOME_TIMES = np.dtype([("ts", "<i8"), ("arrival", "<i8"), ("first", "?"), ("lag", "<i8")])
"""The fields of `JoinDelta.outcomes` that a consumer may rely on. A shard sends only these."""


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
"""Joined rows before and after a change. Within one change, the records of one id share a key index."""


@dataclass(frozen=True)
class JoinDelta:
    """Everything that some of a model's events changed in the join. The default value changes nothing."""

    start: int = MIN_TIME
    """An arrival time at or before all the events. The model's clock moves here before the delta is applied."""
    predictions: Array = field(default_factory=lambda: np.empty(0, PREDICTION_TIMES))
    """The accepted predictions."""
    outcomes: Array = field(default_factory=lambda: np.empty(0, OUTCOME_TIMES))
    """The first field of every outcome that was read, including duplicate and late outcomes."""
    row_changes: Sequence[RowChange] = ()
    """The changes in the order in which they were made."""
    cells: Sequence[CellDeltas] = ()
    """What the changes add to the buckets, in parts. Sum the parts with `combine`."""
    sampled_cells: Sequence[CellDeltas] = ()
    """The feature counts of earlier predictions, which could not be binned until these events completed the sample."""
    statuses: Mapping[str, int] = field(default_factory=dict)
    """How many events were accepted, duplicate and late. An inline outcome is not an event of its own."""
    late_outcomes: int = 0
    """How many of `outcomes` were late, including inline outcomes."""
    predictions_read: int = 0
    """The number of predictions, whatever their status."""
    fields_read: int = 0
    """The number of outcome fields, whatever their status."""
    last_arrival: int = MIN_TIME
    """The latest arrival time of any event, whatever its status."""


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
    """Skips the empty parts, since the empty default of a delta has fewer fields than a full record."""
    filled = [part for part in parts if len(part)] or parts[:1]
    return filled[0] if len(filled) == 1 else stack(filled)
