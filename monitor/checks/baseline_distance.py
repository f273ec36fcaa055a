"""Measures how far the distributions in one window are from the frozen baseline, however slowly they got there.

The report shows these distances. They raise an alert only for the features that `checks.features` names. Arrays have an
entry for each field (a feature, the output or the label), or for each bin of each field.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from monitor.baseline.counts import unseen_share
from monitor.baseline.distributions import BinLayout, ExpectedShares
from monitor.baseline.model import MIN_CASES
from monitor.baseline.past import CONSTANT_SHARE
from monitor.checks.embeddings import describe_any_shift
from monitor.checks.readings import Reading
from monitor.config.sections import Checks
from monitor.core.arrays import Bools, Floats, ratio
from monitor.core.times import DAY
from monitor.join.features import MISSING_BIN, OTHER_BIN, Feature
from monitor.stats import distances
from monitor.windows.view import Window

TOLERATED_SDS = 4
"""A field may move by this many of its between-window SDs."""
TOLERATED_DISTANCE = 0.1
"""The drift that is always tolerated: about a shift of 0.1 standard deviations."""
TOLERATED_UNTIL_SD_KNOWN = 0.3
"""The drift that a growing baseline tolerates, until its between-window SD is known."""
TOLERATED_IN_UNSEEN_SEASON = 0.75
"""The drift that a growing baseline tolerates at a time that it has not seen, such as its first weekend."""
FALSE_DRIFT_CHANCE = 0.1 / 43_200
"""The chance of a false drift alert at one check, over all fields and windows.

A month has 43,200 minutes, so a check every minute gives 0.1 false alerts a month.
"""
DRIFT_RECOVERY_SHARE = 0.8
"""A distance is back to normal once it is under this share of its limit."""
MAX_DETECTABLE_RATIO = 1.5
"""A window can end an alert only if it has enough data to detect this many times the drift that fired."""
_DEFAULT_CHECKS = Checks()


@dataclass(frozen=True)
class DriftResult:
    """The distributions of one version in one window, against their baseline."""

    window: Window
    version: int
    fields: Sequence[Feature]
    layout: BinLayout
    observed: Floats  # each bin's share
    expected: Floats
    unpooled: tuple[Floats, Floats]  # the counts of the window and of the whole baseline, before any pooling
    cases: Floats
    distance: Floats  # NaN where a field cannot be compared
    limit: Floats  # the distance beyond which a field has drifted; NaN where it cannot be judged
    chance_limit: Floats  # what the limit would be if no true drift were tolerated
    noise: Floats  # the distance that sampling alone gives

    def shares(self, field: int) -> tuple[Floats, Floats]:
        """Returns the observed and the expected share of each of a field's bins."""
        return self.observed[self.layout.bins(field)], self.expected[self.layout.bins(field)]

    def unseen_rate(self, field: int) -> float:
        """Returns the share of a field's cases whose values the baseline never had. A missing value is never unseen."""
        now, whole = (counts[self.layout.bins(field)][OTHER_BIN:] for counts in self.unpooled)
        if not (now.any() and self.fields[field].overflows):
            return float(self.shares(field)[0][OTHER_BIN:][whole == 0].sum())
        unseen, _ = unseen_share(now, whole)
        return float(unseen * (1 - self.shares(field)[0][MISSING_BIN]))

    def reading(self, field: int) -> Reading:
        """Returns what the window shows about a field that it can judge. Such drift never becomes normal by itself."""
        window = field, self.window.start, self.window.end, float(self.cases[field])
        if not self.still_breached[field]:
            detectable = float(self.beyond_noise(self.chance_limit)[field]) / MAX_DETECTABLE_RATIO
            return Reading(*window, detectable=detectable)
        distance, limit = float(self.distance[field]), float(self.limit[field])
        detail = f"The distance from the baseline is {distance:.3g} and its limit {limit:.3g}."
        feature, (observed, expected) = self.fields[field], self.shares(field)
        bins = np.arange(MISSING_BIN, len(observed))
        symptom = describe_any_shift(feature, bins, observed[MISSING_BIN:], expected[MISSING_BIN:], detail)
        size = float(self.beyond_noise(self.distance)[field])
        return Reading(*window, replace(symptom, is_folded=True), distance > limit, size, may_persist=False)

    def beyond_noise(self, distance: Floats) -> Floats:
        """Returns what is left of a distance without the part that sampling explains."""
        return np.sqrt(np.maximum(distance**2 - self.noise**2, 0))

    @cached_property
    def still_breached(self) -> Bools:
        """Marks the fields that are past their limit or close to it, which keeps a firing alert going."""
        return self.beyond_noise(self.distance) > DRIFT_RECOVERY_SHARE * self.beyond_noise(self.limit)

    @cached_property
    def is_near(self) -> bool:
        return bool(self.still_breached.any())


def compare_distributions(
    window: Window, fields: Sequence[Feature], expected: ExpectedShares, checks: Checks, window_count: int
) -> DriftResult:
    """Measures each field's distance from its baseline, and its limit. The model has `window_count` windows."""
    layout = expected.layout
    chance = false_drift_chance(checks, len(layout.widths) * window_count)
    p, n, q, m = expected.observed_shares, expected.observed_cases, expected.shares, expected.cases
    size = np.where(np.minimum(n, m) > 0, ratio(n * m, n + m), np.nan) / expected.overdispersion
    distance = np.sqrt(layout.total(distances.root_gaps(p, q, layout.per_bin(np.minimum(n, m)))))
    distance[np.isnan(size)] = np.nan
    freedom = np.maximum(layout.total((p + q > 0) * 1.0) - 1, 1)
    with_and_without_tolerance = _tolerated_distance(expected) * np.array([[checks.tolerance_factor], [0]])
    limit, chance_limit = distances.limit(chance, freedom, size, with_and_without_tolerance)
    limit[np.minimum(n, m) < MIN_CASES * expected.overdispersion] = np.nan
    noise = np.sqrt(freedom / size)
    return DriftResult(
        window, expected.version, fields, layout, p, q, expected.unpooled, n, distance, limit, chance_limit, noise
    )


def false_drift_chance(checks: Checks, tests: int) -> float:
    """Returns the chance with which sampling alone may pass the limit, in each of that many tests."""
    return float(FALSE_DRIFT_CHANCE / tests * ndtr(-checks.z_threshold) / ndtr(-_DEFAULT_CHECKS.z_threshold))


def _tolerated_distance(expected: ExpectedShares) -> Floats:
    """Returns the true distance that each field may have moved. It is NaN where a field cannot be judged yet."""
    sd_is_unknown = np.isnan(expected.between_window_sd)
    tolerated: Floats = np.fmax(TOLERATED_DISTANCE, TOLERATED_SDS * expected.between_window_sd)
    if not expected.is_growing:
        return tolerated
    is_unsure = expected.is_unseen_season | sd_is_unknown
    while_unsure = TOLERATED_IN_UNSEEN_SEASON if expected.is_unseen_season else TOLERATED_UNTIL_SD_KNOWN
    tolerated = np.fmax(tolerated, np.where(is_unsure, while_unsure, 0))
    # A young baseline has seen few days. A field that varies by the hour may turn out to vary as much by day.
    tolerated = np.fmax(tolerated, TOLERATED_SDS * expected.any_time_sd)
    # Do not judge a field that has been constant so far, since it may be something like the day of the week. In a
    # window of a day or more, any field may be like that, so none is judged until its SD is known.
    is_constant = np.maximum.reduceat(expected.shares, expected.layout.offsets) >= CONSTANT_SHARE
    tolerated[(is_unsure & is_constant) | (sd_is_unknown & (expected.grid.length >= DAY))] = np.nan
    return tolerated
