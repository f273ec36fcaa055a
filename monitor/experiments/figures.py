"""A look as the report's plain numbers."""

import math

import numpy as np

from monitor.arrays import Floats, ratio
from monitor.experiments import wording
from monitor.experiments.contrast import HALVES, Contrast
from monitor.experiments.days import Daily
from monitor.experiments.ledger import Ledger
from monitor.experiments.look import Look
from monitor.experiments.results import ArmTraffic, Comparison, Day, Halves, Rate, SampleRatio
from monitor.experiments.sequence import p_value
from monitor.experiments.sheet import AGREEMENT, CONSENSUS, FIRST_METRIC, PAIRS, code
from monitor.experiments.sides import Side
from monitor.experiments.verdict import Judged
from monitor.metrics.estimate import Z, proportion
from monitor.times import DAWN, FOREVER, iso

LONGEST_WAIT = 1000
"""Times the span so far. Past that, a difference is too near zero to say when it will show."""


def _plain(number: Floats | float) -> float | None:
    found = float(np.ravel(number)[0])
    return found if math.isfinite(found) else None


def _rate(value: Floats | float, variance: Floats | float, n: float) -> Rate:
    margin = Z * np.sqrt(np.where(np.asarray(variance) > 0, variance, np.nan))
    return {"value": _plain(value), "low": _plain(value - margin), "high": _plain(value + margin), "n": round(n)}


def comparison(judged: Judged, look: Look) -> Comparison:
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
        "waiting_for": wording.waiting_for(judged),
    }


def _cases(contrast: Contrast, side: int) -> int:
    return round(float(contrast.sides[side].rows.n[0]))


def sample_ratio(look: Look, mismatch: bool) -> SampleRatio | None:
    if not (split := look.split):
        return None
    return {
        "mismatch": mismatch,
        "p": float(p_value(np.array(split.log_evidence))),
        "planned": dict(zip(look.arms, split.planned.tolist(), strict=True)),
        "units": dict(zip(look.arms, map(round, split.units), strict=True)),
    }


def traffic(look: Look) -> dict[str, ArmTraffic]:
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


def halves(look: Look) -> Halves:
    tested = [each for each in look.halves if each.standing != "collecting"]
    names = look.design.settings.metrics
    return {
        "quiet": all(each.standing == "undecided" for each in tested) if tested else None,
        "p": {name: None if j.standing == "collecting" else j.p for name, j in zip(names, look.halves, strict=True)},
    }


def by_day(daily: Daily) -> list[Day]:
    rows = zip(daily.starts.tolist(), daily.difference, daily.variance, daily.n, strict=True)
    return [{"start": iso(start), **_rate(difference, variance, n)} for start, difference, variance, n in rows]


def agreement(look: Look, ledger: Ledger) -> dict[str, Rate]:
    """It needs no labels, so it does not wait for them."""
    end = look.design.settings.end
    cells = ledger.buckets.read(DAWN, FOREVER)
    if end is not None:
        cells -= ledger.buckets.read(ledger.edge(end, up=True), FOREVER, pinned=True)
    found: dict[str, Rate] = {}
    for arm, name in enumerate(look.arms[1:], 1):
        mine = (cells.stats == AGREEMENT) & (cells.versions == code(arm))
        n, hits, squares = cells.sums[:3, mine].sum(axis=1, keepdims=True)
        found[name] = _rate(ratio(hits, n), ratio(squares - ratio(hits**2, n), n * (n - 1)), n[0])
        if hits == squares:
            share = proportion(hits, n)
            found[name] |= {"low": _plain(share.low), "high": _plain(share.high)}
    return found


def consensus(look: Look) -> dict[str, Rate]:
    found = {}
    for at, (name, measure) in enumerate(zip(look.design.settings.metrics, look.design.measures, strict=True)):
        side = Side(look.samples, [code(CONSENSUS)], FIRST_METRIC + at, measure.form, None)
        variance = side.variance * measure.scale(side.value, side.value) ** 2
        found[name] = _rate(measure.shown(side.value), variance, side.rows.n[0])
    return found


def time_left(look: Look) -> float | None:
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
