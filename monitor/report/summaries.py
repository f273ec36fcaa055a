"""From a sample to a summary of each of its groups."""

import numpy as np

from monitor.config.model import MAX_CLASSES
from monitor.core.arrays import Floats
from monitor.report.details import details
from monitor.report.schema import ClassFigures, Figure, Mistake, Summary
from monitor.report.serialize import NOTHING, figures, plain, verdict, whole
from monitor.stats.confusion import Confusion
from monitor.stats.intervals import Estimate
from monitor.tasks import dummy_predictors
from monitor.tasks.metric import GroupedStats
from monitor.windows.view import ModelView

FEW_CLASSES = 20
MAX_CLASSES_IN_A_WINDOW = 100
"""Beyond these, a full matrix for every segment, or every window, would dwarf the rest of the report."""
PAIRS_LISTED = 20


class Summaries:
    """A group with no data has counts of zero and undefined metrics."""

    def __init__(self, view: ModelView, sample: GroupedStats, is_total: bool = False) -> None:
        self._view = view
        self._sample = sample
        self._classes = view.settings.classes
        self._most_classes = MAX_CLASSES if is_total else MAX_CLASSES_IN_A_WINDOW
        self._figures = {
            name: _figures(metric.estimate(sample), metric.error_bound(sample) if metric.error_bound else None)
            for name, metric in view.metrics.items()
        }
        self._has_classes = bool(view.settings.ml_task.class_metrics)
        self._counts = np.array([sample.predictions, sample.labelled], np.int64).T.tolist()

    def of(self, version: int, segment: int) -> Summary:
        """All traffic, segment 0, gets the details too."""
        at = self._sample.groups.get((version, segment))
        predictions, labelled = (0, 0) if at is None else self._counts[at]
        metrics = {name: NOTHING if at is None else found[at] for name, found in self._figures.items()}
        summary: Summary = {"predictions": predictions, "labelled": labelled, "metrics": metrics}
        matrix = self._sample.confusion
        if matrix and len(self._classes) <= (FEW_CLASSES if segment else self._most_classes):
            counts = matrix.matrix(-1 if at is None else at).tolist()
            summary["confusion"] = {"classes": list(self._classes), "counts": counts}
        if at is not None and matrix and self._has_classes:
            summary["most_confused"] = self._most_confused(matrix, at)
        if at is not None and labelled and not segment:
            summary.update(details(self._sample, at, self._view.settings))  # type: ignore[typeddict-item]
            self._add_trivial(summary, at)
            if matrix and self._has_classes:
                summary["by_class"] = self._by_class(matrix, at)
        return summary

    def _most_confused(self, matrix: Confusion, at: int) -> list[Mistake]:
        pairs, classes = matrix.most_confused(at, PAIRS_LISTED), self._classes
        return [{"actual": classes[actual], "predicted": classes[served], "count": n} for actual, served, n in pairs]

    def _add_trivial(self, summary: Summary, at: int) -> None:
        candidates = self._sample.dummy_predictors(at)
        summary["trivial"] = {
            each.name: dict(zip(each.metrics, plain(np.array([*each.metrics.values()], float)), strict=True))
            for each in candidates
        }
        for name, figure in summary["metrics"].items():
            metric = self._view.metrics[name]
            if figure["value"] is not None and (best := dummy_predictors.to_beat(metric, candidates)):
                mark = float(best.metrics[name])
                found = verdict(metric, figure, mark)
                figure["trivial"] = {
                    "name": best.name,
                    "description": best.description,
                    "value": mark,
                    "verdict": found,
                }

    def _by_class(self, matrix: Confusion, at: int) -> dict[str, ClassFigures]:
        by_metric = {name: _figures(*found) for name, found in self._sample.class_estimates(at).items()}
        own = matrix.for_group(at)
        columns = self._classes, whole(own.actual[0]), whole(own.predicted[0]), *by_metric.values()
        return {
            name: {"actual": actual, "predicted": served, "metrics": dict(zip(by_metric, found, strict=True))}
            for name, actual, served, *found in zip(*columns, strict=True)
            if actual or served
        }


def _figures(estimate: Estimate, error_bound: Floats | None) -> list[Figure]:
    if error_bound is None:
        return figures(estimate)
    return [
        {**figure, "error_bound": bound} for figure, bound in zip(figures(estimate), plain(error_bound), strict=True)
    ]
