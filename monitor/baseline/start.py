"""Follows a model's first traffic, to find where the baseline of its inputs should start.

The baseline starts with the live traffic, without any trial requests that came before it. If predictions with earlier
dates are sent too, history.py decides whether they take its place. Predictions that end up before the baseline are
*left out* of it, with a note in the report. placement.py makes each move that is found here.

All times are event times unless they are called `clock`. A range includes its start and excludes its end.
"""

from collections.abc import Iterator

import msgspec
import numpy as np

from monitor.aggregates.statistics import Stat
from monitor.baseline.history import Traffic, start_beside_live, start_without_live
from monitor.baseline.period import Period
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Ints
from monitor.core.times import DAY, MAX_TIME, MIN_TIME, floor, iso
from monitor.windows.activity import VersionActivity
from monitor.windows.buckets import Buckets, Pin
from monitor.windows.health import MIN_START_EVENTS

CANDIDATES = "candidates"
"""The pin that keeps all traffic while history can still move the baseline. It exists only if there is history."""
LEFT_OUT = "left out"
"""The pin that keeps the predictions before the baseline, so that they can be counted for the note, and reset to."""
MAX_WARMUP_TRAFFIC, WARMUP_RATIO = 1000, 10
"""A baseline of under 1,000 predictions is warm-up traffic, if the next period has 10 times as many."""
RESTART_GAP = 2
"""Traffic that stops within its baseline, and resumes over this many baselines later, becomes history."""


class BaselinesState(msgspec.Struct):
    """Where the baselines lie, and what is needed to place them. This is a stored document."""

    periods: dict[str, Period] = msgspec.field(default_factory=dict)  # by the baseline's name
    earliest: list[int] = msgspec.field(default_factory=list)  # the first MIN_START_EVENTS live predictions' times
    first_outcome: int = MAX_TIME
    was_reset: bool = False
    not_before: int = MIN_TIME  # a baseline that was fixed, and is reviewed after a gap, can only move forwards
    # The next three fields serve to recognise warm-up traffic. `warmup_traffic` counts the first period of live
    # predictions, until it reaches MAX_WARMUP_TRAFFIC. `resumed` is the time of the first prediction after that period.
    # `later_traffic` counts the predictions in a period of the same length from `resumed`.
    warmup_traffic: int = msgspec.field(default=0, name="inside")
    resumed: int = MAX_TIME
    later_traffic: int = msgspec.field(default=0, name="after")


class StartFinder:
    """Finds the start of one model's baseline. In each method, `period` is where the inputs' baseline lies so far."""

    def __init__(
        self, state: BaselinesState, settings: ModelSettings, buckets: Buckets, activity: VersionActivity
    ) -> None:
        self._state = state
        self._settings = settings
        self._length = settings.timing.baseline
        self._buckets = buckets
        self._activity = activity
        self._last = activity.last  # the time of the latest prediction before the batch that is being followed
        self._traffic: Traffic | None = None  # is read from the buckets when history is first judged

    def follow(self, period: Period, predictions: Array, clock: int) -> tuple[int, int] | None:
        """Returns where the baseline should start after some more predictions, or None if it is fixed.

        The second value is a time on the model's clock. The baseline stays movable for one length from that time.
        """
        state, times = self._state, predictions["ts"]
        self._reopen_after_gap(period, times, clock)
        self._last = self._activity.last
        if clock >= period.movable_until and (len(state.earliest) >= MIN_START_EVENTS or self._is_history(period)):
            self._traffic = None
            return None

        began = period.movable_until - self._length  # on the model's clock
        is_live = times >= min(floor(began, period.resolution), self._live_start(period))
        state.earliest = np.sort(np.append(times[is_live], state.earliest).astype(np.int64))[:MIN_START_EVENTS].tolist()
        live_start = self._live_start(period)
        if is_live.all() and CANDIDATES not in self._buckets.pins:
            return live_start, clock

        self._traffic = (self._traffic or Traffic.read(self._buckets, period.resolution)).plus(predictions)
        traffic = self._traffic.where(self._traffic.starts >= state.not_before)
        self._pin_candidates(period)
        # Moving among the history does not extend the time in which the period can move.
        if len(state.earliest) < MIN_START_EVENTS:
            return min(start_without_live(traffic, period), live_start), began
        live_since = min(began, self._activity.last)
        serving = [version for version, span in self._activity.versions.items() if span.last >= live_since]
        return start_beside_live(traffic, period, live_start, serving), began

    def end_of_warmup(self, period: Period, times: Ints) -> int | None:
        """Returns, once, where far larger traffic begins after a baseline of a few trial requests. Otherwise None."""
        state = self._state
        if state.warmup_traffic >= MAX_WARMUP_TRAFFIC or self._is_history(period):
            return None
        state.warmup_traffic += int(np.count_nonzero((times >= period.start) & (times < period.end)))
        later = times[times >= period.end]
        if state.warmup_traffic >= MAX_WARMUP_TRAFFIC or not len(later):
            return None
        state.resumed = min(state.resumed, int(later.min()))
        state.later_traffic += int(np.count_nonzero(later < state.resumed + period.length))
        if state.later_traffic < max(WARMUP_RATIO * state.warmup_traffic, MIN_START_EVENTS):
            return None
        state.warmup_traffic, state.earliest = MAX_WARMUP_TRAFFIC, [state.resumed] * MIN_START_EVENTS
        return state.resumed

    def pin_left_out(self, period: Period, clock: int) -> None:
        """Keeps the buckets before the baseline, until `retention` has passed since the baseline was fixed."""
        if self._activity.first >= period.start:
            self._buckets.pins.pop(LEFT_OUT, None)
        elif clock < period.movable_until + self._settings.retention:
            self._buckets.pins[LEFT_OUT] = Pin(self._first_day(period), period.start, period.resolution)

    def release_pins(self, period: Period, confirmed: int = MAX_TIME) -> None:
        """Removes the pins that are no longer needed at a time on the model's confirmed clock, by default all."""
        if confirmed >= period.movable_until:
            self._buckets.pins.pop(CANDIDATES, None)
            self._traffic = None
        if confirmed >= period.movable_until + self._settings.retention:
            self._buckets.pins.pop(LEFT_OUT, None)

    def notes(self) -> Iterator[str]:
        """Yields a note if predictions that are older than the baseline are left out of it."""
        if not (pin := self._buckets.pins.get(LEFT_OUT)):
            return
        count = round(self._buckets.sliding_sum(LEFT_OUT, pin.start, pin.end, pinned=True).total(Stat.PREDICTIONS))
        if count:
            subject = "1 prediction is" if count == 1 else f"{count:,} predictions are"
            yield (
                f"{subject} left out of the baseline, which starts at {iso(pin.end)}. The oldest is dated "
                f"{iso(self._activity.first)}. Older traffic is left out if it is too sparse, is of another version, "
                "is decades old, or is sent after the baseline is fixed. To use it, run `baseline reset --from TIME`."
            )

    def restart(self, period: Period, start: int | None) -> None:
        """Takes the traffic to begin at `start`, after its first part was removed. None means that none is left."""
        state = self._state
        self.release_pins(period)
        state.earliest = [] if start is None else [start] * MIN_START_EVENTS
        state.warmup_traffic = 0 if start is None else MAX_WARMUP_TRAFFIC
        state.not_before, state.resumed, state.later_traffic = MIN_TIME, MAX_TIME, 0

    def rewind(self, now: int) -> None:
        """Forgets what a wrong clock has put after `now`."""
        self._last = min(self._last, now)

    def _live_start(self, period: Period) -> int:
        """Returns where the live traffic starts, or MAX_TIME if there has been none."""
        earliest = self._state.earliest
        # Ignore stray predictions that are over a period's length before the last time in `earliest`.
        starts = (floor(time, period.resolution) for time in earliest if time > earliest[-1] - self._length)
        return next(starts, MAX_TIME)

    def _is_history(self, period: Period) -> bool:
        return period.start < self._live_start(period)

    def _reopen_after_gap(self, period: Period, times: Ints, clock: int) -> None:
        """Treats the traffic so far as history, if it ended within the baseline and `times` resume long after it.

        In a replay or a backlog, a batch with a wrong date comes first, and looks live until the real traffic follows.
        """
        state = self._state
        if self._last >= period.end or self._activity.last < period.end:
            return
        last = int(times[times < period.end].max(initial=self._last))
        resumed = int(times[times >= period.end].min(initial=self._activity.last))
        is_fixed = max(clock, resumed) >= period.movable_until
        has_started = len(state.earliest) + np.count_nonzero(times < period.end) >= MIN_START_EVENTS
        if is_fixed and resumed > last + RESTART_GAP * self._length and (has_started or self._is_history(period)):
            period.movable_until = max(clock, resumed) + self._length
            state.earliest, state.warmup_traffic, state.not_before = [], 0, period.start
            self._traffic = None
            self._pin_candidates(period)

    def _pin_candidates(self, period: Period) -> None:
        end = period.movable_until + period.length + self._settings.labels.wait
        self._buckets.pins[CANDIDATES] = Pin(self._first_day(period), end, period.resolution)

    def _first_day(self, period: Period) -> int:
        """Returns where a pin must start to keep the oldest prediction's bucket at every resolution."""
        return floor(floor(self._activity.first, DAY), period.resolution)
