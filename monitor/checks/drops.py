"""The checks behind MetricDrop and EstimatedDrop: a metric is suddenly worse than lately.

MetricDrop is measured on mature windows, for each version in all traffic and in each segment. EstimatedDrop needs no
labels: it judges the metrics that the scores of a provisional window imply, and only warns. drop_rules.py decides what
fires, and recovery.py what is over. This file turns that into findings, and hands a lasting drop over to MetricDecay.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from monitor.baseline.period import Exclusion
from monitor.baseline.placement import Baselines
from monitor.baseline.recent import RecentModel
from monitor.baseline.variation import VariationState
from monitor.checks.base import (
    SLOW_EVALS_PER_WINDOW,
    BaselineCheck,
    BaselineSource,
    CheckContext,
    CheckResult,
    Inhibition,
    mature_source,
)
from monitor.checks.comparison import MetricComparison
from monitor.checks.drop_rules import LASTING_DAYS, Comparer, firing_drops
from monitor.checks.evidence import DropEvidence, drop_evidence, is_due
from monitor.checks.findings import (
    METRIC_DECAY,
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
from monitor.checks.recovery import Drop, deciding_drops, is_persistent
from monitor.config.limits import AlertSeverity, Basis
from monitor.config.model import ModelSettings
from monitor.tasks.metric import Metric
from monitor.windows.view import ModelView


@dataclass(frozen=True)
class DropCheck(BaselineCheck[RecentModel, MetricComparison]):
    """Raises MetricDrop. `variation` holds the stored ups and downs, which only `learn` changes."""

    name = "drops"
    basis: ClassVar[Basis] = "mature"
    alert_name: ClassVar[str] = "MetricDrop"
    severity: ClassVar[AlertSeverity] = "critical"
    excluded_feature: ClassVar[int | None] = None
    """The `feature` of the check's exclusions."""

    variation: VariationState
    by_segment: bool = False

    def is_enabled(self, settings: ModelSettings) -> bool:
        return self.alert_name not in settings.checks.disable

    def source(self, view: ModelView, baselines: Baselines) -> BaselineSource | None:
        return mature_source(view, baselines.outcomes) if self._metrics(view) else None

    def new_model(self, view: ModelView, source: BaselineSource) -> RecentModel:
        return RecentModel(
            source.baseline,
            view.timing,
            view.task,
            self._metrics(view),
            self.by_segment,
            source.estimator,
            self.variation,
            self.name,
            self.excluded_feature,
            source.stored,
        )

    def windows(self, view: ModelView) -> Mapping[str, int]:
        return view.timing.judged_windows

    def learn(self, view: ModelView, baseline: RecentModel) -> bool:
        return baseline.learn(view.end(self.basis))

    def compare(self, view: ModelView, baseline: RecentModel, firing: Firing, length: int) -> list[MetricComparison]:
        comparison = Comparer(view, baseline, self.basis, self.by_segment).latest(length)
        return [comparison] if comparison else []

    def evaluate(
        self, view: ModelView, baseline: RecentModel, context: CheckContext[MetricComparison]
    ) -> CheckResult[MetricComparison]:
        firing = [alert for key, alert in context.firing.items() if key.name == self.alert_name]
        if missing := self._missing_exclusions(view, baseline, firing):
            return CheckResult(exclusions=missing, could_fire=context.could_fire)
        figures, inhibition = self.compare_all(view, baseline, context), context.inhibition
        comparisons = [comparison for of_window in figures.values() for comparison in of_window]
        could_fire = context.could_fire or any(_could_fire(comparison, inhibition) for comparison in comparisons)
        comparer = Comparer(view, baseline, self.basis, self.by_segment)
        findings, exclusions = self._follow_up(comparer, firing, comparisons, inhibition)
        if not any(exclusion.persisted for exclusion in exclusions):
            ongoing = {exclusion.scope for exclusion in exclusions}
            ended = [gap for gap in baseline.gaps if not gap.persisted and gap.scope not in ongoing]
            drops = self._drops(comparer, comparisons, ended, inhibition)
            new = {key: drop for key, drop in drops.items() if key not in context.firing}
            for key, drop in new.items():
                # Suspects are found against a past without the incidents that this evaluation has found so far.
                breach = self._breach(view, baseline.excluding(exclusions), key, drop, [*(a.key for a in firing), *new])
                findings.append(breach)
                exclusions.append(self._exclusion(view, key, _incident_start(view, drop, breach)))
        return CheckResult(findings, exclusions, figures, could_fire)

    def _metrics(self, view: ModelView) -> list[Metric]:
        return [view.metrics[name] for name in view.settings.watched]

    # Starting an alert.

    def _drops(
        self, comparer: Comparer, comparisons: list[MetricComparison], ended: list[Exclusion], inhibition: Inhibition
    ) -> dict[AlertKey, Drop]:
        """Returns the drops that fire, all traffic before the segments. Each is in the window where it is clearest."""
        drops = []
        for each in comparisons:
            if (fires := firing_drops(comparer, each, ended)).any():
                fires = fires & ~inhibition.covers(each.window, each.observed.versions)
                drops += [Drop(each, int(metric), int(group)) for metric, group in np.argwhere(fires)]
        by_key: dict[AlertKey, Drop] = {}
        for drop in sorted(drops, key=lambda drop: (drop.comparison.observed.segments[drop.group] > 0, -drop.z)):
            observed, metric = drop.comparison.observed, drop.comparison.metrics[drop.metric]
            version, segment = int(observed.versions[drop.group]), int(observed.segments[drop.group])
            by_key.setdefault(alert_key(comparer.view, self.alert_name, version, segment, metric=metric.name), drop)
        return by_key

    def _breach(
        self, view: ModelView, model: RecentModel, key: AlertKey, drop: Drop, all_keys: list[AlertKey]
    ) -> Breach:
        found = self._evidence(view, model, key, drop, None, all_keys)
        assert found, "a window that fires has enough cases"
        return Breach.from_evidence(key, view.end(self.basis), self.severity, found.evidence, drop.size)

    def _evidence(
        self,
        view: ModelView,
        model: RecentModel,
        key: AlertKey,
        drop: Drop,
        onset: int | None,
        all_keys: Sequence[AlertKey] = (),
    ) -> DropEvidence | None:
        comparison, at, group = drop
        window = replace(comparison.window, end=view.end(self.basis))
        if onset is None and comparison.fires[at, group] and not comparison.fires_at_once[at, group]:
            window = replace(window, start=min(window.start, window.end - LASTING_DAYS * view.timing.day))
        cells = model.normal_cells(window, int(comparison.observed.versions[group]))
        usual, metric = float(comparison.expected[at, group]), comparison.metrics[at]
        return drop_evidence(view, key, metric, window, usual, cells, onset, all_keys, model.estimator)

    def _exclusion(self, view: ModelView, key: AlertKey, start: int, persisted: bool = False) -> Exclusion:
        return Exclusion(start, view.end(self.basis), *key_codes(view, key), self.excluded_feature, persisted)

    # Following an alert.

    def _missing_exclusions(self, view: ModelView, model: RecentModel, firing: list[FiringAlert]) -> list[Exclusion]:
        """Returns the periods of the alerts from a state of format 1, which kept none beyond the baseline's end."""
        periods = (self._exclusion(view, alert.key, alert.window_end) for alert in firing if alert.change is None)
        kept, yesterday = model.baseline.period.excluded, view.end(self.basis) - view.timing.day
        return [
            replace(period, start=period.start - view.timing.longest)
            for period in periods
            if not any(gap.scope == period.scope and gap.end > yesterday for gap in kept)
        ]

    def _follow_up(
        self, comparer: Comparer, firing: list[FiringAlert], comparisons: list[MetricComparison], inhibition: Inhibition
    ) -> tuple[list[Finding], list[Exclusion]]:
        """Judges the firing alerts. One can recover only in a window with enough data to detect the drop that fired."""
        view, model, end = comparer.view, comparer.model, comparer.view.end(self.basis)
        findings: list[Finding] = []
        exclusions: list[Exclusion] = []
        breached: list[tuple[FiringAlert, Drop]] = []
        persisted: set[tuple[int, int]] = set()
        for alert in firing:
            version, segment = key_codes(view, alert.key)
            drops = deciding_drops(comparer, alert, comparisons, inhibition)
            capable = [drop for drop in drops if drop.can_show(alert.size)]
            if going := [drop for drop in drops if drop.keeps_going(alert)]:
                breached.append((alert, going[-1]))
                if capable and is_persistent(comparer, alert, capable[0]):
                    persisted.add((version, segment))
            elif capable:
                findings.append(Recovered(alert.key, end, view.timing.resolve_after))
            elif segment and view.segment_is_gone(version, segment):
                findings.append(Recovered(alert.key, end, ending="retired"))

        # The recent past restarts for a whole group, so all its alerts end together.
        handed_over = {
            alert.key for alert in firing if persisted & {(codes := key_codes(view, alert.key)), (codes[0], 0)}
        }
        unclear = handed_over - {alert.key for alert, _ in breached}
        findings = [finding for finding in findings if finding.key not in unclear]
        findings += [Recovered(alert.key, end, ending="persisted") for alert in firing if alert.key in unclear]
        sizes = {alert.key: alert.announced_size for alert in firing}
        for alert, drop in breached:
            has_persisted, found = alert.key in handed_over, None
            if has_persisted or is_due(view, alert, end):
                found = self._evidence(view, model, alert.key, drop, alert.change.onset if alert.change else None)
            if has_persisted:
                findings += [Recovered(alert.key, end, ending="persisted"), *self._hand_over(view, alert, found)]
            elif found:
                # A segment that only shares a deeper drop of all traffic is no further news.
                announced = max(alert.announced_size, sizes.get(replace(alert.key, segment=None, value=None), 0))
                findings.append(StillBreached(alert.key, end, found.evidence, found.is_much_worse(announced)))
            else:
                findings.append(StillBreached(alert.key, end))
            exclusions.append(self._exclusion(view, alert.key, alert.window_end, has_persisted))
        return findings, exclusions

    def _hand_over(self, view: ModelView, alert: FiringAlert, found: DropEvidence | None) -> Iterator[Breach]:
        if found and METRIC_DECAY not in view.settings.checks.disable:
            summary = f"The drop has persisted, and no longer pages: {found.evidence.summary}"
            evidence, key = replace(found.evidence, summary=summary), replace(alert.key, name=METRIC_DECAY)
            yield Breach.from_evidence(key, view.end(self.basis), "info", evidence, evidence.change.size)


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
        estimator = baselines.label_estimator(view.task)
        if not (estimator and baselines.inputs and self._metrics(view)):
            return None
        return BaselineSource(baselines.inputs, estimator)

    def is_needed(self, view: ModelView, firing: Firing) -> bool:
        """Says whether to estimate. An estimate adds nothing while every prediction has its label and is mature."""
        is_mature = view.mature_until is not None and view.now - view.mature_until <= view.timing.shortest
        if not is_mature or any(key.name == self.alert_name for key in firing):
            return True
        stats = view.window(max(view.timing.windows.values()), "mature").stats
        return bool((stats.labelled < stats.labellable).any())

    def _metrics(self, view: ModelView) -> list[Metric]:
        return [metric for metric in super()._metrics(view) if metric.estimable]

    def _hand_over(self, view: ModelView, alert: FiringAlert, found: DropEvidence | None) -> Iterator[Breach]:
        """Yields no MetricDecay, since an estimate is no reason to retrain."""
        return iter(())


def _incident_start(view: ModelView, drop: Drop, breach: Breach) -> int:
    """Returns from when to keep a drop out of the past: its window's start, but at most a day before its onset."""
    start = drop.comparison.window.start
    onset = breach.change.onset if breach.change else start
    return min(onset, max(start, onset - view.timing.day))


def _could_fire(comparison: MetricComparison, inhibition: Inhibition) -> bool:
    """Says whether a large enough drop in this window would have raised an alert."""
    if np.isnan(comparison.cases).all():
        return False
    detectable = np.isfinite(comparison.detectable_drop())
    if not detectable.any():
        return False
    return bool((detectable & ~inhibition.covers(comparison.window, comparison.observed.versions)).any())
