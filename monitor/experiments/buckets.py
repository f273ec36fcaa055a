"""Keeps an experiment's cells by time. cells.py says what they hold."""

from collections.abc import Sequence

import numpy as np

from monitor.aggregates import keys as key
from monitor.aggregates.cells import Cells
from monitor.aggregates.deltas import CellDeltas, combine
from monitor.aggregates.statistics import Stat
from monitor.core.arrays import Bools, Ints, group_sum
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.experiments.allocation import Allocation
from monitor.experiments.cells import UNITS, arm_of
from monitor.windows.buckets import Buckets


class ExperimentBuckets:
    """An experiment's cells by time. They never expire, but old buckets are rolled up into hours and then days.

    All times are the predictions' timestamps. A range includes its start and excludes its end.
    """

    def __init__(self, buckets: Buckets) -> None:
        self.stored = buckets
        # Every analysis needs the traffic of every bucket, so those few cells are also kept in memory.
        self._traffic = [buckets.by_bucket(_is_traffic)]

    def add(self, deltas: CellDeltas) -> None:
        self.stored.add(deltas)
        self._traffic.append(deltas.where(_is_traffic(deltas.keys)))

    def allocation(self, arm_count: int) -> Allocation:
        """Returns each arm's traffic by bucket, at the finest resolution at which the cells can still be read."""
        rounded = [CellDeltas(self.stored.rounded(part.starts), part.keys, part.sums) for part in self._traffic]
        traffic = combine(rounded)
        self._traffic = [traffic]
        starts, row = np.unique(traffic.starts, return_inverse=True)
        position = (traffic.holds(UNITS) * len(starts) + row) * arm_count + arm_of(traffic)
        shape = 2, len(starts), arm_count
        cases = traffic.cases.map(lambda each: group_sum(position, each, 2 * len(starts) * arm_count).reshape(shape))
        return Allocation(starts, cases[0], cases[1])

    def edge(self, time: int, up: bool = False) -> int:
        """Rounds a time down, or up, to the edge of a bucket that is still kept."""
        return int(self.stored.rounded(np.array([time]), up)[0])

    def pin_edges(self, edges: Sequence[int]) -> None:
        """Keeps the fine buckets around these times, so a range can end exactly there. Earlier pins are dropped."""
        self.stored.pin_edges(edges)

    def total(self, end: int | None = None) -> Cells:
        """Adds up all time, or the time before `end`, rounded up to a bucket. Pin `end` first, to keep that exact."""
        cells = self.stored.read(MIN_TIME, MAX_TIME)
        if end is not None:
            cells -= self.stored.read(self.edge(end, up=True), MAX_TIME, pinned=True)
        return cells

    def read_arm(self, arm: int, start: int, end: int) -> Cells:
        cells = self.stored.read(start, end)
        return cells.where(arm_of(cells) == arm)

    def read_between(self, cache_key: str, edges: Sequence[int], with_groups: bool) -> list[Cells]:
        """Returns the cells between each two neighbouring edges.

        A range that has not changed since the last call with this `cache_key` is returned as the same object.
        """
        return self.stored.sliding_sums(cache_key, edges, with_groups)

    def roll_up(self, now: int, keep_exact: int) -> None:
        """Merges the buckets that are older than `now - keep_exact` into coarser ones."""
        # A retention of MAX_TIME keeps the coarsest buckets for ever.
        self.stored.expire(now, keep_exact, MAX_TIME)

    def save(self) -> None:
        self.stored.save()


def _is_traffic(keys: Ints) -> Bools:
    return np.isin(key.statistic_of(keys), (Stat.PREDICTIONS.code, UNITS.code))
