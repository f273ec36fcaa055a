"""Reduces vectors to a few numbers each, by projecting them on the principal directions of a sample.

This is how process control watches many sensors at once. A vector is first divided by its norm. Its *components* are:

- `norm`: its Euclidean norm, as a multiple of the sample's median.
- `residual`: how far it lies from the space that the directions span, which is the root of the Q statistic. Familiar
  topics differ in that too, so the part that its position in the space predicts, by a linear regression, is taken off.
- `spread`: how far it lies from the sample's mean within that space, which is the root of Hotelling's T².
- `direction 1` and so on: where it lies along each of the first directions.

All but the norm are normal scores: in the sample, they have about a standard normal distribution.

The directions suit the vectors that they were fitted to better than they suit new ones. With 64 directions fitted to
1,000 vectors of 4,096 independent numbers, every new vector has a larger residual than any of those 1,000. So half of a
sample is *held out* of the fit. Only that half sets the scores, and only that half may stand for the baseline.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from monitor.core.arrays import Array, Bools, Floats

NORM, RESIDUAL, SPREAD = "norm", "residual", "spread"
WATCHED_DIRECTIONS = 6
COMPONENTS = NORM, RESIDUAL, SPREAD, *(f"direction {at + 1}" for at in range(WATCHED_DIRECTIONS))
MAX_DIRECTIONS = 64
VECTORS_PER_DIRECTION = 8
"""A small sample gets fewer directions, since it cannot show more."""
SCORE_EDGES = np.array([-2.4, -1.8, -1.25, -0.75, -0.25, 0.25, 0.75, 1.25, 1.8, 2.4])
"""The scores that are matched with the held-out vectors' quantiles. 0.8% of those vectors lie beyond each end."""
NORM_STEP = 0.01
"""A norm is rounded to 1%, so that normalized vectors have one norm at any precision."""
DECIMALS, MIN_WIDTH = 4, 0.01
"""A unit vector's figures are rounded, and none is scaled as if it varied by less, so no rounding error shows."""
_POWER_ITERATIONS, _OVERSAMPLING = 4, 16
_STORED = np.dtype("<f4")


@dataclass(frozen=True)
class Projection:
    """The directions of one encoder's vectors, and the scales of their components. This is stored."""

    length: int  # how many numbers a vector has
    basis: bytes  # the mean of the unit vectors and then each direction, as 32-bit floats
    deviations: list[float]  # the standard deviation along each direction
    slopes: list[float]  # how the residual changes along each direction
    norm: float  # the median norm
    quantiles: list[list[float]]  # for each component but the norm, its value at each of SCORE_EDGES
    versions: tuple[int, ...] = ()  # the hashes of the versions that are known to use this encoder

    @classmethod
    def fit(cls, vectors: Array, held_out: Bools) -> "Projection":
        """Fits the directions to the vectors that are not held out, and the scales to the rest. None may be zero."""
        units, norms = _normalized(vectors)
        mean = units[~held_out].mean(axis=0)
        centred, length = units[~held_out] - mean, vectors.shape[1]
        count = min(MAX_DIRECTIONS, max(length // 2, WATCHED_DIRECTIONS), len(centred) // VECTORS_PER_DIRECTION)
        directions = _principal_directions(centred.astype(_STORED), max(count, 1))
        deviations = np.maximum(((units[held_out] - mean) @ directions.T).std(axis=0), MIN_WIDTH / 10)
        basis = np.vstack([mean, directions]).astype(_STORED).tobytes()
        along = centred @ directions.T
        residuals = _residuals(centred, along.T)
        slopes = np.linalg.lstsq(along, residuals - residuals.mean(), rcond=MIN_WIDTH)[0]
        unscaled = cls(length, basis, deviations.tolist(), slopes.tolist(), float(np.median(norms)), [])
        quantiles = np.quantile(unscaled._figures(units[held_out]), ndtr(SCORE_EDGES), axis=1, method="nearest")
        return replace(unscaled, quantiles=quantiles.T.tolist())

    def components(self, vectors: Array) -> Floats:
        """Returns a row for each of COMPONENTS, with a column for each vector."""
        units, norms = _normalized(vectors)
        norms = np.exp(np.round(np.log(norms / self.norm) / NORM_STEP) * NORM_STEP)
        return np.array([norms, *map(_normal_scores, self._figures(units), self.quantiles)])

    def _figures(self, units: Floats) -> Floats:
        basis = np.frombuffer(self.basis, _STORED).reshape(-1, self.length).astype(np.float64)
        centred = units - basis[0]
        along = basis[1:] @ centred.T
        figures = np.zeros((len(COMPONENTS) - 1, len(units)))
        figures[0] = _residuals(centred, along) - np.array(self.slopes) @ along
        figures[1] = np.sqrt(((along / np.array(self.deviations)[:, None]) ** 2).mean(axis=0)) / 10
        figures[2 : 2 + len(along)] = along[:WATCHED_DIRECTIONS]
        return figures.round(DECIMALS)


def _residuals(centred: Floats, along: Floats) -> Floats:
    missed = np.einsum("ij,ij->i", centred, centred) - (along**2).sum(axis=0)
    residuals: Floats = np.sqrt(np.maximum(missed, (MIN_WIDTH / 2) ** 2))
    return residuals


def _normalized(vectors: Array) -> tuple[Floats, Floats]:
    units = vectors.astype(np.float64)
    norms = np.sqrt(np.einsum("ij,ij->i", units, units))
    units /= norms[:, None]
    return units, norms


def _principal_directions(centred: Array, count: int) -> Array:
    """Returns up to `count` orthonormal rows, by a randomized SVD (Halko, Martinsson and Tropp, 2011)."""
    shape = centred.shape[1], min(count + _OVERSAMPLING, *centred.shape)
    span = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(_POWER_ITERATIONS):
        span, _ = np.linalg.qr(centred.T @ (centred @ span))
    rotation = np.linalg.svd(centred @ span, full_matrices=False)[2]
    directions: Array = rotation[:count] @ span.T
    return directions


def _normal_scores(figures: Floats, quantiles: list[float]) -> Floats:
    """Interpolates between the quantiles, and goes on in a straight line beyond them. Ties share their mean score."""
    knots, tie = np.unique(quantiles, return_inverse=True)
    scores = np.bincount(tie, SCORE_EDGES) / np.bincount(tie)
    slope = np.ptp(SCORE_EDGES) / max(knots[-1] - knots[0], MIN_WIDTH)
    scored: Floats = np.interp(figures, knots, scores) + slope * (figures - figures.clip(knots[0], knots[-1]))
    return scored
