"""Reuses the summaries of a period whose cells are the same as at the last report, or as another period's.

A window moves each minute, but its cells change only when a prediction enters or leaves it, or gets a label. A summary
depends only on those cells and on the task, so the cache is keyed by the cells' content and never needs to be told of
a change.
"""

from collections.abc import Callable, Hashable
from functools import partial
from hashlib import sha256

import numpy as np

from monitor.report.schema import Summary
from monitor.report.summaries import MAX_WINDOW_MATRIX_CLASSES, Summaries, SummarySource
from monitor.tasks.metric import GroupedStats
from monitor.windows.view import ModelView

_ByGroup = dict[tuple[int, int], Summary]


class SummaryCache:
    """The summaries of one loaded model, as a `Summarize`. Reports share them, so nobody may change one."""

    def __init__(self) -> None:
        self._task: Hashable = None
        self._earlier: dict[Hashable, _ByGroup] = {}
        self._used: dict[Hashable, _ByGroup] = {}

    def __call__(self, view: ModelView, stats: GroupedStats, is_total: bool = False) -> SummarySource:
        if (task := (view.task.adjustments, view.task.reference_groups)) != self._task:
            self._task, self._earlier, self._used = task, {}, {}
        digest = sha256(np.ascontiguousarray(stats.stored.keys).data)
        digest.update(np.ascontiguousarray(stats.stored.sums).data)
        key = digest.digest(), is_total and len(view.settings.classes) > MAX_WINDOW_MATRIX_CLASSES
        known = self._used.setdefault(key, self._earlier.get(key, {}))
        return _CachedPeriod(known, partial(Summaries, view, stats, is_total))

    def drop_unused(self) -> None:
        """Forgets the periods that were not asked for since the last call. Call it after each report."""
        self._earlier, self._used = self._used, {}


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
