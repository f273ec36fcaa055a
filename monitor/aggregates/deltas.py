"""Cells by time bucket: what a batch of events adds to the buckets, or takes back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from monitor.aggregates.cells import SEGMENT_SHIFT, STAT_SHIFT, VERSION_SHIFT, Cells, add_up, collect
from monitor.core.arrays import Array, Floats, Ints, run_starts

FEATURE_SHIFT, BIN_SHIFT = 16, 8


@dataclass(frozen=True)
class CellDeltas:
    starts: Ints  # each row's bucket; rows are in order of (start, key), with no repeats
    keys: Ints
    sums: Floats

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def first(self) -> int:
        return int(self.starts[0])

    @cached_property
    def last(self) -> int:
        return int(self.starts[-1])

    def between(self, start: int, end: int) -> "CellDeltas":
        low, high = self.starts.searchsorted((start, end))
        return CellDeltas(self.starts[low:high], self.keys[low:high], self.sums[:, low:high])

    def where(self, chosen: Array) -> "CellDeltas":
        return CellDeltas(self.starts[chosen], self.keys[chosen], self.sums.compress(chosen, axis=1))

    def cells(self) -> Cells:
        """All buckets together."""
        if len(self) and self.starts[0] != self.starts[-1]:
            return collect(self.keys, self.sums)
        return Cells(self.keys, self.sums)

    def by_bucket(self) -> Iterator[tuple[int, Cells]]:
        edges = [*np.flatnonzero(run_starts(self.starts)).tolist(), len(self)]
        for low, high in pairwise(edges):
            yield int(self.starts[low]), Cells(self.keys[low:high], self.sums[:, low:high])

    def widened(self, width: int) -> "CellDeltas":
        return combine([CellDeltas(self.starts // width * width, self.keys, self.sums)])


NO_DELTAS = CellDeltas(np.empty(0, np.int64), np.empty(0, np.int64), np.empty((4, 0)))


def combine(parts: Sequence[CellDeltas]) -> CellDeltas:
    """The sum of parts whose rows may be in any order. What cancels out is left out."""
    if not any(map(len, parts)):
        return NO_DELTAS
    starts = np.concatenate([part.starts for part in parts])
    keys = np.concatenate([part.keys for part in parts])
    order = _order(starts, keys)
    starts, keys = starts.take(order), keys.take(order)
    first = run_starts(starts, keys)
    sums = add_up(np.concatenate([part.sums for part in parts], axis=1), order, first)
    whole, changed = CellDeltas(starts[first], keys[first], sums), np.asarray(sums.any(axis=0))
    return whole if changed.all() else whole.where(changed)


def _order(starts: Ints, keys: Ints) -> Ints:
    """By one number for both where that fits. The stable sort only merges the stretches that are in order already."""
    steps = starts - starts.min()
    steps //= max(np.gcd.reduce(steps), 1)
    key_bits = int(keys.max()).bit_length()
    if int(steps.max()).bit_length() + key_bits < 64:
        return np.argsort(steps << key_bits | keys, kind="stable")
    order = np.argsort(keys, kind="stable")
    # numpy sorts 16-bit numbers by radix, several times faster than wider ones.
    return order[np.argsort(steps.astype(np.min_scalar_type(steps.max()))[order], kind="stable")]


@dataclass(frozen=True)
class DeltaBuilder:
    """Where each of some predictions is counted, and the rows written for them so far."""

    starts: Ints
    versions: Ints
    segments: Ints  # a column per segment field; 0 where the prediction was read without that field
    bins: Array  # a column per feature; 0 where the prediction was read without that feature's bins
    rows: list[CellDeltas]
    sign: int = 1
    flag: int = 0  # ASSUMED, or 0

    def of(self, chosen: Array, flag: int = 0) -> "DeltaBuilder":
        """The same tally for some of the predictions, which may be repeated."""
        places = self.starts[chosen], self.versions[chosen], self.segments[chosen], self.bins[chosen]
        return DeltaBuilder(*places, self.rows, self.sign, self.flag | flag)

    def add(self, stat: int, cell: Array | int, *values: Array, by_segment: bool = True) -> None:
        """Counts each prediction in its cell, with up to three values to be summed there."""
        if not len(self.starts):
            return
        keys = self.versions << VERSION_SHIFT | (stat | self.flag) << STAT_SHIFT | cell
        sums = np.zeros((4, len(keys)))
        sums[0] = 1
        for row, value in enumerate(values, 1):
            sums[row] = value
        overall = CellDeltas(self.starts, keys, sums if self.sign > 0 else -sums)
        self.rows.append(overall)
        for codes in self.segments.T if by_segment else ():
            part = CellDeltas(self.starts, keys | codes << SEGMENT_SHIFT, overall.sums)
            self.rows.append(part if codes.all() else part.where(codes != 0))

    def add_by_bin(self, stat: int, cell: Ints | int, *values: Array, first: int = 0) -> None:
        """Counts each prediction once for each feature from `first` on, under its bin and a `cell` of one byte.

        The rows are added up here, by counting: sorting a row for each prediction and feature would cost far more.
        """
        bins = self.bins[:, first:]
        if not bins.any():
            return
        bucket = np.searchsorted(np.unique(self.starts), self.starts)
        packed = (bucket << 16 | self.versions) << 8 | cell
        groups, one, group = np.unique(packed, return_index=True, return_inverse=True)
        widths = bins.max(axis=0).astype(np.int64) + 1
        offsets, width = np.cumsum(widths) - widths, int(widths.sum())
        place = (group[:, None] * width + offsets + bins).ravel()
        if len(groups) * width <= 4 * len(place):
            used = np.arange(len(groups) * width)
        else:
            used, place = np.unique(place, return_inverse=True)
        sums = np.zeros((4, len(used)))
        for row, value in enumerate([None, *values]):
            sums[row] = np.bincount(place, None if value is None else value.repeat(len(widths)), len(used))
        owner, column = np.divmod(used, width)
        feature = np.searchsorted(offsets, column, side="right") - 1
        which = column - offsets[feature]
        cells = (feature + first) << FEATURE_SHIFT | which << BIN_SHIFT | groups[owner] & 0xFF
        keys = self.versions[one[owner]] << VERSION_SHIFT | (stat | self.flag) << STAT_SHIFT | cells
        self.rows.append(CellDeltas(self.starts[one[owner]], keys, self.sign * sums).where((sums[0] > 0) & (which > 0)))
