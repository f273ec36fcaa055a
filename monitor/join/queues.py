"""Hands out a batch's join deltas in order of arrival, so that a model's checks can run between them.

`EventQueue` joins events as they are asked for. A daemon, a replay and a cluster's shard all join through it.
`DeltaQueue` holds a delta that the shards have already joined, and serves the cluster's evaluator.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Ints
from monitor.core.times import MAX_TIME, MIN_TIME, floor
from monitor.join.delta import JoinDelta
from monitor.join.joiner import Joiner
from monitor.join.records import EncodedEvents

SLICES_PER_EXPIRY = 8
"""A time slice lasts `wait` + `grace` divided by this number, or one bucket if that is longer."""


class ArrivalQueue:
    """Predictions and outcome fields in order of arrival, taken from the front one time slice at a time.

    The clock moves between slices, so what has expired does not depend on the size of a batch. With `wait: 7d` and
    `grace: 1d`, a batch that spans a month is joined a day at a time.
    """

    def __init__(self, predictions: Array, outcome_fields: Array, settings: ModelSettings) -> None:
        expiry = settings.labels.wait + settings.labels.grace
        self._slice_length = max(settings.timing.bucket, expiry // SLICES_PER_EXPIRY)
        self._predictions, self._outcome_fields = _by_arrival(predictions), _by_arrival(outcome_fields)
        self.arrivals: tuple[Ints, Ints] = self._predictions["arrival"].copy(), self._outcome_fields["arrival"].copy()
        """The sorted arrival times of the predictions and of the outcome fields that are still queued."""

    @property
    def first_arrival(self) -> int:
        """The earliest arrival time in the queue, or MAX_TIME if the queue is empty."""
        return min((int(times[0]) for times in self.arrivals if len(times)), default=MAX_TIME)

    def _slices_before(self, end: int) -> Iterator[tuple[int, Array, Array]]:
        """Removes and yields each slice's start, predictions and outcome fields, up to the arrival time `end`."""
        while (first := self.first_arrival) < end:
            start = floor(first, self._slice_length)
            stop = min(end, start + self._slice_length)
            prediction_count, field_count = (times.searchsorted(stop) for times in self.arrivals)
            predictions, self._predictions = self._predictions[:prediction_count], self._predictions[prediction_count:]
            fields, self._outcome_fields = self._outcome_fields[:field_count], self._outcome_fields[field_count:]
            self.arrivals = self.arrivals[0][prediction_count:], self.arrivals[1][field_count:]
            yield start, predictions, fields


def _by_arrival(records: Array) -> Array:
    """Sorts records by arrival. The sort is stable, so the fields of one outcome stay together."""
    return records.take(np.argsort(records["arrival"], kind="stable"))


class EventQueue(ArrivalQueue):
    """A batch of events that are still to be joined. The joiner's clock moves with them, up to `max_clock`."""

    def __init__(self, events: EncodedEvents, joiner: Joiner, max_clock: int) -> None:
        super().__init__(events.predictions, joiner.admit(events), joiner.settings)
        self._joiner = joiner
        self._max_clock = max_clock
        self._sampled_cells = events.sampled_cells

    def deltas_before(self, end: int) -> Iterator[JoinDelta]:
        """Joins the queued events that arrived before `end` (exclusive), and yields what they change."""
        for start, predictions, outcome_fields in self._slices_before(end):
            self._joiner.advance(min(start, self._max_clock))
            for delta in self._joiner.join(predictions, outcome_fields, start):
                # The sample's cells go with the first predictions. Those predictions fix the start of the baseline
                # period, which must be known before the sample is counted.
                if self._sampled_cells and delta.predictions_read:
                    sampled_cells, self._sampled_cells = self._sampled_cells, ()
                    yield replace(delta, sampled_cells=sampled_cells)
                else:
                    yield delta


class DeltaQueue(ArrivalQueue):
    """A delta that was joined elsewhere, split again by the arrival times of its events.

    Cells and row changes cannot be split by arrival, so all of them go with the first slice.
    """

    def __init__(self, delta: JoinDelta, settings: ModelSettings) -> None:
        super().__init__(delta.predictions, delta.outcomes, settings)
        self._rest = delta

    def deltas_before(self, end: int) -> Iterator[JoinDelta]:
        """Yields the parts of the delta whose events arrived before `end` (exclusive)."""
        # Statuses and sampled cells are yielded at once, since the delta may have no events to make a slice from.
        if self._rest.statuses or self._rest.sampled_cells:
            counts = JoinDelta(statuses=self._rest.statuses, sampled_cells=self._rest.sampled_cells)
            self._rest = replace(self._rest, statuses={}, sampled_cells=())
            yield counts
        for start, predictions, outcomes in self._slices_before(end):
            rest = self._rest
            late = min(rest.late_outcomes, len(outcomes))
            self._rest = JoinDelta(late_outcomes=rest.late_outcomes - late)
            yield JoinDelta(
                start=start,
                predictions=predictions,
                outcomes=outcomes,
                row_changes=rest.row_changes,
                cells=rest.cells,
                late_outcomes=late,
                predictions_read=len(predictions),
                fields_read=len(outcomes),
                last_arrival=max(int(part["arrival"].max(initial=MIN_TIME)) for part in (predictions, outcomes)),
            )
