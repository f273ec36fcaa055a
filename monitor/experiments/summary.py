"""An experiment's part of the report, from its latest look.

A look as the report's plain numbers.
"""

import math
from collections.abc import Mapping

import numpy as np

from monitor.core.arrays import Floats, ratio
from monitor.core.times import MAX_TIME, MIN_TIME, SECOND, iso
from monitor.experiments import templates
from monitor.experiments.analysis import InterimAnalysis, TestResult
from monitor.experiments.arm_cells import AGREEMENT, CONSENSUS, PAIRS, code, metric_statistic
from monitor.experiments.buckets import ExperimentBuckets
from monitor.experiments.contrast import HALVES, Contrast
from monitor.experiments.days import Daily
from monitor.experiments.diagnostics import cautions
from monitor.experiments.estimates import ArmEstimate
from monitor.experiments.results import ArmTraffic, Comparison, Day, Halves, Rate, Result, SampleRatio
from monitor.experiments.state import ExperimentState, Verdict
from monitor.stats.intervals import Z, proportion
from monitor.stats.sequential import p_value

LONGEST_WAIT = 1000
"""Times the span so far. Past that, a difference is too near zero to say when it will show."""


def _plain(number: Floats | float) -> float | None:
    found = float(np.ravel(number)[0])
    return found if math.isfinite(found) else None


def _rate(value: Floats | float, variance: Floats | float, n: float) -> Rate:
    margin = Z * np.sqrt(np.where(np.asarray(variance) > 0, variance, np.nan))
    return {"value": _plain(value), "low": _plain(value - margin), "high": _plain(value + margin), "n": round(n)}


def _comparison(judged: TestResult, look: InterimAnalysis) -> Comparison:
    c, precision = judged.test.contrast, judged.test.precision
    margin = precision.margin(look.alpha_each)
    relative, relative_low, relative_high = map(_plain, c.relative(margin))
    return {
        "control": _plain(c.control),
        "value": _plain(c.value),
        "difference": _plain(c.difference),
        "low": _plain(c.difference - margin),
        "high": _plain(c.difference + margin),
        "relative": relative,
        "relative_low": relative_low,
        "relative_high": relative_high,
        "p": judged.p,
        "fixed_p": _plain(c.fixed_p),
        "fixed_test": str(c.fixed_test[0]),
        "verdict": judged.standing,
        "equivalent": judged.evidence.equivalent,
        "detectable": _plain(precision.detectable(look.alpha_each)),
        "n": _cases(c, 1),
        "control_n": _cases(c, 0),
        "design_effect": _plain(np.where(c.variance > 0, c.design_effect, np.nan)),
        "waiting_for": templates.waiting_for(judged),
    }


def _cases(contrast: Contrast, side: int) -> int:
    return round(float(contrast.sides[side].rows.n[0]))


def sample_ratio(look: InterimAnalysis, mismatch: bool) -> SampleRatio | None:
    if not (split := look.split):
        return None
    return {
        "mismatch": mismatch,
        "p": float(p_value(np.array(split.log_evidence))),
        "planned": dict(zip(look.arms, split.planned.tolist(), strict=True)),
        "units": dict(zip(look.arms, map(round, split.units), strict=True)),
    }


def _traffic(look: InterimAnalysis) -> dict[str, ArmTraffic]:
    samples, allocation = look.samples, look.allocation
    mature = np.array([samples.by_piece([code(arm)] if arm else HALVES) for arm in range(len(look.arms))])
    if look.design.settings.paired:
        compared = np.array([samples.by_piece([code(arm)], PAIRS) for arm in range(len(look.arms))]).sum(axis=1)
        compared[0] = compared.max()
    else:
        compared = (mature * ((mature[0] > 0) & (mature[1:].sum(axis=0) > 0))).sum(axis=1)
    counts = np.array([allocation.predictions.sum(axis=0), allocation.units.sum(axis=0), mature.sum(axis=1), compared])
    return {
        arm: {"predictions": predictions, "units": units, "mature": old, "compared": used}
        for arm, (predictions, units, old, used) in zip(look.arms, np.rint(counts).astype(int).T.tolist(), strict=True)
    }


def halves(look: InterimAnalysis) -> Halves:
    tested = [each for each in look.halves if each.standing != "collecting"]
    names = look.design.settings.metrics
    return {
        "quiet": all(each.standing == "undecided" for each in tested) if tested else None,
        "p": {name: None if j.standing == "collecting" else j.p for name, j in zip(names, look.halves, strict=True)},
    }


def by_day(daily: Daily) -> list[Day]:
    rows = zip(daily.starts.tolist(), daily.difference, daily.variance, daily.n, strict=True)
    return [{"start": iso(start), **_rate(difference, variance, n)} for start, difference, variance, n in rows]


def agreement(look: InterimAnalysis, ledger: ExperimentBuckets) -> dict[str, Rate]:
    """It needs no labels, so it does not wait for them."""
    end = look.design.settings.end
    cells = ledger.buckets.read(MIN_TIME, MAX_TIME)
    if end is not None:
        cells -= ledger.buckets.read(ledger.edge(end, up=True), MAX_TIME, pinned=True)
    found: dict[str, Rate] = {}
    for arm, name in enumerate(look.arms[1:], 1):
        mine = cells.holds(AGREEMENT) & (cells.versions == code(arm))
        n, hits, squares = cells.sums[:3, mine].sum(axis=1, keepdims=True)
        found[name] = _rate(ratio(hits, n), ratio(squares - ratio(hits**2, n), n * (n - 1)), n[0])
        if hits == squares:
            share = proportion(hits, n)
            found[name] |= {"low": _plain(share.low), "high": _plain(share.high)}
    return found


def consensus(look: InterimAnalysis) -> dict[str, Rate]:
    found = {}
    for at, (name, measure) in enumerate(zip(look.design.settings.metrics, look.design.measures, strict=True)):
        side = ArmEstimate(look.samples, [code(CONSENSUS)], metric_statistic(at), measure.binning, None)
        variance = side.variance * measure.difference_scale(side.value, side.value) ** 2
        found[name] = _rate(measure.to_metric(side.value), variance, side.rows.n[0])
    return found


def time_left(look: InterimAnalysis) -> float | None:
    """Until a challenger's `min_effect`, or else its present difference, would be detected, at the traffic so far."""
    settings, span, growths = look.design.settings, look.span, []
    lately = look.allocation.predictions[look.allocation.starts >= look.edges[-2]].sum(axis=0) if look.edges else ()
    for (first, *_), is_running in zip(look.judged.values(), lately[1:], strict=False):
        if not is_running:
            continue
        effect = settings.min_effect or abs(first.gain)
        growth = 1.0 if first.standing in ("better", "worse") else first.test.precision.growth(effect, look.alpha_each)
        growths += [growth] if growth and growth < LONGEST_WAIT else []
    waits = [max(span * (min(growths) - 1), settings.min_duration - span)] if growths and span else []
    waits += [settings.end - look.until] if settings.end is not None and look.edges else []
    return max(min(waits), 0) if waits else None


def describe(
    look: InterimAnalysis,
    state: ExperimentState,
    summary: str,
    ledger: ExperimentBuckets,
    days: Mapping[str, Daily] | None,
) -> Result:
    """`days` is None where the predictions have no times."""
    settings, decision, traffic = look.design.settings, state.decision, _traffic(look)
    undecided: Verdict = "running" if look.is_testable else "collecting"
    verdict: Verdict = "invalid" if state.mismatch else decision.verdict if decision else undecided
    start = settings.start if settings.start is not None else next(iter(look.allocation.starts.tolist()), None)
    left = time_left(look) if days is not None and verdict == "running" else None
    has_consensus = settings.paired and look.design.model.ml_task.has_single_label

    def time(instant: int | None) -> str | None:
        return None if days is None or instant is None else iso(instant)

    def comparison(judged: TestResult) -> Comparison:
        found = _comparison(judged, look)
        if state.mismatch:
            found["verdict"], found["equivalent"] = "invalid", False
        return found

    return {
        "model": settings.model,
        "control": settings.control,
        "metrics": list(settings.metrics),
        "paired": settings.paired,
        "alpha": settings.alpha,
        "min_effect": settings.min_effect,
        "verdict": verdict,
        "winner": decision.winner if decision else None,
        "decided": time(decision.time if decision else None),
        "summary": summary,
        "start": time(start),
        "end": time(settings.end),
        "ended": look.has_ended,
        "mature_until": time(state.horizon),
        "seconds_left": None if left is None else left / SECOND,
        "sample_ratio": sample_ratio(look, state.mismatch),
        "traffic": traffic,
        "outside": state.outside,
        "units_in_two_arms": state.in_two_arms,
        "strata": len(look.edges[1:]),
        "arms": {
            arm: {name: comparison(each) for name, each in zip(settings.metrics, judged, strict=True)}
            for arm, judged in look.judged.items()
        },
        "aa": halves(look),
        "by_day": {arm: by_day(daily) for arm, daily in (days or {}).items()},
        "agreement": agreement(look, ledger) if settings.paired else None,
        "consensus": consensus(look) if has_consensus else None,
        "warnings": [{"kind": kind, "text": text} for kind, text in cautions(look, state, days, traffic)],
    }
