"""What binary and multiclass models share: confusion metrics, estimates without labels, and a consensus.

The consensus combines the predictions that several versions made for one id, in a paired experiment.

To estimate a metric before the labels come, we learn from the baseline how often each probability turned out right.
The predictions of a window then give expected labels, which are written as ordinary cells with fractional counts. The
usual formulas read the estimated metrics from those cells.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import EMPTY, Cells, merge
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import Stat
from monitor.aggregates.tally import Tally
from monitor.aggregates.units import UNIT_SUMS
from monitor.core.arrays import Array, Bools, Floats, Ints, divide
from monitor.stats import confusion, scores
from monitor.stats.confusion import Confusion
from monitor.stats.intervals import Estimate, mean_of, positive
from monitor.stats.linearization import Cases, from_matrix, indicator, mean
from monitor.stats.scores import Scores
from monitor.tasks.base import LabelEstimator, Task
from monitor.tasks.caveats import Needs
from monitor.tasks.metric import GroupedStats, Metric
from monitor.tasks.strata import BinTable, Counts, bin_keys

OUTPUT = Statistic(code=3, bits={"bin": 14, "served": 10}, columns=("probability",))
"""Counts the predictions that have a probability, labelled or not.

For a binary model, the probability is the score. For a multiclass model, it is that of the class served. A *hit* is the
event that this probability is for: a positive label (binary), or a correct prediction (multiclass).
"""
MIN_ROWS_TO_CALIBRATE = 10
"""A calibration curve needs at least this many hits, and this many misses."""
UNSEEN_LOG_LOSS = 4
"""The log loss of a mistake that an adjusted sample may lack: one that was given a probability of about 2%."""
_EPSILON = np.finfo(np.float64).eps

PRECISION_HELP = "Share of positive predictions that were right. With several classes, the mean over the classes"
RECALL_HELP = "Share of positives that were predicted positive. With several classes, the mean over the classes"
F1_HELP = "Harmonic mean of precision and recall. With several classes, the mean over the classes"
AUC_HELP = "Area under the ROC curve. With several classes, the mean of each class's one-vs-rest AUC"
LOG_LOSS_HELP = "Mean negative logarithm of the probability given to the true class"


class ClassifierStats(GroupedStats):
    """A subclass supplies the confusion matrix, the scores and the histogram that calibration is fitted to."""

    @property
    def confusion(self) -> Confusion:
        raise NotImplementedError

    @property
    def scores(self) -> Scores:
        raise NotImplementedError

    def calibration_histogram(self, group: int) -> GroupedHistogram:
        """Returns one group's labelled predictions by the bins of OUTPUT, as `Scores` reads them. Hits are positive."""
        raise NotImplementedError

    @cached_property
    def auc(self) -> Estimate:
        return scores.auc(self.scores)

    @cached_property
    def auc_error_bound(self) -> Floats:
        return scores.auc_error_bound(self.scores)

    def mean_log_loss(self, histogram: GroupedHistogram) -> Estimate:
        # After corrections, rounding can leave a cell's sum just below 0.
        mean, variance, cases = mean_of(histogram, np.maximum(histogram["log_loss"], 0))
        if self.caveats:
            heaviest = self.caveats.unseen_squares(len(self.classes)).max(axis=1)
            variance = variance + divide(heaviest * UNSEEN_LOG_LOSS**2, cases.weight**2)
        return positive(mean, variance, cases)

    def label_distribution(self) -> tuple[GroupedHistogram, Array]:
        return self.confusion.histogram, self.confusion.label

    def class_shares(self, group: int) -> tuple[Floats, Floats]:
        """Returns each class's share of one group's labels, and its share of the labelled predictions."""
        n = self.confusion.cases.weight[group]
        return self.confusion.actual[group] / n, self.confusion.predicted[group] / n


def from_confusion(metric: Callable[..., Estimate], *arguments: float) -> Callable[[ClassifierStats], Estimate]:
    return lambda stats: metric(stats.confusion, *arguments)


def rarest_class_count(stats: ClassifierStats) -> Tally:
    """Returns the labels of each group's rarest class, among the classes that occur."""

    def least(by_class: Floats) -> Floats:
        fewest: Floats = np.minimum(np.where(by_class > 0, by_class, np.inf).min(axis=1), by_class.sum(axis=1))
        return fewest

    actual = stats.confusion.actual_cases
    rarest = actual.map(least)
    return rarest.worth(least(actual.effective)) if actual.is_weighted else rarest


def log_loss(probability_of_label: Array) -> Floats:
    """Returns each row's log loss. It is clipped as in scikit-learn, so a certain mistake costs 36, not infinity."""
    loss: Floats = -np.log(np.clip(probability_of_label, _EPSILON, 1 - _EPSILON))
    return loss


def probability_of_label(probabilities: Floats, label: Floats) -> Floats:
    """Returns the probability that each row gave to its label, or NaN if it has no label."""
    chosen = np.take_along_axis(probabilities, np.nan_to_num(label).astype(np.int64)[:, None], axis=1)[:, 0]
    return np.where(np.isnan(label), np.nan, chosen)


# fmt: off
SHARED_METRICS = (
    Metric("accuracy", "higher", "share", "Share of labelled predictions whose class was right",
           from_confusion(confusion.accuracy), binomial=True, estimable=True,
           linearization=mean(lambda cases: indicator(cases.served == cases.label, ~np.isnan(cases.label)))),
    Metric("balanced_accuracy", "higher", "share", "Mean recall of the classes that occur as a label",
           from_confusion(confusion.balanced_accuracy), support=rarest_class_count, estimable=True,
           linearization=from_matrix(confusion.balanced_accuracy_gradient)),
    Metric("mcc", "higher", "number", "Matthews correlation of the predicted class with the label, from -1 to 1",
           from_confusion(confusion.mcc), support=rarest_class_count, estimable=True,
           linearization=from_matrix(confusion.mcc_gradient)),
)
# fmt: on


@dataclass(frozen=True)
class _CalibrationCurve:
    """One version's calibration in the baseline."""

    bins: Ints
    chances: Floats  # for each bin, the chance of a hit
    confusion: Confusion


class Classifier(Task):
    """The base class of the binary and multiclass tasks."""

    label_fields = ("label",)

    def stats_by_group(self, cells: Cells) -> ClassifierStats:
        raise NotImplementedError

    def expected_cells(
        self, outputs: GroupedHistogram, chance: Floats, versions: Ints, baselines: Sequence[Confusion]
    ) -> Cells:
        """Returns the cells that labels would add to OUTPUT, given each cell's `chance` of a hit.

        `versions` has the version of each group, and `baselines` its confusion matrix in the baseline.
        """
        raise NotImplementedError

    def output_bins(self, served: Ints, output: Array) -> Ints:
        """Returns each prediction's bin in OUTPUT, or NO_SCORE if it has no probability."""
        raise NotImplementedError

    def add_unlabellable(self, builder: DeltaBuilder, served: Ints, output: Array) -> None:
        builder.add(Stat.UNLABELLABLE, served=served, bin=self.output_bins(served, output), by_segment=False)
        builder.add_to_segments(Stat.UNLABELLABLE)

    def bin_table(self, overall: Cells) -> BinTable:
        """Counts the predictions and the labels of all traffic by bin."""
        raise NotImplementedError

    def weight_table(self, overall: Cells, rows: BinTable) -> BinTable:
        """Sums the weights of the rows that `bin_table` has counted, for the same bins."""
        sums = overall.sums.copy()
        sums[0] = overall.cases.weight
        return self.bin_table(Cells(overall.keys, sums)).on_bins_of(rows)

    def weighted_cells(self, cells: Cells, table: BinTable, weights: Floats, is_blocked: Bools) -> Cells:
        """Gives the labelled rows their bins' weights, and drops the negatives that were imputed in blocked bins."""
        raise NotImplementedError

    def lacks_labels_of(self, cells: Cells, groups: Ints, served: Ints) -> Bools:
        """Marks the groups that served a class and have no label for it, if their metrics need such labels."""
        return np.zeros(len(groups), bool)

    def tie_breakers(self, output: Floats, threshold: float) -> Array:
        """Returns how much the mean `output` of some versions favours each class, from 0 to 1."""
        return output

    def label_estimator(self, baseline: Cells) -> LabelEstimator:
        """Fits a calibration curve for each version. The estimator covers all traffic, and no single segment.

        A version with too few labels in the baseline uses the curve of all versions together. There is no curve, and
        so no estimate, if some scores have no usable labels.
        """
        overall = self.adjusted(baseline.overall())
        labelled = self.stats_by_group(merge([overall.pooled(), overall]))
        curves = {version: _fit_curve(labelled, at) for at, version in enumerate(labelled.versions.tolist())}

        calibrated = {version: curve for version, curve in curves.items() if curve}
        shared = calibrated.get(keys.ALL_VERSIONS)

        def expected(cells: Cells) -> Cells:
            outputs, by_unit = cells.overall().select(OUTPUT), cells.select(UNIT_SUMS)
            stats = GroupedStats(outputs if shared else outputs.where(np.isin(outputs.versions, [*calibrated])))
            own = [curve for version in stats.versions.tolist() if (curve := calibrated.get(version, shared))]
            if not own:
                return EMPTY
            histogram = stats.histogram(OUTPUT)
            bins, edges = histogram["bin"], histogram.group.searchsorted(np.arange(len(own) + 1)).tolist()
            chances = [
                np.interp(bins[low:high], curve.bins, curve.chances)
                for (low, high), curve in zip(pairwise(edges), own, strict=True)
            ]
            confusions = [curve.confusion for curve in own]
            labelled = self.expected_cells(histogram, np.concatenate(chances), stats.versions, confusions)
            if len(by_unit):
                labelled += by_unit.where(np.isin(by_unit.versions, stats.versions))
            return labelled.without_empty()

        return expected

    def agreement(self, cases: Cases, a: Ints, b: Ints) -> Floats:
        return np.where(cases.served[a] == cases.served[b], 1.0, 0.0)

    def consensus(self, cases: Cases, id_index: Ints, control: Ints, threshold: float) -> Cases:
        """Serves the class that most versions served.

        A tie goes to the class that the mean output favours. If there is no output, it goes to the control's class.
        """
        averaged, classes = super().consensus(cases, id_index, control, threshold), len(self.classes)
        votes = np.zeros((len(control), classes))
        np.add.at(votes, (id_index, cases.served), 1)
        control_class = averaged.served[:, None] == np.arange(classes)
        favoured = np.where(
            np.isnan(averaged.output[:, :1]), control_class, self.tie_breakers(averaged.output, threshold)
        )
        # The bonus is less than one vote, so it can only break a tie.
        return replace(averaged, served=(votes + favoured / 2).argmax(axis=1))


def counts_by_bin(cells: Cells, statistic: Statistic, **having: int) -> Counts:
    """Reads a statistic that has the fields `served` and `bin`, from the cells whose fields have the given values."""
    cells = cells.select(statistic)
    for name, value in having.items():
        cells = cells.where(cells.read(statistic, name) == value)
    return Counts(bin_keys(cells.versions, cells.read(statistic, "served"), cells.read(statistic, "bin")), cells.count)


def _fit_curve(stats: ClassifierStats, group: int) -> _CalibrationCurve | None:
    """Fits a rising curve by isotonic regression. Returns None if the group has too few labels."""
    # Every command that reads a configuration imports the tasks, and scipy.optimize loads 270 more modules.
    from scipy.optimize import isotonic_regression

    if stats.caveats and stats.caveats.against(Needs())[group]:
        return None
    histogram = stats.calibration_histogram(group)
    histogram = histogram.where(histogram.weight > 0)
    labels = Scores(histogram)
    if min(labels.all_positives.count[0], labels.all_negatives.count[0]) < MIN_ROWS_TO_CALIBRATE:
        return None
    chances = isotonic_regression(histogram.mean("positives"), weights=histogram.weight).x
    return _CalibrationCurve(histogram.cell, chances, stats.confusion.for_group(group))
