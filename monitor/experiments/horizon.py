"""Up to when the labels of every arm are complete."""

from collections.abc import Callable
from functools import partial

import numpy as np

from monitor.arrays import Ints
from monitor.experiments.allocation import Allocation
from monitor.experiments.contrast import FEWEST_CASES
from monitor.experiments.sheet import CONTROL
from monitor.metrics.cells import Cells
from monitor.times import DAWN, FOREVER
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

    def update(
        self, read: Callable[[int, int, int], Cells], traffic: Allocation, clock: int, confirmed: int = FOREVER
    ) -> int | None:
        """`read` gives an arm's cells between two times. None while an arm's delay is being learned."""
        for arm, maturity in self._arms.items():
            maturity.update(partial(read, arm), clock, confirmed)
        ends = {arm: until for arm, state in self._states.items() if (until := state.until) is not None}
        if self.learning(traffic) or not ends:
            return None
        # An arm whose last prediction is mature holds up no other.
        waiting = [arm for arm in _weighty(traffic) if traffic.predictions[traffic.starts >= ends[arm], arm].any()]
        return min(ends[arm] for arm in waiting) if waiting else max(ends.values())

    def rewind(self, now: int) -> int:
        """Returns the latest time that is still mature in any arm."""
        for maturity in self._arms.values():
            maturity.rewind(now)
        return max((state.until for state in self._states.values() if state.until is not None), default=DAWN)

    def learning(self, traffic: Allocation) -> list[int]:
        return [arm for arm in _weighty(traffic) if self._states[arm].until is None]

    def lag_at_end(self, total: Cells) -> int:
        return self._make(MaturityState()).lag_at_end(total.pooled())


def _weighty(traffic: Allocation) -> list[int]:
    """A challenger with too few predictions to be tested, such as a stray version, is not waited for."""
    counts = enumerate(traffic.predictions.sum(axis=0))
    return [arm for arm, count in counts if count >= (1 if arm == CONTROL else FEWEST_CASES)]
