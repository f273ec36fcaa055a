"""When a model's weekend begins, by its traffic: users' Saturday is seldom that of UTC."""

import numpy as np

from monitor.arrays import Floats, Ints, totals
from monitor.times import DAY, HOUR, is_weekend

ZONES = range(-12 * HOUR, 37 * HOUR, HOUR)
"""As far as a weekend of Friday and Saturday in the east."""
CLEARLY_LESS = 0.7


def weekend_zone(hours: Ints, counts: Floats) -> int:
    """The offset under which like hours have the most alike traffic; 0 unless it is clearly better than UTC."""

    def scatter(zone: int) -> float:
        classes = 2 * (hours % DAY // HOUR) + is_weekend(hours + zone)
        means = totals(classes, np.sqrt(counts), 48) / np.maximum(np.bincount(classes, minlength=48), 1)
        return float(((np.sqrt(counts) - means[classes]) ** 2).sum())

    best = min(ZONES, key=scatter)
    return best if len(hours) >= 7 * 24 and scatter(best) < CLEARLY_LESS * scatter(0) else 0
