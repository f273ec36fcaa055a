"""Searches for the slices of one or two fields that hold the loss which a drop has added.

The search scans every condition on every field. It then scans again within the best few, for a second condition. A
slice is claimed only if it passes the test in `stats.concentration`, at a level that Bonferroni's correction divides
among all the slices that could have been chosen. The rows of a slice are then set aside, and the search starts again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import comb, prod, sqrt
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from monitor.core.arrays import Bools, Floats, Ints
from monitor.rows.conditions import Conditions
from monitor.stats.concentration import NOW, Contrast, LossChange

MAX_SLICES = 3
ALPHA = 0.01
"""The maximum probability of reporting a false slice. Slices of one field and of two fields each get this much."""
MIN_ROWS = 20
"""A slice needs this effective number of rows, so it never singles out one case."""
MIN_SHARE = 0.2
"""A slice that holds less of the added loss explains too little, however many rows show it."""
MIN_LIFT = 3
"""Relative to its fair share, a slice must have added this many times as much loss as the other rows."""
MIN_SHARE_OF_PARENT = 0.6
"""A pair must keep this share of the added loss of either condition alone."""
MAX_ROWS_OF_PARENT = 2 / 3
"""A pair may have at most this share of the rows of either condition alone."""
ANCHORS = 5
"""A second condition is sought within the best condition of each of this many fields."""
TWO_ENDS_COST = 6
"""A range with two ends must explain this much more of the sum of squares than an open one, to be chosen over it."""


@dataclass(frozen=True)
class FoundSlice:
    where: dict[str, str]
    rows: Bools  # marks the slice's rows of both periods
    share: float  # of the added loss. What an earlier slice holds is not counted again


class _Condition(NamedTuple):
    among: Conditions
    at: int

    @property
    def rows(self) -> Bools:
        return self.among.holds(self.at)


class _Candidate(NamedTuple):
    conditions: tuple[_Condition, ...]
    rows: Bools
    contrast: Contrast


def find_slices(change: LossChange, fields: Sequence[Conditions], spill: float = 0) -> list[FoundSlice]:
    """Returns the slices that hold the added loss, the one with the most first. An even rise gives none.

    `spill` is the part of a slice's added loss that shows in all rows alike. The slice's share includes that part.
    """
    left = np.ones(len(change.loss), bool)
    rise = float(change.sums(left)[NOW, 1, 0])
    found: list[tuple[_Candidate, float]] = []
    while len(found) < MAX_SLICES:
        least = MIN_SHARE * (1 - spill) * max(rise, sum(added for _, added in found))
        if not (best := _Search(change, fields, left, least).best()):
            break
        spilled_into = spill * max(rise, 0) * best.contrast.fair_share[0]
        found.append((best, float(best.contrast.added[0] - spilled_into) / (1 - spill)))
        left = left & ~best.rows
    # The rest may have got better, by chance or not. The slices then share all of the added loss.
    whole = max(rise, sum(added for _, added in found))
    return [
        FoundSlice(
            {each.among.field: each.among.text(each.at) for each in slice_.conditions}, slice_.rows, added / whole
        )
        for slice_, added in sorted(found, key=lambda pair: -pair[1])
    ]


@dataclass(frozen=True)
class _Search:
    """Finds the best slice among the rows that are `left`. It must add at least the loss `least`."""

    change: LossChange
    fields: Sequence[Conditions]
    left: Bools
    least: float

    def best(self) -> _Candidate | None:
        singles = [self._candidate(each) for each, _ in self._scan(self.fields, self.left)[:ANCHORS]]
        candidates = [*singles, *(pair for single in singles for pair in self._pairs(single.conditions[0]))]
        ranked = sorted(candidates, key=lambda each: -each.contrast.fit[0])
        return next(filter(self._is_clear, ranked), None)

    def _pairs(self, anchor: _Condition) -> Iterator[_Candidate]:
        """Yields the best pair within a condition. That condition's own range is then chosen again."""
        others = [field for field in self.fields if field is not anchor.among]
        for second, _ in self._scan(others, self.left & anchor.rows)[:1]:
            for first, _ in self._scan([anchor.among], self.left & second.rows):
                yield self._candidate(first, second)

    def _scan(self, fields: Sequence[Conditions], within: Bools) -> list[tuple[_Condition, float]]:
        """Returns each field's best condition among some rows with its z, the clearest first."""
        if not fields:
            return []
        rows = np.flatnonzero(within)
        terms, period = self.change.terms[:, rows], self.change.period[rows]
        sums = np.concatenate([_sums_by_condition(field, field.bins[rows], period, terms) for field in fields], axis=2)
        contrast = self.change.contrast(sums, self.change.sums(within))
        cost = TWO_ENDS_COST * np.concatenate([field.has_two_ends for field in fields])
        is_eligible = (contrast.rows >= MIN_ROWS) & (contrast.added >= self.least) & (contrast.fit > 0)
        scores = np.where(is_eligible, contrast.fit**2 - cost, -np.inf)
        best, start = [], 0
        for field in fields:
            at = int(scores[start : start + len(field)].argmax())
            if is_eligible[start + at]:
                best.append((_Condition(field, at), float(contrast.z[start + at])))
            start += len(field)
        return sorted(best, key=lambda pair: -pair[1])

    def _candidate(self, *conditions: _Condition) -> _Candidate:
        rows = np.logical_and.reduce([each.rows for each in conditions])
        return _Candidate(conditions, rows, self._contrast(rows, self.left))

    def _contrast(self, rows: Bools, within: Bools) -> Contrast:
        return self.change.contrast(self.change.sums(rows & within), self.change.sums(within))

    def _is_clear(self, candidate: _Candidate) -> bool:
        """Says whether a slice stands out from all other rows and, if it is a pair, within each of its conditions."""
        conditions, rows, contrast = candidate
        tried = comb(len(self.fields), len(conditions)) * prod(len(each.among) for each in conditions)
        if not self._stands_out(contrast, rows, self.left, tried):
            return False
        if len(conditions) == 1:
            return True
        for parent, other in (conditions, conditions[::-1]):
            within = self.left & parent.rows
            inner = self._contrast(rows, within)
            narrows = inner.added[0] >= MIN_SHARE_OF_PARENT * inner.whole[0] and inner.share[0] <= MAX_ROWS_OF_PARENT
            if not (narrows and self._stands_out(inner, rows, within, len(self.fields) * len(other.among))):
                return False
        return True

    def _stands_out(self, contrast: Contrast, rows: Bools, within: Bools, tried: int) -> bool:
        needed_z = -ndtri(ALPHA / tried)
        if not (contrast.z[0] >= needed_z and contrast.has_lift(MIN_LIFT)[0] and contrast.is_apart[0]):
            return False
        effect = self.change.design_effect(within & rows, within & ~rows)
        return bool(contrast.z[0] / sqrt(effect) >= needed_z and contrast.rows[0] / effect >= MIN_ROWS)


def _sums_by_condition(field: Conditions, bins: Ints, period: Ints, terms: Floats) -> Floats:
    """Returns both periods' moments under each condition, in the shape (2, 5, conditions)."""
    cells = period * field.size + bins
    by_bin = np.array([np.bincount(cells, term, 2 * field.size) for term in terms]).reshape(-1, 2, field.size)
    each_bin = np.arange(field.size)[:, None]
    sums: Floats = by_bin.swapaxes(0, 1) @ ((each_bin >= field.first) & (each_bin <= field.last))
    return sums
