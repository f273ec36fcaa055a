"""Lays out the models' main figures for the overview: a small table for each version, or one line for each model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table

from monitor.export.format import (
    NOWCAST,
    PROVISIONAL,
    SEVERITY_COLOURS,
    UNDEFINED,
    interval,
    listed,
    literal,
    number,
    plural,
    table,
)
from monitor.export.sentences import maturity_sentence, time_left_sentence, version_wait_sentence
from monitor.export.terminal.context import Context
from monitor.export.terminal.incidents import ReportedIncident
from monitor.export.terminal.tables import ADJUSTED_NOTE, Column, bias_sentences, footnotes, overall_column
from monitor.report.schema import Figure, ModelReport, NowcastFigure, Report, Summary, VersionReport
from monitor.tasks.catalogue import task_class

MAX_VERSIONS = 2
MAX_METRICS = 8
_OPERATING_POINT = re.compile(r"_at_(fpr|top)_")
_STATUSES = {
    "critical": SEVERITY_COLOURS["critical"],
    "warning": SEVERITY_COLOURS["warning"],
    "decayed": SEVERITY_COLOURS["info"],
    "alerts ended": "",
    "check failing": "yellow",
    "no data": "yellow",
    "no labels": "yellow",
    "not checked": "yellow",
    "learning": "",
    "no alert": "",
}
"""The statuses of a model, worst first, with their colours."""


@dataclass(frozen=True)
class _FirstThatFits:
    """Draws the first of some tables that needs no wrapped cell in the terminal, or else the last."""

    tables: Sequence[Table]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Table]:
        wide = options.update_width(2 * options.max_width)
        fitting = (each for each in self.tables if console.measure(each, options=wide).maximum <= options.max_width)
        yield next(fitting, self.tables[-1])


def of_model(report: Report, name: str) -> Iterator[RenderableType]:
    """Yields a model's heading, and the main figures of its most relevant versions."""
    model, versions = report["models"][name], _versions_by_relevance(report, name)
    heading = literal(f"{name} ({model['task'] or 'no task'}). ", "bold")
    yield heading + literal(maturity_sentence(model) if versions else "No predictions yet.", "not bold")
    if versions and model["clock"]:
        yield from (literal(text) for use in model["baseline"] if (text := time_left_sentence(model, use)))
    notes: list[str] = []
    for version_name in versions[:MAX_VERSIONS]:
        version = model["versions"][version_name]
        metrics = _main_metrics(report, name, version_name)
        columns = [overall_column(version), *_recent_window(version)]
        yield from ("", _version_table(version_name, version, columns, metrics))
        yield from map(literal, _findings(model, version_name, columns, metrics))
        notes += footnotes(columns, metrics) if version["mature"] or not version.get("nowcast") else []
        notes += [NOWCAST] if version.get("nowcast") else []
    yield from (literal(note, "dim") for note in dict.fromkeys(notes))
    if hidden := versions[MAX_VERSIONS:]:
        yield literal(f"And {plural(len(hidden), 'more version')}: {listed(hidden)}.")


def _versions_by_relevance(report: Report, name: str) -> list[str]:
    """Puts the versions with a firing alert first, and then those with the most recent traffic."""
    versions = report["models"][name]["versions"]
    alerting = {alert["version"] for alert in report["alerts"] if alert["model"] == name and not alert["ended"]}

    def relevance(version: str) -> list[int]:
        periods = [*versions[version]["provisional"].values(), versions[version]["total"]]
        return [version in alerting, *(period["predictions"] for period in periods)]

    return sorted(versions, key=relevance, reverse=True)


def _main_metrics(report: Report, name: str, version_name: str) -> list[str]:
    """Chooses the metrics to show: first those with an alert, then the user's own, then the task's usual ones."""
    model = report["models"][name]
    version, task = model["versions"][version_name], task_class(model["task"])
    figures = (version["mature"] or version["total"])["metrics"]
    alerts = [alert for alert in report["alerts"] if alert["model"] == name]
    candidates = [
        *(alert["metric"] for alert in alerts if not alert["ended"]),
        *_leading_first(model, [*figures])[:1],
        *model.get("custom_metrics", []),
        *filter(_OPERATING_POINT.search, figures),
        *(metric for window in version["watched"].values() for metric in window),
        *(metric for each in report["experiments"].values() if each["model"] == name for metric in each["metrics"]),
        *(alert["metric"] for alert in alerts),
        *(metric for metric in figures if task.is_key_metric(metric)),
    ]
    known = [metric for metric in dict.fromkeys(candidates) if metric and metric in figures]
    # A metric with no value is still shown if the report says why, or if no metric has a value.
    shown = [metric for metric in known if figures[metric]["value"] is not None or "reason" in figures[metric]]
    return sorted((shown or known)[:MAX_METRICS], key=[*figures].index)


def _leading_first(model: ModelReport, metrics: list[str]) -> list[str]:
    """Starts with the metrics that sum up a model in one number, such as AUC, or NDCG at the largest k."""
    families = (*task_class(model["task"]).leading_families, "pinball", "rmse")
    leading = (each for family in families for each in reversed(metrics) if re.sub(r"_\d+$", "_k", each) == family)
    return [*dict.fromkeys([*leading, *metrics])]


def _baseline(version: VersionReport, metric: str) -> float | None:
    """Returns what the baseline expects of a watched metric in the window that is shown."""
    window = next((column.title for column in _recent_window(version)), "")
    watched = version["watched"].get(window) or next(reversed(version["watched"].values()), {})
    return watched[metric]["baseline"] if metric in watched else None


def _recent_window(version: VersionReport) -> list[Column]:
    """Returns the shortest window with enough labels to show a drop, or else the longest. A nowcast replaces it."""
    windows = version["windows"] or version["provisional"]
    if not windows or version.get("nowcast"):
        return []
    judged = (
        window
        for window, metrics in version["watched"].items()
        if window in windows and any(metric["detectable_drop"] is not None for metric in metrics.values())
    )
    window = next(judged, [*windows][-1])
    return [Column(window, windows[window], not version["windows"])] if windows[window]["predictions"] else []


def _version_table(name: str, version: VersionReport, columns: list[Column], metrics: list[str]) -> RenderableType:
    """Tabulates the metrics over all time and lately, beside their baseline. A narrow terminal gets fewer intervals."""
    headings, cells = [], []
    # Until some predictions are mature, the total is skewed by the labels that come first.
    for column in columns if version["mature"] or not version.get("nowcast") else []:
        summary = column.summary
        headings += [column.heading if column is columns[0] else f"last {column.heading}", "95% interval"]
        cells += _figure_columns(_counts(summary), [summary["metrics"][metric] for metric in metrics])
    for window, nowcast in version.get("nowcast", {}).items():
        headings += [f"nowcast {window}", "range"]
        cells += _figure_columns(["", ""], [nowcast["metrics"].get(metric) for metric in metrics])
    if not cells[0][0]:
        cells[0][0] = f"{version['total']['predictions']:,}"
    choices = [range(len(headings)), [at for at in range(len(headings)) if at != 1]]

    baselines = [_baseline(version, metric) for metric in metrics]
    extra = [["baseline", "", "", *map(number, baselines)]] if any(each is not None for each in baselines) else []

    def with_columns(positions: Sequence[int]) -> Table:
        chosen = [*([headings[at], *cells[at]] for at in positions), *extra]
        first, *rows = zip([f"version {name}", "predictions", "labelled", *metrics], *chosen, strict=True)
        return table(first[0], first[1:], (row for row in rows if any(row[1:])))

    return _FirstThatFits([with_columns(positions) for positions in choices[: len(headings) // 2]])


def _counts(summary: Summary) -> list[str]:
    return [f"{summary['predictions']:,}", f"{summary['labelled']:,}"]


def _figure_columns(counts: list[str], figures: Sequence[Figure | NowcastFigure | None]) -> list[list[str]]:
    """Returns a column of values and a column of intervals."""
    values = [number(figure["value"]) if figure else UNDEFINED for figure in figures]
    return [[*counts, *values], ["", "", *(interval(figure) if figure else UNDEFINED for figure in figures)]]


def _findings(model: ModelReport, name: str, columns: list[Column], metrics: list[str]) -> Iterator[str]:
    """Yields a sentence for each bad sign that only the full report's tables would otherwise show."""
    version, overall = model["versions"][name], columns[0]
    if wait := version_wait_sentence(model, name):
        yield wait
    yield from bias_sentences(model, columns)
    figures = {metric: overall.summary["metrics"][metric] for metric in metrics if not overall.is_provisional}
    if beaten := [each for each, figure in figures.items() if "trivial" in figure and figure["trivial"]["verdict"] == "worse"]:
        yield f"Worse than a predictor that ignores its input: {listed(beaten)}."
    if (offline := version["offline"]) and offline["basis"] == "mature":
        gaps = offline["gap"]
        if worse := [metric for metric in metrics if metric in gaps and gaps[metric]["verdict"] == "worse"]:
            yield f"Worse than on the reference file: {listed(worse)}."
    drifts = {**version["drift"], "the predictions": version["prediction_drift"], "the labels": version["label_drift"]}
    if drifted := [field for field, drift in drifts.items() if drift and drift["drifted"]]:
        yield f"Drifted from the baseline: {listed(drifted)}."


def fleet(report: Report, incidents: list[ReportedIncident], context: Context) -> Iterator[RenderableType]:
    """Yields a table with a line for each model, the troubled ones first, and the table's footnotes."""
    statuses = {name: _status(name, model, incidents, context) for name, model in report["models"].items()}
    names = sorted(statuses, key=lambda name: [*_STATUSES].index(statuses[name]))
    rows = [[name, statuses[name], *_fleet_cells(report, name)] for name in names]
    headings = ["model", "status", "version", "metric", "period", "value", "95% interval", "baseline"]
    tables = []
    for left_out in ((), ("baseline",), ("baseline", "version")):
        first, *others = ([cell for cell, title in zip(row, headings, strict=True) if title not in left_out] for row in [headings, *rows])
        tables.append(drawn := table(first[0], first[1:], others))
        for column in drawn.columns[: first.index("value")]:
            column.justify = "left"
        for row, name in zip(drawn.rows, names, strict=True):
            row.style = _STATUSES[statuses[name]]
    yield _FirstThatFits(tables)
    periods = " ".join(row[headings.index("period")] for row in rows)
    for mark, note in {"*": PROVISIONAL, "‡": ADJUSTED_NOTE, "nowcast": NOWCAST}.items():
        if mark in periods:
            yield literal(note, "dim")


def _status(name: str, model: ModelReport, incidents: list[ReportedIncident], context: Context) -> str:
    """Returns one of `_STATUSES`. A model that could not have raised an alert does not get "no alert"."""
    own, versions = [incident for incident in incidents if incident.model == name], model["versions"].values()
    firing = {incident.severity for incident in own if not incident.ended}
    has_outcomes = "outcomes" in model["baseline"]
    applies = {
        "critical": "critical" in firing,
        "warning": "warning" in firing,
        "decayed": "info" in firing,
        "alerts ended": context.replay and own,
        "check failing": model["failing_checks"],
        "no data": not versions,
        "no labels": has_outcomes and all(each["held"] or not _has_labels(each) for each in versions),
        "not checked": not model["clock"] or any(reason.startswith(f"{name}: ") for reason in context.unjudged),
        "learning": any(each["state"] == "learning" or "seconds_left" in each for each in model["baseline"].values()),
    }
    return next((status for status, is_true in applies.items() if is_true), "no alert")


def _has_labels(version: VersionReport) -> bool:
    return any(figure["n"] for metric, figure in version["total"]["metrics"].items() if metric != "selection_rate")


def _fleet_cells(report: Report, name: str) -> list[str]:
    """Returns the version, the metric, the period, the value, the interval and the baseline for a model's line."""
    if not (versions := _versions_by_relevance(report, name)):
        return [""] * 6
    model = report["models"][name]
    version, metrics = model["versions"][versions[0]], _main_metrics(report, name, versions[0])
    if not metrics:
        return [versions[0], *[""] * 5]
    metric = _leading_first(model, metrics)[0]

    overall = overall_column(version)
    periods: list[tuple[str, Figure | NowcastFigure]] = [
        *((f"nowcast {window}", each["metrics"][metric]) for window, each in version.get("nowcast", {}).items() if metric in each["metrics"]),
        *((f"last {column.heading}", column.summary["metrics"][metric]) for column in _recent_window(version)),
        (overall.heading, overall.summary["metrics"][metric]),
    ]
    period, figure = next((each for each in periods if each[1]["low"] is not None), periods[-1])
    return [versions[0], metric, period, number(figure["value"]), interval(figure), number(_baseline(version, metric))]
