"""Estimates the ratio of two independent proportions, such as the selection rates of two groups.

The interval is combined from those of the two proportions, by the method of variance estimates recovery (MOVER; Donner
and Zou, 2012). Weights and repeated units, which have widened those intervals, therefore widen the ratio's too.
"""

import numpy as np

from monitor.core.arrays import Bools, Floats, ratio
from monitor.stats.intervals import Estimate, Interval, Z, proportion

MIN_CASES = 30
"""A ratio is undefined if either proportion rests on fewer rows than this."""
MIN_EFFECTIVE_CASES = 10
"""A ratio is also undefined if those rows are worth fewer independent ones of equal weight than this."""
MIN_HITS = 5
"""The reference needs this many hits. So does the group, unless it would have them at the reference's rate."""


def rate_ratio(rate: Estimate, reference: Estimate, z: float = Z) -> Estimate:
    """Estimates `rate` / `reference`, with an interval of `z` standard errors. Its cases are those of `rate`.

    For 30 of 100 against 50 of 100, the ratio is 0.6, and its 95% interval is from 0.42 to 0.85.
    """
    divisor = np.where(_is_large_enough(rate, reference), reference.value, np.nan)
    value = rate.value / divisor
    variance = (rate.variance + value**2 * reference.variance) / divisor**2

    def interval() -> Interval:
        (low, high), (reference_low, reference_high) = _interval(rate, z), _interval(reference, z)
        lowest = _low_end(rate.value, low, divisor, reference_high)
        return lowest, ratio(np.ones(len(value)), _low_end(divisor, reference_low, rate.value, high))

    return Estimate.deferred(value, rate.cases, variance, interval)


def _is_large_enough(rate: Estimate, reference: Estimate) -> Bools:
    rows, effective = np.minimum(rate.n, reference.n), np.minimum(rate.effective_n, reference.effective_n)
    hits = np.minimum(reference.n * reference.value, rate.n * np.maximum(rate.value, reference.value))
    enough: Bools = (rows >= MIN_CASES) & (effective >= MIN_EFFECTIVE_CASES) & (np.round(hits, 6) >= MIN_HITS)
    return enough


def _interval(rate: Estimate, z: float) -> Interval:
    """Returns a proportion's interval for `z`. Wilson's at twice the z is the same as on a quarter of the cases."""
    if z == Z:
        return rate.interval
    cases = rate.effective_n * (Z / z) ** 2
    wide = proportion(rate.value * cases, cases)
    return np.minimum(rate.low, wide.low), np.maximum(rate.high, wide.high)


def _low_end(top: Floats, top_low: Floats, bottom: Floats, bottom_high: Floats) -> Floats:
    """Solves (top - r * bottom)² = (top - top_low)² + r² * (bottom_high - bottom)² for the ratio r under top / bottom.

    Where `top` is 0, so is the result.
    """
    product, constant = top * bottom, top_low * (2 * top - top_low)
    root = np.sqrt(np.maximum(product**2 - constant * bottom_high * (2 * bottom - bottom_high), 0))
    return np.where(top == 0, product, ratio(constant, product + root))
