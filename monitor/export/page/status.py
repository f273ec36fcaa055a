"""Answers "is anything wrong?" at the top of the page, with a headline and a card for each model.

Having no alert counts as good news only for a model that could have raised one. Any other quiet model is "unjudged",
and its card says why.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import SEVERITY_ORDER, Incident, incidents_of
from monitor.config.model import ModelSettings
from monitor.core.times import MINUTE, about
from monitor.export.format import listed, plural
from monitor.export.page.contents import PageContents, Period, serving_versions
from monitor.export.page.panel import VersionPanel
from monitor.export.page.rejects import shortage_of, shortages
from monitor.export.sentences import bias_sentence, time_left_sentence, version_wait_sentence
from monitor.report.notes import why_not_mature
from monitor.report.schema import AlertReport, Figure, NowcastFigure, VersionReport

Level = Literal["critical", "warning", "info", "past", "unjudged", "ok"]
"""The levels, worst first. Each is also a CSS class.

"info" is for a model that has decayed, and "past" for a replay whose alerts have all ended.
"""
MAX_CLOCK_GAP = 2 * MINUTE
"""A daemon's model is unjudged while its clock is further than this behind or ahead of the wall clock."""


@dataclass(frozen=True)
class KeyFigures:
    """The few figures on a model's card. They are for its most interesting version, in its latest period."""

    version: str
    period: Period
    metric: str | None
    figure: Figure | None
    baseline: float | None
    predictions: int  # of all versions, in the provisional window of the period's length; for all time, the period's
    elapsed: int | None  # how much of that window has passed, since its last bucket is still filling
    coverage: float | None  # the share of the period's predictions that have a label, of those that can
    nowcast: tuple[str, NowcastFigure] | None  # with its window; it is shown in place of a provisional `figure`
    bias: str | None  # a sentence, if a regression runs high or low in the period


@dataclass(frozen=True)
class ModelStatus:
    """What a model's card shows."""

    name: str
    level: Level
    label: str  # a word or two, such as "Learning"
    reason: str
    key_figures: KeyFigures | None  # None for a model with no predictions


@dataclass(frozen=True)
class Headline:
    level: Level
    text: str
    detail: str


def model_statuses(contents: PageContents) -> list[ModelStatus]:
    """Returns the status of each model: the worst first, and otherwise in the order of the configuration."""
    names = contents.report["models"]
    statuses = [ModelStatus(name, *_assess(contents, name), _key_figures(contents, name)) for name in names]
    return sorted(statuses, key=lambda status: get_args(Level).index(status.level))


def headline(contents: PageContents, models: list[ModelStatus]) -> Headline:
    """Sums up the result of `model_statuses`, and the daemon's own alerts, in one line."""
    worst = models[0].level
    alerting = [model.name for model in models if model.level in ("critical", "warning")]
    unjudged = [model.name for model in models if model.level == "unjudged"]
    ended = 0
    if contents.is_replay:
        ended = sum(len(contents.problem_alerts(model.name, firing=False)) for model in models)

    sentences = []
    decayed = [model.name for model in models if model.level == "info"]
    if alerting and decayed:
        sentences.append(f"Worse than at the start: {listed(decayed)}.")
    if decayed and not alerting and ended:
        sentences.append(f"{plural(ended, 'alert')} fired and ended.")
    if alerting and ended:
        sentences.append(f"{ended:,} more fired and ended.")
    if unjudged:
        sentences.append(f"Not fully checked: {listed(unjudged)}.")
    if healthy := sum(model.level == "ok" for model in models):
        sentences.append(f"{plural(healthy, 'model')} {'is' if healthy == 1 else 'are'} checked, with no alert.")
    detail = " ".join(sentences)

    daemon_alerts = contents.problem_alerts(None, firing=True)
    if firing := [alert for name in alerting for alert in contents.problem_alerts(name, firing=True)] + daemon_alerts:
        own = dict.fromkeys(alert["file"] or "the monitor itself" for alert in daemon_alerts)
        subjects = listed([*alerting, *own])
        when = " at the end" if contents.is_replay else ""
        return Headline(_worst_severity(firing), f"{plural(len(firing), 'alert')} firing on {subjects}{when}", detail)
    if decayed:
        return Headline("info", f"Worse than at the start: {listed(decayed)}", detail)
    if worst == "past":
        past = [model.name for model in models if model.level == "past"]
        return Headline(worst, f"{plural(ended, 'alert')} fired on {listed(past)}, and ended", detail)
    if contents.problem:
        return Headline("unjudged", "No alert is firing, but the daemon has a problem", "")
    if not any(model["versions"] for model in contents.report["models"].values()):
        if shortages(contents):
            return Headline("warning", "No predictions yet, and events are being rejected", "")
        return Headline(worst, "No predictions yet", "Nothing can be checked until some arrive.")
    quiet = "No alert fired" if contents.is_replay else "No alert is firing"
    return Headline(worst, f"{quiet}, but not everything can be checked" if unjudged else quiet, detail)


def unknown_in_address(contents: PageContents, shown: VersionPanel) -> str | None:
    """Says that the daemon lacks the model or the version that the address names, and what is shown in its place."""
    model, version = contents.asked_model, contents.asked_version
    if model and model not in contents.settings:
        return f'There is no model "{model}", only {listed([*contents.settings])}. The page shows {shown.name} instead.'
    if version and shown.version and version not in shown.versions:
        return f'{shown.name} has no version "{version}". The page shows version {shown.version} instead.'
    return None


def _key_figures(contents: PageContents, name: str) -> KeyFigures | None:
    if not (versions := contents.versions_by_interest(name)):
        return None
    panel = VersionPanel(contents, name, versions[0])
    metric, period, times = panel.main_metric, panel.latest, panel.times
    summary, elapsed, coverage = period.summary, None, None
    if period.window is not None and times.clock is not None:
        elapsed = times.windows[period.window] - max(times.now - times.clock, 0)
    if panel.task.has_labels and (labellable := summary["predictions"] - summary.get("unlabellable", 0)):
        coverage = summary["labelled"] / labellable
    all_versions = panel.model["versions"].values()
    recent = [version["provisional"][period.window] for version in all_versions] if period.window else [summary]
    nowcast = None
    if metric and period.provisional and panel.nowcast and metric in panel.nowcast.metrics:
        nowcast = panel.nowcast.window, panel.nowcast.metrics[metric]
    return KeyFigures(
        versions[0],
        period,
        metric,
        figure=summary["metrics"][metric] if metric else None,
        baseline=panel.baseline(metric) if metric else None,
        predictions=sum(window["predictions"] for window in recent),
        elapsed=elapsed,
        coverage=coverage,
        nowcast=nowcast,
        bias=None if period.provisional else bias_sentence(panel.model, summary),
    )


def _assess(contents: PageContents, name: str) -> tuple[Level, str, str]:
    """Returns a model's level, with the label and the reason for its card."""
    if progress := contents.catching_up.get(name):
        # An alert that is firing by the model's own clock may be long over.
        return "unjudged", "Catching up", progress
    if firing := contents.problem_alerts(name, firing=True):
        level = _worst_severity(firing)
        silenced = " (silenced)" if all(alert["silenced"] for alert in firing) else ""
        return level, level.capitalize(), _alert_names(firing) + silenced
    level, label, reason = _assess_quiet(contents, name)
    if (metrics := contents.decayed_metrics(name)) and level != "unjudged":
        return "info", "Decayed", f"Worse than at the start in {listed(metrics)}."
    return level, label, reason


def _assess_quiet(contents: PageContents, name: str) -> tuple[Level, str, str]:
    """Assesses a model that has no warning and no critical alert firing."""
    model, settings, clock = contents.report["models"][name], contents.settings[name], contents.times[name].clock
    if contents.is_replay and (ended := contents.problem_alerts(name, firing=False)):
        return "past", "Alerts ended", _alert_names(ended)
    if failing := model["failing_checks"]:
        return "unjudged", "Check failing", f"Failing: {listed(failing)}. See the notes below."
    if not model["versions"]:
        is_rejected = shortage_of(contents, name) is not None
        return "unjudged", "No data", "Its predictions were rejected." if is_rejected else "No predictions yet."
    if clock is None:
        return "unjudged", "Totals only", "The predictions have no timestamps, so nothing is checked."
    if not contents.is_replay and (lag := contents.taken - clock) > MAX_CLOCK_GAP:
        return "unjudged", "Behind", f"The daemon is {about(lag)} behind in reading this model's events."
    if not contents.is_replay and clock - contents.taken > MAX_CLOCK_GAP:
        return "unjudged", "Clock ahead", "The model's clock is in the future, so nothing is checked. See the notes."
    if label_and_reason := _why_no_alert_could_fire(contents, name):
        return "unjudged", *label_and_reason
    return "ok", "No alert", "" if _watches_drops(settings) else "Metric drops are not checked."


def _why_no_alert_could_fire(contents: PageContents, name: str) -> tuple[str, str] | None:
    """Returns a label and a reason if the checks could not alert on some serving version, and otherwise None.

    For a model that watches metrics, the check in question is for drops. For any other model, it is for drift.
    """
    model, watches_drops = contents.report["models"][name], _watches_drops(contents.settings[name])
    baseline = "outcomes" if watches_drops else "inputs"
    time_left = time_left_sentence(model, baseline)
    if watches_drops and not contents.has_any_outcome(name):
        if (shortage := shortage_of(contents, name)) and shortage.kind == "outcome":
            return "No labels", "Its outcomes were rejected, so no metric is known."
        return "No labels", f"No prediction has its outcome yet, so no metric is known. {time_left or ''}".strip()
    if watches_drops and not model["mature_until"]:
        if time_left and model["mature_after_seconds"] is None:
            return "Learning", f"Learning how long labels take. {time_left}"
        return "Learning", f"No window is mature, since {why_not_mature(model)}. {time_left or ''}".strip()
    if time_left or model["baseline"][baseline]["state"] == "learning":
        has_reference = model["baseline"][baseline]["source"] == "reference"
        activity = "Waiting for labels to mature" if has_reference else "Learning what is normal"
        return "Learning", f"{activity}. {time_left or ''}".strip()
    versions = {name: model["versions"][name] for name in serving_versions(model)}
    if "outcomes" in model["baseline"] and any(version["held"] for version in versions.values()):
        return "On hold", "The mature windows lack labels, so no metric alert starts or ends."
    is_checked = _could_show_drop if watches_drops else _could_show_drift
    unchecked = [name for name, version in versions.items() if not is_checked(version)]
    if not unchecked:
        return None
    lack = "too few recent mature labels to show a drop" if watches_drops else "no recent data to check for drift"
    is_partial = len(unchecked) < len(versions)
    reason = f"Version {listed(unchecked)} has {lack}." if is_partial else f"The model has {lack}."
    if watches_drops and (wait := version_wait_sentence(model, unchecked[0])):
        reason = wait if len(unchecked) == 1 else f"{reason} {wait}"
    return "Partly checked" if is_partial else "Not checked", reason


def _watches_drops(settings: ModelSettings) -> bool:
    return bool(settings.watched) and "MetricDrop" not in settings.checks.disable


def _could_show_drop(version: VersionReport) -> bool:
    watched = (metric for window in version["watched"].values() for metric in window.values())
    return any(metric["detectable_drop"] is not None for metric in watched)


def _could_show_drift(version: VersionReport) -> bool:
    drifts = *version["drift"].values(), version["prediction_drift"]
    return any(drift and drift["distance"] is not None for drift in drifts)


def _worst_severity(firing: list[AlertReport]) -> Level:
    return "critical" if any(alert["severity"] == "critical" for alert in firing) else "warning"


def _alert_names(alerts: list[AlertReport]) -> str:
    """Lists the alerts' names, critical ones first, as in "MetricDrop (2), FeatureDrift"."""
    counts = Counter(alert["name"] for alert in sorted(alerts, key=lambda alert: alert["severity"]))
    return ", ".join(f"{name} ({count})" if count > 1 else name for name, count in counts.items())


class IncidentCard(NamedTuple):
    incident: Incident
    alerts: list[AlertReport]  # the firing alerts by importance, and then the ended ones

    @property
    def severity(self) -> str:
        """The severity of the leading alert. A critical alert that has ended no longer makes its incident critical."""
        return self.alerts[0]["severity"]


def incident_cards(
    reports: list[AlertReport], alerts_by_id: Mapping[str, Alert]
) -> tuple[list[IncidentCard], list[IncidentCard]]:
    """Returns the cards of the firing incidents, most severe first, and of the past incidents, latest first."""
    reports_by_id = {report["id"]: report for report in reports}
    cards = []
    for incident in incidents_of(alerts_by_id[report["id"]] for report in reports):
        firing_first = sorted(incident.ranked_alerts, key=lambda alert: not alert.is_firing)
        cards.append(IncidentCard(incident, [reports_by_id[alert.id] for alert in firing_first]))
    firing = [card for card in cards if card.incident.is_firing]
    firing.sort(key=lambda card: SEVERITY_ORDER.index(card.severity))
    return firing, [card for card in reversed(cards) if not card.incident.is_firing]
