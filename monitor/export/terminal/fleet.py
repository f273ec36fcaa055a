"""Lays out many models for the overview: one line for each, with its status and its leading metric."""

from collections.abc import Iterator

from rich.console import RenderableType

from monitor.export.format import (
    NOWCAST,
    PROVISIONAL,
    SEVERITY_COLOURS,
    interval,
    literal,
    number,
    table,
)
from monitor.export.terminal.context import Context
from monitor.export.terminal.incidents import ReportedIncident
from monitor.export.terminal.main_figures import (
    FirstThatFits,
    baseline_of,
    leading_first,
    main_metrics,
    period_name,
    recent_window,
    versions_by_relevance,
)
from monitor.export.terminal.tables import ADJUSTED_NOTE, overall_column
from monitor.report.schema import Figure, ModelReport, NowcastFigure, Report, VersionReport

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


def fleet(report: Report, incidents: list[ReportedIncident], context: Context) -> Iterator[RenderableType]:
    """Yields a table with a line for each model, the troubled ones first, and the table's footnotes."""
    statuses = {name: _status(name, model, incidents, context) for name, model in report["models"].items()}
    names = sorted(statuses, key=lambda name: [*_STATUSES].index(statuses[name]))
    rows = [[name, statuses[name], *_fleet_cells(report, name)] for name in names]
    headings = ["model", "status", "version", "metric", "period", "value", "95% interval", "expected"]
    tables = []
    for left_out in ((), ("expected",), ("expected", "version")):
        first, *others = (
            [cell for cell, title in zip(row, headings, strict=True) if title not in left_out]
            for row in [headings, *rows]
        )
        tables.append(drawn := table(first[0], first[1:], others))
        for column in drawn.columns[: first.index("value")]:
            column.justify = "left"
        for row, name in zip(drawn.rows, names, strict=True):
            row.style = _STATUSES[statuses[name]]
    yield FirstThatFits(tables)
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
    if not (versions := versions_by_relevance(report, name)):
        return [""] * 6
    model = report["models"][name]
    version, metrics = model["versions"][versions[0]], main_metrics(report, name, versions[0])
    if not metrics:
        return [versions[0], *[""] * 5]
    metric = leading_first(model, metrics)[0]

    overall = overall_column(version)
    periods: list[tuple[str, Figure | NowcastFigure]] = [
        *(
            (f"nowcast {window}", each["metrics"][metric])
            for window, each in version.get("nowcast", {}).items()
            if metric in each["metrics"]
        ),
        *((period_name(column), column.summary["metrics"][metric]) for column in recent_window(version)),
        (period_name(overall), overall.summary["metrics"][metric]),
    ]
    period, figure = next((each for each in periods if each[1]["low"] is not None), periods[-1])
    return [
        versions[0],
        metric,
        period,
        number(figure["value"]),
        interval(figure),
        number(baseline_of(version, metric)),
    ]
