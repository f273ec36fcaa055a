"""Comparing a long window less often than a short one, unless it is near an alert."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from monitor.baseline.period import Baseline
from monitor.config.limits import Basis
from monitor.windows.view import ModelView

T = TypeVar("T")
EVALS_PER_WINDOW, SLOW_EVALS_PER_WINDOW = 8, 2
"""Looks in the length of a window."""
REVISED_SHARE = 0.1
"""A window is compared again at once when events for time that is already mature reach this share of its size."""


class EvalThrottle(Generic[T]):
    """A comparison that is `near` an alert is made anew at each check, so no alert is raised on an old one."""

    def __init__(
        self,
        baseline: Baseline,
        basis: Basis,
        looks: int,
        compare: Callable[[ModelView, int], T | None],
        near: Callable[[T], bool],
    ) -> None:
        self._baseline = baseline
        self._basis = basis
        self._looks = looks
        self._compare = compare
        self._near = near
        self._last: dict[int, tuple[Hashable, T | None]] = {}
        self._stale_at: dict[
            int, float
        ] = {}  # the value of `ModelView.revised` beyond which a comparison is out of date

    def comparisons(self, view: ModelView) -> list[T]:
        """One for each window that can be compared."""
        for length in view.timing.windows.values():
            stride, end = length // self._looks, view.end(self._basis)
            stamp = end // stride, view.clock // stride, self._baseline.revision, view.is_final and end == view.now
            if self._last.get(length, [None])[0] != stamp or view.revised > self._stale_at[length]:
                found = self._compare(view, length)
                self._last[length] = None if found is not None and self._near(found) else stamp, found
                size = view.window(length, self._basis).sample.predictions.sum()
                self._stale_at[length] = view.revised + REVISED_SHARE * float(size)
        return [found for _, found in self._last.values() if found is not None]
