"""Judges a forecast's coverage and the width of its intervals together.

Either one alone says little. Real coverage swings with the weather, so its ups and downs would excuse much. And a good
forecaster widens its intervals when the world gets harder to predict. If both move the same way, and the coverage away
from its nominal level, then it is the intervals that are wrong.
"""

import numpy as np

from monitor.checks.comparison import PAST_TOLERANCE_Z, MetricComparison
from monitor.core.arrays import Bools, ratio


def with_trade_offs(comparison: MetricComparison, fires: Bools) -> Bools:
    """Revises the drops that fire, for each width whose coverage is watched too.

    - A wider interval fires only if its coverage has clearly risen, to above the nominal level.
    - A coverage of all traffic that has clearly fallen fires whatever its ups and downs are, if the interval has
      narrowed by more than it could have widened without firing.
    """
    coverages = {metric.name: at for at, metric in enumerate(comparison.metrics) if metric.nominal is not None}
    for width, metric in enumerate(comparison.metrics):
        if metric.traded_for not in coverages:
            continue
        coverage, fires = coverages[metric.traded_for], fires.copy()
        drop, expected = comparison.drop, comparison.expected
        up_to_nominal = np.zeros(drop.shape)
        up_to_nominal[coverage] = np.minimum(expected[coverage] - comparison.metrics[coverage].nominal, 0)
        fires[width] &= comparison.z_score(drop, up_to_nominal)[coverage] < -PAST_TOLERANCE_Z

        # If a rise to 1.25 times the usual width is tolerated, so is a fall to 0.8 times.
        mirrored = np.zeros(drop.shape)
        mirrored[width] = ratio(expected**2, expected + comparison.tolerance)[width] - expected[width]
        has_narrowed = (comparison.z_score(drop, mirrored) < -PAST_TOLERANCE_Z) & (
            comparison.drop_z < -comparison.chance_z
        )
        has_fallen = comparison.z_score(drop, comparison.least_tolerance) > PAST_TOLERANCE_Z
        fires[coverage] |= has_narrowed[width] & has_fallen[coverage] & (comparison.observed.segments == 0)
    return fires
