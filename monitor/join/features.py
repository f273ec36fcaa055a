"""A feature's bins: ranges that are fitted once, or categories as they come. Bin numbers are part of the format."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from monitor.core.arrays import Array, Floats, group_sum, ratio
from monitor.ingest.batch import MISSING, OTHER
from monitor.ingest.tables import UNREADABLE
from monitor.join.dictionary import TrafficCounts

OUTPUT = ""
"""The name of the first feature, which is what the model predicted."""
MAX_STORED_FEATURES = 256
MAX_CATEGORIES = 250
CONFIRMED_AT = 3
"""A category that has been seen fewer times may be junk, and gives its bin up to one with traffic."""
QUANTILES = 10
MISSING_BIN, OTHER_BIN, FIRST_BIN = 1, 2, 3
"""Bin 0 is for a value that is not counted."""
CONSTANT_WITHIN = 0.005
OUTGROWN_AT = 0.3


@dataclass
class Feature:
    name: str
    kind: str
    edges: list[float] | None = None  # a range holds its lower edge; None until they are fitted
    centres: list[float] = field(default_factory=list)  # the mean of each range, when it was fitted
    categories: list[str] = field(default_factory=list)
    unconfirmed: dict[str, int] = field(default_factory=dict)  # how often each doubtful category has been seen
    replaced: bool = False  # by one of the same name with new bins

    @property
    def is_ready(self) -> bool:
        return self.kind == "categorical" or self.edges is not None

    @property
    def width(self) -> int:
        return FIRST_BIN + (len(self.categories) if self.kind == "categorical" else len(self.centres))

    @property
    def overflows(self) -> bool:
        return len(self.categories) == MAX_CATEGORIES and self.kind == "categorical"

    def has_outgrown(self, counts: Floats) -> bool:
        """Whether so many of its numbers are beyond the fitted ranges that a further move would not show."""
        numbers = counts[FIRST_BIN:]
        return self.edges is not None and bool(max(numbers[0], numbers[-1]) > OUTGROWN_AT * numbers.sum())

    def fit(self, values: Floats) -> None:
        values = values[np.isfinite(values)]
        edges = _edges(values)
        which, size = np.searchsorted(edges, values, side="right"), len(edges) + 1
        means = ratio(group_sum(which, values, size), group_sum(which, np.ones(len(values)), size))
        nearest_edge = np.append(edges[:1], edges) if len(edges) else np.zeros(1)
        self.edges, self.centres = edges.tolist(), np.where(np.isnan(means), nearest_edge, means).tolist()

    def bins_of_numbers(self, values: Floats) -> Array:
        # For a dozen edges, comparing is faster than searching.
        bins = np.full(len(values), FIRST_BIN, np.uint8)
        for edge in self.edges or ():
            bins += values >= edge
        bins[np.isnan(values)], bins[values == UNREADABLE] = MISSING_BIN, OTHER_BIN
        return bins

    def bins_of_categories(self, column: pa.Array, traffic: TrafficCounts) -> Array:
        encoded = column.dictionary_encode()
        texts, rows = encoded.dictionary.to_pylist(), np.asarray(encoded.indices)
        if self.unconfirmed or not {*self.categories, MISSING, OTHER}.issuperset(texts):
            self._admit(column, dict(zip(texts, np.bincount(rows).tolist(), strict=True)), traffic)
        known = {text: at for at, text in enumerate(self.categories, FIRST_BIN)}
        known |= {MISSING: MISSING_BIN, OTHER: OTHER_BIN}
        return np.take(np.array([known.get(text, OTHER_BIN) for text in texts], np.uint8), rows)

    def _admit(self, column: pa.Array, counts: dict[str, int], traffic: TrafficCounts) -> None:
        """Gives bins to the new categories of a column."""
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
        """A bin, or neighbouring ranges."""
        if first < FIRST_BIN:
            return MISSING if first == MISSING_BIN else OTHER
        if self.kind == "categorical":
            return self.categories[first - FIRST_BIN]
        edges = [None, *(self.edges or ()), None]
        low, high = edges[first - FIRST_BIN], edges[(last or first) - FIRST_BIN + 1]
        if low is None:
            return "any number" if high is None else f"under {high:.6g}"
        return f"{low:.6g} or more" if high is None else f"{low:.6g} to {high:.6g}"


def _edges(values: Floats) -> Floats:
    """Halfway between distinct values, so that a jitter moves none across. The two outer ranges start empty."""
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
