"""The cells and the estimates of custom metrics. definitions.py says what each row's y and weight are.

A row's whole weight w is its sampling weight times the metric's `weight`. The value Σwy / Σw and its variance need five
sums, which take two cells. The cells' own Σw and Σw² stay those of rows without weights, so that a metric weighted by
money does not pass for a sampling weight. They show only what an adjustment or a design effect has multiplied by.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from monitor.aggregates.bins import NO_SCORE, SCORE_EDGES, Scale, score_bin
from monitor.aggregates.cells import Cells
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import CellLayout, Statistic
from monitor.aggregates.statistics import Stat
from monitor.aggregates.units import Probe, UnitSums, UnitTable, add_by_unit
from monitor.core.arrays import Array, Floats, Ints, divide, group_sum
from monitor.stats import linearization, weighted_means
from monitor.stats.design_effects import Residuals
from monitor.stats.intervals import Estimate
from monitor.stats.linearization import Cases
from monitor.stats.weighted_means import RatioSums
from monitor.tasks.caveats import Needs
from monitor.tasks.definitions import CustomMetric, Definition, RowValues
from monitor.tasks.metric import GroupedStats, Metric
from monitor.tasks.strata import BinTable, score_bands

FAMILY = "custom_metric"
CUSTOM = Statistic(code=21, bits={"code": 7, "stratum": 7, "size": 9, "is_squared": 1}, columns=("one", "y", "y2"))
"""The columns are Σw and Σwy or, if `is_squared`, Σw², Σw²y and Σw²y². `size` keeps rows of unlike size apart."""
MAX_DEFINITIONS = 1 << CUSTOM.fields["code"]
_STRATUM = CellLayout({"band": 6, "served": 1})
"""A binary model's strata, by which selective labels are corrected. Other tasks have the stratum 0."""
_LOWEST_BAND, _HIGHEST_BAND, _NO_BAND = -31, 30, 62
FAILED, NULL = 126, 127
"""The strata of the rows that are left out."""


class Evaluated(NamedTuple):
    """One custom metric on some predictions."""

    values: RowValues
    weights: Floats | None  # the rows' sampling weights, unless all are 1

    @property
    def whole_weights(self) -> Floats:
        return self.values.weight if self.weights is None else self.values.weight * self.weights


def strata_of(served: Array, output: Array, scale: Scale) -> Ints:
    """Returns the stratum of each prediction of a binary model."""
    score = scale.to_unit(output[:, 0])
    bins = score_bin(np.nan_to_num(score))
    return _strata(served.astype(np.int64), score_bands(np.where(np.isnan(score), NO_SCORE, bins), SCORE_EDGES[bins]))


def _strata(served: Ints, bands: Ints) -> Ints:
    band = np.where(bands == NO_SCORE, _NO_BAND, np.clip(bands, _LOWEST_BAND, _HIGHEST_BAND) - _LOWEST_BAND)
    return _STRATUM.pack(band=band, served=served)


def add_custom(builder: DeltaBuilder, code: int, definition: Definition, rows: Evaluated, strata: Ints) -> None:
    """Counts one metric. `builder` has a row for each of `rows`, and its own weights are not used."""
    builder, (y, _, is_failed, is_null) = replace(builder, weights=None), rows.values
    for stratum, marked in {FAILED: is_failed, NULL: is_null}.items():
        if marked.any():
            builder.subset(marked).add(CUSTOM, code=code, stratum=stratum)
    counts = ~np.isnan(y)
    builder, y, w = builder.subset(counts), y[counts], rows.whole_weights[counts]
    cell: dict[str, Array | int] = {"code": code, "stratum": strata[counts], "size": _sizes(definition, y, w)}
    builder.add(CUSTOM, by_segment=True, **cell, one=w, y=w * y)
    builder.add(CUSTOM, by_segment=True, **cell, is_squared=1, one=w**2, y=w**2 * y, y2=(w * y) ** 2)
    if builder.units is not None:
        for stratum, term in enumerate((w, w * y, w**2 * y)):
            add_by_unit(builder, Probe.FIRST_CUSTOM + code, term, stratum, is_bounded=False)


def _sizes(definition: Definition, y: Floats, w: Floats) -> Array:
    """Returns a number from the magnitudes of y and w. A large row then has a cell to itself.

    So the tails can be fitted, and a corrected outlier leaves no rounding error among the ordinary rows.
    """

    def steps(x: Floats, bits: int, doublings: int, lowest: int) -> Array:
        """Numbers the magnitudes from 2 ** lowest up, in steps of some doublings. Zero has the number 0."""
        step = np.clip((np.frexp(x)[1].astype(np.int64) - lowest) // doublings, 1, (1 << bits) - 1)
        return np.where(x == 0, 0, step)

    if definition.is_share:
        return np.asarray(steps(w, 8, 1, -128) << 1 | (y == 1))
    size = steps(w, 4, 3, -12) << 4 | steps(y, 4, 3, -18) if definition.weight else steps(y, 8, 1, -128)
    return np.asarray(size << 1 | (y < 0))


def weighted_by_score(cells: Cells, table: BinTable, weights: Floats) -> Cells:
    """Gives a binary model's custom cells the weights of the labels of their strata. `weights` is by bin of `table`."""
    if not (is_custom := cells.holds(CUSTOM)).any() or (weights == 1).all():
        return cells
    bits = CUSTOM.fields["stratum"]
    strata, at = np.unique(table.versions << bits | _strata(table.served, table.band), return_inverse=True)
    factors = divide(group_sum(at, table.labelled * weights, 0), group_sum(at, table.labelled, 0))
    wanted = cells.versions << bits | cells.read(CUSTOM, "stratum")
    found = np.minimum(strata.searchsorted(wanted), len(strata) - 1)
    return cells.reweighted(np.where(is_custom & (strata[found] == wanted), factors[found], 1))


def custom_metric(custom: CustomMetric, is_binary: bool) -> Metric:
    """Returns the metric. Only a binary model's can be corrected for selective labels."""
    definition, code = custom.definition, custom.code
    return Metric(
        custom.name,
        custom.better,
        "share" if definition.is_share else "number",
        "A metric that is defined under the model's `metrics`",
        partial(_estimate, definition, code),
        family=FAMILY,
        labels={"name": custom.name},
        binomial=definition.is_share,
        linearization=linearization.mean(partial(_row_values, code)),
        unbounded_mean=not definition.is_share,
        needs=Needs(served=definition.served, unweighted=not is_binary),
        proxy=_UnitMean(Probe.FIRST_CUSTOM + code),
        is_amount=not definition.is_share,
        left_out=partial(_left_out, code),
    )


def with_row_values(cases: Cases, by_code: dict[int, Evaluated]) -> Cases:
    """Attaches each metric's y to the cases, where its linearization reads it."""
    return replace(cases, derived={**cases.derived, **{(FAMILY, code): e.values.y for code, e in by_code.items()}})


def _row_values(code: int, cases: Cases) -> Floats:
    """Returns each row's y. The consensus of several versions has none."""
    return cases.derived.get((FAMILY, code), np.full(len(cases.label), np.nan))


def _left_out(code: int, stats: GroupedStats) -> dict[str, Floats]:
    every = stats.histogram(CUSTOM)
    own = every.count * (every["code"] == code)
    return {name: every.total(own * (every["stratum"] == at)) for name, at in {"failed": FAILED, "nulls": NULL}.items()}


def _estimate(definition: Definition, code: int, stats: GroupedStats) -> Estimate:
    every = stats.histogram(CUSTOM)
    own = every.where((every["code"] == code) & (every["stratum"] < FAILED) & (every.count > 0))
    plain, squared = (own.where(own["is_squared"] == flag) for flag in (0, 1))
    # An adjustment multiplies each column by its factor once. The sums under w² need it twice, and the design effect.
    again = squared.cases.typical_weight
    sums = RatioSums(plain, plain["one"], plain["y"], *(again * squared[name] for name in CUSTOM.columns))
    unseen = _unseen_squares(definition, stats, squared)
    if definition.is_share:
        return weighted_means.share(sums, unseen, has_tail=definition.weight is not None)
    return weighted_means.mean(sums, unseen)


def _unseen_squares(definition: Definition, stats: GroupedStats, squared: GroupedHistogram) -> weighted_means.Unseen:
    """Allows for one more heavily weighted row than the sample has, as the confusion matrix does. See `CAVEAT`."""
    if not stats.caveats:
        return weighted_means.Unseen(np.zeros((len(stats), 0)), squared.cell * 0)
    by_class = stats.caveats.unseen_squares(len(stats.classes))
    if definition.served is not None:
        by_class = by_class * (np.arange(2) == definition.served)
    elif len(stats.classes) > 2:
        by_class = by_class.max(axis=1, keepdims=True)
    if definition.weight:
        predictions = stats.histogram(Stat.PREDICTIONS).group_cases
        typical = divide(squared.total(squared.count * squared.mean("one")), squared.n)
        by_class = by_class * (typical * divide(predictions.count, predictions.weight) ** 2)[:, None]
    return weighted_means.Unseen(by_class, _STRATUM.unpack(squared["stratum"], "served"))


@dataclass(frozen=True)
class _UnitMean:
    """The proxy of a custom metric is the metric itself. The three strata of its probe sum w, wy and w²y."""

    probe: int

    def __call__(self, table: UnitTable) -> Residuals:
        w, wy, w2y = (table.sums(self.probe, (stratum,)) for stratum in range(3))
        return Residuals.of_mean(UnitSums(w.count, w.value, w.weighted_square, wy.value, w2y.value, wy.weighted_square))
