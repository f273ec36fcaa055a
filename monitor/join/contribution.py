"""Turns a change in the joined rows into cell deltas.

The *contribution* of some rows is the cells that they add. It depends on nothing but the stored records, so every
change is applied as contribution(after) - contribution(before). Early, corrected and retracted outcomes therefore need
no code of their own. For example, correcting a label from 0 to 1 subtracts a false positive and adds a true positive.

`OutcomeCounter` does that subtraction for the model's buckets and for the experiments alike. `Contribution` says what
the model's buckets count, and `ExperimentAggregator` says what an experiment counts.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from monitor.aggregates.cells import SUM_ROWS
from monitor.aggregates.deltas import CellDeltas, DeltaBuilder
from monitor.aggregates.statistics import Stat
from monitor.aggregates.units import Probe, add_by_unit
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Floats
from monitor.join import custom_metrics
from monitor.join.codebook import Codebook, SettingsVersion
from monitor.join.delta import OutcomesChanged, PredictionsAdded, RowChange
from monitor.join.outcomes import EffectiveOutcomes, KeyedRecords, bucket_starts
from monitor.join.records import own_weights, unlabellable
from monitor.tasks.fairness import add_group_units
from monitor.tasks.label_ages import add_label_ages, age_bands
from monitor.tasks.values import add_values


class OutcomeCounter:
    """Resolves the outcomes of joined rows, and has `count` turn them into cells.

    `value_codes` names the business values that `count` reads. Normally each prediction counts for itself, and the
    predictions in one call of `count` were all read under the same `SettingsVersion`. With `by_id`, one call gets all
    the predictions of an id, even if the id has no outcome, so that `count` can compare the versions that scored it.
    """

    def __init__(
        self,
        settings: ModelSettings,
        codebook: Codebook,
        count: Callable[[EffectiveOutcomes], list[CellDeltas]],
        value_codes: Iterable[int],
        by_id: bool = False,
    ) -> None:
        self._settings = settings
        self._codebook = codebook
        self._count = count
        self._by_id = by_id
        imputes_values = any(codebook.values[code].zero_if_absent for code in value_codes)
        self._counts_without_outcomes = by_id or imputes_values or settings.labels.absent == "negative"

    def count_change(self, change: RowChange) -> list[CellDeltas]:
        """Returns the cells of the rows after the change, and the negated cells of the rows before it."""
        if isinstance(change, OutcomesChanged):
            before = self.count_rows(change.predictions, change.before)
            after = self.count_rows(change.predictions, change.after)
        elif self._by_id:
            before = self.count_rows(change.known, change.outcomes)
            after = self.count_rows(change.known + change.new, change.outcomes)
        else:
            before, after = [], self.count_rows(change.new, change.outcomes)
        return [*(-part for part in before), *after]

    def count_rows(self, predictions: KeyedRecords, outcome_fields: KeyedRecords) -> list[CellDeltas]:
        """Returns the cells that these outcome fields, or their absence, add for these predictions."""
        if not len(predictions) or not (len(outcome_fields) or self._counts_without_outcomes):
            return []
        subsets = [predictions]
        if not self._by_id:
            codes = predictions.records["settings_version"]
            subsets = [predictions.where(codes == code) for code in np.unique(codes)]
        parts = []
        for subset in subsets:
            parts += self._count(EffectiveOutcomes(subset, outcome_fields, self._settings, self._codebook))
        return parts


class Contribution:
    """What joined rows add to the model's buckets. The methods return parts, to be summed with `combine`."""

    def __init__(self, settings: ModelSettings, codebook: Codebook) -> None:
        self._settings = settings
        self._task = codebook.task
        self._codebook = codebook
        self._outcomes = OutcomeCounter(settings, codebook, self._count_outcomes, range(len(codebook.values)))

    def count_change(self, change: RowChange) -> list[CellDeltas]:
        parts = self._count_predictions(change.new.records) if isinstance(change, PredictionsAdded) else []
        return parts + self._outcomes.count_change(change)

    def count_removal(self, undone: PredictionsAdded) -> list[CellDeltas]:
        """Returns the cells that undo a change, whose predictions may have been read under different settings."""
        records, parts = undone.new.records, self._outcomes.count_change(undone)
        for code in np.unique(records["settings_version"]):
            counted = self._count_predictions(records.compress(records["settings_version"] == code))
            parts += counted if self._codebook.settings_versions[code].sums_by_unit else map(_as_in_format_1, counted)
        return [-part for part in parts]

    def count_rows(self, predictions: KeyedRecords, outcome_fields: KeyedRecords) -> list[CellDeltas]:
        """Returns the whole contribution of rows that never change, such as those of a hold-out set."""
        return self._count_predictions(predictions.records) + self._outcomes.count_rows(predictions, outcome_fields)

    def _builder(self, predictions: Array, weights: Floats | None) -> DeltaBuilder:
        versions, segments = predictions["version"].astype(np.int64), predictions["segments"].astype(np.int64)
        starts = bucket_starts(predictions, self._settings)
        return DeltaBuilder(
            starts, versions, segments, predictions["bins"], weights=weights, units=self._units(predictions)
        )

    def _units(self, predictions: Array) -> Array | None:
        """Returns the hashes of the units, if there are any. Predictions that an earlier release read have none."""
        has_units = predictions["unit"].any()
        if has_units and self._codebook.settings_versions[predictions["settings_version"][0]].sums_by_unit:
            return predictions["unit"][:, 0]
        return None

    def _count_predictions(self, predictions: Array) -> list[CellDeltas]:
        """Counts what no outcome can change: the number of predictions, the features and the outputs."""
        builder = self._builder(predictions, own_weights(predictions))
        builder.add_by_feature(Stat.FEATURE)
        served, output = predictions["served"].astype(np.int64), predictions["output"]
        self._task.add_predictions(builder, served, output)
        if builder.units is not None:
            read_under = self._codebook.settings_versions[predictions["settings_version"][0]]
            add_group_units(builder, read_under.fairness_fields, served)
        if (marked := unlabellable(predictions)) is not None:
            self._task.add_unlabellable(builder.subset(marked), served[marked], output[marked])
        return builder.parts

    def _count_outcomes(self, outcomes: EffectiveOutcomes) -> list[CellDeltas]:
        """Counts the labels and the business values.

        A missing outcome that is taken to be negative or zero goes into imputed cells, which are read only once the
        prediction is mature.
        """
        builder = self._builder(outcomes.predictions, outcomes.weights())
        read_under = self._codebook.settings_versions[outcomes.predictions["settings_version"][0]]
        if self._task.has_labels:
            self._add_labels(builder, outcomes, read_under)
        self._add_values(builder, outcomes, read_under)
        for code in read_under.custom_metrics:
            custom_metrics.add_outcomes(builder, outcomes, self._codebook, code)
        return builder.parts

    def _add_labels(self, builder: DeltaBuilder, outcomes: EffectiveOutcomes, read_under: SettingsVersion) -> None:
        labels = outcomes.labels
        present, absent = labels.present, labels.absent
        if present.any():
            labelled, cases = builder.subset(present), outcomes.cases(present, read_under.cutoffs)
            self._task.add_labels(labelled, cases)
            add_group_units(labelled, read_under.fairness_fields, cases.served, cases.label)
            if read_under.has_labels_by_output:
                self._task.add_labels_by_output(labelled, cases)
        if labels.impossible is not None:
            builder.subset(outcomes.has_ignored_label).add(Stat.UNLABELLABLE, is_label=1, by_segment=False)
        outcomes.add_delays(builder, labels)
        if read_under.counts_ages and present.any():
            self._add_label_ages(builder, outcomes, read_under)
        if labels.zero_if_absent and absent.any():
            imputed, cases = builder.subset(absent, imputed=True), outcomes.cases(absent, read_under.cutoffs)
            self._task.add_labels(imputed, cases)
            add_group_units(imputed, read_under.fairness_fields, cases.served, cases.label)

    def _add_label_ages(self, builder: DeltaBuilder, outcomes: EffectiveOutcomes, read_under: SettingsVersion) -> None:
        bands = age_bands(outcomes.label_ages, read_under.wait)
        if bands.any():
            is_slow = outcomes.labels.present.copy()
            is_slow[outcomes.labels.present] = bands > 0
            cases = outcomes.cases(is_slow, read_under.cutoffs)
            add_label_ages(builder.subset(is_slow), cases, bands[bands > 0], self._task.scale)

    def _add_values(self, builder: DeltaBuilder, outcomes: EffectiveOutcomes, read_under: SettingsVersion) -> None:
        has_any_value = np.zeros(len(outcomes.predictions), bool)
        for code in read_under.values:
            column, weighted = outcomes.values(code), replace(builder, weights=outcomes.weights(code))
            add_values(weighted.subset(column.present), code, column.value)
            if column.zero_if_absent:
                absent = ~column.present
                add_values(weighted.subset(absent, imputed=True), code, np.zeros(np.count_nonzero(absent)))
            outcomes.add_delays(weighted, column)
            has_any_value |= column.present
        if not self._task.has_labels:
            # A model without labels counts a prediction as labelled once it has any business value.
            labelled = builder.subset(has_any_value)
            labelled.add(Stat.LABELLED)
            add_by_unit(labelled, Probe.LABEL)


def _as_in_format_1(part: CellDeltas) -> CellDeltas:
    """Leaves out the columns of PREDICTIONS, since a release of format 1 kept only the count there."""
    sums = part.sums.copy()
    sums[1:SUM_ROWS, part.statistic_codes == Stat.PREDICTIONS.code] = 0
    return CellDeltas(part.starts, part.keys, sums)
