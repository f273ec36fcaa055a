"""Draws metrics by the time of the prediction, from the daemon's own data source, and does without it if it is absent.

A graph with history has two sets of queries. Those for the history go to the data source in the variable `history`.
Where Grafana has no such source, that variable falls back on a Prometheus, which has nothing for them. The other set
reads what Prometheus has scraped, and `without_history` empties it unless that fallback is in use.
"""

from collections.abc import Mapping

from grafana_foundation_sdk.builders import timeseries
from grafana_foundation_sdk.models.common import DataSourceRef, LineInterpolation

from dashboards.panels import query
from dashboards.promql import series
from monitor.export.grafana import HISTORY_NAME

HISTORY = DataSourceRef(type_val="prometheus", uid="${history}")
MIXED = DataSourceRef(type_val="datasource", uid="-- Mixed --")
MAX_POINTS = 120
"""A point is computed from the predictions of its own step, so a step for each pixel would show only noise."""
LINES = (
    "Solid line: mature predictions, drawn at the time when they were made. It ends one label delay ago, so widen "
    "the time range if you cannot see it. Dashed line: newer predictions with the labels so far, which will change."
)
FALLBACK = (
    "If History is set to a Prometheus, each point is the selected window at scrape time, so a drop appears one "
    "label delay late."
)

# The inner call labels a series with the source's name, and the outer call removes the label if the name matches.
_NAMED = 'label_replace(vector(1), "source", `${history:text}`, "", "")'
_HAS_HISTORY = f'(label_replace({_NAMED}, "source", "", "source", "{HISTORY_NAME}.*") and vector(1))'


def without_history(expr: str) -> str:
    """Returns `expr` for a Prometheus, made empty while the history's data source is in use."""
    return f"(({expr}) unless on () {_HAS_HISTORY})"


def values(*matchers: str) -> str:
    """Selects a metric's mature and provisional values. Those that a nowcast replaces are left out."""
    return series("history", *matchers, 'stat="value"', 'basis=~"mature|provisional"')


def bounds(*matchers: str) -> str:
    """Selects the ends of the mature intervals. A provisional interval would not cover the bias of missing labels."""
    return series("history", *matchers, 'stat=~"low|high"', 'basis="mature"')


def with_history(panel: timeseries.Panel, lines: Mapping[str, str]) -> timeseries.Panel:
    """Adds `{legend: query}` for the history's data source. A point is drawn level across the step that it starts."""
    for index, (legend, expr) in enumerate(lines.items(), len(panel.build().targets)):
        panel.with_target(query(expr, index).datasource(HISTORY).range().legend_format(legend))
    return panel.datasource(MIXED).max_data_points(MAX_POINTS).line_interpolation(LineInterpolation.STEP_AFTER)
