"""Splits the variation among a baseline's windows of some metrics into sampling noise and true movement.

model.py explains the between-window SD and overdispersion, and metrics.py the shapes of the arrays.
"""

import numpy as np

from monitor.baseline.model import (
    EXCESS_Z,
    MIN_FREEDOM,
    MIN_PAIRS,
    chance_factor,
    nan_median,
    sum_by_season,
)
from monitor.core.arrays import Bools, Floats, Ints, ratio

_MEDIAN_OF_CHI_SQUARED = 0.455
"""The median of the square of a standard normal variable."""


class VarianceFit:
    """The variation of windows around their season's mean.

    `estimates` has the shape (4, windows, metrics, groups), and its cases are in proportion to its weights. Where
    `is_relative`, a deviation is a share of the mean.
    """

    def __init__(self, estimates: Floats, seasons: Ints, overlap: float, is_relative: Bools) -> None:
        value, variance, n, weight = estimates
        self.seasons, sums = sum_by_season(seasons, np.stack([n * value, n**2 * variance, n, weight], axis=1))
        total = sums[:, 2]
        # The windows of a single season overlap, so their sum counts each case several times.
        repeats = overlap if len(self.seasons) == 1 else 1
        means = [ratio(sums[:, 0], total), repeats * ratio(sums[:, 1], total**2), total / repeats, sums[:, 3] / repeats]
        self.means: Floats = np.nan_to_num(means)  # estimates, with a row for each season
        row = np.searchsorted(self.seasons, seasons)
        mean = self.means[0, row]
        scale = np.where(is_relative & (mean > 0), mean, 1)
        # A window is part of its season's mean, so its residual keeps only this share of its deviation.
        self._freedom = np.where(n > 0, np.nan_to_num(1 - ratio(n, total[row])), 0)
        self._residuals = np.where(self._freedom > 0, value - mean, 0) / scale
        self._noise = variance * self._freedom / scale**2  # each residual's variance under independent sampling
        self._cases = n
        self._overlap = overlap

    def between_window_sd(self, overdispersion: Floats) -> Floats:
        """Estimates the SD of the windows' true values by the method of moments. It is NaN from too few windows."""
        freedom = self._freedom.sum(axis=0) / self._overlap
        excess = self._residuals**2 - self._noise * overdispersion * chance_factor(freedom)
        variance = ratio((self._cases * excess).sum(axis=0), (self._cases * self._freedom).sum(axis=0))
        return np.where(freedom >= MIN_FREEDOM - 1e-9, np.sqrt(np.maximum(variance, 0)), np.nan)

    def overdispersion(self) -> Floats:
        """Returns two arrays: the estimated overdispersion, and the number of pairs of windows behind the estimate.

        Neighbouring windows share whatever changes slowly, so their differences leave only the noise.
        """
        lag = int(np.ceil(self._overlap))
        paired = (self._freedom[lag:] > 0) & (self._freedom[:-lag] > 0)
        squares = paired * (self._residuals[lag:] - self._residuals[:-lag]) ** 2
        noise = paired * (self._noise[lag:] + self._noise[:-lag])
        by_mean = ratio(squares.sum(axis=0), noise.sum(axis=0))
        # The median is the noisier estimate, so it only caps `by_mean`, at twice its own size. Unlike the mean, it is
        # not inflated by a single jump in the values.
        by_median = 2 * nan_median(ratio(squares, noise)) / _MEDIAN_OF_CHI_SQUARED
        pairs = np.count_nonzero(noise, axis=0) / self._overlap
        return np.where(pairs >= MIN_PAIRS, [np.fmin(by_mean, by_median), pairs], np.nan)


def accept_overdispersion(raw: Floats, is_all_traffic: Bools) -> Floats:
    """Returns the overdispersion to use for each metric and group.

    A group keeps its own estimate if that is clearly above 1, and otherwise gets 1. The result is then raised to the
    median for all traffic, but no higher than the group's own estimate plausibly allows.

    `raw` is the result of `VarianceFit.overdispersion`.
    """
    estimate, pairs = raw
    relative_error = np.sqrt(3 / pairs)
    own = np.where(estimate > 1 + EXCESS_Z * relative_error, estimate, 1)
    shared = np.nan_to_num(nan_median(np.where(np.isnan(estimate), np.nan, own)[..., is_all_traffic].ravel()), nan=1)
    accepted: Floats = np.maximum(own, np.fmin(shared, estimate / np.maximum(1 - 3 * relative_error, 0.1)))
    return accepted
