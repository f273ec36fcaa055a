"""The one aggregate: a sparse table of counts and sums that merges by addition.

A key packs (segment, version, statistic, cell), in that order of significance; segment 0 is all traffic. A key holds
a count and three sums. Each statistic chooses its cells so that the numbers added into one are of like size, which is
why taking an outlier back out leaves no residue among the ordinary values.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from monitor.core.arrays import Array, Floats, Ints, run_starts

STAT_SHIFT = 24
VERSION_SHIFT = 31
SEGMENT_SHIFT = 47
CELL_MASK = (1 << STAT_SHIFT) - 1
CODE_MASK = 0xFFFF
ASSUMED = 64
"""Added to a statistic that rests on an absent outcome, and so holds only once the prediction is mature."""


class Stat(IntEnum):
    """What a cell counts. The numbers are part of the stored format."""

    PREDICTIONS = 0  # one cell
    LABELLED = 1  # one cell; for models whose labels are not counted by SCORE, CONFUSION or ERROR
    DELAY = 2  # by kind of outcome and its delay
    OUTPUT = 3  # a classifier's, labelled or not: by the bin of its probability, and the class served
    SCORE = 4  # by score bin, label and class served: score, log loss, squared error
    CONFUSION = 5  # by label and class served
    TRUE_CLASS = 6  # by the bin of the true class's probability: log loss
    RANK = 7  # by the true class's place among the probabilities
    CLASS_SCORE = 8  # by class, the bin of its probability, and whether it is the label
    ERROR = 9  # by signed magnitude: error, squared error
    RELATIVE = 10  # by magnitude: absolute error over the label
    LABEL = 11  # by signed magnitude and the error's order: whole steps from the bin's edge, their squares, error²
    LABEL_REST = 12  # as LABEL: the rest of a step, its square, its product with the whole steps
    RANKING = 13  # by cut-off and metric: value, its square
    VALUE = 14  # by business value and signed magnitude: value, its square
    FEATURE = 15  # by feature and its bin: what a sampled row's weight, and its square, have over 1
    LOSS = 16  # by kind of loss and its order of magnitude: loss, its square
    FEATURE_LOSS = 17  # as FEATURE and LOSS together
    CONFIDENCE = 18  # by the bin of the probability of the class served, and whether that was right


@dataclass(frozen=True)
class Cells:
    keys: Ints  # ascending, distinct
    sums: Floats  # shape (4, len(keys)); row 0 is the count

    def __len__(self) -> int:
        return len(self.keys)

    def __neg__(self) -> "Cells":
        return Cells(self.keys, -self.sums)

    def __add__(self, other: "Cells") -> "Cells":
        return merge([self, other])

    def __sub__(self, other: "Cells") -> "Cells":
        return merge([self, -other])

    @property
    def stats(self) -> Ints:
        return stat_of(self.keys)

    @property
    def versions(self) -> Ints:
        return self.keys >> VERSION_SHIFT & CODE_MASK

    @property
    def segments(self) -> Ints:
        return self.keys >> SEGMENT_SHIFT

    def of(self, stat: Stat) -> "Cells":
        return self.where(self.stats == int(stat))

    def where(self, chosen: Array) -> "Cells":
        return Cells(self.keys[chosen], self.sums.compress(chosen, axis=1))

    def settled(self) -> "Cells":
        """Without the cells that count nothing. For a complete state only: in a change, such a cell is a correction."""
        occupied = self.sums[0] != 0
        return self if occupied.all() else self.where(occupied)

    def count(self, stat: Stat) -> float:
        return float(self.of(stat).sums[0].sum())

    def overall(self) -> "Cells":
        """Those of all traffic, without the segments."""
        return self.split()[0]

    def split(self) -> tuple["Cells", "Cells"]:
        """The cells of all traffic, and those of the segments."""
        at = np.searchsorted(self.keys, 1 << SEGMENT_SHIFT)
        return Cells(self.keys[:at], self.sums[:, :at]), Cells(self.keys[at:], self.sums[:, at:])

    def matured(self) -> "Cells":
        """With what was assumed of absent outcomes taken as fact."""
        return collect(self.keys & ~(ASSUMED << STAT_SHIFT), self.sums)

    def recoded(self, versions: Mapping[int, int], segments: Mapping[int, int]) -> "Cells":
        """With some version and segment codes replaced by others."""
        keys = self.keys.copy()
        for old, changes, shift in ((self.versions, versions, VERSION_SHIFT), (self.segments, segments, SEGMENT_SHIFT)):
            new = np.arange(CODE_MASK + 1)
            new[list(changes)] = list(changes.values())
            keys += new[old] - old << shift
        return collect(keys, self.sums)

    def pooled(self) -> "Cells":
        """All versions as one, under version code 0."""
        return collect(self.keys & ~(CODE_MASK << VERSION_SHIFT), self.sums)


EMPTY = Cells(np.empty(0, np.int64), np.empty((4, 0)))


def stat_of(keys: Ints) -> Ints:
    return (keys >> STAT_SHIFT) & (2 * ASSUMED - 1)


def add_up(sums: Floats, order: Array, first: Array) -> Floats:
    """Adds the columns of `sums`, taken in `order`, over the stretches that begin where `first` is set."""
    stretch = np.empty(len(order), np.int64)
    stretch[order] = np.cumsum(first) - 1
    size = int(np.count_nonzero(first))
    added = np.empty((len(sums), size))
    for at, row in enumerate(sums):
        added[at] = np.bincount(stretch, row, size)
    return added


def collect(keys: Ints, sums: Floats) -> Cells:
    """Cells from keys in any order, with repeats."""
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    first = run_starts(keys)
    return Cells(keys[first], add_up(sums, order, first))


def merge(parts: Iterable[Cells]) -> Cells:
    filled = [part for part in parts if len(part)]
    if len(filled) < 2:
        return filled[0] if filled else EMPTY
    return collect(np.concatenate([p.keys for p in filled]), np.concatenate([p.sums for p in filled], axis=1))
