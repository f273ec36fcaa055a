"""Tracks how a model's events arrive: their silences, the share that is late or rejected, and the producers' clocks.

The pipeline records every batch in an `IngestHealth`. The checks in `monitor.checks.arrivals` judge that record, and
the report has a note if the predictions' timestamps are steadily off.

A *silence* is the gap between two arrivals. A silence that is too long is an *outage*, and any other is *normal*. Times
here are times of arrival, not the events' own timestamps.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np

from monitor.config.sections import BASELINE_STAGES, Timing
from monitor.core.arrays import Ints, run_ends
from monitor.core.times import DAY, HOUR, MIN_TIME, MINUTE, SECOND, WEEK, about, floor

MIN_START_EVENTS = 30
"""Fewer events than this, long before the rest, do not count as the start of the traffic. They may be a smoke test."""
DAYS_REMEMBERED = 35
"""For how many days the longest normal silence is kept."""
MIN_SILENCE = 15 * MINUTE
"""A shorter silence is never too long, unless the model's shortest window is shorter still."""
MEAN_GAPS = 15
"""A silence may last this many mean gaps. Random arrivals leave a gap so long once in three million."""
NIGHT = 4 * HOUR
"""Traffic with a normal silence of this length is taken to pause at night."""
WEEKEND, HOLIDAYS = 2 * DAY, 2 * DAY + 6 * HOUR
"""A normal silence as long as WEEKEND may be longer by HOLIDAYS, as at Easter, when two days off join a weekend."""
_FIRST_SATURDAY = 2 * DAY
"""The Unix epoch was a Thursday, so the first Saturday began two days later."""

ERROR_RATE_STEPS = 12
"""A rolling error rate is counted in this many steps per span, and expires one step at a time."""

ERROR_DAYS_REMEMBERED = 28
"""For how many days with events a `DailyErrorRate` is kept."""
USUAL_DAYS = 3
"""An error rate is usual once this many of the remembered days have reached it."""

OFFSET_SAMPLE_SIZE = 100
MIN_OFFSET_SHARE, MIN_OFFSET_COUNT = 0.2, 20
"""A note needs at least this share, and this number, of the sampled predictions to be off in one direction."""
MAX_TOLERATED_OFFSET = 15 * MINUTE
MAX_OFFSET_IQR = 10 * MINUTE
"""A wrong clock is off by a steady amount. Backfilled events are behind too, but their offsets vary more."""


class ArrivalStats(msgspec.Struct):
    """The arrivals of one kind of event, and the silences between them."""

    first: int = MIN_TIME
    last: int = MIN_TIME
    count: int = 0
    # The longest normal silence that ended on each day, by the day's number.
    normal_silences: dict[int, int] = msgspec.field(default_factory=dict, name="normal")
    outage: tuple[int, int] = (MIN_TIME, MIN_TIME)  # the start and end of the latest silence that was too long

    def record(self, arrivals: Ints, timing: Timing) -> None:
        """Records some sorted times of arrival, and learns from the silences between them."""
        if self.first == MIN_TIME:
            self.first = self.last = int(arrivals[0])
        arrivals, count_before = np.maximum(arrivals, self.last), self.count
        gaps = np.diff(arrivals, prepend=self.last)
        for at in self._informative_gaps(arrivals, gaps, timing).tolist():
            gap, end = int(gaps[at]), int(arrivals[at])
            self.last, self.count = end - gap, count_before + at
            if self.count < MIN_START_EVENTS:
                self.first = end
            elif gap <= self.max_silence(timing) or self._repeats_outage(gap, timing):
                self.normal_silences[end // DAY] = max(self.normal_silences.get(end // DAY, 0), gap)
            else:
                self.outage = self.last, end
        self.last, self.count = int(arrivals[-1]), count_before + len(arrivals)
        self.normal_silences = dict([*self.normal_silences.items()][-DAYS_REMEMBERED:])

    def max_silence(self, timing: Timing) -> int:
        """Returns how long a silence may last before something is wrong.

        After a longest normal silence of 1 hour the limit is 4 hours. After one of 24 hours it is 36 hours, and after a
        weekend of 62 hours it is 116. Until the traffic is old enough for its silences to be known, the limit is one
        and a half baseline periods.
        """
        age = self.last - self.first
        if age < max(timing.baseline // BASELINE_STAGES, min(timing.baseline, DAY)):
            return timing.baseline * 3 // 2
        gap = max(self.normal_silences.values(), default=0)
        slack = min(3 * gap, max(gap // 2, HOLIDAYS if gap >= WEEKEND else DAY // 2))
        limit = max(_min_silence(timing), MEAN_GAPS * age // self.count, gap + slack)
        # Traffic that pauses at night may pause at the weekend too. That is unknown until a weekend has passed, so the
        # first weekend gets two more days.
        saturday = floor(self.first - _FIRST_SATURDAY, WEEK) + _FIRST_SATURDAY + WEEK
        if gap >= NIGHT and self.last < saturday + 2 * DAY and self.last + limit > saturday:
            return limit + 2 * DAY
        return limit

    def rewind(self, now: int) -> None:
        self.first, self.last = min(self.first, now), min(self.last, now)
        self.normal_silences = {day: gap for day, gap in self.normal_silences.items() if day <= now // DAY}
        if self.outage[1] > now:
            self.outage = MIN_TIME, MIN_TIME

    def _informative_gaps(self, arrivals: Ints, gaps: Ints, timing: Timing) -> Ints:
        """Returns the indexes of the gaps that can change the state, so that `record` need not loop over the rest.

        Of the gaps that are no longer than a normal silence, only each day's longest matters.
        """
        negligible = _min_silence(timing) // 4
        if gaps.max() <= negligible:
            return gaps[:0]
        order = np.lexsort((gaps, arrivals // DAY))
        matters = run_ends(arrivals[order] // DAY) | (gaps[order] > max(self.normal_silences.values(), default=0))
        matters |= self.count + order < MIN_START_EVENTS
        return np.sort(order[matters & (gaps[order] > negligible)])

    def _repeats_outage(self, gap: int, timing: Timing) -> bool:
        """Says whether a silence repeats the last outage, and so counts as normal.

        It must begin within a baseline period of that outage, and be from half to twice as long.
        """
        began, ended = self.outage
        return self.last - ended <= timing.baseline and gap <= 2 * (ended - began) <= 4 * gap


def _min_silence(timing: Timing) -> int:
    return max(min(timing.shortest, MIN_SILENCE), MINUTE)


@dataclass
class RollingErrorRate:
    """Counts the recent events, and the errors among them, such as rejected events or late outcomes."""

    steps: dict[int, tuple[int, int]] = field(default_factory=dict)  # (events, errors) by the start of a step of time
    cause: str = ""  # the commonest cause among the latest errors

    @property
    def totals(self) -> tuple[int, int]:
        """The number of events and the number of errors, over all steps that have not been expired."""
        return sum(events for events, _ in self.steps.values()), sum(errors for _, errors in self.steps.values())

    def record(self, events: int, errors: int, clock: int, span: int, cause: str = "") -> None:
        """Counts some events, of which `errors` went wrong. `span` is how long they are to be remembered."""
        self.cause = cause or self.cause
        step = floor(clock, max(span // ERROR_RATE_STEPS, 1))
        events_before, errors_before = self.steps.get(step, (0, 0))
        self.steps[step] = events_before + events, errors_before + errors

    def expire(self, clock: int, span: int) -> None:
        """Forgets the steps older than `span`. Call it after a check, so that every error is judged at least once."""
        self.steps = {step: counts for step, counts in self.steps.items() if step > clock - span}


@dataclass
class DailyErrorRate:
    """Counts the events of each recent day, and the errors among them, to tell which error rate is usual."""

    days: dict[int, tuple[int, int]] = field(default_factory=dict)  # (events, errors) by the start of a `Timing.day`

    def record(self, events: int, errors: int, clock: int, timing: Timing) -> None:
        day = floor(clock, timing.day)
        events_before, errors_before = self.days.get(day, (0, 0))
        self.days[day] = events_before + events, errors_before + errors
        if len(self.days) > ERROR_DAYS_REMEMBERED:
            del self.days[min(self.days)]

    def usual(self, check: int, timing: Timing, min_errors: int) -> float:
        """Returns the rate that USUAL_DAYS of the days reached, each with `min_errors` or more.

        The days that the check at the time `check` judges are left out, and so are later days.
        """
        end = floor(check - timing.resolve_after, timing.day)
        rates = [errors / events for day, (events, errors) in self.days.items() if day < end and errors >= min_errors]
        return sorted(rates)[-USUAL_DAYS] if len(rates) >= USUAL_DAYS else 0


@dataclass
class ClockOffsets:
    """A sample of the latest predictions' offsets. An offset is `ts` minus the time of receipt, in whole seconds."""

    latest: list[int] = field(default_factory=list)

    def record(self, offsets: Ints) -> None:
        sample = offsets[:: max(len(offsets) // OFFSET_SAMPLE_SIZE, 1)] // SECOND * SECOND
        self.latest = [*self.latest, *sample.tolist()][-OFFSET_SAMPLE_SIZE:]


def offset_notes(offsets: Ints, timing: Timing) -> Iterator[str]:
    """Yields a note if many timestamps are ahead of their arrival, or behind it, by a steady amount."""
    tolerated = min(max(timing.shortest // 2, MINUTE), MAX_TOLERATED_OFFSET)
    effects = (1, "ahead of", "see them that much later"), (-1, "behind", "miss the newest traffic")
    for sign, side, effect in effects:
        large = offsets[sign * offsets > tolerated] * sign
        if len(large) < max(MIN_OFFSET_COUNT, MIN_OFFSET_SHARE * len(offsets)):
            continue
        low, middle, high = np.percentile(large, (25, 50, 75)).tolist()
        if high - low <= min(max(middle / 5, MINUTE), MAX_OFFSET_IQR):
            yield (
                f"{len(large) / len(offsets):.0%} of the latest predictions have a `ts` that is a steady "
                f"{about(round(middle))} {side} their arrival, so windows and checks {effect}. Unless you are "
                "backfilling old events, look at the producer's clock and at `time.zone`."
            )


@dataclass
class IngestHealth:
    """All that is known of how one model's events arrive. This is a stored document."""

    since: int = MIN_TIME  # when the model was first checked
    predictions: ArrivalStats = field(default_factory=ArrivalStats)
    outcomes: ArrivalStats = field(default_factory=ArrivalStats)
    late: RollingErrorRate = field(default_factory=RollingErrorRate)
    rejected: RollingErrorRate = field(default_factory=RollingErrorRate)
    offsets: ClockOffsets = field(default_factory=ClockOffsets)
    late_by_day: DailyErrorRate = field(default_factory=DailyErrorRate)

    def record_late(self, outcomes: int, late: int, clock: int, timing: Timing) -> None:
        """Counts some outcomes, of which `late` came after `labels.wait`."""
        self.late.record(outcomes, late, clock, timing.resolve_after)
        self.late_by_day.record(outcomes, late, clock, timing)

    def rewind(self, now: int) -> None:
        """Forgets what a wrong clock has put after `now`."""
        self.since, self.offsets = min(self.since, now), ClockOffsets()
        for arrivals in (self.predictions, self.outcomes):
            arrivals.rewind(now)
        for rate in (self.late, self.rejected):
            rate.steps = {step: counts for step, counts in rate.steps.items() if step <= now}
        self.late_by_day.days = {day: counts for day, counts in self.late_by_day.days.items() if day <= now}
