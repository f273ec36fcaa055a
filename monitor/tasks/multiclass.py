"""The multiclass task: a prediction has a class, a probability for each class or both, and its label is one class.

Precision, recall and F1 come from the confusion matrix. Log loss, top-k accuracy and AUC need the probabilities, and
leave out the predictions that have none.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.bins import COARSE_SCORE_EDGES, NO_SCORE, SCORE_EDGES, score_bin
from monitor.aggregates.cells import Cells, collect, merge, sums_of
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import TASK_LOSS, Stat, add_losses
from monitor.aggregates.units import Probe, add_by_unit
from monitor.core.arrays import Array, Bools, Floats, Ints, divide, group_sum, ratio
from monitor.stats import confusion, scores
from monitor.stats.confusion import MATRIX, Confusion
from monitor.stats.design_effects import Mean, Share
from monitor.stats.intervals import Estimate, bounded, weighted_proportion
from monitor.stats.linearization import Cases, from_matrix, indicator, mean
from monitor.stats.scores import Scores
from monitor.tasks import classifier, dummy_predictors
from monitor.tasks.base import SUM_TOLERANCE, Meaning, OutputReader, Outputs, sole_value
from monitor.tasks.caveats import Needs
from monitor.tasks.classifier import (
    OUTPUT,
    Classifier,
    ClassifierStats,
    counts_by_bin,
    from_confusion,
    rarest_class_count,
)
from monitor.tasks.metric import Metric, Predictor, with_proxies
from monitor.tasks.strata import BinTable, Counts, bin_keys

CONFUSION = Statistic(code=5, bits=MATRIX.fields)
TRUE_CLASS = Statistic(code=6, bits={"bin": 12}, columns=("log_loss",))
"""The labelled predictions, by the probability that they gave to the label."""
RANK = Statistic(code=7, bits={"rank": 10})
"""The labelled predictions, by the label's rank among the probabilities. The most probable class has rank 0."""
CLASS_SCORE = Statistic(code=8, bits={"class_index": 10, "bin": 12, "is_label": 1})
"""One row per labelled prediction and class, for the AUC of each class against the rest."""
CONFIDENCE = Statistic(code=18, bits={"bin": 12, "is_right": 1})
"""The labelled predictions, by the probability of the class served."""
SERVED = Statistic(code=19, bits={"served": 10})
"""All predictions, labelled or not, by the class served. A state of format 1 has none of these cells."""
BY_OUTPUT = Statistic(code=23, bits={"served": 10, "bin": 9, "is_right": 1, "rank": 4}, columns=("log_loss",))
"""The labelled predictions, by class served and confidence. Their weights by score are worked out on these cells.

Predictions that were read before this statistic existed are not in it.
"""
_NO_CONFIDENCE, _LAST_RANK = 511, 15
"""In BY_OUTPUT, the bin of a prediction without probabilities, and the rank that stands for all later ones."""
LOG_LOSS = Probe.FIRST_OF_TASK
"""Probe.LABEL has the stratum 1 for a right class, and the label's index as y. Probe.PREDICTION has the confidence."""

MANY_CLASSES = 32
"""With more classes, AUC uses coarser bins and is not kept by segment, since its cells grow with classes times bins."""


class MulticlassStats(ClassifierStats):
    @property
    def labelled_histogram(self) -> GroupedHistogram:
        return self.histogram(CONFUSION)

    @cached_property
    def confusion(self) -> Confusion:
        return Confusion(self.histogram(CONFUSION), len(self.classes))

    @cached_property
    def scores(self) -> Scores:
        """Each class against the rest. With 3 classes, class c of group g is entry 3g + c here and in `auc`."""
        histogram, classes = self.histogram(CLASS_SCORE), len(self.classes)
        summed = scores.with_positives(histogram, histogram["is_label"])
        group = histogram.group * classes + histogram["class_index"]
        return Scores(replace(summed, size=len(self) * classes, group=group).rebinned(histogram["bin"]))

    def calibration_histogram(self, group: int) -> GroupedHistogram:
        histogram = self.histogram(CONFIDENCE).for_group(group)
        return scores.with_positives(histogram, histogram["is_right"]).rebinned(histogram["bin"])

    def class_estimates(self, group: int) -> dict[str, tuple[Estimate, Floats | None]]:
        matrix, classes, every_class = self.confusion.for_group(group), len(self.classes), slice(None)
        entries = slice(group * classes, (group + 1) * classes)
        served = self.histogram(SERVED).for_group(group)
        selected = served.cases.map(lambda each: group_sum(served["served"], each, classes))

        def where_known(estimate: Estimate, needs: Needs) -> Estimate:
            is_unknown = bool(self.caveats and self.caveats.against(needs)[group])
            return estimate.undefined_where(np.full(classes, is_unknown))

        return {
            "precision": (where_known(confusion.precision(matrix, every_class).at(0), Needs()), None),
            "recall": (where_known(confusion.recall(matrix, every_class).at(0), Needs()), None),
            "f1": (where_known(confusion.f1(matrix, every_class).at(0), Needs()), None),
            "auc": (where_known(self.auc.at(entries), Needs(unweighted=True)), self.auc_error_bound[entries]),
            "selection_rate": (weighted_proportion(selected, served.group_cases[np.zeros(classes, np.int64)]), None),
        }

    def dummy_predictors(self, group: int) -> list[Predictor]:
        actual, _ = self.class_shares(group)
        return dummy_predictors.for_multiclass(actual, self.classes, self.cutoffs)


def _rank_of_label(probabilities: Floats, of_label: Floats, label: Array) -> Ints:
    """Ranks from 0. Among equal probabilities the later class ranks higher, as in scikit-learn's top-k accuracy."""
    later, of_label = np.arange(probabilities.shape[1]) > label[:, None], of_label[:, None]
    rank: Ints = ((probabilities > of_label) | (probabilities == of_label) & later).sum(axis=1)
    return rank


def _macro(stats: MulticlassStats, share_actual: float) -> Estimate:
    """Averages a metric over the classes. Where labels are adjusted, each class may lack a heavy mistake by chance."""
    plain = confusion.macro(stats.confusion, share_actual)
    if not stats.caveats:
        return plain
    sizes, heaviest = stats.confusion.actual, stats.caveats.unseen_squares(len(stats.classes)).max(axis=1)
    effects = divide(np.full(sizes.shape, 0.5), sizes * np.count_nonzero(sizes, axis=1, keepdims=True))
    variance = plain.variance + heaviest * (effects**2).sum(axis=1)
    wider = bounded(plain.value, np.where(np.isnan(plain.low), np.nan, variance), plain.cases)
    return Estimate.deferred(plain.value, plain.cases, variance, lambda: wider.interval)


def _accuracy_at_k(stats: MulticlassStats, k: int) -> Estimate:
    ranks = stats.histogram(RANK)
    return weighted_proportion(ranks.cases_where(ranks["rank"] < k), ranks.group_cases)


def _row_in_top_k(cases: Cases, k: int) -> Floats:
    of_label = classifier.probability_of_label(cases.output, cases.label)
    return indicator(_rank_of_label(cases.output, of_label, cases.label) < k, ~np.isnan(of_label))


def _row_log_loss(cases: Cases) -> Floats:
    return classifier.log_loss(classifier.probability_of_label(cases.output, cases.label))


_AVERAGED = {
    "precision": (0, classifier.PRECISION_HELP),
    "recall": (1, classifier.RECALL_HELP),
    "f1": (0.5, classifier.F1_HELP),
}
"""The metrics that are averaged over the classes, each with its `share_actual` for `confusion.macro`."""

# fmt: off
_METRICS = (
    *classifier.SHARED_METRICS,
    *(Metric(name, "higher", "share", text, partial(_macro, share_actual=share),
             support=rarest_class_count, estimable=True,
             linearization=from_matrix(partial(confusion.macro_gradient, share_actual=share)))
      for name, (share, text) in _AVERAGED.items()),
    *(Metric(f"{name}_weighted", "higher", "share", f"Mean {name} of the classes, weighted by their number of labels",
             from_confusion(confusion.weighted, share), estimable=True)
      for name, (share, _) in _AVERAGED.items()),
    *(Metric(f"{name}_micro", "higher", "share", f"The {name} of all classes pooled, which equals accuracy",
             from_confusion(confusion.accuracy), estimable=True)
      for name in _AVERAGED),
    # Only the probability of the class served is calibrated, so these three cannot be estimated without labels.
    Metric("auc", "higher", "share", classifier.AUC_HELP,
           lambda stats: scores.macro_auc(stats.auc, len(stats.classes)), support=rarest_class_count, chance=0.5,
           needs=Needs(unweighted=True)),
    Metric("log_loss", "lower", "number", classifier.LOG_LOSS_HELP,
           lambda stats: stats.mean_log_loss(stats.histogram(TRUE_CLASS)),
           linearization=mean(_row_log_loss), unbounded_mean=True),
    Metric("accuracy_at_k", "higher", "share", "Share of labels that are among the k most probable classes",
           _accuracy_at_k, binomial=True, linearization=mean(_row_in_top_k)),
)
# fmt: on
_LOSS = Mean(LOG_LOSS, is_relative=True)


class Multiclass(Classifier):
    answer_fields = ("probabilities", "prediction")
    catalogue = with_proxies(_METRICS, Share(hits=(1,)), auc=_LOSS, log_loss=_LOSS)
    label_proxy = Mean(Probe.LABEL)
    key_families = ("accuracy", "f1", "log_loss")
    leading_families = ("accuracy",)
    class_metrics = ("precision", "recall", "f1", "auc", "selection_rate")
    output_kind = "categorical"

    def meaning_of(self, answer: object) -> Meaning | None:
        """A list of numbers is the probabilities, and a single value is the class."""
        value, index = sole_value(answer)
        if isinstance(value, list):
            return Meaning("probabilities", index) if set(map(type, value)) <= {int, float} else None
        return Meaning("prediction", index) if isinstance(value, str | int | float) else None

    def decode(self, reader: OutputReader) -> Outputs:
        """Reads the probabilities, and the class served: `prediction` if given, and otherwise the most probable class.

        Probabilities that do not sum to 1 still choose the class. They are then dropped, with a data warning.
        """
        probabilities = reader.probabilities()
        for row in np.flatnonzero(((probabilities < 0) | (probabilities > 1)).any(axis=1)).tolist():
            reader.reject(row, "bad_probabilities", "a probability is outside 0 to 1")
        given = ~np.isnan(probabilities).all(axis=1)
        probabilities = np.clip(np.nan_to_num(probabilities), 0, 1)
        named = reader.classes("prediction")
        reader.require(probabilities.any(axis=1) | ~np.isnan(named), "probabilities", "prediction")
        served = np.where(np.isnan(named), probabilities.argmax(axis=1), named)
        sums_to_one = np.abs(probabilities.sum(axis=1) - 1) <= SUM_TOLERANCE
        probabilities[~sums_to_one] = np.nan
        return Outputs(served, probabilities, {"probabilities_not_summing_to_1": given & ~sums_to_one})

    def output_dtype(self, max_cutoff: int) -> tuple[str, tuple[int]]:
        return "<f8", (len(self.classes),)

    def drift_values(self, served: Array, output: Array) -> Array:
        return served

    def add_predictions(self, builder: DeltaBuilder, served: Ints, output: Array) -> None:
        builder.add(Stat.PREDICTIONS)
        if builder.units is not None:
            add_by_unit(builder, Probe.PREDICTION, np.nan_to_num(_probability_of(served, output)))
        builder.add(SERVED, served=served, by_segment=False)
        given = ~np.isnan(output[:, 0])
        confidence = _probability_of(served[given], output[given])
        bins = score_bin(confidence, COARSE_SCORE_EDGES)
        builder.subset(given).add(OUTPUT, bin=bins, served=served[given], probability=confidence, by_segment=False)

    def add_labels(self, builder: DeltaBuilder, cases: Cases) -> None:
        label, served = cases.label.astype(np.int64), cases.served
        builder.add(CONFUSION, label=label, served=served)
        add_losses(builder, TASK_LOSS, (served != label).astype(np.float64))
        add_by_unit(builder, Probe.LABEL, label, stratum=served == label)

        given = ~np.isnan(cases.output[:, 0])
        builder, probabilities, label, served = builder.subset(given), cases.output[given], label[given], served[given]
        confidence = score_bin(_probability_of(served, probabilities), COARSE_SCORE_EDGES)
        builder.add(CONFIDENCE, bin=confidence, is_right=served == label, by_segment=False)
        of_label = _probability_of(label, probabilities)
        log_loss = classifier.log_loss(of_label)
        builder.add(TRUE_CLASS, bin=score_bin(of_label), log_loss=log_loss)
        add_by_unit(builder, LOG_LOSS, log_loss)
        builder.add(RANK, rank=_rank_of_label(probabilities, of_label, label))

        size, classes = probabilities.shape
        few, class_index = classes <= MANY_CLASSES, np.tile(np.arange(classes), size)
        bins = score_bin(probabilities.ravel(), SCORE_EDGES if few else COARSE_SCORE_EDGES)
        is_label, per_class = class_index == label.repeat(classes), builder.subset(np.arange(size).repeat(classes))
        per_class.add(CLASS_SCORE, class_index=class_index, bin=bins, is_label=is_label, by_segment=few)

    def add_labels_by_output(self, builder: DeltaBuilder, cases: Cases) -> None:
        label, served = cases.label.astype(np.int64), cases.served
        of_label = _probability_of(label, cases.output)
        builder.add(
            BY_OUTPUT,
            served=served,
            bin=np.minimum(self.output_bins(served, cases.output), _NO_CONFIDENCE),
            is_right=served == label,
            rank=np.minimum(_rank_of_label(cases.output, of_label, label), _LAST_RANK),
            log_loss=np.nan_to_num(classifier.log_loss(of_label)),
        )

    def output_bins(self, served: Ints, output: Array) -> Ints:
        confidence = _probability_of(served, output)
        return np.where(np.isnan(confidence), NO_SCORE, score_bin(confidence, COARSE_SCORE_EDGES))

    def bin_table(self, overall: Cells) -> BinTable:
        all_of, labelled = overall.select(SERVED), overall.select(BY_OUTPUT)
        served = Counts(bin_keys(all_of.versions, all_of.read(SERVED, "served"), NO_SCORE), all_of.count)
        bins, is_right = _bin_keys(labelled), labelled.read(BY_OUTPUT, "is_right")
        hits, misses = (Counts(bins, labelled.count * (is_right == side)) for side in (1, 0))
        unlabellable = counts_by_bin(overall, Stat.UNLABELLABLE, is_label=0)
        return BinTable.of(COARSE_SCORE_EDGES, served, counts_by_bin(overall, OUTPUT), unlabellable, hits, misses)

    def weighted_cells(self, cells: Cells, table: BinTable, weights: Floats, is_blocked: Bools) -> Cells:
        """Weights BY_OUTPUT, and carries its weights over to the statistics that lack the confidence.

        The mistakes of one class served share their weight, whatever their labels. CLASS_SCORE cannot be weighted.
        """
        labelled = cells.select(BY_OUTPUT)
        factor = table.look_up(weights, _bin_keys(labelled))
        is_changed = np.isin(cells.versions, labelled.versions[factor != 1])
        changed, labelled = cells.where(is_changed), labelled.reweighted(factor)
        labelled = labelled.where(np.isin(labelled.versions, changed.versions))
        scored = labelled.where(labelled.read(BY_OUTPUT, "bin") != _NO_CONFIDENCE)
        matrix, ranks, confidences = (changed.select(each) for each in (CONFUSION, RANK, CONFIDENCE))
        served, label = (matrix.read(CONFUSION, name) for name in ("served", "label"))
        is_replaced = np.isin(cells.statistic_codes, [each.code for each in (CONFUSION, RANK, CONFIDENCE, TRUE_CLASS)])
        loss_bins = score_bin(np.exp(-np.maximum(divide(scored.read(BY_OUTPUT, "log_loss"), scored.cases.weight), 0)))
        return merge(
            [
                cells.where(~(is_replaced & is_changed)),
                _weighted_like(matrix, labelled, served=served, is_right=served == label),
                _weighted_like(ranks, scored, rank=np.minimum(ranks.read(RANK, "rank"), _LAST_RANK)),
                _weighted_like(
                    confidences, scored, **{name: confidences.read(CONFIDENCE, name) for name in CONFIDENCE.fields}
                ),
                collect(keys.with_group(keys.pack(0, TRUE_CLASS, loss_bins), keys.group_of(scored.keys)), scored.sums),
            ]
        )

    def row_loss(self, cases: Cases) -> Floats:
        """Returns 1 less the probability of the label. Without probabilities, it is 1 for a wrong class."""
        of_label = classifier.probability_of_label(cases.output, cases.label)
        return np.where(np.isnan(of_label), cases.served != cases.label, 1 - of_label)

    def stats_by_group(self, cells: Cells) -> MulticlassStats:
        return MulticlassStats(cells, self.classes, self.cutoffs)

    def expected_cells(
        self, outputs: GroupedHistogram, chance: Floats, versions: Ints, baselines: Sequence[Confusion]
    ) -> Cells:
        chances = np.split(chance, outputs.group.searchsorted(np.arange(1, len(versions))))
        return merge(
            self._expected_matrix(outputs.for_group(at), chances[at], version, baselines[at])
            for at, version in enumerate(versions.tolist())
        )

    def _expected_matrix(self, outputs: GroupedHistogram, chance: Floats, version: int, baseline: Confusion) -> Cells:
        """Builds one version's expected confusion matrix.

        The wrong predictions of each class served are spread over the true classes as they were in the baseline. If
        that class was never served wrongly in the baseline, they are spread as all the baseline's mistakes were.
        """
        classes = baseline.classes
        off_diagonal = 1 - np.eye(classes)
        shares = np.zeros((classes, classes))
        shares[baseline.label, baseline.served] = baseline.histogram.weight / baseline.cases.typical_weight
        shares *= off_diagonal
        shares = np.where(shares.any(axis=0), shares, (shares.sum(axis=1, keepdims=True) + 1) * off_diagonal)

        def spread(by_cell: Floats) -> Floats:
            right = group_sum(outputs["served"], by_cell * chance, classes)
            wrong = group_sum(outputs["served"], by_cell, classes) - right
            matrix: Floats = shares * ratio(np.maximum(wrong, 0), shares.sum(axis=0)) + np.diag(right)
            return matrix

        cases = outputs.cases.map(spread)
        label, served = np.nonzero(cases.count)
        cell = CONFUSION.pack(label=label, served=served)
        return Cells(keys.pack(version, CONFUSION, cell), sums_of(CONFUSION, cases[label, served], {}))


def _bin_keys(labelled: Cells) -> Ints:
    bins = labelled.read(BY_OUTPUT, "bin")
    return bin_keys(
        labelled.versions, labelled.read(BY_OUTPUT, "served"), np.where(bins == _NO_CONFIDENCE, NO_SCORE, bins)
    )


def _weighted_like(cells: Cells, weighted: Cells, **fields: Array) -> Cells:
    """Gives cells the Σw and Σw² of the cells of BY_OUTPUT that have the same group and the same `fields`."""
    own = keys.with_group(BY_OUTPUT.pack(**fields).astype(np.int64), keys.group_of(cells.keys))
    same = BY_OUTPUT.pack(**{name: weighted.read(BY_OUTPUT, name) for name in fields})
    _, at = np.unique(np.concatenate([own, keys.with_group(same, keys.group_of(weighted.keys))]), return_inverse=True)
    of_own, size = at[: len(own)], len(at)
    rows, wanted = (
        group_sum(of_own, cells.count, size),
        weighted.cases.map(lambda each: group_sum(at[len(own) :], each, size)),
    )
    factor, squares = divide(wanted.weight, rows)[of_own], divide(wanted.squares, rows)[of_own]
    return cells.reweighted(factor, divide(squares, factor**2))


def _probability_of(class_index: Ints, probabilities: Floats) -> Floats:
    return np.take_along_axis(probabilities, class_index[:, None], axis=1)[:, 0]
