"""Plotly figures as plain data. A colour is the name of a CSS variable, which charts.js looks up for the theme."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

from monitor.experiments.results import Day
from monitor.export.format import bin_range, interval, number
from monitor.export.page.formats import share, value_name, visible
from monitor.report.schema import Bin, CalibrationBin, DriftReport, ThresholdRow

Json = dict[str, Any]
MAX_BINS = 14
LONGEST_TICK = 18
_UNIT = [-0.02, 1.02]


def label(text: str) -> str:
    """Plotly acts on some tags and entities in any text that it is given."""
    return html.escape(visible(text), quote=False)


def trace(x: Sequence[object], y: Sequence[object], text: Sequence[str] | None = None, **style: object) -> Json:
    """`text` is what a point says when it is pointed at."""
    hover = {"hovertext": [*map(label, text)], "hovertemplate": "%{hovertext}<extra></extra>"} if text else {}
    return {"x": x, "y": y, **(hover or {"hoverinfo": "skip"}), **style}


def line(colour: str, width: float = 2, dash: str = "solid") -> Json:
    return {"color": colour, "width": width, "dash": dash}


def level(y: float, colour: str, dash: str = "dash") -> Json:
    return {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": line(colour, 1.3, dash)}


def _figure(traces: list[Json], x: Json, y: Json, **layout: object) -> Json:
    return {"data": traces, "layout": {"xaxis": x, "yaxis": y, **layout}}


def _axis(title: str, **more: object) -> Json:
    return {"title": {"text": title}, **more}


def _chance(start: float, end: float) -> Json:
    return trace([0, 1], [start, end], mode="lines", line=line("--faint", 1, "dash"))


def _curve(rows: Sequence[Mapping[str, Any]], x: str, y: str) -> Json:
    rows = [row for row in rows if row[x] is not None and row[y] is not None]
    text = [f"threshold {row['threshold']:.4g}: {x} {number(row[x])}, {y} {number(row[y])}" for row in rows]
    return trace([row[x] for row in rows], [row[y] for row in rows], text, mode="lines", line=line("--accent"))


def roc(rows: list[ThresholdRow]) -> Json:
    curve = _curve(rows, "false_positive_rate", "recall")
    return _figure([_chance(0, 1), curve], _axis("false positive rate", range=_UNIT), _axis("recall", range=_UNIT))


def precision_recall(rows: list[ThresholdRow]) -> Json:
    first = rows[0]
    rate = (first["tp"] + first["fn"]) / (first["tp"] + first["fn"] + first["fp"] + first["tn"])
    traces = [_chance(rate, rate), _curve(rows, "recall", "precision")]
    return _figure(traces, _axis("recall", range=_UNIT), _axis("precision", range=_UNIT))


def _with_intervals(x: Sequence[object], figures: Sequence[Mapping[str, Any]], text: list[str], mode: str) -> Json:
    def reach(side: str) -> list[float | None]:
        return [None if None in (f[side], f["value"]) else abs(f[side] - f["value"]) for f in figures]

    bars = {"array": reach("high"), "arrayminus": reach("low"), "color": "--accent", "thickness": 1.2, "width": 0}
    values = [figure["value"] for figure in figures]
    return trace(x, values, text, mode=mode, line=line("--accent"), marker={"color": "--accent"}, error_y=bars)


def calibration(bins: list[CalibrationBin]) -> Json:
    rates = [each["positive_rate"] for each in bins]
    text = [
        f"scores {bin_range(each)}: {number(rate['value'])} positive ({interval(rate)}), of {rate['n']:,}"
        for each, rate in zip(bins, rates, strict=True)
    ]
    points = _with_intervals([each["mean_score"] for each in bins], rates, text, "lines+markers")
    return _figure([_chance(0, 1), points], _axis("mean score", range=_UNIT), _axis("positive rate", range=_UNIT))


def by_day(days: list[Day]) -> Json:
    text = [f"{day['start'][:10]}: {number(day['value'])} ({interval(day)}), {day['n']:,} cases" for day in days]
    points = _with_intervals([day["start"][:10] for day in days], days, text, "markers")
    x = {"type": "date", "tickformat": "%b %d", **({"dtick": 86_400_000} if len(days) < 8 else {})}
    return _figure([points], x, {"rangemode": "tozero"}, shapes=[level(0, "--muted")])


def histogram(bins: list[Bin], title: str) -> Json:
    """An open bin is drawn as wide as the others, in another colour."""
    width = next(b["end"] - b["start"] for b in bins if b["start"] is not None and b["end"] is not None)
    filled = [each for each in bins if each["count"]]
    x = [(each["end"] or 0) - width / 2 if each["start"] is None else each["start"] + width / 2 for each in filled]
    text = [f"{bin_range(each)}: {each['count']:,} cases" for each in filled]
    colours = ["--faint" if None in (each["start"], each["end"]) else "--accent" for each in filled]
    bars = trace(x, [each["count"] for each in filled], text, type="bar", width=0.92 * width, marker={"color": colours})
    return _figure([bars], _axis(title), _axis("cases"))


def distribution(found: DriftReport) -> Json:
    """Of many categories, those that moved most, and the others as one."""
    moved = sorted(found["bins"], key=lambda each: -abs(each["share"] ** 0.5 - each["baseline"] ** 0.5))
    shown, rest = sorted(moved[:MAX_BINS], key=lambda each: each["bin"]), moved[MAX_BINS:]
    rows = [(value_name(each["name"]), each["baseline"], each["share"]) for each in shown]
    if rest:
        rows.append((f"({len(rest)} more)", sum(each["baseline"] for each in rest), sum(e["share"] for e in rest)))
    names, usual, now = zip(*rows, strict=True)
    places, text = [*range(len(rows))], [f"{name}: {share(b)} now, {share(a)} in the baseline" for name, a, b in rows]
    bars = [
        trace(shares, places, text, type="bar", orientation="h", marker={"color": colour})
        for shares, colour in ((usual, "--faint"), (now, "--warning" if found["drifted"] else "--accent"))
    ]
    ticks = [label(name if len(name) <= LONGEST_TICK + 4 else name[:LONGEST_TICK] + "…") for name in names]
    y = {"tickvals": places, "ticktext": ticks, "autorange": "reversed", "showgrid": False}
    return _figure(bars, {"tickformat": ".0%"}, y, barmode="group", hovermode="y")
