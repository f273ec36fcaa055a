"""Computes all the interim analyses of one simulated experiment at once, for benchmarks/experiments.py.

Running 1,000 checks through the engine for each of 1,000 experiments would take too long. Here each analysis is one
sample of a `Strata`, so one numpy call tests them all. The cells, strata, maturity, variances, guards, p-values and
correction are the product's. Only the join and the store are left out, and a test shows that the engine gives the same
p-values.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.special import ndtr

from monitor.aggregates.cells import Cells, collect, sums_of
from monitor.aggregates.deltas import CellDeltas, combine
from monitor.aggregates.statistics import Stat, add_delays
from monitor.aggregates.tally import Tally
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Floats, Ints, group_sum, ratio
from monitor.core.times import MINUTE
from monitor.experiments.allocation import Allocation
from monitor.experiments.analysis import Design, SequentialTest
from monitor.experiments.cells import arm_builder, count_metric, unit_groups, version_codes_of_rows
from monitor.experiments.completeness import ArmMaturity
from monitor.experiments.covariate_sums import count_covariate, count_products
from monitor.experiments.estimates import Strata
from monitor.experiments.pairs import ArmRows, PairCounter
from monitor.stats.linearization import Cases
from monitor.stats.sequential import holm
from monitor.tasks.values import value_metric
from monitor.windows.maturity import Maturity

STEP = 10 * MINUTE
"""The length of a bucket, and the time between two analyses."""
MIN_Z_TEST_CASES = 30
VALUES = ("first", "second")
MODEL = ModelSettings.model_validate(
    {"task": "binary", "values": VALUES, "bucket": "10m", "operating_points": {"fpr": 0.05, "top": 0.05}}
)
_METRICS = {
    metric.name: metric
    for metric in [*MODEL.ml_task.metrics, *(value_metric(name, at, "higher") for at, name in enumerate(VALUES))]
}


@dataclass(frozen=True)
class Trial:
    """A simulated experiment. Each array has an entry per prediction, in time order. Analysis k ends step k."""

    analyses: int
    metrics: tuple[str, ...]
    step: Ints
    arm: Ints
    cases: Cases
    unit: Array | None = None  # the unit's hash
    delay: Ints | None = None  # the label's delay from the start of the step; without it, labels come at once
    id: Ints | None = None  # given only for a paired experiment
    weights: Floats | None = None  # the predictions' weights
    covariate: Floats | None = None  # that of the first metric; NaN if it is missing

    @property
    def arm_count(self) -> int:
        return int(self.arm.max()) + 1

    @property
    def design(self) -> Design:
        settings = {"model": "m", "control": "0", "metrics": self.metrics, "paired": self.id is not None}
        if self.covariate is not None:
            settings["covariates"] = {self.metrics[0]: "earlier"}
        return Design(ExperimentSettings.model_validate(settings), MODEL, [_METRICS[name] for name in self.metrics])

    @property
    def labelled_at(self) -> Ints:
        """The step in which each label arrives."""
        return self.step if self.delay is None else self.step + self.delay // STEP

    @cached_property
    def cells(self) -> CellDeltas:
        return _cells(self)


def p_values(trial: Trial) -> tuple[Floats, Floats]:
    """Returns what the product reports as `p` and as `fixed_p`, with a row per comparison and a column per analysis."""
    shape = ((trial.arm_count - 1) * len(trial.metrics), trial.analyses)
    sequential, fixed = np.ones(shape), np.ones(shape)
    for analyses, tests in tests_at(trial, range(trial.analyses)):
        for comparison, test in enumerate(tests):
            sequential[comparison, analyses], fixed[comparison, analyses] = test.p, test.contrast.fixed_p
    return holm(np.minimum.accumulate(sequential, axis=1)), fixed


def tests_at(trial: Trial, chosen: Sequence[int]) -> Iterator[tuple[list[int], list[SequentialTest]]]:
    """Yields the `chosen` analyses, which must be in order, in sets. Each set has a test for each comparison."""
    design = trial.design
    for analyses, strata in _stratified_cells(trial, chosen):
        yield analyses, design.tests(strata, trial.arm_count)


def naive_p_values(trial: Trial) -> Floats:
    """Returns the p-values of a plain z-test of means on all labels so far, in the same shape as `p_values`.

    This test knows nothing of units, weights, strata or maturity. It starts at 30 cases in each arm.
    """
    width = trial.analyses + 1  # The last column takes the labels that arrive after the last analysis.
    column = trial.arm * width + np.minimum(trial.labelled_at, trial.analyses)

    def running_sum(values: Floats) -> Floats:
        return group_sum(column, values, trial.arm_count * width).reshape(-1, width)[:, :-1].cumsum(axis=1)

    by_metric = []
    for linearization in trial.design.linearizations:
        y = linearization.per_row(trial.cases)
        n, sums, squares = (running_sum(np.where(np.isnan(y), 0, y**power)) for power in range(3))
        mean = ratio(sums, np.where(n >= MIN_Z_TEST_CASES, n, 0))
        variance = ratio(np.maximum(ratio(squares, n) - mean**2, 0), n - 1)
        by_metric.append(2 * ndtr(-np.abs(ratio(mean[1:] - mean[0], np.sqrt(variance[1:] + variance[0])))))
    return np.vstack(by_metric)


def _stratified_cells(trial: Trial, chosen: Sequence[int]) -> Iterator[tuple[list[int], Strata]]:
    """Yields each set of analyses that cut time into the same strata, with their cells as one sample per analysis."""
    cells, analyses_by_cuts = trial.cells, defaultdict(list)
    for analysis, cuts in zip(chosen, _stratum_starts(trial, chosen), strict=True):
        analyses_by_cuts[cuts].append(analysis)
    first_analysis, step = np.divmod(cells.starts, trial.analyses)
    keys, key_index = np.unique(cells.keys, return_inverse=True)
    for cuts, analyses in analyses_by_cuts.items():
        # Add each cell to the first of these analyses that has it. A running sum then passes it to the later ones.
        stratum = np.searchsorted(analyses, first_analysis) * len(cuts) + np.searchsorted(cuts, step, side="right") - 1
        position, shape = stratum * len(keys) + key_index, (len(analyses) + 1, len(cuts) * len(keys))
        added = [group_sum(position, row, shape[0] * shape[1]).reshape(shape)[:-1] for row in cells.sums]
        sums = np.cumsum(added, axis=1).reshape(len(cells.sums), -1)
        counts, *_ = sums
        occupied = np.flatnonzero(counts)
        stratum, key = np.divmod(occupied, len(keys))
        sample_of_stratum = np.arange(len(analyses)).repeat(len(cuts))
        yield analyses, Strata(CellDeltas(stratum, keys[key], sums[:, occupied]), sample_of_stratum, len(analyses))


def _cells(trial: Trial) -> CellDeltas:
    """Returns the trial's cell deltas.

    A cell's start does not hold a time. It holds `first analysis that has the cell * analyses + the cell's step`.
    """
    linearizations = trial.design.linearizations
    id_hashes = np.random.default_rng(0).integers(1, 2**63, len(trial.step), np.uint64)
    unit = np.zeros(len(id_hashes), np.uint64) if trial.unit is None else trial.unit
    unit_or_id = np.where(unit == 0, id_hashes, unit)
    codes = version_codes_of_rows(trial.arm, unit_or_id)
    mature_at = trial.step if trial.delay is None else np.searchsorted(_mature_steps(trial), trial.step, side="right")
    builder = arm_builder(mature_at * trial.analyses + trial.step, codes, weights=trial.weights)
    builder.add(Stat.PREDICTIONS)
    if trial.covariate is not None:
        count_covariate(0, trial.covariate, replace(builder, segments=unit_groups(unit)[:, None]))
    parts = list(builder.parts)

    def row_values(cases: Cases) -> list[Floats]:
        return [linearization.per_row(cases) for linearization in linearizations]

    starts = np.maximum(mature_at, trial.labelled_at) * trial.analyses + trial.step
    binnings, by_metric = [linearization.binning for linearization in linearizations], row_values(trial.cases)
    if trial.id is None:
        builder = arm_builder(starts, codes, unit_groups(unit), trial.weights)
        for metric, (binning, y) in enumerate(zip(binnings, by_metric, strict=True)):
            count_metric(metric, binning, y, builder)
        if trial.covariate is not None:
            count_products(0, binnings[0], by_metric[0], trial.covariate, builder, trial.weights)
        parts += builder.parts
    else:
        pairs = PairCounter(MODEL.ml_task, binnings, row_values, min_arms=trial.arm_count, tie_threshold=0.5)
        rows = ArmRows(
            trial.id, trial.arm, starts, unit, unit_or_id, trial.cases, by_metric, [trial.weights] * len(by_metric)
        )
        parts += pairs.count(rows)
    return combine(parts)


def _allocation(trial: Trial) -> Allocation:
    position = trial.step * trial.arm_count + trial.arm
    first_of_unit = slice(None) if trial.unit is None else np.unique(trial.unit, return_index=True)[1]

    ones, weights = np.ones(len(position)), trial.weights
    cases = Tally.unweighted(ones) if weights is None else Tally(ones, weights, weights**2)

    def count(rows: Ints | slice) -> Tally:
        size = trial.analyses * trial.arm_count
        return cases[rows].map(lambda each: group_sum(position[rows], each, size).reshape(-1, trial.arm_count))

    return Allocation(np.arange(trial.analyses) * STEP, count(slice(None)), count(first_of_unit))


def _stratum_starts(trial: Trial, chosen: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yields, for each chosen analysis, the first step of each of its strata."""
    allocation = _allocation(trial)
    for analysis in chosen:
        yield tuple(allocation.before((analysis + 1) * STEP).strata()) if trial.id is None else (0,)


def _mature_steps(trial: Trial) -> Ints:
    """Returns how many steps are mature at each analysis."""
    assert trial.delay is not None
    allocation, labelled_at = _allocation(trial), trial.labelled_at
    builder = arm_builder(trial.step, 0)
    builder.add(Stat.PREDICTIONS)
    add_delays(builder, trial.cases.label.astype(np.int64), trial.delay, np.ones(len(trial.step), bool))
    predictions, delays = builder.parts  # Each has one cell for each prediction.
    first_row = np.searchsorted(trial.step, np.arange(trial.analyses + 1))

    def read_arm(analysis: int, arm: int, start: int, end: int) -> Cells:
        rows = np.arange(first_row[max(start // STEP, 0)], first_row[end // STEP])
        rows = rows[trial.arm[rows] == arm]
        keys = np.concatenate([predictions.keys[rows], delays.keys[rows[labelled_at[rows] <= analysis]]])
        return collect(keys, sums_of(Stat.PREDICTIONS, Tally.unweighted(np.ones(len(keys))), {}))

    maturity, mature_steps = (
        ArmMaturity({}, partial(Maturity, settings=MODEL, value_codes={}, metrics=trial.metrics)),
        [],
    )
    for analysis in range(trial.analyses):
        arms, now = trial.arm[first_row[analysis] : first_row[analysis + 1]], (analysis + 1) * STEP
        maturity.record_predictions(arms, np.full(len(arms), analysis * STEP))
        maturity.record_outcomes(now)
        mature_until = maturity.update(partial(read_arm, analysis), allocation.before(now), now)
        mature_steps.append((mature_until or 0) // STEP)
    return np.maximum.accumulate(mature_steps)
