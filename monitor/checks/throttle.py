"""Decides when a check may reuse a window's figures instead of comparing that window again.

A long window hardly changes between two checks. For example, a 24h window is compared only every 3 hours, unless it is
close to an alert, its baseline has changed, or many late events have arrived.
"""

from collections.abc import Hashable
from typing import Any, Generic

from monitor.checks.base import BaselineCheck, Figures
from monitor.windows.view import ModelView

REVISED_SHARE = 0.1
"""A window is compared again at once when the late events in mature buckets reach this share of its predictions."""
MAX_THROTTLED_DAYS = 4
"""A longer window is compared as often as one of this many days."""


class EvalThrottle(Generic[Figures]):
    """Keeps a check's figures, so that a long window is compared less often than a short one.

    Figures that are near an alert are never reused, so no alert is raised on old figures.
    """

    def __init__(self, check: BaselineCheck[Any, Figures]) -> None:
        self._check = check
        # By the window's length: the figures, their cache key, and the `ModelView.revised` up to which they are valid.
        self._kept: dict[int, tuple[list[Figures], Hashable, float]] = {}

    def reusable(self, view: ModelView, revision: int) -> dict[int, list[Figures]]:
        """Returns the figures that are still fresh enough, given the `revision` of the check's baseline."""
        return {
            length: figures
            for length, (figures, cache_key, max_revised) in self._kept.items()
            if cache_key == self._cache_key(view, length, revision) and view.revised <= max_revised
        }

    def keep(self, view: ModelView, revision: int, length: int, figures: list[Figures]) -> None:
        """Remembers the figures that have just been computed for one window."""
        if any(each.is_near for each in figures):
            self._kept.pop(length, None)
            return
        configured = length if length in view.timing.windows.values() else max(view.timing.windows.values())
        size = float(view.window(configured, self._check.basis).stats.predictions.sum()) * length / configured
        self._kept[length] = figures, self._cache_key(view, length, revision), view.revised + REVISED_SHARE * size

    def _cache_key(self, view: ModelView, length: int, revision: int) -> Hashable:
        end = view.end(self._check.basis)
        if length not in view.timing.windows.values():
            return end // view.timing.day, revision  # Such a window ends on a whole day.
        stride = min(length, MAX_THROTTLED_DAYS * view.timing.day) // self._check.evals_per_window
        return end // stride, view.clock // stride, revision, view.is_final and end == view.now
