"""Reads the history of a model's metrics from its buckets, for `GET /v1/history`, Grafana and the page's charts.

A history is divided into *steps* of time, each a point on a chart: a day in steps of an hour has 24. A prediction
belongs to the step of its own timestamp, so a late label revises the step of its prediction. All times are event times
in microseconds, and a step includes its start and excludes its end.

Only the daemon's writer may read the buckets. A `HistoryCursor` therefore reads a few steps in each *turn*, and the
model takes events between turns. Its subclasses only choose what to read: `QueryCursor` follows a user's query,
`GridCursor` the times of a Prometheus query, and `ChartCursor` (chart_history.py) the page's charts.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import Cells, collect, merge
from monitor.aggregates.units import UNIT_SUMS
from monitor.config.spelling import canonical_segment_value
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, MIN_TIME, MINUTE, ceil, floor, format_duration, iso
from monitor.engine.engine import Engine
from monitor.report.schema import Figure, Point
from monitor.report.serialize import UNDEFINED_FIGURE, figures, json_ints
from monitor.tasks.metric import GroupedStats
from monitor.windows.view import ModelView

MAX_POINTS = 2000
DEFAULT_POINTS = 200
"""A query without a step gets the shortest round step that gives at most about this many points."""
STEP_BATCH_SIZE = 50
"""The steps of a query that the writer reads in one turn."""
_QUERY_STEPS = (MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 6 * HOUR, DAY)

TURN_SECONDS = 0.02
"""How long one turn should keep the writer busy."""
MAX_TURN_STEPS = 128
"""Empty steps are quick to read, and must not make the first turn that finds data a long one."""
Segment = tuple[str, str]
"""A field and its value, such as ("country", "BR")."""
Span = tuple[int, int]
"""The start and the end of a step."""


@dataclass(frozen=True)
class Step:
    """What one version measured in one step."""

    predictions: int
    labelled: int
    metrics: dict[str, Figure]


@dataclass(frozen=True)
class Timeline:
    """Some metrics of one model, step by step. A cursor fills in `tracks`."""

    spans: list[Span]
    step: int  # the length of a step, although the first and the last may be shorter
    first_prediction: int  # the time of the model's first prediction, which may be before the first step
    mature_until: int | None  # as it was when the reading began
    metrics: list[str]
    segments: list[Segment | None]  # None is all traffic
    tracks: dict[tuple[str, Segment | None], dict[int, Step]] = field(default_factory=dict)
    """The steps by version and segment, and then by their index in `spans`. A step with no data is absent."""

    def figures(self, version: str, metric: str, segment: Segment | None = None) -> list[Figure]:
        """Returns a figure for every step. The figure of a step with no data is undefined."""
        track = self.tracks.get((version, segment), {})
        return [track[at].metrics[metric] if at in track else UNDEFINED_FIGURE for at in range(len(self.spans))]


class HistoryCursor:
    """Fills in a timeline. Call a subclass's `advance` until `is_done`."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._is_mature: list[bool] = []  # for each step that has been read, whether it was mature at that moment
        self._batch_size = 1

    @property
    def is_done(self) -> bool:
        return len(self._is_mature) >= len(self.timeline.spans)

    def _read_for_a_turn(self, view: ModelView) -> None:
        """Reads the next steps. Their number doubles after a quick turn, and halves after a slow one."""
        began = perf_counter()
        self._read_steps(view, self._batch_size)
        was_quick = perf_counter() - began < TURN_SECONDS
        self._batch_size = min(self._batch_size * 2, MAX_TURN_STEPS) if was_quick else max(self._batch_size // 2, 1)

    def _read_steps(self, view: ModelView, count: int) -> None:
        """Reads the next `count` steps into the timeline."""
        timeline, offset = self.timeline, len(self._is_mature)
        spans = timeline.spans[offset : offset + count]
        cells = [view.task.adjusted(view.between(start, end, segments=any(timeline.segments))) for start, end in spans]
        for segment in timeline.segments:
            code = view.codebook.segments.code(*segment) if segment else 0
            if code is None:
                continue
            stats = _stats_by_step(view, cells, code)
            columns = {name: figures(view.estimate(stats, view.metrics[name])) for name in timeline.metrics}
            predictions, labelled = json_ints(stats.predictions), json_ints(stats.labelled)
            for (version, step_number), group in stats.groups.items():
                track = timeline.tracks.setdefault((view.codebook.versions[version].text, segment), {})
                metrics = {name: column[group] for name, column in columns.items()}
                track[offset + step_number - 1] = Step(predictions[group], labelled[group], metrics)
        self._is_mature += [view.mature_until is not None and end <= view.mature_until for _, end in spans]


def _stats_by_step(view: ModelView, steps: Iterable[Cells], segment: int) -> GroupedStats:
    """Groups one segment's cells by version and step, so that one pass computes a metric for all the steps.

    The step's number, from 1, replaces the segment code in the cells' keys. A segment takes its version's sums by unit.
    """
    rekeyed = []
    for step_number, cells in enumerate(steps, 1):
        chosen = cells.segments == segment
        if segment:
            chosen |= cells.holds(UNIT_SUMS) & np.isin(cells.versions, cells.versions[chosen])
        cells = cells.where(chosen)
        step_keys = keys.with_segment(cells.keys, step_number)
        rekeyed.append(collect(step_keys, cells.sums) if segment else Cells(step_keys, cells.sums))
    return view.task.stats_by_group(merge(rekeyed))


def resolution_at(view: ModelView, time: int) -> int:
    """Returns the length of the buckets that hold `time`. Older buckets are longer."""
    return view.buckets.resolution_at(max(time, view.buckets.kept_since)) or view.timing.bucket


@dataclass(frozen=True)
class Query:
    """The parameters of `GET /v1/history`. By default it covers the longest window, for every version."""

    model: str
    metric: str
    start: int | None = None
    end: int | None = None
    step: int | None = None
    version: str | None = None
    segment: str | None = None  # written as field=value


class QueryCursor(HistoryCursor):
    """Answers a query. Raises UserError if the query names something that is not stored, or asks for too much."""

    def __init__(self, engine: Engine, query: Query) -> None:
        view, segment = _resolve(engine, query)
        if segment is None and view.metrics[query.metric].compares_groups:
            raise UserError(f"segment: {query.metric} is a metric of a group, so give one as field=value.")
        versions = sorted(view.codebook.versions[code].text for code in view.total().versions.tolist())
        if query.version is not None and query.version not in versions:
            raise UserError(f"version: {query.model} has no version {query.version!r}; it has {_listed(versions)}.")
        spans, step = _query_spans(view, query, has_data=bool(versions) and view.clock != MIN_TIME)
        first_prediction = engine.models[query.model].aggregator.activity.first
        super().__init__(Timeline(spans, step, first_prediction, view.mature_until, [query.metric], [segment]))
        self._query = query
        self._versions = [query.version] if query.version else versions

    def advance(self, engine: Engine) -> None:
        """Reads the next steps. Raises UserError if a reload has meanwhile removed what the query names."""
        view, _ = _resolve(engine, self._query)
        self._read_steps(view, STEP_BATCH_SIZE)

    def points(self) -> dict[str, list[Point]]:
        """Returns the answer by version, once the cursor is done. A step with no data is a point with no value."""
        timeline, metric = self.timeline, self._query.metric
        (segment,) = timeline.segments
        empty = Step(0, 0, {metric: UNDEFINED_FIGURE})
        points: dict[str, list[Point]] = {version: [] for version in self._versions}
        for version in self._versions:
            track = timeline.tracks.get((version, segment), {})
            for step_index, (start, end) in enumerate(timeline.spans):
                step = track.get(step_index, empty)
                points[version].append(
                    {
                        "start": iso(start),
                        "end": iso(end),
                        "mature": self._is_mature[step_index],
                        "predictions": step.predictions,
                        "labelled": step.labelled,
                        **step.metrics[metric],
                    }
                )
        return points


def _resolve(engine: Engine, query: Query) -> tuple[ModelView, Segment | None]:
    """Looks up the query's model and segment. Raises UserError if the model, metric or segment does not exist."""
    if query.model not in engine.models:
        problem = f"{query.model!r} is not configured" if query.model else "missing"
        raise UserError(f"model: {problem}; the models are {_listed([*engine.models])}.")
    view = engine.models[query.model].view()
    if query.metric not in view.metrics:
        problem = f"{query.model} has no metric {query.metric!r}; it" if query.metric else f"missing; {query.model}"
        raise UserError(f"metric: {problem} has {_listed([*view.metrics])}.")
    if query.segment is None:
        return view, None
    field, equals, value = query.segment.partition("=")
    if not equals or field not in view.settings.segments:
        raise UserError(f"segment: write field=value; the fields are {_listed([*view.settings.segments])}.")
    segment = field, canonical_segment_value(field, value)
    if view.codebook.segments.code(*segment) is None:
        raise UserError(f"segment: no prediction of {query.model} has had the {field} {value!r}.")
    return view, segment


def _query_spans(view: ModelView, query: Query, has_data: bool, max_points: int = MAX_POINTS) -> tuple[list[Span], int]:
    """Divides the query's period into steps, and returns the steps and their length.

    The length is rounded up to whole buckets, at the resolution that is stored for the period's start: 61 s becomes 2
    minutes with buckets of a minute. Time that is no longer kept is left out.
    """
    if query.start is not None and query.end is not None and query.start >= query.end:
        raise UserError("`from` must be before `to`.")
    end = view.now if query.end is None else query.end
    start = end - view.timing.longest if query.start is None else query.start
    kept_since, resolution = view.buckets.kept_since, resolution_at(view, start)
    min_step = (end - max(start, kept_since)) // DEFAULT_POINTS
    default_step = next((step for step in (resolution, *_QUERY_STEPS) if step >= min_step), ceil(min_step, DAY))
    step = ceil(query.step or default_step, resolution)
    start = floor(start, step if query.start is None else resolution)
    start += floor(max(kept_since - start, 0), step)
    # Rounding may have moved the start into time that is dropped, or that has longer buckets.
    first_edge = floor(max(start, kept_since), resolution_at(view, start))
    if not has_data or first_edge >= end:
        return [], step
    starts = range(start, end, step)
    if len(starts) > max_points:
        raise UserError(
            f"Steps of {format_duration(step)} make {len(starts):,} points, and the maximum is {max_points:,}. Ask "
            "for a longer `step` or a shorter time."
        )
    last_edge = ceil(end, resolution)
    return [(first_edge if edge == start else edge, min(edge + step, last_edge)) for edge in starts], step


def _listed(names: list[str]) -> str:
    return ", ".join(names) or "none"


class GridCursor(HistoryCursor):
    """Reads the step that holds each time of a grid. The steps are those of a query from the grid's start.

    Where the buckets are longer than the grid's step, several times share a step. Raises UserError if a reload has
    removed the model or a metric.
    """

    def __init__(
        self, model: str, metrics: list[str], segments: list[Segment | None], grid: range, engine: Engine
    ) -> None:
        self._model, self._metrics = model, metrics
        view = self._view(engine)
        future = floor(view.clock, view.timing.bucket) + view.timing.bucket
        grid = range(grid.start, min(grid.stop, future), grid.step)
        spans: list[Span] = []
        step = grid.step
        if grid:
            query = Query(model, metrics[0], grid.start, grid[-1] + step, step)
            # Rounding the two ends can add a step, which holds no time of the grid.
            spans, step = _query_spans(view, query, has_data=True, max_points=len(grid) + 2)
            spans = [span for span in spans if span[0] <= grid[-1]]
        first_prediction = engine.models[model].aggregator.activity.first
        super().__init__(Timeline(spans, step, first_prediction, view.mature_until, metrics, segments))
        starts = [start for start, _ in spans]
        self._step_at = {time: bisect_right(starts, time) - 1 for time in grid}

    def advance(self, engine: Engine) -> None:
        self._read_for_a_turn(self._view(engine))

    def steps_on_grid(self, version: str, segment: Segment | None) -> Iterator[tuple[int, Step, bool]]:
        """Yields each time of the grid whose step has data, with that step and whether it is mature."""
        track = self.timeline.tracks.get((version, segment), {})
        return ((time, track[at], self._is_mature[at]) for time, at in self._step_at.items() if at in track)

    def _view(self, engine: Engine) -> ModelView:
        view, _ = _resolve(engine, Query(self._model, self._metrics[0]))
        if removed := [metric for metric in self._metrics if metric not in view.metrics]:
            raise UserError(f"metric: {self._model} no longer has {_listed(removed)}.")
        return view
