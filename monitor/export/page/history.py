"""Draws a version's metrics and traffic over time, from the `Timeline` that `monitor.report.history` has read.

A metric's chart has the version's line with its interval as a band. Beside it are the lines of other versions and of
the segments that alerts name. Shading marks provisional time and the times at which alerts fired. The x axis is the
time of the prediction.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import median
from typing import NamedTuple

from monitor.alerting.alert import Alert
from monitor.config.limits import Limit
from monitor.core.times import iso, to_datetime
from monitor.export.format import interval, number
from monitor.export.page.charts import Json, fit_scale, horizontal_line, line_style, trace
from monitor.export.page.formats import value_name
from monitor.report.history import Segment, Span, Timeline
from monitor.report.schema import Figure, NowcastFigure
from monitor.report.serialize import UNDEFINED_FIGURE
from monitor.tasks.fairness import RATIOS

MAX_OTHER_VERSIONS = 4
SPARSE_SHARE, SPARSE_CASES = 0.2, 100
"""A step is sparse if it has under SPARSE_SHARE of the median step's cases, and under SPARSE_CASES.

A sparse step is drawn as a ring, apart from the line. The newest step often has a handful of labels, and would look
like a plunge or a recovery.
"""


class ShownNowcast(NamedTuple):
    window: str
    span: Span
    metrics: Mapping[str, NowcastFigure]


class _Line(NamedTuple):
    name: str
    figures: list[Figure]  # one for each step
    colour: str
    width: float


@dataclass(frozen=True)
class HistoryCharts:
    """The charts of one version. `history.html` also reads the properties, for its legend."""

    timeline: Timeline
    version: str
    versions: Sequence[str]  # all of the model's versions, the most interesting first
    alerts: Sequence[Alert]  # the alerts about this version or about the whole model, in order of their start
    limits: Sequence[Limit]
    has_outcomes: bool
    nowcast: ShownNowcast | None = None  # a metric that has one is drawn without its provisional steps

    @property
    def other_versions(self) -> list[str]:
        drawn = [name for name in self.versions if name != self.version and (name, None) in self.timeline.tracks]
        return drawn[:MAX_OTHER_VERSIONS]

    @property
    def segments(self) -> list[Segment]:
        timeline = self.timeline
        return [segment for segment in timeline.segments if segment and (self.version, segment) in timeline.tracks]

    @property
    def mature_steps(self) -> int:
        """The number of steps, counted from the first, that are wholly mature."""
        mature_until = self.timeline.mature_until
        return 0 if mature_until is None else sum(end <= mature_until for _, end in self.timeline.spans)

    @property
    def metrics(self) -> list[str]:
        """The metrics that have a value or a nowcast to draw. Only a segment has a value for a fairness ratio."""
        timeline, projected = self.timeline, self.nowcast.metrics if self.nowcast else {}
        return [
            name
            for name in timeline.metrics
            if name in projected
            or any(_has_value(timeline.figures(self.version, name, segment)) for segment in (None, *self.segments))
        ]

    @property
    def has_sparse_steps(self) -> bool:
        lines = (line for metric in self.metrics for line in self._lines(metric))
        return any(_without_sparse(line.figures) != line.figures for line in lines)

    def metric_chart(self, metric: str, baseline: float | None, nominal: float | None = None) -> Json:
        """Draws one metric, with its baseline, its nominal level and its limits on all traffic or a ratio as lines."""
        lines, mature = self._lines(metric), self.mature_steps
        limits = [limit for limit in self.limits if limit.metric == metric]
        if _has_value(lines[-1].figures) or metric not in RATIOS.values():
            limits = [limit for limit in limits if not limit.segment]
        bounds = [bound for limit in limits for bound in (limit.below, limit.above) if bound is not None]
        shapes = [
            *self._alert_shading(alert for alert in self.alerts if alert.key.metric == metric),
            *(horizontal_line(bound, "--critical", "dot") for bound in bounds),
        ]
        levels = bounds
        if baseline is not None:
            shapes.append(horizontal_line(baseline, "--muted"))
            levels = [*bounds, baseline]
        if nominal is not None:
            shapes.append(horizontal_line(nominal, "--muted", "solid"))
            levels = [*levels, nominal]
        banded = _without_sparse(lines[-1].figures)
        traces = [
            self._band(banded, range(mature), "--band"),
            self._band(banded, range(mature, len(banded)), "--band-provisional"),
            *(line_trace for line in lines for line_trace in self._line_traces(line)),
        ]
        if self.nowcast and (figure := self.nowcast.metrics.get(metric)):
            traces += _nowcast_traces(self.nowcast, figure)
            levels = [*levels, figure["low"], figure["high"]]
        return self._chart(traces, shapes, {"range": self._y_range(lines, levels)})

    def traffic_chart(self, with_labelled: bool) -> Json:
        """Draws each step's predictions as a bar, which is narrower if the step is cut short.

        This chart shades the alerts that no metric's chart shows.
        """
        track, spans = self.timeline.tracks.get((self.version, None), {}), self.timeline.spans
        x = [self._middles[at] for at in track]
        # A bar fills 90% of its step. Plotly measures widths on a date axis in milliseconds.
        widths_ms = [0.9 * (spans[at][1] - spans[at][0]) / 1000 for at in track]
        columns = {
            "predictions": ([step.predictions for step in track.values()], "--band" if with_labelled else "--bar")
        }
        if with_labelled:
            columns["labelled"] = [step.labelled for step in track.values()], "--bar"
        bars = [
            trace(x, counts, [f"{n:,} {name}" for n in counts], type="bar", width=widths_ms, marker={"color": colour})
            for name, (counts, colour) in columns.items()
        ]
        bars[0]["customdata"] = [{"from": iso(spans[at][0]), "to": iso(spans[at][1])} for at in track]
        charted = self.metrics
        shapes = self._alert_shading(alert for alert in self.alerts if alert.key.metric not in charted)
        return self._chart(bars, [*shapes], {"rangemode": "tozero"}, barmode="overlay")

    @cached_property
    def _middles(self) -> list[str]:
        return [_plotly_time((start + end) // 2) for start, end in self.timeline.spans]

    def _lines(self, metric: str) -> list[_Line]:
        """Returns the lines of a metric's chart. The version's own line is last, so that it is drawn on top."""
        timeline, others = self.timeline, self.other_versions
        lines = [_Line(name, timeline.figures(name, metric), "--faint", 1.2) for name in others]
        for position, (field, value) in enumerate(self.segments):
            figures = timeline.figures(self.version, metric, (field, value))
            lines.append(_Line(f"{field} = {value_name(value)}", figures, f"--segment-{position}", 1.4))
        name = self.version if others else "all traffic"
        lines.append(_Line(name, timeline.figures(self.version, metric), "--accent", 2))
        if not (self.nowcast and metric in self.nowcast.metrics):
            return lines
        mature = self.mature_steps
        hidden = [UNDEFINED_FIGURE] * (len(timeline.spans) - mature)
        return [line._replace(figures=line.figures[:mature] + hidden) for line in lines]

    @property
    def draws_provisional(self) -> bool:
        projected = self.nowcast.metrics if self.nowcast else {}
        return self.mature_steps < len(self.timeline.spans) and any(name not in projected for name in self.metrics)

    def _y_range(self, lines: list[_Line], levels: list[float]) -> list[float]:
        """Returns a range that holds the lines and `levels`, the heights of the baseline and the fixed limits.

        A line's sparse provisional steps may fall outside the range.
        """
        mature = self.mature_steps
        in_view = [line.figures[:mature] + _without_sparse(line.figures)[mature:] for line in lines]
        scales = [fit_scale(figures) for figures in in_view if _has_value(figures)]
        ends = [end for scale in scales for end in (scale.low, scale.high)]
        drawn = (figure[key] for figures in in_view for figure in figures for key in ("value", "low", "high"))
        if all(0 <= each <= 1 for each in drawn if each is not None):
            # Wide intervals must not stretch the axis of a share from -0.5 to 1.5.
            ends = [min(max(end, 0), 1) for end in ends]
        ends += levels
        # The margin is 5% of the range. A flat line gets 5% of its value, and a flat line at zero gets 0.05.
        margin = 0.05 * (max(ends) - min(ends)) or 0.05 * abs(ends[0]) or 0.05
        return [min(ends) - margin, max(ends) + margin]

    def _chart(self, traces: list[Json], shapes: list[Json], y_axis: Json, **layout: object) -> Json:
        spans = self.timeline.spans
        if self.has_outcomes and self.mature_steps < len(spans):
            shapes = [_shade(spans[self.mature_steps][0], spans[-1][1], "--provisional"), *shapes]
        x_axis = {"type": "date", "range": [_plotly_time(spans[0][0]), _plotly_time(spans[-1][1])], "fixedrange": False}
        common = {"xaxis": x_axis, "yaxis": y_axis, "shapes": shapes, "hovermode": "x unified"}
        return {"data": traces, "layout": common | layout}

    def _line_traces(self, line: _Line) -> Iterator[Json]:
        """Yields a solid line for mature time, a dotted line for the rest, and the points that carry the tooltips.

        A point is visible only if it is off the line: as a dot if it has no neighbour, and as a ring if it is sparse.
        """
        x, mature = self._middles, self.mature_steps
        y = [_rounded(figure["value"]) for figure in _without_sparse(line.figures)]
        last_mature = max(mature - 1, 0)
        yield trace(x[:mature], y[:mature], mode="lines", line=line_style(line.colour, line.width))
        yield trace(x[last_mature:], y[last_mature:], mode="lines", line=line_style(line.colour, line.width, "dot"))
        text = [
            f"{line.name}: {number(figure['value'])} ({interval(figure)}), n = {figure['n']:,}"
            + (", provisional" if at >= mature else "")
            for at, figure in enumerate(line.figures)
        ]
        padded = [None, *y, None]
        on_line = [value is not None and (padded[at], padded[at + 2]) != (None, None) for at, value in enumerate(y)]
        marker = {
            "color": line.colour,
            "size": [0 if is_on_line else 5 for is_on_line in on_line],
            "symbol": ["circle-open" if value is None else "circle" for value in y],
            "opacity": 1,
        }
        yield trace(x, [_rounded(figure["value"]) for figure in line.figures], text, mode="markers", marker=marker)

    def _band(self, figures: list[Figure], steps: range, colour: str) -> Json:
        """Fills the intervals of some steps, with one closed shape for each run of steps that have an interval."""
        x: list[str | None] = []
        y: list[float | None] = []
        middles, spans = self._middles, self.timeline.spans
        for has_interval, consecutive in groupby(
            steps, lambda at: None not in (figures[at]["low"], figures[at]["high"])
        ):
            if has_interval:
                run = [*consecutive]
                times = [_plotly_time(spans[run[0]][0]), *(middles[at] for at in run), _plotly_time(spans[run[-1]][1])]
                outline = [figures[at] for at in (run[0], *run, run[-1])]
                x += [*times, *reversed(times), None]
                y += [_rounded(figure["high"]) for figure in outline]
                y += [*(_rounded(figure["low"]) for figure in reversed(outline)), None]
        return trace(x, y, mode="lines", line={"width": 0}, fill="toself", fillcolor=colour)

    def _alert_shading(self, alerts: Iterable[Alert]) -> Iterator[Json]:
        """Shades the times at which the alerts fired. Overlapping alerts are merged, or their shades would add up."""
        first, last = self.timeline.spans[0][0], self.timeline.spans[-1][1]
        merged: dict[str, list[list[int]]] = {"warning": [], "critical": []}
        for alert in alerts:
            if (periods := merged.get(alert.severity)) is None:
                continue
            start, end = alert.started, last if alert.ended is None else min(alert.ended, last)
            if periods and start <= periods[-1][1]:
                periods[-1][1] = max(periods[-1][1], end)
            elif start < last and end > first:
                periods.append([max(start, first), end])
        for severity, periods in merged.items():
            yield from (_shade(start, end, f"--{severity}-shade") for start, end in periods)


def _nowcast_traces(nowcast: ShownNowcast, figure: NowcastFigure) -> list[Json]:
    """Draws the range as a box over the window, and the value, if there is one, as a diamond."""
    (start, end), low, high = map(_plotly_time, nowcast.span), _rounded(figure["low"]), _rounded(figure["high"])
    corners = [start, end, end, start, start], [low, low, high, high, low]
    box = trace(*corners, mode="lines", line=line_style("--accent", 1), fill="toself", fillcolor="--band")
    value = figure["value"]
    text = f"nowcast for the last {nowcast.window}: {number(value)} ({interval(figure)})"
    marker = {"color": "--accent", "symbol": "diamond", "size": 8, "opacity": 0 if value is None else 1}
    y = _rounded((figure["low"] + figure["high"]) / 2 if value is None else value)
    return [box, trace([_plotly_time(sum(nowcast.span) // 2)], [y], [text], mode="markers", marker=marker)]


def _has_value(figures: list[Figure]) -> bool:
    return any(figure["value"] is not None for figure in figures)


def _without_sparse(figures: list[Figure]) -> list[Figure]:
    """Returns the figures, with an undefined figure in place of each sparse step's."""
    median_cases = median([figure["n"] for figure in figures if figure["value"] is not None] or [0])
    min_cases = min(SPARSE_SHARE * median_cases, SPARSE_CASES)
    return [figure if figure["n"] >= min_cases or figure["value"] is None else UNDEFINED_FIGURE for figure in figures]


def _shade(start: int, end: int, colour: str) -> Json:
    corners = {"x0": _plotly_time(start), "x1": _plotly_time(end), "yref": "paper", "y0": 0, "y1": 1}
    return {"type": "rect", **corners, "fillcolor": colour, "line": {"width": 0}, "layer": "below"}


def _plotly_time(time: int) -> str:
    """Formats a time in UTC without naming a zone. Plotly then draws it as written, whatever the browser's zone."""
    return to_datetime(time).replace(tzinfo=None).isoformat()


def _rounded(value: float | None) -> float | None:
    """Keeps seven significant digits, which keeps the page small."""
    return None if value is None else float(f"{value:.7g}")
