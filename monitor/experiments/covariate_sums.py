"""Counts a covariate into an experiment's cells, and reads one arm's sums from them. covariates.py uses the sums.

A covariate is counted for every prediction, under the prediction's own weight, so no outcome changes those cells. Its
products with a metric are counted for the metric's cases, and are corrected with them.

The cells are split by the covariate's *size*, a bin that is eight times as wide as the one before. A huge value
therefore leaves no rounding error in the other sums, and can be set aside when the cells are read.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from monitor.aggregates.deltas import CellDeltas, DeltaBuilder
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import Stat
from monitor.core.arrays import Array, Bools, Floats, Ints, divide, group_sum
from monitor.experiments.cells import FIRST_COVARIATE_CODE, UNIT_GROUPS, add_with_excess, fold_excess, is_excess
from monitor.experiments.estimates import ArmEstimate, Moments, Strata, StratumWeights
from monitor.stats.linearization import COARSE_FACTOR, Binning
from monitor.stats.scores import influence_scale

MISSING, ZERO_SIZE, SIZES = 0, 1, 128
"""The sizes of a missing value and of 0, and the number of sizes. They are part of the stored format."""
USUAL_SHARE, SIZES_ABOVE_USUAL = 0.99, 2
"""A value is taken as missing if it is over 2 sizes above the 99th percentile of the values that are not zero.

That is from 64 to 512 times the percentile. One placeholder such as 999,999,999 would otherwise flatten the slope.
"""
ROUNDING = 1e-9
"""A sum of squared deviations under this share of the sum of squares is rounding error."""

COVARIATE = Statistic(
    code=FIRST_COVARIATE_CODE, bits={"excess": 1, "covariate": 16, "size": 7}, columns=("value", "squared")
)
"""The predictions by the size of each covariate. `covariate` is its index in `ExperimentSettings.adjusted_metrics`."""


@cache
def product_statistic(covariate: int) -> Statistic:
    """Returns the statistic of a metric's cases by coarse cell of y, and by size of the covariate x.

    A case counts under its own weight times its prediction's weight. There are no excess cells.
    """
    bits = {"size": 7, "has_unit": 1, "bin": 16}
    return Statistic(code=FIRST_COVARIATE_CODE + 1 + covariate, bits=bits, columns=("y", "x", "product"))


def _sizes(x: Floats) -> Ints:
    by_exponent = np.clip(np.frexp(np.nan_to_num(x))[1] // 3 + SIZES // 2, ZERO_SIZE + 1, SIZES - 1)
    return np.select([np.isnan(x), x == 0], [MISSING, ZERO_SIZE], by_exponent).astype(np.int64)


def count_covariate(covariate: int, x: Floats, predictions: DeltaBuilder) -> None:
    """Counts each prediction's covariate in all traffic, and in its unit group. NaN is a missing value."""
    value = np.nan_to_num(x)
    values: dict[str, Array] = {"covariate": np.full(len(x), covariate), "size": _sizes(x)}
    values |= {"value": value, "squared": value**2}
    add_with_excess(predictions, COVARIATE, in_groups=False, **values)
    has_unit = np.count_nonzero(predictions.segments, axis=1) > 0
    of_units = {name: column[has_unit] for name, column in values.items()}
    add_with_excess(predictions.subset(has_unit), COVARIATE, in_groups=True, **of_units)


def count_products(
    covariate: int, binning: Binning, y: Floats, x: Floats, rows: DeltaBuilder, own_weights: Floats | None
) -> None:
    """Counts a metric's cases together with their covariate. `rows` has the metric's weights and the unit groups."""
    if own_weights is not None:
        rows = replace(rows, weights=own_weights if rows.weights is None else own_weights * rows.weights)
    is_case = ~np.isnan(y)
    y, x, cases = y[is_case], x[is_case], rows.subset(is_case)
    value, has_unit = np.nan_to_num(x), np.count_nonzero(cases.segments, axis=1) > 0
    fields: dict[str, Array] = {"size": _sizes(x), "has_unit": 1 * has_unit, "bin": binning.cell(y) // COARSE_FACTOR}
    columns = {"y": y, "product": y * value} if binning.is_mean else {}
    cases.add(product_statistic(covariate), by_segment=False, x=value, **fields, **columns)


def covariate_cells(strata: Strata, covariate: int, codes: Sequence[int]) -> CellDeltas:
    """Returns the COVARIATE cells of one covariate in one arm."""
    cells = strata.select(codes, COVARIATE)
    return cells.where(cells.read(COVARIATE, "covariate") == covariate)


def largest_size(strata: Strata, arms: Sequence[CellDeltas]) -> Ints:
    """Returns, for each sample, the largest size that is used. It does not depend on which arm has which value."""
    counts = np.zeros(strata.sample_count * SIZES)
    for cells in arms:
        rows = cells.where(cells.is_overall & ~is_excess(cells))
        place = strata.sample_of_stratum[rows.starts] * SIZES + rows.read(COVARIATE, "size")
        counts += group_sum(place, rows.count, len(counts))
    up_to = counts.reshape(-1, SIZES)[:, ZERO_SIZE + 1 :].cumsum(axis=1)
    usual: Ints = ZERO_SIZE + 1 + (up_to < USUAL_SHARE * up_to[:, -1:]).sum(axis=1)
    return usual + SIZES_ABOVE_USUAL


class CovariateSums:
    """One arm's sums of the terms (1, k, k x), where k is 1 if a prediction's covariate x is known, and else 0.

    A *regressor* is a combination of the three terms, given as a row of coefficients for each sample. For example,
    (0, -20, 1) is x - 20 where x is known, and 0 where it is missing.
    """

    def __init__(
        self,
        strata: Strata,
        covariate: int,
        codes: Sequence[int],
        cells: CellDeltas,
        weights: StratumWeights,
        largest: Ints,
        metric: ArmEstimate,
    ) -> None:
        """`cells` comes from `covariate_cells`, and `metric` is the same arm's estimate under the same `weights`."""
        self._strata, self._largest, size = strata, largest, strata.sample_count
        factor_of_stratum = weights.frequency * weights.scale
        predictions = weights.apply(strata.cases(codes, Stat.PREDICTIONS))
        predictions = predictions.map(lambda each: group_sum(strata.sample_of_stratum, each, size))
        self.n, self._scale = predictions.effective, np.nan_to_num(influence_scale(predictions))

        cells, under_w2 = fold_excess(cells, COVARIATE)
        sample, group, cases = strata.sample_of_stratum[cells.starts], cells.segments, cells.cases.cleaned()
        factor, known = factor_of_stratum[cells.starts] * (cells.count > 0), self._is_known(cells, COVARIATE)
        weight, squares = cases.weight * factor, cases.squares * factor**2
        # The second axis of these sums is the unit group. Group 0 has all predictions.
        terms = weight, weight * known, cells.read(COVARIATE, "value") * factor * known
        place, shape = sample * (1 + UNIT_GROUPS) + group, (size, 1 + UNIT_GROUPS)
        by_group = np.stack([group_sum(place, term, size * shape[1]).reshape(shape) for term in terms], axis=-1)
        self.totals, self._by_group = by_group[:, 0], by_group[:, 1:]
        self.missing = group_sum(sample, cells.count * ((group == 0) & ~known & (factor > 0)), size)

        # Here the first axis has all predictions, and then those with a unit.
        place = (group > 0) * size + sample
        terms_w2 = squares, squares * known, *(under_w2[name] * factor**2 * known for name in COVARIATE.columns)
        one, k, x, xx = (group_sum(place, term, 2 * size).reshape(2, size) for term in terms_w2)
        self._squares = np.moveaxis(np.array([[one, k, x], [k, k, x], [x, x, xx]]), (0, 1), (2, 3))
        self._products = self._read_products(product_statistic(covariate), codes, factor_of_stratum, metric)

    def moments(self, regressor: Floats) -> Moments:
        """Returns the mean of a regressor over the arm's predictions, with what its variance needs."""
        influence = self._centred(regressor) * self._scale[:, None]
        variance, in_groups = np.maximum(np.einsum("si,psij,sj->ps", influence, self._squares, influence), 0)
        by_group = np.einsum("sgi,si->sg", self._by_group, influence)
        return Moments(self.mean(regressor), self.n, variance, in_groups, self._by_group[:, :, 0], by_group)

    def covariances(self, regressor: Floats) -> Floats:
        """Returns the covariance of a regressor's mean with the metric, and the part that is from rows with a unit."""
        covariances: Floats = (self._products * self._centred(regressor)).sum(axis=-1) * self._scale
        return covariances

    def mean(self, regressor: Floats) -> Floats:
        return divide((self.totals * regressor).sum(axis=1), self.totals[:, 0])

    def scatter(self, first: Floats, second: Floats) -> Floats:
        """Returns the sum of the products of two regressors' deviations from their means, under w²."""
        total: Floats = np.einsum("si,sij,sj->s", self._centred(first), self._squares[0], self._centred(second))
        return total

    def scatter_with_metric(self, regressor: Floats) -> Floats:
        """Like `scatter`, for a regressor and the metric. For a mean without weights, this is Σ(x - x̄)(y - ȳ)."""
        return divide(self.covariances(regressor)[0], self._scale**2)

    def rounding(self, regressor: Floats) -> Floats:
        """Returns the largest `scatter` of a regressor with itself that could be rounding error."""
        total: Floats = np.einsum("si,sii->s", self._centred(regressor) ** 2, self._squares[0])
        return ROUNDING * total

    def _centred(self, regressor: Floats) -> Floats:
        return regressor - np.outer(self.mean(regressor), [1, 0, 0])

    def _is_known(self, cells: CellDeltas, statistic: Statistic) -> Bools:
        size = cells.read(statistic, "size")
        known: Bools = (size != MISSING) & (size <= self._largest[self._strata.sample_of_stratum[cells.starts]])
        return known

    def _read_products(
        self, statistic: Statistic, codes: Sequence[int], factor_of_stratum: Floats, metric: ArmEstimate
    ) -> Floats:
        """Returns the sums of each term times the case's influence: of all cases, and of those with a unit."""
        cells, size = self._strata.select(codes, statistic), self._strata.sample_count
        cells = cells.where((factor_of_stratum[cells.starts] > 0) & (cells.count > 0))
        sample, factor = self._strata.sample_of_stratum[cells.starts], factor_of_stratum[cells.starts] ** 2
        base, slope = np.nan_to_num(metric.coarse_influence(sample, cells.read(statistic, "bin"))) * factor
        y, x, product = (cells.read(statistic, name) for name in statistic.columns)
        influence, known = base * cells.cases.cleaned().weight + slope * y, self._is_known(cells, statistic)
        terms = influence, influence * known, (base * x + slope * product) * known
        # The effect by day reads no unit groups, and then treats every row as if it had no unit.
        in_groups = cells.read(statistic, "has_unit") * (self._by_group[:, :, 0].sum(axis=1) > 0)[sample]
        sums = [[group_sum(sample, term * rows, size) for term in terms] for rows in (1, in_groups)]
        return np.moveaxis(np.array(sums), 1, 2)
