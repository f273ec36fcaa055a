"""Up to when a model's labels can be taken as complete.

Young predictions show only their fast labels, so delays are learned from *cohorts*, stretches of time, and only once
a cohort is complete or older than `wait`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.aggregates.statistics import (
    DELIVERY_STREAM,
    FIRST_VALUE_STREAM,
    UNTIMED,
    Stat,
    longest_delay_in,
)
from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, MAX_TIME, MIN_TIME, floor

COMPLETE = 0.99
"""The share of a cohort that must have its outcome, and the quantile of delay at which labels are mature."""
COHORT_SIZE = 100
MAX_OF_RARE_CLASS_MISSING = 0.1
"""The unlabelled rest of a cohort might all belong to the rarer class, so it must also be small beside that class."""
SHORTEST_HALF_LIFE = 12 * HOUR

Reader = Callable[[int, int], Cells]
"""Gives the cells between two times."""


@dataclass
class Cohort:
    start: int
    end: int
    next_look: int


@dataclass
class DelayHistogram:
    """A histogram of delays in which the past fades."""

    weights: dict[int, float] = field(default_factory=dict)
    updated: int = MIN_TIME

    def absorb(self, counts: dict[int, float], clock: int, half_life: int) -> None:
        fade = 0.5 ** min((clock - self.updated) / half_life, 100)
        self.weights = {at: weight * fade for at, weight in self.weights.items() if weight * fade > 1e-6}
        self.weights |= {at: self.weights.get(at, 0) + count for at, count in counts.items()}
        self.updated = clock

    def quantile(self) -> int:
        bins = sorted(self.weights)
        passed = np.cumsum([self.weights[at] for at in bins])
        return longest_delay_in(bins[np.searchsorted(passed, COMPLETE * passed[-1])])


@dataclass
class MaturityState:
    until: int | None = None
    learned: int | None = None
    last_prediction: int = MIN_TIME  # arrivals
    last_outcome: int = MIN_TIME
    forming_since: int = MIN_TIME
    forming: int = 0  # predictions that are in no cohort yet
    cohorts: list[Cohort] = field(default_factory=list)
    streams: dict[int, DelayHistogram] = field(default_factory=dict)
    waited_out: bool = False  # a cohort has grown older than `wait`
    in_vain: int | None = None  # the end of the first complete cohort from which no delay could be learned


def longest_lag(settings: ModelSettings) -> int:
    """The most that maturity is behind the clock: by `wait`, and twice by `grace`."""
    return settings.labels.wait + 2 * settings.labels.grace


def mature_reach(settings: ModelSettings) -> int:
    """How far behind the clock a mature window can begin."""
    return longest_lag(settings) + settings.timing.longest + settings.timing.bucket


class Maturity:
    def __init__(
        self, state: MaturityState, settings: ModelSettings, value_codes: dict[str, int], of: Sequence[str] = ()
    ) -> None:
        """With `of`, it waits for the outcomes of those metrics alone, and for the first one's in any case."""
        self.state = state
        self._labels = settings.labels
        self._awaits_labels = settings.ml_task.has_labels and not (of and set(of) <= settings.values.keys())
        self._awaits_each_class = self._awaits_labels and settings.ml_task.has_positive_class
        self._bucket = settings.timing.bucket
        values = {name: value for name, value in settings.values.items() if not of or name in of}
        streams = {name: FIRST_VALUE_STREAM + value_codes[name] for name in values}
        self._zero_if_absent = [streams[name] for name, value in values.items() if value.zero_if_absent]
        # Beside labels, a value that may stay away for good is not waited for.
        self._awaited_values = [
            streams[name]
            for name, value in values.items()
            if value.zero_if_absent or not self._awaits_labels or name in of[:1]
        ]
        # More can always be added to a sum, so a cohort that awaits one is never complete.
        self._awaits_sum = any(value.combine == "sum" for value in values.values())
        self._expects_outcomes = settings.expects_outcomes

    @property
    def after(self) -> int | None:
        """The age at which a prediction is mature; None while that is being learned."""
        if self._labels.mature_after is not None:
            return self._labels.mature_after
        if self._labels.absent == "negative":
            delivery = self.state.streams.get(DELIVERY_STREAM)
            return self._labels.wait + min(delivery.quantile() if delivery else 0, self._labels.grace)
        if not self._expects_outcomes:
            return 0
        return None if self.state.learned is None else min(self.state.learned, self._labels.wait)

    def note_predictions(self, count: int, first_arrival: int, last_arrival: int) -> None:
        state = self.state
        if state.forming_since == MIN_TIME:
            state.forming_since = floor(first_arrival - HOUR, self._bucket)
            state.last_outcome = max(state.last_outcome, first_arrival)
        state.forming += count
        state.last_prediction = max(state.last_prediction, last_arrival)

    def note_outcomes(self, last_arrival: int) -> None:
        self.state.last_outcome = max(self.state.last_outcome, last_arrival)

    def update(self, read: Reader, clock: int, confirmed: int = MAX_TIME) -> None:
        """Delays are learned only up to `confirmed`, since what a wrong clock teaches could not be unlearned."""
        state = self.state
        # While predictions go on without outcomes, the labels' own time stands still.
        silence = min(state.last_prediction, clock) - state.last_outcome if self._expects_outcomes else 0
        heard_until = clock - min(max(silence, 0), self._labels.grace)
        if self._labels.mature_after is None and self._expects_outcomes:
            self._learn(read, min(clock, confirmed), min(heard_until, confirmed))
        if self.after is not None and state.forming_since != MIN_TIME:
            self.reach(floor(heard_until - self.after, self._bucket))

    def rewind(self, now: int) -> None:
        state = self.state
        if state.until is not None:
            state.until = min(state.until, floor(now - (self.after or 0), self._bucket))
        state.last_prediction, state.last_outcome = min(state.last_prediction, now), min(state.last_outcome, now)
        state.forming_since = min(state.forming_since, floor(now, self._bucket))
        state.cohorts = [Cohort(each.start, each.end, now) for each in state.cohorts if each.end <= now]
        for stream in state.streams.values():
            stream.updated = min(stream.updated, now)

    def lag_at_end(self, total: Cells) -> int:
        """For a replay whose labels are complete: the longest delay seen of the values that may still come."""
        found, predictions = _delays_by_stream(total), total.total(Stat.PREDICTIONS)
        bins = [found.get(stream, {}) for stream in self._zero_if_absent]
        unfinished = [each for each in bins if self._awaits_sum or sum(each.values()) < predictions]
        return max((longest_delay_in(at) for each in unfinished for at in each if at != UNTIMED), default=0)

    def reach(self, until: int) -> None:
        self.state.until = until if self.state.until is None else max(self.state.until, until)

    def _learn(self, read: Reader, clock: int, heard_until: int) -> None:
        state = self.state
        self._close_cohort(clock)
        state.cohorts = [c for c in state.cohorts if not self._absorb(c, read, clock, heard_until)]
        if state.learned is None and state.in_vain is not None and state.in_vain + self._labels.wait <= heard_until:
            state.learned = self._labels.wait

    def _close_cohort(self, clock: int) -> None:
        state = self.state
        end = floor(clock, self._bucket)
        length = end - state.forming_since
        # The longer cohorts stay open, the longer the new ones, so that there are never many.
        long_enough = length > 0 and (not state.cohorts or length >= (clock - state.cohorts[0].end) // 8)
        if long_enough and state.forming >= (1 if length >= self._labels.wait // 4 + HOUR else COHORT_SIZE):
            state.cohorts.append(Cohort(state.forming_since, end, clock))
            state.forming_since, state.forming = end, 0

    def _absorb(self, cohort: Cohort, read: Reader, clock: int, heard_until: int) -> bool:
        waited_out = cohort.end + self._labels.wait <= heard_until
        if clock < cohort.next_look and not waited_out:
            return False
        cells = read(cohort.start, cohort.end).pooled()
        found = _delays_by_stream(cells)
        if not waited_out and (self._awaits_sum or not self._is_complete(cells, found)):
            cohort.next_look = clock + (clock - cohort.end) // 4
            return False

        state = self.state
        half_life = max(SHORTEST_HALF_LIFE, 2 * (state.learned or 0))
        for stream, counts in found.items():
            if timed := {at: count for at, count in counts.items() if at != UNTIMED}:
                state.streams.setdefault(stream, DelayHistogram()).absorb(timed, clock, half_life)
        state.waited_out |= waited_out
        awaited = [
            s for s in state.streams if (self._awaits_labels and s < FIRST_VALUE_STREAM) or s in self._awaited_values
        ]
        if state.waited_out or (awaited and (not self._awaits_each_class or {0, 1} <= state.streams.keys())):
            state.learned = max((state.streams[s].quantile() for s in awaited), default=self._labels.wait)
        elif state.in_vain is None:
            state.in_vain = cohort.end
        return True

    def _is_complete(self, cells: Cells, found: dict[int, dict[int, float]]) -> bool:
        predictions = cells.total(Stat.PREDICTIONS)
        counts = Counter({stream: sum(bins.values()) for stream, bins in found.items()})
        awaited: list[float] = [counts[stream] for stream in self._awaited_values]
        if self._awaits_labels:
            awaited.append(sum(count for stream, count in counts.items() if stream < FIRST_VALUE_STREAM))
        rarer = min(counts[0], counts[1])
        if self._awaits_each_class and predictions - awaited[-1] > MAX_OF_RARE_CLASS_MISSING * rarer:
            return False
        return min(awaited) >= COMPLETE * predictions


def _delays_by_stream(cells: Cells) -> dict[int, dict[int, float]]:
    found: dict[int, dict[int, float]] = {}
    mine = cells.select(Stat.DELAY)
    streams, bins = mine.read(Stat.DELAY, "stream").tolist(), mine.read(Stat.DELAY, "bin").tolist()
    for stream, delay_bin, count in zip(streams, bins, mine.count.tolist(), strict=True):
        found.setdefault(stream, {})[delay_bin] = count
    return found
