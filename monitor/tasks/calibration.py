"""The labels that a classifier's probabilities would have, were they calibrated as in the baseline.

They are made into ordinary cells with fractional counts, so that the usual formulas give the estimated metrics.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression

from monitor.aggregates.cells import EMPTY, STAT_SHIFT, VERSION_SHIFT, Cells, Stat, collect, merge
from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Floats, Ints, group_sum, ratio
from monitor.stats.confusion import CLASS_BITS, Confusion
from monitor.tasks.catalogue import Metric
from monitor.tasks.classifiers import score_sums
from monitor.tasks.grouped import GroupedStats

MIN_OF_EACH = 10
"""Of positives and negatives, or of right and wrong classes."""


def can_estimate(metric: Metric, task: str | None) -> bool:
    """Not calibration, which the estimates assume; and with several classes, only what the class served decides."""
    return metric.estimable and task in ("binary", "multiclass")


@dataclass(frozen=True)
class _Curve:
    """By bin, the chance of a positive, or that the class served is right."""

    bins: Ints
    chances: Floats
    mistakes: Confusion


class Calibration:
    """A version that the baseline has too little of takes the curve of all versions together."""

    def __init__(self, baseline: Cells, task: str, classes: int) -> None:
        self._task, self._classes = task, classes
        overall = baseline.overall()
        sample = GroupedStats(merge([overall.pooled(), overall]), task, classes)
        curves = {version: _fit(sample, at) for at, version in enumerate(sample.versions.tolist())}
        self._curves = {version: curve for version, curve in curves.items() if curve}

    def expected(self, cells: Cells) -> Cells:
        """For all traffic, without the segments."""
        sample, parts = GroupedStats(cells.overall().of(Stat.OUTPUT), self._task), [EMPTY]
        for at, version in enumerate(sample.versions.tolist()):
            if curve := self._curves.get(version) or self._curves.get(0):
                outputs = sample.rows(Stat.OUTPUT).of(at)
                chance = np.interp(outputs.cell >> CLASS_BITS, curve.bins, curve.chances)
                found = _scores(outputs, chance) if self._task == "binary" else _confusion(outputs, chance, curve)
                parts.append(Cells(found.keys | version << VERSION_SHIFT, found.sums))
        return merge(parts).settled()


def _fit(sample: GroupedStats, at: int) -> _Curve | None:
    if sample.task == "binary":
        rows = sample.scores.rows.of(at)
    else:
        rows = sample.rows(Stat.CONFIDENCE).of(at)
        rows = rows.regroup(rows.cell >> 1, rows.count, rows.count * (rows.cell & 1))
    count, hits = rows.sums[:2]
    if min(hits.sum(), (count - hits).sum()) < MIN_OF_EACH:
        return None
    return _Curve(rows.cell, isotonic_regression(hits / count, weights=count).x, sample.confusion.of(at))


def _served(outputs: GroupedHistogram) -> Ints:
    return outputs.cell & (1 << CLASS_BITS) - 1


def _scores(outputs: GroupedHistogram, chance: Floats) -> Cells:
    label = np.repeat([0, 1], len(chance))
    cell = np.tile(outputs.cell >> CLASS_BITS << 2 | _served(outputs), 2) | label << 1
    count = np.concatenate([outputs.count * (1 - chance), outputs.count * chance])
    sums = count * np.array([np.ones(len(label)), *score_sums(np.tile(outputs.mean(), 2), label)])
    return collect(Stat.SCORE << STAT_SHIFT | cell, sums)


def _confusion(outputs: GroupedHistogram, chance: Floats, curve: _Curve) -> Cells:
    """A class's mistakes are shared out as in the baseline; if it made none there, as all mistakes were."""
    known, classes = curve.mistakes, curve.mistakes.classes
    right = group_sum(_served(outputs), outputs.count * chance, classes)
    wrong = group_sum(_served(outputs), outputs.count, classes) - right
    shares = known.matrix(0) * (1 - np.eye(classes))
    shares = np.where(shares.any(axis=0), shares, (shares.sum(axis=1, keepdims=True) + 1) * (1 - np.eye(classes)))
    matrix = shares * ratio(np.maximum(wrong, 0), shares.sum(axis=0)) + np.diag(right)
    label, served = np.nonzero(matrix)
    sums = np.zeros((4, len(label)))
    sums[0] = matrix[label, served]
    return Cells(Stat.CONFUSION << STAT_SHIFT | label << CLASS_BITS | served, sums)
