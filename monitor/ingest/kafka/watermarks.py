"""How far in time each Kafka partition has been read. The slowest one sets the models' clock."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from monitor.core.arrays import Ints
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME, SECOND

MAX_AHEAD = HOUR
"""A partition further ahead of the slowest is paused, so that ids do not pile up unjoined."""

CAUGHT_UP_WITHIN = 30 * SECOND
EARLIEST_STAMP = 3652 * DAY
"""A record time before 1980 is a placeholder, or seconds that were taken for milliseconds."""
STAMPS_IN_WATERMARK = 21
"""The watermark is the median of this many of the latest record times, so that a stray one cannot expire ids."""

P = TypeVar("P", bound=Hashable)


@dataclass
class _Partition:
    position: int
    end: int
    reached: int = MIN_TIME
    caught_up: int = MIN_TIME  # the latest time whose records have all been read
    stamp: int = MIN_TIME  # the latest usable record time
    goal: tuple[int, int] | None = None  # an end offset, and when it was the end

    def settle(self) -> None:
        if self.goal and self.position >= self.goal[0]:
            self.caught_up = self.goal[1]
            self.reached, self.goal = max(self.reached, self.caught_up), None


class WatermarkTracker(Generic[P]):
    """A busy partition is never at its end, so each is held against the end that it had a moment ago."""

    def __init__(self) -> None:
        self._partitions: dict[P, _Partition] = {}
        self._probed = MIN_TIME
        self.elsewhere = MAX_TIME
        """How far the partitions have been read that other workers have."""

    @property
    def until(self) -> int:
        """Every record that arrived before this has been read."""
        return min((partition.reached for partition in self._partitions.values()), default=self._probed)

    @property
    def positions(self) -> dict[P, int]:
        return {key: partition.position for key, partition in self._partitions.items()}

    @property
    def lag(self) -> dict[P, int]:
        return {key: max(partition.end - partition.position, 0) for key, partition in self._partitions.items()}

    @property
    def ahead(self) -> set[P]:
        """Only a partition with records left to read can hold the others back."""
        lagging = [partition.reached for partition in self._partitions.values() if partition.position < partition.end]
        slowest = min([*lagging, self.elsewhere])
        return {key for key, partition in self._partitions.items() if partition.reached > slowest + MAX_AHEAD}

    def start(self, key: P, position: int) -> None:
        self._partitions[key] = _Partition(position, position)

    def drop(self, key: P) -> None:
        del self._partitions[key]

    def note_ends(self, ends: Mapping[P, int], asked: int) -> None:
        self._probed = asked
        for key, end in ends.items():
            partition = self._partitions[key]
            partition.end = end
            if partition.goal is None or partition.position >= end:
                partition.goal = end, asked
            partition.settle()

    def note_records(self, key: P, position: int, stamps: Ints, wall: int) -> tuple[Ints, Ints]:
        """Takes the times of the records that were read up to `position`. Returns their arrivals and times of reading.

        A producer may set no time, or one in the future. On a backlog such a record arrives with its neighbours.
        """
        partition, usable = self._partitions[key], (stamps >= EARLIEST_STAMP) & (stamps < wall)
        is_live, known = wall - partition.caught_up <= CAUGHT_UP_WITHIN, stamps[usable]
        if is_live or (partition.stamp == MIN_TIME and not len(known)):
            arrivals = np.where(usable, stamps, wall)
        else:
            before = known[0] if partition.stamp == MIN_TIME else partition.stamp
            arrivals = np.append(before, known)[np.cumsum(usable)]
        latest = np.sort(known[-STAMPS_IN_WATERMARK:])
        partition.stamp = int(known[-1]) if len(known) else partition.stamp
        self.note_read(key, position, int(latest[(len(latest) - 1) // 2]) if len(latest) else MIN_TIME)
        return arrivals, np.full(len(stamps), wall if is_live else MIN_TIME)

    def note_read(self, key: P, position: int, arrival: int = MIN_TIME) -> None:
        partition = self._partitions[key]
        partition.position, partition.reached = position, max(partition.reached, arrival)
        partition.settle()
