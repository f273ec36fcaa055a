"""Remembers which Kafka records have been read, and how those that no model took were counted.

A catch-up reads records that the main reader has passed. Each record must still count once among the events:

- Whichever reader comes to a record first counts it if it is unreadable, a tombstone, or *unclaimed*: no configured
  model takes it. A later reader counts only its own models' events.
- If a model now takes a record that was unclaimed, the record is *recounted*: it gives up its first status.
- The same holds for each row of a record that holds several events. Only the number of its unclaimed rows is kept.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from monitor.core.arrays import Bools, Ints
from monitor.engine.counts import Counts
from monitor.ingest.batch import UNCLAIMED_REASONS, Batch, Records
from monitor.ingest.kafka.connection import Polled, SourceCheckpoint
from monitor.ingest.kafka.messages import split_positions
from monitor.store.database import Database
from monitor.store.state import Documents, StateStore
from monitor.store.unclaimed import UnclaimedCodes

Ranges = list[tuple[int, int]]
"""Sorted ranges of offsets that do not touch. A range includes its start and excludes its end."""


@dataclass
class ReadRanges:
    """The offsets that any reader has read. This is a stored document. Topics are named by `topic_key`."""

    ranges: dict[str, dict[int, Ranges]] = field(default_factory=dict)
    unmarked_until: dict[str, dict[int, int]] = field(default_factory=dict)
    """The offsets at the upgrade from format 1, which did not store which records were unclaimed."""
    unmarked: dict[str, int] = field(default_factory=dict)
    """How many records before those offsets may still be recounted, by reason."""

    @classmethod
    def until(cls, checkpoint: SourceCheckpoint, counts: Counts) -> "ReadRanges":
        """Returns the document for a state that has none: everything before the checkpoint counts as read."""
        read = cls()
        for (topic, partition), offset in checkpoint.offsets.items():
            key = topic_key(topic, checkpoint)
            read.ranges.setdefault(key, {})[partition] = [(0, offset)]
            read.unmarked_until.setdefault(key, {})[partition] = offset
        read.unmarked = {"unknown_model": counts.reasons.get("unknown_model", 0), "skipped": counts.statuses["skipped"]}
        return read


def topic_key(topic: str, checkpoint: SourceCheckpoint) -> str:
    """Names a topic together with its id, since a topic that is recreated has other records at the same offsets."""
    return f"{topic} {checkpoint.topic_ids.get(topic, '')}"


class FirstReads:
    """Keeps the read ranges, and the reason of each unclaimed record."""

    def __init__(self, database: Database, store: StateStore, checkpoint: SourceCheckpoint, counts: Counts) -> None:
        self._read = store.load("read ranges", ReadRanges.until(checkpoint, counts))
        self._codes = UnclaimedCodes(database)
        self._row_counts = UnclaimedCodes(database, "<u4")

    def note_poll(self, before: SourceCheckpoint, polled: Polled) -> list[Bools]:
        """Records a reader's poll. Returns, for each of its `Records`, which of them had been read before."""
        after, firsts = polled.checkpoint, dict(_first_offsets(polled.records))
        moved = {key for key, _ in after.offsets.items() - before.offsets.items()} | firsts.keys()
        moves = []
        for topic, partition in moved:
            end = after.offsets[topic, partition]
            key, first = topic_key(topic, after), firsts.get((topic, partition), end)
            continues = topic_key(topic, before) == key and topic not in before.start_times
            start = before.offsets.get((topic, partition), first) if continues else first
            if first < start:
                # The partition has been cut short, so its offsets now stand for other records.
                self._forget(key, partition)
            moves.append((key, partition, min(start, first), end))
        were_read = [self._were_read(topic_key(each.topic or "", after), each.positions) for each in polled.records]
        for key, partition, start, end in moves:
            if start < end:
                by_partition = self._read.ranges.setdefault(key, {})
                by_partition[partition] = _with_range(by_partition.get(partition, []), start, end)
        return were_read

    def note_unclaimed(self, topic: str, batch: Batch) -> None:
        """Remembers the unclaimed records of a batch that was decoded from one topic, named by `topic_key`."""
        for reason, positions in batch.unclaimed:
            for partition, _, offsets in _by_partition(positions):
                self._codes.set(topic, partition, offsets, UNCLAIMED_REASONS.index(reason) + 1)
        for reason, positions in batch.unclaimed_rows:
            for partition, _, offsets in _by_partition(positions):
                self._row_counts.set(f"{topic} {reason}", partition, *np.unique(offsets, return_counts=True))

    def recount(self, topic: str, batch: Batch) -> Counter[tuple[str, str]]:
        """Returns how many of the records that a batch's models took were unclaimed so far, by model and reason."""
        recounted = Counter[tuple[str, str]]()
        for model, positions in batch.claimed:
            for partition, _, offsets in _by_partition(positions):
                offsets, events = np.unique(offsets, return_counts=True)
                counts = np.bincount(self._codes.pop(topic, partition, offsets), minlength=len(UNCLAIMED_REASONS) + 1)
                by_reason = Counter(dict(zip(UNCLAIMED_REASONS, counts[1:].tolist(), strict=True)))
                by_reason += self._take_rows(topic, partition, offsets, events)
                by_reason += self._take_unmarked(topic, partition, offsets)
                recounted.update({(model, reason): count for reason, count in by_reason.items()})
        return recounted

    def expire(self, before: int) -> None:
        """Forgets which records were unclaimed, of those that were read before a wall-clock time."""
        self._codes.expire(before)

    def save(self, wall: int) -> Documents:
        self._codes.save(wall)
        self._row_counts.save(wall)
        return {"read ranges": self._read}

    def _take_rows(self, topic: str, partition: int, offsets: Ints, events: Ints) -> Counter[str]:
        """Takes up to `events` of each record's unclaimed rows, and returns how many it took, by reason."""
        taken = Counter[str]()
        for reason in UNCLAIMED_REASONS:
            unclaimed = self._row_counts.pop(f"{topic} {reason}", partition, offsets).astype(np.int64)
            own = np.minimum(unclaimed, events)
            left = unclaimed > own
            self._row_counts.set(f"{topic} {reason}", partition, offsets[left], (unclaimed - own)[left])
            taken[reason], events = int(own.sum()), events - own
        return taken

    def _take_unmarked(self, topic: str, partition: int, offsets: Ints) -> Counter[str]:
        """Takes the records that format 1 read to have been unclaimed, as far as its counts allow."""
        count = int(np.count_nonzero(offsets < self._read.unmarked_until.get(topic, {}).get(partition, 0)))
        taken = Counter[str]()
        for reason, left in self._read.unmarked.items():
            taken[reason] = min(left, count - taken.total())
            self._read.unmarked[reason] -= taken[reason]
        return taken

    def _were_read(self, topic: str, positions: Ints) -> Bools:
        were_read, ranges = np.zeros(len(positions), bool), self._read.ranges.get(topic, {})
        for partition, chosen, offsets in _by_partition(positions):
            for start, end in ranges.get(partition, ()):
                if end > offsets[0]:
                    were_read[chosen] |= (start <= offsets) & (offsets < end)
        return were_read

    def _forget(self, topic: str, partition: int) -> None:
        self._read.ranges.get(topic, {}).pop(partition, None)
        self._read.unmarked_until.get(topic, {}).pop(partition, None)
        self._codes.clear(topic, partition)
        for reason in UNCLAIMED_REASONS:
            self._row_counts.clear(f"{topic} {reason}", partition)


def are_before(records: Records, offsets: Mapping[tuple[str, int], int]) -> Bools:
    """Marks the records that lie before their partition's offset. A partition that has no offset has none such."""
    marked = np.zeros(len(records.positions), bool)
    for partition, chosen, own in _by_partition(records.positions):
        marked[chosen] = own < offsets.get((records.topic or "", partition), 0)
    return marked


def _by_partition(positions: Ints) -> Iterator[tuple[int, Bools, Ints]]:
    """Yields each partition, which of the positions are in it, and their offsets."""
    partitions, offsets = split_positions(positions)
    for partition in np.flatnonzero(np.bincount(partitions)).tolist():
        chosen = partitions == partition
        yield partition, chosen, offsets[chosen]


def _first_offsets(parts: list[Records]) -> Iterator[tuple[tuple[str, int], int]]:
    for records in parts:
        for partition, _, offsets in _by_partition(records.positions):
            yield (records.topic or "", partition), int(offsets[0])


def _with_range(ranges: Ranges, start: int, end: int) -> Ranges:
    """Adds a range: [(0, 5), (9, 12)] with 5 to 7 gives [(0, 7), (9, 12)]."""
    touched = [(start, end), *(each for each in ranges if each[0] <= end and start <= each[1])]
    merged = min(low for low, _ in touched), max(high for _, high in touched)
    return sorted([merged, *(each for each in ranges if each not in touched)])
