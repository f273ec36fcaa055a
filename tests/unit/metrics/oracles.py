"""Computes every metric in one batch with scikit-learn, numpy or trec_eval. None means that a metric is undefined."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import pytrec_eval
from sklearn import metrics as sk

QUANTILES = ("median_ape", "abs_error_p50", "abs_error_p90", "abs_error_p99")
BINNED = ("auc", "average_precision")


@contextmanager
def _without_warnings():
    """Silences scikit-learn's warnings about absent classes. The oracles decide themselves what is then undefined."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield


def _defined(found):
    return {name: None if value is None or np.isnan(value) else float(value) for name, value in found.items()}


def _weights(weight, size):
    return np.ones(size) if weight is None else np.asarray(weight, float)


def _of_classes(label, served, w):
    varied = len(set(label)) > 1 and len(set(served)) > 1
    return {
        "accuracy": sk.accuracy_score(label, served, sample_weight=w),
        "balanced_accuracy": sk.balanced_accuracy_score(label, served, sample_weight=w),
        "mcc": sk.matthews_corrcoef(label, served, sample_weight=w) if varied else None,
    }


@_without_warnings()
def binary(label, score, served=None, weight=None):
    label, score, w = np.asarray(label), np.asarray(score, float), _weights(weight, len(label))
    served = (score >= 0.5).astype(int) if served is None else np.asarray(served)
    tenth = np.minimum(np.digitize(score, np.arange(11) / 10) - 1, 9)
    options = {"zero_division": np.nan, "sample_weight": w}
    return _defined(
        _of_classes(label, served, w)
        | {
            "precision": sk.precision_score(label, served, **options),
            "recall": sk.recall_score(label, served, **options),
            "specificity": sk.recall_score(label, served, pos_label=0, **options),
            "f1": sk.f1_score(label, served, **options),
            "auc": sk.roc_auc_score(label, score, sample_weight=w) if 0 < label.mean() < 1 else None,
            "average_precision": sk.average_precision_score(label, score, sample_weight=w) if label.any() else None,
            "log_loss": sk.log_loss(label, score, labels=[0, 1], sample_weight=w),
            "brier": np.average((score - label) ** 2, weights=w),
            "calibration_error": sum(abs((w * (score - label))[tenth == at].sum()) for at in range(10)) / w.sum(),
            "positive_rate": np.average(label, weights=w),
            "false_omission_rate": 1 - sk.precision_score(label, served, pos_label=0, **options),
            "selection_rate": np.average(served, weights=w),
            "calibration_ratio": (w @ score) / (w @ label) if label.any() else None,
        }
    )


@_without_warnings()
def multiclass(label, probabilities, cutoffs, weight=None):
    label, probabilities, w = np.asarray(label), np.asarray(probabilities, float), _weights(weight, len(label))
    served, classes = probabilities.argmax(axis=1), np.arange(probabilities.shape[1])
    found = _of_classes(label, served, w)
    for average, suffix in {"macro": "", "weighted": "_weighted", "micro": "_micro"}.items():
        figures = sk.precision_recall_fscore_support(label, served, average=average, zero_division=0, sample_weight=w)
        found |= {name + suffix: figure for name, figure in zip(("precision", "recall", "f1"), figures, strict=False)}
    varied = [c for c in classes if 0 < np.mean(label == c) < 1]
    aucs = [sk.roc_auc_score(label == c, probabilities[:, c], sample_weight=w) for c in varied]
    found["auc"] = np.mean(aucs) if aucs else None
    found["log_loss"] = sk.log_loss(label, probabilities, labels=classes, sample_weight=w)
    for k in cutoffs:
        found[f"accuracy_at_{k}"] = sk.top_k_accuracy_score(label, probabilities, k=k, labels=classes, sample_weight=w)
    return _defined(found)


def _quantile(values, q, w):
    """Interpolates if the weights are equal. Otherwise takes the middle of the values at which their sum passes q."""
    if len(set(w)) == 1:
        return np.quantile(values, q)
    return np.quantile(values, [q - 1e-10, q + 1e-10], weights=w, method="inverted_cdf").mean()


def regression(label, predicted, weight=None):
    label, predicted, w = np.asarray(label, float), np.asarray(predicted, float), _weights(weight, len(label))
    error, nonzero = np.abs(predicted - label), label != 0
    relative = error[nonzero] / np.abs(label[nonzero])

    def mean_where_nonzero(values):
        return np.average(values, weights=w[nonzero]) if nonzero.any() else None

    return _defined(
        {
            "mse": sk.mean_squared_error(label, predicted, sample_weight=w),
            "rmse": sk.root_mean_squared_error(label, predicted, sample_weight=w),
            "mae": sk.mean_absolute_error(label, predicted, sample_weight=w),
            "bias": np.average(predicted - label, weights=w),
            "r2": sk.r2_score(label, predicted, sample_weight=w) if len(set(label)) > 1 else None,
            "mape": mean_where_nonzero(relative),
            "wape": (w @ error) / (w @ np.abs(label)) if label.any() else None,
            "median_ape": _quantile(relative, 0.5, w[nonzero]) if nonzero.any() else None,
        }
        | {f"abs_error_p{p}": _quantile(error, p / 100, w) for p in (50, 90, 99)}
        | {f"within_{p}pct": mean_where_nonzero(relative.round(12) <= p / 100) for p in (10, 20)}
    )


def ranking(lists, judgements, cutoffs, weight=None):
    found = {}
    qrels = {str(at): {"unjudged": 0} | grades for at, grades in enumerate(judgements)}
    for k in cutoffs:
        names = {"precision": f"P_{k}", "recall": f"recall_{k}", "ndcg": f"ndcg_cut_{k}", "map": f"map_cut_{k}"}
        names |= {"mrr": "recip_rank", "hit_rate": f"success_{k}"}
        run = {str(at): {item: -place for place, item in enumerate(items[:k])} for at, items in enumerate(lists)}
        queries = pytrec_eval.RelevanceEvaluator(qrels, set(names.values())).evaluate(run)
        for ours, theirs in names.items():
            by_list = [queries.get(str(at), {}).get(theirs, 0) for at in range(len(lists))]
            found[f"{ours}_at_{k}"] = np.average(by_list, weights=weight)
    return found


def close_to(expected, binning=1e-9):
    """Matches within the documented tolerances: 1e-6 for means, 1% for quantiles, and `binning` for binned scores."""

    def within(name, value):
        if name in BINNED:
            return pytest.approx(value, abs=binning)
        return pytest.approx(value, rel=0.01 if name in QUANTILES else 1e-6, abs=1e-12)

    return {name: None if value is None else within(name, value) for name, value in expected.items()}
