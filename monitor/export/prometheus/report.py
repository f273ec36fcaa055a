"""Turns the report into Prometheus series, one model at a time.

This module writes the series that are never dropped: the counts of events, the alerts, and each model's clocks and
join. `quality` and `checks` give a model's *figures* as blocks, which must fit in the model's `max_series`.
"""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from monitor.alerting.alert import Alert
from monitor.config.model import ModelSettings
from monitor.core.times import SECOND
from monitor.engine.counts import STATUSES
from monitor.experiments.results import Result
from monitor.export.prometheus.checks import check_blocks, experiment_blocks
from monitor.export.prometheus.quality import exported_windows, quality_blocks
from monitor.export.prometheus.series import Detail, Family, Labels, Series, fit_budget
from monitor.report.build import ModelTimes
from monitor.report.schema import EventCounts, ModelReport
from monitor.windows.view import ModelView

EVENTS = Family("events", "Events read, by status", "counter")
REJECTED = Family("rejected_events", "Events rejected, by reason", "counter")
INFO = Family("model_info", "Always 1; the label gives the model's task")
TAGS = Family("model_tags_info", "Always 1; the labels are the model's tags")
TAGGED = Family("tagged_info", "Always 1, for each of the model's tags; the label gives it as NAME=VALUE")
PREDICTIONS = Family("predictions", "Predictions accepted", "counter")
DATA_WARNINGS = Family("irregular_predictions", "Events with a data warning, by kind", "counter")
UNMATCHED = Family("unmatched_outcomes", "Outcomes that expired without a matching prediction", "counter")
WAITING = Family("waiting_outcomes", "Outcomes that are waiting for their prediction")
WAITING_HALVES = Family("waiting_halves", "KServe requests or responses that wait for the other half of their call")
LONE_HALVES = Family("lone_halves", "KServe requests or responses whose other half did not come in time", "counter")
PAIRED = Family("paired_calls", "KServe calls whose request and response were paired", "counter")
STORED = Family("stored_ids", "Predictions and waiting outcomes that the join remembers")
CLOCK = Family("clock_timestamp_seconds", "The time up to which the model's input has been read")
MATURE_UNTIL = Family("mature_until_timestamp_seconds", "Predictions before this time are mature")
MATURE_AFTER = Family("mature_after_seconds", "The age at which a prediction's labels count as complete")
PROGRESS = Family("baseline_progress", "How much of the baseline of the inputs or the outcomes is learned, from 0 to 1")
NOMINAL = Family("nominal", "The target value of a coverage metric, such as 0.8 for the interval from p10 to p90")
WINDOW_END = Family("window_end_timestamp_seconds", "The time at which the window ends")
EXPORTED = Family("series_exported", "How many series the model has")
DROPPED = Family("series_dropped", "Series left out to stay within the model's max_series, by kind of detail")
ABRIDGED = Family("windows_abridged", "Windows with few labels that export less detail, in a large fleet")
ALERT = Family("alert_active", "1 for each alert that is firing")
SILENCED = Family("alert_silenced", "1 for each firing alert that a silence covers")
FIRING = Family("alerts_firing", "How many of the model's alerts are firing")

MAX_UNABRIDGED_MODELS = 50
"""A daemon with more models abridges their thin windows. Each binary model would otherwise add up to 4,000 series."""


def is_large_fleet(models: int) -> bool:
    return models > MAX_UNABRIDGED_MODELS


def may_abridge(settings: ModelSettings, firing: list[Alert]) -> bool:
    """Says whether a model of a large fleet has its thin windows abridged.

    A model keeps all of its detail if the user has set its `max_series`, or while an alert on one of its metrics fires.
    """
    return "max_series" not in settings.model_fields_set and not any(alert.key.metric for alert in firing)


def engine_series(events: EventCounts, own_alerts: list[Alert], silenced: Container[str]) -> Iterator[Series]:
    """Yields the series that belong to no model: the counts of events, and the alerts about the daemon itself."""
    counts: Mapping[str, Any] = events
    for status in STATUSES:
        yield Series(EVENTS, {"status": status}, counts[status])
    for reason, count in events["rejected_by_reason"].items():
        yield Series(REJECTED, {"reason": reason}, count)
    yield from _alert_series(own_alerts, silenced)


def alert_series(name: str, firing: list[Alert], silenced: Container[str]) -> list[Series]:
    """Returns the series of a model's firing alerts."""
    return [Series(FIRING, {"model": name}, len(firing)), *_alert_series(firing, silenced)]


def _alert_series(firing: list[Alert], silenced: Container[str]) -> Iterator[Series]:
    yield from (Series(ALERT, alert.fired_labels, 1) for alert in firing)
    yield from (Series(SILENCED, alert.fired_labels, 1) for alert in firing if alert.id in silenced)


def state_series(name: str, model: ModelReport, view: ModelView, times: ModelTimes) -> list[Series]:
    """Returns the series of a model's clocks, join and baselines, which share no family with its figures."""
    return [series for series in _state_series(model, {"model": name}, view, times) if series.value is not None]


def figure_series(
    name: str,
    model: ModelReport,
    experiments: Mapping[str, Result],
    view: ModelView,
    times: ModelTimes,
    reserved: int,
    abridge: bool,
) -> list[Series]:
    """Returns as many of a model's blocks as fit in `max_series` beside the `reserved` series of alerts and state."""
    labels = {"model": name}
    blocks = [*quality_blocks(model, labels, view, times, abridge), *check_blocks(model, labels, view.metrics, times)]
    for experiment, result in experiments.items():
        blocks += experiment_blocks(experiment, result)
    windows = (window for version in model["versions"].values() for window in exported_windows(version, labels, times))
    thin = sum(window.is_thin for window in windows) if abridge else 0
    abridged = [Series(ABRIDGED, labels, thin)] if thin else []
    # The series that describe the budget count towards it: one for each detail, and the total.
    reserved += len(abridged) + len(Detail) + 1
    kept, dropped = fit_budget(blocks, view.settings.max_series - reserved)
    dropped_series = [Series(DROPPED, labels | {"detail": detail.name.lower()}, dropped[detail]) for detail in Detail]
    return [*abridged, *dropped_series, Series(EXPORTED, labels, reserved + len(kept)), *kept]


def _state_series(model: ModelReport, labels: Labels, view: ModelView, times: ModelTimes) -> Iterator[Series]:
    yield Series(INFO, labels | {"task": model["task"] or "none"}, 1)
    if tags := model["tags"]:
        yield Series(TAGS, labels | tags, 1)
        yield from (Series(TAGGED, labels | {"tag": f"{name}={value}"}, 1) for name, value in tags.items())
    yield Series(WAITING, labels, model["waiting_outcomes"])
    yield Series(UNMATCHED, labels, model["unmatched_outcomes"])
    yield Series(STORED, labels, model["stored_ids"])
    if halves := model.get("halves"):
        yield Series(PAIRED, labels, halves["paired"])
        yield Series(WAITING_HALVES, labels | {"half": "request"}, halves["waiting_requests"])
        yield Series(WAITING_HALVES, labels | {"half": "response"}, halves["waiting_responses"])
        yield Series(LONE_HALVES, labels | {"half": "request"}, halves["lone_requests"])
        yield Series(LONE_HALVES, labels | {"half": "response"}, halves["lone_responses"])
    yield Series(CLOCK, labels, _seconds(times.clock))
    yield Series(MATURE_UNTIL, labels, _seconds(times.mature_until))
    yield Series(MATURE_AFTER, labels, model["mature_after_seconds"])
    for name, baseline in model["baseline"].items():
        yield Series(PROGRESS, labels | {"of": name}, baseline["progress"])
    for name, level in view.task.nominal_levels.items():
        yield Series(NOMINAL, labels | {"metric": name}, level)
    for kind, count in model["irregular"].items():
        yield Series(DATA_WARNINGS, labels | {"kind": kind}, count)
    for name, version in model["versions"].items():
        # Totals that were merged into `__other__` have been counted before, and would show as a burst of traffic.
        code = view.codebook.versions.code("", name)
        merged = view.codebook.versions[code].merged if code else 0
        yield Series(PREDICTIONS, labels | {"version": name}, version["total"]["predictions"] - merged)
    # All versions have the same windows.
    if any_version := next(iter(model["versions"].values()), None):
        for window in exported_windows(any_version, labels, times):
            yield Series(WINDOW_END, window.labels, _seconds(times.window_end(window.basis)))


def _seconds(time: int | None) -> float | None:
    return None if time is None else time / SECOND
