"""Counts a binary model's labels by their *age*: how long after its prediction each label became known.

EarlyDrop and nowcasts compare young predictions with earlier ones at the same age. Ages fall into *bands*, which scale
with `labels.wait`. Labels in the first band are not stored here, since they are the rest of the labels in SCORE. A
model whose labels come promptly writes no such cell. The bands and the score bins are part of the stored format.
"""

from functools import cache

import numpy as np
from scipy.special import expit

from monitor.aggregates.bins import NO_SCORE, SCORE_EDGES, Scale, score_bin
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.statistics import Stat
from monitor.core.arrays import Ints
from monitor.core.times import DAY
from monitor.stats.linearization import Cases

LABEL_AGE = Stat.LABEL_AGE
"""The labels that came after the first band, in all traffic."""
UNKNOWN_AGE = -1
"""The age of a label that was sent as history, with no time of its own."""
UNKNOWN_BAND = 31

_UNITS_PER_WAIT = 60
_BAND_STARTS = np.array([0, 1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 62, 88, 125, 180, 250, 360, 500, 720, 1000])
"""In units of a 60th of `wait`, or of a day if that is shorter."""

_TAIL = np.array([3.5, 4, 4.5, 5, 5.5, 6, 7, 8, 10])
_EDGES = np.concatenate([[0], expit(-_TAIL[::-1]), np.arange(1, 20) / 20, expit(_TAIL)])
"""The score bins' lower edges: twentieths, and steps of the logit in the tails."""
UNSCORED = len(_EDGES)
"""The bin of a prediction that has a class but no score."""
COARSE_BIN = np.full(NO_SCORE + 1, UNSCORED)
"""For each bin of SCORE and OUTPUT, the bin of LABEL_AGE that holds it."""
COARSE_BIN[: len(SCORE_EDGES)] = score_bin(SCORE_EDGES, _EDGES)
FIRST_FINE_BIN = np.append(COARSE_BIN[: len(SCORE_EDGES)].searchsorted(np.arange(UNSCORED)), NO_SCORE)
"""For each bin of LABEL_AGE, the lowest bin of SCORE that it holds."""


@cache
def band_edges(wait: int) -> Ints:
    """Returns the age at which each band starts, and then `wait`. The last band also holds any greater age.

    With a `wait` of 60 days, the edges are 0, 1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45 and 60 days.
    """
    starts = _BAND_STARTS * min(max(wait // _UNITS_PER_WAIT, 1), DAY)
    return np.append(starts[starts < wait], wait)


def age_bands(ages: Ints, wait: int) -> Ints:
    return np.where(ages == UNKNOWN_AGE, UNKNOWN_BAND, band_edges(wait)[1:-1].searchsorted(ages, side="right"))


def add_label_ages(builder: DeltaBuilder, cases: Cases, bands: Ints, scale: Scale) -> None:
    """Counts labelled predictions, none of which is in the first band."""
    score = scale.to_unit(cases.output[:, 0])
    bins = np.where(np.isnan(score), UNSCORED, COARSE_BIN[score_bin(score)])
    label = cases.label.astype(np.int64)
    builder.add(LABEL_AGE, by_segment=False, band=bands, label=label, bin=bins, served=cases.served)
