"""A model's traffic and chief metrics by the time of the prediction: what the page draws as its history."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from time import perf_counter

from monitor.config.model import ModelSettings
from monitor.engine.engine import Engine
from monitor.engine.model import Model
from monitor.metrics.catalogue import leading_metrics
from monitor.report.figures import NOTHING, figures, whole
from monitor.report.history import by_step
from monitor.report.schema import AlertReport, Figure
from monitor.times import DAY, HOUR, MINUTE, SECOND, ceil, floor
from monitor.windows.view import View

MOST_METRICS = 8
MOST_SEGMENTS = 2
FEWEST_STEPS, MOST_STEPS = 30, 120
PREDICTIONS_IN_A_STEP = 300
"""Where there are too few for that, steps are longer, so that a line shows more than noise."""
RECENT_WINDOWS = 5
"""Recent history starts this many of the longest windows before labels are complete."""
STRAY_SHARE = 0.001
SLICE_SECONDS = 0.02
_ROUND_STEPS = [
    *(count * unit for unit in (SECOND, MINUTE) for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR for count in (1, 2, 3, 6, 12)),
    *(count * DAY for count in (1, 2, 7, 14, 28)),
]

Segment = tuple[str, str]
"""A field and its value."""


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
    main = [settings.main_metric] if settings.main_metric else leading_metrics(settings.task, settings.k)[:1]
    return list(dict.fromkeys([*main, *settings.watched, *(limit.metric for limit in settings.alerts)]))


class Reading:
    """Reads a timeline in short slices, between which the model may take events."""

    def __init__(self, name: str, model: Model, alerts: Sequence[AlertReport], everything: bool) -> None:
        view = model.view()
        mine = sorted((alert for alert in reversed(alerts) if alert["model"] == name), key=lambda a: bool(a["ended"]))
        chief = chief_metrics(view.settings)
        wanted = dict.fromkeys([*chief[:1], *(alert["metric"] or "" for alert in mine), *chief])
        chosen = [metric for metric in wanted if metric in view.metrics][:MOST_METRICS]
        self._metrics = [metric for metric in dict.fromkeys([*chief, *chosen]) if metric in chosen]
        self._segments = _named_segments(view, mine)
        self._first = model.traffic.first
        self._at_once = 1
        reach = view.end("mature") - RECENT_WINDOWS * view.timing.longest
        self._begin(view, self._first if everything else max(self._first, reach))

    @property
    def is_done(self) -> bool:
        return self._read >= len(self.timeline.spans)

    def advance(self, model: Model) -> None:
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

    def _begin(self, view: View, start: int) -> None:
        start, end = max(start, view.buckets.kept_since), view.now
        edges, step = _edges(view, start, end) if start < end else ([], view.timing.bucket)
        segments = list(self._segments)
        self.timeline = Timeline([*pairwise(edges)], step, self._first, view.mature_until, self._metrics, segments)
        self._read = 0

    def _pass_strays(self, view: View) -> None:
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
    reading = Reading(name, engine.models[name], alerts, everything=True)
    while not reading.is_done:
        reading.advance(engine.models[name])
    return reading.timeline


def _edges(view: View, start: int, end: int) -> tuple[list[int], int]:
    """Each is the edge of a bucket that is still kept. The first and the last step may be shorter than the others."""
    width = view.buckets.width_at(start) or view.timing.bucket
    count = min(max(int(view.total().predictions.sum()) // PREDICTIONS_IN_A_STEP, FEWEST_STEPS), MOST_STEPS)
    least = max((end - start) // count, width)
    step = next((step for step in _ROUND_STEPS if step >= least and not step % width), ceil(least, width))
    return [floor(start, width), *range(floor(start, step) + step, end, step), end], step


def _named_segments(view: View, alerts: Iterable[AlertReport]) -> dict[Segment, int]:
    """Those that alerts are about, or suspect, with their codes."""
    named: dict[Segment, int] = {}
    for alert in alerts:
        suspects = ((each["field"], each["value"]) for each in alert["suspects"])
        for segment in (*(alert["segment"] or {}).items(), *suspects):
            if segment[0] in view.settings.segments and (code := view.codebook.segments.code(*segment)):
                named.setdefault(segment, code)
    return dict([*named.items()][:MOST_SEGMENTS])
