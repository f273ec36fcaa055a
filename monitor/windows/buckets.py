"""A model's cells by time, at the bucket's own width and rolled up to hours, days and the total.

New changes wait in a list and are *folded* into the stored parts now and then. A read is the parts plus the list.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from monitor.aggregates.cells import Cells, merge
from monitor.aggregates.deltas import CellDeltas, combine
from monitor.core.arrays import Bools, Ints
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME, ceil, floor
from monitor.store.buckets import BucketStore

FOLD_AT_ROWS = 500_000
FOLD_AT_BLOCKS = 200
HISTORY_STEPS = 720
"""Beyond what windows and late labels need, this many buckets of a finer width are kept."""
_TOTAL = 0


@dataclass(frozen=True)
class Pin:
    """A range that never expires, at this width and the coarser ones."""

    start: int
    end: int
    width: int


@dataclass
class RetentionState:
    since: dict[int, int] = field(default_factory=dict)  # by width
    pins: dict[str, Pin] = field(default_factory=dict)

    def rewind(self, now: int) -> None:
        """Makes sure that new buckets are kept, after a clock that was ahead has expired their time."""
        for width, since in self.since.items():
            if since > now:
                self.since[width] = floor(now, max(self.since))


@dataclass
class _Span:
    start: int
    end: int
    segments: bool
    cells: Cells
    applied: int  # how many of the waiting blocks it includes


class Buckets:
    def __init__(self, parts: BucketStore, kept: RetentionState, bucket: int) -> None:
        self._parts = parts
        self._widths = [bucket, *(width for width in (HOUR, DAY) if width > bucket and width % bucket == 0)]
        kept.since = kept.since or dict.fromkeys(self._widths, MIN_TIME)
        self._kept, self.pins = kept.since, kept.pins
        self._waiting = parts.read_log()
        self._logged = len(self._waiting)
        self._spans: dict[Hashable, _Span] = {}
        self._followed: dict[str, set[int]] = {}

    def add(self, changes: CellDeltas) -> None:
        """They are not folded before the next changes come, so a pin that is placed until then still keeps them."""
        if len(changes):
            if len(self._waiting) >= FOLD_AT_BLOCKS or sum(map(len, self._waiting)) >= FOLD_AT_ROWS:
                self.fold()
            self._waiting.append(changes)

    def save(self) -> None:
        unlogged = self._waiting[self._logged :]
        if unlogged:
            self._parts.append_to_log(unlogged[0] if len(unlogged) == 1 else combine(unlogged))
        self._logged = len(self._waiting)

    def recode_total(self, versions: Mapping[int, int], segments: Mapping[int, int]) -> None:
        """Moves the totals of some version and segment codes to other codes. The buckets stay as they are."""
        self.fold()
        total = self.read(MIN_TIME, MAX_TIME, segments=True).recoded(versions, segments)
        self._parts.delete(_TOTAL, 0, 1)
        self._parts.add(_TOTAL, CellDeltas(np.zeros(len(total), np.int64), total.keys, total.sums))
        self._spans = {key: span for key, span in self._spans.items() if span.start != MIN_TIME}

    def expire(self, now: int, needed: int, retention: int) -> None:
        """The last `needed` stays exact. Older time is kept at coarser widths, until `retention`."""
        for width, coarser in zip(self._widths, [*self._widths[1:], None], strict=True):
            keep = min(retention, needed + HISTORY_STEPS * width) if coarser else retention
            self._kept[width] = max(self._kept[width], floor(now - max(keep, needed), coarser or width))

    @property
    def kept_since(self) -> int:
        return self._kept[self._widths[-1]]

    def width_at(self, instant: int) -> int | None:
        """The finest width that is still kept there."""
        return next((width for width in self._widths if instant >= self._kept[width]), None)

    def width_over(self, start: int, end: int, least: int) -> int | None:
        """The finest width from `least` on that is still there for the whole range, pinned or not."""
        widths = [width for width in self._widths if width >= least]
        return next((w for w in widths if any(low <= start and end <= high for low, high in self._ranges(w))), None)

    def rounded(self, instants: Ints, up: bool = False) -> Ints:
        """To the finest width that is kept at each, pinned or not."""
        width = np.full(len(instants), self._widths[-1])
        for finer in self._widths[-2::-1]:
            width[self._are_kept(instants, finer)] = finer
        edges: Ints = (instants + (width - 1) * up) // width * width
        return edges

    def pin_edges(self, edges: Iterable[int]) -> None:
        """Keeps a read exact that begins or ends at these rounded times, in place of all earlier pins."""
        pins = [
            Pin(floor(edge, coarser), ceil(edge, coarser), width)
            for edge in edges
            for width, coarser in pairwise(self._widths)
            if MIN_TIME < edge < MAX_TIME and edge % coarser
        ]
        self.pins.clear()
        self.pins.update({f"{pin.width} {pin.start}": pin for pin in pins})

    def by_bucket(self, wanted: Callable[[Ints], Bools]) -> CellDeltas:
        """The keys that are wanted, without segments, by bucket at the finest width that is kept there."""
        found = [block.where(wanted(block.keys)) for block in self._waiting]
        for finer, width in pairwise([0, *self._widths]):
            for start, cells in self._parts.iter_overall(width):
                at = np.array([start])
                if self._are_kept(at, width)[0] and not (finer and self._are_kept(at, finer)[0]):
                    cells = cells.where(wanted(cells.keys))
                    found.append(CellDeltas(at.repeat(len(cells)), cells.keys, cells.sums))
        return combine(found)

    def read(self, start: int, end: int, segments: bool = False, pinned: bool = False) -> Cells:
        """The cells of [start, end); from DAWN, the total. Unless `pinned`, an edge is rounded down to what is kept."""
        if start == MIN_TIME:
            parts = self._parts.read(_TOTAL, 0, 1, segments)
        else:
            start, end = (start, end) if pinned else (self._aligned(start), self._aligned(end))
            parts = [part for piece in _pieces(start, end, self._widths) for part in self._parts.read(*piece, segments)]
        return merge([*parts, *self._changes(start, end, segments)]).without_empty()

    def follow(self, name: Hashable, start: int, end: int, segments: bool = False, pinned: bool = False) -> Cells:
        """As `read`, for a range that moves forwards: reads only what entered, left or changed since last time."""
        span, read = self._spans.get((name, segments)), partial(self.read, segments=segments, pinned=pinned)
        if span is None or not self._slides(span, start, end, pinned):
            span = self._spans[name, segments] = _Span(start, end, segments, read(start, end), 0)
        else:
            moves = self._changes(span.start, span.end, segments, span.applied)
            moves += [read(span.end, end)] if end > span.end else []
            moves += [-read(span.start, start)] if start > span.start else []
            span.start, span.end = start, end
            span.cells = merge([span.cells, *moves]).without_empty() if any(map(len, moves)) else span.cells
        span.applied = len(self._waiting)
        return span.cells

    def follow_between(self, name: str, edges: Sequence[int], segments: bool) -> list[Cells]:
        """Follows the range between each two pinned edges, and no longer those that were followed under this name."""
        for start in self._followed.get(name, set()) - set(edges[:-1]):
            del self._spans[(name, start), segments]
        self._followed[name] = set(edges[:-1])
        return [self.follow((name, start), start, end, segments, pinned=True) for start, end in pairwise(edges)]

    def _are_kept(self, instants: Ints, width: int) -> Bools:
        inside: Bools = np.searchsorted(np.ravel(self._ranges(width)), instants, side="right") % 2 == 1
        return inside

    def _slides(self, span: _Span, start: int, end: int, pinned: bool) -> bool:
        exact = pinned or span.start >= self._kept[self._widths[0]] or span.start == start == MIN_TIME
        return exact and span.start <= start <= (span.start + span.end) // 2 and span.end <= end

    def _aligned(self, instant: int) -> int:
        width = self.width_at(instant)
        return MAX_TIME if instant == MAX_TIME else floor(instant, width) if width else self.kept_since

    def _ranges(self, width: int) -> list[tuple[int, int]]:
        """What is kept at a width, in order and apart."""
        pinned = [(pin.start, pin.end) for pin in self.pins.values() if pin.width <= width]
        ranges: list[tuple[int, int]] = []
        for start, end in sorted([*pinned, (self._kept[width], MAX_TIME)]):
            if ranges and start <= ranges[-1][1]:
                start, earlier = ranges.pop()
                end = max(end, earlier)
            ranges.append((start, end))
        return ranges

    def _changes(self, start: int, end: int, segments: bool, skipped: int = 0) -> list[Cells]:
        found = []
        for block in self._waiting[skipped:]:
            if block.first < end and block.last >= start:
                inside = block.between(start, end)
                found.append((inside if segments else inside.where(inside.is_overall)).cells())
        return found

    def fold(self) -> None:
        """Moves the waiting changes into the stored parts, and deletes the parts that have expired."""
        for span in self._spans.values():
            moves = self._changes(span.start, span.end, span.segments, span.applied)
            span.cells, span.applied = (
                merge([span.cells, *moves]).without_empty() if any(map(len, moves)) else span.cells,
                0,
            )
        changes = combine(self._waiting)
        for width in self._widths:
            changes = changes if width == self._widths[0] else changes.widened(width)
            expired_from = MIN_TIME
            for start, end in self._ranges(width):
                self._parts.delete(width, expired_from, start)
                self._parts.add(width, changes.between(start, end))
                expired_from = end
        self._parts.add(_TOTAL, combine([CellDeltas(changes.starts * 0, changes.keys, changes.sums)]))
        self._parts.clear_log()
        self._waiting, self._logged = [], 0


def _pieces(start: int, end: int, widths: list[int]) -> Iterator[tuple[int, int, int]]:
    """Covers a range with as few buckets as can be, as (width, start, end)."""
    if start >= end or not widths:
        return
    *finer, width = widths
    low, high = ceil(start, width), floor(end, width)
    if low < high:
        yield from _pieces(start, low, finer)
        yield width, low, high
        yield from _pieces(high, end, finer)
    else:
        yield from _pieces(start, end, finer)
