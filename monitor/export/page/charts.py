"""Describes the page's curves, histograms and distributions, and scales the small interval bars in its tables.

The charts over time are in `history`. Both modules build their charts with `marks`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from monitor.core.times import DAY
from monitor.experiments.results import Comparison, Day, Rate
from monitor.export.format import bin_range, day_label, interval, number, thousands
from monitor.export.page import marks
from monitor.export.page.address import is_filterable
from monitor.export.page.formats import share, value_name
from monitor.export.page.marks import Json
from monitor.ingest.timestamps import parse_timestamp
from monitor.report.schema import Bin, CalibrationBin, DriftReport, Figure, ThresholdRow

MAX_DRIFT_BINS = 14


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


def padded_range(values: Sequence[float]) -> tuple[float, float]:
    """Returns the range of an axis that shows all the values, with a margin of 5% of their range at each end.

    Values that differ only by rounding get a margin of 5% of their size, or of 0.05 if they are zero.
    """
    low, high = min(values), max(values)
    margin = 0.05 * (high - low) if high - low > 1e-6 * abs(high) else 0.05 * abs(high) or 0.05
    return low - margin, high + margin


def count_axis(counts: Iterable[float], title: str = "") -> Json:
    return marks.axis(0, 1.05 * max([*counts, 1]), "count", title)


def roc(rows: list[ThresholdRow]) -> Json:
    return _curve(rows, "false_positive_rate", "recall", guide=(0, 1))


def precision_recall(rows: list[ThresholdRow]) -> Json:
    """Draws the curve above a line at the share of positives, which is the precision of random scores."""
    row = rows[0]
    positive_rate = (row["tp"] + row["fn"]) / (row["tp"] + row["fn"] + row["fp"] + row["tn"])
    return _curve(rows, "recall", "precision", guide=(positive_rate, positive_rate))


def calibration(tenths: list[CalibrationBin]) -> Json:
    x, rates = [tenth["mean_score"] for tenth in tenths], [tenth["positive_rate"] for tenth in tenths]
    titles = [f"scores {bin_range(tenth)}" for tenth in tenths]
    return _against_diagonal(x, rates, titles, "mean score", "positive rate")


def coverage(figures: Mapping[float, Figure]) -> Json:
    """Draws the share of labels at or under each quantile of a forecast, by the quantile's nominal level."""
    titles = [f"the {level} quantile" for level in figures]
    return _against_diagonal([*figures], [*figures.values()], titles, "nominal level", "labels at or under")


def by_day(days: list[Day]) -> Json:
    """Draws the difference between an arm and the control on each day."""
    dates = [*map(day_label, days)]
    x = [marks.milliseconds(parse_timestamp(date) or 0) for date in dates]
    half_day = marks.milliseconds(DAY // 2)
    heights = [value for day in days for value in (day["low"], day["value"], day["high"]) if value is not None]
    return marks.chart(
        marks.axis(x[0] - half_day, x[-1] + half_day, "day"),
        marks.axis(*padded_range([0, *heights])),
        [marks.rule("y", 0, "--muted"), *_with_intervals(x, days)],
        _figure_tooltips(x, days, dates, "difference"),
    )


def histogram(bins: list[Bin], title: str) -> Json:
    """Draws a histogram of errors. An open bin at either end is drawn as wide as the others, and grey."""
    edges = [(each["start"], each["end"]) for each in bins]
    width = next(end - start for start, end in edges if start is not None and end is not None)
    bars, tooltips = [], []
    for each, (start, end) in zip(bins, edges, strict=True):
        if count := each["count"]:
            middle = (end or 0) - width / 2 if start is None else start + width / 2
            colour = "--faint" if start is None or end is None else "--accent"
            bars.append(marks.bars([(middle - 0.46 * width, middle + 0.46 * width, 0, count)], colour))
            tooltips.append(
                marks.tooltip(bin_range(each), [(colour, f"{thousands(count)} cases")], x=middle, size=width)
            )
    middles = [tooltip["x"] for tooltip in tooltips] or [0]
    x_axis = marks.axis(middles[0] - width / 2, middles[-1] + width / 2, title=title)
    return marks.chart(x_axis, count_axis((each["count"] for each in bins), "cases"), bars, tooltips)


def distribution(drift: DriftReport, field: str | None = None) -> Json:
    """Draws each bin's share now and in the baseline.

    The MAX_DRIFT_BINS bins that moved most are drawn separately, and any others as one. If the stored rows have these
    values in a `field`, a click on a bar filters the rows by its bin.
    """
    # Square roots make a move from 1% to 4% count for more than a move from 50% to 53%.
    by_change = sorted(drift["bins"], key=lambda item: -abs(item["share"] ** 0.5 - item["baseline"] ** 0.5))
    shown, rest = sorted(by_change[:MAX_DRIFT_BINS], key=lambda item: item["bin"]), by_change[MAX_DRIFT_BINS:]
    names = [value_name(item["name"]) for item in shown]
    shares = [(item["baseline"], item["share"]) for item in shown]
    links = [{"where": f"{field}={item['name']}"} if field and is_filterable(item["name"]) else None for item in shown]
    if rest:
        names.append(f"({len(rest)} more)")
        shares.append((sum(item["baseline"] for item in rest), sum(item["share"] for item in rest)))
        links.append(None)
    colour = "--warning" if drift["drifted"] else "--accent"
    bars = [
        marks.bars([(0, baseline, at - 0.4, at) for at, (baseline, _) in enumerate(shares)], "--faint"),
        marks.bars([(0, now, at, at + 0.4) for at, (_, now) in enumerate(shares)], colour),
    ]
    tooltips = []
    for at, (baseline, now) in enumerate(shares):
        rows = [("--faint", f"{share(baseline)} in the baseline"), (colour, f"{share(now)} now")]
        tooltips.append(marks.tooltip(names[at], rows, y=at, size=1, link=links[at]))
    x_axis = marks.axis(0, 1.05 * max(map(max, shares)) or 1, "share")
    return marks.chart(x_axis, marks.names_axis(names), bars, tooltips)


def _unit_axis(title: str) -> Json:
    """Makes an axis from 0 to 1, with room for a line on its edge."""
    return marks.axis(-0.02, 1.02, title=title.replace("_", " "))


def _curve(rows: Sequence[Mapping[str, Any]], x: str, y: str, guide: tuple[float, float]) -> Json:
    """Draws one rate against another. `guide` has the heights of a faint straight line at the left and the right."""
    rows = [row for row in rows if row[x] is not None and row[y] is not None]
    curve = marks.line([row[x] for row in rows], [row[y] for row in rows], "--accent")
    tooltips = []
    for row in sorted(rows, key=lambda row: -row["threshold"]):
        text = f"{x} {number(row[x])}, {y} {number(row[y])}"
        tooltips.append(marks.tooltip(f"threshold {row['threshold']:.4g}", [("--accent", text)], x=row[x], y=row[y]))
    drawn = [marks.line([0, 1], guide, "--faint", 1, "dashed"), curve]
    return marks.chart(_unit_axis(x), _unit_axis(y), drawn, tooltips)


def _against_diagonal(
    x: marks.Positions, figures: Sequence[Figure | Rate], titles: list[str], x_title: str, y_title: str
) -> Json:
    joined = marks.line(x, [figure["value"] for figure in figures], "--accent")
    drawn = [marks.line([0, 1], [0, 1], "--faint", 1, "dashed"), joined, *_with_intervals(x, figures)]
    return marks.chart(_unit_axis(x_title), _unit_axis(y_title), drawn, _figure_tooltips(x, figures, titles, y_title))


def _with_intervals(x: marks.Positions, figures: Sequence[Figure | Rate]) -> list[Json]:
    """Draws each figure as a dot, with its interval as an upright line."""
    ends = [end for figure in figures for end in (figure["low"], figure["high"], None)]
    intervals = marks.line([position for position in x for _ in range(3)], ends, "--accent", 1.2)
    return [intervals, marks.points(x, [figure["value"] for figure in figures], "--accent")]


def _figure_tooltips(x: marks.Positions, figures: Sequence[Figure | Rate], titles: list[str], name: str) -> list[Json]:
    return [
        marks.tooltip(title, [("--accent", figure_text(name, figure))], x=position, y=figure["value"])
        for position, figure, title in zip(x, figures, titles, strict=True)
        if figure["value"] is not None
    ]


def figure_text(name: str, figure: Figure | Rate) -> str:
    """Formats a tooltip's row, as in "all traffic: 0.9493 (0.9186 to 0.9688), n = 300"."""
    return f"{name}: {number(figure['value'])} ({interval(figure)}), n = {figure['n']:,}"
