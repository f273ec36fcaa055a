"""A metric by the time of the prediction, as late labels have revised it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from monitor.config.spelling import canonical_segment_value
from monitor.engine.engine import Engine
from monitor.errors import UserError
from monitor.metrics.cells import SEGMENT_SHIFT, Cells, merge
from monitor.metrics.sample import Sample
from monitor.report.figures import NOTHING, figures, whole
from monitor.report.schema import Point
from monitor.times import DAWN, DAY, HOUR, MINUTE, ceil, floor, format_duration, iso
from monitor.windows.view import View

MOST_POINTS = 2000
USUAL_POINTS = 200
_ROUND_STEPS = (MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 6 * HOUR, DAY)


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
    starts = range(start, end if versions and view.clock != DAWN and first < end else start, step)
    if len(starts) > MOST_POINTS:
        raise UserError(
            f"Steps of {format_duration(step)} make {len(starts):,} points, and the most is {MOST_POINTS:,}. "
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


def by_step(view: View, steps: Iterable[Cells], segment: int) -> Sample:
    """One segment's cells. The step's position takes the segment's place, so that one pass computes them all."""
    own = (cells.where(cells.keys >> SEGMENT_SHIFT == segment) for cells in steps)
    return view.sample(merge([Cells(c.keys + (at - segment << SEGMENT_SHIFT), c.sums) for at, c in enumerate(own)]))


def _view_and_segment(engine: Engine, query: Query) -> tuple[View, int]:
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
