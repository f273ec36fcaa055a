"""Reads one version's past from a `BinHistory`, without the periods in which a field had an alert.

The *recent past* of a window is the same hours of the last 14 alert-free days of the same kind, weekday or weekend. For
a window of over a day, it is the same days of the last two alert-free weeks. Once a change has persisted, the field's
recent past begins with that change.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from monitor.baseline.bin_history import BinHistory
from monitor.baseline.model import DAYS_TO_SEE_A_CYCLE, MIN_CASES, kind_of_day
from monitor.baseline.period import RECENT_DAYS, SEARCHED_DAYS, Exclusion
from monitor.core.arrays import Bools, Floats, Ints
from monitor.core.cache import VersionedCache
from monitor.core.times import MAX_TIME, MIN_TIME, ceil, floor

T = TypeVar("T")

MIN_RECENT_WINDOWS = 2
CONSTANT_SHARE = 0.99
"""A field counts as constant if one bin holds this share of its cases."""


@dataclass(frozen=True)
class RecentPast:
    """The recent past of each of some windows."""

    counts: Floats  # by window and column
    is_same_kind: Bools  # by window and field: false where only days of the other kind had enough cases


class Past:
    """One version's past, and the results that were computed from it. Call `refresh` before each use."""

    def __init__(self, history: BinHistory, version: int) -> None:
        self.history = history
        self.version = version
        self._scopes = np.array(history.distributions.scopes)
        self._excluded: list[Exclusion] = []
        self._gaps: list[Exclusion] = []
        self._results = VersionedCache[Hashable, Any]()
        self.gaps_key: Hashable = ()
        """Changes when an alert begins or persists, but not while it merely goes on."""

    def refresh(self) -> None:
        """Takes up the baseline's latest exclusions. A new version inherits those from before it served."""
        history = self.history
        if history.baseline.period.excluded != self._excluded:
            self._excluded = [*history.baseline.period.excluded]
            first, _ = history.served.get(self.version, (MAX_TIME, MAX_TIME))
            gaps = [
                gap
                for gap in self._excluded
                if gap.feature in history.distributions.scopes and (gap.version == self.version or gap.start < first)
            ]
            self._gaps = history.baseline.without_cycles(gaps)
            # A reset to an earlier period leaves out the time since, for every version and field.
            resets = (gap for gap in self._excluded if gap.scope == (0, 0, None))
            self._gaps += [replace(gap, feature=scope) for gap in resets for scope in {*history.distributions.scopes}]
            self.gaps_key = tuple((gap.feature, gap.start, gap.persisted) for gap in self._gaps)

    def remember(self, key: Hashable, as_of: Hashable, compute: Callable[[], T]) -> T:
        """Returns `compute()`, which is called again only when `as_of`, the history or the alerts have changed."""
        result: T = self._results.get(key, (as_of, self.history.revision, self.gaps_key), compute)
        return result

    def settled(self, instant: int) -> int:
        """Rounds a time down to a whole day, so that fits are made once a day. In the first week, to a whole unit."""
        history = self.history
        return floor(instant, history.day if instant > history.start + history.week else history.unit)

    def latest_gap(self, field: int) -> Exclusion | None:
        """Returns the period of the latest alert that this version had about a field."""
        scope = self.version, 0, self._scopes[field]
        return next((gap for gap in reversed(self._excluded) if gap.scope == scope), None)

    def has_alert(self, starts: Ints, ends: Ints, counts: Callable[[Exclusion], bool] | None = None) -> Bools:
        """Marks, along a new last axis, the fields that had an alert in each range.

        `counts` chooses the alerts. By default they are those that did not persist.
        """
        marked = np.zeros((*ends.shape, len(self._scopes)), bool)
        for gap in self._gaps:
            if counts(gap) if counts else not gap.persisted:
                marked[..., self._scopes == gap.feature] |= ((starts < gap.end) & (ends > gap.start))[..., None]
        return marked

    def is_drift(self, gap: Exclusion) -> bool:
        """Says whether an alert is left out of the recent past and the allowance.

        A reference has no daily cycle. So a brief alert of the first two days beside one is taken to show that cycle.
        """
        history = self.history
        is_early = gap.start < history.baseline.period.start + DAYS_TO_SEE_A_CYCLE * history.day
        return not (history.baseline.is_reference and is_early and gap.end - gap.start < history.day)

    def recent(self, ends: Ints, length: int) -> RecentPast:
        """Returns the recent past of the windows of one length that end at those edges."""
        history, layout = self.history, self.history.layout
        step = ceil(length, history.week if history.is_seasonal and length > history.day else history.day)
        wanted = max(RECENT_DAYS * history.day // step, MIN_RECENT_WINDOWS)
        searched = max(SEARCHED_DAYS * history.day // step, 3 * MIN_RECENT_WINDOWS)
        earlier = ends[:, None] - step * np.arange(1, searched + 1)
        counts = history.counts(self.version, earlier - length, earlier)
        cases = layout.total(counts)
        usable = history.covers(earlier, length)[..., None] & (cases > 0)
        if self._gaps:
            usable &= ~self.has_alert(earlier - length, earlier, lambda gap: self.is_drift(gap) and not gap.persisted)
            usable &= (earlier - length)[..., None] >= self._restarts(ends)[:, None, :]
        usable &= usable.cumsum(axis=1) <= wanted
        is_same_kind = np.ones((len(ends), len(self._scopes)), bool)
        if history.is_seasonal and step == history.day:
            offset = history.baseline.period.weekend_offset or 0
            is_alike = kind_of_day(earlier, length, offset) == kind_of_day(ends, length, offset)[:, None]
            alike = usable & is_alike[..., None]
            is_same_kind = (cases * alike).sum(axis=1) >= MIN_CASES
            usable = np.where(is_same_kind[:, None, :], alike, usable)
        return RecentPast((counts * layout.per_bin(usable)).sum(axis=1), is_same_kind)

    def whole(self, before: int) -> Floats:
        """Returns the alert-free counts up to a time, with the baseline's if the history does not hold those."""

        def add_up() -> Floats:
            history, baseline = self.history, self.history.baseline
            counts = history.totals(self.version, before).copy()
            for gap in self._gaps:
                if gap.start < before and not gap.persisted:
                    end = history.edges.take(history.edges.searchsorted(gap.end), mode="clip")
                    of_field = history.layout.per_bin(self._scopes == gap.feature)
                    counts -= of_field * history.counts(self.version, gap.start, min(int(end), before))
            counts[counts < 1e-6] = 0  # Sampled rows have fractional counts, whose differences leave rounding errors.
            if baseline.is_reference or baseline.period.end <= min(history.start, before):
                counts += history.baseline_counts(self.version)
            return counts

        return self.remember(("whole", before // self.history.day % RECENT_DAYS), before, add_up)

    def is_constant_by_day(self, field: int, before: int) -> bool:
        """Says whether a field had only one value on most of its days, as a month, a holiday flag or rainfall has."""

        def test() -> bool:
            history = self.history
            ends = before - history.day * np.arange(SEARCHED_DAYS)
            counts = history.counts(self.version, ends - history.day, ends, history.layout.bins(field))
            counts = counts[counts.any(axis=1) & ~self.has_alert(ends - history.day, ends)[:, field]]
            return 2 * int((counts.max(axis=1) >= CONSTANT_SHARE * counts.sum(axis=1)).sum()) > len(counts)

        return self.remember(("constant", field), before, test)

    def _restarts(self, ends: Ints) -> Ints:
        """Returns where the recent past begins, for each window and field."""
        restarts = np.full((len(ends), len(self._scopes)), MIN_TIME)
        for gap in self._gaps:
            if gap.persisted:
                # The alert's first window may have begun before the change did. Its last week is surely after.
                start = max(gap.start, floor(gap.end - self.history.week, self.history.unit))
                restarts[np.ix_(ends > start, self._scopes == gap.feature)] = start
        return restarts
