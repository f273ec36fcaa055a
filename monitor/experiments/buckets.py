"""An experiment's cells by time. They never expire, though old time is kept by the hour or the day."""

from collections.abc import Sequence

import numpy as np

from monitor.aggregates import keys as key
from monitor.aggregates.cells import Cells
from monitor.aggregates.deltas import NO_DELTAS, CellDeltas, combine
from monitor.aggregates.statistics import Stat
from monitor.core.arrays import Bools, Floats, Ints
from monitor.experiments.allocation import Allocation
from monitor.experiments.arm_cells import ROLE_BITS, UNITS
from monitor.experiments.estimates import Strata
from monitor.windows.buckets import Buckets


def _of_traffic(keys: Ints) -> Bools:
    return np.isin(key.statistic_of(keys), (Stat.PREDICTIONS.code, UNITS.code))


class ExperimentBuckets:
    def __init__(self, buckets: Buckets) -> None:
        self.buckets = buckets
        self._traffic = [buckets.by_bucket(_of_traffic)]

    def add(self, changes: CellDeltas) -> None:
        self.buckets.add(changes)
        self._traffic.append(changes.where(_of_traffic(changes.keys)))

    def allocation(self, arms: int) -> Allocation:
        """As finely as the cells can be read."""
        found = combine([CellDeltas(self.buckets.rounded(part.starts), part.keys, part.sums) for part in self._traffic])
        self._traffic = [found]
        starts, row = np.unique(found.starts, return_inverse=True)
        counts: Floats = np.zeros((2, len(starts), arms))
        kind = found.holds(UNITS).astype(np.int64)
        np.add.at(counts, (kind, row, found.versions >> ROLE_BITS), found.count)
        return Allocation(starts, counts[0], counts[1])

    def edge(self, instant: int, up: bool = False) -> int:
        """The nearest time at which the cells can be cut."""
        return int(self.buckets.rounded(np.array([instant]), up)[0])

    def of_arm(self, arm: int, start: int, end: int) -> Cells:
        cells = self.buckets.read(start, end)
        return cells.where(cells.versions >> ROLE_BITS == arm)

    def pieces(self, name: str, edges: Sequence[int], groups: bool) -> list[Cells]:
        """Between each two edges. A piece that has not changed since the last call is the same object."""
        return self.buckets.follow_between(name, edges, groups)


def samples_of(pieces: Sequence[Cells], sample: Ints | None = None) -> Strata:
    """By default all pieces make one sample."""
    sample = np.zeros(len(pieces), np.int64) if sample is None else sample
    parts = [
        NO_DELTAS,
        *(CellDeltas(np.full(len(cells), at), cells.keys, cells.sums) for at, cells in enumerate(pieces)),
    ]
    columns = (np.concatenate([getattr(part, name) for part in parts], axis=-1) for name in ("starts", "keys", "sums"))
    return Strata(CellDeltas(*columns), sample, int(sample.max(initial=0)) + 1)
