"""One number for how badly each prediction did, by feature bin and segment value, from which causes are named."""

from dataclasses import dataclass

import numpy as np

from monitor.aggregates.cells import CELL_MASK, Cells, Stat
from monitor.aggregates.deltas import BIN_SHIFT, DeltaBuilder
from monitor.core.arrays import Bools, Floats, Ints, group_sum

OF_TASK = 0
KINDS = 8
"""The task's loss, and the first business values."""
_ORDER_BITS = 5


def of_value(code: int) -> int:
    return OF_TASK + 1 + code


def tally(where: DeltaBuilder, kind: int, loss: Floats) -> None:
    if kind < KINDS:
        # Losses within a factor of 512 share a cell, and all from 1/256 to 1 do.
        order = np.clip((np.frexp(np.where(loss == 0, 1, loss))[1] + 7) // 9 + 16, 0, (1 << _ORDER_BITS) - 1)
        cell = kind << _ORDER_BITS | order.astype(np.int64)
        if where.segments.size:
            where.add(Stat.LOSS, cell, loss, loss**2)
        where.add_by_bin(Stat.FEATURE_LOSS, cell, loss, loss**2, first=1)


@dataclass(frozen=True)
class Losses:
    """The count, sum and sum of squares at each place: a segment's code, or a feature's code and bin."""

    places: Ints
    sums: Floats

    def at(self, places: Ints) -> Floats:
        """`places` is sorted, and has all of these."""
        where = np.searchsorted(places, self.places)
        return np.array([group_sum(where, row, len(places)) for row in self.sums[:3]])


def by_segment(cells: Cells, kind: int) -> Losses:
    mine = cells.where((cells.stats == Stat.LOSS) & (cells.segments > 0) & _are_of(cells, kind))
    return Losses(mine.segments, mine.sums)


def by_feature(cells: Cells, kind: int) -> Losses:
    mine = cells.where((cells.stats == Stat.FEATURE_LOSS) & _are_of(cells, kind))
    return Losses((mine.keys & CELL_MASK) >> BIN_SHIFT, mine.sums)


def _are_of(cells: Cells, kind: int) -> Bools:
    chosen: Bools = (cells.keys & 0xFF) >> _ORDER_BITS == kind
    return chosen
