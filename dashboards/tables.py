"""Builds the panels that show the current value of many series: tables, matrices, bar charts and curves.

Each runs instant queries, and shapes their results with Grafana's transformations.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import ascii_uppercase

from grafana_foundation_sdk.builders import barchart, table, xychart
from grafana_foundation_sdk.models.common import TooltipDisplayMode, VisibilityMode, VizOrientation
from grafana_foundation_sdk.models.dashboard import DataTransformerConfig
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.xychart import SeriesMapping, XYShowMode

from dashboards.panels import (
    DASHED,
    MEASURED,
    REFERENCE,
    PanelType,
    Style,
    ValueTexts,
    fixed_colour,
    legend,
    properties,
    query,
    thresholds,
    tooltip,
    value_mappings,
    with_common_options,
)
from dashboards.promql import with_label

COUNT = {"unit": "locale", "decimals": 0}
DECIMAL = {"unit": "none", "decimals": 4}
PERCENT = {"unit": "percentunit", "decimals": 1}
SECONDS = {"unit": "s"}
UNDEFINED = "-"
# Grafana takes an xychart from before this version for the old kind, and rewrites its series.
XYCHART_VERSION = "11.1.0"

_COLOURED_TEXT = {"custom.cellOptions": {"type": "color-text"}}


@dataclass(frozen=True)
class Column:
    """A query with one series per row. A table's first column must have data whenever another column has."""

    heading: str
    expr: str
    style: Style = field(default_factory=lambda: DECIMAL)


def as_coloured_text(texts: ValueTexts) -> Style:
    return _COLOURED_TEXT | {"mappings": value_mappings(texts), "thresholds": thresholds({}).build()}


def as_coloured_number(colours: Mapping[float, str]) -> dict:
    return _COLOURED_TEXT | {"thresholds": thresholds(colours).build()}


def table_panel(
    title: str,
    description: str,
    labels: Mapping[str, str],
    columns: Sequence[Column] | str,
    *,
    empty: str,
    order: Sequence[str] = (),
    max_rows: int | None = None,
) -> table.Panel:
    """Returns a table with one row per combination of `labels`, which maps each label to its heading.

    If `columns` is a single query, its values only rank the rows and are not shown. `order` lists the headings to sort
    by, the most significant first, with "-" before a descending one. By default the rows are sorted by the labels.
    """
    panel = with_common_options(table.Panel(), title, description, "string", empty)
    if isinstance(columns, str):
        return _arrange(_sort(_add_queries(panel, [columns]), ["-Value", *labels]), labels, [], hidden=["Value"])
    _add_queries(panel, [column.expr for column in columns])
    _transform(panel, "merge")
    if "k" in labels:
        # As text, 10 would come before 2.
        _transform(panel, "convertFieldType", conversions=[{"targetField": "k", "destinationType": "number"}])
    _arrange(panel, labels, columns)
    _sort(panel, order or list(labels.values()))
    return _transform(panel, "limit", limitField=max_rows) if max_rows else panel


def matrix_panel(title: str, description: str, expr: str, *, rows: str, columns: str, empty: str) -> table.Panel:
    """Returns a shaded table of counts by two labels. The query must return every cell."""
    panel = _add_queries(with_common_options(table.Panel(), title, description, "string", empty), [expr])
    # Rows and columns follow first appearance, and Prometheus promises no order.
    _sort(panel, [rows, columns])
    shaded = {"color": {"mode": "continuous-blues"}, "custom.cellOptions": {"type": "color-background"}, "min": 0}
    panel.override_by_field_type("number", properties(COUNT | shaded))
    return _transform(
        panel, "groupingToMatrix", rowField=rows, columnField=columns, valueField="Value", emptyValue="zero"
    )


def bar_chart(
    title: str, description: str, label: str, columns: Sequence[Column], *, order: str, empty: str
) -> barchart.Panel:
    """Returns a chart with a group of bars for each value of `label`.

    `order` is either a hidden label to sort by, or "-" and the heading of a column to sort by in descending order.
    """
    panel = _add_queries(
        with_common_options(barchart.Panel(), title, description, "string", empty), [column.expr for column in columns]
    )
    _transform(panel, "merge")
    if order.startswith("-"):
        _sort(_arrange(panel, {label: label}, columns), [order])
    else:
        _arrange(_sort(panel, [order]), {label: label}, columns, hidden=[order])
    panel.x_field(label).orientation(VizOrientation.VERTICAL).x_tick_label_rotation(-45).x_tick_label_max_length(24)
    return panel.show_value(VisibilityMode.NEVER).min(0).legend(legend()).tooltip(tooltip())


def curve_panel(
    title: str, description: str, point: str, x: Column, y: Column, *, diagonal: str | None, extra: Column, empty: str
) -> xychart.Panel:
    """Returns a line in the unit square, with one point per value of the label `point`.

    `extra` shows in the tooltip, and `diagonal` names a dashed line y = x.

    An xychart ignores `noValue`, and shows "Err" when it has nothing to draw. So while there are no points, a last
    query gives one invisible point, whose name in the legend is the text `empty`.
    """
    x_style, y_style = ({**column.style, "custom.axisLabel": column.heading, "min": 0, "max": 1} for column in (x, y))
    columns = [Column(x.heading, x.expr, x_style), Column(y.heading, y.expr, y_style | fixed_colour(MEASURED))]
    if diagonal:
        columns.append(Column(diagonal, x.expr, y_style | fixed_colour(REFERENCE) | DASHED | {"custom.show": "lines"}))
    xy_series = [_xy(x.heading, column.heading) for column in columns[1:]]
    columns.append(extra)
    # A point that lacks a coordinate, such as the precision where nothing is positive, is left out.
    queries = [
        column.expr + "".join(f" and {other.expr}" for other in (x, y) if other.expr != column.expr)
        for column in columns
    ]
    placeholder = f"{with_label('vector(0)', point, '0')} unless on () ({queries[0]})"
    queries = [f"{queries[0]} or ({placeholder})", *queries[1:], placeholder]
    columns.append(Column(empty, placeholder, y_style | fixed_colour("transparent")))
    xy_series.append(_xy(x.heading, empty))
    panel = _add_queries(with_common_options(xychart.Panel(), title, description, "string", empty), queries)
    _transform(panel, "filterFieldsByName", exclude={"names": ["Time"]})
    _transform(panel, "joinByField", byField=point, mode="outer")
    _arrange(_sort(panel, [point]), {}, columns, hidden=[point])
    panel.build().plugin_version = XYCHART_VERSION
    panel.mapping(SeriesMapping.MANUAL).series(xy_series).show(XYShowMode.POINTS_AND_LINES).line_width(2)
    return panel.legend(legend()).tooltip(tooltip(TooltipDisplayMode.SINGLE)).height(10)


def _xy(x: str, y: str) -> xychart.XYSeriesConfig:
    def matcher(kind: str, options: object) -> xychart.MatcherConfig:
        return xychart.MatcherConfig().id(kind).options(options)

    return (
        xychart.XYSeriesConfig()
        .frame(xychart.XychartXYSeriesConfigFrame().matcher(matcher("byIndex", 0)))
        .x(xychart.XychartXYSeriesConfigX().matcher(matcher("byName", x)))
        .y(xychart.XychartXYSeriesConfigY().matcher(matcher("byName", y)))
    )


def _add_queries(panel: PanelType, exprs: Sequence[str]) -> PanelType:
    for index, expr in enumerate(exprs):
        panel.with_target(query(expr, index).instant().format(PromQueryFormat.TABLE))
    return panel


def _arrange(
    panel: PanelType, labels: Mapping[str, str], columns: Sequence[Column], hidden: Sequence[str] = ()
) -> PanelType:
    """Renames, orders and styles the columns.

    The panel's own unit is `string`, which keeps a label such as "1.10" as it is. Each column sets its own unit.
    """
    headings = dict(labels)
    for index, column in enumerate(columns):
        headings[f"Value #{ascii_uppercase[index]}"] = column.heading
        if index == 0:
            # The first value is called plain "Value" when no other query has answered.
            headings["Value"] = column.heading
        panel.override_by_name(column.heading, properties(column.style))
    # Grafana would repeat the text for an empty panel in each empty cell.
    for kind in ("string", "number"):
        panel.override_by_field_type(kind, properties({"noValue": UNDEFINED}))
    order = {name: index for index, name in enumerate(headings)}
    # Time is dropped only after `merge`, which needs a shared field. An empty reply has no other.
    excluded = dict.fromkeys(["Time", *hidden], True)
    return _transform(panel, "organize", excludeByName=excluded, indexByName=order, renameByName=headings)


def _sort(panel: PanelType, order: Sequence[str]) -> PanelType:
    """Sorts by several fields. Grafana's `sortBy` reads only its first field, but is stable, so it is repeated."""
    for name in reversed(order):
        _transform(panel, "sortBy", sort=[{"field": name.removeprefix("-"), "desc": name.startswith("-")}])
    return panel


def _transform(panel: PanelType, name: str, **options: object) -> PanelType:
    return panel.with_transformation(DataTransformerConfig(name, options=options))
