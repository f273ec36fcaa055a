"""Up to when the labels of every arm are complete."""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from monitor.arrays import Ints
from monitor.metrics.cells import Cells, Stat, stat_of
from monitor.metrics.changes import Changes
from monitor.windows.maturity import Maturity, MaturityState

MOST_REVISED = 0.01


class Horizon:
    """Each arm learns its own delays: among all traffic, those of a small and slow arm would go unseen."""

    def __init__(self, states: dict[int, MaturityState], make: Callable[[MaturityState], Maturity]) -> None:
        self._states, self._make = states, make
        self._arms = {arm: make(state) for arm, state in states.items()}

    def note_predictions(self, arm: Ints, arrivals: Ints) -> None:
        for each in np.unique(arm).tolist():
            if each not in self._arms:
                self._arms[each] = self._make(self._states.setdefault(each, MaturityState()))
            mine = arrivals[arm == each]
            self._arms[each].note_predictions(len(mine), int(mine[0]), int(mine[-1]))

    def note_outcomes(self, last_arrival: int) -> None:
        for maturity in self._arms.values():
            maturity.note_outcomes(last_arrival)

    def update(self, read: Callable[[int, int, int], Cells], clock: int) -> int | None:
        """`read` gives an arm's cells between two times. None while an arm's delay is being learned."""
        for arm, maturity in self._arms.items():
            maturity.update(partial(read, arm), clock)
        ends = [state.until for state in self._states.values()]
        return None if None in ends else min((end for end in ends if end is not None), default=None)


class Revisions:
    """Events that have just changed mature time. While history is being sent, one arm's may be in and another's not."""

    def __init__(self, within: int) -> None:
        self._within = within
        self._recent: deque[tuple[int, float]] = deque()

    def note(self, changes: Changes, horizon: int, clock: int) -> None:
        stats = stat_of(changes.keys)
        events = (changes.starts < horizon) & ((stats == Stat.PREDICTIONS) | (stats == Stat.DELAY))
        self._forget(clock)
        self._recent.append((clock, float(np.abs(changes.sums[0, events]).sum())))

    def are_few(self, mature: float, clock: int) -> bool:
        self._forget(clock)
        return sum(count for _, count in self._recent) <= MOST_REVISED * mature

    def _forget(self, clock: int) -> None:
        while self._recent and self._recent[0][0] < clock - self._within:
            self._recent.popleft()
