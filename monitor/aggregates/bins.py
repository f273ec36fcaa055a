"""Fixed bins for scores and for numbers of any size.

The bins need no fitting, so histograms from any time or any worker can be added up. They are part of the stored format.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import expit, logit

from monitor.core.arrays import Array, Floats, Ints

_DIGITS = 12
"""The precision to which rescaled scores are rounded, to remove floating-point noise."""

MAX_MAGNITUDE = 1e39
"""Larger numbers are refused, so that the fourth power of any accepted number is finite."""


@dataclass(frozen=True)
class Scale:
    """The range of a binary model's scores. A scale maps the scores onto 0 to 1, where the bins lie, in the same order.

    On the range [0, 1000], the score 250 maps to 0.25. On an unbounded range, small scores are spread evenly and large
    scores by their logarithm.
    """

    low: float = 0
    high: float = 1
    is_probability: bool = True

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.high))

    @property
    def middle(self) -> float:
        """The default threshold."""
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
        """Maps bin edges back to the model's own scores."""
        if self.is_probability:
            return edges
        scores = self.low + edges * (self.high - self.low) if self.is_bounded else np.sinh(logit(edges))
        return np.array([float(f"{score:.{_DIGITS}g}") for score in scores])


UNBOUNDED = Scale(-np.inf, np.inf, is_probability=False)


def _logistic(steps: int) -> Floats:
    """Returns probabilities whose logits are evenly spaced from -32 to 32."""
    # Rounded, so that an edge is the same number whichever maths library computed it.
    odds: Floats = np.array([float(f"{value:.6g}") for value in np.exp(np.linspace(-32, 32, steps + 1))])
    return odds / (1 + odds)


SCORE_EDGES = np.unique(np.concatenate([np.arange(2001) / 2000, _logistic(2048)]))
"""The score bins' lower edges. Multiples of 1/2000 make round thresholds exact, and logit steps cover the tails."""
COARSE_SCORE_EDGES = np.concatenate([[0], _logistic(256)])
"""Fewer bins, for statistics that are kept once per class."""
NO_SCORE = 4095
"""The bin of a prediction that has a class but no score."""
_STEPS = 2**16
"""A power of two, so that multiplying a score by it is exact."""
_MIN_LOOKED_UP = 1000

_MANTISSAS = [*range(100, 200), *range(200, 500, 2), *range(500, 1000, 5)]
MAGNITUDE_EDGES = np.array([0, *(float(f"{m}e{power}") for power in range(-42, 38) for m in _MANTISSAS)])
"""The upper edges of the magnitude bins: round decimal numbers at most 1% apart. Bin 0 holds only zero."""
_ZERO = 2**15
"""The signed bin of zero."""


def score_bin(scores: Array, edges: Floats = SCORE_EDGES) -> Ints:
    if edges is not SCORE_EDGES or np.size(scores) < _MIN_LOOKED_UP:
        return np.searchsorted(edges, scores, side="right") - 1
    # A table is five times quicker than a search. Only NaN, and the few scores close to an edge, are left to search.
    is_inside = (scores >= 0) & (scores < 1)
    bins = _bins_of_steps()[np.where(is_inside, scores * _STEPS, _STEPS).astype(np.intp)].astype(np.int64)
    unknown = np.nonzero(bins < 0)
    bins[unknown] = np.searchsorted(edges, scores[unknown], side="right") - 1
    return bins


@cache
def _bins_of_steps() -> Array:
    """Returns the bin of each equal step from 0 to 1, or -1 if the step has several. One more -1 follows."""
    ends = np.arange(_STEPS + 1) / _STEPS
    first, last = SCORE_EDGES.searchsorted(ends[:-1], side="right"), SCORE_EDGES.searchsorted(ends[1:])
    return np.append(np.where(first == last, first - 1, -1), -1).astype(np.int16)


def magnitude_bin(sizes: Array | float) -> Ints:
    return np.searchsorted(MAGNITUDE_EDGES, np.asarray(sizes))


def signed_bin(values: Array) -> Ints:
    """Returns a 16-bit bin that rises with the value: the magnitude bin, mirrored for negative values."""
    bins: Ints = _ZERO + np.sign(values).astype(np.int64) * magnitude_bin(np.abs(values))
    return bins


def unsigned(bins: Ints) -> Ints:
    """Returns the magnitude bin of each signed bin."""
    return np.abs(bins - _ZERO)


def outer_edge(bins: Ints) -> Floats:
    """Returns the edge of each signed bin that is farther from zero."""
    edges: Floats = np.sign(bins - _ZERO) * MAGNITUDE_EDGES[unsigned(bins)]
    return edges


def relative_error(error: Floats, label: Floats) -> Floats:
    """Returns |error / label| for labels other than zero. It is capped, so that a tiny label cannot overflow a sum."""
    relative: Floats = np.abs(error) / np.maximum(np.abs(label), np.abs(error) / MAX_MAGNITUDE)
    return relative
