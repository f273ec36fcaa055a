"""What predictions and their facts add to an experiment. As for the buckets, it depends on the records alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from monitor.arrays import Array, Bools, Floats, Ints
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.experiments.marking import ARM_BITS, OUTSIDE
from monitor.experiments.pairs import Pairing, Scored
from monitor.experiments.sheet import CONTROL, UNITS, Sheet, group_of, own_codes
from monitor.experiments.state import ExperimentState
from monitor.experiments.units import Units
from monitor.join.codebook import Codebook
from monitor.join.standing import Entries, Given, Standing
from monitor.metrics import ranking
from monitor.metrics.catalogue import Metric
from monitor.metrics.cells import Stat
from monitor.metrics.changes import Changes, Tally
from monitor.metrics.measures import Cases, Measure
from monitor.store.database import Database


@dataclass(frozen=True)
class Host:
    """The model that an experiment runs on."""

    name: str
    settings: ModelSettings
    codebook: Codebook
    metrics: Mapping[str, Metric]
    database: Database

    def owner(self, state: ExperimentState) -> str:
        """The name under which the experiment's cells and units are stored."""
        return f"{self.name}\x1fexperiment {state.serial}"


class Counting:
    """Appends what changes to `rows`."""

    def __init__(
        self, settings: ExperimentSettings, state: ExperimentState, host: Host, measures: Sequence[Measure]
    ) -> None:
        model, codebook = host.settings, host.codebook
        self.rows: list[Changes] = []
        self._settings, self._state, self._model = settings, state, model
        self._measures = measures
        self.units = Units(host.database, host.owner(state))
        self._bucket = model.timing.bucket
        self._waits = codebook.waits
        codes = [code for name, code in codebook.value_codes.items() if name in settings.metrics]
        self._values = {code: codebook.values[code] for code in codes}
        self._negative_if_absent = model.labels.absent == "negative"
        self._assumes = self._negative_if_absent or any(value.zero_if_absent for value in self._values.values())
        forms, required = [measure.form for measure in measures], max(len(settings.named_arms), 2)
        tie = fmean(model.threshold_of(arm, state.thresholds) for arm in settings.named_arms or [settings.control])
        self._pairing = Pairing(model, forms, self._numbers, required, tie) if settings.paired else None

    def add_predictions(self, known: Entries, new: Entries, facts: Entries) -> tuple[Ints, Array]:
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
        where = Sheet(self.rows).at(self._starts(records), self._codes(records))
        where.add(Stat.PREDICTIONS, 0)
        where.of(first).add(UNITS, 0)
        if self._pairing:
            known = self._own(known)
            self._of_outcomes(known, facts, -1)
            self._of_outcomes(known + new, facts, +1)
        else:
            self._of_outcomes(new, facts, +1)
        return arm, records

    def change_outcomes(self, predictions: Entries, before: Entries, after: Entries) -> None:
        predictions = self._own(predictions)
        self._of_outcomes(predictions, before, -1)
        self._of_outcomes(predictions, after, +1)

    def _arm(self, records: Array) -> Ints:
        """Negative for a prediction that is not this experiment's."""
        mark = records["arms"][:, self._state.slot].astype(np.int64)
        return np.where(mark >> ARM_BITS == self._state.serial, mark & OUTSIDE, -1)

    def _own(self, predictions: Entries) -> Entries:
        arm = self._arm(predictions.records)
        return predictions.where((arm >= 0) & (arm != OUTSIDE))

    def _starts(self, records: Array) -> Ints:
        starts: Ints = records["ts"] // self._bucket * self._bucket
        return starts

    def _codes(self, records: Array) -> Ints:
        unit = records["unit"][:, 0]
        return own_codes(self._arm(records), np.where(unit == 0, records["lo"], unit))

    def _of_outcomes(self, predictions: Entries, facts: Entries, sign: int) -> None:
        records = predictions.records
        if not len(records) or not (len(facts.entry) or self._assumes or self._pairing):
            return
        sheet, arm = Sheet(self.rows, sign), self._arm(records)
        starts, codes = self._starts(records), self._codes(records)
        standing = Standing(predictions, facts, self._waits[records["epoch"]], self._model)
        cases = self._cases(standing, sheet.at(starts, codes))
        numbers = self._numbers(cases)
        own: Bools = arm == CONTROL if self._pairing else arm >= 0
        groups = group_of(records["unit"][own, 0])
        for metric, (measure, y) in enumerate(zip(self._measures, numbers, strict=True)):
            sheet.add_metric(metric, measure.form, y[own], starts[own], codes[own], groups)
        if self._pairing:
            self._pairing.tally(Scored(predictions.entry, arm, starts, records, cases, numbers), sheet)

    def _numbers(self, cases: Cases) -> list[Floats]:
        cases = replace(cases, output=self._model.scale.to_unit(cases.output))
        caps = (self._settings.cap.get(name, np.inf) for name in self._settings.metrics)
        return [np.clip(measure.of(cases), -cap, cap) for measure, cap in zip(self._measures, caps, strict=True)]

    def _cases(self, standing: Standing, where: Tally) -> Cases:
        """Also counts the outcomes and their delays. Only mature time is ever read, so an absence is taken as final."""
        labels, output = standing.labels(), standing.predictions["output"]
        where.of(labels.to).add(Stat.LABELLED, 0)
        standing.tally_delays(where, labels)
        label, lists, values = _filled(labels, self._negative_if_absent), {}, {}
        if self._model.task == "ranking":
            scored = ranking.by_list(output, *standing.grades(), self._model.k)
            lists = {key: np.where(np.isnan(label), np.nan, each) for key, each in scored.items()}
        for code, value in self._values.items():
            given = standing.values(value)
            standing.tally_delays(where, given, code)
            values[code] = _filled(given, value.zero_if_absent)
        return Cases(standing.predictions["served"].astype(np.int64), output, label, lists, values)


def _filled(given: Given, zero_if_absent: bool) -> Floats:
    column = np.full(len(given.to), 0 if zero_if_absent else np.nan, np.float64)
    column[given.to] = given.value
    return column
