"""What every dashboard has: links to the others, annotations, and rows of panels on Grafana's grid."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import TypeVar

from grafana_foundation_sdk.builders.dashboard import AnnotationQuery, AnnotationTarget, Dashboard, DashboardLink, Row
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, DashboardLinkType

from dashboards.panels import BAD, DATASOURCE, EARLY, MEASURED, Panel
from dashboards.promql import MODEL, series
from dashboards.variables import Variable, datasource

TAG = "model-monitor"
TITLES = {
    "overview": "Overview",
    "classification": "Classification",
    "regression": "Regression",
    "ranking": "Ranking",
    "drift": "Drift",
    "experiments": "Experiments",
    "health": "Monitor health",
}
GRID_COLUMNS = 24
GRAFANA = DataSourceRef(type_val="grafana", uid="-- Grafana --")
MAX_ANNOTATIONS = 200

Line = list[Panel]
Control = TypeVar("Control", AnnotationQuery, DashboardLink)


def address(name: str) -> str:
    """It keeps the data source. The model is left behind, since the next dashboard may be for another task."""
    return f"/d/{TAG}-{name}?${{datasource:queryparam}}"


def board(name: str, description: str, variables: Sequence[Variable], rows: Mapping[str, Sequence[Line]]) -> Dashboard:
    """The first of `variables` is the model."""
    # A tag cannot stand for "All".
    of_model = [] if variables[0].build().multi else ["model:$model"]
    dashboard = (
        Dashboard(f"Model monitor: {TITLES[name]}")
        .uid(f"{TAG}-{name}")
        .description(description)
        .tags([TAG])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .links([_link(other) for other in TITLES if other != name])
        .variables([datasource(), *variables])
        .annotation(while_firing("Alerts", 'severity!="info"', BAD))
        .annotation(_written("Alert summaries", EARLY, "alert", *of_model))
        .annotation(_written("New versions", MEASURED, "version", *of_model))
    )
    return _lay_out(dashboard, rows)


def _link(name: str) -> DashboardLink:
    link = DashboardLink(TITLES[name]).type(DashboardLinkType.LINK).icon("dashboard").url(address(name))
    return _in_sight(link.keep_time(True))


def _in_sight(control: Control) -> Control:
    """The SDK's default is to tuck it into a menu."""
    control.build().placement = None
    return control


def while_firing(name: str, matcher: str, colour: str) -> AnnotationQuery:
    """A region for each alert. One that came and went between two steps shows too."""
    selectors = [series("alert_active", whose, matcher) for whose in (MODEL, 'model=""')]
    alerts = " or ".join(f"{each} or max_over_time({each}[$__interval])" for each in selectors)
    about = ["version", "metric", "feature", "segment", "value", "experiment"]
    labels = ", ".join(["alert", "model", "severity", *about])
    return (
        _in_sight(AnnotationQuery())
        .name(name)
        .datasource(DATASOURCE)
        .enable(True)
        .icon_color(colour)
        .expr(f"max by ({labels}) ({alerts})")
        .step("5s")
        .title_format("{{alert}}")
        .text_format("{{model}}")
        .tag_keys(",".join(["severity", *about]))
    )


def _written(name: str, colour: str, *tags: str) -> AnnotationQuery:
    """Those that the daemon writes into Grafana."""
    target = AnnotationTarget().type("tags").tags([TAG, *tags]).match_any(False).limit(MAX_ANNOTATIONS)
    return _in_sight(AnnotationQuery().name(name).datasource(GRAFANA).enable(True).icon_color(colour).target(target))


def _lay_out(dashboard: Dashboard, rows: Mapping[str, Sequence[Line]]) -> Dashboard:
    """The panels of a line share its width equally and have the height of its tallest. Ids follow reading order."""
    ids = count(1)
    for title, lines in rows.items():
        dashboard.with_row(Row(title).id(next(ids)))
        for line in lines:
            if GRID_COLUMNS % len(line):
                raise ValueError(f"{title}: {len(line)} panels cannot share {GRID_COLUMNS} columns equally")
            height = max(panel.build().grid_pos.h for panel in line)
            for panel in line:
                dashboard.with_panel(panel.id(next(ids)).span(GRID_COLUMNS // len(line)).height(height))
    return dashboard
