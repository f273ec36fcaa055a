"""Computes what joined rows add to an experiment's cells.

`ExperimentAggregator` takes the same row changes as the model's own buckets, and has the join's `OutcomeCounter`
subtract the rows before a change from the rows after it. Late, corrected and retracted outcomes therefore revise an
experiment as they revise the model's metrics. In a paired experiment, `PairCounter` adds the cells that compare the
versions on the same ids.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from monitor.aggregates.deltas import CellDeltas
from monitor.aggregates.statistics import Stat
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Bools, Floats, Ints, group_max, stack
from monitor.core.times import MIN_TIME
from monitor.experiments.assignment import OUTSIDE, SeenUnits, is_in_experiment, read_arms, sightings
from monitor.experiments.cells import (
    AGREEMENT,
    CONSENSUS,
    CONTROL,
    PAIRS,
    UNITS,
    Role,
    add_with_excess,
    arm_builder,
    count_joint,
    count_metric,
    unit_groups,
    version_code,
    version_codes_of_rows,
)
from monitor.experiments.covariate_sums import count_covariate, count_products
from monitor.experiments.state import ExperimentState, experiment_owner
from monitor.join.codebook import Codebook
from monitor.join.contribution import OutcomeCounter
from monitor.join.custom_metrics import evaluate_outcomes
from monitor.join.delta import OutcomesChanged, PredictionsAdded, RowChange
from monitor.join.outcomes import EffectiveOutcomes, KeyedRecords, bucket_starts
from monitor.join.records import own_weights, unlabellable
from monitor.join.scope import Scope
from monitor.stats.linearization import Binning, Cases, Linearization
from monitor.store.database import Database
from monitor.tasks.base import Task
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


@dataclass(frozen=True)
class ArmRows:
    """Predictions of an experiment's arms with their outcomes. Each array has one entry per prediction."""

    key_index: Ints  # numbers the ids; an id has at most one row in each arm
    arm: Ints
    starts: Ints  # the start of the prediction's bucket
    unit: Array  # the unit's hash, or 0 if there is no unit
    unit_or_id: Array  # the unit's hash, or the id's if there is no unit
    cases: Cases
    y: Sequence[Floats]  # for each metric, the row's value; NaN if the row is no case of that metric
    weights: Sequence[Floats | None]  # for each metric, the outcome's weight or else the prediction's; None if all 1
    own_weights: Floats | None = None  # the prediction's weight, for what needs no outcome
    factors: Mapping[int, Floats] = field(default_factory=dict)  # by metric, the results of a custom metric's `weight`


@dataclass(frozen=True)
class PairCounter:
    """Counts the cells of a paired experiment, in which each challenger meets the control on the ids that both scored.

    An id counts in the bucket of its last prediction. If v1 scores it at 10:00 and v2 at 11:30, the pair belongs to
    11:30, so that it is mature only once both predictions have had their time for a label.

    An id has one weight for all versions, the largest of theirs. If the control logs every id and the challenger one in
    ten, a pair is as rare as the challenger's prediction, and stands for ten ids.
    """

    task: Task
    binnings: Sequence[Binning]  # for each metric
    row_values: Callable[[Cases], list[Floats]]  # gives each metric's y
    min_arms: int  # an id counts once this many arms, including the control, have scored it
    tie_threshold: float  # if a binary consensus vote is tied, the mean score is compared with this

    def count(self, rows: ArmRows) -> list[CellDeltas]:
        """Returns the paired cells. `rows` must have every prediction of each of its ids."""
        ids, id_of_row = np.unique(rows.key_index, return_inverse=True)
        is_control = rows.arm == CONTROL
        # For each id, the control's row, or -1 if the control has not scored it.
        control_row = group_max(id_of_row[is_control], np.flatnonzero(is_control), len(ids), -1)
        is_complete = (np.bincount(id_of_row) >= self.min_arms) & (control_row >= 0)
        if not is_complete.any():
            return []
        starts = group_max(id_of_row, rows.starts, len(ids), MIN_TIME)
        id_weights = [_largest_by_id(each, id_of_row) for each in rows.weights]
        if self.min_arms > 2:
            # A pair then counts only if the other versions logged its id too.
            own = _take(_largest_by_id(rows.own_weights, id_of_row), id_of_row)
            rows = replace(rows, weights=[_take(each, id_of_row) for each in id_weights], own_weights=own)
        parts = []
        for arm in np.unique(rows.arm[~is_control]).tolist():
            challenger = np.flatnonzero((rows.arm == arm) & is_complete[id_of_row])
            paired_ids = id_of_row[challenger]
            parts += self._count_pairs(rows, arm, control_row[paired_ids], challenger, starts[paired_ids])
        if self.task.has_single_label:
            consensus = self.row_values(self.task.consensus(rows.cases, id_of_row, control_row, self.tie_threshold))
            for metric, (binning, y) in enumerate(zip(self.binnings, consensus, strict=True)):
                builder = arm_builder(starts, version_code(CONSENSUS), weights=id_weights[metric])
                count_metric(metric, binning, np.where(is_complete, y, np.nan), builder)
                parts += builder.parts
        return parts

    def _count_pairs(self, rows: ArmRows, arm: int, control: Ints, challenger: Ints, starts: Ints) -> list[CellDeltas]:
        """Counts one challenger's pairs. `control` and `challenger` give the two rows of each pair."""
        own, *by_metric = (
            None if each is None else np.maximum(each[control], each[challenger])
            for each in (rows.own_weights, *rows.weights)
        )
        builder = arm_builder(starts, version_code(arm), weights=own)
        builder.add(PAIRS)
        agreement = self.task.agreement(rows.cases, control, challenger)
        known = ~np.isnan(agreement)
        add_with_excess(builder.subset(known), AGREEMENT, value=agreement[known], squared=agreement[known] ** 2)
        parts = list(builder.parts)
        # A label can be late for the earlier prediction and in time for the later one. Such a pair counts for neither
        # version, or the two would be measured on different ids.
        is_comparable = np.isnan(rows.cases.label[control]) == np.isnan(rows.cases.label[challenger])
        for metric, (binning, y, weights) in enumerate(zip(self.binnings, rows.y, by_metric, strict=True)):
            a, b = np.where(is_comparable, y[control], np.nan), np.where(is_comparable, y[challenger], np.nan)
            # Only a mean's covariance follows from the joint cells. For a metric such as AUC it comes from the unit
            # groups, so a row without a unit is hashed into a unit group by its id.
            groups = unit_groups(rows.unit[control] if binning.is_mean else rows.unit_or_id[control])
            weights_a = weights_b = weights
            if (factor := rows.factors.get(metric)) is not None:
                # A metric's own weight may depend on the version's output. The covariance needs the product of the two.
                weights_a, weights_b = _times(weights, factor[control]), _times(weights, factor[challenger])
                weights = np.sqrt(weights_a * weights_b)
            of_control = arm_builder(starts, version_code(arm, Role.PAIRED_CONTROL), groups, weights_a)
            of_challenger = arm_builder(starts, version_code(arm), groups, weights_b)
            joint = arm_builder(starts, version_code(arm, Role.JOINT), weights=weights)
            count_metric(metric, binning, a, of_control)
            count_metric(metric, binning, b, of_challenger)
            count_joint(metric, binning, a, b, joint)
            parts += [*of_control.parts, *of_challenger.parts, *joint.parts]
        return parts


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
        # For each covariate, the index of its metric and its slot in a prediction's record.
        self._covariates = [
            (settings.metrics.index(name), codebook.covariate_fields.index(settings.covariates[name]))
            for name in settings.adjusted_metrics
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
        for covariate, (_, slot) in enumerate(self._covariates):
            by_unit = replace(builder, segments=unit_groups(records["unit"][:, 0])[:, None])
            count_covariate(covariate, records["covariates"][:, slot], by_unit)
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
        whole = [_times(each, factors[metric]) if metric in factors else each for metric, each in enumerate(weights)]
        row_values = self._row_values(cases)
        # A paired challenger counts only in its pairs. The control also counts by itself, for the A/A test.
        unpaired = arm == CONTROL if self._pairs else every_row
        by_unit = replace(builder, segments=unit_groups(unit)[:, None]).subset(unpaired)
        for metric, (linearization, y) in enumerate(zip(self._linearizations, row_values, strict=True)):
            weighted = replace(by_unit, weights=_take(whole[metric], unpaired))
            count_metric(metric, linearization.binning, y[unpaired], weighted)
        for covariate, (metric, slot) in enumerate(self._covariates):
            binning, x = self._linearizations[metric].binning, records["covariates"][:, slot]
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


def _largest_by_id(weights: Floats | None, id_of_row: Ints) -> Floats | None:
    if weights is None:
        return None
    largest = np.zeros(id_of_row.max() + 1)
    np.maximum.at(largest, id_of_row, weights)
    return largest


def _times(weights: Floats | None, factors: Floats) -> Floats:
    return factors if weights is None else weights * factors


def _take(weights: Floats | None, rows: Array) -> Floats | None:
    return None if weights is None else weights[rows]


def _unit_or_id(records: Array) -> Array:
    """Returns the hash of each prediction's unit, or of its id if it has no unit."""
    unit = records["unit"][:, 0]
    return np.where(unit == 0, records["id_lo"], unit)
