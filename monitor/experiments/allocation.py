"""How traffic was shared among the arms: the periods in which that was steady, and whether it was as planned."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from scipy.special import chdtri, gammaln

from monitor.core.arrays import Floats, Ints, run_starts

MAX_STRATA = 50
CHANGE_BY_CHANCE = 1e-5
"""For one candidate. A needless cut costs almost nothing, but the figures then differ a little from plain totals."""
BLOCKS, BLOCK_SIZE = 200, 50
MIN_RUNNING = 10
"""Fewer predictions than this in a stratum are a smoke test."""
PRIOR_UNITS = 1000
MISMATCH_AT, MATCH_AT = 1000, 10
"""The evidence at which a mismatch is flagged, and under which the flag is taken back."""


@dataclass(frozen=True)
class Allocation:
    """A row for each bucket that has traffic, in order, and a column for each arm, the control first."""

    starts: Ints
    predictions: Floats
    units: Floats  # each where it was first seen; a prediction with no unit is one

    def before(self, end: int) -> "Allocation":
        count = self.starts.searchsorted(end)
        return Allocation(self.starts[:count], self.predictions[:count], self.units[:count])

    def shared(self, strata: Sequence[int]) -> list[tuple[int, int]]:
        """The rows, from and to, of those strata in which two arms ran side by side."""
        rows = pairwise([*(row for row in strata if row < len(self.starts)), len(self.starts)])
        return [(a, b) for a, b in rows if np.count_nonzero(self.predictions[a:b].sum(axis=0) >= MIN_RUNNING) >= 2]

    def joint(self, strata: Sequence[int]) -> int:
        """The row from which two arms have run, or else have been seen; past the last, if neither."""
        seen = int(np.count_nonzero((self.predictions.cumsum(axis=0) > 0).sum(axis=1) < 2))
        return next((start for start, _ in self.shared(strata)), seen)

    def one_stratum(self) -> list[int]:
        return [0] if len(self.starts) else []

    def strata(self) -> list[int]:
        """The first row of each period of steady allocation: binary segmentation, the plainest change first.

        It reads no outcome, so it cannot favour an arm.
        """
        if len(self.starts) < 2 or self.predictions.shape[1] < 2:
            return self.one_stratum()
        running = np.zeros((self.predictions.shape[1], len(self.starts) + 1))
        running[:, 1:] = self.predictions.T.cumsum(axis=1)
        limit = _limit(CHANGE_BY_CHANCE, len(running)) * self._burstiness(running)
        cuts = {(0, len(self.starts)): _best_cut(running, 0, len(self.starts))}
        while len(cuts) < MAX_STRATA:
            (start, end), (gain, at) = max(cuts.items(), key=lambda cut: cut[1])
            if gain <= limit:
                break
            del cuts[start, end]
            cuts |= {part: _best_cut(running, *part) for part in ((start, at), (at, end))}
        return sorted(start for start, _ in cuts)

    def _burstiness(self, running: Floats) -> float:
        """A unit's predictions come together, so shares vary more than by rows: at most by the rows of a unit."""
        total = running.sum(axis=0)
        per_unit = total[-1] / max(self.units.sum(), 1)
        if per_unit <= 1:
            return 1.0
        blocks = np.diff(running[:, run_starts(total // max(total[-1] / BLOCKS, BLOCK_SIZE))])
        gains = _gain(blocks[:, :-1], blocks[:, 1:])
        return float(np.clip(np.median(gains) / _limit(0.5, len(running)), 1, per_unit)) if len(gains) else 1.0


@cache
def _limit(chance: float, arms: int) -> float:
    return float(chdtri(arms - 1, chance))


def _likelihood(counts: Floats) -> Floats:
    """Its logarithm, for each column of counts by arm under its own shares."""
    total = counts.sum(axis=0)
    found: Floats = (counts * np.log(np.maximum(counts, 1))).sum(axis=0) - total * np.log(np.maximum(total, 1))
    return found


def _gain(a: Floats, b: Floats) -> Floats:
    """The G statistic for two periods having the same shares."""
    return 2 * (_likelihood(a) + _likelihood(b) - _likelihood(a + b))


def _best_cut(running: Floats, start: int, end: int) -> tuple[float, int]:
    # The first cut leaves nothing before it, and so is no cut.
    inside = running[:, start:end]
    fits = _likelihood(inside - inside[:, :1]) + _likelihood(running[:, end, None] - inside)
    return 2 * float(fits.max() - fits[0]), start + int(fits.argmax())


def mismatch_evidence(counts: Floats, planned: Floats) -> float:
    """The logarithm of a Dirichlet mixture's likelihood over the plan's, valid at any time (Lindon and Malek, 2022)."""
    prior = PRIOR_UNITS * planned
    return float(_log_beta(prior + counts) - _log_beta(prior) - counts @ np.log(planned))


def _log_beta(weights: Floats) -> float:
    return float(gammaln(weights).sum() - gammaln(weights.sum()))
