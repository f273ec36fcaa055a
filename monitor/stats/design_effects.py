"""Estimates *design effects*: how many times larger a metric's variance is than it would be with independent rows.

If every customer's row is sent five times, the design effect is 5. It is estimated for the metric's *proxy*, which is a
mean, or a difference of two means, that can be read from the sums by unit group (aggregates/units.py). Recall is its
own proxy. The proxy of AUC is the gap between the mean log-odds of the positives and of the negatives.

The variance by units is the jackknife's, which leaves out one unit group at a time. It stays right where one unit has
most of the rows. An estimate that chance could explain is taken to be exactly 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import stdtrit

from monitor.aggregates.units import UNIT_GROUPS, Probe, UnitSums, UnitTable
from monitor.core.arrays import Array, Floats, Ints, divide

CORRELATED_Z = 1.25, 2.5
"""A design effect counts for nothing up to the first of these z scores, and in full from the second."""
REPEATED_Z = 0.5, 2.0
"""The z scores, as in CORRELATED_Z, for the evidence that units repeat: the unit groups then differ in size."""


@dataclass(frozen=True)
class Residuals:
    """How far each unit group pulls a proxy from its value. In all but `repeats`, the last axis is the group."""

    count: Floats  # the group's rows
    variance: Floats  # the group's part of the proxy's variance, if rows are independent
    scaled: Floats  # the residual, scaled so that its square would then have the mean `variance`
    jackknife: Floats  # the residual as the jackknife has it
    jackknife_variance: Floats  # the mean of its square, if rows are independent
    repeats: Floats  # the number of rows that the unit of a typical row has

    @classmethod
    def of_mean(cls, sums: UnitSums, is_relative: bool = False) -> "Residuals":
        """Returns the residuals of the mean of y. If they are relative, they are shares of that mean."""
        total, squares = _total(sums.weight), _total(sums.squares)
        mean, second = divide(_total(sums.value), total), _total(sums.weighted_square)
        spread = second - 2 * mean * _total(sums.weighted_value) + mean**2 * squares
        occupied = _total(sums.count > 0)
        # A tiny spread is rounding error. A single unit group shows nothing of how units differ.
        is_known = (spread > 1e-10 * second) & (occupied > 1)
        scale = divide(is_known, total * (np.abs(mean) if is_relative else 1))
        residual = (sums.value - mean * sums.weight) * scale
        whole = spread * scale**2 * divide(total**2, np.maximum(total**2 - squares, 0))
        variance, share = whole * divide(sums.squares, squares), divide(sums.weight, total)
        expected = (1 - share) ** 2 * variance + share**2 * (whole - variance)
        leverage = divide(np.sqrt(divide(np.maximum(occupied - 1, 0), occupied)), 1 - share)
        usual_count = _total(sums.count) / UNIT_GROUPS
        repeats = divide(((sums.count - usual_count) ** 2).sum(axis=-1), usual_count[..., 0] * (UNIT_GROUPS - 1))
        scaled = residual * np.sqrt(np.maximum(divide(variance, expected), 0))
        return cls(sums.count, variance, scaled, residual * leverage, expected * leverage**2, repeats)

    @classmethod
    def stack(cls, parts: Sequence["Residuals"]) -> "Residuals":
        """Puts the residuals of several proxies together, along a new first axis."""
        return cls(*map(np.array, zip(*(vars(part).values() for part in parts), strict=True)))

    def of_groups(self, groups: Ints) -> "Residuals":
        """Chooses among the groups of stacked residuals."""
        return Residuals(*(each[:, groups] for each in vars(self).values()))

    def __sub__(self, other: "Residuals") -> "Residuals":
        """Returns the residuals of the difference of two proxies over different rows.

        What a unit adds to both cancels out. So a store whose errors are always large adds nothing to the variance of
        a change between two weeks.
        """
        return Residuals(
            self.count + other.count,
            self.variance + other.variance,
            self.scaled - other.scaled,
            self.jackknife - other.jackknife,
            self.jackknife_variance + other.jackknife_variance,
            np.maximum(self.repeats, other.repeats),
        )

    @property
    def rows(self) -> Floats:
        rows: Floats = self.count.sum(axis=-1)
        return rows

    def design_effect(self) -> Floats:
        """Estimates the design effect, which is at least 1. It allows for the few degrees of freedom of few units."""
        variance = self.variance.sum(axis=-1)
        freedom = (
            np.maximum(divide(np.ones_like(variance), (divide(self.variance, variance[..., None]) ** 2).sum(-1)), 2) - 1
        )
        trust = _trust(divide((self.scaled**2).sum(axis=-1), variance), freedom, CORRELATED_Z) * self._repeats_trust
        if not trust.any():
            return np.ones(trust.shape)
        excess = np.maximum(divide((self.jackknife**2 - self.jackknife_variance).sum(axis=-1), variance), 0)
        # An interval has the t quantile of its effective rows already.
        counted = np.maximum(self.rows / (1 + excess) - 1, freedom)
        effect: Floats = (1 + excess * (stdtrit(freedom, 0.975) / stdtrit(counted, 0.975)) ** 2) ** trust
        return effect

    def design_effect_or_bound(self) -> Floats:
        """Like `design_effect`, but rows that are all alike count as one for each unit.

        A recall of 1.0 on 21 rows of three customers then rests on three cases.
        """
        is_alike = ~self.variance.any(axis=-1) & (np.count_nonzero(self.count, axis=-1) > 1)
        return np.where(is_alike, np.maximum(self.repeats, 1) ** self._repeats_trust, self.design_effect())

    @property
    def _repeats_trust(self) -> Floats:
        return _trust(self.repeats, UNIT_GROUPS - 1, REPEATED_Z)


def _total(by_unit_group: Array) -> Floats:
    total: Floats = by_unit_group.sum(axis=-1, keepdims=True)
    return total


def _trust(mean_square: Floats, freedom: Floats | int, z_range: tuple[float, float]) -> Floats:
    """Says how clearly a mean of squares exceeds 1, from 0 to 1. The z score is Wilson and Hilferty's (1931)."""
    spread, (low, high) = 2 / (9 * freedom), z_range
    z = (np.cbrt(mean_square) - 1 + spread) / np.sqrt(spread)
    trust: Floats = np.clip((z - low) / (high - low), 0, 1)
    return trust


class Proxy(Protocol):
    """Reads the residuals of a metric's proxy, which must count the same rows as the metric's `n`.

    It must be hashable, since metrics that share a proxy share the work.
    """

    def __call__(self, table: UnitTable) -> Residuals: ...


@dataclass(frozen=True)
class Mean:
    """The mean of a probe's y in some strata, or in all. A loss `is_relative`, since checks compare it by ratio."""

    probe: int
    strata: tuple[int, ...] = ()
    is_relative: bool = False

    def __call__(self, table: UnitTable) -> Residuals:
        return Residuals.of_mean(table.sums(self.probe, self.strata), self.is_relative)


@dataclass(frozen=True)
class Share:
    """The share of a probe's rows that are in the strata `hits`, among the rows of some strata or of all."""

    hits: tuple[int, ...]
    among: tuple[int, ...] = ()
    probe: int = Probe.LABEL

    def __call__(self, table: UnitTable) -> Residuals:
        return Residuals.of_mean(table.sums(self.probe, self.among).as_share(table.sums(self.probe, self.hits)))


@dataclass(frozen=True)
class Gap:
    """The difference between two proxies over different rows."""

    first: Proxy
    second: Proxy

    def __call__(self, table: UnitTable) -> Residuals:
        return self.first(table) - self.second(table)


@dataclass(frozen=True)
class Coverage:
    """The share of the predictions that got a label, in some strata or in any. It counts rows, whatever they weigh."""

    strata: tuple[int, ...] = ()

    def __call__(self, table: UnitTable) -> Residuals:
        labelled = table.sums(Probe.LABEL, self.strata, only_reported=True).unweighted()
        return Residuals.of_mean(table.sums(Probe.PREDICTION).unweighted().as_share(labelled))


OUTPUTS = Mean(Probe.PREDICTION)
"""The proxy of a metric that is estimated without labels."""


def diluted(effect: Floats, rows_with_unit: Floats, rows: Floats) -> Floats:
    """Returns the design effect of all rows, given that of the rows with a unit. The others count as independent."""
    overall: Floats = 1 + (effect - 1) * np.minimum(divide(rows_with_unit, rows), 1)
    return overall
