"""Holds all that a page is rendered from, and chooses which version and which period to show first.

`PageContents` is a copy of the engine's state at one moment, so a page can be rendered on any thread. The report has
its times as text, so the contents also have them as numbers, in `times` and `alerts`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from monitor.alerting.alert import Alert
from monitor.alerting.routing import Silence
from monitor.config.model import ModelSettings
from monitor.core.times import now
from monitor.engine.counts import KeptReject
from monitor.engine.engine import Engine
from monitor.engine.resets import Reset
from monitor.export.page.address import Address
from monitor.report.build import ModelTimes, report_times
from monitor.report.chart_history import read_timeline
from monitor.report.history import Span, Timeline
from monitor.report.incidents import IncidentSummary, summarize_incidents
from monitor.report.schema import AlertReport, ModelReport, Report, SegmentReport, Summary, VersionReport

MINOR_VERSION_SHARE = 0.1
"""A version with less than this share of the busiest version's traffic is listed after the others."""


@dataclass(frozen=True)
class PageContents:
    report: Report
    settings: Mapping[str, ModelSettings]
    times: Mapping[str, ModelTimes]
    alerts: Mapping[str, Alert]  # the report's alerts, by id and in the same order
    timelines: Mapping[str, Timeline]  # only for the models whose history has been read
    taken: int  # when the report was built, by the wall clock
    files: Sequence[str] | None = None  # the files that a replay read, or None for a daemon
    problem: str | None = None  # what is wrong with the daemon itself
    incidents: IncidentSummary | None = None  # a replay has this
    rejects: Sequence[KeptReject] = ()  # the latest rejected events, oldest first
    shows_rejected_events: bool = False  # whether the page may show their contents
    asked_model: str | None = None  # the model and the version that the address names, which may not exist
    asked_version: str | None = None
    address: Address = field(default_factory=Address)
    silences: Sequence[Silence] = ()  # those in force
    resets: Mapping[str, Reset] = field(default_factory=dict)  # by model, the reset that can be undone next
    catching_up: Mapping[str, str] = field(default_factory=dict)  # by model, how far its catch-up has come
    has_token: bool = False  # whether the daemon has a token
    may_read_events: bool = True  # whether the reader may see rows, slices and example ids

    @property
    def is_replay(self) -> bool:
        return self.files is not None

    @cached_property
    def _alerts_by_model(self) -> dict[str | None, list[AlertReport]]:
        by_model: dict[str | None, list[AlertReport]] = {}
        for alert in self.report["alerts"]:
            by_model.setdefault(alert["model"], []).append(alert)
        return by_model

    @property
    def tag_values(self) -> dict[str, list[str]]:
        """The name of each tag that some model has, with its values. Both are sorted."""
        values: dict[str, set[str]] = {}
        for model in self.report["models"].values():
            for name, value in model["tags"].items():
                values.setdefault(name, set()).add(value)
        return {name: sorted(values[name]) for name in sorted(values)}

    def problem_alerts(self, model: str | None, firing: bool) -> list[AlertReport]:
        """Returns a model's firing or ended alerts, without those of severity info.

        The model None is the daemon itself.
        """
        alerts = (alert for alert in self._alerts_by_model.get(model, ()) if alert["severity"] != "info")
        return [alert for alert in alerts if (alert["ended"] is None) == firing]

    def decayed_metrics(self, model: str) -> list[str]:
        """Returns the metrics of a model that have a firing MetricDecay."""
        firing = (alert for alert in self._alerts_by_model.get(model, ()) if not alert["ended"])
        return list(dict.fromkeys(alert["metric"] or "" for alert in firing if alert["name"] == "MetricDecay"))

    def has_any_outcome(self, name: str) -> bool:
        label_free = self.settings[name].ml_task.label_free_metrics
        totals = (version["total"]["metrics"] for version in self.report["models"][name]["versions"].values())
        return any(figure["n"] for total in totals for metric, figure in total.items() if metric not in label_free)

    def versions_by_interest(self, name: str) -> list[str]:
        """Orders a model's versions: the alerting ones first, then the serving ones, then those that are not minor.

        The name decides the rest, with v10 before v9. Exact sizes are not used, because two arms of about equal size
        would swap places from one refresh to the next.
        """
        model = self.report["models"][name]
        alerts = self.problem_alerts(name, firing=True)
        if not alerts and self.is_replay:
            alerts = self.problem_alerts(name, firing=False)
        alerting, serving = {alert["version"] for alert in alerts}, serving_versions(model)
        sizes = {version: _recent_predictions(report) for version, report in model["versions"].items()}
        min_size = MINOR_VERSION_SHARE * max((sizes[version] for version in serving), default=0)

        def interest(version: str) -> tuple[bool, bool, bool, int, str]:
            return version in alerting, version in serving, sizes[version] >= min_size, len(version), version

        return sorted(sizes, key=interest, reverse=True)


def replay_contents(engine: Engine, report: Report, files: Sequence[str]) -> PageContents:
    """Gathers the contents from an engine that has stopped taking events. `report` must be its final report."""
    with_times = [name for name, model in report["models"].items() if model["clock"]]
    return PageContents(
        report,
        settings={name: model.settings for name, model in engine.models.items()},
        times=report_times(engine, report),
        alerts={alert.id: alert for alert in engine.alerts},
        timelines={name: read_timeline(engine, name, report["alerts"]) for name in with_times},
        taken=now(),
        files=files,
        incidents=summarize_incidents(engine),
        rejects=list(engine.rejects.entries),
    )


def serving_versions(model: ModelReport) -> list[str]:
    """Returns the versions that are serving now.

    These are the versions with predictions in the shortest provisional window that has any. If every window is empty,
    all versions are returned.
    """
    versions = model["versions"]
    if not versions:
        return []
    for window in next(iter(versions.values()))["provisional"]:
        if names := [name for name, version in versions.items() if version["provisional"][window]["predictions"]]:
            return names
    return list(versions)


def _recent_predictions(version: VersionReport) -> int:
    """Counts the predictions in the longest provisional window or, if that is absent or empty, in the total."""
    return [version["total"], *version["provisional"].values()][-1]["predictions"] or version["total"]["predictions"]


@dataclass(frozen=True)
class Period:
    """A stretch of time that the page shows a version's figures for: a window, all mature time, or all time."""

    title: str
    report_key: Literal["total", "mature", "windows", "provisional"]
    summary: Summary
    provisional: bool  # some of its labels are still to come
    window: str | None = None  # the window's name
    span: Span | None = None  # the window's start and end, in event time

    def segment_summary(self, segment: SegmentReport) -> Summary:
        """Returns a segment's summary for the same period."""
        if self.window is None:
            return (segment["mature"] if self.report_key == "mature" else None) or segment["total"]
        return (segment["windows"] if self.report_key == "windows" else segment["provisional"])[self.window]


@dataclass(frozen=True)
class VersionPeriods:
    """The periods that one version can be shown for."""

    version: VersionReport
    times: ModelTimes

    @property
    def _has_outcomes(self) -> bool:
        return bool(self.version["total"]["metrics"])

    def mature_window(self, name: str) -> Period:
        end = self.times.window_end("mature")
        span = end - self.times.windows[name], end
        return Period(f"Mature {name}", "windows", self.version["windows"][name], False, name, span)

    def provisional_window(self, name: str) -> Period:
        span = self.times.now - self.times.windows[name], self.times.now
        return Period(f"Last {name}", "provisional", self.version["provisional"][name], self._has_outcomes, name, span)

    def windows(self) -> list[Period]:
        """Returns the mature windows, shortest first.

        If there are no mature windows, or the model has no outcomes, it returns the provisional windows instead.
        """
        if self.version["windows"] and self._has_outcomes:
            return [self.mature_window(name) for name in self.version["windows"]]
        return [self.provisional_window(name) for name in self.version["provisional"]]

    def total(self) -> Period:
        total, mature = self.version["total"], self.version["mature"]
        has_immature = bool(self.version["provisional"]) and (
            not mature or mature["predictions"] < total["predictions"]
        )
        return Period("All time", "total", total, has_immature and self._has_outcomes)

    def all_time(self) -> Period:
        """Returns the period of all time.

        While labels are still arriving, the total may be skewed, so only its mature part is returned if there is one.
        """
        total, mature = self.total(), self.version["mature"]
        return Period("All mature", "mature", mature, False) if mature and total.provisional else total

    def latest(self, metric: str | None) -> Period:
        """Returns the period that says best how the metric is doing now.

        That is the shortest window with enough cases to detect a drop. Failing that, it is the longest window in which
        the metric has a value, and failing that, `all_time`.
        """
        if metric is None:
            return next(iter(self.windows()), self.total())
        defined = [period for period in self.windows() if period.summary["metrics"][metric]["value"] is not None]
        for period in defined:
            watched = self.version["watched"].get(period.window or "", {}).get(metric)
            if watched and watched["detectable_drop"]:
                return period
        return defined[-1] if defined else self.all_time()
