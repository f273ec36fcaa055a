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


def _of_classes(label, served):
    varied = len(set(label)) > 1 and len(set(served)) > 1
    return {
        "accuracy": sk.accuracy_score(label, served),
        "balanced_accuracy": sk.balanced_accuracy_score(label, served),
        "mcc": sk.matthews_corrcoef(label, served) if varied else None,
    }


@_without_warnings()
def binary(label, score, served=None):
    label, score = np.asarray(label), np.asarray(score, float)
    served = (score >= 0.5).astype(int) if served is None else np.asarray(served)
    tenth = np.minimum(np.digitize(score, np.arange(11) / 10) - 1, 9)
    return _defined(
        _of_classes(label, served)
        | {
            "precision": sk.precision_score(label, served, zero_division=np.nan),
            "recall": sk.recall_score(label, served, zero_division=np.nan),
            "specificity": sk.recall_score(label, served, pos_label=0, zero_division=np.nan),
            "f1": sk.f1_score(label, served, zero_division=np.nan),
            "auc": sk.roc_auc_score(label, score) if 0 < label.mean() < 1 else None,
            "average_precision": sk.average_precision_score(label, score) if label.any() else None,
            "log_loss": sk.log_loss(label, score, labels=[0, 1]),
            "brier": np.mean((score - label) ** 2),
            "calibration_error": sum(abs((score - label)[tenth == at].sum()) for at in range(10)) / len(label),
            "positive_rate": label.mean(),
            "selection_rate": served.mean(),
            "calibration_ratio": score.mean() / label.mean() if label.any() else None,
        }
    )


@_without_warnings()
def multiclass(label, probabilities, cutoffs):
    label, probabilities = np.asarray(label), np.asarray(probabilities, float)
    served, classes = probabilities.argmax(axis=1), np.arange(probabilities.shape[1])
    found = _of_classes(label, served)
    for average, suffix in {"macro": "", "weighted": "_weighted", "micro": "_micro"}.items():
        figures = sk.precision_recall_fscore_support(label, served, average=average, zero_division=0)
        found |= {name + suffix: figure for name, figure in zip(("precision", "recall", "f1"), figures, strict=False)}
    aucs = [sk.roc_auc_score(label == c, probabilities[:, c]) for c in classes if 0 < np.mean(label == c) < 1]
    found["auc"] = np.mean(aucs) if aucs else None
    found["log_loss"] = sk.log_loss(label, probabilities, labels=classes)
    found |= {f"accuracy_at_{k}": sk.top_k_accuracy_score(label, probabilities, k=k, labels=classes) for k in cutoffs}
    return _defined(found)


def regression(label, predicted):
    label, predicted = np.asarray(label, float), np.asarray(predicted, float)
    error = np.abs(predicted - label)
    relative = error[label != 0] / np.abs(label[label != 0])
    return _defined(
        {
            "mse": sk.mean_squared_error(label, predicted),
            "rmse": sk.root_mean_squared_error(label, predicted),
            "mae": sk.mean_absolute_error(label, predicted),
            "bias": np.mean(predicted - label),
            "r2": sk.r2_score(label, predicted) if len(set(label)) > 1 else None,
            "mape": relative.mean() if len(relative) else None,
            "wape": error.sum() / np.abs(label).sum() if label.any() else None,
            "median_ape": np.median(relative) if len(relative) else None,
        }
        | {f"abs_error_p{p}": np.quantile(error, p / 100) for p in (50, 90, 99)}
        | {f"within_{p}pct": np.mean(relative.round(12) <= p / 100) if len(relative) else None for p in (10, 20)}
    )


def ranking(lists, judgements, cutoffs):
    found = {}
    qrels = {str(at): {"unjudged": 0} | grades for at, grades in enumerate(judgements)}
    for k in cutoffs:
        names = {"precision": f"P_{k}", "recall": f"recall_{k}", "ndcg": f"ndcg_cut_{k}", "map": f"map_cut_{k}"}
        names |= {"mrr": "recip_rank", "hit_rate": f"success_{k}"}
        run = {str(at): {item: -place for place, item in enumerate(items[:k])} for at, items in enumerate(lists)}
        queries = pytrec_eval.RelevanceEvaluator(qrels, set(names.values())).evaluate(run)
        for ours, theirs in names.items():
            found[f"{ours}_at_{k}"] = sum(query[theirs] for query in queries.values()) / len(lists)
    return found


def close_to(expected, binning=1e-9):
    """Matches within the documented tolerances: 1e-6 for means, 1% for quantiles, and `binning` for binned scores."""

    def within(name, value):
        if name in BINNED:
            return pytest.approx(value, abs=binning)
        return pytest.approx(value, rel=0.01 if name in QUANTILES else 1e-6, abs=1e-12)

    return {name: None if value is None else within(name, value) for name, value in expected.items()}
