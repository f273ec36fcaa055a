"""Keeps a model's clock, and decides when its next check is due.

A model's clock runs on arrival times. It follows the watermark of the input, so it equals the wall clock when the
daemon is caught up, and is behind the wall clock on a backlog. In a replay, events arrive at their own timestamps.
"""

from dataclasses import dataclass

from monitor.config.sections import Timing
from monitor.core.arrays import Ints
from monitor.core.times import MAX_TIME, MIN_TIME, SECOND, ceil, floor
from monitor.store.state import StateStore

CHECKS_PER_WINDOW = 4
"""On a backlog, checks run at most this many times per shortest window. While events keep arriving, they run at least
this many times per longest window."""
EVENTS_PER_CHECK = 30
"""On a backlog, a check waits for this many new records, but no longer than CHECKS_PER_WINDOW allows."""
MAX_CATCH_UP_CHECKS = 100
"""The most checks that are spent on a period which has become mature all at once."""
LIVE_WITHIN = 10 * SECOND
"""A check that runs this soon after its due time is live, even if `check_every` is shorter."""


@dataclass(frozen=True)
class BatchTimes:
    """The times that come with a batch."""

    watermark: int
    """Every event that arrived before this time is in this batch or an earlier one. MIN_TIME if that is unknown."""
    wall: int | None = None
    """The wall clock, or None in a replay. Only a check close to this time is live, which lets a daemon notify."""
    confirmed_until: int = MAX_TIME
    """Nothing expires beyond this time. It is set while the daemon doubts a leap of the system clock."""


@dataclass
class Clock:
    """A model's clock, and the times and counts from which its checks are scheduled."""

    time: int = MIN_TIME
    last_check: int = MIN_TIME
    last_event: int = MIN_TIME  # the latest arrival time
    last_join: int = MIN_TIME  # `time` at the latest join, which is before `last_event` if that event was read ahead
    unchecked: int = 0  # records since the last check
    confirmed: int = MIN_TIME  # `time`, without a leap that no input has confirmed yet. Ids and buckets expire by this

    def count_records(self, count: int, last_arrival: int) -> None:
        """Records that `count` predictions and outcome fields have just been joined."""
        if count:
            self.unchecked += count
            self.last_join, self.last_event = self.time, max(self.last_event, last_arrival)

    def rewind(self, now: int) -> None:
        """Moves every time that is after `now` back to `now`."""
        self.time, self.confirmed = min(self.time, now), min(self.confirmed, now)
        self.last_join = min(self.last_join, now)
        self.last_check, self.last_event = min(self.last_check, now), min(self.last_event, now)


def load_clock(store: StateStore) -> Clock:
    clock = store.load("clock", Clock())
    if clock.confirmed == MIN_TIME:  # Format 1 stored no confirmed time.
        clock.confirmed = clock.time
    return clock


class Schedule:
    """Says when a model's checks are due, by the model's clock.

    Live checks run at each multiple of `check_every`. On a backlog, checks are further apart, and thin out with the
    data. With windows of 1h and 24h, they run every 15 minutes in heavy traffic, and every 6 hours in a trickle.
    """

    def __init__(self, clock: Clock, timing: Timing) -> None:
        self._clock = clock
        self._live_step = timing.check_every
        self._backlog_step = max(self._live_step, floor(timing.shortest // CHECKS_PER_WINDOW, self._live_step))
        self._max_backlog_step = timing.longest // CHECKS_PER_WINDOW
        self._shortest_window = timing.shortest

    def live_from(self, wall: int | None) -> int:
        """Returns the time from which (inclusive) a check is live. Without a wall clock, no check is."""
        return MAX_TIME if wall is None else wall - max(self._live_step, LIVE_WITHIN)

    def next_check(self, queued: tuple[Ints, Ints], wall: int | None, predictions_due: int) -> int:
        """Returns when the next check is due.

        `queued` has the sorted arrival times of the predictions and of the outcome fields that are still to be counted.
        If no prediction arrives by `predictions_due` (inclusive), a check runs just after it, to notice the gap.
        """
        clock = self._clock
        soonest = max(clock.last_check + 1, clock.time)
        # While no events arrive, the checks grow ever further apart, so that a gap of years costs few of them.
        quiet_since = clock.last_event if clock.last_event <= clock.last_check else clock.last_join
        quiet_for = clock.last_check - quiet_since if quiet_since != MIN_TIME else 0
        latest = clock.last_check + max(self._max_backlog_step, quiet_for)
        on_backlog = ceil(max(soonest, min(self._enough_events_at(queued), latest)), self._backlog_step)
        next_prediction = queued[0][0] if len(queued[0]) else MAX_TIME
        if clock.last_check <= predictions_due < next_prediction:
            on_backlog = min(on_backlog, ceil(max(soonest, predictions_due + 1), self._live_step))
        return min(on_backlog, ceil(max(soonest, self.live_from(wall)), self._live_step))

    def skipped_window_ends(self, mature_before: int, mature_after: int | None, elapsed: int) -> range:
        """Returns the ends of the mature windows that would go unchecked because maturity has outrun the clock.

        If a nightly batch of labels makes 24 hours mature within one check, a 1h window is also checked at 23 ends in
        between. `elapsed` is how far the clock has moved since the last check.
        """
        if mature_after is None or mature_after - mature_before <= elapsed + self._shortest_window:
            return range(0)
        step = ceil((mature_after - mature_before) // MAX_CATCH_UP_CHECKS + 1, self._shortest_window)
        return range(mature_before + step, mature_after, step)

    def sweep(self, start: int, end: int) -> range:
        """Returns the times to check between `start` and `end`, both exclusive, at the end of a replay.

        The times are as far apart as the checks on a busy backlog. If the period is longer than MAX_CATCH_UP_CHECKS
        shortest windows, they are at least one shortest window apart.
        """
        step = self._backlog_step
        if end - start > MAX_CATCH_UP_CHECKS * self._shortest_window:
            step = max(step, self._shortest_window)
        return range(ceil(start + 1, step), end, step)

    def _enough_events_at(self, queued: tuple[Ints, Ints]) -> int:
        """Returns when EVENTS_PER_CHECK records will have arrived since the last check, as far as the queue shows."""
        lacking = EVENTS_PER_CHECK - self._clock.unchecked
        if lacking <= 0:
            return MIN_TIME
        ahead: list[int] = sorted(arrival for arrivals in queued for arrival in arrivals[:lacking].tolist())
        return ahead[lacking - 1] + 1 if len(ahead) >= lacking else MAX_TIME
