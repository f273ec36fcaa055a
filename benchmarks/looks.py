"""All the looks at one simulated experiment, worked out side by side.

The cells, strata, horizon, variances, guards, p-values and correction are the product's. Only the join and the store
are left out, and a test shows that the engine gives the same p-values.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtr

from monitor.aggregates.cells import Cells, collect
from monitor.aggregates.deltas import CellDeltas, combine
from monitor.aggregates.statistics import (
    Stat,
    add_delays,
)
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Floats, Ints, group_sum, ratio
from monitor.core.times import MINUTE
from monitor.experiments.aggregator import Pairing, Scored
from monitor.experiments.allocation import Allocation
from monitor.experiments.analysis import Design
from monitor.experiments.arm_cells import ArmCells, group_of, own_codes
from monitor.experiments.estimates import Strata
from monitor.experiments.experiment import ArmMaturity
from monitor.stats.linearization import Cases
from monitor.stats.sequential import holm
from monitor.tasks.values import value_metric
from monitor.windows.maturity import Maturity

STEP = 10 * MINUTE
"""A bucket, and the time between two looks."""
VALUES = ("first", "second")
MODEL = ModelSettings.model_validate({"task": "binary", "values": VALUES, "bucket": "10m"})
_METRICS = {
    metric.name: metric
    for metric in [*MODEL.ml_task.metrics, *(value_metric(name, at, "higher") for at, name in enumerate(VALUES))]
}


@dataclass(frozen=True)
class Trial:
    """Predictions in time order. Look k comes at the end of step k."""

    looks: int
    metrics: tuple[str, ...]
    step: Ints
    arm: Ints
    cases: Cases
    unit: Array | None = None  # hashes
    delay: Ints | None = None  # of each label, from the start of its step; without it, labels come at once
    entry: Ints | None = None  # for a paired test: the id

    @property
    def arms(self) -> int:
        return int(self.arm.max()) + 1

    @property
    def design(self) -> Design:
        given = {"model": "m", "control": "0", "metrics": self.metrics, "paired": self.entry is not None}
        return Design(ExperimentSettings.model_validate(given), MODEL, [_METRICS[name] for name in self.metrics])

    @property
    def labelled_at(self) -> Ints:
        return self.step if self.delay is None else self.step + self.delay // STEP


def p_values(trial: Trial) -> tuple[Floats, Floats]:
    """By comparison and look: those that the product reports as `p`, and as `fixed_p`."""
    design, shape = trial.design, ((trial.arms - 1) * len(trial.metrics), trial.looks)
    own, fixed = np.ones(shape), np.ones(shape)
    for looks, samples in _samples(trial):
        for at, test in enumerate(design.tests(samples, trial.arms)):
            own[at, looks], fixed[at, looks] = test.p, test.contrast.fixed_p
    return holm(np.minimum.accumulate(own, axis=1)), fixed


def plain_p_values(trial: Trial) -> Floats:
    """A z-test of means on all the labels that have come, by comparison and look, from 30 cases an arm."""
    place, size = trial.arm * (trial.looks + 1) + np.minimum(trial.labelled_at, trial.looks), trial.looks + 1
    found = []
    for measure in trial.design.measures:
        y = measure.per_row(trial.cases)
        n, sums, squares = (
            group_sum(place, y**k, trial.arms * size).reshape(-1, size)[:, :-1].cumsum(1) for k in range(3)
        )
        mean = ratio(sums, np.where(n >= 30, n, 0))
        variance = ratio(np.maximum(ratio(squares, n) - mean**2, 0), n - 1)
        found.append(2 * ndtr(-np.abs(ratio(mean[1:] - mean[0], np.sqrt(variance[1:] + variance[0])))))
    return np.vstack(found)


def _samples(trial: Trial) -> Iterator[tuple[list[int], Strata]]:
    """The looks that have the same strata, with a sample for each."""
    cells, by_strata = _cells(trial), defaultdict(list)
    for look, strata in enumerate(_strata(trial)):
        by_strata[strata].append(look)
    entered, step = np.divmod(cells.starts, trial.looks)
    keys, key = np.unique(cells.keys, return_inverse=True)
    for strata, looks in by_strata.items():
        piece = np.searchsorted(looks, entered) * len(strata) + np.searchsorted(strata, step, side="right") - 1
        shape = len(looks) + 1, len(strata) * len(keys)
        sums = [group_sum(piece * len(keys) + key, row, shape[0] * shape[1]).reshape(shape)[:-1] for row in cells.sums]
        running = np.cumsum(sums, axis=1).reshape(4, -1)
        piece, at = np.divmod(filled := np.flatnonzero(running[0]), len(keys))
        of_piece = np.arange(len(looks)).repeat(len(strata))
        yield looks, Strata(CellDeltas(piece, keys[at], running[:, filled]), of_piece, len(looks))


def _cells(trial: Trial) -> CellDeltas:
    """A row's start holds the look that first has it, and its step."""
    design, rows = trial.design, list[CellDeltas]()
    ids = np.random.default_rng(0).integers(1, 2**63, len(trial.step), np.uint64)
    unit = np.zeros(len(ids), np.uint64) if trial.unit is None else trial.unit
    codes = own_codes(trial.arm, np.where(unit == 0, ids, unit))
    mature = trial.step if trial.delay is None else np.searchsorted(_horizons(trial), trial.step, side="right")
    sheet, starts = ArmCells(rows), np.maximum(mature, trial.labelled_at) * trial.looks + trial.step
    sheet.at(mature * trial.looks + trial.step, codes).add(Stat.PREDICTIONS)

    def measure(cases: Cases) -> list[Floats]:
        return [each.per_row(cases) for each in design.measures]

    forms, numbers = [each.binning for each in design.measures], measure(trial.cases)
    if trial.entry is None:
        for at, (form, y) in enumerate(zip(forms, numbers, strict=True)):
            sheet.add_metric(at, form, y, starts, codes, group_of(unit))
    else:
        records = np.rec.fromarrays([ids, unit[:, None]], [("lo", "u8"), ("unit", "u8", (1,))])
        scored = Scored(trial.entry, trial.arm, starts, records, trial.cases, numbers)
        Pairing(MODEL, forms, measure, trial.arms, 0.5).tally(scored, sheet)
    return combine(rows)


def _allocation(trial: Trial) -> Allocation:
    place, size = trial.step * trial.arms + trial.arm, trial.looks * trial.arms
    first = slice(None) if trial.unit is None else np.unique(trial.unit, return_index=True)[1]
    predictions, units = (np.bincount(at, minlength=size).reshape(-1, trial.arms) * 1.0 for at in (place, place[first]))
    return Allocation(np.arange(trial.looks) * STEP, predictions, units)


def _strata(trial: Trial) -> Iterator[tuple[int, ...]]:
    whole = _allocation(trial)
    for look in range(trial.looks):
        yield tuple(whole.before((look + 1) * STEP).strata()) if trial.entry is None else (0,)


def _horizons(trial: Trial) -> Ints:
    """At each look, how many steps are mature."""
    assert trial.delay is not None
    rows, whole = list[CellDeltas](), _allocation(trial)
    where = ArmCells(rows).at(trial.step, 0)
    where.add(Stat.PREDICTIONS)
    add_delays(where, trial.cases.label.astype(np.int64), trial.delay, np.ones(len(trial.step), bool))
    bounds, labelled_at, look = np.searchsorted(trial.step, np.arange(trial.looks + 1)), trial.labelled_at, 0

    def read(arm: int, start: int, end: int) -> Cells:
        at = np.arange(bounds[max(start // STEP, 0)], bounds[end // STEP])
        at = at[trial.arm[at] == arm]
        keys = np.concatenate([rows[0].keys[at], rows[1].keys[at[labelled_at[at] <= look]]])
        return collect(keys, np.ones((4, len(keys))))

    horizon, found = ArmMaturity({}, partial(Maturity, settings=MODEL, value_codes={}, of=trial.metrics)), []
    for look in range(trial.looks):
        arm = trial.arm[bounds[look] : bounds[look + 1]]
        horizon.note_predictions(arm, np.full(len(arm), look * STEP))
        horizon.note_outcomes(now := (look + 1) * STEP)
        found.append((horizon.update(read, whole.before(now), now) or 0) // STEP)
    return np.maximum.accumulate(found)
