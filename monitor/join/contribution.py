"""What predictions and their facts add to the buckets.

It depends on nothing but the records, so an event applies contribution(after) - contribution(before), and early,
corrected and retracted outcomes need no cases of their own.
"""

import numpy as np

from monitor.aggregates.cells import ASSUMED, Stat
from monitor.aggregates.deltas import CellDeltas, DeltaBuilder
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Bools, Floats
from monitor.join.codebook import Codebook, SettingsVersion
from monitor.join.outcomes import EffectiveOutcomes, KeyedRecords
from monitor.tasks import classifiers, ranking, regression, values


class Contribution:
    def __init__(self, settings: ModelSettings, codebook: Codebook) -> None:
        self._settings = settings
        self._task, self._scale = settings.task, settings.scale
        self._negative_if_absent = settings.labels.absent == "negative"
        self._assumes = self._negative_if_absent or any(value.zero_if_absent for value in codebook.values)
        self._bucket = settings.timing.bucket
        self._codebook = codebook

    def of_predictions(self, predictions: Array, rows: list[CellDeltas]) -> None:
        """The part that no outcome changes."""
        where = self._tally(predictions, rows, 1)
        where.add(Stat.PREDICTIONS, 0)
        where.add_by_bin(Stat.FEATURE, 0)
        if self._task in ("binary", "multiclass"):
            classifiers.tally_outputs(
                where, self._scale.to_unit(predictions["output"]), predictions["served"].astype(np.int64)
            )

    def of_outcomes(self, predictions: KeyedRecords, facts: KeyedRecords, rows: list[CellDeltas], sign: int) -> None:
        if not len(predictions.entry) or not (len(facts.entry) or self._assumes):
            return
        for code in np.unique(predictions.records["epoch"]).tolist():
            epoch = self._codebook.epochs[code]
            chosen = predictions.where(predictions.records["epoch"] == code)
            standing = EffectiveOutcomes(chosen, facts, epoch.wait, self._settings)
            where = self._tally(chosen.records, rows, sign)
            if self._task == "ranking":
                self._of_judgements(standing, where, epoch)
            elif self._task:
                self._of_labels(standing, where)
            self._of_values(standing, where, epoch)

    def _tally(self, predictions: Array, rows: list[CellDeltas], sign: int) -> DeltaBuilder:
        starts = predictions["ts"] // self._bucket * self._bucket
        versions, segments = predictions["version"].astype(np.int64), predictions["segments"].astype(np.int64)
        return DeltaBuilder(starts, versions, segments, predictions["bins"], rows, sign)

    def _of_labels(self, standing: EffectiveOutcomes, where: DeltaBuilder) -> None:
        labels = standing.labels()
        self._of_labelled(standing.predictions, where, labels.to, labels.value)
        standing.tally_delays(where, labels)
        if self._negative_if_absent:
            self._of_labelled(standing.predictions, where, ~labels.to, np.zeros(np.count_nonzero(~labels.to)), ASSUMED)

    def _of_labelled(self, predictions: Array, where: DeltaBuilder, which: Bools, label: Floats, flag: int = 0) -> None:
        if not len(label):
            return
        where, output = where.of(which, flag), predictions["output"][which]
        served = predictions["served"][which].astype(np.int64)
        if self._task == "binary":
            classifiers.tally_binary(where, self._scale.to_unit(output[:, 0]), served, label.astype(np.int64))
        elif self._task == "multiclass":
            classifiers.tally_multiclass(where, output, served, label.astype(np.int64))
        else:
            regression.tally(where, output[:, 0], label)

    def _of_judgements(self, standing: EffectiveOutcomes, where: DeltaBuilder, epoch: SettingsVersion) -> None:
        judged, served = standing.labels(), standing.predictions["output"]
        owner, item, grade = standing.grades()
        owner = (np.cumsum(judged.to) - 1)[owner]
        groups = [(judged.to, 0, slice(None))]
        if self._negative_if_absent:
            groups.append((~judged.to, ASSUMED, slice(0)))  # the other lists, with no judgement
        for lists, flag, used in groups:
            theirs = where.of(lists, flag)
            theirs.add(Stat.LABELLED, 0)
            ranking.tally(theirs, served[lists], owner[used], item[used], grade[used], epoch.cutoffs)
        standing.tally_delays(where, judged)

    def _of_values(self, standing: EffectiveOutcomes, where: DeltaBuilder, epoch: SettingsVersion) -> None:
        any_value = np.zeros(len(standing.predictions), bool)
        for code in epoch.values:
            given = standing.values(self._codebook.values[code])
            values.tally(where.of(given.to), code, given.value)
            if self._codebook.values[code].zero_if_absent:
                values.tally(where.of(~given.to, ASSUMED), code, np.zeros(np.count_nonzero(~given.to)))
            standing.tally_delays(where, given, code)
            any_value |= given.to
        if not self._task:
            where.of(any_value).add(Stat.LABELLED, 0)
