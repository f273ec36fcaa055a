"""The ratios of a binary model that has `fairness`: each group's rates, divided by those of its reference group.

A group is one value of a segment, and a ratio is an ordinary metric of that segment. Many readers filter or renumber
the groups before they compute a metric. So when a window's cells are adjusted, each group gets a copy of the few cells
of its reference group that the rates need. The copy then stays with the group, and is never stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import Cells, collect
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.keys import Statistic
from monitor.aggregates.units import UNIT_GROUPS, UNIT_SUMS, Probe, UnitTable
from monitor.core.arrays import Bools, Floats, Ints, divide, expand, run_starts
from monitor.stats.design_effects import diluted
from monitor.stats.intervals import Estimate, Z
from monitor.stats.ratios import MIN_EFFECTIVE_CASES, rate_ratio
from monitor.tasks.binary import PREDICTIONS, SCORE, Binary, BinaryStats
from monitor.tasks.caveats import CAVEAT
from monitor.tasks.metric import Better, Metric

REFERENCE = Statistic(code=63, bits={"is_own": 1, "statistic": 6, "cell": 14})
"""A copy of a cell of the reference group, with that cell's columns. `is_own` is set in the reference group itself."""
GROUP_UNITS = Statistic(code=62, bits={"probe": 1, "stratum": 2, "unit_group": 6}, columns=UNIT_SUMS.columns)
"""Counts a group's rows by unit group, as UNIT_SUMS does those of all traffic. Its columns stay 0."""
_COPIED = PREDICTIONS, SCORE, CAVEAT, GROUP_UNITS
UNEVEN_LABELS_Z = 4
"""A group's labels are biased if their share of positive predictions is this many standard errors from the group's."""

RATIOS = {rate: f"{rate}_ratio" for rate in ("selection_rate", "recall", "false_positive_rate", "precision")}
"""The name of each ratio's metric, by the rate that it compares."""

_RATES = {metric.name: metric for metric in Binary.catalogue}


@dataclass(frozen=True)
class _Ratio:
    """Estimates one ratio for each group. A group that has no copy of a reference group has no value."""

    rate: Metric
    of_failures: bool = False  # whether the ratio is that of one minus `rate`

    def __call__(self, stats: BinaryStats, z: float = Z) -> Estimate:
        references, is_reference = _references(stats)
        if not len(references):
            return _where(np.zeros(len(stats), bool), self._rate(stats))
        groups = np.arange(len(stats))
        at = np.minimum(references.group_codes.searchsorted(groups), len(references) - 1)
        reference = _where(references.group_codes[at] == groups, self._rate(references).at(at))
        estimate = rate_ratio(self._rate(stats), reference, z)

        def exact(ends: Floats) -> Floats:
            return np.where(is_reference, estimate.value, ends)

        variance = estimate.variance * ~is_reference
        return Estimate.deferred(
            estimate.value, estimate.cases, variance, lambda: (exact(estimate.low), exact(estimate.high))
        )

    def design_effects(self, stats: BinaryStats) -> Floats:
        """Returns the larger design effect of each group and its reference. That of all traffic may be far smaller."""
        effects, (references, _) = self._design_effects(stats), _references(stats)
        at = references.group_codes
        effects[at] = np.maximum(effects[at], self._design_effects(references))
        return effects

    def _design_effects(self, stats: BinaryStats) -> Floats:
        effects, table = np.ones(len(stats)), UnitTable(stats.histogram(GROUP_UNITS))
        if len(table.groups) and self.rate.proxy:
            residuals = self.rate.proxy(table)
            # The rows of a few units cannot show how units differ, so each of those units counts as one case.
            units = np.count_nonzero(residuals.count, axis=-1)
            bound = divide(residuals.rows, units) * (units < MIN_EFFECTIVE_CASES)
            own = np.maximum(residuals.design_effect_or_bound(), bound)
            effects[table.groups] = diluted(own, residuals.rows, self.rate.estimate(stats).n[table.groups])
        return effects

    def _rate(self, stats: BinaryStats) -> Estimate:
        rate = self.rate.estimate(stats)
        if self.rate.needs_labels and stats.caveats:
            rate = _where(stats.caveats.against(self.rate.needs) == 0, rate)
        if self.rate.needs_labels and self.rate.needs.served is None:
            rate = _where(~_has_uneven_labels(stats), rate)
        if not self.of_failures:
            return rate
        return Estimate.deferred(1 - rate.value, rate.cases, rate.variance, lambda: (1 - rate.high, 1 - rate.low))


def _where(is_known: Bools, estimate: Estimate) -> Estimate:
    return estimate.undefined_where(~is_known)


def _references(stats: BinaryStats) -> tuple[BinaryStats, Bools]:
    """Unpacks the copies, each under its owner's index as the group's code. Also marks the reference groups."""
    copies = stats.histogram(REFERENCE)
    sums = copies.sums if copies.weights is None else np.concatenate([copies.sums, copies.weights])
    restored = np.zeros(len(copies.cell), np.int64)
    for statistic in _COPIED:
        restored = np.where(copies["statistic"] == statistic.code, keys.pack(0, statistic, copies["cell"]), restored)
    cells = collect(keys.with_group(restored, copies.group), sums) if len(restored) else Cells(restored, sums)
    return BinaryStats(cells, stats.classes), copies.total(copies["is_own"]) > 0


def _has_uneven_labels(stats: BinaryStats) -> Bools:
    """Marks the groups whose labels clearly favour one class served, and that no adjustment has corrected.

    A segment takes the adjustment of all traffic, which is wrong if its cases get labels by another rule. And before
    any adjustment is learned, labels of only the approved cases would give every group a recall of 1.
    """
    served, labelled = stats.confusion.predicted_cases, stats.confusion.cases
    share = np.nan_to_num(_RATES["selection_rate"].estimate(stats).value)
    gap = served.weight[:, 1] - share * labelled.weight
    seen = served.squares[:, 1] * (1 - share) ** 2 + served.squares[:, 0] * share**2
    z_squared = divide(gap**2, np.maximum(seen, labelled.squares * share * (1 - share)))
    # Without an adjustment, the labels may depend on the true class alone, and that leaves both rates right.
    is_in_doubt = (served.count == 0).any(axis=1) | (stats.caveats.is_adjusted if stats.caveats else False)
    uneven: Bools = is_in_doubt & (z_squared > UNEVEN_LABELS_Z**2) & (share * (1 - share) > 0)
    return uneven


def add_group_units(builder: DeltaBuilder, fields: Sequence[int], served: Ints, label: Floats | None = None) -> None:
    """Counts some predictions, or their labels, by unit group. `fields` has the codes of the `fairness` fields."""
    if builder.units is None or not fields:
        return
    has_unit = builder.units != 0
    probe, stratum = (Probe.PREDICTION, served) if label is None else (Probe.LABEL, 2 * label + served)
    replace(builder, segments=builder.segments[:, fields]).subset(has_unit).add_to_segments(
        GROUP_UNITS,
        probe=int(probe),
        stratum=stratum[has_unit].astype(np.int64),
        unit_group=(builder.units[has_unit] % UNIT_GROUPS).astype(np.int64),
    )


def _metric(rate: str, better: Better, estimate: _Ratio) -> Metric:
    return Metric(
        RATIOS[rate],
        better,
        "number",
        f"The group's {rate.replace('_', ' ')}, divided by that of the reference group",
        estimate,
        needs_labels=estimate.rate.needs_labels,
        needs=estimate.rate.needs,
        proxy=estimate.rate.proxy,
        own_design_effects=estimate.design_effects,
        reserved=False,
        compares_groups=True,
    )


class BinaryWithFairness(Binary):
    catalogue = (
        *Binary.catalogue,
        _metric("selection_rate", "higher", _Ratio(_RATES["selection_rate"])),
        _metric("recall", "higher", _Ratio(_RATES["recall"])),
        _metric("false_positive_rate", "lower", _Ratio(_RATES["specificity"], of_failures=True)),
        _metric("precision", "higher", _Ratio(_RATES["precision"])),
    )

    def with_references(self, cells: Cells) -> Cells:
        if not self.reference_groups or not len(cells) or cells.is_overall[-1]:
            return cells
        segments, references = np.array(sorted(self.reference_groups)).T
        copies = _copies(cells.where(np.isin(cells.segments, references)))
        firsts = cells.keys[run_starts(keys.group_of(cells.keys))]
        firsts = firsts[np.isin(keys.segment_of(firsts), segments[references > 0])]
        groups = keys.group_of(firsts)
        wanted = keys.group_of(keys.with_segment(firsts, references[segments.searchsorted(keys.segment_of(firsts))]))
        sources = keys.group_of(copies.keys)
        owner, at = expand(sources.searchsorted(wanted), sources.searchsorted(wanted, side="right"))
        is_own: Ints = (groups == wanted)[owner].astype(np.int64)
        copied = keys.with_group(copies.keys[at], groups[owner]) | REFERENCE.pack(is_own=is_own)
        return cells + Cells(copied, copies.sums[:, at])


def _copies(cells: Cells) -> Cells:
    """Packs the cells that the rates need as cells of REFERENCE. The labels' score bins are added up."""
    cells = cells.where(np.isin(cells.statistic_codes, [statistic.code for statistic in _COPIED]))
    if not len(cells):
        return cells
    cell = np.where(cells.holds(SCORE), cells.cell & SCORE.pack(label=1, served=1), cells.cell)
    packed = keys.pack(0, REFERENCE, REFERENCE.pack(statistic=cells.statistic_codes, cell=cell))
    return collect(keys.with_group(packed, keys.group_of(cells.keys)), cells.sums)
