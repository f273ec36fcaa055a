"""Defines the bins of one feature, in which its values are counted for the drift checks.

A numeric feature has ranges that are fitted once, at about the deciles of a sample. A categorical feature gives a bin
to each category as it appears. Bin numbers are part of the stored format.

A number that is well beyond the fitted ranges is counted in a *tail bin*, which says how far beyond it is. That tells
-999 from a cold day, although both are under the lowest edge. Whoever needs only the ranges calls `Feature.fold`.

An embedding is stored as several features: one whose bins say whether a vector is usable, and then a numeric one for
each of its components. embeddings.py fills them.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from monitor.config.spelling import MISSING, OTHER
from monitor.core.arrays import Array, Floats, Ints, group_sum, ratio
from monitor.ingest.features import UNREADABLE
from monitor.join.dictionary import TrafficCounts
from monitor.stats.projection import Projection

OUTPUT = ""
"""The name of the first feature, which is the model's own output."""
MAX_STORED_FEATURES = 256
"""A feature's code is one byte. Removed and replaced features keep their codes, and so count too."""
MAX_CATEGORIES = 250
"""A bin's number is one byte. Further categories are counted in OTHER_BIN."""
CONFIRMED_AT = 3
"""A category seen fewer times than this is *unconfirmed*. It may be junk, so a commoner category may take its bin."""
QUANTILES = 10
MISSING_BIN, OTHER_BIN, FIRST_BIN = 1, 2, 3
"""Bin 0 means that the value is not counted. For a numeric feature, OTHER_BIN has the values that are not numbers."""
USABLE_BIN, WRONG_LENGTH_BIN, ZEROS_BIN = range(FIRST_BIN, FIRST_BIN + 3)
CONDITIONS = "usable", "wrong length", "all zeros"
"""The bins of an embedding's first feature. Its OTHER_BIN has the values that are not lists of finite numbers."""
FIRST_TAIL_BIN, TAIL_STEPS = 64, 96
"""A numeric feature's tail bins alternate: one step below the ranges, one step above, two steps below, and so on."""
TAIL_DENSITY = 24
"""A number that is d times the sample's spread beyond an outer edge is 24 ln(1 + ln(1 + d)) steps out.

The first steps are a twentieth of the spread wide, and the last begins at 10²³ spreads. Step 0 is the outer range.
"""
CONSTANT_WITHIN = 0.005
"""A feature whose sample is always 200 gets one range from 199 to 201, and a range on either side of it."""
OUTGROWN_AT = 0.3
"""A feature has outgrown its bins if more than this share of its numbers is in one of the two outer ranges."""


@dataclass
class Feature:
    """One feature's bins, as stored in the codebook. `kind` is "numeric", "categorical" or "embedding"."""

    name: str
    kind: str
    edges: list[float] | None = None  # a range includes its lower edge; None until the ranges are fitted
    centres: list[float] = field(default_factory=list)  # the mean of the sample in each range
    categories: list[str] = field(default_factory=list)
    unconfirmed: dict[str, int] = field(default_factory=dict)  # how often each unconfirmed category has been seen
    replaced: bool = False  # whether it was replaced by a feature of the same name with new bins
    component: str = ""  # which component of an embedding a numeric feature counts, if any
    projections: list[Projection] = field(default_factory=list)  # an embedding's, one for each encoder

    @property
    def is_of_embedding(self) -> bool:
        return self.kind == "embedding" or bool(self.component)

    @property
    def is_ready(self) -> bool:
        """Whether values can be given bins."""
        return self.kind != "numeric" or self.edges is not None

    @property
    def width(self) -> int:
        """The number of bins, including those below FIRST_BIN, but not the tail bins."""
        return FIRST_BIN + len(self.centres if self.kind == "numeric" else self._names)

    @property
    def _names(self) -> Sequence[str]:
        return CONDITIONS if self.kind == "embedding" else self.categories

    @property
    def overflows(self) -> bool:
        """Whether all the bins for categories are taken."""
        return len(self.categories) == MAX_CATEGORIES and self.kind == "categorical"

    def has_outgrown(self, counts: Floats) -> bool:
        """Returns whether an outer range holds so many of the numbers that more drift would not show.

        `counts` has one entry per bin. An embedding has outgrown its projections if so many have another length.
        """
        numbers = counts[FIRST_BIN:]
        if self.kind == "embedding":
            return bool(self.projections and counts[WRONG_LENGTH_BIN] > OUTGROWN_AT * numbers.sum())
        return self.edges is not None and bool(max(numbers[0], numbers[-1]) > OUTGROWN_AT * numbers.sum())

    def fit(self, values: Floats) -> None:
        """Fits the ranges to a sample. An empty range gets its nearest edge as its centre."""
        values = values[np.isfinite(values)]
        edges = _edges(values)
        which, size = np.searchsorted(edges, values, side="right"), len(edges) + 1
        means = ratio(group_sum(which, values, size), group_sum(which, np.ones(len(values)), size))
        nearest_edge = np.append(edges[:1], edges) if len(edges) else np.zeros(1)
        self.edges, self.centres = edges.tolist(), np.where(np.isnan(means), nearest_edge, means).tolist()

    def set_edges(self, edges: Floats) -> None:
        """Takes ranges that need no fitting. Each has its middle as its centre, and an outer range has its edge."""
        self.edges, self.centres = (
            edges.tolist(),
            [edges[0].item(), *((edges[1:] + edges[:-1]) / 2).tolist(), edges[-1].item()],
        )

    def bins_of_numbers(self, values: Floats) -> Array:
        # For a dozen edges, comparing is faster than searching.
        bins = np.full(len(values), FIRST_BIN, np.uint8)
        for edge in self.edges or ():
            bins += values >= edge
        bins[np.isnan(values)], bins[values == UNREADABLE] = MISSING_BIN, OTHER_BIN
        if self.edges and len(outside := np.flatnonzero((bins == FIRST_BIN) | (bins == self.width - 1))):
            is_above = bins[outside] > FIRST_BIN
            with np.errstate(over="ignore"):
                beyond = np.abs(values[outside] - np.where(is_above, self.edges[-1], self.edges[0])) / self._spread
            steps = np.minimum(TAIL_DENSITY * np.log1p(np.log1p(beyond)), TAIL_STEPS).astype(np.int64)
            bins[outside] = np.where(steps, FIRST_TAIL_BIN + 2 * (steps - 1) + is_above, bins[outside])
        return bins

    def fold(self, bins: Ints) -> Ints:
        """Replaces each tail bin with the outer range on its side."""
        if self.kind != "numeric":
            return bins
        return np.where(bins < FIRST_TAIL_BIN, bins, np.where(bins % 2, self.width - 1, FIRST_BIN))

    def extents(self, bins: Ints) -> tuple[Floats, Floats, Floats]:
        """Returns the lower edge, a typical value and the upper edge of each of some ranges and tail bins.

        An outer range counts as reaching only to the first tail bin.
        """
        edges, ranges = np.array(self.edges), self.fold(bins) - FIRST_BIN
        steps = np.where(bins < FIRST_TAIL_BIN, 0, (bins - FIRST_TAIL_BIN) // 2 + 1)
        with np.errstate(over="ignore"):
            near, middle, far = self._spread * np.expm1(np.expm1((steps + np.array([[0], [0.5], [1]])) / TAIL_DENSITY))
            below, above = edges[0] - [far, middle, near], edges[-1] + [near, middle, far]
        inside = edges.take(ranges - 1, mode="clip"), np.take(self.centres, ranges), edges.take(ranges, mode="clip")
        low, typical, high = np.where(ranges == 0, below, np.where(ranges == len(edges), above, inside))
        return low, typical, high

    @property
    def _spread(self) -> float:
        """The distance between the means of the sample's lowest and highest range. A constant has its size, or 1."""
        return min(self.centres[-2] - self.centres[1], sys.float_info.max) or max(abs(self.centres[1]), 1)

    def bins_of_categories(self, column: pa.Array, traffic: TrafficCounts) -> Array:
        """Returns each row's bin, after giving bins to new categories as far as there is room."""
        encoded = column.dictionary_encode()
        texts, rows = encoded.dictionary.to_pylist(), np.asarray(encoded.indices)
        if self.unconfirmed or not {*self.categories, MISSING, OTHER}.issuperset(texts):
            self._admit(column, dict(zip(texts, np.bincount(rows).tolist(), strict=True)), traffic)
        known = {text: at for at, text in enumerate(self.categories, FIRST_BIN)}
        known |= {MISSING: MISSING_BIN, OTHER: OTHER_BIN}
        return np.take(np.array([known.get(text, OTHER_BIN) for text in texts], np.uint8), rows)

    def _admit(self, column: pa.Array, counts: dict[str, int], traffic: TrafficCounts) -> None:
        """Gives new categories the free bins, and then the bins of the least seen unconfirmed categories."""
        seen = {text: before + counts.get(text, 0) for text, before in self.unconfirmed.items()}
        doubtful = sorted((text for text in seen if seen[text] < CONFIRMED_AT), key=seen.__getitem__)
        known, free = {*self.categories, MISSING, OTHER}, MAX_CATEGORIES - len(self.categories)
        admitted = traffic.admit(
            column, [text for text in counts if text not in known], free + len(doubtful), len(doubtful)
        )
        self.categories += admitted[:free]
        for old, new in zip(doubtful, admitted[free:], strict=False):
            self.categories[self.categories.index(old)] = new
            del seen[old]
        seen |= {text: counts[text] for text in admitted[:free]}
        self.unconfirmed = {text: count for text, count in seen.items() if count < CONFIRMED_AT}

    def describe(self, first: int, last: int | None = None) -> str:
        """Names the bin `first`, or the ranges from `first` to `last` inclusive, as in "10 to 25" for a report."""
        if first < FIRST_BIN:
            return MISSING if first == MISSING_BIN else OTHER
        if self.kind != "numeric":
            return self._names[first - FIRST_BIN]
        if first >= FIRST_TAIL_BIN:
            lows, _, highs = self.extents(np.array([first]))
            return f"{lows[0]:.4g} to {highs[0]:.4g}"
        edges = [None, *(self.edges or ()), None]
        low, high = edges[first - FIRST_BIN], edges[(last or first) - FIRST_BIN + 1]
        if low is None:
            return "any number" if high is None else f"under {high:.6g}"
        return f"{low:.6g} or more" if high is None else f"{low:.6g} to {high:.6g}"


def fold_tails(features: Sequence[Feature], codes: Ints, bins: Ints) -> Ints:
    """Folds the tail bins among the bins of several features. `codes` says whose each bin is."""
    folded = bins.copy()
    for code in np.unique(codes[bins >= FIRST_TAIL_BIN]).tolist():
        folded[codes == code] = features[code].fold(bins[codes == code])
    return folded


def _edges(values: Floats) -> Floats:
    """Returns the edges for a sample: at its deciles, and on both sides of any value that makes up a tenth of it.

    Each edge lies halfway between two distinct values, so that a little jitter moves no value across it. The two outer
    ranges start empty. For example, a sample of 1, 2 and 4 gets the edges 0.5, 1.5, 3 and 5.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        margin = np.maximum(np.abs(distinct) * CONSTANT_WITHIN, 1e-9)
        return np.concatenate([distinct - margin, distinct + margin])
    gaps = np.diff(distinct)
    between = np.concatenate([distinct[:1] - gaps[0] / 2, distinct[:-1] + gaps / 2, distinct[-1:] + gaps[-1] / 2])
    if len(distinct) <= QUANTILES:
        return np.unique(between)
    at_quantiles = np.searchsorted(np.cumsum(counts), np.arange(1, QUANTILES) * len(values) / QUANTILES)
    common = np.flatnonzero(counts * QUANTILES >= len(values))
    return np.unique(between[np.concatenate([[0, len(distinct)], at_quantiles + 1, common, common + 1])])
