"""Computes the *trailing reference* of a day's windows: the same hours of the last 14 alert-free days before them.

A window of up to a day is compared with the same kind of day, weekday or weekend. A longer window is compared with the
windows of its length in the two weeks before it. Once a drop has persisted, the reference begins with that drop.

A version that served on at least half of those days is compared with its own past, and any other with all versions
together. So a new version is compared with the version before it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from monitor.aggregates import keys
from monitor.baseline.days import DayGrid, MeasuredDay, MeasuredDays
from monitor.baseline.model import MIN_CASES, chance_factor, kind_of_day
from monitor.baseline.period import RECENT_DAYS, SEARCHED_DAYS, Exclusion
from monitor.config.sections import BASELINE_STAGES
from monitor.core.arrays import Bools, Floats, Ints, divide, ratio, run_starts


@dataclass(frozen=True)
class TrailingReference:
    """The expected estimates of each window of one day."""

    groups: Ints  # ascending: the groups of the versions with a past of their own, and the pooled groups
    estimates: Floats  # as in `MeasuredDay`
    is_seen: Bools  # by window: whether those hours had a value on any day of the same kind

    def of(self, groups: Ints, windows: slice | list[int]) -> Floats:
        """Returns the estimates for some groups. A group with no past of its own gets that of all versions."""
        own, pooled = (self._columns(wanted, windows) for wanted in (groups, keys.pooled_group(groups)))
        return np.where(own[2] > 0, own, pooled)

    def _columns(self, groups: Ints, windows: slice | list[int]) -> Floats:
        columns = np.minimum(self.groups.searchsorted(groups), len(self.groups) - 1)
        found: Floats = self.estimates[:, windows][..., columns] * (self.groups[columns] == groups)
        return found


def covered_groups(gap: Exclusion, groups: Ints) -> Bools:
    """Marks the groups that an incident concerns. An incident of any version concerns the pooled groups too."""
    versions = keys.group_version(groups)
    covered: Bools = (versions == gap.version) | (versions == keys.ALL_VERSIONS) | (gap.version == 0)
    return covered & (keys.group_segment(groups) == gap.segment) if gap.segment else covered


def restart_of(gap: Exclusion, day: int) -> int:
    """Returns where the recent past begins after a persisted drop. The onset is a guess, but the last week is not."""
    return max(gap.start, gap.end - BASELINE_STAGES * day)


def is_normal(gaps: Sequence[Exclusion], starts: Ints, ends: Ints, groups: Ints, day: int) -> Bools:
    """Marks, by range of time and by group, what had no alert and is not from before a persisted drop."""
    normal = np.ones((*starts.shape, len(groups)), bool)
    for gap in gaps:
        left_out = starts < restart_of(gap, day) if gap.persisted else (starts < gap.end) & (ends > gap.start)
        if left_out.any():
            normal &= ~(left_out[..., None] & covered_groups(gap, groups))
    return normal


def trailing_reference(
    days: MeasuredDays, grid: DayGrid, today: int, gaps: Sequence[Exclusion], first_day: int, weekend_offset: int
) -> TrailingReference | None:
    """Returns the reference of the windows that end on the day `today`, or None if no earlier window has a value."""
    wanted = max(RECENT_DAYS - grid.days + 1, 1)
    nearest = 1 if any(gap.persisted for gap in gaps) else grid.days
    searched = range(nearest, min(grid.days + SEARCHED_DAYS, today - first_day + 1))
    found = ((ago, day) for ago in searched if (day := days.get(grid, today - ago)))
    past = [*islice(found, None if gaps else wanted)]
    if not past:
        return None
    groups = _reference_groups([day for _, day in past[:wanted]], [day for _, day in past], gaps)
    ago = np.array([ago for ago, _ in past])
    ends = grid.ends(today) - grid.day * ago[:, None]
    usable = is_normal(gaps, ends - grid.length, ends, groups, grid.day)
    # A window that overlaps the judged one serves only while a persisted drop has left no earlier window.
    is_first = usable & (usable[::-1].cumsum(axis=0)[::-1] == 1) & has_persisted(gaps, groups)
    usable = (usable & (ago >= grid.days)[:, None, None]) | is_first
    usable &= usable.cumsum(axis=0) <= wanted
    kinds = kind_of_day(ends, grid.length, weekend_offset) == kind_of_day(grid.ends(today), grid.length, weekend_offset)

    # The sums that `_weighted` gives, by kind of day.
    sums = np.zeros((2, 5, *past[0][1].estimates.shape[1:3], len(groups)))
    for (_, day), of_day, is_alike in zip(past, usable, kinds, strict=True):
        if of_day.any():
            weighted = _weighted(day, groups) * of_day[:, None, :]
            sums[0] += weighted
            sums[1] += weighted * is_alike[:, None, None]
    any_kind, same_kind = sums
    any_time = _mean(any_kind.sum(axis=1, keepdims=True), grid.overlap)
    if not grid.is_seasonal:
        return TrailingReference(groups, any_time.repeat(len(ends[0]), axis=1), np.ones(len(ends[0]), bool))
    seasonal = _mean(same_kind, overlap=1)
    seasonal = np.where(seasonal[2] > 0, seasonal, _mean(any_kind, overlap=1))
    # Where the windows show no cycle, all of them together are the more precise reference.
    estimates = np.where(_shows_cycle(seasonal, any_time, grid) & (seasonal[2] > 0), seasonal, any_time)
    return TrailingReference(groups, estimates, same_kind[2].any(axis=(1, 2)))


def _reference_groups(latest: Sequence[MeasuredDay], every: Sequence[MeasuredDay], gaps: Sequence[Exclusion]) -> Ints:
    """Returns the pooled groups, and those of the versions that are compared with their own past."""
    served = Counter(version for day in latest for version in set(keys.group_version(day.groups).tolist()))
    established = [version for version, count in served.items() if 2 * count >= len(latest)]
    established += [gap.version for gap in gaps if gap.persisted]
    groups = np.unique(np.concatenate([day.groups for day in every]))
    return np.union1d(keys.pooled_group(groups), groups[np.isin(keys.group_version(groups), established)])


def has_persisted(gaps: Sequence[Exclusion], groups: Ints) -> Bools:
    """Marks the groups in which some drop has persisted."""
    persisted = np.zeros(len(groups), bool)
    for gap in gaps:
        if gap.persisted:
            persisted |= covered_groups(gap, groups)
    return persisted


def _weighted(day: MeasuredDay, groups: Ints) -> Floats:
    """Returns a day's terms of five sums: of weighted values, weighted variances, Σw, Σw² and windows.

    Each measured group adds to its own column and to its pooled one.
    """
    value, variance, cases, weight = day.estimates
    terms = np.array([weight * value, weight**2 * variance, weight, weight * divide(weight, cases), cases > 0])
    weighted = np.zeros((*terms.shape[:-1], len(groups)))
    pooled = keys.pooled_group(day.groups)
    firsts = np.flatnonzero(run_starts(pooled))
    weighted[..., groups.searchsorted(pooled[firsts])] = np.add.reduceat(terms, firsts, axis=-1)
    columns = np.minimum(groups.searchsorted(day.groups), len(groups) - 1)
    has_own_past = groups[columns] == day.groups
    weighted[..., columns[has_own_past]] = terms[..., has_own_past]
    return weighted


def _mean(sums: Floats, overlap: int) -> Floats:
    """Turns the sums into estimates. Windows that overlap count each case several times."""
    values, variances, weight, squares, windows = sums
    repeats, cases = np.clip(windows, 1, overlap), weight * divide(weight, squares)
    estimates = np.array(
        [divide(values, weight), repeats * divide(variances, weight**2), cases / repeats, weight / repeats]
    )
    return np.where(estimates[2] >= MIN_CASES, estimates, 0)


def _shows_cycle(seasonal: Floats, any_time: Floats, grid: DayGrid) -> Bools:
    """Marks the metrics and groups whose seasons differ from their overall mean by more than their noise."""
    has_value = seasonal[2] > 0
    squares = (has_value * (seasonal[0] - any_time[0]) ** 2).sum(axis=0)
    noise = np.maximum(seasonal[1] - any_time[1], 0).sum(axis=0)
    # A few windows tell too little, and their seasons have much data each.
    windows = has_value.sum(axis=0) / grid.overlap
    shows: Bools = (windows < 3) | ~(ratio(squares, noise) <= chance_factor(windows))
    return shows
