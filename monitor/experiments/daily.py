"""Breaks an experiment's effect down by day, and detects an effect that has faded or changed its sign."""

from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.core.arrays import Floats, Ints
from monitor.core.times import DAY, floor
from monitor.experiments.analysis import InterimAnalysis
from monitor.experiments.buckets import ExperimentBuckets
from monitor.experiments.contrast import InsufficientData
from monitor.experiments.estimates import Strata

CHANGE_Z = 3.5
"""The standard errors by which earlier and later days must differ. It is high because every split point is tried."""
EFFECT_Z = 2.0
"""An effect can fade or flip only if the earlier days differ from 0 by this many standard errors. For a flip, the later
days must do so too."""
MAX_FADED_SHARE = 0.5
"""An effect has faded if the later days keep at most this share of it."""
_TOO_SMALL_A_DAY = InsufficientData.CASES, InsufficientData.CLASSES, InsufficientData.EVENTS


class EffectChange(NamedTuple):
    kind: Literal["fades", "flips"]
    day: int  # the start of the first day after the change
    before: float  # the mean difference until then
    after: float


@dataclass(frozen=True)
class DailyEffect:
    """One challenger's difference from the control in the deciding metric, with an entry for each UTC day."""

    starts: Ints
    difference: Floats
    variance: Floats  # NaN on a day with too few cases
    n: Floats

    def change(self) -> EffectChange | None:
        """Detects an effect that has faded or flipped, as when users try a new feature and then lose interest.

        The days are split where the earlier and the later ones differ most. With enough cases, +0.14 followed by +0.03
        fades, +0.14 followed by -0.05 flips, and +0.14 followed by +0.10 is no change.
        """
        known = self.variance > 0
        weight, starts = 1 / self.variance[known], self.starts[known]
        if len(weight) < 2:
            return None
        # For each possible split point, the inverse-variance means of the days before and after it.
        weights, sums = np.cumsum(weight), np.cumsum(weight * self.difference[known])
        early_weight, late_weight = weights[:-1], np.cumsum(weight[::-1])[-2::-1]
        early, late = sums[:-1] / early_weight, (sums[-1] - sums[:-1]) / late_weight
        z = np.abs(early - late) / np.sqrt(1 / early_weight + 1 / late_weight)
        cut = int(z.argmax())
        had_effect = abs(early[cut]) * np.sqrt(early_weight[cut]) > EFFECT_Z
        kept_share = late[cut] / early[cut] if had_effect else 1
        if z[cut] < CHANGE_Z or kept_share > MAX_FADED_SHARE:
            return None
        flips = kept_share < 0 and abs(late[cut]) * np.sqrt(late_weight[cut]) > EFFECT_Z
        return EffectChange("flips" if flips else "fades", int(starts[cut + 1]), float(early[cut]), float(late[cut]))


class DailyEffects:
    """Computes each challenger's `DailyEffect`. A day's figures are cached until its cells change."""

    def __init__(self, buckets: ExperimentBuckets) -> None:
        self._buckets = buckets
        self._cache: dict[tuple[int, int], tuple[list[Cells], list[float]]] = {}  # by day and arm

    def compute(self, analysis: InterimAnalysis) -> dict[str, DailyEffect]:
        # Split time at each day's first bucket and at each stratum's edge, so that each day is stratified too.
        starts = analysis.mature_allocation.starts
        edges = sorted({*starts[np.unique(starts // DAY, return_index=True)[1]].tolist(), *analysis.edges})
        ranges = zip(edges, self._buckets.read_between("days", edges, with_groups=False), strict=False)
        days = {day: [cells for _, cells in parts] for day, parts in groupby(ranges, lambda part: floor(part[0], DAY))}
        self._cache = {(day, arm): cached for (day, arm), cached in self._cache.items() if day in days}
        effects = {}
        for arm, (name, by_metric) in enumerate(analysis.results.items(), 1):
            figures = np.array([self._figures(analysis, day, arm, cells) for day, cells in days.items()])
            difference, independent_variance, n = figures.reshape(-1, 3).T
            defined = ~np.isnan(difference)
            # Unit groups are not read by day. Units and pairs are assumed to scale each day's variance by the same
            # factor as they scale the whole experiment's variance.
            whole = by_metric[0].test.contrast
            factor = whole.variance[0] / whole.independent_variance[0] if whole.independent_variance[0] > 0 else np.nan
            day_starts, variance = np.array([*days], np.int64), independent_variance * factor
            effects[name] = DailyEffect(day_starts[defined], difference[defined], variance[defined], n[defined])
        return effects

    def _figures(self, analysis: InterimAnalysis, day: int, arm: int, by_stratum: list[Cells]) -> list[float]:
        """Returns one day's difference, its variance if all cases were independent, and the challenger's cases."""
        cached_cells, figures = self._cache.get((day, arm), ([], []))
        # Cells that have not changed are the same objects. The cache keeps them alive, so their ids cannot be reused.
        if [*map(id, cached_cells)] != [*map(id, by_stratum)]:
            contrast = analysis.design.contrast(Strata.one_sample(by_stratum), metric=0, arm=arm)
            variance = np.nan if contrast.insufficient[0] in _TOO_SMALL_A_DAY else contrast.independent_variance[0]
            figures = [contrast.difference[0], variance, contrast.estimates[1].rows[0]]
            self._cache[day, arm] = by_stratum, figures
        return figures
