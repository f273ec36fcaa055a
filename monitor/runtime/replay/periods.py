"""Choosing a bucket, windows and a baseline that suit the data, where the configuration gives none."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from monitor.config.base import period
from monitor.config.limits import Limit
from monitor.config.sections import DEFAULT_BASELINE
from monitor.core.times import DAY, floor

_BUCKETS = {"10s": "1s", "1m": "5s", "15m": "1m", "1h": "5m", "6h": "1h", "24h": "1h", "7d": "1d", "30d": "1d"}
"""Each window that may be chosen, with the bucket for when it is the shortest."""
ROWS_PER_WINDOW = 200
MAX_WINDOWS_IN_SPAN = 1000
MIN_WINDOWS_IN_SPAN = 4
LONGEST_WINDOWS_IN_BASELINE = 12
BASELINES_IN_SPAN = 4


class Periods(NamedTuple):
    bucket: int
    windows: tuple[str, ...]
    baseline: int


def chosen_periods(count: int, span: int, limits: Iterable[Limit] = ()) -> Periods:
    """The shortest window is the first to hold enough rows without being a speck of the span. Up to two follow it."""
    fitting = [name for name in _BUCKETS if period(name) * MIN_WINDOWS_IN_SPAN <= span] or list(_BUCKETS)[:1]
    least = span * max(ROWS_PER_WINDOW / count, 1 / MAX_WINDOWS_IN_SPAN)
    windows = [name for name in fitting if period(name) >= least][:3] or fitting[-1:]
    named = [period(limit.window) for limit in limits if limit.window]
    bucket = math.gcd(period(_BUCKETS[windows[0]]), *named)
    return Periods(bucket, tuple(windows), _baseline(span, period(windows[-1]), bucket))


def _baseline(span: int, longest: int, bucket: int) -> int:
    """Enough of the longest windows to see them vary, in at most a quarter of the span; in whole cycles if it can."""
    length = min(span // BASELINES_IN_SPAN, max(LONGEST_WINDOWS_IN_BASELINE * longest, DEFAULT_BASELINE))
    return next((floor(length, unit) for unit in (7 * DAY, DAY, bucket) if length >= unit), bucket)
