"""All the checks of one model, and what they have worked out from its baselines."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from typing import Any, TypeVar

from monitor.baseline.placement import Baselines
from monitor.checks.arrivals import Pipeline
from monitor.checks.coverage import Coverage
from monitor.checks.drift import Drift, label_feature
from monitor.checks.drops import Drops
from monitor.checks.findings import AlertKey, Finding, Firing, Recovered
from monitor.checks.inhibition import Inhibition
from monitor.checks.isolation import CheckIsolation
from monitor.checks.thresholds import Limits
from monitor.config.model import ModelSettings
from monitor.core.cache import VersionedCache
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.tasks.base import LabelEstimator
from monitor.windows.health import IngestHealth
from monitor.windows.view import ModelView

T = TypeVar("T")


class CheckRunner:
    """Each getter gives None while what it needs is not there. Nothing here is stored: it follows from the buckets."""

    def __init__(
        self, settings: ModelSettings, baselines: Baselines, pulse: IngestHealth, guard: CheckIsolation
    ) -> None:
        self.guard = guard
        self.baselines = baselines
        self.pipeline = Pipeline(pulse, settings)
        self.limits = Limits(settings.alerts)
        self._pulse = pulse
        self._settings = settings
        self._checks = settings.checks
        self._metrics = settings.watched
        self._made = VersionedCache[str, Any]()

    def check(self, view: ModelView, firing: Firing) -> Iterator[Finding]:
        yield from (Recovered(key, MAX_TIME, ending="removed") for key in firing if self._is_off(key))
        firing = {key: alert for key, alert in firing.items() if not self._is_off(key)}
        hold, off = self.hold(view), self._checks.disable

        def against_baseline(make: Callable[[ModelView], Drops | Drift | None]) -> list[Finding]:
            return [*check.check(view, firing, hold)] if (check := make(view)) else []

        run = self.guard.run
        found = run("pipeline", lambda: [*self.pipeline.check(view.clock, firing)]) or []
        found += run("coverage", lambda: [*each.check(view, firing)] if (each := self._coverage(view)) else []) or []
        yield from (finding for finding in found if finding.key.name not in off)
        yield from run("limits", lambda: [*self.limits.check(view, firing, hold)]) or []
        if "MetricDrop" not in off:
            yield from run("drops", partial(against_baseline, self.drops)) or []
        if "EstimatedDrop" not in off:
            yield from run("estimated drops", partial(against_baseline, self.estimated_drops)) or []
        yield from run("drift", partial(against_baseline, self.drift)) or []
        yield from run("label drift", partial(against_baseline, self.label_drift)) or []

    def hold(self, view: ModelView) -> Inhibition:
        """A check that is turned off holds nothing, since nobody would hear why the metrics had gone quiet."""

        def doubtful() -> list[int]:
            return coverage.doubtful_versions(view) if (coverage := self._coverage(view)) else []

        def stopped() -> bool:
            return "NoOutcomes" not in self._checks.disable and self.pipeline.outcomes_stopped(view.clock)

        return Inhibition(
            before=self.baselines.outcomes_since if self._settings.expects_outcomes else MIN_TIME,
            everything=self.guard.run("hold without outcomes", stopped) or False,
            doubtful_versions=cache(lambda: self.guard.run("hold on coverage", doubtful) or []),
        )

    def drops(self, view: ModelView) -> Drops | None:
        baseline, metrics = self.baselines.outcomes, [view.metrics[name] for name in self._metrics]
        if not (metrics and baseline and baseline.is_usable and view.mature_until is not None):
            return None
        return self._once("drops", baseline, lambda: Drops(view, baseline, metrics))

    def calibration(self) -> LabelEstimator | None:
        baselines, task = self.baselines, self._settings.ml_task
        baseline = baselines.inputs if baselines.uses_reference else baselines.outcomes
        if not (any(metric.estimable for metric in task.metrics) and baseline and baseline.is_usable):
            return None
        stamp, cells = baseline.whole()
        return self._once("calibration", (baseline, stamp), lambda: task.label_estimator(cells))

    def estimated_drops(self, view: ModelView) -> Drops | None:
        baseline, calibration = self.baselines.inputs, self.calibration()
        metrics = [view.metrics[name] for name in self._metrics if view.metrics[name].estimable]
        if not (metrics and baseline and calibration):
            return None
        return self._once("estimated", (baseline, calibration), lambda: Drops(view, baseline, metrics, calibration))

    def drift(self, view: ModelView) -> Drift | None:
        if not ((baseline := self.baselines.inputs) and baseline.is_usable):
            return None
        return self._once("drift", baseline, lambda: Drift(view, baseline))

    def label_drift(self, view: ModelView) -> Drift | None:
        baseline, labels = self.baselines.outcomes, label_feature(view)
        if not (labels and baseline and baseline.is_usable and view.mature_until is not None):
            return None
        return self._once("label drift", baseline, lambda: Drift(view, baseline, labels))

    def _coverage(self, view: ModelView) -> Coverage | None:
        baseline = None if "LabelCoverageDrop" in self._checks.disable else self.baselines.coverage
        if not (baseline and baseline.is_usable and view.mature_until is not None):
            return None
        return self._once("coverage", baseline, lambda: Coverage(view, baseline, self._pulse.outcomes))

    def _is_off(self, key: AlertKey) -> bool:
        features = self._settings.features if self._checks.features is None else self._checks.features
        if key.name in ("MetricDrop", "EstimatedDrop"):
            gone = key.metric not in self._metrics or key.segment not in (None, *self._settings.segments)
        else:
            gone = key.feature not in (None, *features)
        return gone or key.name in self._checks.disable

    def _once(self, name: str, source: Hashable, make: Callable[[], T]) -> T:
        made: T = self._made.get(name, source, make)
        return made
