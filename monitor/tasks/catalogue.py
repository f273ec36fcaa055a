"""Every metric, once. The report, the exporter, the checks and the docs all read this list."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np

from monitor.aggregates.bins import magnitude_bin
from monitor.aggregates.cells import Stat
from monitor.core.arrays import Floats
from monitor.stats import confusion, linearization, scores
from monitor.stats.intervals import Estimate, proportion, quantile
from monitor.stats.linearization import Linearization, mean
from monitor.tasks import classifiers, per_row, ranking, regression, values
from monitor.tasks.grouped import GroupedStats

Task = Literal["binary", "multiclass", "regression", "ranking"]
Better = Literal["higher", "lower"]
Unit = Literal["share", "number", "label"]
"""From 0 to 1; a plain number; or in the unit of the label."""


@dataclass(frozen=True)
class Metric:
    """Its drops can be found only if its estimate has a variance, and an experiment can test it only by a `measure`."""

    name: str
    better: Better | None  # None where neither direction is good as such
    unit: Unit
    help: str
    estimate: Callable[..., Estimate]  # of a Sample; in CATALOGUE, a name that ends in _at_k also takes k
    family: str = ""  # the Prometheus family and its labels, where the family is not the name
    labels: dict[str, str] = field(default_factory=dict)
    binomial: bool = False  # it is hits over n
    support: Callable[[GroupedStats], Floats] | None = None  # the cases that it depends on most, where they are not n
    measure: Linearization | None = None  # what each case adds to it in an experiment
    needs_probabilities: bool = False  # it is undefined for a binary model whose scores are of another kind
    estimable: bool = True  # a classifier's can be told without labels, from calibrated scores


def _of_matrix(metric: Callable[..., Estimate], *arguments: float) -> Callable[[GroupedStats], Estimate]:
    return lambda s: metric(s.confusion, *arguments)


def _of_scores(metric: Callable[[scores.Scores], Estimate]) -> Callable[[GroupedStats], Estimate]:
    return lambda s: metric(s.scores)


def _of_lists(name: str, metric: int, text: str) -> Metric:
    def estimate(sample: GroupedStats, k: int) -> Estimate:
        return ranking.at_k(sample.rows(Stat.RANKING), metric, k)

    return Metric(name, "higher", "share", text, estimate, measure=mean(lambda c, k: c.lists[k, metric]))


def _share_up_to(sample: GroupedStats, stat: Stat, last_cell: int) -> Estimate:
    rows = sample.rows(stat)
    return proportion(rows.total(rows.count * (rows.cell <= last_cell)), rows.n)


def _within(share: float) -> Callable[[GroupedStats], Estimate]:
    return lambda s: _share_up_to(s, Stat.RELATIVE, int(magnitude_bin(share)))


def _error_quantile(q: float) -> Callable[[GroupedStats], Estimate]:
    return lambda s: quantile(s.absolute_errors, q)


def _undefined(sample: GroupedStats) -> Estimate:
    return proportion(np.zeros(len(sample)), np.zeros(len(sample)))


def _rarest_class(sample: GroupedStats) -> Floats:
    """Of the classes that occur as a label."""
    actual = sample.confusion.actual
    fewest: Floats = np.minimum(np.where(actual > 0, actual, np.inf).min(axis=1), sample.labelled)
    return fewest


_Proportion = partial(Metric, binomial=True)
_OverClasses = partial(Metric, support=_rarest_class)
_OfProbability = partial(Metric, needs_probabilities=True)

# fmt: off
_CLASSIFIER = [
    _Proportion("accuracy", "higher", "share", "Share of labelled predictions whose class was right",
                _of_matrix(confusion.accuracy), measure=mean(per_row.right)),
    _OverClasses("balanced_accuracy", "higher", "share", "Mean recall of the classes that occur as a label",
                 _of_matrix(confusion.balanced_accuracy),
                 measure=linearization.of_matrix(confusion.smooth_balanced_accuracy)),
    _OverClasses("mcc", "higher", "number", "Matthews correlation of the class served with the label, from -1 to 1",
                 _of_matrix(confusion.mcc), measure=linearization.of_matrix(confusion.smooth_mcc)),
]
_PRECISION = "Share of the predictions of a class that were right: the positive class, or the mean over classes"
_RECALL = "Share of the cases of a class that were found: the positive class, or the mean over classes"
_F1 = "Harmonic mean of precision and recall: of the positive class, or the mean over classes"
_AUC = "Area under the ROC curve; with several classes, the mean of each against the rest"
_LOG_LOSS = "Mean negative logarithm of the probability given to the true class"
_AVERAGED = {"precision": (0, _PRECISION), "recall": (1, _RECALL), "f1": (0.5, _F1)}

CATALOGUE: dict[Task, list[Metric]] = {
    "binary": [
        *_CLASSIFIER,
        _Proportion("precision", "higher", "share", _PRECISION, _of_matrix(confusion.precision),
                    measure=mean(per_row.precision)),
        _Proportion("recall", "higher", "share", _RECALL, _of_matrix(confusion.recall), measure=mean(per_row.recall)),
        _Proportion("specificity", "higher", "share", "Share of negatives that were predicted negative",
                    _of_matrix(confusion.specificity), measure=mean(per_row.specificity)),
        Metric("f1", "higher", "share", _F1, _of_matrix(confusion.f1), measure=linearization.F1),
        _OverClasses("auc", "higher", "share", _AUC, lambda s: s.auc,
                     measure=linearization.of_scores(scores.auc_influences)),
        _OverClasses("average_precision", "higher", "share", "Mean precision at the score of each positive",
                     _of_scores(scores.average_precision),
                     measure=linearization.of_scores(scores.average_precision_influences)),
        _OfProbability("log_loss", "lower", "number", _LOG_LOSS,
                       lambda s: scores.mean_loss(s.scored, classifiers.LOG_LOSS), measure=mean(per_row.log_loss)),
        _OfProbability("brier", "lower", "share", "Mean squared difference between score and label",
                       lambda s: scores.brier(s.scored, classifiers.SQUARED_ERROR),
                       measure=mean(per_row.squared_error)),
        _OfProbability("calibration_error", "lower", "share",
                       "Mean gap between score and positive rate, over ten equal ranges of the score",
                       _of_scores(scores.calibration_error), estimable=False),
        Metric("positive_rate", None, "share", "Share of labels that are positive",
               _of_matrix(confusion.positive_rate)),
        _OfProbability("calibration_ratio", None, "number", "Mean score over the positive rate; 1 is calibrated",
                       _of_scores(scores.calibration_ratio), estimable=False),
    ],
    "multiclass": [
        *_CLASSIFIER,
        *(_OverClasses(name, "higher", "share", text, _of_matrix(confusion.macro, blend),
                       measure=linearization.of_matrix(partial(confusion.smooth_macro, share_actual=blend)))
          for name, (blend, text) in _AVERAGED.items()),
        *(Metric(f"{name}_weighted", "higher", "share", f"Mean {name} of the classes, weighted by their labels",
                 _of_matrix(confusion.weighted, blend))
          for name, (blend, _) in _AVERAGED.items()),
        *(Metric(f"{name}_micro", "higher", "share", f"The {name} of all classes pooled, which equals accuracy",
                 _of_matrix(confusion.accuracy))
          for name in _AVERAGED),
        _OverClasses("auc", "higher", "share", _AUC, lambda s: scores.macro_auc(s.auc, s.classes), estimable=False),
        Metric("log_loss", "lower", "number", _LOG_LOSS, lambda s: scores.mean_loss(s.rows(Stat.TRUE_CLASS), 1),
               measure=mean(per_row.log_loss), estimable=False),
        _Proportion("accuracy_at_k", "higher", "share", "Share of labels that are among the k most probable classes",
                    lambda s, k: _share_up_to(s, Stat.RANK, k - 1), measure=mean(per_row.among_top), estimable=False),
    ],
    "regression": [
        Metric("mse", "lower", "number", "Mean squared error", lambda s: s.mse, measure=mean(per_row.squared_error)),
        Metric("rmse", "lower", "label", "Root of the mean squared error", lambda s: regression.rmse(s.mse),
               measure=linearization.root_of_mean(per_row.squared_error)),
        Metric("mae", "lower", "label", "Mean absolute error", lambda s: regression.mae(s.errors, s.absolute_errors),
               measure=mean(per_row.absolute_error)),
        Metric("bias", None, "label", "Mean of prediction minus label", lambda s: regression.bias(s.errors)),
        Metric("r2", "higher", "number", "Share of the variance of the labels that the predictions explain",
               lambda s: regression.r2(s.errors, s.absolute_errors, s.labels)),
        Metric("mape", "lower", "number", "Mean absolute error as a fraction of the label, without zero labels",
               lambda s: regression.mape(s.rows(Stat.RELATIVE)), measure=mean(per_row.relative_error)),
        Metric("median_ape", "lower", "number", "Median absolute error as a fraction of the label, without zero labels",
               lambda s: quantile(s.rows(Stat.RELATIVE), 0.5)),
        *(Metric(f"abs_error_p{p}", "lower", "label", f"The absolute error that {p}% of predictions stay within",
                 _error_quantile(p / 100))
          for p in (50, 90, 99)),
        *(Metric(f"within_{p}pct", "higher", "share", f"Share of predictions within {p}% of a label that is not zero",
                 _within(p / 100), measure=mean(partial(per_row.within, limit=p / 100)))
          for p in (10, 20)),
    ],
    "ranking": [
        _of_lists("precision_at_k", ranking.PRECISION, "Share of the first k places that hold a relevant item"),
        _of_lists("recall_at_k", ranking.RECALL, "Share of the relevant items that are in the first k places"),
        _of_lists("ndcg_at_k", ranking.NDCG, "Discounted gain of the first k places, over that of the best order"),
        _of_lists("map_at_k", ranking.MAP, "Mean precision at each relevant item, counting 0 past place k"),
        _of_lists("mrr_at_k", ranking.MRR, "One over the place of the first relevant item, or 0 past place k"),
        _of_lists("hit_rate_at_k", ranking.HIT_RATE,
                  "Share of lists with a relevant item in the first k places; of clicks, the click-through rate"),
    ],
}
# fmt: on

NEED_PROBABILITIES = tuple(metric.name for metric in CATALOGUE["binary"] if metric.needs_probabilities)
KEY_METRICS: dict[str | None, tuple[str, ...]] = {
    "binary": ("accuracy", "precision", "recall", "auc"),
    "multiclass": ("accuracy", "f1", "log_loss"),
    "regression": ("rmse", "mae", "bias", "r2"),
    "ranking": ("ndcg_at_k", "recall_at_k"),
}
"""The families to show where there is no room for all."""


def task_metrics(task: Task | None, cutoffs: Iterable[int], has_probabilities: bool = True) -> list[Metric]:
    """A task's metrics, with one entry for each cut-off of those that take one."""
    metrics = []
    for metric in CATALOGUE[task] if task else ():
        if not has_probabilities and metric.needs_probabilities:
            metric = replace(metric, estimate=_undefined)
        if not metric.name.endswith("_at_k"):
            metrics.append(replace(metric, family=metric.name))
            continue
        for k in cutoffs:
            name, estimate = f"{metric.name[:-1]}{k}", partial(metric.estimate, k=k)
            measure = metric.measure and replace(metric.measure, of=partial(metric.measure.of, k=k))
            at_k = replace(metric, name=name, estimate=estimate, measure=measure)
            metrics.append(replace(at_k, family=metric.name, labels={"k": str(k)}))
    return metrics


def watched_metrics(task: Task | None, cutoffs: Iterable[int]) -> list[str]:
    """Those whose drops raise an alert, unless the user chooses others."""
    if task == "ranking":
        return [f"{family[:-1]}{max(cutoffs)}" for family in KEY_METRICS[task]]
    return [name for name in KEY_METRICS.get(task, ()) if name not in ("bias", "r2")]


def leading_metrics(task: Task | None, cutoffs: Iterable[int]) -> list[str]:
    """The first of these that a model has says best, in one number, how good it is."""
    if task == "ranking":
        return [f"ndcg_at_{max(cutoffs)}"]
    return {"binary": ["auc", "f1"], "multiclass": ["accuracy"], "regression": ["rmse"]}.get(task or "", [])


def estimates(metrics: Mapping[str, Metric], sample: GroupedStats) -> dict[str, Estimate]:
    return {name: metric.estimate(sample) for name, metric in metrics.items()}


def value_metric(name: str, code: int, better: Better) -> Metric:
    def estimate(sample: GroupedStats) -> Estimate:
        return values.mean(sample.rows(Stat.VALUE), code)

    text, measure = "Mean of a business value per prediction", mean(lambda c: c.values[code])
    return Metric(name, better, "number", text, estimate, "value", {"name": name}, measure=measure, estimable=False)
