"""The effect day by day, and whether it has faded or flipped."""

from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.core.arrays import Floats, Ints
from monitor.core.times import DAY, floor
from monitor.experiments.analysis import InterimAnalysis
from monitor.experiments.buckets import ExperimentBuckets, samples_of
from monitor.experiments.contrast import InsufficientData

CHANGED = 3.5
"""Standard errors between the earlier days and the later ones, at the cut that sets them furthest apart."""
PRESENT = 2.0


@dataclass(frozen=True)
class Daily:
    """One challenger's difference in the deciding metric."""

    starts: Ints
    difference: Floats
    variance: Floats  # NaN on a day with too few cases
    n: Floats

    def change(self) -> tuple[Literal["fades", "flips"], int, float, float] | None:
        """The kind of change, when it came, and the difference before and after."""
        known = self.variance > 0
        weight, starts = 1 / self.variance[known], self.starts[known]
        if len(weight) < 2:
            return None
        weights, sums = np.cumsum(weight), np.cumsum(weight * self.difference[known])
        early_weight, late_weight = weights[:-1], np.cumsum(weight[::-1])[-2::-1]
        early, late = sums[:-1] / early_weight, (sums[-1] - sums[:-1]) / late_weight
        apart = np.abs(early - late) / np.sqrt(1 / early_weight + 1 / late_weight)
        at = int(apart.argmax())
        kept = late[at] / early[at] if abs(early[at]) * np.sqrt(early_weight[at]) > PRESENT else 1
        if apart[at] < CHANGED or kept > 0.5:
            return None
        flipped = kept < 0 and abs(late[at]) * np.sqrt(late_weight[at]) > PRESENT
        return "flips" if flipped else "fades", int(starts[at + 1]), float(early[at]), float(late[at])


class Days:
    """Keeps what it has worked out for each day, until that day's cells change."""

    def __init__(self, ledger: ExperimentBuckets) -> None:
        self._ledger = ledger
        self._known: dict[tuple[int, int], tuple[list[Cells], list[float]]] = {}

    def of(self, look: InterimAnalysis) -> dict[str, Daily]:
        starts = look.mature.starts
        edges = sorted({*starts[np.unique(starts // DAY, return_index=True)[1]].tolist(), *look.edges})
        pieces = zip(edges, self._ledger.pieces("days", edges, groups=False), strict=False)
        days = {day: [cells for _, cells in some] for day, some in groupby(pieces, lambda piece: floor(piece[0], DAY))}
        self._known = {(day, arm): found for (day, arm), found in self._known.items() if day in days}
        found = {}
        for arm, (name, judged) in enumerate(look.judged.items(), 1):
            figures = np.array([self._day(look, day, arm, cells) for day, cells in days.items()]).reshape(-1, 3)
            difference, by_rows, n = figures[~np.isnan(figures[:, 0])].T
            # Units and pairs are not kept by day, so they are taken to change a day's variance as they do the whole's.
            whole = judged[0].test.contrast
            factor = whole.variance[0] / whole.by_rows[0] if whole.by_rows[0] > 0 else np.nan
            found[name] = Daily(np.array([*days], np.int64)[~np.isnan(figures[:, 0])], difference, by_rows * factor, n)
        return found

    def _day(self, look: InterimAnalysis, day: int, arm: int, pieces: list[Cells]) -> list[float]:
        earlier, figures = self._known.get((day, arm), ([], []))
        if [*map(id, earlier)] != [*map(id, pieces)]:
            c = look.design.contrast(samples_of(pieces), 0, arm)
            by_rows = (
                np.nan
                if c.lack[0] in (InsufficientData.CASES, InsufficientData.CLASSES, InsufficientData.EVENTS)
                else c.by_rows[0]
            )
            figures = [c.difference[0], by_rows, c.sides[1].rows.n[0]]
            self._known[day, arm] = pieces, figures
        return figures
