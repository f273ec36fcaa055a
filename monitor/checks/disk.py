"""LowDiskSpace: the state's volume has little room left, or fills at a rate that ends it soon."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import pairwise

from rich.filesize import decimal

from monitor.checks.findings import AlertKey, Breach, Finding, Firing, Recovered
from monitor.core.times import HOUR, MAX_TIME, MINUTE, SECOND, about
from monitor.store.database import DiskUsage

NEARLY_FULL, FILLING = AlertKey("LowDiskSpace", rule="room"), AlertKey("LowDiskSpace", rule="rate")
MIN_SHARE, MIN_BYTES = 0.1, 2 * 10**9
"""Room is little when it is under both."""
ROOM_TO_RESOLVE = 1.25
HORIZONS = {3 * MINUTE: HOUR, 30 * MINUTE: 12 * HOUR}
"""The rate over each span must not fill the volume within that time."""
PARTS = 3
"""A span's rate is that of its slowest part, so that one large file is no trend."""
TIME_TO_RESOLVE = 2
_REMEDY = "When it is full, the daemon takes no events and cannot notify. Enlarge the volume, or free some of it."


class DiskWatch:
    def __init__(self, place: str) -> None:
        self._place = place
        self._free: deque[tuple[int, int]] = deque(maxlen=max(HORIZONS) // SECOND + 1)

    def check(self, room: DiskUsage, wall: int, firing: Firing) -> Iterator[Finding]:
        if not self._free or wall >= self._free[-1][0] + SECOND:
            self._free.append((wall, room.free))
        least = min(MIN_SHARE * room.total, MIN_BYTES)
        state = f"The volume of {self._place} has {decimal(room.free)} free of {decimal(room.total)}"
        if room.free < least:
            yield Breach(NEARLY_FULL, wall, "critical", f"{state}. {_REMEDY}")
        elif NEARLY_FULL in firing and room.free >= least * ROOM_TO_RESOLVE:
            yield Recovered(NEARLY_FULL, MAX_TIME)

        rates = {span: rate for span in HORIZONS if (rate := self._rate(span, wall)) is not None}
        left = {span: room.free / rate for span, rate in rates.items() if rate > 0}
        if soon := [time for span, time in left.items() if time < HORIZONS[span]]:
            outlook = f"and at this rate is full in {about(round(min(soon)))}"
            yield Breach(FILLING, wall, "warning", f"{state}, {outlook}. {_REMEDY}")
        # After a start the rates are unknown for a while, which is no recovery.
        elif FILLING in firing and len(rates) == len(HORIZONS) and _are_far_off(left) and self._has_eased(room, wall):
            yield Recovered(FILLING, MAX_TIME)

    def _rate(self, span: int, wall: int) -> float | None:
        """Bytes taken per microsecond, if the samples reach that far back."""
        marks = [self._at(wall - span * part // PARTS) for part in range(PARTS, -1, -1)]
        if marks[0][0] > wall - span:
            return None
        return min((before - after) / max(end - start, 1) for (start, before), (end, after) in pairwise(marks))

    def _has_eased(self, room: DiskUsage, wall: int) -> bool:
        """On the whole of the longest span too, or every pause would end the alert."""
        span = max(HORIZONS)
        return (self._at(wall - span)[1] - room.free) * TIME_TO_RESOLVE * HORIZONS[span] <= room.free * span

    def _at(self, instant: int) -> tuple[int, int]:
        """The last sample up to then, or else the first."""
        return self._free[max(bisect_right(self._free, (instant, MAX_TIME)) - 1, 0)]


def _are_far_off(left: dict[int, float]) -> bool:
    return all(time >= TIME_TO_RESOLVE * HORIZONS[span] for span, time in left.items())
