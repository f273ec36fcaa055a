"""Builds the report from an engine's current state.

The report comes after the checks and the alerts in the pipeline. `GET /v1/report` serves it as JSON, and every output
in `monitor.export` renders it. `schema` declares the report's keys. The report's times are ISO 8601 text, so an output
that needs times as numbers gets them from `report_times`.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from typing import cast

from monitor.alerting.alert import Alert, Slice
from monitor.alerting.notification_log import NotificationRecord
from monitor.config.limits import Basis
from monitor.core.times import MIN_TIME, SECOND, iso
from monitor.engine.alerting import NOTIFICATIONS_KEPT
from monitor.engine.counts import Counts
from monitor.engine.engine import Engine
from monitor.engine.pipeline import ModelPipeline
from monitor.experiments.results import Result
from monitor.report.checks import CheckedVersions, baseline_notes, baseline_reports, drop_notes
from monitor.report.comparisons import Comparisons
from monitor.report.fairness import fairness_notes, fairness_of
from monitor.report.notes import data_notes
from monitor.report.nowcasts import nowcast_windows
from monitor.report.schema import (
    AlertReport,
    AlertValues,
    EventCounts,
    HalvesReport,
    ModelReport,
    NotificationReport,
    Periods,
    Report,
    SliceReport,
    Summary,
    VersionReport,
)
from monitor.report.selection import ignored_labels, selection_notes
from monitor.report.summaries import Summarizer, SummarySource
from monitor.report.waiting import with_time_left
from monitor.windows.view import ModelView

_REPORT_CHECK = "report"
"""The name under which a failure to build a model's section appears in `failing_checks`."""


@dataclass(frozen=True)
class Section:
    """The part of the report that is about one model. Its notes lack the model's name."""

    model: ModelReport
    experiments: dict[str, Result]
    notes: list[str]


def build_report(engine: Engine, timeless: frozenset[str] = frozenset()) -> Report:
    """Builds the report of all the engine's models from scratch.

    The models in `timeless` had no timestamps, so they get totals and no windows.
    """
    sections = {
        name: with_status(build_section(model, name in timeless) or fallback_section(model), model)
        for name, model in engine.models.items()
    }
    alerts = [alert_report(alert, engine.silences.covers(alert)) for alert in engine.alerts]
    return assemble_report(engine, sections, alerts)


def assemble_report(engine: Engine, sections: Mapping[str, Section], alerts: list[AlertReport]) -> Report:
    """Joins the models' sections, which have been through `with_status`, with what belongs to no single model."""
    return {
        "events": event_counts(engine.counts),
        "models": {name: section.model for name, section in sections.items()},
        "experiments": {name: result for each in sections.values() for name, result in each.experiments.items()},
        "alerts": alerts,
        "notifications": [_notification_report(record) for record in engine.alerting.notification_history],
        "notes": [f"{name}: {note}" for name, section in sections.items() for note in section.notes],
    }


def build_section(
    model: ModelPipeline, is_timeless: bool = False, summarize: Summarizer | None = None
) -> Section | None:
    """Builds a model's section. Returns None if that raised an error, which the model's isolation has caught."""
    return model.isolation.run(_REPORT_CHECK, partial(_section, model, is_timeless, summarize or Summarizer()))


def with_clock(section: Section, model: ModelPipeline) -> Section:
    """Moves a section on to the model's clock. The model must have rested, within one bucket, since it was built."""
    view = model.view()
    if view.clock == MIN_TIME:
        return section
    report = section.model | {"clock": iso(view.clock), "stored_rows": model.rows.summary().kept}
    return replace(section, model=with_time_left(report, model, view))


def with_status(section: Section, model: ModelPipeline) -> Section:
    """Adds the model's failing checks, and its notes on its settings and its input."""
    notes = [*model.isolation.notes(), *model.notes(), *section.notes]
    return Section(section.model | {"failing_checks": sorted(model.isolation.failing)}, section.experiments, notes)


def event_counts(counts: Counts) -> EventCounts:
    statuses = counts.statuses
    return {
        "read": sum(statuses.values()),
        "accepted": statuses["accepted"],
        "duplicate": statuses["duplicate"],
        "late": statuses["late"],
        "rejected": statuses["rejected"],
        "skipped": statuses["skipped"],
        "rejected_by_reason": dict(sorted(counts.reasons.items())),
    }


def alert_report(alert: Alert, silenced: bool) -> AlertReport:
    key = alert.key
    return {
        "id": alert.id,
        "incident": alert.incident,
        "name": key.name,
        "model": alert.model or None,
        "version": key.version,
        "metric": key.metric,
        "feature": key.feature,
        "segment": {key.segment: key.value or ""} if key.segment else None,
        "window": key.window,
        "experiment": key.experiment,
        "tags": alert.tags,
        "file": alert.file,
        "started": iso(alert.started),
        "ended": None if alert.ended is None else iso(alert.ended),
        "ending": alert.ending,
        "severity": alert.severity,
        "summary": alert.summary,
        "suspects": [{"field": suspect.field, "value": suspect.value} for suspect in alert.suspects],
        "onset": None if alert.onset is None else iso(alert.onset),
        "values": cast(AlertValues, alert.values.by_name) if alert.values else None,
        "slices": [_slice_report(each) for each in alert.slices],
        "examples": list(alert.examples),
        "silenced": silenced and alert.ended is None,
    }


def _slice_report(found: Slice) -> SliceReport:
    return {
        "where": found.filters,
        "value": found.value,
        "usual": found.usual,
        "share": found.share,
        "traffic": found.traffic,
        "usual_traffic": found.usual_traffic,
    }


@lru_cache(maxsize=2 * NOTIFICATIONS_KEPT)
def _notification_report(record: NotificationRecord) -> NotificationReport:
    return {
        "time": iso(record.time),
        "incident": record.incident,
        "model": record.model or None,
        "status": record.status,
        "reason": record.reason,
        "severity": record.severity,
        "alerts": list(record.alerts),
    }


def _section(model: ModelPipeline, is_timeless: bool, summarize: Summarizer) -> Section:
    view = model.view()
    has_times = not is_timeless and view.clock != MIN_TIME
    comparisons = Comparisons(view, has_times, summarize)
    report = _without_figures(model, view, has_times)
    report["baseline"] = baseline_reports(model)
    report["irregular"] = report["irregular"] | ignored_labels(view)
    checks = CheckedVersions(view, model.check_figures(view, has_times), model.encoder.binning, summarize)
    report["versions"] = _versions(view, has_times, comparisons, checks, summarize)
    if has_times and view.label_ages:
        project = partial(nowcast_windows, view, model.aggregator.baselines.labels_lost_before)
        for version, windows in (model.isolation.run("nowcasts in the report", project) or {}).items():
            report["versions"][view.codebook.versions[version].text]["nowcast"] = windows
    report["version_ranking"] = comparisons.ranking()
    if has_times:
        report = with_time_left(report, model, view)
    experiments = {}
    for name, experiment in model.experiments.experiments.items():
        if result := model.isolation.run(f"experiment {name} in the report", partial(experiment.result, has_times)):
            experiments[name] = result
    notes = [*data_notes(report, view), *comparisons.notes(), *baseline_notes(report, view)]
    notes += fairness_notes(report)
    notes += selection_notes(report, view, model.aggregator.selection.state)
    notes += drop_notes(report, view) if has_times else ()
    notes += model.checks.drift_notes(view) if has_times else ()
    return Section(report, experiments, notes)


def fallback_section(model: ModelPipeline, previous: Section | None = None) -> Section:
    """Returns a substitute for a section that could not be built.

    If the `previous` section has figures, it is reused, with a note that it is stale. Otherwise there are no figures.
    """
    reassurance = "Its events are still counted and checked."
    if previous and previous.model["versions"]:
        note = f"its figures are stale: they were computed at {previous.model['clock']}. {reassurance}"
        return replace(previous, notes=[note])
    view = model.view()
    report = _without_figures(model, view, has_times=view.clock != MIN_TIME)
    return Section(report, {}, [f"its figures are missing. {reassurance}"])


def _without_figures(model: ModelPipeline, view: ModelView, has_times: bool) -> ModelReport:
    """Returns the model's clocks and the state of its join, which take no computing."""
    join_stats, mature_after = model.join_stats, model.aggregator.maturity.mature_after
    report: ModelReport = {
        "task": model.settings.task,
        "tags": model.settings.tags,
        "clock": iso(view.clock) if has_times else None,
        "mature_until": iso(view.mature_until) if has_times and view.mature_until is not None else None,
        "mature_after_seconds": mature_after / SECOND if has_times and mature_after is not None else None,
        "waiting_outcomes": join_stats.waiting,
        "unmatched_outcomes": join_stats.unmatched,
        "stored_ids": join_stats.remembered + join_stats.waiting,
        "stored_rows": model.rows.summary().kept,
        "irregular": join_stats.data_warnings,
        "failing_checks": [],
        "baseline": {},
        "versions": {},
        "version_ranking": None,
        "reference_groups": dict(model.settings.fairness),
        "custom_metrics": list(model.settings.metrics),
    }
    if model.half_counts:
        report["halves"] = cast(HalvesReport, asdict(model.half_counts))
    return report


class _WindowSummaries:
    """The summaries of all of a model's windows on one basis. If `exist` is false, there are no windows."""

    def __init__(self, view: ModelView, basis: Basis, exist: bool, summarize: Summarizer) -> None:
        self._windows: dict[str, tuple[str, str, SummarySource]] = {}
        if exist:
            for name, length in view.timing.windows.items():
                window = view.window(length, basis, segments=True)
                self._windows[name] = iso(window.start), iso(window.end), summarize(view, window.stats)

    def by_window(self, version: int, segment: int) -> dict[str, Summary]:
        return {
            name: {**summaries.summary(version, segment), "start": start, "end": end}
            for name, (start, end, summaries) in self._windows.items()
        }


def _versions(
    view: ModelView, has_times: bool, comparisons: Comparisons, checks: CheckedVersions, summarize: Summarizer
) -> dict[str, VersionReport]:
    """Returns the report of each version that has data. Versions and segment values are sorted by name."""
    codebook, stats = view.codebook, view.total(segments=True)
    totals = summarize(view, stats, is_total=True)
    mature_windows = _WindowSummaries(view, "mature", has_times and view.mature_until is not None, summarize)
    provisional_windows = _WindowSummaries(view, "provisional", has_times, summarize)

    def periods(version: int, segment: int) -> Periods:
        summaries: Periods = {
            "total": totals.summary(version, segment),
            "windows": mature_windows.by_window(version, segment),
            "provisional": provisional_windows.by_window(version, segment),
        }
        if since := (codebook.segments[segment] if segment else codebook.versions[version]).since:
            summaries["since"] = iso(since)
        return summaries

    versions: dict[int, VersionReport] = {
        version: {
            **periods(version, segment=0),
            **checks.report(version),
            "segments": {field: {} for field in view.settings.segments},
            "mature": comparisons.mature.get(version),
            "offline": comparisons.offline(version),
            "nowcast": {},
            "fairness": {},
        }
        for version, segment in stats.groups
        if not segment
    }
    mature_totals = summarize(view, view.mature_total(segments=bool(view.settings.segments)).stats)
    segment_groups = [(version, segment) for version, segment in stats.groups if segment]
    for version, segment in sorted(segment_groups, key=lambda group: codebook.segments[group[1]].text):
        if (entry := codebook.segments[segment]).field in view.settings.segments:
            versions[version]["segments"][entry.field][entry.text] = {
                **periods(version, segment),
                "mature": mature_totals.summary(version, segment) if version in comparisons.mature else None,
            }
    for report in versions.values():
        report["fairness"] = fairness_of(report, view)
    return dict(sorted((codebook.versions[code].text, report) for code, report in versions.items()))


@dataclass(frozen=True)
class ModelTimes:
    """The times in a model's section of the report, as microseconds of event time."""

    clock: int | None  # None if the model has no timestamps
    mature_until: int | None  # where the mature windows end, if there are any
    now: int  # where the provisional windows end
    windows: Mapping[str, int]  # the length of each window, by name

    @classmethod
    def from_view(cls, view: ModelView, report: ModelReport) -> "ModelTimes":
        """`view` must be of the moment at which `report` was built."""
        if report["clock"] is None:
            return cls(None, None, view.now, view.timing.windows)
        return cls(view.clock, view.mature_until, view.now, view.timing.windows)

    def window_end(self, basis: Basis) -> int:
        return self.mature_until if basis == "mature" and self.mature_until is not None else self.now


def report_times(engine: Engine, report: Report) -> dict[str, ModelTimes]:
    """Returns each model's times. Call it straight after `build_report`, before the engine takes more events."""
    return {name: ModelTimes.from_view(engine.models[name].view(), each) for name, each in report["models"].items()}
