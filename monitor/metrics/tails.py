"""Intervals for means that allow for a heavy tail.

Most samples from a heavy-tailed population lack the rare large values, so both their mean and their variance are too
low. The outer end of an interval is therefore computed as if one more value had come, from beyond the largest seen.
A generalised Pareto fit to the tail says how far beyond. Values and variances stay as they were measured.
"""

import numpy as np
from scipy.special import exprel

from monitor.arrays import Floats, ratio
from monitor.metrics.estimate import Estimate, positive, symmetric, widened
from monitor.metrics.rows import Rows

Moments = tuple[Floats, Floats, Floats]
"""A mean, its variance and n, for each group."""

RECORD_QUANTILE = 0.9
MIN_VALUES_FOR_A_FIT = 3
"""A fit has a threshold and two parameters. With fewer values, the heaviest tail is assumed."""
MIN_VALUES_FOR_MOMENTS = 20
"""With fewer values the moment estimator is far too low, so Hill's is used, which errs towards a heavy tail."""


def next_record(sizes: Rows, sums: Floats) -> Floats:
    """For each group, the RECORD_QUANTILE of a value that exceeds the largest so far; 0 if no value is above 0.

    `sizes` is a histogram whose cells rise with the value, and `sums` has each cell's sum. The shape is the moment
    estimator of Dekkers, Einmahl and de Haan, kept between 0 (an exponential tail) and 1 (the mean is infinite).
    """
    rows = Rows(sizes.size, sizes.group, sizes.cell, np.stack([sizes.count, sums])).where(sums > 0)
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


def positive_mean(moments: Moments, sizes: Rows, sums: Floats) -> Estimate:
    """The mean of values that are never negative. `sizes` and `sums` are as for `next_record`."""
    plain = positive(*moments)
    return widened(plain, plain, positive(*_with_one_more(moments, next_record(sizes, sums))))


def signed_mean(moments: Moments, rows: Rows) -> Estimate:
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
