"""Compares a challenger with the control on one metric.

The result is a `Contrast`: the difference, its variance, and whether there is enough data to treat the difference as
normally distributed. analysis.py runs the sequential test on it. `independent_contrast` is for arms that have different
ids, and `paired_contrast` for a shadow deployment. Throughout, `a` is the control and `b` is the challenger.

A sequential test is read at every check, so a variance that is too small at any one moment can declare a false winner.
The *guards* below withhold the test while that is likely. They divide counts of events, classes and differences by the
*design effect*, the factor by which correlated cases inflate the variance: 40 sales from users who each buy 4 times
count as about 10. An *event* here is a case with the rarer result, such as a sale, and not an input event.

If rows have weights, every size and count here is an effective one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from scipy.special import stdtr

from monitor.core.arrays import Array, Bools, Floats, Ints, divide, group_sum, ratio
from monitor.experiments.cells import Role, fold_excess, joint_statistic, metric_statistic, version_code
from monitor.experiments.estimates import ArmEstimate, Moments, Strata
from monitor.stats.linearization import ONE, ZERO, Linearization
from monitor.stats.scores import influence_scale

MIN_CASES = 100
"""Each arm needs this many cases. With 2 cases that happen to be close, an arm would seem to have no variance."""
MIN_EVENTS = 10
"""The smaller arm must expect this many events, which are the values other than the commoner of 0 and 1.

At a conversion rate of 0.1%, that takes 10,000 cases. Before that, one sale in one arm would look like a huge effect.
"""
MIN_PER_CLASS = 30
"""A metric that is not a mean, such as AUC, needs this many cases of each class in each arm."""
MIN_DIFFERING_IDS = 20
"""A paired test needs this many ids on which the versions differ, since only those ids carry any evidence."""
MIN_GROUPS = 64
"""An arm whose cases mostly have units must fill half of the unit groups, which takes about 90 units.

Otherwise 3 shops with 1,000 sales each would count as 3,000 cases, with a variance estimated from 3 numbers.
"""
MAX_GROUP_SHARE = 0.25
"""The largest share of an arm's cases that one unit group may have.

A larger unit group pulls the mean towards itself, and so hides its own variance.
"""
_RELATIVE_ROUNDING = 1e-12
_COUNT_ROUNDING = 1e-9
"""Weighted counts are inexact, and 99.9999999999 cases must count as 100."""


class InsufficientData(IntEnum):
    """The guard that a comparison has not passed yet. If several guards fail, the lowest is reported."""

    NONE = 0
    CASES = 1
    UNITS = 2
    CLASSES = 3
    EVENTS = 4
    DIFFERENCES = 5
    SPREAD = 6  # the values do not vary
    LABELS = 7  # the labelled rows are no fair sample of what the metric needs


@dataclass(frozen=True)
class Adjustment:
    """What a covariate did to a contrast (see covariates.py). Each array has one entry per sample."""

    unadjusted: "Contrast"
    is_applied: bool  # False once the covariate is known to differ between the arms
    z: Floats  # what it added to the difference, in its own standard errors
    varies: Bools  # whether the covariate explains anything at all
    balance_p: Floats  # the always-valid p-value for "the covariate is alike in both arms"; NaN until the guards pass
    means: Floats  # the mean of its known values, with a row for the control and one for the challenger
    missing: Floats  # the number of predictions without a usable value, likewise


@dataclass(frozen=True)
class Contrast:
    """A challenger against the control, on the metric's own scale.

    Each array has one entry per sample, a set of strata that are analysed together (see estimates.py).
    """

    control: Floats
    challenger: Floats
    variance: Floats  # the variance of the difference
    independent_variance: Floats  # the variance of the difference if no two cases shared a unit or an id
    control_variance: Floats
    covariance: Floats  # between the difference and the control's value
    n: Floats  # how many independent cases, split evenly, would be as precise
    events: Floats  # the count that its guard needs: of expected events or, for pairs, of ids that differ
    design_effect: Floats  # the variance by unit divided by the variance by row, and at least 1
    insufficient: Ints  # an InsufficientData
    fixed_p: Floats  # the p-value of the classical test, which is valid only if it is read once
    fixed_test: Array  # the name of that test
    estimates: tuple[ArmEstimate, ArmEstimate]  # the control's and the challenger's
    adjustment: Adjustment | None = None  # None if the metric has no covariate

    @property
    def difference(self) -> Floats:
        return self.challenger - self.control

    def relative(self, margin: Floats) -> tuple[Floats, Floats, Floats]:
        """Returns the difference as a share of the control's size, and the low and high end of its interval.

        The interval is Fieller's (1954), at the level at which the difference itself has this margin. It allows for the
        control being uncertain too, and is NaN if the control's own interval includes 0.
        """
        z_squared, d, size = ratio(margin**2, self.variance), self.difference, np.abs(self.control)
        # The ends are the roots of: quadratic * r² - 2 * linear * r + d² - margin² = 0.
        quadratic = size**2 - z_squared * self.control_variance
        quadratic = np.where(quadratic > 0, quadratic, np.nan)
        linear = d * size - z_squared * self.covariance * np.sign(self.control)
        root = np.sqrt(np.maximum(linear**2 - quadratic * (d**2 - margin**2), 0))
        return ratio(d, size), (linear - root) / quadratic, (linear + root) / quadratic


@dataclass(frozen=True)
class DifferenceVariance:
    """The variance of the difference between two arms of different ids, under several assumptions."""

    unpooled: Floats
    pooled: Floats
    clustered: Floats
    groups: Ints  # the number of unit groups in use
    design_effect: Floats
    n: Floats  # as in `Contrast`

    @classmethod
    def between(cls, a: Moments, b: Moments) -> "DifferenceVariance":
        d, n, unpooled = b.value - a.value, a.n + b.n, a.variance + b.variance
        within_arms = a.variance * a.n * (a.n - 1) + b.variance * b.n * (b.n - 1)
        pooled = ratio(within_arms + d**2 * ratio(a.n * b.n, n), n) * ratio(n, a.n * b.n)
        clustered, groups = _clustered_variance(a, b)
        design_effect = np.fmax(ratio(clustered, unpooled), 1)
        return cls(unpooled, pooled, clustered, groups, design_effect, ratio(4 * a.n * b.n, n) / design_effect)

    @property
    def tested(self) -> Floats:
        """The variance that the sequential test uses, which is from the larger of the pooled and the unpooled one.

        The unpooled one allows for arms that vary differently. The pooled one protects against a small arm that has not
        met its rare cases yet: no sale in 500 cases would have no variance.
        """
        variance: Floats = np.maximum(self.pooled, self.unpooled) * self.design_effect
        return variance


def independent_contrast(
    strata: Strata, metric: int, linearization: Linearization, control: Sequence[int], challenger: Sequence[int]
) -> Contrast:
    """Compares two sets of different ids, named by their version codes, on the metric at index `metric`."""
    statistic, binning = metric_statistic(metric), linearization.binning
    weights_a, weights_b = strata.weights(control, challenger)
    a = ArmEstimate(strata, control, statistic, binning, weights_a)
    b = ArmEstimate(strata, challenger, statistic, binning, weights_b)
    return compare_estimates(a, b, linearization, a.moments, b.moments)


def compare_estimates(
    a: ArmEstimate, b: ArmEstimate, linearization: Linearization, control: Moments, challenger: Moments
) -> Contrast:
    """Compares two arms of different ids. `control` and `challenger` are their moments, as they are or adjusted."""
    d, spread = challenger.value - control.value, DifferenceVariance.between(control, challenger)
    variance, unpooled, groups, design_effect = spread.tested, spread.unpooled, spread.groups, spread.design_effect

    # The classical test is a t-test on the unit groups if there are units. Without units, it is Welch's test for a mean
    # that is not a proportion of equal rows, and a z-test for any other metric.
    is_share = is_proportion(a, b, linearization) & ~(a.has_uneven_weights | b.has_uneven_weights)
    welch_freedom = ratio(unpooled**2, ratio(control.variance**2, a.n - 1) + ratio(challenger.variance**2, b.n - 1))
    is_mean = linearization.binning.is_mean
    freedom = np.where(groups > 0, groups - 1, np.where(is_mean & ~is_share, welch_freedom, np.inf))
    by_row = np.where(is_share, spread.pooled, unpooled)
    fixed_p = two_sided_p(d, np.where(groups > 0, spread.clustered, by_row), freedom)

    expected_events = (_expected_events(a, b) if is_mean else np.minimum(a.n, b.n)) / design_effect
    failing = _shared_guards(a, b, variance, design_effect)
    failing[InsufficientData.EVENTS] = expected_events < MIN_EVENTS - _COUNT_ROUNDING

    scale = linearization.difference_scale(control.value, challenger.value) ** 2
    control_variance = variance * ratio(control.variance, unpooled) * scale
    return Contrast(
        control=linearization.to_metric(control.value),
        challenger=linearization.to_metric(challenger.value),
        variance=variance * scale,
        independent_variance=unpooled * scale,
        control_variance=control_variance,
        covariance=-control_variance,
        n=spread.n,
        events=expected_events,
        design_effect=design_effect,
        insufficient=_first_failing(failing),
        fixed_p=fixed_p,
        fixed_test=np.select([groups > 0, np.isfinite(freedom)], ["t-test by groups", "Welch's t-test"], "z-test"),
        estimates=(a, b),
    )


def paired_contrast(
    strata: Strata, metric: int, linearization: Linearization, arm: int, for_equivalence: bool
) -> Contrast:
    """Compares the challenger `arm` with the control on the ids that both scored.

    A hard id is hard for both versions, so the difference varies much less than either value. `for_equivalence` says
    that this metric has a `min_effect`.
    """
    statistic, binning = metric_statistic(metric), linearization.binning
    a = ArmEstimate(strata, [version_code(arm, Role.PAIRED_CONTROL)], statistic, binning, None)
    b = ArmEstimate(strata, [version_code(arm)], statistic, binning, None)
    d, n = b.value - a.value, np.minimum(a.n, b.n)

    covariance, differing_ids = _read_pairs(strata, metric, arm, a, b)
    by_row = np.maximum(a.variance + b.variance - 2 * covariance, 0)
    clustered, groups = _clustered_variance(a.moments, b.moments)
    observed = np.where(groups > 0, clustered, by_row)
    observed = np.where(observed > _RELATIVE_ROUNDING * (a.variance + b.variance), observed, 0)
    design_effect = np.fmax(ratio(observed, by_row), 1) if binning.is_mean else np.ones(strata.sample_count)
    # The test uses the variance under "no difference". For a proportion that is McNemar's: differing ids / n².
    variance = ratio(observed * (n - 1) + d**2, n)

    is_share = is_proportion(a, b, linearization)
    is_mcnemar = is_share & ~(a.has_uneven_weights | b.has_uneven_weights)
    freedom = np.where(groups > 0, groups - 1, np.where(is_mcnemar, np.inf, n - 1))
    fixed_p = two_sided_p(d, np.where(is_mcnemar & (groups == 0), variance, observed), freedom)

    # Identical versions never reach 20 differing ids, and yet should be shown equivalent. A proportion is therefore
    # taken to differ on 20 at least. On 2,000 identical ids, that gives a standard error of √20 / 2,000 = 0.0022.
    has_floor = for_equivalence & is_share & (groups == 0)
    variance = np.where(has_floor, np.maximum(variance, ratio(MIN_DIFFERING_IDS, n**2)), variance)
    failing = _shared_guards(a, b, variance, design_effect)
    too_few_differ = differing_ids / design_effect < MIN_DIFFERING_IDS - _COUNT_ROUNDING
    failing[InsufficientData.DIFFERENCES] = too_few_differ & ~has_floor

    scale = linearization.difference_scale(a.value, b.value) ** 2
    max_covariance = np.sqrt(variance * a.variance)
    return Contrast(
        control=linearization.to_metric(a.value),
        challenger=linearization.to_metric(b.value),
        variance=variance * scale,
        independent_variance=(a.variance + b.variance) * scale,
        control_variance=a.variance * scale,
        covariance=np.clip((b.variance - a.variance - variance) / 2, -max_covariance, max_covariance) * scale,
        n=2 * n / design_effect,
        events=differing_ids / design_effect,
        design_effect=design_effect,
        insufficient=_first_failing(failing),
        fixed_p=fixed_p,
        fixed_test=np.select([groups > 0, is_mcnemar], ["t-test by groups", "McNemar's test"], "paired t-test"),
        estimates=(a, b),
    )


def guarded_sizes(a: ArmEstimate, b: ArmEstimate) -> Floats:
    """Returns each arm's `n` as it would be if its weights were as unequal as those of either arm.

    A small arm that has met no heavy row yet has a large effective size just because it lacks those rows. If 1,000 rows
    count as 200 in the control, 150 equal rows of a challenger count as 30 here.
    """
    sizes = np.array([a.n, b.n])
    if not a.cases.is_weighted:
        return sizes
    efficiency = np.array([ratio(arm.effective_rows, arm.cases.count) for arm in (a, b)])
    guarded: Floats = sizes * np.nan_to_num(ratio(np.fmin(*efficiency), efficiency))
    return guarded


def _expected_events(a: ArmEstimate, b: ArmEstimate) -> Floats:
    """Returns how many events the arm that expects fewer would have, if both arms had the pooled rate.

    Weights make events more or less telling than their share says. A rate of 1% among 2,000 cases is 20 events, but if
    each event weighs 20 times what other cases do, it is one.
    """
    zeros, ones = a.zeros + b.zeros, a.ones + b.ones
    event_share = 1 - ratio(np.maximum(zeros, ones), a.n + b.n)
    if not a.cases.is_weighted:
        return np.minimum(a.n, b.n) * event_share
    commonest = np.where(zeros >= ones, ZERO, ONE)
    events = [arm.histogram.cases_where(arm.histogram.cell != commonest[arm.histogram.group]) for arm in (a, b)]
    heaviness = [
        divide(own.squares * arm.cases.weight, own.weight * arm.cases.squares)
        for arm, own in zip((a, b), events, strict=True)
    ]
    # An arm with few events may not have met its heavy ones yet, so it goes by the heavier of the two arms.
    trusted = np.where([own.effective >= MIN_EVENTS for own in events], heaviness, np.maximum(*heaviness))
    expected: Floats = divide(guarded_sizes(a, b) * event_share, trusted).min(axis=0)
    return expected


def _read_pairs(strata: Strata, metric: int, arm: int, a: ArmEstimate, b: ArmEstimate) -> tuple[Floats, Floats]:
    """Returns the covariance of two paired means, and the number of ids on which the versions differ.

    An id also differs if it is a case for one version only, as for precision when only one predicts a positive.
    """
    statistic = joint_statistic(metric)
    joint, under_w2 = fold_excess(strata.select([version_code(arm, Role.JOINT)], statistic), statistic)

    def total(by_cell: Floats) -> Floats:
        return group_sum(strata.sample_of_stratum[joint.starts], by_cell, strata.sample_count)

    in_both = joint.cases.map(total)
    sum_a, sum_b, products = (total(under_w2[name]) for name in ("control", "challenger", "product"))
    centred = products - a.value * sum_b - b.value * sum_a + in_both.squares * a.value * b.value
    covariance = centred * influence_scale(a.cases) * influence_scale(b.cases)
    differing = (joint.cases * joint.read(statistic, "differs")).map(total) + (a.cases - in_both) + (b.cases - in_both)
    return covariance, differing.effective


def _clustered_variance(a: Moments, b: Moments) -> tuple[Floats, Ints]:
    """Returns the variance of the difference if unit groups are independent, and the number of unit groups in use.

    If 1,000 users each repeat the same outcome 4 times, this is 4 times the variance by row. Cases without a unit are
    taken as independent.
    """
    groups = ((a.group_weight + b.group_weight) > 0).sum(axis=1)
    influence = b.group_influence - a.group_influence
    between = ratio(groups * (influence**2).sum(axis=1) - influence.sum(axis=1) ** 2, np.maximum(groups - 1, 0))
    without_unit = a.variance - a.variance_in_groups + b.variance - b.variance_in_groups
    return np.where(groups > 0, between, 0) + np.maximum(without_unit, 0), groups


def is_proportion(a: ArmEstimate, b: ArmEstimate, linearization: Linearization) -> Bools:
    """Says whether the metric is a mean in which every value so far is 0 or 1."""
    zeros_and_ones = a.zeros + a.ones + b.zeros + b.ones
    return linearization.binning.is_mean & (zeros_and_ones >= (a.n + b.n) * (1 - _RELATIVE_ROUNDING))


def two_sided_p(difference: Floats, variance: Floats, degrees_of_freedom: Floats) -> Floats:
    p: Floats = 2 * stdtr(degrees_of_freedom, -np.abs(ratio(difference, np.sqrt(variance))))
    return p


def _shared_guards(
    a: ArmEstimate, b: ArmEstimate, variance: Floats, design_effect: Floats
) -> dict[InsufficientData, Bools]:
    """Marks the samples that fail each of the guards that both kinds of contrast have."""
    smaller = guarded_sizes(a, b).min(axis=0)
    rarest_class_count = np.minimum(a.influence.rarest, b.influence.rarest) / design_effect
    # The negated comparisons make NaN fail too.
    return {
        InsufficientData.CASES: ~(smaller >= MIN_CASES - _COUNT_ROUNDING),
        InsufficientData.UNITS: _has_too_few_units(a) | _has_too_few_units(b),
        InsufficientData.CLASSES: rarest_class_count < MIN_PER_CLASS - _COUNT_ROUNDING,
        InsufficientData.SPREAD: ~(variance * smaller > _RELATIVE_ROUNDING * np.maximum(a.value**2, b.value**2)),
    }


def _has_too_few_units(estimate: ArmEstimate) -> Bools:
    by_group, total = estimate.group_weight, estimate.cases.weight
    mostly_in_groups = 2 * by_group.sum(axis=1) > total
    too_few_groups = mostly_in_groups & ((by_group > 0).sum(axis=1) < MIN_GROUPS)
    too_few: Bools = too_few_groups | (by_group.max(axis=1) > MAX_GROUP_SHARE * total)
    return too_few


def _first_failing(failing: dict[InsufficientData, Bools]) -> Ints:
    guards = sorted(failing)
    return np.select([failing[guard] for guard in guards], guards, InsufficientData.NONE)
