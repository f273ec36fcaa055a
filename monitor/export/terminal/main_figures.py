"""Lays out one model's main figures for the overview: a small table for each of its most relevant versions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table

from monitor.export.format import (
    NOWCAST,
    UNDEFINED,
    displayable_ranking,
    interval,
    listed,
    literal,
    number,
    plural,
    table,
)
from monitor.export.sentences import decay_sentence, maturity_sentence, time_left_sentence, version_wait_sentence
from monitor.export.terminal.tables import Column, bias_sentences, footnotes, overall_column
from monitor.report.schema import Figure, ModelReport, NowcastFigure, Report, Summary, VersionReport
from monitor.tasks.catalogue import task_class

MAX_VERSIONS = 2
MAX_METRICS = 8
_OPERATING_POINT = re.compile(r"_at_(fpr|top)_")


@dataclass(frozen=True)
class FirstThatFits:
    """Draws the first of some tables that needs no wrapped cell in the terminal, or else the last."""

    tables: Sequence[Table]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Table]:
        wide = options.update_width(2 * options.max_width)
        fitting = (each for each in self.tables if console.measure(each, options=wide).maximum <= options.max_width)
        yield next(fitting, self.tables[-1])


def of_model(report: Report, name: str) -> Iterator[RenderableType]:
    """Yields a model's heading, and the main figures of its most relevant versions."""
    model, versions = report["models"][name], versions_by_relevance(report, name)
    heading = literal(f"{name} ({model['task'] or 'no task'}). ", "bold")
    yield heading + literal(maturity_sentence(model) if versions else "No predictions yet.", "not bold")
    if versions and model["clock"]:
        yield from (literal(text) for use in model["baseline"] if (text := time_left_sentence(model, use)))
    notes: list[str] = []
    for version_name in versions[:MAX_VERSIONS]:
        version = model["versions"][version_name]
        metrics = main_metrics(report, name, version_name)
        # Until some predictions are mature, the total is skewed by the labels that come first.
        has_only_nowcast = version.get("nowcast") and not version["mature"]
        columns = [] if has_only_nowcast else [overall_column(version), *recent_window(version)]
        yield from ("", _version_table(version_name, version, columns, metrics))
        if decay := decay_sentence(report, name, version_name):
            yield literal(decay)
        yield from map(literal, _findings(model, version_name, columns, metrics))
        yield from map(literal, _worse_than_best(report, name, version_name))
        notes += footnotes(columns, metrics)
        notes += [NOWCAST] if version.get("nowcast") else []
    yield from (literal(note, "dim") for note in dict.fromkeys(notes))
    if hidden := versions[MAX_VERSIONS:]:
        yield literal(f"And {plural(len(hidden), 'more version')}: {listed(hidden)}.")


def _worse_than_best(report: Report, name: str, version: str) -> Iterator[str]:
    """Says that a version is clearly behind the best one. If the model has an experiment, only that gives a verdict."""
    ranking = displayable_ranking(report, name)
    has_experiment = any(each["model"] == name for each in report["experiments"].values())
    if not ranking or ranking["basis"] != "mature" or has_experiment:
        return
    best, *others = ranking["versions"]
    for ranked in others:
        if ranked["version"] == version and (gap := ranked["gap"]) and gap["verdict"] == "worse":
            yield (
                f"Worse than version {best['version']}: {ranking['metric']} differs by {number(gap['value'])} "
                f"({interval(gap)}). Each version is measured on its own traffic."
            )


def versions_by_relevance(report: Report, name: str) -> list[str]:
    """Puts the versions with a firing alert first, and then those with the most recent traffic."""
    versions = report["models"][name]["versions"]
    alerting = {alert["version"] for alert in report["alerts"] if alert["model"] == name and not alert["ended"]}

    def relevance(version: str) -> list[int]:
        figures = versions[version]
        periods = [*figures["provisional"].values(), *figures["windows"].values(), figures["total"]]
        return [version in alerting, *(period["predictions"] for period in periods)]

    return sorted(versions, key=relevance, reverse=True)


def main_metrics(report: Report, name: str, version_name: str) -> list[str]:
    """Chooses the metrics to show: first those with an alert, then the user's own, then the task's usual ones."""
    model = report["models"][name]
    version, task = model["versions"][version_name], task_class(model["task"])
    figures = (version["mature"] or version["total"])["metrics"]
    alerts = [alert for alert in report["alerts"] if alert["model"] == name]
    candidates = [
        *(alert["metric"] for alert in alerts if not alert["ended"]),
        *leading_first(model, [*figures])[:1],
        *model.get("custom_metrics", []),
        *filter(_OPERATING_POINT.search, figures),
        *(metric for each in model["versions"].values() for window in each["watched"].values() for metric in window),
        *(metric for each in report["experiments"].values() if each["model"] == name for metric in each["metrics"]),
        *(alert["metric"] for alert in alerts),
        *(metric for metric in figures if task.is_key_metric(metric)),
    ]
    known = [metric for metric in dict.fromkeys(candidates) if metric and metric in figures]
    if not version["mature"] and (nowcasts := version.get("nowcast")):
        projected = [metric for metric in known if any(metric in each["metrics"] for each in nowcasts.values())]
        return sorted(projected[:MAX_METRICS] or known[:MAX_METRICS], key=[*figures].index)
    # A metric with no value is still shown if the report says why, or if no metric has a value.
    shown = [metric for metric in known if figures[metric]["value"] is not None or "reason" in figures[metric]]
    return sorted((shown or known)[:MAX_METRICS], key=[*figures].index)


def leading_first(model: ModelReport, metrics: list[str]) -> list[str]:
    """Starts with the metrics that sum up a model in one number, such as AUC, or NDCG at the largest k."""
    families = (*task_class(model["task"]).leading_families, "pinball", "rmse")
    leading = (each for family in families for each in reversed(metrics) if re.sub(r"_\d+$", "_k", each) == family)
    return [*dict.fromkeys([*leading, *metrics])]


def baseline_of(version: VersionReport, metric: str) -> float | None:
    """Returns what the baseline expects of a watched metric in the window that is shown."""
    window = next((column.title for column in recent_window(version)), "")
    watched = version["watched"].get(window) or next(reversed(version["watched"].values()), {})
    return watched[metric]["baseline"] if metric in watched else None


def recent_window(version: VersionReport) -> list[Column]:
    """Returns the shortest window with enough labels to show any drop, or else the longest. A nowcast replaces it."""
    windows = version["windows"] or version["provisional"]
    if not windows or version.get("nowcast"):
        return []
    judged = (
        window
        for window, metrics in version["watched"].items()
        if window in windows and metrics and all(metric["detectable_drop"] is not None for metric in metrics.values())
    )
    window = next(judged, [*windows][-1])
    return [Column(window, windows[window], not version["windows"])] if windows[window]["predictions"] else []


def _version_table(name: str, version: VersionReport, columns: list[Column], metrics: list[str]) -> RenderableType:
    """Tabulates the metrics over all time and lately, beside their baseline. A narrow terminal gets fewer columns."""
    cells = [[f"version {name}", "predictions", "labelled", *metrics]]
    for column in columns:
        figures = [column.summary["metrics"][metric] for metric in metrics]
        cells += _figure_columns(period_name(column), "95% interval", _counts(column.summary), figures)
    for window, nowcast in version.get("nowcast", {}).items():
        cells += _figure_columns(f"nowcast {window}", "range", ["", ""], [*map(nowcast["metrics"].get, metrics)])
    baselines = [baseline_of(version, metric) for metric in metrics]
    baseline = [["expected", "", "", *map(number, baselines)]] if baselines.count(None) < len(baselines) else []
    choices = [cells + baseline, cells]
    if len(columns) > 1:
        choices.append(cells[:-1] + baseline)

    def drawn(choice: list[list[str]]) -> Table:
        headings, *rows = zip(*choice, strict=True)
        return table(headings[0], headings[1:], (row for row in rows if any(row[1:])))

    return FirstThatFits([*map(drawn, choices)])


def period_name(column: Column) -> str:
    """Names a period. A mature window ends where the labels are complete, which may be weeks ago."""
    if column.title in ("total", "mature"):
        return column.heading.replace("mature", "all mature")
    return f"{'last' if column.is_provisional else 'mature'} {column.heading}"


def _counts(summary: Summary) -> list[str]:
    return [f"{summary['predictions']:,}", f"{summary['labelled']:,}"]


def _figure_columns(
    period: str, bounds: str, counts: list[str], figures: Sequence[Figure | NowcastFigure | None]
) -> list[list[str]]:
    """Returns a column of values headed `period`, and a column of intervals headed `bounds`."""
    values = (number(figure["value"]) if figure else UNDEFINED for figure in figures)
    intervals = (interval(figure) if figure else UNDEFINED for figure in figures)
    return [[period, *counts, *values], [bounds, "", "", *intervals]]


def _findings(model: ModelReport, name: str, columns: list[Column], metrics: list[str]) -> Iterator[str]:
    """Yields a sentence for each bad sign that only the full report's tables would otherwise show."""
    version = model["versions"][name]
    if wait := version_wait_sentence(model, name):
        yield wait
    if columns:
        yield from [*bias_sentences(model, columns)][-1:]
    if (offline := version["offline"]) and offline["basis"] == "mature":
        gaps = offline["gap"]
        if worse := [metric for metric in metrics if metric in gaps and gaps[metric]["verdict"] == "worse"]:
            yield f"Worse than on the reference file: {listed(worse)}."
    drifts = {**version["drift"], "the predictions": version["prediction_drift"], "the labels": version["label_drift"]}
    if drifted := [field for field, drift in drifts.items() if drift and drift["drifted"]]:
        yield f"Drifted from the baseline: {listed(drifted)}."
