"""Keeps a model's clock, and decides when its next check is due.

A model's clock runs on arrival times. It follows the watermark of the input, so it equals the wall clock when the
daemon is caught up, and is behind the wall clock on a backlog. In a replay, events arrive at their own timestamps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from monitor.config.base import period
from monitor.config.limits import Limit
from monitor.config.sections import Timing
from monitor.core.arrays import Ints
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME, MINUTE, SECOND, ceil, floor
from monitor.store.state import StateStore

CHECKS_PER_WINDOW = 4
"""On a backlog, a window is checked at most this many times in its length."""
RECORDS_PER_CHECK = 300
"""On a backlog, a check waits for this many new predictions and outcome fields. Fewer rows seldom show a change."""
RECORDS_PER_LIMIT_CHECK = 30
"""A fixed limit needs no evidence beyond its `min_n` cases, so its check waits for only this many records."""
MAX_BACKLOG_STEP = DAY
"""While events keep arriving, a check runs at each multiple of this, however few they are."""
ROUND_TIMES = (6 * HOUR, HOUR)
"""A check that has waited for over half of such a period runs at the period's end, unless the records triple first.

Windows that end on the hour are read from fewer buckets, and recur at the same times of day.
"""
MAX_CATCH_UP_CHECKS = 100
"""The most checks that are spent on a period which has become mature all at once."""
LIVE_WITHIN = 10 * SECOND
"""A check that runs this soon after its due time is live, even if `check_every` is shorter."""
MAX_REST = MINUTE
"""An idle model's stages run at each multiple of this, so its stored clock lags the last commit by less than that."""


@dataclass(frozen=True)
class BatchTimes:
    """The times that come with a batch."""

    watermark: int
    """Every event that arrived before this time is in this batch or an earlier one. MIN_TIME if that is unknown."""
    wall: int | None = None
    """The wall clock, or None in a replay. Only a check close to this time is live, which lets a daemon notify."""
    confirmed_until: int = MAX_TIME
    """Nothing expires beyond this time. It is set while the daemon doubts a leap of the system clock."""


class Rest(NamedTuple):
    """How far an idle model's clock can move with nothing else to do. Both times are exclusive."""

    until: int = MIN_TIME  # the next check or bucket, on the model's clock
    next_expiry: int = MIN_TIME  # when the next id expires, on the confirmed clock

    def covers(self, times: BatchTimes) -> bool:
        return times.watermark < self.until and min(times.watermark, times.confirmed_until) < self.next_expiry


@dataclass
class Clock:
    """A model's clock, and the times and counts from which its checks are scheduled."""

    time: int = MIN_TIME
    last_check: int = MIN_TIME
    last_event: int = MIN_TIME  # the latest arrival time
    last_join: int = MIN_TIME  # `time` at the latest join, which is before `last_event` if that event was read ahead
    unchecked: int = 0  # records since the last check
    confirmed: int = MIN_TIME  # `time`, without a leap that no input has confirmed yet. Ids and buckets expire by this
    recheck_at: int = MAX_TIME  # when an alert that is pending or recovering needs its next check
    is_check_due: bool = False  # whether the clock stands at a check, with exactly the earlier events counted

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
        self.recheck_at, self.is_check_due = MAX_TIME, False


def load_clock(store: StateStore) -> Clock:
    clock = store.load("clock", Clock())
    if clock.confirmed == MIN_TIME:  # Format 1 stored no confirmed time.
        clock.confirmed = clock.time
    return clock


class Silence(NamedTuple):
    """The time since the last prediction, or since the last outcome."""

    since: int
    due: int  # the silence is too long unless an event arrives by this time, inclusive

    def next_overdue(self, queued: Ints, before: int) -> int:
        """Returns the `due` of the first silence that is too long, be it this one or one among the queued arrivals.

        Only the arrivals before `before` are searched, so a result after that time means nothing.
        """
        if self.due == MAX_TIME:
            return MAX_TIME
        allowed = self.due - self.since
        arrivals = np.concatenate([[self.since], queued[: queued.searchsorted(before)], [MAX_TIME]])
        return int(arrivals[(arrivals[1:] - arrivals[:-1] > allowed).argmax()]) + allowed


class _Pace(NamedTuple):
    """How often some windows need a check on a backlog."""

    records: int  # a check waits for this many new records
    step: int  # and then for a multiple of this
    max_wait: int  # it does not wait for records beyond a multiple of this
    round_to: tuple[int, ...] = ()  # see ROUND_TIMES


class Schedule:
    """Says when a model's checks are due, by the model's clock.

    Live checks run at each multiple of `check_every`. On a backlog, checks thin out with the data. With the default
    windows, they are 3 minutes apart in heavy traffic, 6 minutes at 2,000 labelled rows an hour, and a day at 24
    rows a day. Fixed limits, silences in the input, and alerts that are about to fire or end get further checks.
    """

    def __init__(self, clock: Clock, timing: Timing, limits: Sequence[Limit] = ()) -> None:
        self._clock = clock
        self._live_step = timing.check_every
        self._bucket = timing.bucket
        self._shortest_window = timing.shortest
        # Every row must fall into some window that is checked.
        longest = max(timing.windows.values())
        max_wait = MAX_BACKLOG_STEP if longest >= MAX_BACKLOG_STEP else longest // 2
        self._paces = [_Pace(RECORDS_PER_CHECK, self._step_within(timing.shortest), max_wait, ROUND_TIMES)]
        for limit in limits:
            step = self._step_within(period(limit.window) if limit.window else timing.shortest)
            records = min(limit.min_n, RECORDS_PER_LIMIT_CHECK)
            self._paces.append(_Pace(records, step, max_wait // CHECKS_PER_WINDOW))

    def live_from(self, wall: int | None) -> int:
        """Returns the time from which (inclusive) a check is live. Without a wall clock, no check is."""
        return MAX_TIME if wall is None else wall - max(self._live_step, LIVE_WITHIN)

    def next_check(self, queued: tuple[Ints, Ints], wall: int | None, silences: tuple[Silence, Silence]) -> int:
        """Returns when the next check is due.

        `queued` has the sorted arrival times that are still to be counted. Both it and `silences` give the predictions
        first, and then the outcome fields.
        """
        clock = self._clock
        soonest = max(clock.last_check + 1, clock.time)
        due = min(self.live_from(wall), clock.recheck_at)
        if due > soonest:
            due = min(due, *(self._paced_check(pace, queued, soonest) for pace in self._paces))
            due = min(due, self._silence_check(queued, silences, due))
        return ceil(max(soonest, due), self._live_step)

    def rest(self, next_expiry: int) -> Rest:
        """Returns how long the model can rest if no events come. `next_expiry` is when its next id expires."""
        clock = self._clock
        if clock.time == MIN_TIME:
            return Rest(MIN_TIME + 1, next_expiry)
        earliest_check = ceil(max(clock.last_check + 1, clock.time), self._live_step)
        edges = (ceil(clock.time + 1, step) for step in (self._bucket, MAX_REST))
        return Rest(min(earliest_check, *edges), next_expiry)

    def follow_alerts(self, pending: Sequence[tuple[int, int]], recovering: Sequence[int]) -> None:
        """Schedules a check for the alerts that the last check left undecided.

        `pending` has the start of each pending alert, and how long it must last to fire. Such an alert is checked
        CHECKS_PER_WINDOW times in that span. `recovering` has how long each alert that has just begun to recover must
        stay so to end.
        """
        now = self._clock.time
        times = [min(since + duration, now + self._step_within(duration)) for since, duration in pending]
        times += [now + duration for duration in recovering]
        self._clock.recheck_at = min(times, default=MAX_TIME)

    def skipped_window_ends(
        self, mature_before: int, mature_after: int | None, elapsed: int, count_records: Callable[[int, int], int]
    ) -> range:
        """Returns the ends of the mature windows that would go unchecked because maturity has outrun the clock.

        If a nightly batch of labels makes 24 busy hours mature within one check, a 1h window is also checked at 23 ends
        in between. `elapsed` is how far the clock has moved since the last check. `count_records` counts the
        predictions and outcomes of a range of event time.
        """
        if mature_after is None or mature_after - mature_before <= elapsed + self._shortest_window:
            return range(0)
        span = mature_after - mature_before
        step = max(span // MAX_CATCH_UP_CHECKS + 1, self._mean_step(span, count_records(mature_before, mature_after)))
        step = ceil(step, self._shortest_window)
        return range(mature_before + step, mature_after, step)

    def sweep(self, start: int, end: int, records: int) -> range:
        """Returns the times to check between `start` and `end`, both exclusive, at the end of a replay.

        The times are as far apart as on a backlog that has this many `records` in that period. If the period is longer
        than MAX_CATCH_UP_CHECKS shortest windows, they are at least one shortest window apart.
        """
        step = self._mean_step(end - start, records)
        if end - start > MAX_CATCH_UP_CHECKS * self._shortest_window:
            step = max(step, self._shortest_window)
        return range(ceil(start + 1, step), end, step)

    def _step_within(self, length: int) -> int:
        """Returns the least time between two checks of a window on a backlog. It is a multiple of `check_every`."""
        return max(self._live_step, floor(length // CHECKS_PER_WINDOW, self._live_step))

    def _mean_step(self, span: int, records: int) -> int:
        """Returns the time between the checks of a backlog whose `records` are spread evenly over `span`."""
        return min(
            ceil(max(min(span * pace.records // max(records, 1), pace.max_wait), 1), pace.step) for pace in self._paces
        )

    def _paced_check(self, pace: _Pace, queued: tuple[Ints, Ints], soonest: int) -> int:
        clock = self._clock
        # While no events arrive, the checks grow ever further apart, so that a gap of years costs few of them.
        quiet_since = clock.last_event if clock.last_event <= clock.last_check else clock.last_join
        quiet_for = clock.last_check - quiet_since if quiet_since != MIN_TIME else 0
        latest = max(floor(clock.last_check, pace.max_wait) + pace.max_wait, clock.last_check + quiet_for)
        enough = _time_after(pace.records - clock.unchecked, queued)
        if unit := next((unit for unit in pace.round_to if enough - clock.last_check > unit // 2), None):
            enough = min(ceil(enough, unit), _time_after(3 * pace.records - clock.unchecked, queued))
        return ceil(max(soonest, min(enough, latest)), pace.step)

    def _silence_check(self, queued: tuple[Ints, Ints], silences: tuple[Silence, Silence], before: int) -> int:
        """Returns the time just after a silence next becomes too long, or just after one that was too long has ended.

        The outcomes' silence is too long only once a prediction has come after their due time.
        """
        (predictions, outcomes), last_check = silences, self._clock.last_check
        if predictions.due < last_check:
            for_predictions = _first_after(MIN_TIME, queued[0])
        else:
            for_predictions = predictions.next_overdue(queued[0], before)
        if outcomes.due < min(last_check, predictions.since):
            for_outcomes = _first_after(MIN_TIME, queued[1])
        else:
            overdue = outcomes.next_overdue(queued[1], before)
            for_outcomes = predictions.since if overdue < predictions.since else _first_after(overdue, queued[0])
        return min(for_predictions, for_outcomes) + 1


def _first_after(instant: int, arrivals: Ints) -> int:
    at = arrivals.searchsorted(instant, side="right")
    return int(arrivals[at]) if at < len(arrivals) else MAX_TIME


def _time_after(count: int, queued: tuple[Ints, Ints]) -> int:
    """Returns the time just after the first `count` of the queued records have arrived, or MAX_TIME if too few are."""
    if count <= 0:
        return MIN_TIME
    ahead = np.concatenate([arrivals[:count] for arrivals in queued])
    return int(np.partition(ahead, count - 1)[count - 1]) + 1 if len(ahead) >= count else MAX_TIME
