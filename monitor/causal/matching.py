"""Propensity-score matching: the effect on the treated, each held against the control that was as likely to be."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from monitor.causal.effect import Column, Effect
from monitor.core.arrays import Bools, Floats, ratio
from monitor.core.errors import UserError

MAX_CATEGORIES = 100
RIDGE = 1e-6
"""Only so that the fit ends where covariates are collinear, or a category is in one group alone."""
MAX_IMBALANCE = 0.1
MAX_OFF_SUPPORT = 0.05
MIN_CONTROLS_PER_TREATED = 0.2


@dataclass(frozen=True)
class Balance:
    """Treated minus control, in standard deviations of the treated."""

    before: float | None
    after: float | None


@dataclass(frozen=True)
class Matching:
    estimate: Effect
    naive: float  # the plain difference of the means
    treated: int  # that were matched
    off_support: int  # treated, with no control as likely or as unlikely to be
    controls: int
    controls_used: int
    balance: dict[str, Balance]
    warnings: list[str]


def match(outcome: Column, treated: Column, covariates: Sequence[Column]) -> Matching:
    """Raises UserError for an empty group, and where the groups do not overlap."""
    y, is_treated = outcome.values, treated.values
    for side in (1, 0):
        if np.count_nonzero(is_treated == side) < 2:
            raise UserError(f"Fewer than two usable rows have {treated.name} = {side}.")
    terms = [term for covariate in covariates for term in _terms(covariate)]
    x = np.column_stack([term.values for term in terms])
    odds = _log_odds(x, is_treated)
    of_controls = odds[~is_treated]
    matched = is_treated & (odds >= of_controls.min()) & (odds <= of_controls.max())
    if np.count_nonzero(matched) < 2:
        raise UserError(
            f"{_separating(covariates, is_treated)} the treated from the controls perfectly, so none can be matched. "
            "Leave out whatever follows from the treatment, or find controls that are more like the treated."
        )
    uses = np.zeros(len(y))
    uses[~is_treated] = _uses(odds[matched], of_controls)

    n, used = int(matched.sum()), int(np.count_nonzero(uses))
    control_mean, effective = np.average(y, weights=uses), n**2 / float(uses @ uses)
    control_variance = ratio(np.average((y - control_mean) ** 2, weights=uses), np.array(1 - 1 / effective))
    variance = y[matched].var(ddof=1) / n + control_variance / effective
    estimate = Effect.of(y[matched].mean() - control_mean, variance, min(n, effective) - 1, n + used)

    scale = np.where(np.ptp(x[is_treated], axis=0) > 0, x[is_treated].std(axis=0, ddof=1), x.std(axis=0))
    before = ratio(x[is_treated].mean(axis=0) - x[~is_treated].mean(axis=0), scale * (np.ptp(x, axis=0) > 0))
    after = ratio(x[matched].mean(axis=0) - np.average(x, axis=0, weights=uses), scale * (np.ptp(x, axis=0) > 0))
    balance = {
        term.name: Balance(*(None if np.isnan(gap) else float(gap) for gap in gaps))
        for term, *gaps in zip(terms, before, after, strict=True)
    }
    dropped = int(is_treated.sum()) - n
    naive = float(y[is_treated].mean() - y[~is_treated].mean())
    warnings = list(_warnings(balance, n, dropped, effective))
    return Matching(estimate, naive, n, dropped, len(of_controls), used, balance, warnings)


def _terms(covariate: Column) -> list[Column]:
    if covariate.values.dtype.kind == "f":
        return [covariate]
    categories = np.unique(covariate.values)
    if len(categories) > MAX_CATEGORIES:
        raise UserError(f"{covariate.name} is text with {len(categories):,} values; the most is {MAX_CATEGORIES}.")
    return [Column(f"{covariate.name}={text}", (covariate.values == text) * 1.0) for text in categories]


def _log_odds(x: Floats, treated: Bools) -> Floats:
    """By logistic regression. Equal rows are fitted as one, so that they tie exactly, in whatever order they come."""
    distinct, which = np.unique(x, axis=0, return_inverse=True)
    rows, hits = np.bincount(which), np.bincount(which, treated)
    scale = np.where(np.ptp(distinct, axis=0) > 0, distinct.std(axis=0), 1)
    design = np.column_stack([np.ones(len(distinct)), (distinct - distinct.mean(axis=0)) / scale])

    def loss(weights: Floats) -> tuple[float, Floats]:
        odds = design @ weights
        value = rows @ np.logaddexp(0, odds) - hits @ odds + RIDGE * weights @ weights / 2
        return float(value), design.T @ (rows * expit(odds) - hits) + RIDGE * weights

    def curvature(weights: Floats) -> Floats:
        chance = expit(design @ weights)
        found: Floats = design.T * (rows * chance * (1 - chance)) @ design + RIDGE * np.eye(len(weights))
        return found

    fit = minimize(loss, np.zeros(design.shape[1]), jac=True, hess=curvature, method="trust-exact", tol=1e-7)
    odds: Floats = (design @ fit.x)[which]
    return odds


def _uses(of_treated: Floats, of_controls: Floats) -> Floats:
    """How often each control is the nearest. Controls that tie share a match."""
    distinct, which, ties = np.unique(of_controls, return_inverse=True, return_counts=True)
    nearest = np.searchsorted((distinct[1:] + distinct[:-1]) / 2, of_treated)
    uses: Floats = (np.bincount(nearest, minlength=len(distinct)) / ties)[which]
    return uses


def _separating(covariates: Sequence[Column], treated: Bools) -> str:
    for covariate in covariates:
        a, b = covariate.values[treated], covariate.values[~treated]
        if (a.min() > b.max() or a.max() < b.min()) if a.dtype.kind == "f" else not len(np.intersect1d(a, b)):
            return f"{covariate.name} separates"
    return f"Together, {', '.join(covariate.name for covariate in covariates)} separate"


def _warnings(balance: dict[str, Balance], matched: int, dropped: int, effective: float) -> Iterator[str]:
    if uneven := [
        f"{name} ({each.after:+.2f})" for name, each in balance.items() if abs(each.after or 0) > MAX_IMBALANCE
    ]:
        yield (
            f"The matched groups still differ in {', '.join(uneven)}, which may be part of the effect. "
            "Add columns for squares or products of those."
        )
    if dropped > MAX_OFF_SUPPORT * (matched + dropped):
        yield f"{dropped / (matched + dropped):.0%} of the treated are like no control. The effect is on the rest."
    if effective < MIN_CONTROLS_PER_TREATED * matched:
        yield f"A few controls stand for most of the treated: they weigh as much as {effective:.0f} would."
