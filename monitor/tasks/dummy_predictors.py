"""Dummy predictors: what a model that ignores its input would score on the same labels.

The report compares each metric with the best dummy, under the key `trivial`. For example, 95% accuracy is no better
than always predicting "no" if 95% of the labels are negative. NaN means that a dummy's metric is undefined.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from scipy.special import entr

from monitor.aggregates.bins import relative_error
from monitor.core.arrays import Floats, group_sum, ratio
from monitor.stats.moments import LabelMoments
from monitor.tasks.metric import Metric, Predictor

AS_SERVED = "random_as_served"
ONE_SIDED = ("recall", "specificity")
"""A constant answer can score 1 on these metrics, so they are compared with the dummy AS_SERVED instead."""
MAX_VARIANCE_IN_BINS = 0.003
"""If more than this share of the labels' variance lies within their 1% bins, the bins hide the distribution.

A dummy then gets only the metrics that need just the mean and variance: MSE, RMSE, R² and bias.
"""
MAX_TYPICAL_BIN_SPREAD = 0.1
"""A second limit with the same effect, which outliers cannot inflate.

It bounds the median of the bins' standard deviations, divided by the labels' median absolute deviation.
"""
SYNTHETIC_LABELS = 2000
"""About this many points represent the labels. The points within a bin have that bin's mean and variance."""


def to_beat(metric: Metric, candidates: list[Predictor]) -> Predictor | None:
    """Returns the unskilled dummy that does best on the metric, or None if no such dummy has a value for it."""
    eligible = [each for each in candidates if not each.skilled and np.isfinite(each.metrics.get(metric.name, np.nan))]
    if metric.name in ONE_SIDED:
        eligible = [each for each in eligible if each.name == AS_SERVED] or eligible
    if not eligible or metric.better is None:
        return None
    sign = 1 if metric.better == "higher" else -1
    return max(eligible, key=lambda each: sign * each.metrics[metric.name])


def is_perfect(metric: Metric, value: float) -> bool:
    """Says whether no model could score better. The answer is valid only for the metrics that dummy predictors have."""
    return value >= 1 - 1e-12 if metric.better == "higher" else value <= 0


def labels_vary(by_predictor: Iterable[Mapping[str, float | None]]) -> bool:
    """Says, from the dummies' metrics, whether the labels differ. If all are equal, a constant dummy is unbeatable."""
    return not any(metrics.get("accuracy") == 1 or metrics.get("mse") == 0 for metrics in by_predictor)


def _divide(numerator: float, denominator: float) -> float:
    return float(ratio(numerator, np.asarray(denominator)))


def for_binary(actual: Floats, served: Floats, classes: tuple[str, ...]) -> list[Predictor]:
    """Returns the dummies of a binary model.

    `actual` has each class's share of the labels, and `served` has its share of the model's predictions.
    """
    negative, positive = actual.tolist()
    nan_if_one_class = 1 if negative and positive else np.nan

    def classifier(yes_on_positives: float, yes_on_negatives: float) -> dict[str, float]:
        tp, fp = positive * yes_on_positives, negative * yes_on_negatives
        recall, specificity = _divide(tp, positive), _divide(negative - fp, negative)
        spread = positive * negative * (tp + fp) * ((positive - tp) + (negative - fp))
        return {
            "accuracy": tp + negative - fp,
            "balanced_accuracy": float(np.nanmean([recall, specificity])),
            "mcc": _divide(positive * negative * (yes_on_positives - yes_on_negatives), np.sqrt(spread)),
            "precision": _divide(tp, tp + fp),
            "recall": recall,
            "specificity": specificity,
            "f1": _divide(2 * tp, tp + fp + positive),
        }

    constant_score = {
        "auc": 0.5 * nan_if_one_class,
        "average_precision": positive or np.nan,
        "log_loss": float(entr(actual).sum()),
        "brier": positive * negative,
    }
    return [
        Predictor("sharp_no", f"always predicting {classes[0]}", classifier(0, 0)),
        Predictor("sharp_yes", f"always predicting {classes[1]}", classifier(1, 1)),
        Predictor("random", "guessing at the positive rate", classifier(positive, positive) | constant_score),
        Predictor("random_0.5", "tossing a coin", classifier(0.5, 0.5)),
        Predictor(AS_SERVED, "guessing positive as often as the model does", classifier(served[1], served[1])),
        Predictor("balanced_0.5", "being right on half of each class", classifier(0.5, 0.5)),
        Predictor("balanced_0.9", "being right on 90% of each class", classifier(0.9, 0.1), skilled=True),
    ]


def for_multiclass(actual: Floats, classes: tuple[str, ...], cutoffs: tuple[int, ...]) -> list[Predictor]:
    """Returns the dummies of a multiclass model. `actual` has each class's share of the labels."""
    size, present = len(classes), actual > 0

    def guessing(shares: Floats) -> dict[str, float]:
        right, occurring = actual * shares, present | (shares > 0)
        metrics: dict[str, float] = {"accuracy": right.sum(), "balanced_accuracy": shares[present].mean()}
        metrics["mcc"] = 0 if max(actual) < 1 and max(shares) < 1 else np.nan
        for name, denominator in {"precision": shares, "recall": actual, "f1": (actual + shares) / 2}.items():
            by_class = np.nan_to_num(ratio(right, denominator))
            metrics |= {name: by_class[occurring].mean(), f"{name}_weighted": (by_class * actual).sum()}
            metrics[f"{name}_micro"] = right.sum()
        return metrics

    auc, commonest = 0.5 if max(actual) < 1 else np.nan, np.sort(actual)[::-1]
    majority = guessing(np.eye(1, size, int(actual.argmax()))[0])
    majority |= {f"accuracy_at_{k}": commonest[:k].sum() for k in cutoffs}
    uniform = guessing(np.full(size, 1 / size)) | {f"accuracy_at_{k}": min(k / size, 1) for k in cutoffs}
    by_share = guessing(actual) | {"auc": auc, "log_loss": float(entr(actual).sum())}
    return [
        Predictor("majority", f"always predicting the commonest class, {classes[actual.argmax()]}", majority),
        Predictor("uniform", "guessing any class alike", uniform | {"auc": auc, "log_loss": np.log(size)}),
        Predictor("random", "guessing at the shares of the classes", by_share),
    ]


def _quantiles(values: Floats, weights: Floats, *shares: float) -> list[float]:
    """Returns the quantiles that numpy would give if each value were repeated as often as its weight."""
    order = np.argsort(values)
    passed = np.cumsum(weights[order])
    position = np.array(shares) * (np.rint(passed[-1]) - 1)
    ranks = passed.searchsorted([np.floor(position) + 0.5, np.ceil(position) + 0.5])
    lower, upper = values[order.take(ranks, mode="clip")]
    quantiles: list[float] = (lower + (upper - lower) * (position % 1)).tolist()
    return quantiles


def _synthetic_labels(labels: LabelMoments, group: int, variance: float) -> tuple[Floats, Floats] | None:
    """Returns points and weights that are distributed as the labels are, or None if the bins are too wide for that."""
    histogram = labels.histogram
    own = (histogram.group == group) & (histogram.weight > 0)
    which = np.unique(histogram["bin"][own], return_inverse=True)[1]
    # The weights are scaled to sum to the number of rows, as `_quantiles` needs.
    scale = histogram.n[group] / histogram.group_cases.weight[group]
    cell_counts = histogram.weight[own] * scale
    counts = group_sum(which, cell_counts, size=0)
    centres = np.bincount(which, cell_counts * labels.cell_means[own]) / counts
    squares = np.bincount(which, labels.squares[own] * scale) / counts
    within = squares - (centres - labels.mean[group]) ** 2
    within[within < 1e-12 * squares] = 0  # Such a small spread is rounding error.
    (median,), (bin_spread,) = _quantiles(centres, counts, 0.5), _quantiles(np.sqrt(within), counts, 0.5)
    (distance,) = _quantiles(np.abs(centres - median), counts, 0.5)
    if (
        np.average(within, weights=counts) > MAX_VARIANCE_IN_BINS * variance
        or bin_spread > MAX_TYPICAL_BIN_SPREAD * distance
    ):
        return None
    even = np.linspace(-1, 1, max(SYNTHETIC_LABELS // len(counts), 2))
    points = centres[:, None] + np.sqrt(within)[:, None] * even / even.std()
    return points.ravel(), np.repeat(counts / len(even), len(even))


def _error_metrics(constant: float, labels: Floats, weights: Floats) -> dict[str, float]:
    """Returns the metrics of a constant prediction that need the labels' whole distribution."""
    errors, nonzero = np.abs(labels - constant), labels != 0
    metrics = {"mae": float(np.average(errors, weights=weights))}
    quantiles = _quantiles(errors, weights, 0.5, 0.9, 0.99)
    metrics |= dict(zip(("abs_error_p50", "abs_error_p90", "abs_error_p99"), quantiles, strict=True))
    if nonzero.any():
        relative, weights = relative_error(errors[nonzero], labels[nonzero]), weights[nonzero]
        metrics |= {"mape": np.average(relative, weights=weights), "median_ape": _quantiles(relative, weights, 0.5)[0]}
        metrics |= {f"within_{p}pct": np.average(relative <= p / 100 + 1e-12, weights=weights) for p in (10, 20)}
    return metrics


def for_regression(labels: LabelMoments, group: int) -> list[Predictor]:
    """Returns the dummies that always predict the mean, and the median, of one group's labels.

    The median is left out if the label bins are too wide to locate it.
    """
    histogram, mean = labels.histogram, labels.mean[group]
    variance = labels.squares[histogram.group == group].sum() / histogram.group_cases.weight[group]
    synthetic = _synthetic_labels(labels, group, variance)

    def always(name: str, constant: float) -> Predictor:
        mse = variance + (constant - mean) ** 2
        metrics = {"mse": mse, "rmse": np.sqrt(mse), "r2": 1 - _divide(mse, variance), "bias": constant - mean}
        metrics |= _error_metrics(constant, *synthetic) if synthetic else {}
        return Predictor(name, f"always predicting the {name}, {constant:.4g}", metrics)

    return [always("mean", mean), *([always("median", *_quantiles(*synthetic, 0.5))] if synthetic else [])]
