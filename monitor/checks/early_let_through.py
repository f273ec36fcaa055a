"""Judges the rate of positives among the young predictions that a model did not flag.

For a model that blocks what it flags, that rate may be all that can be known. More such labels may mean a worse model
or faster labels, and only their ages tell the two apart: faster labels add most to the youngest bands, and a worse
model adds the same share to every band. So the level is tested at whatever speed fits the bands best.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import kl_div

from monitor.aggregates.tally import Tally
from monitor.baseline.equal_age import AgeReference, Cohorts
from monitor.baseline.model import MIN_CASES
from monitor.checks.drop_rules import LOSS_TOLERANCE
from monitor.core.arrays import Floats, Ints, divide
from monitor.windows.label_ages import IS_FLAGGED

SPEEDS = np.geomspace(1 / 2, 2, 57)
USUAL_SPEED = len(SPEEDS) // 2
MIN_BANDS = 4
"""A level and a speed fit any two bands, so it takes more to tell them apart."""
PROBED_FALL = 0.3
"""The level's standard error is read from how much worse a level fits that is this much lower, on the log scale."""
_CURVE_POINTS = 200


@dataclass(frozen=True)
class Rise:
    """How far the positives per unflagged prediction lie above the reference's."""

    now: float
    positives: int
    size: float  # the logarithm of the ratio
    error: float
    z: float
    z_past_tolerance: float


def judge_let_through(
    reference: AgeReference, cohorts: Cohorts, positives: Tally, dispersion: float, tolerance_factor: float
) -> Rise | None:
    """Returns None if there are too few labels. `cohorts` and `positives`, by band, are of unflagged cases."""
    reference = replace(
        reference, predictions=reference.predictions * ~IS_FLAGGED, labels=reference.labels * ~IS_FLAGGED
    )
    # Faster labels would move a band to older ages, which need a reference too.
    edges = (
        reference.edges
        if reference.is_complete
        else reference.edges[reference.edges * SPEEDS[-1] <= reference.edges[-1]]
    )
    edges = edges[: edges.searchsorted(cohorts.ages.max()) + 1]
    positives, usual = (
        positives[: len(edges) - 1],
        reference.labels[: len(edges) - 1, 1].map(lambda each: each.sum(axis=1)),
    )
    if len(edges) <= MIN_BANDS or min(positives.count.sum(), usual.count.sum()) < MIN_CASES:
        return None
    one_label = positives.squares.sum() / positives.weight.sum()
    expected = _expected_by_band(reference, cohorts, edges)
    # A band's count is worth less where the reference is small. Half a label keeps an empty band from deciding alone.
    scale = divide(expected[USUAL_SPEED], usual.weight)
    worth = 1 / (one_label + scale * divide(usual.squares, usual.weight))
    observed, expected = positives.weight * worth + 0.5, expected * worth

    def deviance(level: Floats) -> Floats:
        deviances: Floats = 2 * kl_div(observed, expected * level[:, None] + 0.5).sum(axis=1)
        return deviances

    levels = divide((observed - 0.5).sum(), expected.sum(axis=1))
    fits = deviance(levels)
    best, at_equal_age = int(fits.argmin()), levels[USUAL_SPEED]
    dispersion = max(dispersion, fits[best] / (len(observed) - 2))

    def z_above(limit: float) -> float:
        """Returns the evidence that the level is above `limit`, both at the usual speed and at any speed."""
        capped = deviance(np.minimum(levels, limit))
        return float(
            np.sqrt(max(min(capped.min() - fits[best], capped[USUAL_SPEED] - fits[USUAL_SPEED]), 0) / dispersion)
        )

    level = min(levels[best], at_equal_age)
    if not (level > 0 and (probed := z_above(level * np.exp(-PROBED_FALL)))):
        return None
    return Rise(
        float(positives.weight.sum() / cohorts.weights.sum()),
        round(positives.count.sum()),
        size=float(np.log(level)),
        error=PROBED_FALL / probed,
        z=z_above(1),
        z_past_tolerance=z_above(1 + LOSS_TOLERANCE * tolerance_factor),
    )


def _expected_by_band(reference: AgeReference, cohorts: Cohorts, edges: Ints) -> Floats:
    """Returns the positives that each band should have so far, at each of SPEEDS."""
    ages = np.append(0, np.geomspace(edges[1] / 8, edges[-1] * SPEEDS[-1], _CURVE_POINTS))
    curve = reference.bands_passed(ages, label=1) @ reference.rates[:, 1]
    at_edges, reached = (np.interp(SPEEDS[:, None] * each, ages, curve) for each in (edges, cohorts.ages))
    so_far = cohorts.weights @ np.minimum(reached[:, :, None], at_edges[:, None, :])
    return np.diff(so_far, axis=1)
