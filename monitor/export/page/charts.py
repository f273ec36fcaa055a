"""Describes the page's charts as Plotly's JSON, and scales the small interval bars in its tables.

The templates put each chart in an attribute, and charts.js draws it. A colour here is the name of a CSS variable, such
as "--accent", which charts.js looks up for the current theme. The charts over time are in `history`. A bar's
`customdata` has the parameters that a click on it puts into the address.
"""

import html
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from monitor.experiments.results import Comparison, Day
from monitor.export.format import bin_range, day_label, interval, number, thousands
from monitor.export.page.address import is_filterable
from monitor.export.page.formats import share, value_name, visible
from monitor.report.schema import Bin, CalibrationBin, DriftReport, Figure, ThresholdRow

Json = dict[str, Any]
MAX_DRIFT_BINS = 14
MAX_TICK_LENGTH = 18
"""The characters kept of a long name on an axis. A name that is at most four longer is not truncated."""
_UNIT_RANGE = [-0.02, 1.02]
"""An axis from 0 to 1, with room for a line on its edge."""
_DAY_MS = 86_400_000
_TOOLTIP = "%{hovertext}<extra></extra>"
"""Shows a point's own text, without the name of its trace."""


@dataclass(frozen=True)
class Scale:
    """The range of values that an axis or an interval bar covers."""

    low: float
    high: float

    def position(self, value: float) -> float:
        """Returns where the value lies, in percent of the bar's width. A value outside the range is at its edge."""
        fraction = (value - self.low) / (self.high - self.low) if self.high > self.low else 0.5
        return round(100 * min(max(fraction, 0), 1), 1)


def fit_scale(figures: Iterable[Figure]) -> Scale:
    """Returns a scale with all the values, and room for an interval of median width.

    A wider interval may run off the edge.
    """
    defined = [figure for figure in figures if figure["value"] is not None]
    values = [figure["value"] or 0 for figure in defined] or [0]
    bounds = ((figure["low"], figure["high"]) for figure in defined)
    widths = sorted(high - low for low, high in bounds if low is not None and high is not None)
    # The margin is a little over half the median interval, and at least 5% of the values' range.
    margin = max(0.6 * widths[len(widths) // 2] if widths else 0, 0.05 * (max(values) - min(values)))
    return Scale(min(values) - margin, max(values) + margin)


def scale_about_zero(comparison: Comparison) -> Scale:
    """Returns a scale with zero in the middle, which holds an experiment's difference and its interval."""
    extent = 1.1 * max(abs(value or 0) for value in (comparison["low"], comparison["high"], comparison["difference"]))
    return Scale(-extent, extent)


def trace(x: Sequence[object], y: Sequence[object], text: Sequence[str] | None = None, **style: object) -> Json:
    """Makes one of Plotly's traces. `text` has each point's tooltip; without it the trace has none."""
    if text:
        return {"x": x, "y": y, "hovertext": [*map(_escape, text)], "hovertemplate": _TOOLTIP, **style}
    return {"x": x, "y": y, "hoverinfo": "skip", **style}


def line_style(colour: str, width: float = 2, dash: str = "solid") -> Json:
    return {"color": colour, "width": width, "dash": dash}


def horizontal_line(y: float, colour: str, dash: str = "dash") -> Json:
    return {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": line_style(colour, 1.3, dash)}


def roc(rows: list[ThresholdRow]) -> Json:
    traces = [_guide_line(0, 1), _curve(rows, "false_positive_rate", "recall")]
    return _chart(traces, _axis("false positive rate", range=_UNIT_RANGE), _axis("recall", range=_UNIT_RANGE))


def precision_recall(rows: list[ThresholdRow]) -> Json:
    """Draws the curve above a line at the share of positives, which is the precision of random scores."""
    row = rows[0]
    positive_rate = (row["tp"] + row["fn"]) / (row["tp"] + row["fn"] + row["fp"] + row["tn"])
    traces = [_guide_line(positive_rate, positive_rate), _curve(rows, "recall", "precision")]
    return _chart(traces, _axis("recall", range=_UNIT_RANGE), _axis("precision", range=_UNIT_RANGE))


def calibration(tenths: list[CalibrationBin]) -> Json:
    rates = [tenth["positive_rate"] for tenth in tenths]
    text = [
        f"scores {bin_range(tenth)}: {number(rate['value'])} positive ({interval(rate)}), of {rate['n']:,}"
        for tenth, rate in zip(tenths, rates, strict=True)
    ]
    points = _with_error_bars([tenth["mean_score"] for tenth in tenths], rates, text, "lines+markers")
    x_axis, y_axis = _axis("mean score", range=_UNIT_RANGE), _axis("positive rate", range=_UNIT_RANGE)
    return _chart([_guide_line(0, 1), points], x_axis, y_axis)


def coverage(figures: Mapping[float, Figure]) -> Json:
    """Draws the share of labels at or under each quantile of a forecast, by the quantile's nominal level."""
    text = [
        f"the {level} quantile: {number(figure['value'])} covered ({interval(figure)}), of {figure['n']:,}"
        for level, figure in figures.items()
    ]
    points = _with_error_bars([*figures], [*figures.values()], text, "lines+markers")
    x_axis, y_axis = _axis("nominal level", range=_UNIT_RANGE), _axis("labels at or under", range=_UNIT_RANGE)
    return _chart([_guide_line(0, 1), points], x_axis, y_axis)


def by_day(days: list[Day]) -> Json:
    """Draws the difference between an arm and the control on each day."""
    dates = [day_label(day) for day in days]
    text = [f"{day_label(day)}: {number(day['value'])} ({interval(day)}), {day['n']:,} cases" for day in days]
    x_axis: Json = {"type": "date", "tickformat": "%b %d"}
    if len(days) < 8:
        x_axis["dtick"] = _DAY_MS  # Plotly would otherwise put several ticks in one day
    points = _with_error_bars(dates, days, text, "markers")
    return _chart([points], x_axis, {"rangemode": "tozero"}, shapes=[horizontal_line(0, "--muted")])


def histogram(bins: list[Bin], title: str) -> Json:
    """Draws a histogram of errors. An open bin at either end is drawn as wide as the others, and grey."""
    edges = [(histogram_bin["start"], histogram_bin["end"]) for histogram_bin in bins]
    width = next(end - start for start, end in edges if start is not None and end is not None)
    middles, counts, text, colours = [], [], [], []
    for histogram_bin, (start, end) in zip(bins, edges, strict=True):
        if count := histogram_bin["count"]:
            middles.append((end or 0) - width / 2 if start is None else start + width / 2)
            counts.append(count)
            text.append(f"{bin_range(histogram_bin)}: {thousands(count)} cases")
            colours.append("--faint" if start is None or end is None else "--accent")
    bars = trace(middles, counts, text, type="bar", width=0.92 * width, marker={"color": colours})
    return _chart([bars], _axis(title), _axis("cases"))


def distribution(drift: DriftReport, field: str | None = None) -> Json:
    """Draws each bin's share now and in the baseline.

    The MAX_DRIFT_BINS bins that moved most are drawn separately, and any others as one. With the `field` of the rows
    that the bins are of, a click on a bar filters by its bin.
    """
    # Square roots make a move from 1% to 4% count for more than a move from 50% to 53%.
    by_change = sorted(drift["bins"], key=lambda item: -abs(item["share"] ** 0.5 - item["baseline"] ** 0.5))
    shown, rest = sorted(by_change[:MAX_DRIFT_BINS], key=lambda item: item["bin"]), by_change[MAX_DRIFT_BINS:]
    rows = [(value_name(item["name"]), item["baseline"], item["share"]) for item in shown]
    if rest:
        rows.append(
            (f"({len(rest)} more)", sum(item["baseline"] for item in rest), sum(item["share"] for item in rest))
        )
    names, baseline_shares, shares = zip(*rows, strict=True)
    positions = [*range(len(rows))]
    text = [f"{name}: {share(now)} now, {share(baseline)} in the baseline" for name, baseline, now in rows]
    bars = [
        trace(lengths, positions, text, type="bar", orientation="h", marker={"color": colour})
        for lengths, colour in ((baseline_shares, "--faint"), (shares, "--warning" if drift["drifted"] else "--accent"))
    ]
    if field:
        bars[0]["customdata"] = [
            {"where": f"{field}={each['name']}"} if is_filterable(each["name"]) else None for each in shown
        ]
    ticks = [_escape(name if len(name) <= MAX_TICK_LENGTH + 4 else name[:MAX_TICK_LENGTH] + "…") for name in names]
    y_axis = {"tickvals": positions, "ticktext": ticks, "autorange": "reversed", "showgrid": False}
    return _chart(bars, {"tickformat": ".0%"}, y_axis, barmode="group", hovermode="y")


def _escape(text: str) -> str:
    """Escapes a user's text, because Plotly interprets some tags and entities in any text that it is given."""
    return html.escape(visible(text), quote=False)


def _chart(traces: list[Json], x_axis: Json, y_axis: Json, **layout: object) -> Json:
    return {"data": traces, "layout": {"xaxis": x_axis, "yaxis": y_axis, **layout}}


def _axis(title: str, **options: object) -> Json:
    return {"title": {"text": title}, **options}


def _guide_line(left: float, right: float) -> Json:
    """Makes a faint line across a chart whose x runs from 0 to 1, from the height `left` to the height `right`."""
    return trace([0, 1], [left, right], mode="lines", line=line_style("--faint", 1, "dash"))


def _curve(rows: Sequence[Mapping[str, Any]], x: str, y: str) -> Json:
    rows = [row for row in rows if row[x] is not None and row[y] is not None]
    text = [f"threshold {row['threshold']:.4g}: {x} {number(row[x])}, {y} {number(row[y])}" for row in rows]
    return trace([row[x] for row in rows], [row[y] for row in rows], text, mode="lines", line=line_style("--accent"))


def _with_error_bars(x: Sequence[object], figures: Sequence[Mapping[str, Any]], text: list[str], mode: str) -> Json:
    def lengths(side: str) -> list[float | None]:
        pairs = ((figure[side], figure["value"]) for figure in figures)
        return [None if bound is None or value is None else abs(bound - value) for bound, value in pairs]

    bars = {"array": lengths("high"), "arrayminus": lengths("low"), "color": "--accent", "thickness": 1.2, "width": 0}
    values = [figure["value"] for figure in figures]
    return trace(x, values, text, mode=mode, line=line_style("--accent"), marker={"color": "--accent"}, error_y=bars)
