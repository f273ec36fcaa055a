"""Reuses the summaries of a period whose cells are the same as at the last report, or as another period's.

A window moves each minute, but its cells change only when a prediction enters or leaves it, or gets a label. A summary
depends only on those cells and on the task, so the cache is keyed by the cells' content and never needs to be told of
a change.
"""

from collections.abc import Callable, Hashable
from functools import partial
from hashlib import sha256
from typing import Any, TypeVar

import numpy as np

from monitor.report.schema import Figure, Summary
from monitor.report.summaries import MAX_WINDOW_MATRIX_CLASSES, Summaries, Summarizer, SummarySource
from monitor.tasks.metric import GroupedStats
from monitor.windows.view import ModelView

T = TypeVar("T")
_ByGroup = dict[tuple[int, int], Summary]


class SummaryCache(Summarizer):
    """The summaries and estimates of one loaded model. Reports share them, so nobody may change one."""

    def __init__(self) -> None:
        self._task: Hashable = None
        self._earlier: dict[Hashable, Any] = {}
        self._used: dict[Hashable, Any] = {}

    def __call__(self, view: ModelView, stats: GroupedStats, is_total: bool = False) -> SummarySource:
        has_own_matrix = is_total and len(view.settings.classes) > MAX_WINDOW_MATRIX_CLASSES
        known = self._get("total" if has_own_matrix else "period", view, stats, _ByGroup)
        return _CachedPeriod(known, partial(Summaries, view, stats, is_total))

    def estimates(self, view: ModelView, stats: GroupedStats) -> dict[str, list[Figure]]:
        return self._get("estimates", view, stats, partial(super().estimates, view, stats))

    def drop_unused(self) -> None:
        """Forgets the periods that were not asked for since the last call. Call it after each report."""
        self._earlier, self._used = self._used, {}

    def _get(self, kind: str, view: ModelView, stats: GroupedStats, compute: Callable[[], T]) -> T:
        if (task := (view.task.adjustments, view.task.reference_groups)) != self._task:
            self._task, self._earlier, self._used = task, {}, {}
        digest = sha256(np.ascontiguousarray(stats.stored.keys).data)
        digest.update(np.ascontiguousarray(stats.stored.sums).data)
        if (key := (kind, digest.digest())) not in self._used:
            self._used[key] = self._earlier[key] if key in self._earlier else compute()
        found: T = self._used[key]
        return found


class _CachedPeriod:
    def __init__(self, known: _ByGroup, compute: Callable[[], Summaries]) -> None:
        self._known = known
        self._compute = compute
        self._summaries: Summaries | None = None

    def summary(self, version: int, segment: int) -> Summary:
        if (version, segment) not in self._known:
            self._summaries = self._summaries or self._compute()
            self._known[version, segment] = self._summaries.summary(version, segment)
        return self._known[version, segment]
