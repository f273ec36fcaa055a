"""The check behind MetricDecay: a metric is worse than at the model's start, however slowly that came.

Once a day, it compares the last four weeks of all traffic with the baseline or the reference. The last week cannot
raise the alert by itself, since a sudden drop is for MetricDrop to tell.

The check also follows the alerts that drops.py has handed over. Such an alert may be about a segment, or about a model
that is still no worse than at its start. It is then held against its value before the drop.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import inf, sqrt

import numpy as np

from monitor.aggregates.cells import EMPTY
from monitor.aggregates.statistics import for_metrics
from monitor.baseline.metrics import MetricModel
from monitor.baseline.placement import Baselines
from monitor.baseline.variation import VariationState
from monitor.checks.base import BaselineCheck, BaselineSource, CheckContext, CheckResult, mature_source
from monitor.checks.changepoints import MetricSeries, Reading
from monitor.checks.comparison import PAST_TOLERANCE_Z, TOLERATED_SDS, MetricComparison, compare_metrics
from monitor.checks.drop_rules import tolerance
from monitor.checks.drops import DropCheck
from monitor.checks.evidence import DropEvidence
from monitor.checks.findings import (
    METRIC_DECAY,
    AlertKey,
    Breach,
    Change,
    Evidence,
    Finding,
    Firing,
    FiringAlert,
    Recovered,
    StillBreached,
    alert_key,
    evidence_phrase,
    key_codes,
)
from monitor.checks.suspects import advice, find_suspects
from monitor.config.model import ModelSettings
from monitor.core.arrays import Floats
from monitor.core.times import floor
from monitor.windows.view import ModelView, Window

WEEKS = 4
DECAY_SDS = 2
"""How many SDs of the model's own variation are tolerated. The baseline may have been a lucky week."""


@dataclass(frozen=True)
class DecayFigures:
    """The last week, and the weeks before it, against the model's start."""

    weeks: MetricComparison | None  # None if the last week is normal, or if an incident was too recent
    week: MetricComparison
    is_near: bool = False  # These figures end on a whole day, so they can always be reused within that day.


@dataclass(frozen=True)
class DecayCheck(BaselineCheck[MetricModel, DecayFigures]):
    """Raises MetricDecay. It reads the ups and downs that the drop check has stored in `variation`."""

    name = "decay"
    basis = "mature"

    variation: VariationState

    def is_enabled(self, settings: ModelSettings) -> bool:
        return METRIC_DECAY not in settings.checks.disable

    def source(self, view: ModelView, baselines: Baselines) -> BaselineSource | None:
        return mature_source(view, baselines.outcomes) if view.settings.watched else None

    def new_model(self, view: ModelView, source: BaselineSource) -> MetricModel:
        metrics = [view.metrics[name] for name in view.settings.watched]
        return MetricModel(source.baseline, (), view.settings.ml_task, metrics)

    def windows(self, view: ModelView) -> Mapping[str, int]:
        return {"weeks": WEEKS * view.timing.week}

    def compare(self, view: ModelView, baseline: MetricModel, firing: Firing, length: int) -> list[DecayFigures]:
        """Compares the weeks after the baseline and after the latest incident, which has had its own alert."""
        period, week = baseline.baseline.period, view.timing.week
        end = floor(view.end(self.basis), view.timing.day)
        incidents = (
            gap.end for gap in period.excluded if gap.feature is None and (gap.end >= end or not gap.persisted)
        )
        first = period.start if baseline.baseline.is_reference else period.end
        latest = self._compare(view, baseline, end - week, end) if end - week >= first else None
        if not latest:
            return []
        start = max(end - length, first, *incidents)
        may_fire = start <= end - 2 * week and latest.still_breached.any()
        return [DecayFigures(self._compare(view, baseline, start, end - week) if may_fire else None, latest)]

    def evaluate(
        self, view: ModelView, baseline: MetricModel, context: CheckContext[DecayFigures]
    ) -> CheckResult[DecayFigures]:
        figures = self.compare_all(view, baseline, context)
        if context.reusable:
            return CheckResult(figures=figures)
        latest = next((each for of_window in figures.values() for each in of_window), None)
        end = floor(view.end(self.basis), view.timing.day)
        week = Window(end - view.timing.week, end, self.basis, view.stats_by_group(EMPTY))
        findings: list[Finding] = []
        for key, alert in context.firing.items():
            is_due = key.name == METRIC_DECAY and end > alert.evidence_end
            if is_due and not context.inhibition.covers(week, np.array(key_codes(view, key)[0])):
                findings += _follow_up(view, baseline, alert, week, latest)
        if latest:
            findings += _breaches(view, baseline, latest, context)
        return CheckResult(findings, figures=figures)

    def _compare(self, view: ModelView, model: MetricModel, start: int, end: int) -> MetricComparison | None:
        window = Window(start, end, self.basis, view.stats_by_group(for_metrics(view.shared_between(start, end))))
        observed, checks = model.observe(window), view.settings.checks
        if not observed.estimates.any() or not (expected := model.expect_overall(window, observed)):
            return None
        sd = np.maximum(expected.between_window_sd, self._weekly_sd(view, model, expected.estimates))
        expected = replace(expected, between_window_sd=sd * DECAY_SDS / TOLERATED_SDS)
        tolerated = tolerance(model.metrics, expected) * checks.tolerance_factor
        return compare_metrics(window, model.metrics, observed, [expected], [tolerated], checks.z_threshold)

    def _weekly_sd(self, view: ModelView, model: MetricModel, estimates: Floats) -> Floats:
        """Returns how much the model's weeks differ, less what the test's own standard errors already allow for."""
        timing, baseline = view.timing, model.baseline
        if baseline.is_reference:
            return np.zeros(estimates.shape[1:])
        gaps, today = (
            [gap for gap in baseline.period.excluded if gap.feature is None],
            view.end(self.basis) // timing.day,
        )
        dispersion = np.ones((len(model.metrics), 1))
        for length in (timing.day, timing.week):
            table = self.variation.table(DropCheck.name, length, baseline.period.start, view.settings.watched)
            dispersion = np.maximum(dispersion, table.ups_and_downs(gaps, today, length, timing.day).dispersion[:, :1])
        sd: Floats = np.sqrt(estimates[1]) * np.maximum(np.sqrt(dispersion) - PAST_TOLERANCE_Z / DECAY_SDS, 0)
        return sd


def _breaches(
    view: ModelView, model: MetricModel, latest: DecayFigures, context: CheckContext[DecayFigures]
) -> Iterator[Breach]:
    """Yields the decays that the earlier weeks show, and that the last week still shows."""
    if not (weeks := latest.weeks):
        return
    week = latest.week
    for metric, group in np.argwhere(weeks.fires).tolist():
        version = int(weeks.observed.versions[group])
        key = alert_key(view, METRIC_DECAY, version, metric=model.metrics[metric].name)
        if key in context.firing or not week.still_breached[metric, week.observed.versions == version].any():
            continue
        series = MetricSeries(view, model.metrics[metric], version, 0, float(weeks.expected[metric, group]))
        if not context.inhibition.covers(weeks.window, np.array(version)):
            for reading in series.read([(weeks.window.start, week.window.end)]):
                evidence = _evidence(model, key, series, reading, reading.start, is_against_start=True)
                summary, suspects, change = evidence.summary, evidence.suspects, evidence.change
                yield Breach(key, reading.end, "info", summary, suspects, size=reading.size, change=change)


def _follow_up(
    view: ModelView, model: MetricModel, alert: FiringAlert, week: Window, latest: DecayFigures | None
) -> Iterator[Finding]:
    """Judges a firing alert by the last week. Its text is renewed weekly, and is about the last weeks together."""
    key, change, (version, segment) = alert.key, alert.change, key_codes(view, alert.key)
    assert change, "a decay always has its values"
    gaps = model.baseline.period.excluded
    was_drop = any(gap.persisted and gap.feature is None and gap.start < alert.window_end <= gap.end for gap in gaps)
    at, usual, tolerated = view.settings.watched.index(key.metric or ""), change.usual, alert.announced_size / 4
    is_against_start = False
    if latest and not segment:
        for group in np.flatnonzero(latest.week.observed.versions == version).tolist():
            drop, least = float(latest.week.drop[at, group]), float(latest.week.least_tolerance[at, group])
            if is_against_start := drop > (least if was_drop else -inf):
                usual, tolerated = float(latest.week.expected[at, group]), least
    series = MetricSeries(view, model.metrics[at], version, segment, usual)
    if not (readings := series.read([(week.start, week.end)])):
        if segment and view.segment_is_gone(version, segment, view.timing.week):
            yield Recovered(key, week.end, ending="retired")
        return
    (now,) = readings
    if now.size <= tolerated:
        if alert.announced_size > PAST_TOLERANCE_Z * sqrt(now.variance):
            yield Recovered(key, week.end, 0 if was_drop else view.timing.week)
    elif was_drop and not is_against_start and not segment and week.end - alert.window_end >= WEEKS * view.timing.week:
        yield Recovered(key, week.end, ending="announced")
    elif week.end - alert.evidence_end < view.timing.week and now.size < 2 * alert.announced_size:
        yield StillBreached(key, week.end)
    else:
        start = max(week.end - WEEKS * view.timing.week, change.onset)
        weeks = next(iter(series.read([(start, week.end)])), now)
        evidence = _evidence(model, key, series, weeks, change.onset, is_against_start)
        has_doubled = DropEvidence(evidence, sqrt(weeks.variance)).is_much_worse(alert.announced_size)
        yield StillBreached(key, week.end, evidence, has_doubled)


def _evidence(
    model: MetricModel, key: AlertKey, series: MetricSeries, reading: Reading, onset: int, is_against_start: bool
) -> Evidence:
    view, baseline = series.view, model.baseline
    normal = baseline.whole()[1]
    if series.version in normal.versions:
        normal = normal.where(normal.versions == series.version)
    cells = view.shared_between(reading.start, reading.end, segments=True)
    suspects = find_suspects(view, key, reading.start, cells, normal).ranked
    then = (
        "before its drop" if not is_against_start else "on the reference" if baseline.is_reference else "at the start"
    )
    cases = evidence_phrase(view, series.version, reading.cases, reading.start, reading.end)
    summary = (
        f"{key.metric}{key.segment_phrase} was {series.usual:.4g} {then}, and is {reading.value:.4g}, {cases} "
        f"Consider retraining the model. {advice(suspects)}"
    )
    return Evidence(summary, suspects, Change(onset, series.usual, reading.value, reading.size))
