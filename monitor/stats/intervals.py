"""Intervals for means that allow for a heavy tail.

Most samples from a heavy-tailed population lack the rare large values, so both their mean and their variance are too
low. The outer end of an interval is therefore computed as if one more value had come, from beyond the largest seen.
A generalised Pareto fit to the tail says how far beyond. Values and variances stay as they were measured.

A metric's value with its uncertainty, and the ways of getting a 95% interval from aggregates.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, exprel, logit, stdtrit

from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Array, Floats, ratio

Z = 1.959963984540054

Moments = tuple[Floats, Floats, Floats]
"""A mean, its variance and n, for each group."""

RECORD_QUANTILE = 0.9
MIN_VALUES_FOR_A_FIT = 3
"""A fit has a threshold and two parameters. With fewer values, the heaviest tail is assumed."""
MIN_VALUES_FOR_MOMENTS = 20
"""With fewer values the moment estimator is far too low, so Hill's is used, which errs towards a heavy tail."""


@dataclass(frozen=True)
class Estimate:
    """One entry per group. NaN is undefined: no denominator for the value, or no interval to be had."""

    value: Floats
    low: Floats
    high: Floats
    n: Floats  # the cases that the value rests on
    variance: Floats  # of the value, under sampling

    def at(self, chosen: Array | slice | int) -> "Estimate":
        return Estimate(self.value[chosen], self.low[chosen], self.high[chosen], self.n[chosen], self.variance[chosen])


def _margin(variance: Floats, n: Floats) -> Floats:
    """Student's half-width. A sample that shows no spread says nothing of the spread, so it gets none."""
    known = (variance > 0) & (n > 1)
    margin: Floats = stdtrit(np.where(known, n - 1, 1), 0.975) * np.sqrt(np.where(known, variance, np.nan))
    return margin


def proportion(hits: Floats, n: Floats) -> Estimate:
    """Wilson's score interval (1927)."""
    share = ratio(hits, n)
    centre = (hits + Z**2 / 2) / (n + Z**2)
    margin = Z * np.sqrt(hits * (1 - share) + Z**2 / 4) / (n + Z**2)
    low, high = np.clip(centre - margin, 0, share), np.clip(centre + margin, share, 1)
    return Estimate(share, low, high, n, ratio(share * (1 - share), n))


def symmetric(value: Floats, variance: Floats, n: Floats) -> Estimate:
    margin = _margin(variance, n)
    return Estimate(value, value - margin, value + margin, n, variance)


def positive(value: Floats, variance: Floats, n: Floats) -> Estimate:
    """Symmetric in the logarithm, which suits the skew of a mean loss."""
    factor = np.exp(np.minimum(ratio(_margin(variance, n), np.maximum(value, 0)), 50))
    return Estimate(value, value / factor, value * factor, n, variance)


def bounded(value: Floats, variance: Floats, n: Floats, least: float = 0) -> Estimate:
    """Symmetric in the logit, for a value between `least` and 1."""
    value = np.clip(value, least, 1)
    width = 1 - least
    share = (value - least) / width
    margin = ratio(_margin(variance, n) / width, share * (1 - share))
    low, high = (least + width * expit(logit(share) + side * margin) for side in (-1, 1))
    return Estimate(value, low, high, n, variance)


def widened(plain: Estimate, lower: Estimate, upper: Estimate) -> Estimate:
    """Extends each interval of `plain` to the low end of `lower` and to the high end of `upper`."""
    low, high = np.fmin(plain.low, lower.low), np.fmax(plain.high, upper.high)
    absent = np.isnan(plain.low)
    return replace(plain, low=np.where(absent, np.nan, low), high=np.where(absent, np.nan, high))


def difference(a: Estimate, b: Estimate) -> Estimate:
    """a - b for independent samples, from their own intervals, so that any skew is kept (Zou and Donner, 2008)."""
    value = a.value - b.value
    low, high = value - np.hypot(a.value - a.low, b.high - b.value), value + np.hypot(a.high - a.value, b.value - b.low)
    return Estimate(value, low, high, np.minimum(a.n, b.n), a.variance + b.variance)


def mean_of(rows: GroupedHistogram, sums: Floats, squares: Floats | None = None) -> tuple[Floats, Floats, Floats]:
    """A mean, its variance and n. Without `squares`, the values within a cell are taken to be equal."""
    mean = ratio(rows.total(sums), rows.n)
    second = ratio(rows.total(sums**2 / rows.count if squares is None else squares), rows.n)
    spread = second - mean**2
    spread[spread < 1e-13 * second] = 0  # rounding, not spread
    return mean, ratio(spread, rows.n - 1), rows.n


def quantile(rows: GroupedHistogram, q: float) -> Estimate:
    """Interpolated as numpy does, between cell means. The interval is that of the binomial order statistics."""
    position = q * (rows.n - 1)
    lower, upper = rows.at_rank(np.floor(position)), rows.at_rank(np.ceil(position))
    reach = Z * np.sqrt(rows.n * q * (1 - q))
    low, high = rows.at_rank(np.floor(q * rows.n - reach - 0.5)), rows.at_rank(np.ceil(q * rows.n + reach - 0.5))
    known = np.where(np.isnan(low + high), np.nan, 1)
    value = lower + (upper - lower) * (position % 1)
    return Estimate(value, low * known, high * known, rows.n, ((high - low) / (2 * Z)) ** 2)


def next_record(sizes: GroupedHistogram, sums: Floats) -> Floats:
    """For each group, the RECORD_QUANTILE of a value that exceeds the largest so far; 0 if no value is above 0.

    `sizes` is a histogram whose cells rise with the value, and `sums` has each cell's sum. The shape is the moment
    estimator of Dekkers, Einmahl and de Haan, kept between 0 (an exponential tail) and 1 (the mean is infinite).
    """
    rows = GroupedHistogram(sizes.size, sizes.group, sizes.cell, np.stack([sizes.count, sums])).where(sums > 0)
    n, is_small = rows.n, rows.n < MIN_VALUES_FOR_MOMENTS
    in_tail = np.minimum(np.ceil(np.where(is_small, np.sqrt(n), np.minimum(n / 2, 3 * np.sqrt(n)))), n - 1)
    threshold, largest = rows.at_rank(n - in_tail - 1), rows.at_rank(n - 1)
    excess = np.maximum(np.log(rows.mean()) - np.log(threshold)[rows.group], 0)
    first, second = (ratio(rows.total(rows.count * excess**power), in_tail) for power in (1, 2))
    hill = np.where(n < MIN_VALUES_FOR_A_FIT, 1, first)
    moment = np.nan_to_num(first + 1 - ratio(second / 2, np.maximum(second - first**2, 0)))
    shape = np.clip(np.where(is_small, hill, moment), 0, 1)
    scale = threshold * hill + shape * (largest - threshold)
    reach = -np.log(1 - RECORD_QUANTILE)
    record: Floats = np.nan_to_num(largest + scale * reach * exprel(shape * reach))
    return record


def positive_mean(moments: Moments, sizes: GroupedHistogram, sums: Floats) -> Estimate:
    """The mean of values that are never negative. `sizes` and `sums` are as for `next_record`."""
    plain = positive(*moments)
    return widened(plain, plain, positive(*_with_one_more(moments, next_record(sizes, sums))))


def signed_mean(moments: Moments, rows: GroupedHistogram) -> Estimate:
    """The mean of values of either sign. `rows` has cells that rise with the value, and their sums."""
    mirrored = rows.regroup(rows.cell.max(initial=0) - rows.cell)
    lowest, highest = -next_record(mirrored, -mirrored.sums[1]), next_record(rows, rows.sums[1])
    # Where no value has that sign, there is no tail to extend.
    ends = (symmetric(*_with_one_more(moments, np.where(end == 0, np.nan, end))) for end in (lowest, highest))
    return widened(symmetric(*moments), *ends)


def _with_one_more(moments: Moments, value: Floats) -> Moments:
    """The moments after adding one value to each group."""
    mean, variance, n = moments
    squares = variance * n * (n - 1) + (value - mean) ** 2 * n / (n + 1)
    return mean + (value - mean) / (n + 1), ratio(squares, n * (n + 1)), n + 1
