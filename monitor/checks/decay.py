"""The check behind MetricDecay: a metric is worse than at the model's start, however slowly that came.

Once a day, it compares the last four weeks of all traffic with the baseline or the reference. The last week cannot
raise the alert by itself, since MetricDrop reports sudden drops.

The check also follows the alerts that drops.py has handed over. Such an alert may be about a segment, or about a model
that is still no worse than at its start. The metric is then compared with its value before the drop.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from math import inf, sqrt

import numpy as np

from monitor.aggregates.cells import EMPTY, Cells, merge
from monitor.aggregates.keys import ALL_VERSIONS
from monitor.aggregates.statistics import for_metrics
from monitor.baseline.metrics import MetricModel
from monitor.baseline.period import Exclusion
from monitor.baseline.placement import Baselines
from monitor.baseline.variation import VariationState
from monitor.checks.base import BaselineCheck, BaselineSource, CheckContext, CheckResult, mature_source
from monitor.checks.changepoints import MetricSeries, Reading, of_version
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
from monitor.checks.suspects import VERSION, advice, find_suspects
from monitor.config.model import ModelSettings
from monitor.core.arrays import Floats
from monitor.core.times import MIN_TIME, floor
from monitor.tasks.metric import signs
from monitor.windows.view import ModelView, Window

WEEKS = 4
DECAY_SDS = 2
"""How many SDs of the model's own variation are tolerated. The baseline may have been a lucky week."""
RECOVERY_DAYS = 2
"""A drop that was handed over has recovered once this many days are back to normal."""


@dataclass(frozen=True)
class DecayFigures:
    """The last week, and the three weeks before it, against the model's start. Version 0 is all versions together."""

    earlier: MetricComparison | None  # None if the last week is normal, or if those weeks lie in the baseline
    last_week: MetricComparison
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
        return MetricModel(source.baseline, (), view.task, metrics, stored=source.stored)

    def windows(self, view: ModelView) -> Mapping[str, int]:
        return {"weeks": WEEKS * view.timing.week}

    def compare(self, view: ModelView, baseline: MetricModel, firing: Firing, length: int) -> list[DecayFigures]:
        period, week = baseline.baseline.period, view.timing.week
        end = floor(view.end(self.basis), view.timing.day)
        start = max(end - length, period.start if baseline.baseline.is_reference else period.end)
        if start > end - week or not (last_week := self._compare(view, baseline, end - week, end)):
            return []
        is_handing_over = any(gap.persisted and gap.feature is None and gap.end >= end for gap in period.excluded)
        may_fire = start <= end - 2 * week and not is_handing_over and last_week.still_breached.any()
        return [DecayFigures(self._compare(view, baseline, start, end - week) if may_fire else None, last_week)]

    def evaluate(
        self, view: ModelView, baseline: MetricModel, context: CheckContext[DecayFigures]
    ) -> CheckResult[DecayFigures]:
        figures = self.compare_all(view, baseline, context)
        if context.reusable:
            return CheckResult(figures=figures)
        today = next((each for of_window in figures.values() for each in of_window), None)
        end = floor(view.end(self.basis), view.timing.day)
        week = Window(end - view.timing.week, end, self.basis, view.stats_by_group(EMPTY))
        firing = [alert for key, alert in context.firing.items() if key.name == METRIC_DECAY]
        findings: list[Finding] = []
        for alert in firing:
            is_inhibited = context.inhibition.covers(week, np.array(key_codes(view, alert.key)[0]))
            if end > alert.evidence_end and not is_inhibited:
                findings += _follow_up(view, baseline, alert, end, today)
        exclusions = [*_recovered_periods(view, baseline, firing, findings, end)]
        if today and not exclusions:
            findings += _breaches(view, baseline, today, context)
        return CheckResult(findings, exclusions, figures)

    def _compare(self, view: ModelView, model: MetricModel, start: int, end: int) -> MetricComparison | None:
        cells = view.task.adjusted(_without_incidents(view, model.baseline.period.excluded, start, end))
        cells = merge([cells.pooled(), cells]) if view.new_versions else cells
        window = Window(start, end, self.basis, view.task.stats_by_group(cells))
        observed, checks = model.observe(window), view.settings.checks
        if not observed.estimates.any() or not (expected := model.expect_overall(window, observed)):
            return None
        tolerated = tolerance(model.metrics, expected) * checks.tolerance_factor
        sign = signs(model.metrics)
        sd = expected.between_window_sd
        if (sign * (expected.value - observed.value) > tolerated).any():
            sd = np.maximum(sd, self._weekly_sd(view, model, expected.estimates))
        expected = replace(expected, between_window_sd=sd * DECAY_SDS / TOLERATED_SDS)
        effects = model.design_effects(window, observed.groups)
        return compare_metrics(window, model.metrics, observed, [expected], [tolerated], checks.z_threshold, effects)

    def _weekly_sd(self, view: ModelView, model: MetricModel, estimates: Floats) -> Floats:
        """Returns how much the model's weeks differ, less what the test's own standard errors already allow for."""
        timing, baseline = view.timing, model.baseline
        if baseline.is_reference:
            return np.zeros(estimates.shape[1:])
        gaps = [gap for gap in baseline.period.excluded if gap.feature is None]
        today = view.end(self.basis) // timing.day
        dispersion = np.ones((len(model.metrics), 1))
        for length in (timing.day, timing.week):
            table = self.variation.table(DropCheck.name, length, baseline.period.start, view.settings.watched)
            dispersion = np.maximum(dispersion, table.ups_and_downs(gaps, today, length, timing.day).dispersion[:, :1])
        sd: Floats = np.sqrt(estimates[1]) * np.maximum(np.sqrt(dispersion) - PAST_TOLERANCE_Z / DECAY_SDS, 0)
        return sd


def _without_incidents(view: ModelView, excluded: list[Exclusion], start: int, end: int) -> Cells:
    """Reads all traffic, less the drops that have had their own alerts and have not persisted."""
    gaps = [gap for gap in excluded if gap.feature is None and not gap.segment and not gap.persisted]
    edges = {edge for gap in gaps for edge in (gap.start, gap.end) if start < edge < end}
    parts = []
    for low, high in pairwise(sorted({start, *edges, end})):
        cells = for_metrics(view.shared_between(low, high))
        for gap in gaps:
            if gap.start < high and gap.end > low:
                cells = cells.where(~gap.covers(cells))
        parts.append(cells)
    return merge(parts)


def _breaches(
    view: ModelView, model: MetricModel, today: DecayFigures, context: CheckContext[DecayFigures]
) -> Iterator[Breach]:
    """Yields the decays that the earlier weeks show, and that the last week still shows.

    If no version has served through those weeks, all versions are judged together, and the newest must show it too.
    """
    earlier, last_week = today.earlier, today.last_week
    if not earlier:
        return
    began = {version: view.new_versions.get(version, MIN_TIME) for version in last_week.observed.versions.tolist()}
    began.pop(ALL_VERSIONS, None)
    lasting = [version for version in began if began[version] <= earlier.window.start and version not in view.retired]
    shown_by = {version: version for version in lasting} or {ALL_VERSIONS: max(began, key=began.__getitem__)}
    for at, group in np.argwhere(earlier.fires).tolist():
        metric, version = model.metrics[at], int(earlier.observed.versions[group])
        if version not in shown_by or context.inhibition.covers(earlier.window, np.array(shown_by[version])):
            continue
        of_all = AlertKey(METRIC_DECAY, metric=metric.name)
        key = alert_key(view, METRIC_DECAY, version, metric=metric.name) if version else of_all
        is_still_down = last_week.still_breached[at, last_week.observed.versions == shown_by[version]].any()
        if is_still_down and key not in context.firing and of_all not in context.firing:
            series = MetricSeries(view, metric, version, 0, float(earlier.expected[at, group]))
            for reading in series.read([(earlier.window.start, last_week.window.end)]):
                evidence = _evidence(model, key, series, reading, reading.start, is_against_start=True)
                yield Breach.from_evidence(key, reading.end, "info", evidence, reading.size)


def _persisted_drop(view: ModelView, model: MetricModel, alert: FiringAlert) -> Exclusion | None:
    """Returns the period of the drop that was handed over as this alert, if it was one."""
    scope = *key_codes(view, alert.key), None
    gaps = (gap for gap in model.baseline.period.excluded if gap.persisted and gap.scope == scope)
    return next((gap for gap in gaps if gap.start < alert.window_end <= gap.end), None)


def _follow_up(
    view: ModelView, model: MetricModel, alert: FiringAlert, end: int, today: DecayFigures | None
) -> Iterator[Finding]:
    """Judges a firing alert by the last week. Its text is renewed weekly, and is about the last weeks together."""
    key, change, week, (version, segment) = alert.key, alert.change, view.timing.week, key_codes(view, alert.key)
    assert change, "a decay always has its values"
    at, usual, tolerated = view.settings.watched.index(key.metric or ""), change.usual, alert.announced_size / 4
    was_drop, is_against_start = bool(_persisted_drop(view, model, alert)), False
    if today and not segment:
        last_week = today.last_week
        for group in np.flatnonzero(last_week.observed.versions == version).tolist():
            drop, least = float(last_week.drop[at, group]), float(last_week.least_tolerance[at, group])
            if is_against_start := drop > (least if was_drop else -inf):
                usual, tolerated = float(last_week.expected[at, group]), least
    series = MetricSeries(view, model.metrics[at], version, segment, usual)
    spans = (RECOVERY_DAYS * view.timing.day, week) if was_drop else (week,)
    readings = series.read((end - span, end) for span in spans)
    is_precise = [alert.announced_size > PAST_TOLERANCE_Z * sqrt(each.variance) for each in readings]
    has_expired = was_drop and today and not is_against_start and end - alert.window_end >= WEEKS * week
    if was_drop and any(each.size <= tolerated for each in compress(readings, is_precise)):
        yield Recovered(key, end)
    elif not readings and segment and view.segment_is_gone(version, segment, week):
        yield Recovered(key, end, ending="retired")
    elif has_expired and not (segment and any(is_precise)):
        yield Recovered(key, end, ending="announced")
    elif not readings:
        return
    elif end - alert.evidence_end < week and tolerated < readings[-1].size < 2 * alert.announced_size:
        yield StillBreached(key, end)
    else:
        weeks = next(iter(series.read([(max(end - WEEKS * week, change.onset), end)])), readings[-1])
        if weeks.size <= tolerated:
            yield Recovered(key, end)
        elif readings[-1].size <= tolerated and is_precise[-1]:
            yield Recovered(key, end, week)
        else:
            evidence = _evidence(model, key, series, weeks, change.onset, is_against_start or not was_drop)
            has_doubled = DropEvidence(evidence, sqrt(weeks.variance)).is_much_worse(alert.announced_size)
            yield StillBreached(key, end, evidence, has_doubled and readings[0].size >= 2 * alert.announced_size)


def _recovered_periods(
    view: ModelView, model: MetricModel, firing: list[FiringAlert], findings: list[Finding], end: int
) -> Iterator[Exclusion]:
    """Excludes each recovered drop from the recent past again, so that the same fault would page again."""
    recovered = {each.key for each in findings if isinstance(each, Recovered) and each.ending == "recovered"}
    periods = {alert.key: _persisted_drop(view, model, alert) for alert in firing}
    for gap in dict.fromkeys(filter(None, periods.values())):
        # A drop shows in several metrics, and the noisiest may take longer to show that it is over.
        if np.mean([key in recovered for key, period in periods.items() if period == gap]) >= 0.5:
            yield replace(gap, end=end - RECOVERY_DAYS * view.timing.day, persisted=False)


def _evidence(
    model: MetricModel, key: AlertKey, series: MetricSeries, reading: Reading, onset: int, is_against_start: bool
) -> Evidence:
    view, baseline = series.view, model.baseline
    normal, cells = baseline.whole(segments=True)[1], view.shared_between(reading.start, reading.end, segments=True)
    normal = of_version(normal, series.version if series.version in normal.versions else ALL_VERSIONS)
    suspects = find_suspects(view, key, reading.start, of_version(cells, series.version), normal).ranked
    start = "on the reference" if baseline.is_reference else "at the start"
    then = start if is_against_start else "before its drop"
    scaled = ", allowing for any growth in volume" if series.metric.label_power else ""
    cases = evidence_phrase(view, series.version, reading.cases, reading.start, reading.end)
    remedy = "a rollback" if suspects and suspects[0].field == VERSION else "retraining the model"
    summary = (
        f"{key.metric}{key.segment_phrase} was {series.usual:.4g} {then}{scaled}, and is {reading.value:.4g}, {cases} "
        f"Consider {remedy}. {advice(suspects)}"
    )
    return Evidence(summary, suspects, Change(onset, series.usual, reading.value, reading.size))
