"""How much a metric varies among a baseline's own windows, beyond what sampling explains.

A *table* has the shape (3, windows, ...): each window's value, variance and number of cases, all 0 where it has none.
"""

from dataclasses import dataclass

import numpy as np

from monitor.arrays import Bools, Floats, Ints, firsts, ratio

FEWEST_FREEDOM = 3
FEWEST_PAIRS = 10
SURE_AT = 2
"""Standard errors by which scatter must exceed sampling to be believed."""
_MEDIAN_OF_A_SQUARE = 0.455


def sum_by_class(classes: Ints, rows: Floats) -> tuple[Ints, Floats]:
    """The distinct classes, and the sum of the rows of each."""
    order = np.argsort(classes, kind="stable")
    starts = np.flatnonzero(firsts(classes[order]))
    return classes[order[starts]], np.add.reduceat(rows[order], starts) if len(order) else rows


def beyond_chance(freedom: Floats) -> Floats:
    """The factor by which a mean of squares must exceed its expectation."""
    factor: Floats = 1 + SURE_AT * np.sqrt(2 / np.maximum(freedom, 1))
    return factor


def median(values: Floats) -> Floats:
    """Along the first axis, without the NaNs. numpy's own warns, and is slow on many columns."""
    ordered = np.sort(np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)]), axis=0)
    middle = np.count_nonzero(~np.isnan(values), axis=0) // 2
    found: Floats = np.take_along_axis(ordered, np.asarray(middle)[None], axis=0)[0]
    return found


@dataclass(frozen=True)
class Scatter:
    """Windows around the mean of their class."""

    classes: Ints
    means: Floats  # a table with a row for each class
    residuals: Floats
    noise: Floats  # each residual's variance under independent sampling
    cases: Floats
    leverage: Floats  # the share of a window's own deviation that its residual keeps
    overlap: float

    @classmethod
    def of(cls, table: Floats, classes: Ints, overlap: float, relative: Bools) -> "Scatter":
        """Where `relative`, as for a loss, deviations are shares of the class's mean."""
        value, variance, n = table
        distinct, sums = sum_by_class(classes, np.stack([n * value, n**2 * variance, n], axis=1))
        total = sums[:, 2]
        shared = overlap if len(distinct) == 1 else 1
        means = np.nan_to_num([ratio(sums[:, 0], total), shared * ratio(sums[:, 1], total**2), total / shared])
        mine = np.searchsorted(distinct, classes)
        leverage = np.where(n > 0, np.nan_to_num(1 - ratio(n, total[mine])), 0)
        scale = np.where(relative & (means[0, mine] > 0), means[0, mine], 1)
        residuals = np.where(leverage > 0, value - means[0, mine], 0) / scale
        return cls(distinct, means, residuals, variance * leverage / scale**2, n, leverage, overlap)

    def spread(self, dispersion: Floats) -> Floats:
        """The standard deviation of the windows' true values, by the method of moments. NaN from too few."""
        freedom = self.leverage.sum(axis=0) / self.overlap
        excess = self.residuals**2 - self.noise * dispersion * beyond_chance(freedom)
        variance = ratio((self.cases * excess).sum(axis=0), (self.cases * self.leverage).sum(axis=0))
        return np.where(freedom >= FEWEST_FREEDOM - 1e-9, np.sqrt(np.maximum(variance, 0)), np.nan)

    def dispersion(self) -> Floats:
        """How many times its nominal variance a value has, as when rows repeat, and from how many pairs of windows.

        Neighbours share whatever changes slowly, so their differences leave only the noise.
        """
        lag = int(np.ceil(self.overlap))
        paired = (self.leverage[lag:] > 0) & (self.leverage[:-lag] > 0)
        squares = paired * (self.residuals[lag:] - self.residuals[:-lag]) ** 2
        noise = paired * (self.noise[lag:] + self.noise[:-lag])
        # The median is the noisier estimate, but one step in the values does not move it.
        found = np.fmin(
            ratio(squares.sum(axis=0), noise.sum(axis=0)), 2 * median(ratio(squares, noise)) / _MEDIAN_OF_A_SQUARE
        )
        pairs = np.count_nonzero(noise, axis=0) / self.overlap
        return np.where(pairs >= FEWEST_PAIRS, [found, pairs], np.nan)


def believed_dispersion(found: Floats, pairs: Floats, of_all_traffic: Bools) -> Floats:
    """Each one's own where it is clearly above 1, and otherwise that of all traffic, as far as its own allows."""
    error = np.sqrt(3 / pairs)
    own = np.where(found > 1 + SURE_AT * error, found, 1)
    shared = np.nan_to_num(median(np.where(np.isnan(found), np.nan, own)[..., of_all_traffic].ravel()), nan=1)
    believed: Floats = np.maximum(own, np.fmin(shared, found / np.maximum(1 - 3 * error, 0.1)))
    return believed
