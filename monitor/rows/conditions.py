"""Lists the conditions on one field that the search for slices tries: each category, range of numbers, and missing.

The field's values are first put into bins, and each condition is a run of adjacent bins. A condition's text is the
value of a filter, such as `BR`, `10 to 25`, `under 10` or `__missing__`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, log10

import numpy as np

from monitor.config.spelling import MISSING
from monitor.core.arrays import Bools, Floats, Ints
from monitor.rows.filters import range_text

QUANTILES = np.array([0.01, 0.025, *np.arange(1, 20) / 20, 0.975, 0.99])
"""The shares of the rows under each edge between two bins of numbers."""
SLACK = 0.2
"""An edge may move by this part of the way to the next quantile, to be a rounder number."""
MAX_CATEGORIES = 200
"""Only the commonest categories are tried."""


@dataclass(frozen=True)
class Conditions:
    """The conditions on one field. Condition i holds in the bins from `first[i]` to `last[i]` inclusive."""

    field: str
    bins: Ints  # of each row. Bin 0 has the missing numbers
    first: Ints
    last: Ints
    categories: Sequence[str] = ()  # of the bins from 1 on. One more bin has the rare categories
    edges: Sequence[float] = ()  # bin i + 2 starts at edge i

    def __len__(self) -> int:
        return len(self.first)

    @property
    def size(self) -> int:
        """The number of bins."""
        return len(self.categories) + len(self.edges) + 2

    @property
    def has_two_ends(self) -> Bools:
        """Marks the ranges that have both a lowest and a highest number."""
        return (self.first > 1) & (self.last <= len(self.edges))

    def holds(self, condition: int) -> Bools:
        rows: Bools = (self.bins >= self.first[condition]) & (self.bins <= self.last[condition])
        return rows

    def text(self, condition: int) -> str:
        first, last = int(self.first[condition]), int(self.last[condition])
        if first == 0:
            return MISSING
        if self.categories:
            return self.categories[first - 1]
        ends = [None, *(np.format_float_positional(edge, trim="-") for edge in self.edges), None]
        return range_text(ends[first - 1], ends[last])


def of_categories(field: str, codes: Ints, names: Sequence[str], is_now: Bools) -> Conditions:
    """Lists the conditions on a segment or a categorical feature. `codes` index `names`."""
    counts = np.bincount(codes[is_now], minlength=len(names))
    common = np.argsort(-counts, kind="stable")[: min(MAX_CATEGORIES, np.count_nonzero(counts))]
    bin_of = np.full(len(names), len(common) + 1)
    bin_of[common] = each = np.arange(1, len(common) + 1)
    return Conditions(field, bin_of[codes], each, each, categories=[names[code] for code in common.tolist()])


def of_numbers(field: str, values: Floats, is_now: Bools) -> Conditions:
    """Lists the conditions on a numeric feature, which is missing unless finite. A range excludes its upper end."""
    is_missing = ~np.isfinite(values)
    edges = _edges(np.sort(values[is_now & ~is_missing]))
    first, last = np.triu_indices(len(edges) + 1)
    is_part = last - first < len(edges)
    bins = np.where(is_missing, 0, np.searchsorted(edges, values, side="right") + 1)
    return Conditions(field, bins, np.append(0, first[is_part] + 1), np.append(0, last[is_part] + 1), edges=edges)


def _edges(ordered: Floats) -> list[float]:
    """Returns round numbers near the quantiles. A value that many rows share gets a bin to itself."""
    if not len(ordered):
        return []
    steps = np.diff([0, *QUANTILES, 1])
    lows, highs = (
        ordered[(shares * len(ordered)).astype(np.int64)]
        for shares in (QUANTILES - SLACK * steps[:-1], QUANTILES + SLACK * steps[1:])
    )
    edges = {roundest(low, high) for low, high in zip(lows.tolist(), highs.tolist(), strict=True)}
    after_ties = ordered.searchsorted(lows[lows == highs], side="right")
    edges.update(ordered[after_ties[after_ties < len(ordered)]].tolist())
    # Adding 0 turns -0 into 0.
    return sorted(edge + 0.0 for edge in edges)


def roundest(low: float, high: float) -> float:
    """Returns a number with few digits that is over `low` and at most `high`: 20 for 17.3 and 22.1."""
    if low < 0 <= high:
        return 0.0
    if low < high:
        coarsest = -floor(log10(max(abs(low), abs(high))))
        for digits in range(coarsest, coarsest + 16):
            for rounded in (round(low / 2 + high / 2, digits), round(high, digits)):
                if low < rounded <= high:
                    return rounded
    return high
