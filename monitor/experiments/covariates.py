"""Adjusts a contrast by a *covariate*, a number that was known before the experiment. The method is called CUPED.

Random assignment gives both arms the same covariate on average, so a gap between their means is noise. If a user who
spent 10 more last month spends 7 more now, and the challenger's users spent 0.5 more last month, then 0.35 of the
difference is that noise. Subtracting it leaves a variance that is smaller by the squared correlation.

The covariate's mean is over all of an arm's predictions, and never over a metric's cases alone. An arm may choose its
own cases, as it does for precision, and a gap between those would be part of the effect.

Whether the covariate is known is a second regressor. New users thus get a mean of their own, and no row is left out.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from monitor.core.arrays import Floats, divide, ratio
from monitor.experiments.contrast import (
    MIN_EVENTS,
    Adjustment,
    Contrast,
    DifferenceVariance,
    InsufficientData,
    compare_estimates,
    is_proportion,
    two_sided_p,
)
from monitor.experiments.covariate_sums import CovariateSums, covariate_cells, largest_size
from monitor.experiments.estimates import ArmEstimate, Moments, Strata
from monitor.stats.linearization import Linearization
from monitor.stats.sequential import ConfidenceSequence, p_value

_Arms = Sequence[CovariateSums]


def adjusted_contrast(
    plain: Contrast,
    strata: Strata,
    covariate: int,
    linearization: Linearization,
    codes: tuple[Sequence[int], Sequence[int]],
    is_applied: bool,
) -> Contrast:
    """Adjusts the contrast between the arms with these version codes.

    If not `is_applied`, the figures stay as they are, and only the covariate's own description is added.
    """
    cells = [covariate_cells(strata, covariate, own) for own in codes]
    largest = largest_size(strata, cells)
    a, b = arms = [
        CovariateSums(strata, covariate, own, own_cells, weights, largest, estimate)
        for own, own_cells, weights, estimate in zip(codes, cells, strata.weights(*codes), plain.estimates, strict=True)
    ]
    totals, zeros = a.totals + b.totals, np.zeros(strata.sample_count)
    is_known = np.column_stack([zeros, zeros + 1, zeros])
    deviation = np.column_stack([zeros, -divide(totals[:, 2], totals[:, 1]), zeros + 1])
    fitted = _fit(arms, is_known, deviation)
    is_tested = plain.insufficient == InsufficientData.NONE
    balance_p = np.minimum(2 * np.minimum(_balance_p(arms, is_known), _balance_p(arms, deviation)), 1)
    gap, gap_variance, _ = _gap(arms, fitted)
    adjustment = Adjustment(
        unadjusted=plain,
        is_applied=is_applied,
        z=divide(-gap, np.sqrt(gap_variance)) * is_applied,
        varies=np.asarray(fitted.any(axis=1)),
        balance_p=np.where(is_tested, balance_p, np.nan),
        means=np.array([ratio(arm.totals[:, 2], arm.totals[:, 1]) for arm in arms]),
        missing=np.array([a.missing, b.missing]),
    )
    return replace(_subtract(plain, arms, fitted, linearization) if is_applied else plain, adjustment=adjustment)


def _fit(arms: _Arms, first: Floats, second: Floats) -> Floats:
    """Returns the combination of two regressors that best predicts the metric within the arms, by least squares.

    Both arms share the slopes, as in an analysis of covariance. A regressor that does not vary is left out.
    """

    def coefficient(products: list[Floats], regressor: Floats) -> Floats:
        spread = np.sum([arm.scatter(regressor, regressor) for arm in arms], axis=0)
        varies = spread > np.sum([arm.rounding(regressor) for arm in arms], axis=0)
        return divide(np.sum(products, axis=0), np.where(varies, spread, 0))[:, None]

    # The second regressor is made orthogonal to the first, so that each can be fitted alone.
    second = second - first * coefficient([arm.scatter(first, second) for arm in arms], first)
    of_first, of_second = (
        coefficient([arm.scatter_with_metric(each) for arm in arms], each) for each in (first, second)
    )
    return of_first * first + of_second * second


def _gap(arms: _Arms, regressor: Floats) -> tuple[Floats, Floats, Floats]:
    """Returns the difference between the arms' means of a regressor, its variance, and its size n."""
    a, b = (arm.moments(regressor) for arm in arms)
    variance = DifferenceVariance.between(a, b)
    rounding = np.sum([divide(arm.rounding(regressor), arm.n**2) for arm in arms], axis=0)
    return b.value - a.value, variance.tested + rounding, variance.n


def _balance_p(arms: _Arms, regressor: Floats) -> Floats:
    """Returns the always-valid p-value for "the arms have the same mean of this regressor"."""
    gap, variance, n = _gap(arms, regressor)
    return p_value(ConfidenceSequence(variance, n).log_evidence(gap))


def _subtract(plain: Contrast, arms: _Arms, fitted: Floats, linearization: Linearization) -> Contrast:
    """Returns the contrast of what the `fitted` regressor leaves unexplained. It keeps the guards of `plain`."""
    a, b = plain.estimates
    control_share = divide(arms[0].n, arms[0].n + arms[1].n)
    centre = control_share * arms[0].mean(fitted) + (1 - control_share) * arms[1].mean(fitted)
    control, challenger = _residual(a, arms[0], fitted, centre), _residual(b, arms[1], fitted, centre)
    # An adjustment can take an accuracy of 0.999 past 1, or an MSE below 0. Both arms then move back together.
    low, high = _bounds(a, b, linearization)
    values = np.array([control.value, challenger.value])
    values = (values - values.min(axis=0)) + np.maximum(values.min(axis=0), low)
    values = (values - values.max(axis=0)) + np.minimum(values.max(axis=0), high)
    control, challenger = (
        replace(arm, value=value) for arm, value in zip((control, challenger), values.clip(low, high), strict=True)
    )
    adjusted = compare_estimates(a, b, linearization, control, challenger)

    # If the metric nearly always equals its covariate, what is left is a few rare events, and a sample may lack them.
    # The variance is therefore at least that of MIN_EVENTS of the metric's own events.
    floor = plain.variance * np.fmin(ratio(MIN_EVENTS, plain.events), 1)
    variance = np.maximum(adjusted.variance, floor)
    residual_variance = variance * np.nan_to_num(ratio(adjusted.control_variance, adjusted.variance), nan=0.5)
    # The control's value is also uncertain by the covariate's mean in both arms, which cancels in the difference.
    of_centre = control_share * np.maximum(plain.control_variance - residual_variance, 0)
    floored_p = two_sided_p(adjusted.difference, floor, np.full(len(floor), np.inf))
    return replace(
        adjusted,
        variance=variance,
        independent_variance=np.maximum(adjusted.independent_variance, ratio(floor, adjusted.design_effect)),
        control_variance=residual_variance + of_centre,
        covariance=-residual_variance,
        insufficient=plain.insufficient,
        fixed_p=np.where(adjusted.variance < floor, floored_p, adjusted.fixed_p),
        fixed_test=np.where(adjusted.variance < floor, "z-test", adjusted.fixed_test),
    )


def _residual(estimate: ArmEstimate, arm: CovariateSums, fitted: Floats, centre: Floats) -> Moments:
    """Returns an arm's metric as it would be if the arm's mean of the `fitted` regressor were `centre`."""
    metric, explained, (covariance, in_groups) = estimate.moments, arm.moments(fitted), arm.covariances(fitted)
    return Moments(
        value=metric.value - (explained.value - centre),
        n=metric.n,
        variance=np.maximum(metric.variance - 2 * covariance + explained.variance, 0),
        variance_in_groups=np.maximum(metric.variance_in_groups - 2 * in_groups + explained.variance_in_groups, 0),
        group_weight=metric.group_weight + explained.group_weight,
        group_influence=metric.group_influence - explained.group_influence,
    )


def _bounds(a: ArmEstimate, b: ArmEstimate, linearization: Linearization) -> tuple[Floats, Floats]:
    """Returns the range that the tested quantity must stay in: from 0 if no case is negative, and to 1 for a share."""
    if linearization.binning.is_mean:
        is_signed = np.any([arm.histogram.total(arm.histogram["value"] < 0) for arm in (a, b)], axis=0)
        is_share = is_proportion(a, b, linearization)
    else:
        is_signed, is_share = np.ones(len(a.n), bool), np.maximum(a.value, b.value) <= 1
    return np.where(is_signed, -np.inf, 0), np.where(is_share, 1, np.inf)
