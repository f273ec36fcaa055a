"""The checks behind MetricDrop and EstimatedDrop: a metric is worse than its baseline, beyond chance and tolerance.

MetricDrop is measured on mature windows, for each version in all traffic and in each segment. EstimatedDrop needs no
labels: it judges the metrics that the scores of a provisional window imply, and only warns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from monitor.baseline.metrics import Expected, MetricModel
from monitor.baseline.period import Exclusion
from monitor.baseline.placement import Baselines
from monitor.checks.base import (
    SLOW_EVALS_PER_WINDOW,
    BaselineCheck,
    BaselineSource,
    CheckContext,
    CheckResult,
    Inhibition,
    mature_source,
)
from monitor.checks.comparison import PAST_TOLERANCE_Z, MetricComparison, compare_metrics
from monitor.checks.evidence import DropEvidence, drop_evidence, is_due
from monitor.checks.findings import (
    AlertKey,
    Breach,
    Finding,
    Firing,
    FiringAlert,
    Recovered,
    StillBreached,
    alert_key,
    key_codes,
)
from monitor.config.limits import AlertSeverity, Basis
from monitor.config.model import ModelSettings
from monitor.core.arrays import Bools, Floats
from monitor.tasks.metric import Metric
from monitor.windows.view import ModelView

SCORE_TOLERANCE = 0.1
SCORE_TOLERANCE_RANGE = 0.001, 0.02
"""A metric whose best value is 1 may drop by a tenth of its distance to 1, kept within SCORE_TOLERANCE_RANGE.

It may never drop by more than a tenth of its value. For example, an accuracy of 0.95 may drop by 0.005, an accuracy of
0.7 by 0.02, and a precision of 0.05 by 0.005.
"""
LOSS_TOLERANCE = 0.05
"""A loss or a business value may get worse by this share of itself."""
UNSEEN_SEASON_FACTOR = 10
"""Multiplies the tolerance in a season that the baseline has not seen. Errors must then about double to fire."""

_Judged = list[tuple[MetricComparison, Bools]]
"""The comparison of each window, with a mask of the groups that are not inhibited."""


class _Drop(NamedTuple):
    """One metric of one group in one window, by its indexes in the comparison's arrays."""

    comparison: MetricComparison
    metric: int
    group: int


@dataclass(frozen=True)
class DropCheck(BaselineCheck[MetricModel, MetricComparison]):
    """Raises MetricDrop."""

    name = "drops"
    basis: ClassVar[Basis] = "mature"
    alert_name: ClassVar[str] = "MetricDrop"
    severity: ClassVar[AlertSeverity] = "critical"
    excluded_feature: ClassVar[int | None] = None
    """The `feature` of the check's exclusions."""

    by_segment: bool = False

    def is_enabled(self, settings: ModelSettings) -> bool:
        return self.alert_name not in settings.checks.disable

    def source(self, view: ModelView, baselines: Baselines) -> BaselineSource | None:
        return mature_source(view, baselines.outcomes) if self._metrics(view) else None

    def new_model(self, view: ModelView, source: BaselineSource) -> MetricModel:
        lengths, task = view.timing.windows.values(), view.settings.ml_task
        return MetricModel(source.baseline, lengths, task, self._metrics(view), self.by_segment, source.estimator)

    def compare(self, view: ModelView, baseline: MetricModel, firing: Firing, length: int) -> list[MetricComparison]:
        window, checks = view.window(length, self.basis, self.by_segment), view.settings.checks
        observed = baseline.observe(window)
        if not observed.estimates.any() or not (expectations := baseline.expect(window, observed)):
            return []
        tolerances = [tolerance(baseline.metrics, expected) * checks.tolerance_factor for expected in expectations]
        return [compare_metrics(window, baseline.metrics, observed, expectations, tolerances, checks.z_threshold)]

    def evaluate(
        self, view: ModelView, baseline: MetricModel, context: CheckContext[MetricComparison]
    ) -> CheckResult[MetricComparison]:
        figures, inhibition = self.compare_all(view, baseline, context), context.inhibition
        comparisons = [comparison for of_window in figures.values() for comparison in of_window]
        could_fire = context.could_fire or any(_could_fire(comparison, inhibition) for comparison in comparisons)
        firing = {key: alert for key, alert in context.firing.items() if key.name == self.alert_name}
        if not firing and not any(comparison.fires.any() for comparison in comparisons):
            return CheckResult(figures=figures, could_fire=could_fire)

        judged = [(each, ~inhibition.covers(each.window, each.observed.versions)) for each in comparisons]
        findings: list[Finding] = []
        exclusions: list[Exclusion] = []
        for key, alert in firing.items():
            if finding := self._follow_up(view, baseline, alert, judged):
                findings.append(finding)
            if isinstance(finding, StillBreached):
                exclusions.append(self._exclusion(view, key, alert.window_end))
        new = {key: drop for key, drop in self._drops(view, judged).items() if key not in firing}
        for key, drop in new.items():
            # Suspects are found against a baseline without the incidents that this evaluation has found so far.
            findings.append(self._breach(view, baseline.excluding(exclusions), key, drop, [*firing, *new]))
            exclusions.append(self._exclusion(view, key, drop.comparison.window.start))
        return CheckResult(findings, exclusions, figures, could_fire)

    def _metrics(self, view: ModelView) -> list[Metric]:
        return [view.metrics[name] for name in view.settings.watched]

    def _follow_up(self, view: ModelView, baseline: MetricModel, alert: FiringAlert, judged: _Judged) -> Finding | None:
        """Judges a firing alert. It can recover only in a window with enough data to detect the drop that fired it."""
        (version, segment), window_end = key_codes(view, alert.key), view.end(self.basis)
        metric = [metric.name for metric in baseline.metrics].index(alert.key.metric or "")
        alerted_groups = []
        for comparison, uninhibited in judged:
            is_alerted = (comparison.observed.versions == version) & (comparison.observed.segments == segment)
            alerted_groups += [(comparison, group) for group in np.flatnonzero(uninhibited & is_alerted)]
        if breached := [
            _Drop(each, metric, int(group)) for each, group in alerted_groups if each.still_breached[metric, group]
        ]:
            onset = alert.change.onset if alert.change else None
            if is_due(view, alert, window_end) and (
                found := self._evidence(view, baseline, alert.key, breached[-1], onset)
            ):
                return StillBreached(alert.key, window_end, found.evidence, found.is_much_worse(alert.announced_size))
            return StillBreached(alert.key, window_end)
        if any(
            comparison.z_score(alert.size, 0)[metric, group] > PAST_TOLERANCE_Z for comparison, group in alerted_groups
        ):
            return Recovered(alert.key, window_end, view.timing.resolve_after)
        if segment and view.segment_is_gone(version, segment):
            return Recovered(alert.key, window_end, ending="retired")
        return None

    def _drops(self, view: ModelView, judged: _Judged) -> dict[AlertKey, _Drop]:
        """Returns the drops that fire, all traffic before the segments. Each is in the window where it is clearest."""
        drops = [
            _Drop(comparison, int(metric), int(group))
            for comparison, uninhibited in judged
            for metric, group in np.argwhere(comparison.fires & uninhibited & _stands_out(comparison))
        ]

        def order(drop: _Drop) -> tuple[bool, float]:
            comparison, metric, group = drop
            return comparison.observed.segments[group] > 0, -comparison.drop_z[metric, group]

        by_key: dict[AlertKey, _Drop] = {}
        for drop in sorted(drops, key=order):
            observed, metric = drop.comparison.observed, drop.comparison.metrics[drop.metric]
            version, segment = int(observed.versions[drop.group]), int(observed.segments[drop.group])
            by_key.setdefault(alert_key(view, self.alert_name, version, segment, metric=metric.name), drop)
        return by_key

    def _exclusion(self, view: ModelView, key: AlertKey, start: int) -> Exclusion:
        return Exclusion(start, view.end(self.basis), *key_codes(view, key), self.excluded_feature)

    def _breach(
        self, view: ModelView, baseline: MetricModel, key: AlertKey, drop: _Drop, all_keys: list[AlertKey]
    ) -> Breach:
        found = self._evidence(view, baseline, key, drop, None, all_keys)
        assert found, "a window that fires has enough cases"
        evidence, end = found.evidence, view.end(self.basis)
        return Breach(
            key, end, self.severity, evidence.summary, evidence.suspects, size=_size(drop), change=evidence.change
        )

    def _evidence(
        self,
        view: ModelView,
        baseline: MetricModel,
        key: AlertKey,
        drop: _Drop,
        onset: int | None,
        all_keys: Sequence[AlertKey] = (),
    ) -> DropEvidence | None:
        comparison, at, group = drop
        window, version = comparison.window, int(comparison.observed.versions[group])
        _, cells = baseline.baseline.whole(window.start)
        if baseline.baseline.is_reference or version in baseline.established_versions(window.start):
            cells = cells.where(cells.versions == version)
        usual, metric = float(comparison.expected[at, group]), comparison.metrics[at]
        return drop_evidence(view, key, metric, window, usual, cells, onset, all_keys, baseline.estimator)


class EstimatedDropCheck(DropCheck):
    """Raises EstimatedDrop, for all traffic only."""

    name = "estimated drops"
    basis = "provisional"
    evals_per_window = SLOW_EVALS_PER_WINDOW
    alert_name = "EstimatedDrop"
    severity = "warning"
    # The exclusion covers the scores (feature 0). The input features' distributions stay in the baseline.
    excluded_feature = 0

    def source(self, view: ModelView, baselines: Baselines) -> BaselineSource | None:
        estimator = baselines.label_estimator()
        if not (estimator and baselines.inputs and self._metrics(view)):
            return None
        return BaselineSource(baselines.inputs, estimator)

    def _metrics(self, view: ModelView) -> list[Metric]:
        return [metric for metric in super()._metrics(view) if metric.estimable]


def tolerance(metrics: Sequence[Metric], expected: Expected) -> Floats:
    """Returns the drop that is too small to matter, at normal sensitivity and before the baseline's own variation."""
    value = expected.value
    if_bounded = np.minimum(
        np.clip(SCORE_TOLERANCE * (1 - value), *SCORE_TOLERANCE_RANGE), SCORE_TOLERANCE * np.abs(value)
    )
    is_unbounded = np.array([[metric.better == "lower" or metric.family == "value"] for metric in metrics])
    tolerated: Floats = np.where(is_unbounded, LOSS_TOLERANCE * np.abs(value), if_bounded)
    return tolerated * UNSEEN_SEASON_FACTOR if expected.is_unseen_season else tolerated


def _size(drop: _Drop) -> float:
    return float(drop.comparison.drop[drop.metric, drop.group])


def _could_fire(comparison: MetricComparison, inhibition: Inhibition) -> bool:
    """Says whether a large enough drop in this window would have raised an alert."""
    if np.isnan(comparison.cases).all():
        return False
    detectable = np.isfinite(comparison.detectable_drop())
    if not detectable.any():
        return False
    return bool((detectable & ~inhibition.covers(comparison.window, comparison.observed.versions)).any())


def _stands_out(comparison: MetricComparison) -> Bools:
    """Marks all traffic, and the segments that have dropped clearly further than all traffic of their version."""
    if not comparison.fires.any():
        return comparison.fires
    versions, is_all_traffic = comparison.observed.versions, comparison.observed.segments == 0
    all_traffic_group = np.searchsorted(versions[is_all_traffic], versions)
    shared_drop = np.where(comparison.fires, comparison.drop, 0)[:, all_traffic_group]
    marked: Bools = is_all_traffic | (comparison.z_score(comparison.drop, shared_drop) > comparison.z_threshold)
    return marked
