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
from monitor.core.arrays import Bools, Floats, Ints, divide
from monitor.windows.label_ages import IS_FLAGGED, AgeTable

SPEEDS = np.geomspace(1 / 2, 2, 57)
USUAL_SPEED = len(SPEEDS) // 2
MIN_BANDS = 4
"""A level and a speed fit any two bands, so more bands are needed to tell them apart."""
PROBED_FALL = 0.3
"""The level's standard error is read from how much worse a level fits that is this much lower, on the log scale."""
BATCH_DISPERSION, BATCH_Z, BATCH_DAYS = 2, 4, 7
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


@dataclass(frozen=True)
class Bands:
    """The unflagged predictions of a window that are compared, and their positive labels, by band."""

    edges: Ints
    cohorts: list[Cohorts]
    positives: Tally
    labels: int  # the positives of all days and bands
    rate: float  # their weight per unflagged prediction


def judge_let_through(reference: AgeReference, bands: Bands, dispersion: float, tolerance_factor: float) -> Rise | None:
    """Returns None if the window or the reference has too few labels."""
    reference = replace(
        reference, predictions=reference.predictions * ~IS_FLAGGED, labels=reference.labels * ~IS_FLAGGED
    )
    positives, usual = bands.positives, reference.labels[: len(bands.cohorts), 1].map(lambda each: each.sum(axis=1))
    if len(bands.cohorts) < MIN_BANDS or min(positives.count.sum(), usual.count.sum()) < MIN_CASES:
        return None
    if not (positives.weight.any() and (expected := _expected_by_band(reference, bands))[USUAL_SPEED].any()):
        return None
    one_label = positives.squares.sum() / positives.weight.sum()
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
        bands.rate,
        bands.labels,
        size=float(np.log(level)),
        error=PROBED_FALL / probed,
        z=z_above(1),
        z_past_tolerance=z_above(1 + LOSS_TOLERANCE * tolerance_factor),
    )


def choose_bands(table: AgeTable, days: Bools, reference: AgeReference, clock: int, in_batches: bool) -> Bands:
    """Chooses the days that count in each band.

    Where labels come in batches, a band's count depends on the weekday. It then takes only whole weeks of days that
    have passed through it.
    """
    edges, starts = reference.edges, table.starts[days]
    if not reference.is_complete:
        # Faster labels would move a band to older ages, which need a reference too.
        edges = edges[edges * SPEEDS[-1] <= edges[-1]]
    counts = starts + edges[:-1, None] < clock
    if in_batches:
        passed = (starts + table.day + edges[1:, None] <= clock).sum(axis=1)
        span = (starts[np.maximum(passed - 1, 0)] - starts[0]) // table.day + 1
        counts = starts < (starts[0] + span // BATCH_DAYS * BATCH_DAYS * table.day)[:, None]
    counts = counts[counts.any(axis=1)]
    traffic, ends = table.labellable[days] @ ~IS_FLAGGED, np.minimum(starts + table.day, clock)
    cohorts = [Cohorts.of_days(starts, ends, traffic * chosen, clock) for chosen in counts]
    positives = table.labels[: len(counts), :, 1].map(lambda each: (each[:, days] @ ~IS_FLAGGED * counts).sum(axis=1))
    so_far = table.labels_so_far[days, 1].map(lambda each: each.sum(axis=0) @ ~IS_FLAGGED)
    rate = float(divide(so_far.weight, traffic.sum()))
    return Bands(edges[: len(counts) + 1], cohorts, positives, round(float(so_far.count)), rate)


def come_in_batches(table: AgeTable, clock: int) -> bool:
    """Says whether the positive labels of neighbouring days fall into the bands far less alike than by chance."""
    counts, traffic = table.labels.count[:, :, 1].sum(axis=2), table.traffic
    pairs, share = counts[:, 1:] + counts[:, :-1], divide(traffic[1:], traffic[1:] + traffic[:-1])
    variance = pairs * share * (1 - share) * (table.starts[1:] + table.day + table.edges[1:, None] <= clock)
    squares = divide((counts[:, 1:] - pairs * share) ** 2, variance)
    # A band that is a whole number of weeks wide shows no batches, so each band is judged alone.
    total, compared = squares.sum(axis=1), np.count_nonzero(variance, axis=1)
    return bool((total > np.maximum(BATCH_DISPERSION * compared, compared + BATCH_Z * np.sqrt(2 * compared))).any())


def _expected_by_band(reference: AgeReference, bands: Bands) -> Floats:
    """Returns the positives that each band should have so far, at each of SPEEDS."""
    ages = np.append(0, np.geomspace(bands.edges[1] / 8, bands.edges[-1] * SPEEDS[-1], _CURVE_POINTS))
    curve = reference.bands_passed(ages, label=1) @ reference.rates[:, 1]
    at_edges, reached = (
        np.interp(SPEEDS[:, None] * each, ages, curve) for each in (bands.edges, bands.cohorts[0].ages)
    )
    low, high = at_edges[:, None, :-1], at_edges[:, None, 1:]
    weights = np.array([each.weights for each in bands.cohorts]).T
    expected: Floats = ((np.clip(reached[:, :, None], low, high) - low) * weights).sum(axis=1)
    return expected
