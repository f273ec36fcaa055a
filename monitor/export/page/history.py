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
from monitor.core.times import iso
from monitor.export.format import interval, number
from monitor.export.page import marks
from monitor.export.page.charts import count_axis, figure_text, fit_scale, padded_range
from monitor.export.page.formats import time_range, value_name
from monitor.export.page.marks import Json, milliseconds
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
        """Draws one metric. Its baseline, its nominal level and its fixed limits are level lines."""
        lines, mature = self._lines(metric), self.mature_steps
        limits = [limit for limit in self.limits if limit.metric == metric]
        if _has_value(lines[-1].figures) or metric not in RATIOS.values():
            limits = [limit for limit in limits if not limit.segment]
        bounds = [bound for limit in limits for bound in (limit.below, limit.above) if bound is not None]
        rules = [marks.rule("y", bound, "--critical", "dotted") for bound in bounds]
        if baseline is not None:
            rules.append(marks.rule("y", baseline, "--muted"))
        if nominal is not None:
            rules.append(marks.rule("y", nominal, "--muted", "solid"))
        levels = [rule["at"] for rule in rules]
        banded = _without_sparse(lines[-1].figures)
        drawn = [
            *self._alert_shading(alert for alert in self.alerts if alert.key.metric == metric),
            self._band(banded, range(mature), "--band"),
            self._band(banded, range(mature, len(banded)), "--band-provisional"),
            *rules,
            *(mark for line in lines for mark in self._line_marks(line)),
        ]
        tooltips = [*self._line_tooltips(lines)]
        if self.nowcast and (figure := self.nowcast.metrics.get(metric)):
            drawn += _nowcast_marks(self.nowcast, figure)
            tooltips = sorted([*tooltips, _nowcast_tooltip(self.nowcast, figure)], key=lambda tooltip: tooltip["x"])
            levels += [figure["low"], figure["high"]]
        return self._chart(marks.axis(*self._y_range(lines, levels)), drawn, tooltips)

    def traffic_chart(self, with_labelled: bool) -> Json:
        """Draws each step's predictions as a bar, which is narrower if the step is cut short.

        This chart shades the alerts that no metric's chart shows.
        """
        track, charted = self.timeline.tracks.get((self.version, None), {}), self.metrics
        colour = "--band" if with_labelled else "--bar"
        predictions, labelled, tooltips = [], [], []
        for at, step in sorted(track.items()):
            span = self.timeline.spans[at]
            start, end = map(milliseconds, span)
            gap = (end - start) // 20
            predictions.append((start + gap, end - gap, 0, step.predictions))
            rows = [(colour, f"{step.predictions:,} predictions")]
            if with_labelled:
                labelled.append((start + gap, end - gap, 0, step.labelled))
                rows.append(("--bar", f"{step.labelled:,} labelled"))
            tooltips.append(_span_tooltip(span, rows, link={"from": iso(span[0]), "to": iso(span[1])}))
        shading = self._alert_shading(alert for alert in self.alerts if alert.key.metric not in charted)
        drawn = [*shading, marks.bars(predictions, colour), marks.bars(labelled, "--bar")]
        return self._chart(count_axis(step.predictions for step in track.values()), drawn, tooltips)

    @cached_property
    def _middles(self) -> list[int]:
        return [*map(_middle, self.timeline.spans)]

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

    def _y_range(self, lines: list[_Line], levels: list[float]) -> tuple[float, float]:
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
        return padded_range([*ends, *levels])

    def _chart(self, y_axis: Json, drawn: list[Json], tooltips: list[Json]) -> Json:
        spans = self.timeline.spans
        if self.has_outcomes and self.mature_steps < len(spans):
            drawn = [_shade(spans[self.mature_steps][0], spans[-1][1], "--provisional"), *drawn]
        x_axis = marks.axis(milliseconds(spans[0][0]), milliseconds(spans[-1][1]), "time")
        return marks.chart(x_axis, y_axis, drawn, tooltips)

    def _line_marks(self, line: _Line) -> Iterator[Json]:
        """Yields a solid line for mature time, a dotted line for provisional time, and the points that are off both.

        A point is a dot if it has no neighbour, and a ring if its step is sparse.
        """
        x, mature = self._middles, self.mature_steps
        y = [figure["value"] for figure in _without_sparse(line.figures)]
        last_mature = max(mature - 1, 0)
        yield marks.line(x[:mature], y[:mature], line.colour, line.width)
        yield marks.line(x[last_mature:], y[last_mature:], line.colour, line.width, "dotted")
        padded = [None, *y, None]
        alone = [value if (padded[at], padded[at + 2]) == (None, None) else None for at, value in enumerate(y)]
        yield marks.points(x, alone, line.colour)
        sparse = [figure["value"] if value is None else None for figure, value in zip(line.figures, y, strict=True)]
        yield marks.points(x, sparse, line.colour, "ring")

    def _line_tooltips(self, lines: list[_Line]) -> Iterator[Json]:
        """Yields a tooltip for each step in which some line has a value. The version's own line is the first row."""
        mature = self.mature_steps
        for at, span in enumerate(self.timeline.spans):
            note = ", provisional" if at >= mature else ""
            defined = (line for line in reversed(lines) if line.figures[at]["value"] is not None)
            if rows := [(line.colour, figure_text(line.name, line.figures[at]) + note) for line in defined]:
                yield _span_tooltip(span, rows)

    def _band(self, figures: list[Figure], steps: range, colour: str) -> Json:
        """Fills the intervals of some steps, with one closed shape for each run of steps that have an interval."""
        x: list[int | None] = []
        y: list[float | None] = []
        middles, spans = self._middles, self.timeline.spans
        for has_interval, consecutive in groupby(
            steps, lambda at: None not in (figures[at]["low"], figures[at]["high"])
        ):
            if has_interval:
                run = [*consecutive]
                times = [milliseconds(spans[run[0]][0]), *(middles[at] for at in run), milliseconds(spans[run[-1]][1])]
                outline = [figures[at] for at in (run[0], *run, run[-1])]
                x += [*times, *reversed(times), None]
                y += [*(figure["high"] for figure in outline), *(figure["low"] for figure in reversed(outline)), None]
        return marks.area(x, y, colour)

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


def _nowcast_marks(nowcast: ShownNowcast, figure: NowcastFigure) -> list[Json]:
    """Draws the range as a box over the window, and the value, if there is one, as a diamond."""
    (start, end), low, high = map(milliseconds, nowcast.span), figure["low"], figure["high"]
    corners = [start, end, end, start, start], [low, low, high, high, low]
    diamond = marks.points([_middle(nowcast.span)], [figure["value"]], "--accent", "diamond")
    return [marks.area(*corners, "--band"), marks.line(*corners, "--accent", 1), diamond]


def _nowcast_tooltip(nowcast: ShownNowcast, figure: NowcastFigure) -> Json:
    text = f"nowcast for the last {nowcast.window}: {number(figure['value'])} ({interval(figure)})"
    return _span_tooltip(nowcast.span, [("--accent", text)])


def _span_tooltip(span: Span, rows: list[tuple[str, str]], link: Mapping[str, str] | None = None) -> Json:
    return marks.tooltip(time_range(*span), rows, x=_middle(span), size=milliseconds(span[1] - span[0]), link=link)


def _middle(span: Span) -> int:
    return milliseconds(sum(span) // 2)


def _has_value(figures: list[Figure]) -> bool:
    return any(figure["value"] is not None for figure in figures)


def _without_sparse(figures: list[Figure]) -> list[Figure]:
    """Returns the figures, with an undefined figure in place of each sparse step's."""
    median_cases = median([figure["n"] for figure in figures if figure["value"] is not None] or [0])
    min_cases = min(SPARSE_SHARE * median_cases, SPARSE_CASES)
    return [figure if figure["n"] >= min_cases or figure["value"] is None else UNDEFINED_FIGURE for figure in figures]


def _shade(start: int, end: int, colour: str) -> Json:
    return marks.shade(milliseconds(start), milliseconds(end), colour)
