"""Where a model's two baselines lie: that of its inputs, which needs no labels, and that of its outcomes."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from monitor.aggregates.cells import EMPTY, Cells
from monitor.aggregates.deltas import CellDeltas
from monitor.aggregates.statistics import Stat
from monitor.baseline.period import MIN_START_EVENTS, Baseline, Period
from monitor.config.model import ModelSettings
from monitor.core.arrays import Ints
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME, ceil, floor, iso
from monitor.join.codebook import Codebook
from monitor.stats.intervals import Estimate, proportion
from monitor.windows.buckets import Buckets, Pin
from monitor.windows.reference import Reference, reference_cells
from monitor.windows.view import ModelView

LARGEST_PILOT, PILOT_OUTGROWN_AT = 1000, 10
NEARLY_AS_MANY = 0.95
LOOKS_IN_A_GRAIN = 4
INPUTS, OUTCOMES, COVERAGE = "inputs", "outcomes", "coverage"


@dataclass
class BaselinesState:
    periods: dict[str, Period] = field(default_factory=dict)
    earliest: list[int] = field(default_factory=list)  # the times of the first predictions
    first_outcome: int = MAX_TIME
    was_reset: bool = False
    inside: int = 0  # predictions up to the period's end, counted as far as LARGEST_PILOT
    resumed: int = MAX_TIME  # the first one after it
    after: int = 0  # and those in a like period from there


class Baselines:
    def __init__(
        self,
        state: BaselinesState,
        settings: ModelSettings,
        buckets: Buckets,
        codebook: Codebook,
        references: Mapping[str, Reference],
    ) -> None:
        self.state = state
        self._settings = settings
        self._timing = settings.timing
        self._buckets = buckets
        self._codebook = codebook
        self._references = references
        self._reference: tuple[Hashable, Cells] = None, EMPTY
        self._lead_seen: Hashable = None
        self._of: dict[str, Baseline] = {}
        for name, period in state.periods.items():
            self._open(name, period)

    @property
    def inputs(self) -> Baseline | None:
        return self._of.get(INPUTS)

    @property
    def outcomes(self) -> Baseline | None:
        return self._of.get(OUTCOMES)

    @property
    def coverage(self) -> Baseline | None:
        """The outcomes' period, even beside a reference, which says nothing of how many labels come."""
        return self._of.get(COVERAGE)

    @property
    def uses_reference(self) -> bool:
        return bool(self._references) and not self.state.was_reset

    @property
    def outcomes_since(self) -> int:
        """The predictions before this have lost the outcomes that came before the outcomes' history starts."""
        if self.state.was_reset or self.inputs is None:
            return MIN_TIME
        if self.outcomes is None:
            return self.state.first_outcome
        return self.outcomes.period.start if self.outcomes.period.start > self.inputs.period.start else MIN_TIME

    def note_predictions(self, times: Ints, clock: int) -> None:
        """Before their changes go to the buckets, so that old ones find their pin."""
        state, length = self.state, self._timing.baseline
        if self._is_movable(INPUTS, clock) or (len(state.earliest) < MIN_START_EVENTS and not state.was_reset):
            state.earliest = np.sort(np.append(times, state.earliest).astype(np.int64))[:MIN_START_EVENTS].tolist()
            self._place_inputs(next(time for time in state.earliest if time > state.earliest[-1] - length), clock)
        if not state.was_reset and state.inside < LARGEST_PILOT:
            self._outgrow_pilot(state.periods[INPUTS], times, clock)

    def note_outcomes(self, times: Ints) -> None:
        self.state.first_outcome = min(self.state.first_outcome, int(times.min()))

    def note(self, changes: CellDeltas) -> None:
        for baseline in self._of.values():
            baseline.note(changes)

    def update(self, view: ModelView) -> None:
        clock, mature_until = view.clock, view.mature_until
        if self.inputs is None:
            return
        self.inputs.grow(view.now if view.is_final else min(clock, view.now), clock)
        if mature_until is None:
            return
        undecided = mature_until < self.state.first_outcome + self.inputs.period.stage and not self.state.was_reset
        if self.state.first_outcome < MAX_TIME and (undecided or self._is_movable(OUTCOMES, clock)):
            self._place_outcomes(self.inputs.period, clock)
        for baseline in filter(None, (self.outcomes, self.coverage)):
            baseline.grow(mature_until, clock)

    def reset(self, ranges: Mapping[str, tuple[int, int]]) -> None:
        """Raises UserError, having changed nothing, if a range is no longer kept."""
        grains = {}
        for name, (start, end) in ranges.items():
            grains[name] = self._buckets.width_over(start, end, self._grain(end - start)) or 0
            if not grains[name]:
                raise UserError(
                    f"The buckets of {iso(start)} are past `retention`; they reach back to "
                    f"{iso(self._buckets.kept_since)}. Choose a later period."
                )
        self.state.was_reset = True
        for name, (start, end) in ranges.items():
            self.state.periods.pop(name, None)
            self._place(name, start, end - start, grains[name], MIN_TIME)

    def rewind(self, now: int) -> None:
        for period in self.state.periods.values():
            period.movable_until = min(period.movable_until, now + period.length)
            period.excluded = [each for each in period.excluded if each.start <= now]
            if period.end > now:
                period.zone = None

    def _is_movable(self, name: str, clock: int) -> bool:
        return name not in self.state.periods or clock < self.state.periods[name].movable_until

    def _grain(self, length: int) -> int:
        return HOUR if length >= DAY and HOUR % self._timing.bucket == 0 else self._timing.bucket

    def _place_outcomes(self, inputs: Period, clock: int) -> None:
        first, start = self.state.first_outcome, inputs.start
        look = first, clock // (inputs.grain // LOOKS_IN_A_GRAIN)
        if look == self._lead_seen:
            return
        self._lead_seen = look
        if first >= start + inputs.grain and self._lacks_early_outcomes(inputs, floor(first, inputs.grain)):
            start = ceil(first, inputs.grain)
        grain = self._buckets.width_over(start, start + inputs.length, inputs.grain)
        self._place(OUTCOMES, start, inputs.length, grain or inputs.grain, clock)

    def _lacks_early_outcomes(self, inputs: Period, first: int) -> bool:
        """However slow labels are, the oldest predictions have the most, unless the outcomes' history is cut short."""

        def coverage(start: int, end: int) -> Estimate:
            sample = self._settings.ml_task.group(self._buckets.read(start, end, pinned=True))
            return proportion(sample.labelled.sum(keepdims=True), sample.predictions.sum(keepdims=True))

        early = coverage(inputs.start, min(inputs.start + inputs.stage, first))
        later = coverage(max(first - inputs.stage, inputs.start), first), coverage(first, first + inputs.stage)
        return not early.value[0] > 0 or any(early.high[0] < NEARLY_AS_MANY * each.low[0] for each in later)

    def _outgrow_pilot(self, period: Period, times: Ints, clock: int) -> None:
        """A baseline of a few trial requests gives way, once, to the far larger traffic that follows it."""
        state = self.state
        state.inside += int(np.count_nonzero(times < period.end))
        later = times[times >= period.end]
        if state.inside < LARGEST_PILOT and len(later):
            state.resumed = min(state.resumed, int(later.min()))
            state.after += int(np.count_nonzero(later < state.resumed + period.length))
            if state.after >= max(PILOT_OUTGROWN_AT * state.inside, MIN_START_EVENTS):
                state.inside, state.earliest = LARGEST_PILOT, [state.resumed] * MIN_START_EVENTS
                self._place_inputs(state.resumed, clock)

    def _place_inputs(self, start: int, clock: int) -> None:
        length = self._timing.baseline
        # The outcomes' baseline may start up to `wait` later.
        if self._place(INPUTS, start, length, self._grain(length), clock, self._settings.labels.wait):
            self.state.periods.pop(OUTCOMES, None)
            self._of, self._lead_seen = {INPUTS: self._of[INPUTS]}, None

    def _place(self, name: str, start: int, length: int, grain: int, clock: int, beyond: int = 0) -> bool:
        """Returns whether that changed anything."""
        start, old = floor(start, grain), self.state.periods.get(name)
        end = start + ceil(length, grain)
        if old and (old.start, old.end, old.grain) == (start, end, grain):
            return False
        movable_until = old.movable_until if old and start <= old.start else clock + length
        self.state.periods[name] = Period(start, end, grain, movable_until, old.excluded if old else [])
        self._buckets.pins[name] = Pin(start, end + beyond, grain)
        self._open(name, self.state.periods[name])
        return True

    def _open(self, name: str, period: Period) -> None:
        counted = Stat.PREDICTIONS if name == INPUTS else Stat.DELAY
        self._of[name] = Baseline(period, self._buckets, counted, self._of_reference if self.uses_reference else None)
        if name == OUTCOMES:
            self._of[COVERAGE] = Baseline(period, self._buckets, counted)

    def _of_reference(self) -> tuple[Hashable, Cells]:
        stamp = self._codebook.versions.revision, self._codebook.segments.revision
        if stamp != self._reference[0]:
            self._reference = stamp, reference_cells(self._references, self._codebook)
        return self._reference
