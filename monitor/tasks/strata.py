"""Counts a classifier's predictions and labels side by side, by version, class served and bin of the score.

For a multiclass model, the score is the confidence: the probability of the class served. The counts are of rows, and of
all traffic. selection.py turns them into weights, and stats/selection.py tests them.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logit

from monitor.aggregates.bins import NO_SCORE
from monitor.aggregates.keys import CellLayout
from monitor.core.arrays import Array, Bools, Floats, Ints, divide, group_sum, run_starts
from monitor.stats.selection import Bands, Fall, fall_at

POSITION = CellLayout({"served": 10, "bin": 12})
"""Orders the bins of one version. A prediction without a score is in the bin NO_SCORE, after those with one."""
_POSITION_BITS = sum(POSITION.fields.values())
BANDS_PER_LOGIT = 2
MAX_LOGIT = 16
"""Scores beyond this logit, which are within 1e-7 of 0 or 1, share the outermost bands."""


def bin_keys(versions: Ints, served: Ints | int, bins: Ints | int) -> Ints:
    packed: Ints = versions << _POSITION_BITS | POSITION.pack(served=served, bin=bins)
    return packed


def score_bands(bins: Ints, probability: Floats) -> Ints:
    """Returns the band of each bin, given its lower edge. The bin NO_SCORE has the band NO_SCORE."""
    steps = np.floor(BANDS_PER_LOGIT * np.clip(logit(probability), -MAX_LOGIT, MAX_LOGIT) + 1e-4)
    return np.where(bins == NO_SCORE, NO_SCORE, steps).astype(np.int64)


class Counts(NamedTuple):
    """Some counts under `bin_keys`, in any order."""

    keys: Ints
    rows: Floats


@dataclass(frozen=True)
class BinTable:
    """Each array has an entry for each occupied bin, in order of `bin_keys`."""

    keys: Ints
    probability: Floats  # the bin's lower edge. Without a score, it is 0.5
    predictions: Floats
    unlabellable: Floats
    hits: Floats
    misses: Floats

    @classmethod
    def of(cls, edges: Floats, served: Counts, scored: Counts, unlabellable: Counts, *labels: Counts) -> Self:
        """Builds the table. `served` counts all predictions under the bin NO_SCORE. `labels` are hits, then misses."""
        unscored = Counts(scored.keys | NO_SCORE, -scored.rows)
        parts = [served, scored, unscored, unlabellable, *labels]
        keys = np.unique(np.concatenate([part.keys for part in parts]))
        sums = [group_sum(keys.searchsorted(part.keys), part.rows, len(keys)) for part in parts]
        # A state of format 1 did not count the classes served, which leaves the predictions without a score too few.
        predictions = np.maximum(sum(sums[:3]), sum(sums[3:]))
        bins = POSITION.unpack(keys, "bin")
        probability = np.where(bins == NO_SCORE, 0.5, edges[np.minimum(bins, len(edges) - 1)])
        return cls(keys, probability, predictions, *sums[3:]).where(predictions > 0)

    def __len__(self) -> int:
        return len(self.keys)

    def where(self, chosen: Array) -> Self:
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))

    @property
    def versions(self) -> Ints:
        return self.keys >> _POSITION_BITS

    @property
    def positions(self) -> Ints:
        return self.keys & (1 << _POSITION_BITS) - 1

    @property
    def served(self) -> Ints:
        return POSITION.unpack(self.keys, "served")

    @property
    def bins(self) -> Ints:
        return POSITION.unpack(self.keys, "bin")

    @property
    def labellable(self) -> Floats:
        return self.predictions - self.unlabellable

    @property
    def labelled(self) -> Floats:
        return self.hits + self.misses

    @property
    def band(self) -> Ints:
        """Numbers the bands of half a logit. The predictions without a score have a band of their own."""
        return score_bands(self.bins, self.probability)

    def bands(self, cut: Bools | None = None) -> Bands:
        """Adds up the bins of a table of one version. A band also ends wherever `cut` changes."""
        first = run_starts(self.served, self.band, *([] if cut is None else [cut]))
        band = np.cumsum(first) - 1
        columns = self.probability * self.labellable, self.labellable, self.hits, self.misses
        mass, predictions, hits, misses = (group_sum(band, column, 0) for column in columns)
        return Bands(self.served[first], self.bins[first], divide(mass, predictions), predictions, hits, misses)

    def fall_at(self, edge: int) -> Fall:
        """Says how one version's positive rate changes at a `POSITION`, which must have bins on both sides."""
        above = self.positions >= edge
        return fall_at(self.bands(cut=above), len(self.where(~above).bands().hits))

    def on_bins_of(self, other: Self) -> Self:
        """Returns these counts for another table's bins. They are 0 in a bin that only the other has."""
        at, is_shared = other.keys.searchsorted(self.keys), np.isin(self.keys, other.keys)
        columns = self.predictions, self.unlabellable, self.hits, self.misses
        counts = (group_sum(at[is_shared], column[is_shared], len(other)) for column in columns)
        return type(self)(other.keys, other.probability, *counts)

    def look_up(self, values: Array, keys: Ints) -> Array:
        """Returns the entries of `values` for some bins, which are all occupied in all traffic."""
        return values[np.minimum(self.keys.searchsorted(keys), len(self) - 1)]
