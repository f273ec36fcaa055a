"""Decides up to when a model's labels can be taken as complete. The predictions before that time are *mature*.

Recent predictions show only their fast labels, which can bias a metric badly. So the checks that need labels judge
only mature windows. Unless the user sets `labels.mature_after`, the age at which a prediction is mature is learned: it
is the 99th percentile of the labels' delay.

To avoid the same bias, delays are learned from *cohorts*, the predictions of a stretch of time, and only once a cohort
has nearly all of its outcomes or is older than `labels.wait`. Delays are kept by *stream*, which is one class of label
or one business value, and the slowest stream decides. For example, if 99% of negative labels come within an hour and
99% of positive labels within 3 days, a prediction is mature after 3 days.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from monitor.aggregates.cells import Cells
from monitor.aggregates.statistics import DELIVERY_STREAM, FIRST_VALUE_STREAM, UNTIMED, Stat, longest_delay_in
from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, MAX_TIME, MIN_TIME, floor

COMPLETE_SHARE = 0.99
"""The share of a cohort that must have its outcome, and the quantile of the delay at which labels are mature."""
MIN_COHORT_SIZE = 100
"""A cohort stays open until it has this many predictions, or has lasted for `wait` / 4 plus one hour."""
MAX_MISSING_OF_RARE_CLASS = 0.1
"""A cohort is complete only if its unlabelled predictions number at most this share of the rarer class's labels.

The reason is that the missing labels might all belong to that class.
"""
MIN_HALF_LIFE = 12 * HOUR
"""Old delays fade with a half-life of twice the learned delay, but no faster than this."""

RangeReader = Callable[[int, int], Cells]
"""Returns the cells from a start (inclusive) to an end (exclusive), in event time."""
_DelayCounts = dict[int, dict[int, float]]
"""Counts of outcomes, by stream and then by delay bin."""


class Cohort(msgspec.Struct):
    """The predictions of a range of event time, whose delays have yet to be learned."""

    start: int
    end: int
    next_read: int = msgspec.field(name="next_look")  # when, on the model's clock, to check again for completeness


@dataclass
class DelayHistogram:
    """One stream's delays, as a histogram whose counts decay exponentially."""

    weights: dict[int, float] = field(default_factory=dict)  # by delay bin
    updated: int = MIN_TIME

    def add(self, counts: dict[int, float], clock: int, half_life: int) -> None:
        fade = 0.5 ** min((clock - self.updated) / half_life, 100)
        self.weights = {at: weight * fade for at, weight in self.weights.items() if weight * fade > 1e-6}
        self.weights |= {at: self.weights.get(at, 0) + count for at, count in counts.items()}
        self.updated = clock

    def quantile(self) -> int:
        """Returns the delay within which COMPLETE_SHARE of the outcomes come."""
        bins = sorted(self.weights)
        cumulative = np.cumsum([self.weights[at] for at in bins])
        return longest_delay_in(bins[np.searchsorted(cumulative, COMPLETE_SHARE * cumulative[-1])])


class MaturityState(msgspec.Struct):
    """What has been learned of the labels' delays. This is a stored document."""

    until: int | None = None  # the predictions before this event time are mature
    learned: int | None = None  # the learned age at which a prediction is mature
    last_prediction: int = MIN_TIME  # time of arrival
    last_outcome: int = MIN_TIME  # time of arrival
    forming_since: int = MIN_TIME  # where the next cohort starts
    forming: int = 0  # how many predictions are in no cohort yet
    cohorts: list[Cohort] = msgspec.field(default_factory=list)
    streams: dict[int, DelayHistogram] = msgspec.field(default_factory=dict)
    waited_out: bool = False  # whether a cohort has grown older than `wait`
    # The end of the first complete cohort from which no delay could be learned, as when one class has not occurred.
    unlearnable_since: int | None = msgspec.field(default=None, name="in_vain")


def max_maturity_lag(settings: ModelSettings) -> int:
    """Returns how far maturity can lag the clock: `wait`, one `grace` for delivery, and one for stalled outcomes."""
    return settings.labels.wait + 2 * settings.labels.grace


def mature_lookback(settings: ModelSettings) -> int:
    """Returns how far behind the clock a mature window can begin."""
    return max_maturity_lag(settings) + settings.timing.longest + settings.timing.bucket


class Maturity:
    """Learns the delays of a model, or of one arm of an experiment, and moves `state.until` forwards.

    Given `metrics`, it considers only the outcomes that those metrics need. When it waits for labels, it does not wait
    for a business value that may never come, unless the first of `metrics` is that value or reads it.
    """

    def __init__(
        self, state: MaturityState, settings: ModelSettings, value_codes: dict[str, int], metrics: Sequence[str] = ()
    ) -> None:
        self.state = state
        self._labels = settings.labels
        self._awaits_labels = settings.ml_task.has_labels and not (metrics and set(metrics) <= settings.values.keys())
        self._awaits_each_class = self._awaits_labels and settings.ml_task.has_positive_class
        self._bucket = settings.timing.bucket
        read, deciding = settings.values_read_by(metrics), settings.values_read_by(metrics[:1])
        values = {name: value for name, value in settings.values.items() if not metrics or name in read}
        streams = {name: FIRST_VALUE_STREAM + value_codes[name] for name in values}
        self._zero_if_absent = [streams[name] for name, value in values.items() if value.zero_if_absent]
        # A model that has labels does not wait for a value that may never come.
        self._awaited_values = [
            streams[name]
            for name, value in values.items()
            if value.zero_if_absent or not self._awaits_labels or name in deciding
        ]
        # A later outcome can always add to a value with `combine: sum`, so a cohort with such a value is never
        # complete.
        self._awaits_sum = any(value.combine == "sum" for value in values.values())
        self._expects_outcomes = settings.expects_outcomes

    @property
    def mature_after(self) -> int | None:
        """The age at which a prediction is mature, or None while that is being learned."""
        if self._labels.mature_after is not None:
            return self._labels.mature_after
        if self._labels.absent == "negative":
            delivery = self.state.streams.get(DELIVERY_STREAM)
            return self._labels.wait + min(delivery.quantile() if delivery else 0, self._labels.grace)
        if not self._expects_outcomes:
            return 0
        return None if self.state.learned is None else min(self.state.learned, self._labels.wait)

    def record_predictions(self, count: int, first_arrival: int, last_arrival: int) -> None:
        state = self.state
        if state.forming_since == MIN_TIME:
            state.forming_since = floor(first_arrival - HOUR, self._bucket)
            state.last_outcome = max(state.last_outcome, first_arrival)
        state.forming += count
        state.last_prediction = max(state.last_prediction, last_arrival)

    def record_outcomes(self, last_arrival: int) -> None:
        self.state.last_outcome = max(self.state.last_outcome, last_arrival)

    def update(self, read: RangeReader, clock: int, confirmed: int = MAX_TIME) -> None:
        """Learns from the cohorts that are ready, and advances maturity to the model's `clock` less the mature age.

        Delays are learned only up to `confirmed`, since delays learned under a wrong clock could not be removed.
        """
        state = self.state
        # While predictions go on without outcomes, the outcomes' clock stands still, for at most `grace`.
        silence = min(state.last_prediction, clock) - state.last_outcome if self._expects_outcomes else 0
        outcome_clock = clock - min(max(silence, 0), self._labels.grace)
        if self._labels.mature_after is None and self._expects_outcomes:
            self._learn(read, min(clock, confirmed), min(outcome_clock, confirmed))
        if self.mature_after is not None and state.forming_since != MIN_TIME:
            self.advance_to(floor(outcome_clock - self.mature_after, self._bucket))

    def advance_to(self, until: int) -> None:
        """Makes the predictions before `until` mature. An earlier time than the present one has no effect."""
        self.state.until = until if self.state.until is None else max(self.state.until, until)

    def rewind(self, now: int) -> None:
        """Moves back to `now` the times that a wrong clock has put in the future."""
        state = self.state
        if state.until is not None:
            state.until = min(state.until, floor(now - (self.mature_after or 0), self._bucket))
        state.last_prediction, state.last_outcome = min(state.last_prediction, now), min(state.last_outcome, now)
        state.forming_since = min(state.forming_since, floor(now, self._bucket))
        state.cohorts = [Cohort(cohort.start, cohort.end, now) for cohort in state.cohorts if cohort.end <= now]
        for stream in state.streams.values():
            stream.updated = min(stream.updated, now)

    def lag_at_end(self, total: Cells) -> int:
        """Returns how far maturity must lag the end of a replay whose labels are complete.

        That is the longest delay seen for any business value that counts as zero if absent, and that may still come.
        """
        delays, predictions = _delays_by_stream(total), total.total(Stat.PREDICTIONS)
        streams = [delays.get(stream, {}) for stream in self._zero_if_absent]
        unfinished = [bins for bins in streams if self._awaits_sum or sum(bins.values()) < predictions]
        return max((longest_delay_in(at) for bins in unfinished for at in bins if at != UNTIMED), default=0)

    def _learn(self, read: RangeReader, clock: int, outcome_clock: int) -> None:
        state, wait = self.state, self._labels.wait
        self._close_cohort(clock)
        state.cohorts = [cohort for cohort in state.cohorts if not self._learn_from(cohort, read, clock, outcome_clock)]
        unlearnable_since = state.unlearnable_since
        if state.learned is None and unlearnable_since is not None and unlearnable_since + wait <= outcome_clock:
            state.learned = wait

    def _close_cohort(self, clock: int) -> None:
        """Makes a cohort of the predictions that are in none yet, if there are enough of them."""
        state = self.state
        end = floor(clock, self._bucket)
        length = end - state.forming_since
        # The longer the oldest cohort has waited, the longer the new ones are, so that there are never many.
        long_enough = length > 0 and (not state.cohorts or length >= (clock - state.cohorts[0].end) // 8)
        if long_enough and state.forming >= (1 if length >= self._labels.wait // 4 + HOUR else MIN_COHORT_SIZE):
            state.cohorts.append(Cohort(state.forming_since, end, clock))
            state.forming_since, state.forming = end, 0

    def _learn_from(self, cohort: Cohort, read: RangeReader, clock: int, outcome_clock: int) -> bool:
        """Learns a cohort's delays if it is complete or older than `wait`, and returns whether it did so."""
        waited_out = cohort.end + self._labels.wait <= outcome_clock
        if clock < cohort.next_read and not waited_out:
            return False
        cells = read(cohort.start, cohort.end).pooled()
        delays = _delays_by_stream(cells)
        if not waited_out and (self._awaits_sum or not self._is_complete(cells, delays)):
            # Look again once the cohort is a quarter older, so that an old cohort is read seldom.
            cohort.next_read = clock + (clock - cohort.end) // 4
            return False

        state = self.state
        half_life = max(MIN_HALF_LIFE, 2 * (state.learned or 0))
        for stream, counts in delays.items():
            if timed := {at: count for at, count in counts.items() if at != UNTIMED}:
                state.streams.setdefault(stream, DelayHistogram()).add(timed, clock, half_life)
        state.waited_out |= waited_out
        awaited = [histogram for stream, histogram in state.streams.items() if self._awaits(stream)]
        # A binary model needs delays of both classes, which are the streams 0 and 1.
        if state.waited_out or (awaited and (not self._awaits_each_class or {0, 1} <= state.streams.keys())):
            state.learned = max((histogram.quantile() for histogram in awaited), default=self._labels.wait)
        elif state.unlearnable_since is None:
            state.unlearnable_since = cohort.end
        return True

    def _awaits(self, stream: int) -> bool:
        return (self._awaits_labels and stream < FIRST_VALUE_STREAM) or stream in self._awaited_values

    def _is_complete(self, cells: Cells, delays: _DelayCounts) -> bool:
        predictions = cells.total(Stat.PREDICTIONS)
        counts = Counter({stream: sum(bins.values()) for stream, bins in delays.items()})
        received: list[float] = [counts[stream] for stream in self._awaited_values]
        if self._awaits_labels:
            labels = sum(count for stream, count in counts.items() if stream < FIRST_VALUE_STREAM)
            marked = cells.select(Stat.UNLABELLABLE)
            labels += round(float(marked.count @ (marked.read(Stat.UNLABELLABLE, "is_label") == 0)))  # not missing
            if self._awaits_each_class and predictions - labels > MAX_MISSING_OF_RARE_CLASS * min(counts[0], counts[1]):
                return False
            received.append(labels)
        return min(received) >= COMPLETE_SHARE * predictions


def _delays_by_stream(cells: Cells) -> _DelayCounts:
    delays: _DelayCounts = {}
    cells = cells.select(Stat.DELAY)
    streams, bins = cells.read(Stat.DELAY, "stream").tolist(), cells.read(Stat.DELAY, "bin").tolist()
    for stream, delay_bin, count in zip(streams, bins, cells.count.tolist(), strict=True):
        delays.setdefault(stream, {})[delay_bin] = count
    return delays
