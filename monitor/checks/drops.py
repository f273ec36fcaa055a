"""MetricDrop and EstimatedDrop: a metric is worse than its baseline, by more than chance and more than matters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.baseline.model import BaselineModel, Expected, Observed
from monitor.baseline.period import Baseline, Exclusion
from monitor.checks.causes import advice, dropped_segments, suspects_of
from monitor.checks.comparison import PAST_TOLERANCE, Comparison, compare
from monitor.checks.findings import (
    AlertKey,
    Breach,
    Finding,
    Firing,
    FiringAlert,
    Recovered,
    StillBreached,
    alert_key,
    evidence_phrase,
    key_codes,
)
from monitor.checks.inhibition import Inhibition
from monitor.checks.throttle import EVALS_PER_WINDOW, SLOW_EVALS_PER_WINDOW, EvalThrottle
from monitor.config.limits import Basis
from monitor.core.arrays import Bools, Floats
from monitor.tasks.metric import GroupedStats, Metric
from monitor.windows.view import ModelView

SHARE_TOLERATED = 0.1
"""Of the way to a perfect score, and of a score near 0."""
TOLERANCES = 0.001, 0.02
LOSS_TOLERATED = 0.05
LENIENCY_WHEN_UNSEEN = 10
"""At a time that the baseline has not seen, only about a doubling of the errors is news."""


def tolerance(metrics: Sequence[Metric], usual: Expected) -> Floats:
    value = usual.value
    of_score = np.minimum(np.clip(SHARE_TOLERATED * (1 - value), *TOLERANCES), SHARE_TOLERATED * np.abs(value))
    unbounded = np.array([[metric.better == "lower" or metric.family == "value"] for metric in metrics])
    found: Floats = np.where(unbounded, LOSS_TOLERATED * np.abs(value), of_score)
    return found * (LENIENCY_WHEN_UNSEEN if usual.unseen else 1)


class Drops:
    """With `expected`, which turns predictions into the labels that they should have, the drops are estimated."""

    def __init__(
        self,
        view: ModelView,
        baseline: Baseline,
        metrics: Sequence[Metric],
        expected: Callable[[Cells], Cells] | None = None,
    ) -> None:
        self.metrics = metrics
        self.could_fire = False
        """Whether any check so far had a window in which a large enough drop would have raised an alert."""
        self._baseline = baseline
        self._expected = expected
        self._name = "EstimatedDrop" if expected else "MetricDrop"
        self._basis: Basis = "provisional" if expected else "mature"
        self._segments = bool(view.settings.segments) and not expected
        self._task = view.settings.ml_task
        self._norm = BaselineModel(baseline, metrics, self._sample_of, [*view.timing.windows.values()], self._segments)
        compare = partial(self.compare, segments=self._segments)
        self._pace = EvalThrottle(
            baseline,
            self._basis,
            SLOW_EVALS_PER_WINDOW if expected else EVALS_PER_WINDOW,
            compare,
            lambda found: found.is_near,
        )

    def compare(self, view: ModelView, length: int, segments: bool = False) -> Comparison | None:
        window = view.window(length, self._basis, segments)
        now = Observed.of(self.metrics, self._sample_of(window.sample.cells) if self._expected else window.sample)
        if not now.figures.any() or not (usuals := self._norm.expect(window.start, window.end, now)):
            return None
        checks = view.settings.checks
        tolerances = [tolerance(self.metrics, usual) * checks.tolerance_factor for usual in usuals]
        return compare(window, self.metrics, now, usuals, tolerances, checks.z_threshold)

    def check(self, view: ModelView, firing: Firing, hold: Inhibition) -> Iterator[Finding]:
        mine = {key: alert for key, alert in firing.items() if key.name == self._name}
        comparisons = self._pace.comparisons(view)
        self.could_fire = self.could_fire or any(_can_fire(each, hold) for each in comparisons)
        if not mine and not any(each.fires.any() for each in comparisons):
            return
        judged = [(each, ~hold.covers(each.window, each.now.versions)) for each in comparisons]
        for alert in mine.values():
            yield from self._follow(view, alert, judged)

        found = [
            (each, int(metric), int(group))
            for each, sound in judged
            for metric, group in np.argwhere(each.fires & sound & _stand_out(each))
        ]
        new: dict[AlertKey, tuple[Comparison, int, int]] = {}
        # All traffic before its segments, and each by its most telling window.
        for each, metric, group in sorted(found, key=lambda f: (f[0].now.segments[f[2]] > 0, -f[0].certainty[f[1:]])):
            version, segment = int(each.now.versions[group]), int(each.now.segments[group])
            key = alert_key(view, self._name, version, segment, metric=self.metrics[metric].name)
            if key not in mine:
                new.setdefault(key, (each, metric, group))
        for key, (each, metric, group) in new.items():
            breach = Breach(key, view.end(self._basis), "critical", "", size=float(each.drop[metric, group]))
            yield self._described(view, breach, each, metric, group, [*mine, *new])
            self._exclude(each.window.start, breach.window_end, *key_codes(view, key))

    def _sample_of(self, cells: Cells) -> GroupedStats:
        return self._task.group(self._expected(cells) if self._expected else cells)

    def _follow(self, view: ModelView, alert: FiringAlert, judged: list[tuple[Comparison, Bools]]) -> Iterator[Finding]:
        """Windows too thin to show the drop that fired cannot show that it is over."""
        (version, segment), until = key_codes(view, alert.key), view.end(self._basis)
        metric = [each.name for each in self.metrics].index(alert.key.metric or "")
        places = [
            (each, group)
            for each, sound in judged
            for group in np.flatnonzero(sound & (each.now.versions == version) & (each.now.segments == segment))
        ]
        if any(each.lingers[metric, group] for each, group in places):
            yield StillBreached(alert.key, until)
            self._exclude(alert.window_end, until, version, segment)
        elif any(each.z(alert.size, 0)[metric, group] > PAST_TOLERANCE for each, group in places):
            yield Recovered(alert.key, until, view.timing.resolve_after)
        elif segment and view.segment_is_gone(version, segment):
            yield Recovered(alert.key, until, ending="retired")

    def _exclude(self, start: int, end: int, version: int, segment: int) -> None:
        self._baseline.exclude(Exclusion(start, end, version, segment, 0 if self._expected else None))

    def _described(
        self, view: ModelView, breach: Breach, found: Comparison, at: int, group: int, peers: list[AlertKey]
    ) -> Breach:
        metric, window, version = self.metrics[at], found.window, int(found.now.versions[group])
        cases = metric.estimate(self._sample_of(window.sample.cells) if self._expected else window.sample).n[group]
        change = f"{'rose' if metric.better == 'lower' else 'fell'} from {found.usual[at, group]:.4g}"
        change += f" to {found.value[at, group]:.4g}, {evidence_phrase(view, version, cases, window.start, window.end)}"
        if self._expected:
            summary = f"Estimated {metric.name} {change} It is judged from the scores alone, and labels will tell."
            return replace(breach, severity="warning", summary=summary)
        _, usual = self._baseline.whole(window.start)
        own = self._norm.has_own_part(version, window.start)
        suspects = suspects_of(view, breach.key, window, usual, own) or dropped_segments(breach.key, peers)
        summary = f"{metric.name}{breach.key.segment_phrase} {change} {advice(suspects)}"
        return replace(breach, summary=summary, suspects=suspects)


def _can_fire(found: Comparison, hold: Inhibition) -> bool:
    if np.isnan(found.cases).all():
        return False
    detectable = np.isfinite(found.detectable())
    return bool(detectable.any() and (detectable & ~hold.covers(found.window, found.now.versions)).any())


def _stand_out(found: Comparison) -> Bools:
    """While all traffic has dropped, a segment is news only if it has dropped clearly further."""
    if not found.fires.any():
        return found.fires
    overall = found.now.segments == 0
    of_version = np.searchsorted(found.now.versions[overall], found.now.versions)
    shared = np.where(found.fires, found.drop, 0)[:, of_version]
    chosen: Bools = overall | (found.z(found.drop, shared) > found.limit)
    return chosen
