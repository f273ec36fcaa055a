"""Panels that draw a table of the current series: as it is, or as a matrix, bars or a curve."""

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
    Kind,
    Style,
    Words,
    coloured,
    described,
    legend,
    mapped,
    properties,
    query,
    steps,
    tooltip,
)
from dashboards.promql import labelled

COUNT = {"unit": "locale", "decimals": 0}
FIGURE = {"unit": "none", "decimals": 4}
PERCENT = {"unit": "percentunit", "decimals": 1}
SECONDS = {"unit": "s"}
UNDEFINED = "-"
# Grafana takes an xychart from before this version for the old kind, and rewrites its series.
XYCHART_VERSION = "11.1.0"

_COLOURED_TEXT = {"custom.cellOptions": {"type": "color-text"}}


@dataclass(frozen=True)
class Column:
    """A query with one series for each row. A table's first has to have data whenever another has."""

    heading: str
    expr: str
    style: Style = field(default_factory=lambda: FIGURE)


def in_words(words: Words) -> Style:
    return _COLOURED_TEXT | {"mappings": mapped(words), "thresholds": steps({}).build()}


def in_colours(colours: Mapping[float, str]) -> dict:
    return _COLOURED_TEXT | {"thresholds": steps(colours).build()}


def listing(
    title: str,
    description: str,
    labels: Mapping[str, str],
    columns: Sequence[Column] | str,
    *,
    empty: str,
    order: Sequence[str] = (),
    most: int | None = None,
) -> table.Panel:
    """A row for each set of `labels`, which gives their headings. A bare query's values only rank its rows.

    `order` has headings, the weightiest first, with "-" before one that descends. By default it is the labels'.
    """
    panel = described(table.Panel(), title, description, "string", empty)
    if isinstance(columns, str):
        return _arrange(_sort(_ask(panel, [columns]), ["-Value", *labels]), labels, [], hidden=["Value"])
    _ask(panel, [column.expr for column in columns])
    _transform(panel, "merge")
    if "k" in labels:
        # As text, 10 would come before 2.
        _transform(panel, "convertFieldType", conversions=[{"targetField": "k", "destinationType": "number"}])
    _arrange(panel, labels, columns)
    _sort(panel, order or list(labels.values()))
    return _transform(panel, "limit", limitField=most) if most else panel


def matrix(title: str, description: str, expr: str, *, rows: str, columns: str, empty: str) -> table.Panel:
    """Counts by the values of two labels. The query has to return every cell."""
    panel = _ask(described(table.Panel(), title, description, "string", empty), [expr])
    # Rows and columns follow first appearance, and Prometheus promises no order.
    _sort(panel, [rows, columns])
    shaded = {"color": {"mode": "continuous-blues"}, "custom.cellOptions": {"type": "color-background"}, "min": 0}
    panel.override_by_field_type("number", properties(COUNT | shaded))
    return _transform(
        panel, "groupingToMatrix", rowField=rows, columnField=columns, valueField="Value", emptyValue="zero"
    )


def bars(
    title: str, description: str, label: str, columns: Sequence[Column], *, order: str, empty: str
) -> barchart.Panel:
    """A group of bars for each value of `label`. `order` is a label that is not shown, or "-" and a heading."""
    panel = _ask(described(barchart.Panel(), title, description, "string", empty), [each.expr for each in columns])
    _transform(panel, "merge")
    if order.startswith("-"):
        _sort(_arrange(panel, {label: label}, columns), [order])
    else:
        _arrange(_sort(panel, [order]), {label: label}, columns, hidden=[order])
    panel.x_field(label).orientation(VizOrientation.VERTICAL).x_tick_label_rotation(-45).x_tick_label_max_length(24)
    return panel.show_value(VisibilityMode.NEVER).min(0).legend(legend()).tooltip(tooltip())


def curve(
    title: str, description: str, point: str, x: Column, y: Column, *, diagonal: str | None, extra: Column, empty: str
) -> xychart.Panel:
    """A line in the unit square, through the values of the label `point`. `extra` shows in the tooltip.

    An xychart ignores `noValue`, and shows "Err" when it has nothing to draw. So while there are no points, a last
    query gives one invisible point, whose name in the legend is the text `empty`.
    """
    across, up = ({**each.style, "custom.axisLabel": each.heading, "min": 0, "max": 1} for each in (x, y))
    columns = [Column(x.heading, x.expr, across), Column(y.heading, y.expr, up | coloured(MEASURED))]
    if diagonal:
        columns.append(Column(diagonal, x.expr, up | coloured(REFERENCE) | DASHED | {"custom.show": "lines"}))
    drawn = [_xy(x.heading, column.heading) for column in columns[1:]]
    columns.append(extra)
    # A point that lacks a coordinate, such as the precision where nothing is positive, is left out.
    whole = [
        each.expr + "".join(f" and {other.expr}" for other in (x, y) if other.expr != each.expr) for each in columns
    ]
    placeholder = f"{labelled('vector(0)', point, '0')} unless on () ({whole[0]})"
    whole = [f"{whole[0]} or ({placeholder})", *whole[1:], placeholder]
    columns.append(Column(empty, placeholder, up | coloured("transparent")))
    drawn.append(_xy(x.heading, empty))
    panel = _ask(described(xychart.Panel(), title, description, "string", empty), whole)
    _transform(panel, "filterFieldsByName", exclude={"names": ["Time"]})
    _transform(panel, "joinByField", byField=point, mode="outer")
    _arrange(_sort(panel, [point]), {}, columns, hidden=[point])
    panel.build().plugin_version = XYCHART_VERSION
    panel.mapping(SeriesMapping.MANUAL).series(drawn).show(XYShowMode.POINTS_AND_LINES).line_width(2)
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


def _ask(panel: Kind, exprs: Sequence[str]) -> Kind:
    for at, expr in enumerate(exprs):
        panel.with_target(query(expr, at).instant().format(PromQueryFormat.TABLE))
    return panel


def _arrange(panel: Kind, labels: Mapping[str, str], columns: Sequence[Column], hidden: Sequence[str] = ()) -> Kind:
    """The panel's own unit is `string`, which keeps a label such as "1.10" as it is. Each column has its own."""
    headings = dict(labels)
    for at, column in enumerate(columns):
        # A value is called plain "Value" when no other query has answered.
        headings |= dict.fromkeys([f"Value #{ascii_uppercase[at]}", *["Value"] * (at == 0)], column.heading)
        panel.override_by_name(column.heading, properties(column.style))
    # Grafana would repeat the text for an empty panel in each empty cell.
    for kind in ("string", "number"):
        panel.override_by_field_type(kind, properties({"noValue": UNDEFINED}))
    places = {name: at for at, name in enumerate(headings)}
    # Time goes only now: it is all that an empty reply shares with the others, and `merge` needs something shared.
    excluded = dict.fromkeys(["Time", *hidden], True)
    return _transform(panel, "organize", excludeByName=excluded, indexByName=places, renameByName=headings)


def _sort(panel: Kind, order: Sequence[str]) -> Kind:
    """`sortBy` reads only its first field, but it is stable."""
    for name in reversed(order):
        _transform(panel, "sortBy", sort=[{"field": name.removeprefix("-"), "desc": name.startswith("-")}])
    return panel


def _transform(panel: Kind, name: str, **options: object) -> Kind:
    return panel.with_transformation(DataTransformerConfig(name, options=options))
