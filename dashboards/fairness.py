"""Builds the panels of a binary model's fairness ratios, for the Classification dashboard."""

from grafana_foundation_sdk.builders import table, timeseries

from dashboards import history
from dashboards.history import with_history, without_history
from dashboards.panels import time_series, with_line_at
from dashboards.promql import BASIS, VERSION, max_by, series
from dashboards.tables import COUNT, DECIMAL, Column, table_panel
from monitor.tasks.fairness import RATIOS

NO_RATIOS = "Needs a binary model with `fairness`, and enough cases of two groups in this window"
_SELECTION = RATIOS["selection_rate"]


def selection_ratios() -> timeseries.Panel:
    legend = "{{segment}} = {{value}}"
    panel = time_series(
        "Selection rate ratio",
        "Each group's share of positive predictions, divided by the reference group's share. It needs no labels. "
        f"Small groups are noisy, so check the confidence intervals in the table. {history.FALLBACK}",
        {legend: without_history(max_by("segment, value", f"segment_{_SELECTION}", BASIS))},
        unit="none",
        empty=NO_RATIOS,
    )
    from_history = series("history", VERSION, f'metric="{_SELECTION}"', 'segment!=""', 'stat="value"')
    return with_history(with_line_at(panel, 1), {legend: from_history})


def ratios() -> table.Panel:
    labels = "segment, value, metric"

    def bound(end: str) -> str:
        return max_by(labels, "segment_interval", BASIS, f'bound="{end}"')

    values = (
        f'label_replace({max_by("segment, value", f"segment_{name}", BASIS)}, "metric", "{name}", "", "")'
        for name in RATIOS.values()
    )
    predictions = max_by("segment, value", "segment_window_predictions", BASIS)
    columns = [
        Column("Ratio", " or ".join(values), DECIMAL),
        Column("Low", bound("low"), DECIMAL),
        Column("High", bound("high"), DECIMAL),
        Column(
            "Predictions",
            f"group by ({labels}) ({bound('low')}) * on (segment, value) group_left () {predictions}",
            COUNT,
        ),
    ]
    return table_panel(
        "Fairness ratios",
        "Each group's rates, divided by the reference group's, with their 95% intervals. The reference group reads "
        "exactly 1. A group with too few cases has no row.",
        {"segment": "Field", "value": "Group", "metric": "Metric"},
        columns,
        empty=NO_RATIOS,
    )
