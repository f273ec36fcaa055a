"""Turns the aggregates of one period into the report's `Summary` of each version and segment.

Every summary has counts and metrics, and a classifier's has its confusion matrix. Only the summary of a version's whole
traffic has the bulky details: curves, thresholds, histograms, dummy predictors and the metrics of each class.
"""

from dataclasses import replace
from functools import cached_property
from typing import Protocol, cast

import numpy as np

from monitor.aggregates.bins import MAX_MAGNITUDE
from monitor.config.model import ModelSettings
from monitor.config.outputs import MAX_CLASSES
from monitor.core.arrays import Bools, Floats
from monitor.report.schema import Bin, CalibrationBin, ClassFigures, Details, Figure, Mistake, Summary, ThresholdRow
from monitor.report.serialize import UNDEFINED_FIGURE, figures, json_counts, json_floats, json_ints, verdict
from monitor.stats import curves
from monitor.stats.confusion import Confusion
from monitor.stats.curves import Sweep
from monitor.stats.design_effects import OUTPUTS
from monitor.stats.intervals import Estimate, weighted_proportion
from monitor.stats.scores import CALIBRATION_BINS, Scores
from monitor.tasks import dummy_predictors
from monitor.tasks.caveats import REASONS, Caveats, Needs
from monitor.tasks.metric import GroupedStats, Metric, Predictor
from monitor.windows.view import ModelView

MAX_SMALL_MATRIX_CLASSES = 20
"""With more classes, a segment has no confusion matrix, since one for each segment would dwarf the rest of the report.

Prometheus then gets no confusion matrix at all, even for all traffic.
"""
MAX_WINDOW_MATRIX_CLASSES = 100
"""With more classes, only a version's total has a confusion matrix."""
MAX_CONFUSED_PAIRS = 20
ONLY_POSITIVES = "only positives are labelled until the predictions are mature"

COUNTS = ("tp", "fp", "fn", "tn")
RATES = ("accuracy", "precision", "recall", "specificity", "false_positive_rate", "f1")
TABLE_RATES = ("accuracy", "precision", "recall", "specificity", "f1")
"""The rates that the outputs show in a table of thresholds."""


class SummarySource(Protocol):
    def summary(self, version: int, segment: int) -> Summary: ...


class Summarizer:
    """Computes the figures of periods afresh. A `SummaryCache` reuses them where it can."""

    def __call__(self, view: ModelView, stats: GroupedStats, is_total: bool = False) -> SummarySource:
        return Summaries(view, stats, is_total)

    def estimates(self, view: ModelView, stats: GroupedStats) -> dict[str, list[Figure]]:
        """Returns each group's figure of the metrics that can be estimated, from cells with estimated labels."""
        metrics = [replace(metric, proxy=OUTPUTS) for metric in view.metrics.values() if metric.estimable]
        return {metric.name: figures(stats.estimate(metric)) for metric in metrics}


class Summaries:
    """Computes the metrics of all of a period's groups at once, and then hands out each group's summary."""

    def __init__(self, view: ModelView, stats: GroupedStats, is_total: bool = False) -> None:
        self._view = view
        self._stats = stats
        self._classes = view.settings.classes
        self._max_matrix_classes = MAX_CLASSES if is_total else MAX_WINDOW_MATRIX_CLASSES
        self._figures = {
            name: _bounded_figures(stats.estimate(metric), metric.error_bound(stats) if metric.error_bound else None)
            for name, metric in view.metrics.items()
        }
        self._count_left_out()
        self._is_adjusted = self._has_gap = np.zeros(len(stats), bool)
        if stats.caveats:
            self._is_adjusted, self._has_gap = stats.caveats.is_adjusted, stats.caveats.against(Needs()) > 0
            self._give_reasons(stats.caveats)
        if (is_waiting := view.awaits_negatives(stats)).any():
            self._has_gap = self._has_gap | is_waiting
            self._undefine_until_mature(is_waiting)
        self._compared = {segment for segment, _ in view.task.reference_groups}
        self._has_class_metrics = bool(view.settings.ml_task.class_metrics)
        self._counts = np.array([stats.predictions, stats.labelled], np.int64).T.tolist()

    def summary(self, version: int, segment: int) -> Summary:
        """Summarises one group, where segment 0 is all traffic. Without data, counts are 0 and metrics undefined."""
        group = self._stats.groups.get((version, segment))
        predictions, labelled = (0, 0) if group is None else self._counts[group]
        metrics = {name: UNDEFINED_FIGURE if group is None else column[group] for name, column in self._figures.items()}
        if segment not in self._compared:
            for name in self._view.task.ratio_metrics:
                del metrics[name]
        summary: Summary = {"predictions": predictions, "labelled": labelled, "metrics": metrics}
        confusion = self._stats.confusion
        if confusion and len(self._classes) <= (MAX_SMALL_MATRIX_CLASSES if segment else self._max_matrix_classes):
            # No group has the index -1, so a version or segment without data gets a matrix of zeros.
            counts = confusion.matrix(-1 if group is None else group).tolist()
            summary["confusion"] = {"classes": list(self._classes), "counts": counts}
        if group is None:
            return summary
        if unlabellable := predictions - round(self._stats.labellable[group]):
            summary["unlabellable"] = unlabellable
        if self._is_adjusted[group]:
            summary["adjusted"] = True
        if confusion and self._has_class_metrics:
            summary["most_confused"] = self._most_confused(confusion, group)
        # Curves, histograms and dummy predictors need the labels of every score.
        if not segment and self._stats.labelled_weight[group] and not self._has_gap[group]:
            summary.update(_details(self._detailed, group, self._view.settings))  # type: ignore[typeddict-item]
            dummies = self._stats.dummy_predictors(group)
            summary["trivial"] = {dummy.name: _dummy_metrics(dummy) for dummy in dummies}
            summary["metrics"] = {
                name: _with_best_dummy(self._view.metrics[name], figure, dummies) for name, figure in metrics.items()
            }
            if confusion and self._has_class_metrics:
                summary["by_class"] = self._by_class(confusion, group)
        return summary

    def _count_left_out(self) -> None:
        for name, metric in self._view.metrics.items():
            if metric.left_out:
                for key, counts in metric.left_out(self._stats).items():
                    for group in np.flatnonzero(counts).tolist():
                        self._figures[name][group][key] = round(counts[group])  # type: ignore[literal-required]

    def _give_reasons(self, caveats: Caveats) -> None:
        """Says in each figure that cannot be known why that is."""
        for metric in self._view.task.defined_metrics:
            for group, caveat in enumerate(caveats.against(metric.needs).tolist()):
                if caveat and metric.needs_labels:
                    self._figures[metric.name][group] = {**UNDEFINED_FIGURE, "reason": REASONS[caveat]}

    def _undefine_until_mature(self, is_waiting: Bools) -> None:
        """Removes the figures that need negatives from the groups that have none yet, and says why."""
        for metric in filter(self._view.needs_negatives, self._view.task.defined_metrics):
            for group in np.flatnonzero(is_waiting).tolist():
                self._figures[metric.name][group] = {**UNDEFINED_FIGURE, "reason": ONLY_POSITIVES}

    @cached_property
    def _detailed(self) -> GroupedStats:
        """The aggregates behind the intervals of classes and of calibration, which have no proxy of their own."""
        stats, task = self._stats, self._view.task
        if not (stats.has_units and self._classes and task.label_proxy):
            return stats
        proxies = task.label_proxy, self._view.metrics["accuracy"].proxy or task.label_proxy
        return stats.widened(np.maximum(*(stats.design_effects(proxy, stats.labelled) for proxy in proxies)))

    def _most_confused(self, confusion: Confusion, group: int) -> list[Mistake]:
        pairs, classes = confusion.most_confused(group, MAX_CONFUSED_PAIRS), self._classes
        return [{"actual": classes[actual], "predicted": classes[served], "count": n} for actual, served, n in pairs]

    def _by_class(self, confusion: Confusion, group: int) -> dict[str, ClassFigures]:
        """Returns the figures of each class that was ever the label or the prediction."""
        by_metric = {name: _bounded_figures(*pair) for name, pair in self._detailed.class_estimates(group).items()}
        counts = confusion.for_group(group)
        rows = (json_ints(cases.count[0]) for cases in (counts.actual_cases, counts.predicted_cases))
        columns = self._classes, *rows, *by_metric.values()
        return {
            name: {"actual": actual, "predicted": served, "metrics": dict(zip(by_metric, class_figures, strict=True))}
            for name, actual, served, *class_figures in zip(*columns, strict=True)
            if actual or served
        }


def _bounded_figures(estimate: Estimate, error_bound: Floats | None) -> list[Figure]:
    """Returns each group's figure, with the bound on its binning error if the metric has one."""
    if error_bound is None:
        return figures(estimate)
    pairs = zip(figures(estimate), json_floats(error_bound), strict=True)
    return [{**figure, "error_bound": bound} for figure, bound in pairs]


def _dummy_metrics(dummy: Predictor) -> dict[str, float | None]:
    return dict(zip(dummy.metrics, json_floats(np.array([*dummy.metrics.values()], float)), strict=True))


def _with_best_dummy(metric: Metric, figure: Figure, dummies: list[Predictor]) -> Figure:
    """Returns the figure with the score of the dummy predictor that is hardest to beat on this metric, if any."""
    if figure["value"] is None or not (best := dummy_predictors.to_beat(metric, dummies)):
        return figure
    score = float(best.metrics[metric.name])
    judged = verdict(metric, figure, score)
    return {
        **figure,
        "trivial": {"name": best.name, "description": best.description, "value": score, "verdict": judged},
    }


def _details(stats: GroupedStats, group: int, settings: ModelSettings) -> Details:
    """Returns a group's curves if it has labelled scores, or its error histograms if it has regression errors."""
    if scores := stats.score_histogram(group):
        return _score_details(scores, settings)
    if histograms := stats.error_histograms(group):
        return {"histograms": {name: _bins(histogram) for name, histogram in histograms.items()}}
    return {}


def _score_details(scores: Scores, settings: ModelSettings) -> Details:
    """Returns the thresholds, curves, calibration and histograms of a group's labelled scores.

    Cells hold scores mapped to the range from 0 to 1. Thresholds and edges are mapped back to the model's scale.
    """
    scale = settings.scale

    def rescaled(sweep: Sweep) -> Sweep:
        return replace(sweep, threshold=np.clip(scale.from_unit(sweep.threshold), -MAX_MAGNITUDE, MAX_MAGNITUDE))

    def score_bins(counts: Floats) -> list[Bin]:
        histogram = curves.score_histogram(scores.histogram.cell, counts)
        return _bins(replace(histogram, edges=scale.from_unit(histogram.edges)))

    sweep = rescaled(curves.every_threshold(scores.histogram))
    # On an unbounded scale, the thresholds 0 and 1 map to infinite scores.
    round_thresholds = curves.ROUND_THRESHOLDS if scale.is_bounded else curves.ROUND_THRESHOLDS[1:-1]
    by_label = {"score_of_negatives": scores.negatives, "score_of_positives": scores.positives}
    best = {}
    if scores.pairs[0]:
        best["f1"] = _best_threshold(sweep, sweep.f1)
        if settings.beta is not None:
            best["f_beta"] = _best_threshold(sweep, sweep.f_beta(settings.beta))
        if costs := settings.costs:
            best["cost"] = _best_threshold(sweep, sweep.cost(costs.false_positive, costs.false_negative), minimize=True)
    return {
        "thresholds": _threshold_rows(rescaled(curves.sweep(scores.histogram, round_thresholds))),
        "best_thresholds": best,
        "curve": _threshold_rows(curves.thinned(sweep)),
        "calibration": _calibration(scores) if scale.is_probability else [],
        "histograms": {name: score_bins(counts) for name, counts in by_label.items()},
    }


def _threshold_rows(sweep: Sweep) -> list[ThresholdRow]:
    counts = [json_counts(getattr(sweep, name)) for name in COUNTS]
    rates = [json_floats(getattr(sweep, name)) for name in RATES]
    rows = zip(sweep.threshold.tolist(), *counts, *rates, strict=True)
    return [cast(ThresholdRow, dict(zip(("threshold", *COUNTS, *RATES), row, strict=True))) for row in rows]


def _best_threshold(sweep: Sweep, objective: Floats, minimize: bool = False) -> ThresholdRow:
    """Returns the row at which `objective` is best. A tie goes to the highest threshold."""
    best = np.argmax(-objective if minimize else objective, keepdims=True)
    (row,) = _threshold_rows(sweep.at(best))
    row["value"] = objective[best].item()
    return row


def _calibration(scores: Scores) -> list[CalibrationBin]:
    tenths = scores.deciles.histogram
    rates = figures(weighted_proportion(scores.deciles.positive_cases, tenths.cases))
    return [
        {"start": at / CALIBRATION_BINS, "end": (at + 1) / CALIBRATION_BINS, "mean_score": mean, "positive_rate": rate}
        for at, mean, rate in zip(tenths.cell.tolist(), tenths.mean("score").tolist(), rates, strict=True)
    ]


def _bins(histogram: curves.Histogram) -> list[Bin]:
    edges = json_floats(histogram.edges)
    counts = json_counts(histogram.counts)
    return [{"start": edges[at], "end": edges[at + 1], "count": count} for at, count in enumerate(counts)]
