"""A model's periods, whose defaults depend on each other."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from monitor.config.base import period
from monitor.times import DAY, HOUR, MINUTE, format_duration

DEFAULT_WINDOWS = {"15m": 15 * MINUTE, "1h": HOUR, "6h": 6 * HOUR, "24h": DAY}
DEFAULT_BASELINE = 7 * DAY


@dataclass(frozen=True)
class Timing:
    bucket: int
    check_every: int
    windows: dict[str, int]  # by name as configured, shortest first
    longest: int  # of those and the limits' own
    baseline: int
    resolve_after: int

    @property
    def shortest(self) -> int:
        return min(self.windows.values())


def filled_in(
    bucket: int | None,
    check_every: int | None,
    window_names: Iterable[str],
    windows_of_limits: Iterable[str],
    baseline: int | None,
    resolve_after: int | None,
) -> Timing:
    of_limits = [period(name) for name in windows_of_limits]
    windows = {name: period(name) for name in window_names}
    bucket = bucket or math.gcd(MINUTE, *windows.values(), *of_limits)
    if not windows:
        windows = {name: size for name, size in DEFAULT_WINDOWS.items() if size % bucket == 0 and size > bucket}
    if not windows:
        windows = {format_duration(count * bucket): count * bucket for count in (1, 7, 30)}
    windows = dict(sorted(windows.items(), key=lambda window: window[1]))
    shortest, longest = min(windows.values()), max([*windows.values(), *of_limits])
    if resolve_after is None:
        resolve_after = max(shortest, min(4 * shortest, HOUR))
    return Timing(bucket, check_every or bucket, windows, longest, baseline or DEFAULT_BASELINE, resolve_after)
