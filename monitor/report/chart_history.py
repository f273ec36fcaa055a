"""Chooses what the page's charts show of a model's history: the period, the steps, the metrics and the segments.

history.py reads the steps. All times are event times.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from monitor.core.times import DAY, HOUR, MINUTE, SECOND, ceil, floor
from monitor.engine.engine import Engine
from monitor.report.comparisons import featured_metrics
from monitor.report.history import HistoryCursor, Segment, Span, Timeline, resolution_at
from monitor.report.schema import AlertReport
from monitor.tasks.operating_points import FAMILIES as POINT_FAMILIES
from monitor.windows.view import ModelView

MAX_CHART_METRICS = 8
MAX_CHART_SEGMENTS = 2
MIN_CHART_STEPS, MAX_CHART_STEPS = 30, 120
PREDICTIONS_PER_STEP = 300
"""The predictions that a chart's step should hold, so that it shows more than noise.

A model with fewer predictions gets longer steps: 15,000 predictions get about 50 steps.
"""
RECENT_WINDOWS = 5
"""A chart of recent history starts this many lengths of the longest window before the end of mature time."""
EARLY_OUTLIER_SHARE = 0.001
"""A chart skips its start if over half of its steps go by before this share of its predictions has come."""
_CHART_STEPS = [
    *(count * unit for unit in (SECOND, MINUTE) for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR for count in (1, 2, 3, 6, 12)),
    *(count * DAY for count in (1, 2, 7, 14, 28)),
]


class ChartCursor(HistoryCursor):
    """Reads what the page draws for one model: its featured metrics, and the metrics and segments that alerts name.

    With `all_time` the timeline covers all that is kept, and otherwise recent history.
    """

    def __init__(self, engine: Engine, name: str, alerts: Sequence[AlertReport], all_time: bool) -> None:
        model = engine.models[name]
        view = model.view()
        newest_first = (alert for alert in reversed(alerts) if alert["model"] == name)
        firing_first = sorted(newest_first, key=lambda alert: bool(alert["ended"]))
        start = first_prediction = model.aggregator.activity.first
        if not all_time:
            start = max(start, view.end("mature") - RECENT_WINDOWS * view.timing.longest)
        spans, step = _chart_spans(view, start)
        metrics, segments = _chart_metrics(view, firing_first), _chart_segments(view, firing_first)
        super().__init__(Timeline(spans, step, first_prediction, view.mature_until, metrics, [None, *segments]))
        self._name = name

    def advance(self, engine: Engine) -> None:
        view = engine.models[self._name].view()
        self._read_for_a_turn(view)
        if self.is_done:
            self._skip_early_outliers(view)

    def _skip_early_outliers(self, view: ModelView) -> None:
        """Starts again at a later time, if a few predictions came long before the rest.

        One smoke test, two months before a launch, would otherwise squeeze all real traffic into a corner.
        """
        old = self.timeline
        tracks = [track for (_, segment), track in old.tracks.items() if segment is None]
        counts = [sum(track[at].predictions for track in tracks if at in track) for at in range(len(old.spans))]
        max_outliers = EARLY_OUTLIER_SHARE * sum(counts)
        first = next((at for at, count in enumerate(accumulate(counts)) if count > max_outliers), 0)
        if first > len(old.spans) / 2:
            spans, step = _chart_spans(view, old.spans[first][0])
            self.timeline = Timeline(spans, step, old.first_prediction, view.mature_until, old.metrics, old.segments)
            self._is_mature = []


def read_timeline(engine: Engine, name: str, alerts: Sequence[AlertReport]) -> Timeline:
    """Reads a model's whole history for the page in one call, for an engine that takes no more events."""
    cursor = ChartCursor(engine, name, alerts, all_time=True)
    while not cursor.is_done:
        cursor.advance(engine)
    return cursor.timeline


def _chart_spans(view: ModelView, start: int) -> tuple[list[Span], int]:
    """Divides the time from `start` to now into round steps of whole buckets. Returns the steps and their length."""
    start, end = max(start, view.buckets.kept_since), view.now
    if start >= end:
        return [], view.timing.bucket
    resolution = resolution_at(view, start)
    count = min(max(int(view.total().predictions.sum()) // PREDICTIONS_PER_STEP, MIN_CHART_STEPS), MAX_CHART_STEPS)
    min_step = max((end - start) // count, resolution)
    round_steps = (step for step in _CHART_STEPS if step >= min_step and not step % resolution)
    step = next(round_steps, ceil(min_step, resolution))
    return [*pairwise([floor(start, resolution), *range(floor(start, step) + step, end, step), end])], step


def _chart_metrics(view: ModelView, alerts: Iterable[AlertReport]) -> list[str]:
    """Chooses up to MAX_CHART_METRICS metrics, and returns them in drawing order, with the featured metrics first.

    The first featured metric has the highest priority, then the alerts' metrics, then the custom metrics and the
    operating points, which the user asked for, and then the other featured metrics.
    """
    featured = featured_metrics(view.settings)
    asked_for = [name for name in featured if name in view.settings.metrics]
    asked_for += [name for name in featured if name in view.metrics and view.metrics[name].family in POINT_FAMILIES]
    by_priority = dict.fromkeys([*featured[:1], *(alert["metric"] or "" for alert in alerts), *asked_for, *featured])
    chosen = [metric for metric in by_priority if metric in view.metrics][:MAX_CHART_METRICS]
    return [metric for metric in dict.fromkeys([*featured, *chosen]) if metric in chosen]


def _chart_segments(view: ModelView, alerts: Iterable[AlertReport]) -> list[Segment]:
    """Chooses the first MAX_CHART_SEGMENTS segments that the alerts are about, or name as suspects."""
    named: list[Segment] = []
    for alert in alerts:
        named += (alert["segment"] or {}).items()
        named += [(suspect["field"], suspect["value"]) for suspect in alert["suspects"]]
    configured = (segment for segment in dict.fromkeys(named) if segment[0] in view.settings.segments)
    return [segment for segment in configured if view.codebook.segments.code(*segment)][:MAX_CHART_SEGMENTS]
