"""Some cells, read as the groups they describe. What several metrics share is computed once."""

from functools import cached_property

import numpy as np

from monitor.aggregates.cells import CELL_MASK, SEGMENT_SHIFT, VERSION_SHIFT, Cells, Stat
from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Floats, Ints, run_starts
from monitor.stats import scores
from monitor.stats.confusion import Confusion
from monitor.stats.intervals import Estimate
from monitor.tasks import classifiers, regression


class GroupedStats:
    """A group is one version in one segment (0 for all traffic). Every array here has an entry per group."""

    def __init__(self, cells: Cells, task: str | None, classes: int = 2) -> None:
        self.cells = cells
        self.task = task
        self.classes = classes
        first = run_starts(cells.keys >> VERSION_SHIFT)
        heads = cells.where(first)
        self.segments: Ints = heads.keys >> SEGMENT_SHIFT
        self.versions: Ints = heads.versions
        self._group = np.cumsum(first) - 1
        self._stats = cells.stats.astype(np.uint8)
        self._rows: dict[Stat, GroupedHistogram] = {}

    def __len__(self) -> int:
        return len(self.versions)

    def rows(self, stat: Stat) -> GroupedHistogram:
        if stat not in self._rows:
            at = np.flatnonzero(self._stats == int(stat))
            cell, sums = self.cells.keys[at] & CELL_MASK, self.cells.sums.take(at, axis=1)
            self._rows[stat] = GroupedHistogram(len(self), self._group[at], cell, sums)
        return self._rows[stat]

    @cached_property
    def groups(self) -> dict[tuple[int, int], int]:
        """The position of each (version, segment)."""
        return {key: at for at, key in enumerate(zip(self.versions.tolist(), self.segments.tolist(), strict=True))}

    @property
    def predictions(self) -> Floats:
        return self.rows(Stat.PREDICTIONS).n

    @property
    def labelled(self) -> Floats:
        counted_by = {"binary": Stat.SCORE, "multiclass": Stat.CONFUSION, "regression": Stat.ERROR}
        return self.rows(counted_by.get(self.task or "", Stat.LABELLED)).n

    @cached_property
    def confusion(self) -> Confusion:
        if self.task == "binary":
            return Confusion(classifiers.binary_matrix(self.rows(Stat.SCORE)), 2)
        return Confusion(self.rows(Stat.CONFUSION), self.classes)

    @cached_property
    def scored(self) -> GroupedHistogram:
        return classifiers.scored(self.rows(Stat.SCORE))

    @cached_property
    def scores(self) -> scores.Scores:
        """For a multiclass model, each class against the rest."""
        if self.task == "binary":
            return classifiers.binary_scores(self.scored)
        return classifiers.class_scores(self.rows(Stat.CLASS_SCORE), self.classes)

    @cached_property
    def auc(self) -> Estimate:
        """For a multiclass model, an entry per group and class."""
        return scores.auc(self.scores)

    @cached_property
    def auc_error_bound(self) -> Floats:
        return scores.auc_error_bound(self.scores)

    @property
    def errors(self) -> GroupedHistogram:
        return self.rows(Stat.ERROR)

    @cached_property
    def absolute_errors(self) -> GroupedHistogram:
        return regression.absolute(self.errors)

    @cached_property
    def mse(self) -> Estimate:
        return regression.mse(self.errors, self.absolute_errors)

    @cached_property
    def labels(self) -> regression.Labels:
        return regression.Labels(self.rows(Stat.LABEL), self.rows(Stat.LABEL_REST))
