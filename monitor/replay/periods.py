"""Choosing a bucket, windows and a baseline that suit the data, where the configuration gives none."""

import math

from monitor.config.base import period
from monitor.config.model import ModelSettings
from monitor.config.timing import DEFAULT_BASELINE
from monitor.replay.spool import Extent
from monitor.times import DAY, floor

_BUCKETS = {"10s": "1s", "1m": "5s", "15m": "1m", "1h": "5m", "6h": "1h", "24h": "1h", "7d": "1d", "30d": "1d"}
"""Each window that may be chosen, with the bucket for when it is the shortest."""
ROWS_PER_WINDOW = 200
MOST_WINDOWS_IN_SPAN = 1000
FEWEST_WINDOWS_IN_SPAN = 4
LONGEST_WINDOWS_IN_BASELINE = 12
BASELINES_IN_SPAN = 4


def with_chosen_periods(settings: ModelSettings, extent: Extent) -> ModelSettings:
    """The shortest window is the first to hold enough rows without being a speck of the span. Up to two follow it."""
    span = extent.core_span
    fitting = [name for name in _BUCKETS if period(name) * FEWEST_WINDOWS_IN_SPAN <= span] or list(_BUCKETS)[:1]
    least = span * max(ROWS_PER_WINDOW / extent.count, 1 / MOST_WINDOWS_IN_SPAN)
    windows = [name for name in fitting if period(name) >= least][:3] or fitting[-1:]
    named = [period(limit.window) for limit in settings.alerts if limit.window]
    bucket = math.gcd(period(_BUCKETS[windows[0]]), *named)
    return settings.model_copy(
        update={"bucket": bucket, "windows": tuple(windows), "baseline": _baseline(span, period(windows[-1]), bucket)}
    )


def _baseline(span: int, longest: int, bucket: int) -> int:
    """Enough of the longest windows to see them vary, in at most a quarter of the span; in whole cycles if it can."""
    length = min(span // BASELINES_IN_SPAN, max(LONGEST_WINDOWS_IN_BASELINE * longest, DEFAULT_BASELINE))
    return next((floor(length, unit) for unit in (7 * DAY, DAY, bucket) if length >= unit), bucket)
