"""Decides whether an experiment's data is complete enough for an analysis to be recorded.

A recorded p-value does not rise again when more data comes, so an analysis must not be recorded on incomplete data.
`ArmMaturity` says up to when the labels of every arm are complete. `RevisionTracker` notices when data that seemed
complete changes after all. If much of that data changes, the experiment drops its evidence.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.aggregates.deltas import CellDeltas
from monitor.core.arrays import Floats, Ints
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.experiments.allocation import Allocation
from monitor.experiments.cells import CONTROL, holds_metric
from monitor.experiments.contrast import MIN_CASES
from monitor.stats.linearization import ZERO
from monitor.windows.maturity import Maturity, MaturityState

MAX_RECENTLY_REVISED = 0.01
"""An analysis is not recorded if more than this share of the mature cases has just changed.

While history is being sent, one arm's sales may have arrived and the other's not, which would look like a sure winner.
"""
MAX_REVISED = 0.1
"""The evidence is dropped if more than this share of the mature cases has changed since the last recorded analysis.

After a faulty batch of labels is corrected, the earlier p-values describe data that no longer exists.
"""


class ArmMaturity:
    """Learns each arm's own label delay, and says up to when all arms are mature.

    The model's maturity waits for 99% of all labels. That overlooks a challenger with 0.9% of the traffic whose labels
    take 6 hours longer, and the challenger would be judged on its fastest labels alone.
    """

    def __init__(self, states: dict[int, MaturityState], new_maturity: Callable[[MaturityState], Maturity]) -> None:
        self._states = states
        self._new_maturity = new_maturity
        self._by_arm = {arm: new_maturity(state) for arm, state in states.items()}

    def record_predictions(self, arms: Ints, arrivals: Ints) -> None:
        """Takes the arm and the arrival time of some new predictions, in order of arrival."""
        for arm in np.unique(arms).tolist():
            if arm not in self._by_arm:
                self._by_arm[arm] = self._new_maturity(self._states.setdefault(arm, MaturityState()))
            times = arrivals[arms == arm]
            self._by_arm[arm].record_predictions(len(times), int(times[0]), int(times[-1]))

    def record_outcomes(self, last_arrival: int) -> None:
        for maturity in self._by_arm.values():
            maturity.record_outcomes(last_arrival)

    def update(
        self, read_arm: Callable[[int, int, int], Cells], traffic: Allocation, clock: int, confirmed: int = MAX_TIME
    ) -> int | None:
        """Returns the exclusive end of the event time that is mature in all arms, or None while a delay is unknown.

        `read_arm` gives an arm's cells between two times. `clock` and `confirmed` are as for `Maturity.update`.
        """
        for arm, maturity in self._by_arm.items():
            maturity.update(partial(read_arm, arm), clock, confirmed)
        ends = {arm: until for arm, state in self._states.items() if (until := state.until) is not None}
        if self.still_learning(traffic) or not ends:
            return None
        # An arm whose last prediction is mature, such as one that has been switched off, holds up no other arm.
        immature = [
            arm for arm in _awaited_arms(traffic) if traffic.predictions[traffic.starts >= ends[arm], arm].any()
        ]
        return min(ends[arm] for arm in immature) if immature else max(ends.values())

    def rewind(self, now: int) -> int:
        """Moves each arm back to a clock of `now`. Returns the latest time that is still mature in any arm."""
        for maturity in self._by_arm.values():
            maturity.rewind(now)
        return max((state.until for state in self._states.values() if state.until is not None), default=MIN_TIME)

    def still_learning(self, traffic: Allocation) -> list[int]:
        """Returns the awaited arms whose label delay is not known yet."""
        return [arm for arm in _awaited_arms(traffic) if self._states[arm].until is None]

    def lag_at_end(self, total: Cells) -> int:
        """Returns how much time to hold back at the end of a replay, for the business values that may still come."""
        return self._new_maturity(MaturityState()).lag_at_end(total.pooled())


def _awaited_arms(traffic: Allocation) -> list[int]:
    """Returns the arms whose labels the experiment waits for.

    A challenger with too few predictions to be tested is left out, so that a stray version delays no other arm.
    """
    counts = enumerate(traffic.predictions.sum(axis=0))
    return [arm for arm, count in counts if count >= (1 if arm == CONTROL else MIN_CASES)]


class RevisionTracker:
    """Measures how much of the mature data changes. A change is recent for the duration `recent`."""

    def __init__(self, recent: int) -> None:
        self._recent = recent
        self._recent_revisions: deque[tuple[int, Floats]] = deque()
        self.reset()

    def add(self, deltas: CellDeltas, mature_until: int, clock: int) -> None:
        revised = _count_cases(deltas.where(deltas.starts < mature_until))
        self._expire(clock)
        self._recent_revisions.append((clock, revised))
        self._since_reset += revised

    def is_settled(self, mature: CellDeltas, clock: int) -> bool:
        """Says whether so little has changed recently that an analysis of the `mature` cells may be recorded."""
        self._expire(clock)
        recent = sum(revised for _, revised in self._recent_revisions)
        return bool(np.all(recent <= MAX_RECENTLY_REVISED * _count_cases(mature)))

    def is_rewritten(self, mature: CellDeltas) -> bool:
        """Says whether so much has changed since the last `reset` that the earlier evidence no longer holds."""
        return bool(np.any(self._since_reset > MAX_REVISED * _count_cases(mature)))

    def reset(self) -> None:
        self._since_reset = np.zeros((2, 2))

    def _expire(self, clock: int) -> None:
        while self._recent_revisions and self._recent_revisions[0][0] < clock - self._recent:
            self._recent_revisions.popleft()


def _count_cases(cells: CellDeltas) -> Floats:
    """Returns two counts of the cases that are added or subtracted: all of them, and those that are not zero.

    Either count can exceed a limit. Among 100,000 visits with 200 sales, 50 more sales are a large revision.
    Each count is given by rows and by weight, since a corrected weight changes no number of rows.
    """
    counted, cases = holds_metric(cells) & cells.is_overall, cells.cases
    sizes = np.abs([cases.count[counted], cases.weight[counted]])
    return np.array([sizes.sum(axis=1), sizes @ (cells.cell[counted] != ZERO)])
