"""The statistics that every model keeps: its prediction count, its features, its outcomes' delays, and its losses.

The statistics behind a task's metrics, such as a confusion matrix, are in that task's file.
"""

from dataclasses import dataclass

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.keys import CellLayout, Statistic, statistic_of
from monitor.aggregates.tally import Tally
from monitor.core.arrays import Array, Bools, Floats, Ints, group_sum

FEATURE_BIN = CellLayout({"feature": 8, "bin": 8})
"""Identifies one bin of one feature."""
_LOSS_FIELDS = {"kind": 3, "magnitude": 5}


class Stat:
    """The statistics that do not depend on the task."""

    PREDICTIONS = Statistic(code=0)
    LABELLED = Statistic(code=1)
    """The predictions that have a label, for tasks whose own statistics do not count them."""
    DELAY = Statistic(code=2, bits={"stream": 12, "bin": 12})
    """The time from a prediction to its outcome. A stream is one class of label, or one business value."""
    FEATURE = Statistic(
        code=15, bits={**FEATURE_BIN.fields, "unused": 8}, columns=("excess_weight", "excess_weight_squared")
    )
    """The distribution of each feature. The columns add to Σw and Σw², for the sample that the bins were fitted to."""
    LOSS = Statistic(code=16, bits=_LOSS_FIELDS, columns=("loss", "squared"))
    """How badly the predictions did. The suspects of a drop are the segments and feature bins whose loss has grown."""
    FEATURE_LOSS = Statistic(code=17, bits=FEATURE_BIN.fields | _LOSS_FIELDS, columns=("loss", "squared"))
    LABEL_AGE = Statistic(code=20, bits={"band": 5, "label": 1, "bin": 6, "served": 1})
    """A binary model's slow labels by how long they took. See tasks/label_ages.py."""
    UNLABELLABLE = Statistic(code=22, bits={"served": 10, "bin": 12, "is_label": 1})
    """The predictions that fail `labels.possible_where`. The cells with `is_label` count their ignored labels instead.

    Only a classifier's cells of all traffic have a class and a bin.
    """


_IS_FOR_METRICS = ~np.isin(
    np.arange(128), [each.code for each in (Stat.DELAY, Stat.FEATURE, Stat.LOSS, Stat.FEATURE_LOSS, Stat.LABEL_AGE)]
)


def for_metrics(cells: Cells) -> Cells:
    """Returns the cells that a task's metrics may read. The others are usually the most."""
    return cells.where(_IS_FOR_METRICS[cells.statistic_codes])


def is_for_metrics_or_coverage(cell_keys: Ints) -> Bools:
    """Marks the cells that `for_metrics` keeps, and the delays, from which label coverage is counted."""
    codes = statistic_of(cell_keys)
    chosen: Bools = _IS_FOR_METRICS[codes] | (codes == Stat.DELAY.code)
    return chosen


def feature_weights(cells: Cells) -> tuple[Floats, Floats]:
    """Returns Σw and Σw² for cells of Stat.FEATURE. Both equal the count, unless the rows are weighted or sampled."""
    excess, excess_squared = (cells.read(Stat.FEATURE, name) for name in Stat.FEATURE.columns)
    return cells.cases.weight + excess, cells.cases.squares + excess_squared


UNTIMED = 4095
"""The delay bin of an outcome whose prediction was sent as history, so that the delay means nothing."""
FIRST_VALUE_STREAM = 1024
"""The streams below this one are classes of label. A business value's stream is this plus the value's code."""
DELIVERY_STREAM = 4095
"""This stream holds the time from an outcome's own timestamp to its arrival."""
_DELAY_EDGES = np.concatenate([[0], np.rint(1000 * 1.05 ** np.arange(600))]).astype(np.int64)
"""The upper edges of the delay bins, in microseconds. They are 5% apart, from a millisecond to over a century."""


def add_delays(builder: DeltaBuilder, stream: Array | int, delay: Ints, timed: Bools) -> None:
    """Counts each outcome's delay in microseconds. An outcome that is not `timed` goes into the bin UNTIMED."""
    bins = np.where(timed, np.searchsorted(_DELAY_EDGES[:-1], delay), UNTIMED)
    builder.add(Stat.DELAY, stream=stream, bin=bins, by_segment=False)


def count_labels_delayed(cells: Cells, shortest: int, longest: int) -> float:
    """Counts the labels whose delay is within a range, to the precision of the delay bins."""
    delays, (low, high) = cells.select(Stat.DELAY), np.searchsorted(_DELAY_EDGES[:-1], (shortest, longest))
    stream, bins = (delays.read(Stat.DELAY, name) for name in ("stream", "bin"))
    return float(delays.count @ ((stream < FIRST_VALUE_STREAM) & (bins >= low) & (bins <= high)))


def longest_delay_in(delay_bin: int) -> int:
    return int(_DELAY_EDGES[delay_bin])


TASK_LOSS = 0
"""The kind of loss that the task defines, such as the absolute error of a regression."""
LOSS_KINDS = 8
"""There is room for the task's loss and for the first seven business values."""


def value_loss(code: int) -> int:
    """Returns the kind of loss under which a business value is summed."""
    return TASK_LOSS + 1 + code


def add_losses(builder: DeltaBuilder, kind: int, loss: Floats) -> None:
    """Sums each prediction's loss by segment value and by feature bin."""
    if kind >= LOSS_KINDS:
        return
    # Losses within a factor of 512 share a cell. For example, one cell holds 0 and all losses from 1/256 to 1.
    # frexp gives the binary exponent. 9 exponents make one magnitude, and 16 is the middle of the field's 5 bits.
    magnitude = np.clip((np.frexp(np.where(loss == 0, 1, loss))[1] + 7) // 9 + 16, 0, 31).astype(np.int64)
    squared = loss**2
    if builder.segments.size:
        builder.add(Stat.LOSS, kind=kind, magnitude=magnitude, loss=loss, squared=squared)
    # Feature 0 is the model's own output, which is never named as a suspect.
    builder.add_by_feature(
        Stat.FEATURE_LOSS, first_feature=1, kind=kind, magnitude=magnitude, loss=loss, squared=squared
    )


@dataclass(frozen=True)
class Losses:
    """One kind of loss by slice of the traffic. A slice is a segment's code, or a packed FEATURE_BIN.

    The arrays have one entry per cell, so one slice may have several entries.
    """

    slices: Ints
    cases: Tally
    loss: Floats
    squared: Floats

    def totals(self, slices: Ints) -> Floats:
        """Returns four rows, with a column per slice: Σw, Σw², the summed loss and the summed squared loss.

        `slices` must be sorted, and include every slice in `self.slices`.
        """
        position = np.searchsorted(slices, self.slices)
        rows = self.cases.weight, self.cases.squares, self.loss, self.squared
        return np.array([group_sum(position, row, len(slices)) for row in rows])


def losses_by_segment(cells: Cells, kind: int) -> Losses:
    chosen = cells.where(cells.holds(Stat.LOSS) & ~cells.is_overall & (cells.read(Stat.LOSS, "kind") == kind))
    return Losses(chosen.segments, chosen.cases, chosen.read(Stat.LOSS, "loss"), chosen.read(Stat.LOSS, "squared"))


def losses_by_feature(cells: Cells, kind: int) -> Losses:
    chosen = cells.where(cells.holds(Stat.FEATURE_LOSS) & (cells.read(Stat.FEATURE_LOSS, "kind") == kind))
    feature, feature_bin, loss, squared = (
        chosen.read(Stat.FEATURE_LOSS, name) for name in ("feature", "bin", "loss", "squared")
    )
    return Losses(FEATURE_BIN.pack(feature=feature, bin=feature_bin), chosen.cases, loss, squared)
