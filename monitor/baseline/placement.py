"""Decides where a model's baselines lie in time, and moves them when the user resets them.

A model has two baseline periods. The period for its *inputs* needs no labels, and starts with the first real traffic.
The period for its *outcomes* grows only as labels mature. It starts with the inputs' period, unless the earliest
predictions have lost their outcomes. For a while, either period can still move, since history may be sent after live
traffic began. start.py finds where the inputs' period should start.

The pipeline passes every batch to `Baselines`, and the check runner updates it before each round of checks. All times
are event times unless they are called `clock`. A range includes its start and excludes its end.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np

from monitor.aggregates.cells import EMPTY, Cells
from monitor.aggregates.deltas import CellDeltas
from monitor.aggregates.statistics import Stat, for_metrics
from monitor.baseline.fits import Fits, digest
from monitor.baseline.period import Baseline, Exclusion, Period
from monitor.baseline.start import CANDIDATES, LEFT_OUT, BaselinesState, StartFinder
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Ints
from monitor.core.cache import VersionedCache
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME, ceil, floor, iso
from monitor.join.codebook import Codebook
from monitor.stats.intervals import Estimate, proportion
from monitor.tasks.base import LabelEstimator, Task
from monitor.windows.activity import VersionActivity
from monitor.windows.buckets import Buckets, Pin
from monitor.windows.reference import Reference, reference_cells
from monitor.windows.removal import RemovedTraffic
from monitor.windows.view import ModelView

INPUTS, OUTCOMES, COVERAGE = "inputs", "outcomes", "coverage"

MIN_EARLY_COVERAGE = 0.95
"""The earliest predictions have lost outcomes if their labelled share is clearly under 95% of later predictions'."""
PLACEMENTS_PER_BUCKET = 4
"""How often the start of the outcomes' period is reconsidered, in each bucket of the period's resolution."""


@dataclass(frozen=True)
class EarlierBaselines:
    """The baselines as they were before a reset. This is stored."""

    state: BaselinesState
    pins: dict[str, Pin]
    latest: dict[str, int]  # by the baseline's name, how far its data reached


@dataclass(frozen=True, eq=False)
class _Estimator:
    """A `LabelEstimator` whose `repr` says what it was fitted to, so that it can be part of a stored fit's key."""

    fitted_to: bytes
    estimate: LabelEstimator = field(repr=False)

    @classmethod
    def fit(cls, task: Task, cells: Cells) -> "_Estimator":
        read = for_metrics(cells.overall())
        # The last bits of a sum depend on the order of its terms, which compacting the buckets changes.
        mantissas, exponents = np.frexp(read.sums)
        return cls(digest(read.keys, mantissas.astype(np.float32), exponents), task.label_estimator(cells))

    def __call__(self, cells: Cells) -> Cells:
        return self.estimate(cells)


class Baselines:
    """The baselines of one model. Each is None until it has been placed, and is a new object whenever it moves."""

    def __init__(
        self,
        state: BaselinesState,
        settings: ModelSettings,
        buckets: Buckets,
        codebook: Codebook,
        references: Mapping[str, Reference],
        activity: VersionActivity,
        fits: Fits | None,
    ) -> None:
        self.state = state
        self.fits = fits
        self._settings = settings
        self._timing = settings.timing
        self._buckets = buckets
        self._codebook = codebook
        self._references = references
        self._start = StartFinder(state, settings, buckets, activity)
        self._reference: tuple[Hashable, Cells] = None, EMPTY
        self._estimators = VersionedCache[None, LabelEstimator]()
        self._outcomes_placed_at: Hashable = None
        self._baselines: dict[str, Baseline] = {}
        for name, period in state.periods.items():
            self._open(name, period)

    @property
    def inputs(self) -> Baseline | None:
        return self._baselines.get(INPUTS)

    @property
    def outcomes(self) -> Baseline | None:
        return self._baselines.get(OUTCOMES)

    @property
    def coverage(self) -> Baseline | None:
        """The outcomes' period, read from live traffic even if there is a reference: a file shows no label coverage."""
        return self._baselines.get(COVERAGE)

    @property
    def uses_reference(self) -> bool:
        return bool(self._references) and not self.state.was_reset

    @property
    def outcomes_since(self) -> int:
        """Where the outcomes' history starts, if that is later than the predictions' history. Otherwise MIN_TIME."""
        if self.state.was_reset or self.inputs is None:
            return MIN_TIME
        if self.outcomes is None:
            return self.state.first_outcome
        return self.outcomes.period.start if self.outcomes.period.start > self.inputs.period.start else MIN_TIME

    @property
    def labels_lost_before(self) -> int:
        """Like `outcomes_since`, but MIN_TIME until mature data has shown that the earliest outcomes are lost."""
        return self.outcomes_since if self.outcomes else MIN_TIME

    def label_estimator(self, task: Task) -> LabelEstimator | None:
        """Returns the calibration that estimates metrics without labels, once there are labels to learn it from."""
        baseline = self.inputs if self.uses_reference else self.outcomes
        if not (any(metric.estimable for metric in task.metrics) and baseline and baseline.is_usable):
            return None
        cache_key, cells = baseline.whole()
        return self._estimators.get(None, (baseline, cache_key, task.adjustments), lambda: _Estimator.fit(task, cells))

    def notes(self) -> Iterator[str]:
        """Yields a note if older predictions are left out of a baseline of live traffic."""
        if not self.uses_reference:
            yield from self._start.notes()

    # Following the traffic.

    def record_predictions(self, predictions: Array, clock: int) -> None:
        """Places the inputs' period. `predictions` has the fields `ts` and `version`.

        Call it after `activity` has recorded the predictions, and before the deltas go to the buckets, so that old
        deltas are pinned.
        """
        if self.state.was_reset:
            return
        periods, times = self.state.periods, predictions["ts"]
        if INPUTS not in periods:
            self._place_inputs(int(times.min()), clock)
        if move := self._start.follow(periods[INPUTS], predictions, clock):
            self._place_inputs(*move)
        if (start := self._start.end_of_warmup(periods[INPUTS], times)) is not None:
            self._place_inputs(start, clock)
        self._start.pin_left_out(periods[INPUTS], clock)

    def record_outcomes(self, times: Ints) -> None:
        self.state.first_outcome = min(self.state.first_outcome, int(times.min()))

    def count_late_events(self, deltas: CellDeltas) -> None:
        for baseline in self._baselines.values():
            baseline.count_late_events(deltas)

    def update(self, view: ModelView) -> None:
        """Grows the inputs' baseline up to the view's present, and places and grows the outcomes' up to maturity."""
        clock, mature_until = view.clock, view.mature_until
        if self.inputs is None:
            return
        self._start.release_pins(self.inputs.period, view.confirmed)
        self.inputs.grow(view.now if view.is_final else min(clock, view.now), clock)
        if mature_until is None:
            return
        undecided = mature_until < self.state.first_outcome + self.inputs.period.stage and not self.state.was_reset
        if self.state.first_outcome < MAX_TIME and (undecided or self._is_movable(OUTCOMES, clock)):
            self._place_outcomes(self.inputs.period, clock)
        for baseline in filter(None, (self.outcomes, self.coverage)):
            baseline.grow(mature_until, clock)

    def rewind(self, now: int) -> None:
        """Forgets what a wrong clock has put after `now`."""
        self._start.rewind(now)
        if self.fits:
            self.fits.clear()
        for period in self.state.periods.values():
            period.movable_until = min(period.movable_until, now + period.length)
            period.excluded = [exclusion for exclusion in period.excluded if exclusion.start <= now]
            if period.end > now:
                period.weekend_offset = None

    def forget(self, traffic: RemovedTraffic, is_stale: Callable[[Exclusion], bool], clock: int) -> None:
        """Drops the stale exclusions after a removal, and moves a baseline that has lost its whole first stage.

        The baseline then starts with the traffic that is left. It stays movable for its length, so that the removed
        predictions bring it back if they are sent again.
        """
        if self.fits:
            self.fits.clear()
        for period in self.state.periods.values():
            period.excluded = [exclusion for exclusion in period.excluded if not is_stale(exclusion)]
            if traffic.overlaps(period.start, period.end):
                period.weekend_offset = None
        if not (old := self.state.periods.get(INPUTS)) or not traffic.count(old.start, old.end):
            return
        length, resolution = self._timing.baseline, self._resolution(self._timing.baseline)
        left = traffic.left(old.start).tolist()
        if left and left[0] < old.start + old.stage:
            return
        starts = (floor(time, resolution) for time in left or traffic.left().tolist())
        start = next(
            (at for at in starts if self._buckets.resolution_over(at, at + length, resolution) == resolution), None
        )
        self._start.restart(old, start)
        if start is not None:
            self._place_inputs(start, clock)
            return
        for name in self.state.periods:
            self._buckets.pins.pop(name, None)
        self.state.periods, self.state.was_reset, self._baselines = {}, False, {}

    # Resetting. Each method raises UserError, having changed nothing, if it cannot be done.

    def reset_to_present(self, view: ModelView, not_before: Mapping[str, int]) -> None:
        """Moves each baseline to its latest data, but starts it no earlier than its entry in `not_before`.

        A baseline whose period then ends in the future is incomplete, and grows as data comes.
        """
        length, old = self._timing.baseline, self._period_to_reset()
        ranges = {}
        for name, latest in _latest(view).items():
            start = max(latest - length, ceil(not_before[name], old.resolution), old.start)
            ranges[name] = start, start + length
        self._reset(ranges)

    def reset_to_range(self, start: int | None, end: int | None, clock: int) -> None:
        """Moves both baselines to one range. If one of its edges is None, the range has the configured length."""
        self._period_to_reset()
        start = (end or 0) - self._timing.baseline if start is None else start
        end = start + self._timing.baseline if end is None else end
        if start >= end:
            raise UserError("`from` must be before `to`.")
        if start > clock:
            raise UserError(f"`from` is ahead of the model's clock, which is at {iso(clock)}.")
        if end <= clock and not len(self._buckets.read(start, end, pinned=True)):
            raise UserError(f"No prediction from {iso(start)} to {iso(end)} is stored. Choose another period.")
        self._reset(dict.fromkeys((INPUTS, OUTCOMES), (start, end)))
        # The user has not accepted the time since then, so it is left out of the recent past.
        for baseline in filter(None, (self.inputs, self.outcomes)):
            baseline.exclude(Exclusion(baseline.period.end, clock))

    def copy(self, view: ModelView) -> EarlierBaselines:
        """Returns what `restore` needs to undo a reset that is made now."""
        own = INPUTS, OUTCOMES, CANDIDATES, LEFT_OUT
        pins = {name: pin for name, pin in self._buckets.pins.items() if name in own}
        return EarlierBaselines(deepcopy(self.state), pins, _latest(view))

    def restore(self, earlier: EarlierBaselines, view: ModelView, ended_alerts: bool) -> None:
        """Puts the earlier baselines in the stored state. The caller must then save and load the model.

        If the reset `ended_alerts`, their periods are extended to the present. The fault may have gone on with no alert
        to exclude it, and must not have become the recent past. The periods of alerts since the reset stay excluded.
        """
        for name, period in earlier.state.periods.items():
            if ended_alerts:
                open_since, end = earlier.latest[name] - self._timing.longest, _latest(view)[name]
                period.excluded = [gap.continued(open_since, ceil(end, period.resolution)) for gap in period.excluded]
            later, baseline = self.state.periods[name], Baseline(period, self._buckets, Stat.DELAY, self._timing.day)
            for gap in later.excluded:
                # An exclusion that begins where the period ends was made by the reset, and by no alert.
                if gap != Exclusion(later.end, gap.end):
                    baseline.exclude(replace(gap, persisted=False))
        earlier.state.first_outcome = self.state.first_outcome
        self.state = earlier.state
        for name in (INPUTS, OUTCOMES):
            self._buckets.pins.pop(name, None)
        self._buckets.pins.update(earlier.pins)

    def _period_to_reset(self) -> Period:
        if self.inputs is None:
            raise UserError("The model has had no prediction yet, so there is nothing to accept.")
        return self.inputs.period

    def _reset(self, ranges: Mapping[str, tuple[int, int]]) -> None:
        resolutions = {}
        for name, (start, end) in ranges.items():
            resolution = self._buckets.resolution_over(start, end, self._resolution(end - start))
            if resolution is None:
                raise UserError(
                    f"The data of {iso(start)} is past `retention`. The stored data starts at "
                    f"{iso(self._buckets.kept_since)}. Choose a later period."
                )
            resolutions[name] = resolution
        self.state.was_reset = True
        self._start.release_pins(self.state.periods[INPUTS])
        for name, (start, end) in ranges.items():
            self.state.periods.pop(name, None)
            self._place(name, start, end - start, resolutions[name], clock=MIN_TIME)

    # Placing.

    def _is_movable(self, name: str, clock: int) -> bool:
        return name not in self.state.periods or clock < self.state.periods[name].movable_until

    def _resolution(self, length: int) -> int:
        """Returns the resolution to keep a period at. Hours are fine enough for a period of a day or more."""
        return HOUR if length >= DAY and HOUR % self._timing.bucket == 0 else self._timing.bucket

    def _place_inputs(self, start: int, clock: int) -> None:
        length = self._timing.baseline
        # The outcomes' period may start up to `wait` later, so the pin is longer by `wait`.
        if self._place(INPUTS, start, length, self._resolution(length), clock, extra_pin=self._settings.labels.wait):
            outcomes = self.state.periods.pop(OUTCOMES, None)
            self._baselines, self._outcomes_placed_at = {INPUTS: self._baselines[INPUTS]}, None
            if outcomes and outcomes.excluded:
                # The incidents so far stay excluded. The next update reconsiders where this period starts.
                self._place(OUTCOMES, start, length, self._resolution(length), clock)
                self.state.periods[OUTCOMES].excluded = outcomes.excluded

    def _place_outcomes(self, inputs: Period, clock: int) -> None:
        """Starts the outcomes' period with the inputs', or at the first outcome if the earlier outcomes are lost."""
        first, start = self.state.first_outcome, inputs.start
        placed_at = first, clock // (inputs.resolution // PLACEMENTS_PER_BUCKET)
        if placed_at == self._outcomes_placed_at:
            return
        self._outcomes_placed_at = placed_at
        if first >= start + inputs.resolution and self._lacks_early_outcomes(inputs, floor(first, inputs.resolution)):
            start = ceil(first, inputs.resolution)
        resolution = self._buckets.resolution_over(start, start + inputs.length, inputs.resolution)
        self._place(OUTCOMES, start, inputs.length, resolution or inputs.resolution, clock)

    def _lacks_early_outcomes(self, inputs: Period, first_outcome: int) -> bool:
        """Says whether the outcomes' history is cut short, as when their topic has a shorter retention.

        With a full history, the oldest predictions have the largest labelled share, however slow the labels are.
        """

        def labelled_share(start: int, end: int) -> Estimate:
            stats = self._settings.ml_task.stats_by_group(self._buckets.read(start, end, pinned=True))
            return proportion(stats.labelled.sum(keepdims=True), stats.predictions.sum(keepdims=True))

        early = labelled_share(inputs.start, min(inputs.start + inputs.stage, first_outcome))
        just_before = labelled_share(max(first_outcome - inputs.stage, inputs.start), first_outcome)
        just_after = labelled_share(first_outcome, first_outcome + inputs.stage)
        if not early.value[0] > 0:
            return True
        return any(early.high[0] < MIN_EARLY_COVERAGE * later.low[0] for later in (just_before, just_after))

    def _place(self, name: str, start: int, length: int, resolution: int, clock: int, extra_pin: int = 0) -> bool:
        """Places and pins a period, and returns whether that changed anything."""
        start, old = floor(start, resolution), self.state.periods.get(name)
        end = start + ceil(length, resolution)
        if old and (old.start, old.end, old.resolution) == (start, end, resolution):
            return False
        movable_until = old.movable_until if old and start <= old.start else clock + length
        self.state.periods[name] = Period(start, end, resolution, movable_until, old.excluded if old else [])
        self._buckets.pins[name] = Pin(start, end + extra_pin, resolution)
        self._open(name, self.state.periods[name])
        return True

    def _open(self, name: str, period: Period) -> None:
        counted = Stat.PREDICTIONS if name == INPUTS else Stat.DELAY
        reference = self._reference_cells if self.uses_reference else None
        self._baselines[name] = Baseline(period, self._buckets, counted, self._timing.day, reference)
        if name == OUTCOMES:
            self._baselines[COVERAGE] = Baseline(period, self._buckets, counted, self._timing.day)

    def _reference_cells(self) -> tuple[Hashable, Cells]:
        cache_key = self._codebook.versions.revision, self._codebook.segments.revision
        if cache_key != self._reference[0]:
            self._reference = cache_key, reference_cells(self._references, self._codebook)
        return self._reference


def _latest(view: ModelView) -> dict[str, int]:
    """Returns how far the data of each baseline reaches."""
    return {INPUTS: view.clock, OUTCOMES: view.end("mature")}
