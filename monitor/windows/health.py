"""How a model's events have been arriving: their silences, and the share of them that is late or rejected.

Notices predictions whose `ts` is steadily ahead of the time at which they are received, or behind it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from monitor.baseline.period import MIN_START_EVENTS, STAGES
from monitor.config.sections import Timing
from monitor.core.arrays import Ints, run_ends
from monitor.core.times import DAY, HOUR, MIN_TIME, MINUTE, SECOND, about, floor

SAMPLE_SIZE = 100
MIN_SHARE = 0.2
MIN_COUNT = 20
MAX_TOLERATED = 15 * MINUTE
MAX_SCATTER = 10 * MINUTE
"""History that is being sent is behind too, but by amounts that differ more than this."""


DAYS_REMEMBERED = 35
MIN_SILENCE = 15 * MINUTE
MEAN_GAPS = 15
"""Random arrivals leave a gap of this many mean gaps once in three million."""
NIGHT = 4 * HOUR
STEPS = 12
_FIRST_SATURDAY, _WEEK = 2 * DAY, 7 * DAY


@dataclass
class ClockOffsets:
    latest: list[int] = field(default_factory=list)  # `ts` minus the time of receipt, of a sample of predictions

    def note(self, offsets: Ints) -> None:
        sample = offsets[:: max(len(offsets) // SAMPLE_SIZE, 1)] // SECOND * SECOND
        self.latest = [*self.latest, *sample.tolist()][-SAMPLE_SIZE:]


def offset_notes(offsets: Ints, timing: Timing) -> Iterator[str]:
    tolerated = min(max(timing.shortest // 2, MINUTE), MAX_TOLERATED)
    for sign, side, effect in ((1, "ahead of", "get them that much later"), (-1, "behind", "lack their newest part")):
        off = offsets[sign * offsets > tolerated] * sign
        if len(off) < max(MIN_COUNT, MIN_SHARE * len(offsets)):
            continue
        low, middle, high = np.percentile(off, (25, 50, 75)).tolist()
        if high - low <= min(max(middle / 5, MINUTE), MAX_SCATTER):
            yield (
                f"{len(off) / len(offsets):.0%} of the latest predictions have a `ts` that is a steady "
                f"{about(round(middle))} {side} their arrival, so windows and checks {effect}. Unless they are "
                "history, look at the producer's clock and at `time.zone`."
            )


@dataclass
class ArrivalStats:
    """Of one kind of event, by its arrival."""

    first: int = MIN_TIME
    last: int = MIN_TIME
    count: int = 0
    normal: dict[int, int] = field(default_factory=dict)  # the longest silence that ended on each day
    outage: tuple[int, int] = (MIN_TIME, MIN_TIME)  # the latest silence that was not normal

    def note(self, arrivals: Ints, timing: Timing) -> None:
        """`arrivals` is sorted. A silence that is too long becomes normal when it comes twice in a row."""
        if self.first == MIN_TIME:
            self.first = self.last = int(arrivals[0])
        arrivals, before = np.maximum(arrivals, self.last), self.count
        gaps = np.diff(arrivals, prepend=self.last)
        # Of the silences that are no longer than a normal one, only each day's longest can change anything.
        order = np.lexsort((gaps, arrivals // DAY)) if gaps.max() > _least(timing) // 4 else gaps[:0]
        telling = run_ends(arrivals[order] // DAY) | (gaps[order] > max(self.normal.values(), default=0))
        telling |= before + order < MIN_START_EVENTS
        for at in np.sort(order[telling & (gaps[order] > _least(timing) // 4)]).tolist():
            gap, end = int(gaps[at]), int(arrivals[at])
            self.last, self.count = end - gap, before + at
            if self.count < MIN_START_EVENTS:
                self.first = end
                continue
            began, ended = self.outage
            again = self.last - ended <= timing.baseline and gap <= 2 * (ended - began) <= 4 * gap
            if gap <= self.longest_silence(timing) or again:
                self.normal[end // DAY] = max(self.normal.get(end // DAY, 0), gap)
            else:
                self.outage = self.last, end
        self.last, self.count = int(arrivals[-1]), before + len(arrivals)
        self.normal = dict([*self.normal.items()][-DAYS_REMEMBERED:])

    def rewind(self, now: int) -> None:
        self.first, self.last = min(self.first, now), min(self.last, now)
        self.normal = {day: gap for day, gap in self.normal.items() if day <= now // DAY}
        if self.outage[1] > now:
            self.outage = MIN_TIME, MIN_TIME

    def longest_silence(self, timing: Timing) -> int:
        """After which something is wrong."""
        age = self.last - self.first
        if age < max(timing.baseline // STAGES, min(timing.baseline, DAY)):
            return timing.baseline * 3 // 2
        gap = max(self.normal.values(), default=0)
        limit = max(_least(timing), MEAN_GAPS * age // self.count, min(4 * gap, gap + max(gap // 2, DAY // 2)))
        # What rests at night may rest at the weekend too, which shows only once one has passed.
        saturday = floor(self.first - _FIRST_SATURDAY, _WEEK) + _FIRST_SATURDAY + _WEEK
        first_weekend = gap >= NIGHT and self.last < saturday + 2 * DAY and self.last + limit > saturday
        return limit + 2 * DAY * first_weekend


def _least(timing: Timing) -> int:
    return max(min(timing.shortest, MIN_SILENCE), MINUTE)


@dataclass
class RollingErrorRate:
    """Of the recent events, how many there were, and how many of them went wrong, by step of time."""

    steps: dict[int, tuple[int, int]] = field(default_factory=dict)
    cause: str = ""

    def note(self, events: int, wrong: int, clock: int, span: int) -> None:
        step = floor(clock, max(span // STEPS, 1))
        known = self.steps.get(step, (0, 0))
        self.steps[step] = known[0] + events, known[1] + wrong

    def recent(self, clock: int, span: int) -> tuple[int, int]:
        """Forgets what is older, once it has been told."""
        counts = sum(events for events, _ in self.steps.values()), sum(wrong for _, wrong in self.steps.values())
        self.steps = {step: found for step, found in self.steps.items() if step > clock - span}
        return counts


@dataclass
class IngestHealth:
    since: int = MIN_TIME  # when the model was first checked
    predictions: ArrivalStats = field(default_factory=ArrivalStats)
    outcomes: ArrivalStats = field(default_factory=ArrivalStats)
    late: RollingErrorRate = field(default_factory=RollingErrorRate)
    rejected: RollingErrorRate = field(default_factory=RollingErrorRate)
    offsets: ClockOffsets = field(default_factory=ClockOffsets)

    def rewind(self, now: int) -> None:
        self.since, self.offsets = min(self.since, now), ClockOffsets()
        for rhythm in (self.predictions, self.outcomes):
            rhythm.rewind(now)
        for mishaps in (self.late, self.rejected):
            mishaps.steps = {step: counts for step, counts in mishaps.steps.items() if step <= now}
