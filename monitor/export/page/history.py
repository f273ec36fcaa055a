"""The charts of a version's history."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from statistics import median

from monitor.config.limits import Limit
from monitor.core.times import iso
from monitor.export.format import interval, number
from monitor.export.page.charts import Json, level, line, trace
from monitor.export.page.formats import instant, value_name
from monitor.export.page.tables import scale_of
from monitor.report.history import Segment, Timeline
from monitor.report.schema import AlertReport, Figure
from monitor.report.serialize import UNDEFINED_FIGURE

MAX_OTHER_VERSIONS = 4
THIN_SHARE, THIN_CASES = 0.2, 100
"""A step with under this share of a typical step's cases, and under this many, is drawn apart from the line. The newest
often has a handful, and would look like a plunge or a recovery."""


@dataclass(frozen=True)
class History:
    timeline: Timeline
    version: str
    versions: Sequence[str]  # all of the model's, the most interesting first
    alerts: Sequence[AlertReport]  # of this version, or of the whole model
    limits: Sequence[Limit]
    has_outcomes: bool

    @property
    def others(self) -> list[str]:
        drawn = [name for name in self.versions if name != self.version and (name, None) in self.timeline.tracks]
        return drawn[:MAX_OTHER_VERSIONS]

    @property
    def segments(self) -> list[Segment]:
        return [each for each in self.timeline.segments if each and (self.version, each) in self.timeline.tracks]

    @property
    def mature_steps(self) -> int:
        until = self.timeline.mature_until
        return 0 if until is None else sum(end <= until for _, end in self.timeline.spans)

    @property
    def metrics(self) -> list[str]:
        """Those with something to draw."""
        timeline = self.timeline
        return [m for m in timeline.metrics if any(f["value"] is not None for f in timeline.figures(self.version, m))]

    @property
    def has_thin_steps(self) -> bool:
        tracks = [(self.version, each) for each in (None, *self.segments)] + [(name, None) for name in self.others]
        lines = (self.timeline.figures(name, metric, each) for name, each in tracks for metric in self.metrics)
        return any(_sound(figures) != figures for figures in lines)

    def of_metric(self, metric: str, baseline: float | None) -> Json:
        own, mature = self.timeline.figures(self.version, metric), self.mature_steps
        lines = [(name, self.timeline.figures(name, metric), "--faint", 1.2) for name in self.others]
        for at, segment in enumerate(self.segments):
            name = f"{segment[0]} = {value_name(segment[1])}"
            lines.append((name, self.timeline.figures(self.version, metric, segment), f"--segment-{at}", 1.4))
        lines.append((self.version if self.others else "all traffic", own, "--accent", 2))
        limits = [
            bound
            for limit in self.limits
            for bound in (limit.below, limit.above)
            if bound is not None and limit.metric == metric and not limit.segment
        ]
        marks = [*limits, *([] if baseline is None else [baseline])]
        in_sight = [figures[:mature] + _sound(figures)[mature:] for _, figures, *_ in lines]
        scales = [scale_of(figures) for figures in in_sight if any(each["value"] is not None for each in figures)]
        ends = [*marks, *(end for scale in scales for end in (scale.low, scale.high))]
        margin = 0.05 * (max(ends) - min(ends)) or 0.05 * abs(ends[0]) or 0.05
        traces = [
            self._band(_sound(own), range(mature), "--band"),
            self._band(_sound(own), range(mature, len(own)), "--band-young"),
            *(each for drawn in lines for each in self._lines(*drawn)),
        ]
        shapes = [
            *self._alert_periods(alert for alert in self.alerts if alert["metric"] == metric),
            *(level(bound, "--critical", "dot") for bound in limits),
            *([] if baseline is None else [level(baseline, "--muted")]),
        ]
        return self._figure(traces, shapes, {"range": [min(ends) - margin, max(ends) + margin]})

    def of_traffic(self, labelled: bool) -> Json:
        """A step that is cut short has a narrower bar."""
        track, spans = self.timeline.tracks.get((self.version, None), {}), self.timeline.spans
        x, widths = [self._middles[at] for at in track], [0.9 * (spans[at][1] - spans[at][0]) / 1000 for at in track]
        columns = {"predictions": ([step.predictions for step in track.values()], "--band" if labelled else "--bar")}
        if labelled:
            columns["labelled"] = [step.labelled for step in track.values()], "--bar"
        bars = [
            trace(x, y, [f"{n:,} {name}" for n in y], type="bar", width=widths, marker={"color": colour})
            for name, (y, colour) in columns.items()
        ]
        shapes = self._alert_periods(alert for alert in self.alerts if alert["metric"] not in self.metrics)
        return self._figure(bars, [*shapes], {"rangemode": "tozero"}, barmode="overlay")

    @cached_property
    def _middles(self) -> list[str]:
        return [_time((start + end) // 2) for start, end in self.timeline.spans]

    def _figure(self, traces: list[Json], shapes: list[Json], y: Json, **layout: object) -> Json:
        spans = self.timeline.spans
        if self.has_outcomes and self.mature_steps < len(spans):
            shapes = [_shade(spans[self.mature_steps][0], spans[-1][1], "--young"), *shapes]
        x = {"type": "date", "range": [_time(spans[0][0]), _time(spans[-1][1])], "fixedrange": False}
        return {"data": traces, "layout": {"xaxis": x, "yaxis": y, "shapes": shapes, "hovermode": "x unified"} | layout}

    def _lines(self, name: str, figures: list[Figure], colour: str, width: float) -> Iterator[Json]:
        """Solid while mature, and dotted from there on. A value with no neighbour shows as a dot."""
        x, y, mature = self._middles, [_rounded(each["value"]) for each in _sound(figures)], self.mature_steps
        joint = max(mature - 1, 0)
        yield trace(x[:mature], y[:mature], mode="lines", line=line(colour, width))
        yield trace(x[joint:], y[joint:], mode="lines", line=line(colour, width, "dot"))
        text = [
            f"{name}: {number(each['value'])} ({interval(each)}), n = {each['n']:,}{', provisional' * (at >= mature)}"
            for at, each in enumerate(figures)
        ]
        padded = [None, *y, None]
        joined = [own is not None and (padded[at], padded[at + 2]) != (None, None) for at, own in enumerate(y)]
        symbols = ["circle-open" if own is None else "circle" for own in y]
        marker = {"color": colour, "size": [0 if each else 5 for each in joined], "symbol": symbols, "opacity": 1}
        yield trace(x, [_rounded(each["value"]) for each in figures], text, mode="markers", marker=marker)

    def _band(self, figures: list[Figure], steps: range, colour: str) -> Json:
        """One closed shape for each run of steps that have an interval."""
        x: list[str | None] = []
        y: list[float | None] = []
        middles, spans = self._middles, self.timeline.spans
        for known, group in groupby(steps, lambda at: None not in (figures[at]["low"], figures[at]["high"])):
            if known:
                run = [*group]
                times = [_time(spans[run[0]][0]), *(middles[at] for at in run), _time(spans[run[-1]][1])]
                ends = [figures[at] for at in (run[0], *run, run[-1])]
                x += [*times, *reversed(times), None]
                y += [*(_rounded(f["high"]) for f in ends), *(_rounded(f["low"]) for f in reversed(ends)), None]
        return trace(x, y, mode="lines", line={"width": 0}, fill="toself", fillcolor=colour)

    def _alert_periods(self, alerts: Iterable[AlertReport]) -> Iterator[Json]:
        """Those that overlap are one, or their shades would add up."""
        first, last = self.timeline.spans[0][0], self.timeline.spans[-1][1]
        merged: dict[str, list[list[int]]] = {"warning": [], "critical": []}
        for alert in (each for each in alerts if each["severity"] in merged):
            start, end = instant(alert["started"]), min(instant(alert["ended"]), last) if alert["ended"] else last
            periods = merged[alert["severity"]]
            if periods and start <= periods[-1][1]:
                periods[-1][1] = max(periods[-1][1], end)
            elif start < last and end > first:
                periods.append([max(start, first), end])
        for severity, periods in merged.items():
            yield from (_shade(start, end, f"--{severity}-shade") for start, end in periods)


def _sound(figures: list[Figure]) -> list[Figure]:
    """Without the thin steps."""
    least = THIN_SHARE * median([each["n"] for each in figures if each["value"] is not None] or [0])
    return [
        each if each["n"] >= min(least, THIN_CASES) or each["value"] is None else UNDEFINED_FIGURE for each in figures
    ]


def _shade(start: int, end: int, colour: str) -> Json:
    place = {"x0": _time(start), "x1": _time(end), "yref": "paper", "y0": 0, "y1": 1}
    return {"type": "rect", **place, "fillcolor": colour, "line": {"width": 0}, "layer": "below"}


def _time(at: int) -> str:
    """Plotly draws a time with no zone as it is written, whatever the browser's zone."""
    return iso(at).removesuffix("Z")


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.7g}")
