"""Regression: what a labelled prediction adds to the cells, and the metrics of its errors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.aggregates.bins import LARGEST, magnitude_bin, outer_edge, signed_bin, unsigned
from monitor.aggregates.cells import Stat
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Floats, Ints, ratio
from monitor.stats import intervals
from monitor.stats.intervals import Estimate, mean_of, positive, widened
from monitor.tasks import losses

NUDGE = 1 - 1e-12
"""Keeps 1.1 against 1.0 within 10%, as its reader would."""
_ORDER_BITS = 5
_STEPS = 2**18
_MIN_VARIANCE = 1e-9
"""In squared steps: a spread of about 2e-10 of the labels' size. Less is lost in rounding, and counts as none."""


def _step(edge: Floats) -> Floats:
    """A power of two that cuts a bin into a few thousand steps, so that dividing by it is exact."""
    step: Floats = np.ldexp(1 / _STEPS, np.frexp(edge)[1])
    return step


def relative_error(error: Floats, label: Floats) -> Floats:
    """For labels other than zero. It stops at LARGEST, so that a tiny label cannot overflow a sum."""
    relative: Floats = np.abs(error) / np.maximum(np.abs(label), np.abs(error) / LARGEST)
    return relative


def tally(where: DeltaBuilder, predicted: Floats, label: Floats) -> None:
    error = predicted - label
    error_bin = signed_bin(error)
    where.add(Stat.ERROR, error_bin, error, error**2)
    losses.tally(where, losses.OF_TASK, np.abs(error))

    nonzero = label != 0
    relative = relative_error(error[nonzero], label[nonzero])
    where.of(nonzero).add(Stat.RELATIVE, magnitude_bin(relative * NUDGE), relative)

    # Labels may vary little around a large offset. Sums of whole steps are exact, so their variance survives that.
    label_bin = signed_bin(label)
    edge = outer_edge(label_bin)
    steps = (label - edge) / _step(edge)
    whole = np.rint(steps)
    cell = label_bin << _ORDER_BITS | unsigned(error_bin) >> (15 - _ORDER_BITS)
    where.add(Stat.LABEL, cell, whole, whole**2, error**2)
    where.add(Stat.LABEL_REST, cell, steps - whole, (steps - whole) ** 2, whole * (steps - whole))


@dataclass(frozen=True)
class Labels:
    """The labels' moments, cell by cell."""

    rows: GroupedHistogram
    rest: GroupedHistogram

    @property
    def bins(self) -> Ints:
        return self.rows.cell >> _ORDER_BITS

    @cached_property
    def means(self) -> Floats:
        edge = outer_edge(self.bins)
        return edge + (self.rows.mean() + self.rest.mean()) * _step(edge)

    @cached_property
    def mean(self) -> Floats:
        return ratio(self.rows.total(self.rows.count * self.means), self.rows.n)

    @cached_property
    def squares(self) -> Floats:
        """Per cell, the sum of squared distances from its group's mean."""
        count, whole, whole_squares, _ = self.rows.sums
        _, rest, rest_squares, product = self.rest.sums
        centre = np.rint(whole / count)
        offset = whole - count * centre
        within = whole_squares - centre * (whole + offset) + 2 * (product - centre * rest) + rest_squares
        within -= (offset + rest) ** 2 / count
        step = _step(outer_edge(self.bins))
        squares = np.maximum(within, 0) * step**2 + count * (self.means - self.mean[self.rows.group]) ** 2
        resolved = self.rows.total(squares) > _MIN_VARIANCE * self.rows.total(count * step**2)
        return np.where(resolved[self.rows.group], squares, 0)

    @property
    def next_record(self) -> Floats:
        """Per group, the squared distance from the mean of a label that is further out than any so far."""
        distances = magnitude_bin(np.sqrt(self.squares / self.rows.count))
        by_distance = self.rows.regroup(distances, self.rows.count, self.squares)
        return intervals.next_record(by_distance, by_distance.sums[1])


def absolute(errors: GroupedHistogram) -> GroupedHistogram:
    return errors.regroup(unsigned(errors.cell), errors.count, np.abs(errors.sums[1]), errors.sums[2])


def mse(errors: GroupedHistogram, sizes: GroupedHistogram) -> Estimate:
    """`sizes` is `absolute(errors)`."""
    return intervals.positive_mean(mean_of(errors, errors.sums[2]), sizes, sizes.sums[2])


def rmse(squared: Estimate) -> Estimate:
    value, low, high = np.sqrt([squared.value, squared.low, squared.high])
    return Estimate(value, low, high, squared.n, ratio(squared.variance, 4 * squared.value))


def mae(errors: GroupedHistogram, sizes: GroupedHistogram) -> Estimate:
    return intervals.positive_mean(mean_of(errors, np.abs(errors.sums[1]), errors.sums[2]), sizes, sizes.sums[1])


def mape(relative: GroupedHistogram) -> Estimate:
    return intervals.positive_mean(mean_of(relative, relative.sums[1]), relative, relative.sums[1])


def bias(errors: GroupedHistogram) -> Estimate:
    return intervals.signed_mean(mean_of(errors, errors.sums[1], errors.sums[2]), errors)


def r2(errors: GroupedHistogram, sizes: GroupedHistogram, labels: Labels) -> Estimate:
    """1 - SSE / SST. The interval is the delta method's, on the logarithm of that ratio.

    For heavy tails, its lower end allows for one more very large error, and its upper end for a very distant label.
    """
    rows = labels.rows
    total = rows.total(labels.squares)
    unexplained = ratio(errors.total(errors.sums[2]), total)
    error_fourths = ratio(errors.total(errors.sums[2] ** 2 / errors.count), total**2)
    share = ratio(labels.squares, total[rows.group])
    cross = ratio(rows.total(rows.sums[3] * share / rows.count), total)
    variance = error_fourths - 2 * unexplained * cross + unexplained**2 * rows.total(share**2 / rows.count)
    variance = np.maximum(variance, 0)
    # Both additions are in units of SST.
    error = ratio(intervals.next_record(sizes, sizes.sums[2]), total)
    distance = ratio(labels.next_record, total)
    diluted = unexplained / (1 + distance)
    left = widened(
        positive(unexplained, variance, errors.n),
        positive(diluted, (variance + (diluted * distance) ** 2) / (1 + distance) ** 2, errors.n + 1),
        positive(unexplained + error, variance + error**2, errors.n + 1),
    )
    return Estimate(1 - left.value, 1 - left.high, 1 - left.low, left.n, left.variance)
