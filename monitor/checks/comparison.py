"""One window's metrics against their usual values. Arrays have the shape (metrics, groups), and a drop is positive."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from scipy.special import rel_entr

from monitor.baseline.model import MIN_CASES, Expected, Observed
from monitor.core.arrays import Bools, Floats, ratio
from monitor.tasks.metric import Metric
from monitor.windows.view import Window

SPREADS_TOLERATED = 4
PAST_TOLERANCE = 3
"""The standard errors by which a drop must exceed what is tolerated."""
BACK_WITHIN = NEAR_WITHIN = 2
_SHARES_OF_A_VALUE = np.geomspace(1e-4, 1, 400)[:, None, None]


@dataclass(frozen=True)
class Comparison:
    window: Window
    now: Observed
    sign: Floats  # 1 where higher is better
    binomial: Bools
    is_share: Bools  # it stays between 0 and 1
    limit: Floats  # of z, for a drop of any size
    usual: Floats
    usual_variance: Floats
    usual_cases: Floats  # effective: divided by the dispersion
    dispersion: Floats
    tolerance: Floats

    @property
    def value(self) -> Floats:
        return self.now.value

    @cached_property
    def cases(self) -> Floats:
        """Effective. NaN where there is nothing to compare."""
        cases = self.now.cases / self.dispersion
        return np.where((cases >= MIN_CASES) & (self.usual_cases > 0), cases, np.nan)

    @cached_property
    def drop(self) -> Floats:
        return np.where(np.isnan(self.cases), np.nan, self.sign * (self.usual - self.value))

    @cached_property
    def certainty(self) -> Floats:
        return self.z(self.drop, 0)

    @cached_property
    def past_tolerance(self) -> Floats:
        return self.z(self.drop, self.tolerance)

    @cached_property
    def is_near(self) -> bool:
        over = self.drop > self.tolerance
        return bool(over.any() and (over & (self.certainty > self.limit - NEAR_WITHIN)).any())

    @cached_property
    def fires(self) -> Bools:
        if not self.is_near:
            return np.zeros(self.drop.shape, bool)
        return (self.certainty > self.limit) & (self.past_tolerance > PAST_TOLERANCE)

    @property
    def lingers(self) -> Bools:
        return (self.certainty > BACK_WITHIN) & (self.past_tolerance > 0)

    def z(self, drop: Floats | float, allowed: Floats | float) -> Floats:
        """The standard errors by which a drop of that size exceeds `allowed`.

        A proportion takes the two-sample G test, since a thin one may read exactly 0 or 1 and then shows no variance.
        """
        n, m, excess = self.cases, self.usual_cases, drop - allowed
        now, then = np.clip(self._usual_good - drop, 0, 1), np.clip(self._usual_good - allowed, 0, 1)
        both = np.clip((n * now + m * then) / (n + m), 1e-12, 1 - 1e-12)
        g = 2 * n * _divergence(now, both) + 2 * m * _divergence(then, both)
        return np.where(self.binomial, np.sign(excess) * np.sqrt(np.maximum(g, 0)), excess / self._error)

    def detectable(self) -> Floats:
        """The smallest drop that would fire. NaN if none would."""
        drops = _SHARES_OF_A_VALUE * self._usual_good
        fire = (self.z(drops, 0) > self.limit) & (self.z(drops, self.tolerance) > PAST_TOLERANCE)
        of_proportion = np.fmin.reduce(np.where(fire, drops, np.nan))
        otherwise = np.maximum(self.limit * self._error, self.tolerance + PAST_TOLERANCE * self._error)
        out_of_reach = self.is_share & (otherwise > self._usual_good)
        return np.where(self.binomial, of_proportion, np.where(out_of_reach, np.nan, otherwise))

    @cached_property
    def _usual_good(self) -> Floats:
        """For a share, the way from its usual value to its worst: of a proportion, the share of good cases."""
        return np.where(self.sign > 0, self.usual, 1 - self.usual)

    @cached_property
    def _error(self) -> Floats:
        """A window that happens to show little variance gets the baseline's."""
        variance = np.maximum(self.now.variance * self.dispersion, self.usual_variance * self.usual_cases / self.cases)
        error: Floats = np.sqrt(variance + self.usual_variance) + 1e-12 * (np.abs(self.usual) + np.abs(self.value))
        return np.maximum(error, 1e-100)


def compare(
    window: Window, metrics: Sequence[Metric], now: Observed, usuals: list[Expected], tolerances: list[Floats], z: float
) -> Comparison:
    """Against whichever of the usual values it has fallen from the least. `z` is the limit for a single test."""
    sign = np.array([[-1.0 if metric.better == "lower" else 1.0] for metric in metrics])
    binomial = np.array([[metric.binomial] for metric in metrics])
    is_share = np.array([[metric.unit == "share"] for metric in metrics])
    tests = len(metrics) * np.where(now.segments > 0, len(np.unique(now.segments)), 1)
    limit = np.sqrt(z**2 + 2 * np.log(tests))

    def against(usual: Expected, tolerance: Floats) -> Comparison:
        value, variance, cases = usual.figures
        return Comparison(
            window,
            now,
            sign,
            binomial,
            is_share,
            limit,
            usual=value,
            usual_variance=variance * usual.dispersion,
            usual_cases=ratio(cases, usual.dispersion),
            dispersion=usual.dispersion,
            tolerance=tolerance + SPREADS_TOLERATED * usual.spread,
        )

    return reduce(_nearer, (against(usual, tolerance) for usual, tolerance in zip(usuals, tolerances, strict=True)))


def _nearer(a: Comparison, b: Comparison) -> Comparison:
    """For each metric and group, the usual value of the two that it has fallen from the least."""
    take_b = (b.drop - b.tolerance < a.drop - a.tolerance) | np.isnan(a.cases)
    return replace(
        a,
        usual=np.where(take_b, b.usual, a.usual),
        usual_variance=np.where(take_b, b.usual_variance, a.usual_variance),
        usual_cases=np.where(take_b, b.usual_cases, a.usual_cases),
        tolerance=np.where(take_b, b.tolerance, a.tolerance),
    )


def _divergence(p: Floats, q: Floats) -> Floats:
    divergence: Floats = rel_entr(p, q) + rel_entr(1 - p, 1 - q)
    return divergence
