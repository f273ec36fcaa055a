"""How far apart two binned distributions are. Shares lie along the last axis."""

import numpy as np
from scipy.special import chdtri, rel_entr

from monitor.core.arrays import Floats

ANSCOMBE = 0.375
"""Added to a count under a square root, it keeps the variance near 1/4 down to counts of about 1 (Anscombe, 1948)."""
PSI_FLOOR = 1e-4


def root_gaps(p: Floats, q: Floats, fewest: Floats) -> Floats:
    """Each bin's part of D², where D is the deciding distance. It reads as a shift in standard deviations."""
    offset = ANSCOMBE / np.maximum(fewest, 1)
    gaps: Floats = 4 * (np.sqrt(p + offset) - np.sqrt(q + offset)) ** 2
    return gaps


def limit(chance: float, freedom: Floats, size: Floats, tolerated: Floats) -> Floats:
    """The D that samples of effective `size` exceed only by that chance, when they truly are `tolerated` apart.

    D² times the size is noncentral chi-squared. Its quantile is Pearson's (1959), which matches three moments.
    """
    shift = size * tolerated**2
    second, third = freedom + 2 * shift, freedom + 3 * shift
    found: Floats = np.sqrt((third / second * chdtri(second**3 / third**2, chance) - shift**2 / third) / size)
    return found


def psi(p: Floats, q: Floats) -> float:
    p, q = np.maximum(p, PSI_FLOOR), np.maximum(q, PSI_FLOOR)
    return float(((p - q) * np.log(p / q)).sum())


def jensen_shannon(p: Floats, q: Floats) -> float:
    """The distance, in base 2: from 0 to 1."""
    middle = (p + q) / 2
    return float(np.sqrt(max((rel_entr(p, middle) + rel_entr(q, middle)).sum() / (2 * np.log(2)), 0)))


def kolmogorov_smirnov(p: Floats, q: Floats) -> float:
    """At the edges of ordered bins."""
    return float(np.abs(np.cumsum(p - q)).max())


def wasserstein(p: Floats, q: Floats, centres: Floats) -> float:
    """With each bin's mass at its centre."""
    return float((np.abs(np.cumsum(p - q))[:-1] * np.diff(centres)).sum())
