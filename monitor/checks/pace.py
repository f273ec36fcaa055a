"""Comparing a long window less often than a short one, and a quiet one less often than one near its limit."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from monitor.config.model import Basis
from monitor.windows.baseline import Baseline
from monitor.windows.view import View

T = TypeVar("T")
CLOSELY, OFTEN, SELDOM = 24, 8, 2
"""Looks in the length of a window."""


class _Look(NamedTuple):
    end: int
    clock: int
    revision: int
    looks: int


class Pace(Generic[T]):
    """`looks` is for a window whose last comparison was not `near` an alert."""

    def __init__(
        self,
        baseline: Baseline,
        basis: Basis,
        looks: int,
        compare: Callable[[View, int], T | None],
        near: Callable[[T], bool],
    ) -> None:
        self._baseline = baseline
        self._basis = basis
        self._looks = looks
        self._compare = compare
        self._near = near
        self._last: dict[int, tuple[_Look, T | None]] = {}

    def comparisons(self, view: View, closely: bool) -> list[T]:
        """One for each window that can be compared, made anew when the window or the clock has moved on enough."""
        now = _Look(view.end(self._basis), view.clock, self._baseline.revision, self._looks)
        for length in view.timing.windows.values():
            last, _ = self._last.get(length, (None, None))
            if last is None or view.is_final or _is_due(last, now, length // (CLOSELY if closely else last.looks)):
                found = self._compare(view, length)
                near = found is not None and self._near(found)
                self._last[length] = now._replace(looks=CLOSELY) if near else now, found
        return [found for _, found in self._last.values() if found is not None]


def _is_due(last: _Look, now: _Look, stride: int) -> bool:
    moved = last.end // stride != now.end // stride or last.clock // stride != now.clock // stride
    return moved or last.revision != now.revision
