"""How a model's events have been arriving: their silences, and the share of them that is late or rejected."""

from dataclasses import dataclass, field

import numpy as np

from monitor.arrays import Ints, lasts
from monitor.config.timing import Timing
from monitor.times import DAWN, DAY, HOUR, MINUTE, floor
from monitor.windows.baseline import STAGES, STRAYS
from monitor.windows.offsets import Offsets

DAYS_REMEMBERED = 35
LEAST_SILENCE = 15 * MINUTE
MEAN_GAPS = 15
"""Random arrivals leave a gap of this many mean gaps once in three million."""
NIGHT = 4 * HOUR
STEPS = 12
_FIRST_SATURDAY, _WEEK = 2 * DAY, 7 * DAY


@dataclass
class Rhythm:
    """Of one kind of event, by its arrival."""

    first: int = DAWN
    last: int = DAWN
    count: int = 0
    normal: dict[int, int] = field(default_factory=dict)  # the longest silence that ended on each day
    outage: tuple[int, int] = (DAWN, DAWN)  # the latest silence that was not normal

    def note(self, arrivals: Ints, timing: Timing) -> None:
        """`arrivals` is sorted. A silence that is too long becomes normal when it comes twice in a row."""
        if self.first == DAWN:
            self.first = self.last = int(arrivals[0])
        arrivals, before = np.maximum(arrivals, self.last), self.count
        gaps = np.diff(arrivals, prepend=self.last)
        # Of the silences that are no longer than a normal one, only each day's longest can change anything.
        order = np.lexsort((gaps, arrivals // DAY)) if gaps.max() > _least(timing) // 4 else gaps[:0]
        telling = lasts(arrivals[order] // DAY) | (gaps[order] > max(self.normal.values(), default=0))
        telling |= before + order < STRAYS
        for at in np.sort(order[telling & (gaps[order] > _least(timing) // 4)]).tolist():
            gap, end = int(gaps[at]), int(arrivals[at])
            self.last, self.count = end - gap, before + at
            if self.count < STRAYS:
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
            self.outage = DAWN, DAWN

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
    return max(min(timing.shortest, LEAST_SILENCE), MINUTE)


@dataclass
class Mishaps:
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
class Pulse:
    since: int = DAWN  # when the model was first checked
    predictions: Rhythm = field(default_factory=Rhythm)
    outcomes: Rhythm = field(default_factory=Rhythm)
    late: Mishaps = field(default_factory=Mishaps)
    rejected: Mishaps = field(default_factory=Mishaps)
    offsets: Offsets = field(default_factory=Offsets)

    def rewind(self, now: int) -> None:
        self.since, self.offsets = min(self.since, now), Offsets()
        for rhythm in (self.predictions, self.outcomes):
            rhythm.rewind(now)
        for mishaps in (self.late, self.rejected):
            mishaps.steps = {step: counts for step, counts in mishaps.steps.items() if step <= now}
