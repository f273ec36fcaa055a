"""Chooses a bucket, windows and a baseline that suit the data, for a model whose settings give none.

A replay uses these for its own run, and `init` writes them into the configuration that it drafts.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from monitor.config.base import period
from monitor.config.limits import Limit
from monitor.config.sections import DEFAULT_BASELINE
from monitor.core.times import DAY, floor

_BUCKETS = {"10s": "1s", "1m": "5s", "15m": "1m", "1h": "5m", "6h": "1h", "24h": "1h", "7d": "1d", "30d": "1d"}
"""Each window that may be chosen, with the bucket to use if that window is the shortest."""
ROWS_PER_WINDOW = 200
"""The shortest window holds at least this many predictions on average, if any window that fits does."""
MAX_WINDOWS_IN_SPAN = 1000
MIN_WINDOWS_IN_SPAN = 4
"""Each window is between a thousandth and a quarter of the time that the data spans, if there is such a window."""
LONGEST_WINDOWS_IN_BASELINE = 12
BASELINES_IN_SPAN = 4


class Periods(NamedTuple):
    bucket: int
    windows: tuple[str, ...]
    baseline: int


def chosen_periods(count: int, span: int, limits: Iterable[Limit] = ()) -> Periods:
    """Returns the periods for `count` predictions that are spread over the duration `span`.

    It chooses the shortest window that holds ROWS_PER_WINDOW predictions, and up to two longer ones. For example,
    10,000 predictions over 100 days need 2 days for 200 rows, so the only window is 7d: 30d is more than a quarter of
    the span. The bucket is chosen so that the window of each fixed limit is a whole number of buckets.
    """
    fitting = [name for name in _BUCKETS if period(name) * MIN_WINDOWS_IN_SPAN <= span] or list(_BUCKETS)[:1]
    min_length = span * max(ROWS_PER_WINDOW / count, 1 / MAX_WINDOWS_IN_SPAN)
    windows = [name for name in fitting if period(name) >= min_length][:3] or fitting[-1:]
    limit_windows = [period(limit.window) for limit in limits if limit.window]
    bucket = math.gcd(period(_BUCKETS[windows[0]]), *limit_windows)
    return Periods(bucket, tuple(windows), _baseline_length(span, period(windows[-1]), bucket))


def _baseline_length(span: int, longest: int, bucket: int) -> int:
    """Returns a baseline length that holds enough of the longest windows to see them vary, up to a quarter of `span`.

    The length is in whole weeks or whole days if it can be, so that it covers each part of a cycle equally.
    """
    length = min(span // BASELINES_IN_SPAN, max(LONGEST_WINDOWS_IN_BASELINE * longest, DEFAULT_BASELINE))
    return next((floor(length, unit) for unit in (7 * DAY, DAY, bucket) if length >= unit), bucket)
