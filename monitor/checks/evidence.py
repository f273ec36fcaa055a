"""Says what a drop's alert shows: since when, how far the metric has moved, and where the loss is.

A check calls `drop_evidence` when an alert fires, and again whenever `is_due` while it lasts. The evidence is about the
time since the drop's onset, however long the window that fired. It needs no baseline model, only the usual value and
some normal cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt

from monitor.aggregates.cells import Cells
from monitor.checks.changepoints import Course, MetricSeries, Reading, find_onset, follow_drop
from monitor.checks.findings import AlertKey, Change, Evidence, FiringAlert, evidence_phrase, key_codes
from monitor.checks.suspects import Suspects, advice, dropped_segments, find_suspects
from monitor.core.times import iso
from monitor.tasks.base import LabelEstimator
from monitor.tasks.metric import Metric
from monitor.windows.view import ModelView, Window

REFRESHES_PER_DAY = 8
MUCH_WORSE_Z = 3
"""The standard errors by which a drop must exceed twice its announced size to be announced again."""
DIFFERENT_Z = 2
"""The summary also gives the latest value if that is this many standard errors from the value since the onset."""
DEEPER = 1.5
"""If a drop is now this many times its size since the onset, the suspects of the latest cases come first."""
NARROWED_SHARE, NARROWED_Z = 0.8, 3
"""A summary says that the intervals have narrowed if their width is clearly below this share of the usual."""


@dataclass(frozen=True)
class DropEvidence:
    evidence: Evidence
    standard_error: float  # of `evidence.change.size`, in the same unit

    def is_much_worse(self, announced_size: float) -> bool:
        """Says whether the drop is clearly at least twice as large as when it was last announced."""
        return 0 < 2 * announced_size <= self.evidence.change.size - MUCH_WORSE_Z * self.standard_error


def is_due(view: ModelView, alert: FiringAlert, window_end: int) -> bool:
    """Says whether a firing alert needs new evidence, now that the data reaches `window_end`.

    Evidence is renewed every three hours, and sooner while a young alert's data doubles, which is when suspects emerge.
    """
    if alert.change is None:
        return True
    stride, last = max(view.timing.day // REFRESHES_PER_DAY, 1), alert.evidence_end
    return window_end > last and (
        window_end // stride > last // stride or window_end - last >= last - alert.change.onset
    )


def drop_evidence(
    view: ModelView,
    key: AlertKey,
    metric: Metric,
    window: Window,
    usual: float,
    reference: Cells,
    onset: int | None,
    drops: Sequence[AlertKey] = (),
    estimator: LabelEstimator | None = None,
) -> DropEvidence | None:
    """Describes a drop up to the window's end. Returns None if too few cases have come since the onset.

    A window in which the metric could be judged always has enough cases for a new alert.

    Args:
        view: The model.
        key: The alert's key, which names the version and the segment.
        metric: The metric that dropped.
        window: The window that fired. Only its end matters once there is an `onset`.
        usual: The metric's expected value.
        reference: Normal cells, with their segments, that the suspects are found against.
        onset: The alert's onset so far. It is estimated if this is None, and otherwise kept.
        drops: The keys of the drops that fire. Their segments are the suspects where no field stands out.
        estimator: Given for a metric that is estimated without labels. It has no suspects.
    """
    series = MetricSeries(view, metric, *key_codes(view, key), usual, estimator)
    if onset is None:
        onset = find_onset(series, window.start, window.end)
    if not (course := follow_drop(series, onset, window.end)):
        return None
    change, figures = Change(onset, usual, course.now.value, course.now.size), _figures(series, course)
    if estimator:
        summary = (
            f"Estimated {key.metric} {figures} The estimate uses only the scores, and labels have not confirmed it yet."
        )
        evidence = Evidence(summary, (), change)
    else:
        found = _suspects(view, key, course, reference)
        suspects = found.ranked or dropped_segments(key, drops)
        narrowing = _narrowing(series, course.drop, reference)
        hints = [narrowing, advice(suspects) if suspects or not narrowing else ""]
        summary = " ".join([f"{key.metric}{key.segment_phrase} {figures}", *filter(None, hints)])
        evidence = Evidence(summary, suspects, change, found.causes)
    return DropEvidence(evidence, sqrt(course.now.variance))


def _figures(series: MetricSeries, course: Course) -> str:
    """Returns the words that follow the metric's name, such as "fell from 0.9 to 0.8, on 1,200 cases from ..."."""
    drop, now = course
    verb = "rose" if drop.value > series.usual else "fell"
    cases = evidence_phrase(series.view, series.version, drop.cases, drop.start, drop.end)
    text = f"{verb} from {series.usual:.4g} to {drop.value:.4g}, {cases}"
    if not abs(now.value - drop.value) <= DIFFERENT_Z * sqrt(now.variance):
        text += f" It is now {now.value:.4g}, on {now.cases:,.0f} cases since {iso(now.start)}."
    return text if series.metric.nominal is None else f"{text} Its nominal level is {series.metric.nominal:g}."


def _narrowing(coverage: MetricSeries, drop: Reading, reference: Cells) -> str:
    """Returns a sentence if a forecast's intervals narrowed while their coverage dropped, and otherwise ""."""
    metrics = coverage.view.metrics.values()
    if not (width := next((each for each in metrics if each.traded_for == coverage.metric.name), None)):
        return ""
    series = replace(coverage, metric=width)
    usual, now = series.read_cells(reference), next(iter(series.read([(drop.start, drop.end)])), None)
    if not (usual and now) or now.value + NARROWED_Z * sqrt(now.variance) >= NARROWED_SHARE * usual.value:
        return ""
    return f"The intervals have narrowed: {width.name} fell from {usual.value:.4g} to {now.value:.4g}."


def _suspects(view: ModelView, key: AlertKey, course: Course, reference: Cells) -> Suspects:
    def during(start: int, end: int) -> Suspects:
        return find_suspects(view, key, start, view.shared_between(start, end, segments=True), reference)

    drop, now = course
    found = during(drop.start, drop.end)
    # A second fall may have a cause of its own, which the days since the first would hide.
    return during(now.start, now.end).followed_by(found) if now.size > DEEPER * drop.size > 0 else found
