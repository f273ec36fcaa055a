"""A model's metrics, classes and segments as blocks of Prometheus series.

A window's curves, thresholds and histograms as Prometheus series.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from monitor.config.base import period
from monitor.config.model import ModelSettings
from monitor.export.format import bin_range, step_name
from monitor.export.prometheus.budget import Block, Detail
from monitor.export.prometheus.series import Family, Labels, Series
from monitor.report.comparisons import main_metric_candidates
from monitor.report.schema import Details, Figure, ModelReport, OfflineComparison, Periods, Summary
from monitor.report.summaries import COUNTS, MAX_SMALL_MATRIX_CLASSES, TABLE_RATES
from monitor.tasks.catalogue import task_class
from monitor.tasks.metric import Metric

CASES = Family("threshold_cases", "Labelled predictions that would be tp, fp, fn or tn at the threshold")
AT_THRESHOLD = {
    name: Family(f"threshold_{name}", f"The {name} if every score at or above the threshold were positive")
    for name in TABLE_RATES
}
ON_CURVE = {
    name: Family(f"curve_{name}", f"The {name.replace('_', ' ')} at a point of the ROC and precision-recall curves")
    for name in ("threshold", "precision", "recall", "false_positive_rate")
}
BEST = Family("best_threshold", "The threshold that does best for the goal")
BEST_VALUE = Family("best_threshold_value", "The F1, F-beta or cost per prediction at that threshold")
MEAN_SCORE = Family("calibration_mean_score", "The mean score in a tenth of the score's range")
POSITIVE_RATE = Family("calibration_positive_rate", "The share of positive labels in a tenth of the score's range")
CALIBRATION_CASES = Family("calibration_cases", "Labelled predictions in a tenth of the score's range")
DISTRIBUTION = Family("distribution", "Labelled predictions in one bin of a histogram of scores or errors")

WINDOW_PREDICTIONS = Family("window_predictions", "Predictions in the window")
WINDOW_LABELLED = Family("window_labelled", "Predictions in the window that have a label")
MAIN = Family("main_metric", "The one metric that says best how good the model is")
INTERVAL = Family("interval", "An end of a metric's 95% interval")
TRIVIAL = Family("trivial", "What the best predictor that ignores its input would score on the window's labels")
OFFLINE = Family("offline", "A metric on the reference file")
GAP = Family("offline_gap", "A metric in the mature window, minus its value on the reference file")
GAP_INTERVAL = Family("offline_gap_interval", "An end of that gap's 95% interval")
CONFUSION = Family("confusion", "Labelled predictions in the window, by true class and class served")
CONFUSED = Family("most_confused", "The commonest mistakes in the window, by true class and class served")
CLASS_LABELLED = Family("class_labelled", "Predictions in the window whose label is the class")
_length = cache(period)


def curve_series(found: Details, labels: Labels) -> Iterator[Series]:
    """A curve's points are numbered. Their thresholds move with the data, and as labels would make ever new series."""
    steps: Sequence[Mapping[str, Any]] = found.get("thresholds", [])
    curve: Sequence[Mapping[str, Any]] = found.get("curve", [])
    for row in steps:
        at = labels | {"threshold": step_name(row["threshold"])}
        yield from (Series(CASES, at | {"outcome": name}, row[name]) for name in COUNTS)
        yield from (Series(family, at, row[name]) for name, family in AT_THRESHOLD.items())
    for point, row in enumerate(curve):
        yield from (Series(family, labels | {"point": f"{point:02}"}, row[name]) for name, family in ON_CURVE.items())
    for goal, best in found.get("best_thresholds", {}).items():
        yield Series(BEST, labels | {"goal": goal}, best["threshold"])
        yield Series(BEST_VALUE, labels | {"goal": goal}, best["value"])
    for tenth in found.get("calibration", []):
        at = labels | {"start": f"{tenth['start']:.1f}"}
        yield Series(MEAN_SCORE, at, tenth["mean_score"])
        yield Series(POSITIVE_RATE, at, tenth["positive_rate"]["value"])
        yield Series(CALIBRATION_CASES, at, tenth["positive_rate"]["n"])
    for name, bins in found.get("histograms", {}).items():
        for place, each in enumerate(bins):
            at = labels | {"of": name, "bin": f"{place:02}", "range": bin_range(each)}
            yield Series(DISTRIBUTION, at, each["count"])


def windows_of(periods: Periods, labels: Labels) -> Iterator[tuple[Labels, Summary]]:
    for basis, windows in {"mature": periods["windows"], "provisional": periods["provisional"]}.items():
        for name, summary in windows.items():
            yield labels | {"window": name, "basis": basis}, summary


def main_metric(model: ModelReport, settings: ModelSettings) -> str | None:
    """By the totals, so that it stays the same when a window happens to lack it."""
    totals = [found["total"]["metrics"] for found in model["versions"].values()]
    defined = (
        name for name in main_metric_candidates(settings) if any(each[name]["value"] is not None for each in totals)
    )
    return next(defined, None)


def quality_blocks(model: ModelReport, of_model: Labels, metrics: list[Metric], main: str | None) -> Iterator[Block]:
    """An empty window has no series, so those of a version that has stopped sending go away."""
    key = [metric for metric in metrics if task_class(model["task"]).is_key_family(metric.family)]
    extra = [metric for metric in metrics if metric not in key]
    for version, found in model["versions"].items():
        of_version = of_model | {"version": version}
        filled = [(labels, summary) for labels, summary in windows_of(found, of_version) if summary["predictions"]]
        for labels, summary in filled:
            yield from _of_all_traffic(summary, labels, metrics, main)
        if filled and found["offline"]:
            yield Block(Detail.COMPARISONS, 0, 0, list(_offline(found["offline"], of_version)))
        for field, values in found["segments"].items():
            for value, periods in values.items():
                for labels, summary in windows_of(periods, of_version | {"segment": field, "value": value}):
                    if size := summary["predictions"]:
                        series = [*_counts(summary, labels, "segment_"), *_values(summary, labels, key, "segment_")]
                        yield _block(Detail.SEGMENTS, labels, size, series)
                        yield _block(Detail.SEGMENT_EXTRAS, labels, size, _values(summary, labels, extra, "segment_"))


def _block(detail: Detail, labels: Labels, size: int, series: Iterable[Series]) -> Block:
    if labels["basis"] == "provisional" and detail >= Detail.CURVES:
        detail = Detail.PROVISIONAL_DETAIL
    return Block(detail, _length(labels["window"]), size, list(series))


def _of_all_traffic(summary: Summary, labels: Labels, metrics: list[Metric], main: str | None) -> Iterator[Block]:
    size = summary["predictions"]
    series = [*_counts(summary, labels), *_values(summary, labels, metrics)]
    if main:
        series.append(Series(MAIN, labels | {"metric": main}, summary["metrics"][main]["value"]))
    yield _block(Detail.METRICS, labels, size, series)
    yield _block(Detail.COMPARISONS, labels, size, _comparisons(summary, labels))
    yield _block(Detail.CONFUSION, labels, size, _confusion(summary, labels))
    yield _block(Detail.CURVES, labels, size, curve_series(summary, labels))
    for name, found in summary.get("by_class", {}).items():
        of_class = labels | {"class": name}
        series = [Series(CLASS_LABELLED, of_class, found["actual"])]
        for metric, figure in found["metrics"].items():
            family = Family(f"class_{metric}", f"The {metric} of one class against the rest")
            series.append(Series(family, of_class, figure["value"]))
        yield _block(Detail.CLASSES, labels, found["actual"], series)


def _counts(summary: Summary, labels: Labels, prefix: str = "") -> Iterator[Series]:
    yield Series(Family(prefix + WINDOW_PREDICTIONS.name, WINDOW_PREDICTIONS.help), labels, summary["predictions"])
    yield Series(Family(prefix + WINDOW_LABELLED.name, WINDOW_LABELLED.help), labels, summary["labelled"])


def _values(summary: Summary, labels: Labels, metrics: list[Metric], prefix: str = "") -> Iterator[Series]:
    for metric in metrics:
        family = Family(prefix + metric.family, metric.help)
        yield Series(family, labels | metric.labels, summary["metrics"][metric.name]["value"])


def _bounds(family: Family, labels: Labels, figure: Figure) -> Iterator[Series]:
    yield Series(family, labels | {"bound": "low"}, figure["low"])
    yield Series(family, labels | {"bound": "high"}, figure["high"])


def _comparisons(summary: Summary, labels: Labels) -> Iterator[Series]:
    for name, figure in summary["metrics"].items():
        yield from _bounds(INTERVAL, labels | {"metric": name}, figure)
        if "trivial" in figure:
            yield Series(TRIVIAL, labels | {"metric": name}, figure["trivial"]["value"])


def _offline(offline: OfflineComparison, of_version: Labels) -> Iterator[Series]:
    for name, figure in offline["metrics"].items():
        yield Series(OFFLINE, of_version | {"metric": name}, figure["value"])
    for window, gaps in offline["window_gaps"].items():
        for name, gap in gaps.items():
            labels = of_version | {"window": window, "metric": name}
            yield Series(GAP, labels, gap["value"])
            yield from _bounds(GAP_INTERVAL, labels, gap)


def _confusion(summary: Summary, labels: Labels) -> Iterator[Series]:
    """Every cell, zeros too: a gap would scramble the matrix in Grafana."""
    if (
        summary["labelled"]
        and (matrix := summary.get("confusion"))
        and len(matrix["classes"]) <= MAX_SMALL_MATRIX_CLASSES
    ):
        for actual, row in zip(matrix["classes"], matrix["counts"], strict=True):
            for predicted, count in zip(matrix["classes"], row, strict=True):
                yield Series(CONFUSION, labels | {"actual": actual, "predicted": predicted}, count)
    for pair in summary.get("most_confused", []):
        yield Series(CONFUSED, labels | {"actual": pair["actual"], "predicted": pair["predicted"]}, pair["count"])
