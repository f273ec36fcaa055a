"""A model's clock, and when its next check is due."""

from dataclasses import dataclass

from monitor.config.sections import Timing
from monitor.core.arrays import Ints
from monitor.core.times import MAX_TIME, MIN_TIME, SECOND, ceil, floor

CHECKS_PER_WINDOW = 4
EVENTS_PER_CHECK = 30
MAX_STEPS_IN_A_LEAP = 100
LIVE_WITHIN = 10 * SECOND
"""A check this soon after its time is on time, even where `check_every` is shorter."""


@dataclass
class Clock:
    time: int = MIN_TIME
    last_check: int = MIN_TIME
    last_event: int = MIN_TIME
    last_join: int = MIN_TIME  # `time` when that event was joined, which is earlier if it was read ahead
    unchecked: int = 0  # events since the last check
    confirmed: int = MIN_TIME  # `time`, without a leap that no input has confirmed yet. Ids and buckets expire by this

    def rewind(self, now: int) -> None:
        self.time, self.confirmed = min(self.time, now), min(self.confirmed, now)
        self.last_join = min(self.last_join, now)
        self.last_check, self.last_event = min(self.last_check, now), min(self.last_event, now)


class Schedule:
    """Live, a check runs at each multiple of `check_every`. On a backlog they thin out with the data."""

    def __init__(self, clock: Clock, timing: Timing) -> None:
        self._clock = clock
        self._every = timing.check_every
        self._step = max(self._every, floor(timing.shortest // CHECKS_PER_WINDOW, self._every))
        self._shortest = timing.shortest
        self._patience = timing.longest // CHECKS_PER_WINDOW

    def live_from(self, wall: int | None) -> int:
        return MAX_TIME if wall is None else wall - max(self._every, LIVE_WITHIN)

    def next_check(self, coming: tuple[Ints, ...], wall: int | None, deadline: int) -> int:
        """`coming` has the sorted arrivals of the events that are not taken yet; predictions are due by `deadline`."""
        clock = self._clock
        soonest = max(clock.last_check + 1, clock.time)
        lacking = EVENTS_PER_CHECK - clock.unchecked
        ahead = sorted(arrival for arrivals in coming for arrival in arrivals[: max(lacking, 0)].tolist())
        enough = MIN_TIME  # when enough events for a check will have come
        if lacking > 0:
            enough = ahead[lacking - 1] + 1 if len(ahead) >= lacking else MAX_TIME
        # In a silence the checks grow ever further apart, so that a gap of years costs few.
        quiet_since = clock.last_event if clock.last_event <= clock.last_check else clock.last_join
        silence = clock.last_check - quiet_since if quiet_since != MIN_TIME else 0
        anyway = clock.last_check + max(self._patience, silence)
        backlog = ceil(max(soonest, min(enough, anyway)), self._step)
        if clock.last_check <= deadline < (coming[0][0] if len(coming[0]) else MAX_TIME):
            backlog = min(backlog, ceil(max(soonest, deadline + 1), self._every))
        return min(backlog, ceil(max(soonest, self.live_from(wall)), self._every))

    def skipped(self, before: int, after: int | None, elapsed: int) -> range:
        """Where else mature windows must end, when maturity has leapt ahead of the clock, as after a nightly batch."""
        if after is None or after - before <= elapsed + self._shortest:
            return range(0)
        step = ceil((after - before) // MAX_STEPS_IN_A_LEAP + 1, self._shortest)
        return range(before + step, after, step)

    def sweep(self, start: int, end: int) -> range:
        """The times to check between two: as on a backlog, or over a long stretch once in the shortest window."""
        step = self._step if end - start <= MAX_STEPS_IN_A_LEAP * self._shortest else max(self._step, self._shortest)
        return range(ceil(start + 1, step), end, step)
