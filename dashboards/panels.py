"""Builds stat panels and time series panels, with the colours and line styles that all dashboards share."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import barchart, common, dashboard, prometheus, stat, table, timeseries, xychart
from grafana_foundation_sdk.models.common import (
    BigValueColorMode,
    BigValueGraphMode,
    BigValueTextMode,
    DataSourceRef,
    GraphThresholdsStyleMode,
    LegendDisplayMode,
    LegendPlacement,
    SortOrder,
    TooltipDisplayMode,
    VisibilityMode,
)
from grafana_foundation_sdk.models.dashboard import (
    DynamicConfigValue,
    FieldColorModeId,
    Threshold,
    ThresholdsMode,
    ValueMap,
    ValueMappingResult,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = barchart.Panel | stat.Panel | table.Panel | timeseries.Panel | xychart.Panel
PanelType = TypeVar("Kind", bound=Panel)
ValueTexts = Mapping[int | str, tuple[str, str]]
"""The text and the colour that stand for each value."""
Style = Mapping[str, Any]
"""Grafana's field options, by their ids."""

DATASOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")

GOOD, WARNING, BAD = "green", "orange", "red"
NEUTRAL, MEASURED, EARLY, REFERENCE = "text", "blue", "purple", "#8e8e8e"
DASHED = {"custom.lineStyle": {"fill": "dash", "dash": [8, 6]}}
DOTTED = {"custom.lineStyle": {"fill": "dot", "dash": [0, 6]}}
STATUS_HEIGHT, HEIGHT = 4, 8


def with_common_options(panel: PanelType, title: str, description: str, unit: str, empty: str) -> PanelType:
    """Sets the options that every panel has. `empty` is the text to show when there is no data."""
    return panel.title(title).description(description).unit(unit).no_value(empty).datasource(DATASOURCE).height(HEIGHT)


def query(expr: str, index: int = 0) -> prometheus.Dataquery:
    """Returns a Prometheus query. Grafana names a panel's queries A, B, C and so on, by `index`."""
    return prometheus.Dataquery().datasource(DATASOURCE).expr(expr).ref_id(ascii_uppercase[index])


def properties(style: Style) -> list[DynamicConfigValue]:
    return [DynamicConfigValue(name, value) for name, value in style.items()]


def fixed_colour(colour: str) -> dict[str, Any]:
    return {"color": {"mode": "fixed", "fixedColor": colour}}


def thresholds(colours: Mapping[float, str]) -> dashboard.ThresholdsConfig:
    """Returns Grafana thresholds. `{0: GOOD, 1: BAD}` colours values from 0 green, and from 1 red.

    A panel without data stays neutral.
    """
    steps = [Threshold(None, NEUTRAL), *(Threshold(value, colour) for value, colour in colours.items())]
    return dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps)


def value_mappings(texts: ValueTexts) -> list[ValueMap]:
    return [ValueMap({str(value): ValueMappingResult(text, colour) for value, (text, colour) in texts.items()})]


def legend() -> common.VizLegendOptions:
    listed = common.VizLegendOptions().show_legend(True).display_mode(LegendDisplayMode.LIST)
    return listed.placement(LegendPlacement.BOTTOM)


def tooltip(mode: TooltipDisplayMode = TooltipDisplayMode.MULTI) -> common.VizTooltipOptions:
    return common.VizTooltipOptions().mode(mode).sort(SortOrder.NONE)


def stat_panel(
    title: str,
    description: str,
    expr: str,
    *,
    empty: str,
    unit: str = "none",
    colours: Mapping[float, str] | None = None,
    texts: ValueTexts | None = None,
    name: str | None = None,
) -> stat.Panel:
    """Returns a panel that shows one current number. With the legend format `name`, it shows one per series."""
    target = query(expr).instant()
    return (
        _stat(title, description, unit, empty)
        .with_target(target.legend_format(name) if name else target)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(thresholds(colours or {}))
        .mappings(value_mappings(texts) if texts else [])
        .text_mode(BigValueTextMode.VALUE_AND_NAME if name else BigValueTextMode.VALUE)
    )


def label_stat_panel(title: str, description: str, expr: str, label: str, *, empty: str) -> stat.Panel:
    """Returns a panel that shows one label of a query's only series, as text."""
    return (
        _stat(title, description, "string", empty)
        .with_target(query(expr).instant().format(PromQueryFormat.TABLE))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]).fields(f"/^{label}$/"))
        .thresholds(thresholds({}))
        .text_mode(BigValueTextMode.VALUE)
    )


def _stat(title: str, description: str, unit: str, empty: str) -> stat.Panel:
    panel = with_common_options(stat.Panel(), title, description, unit, empty).height(STATUS_HEIGHT)
    panel.color_scheme(dashboard.FieldColor().mode(FieldColorModeId.THRESHOLDS))
    return panel.color_mode(BigValueColorMode.VALUE).graph_mode(BigValueGraphMode.NONE)


def time_series(
    title: str,
    description: str,
    lines: Mapping[str, str],
    *,
    unit: str,
    empty: str,
    styles: Mapping[str, Style] | None = None,
) -> timeseries.Panel:
    """Returns a graph over time, from `{legend: query}`. A gap in the data stays a gap.

    Each key of `styles` is a regular expression that must match a whole legend.
    """
    panel = with_common_options(timeseries.Panel(), title, description, unit, empty)
    panel.color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
    panel.legend(legend()).tooltip(tooltip()).line_width(2).show_points(VisibilityMode.AUTO)
    for index, (name, expr) in enumerate(lines.items()):
        panel.with_target(query(expr, index).range().legend_format(name))
    for pattern, style in (styles or {}).items():
        panel.override_by_regexp(f"/^(?:{pattern})$/", properties(style))
    return panel


def band(low: str, high: str, colour: str = MEASURED) -> dict[str, Style]:
    """Returns the styles that shade the space between the lines with the legends `low` and `high`."""
    edge = fixed_colour(colour) | {"custom.lineWidth": 0, "custom.showPoints": "never"}
    return {low: edge, high: edge | {"custom.fillBelowTo": low, "custom.fillOpacity": 15}}


def with_line_at(panel: timeseries.Panel, value: float, colour: str = NEUTRAL) -> timeseries.Panel:
    """Adds a dashed horizontal line, and extends the axis so that the line is always in view."""
    dashed = common.GraphThresholdsStyleConfig().mode(GraphThresholdsStyleMode.DASHED)
    return panel.thresholds(thresholds({value: colour})).thresholds_style(dashed).axis_soft_min(0).axis_soft_max(value)
