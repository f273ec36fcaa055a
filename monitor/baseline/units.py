"""Says how much repeated units widen the comparison of a window with its past.

A check tests a *change*, so its design effect is that of the difference between the window and the past, unit group by
unit group. Twenty stores that are the same every day add nothing to it, although they make the intervals wide.
Customers who churn add much, since each is a positive on 30 days in a row and then never again.

A real fault in a few units would raise the window's own design effect until it hid itself. So it is capped near the
*usual* design effect, from the latest alert-free windows of the same length and hours. The cap is lifted where the mix
of units has changed, as when one client floods the model.

All times are event times. Nothing here is stored.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import Cells, merge
from monitor.aggregates.units import UNIT_SUMS, Probe, UnitTable
from monitor.baseline.period import RECENT_DAYS, REMEMBERED_DAYS, SEARCHED_DAYS, Baseline, Exclusion
from monitor.baseline.trailing import is_normal
from monitor.core.arrays import Bools, Floats, Ints, divide
from monitor.core.cache import VersionedCache
from monitor.core.times import ceil, floor
from monitor.stats.design_effects import Proxy, Residuals, diluted
from monitor.tasks.metric import GroupedStats

USUAL_WINDOWS = 5
"""The usual design effect is the median of this many earlier windows, a day apart."""
MAX_EXCESS = 2
"""A window's design effect may exceed 1 by this many times as much as the usual one does."""
NEW_MIX = 3
"""The mix of units has changed if it is this many times further from the past's than usual."""


@dataclass(frozen=True)
class _Sums:
    """The proxies of one period, by version. Version 0, which comes first, is all versions together."""

    versions: Ints
    residuals: Residuals  # by proxy and version
    counts: Floats  # the predictions, by version and unit group


@dataclass(frozen=True)
class _Effects:
    """One window against its past."""

    versions: Ints
    effects: Floats  # by proxy and version
    mix: Floats  # by version: how far the unit groups' shares are from the past's. It is 1 for independent rows
    rows: Floats  # by proxy and version: the rows that have a unit
    # The past's predictions with a unit, for each of the window's. A past with none gets the window's design effect.
    past_size: float

    def is_like(self, other: "_Effects") -> bool:
        """Says whether this window's past is long enough for its design effects to stand for the other window's."""
        return self.past_size >= min(other.past_size / 2, 1) if other.past_size else not self.past_size


class UnitHistory:
    """Estimates the design effects of some proxies. It reads nothing for a window in which no prediction has a unit.

    `scope` is the `feature` of the check's own exclusions. The past is the baseline if it `is_frozen`, and otherwise
    the last 14 alert-free days before the window.
    """

    def __init__(self, baseline: Baseline, proxies: Sequence[Proxy], scope: int | None, is_frozen: bool) -> None:
        self._baseline = baseline
        self._day = baseline.day
        self._proxies = proxies
        self._scope = scope
        self._is_frozen = is_frozen
        self._today = 0
        self._days = VersionedCache[int, Cells]()
        self._pasts = VersionedCache[tuple[int, int], _Sums | None]()  # by the day after them, and their number
        self._earlier = VersionedCache[tuple[int, int], _Effects | None]()  # by the window's start and end

    def design_effects(self, start: int, end: int, cells: Cells, groups: Ints, rows: Callable[[], Floats]) -> Floats:
        """Returns a window's design effects, by proxy and by each of `groups`. A segment gets that of its version.

        `rows` returns the number of rows behind each metric in each group, with or without a unit.
        """
        gaps = self._gaps()
        if not (own := self._compare(start, end, cells.select(UNIT_SUMS), gaps)):
            return np.ones((len(self._proxies), len(groups)))
        self._forget_old(end // self._day)
        effects = own.effects
        if earlier := self._earlier_windows(start, end, gaps, own):
            columns = [_columns(each.versions, own.versions) for each in earlier]
            usual = np.median([each.effects[:, at] for each, at in zip(earlier, columns, strict=True)], axis=0)
            usual_mix = np.median([each.mix[at] for each, at in zip(earlier, columns, strict=True)], axis=0)
            is_new_mix = own.mix > NEW_MIX * np.maximum(usual_mix, 1)
            effects = np.minimum(effects, np.where(is_new_mix, np.inf, 1 + MAX_EXCESS * (usual - 1)))
            # The earlier windows are whole buckets of the past, which may be longer than this window.
            if (end - start) % self._baseline.period.resolution == 0:
                effects = np.maximum(effects, usual)
        versions = keys.group_version(groups)
        at = _columns(own.versions, versions)
        effects = np.where(own.versions[at] == versions, effects[:, at], 1)
        return diluted(effects, own.rows[:, at], rows()) if (effects > 1).any() else effects

    def _compare(self, start: int, end: int, cells: Cells, gaps: Sequence[Exclusion]) -> _Effects | None:
        if not (now := self._measure(cells)):
            return None
        if not (past := self._past(start, end, gaps)):
            effects, mix = now.residuals.design_effect(), _mix(now.counts, np.ones(now.counts.shape))
            return _Effects(now.versions, effects, mix, now.residuals.rows, past_size=0)
        # A version with little past of its own is compared with all versions.
        at = _columns(past.versions, now.versions)
        at = np.where(past.counts[at].sum(axis=1) >= now.counts.sum(axis=1), at, 0)
        effects = (now.residuals - past.residuals.of_groups(at)).design_effect()
        past_size = float(past.counts[0].sum() / max(now.counts[0].sum(), 1))
        return _Effects(now.versions, effects, _mix(now.counts, past.counts[at]), now.residuals.rows, past_size)

    def _measure(self, cells: Cells) -> _Sums | None:
        if not (versions := [version for version in cells.distinct_versions if version != keys.ALL_VERSIONS]):
            return None
        cells = cells.where(cells.versions != keys.ALL_VERSIONS)
        # A single version is the same as all versions together, so it is measured only once.
        stats = GroupedStats(merge([cells.pooled(), cells]) if len(versions) > 1 else cells)
        table, at = UnitTable(stats.histogram(UNIT_SUMS)), np.arange(1 + len(versions)) % len(stats)
        residuals = Residuals.stack([proxy(table) for proxy in self._proxies]).of_groups(at)
        return _Sums(np.array([keys.ALL_VERSIONS, *versions]), residuals, table.sums(Probe.PREDICTION).count[at])

    def _earlier_windows(self, start: int, end: int, gaps: Sequence[Exclusion], own: _Effects) -> list[_Effects]:
        """Returns the latest alert-free windows that have units, and that are like this one and do not overlap it."""
        day = self._day
        step = day if end - start >= day else self._baseline.period.resolution
        length = ceil(end - start, step)
        ends = floor(end, step) - ceil(length, day) - day * np.arange(REMEMBERED_DAYS)
        ends = ends[ends - length >= self._baseline.period.start]
        ends = ends[self._are_normal(gaps, ends - length, ends)][:RECENT_DAYS]
        windows = (self._earlier_window(end - length, end, gaps) for end in ends.tolist())
        return [*islice((each for each in windows if each and each.is_like(own)), USUAL_WINDOWS)]

    def _earlier_window(self, start: int, end: int, gaps: Sequence[Exclusion]) -> _Effects | None:
        def compare() -> _Effects | None:
            if end - start < self._day:
                return self._compare(start, end, self._read(start, end), gaps)
            return self._compare(
                start, end, merge(map(self._of_day, range(start // self._day, end // self._day))), gaps
            )

        as_of = (
            self._as_of(start // self._day),
            tuple(replace(gap, end=min(gap.end, end)) for gap in gaps if gap.start < end),
        )
        return self._earlier.get((start, end), as_of, compare)

    def _past(self, start: int, end: int, gaps: Sequence[Exclusion]) -> _Sums | None:
        """Returns the sums of the whole days that a window is compared with, or None if they have no units."""
        baseline, day = self._baseline, self._day
        if self._is_frozen and baseline.is_reference:
            cache_key, cells = baseline.whole()
            return self._pasts.get((0, 0), cache_key, lambda: self._measure(cells.select(UNIT_SUMS)))
        first, last = baseline.period.start // day, start // day
        if self._is_frozen:
            last, gaps = min(last, ceil(baseline.period.end, day) // day), [gap for gap in gaps if not gap.persisted]
        wanted = last - first if self._is_frozen else max(RECENT_DAYS, (end - start) // day)
        days = np.arange(max(first, last - wanted - SEARCHED_DAYS + RECENT_DAYS), last)
        chosen = days[self._are_normal(gaps, days * day, (days + 1) * day)][::-1][:wanted].tolist()
        as_of = tuple((each, self._as_of(each)) for each in chosen)
        return self._pasts.get((last, wanted), as_of, lambda: self._measure(merge(map(self._of_day, chosen))))

    def _gaps(self) -> list[Exclusion]:
        """Returns the periods of the check's alerts. The alert of any version or segment concerns all unit groups."""
        excluded = self._baseline.period.excluded
        return [replace(gap, version=0, segment=0) for gap in excluded if gap.feature in (None, self._scope)]

    def _are_normal(self, gaps: Sequence[Exclusion], starts: Ints, ends: Ints) -> Bools:
        return is_normal(gaps, starts, ends, np.zeros(1, np.int64), self._day)[:, 0]

    def _of_day(self, day: int) -> Cells:
        return self._days.get(day, self._as_of(day), lambda: self._read(day * self._day, (day + 1) * self._day))

    def _read(self, start: int, end: int) -> Cells:
        return self._baseline.read_with_incidents(start, end, segments=False).select(UNIT_SUMS)

    def _as_of(self, day: int) -> Hashable:
        """Returns a key that changes with a revision of the baseline, and whenever a day's late events have doubled."""
        return self._baseline.revision, int(self._baseline.late_events[day]).bit_length()

    def _forget_old(self, today: int) -> None:
        """Drops, once a day, what the latest windows no longer need. An alert may make them read some of it again."""
        if today > self._today:
            self._today, oldest = today, today - SEARCHED_DAYS
            self._days.keep(lambda day: day >= oldest - RECENT_DAYS)
            self._pasts.keep(lambda key: self._is_frozen or key[0] >= oldest)
            self._earlier.keep(lambda span: span[1] // self._day >= oldest)


def _columns(known: Ints, wanted: Ints) -> Ints:
    """Returns the position of each wanted version, or that of all versions together for one that is not known."""
    at = np.minimum(known.searchsorted(wanted), len(known) - 1)
    return np.where(known[at] == wanted, at, 0)


def _mix(counts: Floats, usual: Floats) -> Floats:
    """Returns the squared distance of the unit groups' counts from their usual shares, per row."""
    total = counts.sum(axis=1)
    expected = usual * divide(total, usual.sum(axis=1))[:, None]
    return divide(((counts - expected) ** 2).sum(axis=1), total)
