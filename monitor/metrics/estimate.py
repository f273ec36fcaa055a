"""A metric's value with its uncertainty, and the ways of getting a 95% interval from aggregates."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit, stdtrit

from monitor.arrays import Array, Floats, ratio
from monitor.metrics.rows import Rows

Z = 1.959963984540054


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


def mean_of(rows: Rows, sums: Floats, squares: Floats | None = None) -> tuple[Floats, Floats, Floats]:
    """A mean, its variance and n. Without `squares`, the values within a cell are taken to be equal."""
    mean = ratio(rows.total(sums), rows.n)
    second = ratio(rows.total(sums**2 / rows.count if squares is None else squares), rows.n)
    spread = second - mean**2
    spread[spread < 1e-13 * second] = 0  # rounding, not spread
    return mean, ratio(spread, rows.n - 1), rows.n


def quantile(rows: Rows, q: float) -> Estimate:
    """Interpolated as numpy does, between cell means. The interval is that of the binomial order statistics."""
    position = q * (rows.n - 1)
    lower, upper = rows.at_rank(np.floor(position)), rows.at_rank(np.ceil(position))
    reach = Z * np.sqrt(rows.n * q * (1 - q))
    low, high = rows.at_rank(np.floor(q * rows.n - reach - 0.5)), rows.at_rank(np.ceil(q * rows.n + reach - 0.5))
    known = np.where(np.isnan(low + high), np.nan, 1)
    value = lower + (upper - lower) * (position % 1)
    return Estimate(value, low * known, high * known, rows.n, ((high - low) / (2 * Z)) ** 2)
