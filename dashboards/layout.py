"""Builds what every dashboard has: links to the others, annotations, and rows of panels on Grafana's grid."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import TypeVar

from grafana_foundation_sdk.builders.dashboard import AnnotationQuery, AnnotationTarget, Dashboard, DashboardLink, Row
from grafana_foundation_sdk.models.common import DataSourceRef
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, DashboardLinkType

from dashboards.history import MIXED
from dashboards.panels import BAD, DATASOURCE, EARLY, MEASURED, Panel
from dashboards.promql import MODEL, series
from dashboards.variables import Variable, datasource, history, page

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

PanelLine = list[Panel]
"""Panels that stand side by side. A row of a dashboard is a title and one or more lines."""
Control = TypeVar("Control", AnnotationQuery, DashboardLink)


def dashboard_url(name: str) -> str:
    """Returns a link to a dashboard that keeps the selected data source.

    The link drops the selected model, because the other dashboard may be for another task.
    """
    return f"/d/{TAG}-{name}?${{datasource:queryparam}}"


def page_url(model: str | None) -> str:
    """Returns a link to the daemon's page. `model` is the Grafana variable that holds the model to show, if any."""
    return "${page:raw}/" + (f"?model=${{{model}:percentencode}}" if model else "")


def build_dashboard(
    name: str, description: str, variables: Sequence[Variable], rows: Mapping[str, Sequence[PanelLine]]
) -> Dashboard:
    """Builds a dashboard from its rows, by title. One of `variables` must be `model`."""
    has_one_model = not any(each.build().name == "model" and each.build().multi for each in variables)
    # A tag cannot stand for "All".
    model_tags = ["model:$model"] if has_one_model else []
    panels = [panel for lines in rows.values() for line in lines for panel in line]
    for panel in panels:
        url = page_url("model" if has_one_model or panel.build().repeat == "model" else None)
        link = DashboardLink("Open in the monitor's page").type(DashboardLinkType.LINK).url(url).target_blank(True)
        panel.links([_always_visible(link)])
    has_history = any(panel.build().datasource is MIXED for panel in panels)
    sources = [datasource(), history()] if has_history else [datasource()]
    dashboard = (
        Dashboard(f"Model monitor: {TITLES[name]}")
        .uid(f"{TAG}-{name}")
        .description(description)
        .tags([TAG])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .links([_link(other) for other in TITLES if other != name])
        .variables([*sources, *variables, page()])
        .annotation(alert_regions("Alerts", 'severity!="info"', BAD))
        .annotation(_daemon_annotations("Alert summaries", EARLY, "alert", *model_tags))
        .annotation(_daemon_annotations("New versions", MEASURED, "version", *model_tags))
    )
    return _lay_out(dashboard, rows)


def _link(name: str) -> DashboardLink:
    link = DashboardLink(TITLES[name]).type(DashboardLinkType.LINK).icon("dashboard").url(dashboard_url(name))
    return _always_visible(link.keep_time(True))


def _always_visible(control: Control) -> Control:
    """Shows a link or an annotation toggle on the dashboard. By default the SDK hides it in a menu."""
    control.build().placement = None
    return control


def alert_regions(name: str, matcher: str, colour: str) -> AnnotationQuery:
    """Returns an annotation that shades the time during which each matching alert fired.

    An alert that starts and ends between two steps of the query shows too.
    """
    selectors = [series("alert_active", owner, matcher) for owner in (MODEL, 'model=""')]
    alerts = " or ".join(f"{selector} or max_over_time({selector}[$__interval])" for selector in selectors)
    detail_labels = ["version", "metric", "feature", "segment", "value", "experiment"]
    labels = ", ".join(["alert", "model", "severity", *detail_labels])
    return (
        _always_visible(AnnotationQuery())
        .name(name)
        .datasource(DATASOURCE)
        .enable(True)
        .icon_color(colour)
        .expr(f"max by ({labels}) ({alerts})")
        .step("5s")
        .title_format("{{alert}}")
        .text_format("{{model}}")
        .tag_keys(",".join(["severity", *detail_labels]))
    )


def _daemon_annotations(name: str, colour: str, *tags: str) -> AnnotationQuery:
    """Shows the annotations with these tags that the daemon writes into Grafana."""
    target = AnnotationTarget().type("tags").tags([TAG, *tags]).match_any(False).limit(MAX_ANNOTATIONS)
    return _always_visible(
        AnnotationQuery().name(name).datasource(GRAFANA).enable(True).icon_color(colour).target(target)
    )


def _lay_out(dashboard: Dashboard, rows: Mapping[str, Sequence[PanelLine]]) -> Dashboard:
    """Adds the rows, and numbers the panels in reading order.

    The panels of a line share its width equally, and all get the height of the tallest.
    """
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
