"""The report as Prometheus series.

Baselines, estimates and drift as blocks of Prometheus series.
"""

from collections.abc import Container, Iterator, Mapping
from datetime import datetime
from functools import partial

from monitor.alerting.alert import NO_MODEL, Alert
from monitor.checks.isolation import CheckIsolation
from monitor.config.base import period
from monitor.engine.engine import STATUSES
from monitor.export.prometheus.budget import Block, Detail, within
from monitor.export.prometheus.experiments import experiment_blocks
from monitor.export.prometheus.quality import main_metric, quality_blocks, windows_of
from monitor.export.prometheus.series import Family, Labels, Series
from monitor.report.schema import DriftReport, ModelReport, Report, VersionReport
from monitor.tasks.metric import Metric
from monitor.windows.view import ModelView

HELD = Family("metric_alerts_held", "1 while the version's mature windows lack too many labels to be judged")
WATCHED = {
    "baseline": Family("baseline", "What the baseline leads one to expect of a metric in the mature window"),
    "detectable_drop": Family("detectable_drop", "The smallest drop from that which would raise an alert now"),
}
DRIFT = {
    "distance": "How far the distribution is from its baseline; it reads as a shift in standard deviations",
    "limit": "The distance past which it has drifted",
    "psi": "The population stability index against the baseline",
    "jensen_shannon": "The Jensen-Shannon distance from the baseline, from 0 to 1",
    "ks": "The Kolmogorov-Smirnov statistic against the baseline, at the edges of the bins",
    "wasserstein": "The Wasserstein distance from the baseline, between the bins, in the feature's unit",
    "missing_rate": "The share of values that are missing",
    "baseline_missing_rate": "The share of values that were missing in the baseline",
    "unseen_rate": "The share of values that the baseline never had",
}
SHARE = Family("drift_share", "The share of the values in one bin, now or in the baseline")

EVENTS = Family("events", "Events read, by what became of them", "counter")
REJECTED = Family("rejected_events", "Events rejected, by reason", "counter")
INFO = Family("model_info", "Always 1; the label gives the model's task")
PREDICTIONS = Family("predictions", "Predictions accepted", "counter")
IRREGULAR = Family("irregular_predictions", "Predictions that got a special treatment, by its kind", "counter")
UNMATCHED = Family("unmatched_outcomes", "Outcomes that expired without meeting a prediction", "counter")
WAITING = Family("waiting_outcomes", "Outcomes that have not met a prediction yet")
STORED = Family("stored_ids", "Predictions and waiting outcomes that the join remembers")
CLOCK = Family("clock_timestamp_seconds", "The time up to which the model's input has been read")
MATURE_UNTIL = Family("mature_until_timestamp_seconds", "Predictions before this time have their labels")
MATURE_AFTER = Family("mature_after_seconds", "The age at which a prediction's labels are taken as complete")
LEARNED = Family("baseline_progress", "How much of the baseline of the inputs or the outcomes is learned, from 0 to 1")
WINDOW_END = Family("window_end_timestamp_seconds", "Where the window ends")
EXPORTED = Family("series_exported", "How many series the model has")
DROPPED = Family("series_dropped", "Series left out to stay within the model's max_series, by their kind of detail")
ALERT = Family("alert_active", "1 for each alert that is firing")
SILENCED = Family("alert_silenced", "1 for each firing alert that a silence covers")
FIRING = Family("alerts_firing", "How many of the model's alerts are firing")


def check_blocks(model: ModelReport, of_model: Labels, metrics: Mapping[str, Metric]) -> Iterator[Block]:
    for version, found in model["versions"].items():
        labels = of_model | {"version": version}
        if any(summary["predictions"] for summary in found["windows"].values()):
            yield Block(Detail.METRICS, 0, 0, [Series(HELD, labels, found["held"])])
        yield from _of_windows(found, labels, metrics)
        drifts = [({"of": "feature", "feature": name}, drifted) for name, drifted in found["drift"].items()]
        drifts += [({"of": "prediction"}, found["prediction_drift"]), ({"of": "label"}, found["label_drift"])]  # type: ignore[list-item]
        for what, drifted in drifts:
            if drifted:
                yield from _of_drift(drifted, labels | what)


def _of_windows(found: VersionReport, of_version: Labels, metrics: Mapping[str, Metric]) -> Iterator[Block]:
    for window, watched in found["watched"].items():
        series = [
            Series(family, of_version | {"window": window, "metric": name}, dict(figures)[key])  # type: ignore[arg-type]
            for name, figures in watched.items()
            for key, family in WATCHED.items()
        ]
        yield Block(Detail.COMPARISONS, period(window), 0, series)
    for window, estimated in found["estimated"].items():
        labels = of_version | {"window": window, "basis": "estimated"}
        series = [
            Series(Family(metrics[name].family, metrics[name].help), labels, figure["value"])
            for name, figure in estimated["metrics"].items()
        ]
        yield Block(Detail.COMPARISONS, period(window), 0, series)


def _of_drift(drifted: DriftReport, labels: Labels) -> Iterator[Block]:
    """Those nearest their limit are the last to be dropped."""
    nearness = round(1000 * (drifted["distance"] or 0) / (drifted["limit"] or 1))
    figures = dict(drifted)
    series = [Series(Family(f"drift_{key}", text), labels, figures[key]) for key, text in DRIFT.items()]  # type: ignore[arg-type]
    yield Block(Detail.DRIFT, 0, nearness, series)
    shares = [
        Series(SHARE, labels | {"bin": f"{each['bin']:04}", "range": each["name"], "period": when}, share)
        for each in drifted["bins"]
        for when, share in (("now", each["share"]), ("baseline", each["baseline"]))
    ]
    yield Block(Detail.DRIFT_BINS, 0, nearness, shares)


def report_series(
    report: Report,
    views: Mapping[str, ModelView],
    firing: list[Alert],
    silenced: Container[str] = (),
    guards: Mapping[str, CheckIsolation] | None = None,
) -> Iterator[Series]:
    """`silenced` has ids of alerts. A model whose series fail under its guard keeps those of its alerts."""
    counts = dict(report["events"])
    for status in STATUSES:
        yield Series(EVENTS, {"status": status}, counts[status])  # type: ignore[arg-type]
    for reason, count in report["events"]["rejected_by_reason"].items():
        yield Series(REJECTED, {"reason": reason}, count)
    yield from _of_alerts([alert for alert in firing if alert.model == NO_MODEL], silenced)
    for name in report["models"]:
        its = [alert for alert in firing if alert.model == name]
        alerts = [Series(FIRING, {"model": name}, len(its)), *_of_alerts(its, silenced)]
        guard = guards[name] if guards else CheckIsolation(name, strict=True)
        yield from guard.run("series", partial(_of_model, report, name, views[name], alerts)) or alerts


def _of_model(report: Report, name: str, view: ModelView, alerts: list[Series]) -> list[Series]:
    """Alerts and the state of the join are never dropped."""
    model, labels = report["models"][name], {"model": name}
    experiments = {key: each for key, each in report["experiments"].items() if each["model"] == name}
    tests = [block for key, each in experiments.items() for block in experiment_blocks(key, each)]
    always = [*alerts, *(series for series in _state(model, labels, view) if series.value is not None)]
    taken = len(always) + len(Detail) + 1
    quality = quality_blocks(model, labels, [*view.metrics.values()], main_metric(model, view.settings))
    blocks = [*quality, *check_blocks(model, labels, view.metrics), *tests]
    kept, dropped = within(blocks, view.settings.max_series - taken)
    always += [Series(DROPPED, labels | {"detail": detail.name.lower()}, dropped[detail]) for detail in Detail]
    return [*always, Series(EXPORTED, labels, taken + len(kept)), *kept]


def _of_alerts(firing: list[Alert], silenced: Container[str]) -> Iterator[Series]:
    yield from (Series(ALERT, alert.labels, 1) for alert in firing)
    yield from (Series(SILENCED, alert.labels, 1) for alert in firing if alert.id in silenced)


def _seconds(time: str | None) -> float | None:
    return None if time is None else datetime.fromisoformat(time).timestamp()


def _state(model: ModelReport, labels: Labels, view: ModelView) -> Iterator[Series]:
    yield Series(INFO, labels | {"task": model["task"] or "none"}, 1)
    yield Series(WAITING, labels, model["waiting_outcomes"])
    yield Series(UNMATCHED, labels, model["unmatched_outcomes"])
    yield Series(STORED, labels, model["stored_ids"])
    yield Series(CLOCK, labels, _seconds(model["clock"]))
    yield Series(MATURE_UNTIL, labels, _seconds(model["mature_until"]))
    yield Series(MATURE_AFTER, labels, model["mature_after_seconds"])
    for name, baseline in model["baseline"].items():
        yield Series(LEARNED, labels | {"of": name}, baseline["progress"])
    for kind, count in model["irregular"].items():
        yield Series(IRREGULAR, labels | {"kind": kind}, count)
    for version, found in model["versions"].items():
        # Totals that were merged into `__other__` have been counted before, and would show as a burst of traffic.
        code = view.codebook.versions.code("", version)
        merged = view.codebook.versions[code].merged if code else 0
        yield Series(PREDICTIONS, labels | {"version": version}, found["total"]["predictions"] - merged)
    for found in list(model["versions"].values())[:1]:
        for window, summary in windows_of(found, labels):
            yield Series(WINDOW_END, window, _seconds(summary["end"]))
