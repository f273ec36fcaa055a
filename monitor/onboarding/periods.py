"""Drafts `windows` and `baseline` for `init`, where the daemon's defaults would show little of the sampled traffic.

The draft depends on how much traffic a day has and on the time between batches, and never on how long the sample is.
`bucket` is not drafted, since the default suits every window and a model's bucket cannot be changed later.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np

from monitor.config.base import period
from monitor.config.sections import DEFAULT_BASELINE, DEFAULT_WINDOWS
from monitor.core.times import DAY, HOUR, WEEK, about, format_duration
from monitor.onboarding.draft import Draft

MIN_PER_DAY = 800
"""With this many predictions a day, the two longest default windows hold 200 or more, and the defaults are kept."""
MAX_GAP = 6 * HOUR
"""If batches are further apart than this, all default windows but the longest are often empty."""
MIN_PER_WEEK = 150
"""With fewer predictions a week, a 30d window is added, and the baseline is made long enough to hold this many."""
MIN_RARE_PER_WEEK = 60
"""If a week has fewer labels of a binary model's rarer class, only those labels count towards MIN_PER_WEEK."""
BATCHES_IN_BASELINE = 4
MAX_BASELINE_WEEKS = 12
IDLE_SHARE = 0.9
"""Traffic comes in batches if it is idle for this share of the time. Traffic in office hours is not."""


@dataclass(frozen=True)
class Pace:
    """How fast the sample's predictions come."""

    per_day: float
    gap: int  # IDLE_SHARE of the time passes in gaps of at least this length

    @classmethod
    def measure(cls, times: Collection[int]) -> Self | None:
        """Returns the pace of some timestamps, or None if they are nearly all the same."""
        ordered = np.sort(np.fromiter(times, np.int64))
        strays = len(ordered) // 100
        distinct, counts = np.unique(ordered[strays : len(ordered) - strays], return_counts=True)
        if len(distinct) < 2:
            return None
        gaps = np.sort(np.diff(distinct))
        # One long gap is an outage, or the seam between two samples, so it counts only as much as the next longest.
        gaps[-1] = gaps[-2:].min()
        gap = int(gaps[gaps.cumsum().searchsorted((1 - IDLE_SHARE) * gaps.sum())])
        # The last batch is followed by a gap too: three daily batches are three days' traffic.
        return cls(float(counts.sum()) * DAY / (int(gaps.sum()) + gap), gap)


def guess_periods(draft: Draft, times: Collection[int], rare_share: float | None) -> None:
    """Writes longer `windows` for thin traffic or for batches, and a longer `baseline` if a week has too little.

    For example, 24 predictions a day get windows of 24h and 7d. With 10 a day, there is also a 30d window, and the
    baseline is 21d. `rare_share` is the share of a binary model's rarer class, if the sample shows it.
    """
    if not (pace := Pace.measure(times)):
        return
    seen = f"for {pace.per_day:,.{0 if pace.per_day >= 10 else 1}f} predictions a day"
    if pace.gap > MAX_GAP:
        seen += f", about {about(pace.gap)} apart"
    per_week = pace.per_day * WEEK / DAY
    if rare_share and rare_share * per_week < MIN_RARE_PER_WEEK:
        per_week *= rare_share
        seen += f", and {per_week:.2g} labels of the rarer class a week"

    if pace.per_day < MIN_PER_DAY or pace.gap > MAX_GAP:
        windows = [name for name in ("24h", "7d") if period(name) >= pace.gap]
    elif per_week < MIN_PER_WEEK:
        windows = [*DEFAULT_WINDOWS, "7d"]
    else:
        return
    if per_week < MIN_PER_WEEK or pace.gap > DAY:
        windows.append("30d")
    draft.guess("windows", windows, f"{seen}; remove this if real traffic is higher")

    weeks = math.ceil(max(MIN_PER_WEEK / per_week, BATCHES_IN_BASELINE * pace.gap / WEEK))
    if (baseline := min(weeks, MAX_BASELINE_WEEKS) * WEEK) > DEFAULT_BASELINE:
        why = "a week has too little data for a baseline; remove this if real traffic is higher"
        draft.guess("baseline", format_duration(baseline), why)
