"""How much of an experiment's mature data has changed after it was looked at."""

from collections import deque

import numpy as np

from monitor.arrays import Floats
from monitor.experiments.sheet import FIRST_METRIC
from monitor.metrics.cells import CELL_MASK, SEGMENT_SHIFT, stat_of
from monitor.metrics.changes import Changes
from monitor.metrics.measures import ZERO

UNSETTLED = 0.01
"""While history is being sent, one arm's may be in and another's not."""
REWRITTEN = 0.1
"""Past this, what earlier looks showed was of other data."""


class Revisions:
    def __init__(self, recent: int) -> None:
        self._recent = recent
        self._latest: deque[tuple[int, Floats]] = deque()
        self._since_look = np.zeros(2)

    def note(self, changes: Changes, horizon: int, clock: int) -> None:
        revised = _cases(changes.where(changes.starts < horizon))
        self._forget(clock)
        self._latest.append((clock, revised))
        self._since_look += revised

    def are_settled(self, mature: Changes, clock: int) -> bool:
        self._forget(clock)
        return bool(np.all(sum(revised for _, revised in self._latest) <= UNSETTLED * _cases(mature)))

    def take_rewritten(self, mature: Changes) -> bool:
        """Since the last call."""
        revised, self._since_look = self._since_look, np.zeros(2)
        return bool(np.any(revised > REWRITTEN * _cases(mature)))

    def _forget(self, clock: int) -> None:
        while self._latest and self._latest[0][0] < clock - self._recent:
            self._latest.popleft()


def _cases(changes: Changes) -> Floats:
    """All of them, and those that are not zero: where sales are rare, a few are a large revision."""
    counts = np.abs(changes.sums[0]) * (stat_of(changes.keys) >= FIRST_METRIC) * (changes.keys >> SEGMENT_SHIFT == 0)
    return np.array([counts.sum(), counts[changes.keys & CELL_MASK != ZERO].sum()])
