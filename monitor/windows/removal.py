"""Removes a range of time from stored buckets, and describes the traffic that goes with it.

The same cells are stored at each resolution, and once more in the total. A bucket that lies within the range loses its
cells. A coarser bucket that lies across an edge loses the sum of its finer buckets within the range, so those must
still be kept. All times are event times. A range includes its start and excludes its end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from monitor.aggregates.cells import Cells, merge
from monitor.aggregates.deltas import CellDeltas
from monitor.aggregates.statistics import Stat
from monitor.core.arrays import Bools, Floats, Ints
from monitor.core.times import MAX_TIME, MIN_TIME, ceil, floor
from monitor.windows.buckets import Buckets

CellFilter = Callable[[Cells], Bools]
"""Marks the cells to remove. Where a filter is None, all cells are removed."""


def split_bucket(buckets: Buckets, edge: int) -> int | None:
    """Returns the length of the stored bucket that cannot be divided at `edge`, or None if there is no such bucket.

    The buckets must be compacted. The stored counts decide, so an old day with no predictions is no obstacle.
    """

    def count(resolution: int, start: int, length: int) -> float:
        return merge(buckets.store.read(resolution, start, start + length, segments=False)).total(Stat.PREDICTIONS)

    if edge in (MIN_TIME, MAX_TIME):
        return None
    for finer, coarser in reversed([*pairwise(buckets.resolutions)]):
        start = floor(edge, coarser)
        if buckets.kept_since <= start < edge and count(finer, start, coarser) != count(coarser, start, coarser):
            return coarser
    return buckets.resolutions[0] if edge % buckets.resolutions[0] else None


def read_unexpired(buckets: Buckets, start: int, end: int, removed: CellFilter | None = None) -> Cells:
    """Adds up the cells of a range from where the buckets have not expired. No edge may split a bucket."""
    cells = buckets.read(max(start, buckets.kept_since, MIN_TIME + 1), end, segments=True, pinned=True)
    return cells if removed is None else cells.where(removed(cells))


def remove_from_buckets(buckets: Buckets, start: int, end: int, removed: CellFilter | None) -> None:
    """Removes the cells of a range at every resolution. No edge may split a bucket. The caller corrects the total."""
    buckets.compact()
    across_edges = {
        (resolution, bucket): read_unexpired(buckets, max(start, bucket), min(end, bucket + resolution), removed)
        for resolution in buckets.resolutions[1:]
        for edge in (start, end)
        if MIN_TIME < edge < MAX_TIME and (bucket := floor(edge, resolution)) < edge
    }
    for (resolution, bucket), cells in across_edges.items():
        buckets.store.add(resolution, CellDeltas(np.full(len(cells), bucket), cells.keys, -cells.sums))
    for resolution in buckets.resolutions:
        inside = resolution, ceil(start, resolution), floor(end, resolution)
        if removed is None:
            buckets.store.delete(*inside)
        else:
            buckets.store.remove_cells(*inside, removed)


@dataclass(frozen=True)
class RemovedTraffic:
    """A model's predictions by bucket and version before a removal, and which of them are removed.

    What was learned from the past uses this to tell whether it rests on the removed predictions.
    """

    starts: Ints
    versions: Ints
    counts: Floats
    is_removed: Bools
    version: int  # the code of the removed version, or 0 for all versions
    first: int  # no removed prediction is older
    end: int  # no removed prediction is this new

    def count(self, start: int, end: int, version: int = 0) -> float:
        """Counts the removed predictions of a range. Version 0 stands for all versions."""
        return float(self.counts[self._within(start, end, version) & self.is_removed].sum())

    def takes_half_of(self, start: int, end: int, version: int = 0) -> bool:
        """Says whether at least half of a range's predictions are removed."""
        return 0 < 2 * self.count(start, end, version) >= self.counts[self._within(start, end, version)].sum()

    def overlaps(self, start: int, end: int) -> bool:
        return start < self.end and end > self.first

    def left(self, start: int = MIN_TIME, version: int = 0) -> Ints:
        """Returns the starts of the buckets from `start` on that still have predictions, in order."""
        return np.unique(self.starts[self._within(start, MAX_TIME, version) & ~self.is_removed])

    def _within(self, start: int, end: int, version: int) -> Bools:
        inside: Bools = (self.starts >= start) & (self.starts < end) & ((self.versions == version) | (version == 0))
        return inside
