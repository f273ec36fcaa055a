"""Tests what decides which predictions get a label: nothing, the true class, the score, or the model's own blocking.

The tests read one classifier's counts by *band*: a class served and a range of the score half a logit wide. A *hit* is
a positive label for a binary model, and a right prediction for a multiclass model.

The true class has to be ruled out before labels are weighted by score. If 90% of positives and 30% of negatives get a
label, high scores are labelled more often too. Recall is right as it stands, and weights by score would spoil it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import chdtrc, expit, logit, rel_entr

from monitor.core.arrays import Floats, Ints, divide, group_sum
from monitor.stats.confusion import Confusion

Dependence = Literal["nothing", "class", "score"]

MIN_DISTANCE = 0.02
"""Labels depend on something only if this share of them would have to move to another band to undo it."""
COLLAPSE_RATIO = 1 / 4
"""A positive rate has collapsed at an edge if the rate above the edge is under this share of the rate just below."""
RISE_RATIO = 1.5
"""The rate just below the edge must be this many times the rate of all lower scores, as it is for any useful model."""
MIN_POSITIVES = 10
"""The rate just below an edge is taken from as many bands as it takes to hold this many positives."""
_SCORE_RANGES = 5
_SEARCH_POINTS, _SEARCH_ZOOMS, _CLASS_ITERATIONS = 33, 4, 200


@dataclass(frozen=True)
class Bands:
    """Counts of rows, with an entry for each occupied band, in order of the class served and then of the score."""

    served: Ints
    first_bin: Ints  # the lowest occupied bin of the band
    probability: Floats  # the mean score or confidence
    predictions: Floats  # those that can get a label
    hits: Floats
    misses: Floats

    @property
    def labelled(self) -> Floats:
        return self.hits + self.misses


def dependence(bands: Bands, max_p: float, confusion: Confusion | None = None) -> Dependence:
    """Returns the simplest cause that explains the bands' labelled shares. A cause is rejected at a p under `max_p`.

    For a multiclass model, `confusion` is the matrix of the same rows.
    """
    labelled, predictions = bands.labelled.sum(), bands.predictions.sum()
    if not 0 < labelled < predictions or not _is_rejected(bands, np.array(labelled / predictions), max_p):
        return "nothing"
    if all(_is_rejected(bands, shares, max_p) for shares in _fits_by_class(bands, confusion)):
        return "score"
    return "class"


def _is_rejected(bands: Bands, shares: Floats, max_p: float) -> bool:
    """Says whether the bands' labelled shares differ from `shares`, both beyond chance and by enough to matter.

    The distance is also measured with each band weighted by its score, since a few high scores may hold most positives.
    """
    expected, score = np.clip(shares, 1e-12, 1 - 1e-12) * bands.predictions, bands.probability
    gaps = np.abs(bands.labelled - expected)
    distance = max(gaps.sum() / bands.labelled.sum(), (gaps @ score) / max(float(bands.labelled @ score), 1e-9)) / 2
    if distance < MIN_DISTANCE:
        return False
    # A test of many thin bands has little power, so they are also pooled by class, and into a few ranges of the score.
    order = np.argsort(score)
    size = (bands.labelled + expected)[order]
    ranges = np.empty(len(order), np.int64)
    ranges[order] = _SCORE_RANGES * (size.cumsum() - size / 2) // size.sum()
    poolings = np.arange(len(order)), bands.served, ranges
    return min(_p_value(bands, expected, pool) for pool in poolings) * len(poolings) < max_p


def _p_value(bands: Bands, expected: Floats, pool: Ints) -> float:
    """Tests the labels of each pool of bands against their expected number, with the G test."""
    predictions, labelled, expected = (
        group_sum(pool, each, 0) for each in (bands.predictions, bands.labelled, expected)
    )
    deviance = 2 * (rel_entr(labelled, expected) + rel_entr(predictions - labelled, predictions - expected)).sum()
    return float(chdtrc(max(np.count_nonzero(predictions) - 1, 1), max(deviance, 0)))


def _fits_by_class(bands: Bands, confusion: Confusion | None) -> Iterator[Floats]:
    """Yields the bands' labelled shares under each way of depending on the truth alone.

    Hits and misses may each have a chance of a label. In a multiclass model, each true class may have its own instead.
    """
    yield _shares_given(bands, *_fit_hits_and_misses(bands))[0]
    if confusion:
        yield _shares_given(bands, *_fit_true_classes(bands, confusion))[0]


def _shares_given(bands: Bands, of_hit: Floats, of_miss: Floats) -> tuple[Floats, Floats]:
    """Returns each band's likeliest labelled share and its log-likelihood, given the two chances of a label.

    The band's true share of hits is unknown. Setting the likelihood's derivative to 0 gives a quadratic equation in it.
    """
    hits, misses, unlabelled = bands.hits, bands.misses, bands.predictions - bands.labelled
    of_hit, of_miss = np.clip(of_hit, 1e-9, 1 - 1e-9), np.clip(of_miss, 1e-9, 1 - 1e-9)
    lead, lost = of_hit - of_miss, 1 - of_miss
    a, b, c = lead * bands.predictions, (hits + misses) * lost + (hits + unlabelled) * lead, hits * lost
    root = np.sqrt(np.maximum(b**2 - 4 * a * c, 0))
    true_share = np.clip(np.where(b > 0, divide(2 * c, b + root), divide(b - root, 2 * a)), 1e-12, 1 - 1e-12)
    as_hit, as_miss = true_share * of_hit, (1 - true_share) * of_miss
    likelihood = hits * np.log(as_hit) + misses * np.log(as_miss) + unlabelled * np.log1p(-as_hit - as_miss)
    return as_hit + as_miss, likelihood


def _fit_hits_and_misses(bands: Bands) -> tuple[Floats, Floats]:
    """Returns the likeliest chances that a hit and a miss get a label.

    Both follow from the share of the unlabelled predictions that are hits, so only that one number is searched for.
    """
    hits, misses = bands.hits.sum(), bands.misses.sum()
    unlabelled, low, high = bands.predictions.sum() - hits - misses, logit(1e-7), logit(1 - 1e-7)
    for _ in range(_SEARCH_ZOOMS):
        points = np.linspace(low, high, _SEARCH_POINTS)
        share = expit(points)[:, None]
        of_hit, of_miss = hits / (hits + share * unlabelled), misses / (misses + (1 - share) * unlabelled)
        best = int(_shares_given(bands, of_hit, of_miss)[1].sum(axis=1).argmax())
        low, high = points[max(best - 1, 0)], points[min(best + 1, _SEARCH_POINTS - 1)]
    return of_hit[best], of_miss[best]


def _fit_true_classes(bands: Bands, confusion: Confusion) -> tuple[Floats, Floats]:
    """Returns each band's chances that a hit and a miss get a label, if those depend only on the true class.

    Each true class gets a weight of at least 1, such that the weighted labels add up to the predictions of each class.
    """
    label, served, count, classes = confusion.label, confusion.served, confusion.histogram.count, confusion.classes
    predictions, labels = group_sum(bands.served, bands.predictions, classes), group_sum(label, count, classes)
    weights = np.full(classes, predictions.sum() / labels.sum())
    for _ in range(_CLASS_ITERATIONS):
        shortfall = divide(predictions, group_sum(served, count * weights[label], classes))
        step = np.where(labels > 0, divide(group_sum(label, count * shortfall[served], classes), labels), 1)
        weights = np.maximum(weights * step, 1)
    wrong = count * (label != served)
    of_miss = divide(group_sum(served, wrong, classes), group_sum(served, wrong * weights[label], classes))
    of_hit = np.where(labels > 0, 1 / weights, 0)
    return of_hit[bands.served], np.where(of_miss > 0, of_miss, of_hit)[bands.served]


class Fall(NamedTuple):
    """How a binary model's positive rate changes at the lower edge of one band."""

    band: int  # the band's index
    ratio: float  # the rate at and above the edge, over the rate just below it
    z: float  # the standard errors by which the rate falls
    rose: bool  # whether the rate had risen up to the edge


def fall_at(bands: Bands, band: int) -> Fall:
    """Compares the positive rate of a band and all higher ones with the rate just below. `band` is at least 1."""
    below = np.cumsum([bands.hits[band - 1 :: -1], bands.predictions[band - 1 :: -1]], axis=1)
    near_hits, near = below[:, min(int(below[0].searchsorted(MIN_POSITIVES)), band - 1)]
    hits, above = bands.hits[band:].sum(), bands.predictions[band:].sum()
    if not (near_hits and above):
        return Fall(band, np.inf, 0, False)
    expected = (hits + near_hits) * np.array([above, near]) / (above + near)
    z = np.sign(expected[0] - hits) * np.sqrt(max(2 * rel_entr([hits, near_hits], expected).sum(), 0))
    rose = near_hits / near > RISE_RATIO * below[0, -1] / below[1, -1]
    if band == 1 and bands.served[0] != bands.served[1]:
        # Predictions without scores can show no rise. A model whose classes are swapped has the same fall, but it lets
        # through mostly positives, or else flags most cases and still gets some of their labels.
        rose = near_hits < near / 2 and (near > above or not hits)
    return Fall(band, (hits + 0.5) / above / (near_hits / near), float(z), bool(rose))


def deepest_collapse(bands: Bands, min_z: float) -> Fall | None:
    """Searches every band's edge for a positive rate that rises and then collapses, by at least `min_z`."""
    falls = (fall_at(bands, band) for band in range(1, len(bands.hits)))
    collapses = [fall for fall in falls if fall.rose and fall.ratio < COLLAPSE_RATIO and fall.z >= min_z]
    return min(collapses, key=lambda fall: fall.ratio, default=None)
