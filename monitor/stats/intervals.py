"""Estimates a metric's value and its 95% confidence interval from aggregates.

Every function works on arrays with one entry per group, and NaN means undefined.

The intervals of means allow for heavy tails. Most samples of a heavy-tailed population lack the rare large values, so
both their mean and their variance are too low. The outer end of the interval is therefore computed as if one more value
had come, from beyond the largest value seen. A generalised Pareto fit to the tail says how far beyond. The reported
value and variance stay as they were measured.

With weights, the variance of a mean m is Σw²(x - m)² / (Σw)², and an interval rests on the effective number of rows.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.special import expit, exprel, logit, stdtrit

from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.tally import Tally
from monitor.core.arrays import Array, Floats, ratio

Z = 1.959963984540054
"""The 97.5% quantile of the standard normal distribution."""

Interval = tuple[Floats, Floats]
"""For each group: the low end and the high end."""
Moments = tuple[Floats, Floats, Tally]
"""For each group: a mean, the variance of that mean, and the rows that it is computed from."""
Rows = Tally | Floats
"""The rows that a value is computed from. A plain number stands for so many rows without weights."""

RECORD_QUANTILE = 0.9
"""The imagined extra value is this quantile of the values that would exceed the largest one seen."""
MIN_VALUES_FOR_A_FIT = 3
"""A tail fit has a threshold and two parameters. With fewer values than this, the heaviest tail is assumed."""
MIN_VALUES_FOR_MOMENTS = 20
"""With fewer values, the moment estimator of the tail's shape is far too low, so Hill's is used, which errs high."""


class Estimate:
    """A metric's value and 95% interval, for each group.

    The value is NaN if it has no denominator. The interval is NaN if the data cannot support one.
    """

    def __init__(self, value: Floats, low: Floats, high: Floats, n: Rows, variance: Floats) -> None:
        self.value = value
        self.cases = _as_tally(n)
        self.variance = variance  # the sampling variance of the value
        self.design_effect: Floats | None = None  # given if repeated units have widened the interval of any group
        self._compute_interval: Callable[[], Interval] = lambda: (low, high)

    @classmethod
    def deferred(cls, value: Floats, n: Rows, variance: Floats, interval: Callable[[], Interval]) -> "Estimate":
        """Returns an estimate whose interval is computed when it is first read. Checks never read it."""
        estimate = cls(value, value, value, n, variance)
        estimate._compute_interval = interval
        return estimate

    @property
    def n(self) -> Floats:
        """The number of rows that the value is computed from."""
        return self.cases.count

    @property
    def effective_n(self) -> Floats:
        """The number of independent rows of equal weight that would give a value as precise."""
        return self.cases.effective

    @cached_property
    def interval(self) -> Interval:
        return self._compute_interval()

    @property
    def low(self) -> Floats:
        return self.interval[0]

    @property
    def high(self) -> Floats:
        return self.interval[1]

    def with_interval(self, interval: Callable[[], Interval]) -> "Estimate":
        return Estimate.deferred(self.value, self.cases, self.variance, interval)

    def undefined_where(self, unknown: Array) -> "Estimate":
        """Returns the estimate with no value, no interval and no cases in some groups."""
        known = np.where(unknown, np.nan, 1)
        return Estimate.deferred(
            self.value * known,
            self.cases * ~unknown,
            self.variance * known,
            lambda: (self.low * known, self.high * known),
        )

    def with_spread_of(self, wide: "Estimate", design_effect: Floats) -> "Estimate":
        """Keeps the value, and takes the rest from `wide`, which is the same metric under a design effect."""
        is_wider = design_effect > 1

        def interval() -> Interval:
            low, high = np.minimum(self.low, wide.low), np.maximum(self.high, wide.high)
            return np.where(is_wider, low, self.low), np.where(is_wider, high, self.high)

        cases = self.cases.worth(self.effective_n / design_effect)
        estimate = Estimate.deferred(self.value, cases, self.variance * design_effect, interval)
        estimate.design_effect = design_effect
        return estimate

    def at(self, chosen: Array | slice | int) -> "Estimate":
        cases = self.cases[chosen]
        estimate = Estimate(self.value[chosen], self.low[chosen], self.high[chosen], cases, self.variance[chosen])
        estimate.design_effect = None if self.design_effect is None else self.design_effect[chosen]
        return estimate


def _as_tally(rows: Rows) -> Tally:
    return rows if isinstance(rows, Tally) else Tally.unweighted(rows)


def _margin(variance: Floats, rows: Rows) -> Floats:
    """Returns the half-width of Student's t interval. It is NaN if all values are equal, as their spread is unknown."""
    n = _as_tally(rows).effective
    known = (variance > 0) & (n > 1)
    margin: Floats = stdtrit(np.where(known, n - 1, 1), 0.975) * np.sqrt(np.where(known, variance, np.nan))
    return margin


def proportion(hits: Floats, n: Floats) -> Estimate:
    """Estimates hits / n with Wilson's score interval (1927). For 8 of 10, that is 0.49 to 0.94."""
    share = ratio(hits, n)

    def interval() -> Interval:
        centre = (hits + Z**2 / 2) / (n + Z**2)
        margin = Z * np.sqrt(hits * (1 - share) + Z**2 / 4) / (n + Z**2)
        return np.clip(centre - margin, 0, share), np.clip(centre + margin, share, 1)

    return Estimate.deferred(share, n, ratio(share * (1 - share), n), interval)


def weighted_proportion(hits: Tally, cases: Tally) -> Estimate:
    """Estimates the share of the cases' weight that the hits have, with Wilson's interval at the effective size.

    That size is the one at which an ordinary proportion has the same variance, but no more than Kish's. A sample in
    which the heavy rows all agree by chance would otherwise seem far more precise than it is.
    """
    if not cases.is_weighted:
        return proportion(hits.count, cases.count)
    share = np.clip(ratio(hits.weight, cases.weight), 0, 1)
    squares = hits.squares * (1 - share) ** 2 + np.maximum(cases.squares - hits.squares, 0) * share**2
    spread = np.where(share * (1 - share) > 0, share * (1 - share), np.nan)
    n = np.fmin(ratio(spread * cases.weight**2, squares), cases.effective)
    plain = proportion(share * n, n)

    def interval() -> Interval:
        return np.minimum(plain.low, share), np.maximum(plain.high, share)

    return Estimate.deferred(share, cases.worth(n), plain.variance, interval)


def symmetric(value: Floats, variance: Floats, n: Rows) -> Estimate:
    """Gives a value the ordinary t interval."""
    margin = _margin(variance, n)
    return Estimate(value, value - margin, value + margin, n, variance)


def positive(value: Floats, variance: Floats, n: Rows) -> Estimate:
    """Gives a positive value an interval that is symmetric on a log scale, which suits the skew of a mean loss."""

    def interval() -> Interval:
        # The cap of 50 keeps the exponential from overflowing.
        factor = np.exp(np.minimum(ratio(_margin(variance, n), np.maximum(value, 0)), 50))
        return value / factor, value * factor

    return Estimate.deferred(value, n, variance, interval)


def bounded(value: Floats, variance: Floats, n: Rows, minimum: float = 0) -> Estimate:
    """Gives a value between `minimum` and 1 an interval that is symmetric on a logit scale."""
    value = np.clip(value, minimum, 1)

    def interval() -> Interval:
        width = 1 - minimum
        share = (value - minimum) / width
        margin = ratio(_margin(variance, n) / width, share * (1 - share))
        low, high = (minimum + width * expit(logit(share) + side * margin) for side in (-1, 1))
        return low, high

    return Estimate.deferred(value, n, variance, interval)


def widened(plain: Estimate, lower: Estimate, upper: Estimate) -> Estimate:
    """Extends each interval of `plain` to the low end of `lower` and to the high end of `upper`."""

    def interval() -> Interval:
        low, high = np.fmin(plain.low, lower.low), np.fmax(plain.high, upper.high)
        absent = np.isnan(plain.low)
        return np.where(absent, np.nan, low), np.where(absent, np.nan, high)

    return plain.with_interval(interval)


def difference(a: Estimate, b: Estimate) -> Estimate:
    """Estimates a - b for independent samples. Combining their intervals keeps any skew (Zou and Donner, 2008)."""
    value = a.value - b.value
    low, high = value - np.hypot(a.value - a.low, b.high - b.value), value + np.hypot(a.high - a.value, b.value - b.low)
    return Estimate(value, low, high, np.minimum(a.n, b.n), a.variance + b.variance)


def mean_of(histogram: GroupedHistogram, sums: Floats, squares: Floats | None = None) -> Moments:
    """Computes a mean from each cell's sum. Without `squares`, the values within a cell are taken to be equal."""
    cases, squares = histogram.group_cases, histogram.per_weight(sums**2) if squares is None else squares
    mean = ratio(histogram.total(sums), cases.weight)
    if cases.is_weighted:
        # A cell's values are alike, so each of its cases is taken to have the cell's typical weight.
        typical = histogram.cases.typical_weight
        first, second = (ratio(histogram.total(typical * each), cases.squares) for each in (sums, squares))
        spread = second - 2 * mean * first + mean**2
    else:
        second = ratio(histogram.total(squares), cases.count)
        spread = second - mean**2
    spread[spread < 1e-13 * second] = 0  # Such a small spread is rounding error.
    return mean, ratio(spread, np.maximum(cases.effective - 1, 0)), cases


def quantile(histogram: GroupedHistogram, q: float) -> Estimate:
    """Estimates a quantile of the column `value`, interpolated between the cells' means as numpy would.

    The interval runs between the order statistics that the binomial distribution gives. Where the weights differ, the
    value is the one at which their sum reaches the share `q`, as in scikit-learn.
    """
    cases = histogram.group_cases
    n = cases.effective

    def at_rank(rank: Floats) -> Floats:
        return histogram.at_share(ratio(rank + 0.5, n)) if cases.is_weighted else histogram.at_rank(rank)

    position = q * (n - 1)
    lower, upper = at_rank(np.floor(position)), at_rank(np.ceil(position))
    value = lower + (upper - lower) * (position % 1)
    rank_margin = Z * np.sqrt(n * q * (1 - q))
    low, high = at_rank(np.floor(q * n - rank_margin - 0.5)), at_rank(np.ceil(q * n + rank_margin - 0.5))
    if cases.is_weighted:
        below, above = (histogram.at_share(np.full(len(n), q + step)) for step in (-1e-10, 1e-10))
        value = np.where(np.isclose(n, cases.count, rtol=1e-9), value, (below + above) / 2)
    known = np.where(np.isnan(low + high), np.nan, 1)
    return Estimate(value, low * known, high * known, cases, ((high - low) / (2 * Z)) ** 2)


def next_record(sizes: GroupedHistogram, sums: Floats) -> Floats:
    """Returns a plausible next record high: a value beyond the largest one seen. It is 0 if no value is above 0.

    `sizes` is a histogram whose cells rise with the value, and `sums` has each cell's sum. The tail's shape parameter
    comes from the moment estimator of Dekkers, Einmahl and de Haan. It is kept between 0 (an exponential tail) and 1 (a
    tail so heavy that the mean is infinite). The fit counts rows, whatever their weights.
    """
    histogram = sizes.with_columns(value=sums).where(sums > 0)
    n, is_small = histogram.n, histogram.n < MIN_VALUES_FOR_MOMENTS
    in_tail = np.minimum(np.ceil(np.where(is_small, np.sqrt(n), np.minimum(n / 2, 3 * np.sqrt(n)))), n - 1)
    threshold, largest = histogram.at_rank(n - in_tail - 1), histogram.at_rank(n - 1)
    excess = np.maximum(np.log(histogram.mean("value")) - np.log(threshold)[histogram.group], 0)
    first, second = (ratio(histogram.total(histogram.count * excess**power), in_tail) for power in (1, 2))
    hill = np.where(n < MIN_VALUES_FOR_A_FIT, 1, first)
    moment = np.nan_to_num(first + 1 - ratio(second / 2, np.maximum(second - first**2, 0)))
    shape = np.clip(np.where(is_small, hill, moment), 0, 1)
    scale = threshold * hill + shape * (largest - threshold)
    exponential_quantile = -np.log(1 - RECORD_QUANTILE)
    record: Floats = np.nan_to_num(largest + scale * exponential_quantile * exprel(shape * exponential_quantile))
    return record


def positive_mean(moments: Moments, sizes: GroupedHistogram, sums: Floats) -> Estimate:
    """Estimates the mean of values that are never negative. `sizes` and `sums` are as for `next_record`."""
    plain = positive(*moments)
    return plain.with_interval(
        lambda: widened(plain, plain, positive(*_with_one_more(moments, next_record(sizes, sums)))).interval
    )


def signed_mean(moments: Moments, histogram: GroupedHistogram) -> Estimate:
    """Estimates the mean of values of either sign. The histogram's cells must rise with its column `value`."""
    mirrored = histogram.rebinned(histogram.cell.max(initial=0) - histogram.cell)
    lowest, highest = -next_record(mirrored, -mirrored["value"]), next_record(histogram, histogram["value"])
    # An end is 0 if no value has its sign. That side then has no tail to extend.
    ends = (symmetric(*_with_one_more(moments, np.where(end == 0, np.nan, end))) for end in (lowest, highest))
    return widened(symmetric(*moments), *ends)


def _with_one_more(moments: Moments, value: Floats) -> Moments:
    """Returns the moments after adding one value, of a typical weight, to each group."""
    mean, variance, cases = moments
    n = cases.effective
    squares = variance * n * (n - 1) + (value - mean) ** 2 * n / (n + 1)
    return mean + (value - mean) / (n + 1), ratio(squares, n * (n + 1)), Tally.unweighted(n + 1)
