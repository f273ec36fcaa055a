"""FeatureDrift, PredictionDrift and LabelDrift: a distribution has moved further than it usually does."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.aggregates.statistics import Stat, feature_weights
from monitor.baseline.distributions import BinCounts, BinLayout, DistributionModel, DriftResult
from monitor.baseline.period import Baseline, Exclusion
from monitor.checks.findings import (
    AlertKey,
    Breach,
    Finding,
    Firing,
    Recovered,
    StillBreached,
    Suspect,
    alert_key,
    evidence_phrase,
    key_codes,
)
from monitor.checks.inhibition import Inhibition
from monitor.checks.throttle import EVALS_PER_WINDOW, SLOW_EVALS_PER_WINDOW, EvalThrottle
from monitor.config.limits import Basis
from monitor.config.spelling import MISSING
from monitor.core.arrays import Bools, Floats, run_starts
from monitor.join.features import FIRST_BIN, MISSING_BIN, OUTPUT, Feature
from monitor.tasks.base import Task
from monitor.windows.view import ModelView

BACK_UNDER = 0.8
"""The share of its limit under which a distance is back to normal."""
COULD_SEE = 1.5
"""A window that could detect only this many times the drift that fired cannot show that it is over."""


def count_features(cells: Cells) -> BinCounts:
    """Where rows were sampled, the counts have the weighted shares and add up to the effective size (Kish, 1965)."""
    mine = cells.overall().select(Stat.FEATURE)
    feature, (weights, squares) = mine.read(Stat.FEATURE, "feature"), feature_weights(mine)
    field = np.cumsum(run_starts(mine.versions, feature)) - 1
    scale = np.bincount(field, weights) / np.bincount(field, squares)
    return BinCounts(mine.versions, feature, mine.read(Stat.FEATURE, "bin"), weights * scale[field])


def label_feature(view: ModelView) -> Feature | None:
    """A regression's labels take the bins of its predictions."""
    if view.settings.ml_task.has_numeric_labels:
        output = view.codebook.features[0]
        return output if output.is_ready else None
    return Feature(OUTPUT, "categorical", categories=[*view.settings.classes]) if view.settings.classes else None


def _count_labels(cells: Cells, task: Task, feature: Feature) -> BinCounts:
    sample = task.group(cells.overall())
    rows, labels = sample.label_distribution()
    bins = feature.bins_of_numbers(labels).astype(np.int64) if feature.kind == "numeric" else labels + FIRST_BIN
    return BinCounts(sample.versions[rows.group], np.zeros_like(bins), bins, rows.count)


class Drift:
    """Of the features and the prediction, or given the `labels`' bins, of those."""

    def __init__(self, view: ModelView, baseline: Baseline, labels: Feature | None = None) -> None:
        self.features = [labels] if labels else view.codebook.features
        self._baseline = baseline
        self._basis: Basis = "mature" if labels else "provisional"
        self._of_output = "LabelDrift" if labels else "PredictionDrift"
        self._alert_names = ["LabelDrift"] if labels else ["PredictionDrift", "FeatureDrift"]
        count = partial(_count_labels, task=view.settings.ml_task, feature=labels) if labels else count_features
        self._shifts = DistributionModel(baseline, count, [*view.timing.windows.values()])
        self._pace = EvalThrottle(
            baseline, self._basis, SLOW_EVALS_PER_WINDOW if labels else EVALS_PER_WINDOW, self.measure, _any_near
        )
        checks = view.settings.checks
        named = () if labels or "FeatureDrift" in checks.disable else view.settings.features
        names = [name for name in named if checks.features is None or name in checks.features]
        if self._of_output not in checks.disable:
            names.append(OUTPUT)
        self._watched = {name: view.codebook.feature_codes[name] for name in names}

    def measure(self, view: ModelView, length: int) -> list[DriftResult]:
        layout = BinLayout(*zip(*((feature.width, feature.overflows) for feature in self.features), strict=True))
        return self._shifts.measure(view.window(length, self._basis), layout, view.settings.checks)

    def check(self, view: ModelView, firing: Firing, hold: Inhibition) -> Iterator[Finding]:
        mine = {key: alert for key, alert in firing.items() if key.name in self._alert_names}
        by_window, until = self._pace.comparisons(view), view.end(self._basis)
        if not mine and not any(map(_any_near, by_window)):
            return
        shifts = [each for some in by_window for each in some if not hold.covers(each.window, np.array(each.version))]
        for key, alert in mine.items():
            version, field = key_codes(view, key)[0], self._watched[key.feature or OUTPUT]
            judged = [each for each in shifts if each.version == version and np.isfinite(each.limit[field])]
            if any(_is_near(each)[field] for each in judged):
                yield StillBreached(key, until)
                self._exclude(alert.window_end, until, version, field)
            elif any(each.beyond_noise(each.least)[field] < COULD_SEE * alert.size for each in judged):
                yield Recovered(key, until, view.timing.resolve_after)

        found = [(each, at) for each in shifts for at in np.flatnonzero(each.distance > each.limit).tolist()]
        raised = set(mine)
        for shift, field in sorted(found, key=lambda each: each[0].limit[each[1]] / each[0].distance[each[1]]):
            key = self._key(view, shift.version, field)
            if self._watched.get(self.features[field].name) == field and key not in raised:
                raised.add(key)
                yield self._breach(view, key, shift, field)
                self._exclude(shift.window.start, until, shift.version, field)

    def _key(self, view: ModelView, version: int, field: int) -> AlertKey:
        if field:
            return alert_key(view, "FeatureDrift", version, feature=self.features[field].name)
        return alert_key(view, self._of_output, version)

    def _exclude(self, start: int, end: int, version: int, field: int) -> None:
        self._baseline.exclude(Exclusion(start, end, version, 0, None if self._basis == "mature" else field))

    def _breach(self, view: ModelView, key: AlertKey, shift: DriftResult, field: int) -> Breach:
        feature, window, (now, usual) = self.features[field], shift.window, shift.of(field)
        first, last = _most_changed(feature, now, usual)
        value, bins = feature.describe(first, last), slice(first, last + 1)
        what = key.feature or ("The label" if self._basis == "mature" else "The prediction")
        summary = (
            f"{what} has drifted: it is {'missing' if value == MISSING else value} in {now[bins].sum():.1%} of cases, "
            f"against the usual {usual[bins].sum():.1%}. The distance is {shift.distance[field]:.3g} and its limit "
            f"{shift.limit[field]:.3g}, "
            f"{evidence_phrase(view, shift.version, shift.cases[field], window.start, window.end)}"
        )
        suspects = (Suspect(key.feature, value),) if key.feature else ()
        size = float(shift.beyond_noise(shift.distance)[field])
        return Breach(key, view.end(self._basis), "warning", summary, suspects, size=size)


def _is_near(shift: DriftResult) -> Bools:
    return shift.beyond_noise(shift.distance) > BACK_UNDER * shift.beyond_noise(shift.limit)


def _any_near(shifts: list[DriftResult]) -> bool:
    return any(_is_near(each).any() for each in shifts)


def _most_changed(feature: Feature, now: Floats, usual: Floats) -> tuple[int, int]:
    """The first and last of the bins that show the drift best: one bin, or a tail with at most half of the cases."""
    ranges = range(FIRST_BIN, len(now) if feature.kind == "numeric" else 0)
    choices = [*((FIRST_BIN, at) for at in ranges), *((at, len(now) - 1) for at in reversed(ranges))]
    choices += [(at, at) for at in range(MISSING_BIN, len(now))]
    p, q = np.array([[shares[first : last + 1].sum() for first, last in choices] for shares in (now, usual)])
    change = np.abs(np.sqrt(p) - np.sqrt(q)) * (np.minimum(p, q) <= 0.5)
    return choices[int(change.argmax())]
