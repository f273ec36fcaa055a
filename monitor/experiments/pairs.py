"""Shadow deployments: what the versions that scored one id add together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from monitor.arrays import Array, Floats, Ints, largest, ratio
from monitor.config.model import ModelSettings
from monitor.experiments.sheet import AGREEMENT, CONSENSUS, CONTROL, PAIRED_CONTROL, PAIRS, Sheet, code, group_of
from monitor.metrics.measures import Cases, Form
from monitor.times import DAWN

CLOSE = 0.05
"""Two numbers agree if they are within this share of the larger."""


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
    forms: Sequence[Form]
    measure: Callable[[Cases], list[Floats]]
    required: int  # how many arms must have scored an id
    tie: float  # a binary vote that is tied goes by the mean score against this

    def tally(self, scored: Scored, sheet: Sheet) -> None:
        """An id belongs to the time of its last prediction, when all of its labels have had their time."""
        entries, row = np.unique(scored.entry, return_inverse=True)
        control = largest(row[scored.arm == CONTROL], np.flatnonzero(scored.arm == CONTROL), len(entries), -1)
        complete = (np.bincount(row) >= self.required) & (control >= 0)
        if not complete.any():
            return
        starts = largest(row, scored.starts, len(entries), DAWN)
        for arm in np.unique(scored.arm[scored.arm != CONTROL]).tolist():
            b = np.flatnonzero((scored.arm == arm) & complete[row])
            self._tally_arm(scored, arm, control[row[b]], b, starts[row[b]], sheet)
        if self.model.task not in (None, "ranking"):
            agreed = self.measure(self._consensus(scored.cases, row, control))
            for metric, (form, y) in enumerate(zip(self.forms, agreed, strict=True)):
                sheet.add_metric(metric, form, np.where(complete, y, np.nan), starts, code(CONSENSUS), 0 * starts)

    def _tally_arm(self, scored: Scored, arm: int, a: Ints, b: Ints, starts: Ints, sheet: Sheet) -> None:
        where, cases = sheet.at(starts, code(arm)), scored.cases
        where.add(PAIRS, 0)
        agreement = self._agreement(cases, a, b)
        known = ~np.isnan(agreement)
        where.of(known).add(AGREEMENT, 0, agreement[known], agreement[known] ** 2)
        # A label can be in time for the later prediction alone.
        alike = np.where(np.isnan(cases.label[a]) == np.isnan(cases.label[b]), 1, np.nan)
        unit = scored.records["unit"][a, 0]
        for metric, (form, y) in enumerate(zip(self.forms, scored.numbers, strict=True)):
            # Only a mean's covariance follows from sums by row, so the rest are paired by groups of ids.
            groups = group_of(unit if form.is_mean else np.where(unit == 0, scored.records["lo"][a], unit))
            sheet.add_metric(metric, form, y[a] * alike, starts, code(arm, PAIRED_CONTROL), groups)
            sheet.add_metric(metric, form, y[b] * alike, starts, code(arm), groups)
            sheet.add_joint(metric, form, y[a] * alike, y[b], starts, arm)

    def _agreement(self, cases: Cases, a: Ints, b: Ints) -> Floats:
        if self.model.classes:
            return np.where(cases.served[a] == cases.served[b], 1.0, 0.0)
        one, other = cases.output[a], cases.output[b]
        if self.model.task == "ranking":
            items = np.sort(np.hstack([one, other]), axis=1)
            common = ((items[:, 1:] == items[:, :-1]) & (items[:, 1:] != 0)).sum(axis=1)
            return ratio(common, np.maximum(np.count_nonzero(one, axis=1), np.count_nonzero(other, axis=1)))
        gap = np.abs(one - other)[:, 0]
        return np.where(np.isnan(gap), np.nan, gap <= CLOSE * np.maximum(np.abs(one), np.abs(other))[:, 0])

    def _consensus(self, cases: Cases, row: Ints, control: Ints) -> Cases:
        """The mean of the outputs, and the class with the most votes."""
        output = np.zeros((len(control), cases.output.shape[1]))
        np.add.at(output, row, cases.output)
        output /= np.bincount(row)[:, None]
        served = cases.served[control]
        if classes := len(self.model.classes):
            votes = np.zeros((len(control), classes))
            np.add.at(votes, (row, cases.served), 1)
            binary = self.model.task == "binary"
            leaning = np.hstack([output < self.tie, output >= self.tie]) if binary else output
            leaning = np.where(np.isnan(output[:, :1]), served[:, None] == np.arange(classes), leaning)
            served = (votes + leaning / 2).argmax(axis=1)
        return Cases(served, output, cases.label[control], values={key: y[control] for key, y in cases.values.items()})
