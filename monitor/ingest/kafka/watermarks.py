"""Tracks how far in time each Kafka partition has been read.

A partition's watermark is the arrival time before which all of its records have been read. The lowest watermark drives
the models' clock, so a backlog or an outage empties no window and expires no id. In this module, a *position* is the
offset of a partition's next unread record, and a *probe* is a request for the partitions' end offsets. All times are
microseconds since the Unix epoch.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from monitor.core.arrays import Ints
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME, SECOND

MAX_AHEAD = HOUR
"""A partition that is further ahead of the slowest is paused, so that its ids do not pile up unjoined."""
LIVE_WITHIN = 30 * SECOND
"""A partition is live, and not on a backlog, if it was caught up at most this long ago by the wall clock."""
MIN_RECORD_TIME = 3652 * DAY
"""A record time before 1980 is a placeholder, or is in seconds where Kafka expects milliseconds."""
MEDIAN_OVER_RECORDS = 21
"""The watermark follows the median time of this many latest records, so that one outlier cannot expire ids."""

P = TypeVar("P", bound=Hashable)


@dataclass
class _Partition:
    position: int
    """The offset of the next record to read."""
    end: int
    """The end offset at the latest probe."""
    watermark: int = MIN_TIME
    caught_up_at: int = MIN_TIME
    """The wall-clock time of the latest probe whose end offset has been reached."""
    last_record_time: int = MIN_TIME
    """The time of the last record that had a usable time."""
    target: tuple[int, int] | None = None
    """An end offset that has yet to be reached, and the wall-clock time of its probe."""

    def check_target(self) -> None:
        """Advance the watermark to the time of the target's probe, if the position has reached the target."""
        if self.target and self.position >= self.target[0]:
            self.caught_up_at = self.target[1]
            self.watermark, self.target = max(self.watermark, self.caught_up_at), None


class WatermarkTracker(Generic[P]):
    """Keeps the position and the watermark of each partition that one connection reads.

    A watermark advances with the times of the records that are read, and with probes of the partition's end offset. If
    the end was offset 500 at 12:00:00, the watermark is at least 12:00:00 once the position reaches 500. That works for
    an idle partition, which has no records, and for a busy one, which is never at its current end.
    """

    def __init__(self) -> None:
        self._partitions: dict[P, _Partition] = {}
        self._probed_at = MIN_TIME
        self.peer_watermark = MAX_TIME
        """In a cluster, the watermark of the partitions that other workers read."""
        self.max_ahead = MAX_AHEAD

    @property
    def watermark(self) -> int:
        """Every record that arrived before this time has been read. With no partitions, the latest probe's time."""
        return min((partition.watermark for partition in self._partitions.values()), default=self._probed_at)

    @property
    def positions(self) -> dict[P, int]:
        return {key: partition.position for key, partition in self._partitions.items()}

    @property
    def lag(self) -> dict[P, int]:
        """The number of unread records in each partition, as of the latest probe."""
        return {key: max(partition.end - partition.position, 0) for key, partition in self._partitions.items()}

    @property
    def ahead(self) -> set[P]:
        """The partitions to pause. Only a partition with records left to read can hold the others back."""
        lagging = [partition.watermark for partition in self._partitions.values() if partition.position < partition.end]
        slowest = min([*lagging, self.peer_watermark])
        return {key for key, partition in self._partitions.items() if partition.watermark > slowest + self.max_ahead}

    def start(self, key: P, position: int) -> None:
        self._partitions[key] = _Partition(position, position)

    def drop(self, key: P) -> None:
        del self._partitions[key]

    def note_ends(self, ends: Mapping[P, int], asked: int) -> None:
        """Record the end offsets from a probe that was sent at the wall-clock time `asked`."""
        self._probed_at = asked
        for key, end in ends.items():
            partition = self._partitions[key]
            partition.end = end
            if partition.target is None or partition.position >= end:
                partition.target = end, asked
            partition.check_target()

    def note_records(self, key: P, position: int, record_times: Ints, wall: int) -> tuple[Ints, Ints]:
        """Record that records with these Kafka timestamps were read up to `position`, at the wall-clock time `wall`.

        Returns each record's arrival time, and the time at which it was read, which is MIN_TIME on a backlog.

        A record arrives at its Kafka timestamp. That timestamp is unusable if it is missing, before 1980 or in the
        future. On a live partition, such a record arrives at `wall`. On a backlog, it arrives with the nearest earlier
        record whose timestamp is usable.
        """
        partition, is_usable = self._partitions[key], (record_times >= MIN_RECORD_TIME) & (record_times < wall)
        is_live, usable_times = wall - partition.caught_up_at <= LIVE_WITHIN, record_times[is_usable]
        if is_live or (partition.last_record_time == MIN_TIME and not len(usable_times)):
            arrivals = np.where(is_usable, record_times, wall)
        else:
            previous = usable_times[0] if partition.last_record_time == MIN_TIME else partition.last_record_time
            arrivals = np.append(previous, usable_times)[np.cumsum(is_usable)]
        median = MIN_TIME
        if len(usable_times):
            latest = np.sort(usable_times[-MEDIAN_OVER_RECORDS:])
            median, partition.last_record_time = int(latest[(len(latest) - 1) // 2]), int(usable_times[-1])
        self.note_read(key, position, median)
        return arrivals, np.full(len(record_times), wall if is_live else MIN_TIME)

    def note_read(self, key: P, position: int, arrival: int = MIN_TIME) -> None:
        """Move a partition to `position`, and its watermark forward to `arrival`."""
        partition = self._partitions[key]
        partition.position, partition.watermark = position, max(partition.watermark, arrival)
        partition.check_target()
