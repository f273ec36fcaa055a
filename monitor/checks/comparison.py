"""Compares one window with what its baseline expects, and says whether the difference is beyond chance and tolerance.

`compare_metrics` serves the checks for drops and for label coverage. Its results are the figures that the checks judge
and the report shows.

Arrays have the shape (metrics, groups), and a *drop* is positive whichever direction is the worse one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from scipy.special import rel_entr

from monitor.baseline.metrics import Expected, Observed, comparable_cases
from monitor.baseline.model import MIN_CASES
from monitor.core.arrays import Bools, Floats, ratio
from monitor.tasks.metric import Metric, signs
from monitor.windows.view import Window

TOLERATED_SDS = 4
"""How many between-window SDs are added to a tolerance. An SD of 1 point of accuracy adds 4 points."""

MAX_DISPERSION = 16
"""The dispersion among a model's ups and downs raises the z threshold by its root, up to four times."""
MIN_REMEMBERED_DAYS, YOUNG_FACTOR = 3, 4
"""While fewer days than this show the ups and downs, the tolerance is multiplied by this factor."""
AT_ONCE_ALLOWANCES, AT_ONCE_Z_FACTOR = 3, 1.5
"""To page from a single day, a drop must exceed this many daily allowances, or a loss must be twice the allowed one.

Where any metric's days are dispersed, the drop also needs up to this many times the z threshold.
"""

PAST_TOLERANCE_Z = 3
"""The standard errors by which a drop must exceed its tolerance to fire."""
RECOVERY_Z = 2
"""A drop is over once it is within this many standard errors of the baseline, or within its tolerance."""
NEAR_MARGIN_Z = 2
"""A drop is near an alert when it is within this many standard errors of its threshold."""
_DROP_GRID = np.geomspace(1e-4, 1, 400)[:, None, None]
"""The drops that are tried to find the smallest detectable one, as shares of the largest possible drop."""


@dataclass(frozen=True)
class MetricComparison:
    """Some metrics in one window, against their baseline."""

    window: Window
    metrics: Sequence[Metric]
    observed: Observed
    sign: Floats  # 1 where higher is better, and -1 where lower is
    is_binomial: Bools
    is_share: Bools  # the metric stays between 0 and 1
    is_loss: Bools
    chance_z: Floats  # the z score that sampling alone does not reach, given the number of tests
    z_threshold: Floats  # what the z score of a drop must exceed: `chance_z`, raised for the model's own dispersion
    expected: Floats
    expected_variance: Floats
    expected_cases: Floats  # effective: divided by the overdispersion
    observed_cases: Floats  # before the overdispersion
    overdispersion: Floats  # as the baseline has shown it, or the design effect of repeated units if that is larger
    least_cases: Floats  # the minimum for a comparison, lowered so that a design effect alone never prevents one
    least_tolerance: Floats  # the drop that is too small to matter
    tolerance: Floats  # `least_tolerance` plus the model's own ups and downs
    at_once_z: Floats  # replaces `z_threshold` for a drop that has not lasted two days
    at_once_tolerance: Floats

    @cached_property
    def cases(self) -> Floats:
        """The window's effective number of cases. It is NaN where there is too little to compare."""
        cases = self.observed_cases / self.overdispersion
        return np.where((cases >= self.least_cases) & (self.expected_cases > 0), cases, np.nan)

    @cached_property
    def drop(self) -> Floats:
        return np.where(np.isnan(self.cases), np.nan, self.sign * (self.expected - self.observed.value))

    @cached_property
    def drop_z(self) -> Floats:
        """The standard errors by which the metric is worse than expected."""
        return self.z_score(self.drop, allowed=0)

    @cached_property
    def past_tolerance_z(self) -> Floats:
        """The standard errors by which the drop exceeds its tolerance."""
        return self.z_score(self.drop, self.tolerance)

    @cached_property
    def is_near(self) -> bool:
        over = self.drop > self.tolerance
        return bool(over.any() and (over & (self.drop_z > self.z_threshold - NEAR_MARGIN_Z)).any())

    @cached_property
    def fires(self) -> Bools:
        """Marks the drops that are both beyond chance and clearly beyond their tolerance."""
        if not self.is_near:
            return np.zeros(self.drop.shape, bool)
        return (self.drop_z > self.z_threshold) & (self.past_tolerance_z > PAST_TOLERANCE_Z)

    @property
    def fires_at_once(self) -> Bools:
        """Marks the drops that are so far beyond the model's worst days that they need not last to fire."""
        is_far = self.z_score(self.drop, self.at_once_tolerance) > PAST_TOLERANCE_Z
        return self.fires & is_far & (self.drop_z > self.at_once_z)

    @property
    def still_breached(self) -> Bools:
        """Marks the drops that keep a firing alert going. That needs less evidence than a new alert does."""
        return (self.drop_z > RECOVERY_Z) & (self.past_tolerance_z > 0)

    def z_score(self, drop: Floats | float, allowed: Floats | float) -> Floats:
        """Returns the standard errors by which a drop of that size would exceed `allowed`.

        A proportion uses the two-sample G test, since with few cases it may be exactly 0 or 1 and show no variance. A
        loss is compared on the log scale.
        """
        n, m, excess = self.cases, self.expected_cases, drop - allowed
        if self._is_relative.any():
            usual = np.where(self._is_relative, self.expected, np.nan)
            excess = np.where(self._is_relative, np.log(np.maximum((usual + drop) / (usual + allowed), 1e-100)), excess)
        if not self.is_binomial.any():
            return np.asarray(excess / self._standard_error)
        observed, null = np.clip(self._max_drop - drop, 0, 1), np.clip(self._max_drop - allowed, 0, 1)
        pooled = np.clip((n * observed + m * null) / (n + m), 1e-12, 1 - 1e-12)
        g = 2 * n * _kl_divergence(observed, pooled) + 2 * m * _kl_divergence(null, pooled)
        return np.where(self.is_binomial, np.sign(excess) * np.sqrt(np.maximum(g, 0)), excess / self._standard_error)

    def detectable_drop(self) -> Floats:
        """Returns the smallest drop that would fire, or NaN if none would."""
        drops, error = _DROP_GRID * self._max_drop, self._standard_error
        # To fire, a drop must be significant with nothing allowed, and clearly exceed its tolerance.
        fire = (self.z_score(drops, 0) > self.z_threshold) & (self.z_score(drops, self.tolerance) > PAST_TOLERANCE_Z)
        of_proportion = np.fmin.reduce(np.where(fire, drops, np.nan))
        of_other = np.maximum(self.z_threshold * error, self.tolerance + PAST_TOLERANCE_Z * error)
        usual = np.where(self._is_relative, self.expected, np.nan)
        logs = np.maximum(self.z_threshold * error, np.log1p(self.tolerance / usual) + PAST_TOLERANCE_Z * error)
        of_other = np.where(self._is_relative, usual * np.expm1(np.minimum(logs, 100)), of_other)
        is_impossible = self.is_share & (of_other > self._max_drop)
        return np.where(self.is_binomial, of_proportion, np.where(is_impossible, np.nan, of_other))

    @cached_property
    def _max_drop(self) -> Floats:
        """How far a share is from its worst value. For a proportion, that is the expected share of good cases."""
        return np.where(self.sign > 0, self.expected, 1 - self.expected)

    @cached_property
    def _is_relative(self) -> Bools:
        """Marks the losses that have a logarithm. A perfect model's has none."""
        return self.is_loss & (self.expected > 0) & (self.observed.value > 0)

    @cached_property
    def _standard_error(self) -> Floats:
        """The standard error of the drop. The window's variance per case is taken to be at least the baseline's."""
        usual, value = (np.where(self._is_relative, each, 1) for each in (self.expected, self.observed.value))
        expected_variance = self.expected_variance / usual**2
        at_least = expected_variance * self.expected_cases / self.cases
        variance = np.maximum(self.observed.variance * self.overdispersion / value**2, at_least)
        rounding = 1e-12 * (np.abs(self.expected / usual) + np.abs(self.observed.value / value))
        error: Floats = np.sqrt(variance + expected_variance) + rounding
        return np.maximum(error, 1e-100)


def compare_metrics(
    window: Window,
    metrics: Sequence[Metric],
    observed: Observed,
    expectations: list[Expected],
    tolerances: list[Floats],
    z_threshold: float,
    design_effects: Floats | float = 1.0,
) -> MetricComparison:
    """Compares each metric with whichever of the `expectations` it has dropped from the least.

    `tolerances` has an entry for each expectation. `z_threshold` is for a single test, and is raised here for the
    number of tests: 4.5 becomes 4.8 for 4 metrics, and 5.4 for 4 metrics in 20 segments.
    """
    sign = signs(metrics)
    is_binomial = np.array([[metric.binomial] for metric in metrics])
    is_share = np.array([[metric.unit == "share"] for metric in metrics])
    is_loss = np.array([[metric.is_loss] for metric in metrics])
    nominal = np.array([[metric.nominal] for metric in metrics], np.float64)
    tests = len(metrics) * np.where(observed.segments > 0, len(set(observed.segments.tolist())), 1)
    chance_z = np.sqrt(z_threshold**2 + 2 * np.log(tests))

    def against(expected: Expected, least: Floats) -> MetricComparison:
        value, variance, cases, _ = expected.estimates
        overdispersion = np.maximum(expected.overdispersion, design_effects)
        tolerance = at_once_tolerance = least + TOLERATED_SDS * expected.between_window_sd
        threshold = at_once_z = chance_z
        if (own := expected.ups_and_downs) and (daily := expected.daily_ups_and_downs):
            # A long window's own record takes weeks to begin. Until then, that of single days stands in.
            is_young = own.days < MIN_REMEMBERED_DAYS
            usual = np.where(is_young, np.maximum(own.allowance, daily.allowance), own.allowance)
            base = least * np.where(is_young & (daily.days < MIN_REMEMBERED_DAYS), YOUNG_FACTOR, 1)
            at_once = AT_ONCE_ALLOWANCES * daily.allowance
            at_once = np.where(is_loss, np.minimum(at_once, daily.allowance + np.log(2)), at_once)
            tolerance, at_once_tolerance = (
                np.where(is_loss, (value + base) * np.exp(np.minimum(allowance, 100)) - value, base + allowance)
                for allowance in (usual, at_once)
            )
            threshold = chance_z * np.sqrt(np.minimum(own.dispersion, MAX_DISPERSION))
            at_once_z = threshold * np.minimum(np.sqrt(daily.dispersion.max(axis=0)), AT_ONCE_Z_FACTOR)
        # A metric that was better than its nominal level may fall to that level, and by the least tolerance beyond.
        to_nominal = sign * (value - nominal) + least
        least, tolerance, at_once_tolerance = (
            np.fmax(each, to_nominal) for each in (least, tolerance, at_once_tolerance)
        )
        return MetricComparison(
            window,
            metrics,
            observed,
            sign,
            is_binomial,
            is_share,
            is_loss,
            chance_z,
            threshold,
            expected=value,
            expected_variance=variance * overdispersion,
            expected_cases=ratio(cases, overdispersion),
            observed_cases=comparable_cases(observed.estimates, expected.estimates),
            overdispersion=overdispersion,
            least_cases=MIN_CASES * expected.overdispersion / overdispersion,
            least_tolerance=least,
            tolerance=tolerance,
            at_once_z=at_once_z,
            at_once_tolerance=at_once_tolerance,
        )

    return reduce(_smaller_drop, (against(*pair) for pair in zip(expectations, tolerances, strict=True)))


def _smaller_drop(a: MetricComparison, b: MetricComparison) -> MetricComparison:
    """Takes, for each metric and group, the baseline under which the drop exceeds its tolerance the least."""
    take_b = (b.drop - b.tolerance < a.drop - a.tolerance) | np.isnan(a.cases)
    return replace(
        a,
        expected=np.where(take_b, b.expected, a.expected),
        expected_variance=np.where(take_b, b.expected_variance, a.expected_variance),
        expected_cases=np.where(take_b, b.expected_cases, a.expected_cases),
        observed_cases=np.where(take_b, b.observed_cases, a.observed_cases),
        least_tolerance=np.where(take_b, b.least_tolerance, a.least_tolerance),
        tolerance=np.where(take_b, b.tolerance, a.tolerance),
        at_once_tolerance=np.where(take_b, b.at_once_tolerance, a.at_once_tolerance),
    )


def _kl_divergence(p: Floats, q: Floats) -> Floats:
    divergence: Floats = rel_entr(p, q) + rel_entr(1 - p, 1 - q)
    return divergence
