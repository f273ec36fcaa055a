"""What predictions and their facts add to the buckets.

It depends on nothing but the records, so an event applies contribution(after) - contribution(before), and early,
corrected and retracted outcomes need no cases of their own.
"""

import numpy as np

from monitor.aggregates.deltas import CellDeltas, DeltaBuilder
from monitor.aggregates.statistics import Stat
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Bools, Floats
from monitor.join.codebook import Codebook, SettingsVersion
from monitor.join.outcomes import EffectiveOutcomes, KeyedRecords
from monitor.tasks.base import NO_GRADES, Grades
from monitor.tasks.values import add_values


class Contribution:
    def __init__(self, settings: ModelSettings, codebook: Codebook) -> None:
        self._settings = settings
        self._task = settings.ml_task
        self._negative_if_absent = settings.labels.absent == "negative"
        self._assumes = self._negative_if_absent or any(value.zero_if_absent for value in codebook.values)
        self._bucket = settings.timing.bucket
        self._codebook = codebook

    def of_predictions(self, predictions: Array, rows: list[CellDeltas]) -> None:
        """The part that no outcome changes."""
        where = self._tally(predictions, rows, 1)
        where.add_by_feature(Stat.FEATURE)
        self._task.add_predictions(where, predictions["served"].astype(np.int64), predictions["output"])

    def of_outcomes(self, predictions: KeyedRecords, facts: KeyedRecords, rows: list[CellDeltas], sign: int) -> None:
        if not len(predictions.entry) or not (len(facts.entry) or self._assumes):
            return
        for code in np.unique(predictions.records["epoch"]).tolist():
            epoch = self._codebook.epochs[code]
            chosen = predictions.where(predictions.records["epoch"] == code)
            standing = EffectiveOutcomes(chosen, facts, epoch.wait, self._settings)
            where = self._tally(chosen.records, rows, sign)
            if self._task.has_labels:
                self._of_labels(standing, where, epoch)
            self._of_values(standing, where, epoch)

    def _tally(self, predictions: Array, rows: list[CellDeltas], sign: int) -> DeltaBuilder:
        starts = predictions["ts"] // self._bucket * self._bucket
        versions, segments = predictions["version"].astype(np.int64), predictions["segments"].astype(np.int64)
        return DeltaBuilder(starts, versions, segments, predictions["bins"], rows, sign)

    def _of_labels(self, standing: EffectiveOutcomes, where: DeltaBuilder, epoch: SettingsVersion) -> None:
        labels, grades = standing.labels(), standing.grades()

        def add(chosen: Bools, label: Floats, grades: Grades, imputed: bool) -> None:
            if len(label):
                served, output = standing.predictions["served"][chosen], standing.predictions["output"][chosen]
                cases = self._task.cases(served.astype(np.int64), output, label, grades, epoch.cutoffs)
                self._task.add_labels(where.subset(chosen, imputed), cases)

        # Each judgement's row is renumbered among the labelled predictions.
        add(labels.to, labels.value, grades._replace(row=np.flatnonzero(labels.to).searchsorted(grades.row)), False)
        standing.tally_delays(where, labels)
        if self._negative_if_absent:
            add(~labels.to, np.zeros(np.count_nonzero(~labels.to)), NO_GRADES, True)

    def _of_values(self, standing: EffectiveOutcomes, where: DeltaBuilder, epoch: SettingsVersion) -> None:
        any_value = np.zeros(len(standing.predictions), bool)
        for code in epoch.values:
            given = standing.values(self._codebook.values[code])
            add_values(where.subset(given.to), code, given.value)
            if self._codebook.values[code].zero_if_absent:
                add_values(where.subset(~given.to, imputed=True), code, np.zeros(np.count_nonzero(~given.to)))
            standing.tally_delays(where, given, code)
            any_value |= given.to
        if not self._task.has_labels:
            where.subset(any_value).add(Stat.LABELLED)
