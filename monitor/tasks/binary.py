"""The binary task: a prediction has a score, a class or both, and its label is yes or no.

One statistic, SCORE, counts the labelled predictions by score bin, label and class served. The confusion matrix, AUC,
calibration, log loss and the Brier score are all computed from it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from scipy.special import logit

from monitor.aggregates import keys
from monitor.aggregates.bins import NO_SCORE, SCORE_EDGES, score_bin
from monitor.aggregates.cells import Cells, collect, sums_of
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import TASK_LOSS, Stat, add_losses
from monitor.aggregates.tally import Tally
from monitor.aggregates.units import Probe, add_by_unit
from monitor.core.arrays import Array, Bools, Floats, Ints, divide, group_max, group_sum
from monitor.stats import confusion, scores
from monitor.stats.confusion import MATRIX, Confusion
from monitor.stats.design_effects import Gap, Mean, Proxy, Share
from monitor.stats.intervals import Estimate, bounded, mean_of, proportion, weighted_proportion
from monitor.stats.linearization import MEAN, Cases, Linearization, from_scores, indicator, mean
from monitor.stats.scores import Scores
from monitor.tasks import classifier, dummy_predictors, operating_points
from monitor.tasks.base import SUM_TOLERANCE, Meaning, OutputReader, Outputs, sole_value
from monitor.tasks.caveats import GAP_SCORES, Needs
from monitor.tasks.classifier import (
    OUTPUT,
    Classifier,
    ClassifierStats,
    counts_by_bin,
    from_confusion,
    rarest_class_count,
)
from monitor.tasks.custom import strata_of
from monitor.tasks.metric import Metric, Predictor, with_proxies
from monitor.tasks.strata import BinTable, Counts, bin_keys

PREDICTIONS = Statistic(code=Stat.PREDICTIONS.code, columns=("with_class", "positive"))
"""Counts all predictions. The columns count those that have a class, and those served as positive.

In a state of format 1, both columns are 0.
"""
SCORE = Statistic(code=4, bits={"bin": 12, "label": 1, "served": 1}, columns=("score", "log_loss", "squared_error"))
"""The labelled predictions. Those that have a class but no score are in the bin NO_SCORE."""
TN, FP, FN, TP = range(4)
"""The strata of Probe.LABEL, whose y is the log-odds. Probe.PREDICTION has the class served as its stratum."""
POSITIVES, NEGATIVES = (FN, TP), (TN, FP)
SQUARED_ERROR = Probe.FIRST_OF_TASK
_MIN_CHANCE = 1e-6
_HIGH_SCORE = 0.1


class BinaryStats(ClassifierStats):
    @property
    def labelled_histogram(self) -> GroupedHistogram:
        return self.histogram(SCORE)

    @cached_property
    def confusion(self) -> Confusion:
        histogram = self.histogram(SCORE)
        # With four cells a group, counting is much quicker than the sort in `rebinned`.
        corner = histogram.group * 4 + histogram["label"] * 2 + histogram["served"]
        cases = histogram.cases.map(lambda each: group_sum(corner, each, 4 * len(self)))
        if self.caveats and cases.is_weighted:
            # Of 1,000 flagged cases, the 20 that were held out may by chance have no positive. Recall then reads 0,
            # from the many missed positives alone, and would seem precise.
            unseen = np.tile(self.caveats.unseen_squares(classes=2), 2).ravel()
            cases = Tally(cases.count, cases.weight, cases.squares + unseen)
        occupied = np.flatnonzero(np.maximum(cases.count, cases.squares))
        cell = MATRIX.pack(label=occupied // 2 % 2, served=occupied % 2)
        return Confusion(GroupedHistogram.of_cases(histogram.size, occupied // 4, cell, cases[occupied]), classes=2)

    @cached_property
    def auc(self) -> Estimate:
        plain = scores.auc(self.scores)
        if not self.caveats:
            return plain
        # An unseen mistake would be on the wrong side of about half of the other class.
        unflagged, flagged = self.caveats.unseen_squares(classes=2).T
        positives, negatives = self.scores.all_positives, self.scores.all_negatives
        unseen = divide(unflagged / 4 + flagged * (1 - plain.value) ** 2, positives.weight**2)
        variance = plain.variance + unseen + divide(flagged / 4, negatives.weight**2)
        wider = bounded(plain.value, variance, np.minimum(positives.effective, negatives.effective))
        return Estimate.deferred(plain.value, plain.cases, variance, lambda: wider.interval)

    @cached_property
    def scored(self) -> GroupedHistogram:
        """The cells of SCORE whose predictions have a score."""
        histogram = self.histogram(SCORE)
        return histogram.where(histogram["bin"] != NO_SCORE)

    @cached_property
    def scores(self) -> Scores:
        scored = self.scored
        return Scores(scores.with_positives(scored, scored["label"], score=scored["score"]).rebinned(scored["bin"]))

    @property
    def labelled_top(self) -> Floats:
        gaps = self.histogram(GAP_SCORES)
        if not len(gaps.cell):
            return super().labelled_top
        scored, highest = self.scored, group_max(gaps.group, gaps["bin"], len(self), -1)
        above = scored.total(scored.weight * (scored["bin"] > highest[scored.group]))
        return divide(above, scored.group_cases.weight + gaps.total(gaps["cases"])) * (highest >= 0)

    def calibration_histogram(self, group: int) -> GroupedHistogram:
        return self.scores.histogram.for_group(group)

    def score_histogram(self, group: int) -> Scores | None:
        return Scores(self.calibration_histogram(group)) if self.scored.group_cases.weight[group] else None

    def dummy_predictors(self, group: int) -> list[Predictor]:
        return dummy_predictors.for_binary(*self.class_shares(group), self.classes)


def _of_scores(metric: Callable[[Scores], Estimate]) -> Callable[[BinaryStats], Estimate]:
    return lambda stats: metric(stats.scores)


def _brier(stats: BinaryStats) -> Estimate:
    return bounded(*mean_of(stats.scored, stats.scored["squared_error"]))


def _selection_rate(stats: BinaryStats) -> Estimate:
    predictions = stats.histogram(PREDICTIONS)
    positive, with_class = (predictions.total(predictions[name]) for name in ("positive", "with_class"))
    cases = predictions.group_cases
    if not cases.is_weighted:
        return proportion(positive, with_class)
    cases = cases * divide(with_class, cases.weight)
    return weighted_proportion(cases * divide(positive, with_class), cases)


def _row_log_loss(cases: Cases) -> Floats:
    both_classes = np.column_stack([1 - cases.output, cases.output])
    return classifier.log_loss(classifier.probability_of_label(both_classes, cases.label))


def _row_jaccard(cases: Cases) -> Floats:
    either_positive = (cases.served == 1) | (cases.label == 1)
    return indicator(cases.served == cases.label, ~np.isnan(cases.label) & either_positive)


_F1 = Linearization(_row_jaccard, MEAN, lambda j: 2 * j / (1 + j), lambda a, b: 2 / ((1 + a) * (1 + b)))
"""F1 = 2J / (1 + J), so an experiment tests the Jaccard index J = TP / (TP + FP + FN), which is a plain proportion."""

# fmt: off
_METRICS = (
    *classifier.SHARED_METRICS,
    Metric("precision", "higher", "share", classifier.PRECISION_HELP,
           from_confusion(confusion.precision), binomial=True, estimable=True, needs=Needs(served=1),
           linearization=mean(lambda cases: np.where(cases.served == 1, cases.label, np.nan))),
    Metric("recall", "higher", "share", classifier.RECALL_HELP,
           from_confusion(confusion.recall), binomial=True, estimable=True, needs=Needs(negatives=False),
           linearization=mean(lambda cases: indicator(cases.served == 1, cases.label == 1))),
    Metric("specificity", "higher", "share", "Share of negatives that were predicted negative",
           from_confusion(confusion.specificity), binomial=True, estimable=True,
           linearization=mean(lambda cases: indicator(cases.served == 0, cases.label == 0))),
    Metric("false_omission_rate", "lower", "share", "Share of the cases predicted negative that were positive",
           from_confusion(confusion.false_omission_rate), binomial=True, reserved=False,
           needs=Needs(served=0, blocked=False),
           linearization=mean(lambda cases: np.where(cases.served == 0, cases.label, np.nan))),
    Metric("f1", "higher", "share", classifier.F1_HELP,
           from_confusion(confusion.f1), estimable=True, linearization=_F1),
    Metric("auc", "higher", "share", classifier.AUC_HELP,
           lambda stats: stats.auc, support=rarest_class_count, estimable=True, chance=0.5,
           error_bound=lambda stats: stats.auc_error_bound, linearization=from_scores(scores.auc_influences)),
    Metric("average_precision", "higher", "share", "Area under the precision-recall curve",
           _of_scores(scores.average_precision), support=rarest_class_count, estimable=True,
           linearization=from_scores(scores.average_precision_influences)),
    Metric("log_loss", "lower", "number", classifier.LOG_LOSS_HELP,
           lambda stats: stats.mean_log_loss(stats.scored), needs_probabilities=True, estimable=True,
           linearization=mean(_row_log_loss), unbounded_mean=True),
    Metric("brier", "lower", "share", "Mean squared difference between score and label",
           _brier, needs_probabilities=True, estimable=True,
           linearization=mean(lambda cases: (cases.output[:, 0] - cases.label) ** 2)),
    # Estimates without labels assume that calibration holds, so they cannot estimate calibration itself.
    Metric("calibration_error", "lower", "share",
           "Mean gap between score and positive rate, over ten equal ranges of the score",
           _of_scores(scores.calibration_error), needs_probabilities=True),
    Metric("positive_rate", None, "share", "Share of labels that are positive",
           from_confusion(confusion.positive_rate), estimable=True),
    Metric("selection_rate", None, "share", "Share of predictions that are positive, labelled or not",
           _selection_rate, binomial=True, needs_labels=False, reserved=False),
    Metric("calibration_ratio", None, "number", "Mean score divided by the positive rate. A calibrated model has 1",
           _of_scores(scores.calibration_ratio), needs_probabilities=True),
)
# fmt: on

_RECALL, _PREVALENCE = Share((TP,), among=POSITIVES), Share(POSITIVES)
_YOUDEN = Gap(_RECALL, Share((FP,), among=NEGATIVES))
_SEPARATION = Gap(Mean(Probe.LABEL, POSITIVES), Mean(Probe.LABEL, NEGATIVES))
_LOSS = Mean(SQUARED_ERROR, is_relative=True)
_PROXIES: dict[str, Proxy] = {
    "accuracy": Share((TN, TP)),
    "balanced_accuracy": _YOUDEN,
    "mcc": _YOUDEN,
    "precision": Share((TP,), among=(FP, TP)),
    "recall": _RECALL,
    "specificity": Share((TN,), among=NEGATIVES),
    "false_omission_rate": Share((FN,), among=(TN, FN)),
    "f1": Share((TP,), among=(FP, FN, TP)),
    "auc": _SEPARATION,
    "average_precision": Share((TP,)),  # unlike AUC, it moves with the share of positives
    "log_loss": _LOSS,
    "brier": _LOSS,
    "selection_rate": Share((1,), probe=Probe.PREDICTION),
}


class Binary(Classifier):
    answer_fields = ("score", "prediction")
    catalogue = with_proxies(_METRICS, _PREVALENCE, **_PROXIES)
    label_proxy = _PREVALENCE
    key_families = ("accuracy", "precision", "recall", "auc")
    leading_families = ("auc", "f1")
    has_positive_class = True
    sampling_stratum_count = 3

    @classmethod
    def is_key_family(cls, family: str) -> bool:
        return family.startswith(tuple(operating_points.FAMILIES)) or super().is_key_family(family)

    @property
    def built_in_metrics(self) -> list[Metric]:
        points = operating_points.point_metrics(self.false_positive_rates, self.top_shares, _SEPARATION)
        return [*self.catalogue, *points]

    @property
    def watched_metrics(self) -> list[str]:
        points = [metric.name for metric in self.metrics if metric.family in operating_points.FAMILIES]
        return [*super().watched_metrics, *points]

    def meaning_of(self, answer: object) -> Meaning | None:
        """A fraction is the score, and so is the second of two probabilities. A word is a class.

        A whole number is a class too, unless `scores` gives a scale on which it may be a score.
        """
        value, index = sole_value(answer)
        if type(value) is float or (type(value) is int and not self.scale.is_probability):
            return Meaning("score", index)
        if isinstance(value, str | int):
            return Meaning("prediction", index)
        if isinstance(value, list) and len(value) == 2 and all(type(p) in (int, float) and 0 <= p <= 1 for p in value):
            return Meaning("score", 1) if index is None and abs(sum(value) - 1) <= SUM_TOLERANCE else None
        return None

    def decode(self, reader: OutputReader) -> Outputs:
        """Reads each score and class served.

        If the event has `prediction`, that is the class served. Otherwise a score at or above the threshold is
        positive.
        """
        scale, score = self.scale, reader.numbers("score")
        valid = (
            "a probability from 0 to 1; for other scores, set `scores`" if scale.is_probability else "within `scores`"
        )
        for row in np.flatnonzero((score < scale.low) | (score > scale.high)).tolist():
            reader.reject(row, "bad_score", f"{reader.place('score')}: {score[row]} is not {valid}")
        named = reader.classes("prediction")
        by_score = np.isnan(named)
        reader.require(~(by_score & np.isnan(score)), "score", "prediction")
        threshold = reader.thresholds()
        served = np.where(by_score, score >= np.nan_to_num(threshold, nan=scale.middle), named)
        return Outputs(served, score[:, None], {"versions_without_threshold": by_score & np.isnan(threshold)})

    def sampling_strata(self, served: Array, output: Array) -> Array:
        """Sets apart the flagged cases, and the others with a high score. Rare positives are mostly among those."""
        return np.where(served == 1, 2, self.scale.to_unit(output[:, 0]) >= _HIGH_SCORE)

    def drift_values(self, served: Array, output: Array) -> Array:
        """Returns the score, or the class served if the prediction has no score."""
        return np.where(np.isnan(output[:, 0]), served, output[:, 0])

    def add_predictions(self, builder: DeltaBuilder, served: Ints, output: Array) -> None:
        builder.add(PREDICTIONS, with_class=1, positive=served)
        score = self.scale.to_unit(output[:, 0])
        if builder.units is not None:
            add_by_unit(builder, Probe.PREDICTION, _log_odds(score), stratum=served)
        scored = ~np.isnan(score)
        score = score[scored]
        builder.subset(scored).add(
            OUTPUT, bin=score_bin(score), served=served[scored], probability=score, by_segment=False
        )

    def add_labels(self, builder: DeltaBuilder, cases: Cases) -> None:
        score, label = self.scale.to_unit(cases.output[:, 0]), cases.label.astype(np.int64)
        unscored = np.isnan(score)
        bins, columns = np.where(unscored, NO_SCORE, score_bin(score)), _score_columns(np.nan_to_num(score), label)
        builder.add(SCORE, by_segment=True, bin=bins, label=label, served=cases.served, **columns)
        # The loss is the mean of two parts: the score's squared error, which moves with AUC, and 1 for a wrong class,
        # which moves with accuracy.
        wrong = cases.served != label
        add_losses(builder, TASK_LOSS, (np.where(unscored, wrong, (score - label) ** 2) + wrong) / 2)
        if builder.units is not None:
            add_by_unit(builder, Probe.LABEL, _log_odds(score), stratum=2 * label + cases.served)
            add_by_unit(builder, SQUARED_ERROR, (score - label) ** 2)

    def custom_strata(self, served: Array, output: Array) -> Ints:
        return strata_of(served, output, self.scale)

    def row_loss(self, cases: Cases) -> Floats:
        """Returns the distance from the label to the score, or to the class served if there is no score."""
        score = self.scale.to_unit(cases.output[:, 0])
        return np.abs(np.where(np.isnan(score), cases.served, score) - cases.label)

    def stats_by_group(self, cells: Cells) -> BinaryStats:
        return BinaryStats(cells, self.classes)

    def expected_cells(
        self, outputs: GroupedHistogram, chance: Floats, versions: Ints, baselines: Sequence[Confusion]
    ) -> Cells:
        """Splits each cell's predictions into expected negatives and expected positives."""
        label = np.repeat([0, 1], len(chance))
        cell = SCORE.pack(bin=np.tile(outputs["bin"], 2), label=label, served=np.tile(outputs["served"], 2))
        cases = outputs.cases.map(lambda each: np.concatenate([each * (1 - chance), each * chance]))
        per_row = _score_columns(np.tile(outputs.mean("probability"), 2), label)
        sums = sums_of(SCORE, cases, {name: cases.weight * column for name, column in per_row.items()})
        return collect(keys.pack(np.tile(versions[outputs.group], 2), SCORE, cell), sums)

    def output_bins(self, served: Ints, output: Array) -> Ints:
        score = self.scale.to_unit(output[:, 0])
        return np.where(np.isnan(score), NO_SCORE, score_bin(score))

    def bin_table(self, overall: Cells) -> BinTable:
        all_of, scored = overall.select(PREDICTIONS), counts_by_bin(overall, OUTPUT)
        if scored.rows.sum() >= all_of.count.sum():
            served = Counts(scored.keys | NO_SCORE, scored.rows)
        else:
            # These columns are weighted sums, so where rows have weights they give the rows only roughly.
            positive, with_class = (all_of.read(PREDICTIONS, name) for name in ("positive", "with_class"))
            rows = np.array([with_class - positive, positive]) * divide(all_of.count, all_of.cases.weight)
            served = Counts(bin_keys(all_of.versions, np.array([[0], [1]]), NO_SCORE).ravel(), np.rint(rows).ravel())
        unlabellable = counts_by_bin(overall, Stat.UNLABELLABLE, is_label=0)
        hits, misses = (counts_by_bin(overall, SCORE, label=label) for label in (1, 0))
        return BinTable.of(SCORE_EDGES, served, scored, unlabellable, hits, misses)

    def weighted_cells(self, cells: Cells, table: BinTable, weights: Floats, is_blocked: Bools) -> Cells:
        is_score = cells.holds(SCORE)
        bins = bin_keys(cells.versions, cells.read(SCORE, "served"), cells.read(SCORE, "bin"))
        is_imputed = is_score & table.look_up(is_blocked, bins) & (cells.read(SCORE, "label") == 0)
        if (weights != 1).any():
            cells = cells.reweighted(np.where(is_score, table.look_up(weights, bins), 1))
        return cells.where(~is_imputed)

    def lacks_labels_of(self, cells: Cells, groups: Ints, served: Ints) -> Bools:
        all_of, labelled = cells.select(PREDICTIONS), cells.select(SCORE)
        positive, with_class = (all_of.read(PREDICTIONS, name) for name in ("positive", "with_class"))
        first = keys.group_of(all_of.keys) * 2
        was_served = np.concatenate([first[with_class > positive], first[positive > 0] + 1])
        has_label = keys.group_of(labelled.keys) * 2 + labelled.read(SCORE, "served")
        return np.isin(groups * 2 + served, np.setdiff1d(was_served, has_label))

    def tie_breakers(self, output: Floats, threshold: float) -> Array:
        return np.hstack([output < threshold, output >= threshold])


def _log_odds(score: Floats) -> Floats:
    """Returns finite log-odds, which are 0 for a prediction with no score."""
    log_odds: Floats = np.nan_to_num(logit(np.clip(score, _MIN_CHANCE, 1 - _MIN_CHANCE)))
    return log_odds


def _score_columns(score: Floats, label: Ints) -> dict[str, Floats]:
    log_loss = classifier.log_loss(np.where(label, score, 1 - score))
    return {"score": score, "log_loss": log_loss, "squared_error": (score - label) ** 2}
