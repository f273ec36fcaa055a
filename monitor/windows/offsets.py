"""Notices predictions whose `ts` is steadily ahead of the time at which they are received, or behind it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from monitor.arrays import Ints
from monitor.config.timing import Timing
from monitor.times import MINUTE, SECOND, about

SAMPLE_SIZE = 100
MIN_SHARE = 0.2
MIN_COUNT = 20
MAX_TOLERATED = 15 * MINUTE
MAX_SCATTER = 10 * MINUTE
"""History that is being sent is behind too, but by amounts that differ more than this."""


@dataclass
class Offsets:
    latest: list[int] = field(default_factory=list)  # `ts` minus the time of receipt, of a sample of predictions

    def note(self, offsets: Ints) -> None:
        sample = offsets[:: max(len(offsets) // SAMPLE_SIZE, 1)] // SECOND * SECOND
        self.latest = [*self.latest, *sample.tolist()][-SAMPLE_SIZE:]


def offset_notes(offsets: Ints, timing: Timing) -> Iterator[str]:
    tolerated = min(max(timing.shortest // 2, MINUTE), MAX_TOLERATED)
    for sign, side, effect in ((1, "ahead of", "get them that much later"), (-1, "behind", "lack their newest part")):
        off = offsets[sign * offsets > tolerated] * sign
        if len(off) < max(MIN_COUNT, MIN_SHARE * len(offsets)):
            continue
        low, middle, high = np.percentile(off, (25, 50, 75)).tolist()
        if high - low <= min(max(middle / 5, MINUTE), MAX_SCATTER):
            yield (
                f"{len(off) / len(offsets):.0%} of the latest predictions have a `ts` that is a steady "
                f"{about(round(middle))} {side} their arrival, so windows and checks {effect}. Unless they are "
                "history, look at the producer's clock and at `time.zone`."
            )
