"""Up to when the labels of every arm are complete."""

from collections.abc import Callable
from functools import partial

import numpy as np

from monitor.arrays import Ints
from monitor.metrics.cells import Cells
from monitor.windows.maturity import Maturity, MaturityState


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
