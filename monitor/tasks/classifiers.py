"""Classifiers: what a labelled prediction adds to the cells, and how those cells are read back."""

import numpy as np

from monitor.aggregates.bins import COARSE_SCORE_EDGES, NO_SCORE, SCORE_EDGES, score_bin
from monitor.aggregates.cells import Stat
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Array, Floats, Ints
from monitor.stats.confusion import CLASS_BITS
from monitor.stats.scores import Scores
from monitor.tasks import losses

MANY_CLASSES = 32
"""Above this, AUC uses coarser bins and is not kept by segment: its state grows with classes times bins."""
LOG_LOSS, SQUARED_ERROR = 2, 3
_EPSILON = np.finfo(np.float64).eps
_BIN_BITS = 12


def log_loss(probability_of_truth: Array) -> Floats:
    """Clipped as scikit-learn clips, so that a certain mistake costs 36 and not infinity."""
    loss: Floats = -np.log(np.clip(probability_of_truth, _EPSILON, 1 - _EPSILON))
    return loss


def binary_bin(score: Floats) -> Ints:
    return np.where(np.isnan(score), NO_SCORE, score_bin(score))


def score_sums(score: Floats, label: Ints) -> tuple[Floats, Floats, Floats]:
    return score, log_loss(np.where(label, score, 1 - score)), (score - label) ** 2


def tally_binary(where: DeltaBuilder, score: Floats, served: Ints, label: Ints) -> None:
    where.add(Stat.SCORE, binary_bin(score) << 2 | label << 1 | served, *score_sums(np.nan_to_num(score), label))
    wrong = served != label
    # The score's error moves with AUC, and a wrong class with the metrics of the threshold.
    losses.tally(where, losses.OF_TASK, (np.where(np.isnan(score), wrong, (score - label) ** 2) + wrong) / 2)


def tally_outputs(where: DeltaBuilder, outputs: Floats, served: Ints) -> None:
    """`outputs` has a column for a binary model's score, or one for each class."""
    given = ~np.isnan(outputs[:, 0])
    outputs, served = outputs[given], served[given]
    binary = outputs.shape[1] == 1
    probability = outputs[:, 0] if binary else _confidence(outputs, served)
    bins = score_bin(probability, SCORE_EDGES if binary else COARSE_SCORE_EDGES)
    where.of(given).add(Stat.OUTPUT, bins << CLASS_BITS | served, probability, by_segment=False)


def _confidence(probabilities: Floats, served: Ints) -> Floats:
    return np.take_along_axis(probabilities, served[:, None], axis=1)[:, 0]


def binary_matrix(rows: GroupedHistogram) -> GroupedHistogram:
    return rows.regroup((rows.cell >> 1 & 1) << CLASS_BITS | rows.cell & 1, rows.count)


def scored(rows: GroupedHistogram) -> GroupedHistogram:
    return rows.where(rows.cell >> 2 != NO_SCORE)


def binary_scores(rows: GroupedHistogram) -> Scores:
    return Scores(rows.regroup(rows.cell >> 2, rows.count, rows.count * (rows.cell >> 1 & 1), rows.sums[1]))


def rank_of_truth(probabilities: Floats, truth: Floats, label: Array) -> Ints:
    """From 0. Among equal probabilities the later class ranks higher, as in scikit-learn's top-k accuracy."""
    later = np.arange(probabilities.shape[1]) > label
    rank: Ints = ((probabilities > truth) | (probabilities == truth) & later).sum(axis=1)
    return rank


def tally_multiclass(where: DeltaBuilder, probabilities: Floats, served: Ints, label: Ints) -> None:
    where.add(Stat.CONFUSION, label << CLASS_BITS | served)
    losses.tally(where, losses.OF_TASK, (served != label).astype(np.float64))

    given = ~np.isnan(probabilities[:, 0])
    confidence = score_bin(_confidence(probabilities[given], served[given]), COARSE_SCORE_EDGES)
    where.of(given).add(Stat.CONFIDENCE, confidence << 1 | (served == label)[given], by_segment=False)
    where, probabilities, label = where.of(given), probabilities[given], label[given, None]
    size, classes = probabilities.shape
    column = np.arange(classes)
    truth = np.take_along_axis(probabilities, label, axis=1)
    where.add(Stat.TRUE_CLASS, score_bin(truth[:, 0]), log_loss(truth[:, 0]))
    where.add(Stat.RANK, rank_of_truth(probabilities, truth, label))

    few = classes <= MANY_CLASSES
    bins = score_bin(probabilities, SCORE_EDGES if few else COARSE_SCORE_EDGES)
    cell = (column << _BIN_BITS | bins) << 1 | (column == label)
    where.of(np.repeat(np.arange(size), classes)).add(Stat.CLASS_SCORE, cell.ravel(), by_segment=few)


def class_scores(rows: GroupedHistogram, classes: int) -> Scores:
    """One against the rest: class c of group g becomes group g * classes + c."""
    group = rows.group * classes + (rows.cell >> _BIN_BITS + 1)
    apart = GroupedHistogram(rows.size * classes, group, rows.cell & ((2 << _BIN_BITS) - 1), rows.sums)
    return Scores(apart.regroup(apart.cell >> 1, apart.count, apart.count * (apart.cell & 1)))
