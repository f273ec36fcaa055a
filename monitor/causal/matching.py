"""Estimates the effect on the treated by propensity-score matching.

A logistic regression on the covariates gives each row's odds of being treated. Each treated row is then compared with
the control whose odds are nearest. A control may be matched several times.
"""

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
"""A tiny penalty, which lets the fit converge where covariates are collinear or a category is in one group only."""
MAX_IMBALANCE = 0.1
"""A warning is given if a covariate differs by more standard deviations than this after matching."""
MAX_OFF_SUPPORT = 0.05
"""A warning is given if a larger share of the treated cannot be matched."""
MIN_CONTROLS_PER_TREATED = 0.2
"""A warning is given if the effective number of controls per treated row is lower."""


@dataclass(frozen=True)
class Balance:
    """A covariate's treated mean minus its control mean, before and after matching.

    The unit is the standard deviation among the treated.
    """

    before: float | None
    after: float | None


@dataclass(frozen=True)
class Matching:
    """The result. Its field names are keys of the command's JSON."""

    estimate: Effect
    naive: float  # the plain difference of the means
    treated: int  # the treated rows that were matched
    off_support: int  # the treated rows whose odds lie outside the range of the controls
    controls: int
    controls_used: int
    balance: dict[str, Balance]
    warnings: list[str]


def match(outcome: Column, treated: Column, covariates: Sequence[Column]) -> Matching:
    """Estimates the effect on `outcome`.

    Raises UserError if a group has under two rows, or if the groups do not overlap.
    """
    y, is_treated = outcome.values, treated.values
    for side in (1, 0):
        if np.count_nonzero(is_treated == side) < 2:
            raise UserError(f"Fewer than two usable rows have {treated.name} = {side}.")
    terms = [term for covariate in covariates for term in _encode_covariate(covariate)]
    x = np.column_stack([term.values for term in terms])
    odds = _log_odds(x, is_treated)
    control_odds = odds[~is_treated]
    matched = is_treated & (odds >= control_odds.min()) & (odds <= control_odds.max())
    if np.count_nonzero(matched) < 2:
        raise UserError(
            f"{_separators(covariates, is_treated)} the treated from the controls perfectly, so none can be matched. "
            "Leave out any covariate that the treatment affects, or find controls that are more like the treated."
        )
    match_weights = np.zeros(len(y))
    match_weights[~is_treated] = _match_weights(odds[matched], control_odds)

    n, used = int(matched.sum()), int(np.count_nonzero(match_weights))
    control_mean, effective_controls = np.average(y, weights=match_weights), n**2 / float(match_weights @ match_weights)
    control_variance = ratio(
        np.average((y - control_mean) ** 2, weights=match_weights), np.array(1 - 1 / effective_controls)
    )
    variance = y[matched].var(ddof=1) / n + control_variance / effective_controls
    estimate = Effect.from_variance(
        y[matched].mean() - control_mean, variance, min(n, effective_controls) - 1, n + used
    )

    scale = np.where(np.ptp(x[is_treated], axis=0) > 0, x[is_treated].std(axis=0, ddof=1), x.std(axis=0))
    before = ratio(x[is_treated].mean(axis=0) - x[~is_treated].mean(axis=0), scale * (np.ptp(x, axis=0) > 0))
    after = ratio(
        x[matched].mean(axis=0) - np.average(x, axis=0, weights=match_weights), scale * (np.ptp(x, axis=0) > 0)
    )
    balance = {
        term.name: Balance(*(None if np.isnan(gap) else float(gap) for gap in gaps))
        for term, *gaps in zip(terms, before, after, strict=True)
    }
    dropped = int(is_treated.sum()) - n
    naive = float(y[is_treated].mean() - y[~is_treated].mean())
    warnings = list(_warnings(balance, n, dropped, effective_controls))
    return Matching(estimate, naive, n, dropped, len(control_odds), used, balance, warnings)


def _encode_covariate(covariate: Column) -> list[Column]:
    """Returns a numeric covariate as it is, and a text covariate as one indicator column per category."""
    if covariate.values.dtype.kind == "f":
        return [covariate]
    categories = np.unique(covariate.values)
    if len(categories) > MAX_CATEGORIES:
        raise UserError(f"{covariate.name} is text with {len(categories):,} values; the maximum is {MAX_CATEGORIES}.")
    return [Column(f"{covariate.name}={text}", (covariate.values == text) * 1.0) for text in categories]


def _log_odds(x: Floats, treated: Bools) -> Floats:
    """Fits a logistic regression, and returns each row's log odds of being treated.

    Equal rows are fitted as one, so that they tie exactly in whatever order they come.
    """
    distinct, distinct_index = np.unique(x, axis=0, return_inverse=True)
    rows, hits = np.bincount(distinct_index), np.bincount(distinct_index, treated)
    scale = np.where(np.ptp(distinct, axis=0) > 0, distinct.std(axis=0), 1)
    design = np.column_stack([np.ones(len(distinct)), (distinct - distinct.mean(axis=0)) / scale])

    def loss(weights: Floats) -> tuple[float, Floats]:
        odds = design @ weights
        value = rows @ np.logaddexp(0, odds) - hits @ odds + RIDGE * weights @ weights / 2
        return float(value), design.T @ (rows * expit(odds) - hits) + RIDGE * weights

    def loss_hessian(weights: Floats) -> Floats:
        probability = expit(design @ weights)
        hessian: Floats = design.T * (rows * probability * (1 - probability)) @ design + RIDGE * np.eye(len(weights))
        return hessian

    fit = minimize(loss, np.zeros(design.shape[1]), jac=True, hess=loss_hessian, method="trust-exact", tol=1e-7)
    odds: Floats = (design @ fit.x)[distinct_index]
    return odds


def _match_weights(treated_odds: Floats, control_odds: Floats) -> Floats:
    """Counts how often each control is the nearest to a treated row. Controls that tie share a match."""
    distinct, distinct_index, ties = np.unique(control_odds, return_inverse=True, return_counts=True)
    nearest = np.searchsorted((distinct[1:] + distinct[:-1]) / 2, treated_odds)
    match_weights: Floats = (np.bincount(nearest, minlength=len(distinct)) / ties)[distinct_index]
    return match_weights


def _separators(covariates: Sequence[Column], treated: Bools) -> str:
    """Returns the start of an error message, which names the covariates that separate the two groups."""
    for covariate in covariates:
        a, b = covariate.values[treated], covariate.values[~treated]
        if (a.min() > b.max() or a.max() < b.min()) if a.dtype.kind == "f" else not len(np.intersect1d(a, b)):
            return f"{covariate.name} separates"
    return f"Together, {', '.join(covariate.name for covariate in covariates)} separate"


def _warnings(balance: dict[str, Balance], matched: int, dropped: int, effective_controls: float) -> Iterator[str]:
    if uneven := [
        f"{name} ({term_balance.after:+.2f})"
        for name, term_balance in balance.items()
        if abs(term_balance.after or 0) > MAX_IMBALANCE
    ]:
        yield (
            f"The matched groups still differ in {', '.join(uneven)}, which may be part of the effect. "
            "Add columns with the squares or products of these covariates."
        )
    if dropped > MAX_OFF_SUPPORT * (matched + dropped):
        yield (
            f"{dropped / (matched + dropped):.0%} of the treated rows have no similar control. "
            "The effect is estimated without them."
        )
    if effective_controls < MIN_CONTROLS_PER_TREATED * matched:
        yield f"A few controls are matched to most of the treated rows. They count as {effective_controls:.0f} rows."
