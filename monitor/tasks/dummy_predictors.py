"""What predictors that ignore their input would score on one group's labels. NaN is undefined."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import entr

from monitor.core.arrays import Floats, group_sum, ratio
from monitor.tasks.catalogue import Metric
from monitor.tasks.grouped import GroupedStats
from monitor.tasks.regression import Labels, relative_error

AS_SERVED = "random_as_served"
ONE_SIDED = ("recall", "specificity")
"""Always giving one answer makes these 1, so their mark is a guess that says yes as often as the model does."""
MAX_VARIANCE_IN_BINS = 0.003
"""Labels are kept to 1% of their size. Where that hides more of their variance, only the moments are known."""
MAX_TYPICAL_BLUR = 0.1
"""The same for the spread within a typical bin over the typical distance from the median, which no outlier inflates."""
STAND_INS = 2000
"""About this many points stand for the labels, spread within each bin so as to have its mean and variance."""


@dataclass(frozen=True)
class Predictor:
    name: str
    description: str  # completes "the model does not beat ..."
    metrics: dict[str, float]
    skilled: bool = False  # a point of comparison, and no mark to beat


def predictors(sample: GroupedStats, group: int, classes: tuple[str, ...], cutoffs: Iterable[int]) -> list[Predictor]:
    """None for rankings, whose chance level depends on the items that could have been served."""
    if not sample.labelled[group]:
        return []
    if sample.task == "regression":
        return _constants(sample, group)
    if sample.task not in ("binary", "multiclass"):
        return []
    matrix = sample.confusion
    actual, served = (counts[group] / sample.labelled[group] for counts in (matrix.actual, matrix.predicted))
    return _binary(actual, served, classes) if sample.task == "binary" else _multiclass(actual, classes, [*cutoffs])


def to_beat(metric: Metric, candidates: list[Predictor]) -> Predictor | None:
    """The unskilled one that does best on the metric."""
    fit = [each for each in candidates if not each.skilled and np.isfinite(each.metrics.get(metric.name, np.nan))]
    if metric.name in ONE_SIDED:
        fit = [each for each in fit if each.name == AS_SERVED] or fit
    if not fit or metric.better is None:
        return None
    sign = 1 if metric.better == "higher" else -1
    return max(fit, key=lambda each: sign * each.metrics[metric.name])


def is_perfect(metric: Metric, value: float) -> bool:
    """For the metrics that trivial predictors have."""
    return value >= 1 - 1e-12 if metric.better == "higher" else value <= 0


def labels_vary(by_predictor: Iterable[Mapping[str, float | None]]) -> bool:
    """If they do not, a constant is always right, and says nothing of the model."""
    return not any(metrics.get("accuracy") == 1 or metrics.get("mse") == 0 for metrics in by_predictor)


def _over(numerator: float, denominator: float) -> float:
    return float(ratio(numerator, np.asarray(denominator)))


def _binary(actual: Floats, served: Floats, classes: tuple[str, ...]) -> list[Predictor]:
    negative, positive = actual.tolist()
    if_both = 1 if negative and positive else np.nan

    def classifier(yes_on_positives: float, yes_on_negatives: float) -> dict[str, float]:
        tp, fp = positive * yes_on_positives, negative * yes_on_negatives
        recall, specificity = _over(tp, positive), _over(negative - fp, negative)
        spread = positive * negative * (tp + fp) * ((positive - tp) + (negative - fp))
        return {
            "accuracy": tp + negative - fp,
            "balanced_accuracy": float(np.nanmean([recall, specificity])),
            "mcc": _over(positive * negative * (yes_on_positives - yes_on_negatives), np.sqrt(spread)),
            "precision": _over(tp, tp + fp),
            "recall": recall,
            "specificity": specificity,
            "f1": _over(2 * tp, tp + fp + positive),
        }

    constant_score = {
        "auc": 0.5 * if_both,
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


def _multiclass(actual: Floats, classes: tuple[str, ...], cutoffs: list[int]) -> list[Predictor]:
    size, present = len(classes), actual > 0

    def guessing(shares: Floats) -> dict[str, float]:
        right, occurring = actual * shares, present | (shares > 0)
        found: dict[str, float] = {"accuracy": right.sum(), "balanced_accuracy": shares[present].mean()}
        found["mcc"] = 0 if max(actual) < 1 and max(shares) < 1 else np.nan
        for name, of in {"precision": shares, "recall": actual, "f1": (actual + shares) / 2}.items():
            each = np.nan_to_num(ratio(right, of))
            found |= {name: each[occurring].mean(), f"{name}_weighted": (each * actual).sum()}
            found[f"{name}_micro"] = right.sum()
        return found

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
    """Interpolated as numpy does, if each value were there as often as its weight."""
    order = np.argsort(values)
    passed = np.cumsum(weights[order])
    position = np.array(shares) * (np.rint(passed[-1]) - 1)
    lower, upper = values[order[np.searchsorted(passed, [np.floor(position) + 0.5, np.ceil(position) + 0.5])]]
    found: list[float] = (lower + (upper - lower) * (position % 1)).tolist()
    return found


def _stand_ins(labels: Labels, group: int, variance: float) -> tuple[Floats, Floats] | None:
    """Points and weights that are distributed as the labels are. None if the bins are too wide to tell."""
    mine = labels.rows.group == group
    which, cell_counts = np.unique(labels.bins[mine], return_inverse=True)[1], labels.rows.count[mine]
    counts = group_sum(which, cell_counts, 0)
    centres = np.bincount(which, cell_counts * labels.means[mine]) / counts
    squares = np.bincount(which, labels.squares[mine]) / counts
    within = squares - (centres - labels.mean[group]) ** 2
    within[within < 1e-12 * squares] = 0  # rounding, not spread
    (median,), (blur,) = _quantiles(centres, counts, 0.5), _quantiles(np.sqrt(within), counts, 0.5)
    (distance,) = _quantiles(np.abs(centres - median), counts, 0.5)
    if np.average(within, weights=counts) > MAX_VARIANCE_IN_BINS * variance or blur > MAX_TYPICAL_BLUR * distance:
        return None
    even = np.linspace(-1, 1, max(STAND_INS // len(counts), 2))
    points = centres[:, None] + np.sqrt(within)[:, None] * even / even.std()
    return points.ravel(), np.repeat(counts / len(even), len(even))


def _distances(constant: float, labels: Floats, weights: Floats) -> dict[str, float]:
    errors, nonzero = np.abs(labels - constant), labels != 0
    found = {"mae": float(np.average(errors, weights=weights))}
    quantiles = _quantiles(errors, weights, 0.5, 0.9, 0.99)
    found |= dict(zip(("abs_error_p50", "abs_error_p90", "abs_error_p99"), quantiles, strict=True))
    if nonzero.any():
        relative, weights = relative_error(errors[nonzero], labels[nonzero]), weights[nonzero]
        found |= {"mape": np.average(relative, weights=weights), "median_ape": _quantiles(relative, weights, 0.5)[0]}
        found |= {f"within_{p}pct": np.average(relative <= p / 100 + 1e-12, weights=weights) for p in (10, 20)}
    return found


def _constants(sample: GroupedStats, group: int) -> list[Predictor]:
    labels = sample.labels
    mean, variance = labels.mean[group], labels.squares[labels.rows.group == group].sum() / labels.rows.n[group]
    stand_ins = _stand_ins(labels, group, variance)

    def always(name: str, constant: float) -> Predictor:
        mse = variance + (constant - mean) ** 2
        found = {"mse": mse, "rmse": np.sqrt(mse), "r2": 1 - _over(mse, variance), "bias": constant - mean}
        found |= _distances(constant, *stand_ins) if stand_ins else {}
        return Predictor(name, f"always predicting the {name}, {constant:.4g}", found)

    return [always("mean", mean), *([always("median", *_quantiles(*stand_ins, 0.5))] if stand_ins else [])]
