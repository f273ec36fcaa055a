"""How long outcomes take to arrive, by *stream*: a class of label, or a business value."""

import numpy as np

from monitor.aggregates.cells import Stat
from monitor.aggregates.deltas import DeltaBuilder
from monitor.core.arrays import Array, Bools, Ints

BIN_BITS = 12
UNTIMED = (1 << BIN_BITS) - 1
"""The bin of an outcome whose prediction was sent as history, so that its delay says nothing."""
FIRST_VALUE_STREAM = 1024
DELIVERY_STREAM = 4095
"""Not from prediction to outcome, but from the outcome's own time to its arrival."""

_EDGES = np.concatenate([[0], np.rint(1000 * 1.05 ** np.arange(600))]).astype(np.int64)
"""Upper edges, 5% apart, from a millisecond to over a century."""


def tally(where: DeltaBuilder, stream: Array | int, delay: Ints, timed: Bools) -> None:
    bins = np.where(timed, np.searchsorted(_EDGES[:-1], delay), UNTIMED)
    where.add(Stat.DELAY, stream << BIN_BITS | bins, by_segment=False)


def longest_in(delay_bin: int) -> int:
    return int(_EDGES[delay_bin])
