"""Lays out the whole report for a terminal, for the commands `replay` and `report`.

The report may have come from a daemon as JSON, so this package reads nothing but the report: no settings and no
engine. A star marks a provisional figure, whose labels are still arriving.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import cast

from rich.console import Group, RenderableType

from monitor.alerting.templates import values_sentence
from monitor.core.times import SECOND, about
from monitor.export.format import SEVERITY_COLOURS, displayable_ranking, literal
from monitor.export.sentences import baseline_facts, bias_sentence, rejected_sentence, version_wait_sentence
from monitor.export.terminal import experiments, tables
from monitor.report.schema import AlertReport, EventCounts, ModelReport, Report
from monitor.tasks.catalogue import task_class

MAX_SEGMENT_METRICS = 4
MAX_ENDED_ALERTS = 20


def render(report: Report, brief: bool = False) -> Group:
    """Renders the report, with the alerts last, where a terminal leaves them in sight.

    `brief` leaves out the classes, dummy predictors, thresholds, calibration, histograms and an experiment's days.
    """
    parts = [part for name in report["models"] for part in _model(name, report, brief)]
    reasons = report["events"]["rejected_by_reason"]
    if reasons and not any(model["versions"] or model["failing_checks"] for model in report["models"].values()):
        parts.insert(0, literal(rejected_sentence("There are no predictions", "event", reasons), "bold yellow"))
    for name, result in report["experiments"].items():
        parts += experiments.experiment(name, result, brief)
    parts.append(Group(_events(report["events"]), *(literal(note, "yellow") for note in report["notes"])))
    parts.append(Group(*_alerts(report["alerts"])))
    return Group(*[line for part in parts for line in (part, "")][:-1])


def _model(name: str, report: Report, brief: bool) -> Iterator[RenderableType]:
    model, facts = report["models"][name], []
    if model["mature_until"]:
        facts.append(f"Labels are complete up to {model['mature_until']}.")
        if mature_after := model["mature_after_seconds"]:
            facts.append(f"They take up to {about(round(mature_after * SECOND))}.")
    facts += baseline_facts(model)
    if model["waiting_outcomes"] or model["unmatched_outcomes"]:
        facts.append(
            f"{model['waiting_outcomes']:,} outcomes wait for their prediction, "
            f"and {model['unmatched_outcomes']:,} never met one."
        )
    if not model["versions"]:
        facts.append("No predictions yet.")
    yield Group(literal(f"{name} ({model['task'] or 'no task'})", "bold underline"), *map(literal, facts))
    for version_name in model["versions"]:
        yield from _version(version_name, model, brief)
    if ranking := displayable_ranking(report, name):
        yield tables.ranking(ranking)


def _version(name: str, model: ModelReport, brief: bool) -> Iterator[RenderableType]:
    """Renders one version. While labels are arriving the total may be skewed, so its mature part is shown first."""
    version, task = model["versions"][name], task_class(model["task"])
    total, mature = version["total"], version["mature"]
    is_provisional = bool(version["provisional"]) and (not mature or mature["predictions"] < total["predictions"])
    columns = [tables.Column("total", total, is_provisional)]
    if mature and is_provisional:
        # A nowcast takes the place of the skewed total.
        columns = [tables.Column("mature", mature, False), *([] if version.get("nowcast") else columns)]
    windows = version["windows"] or version["provisional"]
    columns += [tables.Column(window, summary, not version["windows"]) for window, summary in windows.items()]
    if version.get("nowcast") and not mature:
        yield literal(f"version {name}: {total['predictions']:,} predictions, none of them mature yet.")
    else:
        yield tables.metrics(name, columns)
    if wait := version_wait_sentence(model, name):
        yield literal(wait)
    if biases := list(_biases(model, columns)):
        yield Group(*map(literal, biases))
    yield from tables.nowcasts(version)
    yield from tables.watched(version)
    yield from tables.drift(version)
    yield from tables.confusion(mature or total)
    # The report of an earlier release's daemon has no custom metrics and no reference groups.
    custom = model.get("custom_metrics", [])
    key_metrics = [metric for metric in total["metrics"] if task.is_key_metric(metric) and metric not in custom]
    for field, segments in version["segments"].items():
        summaries = {value: segment["mature"] or segment["total"] for value, segment in segments.items()}
        title = f"{field}, mature" if mature and is_provisional else tables.starred(field, is_provisional)
        yield tables.segments(title, summaries, key_metrics[:MAX_SEGMENT_METRICS])
        for first in range(0, len(custom), MAX_SEGMENT_METRICS):
            yield tables.segments(title, summaries, custom[first : first + MAX_SEGMENT_METRICS])
    for field, reference in model.get("reference_groups", {}).items():
        yield tables.fairness(version, field, reference)
    if version["offline"]:
        yield tables.offline(version["offline"])
    if not brief:
        yield from tables.details(mature or total)


def _biases(model: ModelReport, columns: list[tables.Column]) -> Iterator[str]:
    """Says whether a regression runs high or low over all mature time, and in the shortest window that shows either."""
    overall, *others = columns
    if not overall.is_provisional and (sentence := bias_sentence(model, overall.summary, "overall")):
        yield sentence
    windows = (column for column in others if not column.is_provisional)
    recent = (column for column in windows if column.summary["labelled"] < overall.summary["labelled"])
    sentences = (bias_sentence(model, column.summary, f"in the mature {column.title}") for column in recent)
    yield from islice(filter(None, sentences), 1)


def _events(events: EventCounts) -> RenderableType:
    counts = [f"{count:,} {status}" for status, count in events.items() if isinstance(count, int) and count]
    text = f"Events: {', '.join(counts) or 'none yet'}."
    if reasons := [f"{count:,} {reason}" for reason, count in events["rejected_by_reason"].items()]:
        text += f" Rejected as: {', '.join(reasons)}."
    return literal(text)


def _alerts(alerts: list[AlertReport]) -> Iterator[RenderableType]:
    firing = [alert for alert in alerts if not alert["ended"]]
    ended = [alert for alert in alerts if alert["ended"]]
    yield literal(f"Alerts: {len(firing)} firing, {len(ended)} ended." if alerts else "No alerts.", "bold")
    if len(ended) > MAX_ENDED_ALERTS:
        yield f"The latest {MAX_ENDED_ALERTS} that ended follow; --json has them all."
    for alert in [*ended[-MAX_ENDED_ALERTS:], *firing]:
        subject = " ".join(filter(None, (alert["model"], alert["version"]))) or "the monitor"
        if alert["ended"]:
            when, colour = f"{alert['started']} to {alert['ended']}", ""
            if alert["ending"] == "persisted":
                when += ", not recovered"
        else:
            when = f"since {alert['started']}" if alert["severity"] == "info" else f"FIRING since {alert['started']}"
            colour = SEVERITY_COLOURS[alert["severity"]]
        silenced = " (silenced)" if alert["silenced"] else ""
        yield literal(f"{alert['name']} on {subject}, {when}{silenced}", f"bold {colour}")
        yield literal(f"  {alert['summary']}")
        # The report of an earlier release's daemon has no values.
        if values := cast(Mapping[str, float] | None, alert.get("values")):
            yield literal(f"  {values_sentence(alert['onset'] or '', values, has_ended=bool(alert['ended']))}")
