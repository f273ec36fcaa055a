"""Fixed bins for scores and for numbers of any size. They need no fitting, and are part of the stored format.

Scores that are no probabilities, laid onto the bins from 0 to 1 in their order. Part of the stored format.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from monitor.core.arrays import Array, Floats, Ints

_DIGITS = 12

LARGEST = 1e39
"""Numbers beyond this are refused, so that their fourth powers stay finite."""


@dataclass(frozen=True)
class Scale:
    """With infinite ends, small scores are spread evenly and large ones by their logarithm."""

    low: float = 0
    high: float = 1
    is_probability: bool = True

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.high))

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2 if self.is_bounded else 0

    def to_unit(self, scores: Floats) -> Floats:
        if self.is_probability:
            return scores
        if not self.is_bounded:
            squashed: Floats = expit(np.arcsinh(scores))
            return squashed
        # Rounded, so that a score at a round threshold stays on that bin's edge.
        return np.round((scores - self.low) / (self.high - self.low), _DIGITS)

    def from_unit(self, edges: Floats) -> Floats:
        if self.is_probability:
            return edges
        scores = self.low + edges * (self.high - self.low) if self.is_bounded else np.sinh(logit(edges))
        return np.array([float(f"{score:.{_DIGITS}g}") for score in scores])


UNBOUNDED = Scale(-np.inf, np.inf, is_probability=False)


def _logistic(steps: int) -> Floats:
    # Rounded, so that an edge is the same number whichever maths library computed it.
    odds: Floats = np.array([float(f"{value:.6g}") for value in np.exp(np.linspace(-32, 32, steps + 1))])
    return odds / (1 + odds)


SCORE_EDGES = np.unique(np.concatenate([np.arange(2001) / 2000, _logistic(2048)]))
"""Lower edges: every k/2000, so that round thresholds are exact, and even steps of the logit for the two tails."""
COARSE_SCORE_EDGES = np.concatenate([[0], _logistic(256)])
NO_SCORE = 4095
"""The bin of a prediction that gave only its class."""

_MANTISSAS = [*range(100, 200), *range(200, 500, 2), *range(500, 1000, 5)]
MAGNITUDE_EDGES = np.array([0, *(float(f"{m}e{power}") for power in range(-42, 38) for m in _MANTISSAS)])
"""Upper edges, at round decimal numbers at most 1% apart. Bin 0 holds zero alone."""
_ZERO = 1 << 15


def score_bin(scores: Array, edges: Floats = SCORE_EDGES) -> Ints:
    return np.searchsorted(edges, scores, side="right") - 1


def magnitude_bin(sizes: Array | float) -> Ints:
    return np.searchsorted(MAGNITUDE_EDGES, np.asarray(sizes))


def signed_bin(values: Array) -> Ints:
    """A 16-bit bin that rises with the value."""
    bins: Ints = _ZERO + np.sign(values).astype(np.int64) * magnitude_bin(np.abs(values))
    return bins


def unsigned(bins: Ints) -> Ints:
    """The magnitude bin of a signed bin."""
    return np.abs(bins - _ZERO)


def outer_edge(bins: Ints) -> Floats:
    """The edge of a signed bin that is farther from zero."""
    edges: Floats = np.sign(bins - _ZERO) * MAGNITUDE_EDGES[unsigned(bins)]
    return edges
