"""Business values: a mean per prediction."""

from dataclasses import replace

import numpy as np

from monitor.aggregates.bins import signed_bin
from monitor.aggregates.cells import Stat
from monitor.aggregates.deltas import DeltaBuilder
from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Floats
from monitor.stats import intervals
from monitor.stats.intervals import Estimate, mean_of
from monitor.tasks import losses


def tally(where: DeltaBuilder, code: int, value: Floats) -> None:
    # Only the fit of the tail reads the bins, so they are 32 times as wide as an error's.
    where.add(Stat.VALUE, code << 16 | (signed_bin(value) + 16) >> 5, value, value**2)
    losses.tally(where, losses.of_value(code), value)


def mean(rows: GroupedHistogram, code: int) -> Estimate:
    """Values that are never negative, such as revenue, tend to have a long upper tail, and get a skewed interval."""
    mine = rows.where(rows.cell >> 16 == code)
    moments = mean_of(mine, mine.sums[1], mine.sums[2])
    skewed, signed = intervals.positive_mean(moments, mine, mine.sums[1]), mine.total(mine.sums[1] < 0) > 0
    if not signed.any():
        return skewed
    either = intervals.signed_mean(moments, mine)
    return replace(
        either, low=np.where(signed, either.low, skewed.low), high=np.where(signed, either.high, skewed.high)
    )
