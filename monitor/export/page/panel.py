"""Prepares the panel that shows one version of one model in detail, and orders the rows of its tables.

`panel.html` and the templates that it includes read a `VersionPanel`. The choices are made here, so that the templates
only lay things out.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

from monitor.config.model import ModelSettings
from monitor.export.format import displayable_ranking
from monitor.export.page.charts import Scale, fit_scale
from monitor.export.page.contents import PageContents, Period, VersionPeriods
from monitor.export.page.formats import element_id
from monitor.export.page.history import HistoryCharts, ShownNowcast
from monitor.export.sentences import bias_sentence
from monitor.report.build import ModelTimes
from monitor.report.comparisons import featured_metrics
from monitor.report.history import Span
from monitor.report.schema import ClassFigures, DriftReport, Figure, ModelReport, Summary, VersionRanking, VersionReport
from monitor.tasks.base import Task
from monitor.tasks.fairness import RATIOS
from monitor.tasks.metric import Better, Metric

MAX_SEGMENT_METRICS = 4


@dataclass(frozen=True)
class MetricDescription:
    better: Better | None
    help: str


@dataclass(frozen=True)
class SegmentRow:
    value: str
    summary: Summary
    alerting: bool


@dataclass(frozen=True)
class VersionPanel:
    """One version of the model `name`. If `version` is None, `version_report` and all that uses it cannot be read."""

    contents: PageContents
    name: str
    version: str | None  # None for a model with no predictions

    @property
    def id(self) -> str:
        return element_id(self.name, self.version)

    @property
    def model(self) -> ModelReport:
        return self.contents.report["models"][self.name]

    @property
    def settings(self) -> ModelSettings:
        return self.contents.settings[self.name]

    @property
    def task(self) -> Task:
        return self.settings.ml_task

    @property
    def times(self) -> ModelTimes:
        return self.contents.times[self.name]

    @cached_property
    def versions(self) -> list[str]:
        return self.contents.versions_by_interest(self.name)

    @property
    def ranking(self) -> VersionRanking | None:
        return displayable_ranking(self.contents.report, self.name)

    @cached_property
    def descriptions(self) -> dict[str, MetricDescription]:
        """The good direction and the help text of each metric."""
        descriptions = {metric.name: MetricDescription(metric.better, metric.help) for metric in self.task.metrics}
        for name in self.task.ratio_metrics:  # A ratio is best at 1, although its drop check has a direction.
            descriptions[name] = replace(descriptions[name], better=None)
        for name, value in self.settings.values.items():
            descriptions[name] = MetricDescription(value.better, "Mean of this business value per prediction")
        for custom in self.task.custom:
            descriptions[custom.name] = MetricDescription(custom.better, str(custom.definition))
        return descriptions

    @property
    def version_report(self) -> VersionReport:
        return self.model["versions"][self.version or ""]

    @cached_property
    def periods(self) -> VersionPeriods:
        return VersionPeriods(self.version_report, self.times)

    @cached_property
    def main_metric(self) -> str | None:
        """The metric that the page leads with for this version, or None for a model without metrics.

        It is the first featured metric that has a value. A classifier that sends no scores, for example, has no AUC.
        Failing that, it is the first metric of outcomes that has a value, and failing that, the first candidate.
        """
        figures = self.version_report["total"]["metrics"]
        label_free = self.task.label_free_metrics
        names = [*featured_metrics(self.settings), *(name for name in figures if name not in label_free)]
        projected = self.nowcast.metrics if self.nowcast else {}
        known = (name for name in names if figures[name]["value"] is not None or name in projected)
        return next(known, next(iter(names), None))

    @cached_property
    def featured(self) -> list[str]:
        """The metrics to show first, starting with the main one."""
        return list(dict.fromkeys([self.main_metric, *featured_metrics(self.settings)])) if self.main_metric else []

    @cached_property
    def latest(self) -> Period:
        return self.periods.latest(self.main_metric)

    def baseline(self, metric: str) -> float | None:
        """Returns what the baseline expects of the metric in the latest period, if its drops are checked."""
        watched = self.version_report["watched"].get(self.latest.window or "", {}).get(metric)
        return watched["baseline"] if watched else None

    @cached_property
    def nowcast(self) -> ShownNowcast | None:
        for window, nowcast in self.version_report["nowcast"].items():
            span = self.times.now - self.settings.timing.week, self.times.now
            return ShownNowcast(window, span, nowcast["metrics"])
        return None

    @cached_property
    def history(self) -> HistoryCharts | None:
        """The charts over time, or None while the model's history has not been read."""
        if (timeline := self.contents.timelines.get(self.name)) is None:
            return None
        model_alerts = (alert for alert in self.contents.alerts.values() if alert.model == self.name)
        alerts = [alert for alert in model_alerts if alert.key.version in (None, self.version)]
        has_metrics = bool(self.main_metric)
        limits = self.settings.alerts
        return HistoryCharts(timeline, self.version or "", self.versions, alerts, limits, has_metrics, self.nowcast)

    @property
    def metric_periods(self) -> list[Period]:
        """The columns of the table of metrics: each window, and all time.

        If the mature windows end before now, one provisional window is added, to show the latest traffic. A nowcast
        takes the place of every provisional period.
        """
        periods = self.periods.windows()
        has_lag = self.times.window_end("mature") != self.times.now
        if self.version_report["windows"] and has_lag and not self.nowcast:
            window = self.latest.window or next(iter(self.version_report["provisional"]))
            periods.append(self.periods.provisional_window(window))
        overall = self.periods.all_time()
        return periods if self.nowcast and overall.provisional else [*periods, overall]

    def split_by_figures(self, periods: list[Period]) -> tuple[list[Period], list[Period]]:
        """Returns the periods in which the main metric has a value, and the others. A phone fits only the first few."""
        figures = [period.summary["metrics"][self.main_metric or ""] for period in periods]
        filled = [period for period, figure in zip(periods, figures, strict=True) if figure["value"] is not None]
        return filled, [period for period in periods if period not in filled]

    @property
    def metric_rows(self) -> list[str]:
        """The rows of the table of metrics: the featured metrics and then the others, but those with no figure last."""
        names = dict.fromkeys([*self.featured, *self.version_report["total"]["metrics"]])
        estimated = self.version_report["estimated"].get(self.latest.window or "")
        columns = [period.summary["metrics"] for period in self.metric_periods]
        columns += [estimated["metrics"]] if estimated else []
        known = {name for column in columns for name, figure in column.items() if figure["value"] is not None}
        known.update(self.nowcast.metrics if self.nowcast else ())
        return sorted(names, key=lambda name: name not in known)

    @property
    def bias_sentences(self) -> list[str]:
        """Says whether a regression runs high or low, over all mature time and in the latest period."""
        overall, latest = self.periods.all_time(), self.latest
        periods = {"overall": overall}
        if latest.summary["labelled"] < overall.summary["labelled"]:
            periods[f"in the mature {latest.window}"] = latest
        mature = ((words, period) for words, period in periods.items() if not period.provisional)
        return [sentence for words, period in mature if (sentence := bias_sentence(self.model, period.summary, words))]

    def quantile_coverages(self, summary: Summary) -> dict[float, Figure]:
        """Returns the coverage of each of a forecast's quantiles that has one, by its nominal level."""
        nominal = self.task.nominal_levels
        names = (name for quantile in self.task.named_outputs if (name := f"coverage_{quantile}") in nominal)
        return {nominal[name]: figure for name in names if (figure := summary["metrics"][name])["value"] is not None}

    @property
    def labelled_periods(self) -> list[Period]:
        """The periods that the confusion matrix and the curves can be shown for."""
        return [period for period in self._period_tabs() if period.summary["labelled"]]

    @property
    def segment_periods(self) -> list[Period]:
        return [period for period in self._period_tabs() if period.summary["predictions"]]

    def _period_tabs(self) -> list[Period]:
        """Returns the latest period and all time. A daemon's page opens on the former, and a replay's on the latter."""
        overall = self.periods.all_time()
        if self.latest.window is None:
            return [overall]
        return [overall, self.latest] if self.contents.is_replay else [self.latest, overall]

    @property
    def segment_metrics(self) -> list[str]:
        return self.featured[:MAX_SEGMENT_METRICS]

    def segment_rows(self, field: str, period: Period) -> list[SegmentRow]:
        """Returns a field's values: those with a firing alert, then the worst in the main metric, then the largest."""
        firing = self.contents.problem_alerts(self.name, firing=True)
        alerting = {(alert["segment"] or {}).get(field) for alert in firing if alert["version"] == self.version}
        rows = [
            SegmentRow(value, period.segment_summary(segment), value in alerting)
            for value, segment in self.version_report["segments"][field].items()
        ]
        return sorted(
            (row for row in rows if row.summary["predictions"] or row.alerting),
            key=lambda row: (not row.alerting, self._optimistic_bound(row.summary), -row.summary["predictions"]),
        )

    def _optimistic_bound(self, summary: Summary) -> float:
        metric = self.main_metric
        return optimistic_bound(summary["metrics"][metric], self.descriptions[metric].better) if metric else inf

    def segment_scale(self, rows: list[SegmentRow], period: Period) -> Scale:
        """Returns the scale on which the rows' main metric is drawn against that of all traffic."""
        summaries = [period.summary, *(row.summary for row in rows)]
        return fit_scale(summary["metrics"][self.main_metric] for summary in summaries if self.main_metric)

    @cached_property
    def ratios(self) -> dict[str, Metric]:
        """The fairness ratios, by the rate that each compares."""
        metrics = {metric.name: metric for metric in self.task.metrics if metric.compares_groups}
        return {rate: metrics[name] for rate, name in RATIOS.items() if name in metrics}

    def fairness_rows(self, field: str, period: Period) -> list[SegmentRow]:
        """Returns a field's groups but the reference: those with an alert on a ratio first, and then the largest."""
        firing = self.contents.problem_alerts(self.name, firing=True)
        own = (alert for alert in firing if alert["version"] == self.version)
        alerting = {(alert["segment"] or {}).get(field) for alert in own if alert["metric"] in self.task.ratio_metrics}
        rows = (
            replace(row, alerting=row.value in alerting)
            for row in self.segment_rows(field, period)
            if row.value != self.model["reference_groups"][field]
        )
        return sorted(rows, key=lambda row: (not row.alerting, -row.summary["predictions"]))

    def ratio_scale(self, rows: list[SegmentRow]) -> Scale:
        """Returns the scale on which the rows' first ratio is drawn against 1."""
        first = next(iter(self.ratios.values()))
        parity: Figure = {"value": 1, "low": None, "high": None, "n": 0}
        return fit_scale([parity, *(row.summary["metrics"][first.name] for row in rows)])

    def drift_span(self, drift: DriftReport) -> Span:
        """Returns a distribution's window. The labels' window is mature, and the others end now."""
        end = self.times.window_end("mature" if drift is self.version_report["label_drift"] else "provisional")
        return end - self.times.windows.get(drift["window"] or "", max(self.times.windows.values())), end

    @property
    def drift_rows(self) -> list[tuple[str, DriftReport]]:
        """The fields by drift distance divided by its limit, largest first. Fields with no distance come last."""
        version = self.version_report
        outputs = {"(prediction)": version["prediction_drift"], "(label)": version["label_drift"]}
        rows = [*version["drift"].items(), *((name, drift) for name, drift in outputs.items() if drift)]
        return sorted(rows, key=lambda row: (row[1]["distance"] is None, -distance_to_limit_ratio(row[1])))


def optimistic_bound(figure: Figure, better: Better | None) -> float:
    """Returns the good end of a figure's interval, signed so that lower is worse, or infinity if that is unknown.

    Ordering by that end stops a small, noisy segment from ranking as the worst.
    """
    bound = figure["high"] if better == "higher" else figure["low"]
    if bound is None or not better:
        return inf
    return bound if better == "higher" else -bound


def distance_to_limit_ratio(drift: DriftReport) -> float:
    """Returns the distance divided by its limit, so that over 1 is drift. It is 0 if either is unknown."""
    return (drift["distance"] or 0) / (drift["limit"] or inf)


def class_rows(by_class: Mapping[str, ClassFigures]) -> list[tuple[str, ClassFigures]]:
    """Orders the classes with the lowest F1 first, and then the commonest. An undefined F1 sorts as 0."""
    return sorted(by_class.items(), key=lambda row: (row[1]["metrics"]["f1"]["value"] or 0, -row[1]["actual"]))
