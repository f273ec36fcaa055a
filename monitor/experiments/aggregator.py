"""Computes what joined rows add to an experiment's cells.

`ExperimentAggregator` takes the same row changes as the model's own buckets, and has the join's `OutcomeCounter`
subtract the rows before a change from the rows after it. Late, corrected and retracted outcomes therefore revise an
experiment as they revise the model's metrics. In a paired experiment, `PairCounter` adds the cells that compare the
versions on the same ids.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from monitor.aggregates.deltas import CellDeltas
from monitor.aggregates.statistics import Stat
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Bools, Floats, stack
from monitor.experiments.assignment import OUTSIDE, SeenUnits, is_in_experiment, read_arms, sightings
from monitor.experiments.cells import (
    CONTROL,
    UNITS,
    arm_builder,
    count_metric,
    unit_groups,
    version_codes_of_rows,
)
from monitor.experiments.covariate_sums import count_covariate, count_products
from monitor.experiments.pairs import ArmRows, PairCounter, weights_at, weights_times
from monitor.experiments.state import ExperimentState, experiment_owner
from monitor.join.codebook import Codebook
from monitor.join.contribution import OutcomeCounter
from monitor.join.custom_metrics import evaluate_outcomes
from monitor.join.delta import OutcomesChanged, PredictionsAdded, RowChange
from monitor.join.outcomes import EffectiveOutcomes, KeyedRecords, bucket_starts
from monitor.join.records import own_weights, unlabellable
from monitor.join.scope import Scope
from monitor.stats.linearization import Cases, Linearization
from monitor.store.database import Database
from monitor.tasks.custom import custom_metric, with_row_values
from monitor.tasks.definitions import CustomMetric
from monitor.tasks.metric import Metric


@dataclass(frozen=True)
class ModelContext:
    """What an experiment needs of the model that it runs on."""

    name: str
    settings: ModelSettings
    codebook: Codebook
    metrics: Mapping[str, Metric]
    database: Database

    def owner(self, state: ExperimentState) -> str:
        return experiment_owner(self.name, state)

    def metric(self, name: str, state: ExperimentState) -> Metric:
        """Returns one of an experiment's metrics. A custom one keeps the definition that the experiment began with."""
        definition = state.custom_definitions.get(name)
        if definition is None or (code := self.codebook.code_of(definition)) == self.codebook.custom_codes.get(name):
            return self.metrics[name]
        return custom_metric(CustomMetric(name, definition, None, code), self.settings.ml_task.has_positive_class)


class ExperimentAggregator:
    """Turns row changes into one experiment's cell deltas. It also updates the seen units and traffic counters."""

    def __init__(
        self,
        settings: ExperimentSettings,
        state: ExperimentState,
        context: ModelContext,
        linearizations: Sequence[Linearization],
    ) -> None:
        model, codebook = context.settings, context.codebook
        self._state = state
        self._model = model
        self._linearizations = linearizations
        self._caps = [settings.cap.get(name, np.inf) for name in settings.metrics]
        # For each covariate, the index of its metric and the name of its field.
        self._covariates = [
            (settings.metrics.index(name), settings.covariates[name]) for name in settings.adjusted_metrics
        ]
        self._units = SeenUnits(context.database, context.owner(state))
        custom = {name: codebook.code_of(definition) for name, definition in state.custom_definitions.items()}
        values = {name: code for name, code in codebook.value_codes.items() if name not in custom}
        read = {*settings.metrics, *state.values_of_custom_metrics}
        self._value_codes = [code for name, code in values.items() if name in read]
        self._codebook = codebook
        self._custom_code_of_metric = {at: custom[name] for at, name in enumerate(settings.metrics) if name in custom}
        self._value_code_of_metric = [values.get(name) for name in settings.metrics]
        self._outcomes = OutcomeCounter(model, codebook, self._count_outcomes, self._value_codes, by_id=settings.paired)
        self._pairs: PairCounter | None = None
        if settings.paired:
            named = settings.named_arms or [settings.control]
            self._pairs = PairCounter(
                model.ml_task,
                [linearization.binning for linearization in linearizations],
                self._row_values,
                min_arms=max(len(named), 2),
                tie_threshold=fmean(model.threshold_of(arm, state.thresholds) for arm in named),
            )

    def count_change(self, change: RowChange) -> list[CellDeltas]:
        """Returns what a change adds to the experiment's cells, in parts. Pass each change once, and in order."""
        if isinstance(change, OutcomesChanged):
            before, after = self._not_missed(change.before), self._not_missed(change.after)
            return self._outcomes.count_change(OutcomesChanged(self._in_experiment(change.predictions), before, after))
        self._state.outside += int(np.count_nonzero(read_arms(self._state, change.new.records) == OUTSIDE))
        new = self._in_experiment(change.new)
        if not len(new):
            return []
        own_change = PredictionsAdded(self._in_experiment(change.known), new, self._not_missed(change.outcomes))
        parts = self._count_predictions(new.records)
        if (has_unit := self._has_tracked_unit(new.records)).any():
            parts += self._add_units(self._sightings(new.records.compress(has_unit)))
        return parts + self._outcomes.count_change(own_change)

    def count_removal(self, undone: PredictionsAdded) -> list[CellDeltas]:
        """Returns the cells that undo a change. Call `recount_units` after the last removal."""
        self._state.outside -= int(np.count_nonzero(read_arms(self._state, undone.new.records) == OUTSIDE))
        if not len(gone := self._in_experiment(undone.new)):
            return []
        own_change = PredictionsAdded(self._in_experiment(undone.known), gone, self._not_missed(undone.outcomes))
        return [-part for part in self._count_predictions(gone.records) + self._outcomes.count_change(own_change)]

    def recount_units(self, scope: Scope, remembered: Iterable[Array]) -> list[CellDeltas]:
        """Uncounts the units that were first seen in a scope, and counts each at its first `remembered` prediction."""
        removed, others, self._state.units_in_two_arms = self._units.remove(scope)
        if not len(removed):
            return []
        parts = [-part for part in self._count_units(removed.compress(~removed["is_repeat"]))]
        units, blocks = np.unique(removed["id_hi"]), []
        for block in remembered:
            is_wanted = units.take(units.searchsorted(block["unit"][:, 0]), mode="clip") == block["unit"][:, 0]
            blocks.append(block.compress(is_wanted & is_in_experiment(read_arms(self._state, block))))
        if blocks:
            later = stack(blocks)
            others = stack([self._sightings(later.take(np.argsort(later["arrival"], kind="stable"))), others])
        return parts + self._add_units(others) if len(others) else parts

    def save(self) -> None:
        self._units.save()

    def _in_experiment(self, predictions: KeyedRecords) -> KeyedRecords:
        return predictions.where(is_in_experiment(read_arms(self._state, predictions.records)))

    def _not_missed(self, fields: KeyedRecords) -> KeyedRecords:
        """Leaves out the outcome fields that the experiment missed, or a correction would subtract them."""
        for first, last in self._state.missed_arrivals:
            fields = fields.where((fields.records["arrival"] < first) | (fields.records["arrival"] > last))
        return fields

    def _count_predictions(self, records: Array) -> list[CellDeltas]:
        """Counts predictions. Each one whose unit is not tracked counts as a unit too."""
        codes = version_codes_of_rows(read_arms(self._state, records), _unit_or_id(records))
        builder = arm_builder(bucket_starts(records, self._model), codes, weights=own_weights(records))
        builder.add(Stat.PREDICTIONS)
        if (marked := unlabellable(records)) is not None:
            builder.subset(marked).add(Stat.UNLABELLABLE)
        builder.subset(~self._has_tracked_unit(records)).add(UNITS)
        for covariate, (_, name) in enumerate(self._covariates):
            by_unit = replace(builder, segments=unit_groups(records["unit"][:, 0])[:, None])
            count_covariate(covariate, self._codebook.raw_inputs.covariate(records, name), by_unit)
        return builder.parts

    def _has_tracked_unit(self, records: Array) -> Bools:
        """Marks the predictions that have a unit. A paired experiment tracks none, since each unit is in every arm."""
        return np.zeros(len(records), bool) if self._pairs else records["unit"][:, 0] != 0

    def _sightings(self, records: Array) -> Array:
        return sightings(records, read_arms(self._state, records))

    def _add_units(self, seen: Array) -> list[CellDeltas]:
        """Records some sightings, and counts the units that are new."""
        is_new, newly_in_two_arms = self._units.add(seen)
        self._state.units_in_two_arms += newly_in_two_arms
        return self._count_units(seen.compress(is_new))

    def _count_units(self, seen: Array) -> list[CellDeltas]:
        codes = version_codes_of_rows(seen["arm"].astype(np.int64), seen["id_hi"])
        builder = arm_builder(bucket_starts(seen, self._model), codes, weights=own_weights(seen))
        builder.add(UNITS)
        return builder.parts

    def _count_outcomes(self, outcomes: EffectiveOutcomes) -> list[CellDeltas]:
        """Counts the labels, the delays and the metrics.

        An experiment reads only mature time. An absent outcome that the settings treat as negative or zero therefore
        counts at once, and needs no imputed cells.
        """
        records = outcomes.predictions
        arm, starts = read_arms(self._state, records), bucket_starts(records, self._model)
        unit, unit_or_id = records["unit"][:, 0], _unit_or_id(records)
        codes = version_codes_of_rows(arm, unit_or_id)
        values = {code: outcomes.values(code) for code in self._value_codes}
        weights_of = {code: outcomes.weights(code) for code in (None, *values)}
        weights = [weights_of[code] for code in self._value_code_of_metric]
        builder = arm_builder(starts, codes, weights=weights_of[None])
        builder.subset(outcomes.labels.present).add(Stat.LABELLED)
        for column in (outcomes.labels, *values.values()):
            outcomes.add_delays(builder, column)

        every_row = np.ones(len(records), bool)
        cases = outcomes.cases(every_row, self._model.ml_task.cutoffs)
        cases = replace(cases, values={code: column.filled() for code, column in values.items()})
        factors = {}
        for metric, code in self._custom_code_of_metric.items():
            evaluated = evaluate_outcomes(outcomes, self._codebook, code)
            cases, weights[metric] = with_row_values(cases, {code: evaluated}), evaluated.weights
            if self._codebook.definitions[code].weight:
                factors[metric] = evaluated.values.weight
        whole = [
            weights_times(each, factors[metric]) if metric in factors else each for metric, each in enumerate(weights)
        ]
        row_values = self._row_values(cases)
        # A paired challenger counts only in its pairs. The control also counts by itself, for the A/A test.
        unpaired = arm == CONTROL if self._pairs else every_row
        by_unit = replace(builder, segments=unit_groups(unit)[:, None]).subset(unpaired)
        for metric, (linearization, y) in enumerate(zip(self._linearizations, row_values, strict=True)):
            weighted = replace(by_unit, weights=weights_at(whole[metric], unpaired))
            count_metric(metric, linearization.binning, y[unpaired], weighted)
        for covariate, (metric, name) in enumerate(self._covariates):
            binning, x = self._linearizations[metric].binning, self._codebook.raw_inputs.covariate(records, name)
            weighted = replace(by_unit, weights=whole[metric])
            count_products(covariate, binning, row_values[metric], x, weighted, own_weights(records))
        if not self._pairs:
            return builder.parts
        own = own_weights(records)
        rows = ArmRows(outcomes.id_index, arm, starts, unit, unit_or_id, cases, row_values, weights, own, factors)
        return builder.parts + self._pairs.count(rows)

    def _row_values(self, cases: Cases) -> list[Floats]:
        """Returns each metric's y for each row, clipped to ± the metric's `cap`."""
        cases = replace(cases, output=self._model.scale.to_unit(cases.output))
        capped = zip(self._linearizations, self._caps, strict=True)
        return [np.clip(linearization.per_row(cases), -cap, cap) for linearization, cap in capped]


def _unit_or_id(records: Array) -> Array:
    """Returns the hash of each prediction's unit, or of its id if it has no unit."""
    unit = records["unit"][:, 0]
    return np.where(unit == 0, records["id_lo"], unit)
