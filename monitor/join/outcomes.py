"""Works out which outcomes are in effect for some predictions.

The join stores every outcome field that it reads: a label, a business value, an item's grade, a weight or a retraction.
`EffectiveOutcomes` applies three rules to the fields of each prediction's id, in order of their timestamps:

1. A field is late, and ignored, if its timestamp is more than `wait` after the prediction's. Exactly `wait` is in time.
2. A retraction cancels every field before it.
3. The newest field of each kind replaces the older ones. The fields of a value with `combine: sum` add up instead.

For example, with a `wait` of 60 minutes and the labels 0, 1 and 0 after 10, 20 and 90 minutes, the label is 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.statistics import DELIVERY_STREAM, FIRST_VALUE_STREAM, add_delays
from monitor.config.model import ModelSettings
from monitor.core.arrays import (
    Array,
    Bools,
    Floats,
    Ints,
    expand,
    group_max,
    group_sum,
    run_ends,
    run_starts,
    stable_order,
    stack,
)
from monitor.core.times import DAY, HOUR, MIN_TIME, SECOND
from monitor.ingest.batch import FIRST_ITEM_ID, LABEL, NO_TIME, NOTHING, RETRACT, WEIGHT, value_field_id
from monitor.join.codebook import Codebook
from monitor.join.records import deadlines, id_hashes, mix, received, unlabellable
from monitor.stats.linearization import Cases
from monitor.tasks.base import NO_GRADES, Grades
from monitor.tasks.label_ages import UNKNOWN_AGE

BACKFILL_AFTER = HOUR
"""A prediction is backfill if it arrives more than this, and more than one bucket, after its own timestamp."""
HISTORY_AFTER = 2 * DAY
"""If a prediction arrives later than this, or than a quarter of `wait`, its label's arrival says nothing of its age."""


@dataclass(frozen=True)
class KeyedRecords:
    """Predictions or outcome fields, each with a number for its key. Records with the same number belong together."""

    key_index: Ints
    records: Array

    def __len__(self) -> int:
        return len(self.records)

    def __add__(self, other: "KeyedRecords") -> "KeyedRecords":
        return KeyedRecords(np.concatenate([self.key_index, other.key_index]), stack([self.records, other.records]))

    def where(self, chosen: Bools) -> "KeyedRecords":
        return self if chosen.all() else KeyedRecords(self.key_index[chosen], self.records.compress(chosen))


@dataclass(frozen=True)
class OutcomeColumn:
    """The labels of some predictions, or one of their business values."""

    present: Bools  # for each prediction, whether it has this outcome
    value: Floats  # for each prediction that has it
    newest: Ints  # for each prediction that has it, the index of its newest field
    zero_if_absent: bool  # whether the settings take a missing outcome to be negative or zero
    value_code: int | None = None  # None for the labels
    impossible: Bools | None = None  # marks the predictions that can never have this outcome, if there are any

    @property
    def absent(self) -> Bools:
        """Marks the predictions that could have this outcome, and do not."""
        return ~self.present if self.impossible is None else ~(self.present | self.impossible)

    def filled(self) -> Floats:
        """Returns an entry for every prediction. A missing outcome is 0 if the settings say so, and otherwise NaN."""
        column = np.full(len(self.present), 0 if self.zero_if_absent else np.nan, np.float64)
        column[self.present] = self.value
        if self.impossible is not None:
            column[self.impossible] = np.nan
        return column


class _Times(NamedTuple):
    """The times of some outcomes and of their predictions."""

    predicted: Ints
    happened: Ints  # the outcome's own timestamp, or NO_TIME
    known: Ints  # when the outcome reached the monitor
    is_live: Bools  # False if the prediction was backfilled


class EffectiveOutcomes:
    """Some predictions, joined with the outcomes that are in effect for each of them.

    Each prediction keeps the `wait` that was configured when it was read, so that the cells that it once added can be
    subtracted exactly.
    """

    def __init__(
        self, predictions: KeyedRecords, outcome_fields: KeyedRecords, settings: ModelSettings, codebook: Codebook
    ) -> None:
        self.predictions, self.key_index = predictions.records, predictions.key_index
        self._settings = settings
        self._stored_values = codebook.values
        self._waits = codebook.waits
        self._is_weighted = codebook.weighted
        # Pair each prediction with every field of its id, in order of timestamp and then of reading.
        order = _in_time_order(outcome_fields)
        field_keys, fields = outcome_fields.key_index[order], outcome_fields.records.take(order)
        counts = np.bincount(field_keys, minlength=self.key_index.max(initial=0) + 1)
        ends = counts.cumsum()[self.key_index]
        row, at = expand(ends - counts[self.key_index], ends)
        deadline = deadlines(self.predictions, self._waits)
        in_time = fields["ts"][at] <= deadline[row]
        retracts = in_time & (fields["field_id"][at] == RETRACT)
        last_retraction = group_max(row[retracts], at[retracts], len(predictions), MIN_TIME)
        kept = in_time & (at > last_retraction[row])
        # The fields that pass rules 1 and 2, each with the row of its prediction.
        self._row, self._fields = row[kept], fields.take(at[kept])

    @cached_property
    def id_index(self) -> Ints:
        """A number for each prediction's id. In a join by unit, the versions of one id have different keys."""
        if self._settings.labels.join_on == "id":
            return self.key_index
        return np.unique(id_hashes(self.predictions), return_inverse=True)[1]

    @cached_property
    def labels(self) -> OutcomeColumn:
        """The labels. A ranked list counts as labelled once any item has a grade.

        A prediction that fails `labels.possible_where` has no label, even if one came. The few labels that such
        predictions get, as from appeals, are no fair sample of them.
        """
        chosen, impossible = self._is_label, unlabellable(self.predictions)
        present, newest = self._newest(chosen if impossible is None else chosen & ~impossible[self._row])
        zero_if_absent = self._settings.labels.absent == "negative"
        return OutcomeColumn(present, self._fields["value"][newest], newest, zero_if_absent, impossible=impossible)

    @property
    def has_ignored_label(self) -> Bools:
        """Marks the predictions that got a label although they fail `labels.possible_where`."""
        ignored: Bools = self._newest(self._is_label)[0] & ~self.labels.present
        return ignored

    @property
    def _is_label(self) -> Bools:
        field_id = self._fields["field_id"]
        chosen: Bools = (field_id == LABEL) | (field_id >= FIRST_ITEM_ID)
        return chosen

    def weights(self, value_code: int | None = None) -> Floats | None:
        """Returns each row's weight for its label, or for a business value. Returns None if all of them are 1.

        The weight is that of an outcome, or else the prediction's. An outcome's weight is for the fields that came with
        it, or for all fields if none did. A review's weight therefore leaves alone a revenue that every row reports.
        """
        if not self._is_weighted:
            return None
        field_id = self._fields["field_id"]
        is_weight = field_id == WEIGHT
        if is_weight.any():
            wanted = self._is_label if value_code is None else self._is_value(value_code)
            outcome = self._fields["identity"] ^ mix(self._row.astype(np.uint64))
            is_weight &= np.isin(outcome, outcome[wanted | (field_id == NOTHING)])
        present, newest = self._newest(is_weight)
        weights: Floats = self.predictions["excess_weight"][:, 0] + 1
        weights[present] = self._fields["value"][newest]
        return None if (weights == 1).all() else weights

    def _is_value(self, code: int) -> Bools:
        chosen: Bools = self._fields["field_id"] == value_field_id(self._stored_values[code].name)
        return chosen

    def values(self, code: int) -> OutcomeColumn:
        """Returns the business value that has this code in the codebook."""
        definition, numbers = self._stored_values[code], self._fields["value"]
        chosen = self._is_value(code)
        present, newest = self._newest(chosen)
        if definition.summed:
            value = group_sum(self._row[chosen], numbers[chosen], len(present))[present]
        else:
            value = numbers[newest]
        return OutcomeColumn(present, value, newest, definition.zero_if_absent, code)

    def timestamps(self, column: OutcomeColumn) -> Ints:
        """Returns the timestamp of the newest field, for each prediction that has this outcome."""
        times: Ints = self._fields["ts"][column.newest]
        return times

    def cases(self, chosen: Bools, cutoffs: Sequence[int]) -> Cases:
        """Returns the chosen predictions with their labels, in the form from which a task computes its metrics."""
        served, output = self.predictions["served"][chosen].astype(np.int64), self.predictions["output"][chosen]
        return self._settings.ml_task.cases(served, output, self.labels.filled()[chosen], self.grades(chosen), cutoffs)

    def add_delays(self, builder: DeltaBuilder, column: OutcomeColumn) -> None:
        """Counts how long after its prediction each outcome came. `builder` has a row for every prediction.

        Maturity is learned from these delays. The delay of a backfilled prediction says nothing about live traffic, so
        its outcome is counted as untimed.
        """
        if not len(column.newest):
            return
        times = self._label_times if column.value_code is None else self._times(column)
        builder = builder.subset(column.present)
        add_delays(builder, self._delay_stream(column), times.known - times.predicted, times.is_live)
        if self._settings.labels.absent == "negative":
            is_timed = times.is_live & (times.happened != NO_TIME)
            add_delays(builder, DELIVERY_STREAM, times.known - times.happened, is_timed)

    @property
    def label_ages(self) -> Ints:
        """How long after its prediction each label became known, for the predictions that have one.

        The label of a backfilled prediction is aged by its own timestamp. If it has none, and the prediction came so
        late that the label may have been waiting for it, the age is UNKNOWN_AGE.
        """
        times = self._label_times
        ages: Ints = np.maximum(times.known - times.predicted, 0)
        if times.is_live.all():
            return ages
        has_own_time = (times.happened > times.predicted) & (
            times.happened != self._fields["arrival"][self.labels.newest]
        )
        predictions = self.predictions[self.labels.present]
        history_after = np.minimum(self._waits[predictions["settings_version"]] // 4, HISTORY_AFTER)
        by_arrival = np.where(predictions["arrival"] - times.predicted > history_after, UNKNOWN_AGE, ages)
        return np.where(times.is_live, ages, np.where(has_own_time, times.happened - times.predicted, by_arrival))

    @cached_property
    def _label_times(self) -> _Times:
        return self._times(self.labels)

    @property
    def _backfill_after(self) -> int:
        return max(BACKFILL_AFTER, self._settings.timing.bucket)

    def _times(self, column: OutcomeColumn) -> _Times:
        present, fields, backfill_after = column.present, self._fields.take(column.newest), self._backfill_after
        predicted_at = self.predictions["ts"][present]
        is_live = self.predictions["arrival"][present] - predicted_at <= backfill_after
        # History may be produced to a live topic with its old record times. The time at which the monitor received
        # such an outcome is no part of its delay.
        is_backlog = self.predictions["lag_seconds"][present] > backfill_after // SECOND
        known = np.where(is_backlog, np.maximum(fields["arrival"], fields["ts"]), received(fields))
        return _Times(predicted_at, fields["ts"], known, is_live)

    def _delay_stream(self, column: OutcomeColumn) -> Ints | int:
        """Returns the stream of Stat.DELAY for these outcomes.

        Each business value and each class has its own stream, since some come much later than others. Labels that are
        not classes use stream 0.
        """
        if column.value_code is not None:
            return FIRST_VALUE_STREAM + column.value_code
        return column.value.astype(np.int64) if self._settings.classes else 0

    def _newest(self, chosen: Bools) -> tuple[Bools, Ints]:
        """Returns which predictions have a chosen field and, for each of those, the newest such field's index."""
        at = np.flatnonzero(chosen)
        at = at[run_ends(self._row[at])]
        return np.bincount(self._row[at], minlength=len(self.predictions)) > 0, at

    def grades(self, chosen: Bools) -> Grades:
        """Returns the newest grade of each item. Rows are numbered among the chosen predictions."""
        if not self._settings.ml_task.has_graded_items:
            return NO_GRADES
        item = self._fields["field_id"]
        at = np.flatnonzero((item >= FIRST_ITEM_ID) & chosen[self._row])
        at = at[np.lexsort((item[at], self._row[at]))]
        at = at[run_ends(self._row[at], item[at])]
        return Grades(np.flatnonzero(chosen).searchsorted(self._row[at]), item[at], self._fields["value"][at])


def _in_time_order(fields: KeyedRecords) -> Ints:
    """Returns the order by key, timestamp and reading. Most keys have one field, and need only the first sort."""
    order = stable_order(fields.key_index)
    if run_starts(fields.key_index[order]).all():
        return order
    return np.lexsort((fields.records["seq"], fields.records["ts"], fields.key_index))


def bucket_starts(predictions: Array, settings: ModelSettings) -> Ints:
    """Returns the start of the bucket that holds each prediction's timestamp. Its outcomes count there too."""
    starts: Ints = predictions["ts"] // settings.timing.bucket * settings.timing.bucket
    return starts
