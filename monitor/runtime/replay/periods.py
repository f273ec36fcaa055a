"""Chooses a bucket, windows and a baseline for a replay of data that is too short for the daemon's defaults."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from monitor.config.base import period
from monitor.config.limits import Limit
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, floor, format_duration
from monitor.runtime.replay.spool import Spool

MIN_SPAN_FOR_DEFAULTS = 6 * DAY
"""Data that spans this long is replayed with the daemon's defaults. A week of daily batches spans six days."""
_BUCKETS = {"10s": "1s", "1m": "5s", "15m": "1m", "1h": "5m", "6h": "1h", "24h": "1h"}
"""Each window that may be chosen, with the bucket to use if that window is the shortest."""
ROWS_PER_WINDOW = 200
"""The shortest window holds at least this many predictions on average, if any window that fits does."""
MAX_WINDOWS_IN_SPAN = 1000
MIN_WINDOWS_IN_SPAN = 4
"""Each window is between a thousandth and a quarter of the time that the data spans, if there is such a window."""
BASELINES_IN_SPAN = 4


class Periods(NamedTuple):
    bucket: int
    windows: tuple[str, ...]
    baseline: int


def fit_periods(settings: ModelSettings, spool: Spool) -> tuple[ModelSettings, str | None]:
    """Returns the settings to replay with, and any note for the report.

    If none of `bucket`, `windows` and `baseline` is set, and the data is too short for their defaults, all three are
    chosen to suit the data.
    """
    extent = spool.extent()
    if not extent.count:
        return settings, "the files hold no prediction of this model."
    if spool.timeless:
        return settings, (
            "the predictions have no ts, so there are totals and segments only: no windows, and no alerts. "
            "If the time is in another field, name it: `fields: {ts: ...}`."
        )
    if settings.bucket is not None or settings.windows is not None or settings.baseline is not None:
        return settings, None
    if not (periods := shorter_periods(extent.count, extent.core_span, settings.alerts)):
        return settings, None
    return settings.model_copy(update=periods._asdict()), (
        f"the data spans under a week, so this replay chose buckets of {format_duration(periods.bucket)}, windows of "
        f"{', '.join(periods.windows)} and a baseline of {format_duration(periods.baseline)}. A daemon would not use "
        "these, and may raise other alerts. To see a daemon's alerts, replay a week or more, or set `baseline: 7d`."
    )


def shorter_periods(count: int, span: int, limits: Iterable[Limit] = ()) -> Periods | None:
    """Returns the periods for `count` predictions over the duration `span`, or None if the defaults can judge them.

    It chooses the shortest window that holds ROWS_PER_WINDOW predictions, and up to two longer ones. For example,
    2,000 predictions over a day need 2.4 hours for 200 rows, so the only window is 6h: 24h is more than a quarter of
    the span. The bucket is chosen so that the window of each fixed limit is a whole number of buckets. The baseline is
    a quarter of the span, or one whole day if that fits.
    """
    if span >= MIN_SPAN_FOR_DEFAULTS:
        return None
    fitting = [name for name in _BUCKETS if period(name) * MIN_WINDOWS_IN_SPAN <= span] or list(_BUCKETS)[:1]
    min_length = span * max(ROWS_PER_WINDOW / count, 1 / MAX_WINDOWS_IN_SPAN)
    windows = [name for name in fitting if period(name) >= min_length][:3] or fitting[-1:]
    limit_windows = [period(limit.window) for limit in limits if limit.window]
    bucket = math.gcd(period(_BUCKETS[windows[0]]), *limit_windows)
    baseline = span // BASELINES_IN_SPAN
    return Periods(bucket, tuple(windows), floor(baseline, DAY) or floor(baseline, bucket) or bucket)
