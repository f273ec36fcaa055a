"""Keeps a model's cells by the time of their predictions, so that any range of time can be read as one sum.

The join's deltas come in here, and windows, baselines and experiments read from here. Cells are kept at several
*resolutions*: the configured bucket, the hour and the day. Finer resolutions expire first. A total never expires.

New deltas wait in a list, which each commit appends to a log. Now and then the list is *compacted*: it is added to the
stored buckets of every resolution, and the log is cleared. A read adds the waiting deltas to the stored buckets.

All times are event times. A range includes its start and excludes its end.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import msgspec
import numpy as np

from monitor.aggregates.cells import Cells, merge
from monitor.aggregates.deltas import CellDeltas, combine
from monitor.aggregates.keys import Statistic
from monitor.core.arrays import Bools, Ints
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME, ceil, floor
from monitor.store.buckets import TOTAL, BucketStore
from monitor.windows.waiting import WaitingDays, slices

COMPACT_AT_ROWS = 500_000
COMPACT_AT_BLOCKS = 200
"""The waiting deltas are compacted once they have this many rows or blocks, which bounds memory and reads."""
LOGGED_ALONE_ROWS = 20_000
HISTORY_STEPS = 720
"""How many buckets of a finer resolution are kept for history, beyond those that windows and late labels need."""

_Parts = list[Cells | CellDeltas]
"""Stored cells and waiting deltas that are still to be added up."""


class Pin(msgspec.Struct, frozen=True):
    """A range of time whose buckets never expire, at this resolution and coarser ones. A baseline pins its period."""

    start: int
    end: int
    resolution: int = msgspec.field(name="width")


@dataclass
class RetentionState:
    """Which buckets are kept. This is a stored document."""

    since: dict[int, int] = field(default_factory=dict)  # by resolution: unpinned buckets before this have expired
    pins: dict[str, Pin] = field(default_factory=dict)

    def rewind(self, now: int) -> None:
        """Moves the expiry back after a wrong clock has put it beyond `now`, so that new buckets are kept."""
        for resolution, since in self.since.items():
            if since > now:
                self.since[resolution] = floor(now, max(self.since))


@dataclass
class _SlidingSum:
    start: int
    end: int
    segments: bool
    cells: Cells
    applied: int  # how many of the waiting blocks `cells` includes

    def add(self, changes: _Parts) -> None:
        if any(map(len, changes)):
            self.cells = merge([self.cells, *changes]).without_empty()


class Buckets:
    """The buckets of one model or one experiment. A read includes the cells of segments only with `segments=True`."""

    def __init__(self, store: BucketStore, retention: RetentionState, bucket: int) -> None:
        self.store = store
        self.resolutions = [bucket, *(unit for unit in (HOUR, DAY) if unit > bucket and unit % bucket == 0)]
        retention.since = retention.since or dict.fromkeys(self.resolutions, MIN_TIME)
        self._kept_since, self.pins = retention.since, retention.pins
        self.watchers: list[Callable[[CellDeltas], None]] = []  # each is shown every block of deltas that is added
        self._waiting = store.read_log()
        self._waiting_days = WaitingDays(self._waiting)
        self._logged = len(self._waiting)  # how many of the waiting blocks are in the log
        self._sliding: dict[Hashable, _SlidingSum] = {}
        self._sliding_starts: dict[str, set[int]] = {}  # the starts of the ranges, by name in `sliding_sums`

    # Writing.

    def add(self, deltas: CellDeltas) -> None:
        """Queues some deltas. They are compacted only at a later call, so the caller can still pin their time."""
        if len(deltas):
            if len(self._waiting) >= COMPACT_AT_BLOCKS or sum(map(len, self._waiting)) >= COMPACT_AT_ROWS:
                self.compact()
            self._waiting.append(deltas)
            self._waiting_days.add(deltas)
            for watcher in self.watchers:
                watcher(deltas)

    def save(self) -> None:
        """Appends the new deltas to the log. They become durable with the database's commit."""
        unlogged = self._waiting[self._logged :]
        # Small blocks share a row of the log. Adding up a large one again would cost more than its own row does.
        small = [block for block in unlogged if len(block) < LOGGED_ALONE_ROWS]
        large = [block for block in unlogged if len(block) >= LOGGED_ALONE_ROWS]
        for block in [*([combine(small)] if len(small) > 1 else small), *large]:
            self.store.append_to_log(block)
        self._logged = len(self._waiting)

    def compact(self) -> None:
        """Moves the waiting deltas into the stored buckets, and deletes the buckets that have expired."""
        for sliding in self._sliding.values():
            sliding.add(self._unapplied(sliding))
            sliding.applied = 0
        deltas = combine(self._waiting)
        for resolution in self.resolutions:
            if resolution != self.resolutions[0]:
                deltas = deltas.widened(resolution)
            expired_from = MIN_TIME
            for start, end in self._kept_ranges(resolution):
                self.store.delete(resolution, expired_from, start)
                self.store.add(resolution, deltas.between(start, end))
                expired_from = end
        self.store.add(TOTAL, combine([CellDeltas(deltas.starts * 0, deltas.keys, deltas.sums)]))
        self.store.clear_log()
        self._waiting, self._waiting_days, self._logged = [], WaitingDays(), 0

    def recode_total(self, versions: Mapping[int, int], segments: Mapping[int, int]) -> None:
        """Moves the totals of some version and segment codes to other codes. The buckets stay as they are."""
        self.compact()
        self.replace_total(self.read(MIN_TIME, MAX_TIME, segments=True).recoded(versions, segments))

    def replace_total(self, total: Cells) -> None:
        """Stores another total. No deltas may be waiting."""
        self.store.delete(TOTAL, start=0, end=1)
        self.store.add(TOTAL, CellDeltas(np.zeros(len(total), np.int64), total.keys, total.sums))
        self._sliding = {key: sliding for key, sliding in self._sliding.items() if sliding.start != MIN_TIME}

    # Retention.

    def expire(self, now: int, needed: int, retention: int) -> None:
        """Expires old buckets.

        The finest buckets are kept for at least the duration `needed`. Coarser buckets are kept for up to `retention`.

        For example, buckets of a minute are kept for `needed` plus 12 hours, and hours for `needed` plus 30 days.
        """
        for resolution, coarser in zip(self.resolutions, [*self.resolutions[1:], None], strict=True):
            keep = min(retention, needed + HISTORY_STEPS * resolution) if coarser else retention
            since = floor(now - max(keep, needed), coarser or resolution)
            self._kept_since[resolution] = max(self._kept_since[resolution], since)

    @property
    def kept_since(self) -> int:
        """The start of the oldest unpinned bucket that has not expired, at the coarsest resolution."""
        return self._kept_since[self.resolutions[-1]]

    def resolution_at(self, instant: int) -> int | None:
        """Returns the finest resolution that is kept at that time, without regard to pins."""
        return next((resolution for resolution in self.resolutions if instant >= self._kept_since[resolution]), None)

    def resolution_over(self, start: int, end: int, finest: int) -> int | None:
        """Returns the finest resolution, no finer than `finest`, that is kept for the whole range, pinned or not."""
        for resolution in self.resolutions:
            if resolution >= finest and any(
                low <= start and end <= high for low, high in self._kept_ranges(resolution)
            ):
                return resolution
        return None

    def rounded(self, instants: Ints, up: bool = False) -> Ints:
        """Rounds each time to a bucket's edge, at the finest resolution that is kept there, pinned or not."""
        resolution = np.full(len(instants), self.resolutions[-1])
        for finer in self.resolutions[-2::-1]:
            resolution[self._are_kept(instants, finer)] = finer
        if up:
            instants = instants + (resolution - 1)
        edges: Ints = instants // resolution * resolution
        return edges

    def pin_edges(self, edges: Iterable[int]) -> None:
        """Replaces all pins with those needed to read exactly from or to each edge. The edges come from `rounded`."""
        pins = [
            Pin(floor(edge, coarser), ceil(edge, coarser), resolution)
            for edge in edges
            for resolution, coarser in pairwise(self.resolutions)
            if MIN_TIME < edge < MAX_TIME and edge % coarser
        ]
        self.pins.clear()
        self.pins.update({f"{pin.resolution} {pin.start}": pin for pin in pins})

    def _kept_ranges(self, resolution: int) -> list[tuple[int, int]]:
        """Returns the ranges that are kept at a resolution, pinned or not. They are sorted and do not touch."""
        pinned = [(pin.start, pin.end) for pin in self.pins.values() if pin.resolution <= resolution]
        ranges: list[tuple[int, int]] = []
        for start, end in sorted([*pinned, (self._kept_since[resolution], MAX_TIME)]):
            if ranges and start <= ranges[-1][1]:
                start, previous_end = ranges.pop()
                end = max(end, previous_end)
            ranges.append((start, end))
        return ranges

    def _are_kept(self, instants: Ints, resolution: int) -> Bools:
        inside: Bools = np.searchsorted(np.ravel(self._kept_ranges(resolution)), instants, side="right") % 2 == 1
        return inside

    # Reading.

    def read(self, start: int, end: int, segments: bool = False, pinned: bool = False) -> Cells:
        """Returns the sum of the cells in a range. A `start` of MIN_TIME reads the total.

        Each edge is rounded down to the resolution that is kept there, unless the caller has `pinned` the range.
        """
        return merge(self._parts(start, end, segments, pinned)).without_empty()

    def read_chosen(self, start: int, end: int, segments: bool, wanted: Callable[[Ints], Bools]) -> Cells:
        """Returns what `read` would for a pinned range, but only the cells whose keys are `wanted`."""
        parts = self._parts(start, end, segments, pinned=True)
        return merge(part.where(wanted(part.keys)) for part in parts).without_empty()

    def read_statistics(self, statistics: Sequence[Statistic], start: int, end: int) -> Cells:
        """Returns what `read` would, for all traffic and these statistics only, without adding up the other cells."""
        chosen = []
        for part in self._parts(start, end, segments=False, pinned=False):
            codes = part.statistic_codes
            wanted = np.logical_or.reduce([codes == statistic.code for statistic in statistics])
            chosen.append(part.where(wanted))
        return merge(chosen).without_empty()

    def sliding_sum(self, name: Hashable, start: int, end: int, segments: bool = False, pinned: bool = False) -> Cells:
        """Returns what `read` would, for a range that moves forwards.

        The sum is remembered under `name`. The next call reads only what has entered, left or changed since.
        """
        sliding = self._sliding.get((name, segments))
        if sliding is None or not self._can_slide(sliding, start, end, pinned):
            cells = self.read(start, end, segments, pinned)
            sliding = self._sliding[name, segments] = _SlidingSum(start, end, segments, cells, applied=0)
        else:
            changes = self._unapplied(sliding)
            if end > sliding.end:
                changes += self._parts(sliding.end, end, segments, pinned)
            if start > sliding.start:
                changes += [-part for part in self._parts(sliding.start, start, segments, pinned)]
            sliding.start, sliding.end = start, end
            sliding.add(changes)
        sliding.applied = len(self._waiting)
        return sliding.cells

    def sliding_sums(self, name: str, edges: Sequence[int], segments: bool) -> list[Cells]:
        """Returns a sliding sum between each pair of neighbouring `edges`, which must be pinned.

        The sums of this `name` that start at no such edge are forgotten.
        """
        for start in self._sliding_starts.get(name, set()) - set(edges[:-1]):
            del self._sliding[(name, start), segments]
        self._sliding_starts[name] = set(edges[:-1])
        return [self.sliding_sum((name, start), start, end, segments, pinned=True) for start, end in pairwise(edges)]

    def by_bucket(self, wanted: Callable[[Ints], Bools]) -> CellDeltas:
        """Returns the cells of all traffic whose keys are `wanted`, by bucket, at the finest resolution kept there."""
        blocks = [block.where(wanted(block.keys)) for block in self._waiting]
        for finer, resolution in pairwise([0, *self.resolutions]):
            for start, cells in self.store.iter_overall(resolution):
                starts = np.array([start])
                if self._are_kept(starts, resolution)[0] and not (finer and self._are_kept(starts, finer)[0]):
                    cells = cells.where(wanted(cells.keys))
                    blocks.append(CellDeltas(starts.repeat(len(cells)), cells.keys, cells.sums))
        return combine(blocks)

    def divisible_since(self, step: int) -> int:
        """Returns since when `by_step` can read steps of this length, which must be a whole number of buckets."""
        return min(self._kept_since[resolution] for resolution in self.resolutions if step % resolution == 0)

    def by_step(self, start: int, end: int, step: int, wanted: Callable[[Ints], Bools]) -> CellDeltas:
        """Returns the cells of all traffic whose keys are `wanted`, for each `step` of a range of whole steps."""
        resolution = max(resolution for resolution in self.resolutions if step % resolution == 0)
        blocks = [block.between(start, end) for block in self._waiting if block.first < end and block.last >= start]
        for bucket, cells in self.store.iter_overall(resolution, start, end):
            blocks.append(CellDeltas(np.full(len(cells), bucket), cells.keys, cells.sums))
        blocks = [block.where(block.is_overall & wanted(block.keys)) for block in blocks]
        return combine([CellDeltas(block.starts // step * step, block.keys, block.sums) for block in blocks])

    def _can_slide(self, sliding: _SlidingSum, start: int, end: int, pinned: bool) -> bool:
        """Says whether a sum can be updated instead of read afresh.

        The time that has left its range must still be readable exactly, and be at most half of the range.
        """
        # A range that still starts at the same midnight has lost nothing to rolling up.
        stands = sliding.start == start and (start == MIN_TIME or (start % DAY == 0 and start >= self.kept_since))
        is_exact = pinned or stands or sliding.start >= self._kept_since[self.resolutions[0]]
        return is_exact and sliding.start <= start <= (sliding.start + sliding.end) // 2 and sliding.end <= end

    def _aligned(self, instant: int) -> int:
        if instant == MAX_TIME:
            return MAX_TIME
        resolution = self.resolution_at(instant)
        return floor(instant, resolution) if resolution else self.kept_since

    def _parts(self, start: int, end: int, segments: bool, pinned: bool) -> _Parts:
        if start == MIN_TIME:
            stored = self.store.read(TOTAL, start=0, end=1, segments=segments)
            return [*stored, *slices(self._waiting, start, end, segments)]
        if not pinned:
            start, end = self._aligned(start), self._aligned(end)
        stored = [part for run in _cover(start, end, self.resolutions) for part in self.store.read(*run, segments)]
        return [*stored, *self._waiting_days.read(start, end, segments)]

    def _unapplied(self, sliding: _SlidingSum) -> _Parts:
        """Returns the waiting cells in a sum's range that have come since the sum was last updated."""
        return [*slices(self._waiting[sliding.applied :], sliding.start, sliding.end, sliding.segments)]


def _cover(start: int, end: int, resolutions: list[int]) -> Iterator[tuple[int, int, int]]:
    """Covers a range with as few buckets as possible. Yields each run of buckets as (resolution, start, end)."""
    if start >= end or not resolutions:
        return
    *finer, resolution = resolutions
    low, high = ceil(start, resolution), floor(end, resolution)
    if low < high:
        yield from _cover(start, low, finer)
        yield resolution, low, high
        yield from _cover(high, end, finer)
    else:
        yield from _cover(start, end, finer)
