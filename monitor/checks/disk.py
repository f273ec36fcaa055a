"""The check behind LowDiskSpace: the state's volume has little space left, or is filling so fast that it soon will.

The daemon runs this check for itself, not for a model. All times are on the wall clock, and all sizes are in bytes.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import pairwise

from rich.filesize import decimal

from monitor.checks.findings import AlertKey, Breach, Finding, Firing, Recovered
from monitor.core.times import HOUR, MAX_TIME, MINUTE, SECOND, about
from monitor.store.database import DiskUsage

NEARLY_FULL, FILLING = AlertKey("LowDiskSpace", rule="room"), AlertKey("LowDiskSpace", rule="rate")
MIN_FREE_SHARE, MIN_FREE_BYTES = 0.1, 2 * 10**9
"""A volume is nearly full when its free space is under both: 1 GB of a 10 GB volume, or 2 GB of a 1 TB one."""
RECOVERY_SPACE_FACTOR = 1.25
"""NEARLY_FULL ends once the free space is this many times its minimum."""
HORIZONS = {3 * MINUTE: HOUR, 30 * MINUTE: 12 * HOUR}
"""Maps a span to a horizon. FILLING fires if, at the rate over the last span, the volume is full within the horizon.

So the rate of the last 3 minutes must not fill it within an hour, nor that of the last 30 minutes within 12 hours.
"""
PARTS_PER_SPAN = 3
"""A span's rate is that of its slowest part, so that one large file is not taken for a trend."""
RECOVERY_TIME_FACTOR = 2
"""FILLING ends once the time left is this many times each horizon."""
_REMEDY = "When it is full, the daemon takes no events and cannot notify. Enlarge the volume, or free some of it."


class DiskWatch:
    """Keeps half an hour of samples of the free space in memory, and judges them. `place` names the state in alerts."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._samples: deque[tuple[int, int]] = deque(maxlen=max(HORIZONS) // SECOND + 1)  # (time, free bytes)

    def check(self, usage: DiskUsage, wall: int, firing: Firing) -> Iterator[Finding]:
        """Takes a sample, at most once a second, and yields the findings."""
        if not self._samples or wall >= self._samples[-1][0] + SECOND:
            self._samples.append((wall, usage.free))
        min_free = min(MIN_FREE_SHARE * usage.total, MIN_FREE_BYTES)
        state = f"The volume of {self._place} has {decimal(usage.free)} free of {decimal(usage.total)}"
        if usage.free < min_free:
            yield Breach(NEARLY_FULL, wall, "critical", f"{state}. {_REMEDY}")
        elif NEARLY_FULL in firing and usage.free >= min_free * RECOVERY_SPACE_FACTOR:
            yield Recovered(NEARLY_FULL, MAX_TIME)

        rates = {span: rate for span in HORIZONS if (rate := self._rate(span, wall)) is not None}
        time_left = {span: usage.free / rate for span, rate in rates.items() if rate > 0}
        if too_soon := [left for span, left in time_left.items() if left < HORIZONS[span]]:
            outlook = f"and at this rate is full in {about(round(min(too_soon)))}"
            yield Breach(FILLING, wall, "warning", f"{state}, {outlook}. {_REMEDY}")
        # After a start the rates are unknown for a while, which is no recovery.
        elif FILLING in firing and len(rates) == len(HORIZONS):
            is_far_off = all(left >= RECOVERY_TIME_FACTOR * HORIZONS[span] for span, left in time_left.items())
            if is_far_off and self._has_slowed(usage, wall):
                yield Recovered(FILLING, MAX_TIME)

    def _rate(self, span: int, wall: int) -> float | None:
        """Returns the bytes used up per microsecond over the last `span`, or None if the samples do not cover it."""
        edges = [self._sample_at(wall - span * part // PARTS_PER_SPAN) for part in range(PARTS_PER_SPAN, -1, -1)]
        if edges[0][0] > wall - span:
            return None
        return min((before - after) / max(end - start, 1) for (start, before), (end, after) in pairwise(edges))

    def _has_slowed(self, usage: DiskUsage, wall: int) -> bool:
        """Says whether the mean rate of the whole longest span is low too. Otherwise any pause would end the alert."""
        span = max(HORIZONS)
        used = self._sample_at(wall - span)[1] - usage.free
        return used * RECOVERY_TIME_FACTOR * HORIZONS[span] <= usage.free * span

    def _sample_at(self, instant: int) -> tuple[int, int]:
        """Returns the last sample up to and including that time, or else the first sample."""
        return self._samples[max(bisect_right(self._samples, (instant, MAX_TIME)) - 1, 0)]
