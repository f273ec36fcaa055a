"""Scores that are no probabilities, laid onto the bins from 0 to 1 in their order. Part of the stored format."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from monitor.arrays import Floats

_DIGITS = 12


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
