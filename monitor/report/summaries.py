"""From a sample to a summary of each of its groups."""

import numpy as np

from monitor.config.model import MAX_CLASSES
from monitor.report.details import details
from monitor.report.schema import ClassFigures, Figure, Mistake, Summary
from monitor.report.serialize import NOTHING, figures, plain, verdict, whole
from monitor.stats import confusion
from monitor.tasks import dummy_predictors
from monitor.tasks.grouped import GroupedStats
from monitor.windows.view import ModelView

FEW_CLASSES = 20
MAX_CLASSES_IN_A_WINDOW = 100
"""Beyond these, a full matrix for every segment, or every window, would dwarf the rest of the report."""
PAIRS_LISTED = 20
_CLASS_RATES = {"precision": confusion.precision, "recall": confusion.recall, "f1": confusion.f1}
CLASS_METRICS = (*_CLASS_RATES, "auc")


class Summaries:
    """A group with no data has counts of zero and undefined metrics."""

    def __init__(self, view: ModelView, sample: GroupedStats, is_total: bool = False) -> None:
        self._view = view
        self._sample = sample
        self._classes = view.settings.classes
        self._most_classes = MAX_CLASSES if is_total else MAX_CLASSES_IN_A_WINDOW
        self._figures = {name: figures(metric.estimate(sample)) for name, metric in view.metrics.items()}
        self._counts = np.array([sample.predictions, sample.labelled], np.int64).T.tolist()
        if sample.task == "binary":
            self._figures["auc"] = self._auc(slice(None))

    def of(self, version: int, segment: int) -> Summary:
        """All traffic, segment 0, gets the details too."""
        at = self._sample.groups.get((version, segment))
        predictions, labelled = (0, 0) if at is None else self._counts[at]
        metrics = {name: NOTHING if at is None else found[at] for name, found in self._figures.items()}
        summary: Summary = {"predictions": predictions, "labelled": labelled, "metrics": metrics}
        if 0 < len(self._classes) <= (FEW_CLASSES if segment else self._most_classes):
            counts = self._sample.confusion.matrix(-1 if at is None else at).tolist()
            summary["confusion"] = {"classes": list(self._classes), "counts": counts}
        if at is not None and self._sample.task == "multiclass":
            summary["most_confused"] = self._most_confused(at)
        if at is not None and labelled and not segment:
            summary.update(details(self._sample, at, self._view.settings))  # type: ignore[typeddict-item]
            self._add_trivial(summary, at)
            if self._sample.task == "multiclass":
                summary["by_class"] = self._by_class(at)
        return summary

    def _auc(self, chosen: slice) -> list[Figure]:
        bounds = plain(self._sample.auc_error_bound[chosen])
        found = figures(self._sample.auc.at(chosen))
        return [{**figure, "error_bound": bound} for figure, bound in zip(found, bounds, strict=True)]

    def _most_confused(self, at: int) -> list[Mistake]:
        pairs, classes = self._sample.confusion.most_confused(at, PAIRS_LISTED), self._classes
        return [{"actual": classes[actual], "predicted": classes[served], "count": n} for actual, served, n in pairs]

    def _add_trivial(self, summary: Summary, at: int) -> None:
        candidates = dummy_predictors.predictors(self._sample, at, self._classes, self._view.settings.k)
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

    def _by_class(self, at: int) -> dict[str, ClassFigures]:
        size = len(self._classes)
        matrix = self._sample.confusion.of(at)
        rates = [figures(rate(matrix, slice(None)).at(0)) for rate in _CLASS_RATES.values()]
        auc = self._auc(slice(at * size, (at + 1) * size))
        columns = self._classes, whole(matrix.actual[0]), whole(matrix.predicted[0]), *rates, auc
        return {
            name: {"actual": actual, "predicted": served, "metrics": dict(zip(CLASS_METRICS, found, strict=True))}
            for name, actual, served, *found in zip(*columns, strict=True)
            if actual or served
        }
