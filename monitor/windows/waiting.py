"""Reads the deltas that wait to be compacted, without scanning them all and adding up the same rows again and again.

In thin traffic, or on a backlog, the waiting deltas span months, with a bucket for nearly every row. Checks read the
same days many times, so each day's sum is kept.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from monitor.aggregates.cells import EMPTY, Cells, merge
from monitor.aggregates.deltas import CellDeltas
from monitor.core.arrays import run_starts
from monitor.core.times import DAY


def slices(blocks: Iterable[CellDeltas], start: int, end: int, segments: bool) -> Iterator[CellDeltas]:
    """Yields the part of each block whose buckets start in a range."""
    for block in blocks:
        if block.first < end and block.last >= start:
            yield (block if segments else block.overall).between(start, end)


class WaitingDays:
    """An index of the waiting blocks by the days of their buckets."""

    def __init__(self, blocks: Iterable[CellDeltas] = ()) -> None:
        self._blocks: dict[int, list[CellDeltas]] = {}  # by the day's number
        # By day and whether segments are included: a sum, and how many of the day's blocks it includes.
        self._sums: dict[tuple[int, bool], tuple[Cells, int]] = {}
        for block in blocks:
            self.add(block)

    def add(self, block: CellDeltas) -> None:
        days = [block.first // DAY]
        if block.last // DAY != days[0]:
            of_cells = block.starts // DAY
            days = np.compress(run_starts(of_cells), of_cells).tolist()
        for day in days:
            self._blocks.setdefault(day, []).append(block)

    def read(self, start: int, end: int, segments: bool) -> Iterator[Cells | CellDeltas]:
        """Yields parts that add up to the waiting cells of a range. They are changes, so a count may be 0 or less."""
        days = range(start // DAY, (end - 1) // DAY + 1)
        for day in days if len(days) <= len(self._blocks) else sorted(self._blocks):
            if day in days and day in self._blocks:
                low, high = max(start, day * DAY), min(end, (day + 1) * DAY)
                if high - low == DAY:
                    yield self._sum(day, segments)
                else:
                    yield from slices(self._blocks[day], low, high, segments)

    def _sum(self, day: int, segments: bool) -> Cells:
        blocks = self._blocks[day]
        cells, included = self._sums.get((day, segments), (EMPTY, 0))
        if included < len(blocks):
            cells = merge([cells, *slices(blocks[included:], day * DAY, (day + 1) * DAY, segments)])
            self._sums[day, segments] = cells, len(blocks)
        return cells
