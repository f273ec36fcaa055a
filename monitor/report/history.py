"""A model's traffic and chief metrics by the time of the prediction: what the page draws as its history.

A metric by the time of the prediction, as late labels have revised it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from time import perf_counter

from monitor.aggregates import keys as key
from monitor.aggregates.cells import Cells, merge
from monitor.config.model import ModelSettings
from monitor.config.spelling import canonical_segment_value
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, MIN_TIME, MINUTE, SECOND, ceil, floor, format_duration, iso
from monitor.engine.engine import Engine
from monitor.engine.pipeline import ModelPipeline
from monitor.report.schema import AlertReport, Figure, Point
from monitor.report.serialize import NOTHING, figures, whole
from monitor.tasks.metric import GroupedStats
from monitor.windows.view import ModelView

MAX_POINTS = 2000
USUAL_POINTS = 200
_ROUND_STEPS = (MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 6 * HOUR, DAY)

MAX_METRICS = 8
MAX_SEGMENTS = 2
MIN_STEPS, MAX_STEPS = 30, 120
PREDICTIONS_IN_A_STEP = 300
"""Where there are too few for that, steps are longer, so that a line shows more than noise."""
RECENT_WINDOWS = 5
"""Recent history starts this many of the longest windows before labels are complete."""
STRAY_SHARE = 0.001
SLICE_SECONDS = 0.02
_TIMELINE_STEPS = [
    *(count * unit for unit in (SECOND, MINUTE) for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR for count in (1, 2, 3, 6, 12)),
    *(count * DAY for count in (1, 2, 7, 14, 28)),
]

Segment = tuple[str, str]
"""A field and its value."""


@dataclass(frozen=True)
class Query:
    model: str
    metric: str
    start: int | None = None
    end: int | None = None
    step: int | None = None
    version: str | None = None
    segment: str | None = None  # field=value


@dataclass(frozen=True)
class Plan:
    """What a query comes to. The step is a whole number of the buckets that are still kept at its start."""

    starts: range
    start: int  # where the first step really begins: at the edge of a bucket that is still kept
    end: int
    versions: list[str]
    mature_until: int | None


def plan(engine: Engine, query: Query) -> Plan:
    """Raises UserError for a query that names nothing stored, or asks for too much."""
    view, _ = _view_and_segment(engine, query)
    versions = sorted(view.codebook.versions[code].text for code in view.total().versions.tolist())
    if query.version is not None and query.version not in versions:
        raise UserError(f"version: {query.model} has no version {query.version!r}; it has {_listed(versions)}.")
    if query.start is not None and query.end is not None and query.start >= query.end:
        raise UserError("`from` must be before `to`.")
    end = view.now if query.end is None else query.end
    start = end - view.timing.longest if query.start is None else query.start
    kept_since = view.buckets.kept_since

    def width_at(instant: int) -> int:
        return view.buckets.width_at(max(instant, kept_since)) or view.timing.bucket

    width, least = width_at(start), (end - max(start, kept_since)) // USUAL_POINTS
    usual = next((step for step in (width, *_ROUND_STEPS) if step >= least), ceil(least, DAY))
    step = ceil(query.step or usual, width)
    start = floor(start, step if query.start is None else width)
    start += floor(max(kept_since - start, 0), step)
    first = floor(max(start, kept_since), width_at(start))
    starts = range(start, end if versions and view.clock != MIN_TIME and first < end else start, step)
    if len(starts) > MAX_POINTS:
        raise UserError(
            f"Steps of {format_duration(step)} make {len(starts):,} points, and the most is {MAX_POINTS:,}. "
            "Ask for a longer `step` or a shorter time."
        )
    return Plan(starts, first, ceil(end, width), [query.version] if query.version else versions, view.mature_until)


def points(engine: Engine, query: Query, of: Plan, starts: range) -> dict[str, list[Point]]:
    """Some of the plan's steps, by version. A step with no data is a point with no value."""
    view, segment = _view_and_segment(engine, query)
    spans = [(of.start if start == of.starts.start else start, min(start + starts.step, of.end)) for start in starts]
    sample = by_step(view, (view.between(start, end, segments=bool(segment)) for start, end in spans), segment)
    values = figures(view.metrics[query.metric].estimate(sample))
    predictions, labelled = whole(sample.predictions), whole(sample.labelled)
    found: dict[str, list[Point]] = defaultdict(list)
    for version in of.versions:
        for at, (start, end) in enumerate(spans):
            group = sample.groups.get((view.codebook.versions.code("", version) or 0, at))
            found[version].append(
                {
                    "start": iso(start),
                    "end": iso(end),
                    "mature": view.mature_until is not None and end <= view.mature_until,
                    "predictions": 0 if group is None else predictions[group],
                    "labelled": 0 if group is None else labelled[group],
                    **(NOTHING if group is None else values[group]),
                }
            )
    return found


def by_step(view: ModelView, steps: Iterable[Cells], segment: int) -> GroupedStats:
    """One segment's cells. The step's position takes the segment's place, so that one pass computes them all."""
    own = (cells.where(cells.segments == segment) for cells in steps)
    return view.sample(merge([Cells(key.with_segment(c.keys, at), c.sums) for at, c in enumerate(own)]))


def _view_and_segment(engine: Engine, query: Query) -> tuple[ModelView, int]:
    if query.model not in engine.models:
        problem = f"{query.model!r} is not configured" if query.model else "missing"
        raise UserError(f"model: {problem}; the models are {_listed([*engine.models])}.")
    view = engine.models[query.model].view()
    if query.metric not in view.metrics:
        problem = f"{query.model} has no metric {query.metric!r}; it" if query.metric else f"missing; {query.model}"
        raise UserError(f"metric: {problem} has {_listed([*view.metrics])}.")
    if query.segment is None:
        return view, 0
    field, equals, value = query.segment.partition("=")
    if not equals or field not in view.settings.segments:
        raise UserError(f"segment: write field=value; the fields are {_listed([*view.settings.segments])}.")
    if (code := view.codebook.segments.code(field, canonical_segment_value(field, value))) is None:
        raise UserError(f"segment: no prediction of {query.model} has had the {field} {value!r}.")
    return view, code


def _listed(names: list[str]) -> str:
    return ", ".join(names) or "none"


@dataclass(frozen=True)
class Step:
    predictions: int
    labelled: int
    metrics: dict[str, Figure]


@dataclass(frozen=True)
class Timeline:
    spans: list[tuple[int, int]]
    step: int
    first_prediction: int
    mature_until: int | None
    metrics: list[str]
    segments: list[Segment]
    tracks: dict[tuple[str, Segment | None], dict[int, Step]] = field(default_factory=dict)
    """By version and segment, and then by the span's position. A span with no data is absent."""

    def figures(self, version: str, metric: str, segment: Segment | None = None) -> list[Figure]:
        track = self.tracks.get((version, segment), {})
        return [track[at].metrics[metric] if at in track else NOTHING for at in range(len(self.spans))]


def chief_metrics(settings: ModelSettings) -> list[str]:
    """The one that says most comes first."""
    main = [settings.main_metric] if settings.main_metric else settings.ml_task.leading_metrics[:1]
    return list(dict.fromkeys([*main, *settings.watched, *(limit.metric for limit in settings.alerts)]))


class HistoryCursor:
    """Reads a timeline in short slices, between which the model may take events."""

    def __init__(self, name: str, model: ModelPipeline, alerts: Sequence[AlertReport], everything: bool) -> None:
        view = model.view()
        mine = sorted((alert for alert in reversed(alerts) if alert["model"] == name), key=lambda a: bool(a["ended"]))
        chief = chief_metrics(view.settings)
        wanted = dict.fromkeys([*chief[:1], *(alert["metric"] or "" for alert in mine), *chief])
        chosen = [metric for metric in wanted if metric in view.metrics][:MAX_METRICS]
        self._metrics = [metric for metric in dict.fromkeys([*chief, *chosen]) if metric in chosen]
        self._segments = _named_segments(view, mine)
        self._first = model.aggregator.activity.first
        self._at_once = 1
        reach = view.end("mature") - RECENT_WINDOWS * view.timing.longest
        self._begin(view, self._first if everything else max(self._first, reach))

    @property
    def is_done(self) -> bool:
        return self._read >= len(self.timeline.spans)

    def advance(self, model: ModelPipeline) -> None:
        began, view = perf_counter(), model.view()
        spans = self.timeline.spans[self._read : self._read + self._at_once]
        cells = [view.between(start, end, segments=bool(self._segments)) for start, end in spans]
        for segment, code in [(None, 0), *self._segments.items()]:
            sample = by_step(view, cells, code)
            columns = {name: figures(view.metrics[name].estimate(sample)) for name in self._metrics}
            predictions, labelled = whole(sample.predictions), whole(sample.labelled)
            for (version, at), group in sample.groups.items():
                track = self.timeline.tracks.setdefault((view.codebook.versions[version].text, segment), {})
                metrics = {name: column[group] for name, column in columns.items()}
                track[self._read + at] = Step(predictions[group], labelled[group], metrics)
        self._read += len(spans)
        quick = perf_counter() - began < SLICE_SECONDS
        self._at_once = self._at_once * 2 if quick else max(self._at_once // 2, 1)
        if self.is_done:
            self._pass_strays(view)

    def _begin(self, view: ModelView, start: int) -> None:
        start, end = max(start, view.buckets.kept_since), view.now
        edges, step = _edges(view, start, end) if start < end else ([], view.timing.bucket)
        segments = list(self._segments)
        self.timeline = Timeline([*pairwise(edges)], step, self._first, view.mature_until, self._metrics, segments)
        self._read = 0

    def _pass_strays(self, view: ModelView) -> None:
        """A few predictions long before the rest, such as a smoke test, would squeeze all others into a corner."""
        spans = self.timeline.spans
        tracks = [track for (_, segment), track in self.timeline.tracks.items() if segment is None]
        counts = [sum(track[at].predictions for track in tracks if at in track) for at in range(len(spans))]
        few = STRAY_SHARE * sum(counts)
        first = next((at for at, count in enumerate(accumulate(counts)) if count > few), 0)
        if first > len(spans) / 2:
            self._begin(view, spans[first][0])


def read_timeline(engine: Engine, name: str, alerts: Sequence[AlertReport]) -> Timeline:
    """All that is kept, at one go."""
    reading = HistoryCursor(name, engine.models[name], alerts, everything=True)
    while not reading.is_done:
        reading.advance(engine.models[name])
    return reading.timeline


def _edges(view: ModelView, start: int, end: int) -> tuple[list[int], int]:
    """Each is the edge of a bucket that is still kept. The first and the last step may be shorter than the others."""
    width = view.buckets.width_at(start) or view.timing.bucket
    count = min(max(int(view.total().predictions.sum()) // PREDICTIONS_IN_A_STEP, MIN_STEPS), MAX_STEPS)
    least = max((end - start) // count, width)
    step = next((step for step in _TIMELINE_STEPS if step >= least and not step % width), ceil(least, width))
    return [floor(start, width), *range(floor(start, step) + step, end, step), end], step


def _named_segments(view: ModelView, alerts: Iterable[AlertReport]) -> dict[Segment, int]:
    """Those that alerts are about, or suspect, with their codes."""
    named: dict[Segment, int] = {}
    for alert in alerts:
        suspects = ((each["field"], each["value"]) for each in alert["suspects"])
        for segment in (*(alert["segment"] or {}).items(), *suspects):
            if segment[0] in view.settings.segments and (code := view.codebook.segments.code(*segment)):
                named.setdefault(segment, code)
    return dict([*named.items()][:MAX_SEGMENTS])
