"""Turns a model's windows into blocks of Prometheus series: metrics, confusion, curves, classes and segments.

Each window is exported twice, with the label `basis` as "mature" and as "provisional". A nowcast has the basis
"nowcast". Totals are not exported.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from monitor.config.limits import Basis
from monitor.config.model import ModelSettings
from monitor.export.format import bin_range, threshold_label
from monitor.export.prometheus.series import Block, Detail, Family, Labels, Series
from monitor.report.build import ModelTimes
from monitor.report.comparisons import featured_metrics, main_metric_candidates
from monitor.report.schema import (
    Details,
    Figure,
    ModelReport,
    NowcastFigure,
    NowcastWindow,
    OfflineComparison,
    Periods,
    Summary,
)
from monitor.report.summaries import COUNTS, MAX_SMALL_MATRIX_CLASSES, TABLE_RATES
from monitor.tasks.metric import Metric
from monitor.windows.view import ModelView

THIN_BELOW = 500
"""A window with fewer labels is *thin*: a binary model's full detail would take about one series for each label."""

WINDOW_PREDICTIONS = Family("window_predictions", "Predictions in the window")
WINDOW_LABELLED = Family("window_labelled", "Predictions in the window that have a label")
WINDOW_UNLABELLABLE = Family("window_unlabellable", "Predictions in the window that can never get a label")
WINDOW_ADJUSTED = Family("window_adjusted", "1 if the window's metrics are corrected for selective labels")
LEFT_OUT = Family("custom_metric_left_out", "Predictions in the window on which a custom metric failed or was NULL")
MAIN = Family("main_metric", "The model's main quality metric, such as AUC or RMSE")
INTERVAL = Family("interval", "The lower or upper bound of a metric's 95% confidence interval")
SEGMENT_INTERVAL = Family("segment_interval", "A bound of a fairness ratio's 95% confidence interval")
DUMMY = Family("trivial", "A metric's value for the best dummy predictor, such as always predicting the mean")
OFFLINE = Family("offline", "A metric on the reference file")
GAP = Family("offline_gap", "A metric in the mature window, minus its value on the reference file")
GAP_INTERVAL = Family("offline_gap_interval", "A bound of the offline gap's 95% confidence interval")
CONFUSION = Family("confusion", "Labelled predictions in the window, by true class and predicted class")
CONFUSED = Family("most_confused", "The commonest mistakes in the window, by true class and predicted class")
CLASS_LABELLED = Family("class_labelled", "Predictions in the window whose label is the class")

CASES = Family("threshold_cases", "Labelled predictions that would be tp, fp, fn or tn at the threshold")
AT_THRESHOLD = {
    name: Family(f"threshold_{name}", f"The {name} if every score at or above the threshold were positive")
    for name in TABLE_RATES
}
ON_CURVE = {
    name: Family(f"curve_{name}", f"The {name.replace('_', ' ')} at a point of the ROC and precision-recall curves")
    for name in ("threshold", "precision", "recall", "false_positive_rate")
}
BEST = Family("best_threshold", "The score threshold that gives the best F1, F-beta or cost")
BEST_VALUE = Family("best_threshold_value", "The F1, F-beta or cost per prediction at the best threshold")
MEAN_SCORE = Family("calibration_mean_score", "The mean score in a tenth of the score's range")
POSITIVE_RATE = Family("calibration_positive_rate", "The share of positive labels in a tenth of the score's range")
CALIBRATION_CASES = Family("calibration_cases", "Labelled predictions in a tenth of the score's range")
DISTRIBUTION = Family("distribution", "Labelled predictions in one bin of a histogram of scores or errors")


class ExportedWindow(NamedTuple):
    """One window of a version or a segment, with the Prometheus labels that its series share."""

    summary: Summary
    labels: Labels
    basis: Basis
    length: int

    @property
    def is_thin(self) -> bool:
        return 0 < self.summary["labelled"] < THIN_BELOW

    def block(self, detail: Detail, size: int, series: Iterable[Series]) -> Block:
        """Makes a block of this window. The curves, classes and segments of a provisional window are dropped first."""
        if self.basis == "provisional" and detail >= Detail.CURVES:
            detail = Detail.PROVISIONAL_DETAIL
        return Block(detail, self.length, size, list(series))


def exported_windows(periods: Periods, labels: Labels, times: ModelTimes) -> Iterator[ExportedWindow]:
    """Yields the mature windows and then the provisional ones."""
    by_basis: dict[Basis, dict[str, Summary]] = {"mature": periods["windows"], "provisional": periods["provisional"]}
    for basis, windows in by_basis.items():
        for name, summary in windows.items():
            yield ExportedWindow(summary, labels | {"window": name, "basis": basis}, basis, times.windows[name])


def quality_blocks(
    model: ModelReport, model_labels: Labels, view: ModelView, times: ModelTimes, abridge: bool
) -> Iterator[Block]:
    """Yields the blocks of every version and segment.

    An empty window has no series, so the series of a version that has stopped sending go away. With `abridge`, a thin
    window has no curves, and lacks the intervals and dummy predictors of minor metrics.
    """
    metrics = [metric for metric in view.metrics.values() if not metric.compares_groups]
    ratios = [metric for metric in view.metrics.values() if metric.compares_groups]
    main = main_metric(model, view.settings)
    task = view.settings.ml_task
    key_metrics = [metric for metric in metrics if task.is_key_family(metric.family)]
    extra_metrics = [metric for metric in metrics if metric not in key_metrics]
    leading = {*(metric.name for metric in key_metrics), *featured_metrics(view.settings), main}
    # The dashboards judge a coverage or a business value by its interval.
    leading |= {*task.nominal_levels, *view.settings.values}
    for name, version in model["versions"].items():
        labels = model_labels | {"version": name}
        windows = [window for window in exported_windows(version, labels, times) if window.summary["predictions"]]
        for window in windows:
            yield from _all_traffic_blocks(window, metrics, main, leading if abridge and window.is_thin else None)
        for window_name, nowcast in version["nowcast"].items():
            nowcast_labels = labels | {"window": window_name, "basis": "nowcast"}
            series = list(_nowcast_series(nowcast, nowcast_labels, view.metrics, main))
            yield Block(Detail.COMPARISONS, priority=view.timing.week, size=0, series=series)
        if windows and version["offline"]:
            yield Block(
                Detail.COMPARISONS, priority=0, size=0, series=list(_offline_series(version["offline"], labels))
            )
        for field, segments in version["segments"].items():
            for value, periods in segments.items():
                for window in exported_windows(periods, labels | {"segment": field, "value": value}, times):
                    yield from _segment_blocks(window, key_metrics, extra_metrics)
                    if field in view.settings.fairness:
                        yield window.block(
                            Detail.SEGMENTS, window.summary["predictions"], _ratio_series(window, ratios)
                        )


def main_metric(model: ModelReport, settings: ModelSettings) -> str | None:
    """Returns the first candidate for the main metric that has a value in some version's total.

    The totals decide, so that the main metric stays the same when one window happens to lack it.
    """
    totals = [version["total"]["metrics"] for version in model["versions"].values()]
    for name in main_metric_candidates(settings):
        if any(name in total and total[name]["value"] is not None for total in totals):
            return name
    return None


def _all_traffic_blocks(
    window: ExportedWindow, metrics: list[Metric], main_metric: str | None, abridged_to: Container[str | None] | None
) -> Iterator[Block]:
    """Yields one window's blocks. If the window is abridged, `abridged_to` has the metrics that keep their interval."""
    summary, labels, size = window.summary, window.labels, window.summary["predictions"]
    series = [*_count_series(window), *_metric_series(window, metrics)]
    series += _left_out_series(window, metrics)
    if main_metric:
        series.append(Series(MAIN, labels | {"metric": main_metric}, summary["metrics"][main_metric]["value"]))
    yield window.block(Detail.METRICS, size, series)
    compared = {
        name: figure for name, figure in summary["metrics"].items() if abridged_to is None or name in abridged_to
    }
    yield window.block(Detail.COMPARISONS, size, _interval_and_dummy_series(compared, labels))
    yield window.block(Detail.CONFUSION, size, _confusion_series(summary, labels))
    if abridged_to is None:
        yield window.block(Detail.CURVES, size, _curve_series(summary, labels))
    for name, class_figures in summary.get("by_class", {}).items():
        class_labels = labels | {"class": name}
        series = [Series(CLASS_LABELLED, class_labels, class_figures["actual"])]
        for metric, figure in class_figures["metrics"].items():
            family = Family(f"class_{metric}", f"The {metric} of one class against all other classes")
            series.append(Series(family, class_labels, figure["value"]))
        yield window.block(Detail.CLASSES, class_figures["actual"], series)


def _segment_blocks(window: ExportedWindow, key_metrics: list[Metric], extra_metrics: list[Metric]) -> Iterator[Block]:
    if size := window.summary["predictions"]:
        series = [*_count_series(window, "segment_"), *_metric_series(window, key_metrics, "segment_")]
        yield window.block(Detail.SEGMENTS, size, series)
        yield window.block(Detail.SEGMENT_EXTRAS, size, _metric_series(window, extra_metrics, "segment_"))


def _ratio_series(window: ExportedWindow, ratios: list[Metric]) -> Iterator[Series]:
    yield from _metric_series(window, ratios, "segment_")
    for metric in ratios:
        figure = window.summary["metrics"][metric.name]
        yield from _bound_series(SEGMENT_INTERVAL, window.labels | {"metric": metric.name}, figure)


def _count_series(window: ExportedWindow, prefix: str = "") -> Iterator[Series]:
    summary, labels = window.summary, window.labels
    yield Series(Family(prefix + WINDOW_PREDICTIONS.name, WINDOW_PREDICTIONS.help), labels, summary["predictions"])
    yield Series(Family(prefix + WINDOW_LABELLED.name, WINDOW_LABELLED.help), labels, summary["labelled"])
    if not prefix and "unlabellable" in summary:
        yield Series(WINDOW_UNLABELLABLE, labels, summary["unlabellable"])
    if not prefix and summary.get("adjusted"):
        yield Series(WINDOW_ADJUSTED, labels, 1)


def _metric_series(window: ExportedWindow, metrics: list[Metric], prefix: str = "") -> Iterator[Series]:
    for metric in metrics:
        family = Family(prefix + metric.family, metric.help)
        yield Series(family, window.labels | metric.labels, window.summary["metrics"][metric.name]["value"])


def _left_out_series(window: ExportedWindow, metrics: list[Metric]) -> Iterator[Series]:
    for metric in metrics:
        if metric.left_out:
            figure, labels = window.summary["metrics"][metric.name], window.labels | metric.labels
            yield Series(LEFT_OUT, labels | {"reason": "failed"}, figure.get("failed", 0))
            yield Series(LEFT_OUT, labels | {"reason": "null"}, figure.get("nulls", 0))


def _bound_series(family: Family, labels: Labels, figure: Figure | NowcastFigure) -> Iterator[Series]:
    yield Series(family, labels | {"bound": "low"}, figure["low"])
    yield Series(family, labels | {"bound": "high"}, figure["high"])


def _nowcast_series(
    nowcast: NowcastWindow, labels: Labels, metrics: Mapping[str, Metric], main_metric: str | None
) -> Iterator[Series]:
    for name, figure in nowcast["metrics"].items():
        yield Series(Family(metrics[name].family, metrics[name].help), labels, figure["value"])
        yield from _bound_series(INTERVAL, labels | {"metric": name}, figure)
        if name == main_metric:
            yield Series(MAIN, labels | {"metric": name}, figure["value"])


def _interval_and_dummy_series(figures: Mapping[str, Figure], labels: Labels) -> Iterator[Series]:
    for name, figure in figures.items():
        yield from _bound_series(INTERVAL, labels | {"metric": name}, figure)
        if "trivial" in figure:
            yield Series(DUMMY, labels | {"metric": name}, figure["trivial"]["value"])


def _offline_series(offline: OfflineComparison, version_labels: Labels) -> Iterator[Series]:
    for name, figure in offline["metrics"].items():
        yield Series(OFFLINE, version_labels | {"metric": name}, figure["value"])
    for window, gaps in offline["window_gaps"].items():
        for name, gap in gaps.items():
            labels = version_labels | {"window": window, "metric": name}
            yield Series(GAP, labels, gap["value"])
            yield from _bound_series(GAP_INTERVAL, labels, gap)


def _confusion_series(summary: Summary, labels: Labels) -> Iterator[Series]:
    """Yields every cell of a small matrix, zeros too, because a missing cell would scramble the matrix in Grafana."""
    matrix = summary.get("confusion")
    if summary["labelled"] and matrix and len(matrix["classes"]) <= MAX_SMALL_MATRIX_CLASSES:
        for actual, row in zip(matrix["classes"], matrix["counts"], strict=True):
            for predicted, count in zip(matrix["classes"], row, strict=True):
                yield Series(CONFUSION, labels | {"actual": actual, "predicted": predicted}, count)
    for pair in summary.get("most_confused", []):
        yield Series(CONFUSED, labels | {"actual": pair["actual"], "predicted": pair["predicted"]}, pair["count"])


def _curve_series(details: Details, labels: Labels) -> Iterator[Series]:
    """Yields the threshold table, the ROC and precision-recall curves, the calibration and the histograms.

    A curve's points are labelled by number. Their thresholds move with the data, so as Prometheus labels they would
    keep making new series.
    """
    thresholds: Sequence[Mapping[str, Any]] = details.get("thresholds", [])
    curve: Sequence[Mapping[str, Any]] = details.get("curve", [])
    for row in thresholds:
        row_labels = labels | {"threshold": threshold_label(row["threshold"])}
        yield from (Series(CASES, row_labels | {"outcome": name}, row[name]) for name in COUNTS)
        yield from (Series(family, row_labels, row[name]) for name, family in AT_THRESHOLD.items())
    for point, row in enumerate(curve):
        yield from (Series(family, labels | {"point": f"{point:02}"}, row[name]) for name, family in ON_CURVE.items())
    for goal, best in details.get("best_thresholds", {}).items():
        yield Series(BEST, labels | {"goal": goal}, best["threshold"])
        yield Series(BEST_VALUE, labels | {"goal": goal}, best["value"])
    for tenth in details.get("calibration", []):
        tenth_labels = labels | {"start": f"{tenth['start']:.1f}"}
        yield Series(MEAN_SCORE, tenth_labels, tenth["mean_score"])
        yield Series(POSITIVE_RATE, tenth_labels, tenth["positive_rate"]["value"])
        yield Series(CALIBRATION_CASES, tenth_labels, tenth["positive_rate"]["n"])
    for name, bins in details.get("histograms", {}).items():
        for position, histogram_bin in enumerate(bins):
            bin_labels = labels | {"of": name, "bin": f"{position:02}", "range": bin_range(histogram_bin)}
            yield Series(DISTRIBUTION, bin_labels, histogram_bin["count"])
