"""What predictions and their facts add to an experiment. As for the buckets, it depends on the records alone.

The arms in which each unit has been seen.

Shadow deployments: what the versions that scored one id add together.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from monitor.aggregates.deltas import CellDeltas, DeltaBuilder
from monitor.aggregates.statistics import Stat
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Bools, Floats, Ints, group_max
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.experiments.arm_cells import (
    AGREEMENT,
    CONSENSUS,
    CONTROL,
    PAIRED_CONTROL,
    PAIRS,
    UNITS,
    ArmCells,
    code,
    group_of,
    own_codes,
)
from monitor.experiments.assignment import ARM_BITS, OUTSIDE
from monitor.experiments.state import ExperimentState
from monitor.join.codebook import Codebook
from monitor.join.index import KeyedStore, Keys
from monitor.join.outcomes import EffectiveOutcomes, KeyedRecords
from monitor.stats.linearization import Binning, Cases, Linearization
from monitor.store.database import Database
from monitor.tasks.metric import Metric

_SEEN = np.dtype([("hi", "<u8"), ("lo", "u1"), ("expires", "<i8"), ("arm", "u1")])
_ARM_BITS = 8


class Units:
    def __init__(self, database: Database, owner: str) -> None:
        self._memory = KeyedStore(database, owner, "units", _SEEN)
        for records in self._memory.journal.read():
            self._memory.index.add(records, MIN_TIME)

    def note(self, hashes: Array, arm: Ints) -> tuple[Bools, int]:
        """Marks the first prediction of each new unit, and counts the units that now have a second arm."""
        records = np.zeros(len(hashes), _SEEN)
        records["hi"], records["arm"], records["expires"] = hashes, arm, MAX_TIME
        keys, entry = Keys.of(records)
        known_entry, known = self._memory.index.find(keys, MIN_TIME)
        pairs, at = np.unique(entry << _ARM_BITS | arm, return_index=True)
        at = np.sort(at[~np.isin(pairs, known_entry << _ARM_BITS | known["arm"])])
        self._memory.add(records[at], MIN_TIME)

        before = np.bincount(known_entry, minlength=len(keys.hi))
        after = before + np.bincount(entry[at], minlength=len(before))
        first = np.zeros(len(hashes), bool)
        first[np.unique(entry, return_index=True)[1][before == 0]] = True
        return first, int(np.count_nonzero((before < 2) & (after >= 2)))

    def save(self) -> None:
        self._memory.journal.save(MIN_TIME)


@dataclass(frozen=True)
class Scored:
    """Predictions of an experiment's arms, with at most one for each id and arm."""

    entry: Ints
    arm: Ints
    starts: Ints
    records: Array
    cases: Cases
    numbers: Sequence[Floats]  # by metric


@dataclass(frozen=True)
class Pairing:
    model: ModelSettings
    forms: Sequence[Binning]
    measure: Callable[[Cases], list[Floats]]
    required: int  # how many arms must have scored an id
    tie: float  # a binary vote that is tied goes by the mean score against this

    def tally(self, scored: Scored, sheet: ArmCells) -> None:
        """An id belongs to the time of its last prediction, when all of its labels have had their time."""
        entries, row = np.unique(scored.entry, return_inverse=True)
        control = group_max(row[scored.arm == CONTROL], np.flatnonzero(scored.arm == CONTROL), len(entries), -1)
        complete = (np.bincount(row) >= self.required) & (control >= 0)
        if not complete.any():
            return
        starts = group_max(row, scored.starts, len(entries), MIN_TIME)
        for arm in np.unique(scored.arm[scored.arm != CONTROL]).tolist():
            b = np.flatnonzero((scored.arm == arm) & complete[row])
            self._tally_arm(scored, arm, control[row[b]], b, starts[row[b]], sheet)
        if self.model.ml_task.has_single_label:
            agreed = self.measure(self.model.ml_task.consensus(scored.cases, row, control, self.tie))
            for metric, (form, y) in enumerate(zip(self.forms, agreed, strict=True)):
                sheet.add_metric(metric, form, np.where(complete, y, np.nan), starts, code(CONSENSUS), 0 * starts)

    def _tally_arm(self, scored: Scored, arm: int, a: Ints, b: Ints, starts: Ints, sheet: ArmCells) -> None:
        where, cases = sheet.at(starts, code(arm)), scored.cases
        where.add(PAIRS)
        agreement = self.model.ml_task.agreement(cases, a, b)
        known = ~np.isnan(agreement)
        where.subset(known).add(AGREEMENT, value=agreement[known], squared=agreement[known] ** 2)
        # A label can be in time for the later prediction alone.
        alike = np.where(np.isnan(cases.label[a]) == np.isnan(cases.label[b]), 1, np.nan)
        unit = scored.records["unit"][a, 0]
        for metric, (form, y) in enumerate(zip(self.forms, scored.numbers, strict=True)):
            # Only a mean's covariance follows from sums by row, so the rest are paired by groups of ids.
            groups = group_of(unit if form.is_mean else np.where(unit == 0, scored.records["lo"][a], unit))
            sheet.add_metric(metric, form, y[a] * alike, starts, code(arm, PAIRED_CONTROL), groups)
            sheet.add_metric(metric, form, y[b] * alike, starts, code(arm), groups)
            sheet.add_joint(metric, form, y[a] * alike, y[b], starts, arm)


@dataclass(frozen=True)
class ModelContext:
    """The model that an experiment runs on."""

    name: str
    settings: ModelSettings
    codebook: Codebook
    metrics: Mapping[str, Metric]
    database: Database

    def owner(self, state: ExperimentState) -> str:
        """The name under which the experiment's cells and units are stored."""
        return f"{self.name}\x1fexperiment {state.serial}"


class ExperimentAggregator:
    """Appends what changes to `rows`."""

    def __init__(
        self,
        settings: ExperimentSettings,
        state: ExperimentState,
        host: ModelContext,
        measures: Sequence[Linearization],
    ) -> None:
        model, codebook = host.settings, host.codebook
        self.rows: list[CellDeltas] = []
        self._settings, self._state, self._model = settings, state, model
        self._measures = measures
        self.units = Units(host.database, host.owner(state))
        self._bucket = model.timing.bucket
        self._codebook = codebook
        codes = [code for name, code in codebook.value_codes.items() if name in settings.metrics]
        self._values = {code: codebook.values[code] for code in codes}
        self._negative_if_absent = model.labels.absent == "negative"
        self._assumes = self._negative_if_absent or any(value.zero_if_absent for value in self._values.values())
        forms, required = [measure.binning for measure in measures], max(len(settings.named_arms), 2)
        tie = fmean(model.threshold_of(arm, state.thresholds) for arm in settings.named_arms or [settings.control])
        self._pairing = Pairing(model, forms, self._numbers, required, tie) if settings.paired else None

    def add_predictions(self, known: KeyedRecords, new: KeyedRecords, facts: KeyedRecords) -> tuple[Ints, Array]:
        """`known` has the earlier predictions of the same ids. Returns the arms and records of those that count."""
        self._state.outside += int(np.count_nonzero(self._arm(new.records) == OUTSIDE))
        new = self._own(new)
        records, arm = new.records, self._arm(new.records)
        if not len(records):
            return arm, records
        unit, first = records["unit"][:, 0], np.ones(len(records), bool)
        if not self._pairing and unit.any():
            first[unit != 0], crossed = self.units.note(unit[unit != 0], arm[unit != 0])
            self._state.in_two_arms += crossed
        where = ArmCells(self.rows).at(self._starts(records), self._codes(records))
        where.add(Stat.PREDICTIONS)
        where.subset(first).add(UNITS)
        if self._pairing:
            known = self._own(known)
            self._of_outcomes(known, facts, -1)
            self._of_outcomes(known + new, facts, +1)
        else:
            self._of_outcomes(new, facts, +1)
        return arm, records

    def change_outcomes(self, predictions: KeyedRecords, before: KeyedRecords, after: KeyedRecords) -> None:
        predictions = self._own(predictions)
        self._of_outcomes(predictions, before, -1)
        self._of_outcomes(predictions, after, +1)

    def _arm(self, records: Array) -> Ints:
        """Negative for a prediction that is not this experiment's."""
        mark = records["arms"][:, self._state.slot].astype(np.int64)
        return np.where(mark >> ARM_BITS == self._state.serial, mark & OUTSIDE, -1)

    def _own(self, predictions: KeyedRecords) -> KeyedRecords:
        arm = self._arm(predictions.records)
        return predictions.where((arm >= 0) & (arm != OUTSIDE))

    def _starts(self, records: Array) -> Ints:
        starts: Ints = records["ts"] // self._bucket * self._bucket
        return starts

    def _codes(self, records: Array) -> Ints:
        unit = records["unit"][:, 0]
        return own_codes(self._arm(records), np.where(unit == 0, records["lo"], unit))

    def _of_outcomes(self, predictions: KeyedRecords, facts: KeyedRecords, sign: int) -> None:
        records = predictions.records
        if not len(records) or not (len(facts) or self._assumes or self._pairing):
            return
        sheet, arm = ArmCells(self.rows, sign), self._arm(records)
        starts, codes = self._starts(records), self._codes(records)
        standing = EffectiveOutcomes(predictions, facts, self._model, self._codebook)
        cases = self._cases(standing, sheet.at(starts, codes))
        numbers = self._numbers(cases)
        own: Bools = arm == CONTROL if self._pairing else arm >= 0
        groups = group_of(records["unit"][own, 0])
        for metric, (measure, y) in enumerate(zip(self._measures, numbers, strict=True)):
            sheet.add_metric(metric, measure.binning, y[own], starts[own], codes[own], groups)
        if self._pairing:
            self._pairing.tally(Scored(predictions.key_index, arm, starts, records, cases, numbers), sheet)

    def _numbers(self, cases: Cases) -> list[Floats]:
        cases = replace(cases, output=self._model.scale.to_unit(cases.output))
        caps = (self._settings.cap.get(name, np.inf) for name in self._settings.metrics)
        return [np.clip(measure.per_row(cases), -cap, cap) for measure, cap in zip(self._measures, caps, strict=True)]

    def _cases(self, standing: EffectiveOutcomes, where: DeltaBuilder) -> Cases:
        """Also counts the outcomes and their delays. Only mature time is ever read, so an absence is taken as final."""
        labels = standing.labels
        where.subset(labels.present).add(Stat.LABELLED)
        standing.add_delays(where, labels)
        values = {}
        for value_code in self._values:
            given = standing.values(value_code)
            standing.add_delays(where, given)
            values[value_code] = given.filled()
        return replace(standing.cases(np.ones(len(labels.present), bool), self._model.ml_task.cutoffs), values=values)
