"""Distances between two binned distributions, for drift.

`p` and `q` are the shares of the bins, along the last axis. Drift alerts use the distance D, which is a scaled
Hellinger distance: D² = 4 Σ(√p - √q)². For example, the shares (0.5, 0.5) and (0.6, 0.4) have a D of about 0.2. PSI,
Jensen-Shannon, Kolmogorov-Smirnov and Wasserstein are only reported.
"""

import numpy as np
from scipy.special import chdtri, rel_entr

from monitor.core.arrays import Floats

ANSCOMBE = 0.375
"""Adding this to a count keeps the variance of its square root near 1/4, even for a count of 1 (Anscombe, 1948)."""
MAX_DISTANCE = 8**0.5
"""The D of two distributions that have no bin in common."""
PSI_FLOOR = 1e-4
"""PSI takes an empty bin to have this share, since the logarithm of 0 is infinite."""


def root_gaps(p: Floats, q: Floats, smaller_n: Floats) -> Floats:
    """Returns each bin's part of D². `smaller_n` is the size of the smaller of the two samples.

    D reads as a shift in standard deviations: a normal distribution that moves by 0.5 sd has a D of about 0.5.
    """
    offset = ANSCOMBE / np.maximum(smaller_n, 1)
    gaps: Floats = 4 * (np.sqrt(p + offset) - np.sqrt(q + offset)) ** 2
    return gaps


def limit(chance: Floats | float, freedom: Floats, size: Floats, tolerated: Floats) -> Floats:
    """Returns the D that two samples exceed with probability `chance`, if their true distance is `tolerated`.

    `size` is the samples' effective size, and `freedom` the degrees of freedom.
    D² times the size is noncentral chi-squared. Its quantile is Pearson's (1959), which matches three moments.
    """
    shift = size * tolerated**2
    second, third = freedom + 2 * shift, freedom + 3 * shift
    distance: Floats = np.sqrt((third / second * chdtri(second**3 / third**2, chance) - shift**2 / third) / size)
    return distance


def chi_squared_median(freedom: Floats) -> Floats:
    """Returns the median of D² times the size if nothing has drifted, in Wilson and Hilferty's approximation."""
    median: Floats = freedom * (1 - 2 / (9 * freedom)) ** 3
    return median


def psi(p: Floats, q: Floats) -> float:
    """Returns the population stability index."""
    p, q = np.maximum(p, PSI_FLOOR), np.maximum(q, PSI_FLOOR)
    return float(((p - q) * np.log(p / q)).sum())


def jensen_shannon(p: Floats, q: Floats) -> float:
    """Returns the Jensen-Shannon distance in base 2, which runs from 0 to 1."""
    middle = (p + q) / 2
    return float(np.sqrt(max((rel_entr(p, middle) + rel_entr(q, middle)).sum() / (2 * np.log(2)), 0)))


def kolmogorov_smirnov(p: Floats, q: Floats) -> float:
    """Returns the largest gap between the cumulative distributions, at the edges of ordered bins."""
    return float(np.abs(np.cumsum(p - q)).max())


def wasserstein(p: Floats, q: Floats, centres: Floats) -> float:
    """Returns the earth mover's distance, with each bin's share placed at its centre."""
    return float((np.abs(np.cumsum(p - q))[:-1] * np.diff(centres)).sum())
