"""An arm against the control on one metric: the difference, its variance, and whether it may be trusted yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from scipy.special import stdtr

from monitor.core.arrays import Array, Bools, Floats, Ints, group_sum, ratio
from monitor.experiments.arm_cells import (
    CONTROL,
    JOINT,
    OTHER_HALF,
    PAIRED_CONTROL,
    code,
    joint_statistic,
    metric_statistic,
)
from monitor.experiments.estimates import ArmEstimate, Strata
from monitor.stats.linearization import Linearization

MIN_CASES = 100
MIN_EVENTS = 10
MIN_OF_A_CLASS = 30
MIN_DIFFERING = 20
MIN_GROUPS = 64
"""Half of them, which about 90 units fill."""
LARGEST_GROUP = 0.25
"""A share of the cases. A larger group pulls the mean to itself, and so hides its own variance."""
_ROUNDING = 1e-12
HALVES = code(CONTROL), code(CONTROL, OTHER_HALF)


class InsufficientData(IntEnum):
    """Why the normal approximation cannot be trusted yet."""

    NOTHING = 0
    CASES = 1
    UNITS = 2
    CLASSES = 3
    EVENTS = 4
    DIFFERENCES = 5
    SPREAD = 6


@dataclass(frozen=True)
class Contrast:
    """An entry per sample, in the metric's own unit."""

    control: Floats
    value: Floats
    variance: Floats  # of the difference
    by_rows: Floats  # the same, were no two cases related
    control_variance: Floats
    covariance: Floats  # of the difference with the control
    n: Floats  # the independent cases of an even split that would be as precise
    design_effect: Floats  # how many times the variance by unit is that by row
    lack: Ints
    fixed_p: Floats
    fixed_test: Array
    sides: tuple[ArmEstimate, ArmEstimate]

    @property
    def difference(self) -> Floats:
        return self.value - self.control

    def relative(self, margin: Floats) -> tuple[Floats, Floats, Floats]:
        """The difference over the control's size, and Fieller's interval (1954) at the level of that margin."""
        k, d, size = ratio(margin**2, self.variance), self.difference, np.abs(self.control)
        a = size**2 - k * self.control_variance
        b = d * size - k * self.covariance * np.sign(self.control)
        a = np.where(a > 0, a, np.nan)
        reach = np.sqrt(np.maximum(b**2 - a * (d**2 - margin**2), 0))
        return ratio(d, size), (b - reach) / a, (b + reach) / a


def independent(
    samples: Strata, metric: int, measure: Linearization, control: Sequence[int], arm: Sequence[int]
) -> Contrast:
    weights = samples.weights(control, arm)
    a, b = (
        ArmEstimate(samples, codes, metric_statistic(metric), measure.binning, weight)
        for codes, weight in zip((control, arm), weights, strict=True)
    )
    d, n, smaller = b.value - a.value, a.n + b.n, np.minimum(a.n, b.n)
    unpooled = a.variance + b.variance
    # A small arm that has not met its rare cases yet looks too certain, and the pooled variance makes up for that.
    spread = ratio(a.variance * a.n * (a.n - 1) + b.variance * b.n * (b.n - 1) + d**2 * ratio(a.n * b.n, n), n)
    pooled = spread * ratio(n, a.n * b.n)
    by_group, groups = _by_group(a, b)
    design_effect = np.fmax(ratio(by_group, unpooled), 1)
    variance = np.maximum(pooled, unpooled) * design_effect

    is_proportion = _is_proportion(a, b, measure)
    welch = ratio(unpooled**2, ratio(a.variance**2, a.n - 1) + ratio(b.variance**2, b.n - 1))
    freedom = np.where(groups > 0, groups - 1, np.where(measure.binning.is_mean & ~is_proportion, welch, np.inf))
    fixed_p = _two_sided(d, np.where(groups > 0, by_group, np.where(is_proportion, pooled, unpooled)), freedom)

    usual = ratio(np.maximum(a.zeros + b.zeros, a.ones + b.ones), n) if measure.binning.is_mean else 0
    lacks = _common_lacks(a, b, variance, design_effect)
    lacks[InsufficientData.EVENTS] = smaller * (1 - usual) / design_effect < MIN_EVENTS - 1e-9
    scale = measure.difference_scale(a.value, b.value) ** 2
    of_control = variance * ratio(a.variance, unpooled) * scale
    return Contrast(
        control=measure.to_metric(a.value),
        value=measure.to_metric(b.value),
        variance=variance * scale,
        by_rows=unpooled * scale,
        control_variance=of_control,
        covariance=-of_control,
        n=ratio(4 * a.n * b.n, n) / design_effect,
        design_effect=design_effect,
        lack=_first(lacks),
        fixed_p=fixed_p,
        fixed_test=np.select([groups > 0, np.isfinite(freedom)], ["t-test by groups", "Welch's t-test"], "z-test"),
        sides=(a, b),
    )


def paired(samples: Strata, metric: int, measure: Linearization, arm: int, for_equivalence: bool) -> Contrast:
    stat = metric_statistic(metric)
    a, b = (
        ArmEstimate(samples, [each], stat, measure.binning, None) for each in (code(arm, PAIRED_CONTROL), code(arm))
    )
    joint = samples.select([code(arm, JOINT)], stat)
    sample = samples.of_piece[joint.starts]
    both, sum_a, sum_b, products = (group_sum(sample, row, samples.size) for row in joint.sums)
    differing = (
        group_sum(sample, joint.count * joint.read(joint_statistic(metric), "differs"), samples.size)
        + a.rows.n
        + b.rows.n
        - 2 * both
    )

    d, n = b.value - a.value, np.minimum(a.n, b.n)
    centred = products - a.value * sum_b - b.value * sum_a + both * a.value * b.value
    covariance = ratio(centred, np.sqrt(np.maximum(a.n * (a.n - 1) * b.n * (b.n - 1), 0)))
    by_row = np.maximum(a.variance + b.variance - 2 * covariance, 0)
    by_group, groups = _by_group(a, b)
    observed = np.where(groups > 0, by_group, by_row)
    observed = np.where(observed > _ROUNDING * (a.variance + b.variance), observed, 0)
    design_effect = np.fmax(ratio(observed, by_row), 1) if measure.binning.is_mean else np.ones(samples.size)
    # The variance if nothing differs. For a proportion it is McNemar's, (b + c) / n².
    variance = ratio(observed * (n - 1) + d**2, n)

    is_proportion = _is_proportion(a, b, measure)
    freedom = np.where(groups > 0, groups - 1, np.where(is_proportion, np.inf, n - 1))
    fixed_p = _two_sided(d, np.where(is_proportion & (groups == 0), variance, observed), freedom)

    # Versions that hardly ever differ can be shown equivalent, by taking them to differ as often as the guard asks.
    bounded = for_equivalence & is_proportion & (groups == 0)
    variance = np.where(bounded, np.maximum(variance, ratio(MIN_DIFFERING, n**2)), variance)
    lacks = _common_lacks(a, b, variance, design_effect)
    lacks[InsufficientData.DIFFERENCES] = (differing / design_effect < MIN_DIFFERING) & ~bounded
    scale, most = measure.difference_scale(a.value, b.value) ** 2, np.sqrt(variance * a.variance)
    return Contrast(
        control=measure.to_metric(a.value),
        value=measure.to_metric(b.value),
        variance=variance * scale,
        by_rows=(a.variance + b.variance) * scale,
        control_variance=a.variance * scale,
        covariance=np.clip((b.variance - a.variance - variance) / 2, -most, most) * scale,
        n=2 * n / design_effect,
        design_effect=design_effect,
        lack=_first(lacks),
        fixed_p=fixed_p,
        fixed_test=np.select([groups > 0, is_proportion], ["t-test by groups", "McNemar's test"], "paired t-test"),
        sides=(a, b),
    )


def _by_group(a: ArmEstimate, b: ArmEstimate) -> tuple[Floats, Ints]:
    """The difference's variance between groups of units, plus that of the cases in none; and how many groups."""
    used = (a.grouped_cases + b.grouped_cases) > 0
    groups, moves = used.sum(axis=1), b.by_group - a.by_group
    between = ratio(groups * (moves**2).sum(axis=1) - moves.sum(axis=1) ** 2, np.maximum(groups - 1, 0))
    rest = a.variance - a.grouped_variance + b.variance - b.grouped_variance
    return np.where(groups > 0, between, 0) + np.maximum(rest, 0), groups


def _is_proportion(a: ArmEstimate, b: ArmEstimate, measure: Linearization) -> Bools:
    return measure.binning.is_mean & (a.zeros + a.ones + b.zeros + b.ones >= (a.n + b.n) * (1 - _ROUNDING))


def _two_sided(difference: Floats, variance: Floats, freedom: Floats) -> Floats:
    p: Floats = 2 * stdtr(freedom, -np.abs(ratio(difference, np.sqrt(variance))))
    return p


def _common_lacks(
    a: ArmEstimate, b: ArmEstimate, variance: Floats, design_effect: Floats
) -> dict[InsufficientData, Bools]:
    smaller = np.minimum(a.n, b.n)
    return {
        InsufficientData.CASES: ~(smaller >= MIN_CASES - 1e-9),
        InsufficientData.UNITS: _has_few_units(a) | _has_few_units(b),
        InsufficientData.CLASSES: np.minimum(a.linear.rarest, b.linear.rarest) / design_effect < MIN_OF_A_CLASS - 1e-9,
        InsufficientData.SPREAD: ~(variance * smaller > _ROUNDING * np.maximum(a.value**2, b.value**2)),
    }


def _has_few_units(side: ArmEstimate) -> Bools:
    cases = side.grouped_cases
    few = (2 * cases.sum(axis=1) > side.rows.n) & ((cases > 0).sum(axis=1) < MIN_GROUPS)
    found: Bools = few | (cases.max(axis=1) > LARGEST_GROUP * side.rows.n)
    return found


def _first(lacks: dict[InsufficientData, Bools]) -> Ints:
    order = sorted(lacks)
    return np.select([lacks[lack] for lack in order], order, InsufficientData.NOTHING)
