"""Says how a model's metrics are corrected for who gets a label, and which metrics cannot be known at all.

selection.py chooses the correction. The checks, the experiments and the report ask here what follows from that choice.
"""

from monitor.aggregates.keys import ALL_VERSIONS
from monitor.core.times import floor
from monitor.tasks.base import Task
from monitor.tasks.selection import SelectionAdjustment
from monitor.windows.view import ModelView


def is_unknowable(view: ModelView, metric: str, version: int, segment: int) -> bool:
    """Says whether a metric lacks labels that it needs in every mature window. Version 0 stands for all versions."""
    if not _is_corrected(view.task) or metric in view.settings.values or not view.metrics[metric].needs_labels:
        return False
    has_gap = False
    for length in view.timing.judged_windows.values():
        end = view.end("mature")
        if length not in view.timing.windows.values():
            end = floor(end, view.timing.day)
        stats = view.stats_by_group(view.shared_between(end - length, end, segments=segment > 0))
        own = ((stats.versions == version) | (version == ALL_VERSIONS)) & (stats.segments == segment)
        if own.any():
            if not (stats.caveats and stats.caveats.against(view.metrics[metric].needs)[own].all()):
                return False
            has_gap = True
    return has_gap


def is_weighted_by_score(view: ModelView) -> bool:
    return any(isinstance(step, SelectionAdjustment) and step.by_score for step in view.task.adjustments)


def incomparable_metrics(view: ModelView) -> set[str]:
    """Returns the metrics that the labelled rows misstate unless they are weighted, or that cannot be known at all."""
    if not _is_corrected(view.task) or not (caveats := view.mature_total().stats.caveats):
        return set()
    return {
        metric.name
        for metric in view.task.metrics
        if metric.needs_labels and caveats.against(metric.needs._replace(unweighted=True)).any()
    }


def _is_corrected(task: Task) -> bool:
    return any(isinstance(step, SelectionAdjustment) for step in task.adjustments)
