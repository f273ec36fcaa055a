"""How far in time each Kafka partition has been read. The slowest one sets the models' clock."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from monitor.times import DAWN, FOREVER, HOUR

MOST_AHEAD = HOUR
"""A partition further ahead of the slowest is paused, so that ids do not pile up unjoined."""

P = TypeVar("P", bound=Hashable)


@dataclass
class _Partition:
    position: int
    end: int
    reached: int = DAWN
    goal: tuple[int, int] | None = None  # an end offset, and when it was the end

    def settle(self) -> None:
        if self.goal and self.position >= self.goal[0]:
            self.reached, self.goal = max(self.reached, self.goal[1]), None


class Progress(Generic[P]):
    """A busy partition is never at its end, so each is held against the end that it had a moment ago."""

    def __init__(self) -> None:
        self._partitions: dict[P, _Partition] = {}
        self._probed = DAWN
        self.elsewhere = FOREVER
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
        return {key for key, partition in self._partitions.items() if partition.reached > slowest + MOST_AHEAD}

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

    def note_read(self, key: P, position: int, arrival: int = DAWN) -> None:
        partition = self._partitions[key]
        partition.position, partition.reached = position, max(partition.reached, arrival)
        partition.settle()
