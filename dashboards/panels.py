"""Single numbers and lines over time, with the look that all dashboards share."""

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
Kind = TypeVar("Kind", bound=Panel)
Words = Mapping[int | str, tuple[str, str]]
"""The text and the colour that stand for each value."""
Style = Mapping[str, Any]
"""Grafana's field options, by their ids."""

DATASOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")

GOOD, WARNING, BAD = "green", "orange", "red"
NEUTRAL, MEASURED, EARLY, REFERENCE = "text", "blue", "purple", "#8e8e8e"
DASHED = {"custom.lineStyle": {"fill": "dash", "dash": [8, 6]}}
DOTTED = {"custom.lineStyle": {"fill": "dot", "dash": [0, 6]}}
STATUS_HEIGHT, HEIGHT = 4, 8


def described(panel: Kind, title: str, description: str, unit: str, empty: str) -> Kind:
    return panel.title(title).description(description).unit(unit).no_value(empty).datasource(DATASOURCE).height(HEIGHT)


def query(expr: str, at: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATASOURCE).expr(expr).ref_id(ascii_uppercase[at])


def properties(style: Style) -> list[DynamicConfigValue]:
    return [DynamicConfigValue(name, value) for name, value in style.items()]


def coloured(colour: str) -> dict[str, Any]:
    return {"color": {"mode": "fixed", "fixedColor": colour}}


def steps(colours: Mapping[float, str]) -> dashboard.ThresholdsConfig:
    """`colours` gives the colour from each value upward. Without data there is none."""
    found = [Threshold(None, NEUTRAL), *(Threshold(value, colour) for value, colour in colours.items())]
    return dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(found)


def mapped(words: Words) -> list[ValueMap]:
    return [ValueMap({str(value): ValueMappingResult(text, colour) for value, (text, colour) in words.items()})]


def legend() -> common.VizLegendOptions:
    listed = common.VizLegendOptions().show_legend(True).display_mode(LegendDisplayMode.LIST)
    return listed.placement(LegendPlacement.BOTTOM)


def tooltip(mode: TooltipDisplayMode = TooltipDisplayMode.MULTI) -> common.VizTooltipOptions:
    return common.VizTooltipOptions().mode(mode).sort(SortOrder.NONE)


def status(
    title: str,
    description: str,
    expr: str,
    *,
    empty: str,
    unit: str = "none",
    colours: Mapping[float, str] | None = None,
    words: Words | None = None,
    name: str | None = None,
) -> stat.Panel:
    """One current number, or one for each series if they have a `name`."""
    target = query(expr).instant()
    return (
        _stat(title, description, unit, empty)
        .with_target(target.legend_format(name) if name else target)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(steps(colours or {}))
        .mappings(mapped(words) if words else [])
        .text_mode(BigValueTextMode.VALUE_AND_NAME if name else BigValueTextMode.VALUE)
    )


def label_status(title: str, description: str, expr: str, label: str, *, empty: str) -> stat.Panel:
    """The text of a label of the one current series."""
    return (
        _stat(title, description, "string", empty)
        .with_target(query(expr).instant().format(PromQueryFormat.TABLE))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]).fields(f"/^{label}$/"))
        .thresholds(steps({}))
        .text_mode(BigValueTextMode.VALUE)
    )


def _stat(title: str, description: str, unit: str, empty: str) -> stat.Panel:
    panel = described(stat.Panel(), title, description, unit, empty).height(STATUS_HEIGHT)
    panel.color_scheme(dashboard.FieldColor().mode(FieldColorModeId.THRESHOLDS))
    return panel.color_mode(BigValueColorMode.VALUE).graph_mode(BigValueGraphMode.NONE)


def graph(
    title: str,
    description: str,
    lines: Mapping[str, str],
    *,
    unit: str,
    empty: str,
    styles: Mapping[str, Style] | None = None,
) -> timeseries.Panel:
    """From `{legend: query}`. `styles` go by a pattern for the whole legend. A gap in the data stays a gap."""
    panel = described(timeseries.Panel(), title, description, unit, empty)
    panel.color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
    panel.legend(legend()).tooltip(tooltip()).line_width(2).show_points(VisibilityMode.AUTO)
    for at, (name, expr) in enumerate(lines.items()):
        panel.with_target(query(expr, at).range().legend_format(name))
    for pattern, style in (styles or {}).items():
        panel.override_by_regexp(f"/^(?:{pattern})$/", properties(style))
    return panel


def band(low: str, high: str) -> dict[str, Style]:
    """Styles that shade the space between two lines."""
    edge = coloured(MEASURED) | {"custom.lineWidth": 0, "custom.showPoints": "never"}
    return {low: edge, high: edge | {"custom.fillBelowTo": low, "custom.fillOpacity": 15}}


def with_line_at(panel: timeseries.Panel, value: float, colour: str = NEUTRAL) -> timeseries.Panel:
    """The axis always reaches the line."""
    dashed = common.GraphThresholdsStyleConfig().mode(GraphThresholdsStyleMode.DASHED)
    return panel.thresholds(steps({value: colour})).thresholds_style(dashed).axis_soft_min(0).axis_soft_max(value)
