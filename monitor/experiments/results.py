"""Builds an experiment's section of the report from its latest analysis.

The typed dictionaries are the report's public JSON, and docs/experiments.md explains each key. Times are ISO 8601 in
UTC, and None stands for a number that is undefined.
"""

import math
from collections.abc import Mapping
from typing import Literal, TypedDict

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.aggregates.tally import Tally
from monitor.core.arrays import Floats, ratio
from monitor.core.times import SECOND, iso
from monitor.experiments.analysis import InterimAnalysis, TestResult, TestStatus
from monitor.experiments.buckets import ExperimentBuckets
from monitor.experiments.cells import (
    AGREEMENT,
    CONSENSUS,
    CONTROL,
    PAIRS,
    fold_excess,
    metric_statistic,
    version_code,
    version_codes_of_arm,
)
from monitor.experiments.contrast import Adjustment
from monitor.experiments.daily import DailyEffect
from monitor.experiments.diagnostics import diagnose
from monitor.experiments.estimates import ArmEstimate, Strata
from monitor.experiments.state import ExperimentState, Verdict
from monitor.experiments.templates import waiting_for
from monitor.stats.intervals import Z, weighted_proportion
from monitor.stats.scores import influence_scale
from monitor.stats.sequential import p_value

MAX_GROWTH = 1000
"""If a difference would show only with this many times the data so far, it is too near 0 to give a time for it."""


class Covariate(TypedDict):
    """A metric's covariate, in one challenger and in the control."""

    field: str
    applied: bool
    control_mean: float | None
    mean: float | None
    control_missing: int
    missing: int
    balance_p: float | None
    unadjusted_difference: float | None


class Comparison(TypedDict):
    """One metric of one challenger against the control."""

    control: float | None
    value: float | None
    difference: float | None
    low: float | None
    high: float | None
    relative: float | None
    relative_low: float | None
    relative_high: float | None
    p: float
    fixed_p: float | None
    fixed_test: str
    verdict: TestStatus | Literal["invalid"]
    equivalent: bool
    detectable: float | None
    n: int
    control_n: int
    effective_n: int
    control_effective_n: int
    design_effect: float | None
    waiting_for: str | None
    variance_saved: float | None
    covariate: Covariate | None


class SampleRatio(TypedDict):
    mismatch: bool
    p: float
    planned: dict[str, float]
    units: dict[str, int]
    shares: dict[str, float | None]


class ArmTraffic(TypedDict):
    predictions: int
    units: int
    mature: int
    compared: int  # the mature predictions from times, or of ids, that the arm shared with another arm


class AATest(TypedDict):
    quiet: bool | None  # whether the halves of the control differ in no metric; None until a metric can be tested
    p: dict[str, float | None]


class Rate(TypedDict):
    """A value with its classical 95% confidence interval."""

    value: float | None
    low: float | None
    high: float | None
    n: int


class Day(Rate):
    start: str


class Diagnostic(TypedDict):
    kind: str
    text: str


class Result(TypedDict):
    """One experiment in the report."""

    model: str
    control: str
    metrics: list[str]
    paired: bool
    alpha: float
    min_effect: float | None
    verdict: Verdict
    winner: str | None
    decided: str | None
    summary: str
    start: str | None
    end: str | None
    ended: bool
    mature_until: str | None
    seconds_left: float | None
    sample_ratio: SampleRatio | None
    traffic: dict[str, ArmTraffic]
    outside: int
    units_in_two_arms: int
    strata: int
    arms: dict[str, dict[str, Comparison]]
    aa: AATest
    by_day: dict[str, list[Day]]
    agreement: dict[str, Rate] | None
    consensus: dict[str, Rate] | None
    warnings: list[Diagnostic]


def build_result(
    analysis: InterimAnalysis,
    state: ExperimentState,
    summary: str,
    buckets: ExperimentBuckets,
    daily_effects: Mapping[str, DailyEffect] | None,
) -> Result:
    """Describes an analysis for the report.

    If the predictions have no timestamps, `daily_effects` is None, and every time in the result is None too.
    """
    settings, decision, timed = analysis.settings, state.decision, daily_effects is not None
    verdict = _verdict(analysis, state)
    start = settings.start if settings.start is not None else next(iter(analysis.allocation.starts.tolist()), None)
    time_left = _time_left(analysis) if timed and verdict == "running" else None
    has_consensus = settings.paired and analysis.design.model.ml_task.has_single_label
    traffic = _traffic(analysis)
    mature, compared = [arm["mature"] for arm in traffic.values()], [arm["compared"] for arm in traffic.values()]
    warnings = diagnose(analysis, state, daily_effects, mature, compared)

    def format_time(time: int | None) -> str | None:
        return iso(time) if timed and time is not None else None

    return {
        "model": settings.model,
        "control": settings.control,
        "metrics": list(settings.metrics),
        "paired": settings.paired,
        "alpha": settings.alpha,
        "min_effect": settings.min_effect,
        "verdict": verdict,
        "winner": decision.winner if decision else None,
        "decided": format_time(decision.time if decision else None),
        "summary": summary,
        "start": format_time(start),
        "end": format_time(settings.end),
        "ended": analysis.has_ended,
        "mature_until": format_time(state.mature_until),
        "seconds_left": None if time_left is None else time_left / SECOND,
        "sample_ratio": _sample_ratio(analysis, state.mismatch),
        "traffic": traffic,
        "outside": state.outside,
        "units_in_two_arms": state.units_in_two_arms,
        "strata": len(analysis.edges[1:]),
        "arms": {
            arm: {
                name: _comparison(result, analysis.alpha_per_test, state.mismatch, settings.covariates.get(name))
                for name, result in zip(settings.metrics, by_metric, strict=True)
            }
            for arm, by_metric in analysis.results.items()
        },
        "aa": _aa_test(analysis),
        "by_day": {arm: _days(effect) for arm, effect in (daily_effects or {}).items()},
        "agreement": _agreement(analysis.arms, buckets.total(settings.end)) if settings.paired else None,
        "consensus": _consensus(analysis) if has_consensus else None,
        "warnings": [{"kind": kind, "text": text} for kind, text in warnings],
    }


def _verdict(analysis: InterimAnalysis, state: ExperimentState) -> Verdict:
    if state.mismatch:
        return "invalid"
    if state.decision:
        return state.decision.verdict
    return "running" if analysis.is_testable else "collecting"


def _json_number(number: Floats | float) -> float | None:
    """Returns a number, or the one entry of an array, as a float. NaN and infinity become None."""
    value = float(np.ravel(number)[0])
    return value if math.isfinite(value) else None


def _rate(value: Floats | float, variance: Floats | float, n: float) -> Rate:
    margin = Z * np.sqrt(np.where(np.asarray(variance) > 0, variance, np.nan))
    low, high = _json_number(value - margin), _json_number(value + margin)
    return {"value": _json_number(value), "low": low, "high": high, "n": round(n)}


def _comparison(result: TestResult, alpha: float, mismatch: bool, covariate: str | None) -> Comparison:
    contrast, sequence = result.test.contrast, result.test.sequence
    margin, adjustment = sequence.margin(alpha), contrast.adjustment
    saved = 1 - ratio(sequence.variance, adjustment.unadjusted.variance) if adjustment else np.nan
    relative, relative_low, relative_high = map(_json_number, contrast.relative(margin))
    control_n, n = (round(float(estimate.rows[0])) for estimate in contrast.estimates)
    control_effective_n, effective_n = (round(float(estimate.effective_rows[0])) for estimate in contrast.estimates)
    return {
        "control": _json_number(contrast.control),
        "value": _json_number(contrast.challenger),
        "difference": _json_number(contrast.difference),
        "low": _json_number(contrast.difference - margin),
        "high": _json_number(contrast.difference + margin),
        "relative": relative,
        "relative_low": relative_low,
        "relative_high": relative_high,
        "p": result.p,
        "fixed_p": _json_number(contrast.fixed_p),
        "fixed_test": str(contrast.fixed_test[0]),
        "verdict": "invalid" if mismatch else result.status,
        "equivalent": result.evidence.equivalent and not mismatch,
        "detectable": _json_number(sequence.detectable(alpha)),
        "n": n,
        "control_n": control_n,
        "effective_n": effective_n,
        "control_effective_n": control_effective_n,
        "design_effect": _json_number(np.where(contrast.variance > 0, contrast.design_effect, np.nan)),
        "waiting_for": waiting_for(result),
        "variance_saved": _json_number(saved),
        "covariate": _covariate(covariate, adjustment) if covariate and adjustment else None,
    }


def _covariate(field: str, adjustment: Adjustment) -> Covariate:
    control_mean, mean = map(_json_number, adjustment.means)
    control_missing, missing = (round(float(count[0])) for count in adjustment.missing)
    return {
        "field": field,
        "applied": adjustment.is_applied,
        "control_mean": control_mean,
        "mean": mean,
        "control_missing": control_missing,
        "missing": missing,
        "balance_p": _json_number(adjustment.balance_p),
        "unadjusted_difference": _json_number(adjustment.unadjusted.difference),
    }


def _sample_ratio(analysis: InterimAnalysis, mismatch: bool) -> SampleRatio | None:
    if not (test := analysis.sample_ratio):
        return None
    return {
        "mismatch": mismatch,
        "p": float(p_value(np.array(test.log_evidence))),
        "planned": dict(zip(analysis.arms, test.planned.tolist(), strict=True)),
        "units": dict(zip(analysis.arms, map(round, test.units), strict=True)),
        "shares": dict(zip(analysis.arms, map(_json_number, ratio(test.shares, test.shares.sum())), strict=True)),
    }


def _traffic(analysis: InterimAnalysis) -> dict[str, ArmTraffic]:
    strata, allocation, arms = analysis.strata, analysis.allocation, range(len(analysis.arms))
    mature = np.array([strata.counts(version_codes_of_arm(arm)) for arm in arms])  # by arm and stratum
    if analysis.settings.paired:
        # Pairs are counted under the challengers. The control shows the count of the challenger that has the most.
        compared = np.array([strata.counts([version_code(arm)], PAIRS) for arm in arms]).sum(axis=1)
        compared[CONTROL] = compared.max()
    else:
        is_shared = (mature[CONTROL] > 0) & (mature[1:].sum(axis=0) > 0)
        compared = (mature * is_shared).sum(axis=1)
    counts = np.array([allocation.predictions.sum(axis=0), allocation.units.sum(axis=0), mature.sum(axis=1), compared])
    by_arm = zip(analysis.arms, np.rint(counts).astype(int).T.tolist(), strict=True)
    return {
        name: {"predictions": predictions, "units": units, "mature": mature_count, "compared": compared_count}
        for name, (predictions, units, mature_count, compared_count) in by_arm
    }


def _aa_test(analysis: InterimAnalysis) -> AATest:
    results = dict(zip(analysis.settings.metrics, analysis.aa_results, strict=True))
    tested = {name: result for name, result in results.items() if result.status != "collecting"}
    return {
        "quiet": not any(result.is_significant for result in tested.values()) if tested else None,
        "p": {name: tested[name].p if name in tested else None for name in results},
    }


def _days(effect: DailyEffect) -> list[Day]:
    days = zip(effect.starts.tolist(), effect.difference, effect.variance, effect.n, strict=True)
    return [{"start": iso(start), **_rate(difference, variance, n)} for start, difference, variance, n in days]


def _agreement(arms: list[str], cells: Cells) -> dict[str, Rate]:
    """Returns each challenger's agreement with the control. It needs no labels, so `cells` need not be mature."""
    rates: dict[str, Rate] = {}
    strata = Strata.one_sample([cells.select(AGREEMENT)])
    for arm, name in enumerate(arms[1:], 1):
        pairs, under_w2 = fold_excess(strata.select([version_code(arm)], AGREEMENT), AGREEMENT)
        cases = pairs.cases.map(lambda each: each.sum(keepdims=True)).cleaned()
        total, squares = (pairs.read(AGREEMENT, column).sum(keepdims=True) for column in ("value", "squared"))
        mean, total_w2 = ratio(total, cases.weight), under_w2["value"].sum(keepdims=True)
        spread = under_w2["squared"].sum() - 2 * mean * total_w2 + mean**2 * cases.squares
        # Equal values leave only rounding error, and have no interval.
        spread = np.where(spread > 1e-13 * total_w2, spread, 0)
        rates[name] = _rate(mean, spread * influence_scale(cases) ** 2, cases.count[0])
        if total == squares:
            # Every pair agrees wholly or not at all. A proportion's interval has a width even if all pairs agree.
            share = weighted_proportion(Tally(total, total, total_w2), cases)
            rates[name] |= {"low": _json_number(share.low), "high": _json_number(share.high)}
    return rates


def _consensus(analysis: InterimAnalysis) -> dict[str, Rate]:
    """Returns each metric of the combined prediction of all versions."""
    rates = {}
    for metric, name in enumerate(analysis.settings.metrics):
        linearization, codes = analysis.design.linearizations[metric], [version_code(CONSENSUS)]
        estimate = ArmEstimate(analysis.strata, codes, metric_statistic(metric), linearization.binning, None)
        variance = estimate.variance * linearization.difference_scale(estimate.value, estimate.value) ** 2
        rates[name] = _rate(linearization.to_metric(estimate.value), variance, estimate.count[0])
        if name in analysis.design.incomparable:
            rates[name] |= {"value": None, "low": None, "high": None}
    return rates


def _time_left(analysis: InterimAnalysis) -> float | None:
    """Predicts the time until the first challenger is decided or `end` is mature, whichever is sooner.

    A challenger is decided once `min_effect` is detectable or, if that is not set, once its present difference is. If
    that takes 3 times the data of the 2 days so far, 4 days are left. A challenger with no traffic since the last
    mature stratum began is ignored.
    """
    if not analysis.edges:
        return None
    settings, allocation, elapsed = analysis.settings, analysis.allocation, analysis.shared_duration
    recent_predictions = allocation.predictions[allocation.starts >= analysis.edges[-2]].sum(axis=0)
    growths = []
    for (deciding, *_), is_running in zip(analysis.results.values(), recent_predictions[1:], strict=True):
        if not is_running:
            continue
        effect = settings.min_effect or abs(deciding.gain)
        growth = 1.0 if deciding.is_significant else deciding.test.sequence.growth(effect, analysis.alpha_per_test)
        if growth and growth < MAX_GROWTH:
            growths.append(growth)
    waits = []
    if growths and elapsed:
        waits.append(max(elapsed * (min(growths) - 1), settings.min_duration - elapsed))
    if settings.end is not None:
        waits.append(settings.end - analysis.mature_until)
    return max(min(waits), 0) if waits else None
