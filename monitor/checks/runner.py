"""Runs all the checks of one model, and keeps what they need between two rounds.

The pipeline calls `CheckRunner.run` with a view at each check time, and hands the findings to alerting. Checks are pure
(see base.py), so the runner does the rest: it updates the baselines, keeps each check's baseline model, decides which
figures can be reused, applies exclusions, and isolates errors. It stores the model's ups and downs and EarlyDrop's
state. The rest can be rebuilt from the buckets, and the baseline models keep what is slow to rebuild as fits.

`CheckRunner.figures` gives the report what the checks see at any moment.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Generic

import numpy as np

from monitor.baseline.fits import NO_FITS
from monitor.baseline.period import Exclusion
from monitor.baseline.placement import INPUTS, OUTCOMES, Baselines
from monitor.baseline.variation import VariationState
from monitor.checks.arrivals import NO_OUTCOMES, ArrivalCheck, outcomes_have_stopped
from monitor.checks.base import BaselineCheck, CheckContext, Figures, Inhibition, Model
from monitor.checks.baseline_distance import DriftResult
from monitor.checks.comparison import MetricComparison
from monitor.checks.coverage import CoverageCheck
from monitor.checks.decay import DecayCheck
from monitor.checks.drift import InputDriftCheck, LabelDriftCheck, outgrown_features
from monitor.checks.drops import DropCheck, EstimatedDropCheck
from monitor.checks.early import EarlyState, check_early
from monitor.checks.findings import (
    EARLY_DROP,
    INPUT_ALERTS,
    METRIC_DECAY,
    OUTCOME_ALERTS,
    AlertKey,
    Finding,
    Firing,
    Recovered,
    key_codes,
)
from monitor.checks.isolation import CheckIsolation
from monitor.checks.thresholds import ThresholdCheck
from monitor.checks.throttle import EvalThrottle
from monitor.checks.verdicts import FEATURE_BROKEN
from monitor.config.model import ModelSettings
from monitor.core.cache import VersionedCache
from monitor.core.times import DAY, MAX_TIME, MIN_TIME
from monitor.store.state import Documents, StateStore
from monitor.tasks.definitions import redefined
from monitor.windows.corrections import is_unknowable
from monitor.windows.removal import RemovedTraffic
from monitor.windows.selection import awaits_correction
from monitor.windows.view import ModelView, Window

VARIATION, EARLY = "ups and downs", "early drops"
RENEWALS_PER_DAY = 4
"""How often the fits that late events have removed from the store are computed again."""
_NOT_IN_FITS = ("tags", "rows", "max_series")
"""No check reads these settings. Editing them in `defaults` must not make a whole fleet measure its past again."""


@dataclass(frozen=True)
class CheckFigures:
    """What the checks see at one moment, for the report. Each mapping is keyed by the window's name."""

    input_drift: Mapping[str, list[DriftResult]]  # a result for each version; the longest window comes first
    label_drift: Mapping[str, list[DriftResult]]
    drops: Mapping[str, MetricComparison]  # for all traffic only
    estimated: Mapping[str, Window]  # provisional windows, with the labels that their scores imply
    inhibited_versions: frozenset[int]  # in the shortest mature window


@dataclass(frozen=True)
class BaselineReset:
    """What follows from a reset of the baselines."""

    accepted: list[AlertKey]  # the firing alerts that were based on the old baselines, which the caller must end
    has_new_bins: bool  # some features get new bins, for which the model must be saved and loaded again


@dataclass(frozen=True)
class CheckMemories:
    """What the checks have learned that a reset of the baselines discards. This is stored."""

    variation: VariationState
    early: EarlyState


@dataclass
class _CheckMemory(Generic[Model, Figures]):
    """What the runner keeps for one check. It starts afresh whenever the check's baseline or the adjustments change."""

    baseline: Model
    throttle: EvalThrottle[Figures]
    firing: Firing = field(default_factory=dict)  # as of the check's latest evaluation
    could_fire: bool = False


class CheckRunner:
    """The checks of one model."""

    def __init__(
        self, settings: ModelSettings, baselines: Baselines, isolation: CheckIsolation, store: StateStore
    ) -> None:
        self.isolation = isolation
        self.threshold_could_fire = False
        """Whether any round so far had a window that a fixed limit could judge."""
        self._settings = settings
        self._watched_metrics = settings.watched
        self._baselines = baselines
        self._arrivals = ArrivalCheck()
        self._coverage = CoverageCheck()
        self._thresholds = ThresholdCheck(settings.alerts)
        self._variation, self._has_learned = store.load(VARIATION, VariationState()), False
        self._redefined = redefined(self._variation.definitions, settings.ml_task.meanings)
        """The metrics whose meaning has changed since the last round. Their alerts and their ups and downs are void."""
        self._variation.forget_metrics(self._redefined)
        self._decay = DecayCheck(self._variation)
        self._drops = DropCheck(self._variation, by_segment=bool(settings.segments))
        self._early = self._stored_early = store.load(EARLY, EarlyState())
        self._estimated_drops = EstimatedDropCheck(self._variation)
        self._input_drift = InputDriftCheck()
        self._label_drift = LabelDriftCheck()
        self._memories = VersionedCache[str, _CheckMemory[Any, Any]]()  # by the check's name
        self._renewed_at: int | None = None

    def run(self, view: ModelView, firing: Firing) -> list[Finding]:
        """Brings the baselines up to the view, evaluates every check, and returns the findings.

        Each check's exclusions are applied before the next check runs. Coverage comes before the checks that it can
        inhibit, and drops before decay. A check that fails has no findings, so its alerts stay as they are.
        """
        run = self.isolation.run
        run("baseline", partial(self._baselines.update, view))
        self._watched_metrics = view.settings.watched  # A model that turns out to block gains one.
        findings: list[Finding] = [Recovered(key, MAX_TIME, ending="removed") for key in firing if self._is_off(key)]
        firing = {key: alert for key, alert in firing.items() if not self._is_off(key)}
        if self._redefined:
            self._redefined, self._variation.definitions, self._has_learned = set(), view.task.meanings, True
        undefined = run("undefined metrics", partial(_on_undefined_metrics, view, firing)) or []
        findings += [Recovered(key, MAX_TIME, ending="undefined") for key in undefined]
        firing = {key: alert for key, alert in firing.items() if key not in undefined}
        context = CheckContext[Any](firing, self._inhibition(view))
        findings += run(self._arrivals.name, partial(self._run_arrivals, view, context)) or []
        findings += run(self._coverage.name, partial(self._run_with_baseline, self._coverage, view, context)) or []
        findings += run(self._thresholds.name, partial(self._run_thresholds, view, context)) or []
        if self._decay.is_enabled(self._settings) and not self._drops.is_enabled(self._settings):
            run(self._decay.name, partial(self._learn_ups_and_downs, view))
        for check in (self._drops, self._decay, self._estimated_drops, self._input_drift, self._label_drift):
            if check.is_enabled(self._settings):
                findings += run(check.name, partial(self._run_with_baseline, check, view, context)) or []
        if view.label_ages and EARLY_DROP not in self._settings.checks.disable:
            findings += run(EARLY, partial(self._run_early, view, firing)) or []
        run("storing fits", partial(self._renew_stored_fits, view))
        return findings

    def figures(self, view: ModelView, has_times: bool) -> CheckFigures:
        """Compares the view's windows afresh, as the checks would. If `has_times` is false, it compares only drift.

        The figures of the last round would not do, since they may be throttled, and events may have come since.
        """
        run, inhibition = self.isolation.run, self._inhibition(view)
        windows, judged = (view.timing.windows, view.timing.judged_windows) if has_times else ({}, {})
        longest_first = dict(reversed(view.timing.windows.items()))
        labels = run("label drift in the report", partial(self._memory, self._label_drift, view))
        input_drift = run("drift in the report", partial(self._compare, self._input_drift, view, longest_first))
        label_drift = run(
            "label shifts in the report",
            lambda: self._compare(self._label_drift, view, longest_first) if labels else {},
        )
        drops = run("drops in the report", partial(self._compare_all_traffic, view, judged))
        estimated = run("estimates in the report", partial(self._estimate, view, windows))
        inhibited: list[int] = []
        if has_times:
            versions = np.array([code for code, _ in view.codebook.versions.items()], np.int64)
            inhibited = versions[inhibition.covers(view.window(view.timing.shortest, "mature"), versions)].tolist()
        return CheckFigures(input_drift or {}, label_drift or {}, drops or {}, estimated or {}, frozenset(inhibited))

    def drift_notes(self, view: ModelView) -> list[str]:
        """Returns the report's notes on the drift alerts that cannot fire."""

        def notes(check: InputDriftCheck | LabelDriftCheck) -> list[str]:
            memory = self._memory(check, view)
            return check.notes(view, memory.baseline) if memory else []

        return self.isolation.run("notes on drift", lambda: notes(self._input_drift) + notes(self._label_drift)) or []

    def drop_could_fire(self, view: ModelView) -> bool:
        """Says whether any round so far had a window in which a large enough drop would have raised MetricDrop."""
        memory = self._memory(self._drops, view)
        return bool(memory and memory.could_fire)

    def save(self) -> Documents:
        """Returns the documents to store. The ups and downs may be large, so they are returned only if changed."""
        has_learned, self._has_learned = self._has_learned, False
        early = {} if self._early is self._stored_early else {EARLY: self._early}
        self._stored_early = self._early
        return {VARIATION: self._variation, **early} if has_learned else early

    def end_at(self, last_prediction: int) -> None:
        """Tells the runner of a replay's last prediction, so that the silence after it raises no NoPredictions."""
        self._arrivals = ArrivalCheck(last_prediction)

    def reset_baselines(self, view: ModelView, firing: Firing, start: int | None, end: int | None) -> BaselineReset:
        """Accepts a range of event time as the new normal. If it cannot, it raises UserError and changes nothing.

        Without `start` and `end` it accepts the present, and features that have outgrown their bins get new ones.
        """
        outgrown = []
        if start is None and end is None:
            outgrown = outgrown_features(view)

            def latest_alert(names: tuple[str, ...]) -> int:
                return max((alert.window_end for key, alert in firing.items() if key.name in names), default=MIN_TIME)

            # The days before an alert began are the old normal, so the new baseline starts after them.
            inputs_start = view.clock if outgrown else latest_alert(INPUT_ALERTS)
            self._baselines.reset_to_present(view, {INPUTS: inputs_start, OUTCOMES: latest_alert(OUTCOME_ALERTS)})
            self._early = self._early.accepting(view, firing)
        else:
            self._baselines.reset_to_range(start, end, view.clock)
        self._baselines.update(view)
        for feature in outgrown:
            feature.replaced = True
        return BaselineReset([key for key in firing if key.name in INPUT_ALERTS + OUTCOME_ALERTS], bool(outgrown))

    def copy_memories(self) -> CheckMemories:
        return CheckMemories(deepcopy(self._variation), self._early)

    def restore_memories(self, earlier: CheckMemories, view: ModelView, alerts_ended_at: int | None) -> None:
        """Undoes a reset, as `Baselines.restore` does. The caller must then save and load the model."""
        excluded = earlier.early.excluded
        if alerts_ended_at is not None:
            # EarlyDrop does not judge an alert's period twice, so the periods of the accepted alerts are forgotten.
            excluded = tuple(gap for gap in excluded if gap.persisted or gap.end < alerts_ended_at - view.timing.day)
        self._variation, self._has_learned = earlier.variation, True
        self._early = replace(earlier.early, checked=MIN_TIME, excluded=excluded)

    def forget(self, traffic: RemovedTraffic, is_stale: Callable[[Exclusion], bool]) -> None:
        """Drops the ups and downs of removed predictions. The caller must then save and load the model."""
        self._variation.forget(traffic.first, traffic.end, self._settings.timing.day)
        self._has_learned = True
        excluded = tuple(exclusion for exclusion in self._early.excluded if not is_stale(exclusion))
        falls = tuple(fall for fall in self._early.falls if not traffic.overlaps(fall.start, fall.end))
        self._early = EarlyState(excluded=excluded, falls=falls)

    def _run_arrivals(self, view: ModelView, context: CheckContext[Any]) -> list[Finding]:
        result = self._arrivals.evaluate(view, context)
        for rate in (view.health.late, view.health.rejected):
            rate.expire(view.clock, view.timing.resolve_after)
        return [*result.findings]

    def _run_thresholds(self, view: ModelView, context: CheckContext[Any]) -> list[Finding]:
        result = self._thresholds.evaluate(view, replace(context, could_fire=self.threshold_could_fire))
        self.threshold_could_fire = result.could_fire
        return [*result.findings]

    def _run_early(self, view: ModelView, firing: Firing) -> list[Finding]:
        findings, self._early = check_early(view, firing, self._early, self._baselines.labels_lost_before)
        return findings

    def _run_with_baseline(
        self, check: BaselineCheck[Any, Any], view: ModelView, context: CheckContext[Any]
    ) -> list[Finding]:
        if not (memory := self._memory(check, view)) or not check.is_needed(view, context.firing):
            return []
        self._has_learned |= check.learn(view, memory.baseline)
        baseline, memory.firing = memory.baseline.baseline, context.firing
        reusable = memory.throttle.reusable(view, baseline.revision)
        result = check.evaluate(
            view, memory.baseline, replace(context, reusable=reusable, could_fire=memory.could_fire)
        )
        for length, figures in result.figures.items():
            if length not in reusable:
                memory.throttle.keep(view, baseline.revision, length, figures)
        memory.could_fire = result.could_fire
        for exclusion in result.exclusions:
            baseline.exclude(exclusion)
        return [*result.findings]

    def _learn_ups_and_downs(self, view: ModelView) -> None:
        if memory := self._memory(self._drops, view):
            self._has_learned |= self._drops.learn(view, memory.baseline)

    def _memory(self, check: BaselineCheck[Model, Figures], view: ModelView) -> _CheckMemory[Model, Figures] | None:
        """Returns what is kept for a check, or None while the check has no baseline to compare with."""
        if not (source := check.source(view, self._baselines)):
            return None
        watches_ratio = not view.task.ratio_metrics.isdisjoint(view.settings.watched)
        cache_key = source, view.task.adjustments, view.task.reference_groups if watches_ratio else ()

        def new_memory() -> _CheckMemory[Model, Figures]:
            stored = NO_FITS
            if fits := self._baselines.fits:
                settings = [(key, value) for key, value in view.settings if key not in _NOT_IN_FITS]
                context = settings, view.task, view.codebook.value_codes, source.estimator
                stored = fits.of_check(check.name, *context)
            return _CheckMemory(check.new_model(view, source._replace(stored=stored)), EvalThrottle(check))

        return self._memories.get(check.name, cache_key, new_memory)

    def _renew_stored_fits(self, view: ModelView) -> None:
        at, fits = view.clock * RENEWALS_PER_DAY // max(view.timing.day, DAY), self._baselines.fits
        if fits and self._renewed_at not in (None, at):
            fits.settle()
            checks: list[BaselineCheck[Any, Any]] = [self._drops, self._input_drift, self._label_drift]
            if self._estimated_drops.is_enabled(self._settings):
                checks.append(self._estimated_drops)
            for check in checks:
                if memory := self._memory(check, view):
                    memory.baseline.renew_stored()
        self._renewed_at = at

    def _compare(
        self, check: BaselineCheck[Model, Figures], view: ModelView, windows: Mapping[str, int]
    ) -> dict[str, list[Figures]]:
        if not (memory := self._memory(check, view)):
            return {}
        return {name: check.compare(view, memory.baseline, memory.firing, length) for name, length in windows.items()}

    def _compare_all_traffic(self, view: ModelView, windows: Mapping[str, int]) -> dict[str, MetricComparison]:
        """Compares as the drop check does, with its baseline model, but skips the segments, which are not reported."""
        if not (memory := self._memory(self._drops, view)):
            return {}
        check = replace(self._drops, by_segment=False)
        return {
            name: comparison
            for name, length in windows.items()
            for comparison in check.compare(view, memory.baseline, memory.firing, length)
        }

    def _estimate(self, view: ModelView, windows: Mapping[str, int]) -> dict[str, Window]:
        if not (estimator := self._baselines.label_estimator(view.task)):
            return {}
        provisional = {name: view.window(length, "provisional") for name, length in windows.items()}
        return {
            name: replace(each, stats=view.stats_by_group(estimator(each.stats.stored)))
            for name, each in provisional.items()
        }

    def _inhibition(self, view: ModelView) -> Inhibition:
        """Returns which windows lack too many labels to be judged.

        A disabled alert inhibits nothing, since nobody would hear why the metric alerts had gone quiet.
        """

        def have_stopped() -> bool:
            return NO_OUTCOMES.name not in self._settings.checks.disable and outcomes_have_stopped(view)

        def doubtful_versions() -> list[int]:
            by_window = self._compare(self._coverage, view, view.timing.windows).values()
            return [version for results in by_window for result in results for version in result.doubtful_versions]

        return Inhibition(
            before=self._baselines.outcomes_since if self._settings.expects_outcomes else MIN_TIME,
            everything=self.isolation.run("hold without outcomes", have_stopped) or False,
            doubtful_versions=cache(lambda: self.isolation.run("hold on coverage", doubtful_versions) or []),
            awaits_correction=partial(awaits_correction, view),
        )

    def _is_off(self, key: AlertKey) -> bool:
        """Says whether an alert's check, metric, segment or feature is no longer watched."""
        settings, checks = self._settings, self._settings.checks
        if key.name in checks.disable or key.metric in self._redefined:
            return True
        if key.name in (self._drops.alert_name, self._estimated_drops.alert_name, METRIC_DECAY, EARLY_DROP):
            return key.metric not in self._watched_metrics or key.segment not in (None, *settings.segments)
        is_any_feature_watched = checks.features is None or key.name == FEATURE_BROKEN
        return key.feature not in (None, *(settings.features if is_any_feature_watched else checks.features or ()))


def _on_undefined_metrics(view: ModelView, firing: Firing) -> list[AlertKey]:
    """Returns the alerts on mature metrics that have become undefined, so that no window could show a recovery."""
    on_mature = (key for key in firing if key.name in (DropCheck.alert_name, METRIC_DECAY))
    return [key for key in on_mature if is_unknowable(view, key.metric or "", *key_codes(view, key))]
