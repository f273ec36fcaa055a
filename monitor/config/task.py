"""Builds a model's `Task` from its settings, and lists the metrics that other settings may name.

The argument `settings` maps a model's keys to their values. While a model is being validated, it holds only the keys
that have passed so far.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

from monitor.aggregates.bins import UNBOUNDED, Scale
from monitor.config.custom_metrics import custom_metrics
from monitor.config.outputs import NO_POINTS
from monitor.tasks.base import Task
from monitor.tasks.catalogue import task_class
from monitor.tasks.fairness import BinaryWithFairness
from monitor.tasks.metric import Metric
from monitor.tasks.quantiles import level_of

_METRIC_KEYS = {"task", "k", "operating_points", "quantiles", "values", "fairness", "metrics"}
"""The keys that decide which metrics a model has."""


def task_of(settings: Mapping[str, Any]) -> Task:
    points = settings.get("operating_points", NO_POINTS)
    return _shared(
        _task_class(settings)(
            classes=settings.get("classes", ()),
            cutoffs=settings.get("k", ()),
            false_positive_rates=points.fpr,
            top_shares=points.top,
            scale=scale_of(settings.get("scores", "probability")),
            levels=tuple(filter(None, map(level_of, settings.get("quantiles", ())))),
            value_names=tuple(settings.get("values", ())),
            custom=custom_metrics(settings),
        )
    )


def _task_class(settings: Mapping[str, Any]) -> type[Task]:
    has_ratios = settings.get("fairness") and settings.get("task") == "binary"
    return BinaryWithFairness if has_ratios else task_class(settings.get("task"))


@cache
def _shared(task: Task) -> Task:
    """Returns one object for all equal tasks, so that they share their cached properties."""
    return task


def scale_of(scores: str | tuple[float, float]) -> Scale:
    if isinstance(scores, str):
        return Scale() if scores == "probability" else UNBOUNDED
    return Scale(*scores, is_probability=False)


def metrics_are_known(settings: Mapping[str, Any]) -> bool:
    """Says whether every key that adds metrics is valid. If one is not, a rule about a metric's name is skipped."""
    return settings.keys() >= _METRIC_KEYS and all(each.definition for each in settings["metrics"].values())


def defined_metrics(settings: Mapping[str, Any]) -> list[Metric]:
    return task_of(settings).defined_metrics


def metric_names(settings: Mapping[str, Any]) -> list[str]:
    return [metric.name for metric in defined_metrics(settings)]


def directed_metrics(settings: Mapping[str, Any]) -> list[str]:
    """Returns the metrics and values for which higher or lower is better, and which can therefore get worse."""
    return [*(metric.name for metric in defined_metrics(settings) if metric.better), *settings["values"]]
