"""The mean and variance of a regression's labels, kept so that they survive a large offset.

R² needs the labels' variance. Sums of y and y² would lose it to rounding when the labels vary little, as 1e9 ± 10 do.
So each label is measured from the outer edge of its bin, in steps whose size is a power of two. The whole steps are
integers, and their sums are exact. The remainder, at most half a step, is summed separately.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.aggregates.bins import magnitude_bin, outer_edge, signed_bin, unsigned
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import Statistic
from monitor.core.arrays import Floats, Ints, ratio
from monitor.stats import intervals

# The error's order of magnitude is in the cell, so that a huge error is not summed with ordinary ones.
_FIELDS = {"bin": 16, "error_magnitude": 5}
_BINS_PER_ERROR_MAGNITUDE = 1024
LABEL_STEPS = Statistic(code=11, bits=_FIELDS, columns=("steps", "steps_squared", "squared_error"))
LABEL_REMAINDER = Statistic(code=12, bits=_FIELDS, columns=("remainder", "remainder_squared", "steps_times_remainder"))

_STEPS_PER_POWER_OF_TWO = 2**18
_MIN_VARIANCE = 1e-9
"""In squared steps, which is a spread of about 2e-10 of the labels' size. A smaller variance counts as 0."""
_MIN_WEIGHTED_VARIANCE = 1e-6
"""Weighted sums of whole steps are not exact, so they resolve less."""


def _step(edge: Floats) -> Floats:
    """Returns the step size: a power of two, so dividing by it is exact. A bin is a few thousand steps wide."""
    step: Floats = np.ldexp(1 / _STEPS_PER_POWER_OF_TWO, np.frexp(edge)[1])
    return step


def add_label_moments(builder: DeltaBuilder, label: Floats, error: Floats, error_bin: Ints) -> None:
    """Counts the labels. `error_bin` is the signed bin of each `error`."""
    label_bin, magnitude = signed_bin(label), unsigned(error_bin) // _BINS_PER_ERROR_MAGNITUDE
    edge = outer_edge(label_bin)
    exact = (label - edge) / _step(edge)
    steps = np.rint(exact)
    remainder = exact - steps
    builder.add(
        LABEL_STEPS,
        bin=label_bin,
        error_magnitude=magnitude,
        steps=steps,
        steps_squared=steps**2,
        squared_error=error**2,
    )
    builder.add(
        LABEL_REMAINDER,
        bin=label_bin,
        error_magnitude=magnitude,
        remainder=remainder,
        remainder_squared=remainder**2,
        steps_times_remainder=steps * remainder,
    )


@dataclass(frozen=True)
class LabelMoments:
    """Reads the labels' moments from the two statistics, whose histograms have the same cells."""

    histogram: GroupedHistogram  # of LABEL_STEPS
    remainders: GroupedHistogram  # of LABEL_REMAINDER

    @cached_property
    def cell_means(self) -> Floats:
        """The mean label of each cell."""
        edge = outer_edge(self.histogram["bin"])
        return edge + (self.histogram.mean("steps") + self.remainders.mean("remainder")) * _step(edge)

    @cached_property
    def mean(self) -> Floats:
        """The mean label of each group."""
        return ratio(self.histogram.total(self.histogram.weight * self.cell_means), self.histogram.group_cases.weight)

    @cached_property
    def squares(self) -> Floats:
        """For each cell, the weighted sum of its labels' squared distances from the mean of their group."""
        histogram, remainders = self.histogram, self.remainders
        weight, steps, remainder = histogram.weight, histogram["steps"], remainders["remainder"]
        # Measure from a whole number of steps near the cell's mean, so that the large terms cancel exactly.
        centre = np.rint(histogram.per_weight(steps))
        offset = steps - weight * centre
        within = (
            histogram["steps_squared"]
            - centre * (steps + offset)
            + 2 * (remainders["steps_times_remainder"] - centre * remainder)
            + remainders["remainder_squared"]
        )
        within -= histogram.per_weight((offset + remainder) ** 2)
        step = _step(outer_edge(histogram["bin"]))
        squares = np.maximum(within, 0) * step**2 + weight * (self.cell_means - self.mean[histogram.group]) ** 2
        least = _MIN_WEIGHTED_VARIANCE if histogram.cases.is_weighted else _MIN_VARIANCE
        resolved = histogram.total(squares) > least * histogram.total(weight * step**2)
        return np.where(resolved[histogram.group], squares, 0)

    @property
    def next_record(self) -> Floats:
        """For each group, the squared distance from the mean of a plausible label that is further out than any seen."""
        distances = magnitude_bin(np.sqrt(self.histogram.per_weight(self.squares)))
        by_distance = self.histogram.with_columns(squares=self.squares).rebinned(distances)
        return intervals.next_record(by_distance, by_distance["squares"])
