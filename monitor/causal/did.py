"""Estimates a difference in differences: how much more the treated group changed than the control group.

If the treated go from 10 to 15 and the controls from 8 to 10, the effect is 3. The standard error treats units, periods
or rows as independent, whichever the data allow. A placebo test looks for diverging trends before the change.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from monitor.causal.effect import Column, Effect
from monitor.core.arrays import Array, Bools, Floats, Ints, group_sum, ratio
from monitor.core.errors import UserError
from monitor.core.times import DAY

GROUPS = ("control_before", "control_after", "treated_before", "treated_after")
"""The four subsets of the rows: the control group and the treated group, each before and after the change."""
MIN_PERIODS = 3
"""The periods needed on each side of the change, to compute the standard error from the groups' gap by period."""
MIN_UNITS, MANY_UNITS = 5, 15
"""With MIN_UNITS in each group, errors are clustered by unit. With fewer than MANY_UNITS, a warning is given."""
MAX_TURNOVER = 0.2
"""A warning is given if a larger share of the units is seen only before or only after the change."""
MAX_AUTOCORRELATION = 0.3
_SIGNS = np.array([1, -1, -1, 1])
"""The weight of each of `GROUPS` in the effect."""

Errors = Literal["units", "periods", "rows"]


@dataclass(frozen=True)
class Difference:
    """The result. Its field names are keys of the command's JSON."""

    estimate: Effect
    errors: Errors  # what is taken to be independent
    means: dict[str, float]
    placebo: Effect | None
    warnings: list[str]


@dataclass(frozen=True)
class _Rows:
    outcome: Floats
    treated: Bools
    post: Bools
    unit: Ints
    period: Ints

    @property
    def group(self) -> Ints:
        """Each row's index in `GROUPS`."""
        return 2 * self.treated.astype(np.int64) + self.post

    @property
    def sizes(self) -> Ints:
        return np.bincount(self.group, minlength=len(GROUPS))

    @property
    def means(self) -> Floats:
        return group_sum(self.group, self.outcome, len(GROUPS)) / self.sizes

    @property
    def min_units_per_group(self) -> int:
        return min(len(np.unique(self.unit[self.treated == side])) for side in (False, True))

    def gaps(self) -> list[Floats]:
        """Returns the treated mean minus the control mean by period: one array before the change, and one after.

        Periods that lack one of the groups are left out.
        """
        periods, period_index = np.unique(self.period, return_inverse=True)
        cell, size = period_index * len(GROUPS) + self.group, len(periods) * len(GROUPS)
        means = ratio(group_sum(cell, self.outcome, size), np.bincount(cell, minlength=size)).reshape(-1, 2, 2)
        return [gap[~np.isnan(gap)] for gap in (means[:, 1] - means[:, 0]).T]


def difference_in_differences(
    outcome: Column, treated: Column, post: Column, unit: Column | None, time: Column | None
) -> Difference:
    """Estimates the effect on `outcome`. `treated` and `post` are boolean.

    Raises UserError if one of the four `GROUPS` has no rows.
    """
    size = len(outcome.values)
    units = np.unique(unit.values, return_inverse=True)[1] if unit else np.arange(size)
    periods = _periods(time.values, post.values) if time else post.values.astype(np.int64)
    rows = _Rows(outcome.values, treated.values, post.values, units, periods)
    if not rows.sizes.all():
        group = int(rows.sizes.argmin())
        raise UserError(
            f"No usable row has {treated.name} = {group // 2} and {post.name} = {group % 2}. {treated.name} must mark "
            f"the treated group at all times, and {post.name} the time after the change in both groups."
        )
    errors = _choose_errors(rows, clustered=unit is not None)
    placebo = _placebo(rows, errors)
    warnings = [*_error_warnings(rows, errors, unit)]
    if unit:
        warnings += _unit_warnings(rows, unit)
    if placebo is None:
        warnings.append(
            "The estimate assumes that both groups had the same trend. "
            "To test this, give --time and more periods before the change."
        )
    elif placebo.p is not None and placebo.p < 0.05:
        warnings.append(
            f"The groups were moving apart before the change: a placebo finds {placebo.effect:.4g} "
            f"(p = {placebo.p:.2g}). The effect may only be that trend."
        )
    means = dict(zip(GROUPS, rows.means.tolist(), strict=True))
    return Difference(_estimate(rows, errors), errors, means, placebo, warnings)


def _periods(times: Array, post: Bools) -> Ints:
    """Returns each row's period: its day if that leaves MIN_PERIODS on each side, and otherwise its exact time.

    Days are preferred, since the rows of one day are seldom independent.
    """
    days: Ints = times // DAY
    return days if min(len(np.unique(days[post == side])) for side in (False, True)) >= MIN_PERIODS else times


def _choose_errors(rows: _Rows, clustered: bool) -> Errors:
    if clustered and rows.min_units_per_group >= MIN_UNITS:
        return "units"
    if min(map(len, rows.gaps())) >= MIN_PERIODS:
        return "periods"
    return "units" if clustered and rows.min_units_per_group > 1 else "rows"


def _estimate(rows: _Rows, errors: Errors) -> Effect:
    n = len(rows.outcome)
    if errors == "periods":
        # Welch's t (1947), on the gaps.
        before, after = gaps = rows.gaps()
        counts = np.array([len(gap) for gap in gaps])
        variances = np.array([gap.var(ddof=1) for gap in gaps]) / counts
        degrees_of_freedom = ratio(variances.sum() ** 2, (variances**2 / (counts - 1)).sum())
        return Effect.from_variance(after.mean() - before.mean(), variances.sum(), float(degrees_of_freedom), n)
    # The sandwich estimator of the saturated regression (Liang and Zeger, 1986), with Stata's small-sample factor.
    group, means = rows.group, rows.means
    cluster = np.unique(rows.unit, return_inverse=True)[1] if errors == "units" else np.arange(n)
    influence = np.bincount(cluster, (_SIGNS / rows.sizes)[group] * (rows.outcome - means[group]))
    clusters = len(influence)
    factor = clusters / (clusters - 1) * (n - 1) / (n - len(GROUPS)) if rows.sizes.min() > 1 else np.nan
    return Effect.from_variance(_SIGNS @ means, factor * (influence**2).sum(), clusters - 1, n)


def _placebo(rows: _Rows, errors: Errors) -> Effect | None:
    """Estimates the effect of a fake change halfway through the time before the real change. It should be near zero."""
    before = ~rows.post
    periods = np.unique(rows.period[before])
    fake_post = rows.period[before] >= periods[len(periods) // 2]
    early = _Rows(rows.outcome[before], rows.treated[before], fake_post, rows.unit[before], rows.period[before])
    if not early.sizes.all() or (errors == "periods" and min(map(len, early.gaps())) < 2):
        return None
    return _estimate(early, errors)


def _error_warnings(rows: _Rows, errors: Errors, unit: Column | None) -> Iterator[str]:
    if errors == "rows":
        remedy = f"A group has only one {unit.name}, so give --time." if unit else "If units repeat, give --unit."
        yield f"The interval assumes that the rows are independent, and is too narrow if they are not. {remedy}"
    elif errors == "units" and rows.min_units_per_group < MANY_UNITS:
        yield f"One group has only {rows.min_units_per_group} units, so the interval is likely too narrow."
    elif errors == "periods":
        residuals = [gap - gap.mean() for gap in rows.gaps()]
        autocorrelation = ratio(
            sum(residual[1:] @ residual[:-1] for residual in residuals),
            np.sum([residual @ residual for residual in residuals]),
        )
        if autocorrelation > MAX_AUTOCORRELATION:
            yield (
                "The gap between the groups carries over from one period to the next "
                f"(autocorrelation {autocorrelation:.2f}), so the interval is too narrow. Use longer periods."
            )


def _unit_warnings(rows: _Rows, unit: Column) -> Iterator[str]:
    if both := len(np.intersect1d(rows.unit[rows.treated], rows.unit[~rows.treated])):
        yield f"{both:,} values of {unit.name} are in both the treated and the control group."
    turnover = len(np.setxor1d(rows.unit[rows.post], rows.unit[~rows.post])) / len(np.unique(rows.unit))
    if turnover > MAX_TURNOVER:
        yield (
            f"{turnover:.0%} of the values of {unit.name} occur only before or only after the change, "
            "so the groups may have changed."
        )
