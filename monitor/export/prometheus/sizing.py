"""Estimates from a model's settings how many Prometheus series it needs, for `model-monitor check`."""

from monitor.baseline.nowcast import POINT_METRICS, RANGE_METRICS
from monitor.config.model import ModelSettings
from monitor.export.prometheus.checks import DRIFT
from monitor.report.summaries import MAX_CONFUSED_PAIRS, MAX_SMALL_MATRIX_CLASSES

MAX_STATE_SERIES = 30
"""The most series that a model needs for its clocks, its join, its baselines and its budget."""
MAX_SCORE_CURVE_SERIES, MAX_ERROR_HISTOGRAM_SERIES = 429, 44
"""The most series in one window for the curves of a model's scores, and for the histograms of its errors."""
TYPICAL_DRIFT_BINS = 13
"""The bins of a numeric field's drift. A categorical feature may have more."""


def expected_series(settings: ModelSettings) -> tuple[int, int]:
    """Returns the most series that one version needs without its segments, and how many each segment value adds."""
    task, classes, windows = settings.ml_task, len(settings.classes), len(settings.timing.windows)
    ratios = len(task.ratio_metrics)
    metrics = len(task.metrics) - ratios + len(settings.values)

    # A window has two counts, its end and its main metric, and each metric with the two ends of its interval.
    per_window = 4 + 3 * metrics
    per_window += 2 * len(settings.metrics)  # the rows that a custom metric left out
    if settings.labels.possible_where:
        per_window += 1  # the predictions that fail it
    if classes:
        per_window += 1  # whether it is adjusted
    if task.has_single_label:
        per_window += sum(metric.better is not None for metric in task.metrics)  # the dummy predictors' scores
    if task.has_positive_class:
        per_window += MAX_SCORE_CURVE_SERIES
    if task.has_numeric_labels:
        per_window += MAX_ERROR_HISTOGRAM_SERIES
    if classes <= MAX_SMALL_MATRIX_CLASSES:
        per_window += classes**2
    if task.class_metrics:
        per_window += MAX_CONFUSED_PAIRS + (1 + len(task.class_metrics)) * classes

    drift_bins = [TYPICAL_DRIFT_BINS] * len(settings.features)
    if task.has_single_label:
        drift_bins.append(TYPICAL_DRIFT_BINS if task.output_kind == "numeric" else classes)  # the predictions
        drift_bins.append(classes or TYPICAL_DRIFT_BINS)  # the labels

    # A limit on a segment field without a value, such as `country`, can fire once for each segment value.
    limits_per_value = sum(
        None in limit.segment.values() or limit.metric in task.ratio_metrics for limit in settings.alerts
    )
    # Each window is exported twice: mature and provisional.
    per_version = MAX_STATE_SERIES + len(settings.alerts) - limits_per_value + 2 * windows * per_window
    per_version += len(task.nominal_levels)
    if settings.predictions.has_halves:
        per_version += 5  # the calls that were paired, and the requests and responses that wait or stayed alone
    if settings.tags:
        per_version += 1 + len(settings.tags)
    # A watched metric has its baseline and its detectable drop in each window.
    per_version += windows * (2 * len(settings.watched) + sum(metric.estimable for metric in task.metrics))
    if task.has_positive_class:
        # A nowcast has its main metric, and each metric with the two ends of its range.
        per_version += 1 + 3 * len(POINT_METRICS + RANGE_METRICS)
    # A drift bin has its share now and its share in the baseline.
    per_version += sum(len(DRIFT) + 2 * bins for bins in drift_bins)
    if settings.reference:
        # A metric has its offline value, and in each window its gap with the two ends of the gap's interval.
        per_version += metrics * (1 + 3 * windows)
    # In each exported window, a segment value has two counts and the metrics, and may have ratios with intervals.
    return per_version, 2 * windows * (2 + metrics + 3 * ratios) + limits_per_value
