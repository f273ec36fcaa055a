"""One running experiment: it takes the join's changes, looks at them on the schedule, and keeps its verdict.

Up to when the labels of every arm are complete.

How much of an experiment's mature data has changed after it was looked at.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.aggregates.deltas import CellDeltas, combine
from monitor.config.experiment import ExperimentSettings
from monitor.core.arrays import Floats, Ints
from monitor.core.times import MAX_TIME, MIN_TIME, MINUTE, floor
from monitor.experiments import templates
from monitor.experiments.aggregator import ExperimentAggregator, ModelContext
from monitor.experiments.allocation import Allocation
from monitor.experiments.analysis import Design, InterimAnalysis, decide
from monitor.experiments.arm_cells import CONTROL, holds_metric
from monitor.experiments.buckets import ExperimentBuckets
from monitor.experiments.contrast import MIN_CASES
from monitor.experiments.days import Days
from monitor.experiments.results import Result
from monitor.experiments.state import Decision, ExperimentState
from monitor.experiments.summary import describe
from monitor.join.delta import JoinDelta, PredictionsAdded
from monitor.join.records import received
from monitor.stats.linearization import ZERO
from monitor.store.buckets import BucketStore
from monitor.windows.buckets import Buckets
from monitor.windows.maturity import Maturity, MaturityState, mature_reach
from monitor.windows.view import ModelView

UNSETTLED = 0.01
"""While history is being sent, one arm's may be in and another's not."""
REWRITTEN = 0.1
"""Past this, what earlier looks showed was of other data."""


class ArmMaturity:
    """Each arm learns its own delays: among all traffic, those of a small and slow arm would go unseen."""

    def __init__(self, states: dict[int, MaturityState], make: Callable[[MaturityState], Maturity]) -> None:
        self._states, self._make = states, make
        self._arms = {arm: make(state) for arm, state in states.items()}

    def note_predictions(self, arm: Ints, arrivals: Ints) -> None:
        for each in np.unique(arm).tolist():
            if each not in self._arms:
                self._arms[each] = self._make(self._states.setdefault(each, MaturityState()))
            mine = arrivals[arm == each]
            self._arms[each].note_predictions(len(mine), int(mine[0]), int(mine[-1]))

    def note_outcomes(self, last_arrival: int) -> None:
        for maturity in self._arms.values():
            maturity.note_outcomes(last_arrival)

    def update(
        self, read: Callable[[int, int, int], Cells], traffic: Allocation, clock: int, confirmed: int = MAX_TIME
    ) -> int | None:
        """`read` gives an arm's cells between two times. None while an arm's delay is being learned."""
        for arm, maturity in self._arms.items():
            maturity.update(partial(read, arm), clock, confirmed)
        ends = {arm: until for arm, state in self._states.items() if (until := state.until) is not None}
        if self.learning(traffic) or not ends:
            return None
        # An arm whose last prediction is mature holds up no other.
        waiting = [arm for arm in _weighty(traffic) if traffic.predictions[traffic.starts >= ends[arm], arm].any()]
        return min(ends[arm] for arm in waiting) if waiting else max(ends.values())

    def rewind(self, now: int) -> int:
        """Returns the latest time that is still mature in any arm."""
        for maturity in self._arms.values():
            maturity.rewind(now)
        return max((state.until for state in self._states.values() if state.until is not None), default=MIN_TIME)

    def learning(self, traffic: Allocation) -> list[int]:
        return [arm for arm in _weighty(traffic) if self._states[arm].until is None]

    def lag_at_end(self, total: Cells) -> int:
        return self._make(MaturityState()).lag_at_end(total.pooled())


def _weighty(traffic: Allocation) -> list[int]:
    """A challenger with too few predictions to be tested, such as a stray version, is not waited for."""
    counts = enumerate(traffic.predictions.sum(axis=0))
    return [arm for arm, count in counts if count >= (1 if arm == CONTROL else MIN_CASES)]


class Revisions:
    def __init__(self, recent: int) -> None:
        self._recent = recent
        self._latest: deque[tuple[int, Floats]] = deque()
        self._since_look = np.zeros(2)

    def note(self, changes: CellDeltas, horizon: int, clock: int) -> None:
        revised = _cases(changes.where(changes.starts < horizon))
        self._forget(clock)
        self._latest.append((clock, revised))
        self._since_look += revised

    def are_settled(self, mature: CellDeltas, clock: int) -> bool:
        self._forget(clock)
        return bool(np.all(sum(revised for _, revised in self._latest) <= UNSETTLED * _cases(mature)))

    def take_rewritten(self, mature: CellDeltas) -> bool:
        """Since the last call."""
        revised, self._since_look = self._since_look, np.zeros(2)
        return bool(np.any(revised > REWRITTEN * _cases(mature)))

    def _forget(self, clock: int) -> None:
        while self._latest and self._latest[0][0] < clock - self._recent:
            self._latest.popleft()


def _cases(changes: CellDeltas) -> Floats:
    """All of them, and those that are not zero: where sales are rare, a few are a large revision."""
    counts = np.abs(changes.count) * holds_metric(changes) * changes.is_overall
    return np.array([counts.sum(), counts[changes.cell != ZERO].sum()])


class Experiment:
    def __init__(self, settings: ExperimentSettings, state: ExperimentState, host: ModelContext) -> None:
        model = host.settings
        self.settings, self.state = settings, state
        self._bucket, self._reach = model.timing.bucket, mature_reach(model)
        self._design = Design(settings, model, [host.metrics[name] for name in settings.metrics])
        self.counting = ExperimentAggregator(settings, state, host, self._design.measures)
        self._ledger = ExperimentBuckets(
            Buckets(BucketStore(host.database, host.owner(state)), state.kept, self._bucket)
        )
        self._days = Days(self._ledger)
        codes = host.codebook.value_codes
        self._horizon = ArmMaturity(
            state.maturity, partial(Maturity, settings=model, value_codes=codes, of=settings.metrics)
        )
        self._revisions = Revisions(min(model.timing.check_every, MINUTE))
        self._look: InterimAnalysis | None = None
        self._result: Result | None = None
        self._forget_what_is_ruled_out()

    def apply(self, delta: JoinDelta, clock: int) -> None:
        """Counts the joined rows that a delta changed. `clock` is the model's clock."""
        for change in delta.row_changes:
            if isinstance(change, PredictionsAdded):
                arm, records = self.counting.add_predictions(change.known, change.new, change.outcomes)
                self._horizon.note_predictions(arm, records["arrival"])
            else:
                self.counting.change_outcomes(change.predictions, change.before, change.after)
        if len(delta.outcomes):
            self._horizon.note_outcomes(int(received(delta.outcomes).max()))
        if len(changes := combine(self.counting.rows)):
            self._ledger.add(changes)
            # Before the first horizon, any past time may turn out to be mature.
            horizon = floor(clock, self._bucket) if self.state.horizon is None else self.state.horizon
            self._revisions.note(changes, horizon, clock)
        self.counting.rows.clear()

    def save(self) -> None:
        self._ledger.buckets.save()
        self.counting.units.save()

    def check(self, view: ModelView) -> None:
        state, clock, now = self.state, view.clock, view.now
        reached = self._horizon.update(self._ledger.of_arm, self._allocation(), clock, view.confirmed)
        if view.is_final and view.mature_until == now:
            lag = self._horizon.lag_at_end(self._ledger.buckets.read(MIN_TIME, MAX_TIME))
            reached = floor(clock - lag, self._bucket) if lag else now
        if reached is not None:
            state.horizon = max(min(reached, now), MIN_TIME if state.horizon is None else state.horizon)
        look = self._take_look()
        if view.is_final or self._revisions.are_settled(look.samples.cells, clock):
            if self._revisions.take_rewritten(look.samples.cells):
                state.evidence, state.halves, state.before_edits = {}, {}, []
                look = self._take_look()
            self._record(look, clock)
        self._look, self._result = look, None
        self._ledger.buckets.expire(min(view.confirmed, now), self._reach, MAX_TIME)

    def rewind(self, now: int) -> None:
        """Forgets the looks that took time for mature because the clock was ahead."""
        state = self.state
        state.kept.rewind(now)
        until = self._horizon.rewind(now)
        if state.horizon is not None and state.horizon > until:
            state.horizon, state.decision, state.before_edits = None, None, []
            for arm, shown in state.evidence.items():
                state.evidence[arm] = {name: each for name, each in shown.items() if each.until <= until}
        if state.announcement and state.announcement.heard:
            state.announcement.heard = min(state.announcement.heard, now)

    @property
    def summary(self) -> str:
        look = self._latest
        return templates.summary(look, self.state, self._horizon.learning(look.allocation))

    def result(self, timed: bool) -> Result:
        """As of the last check."""
        if self._result is None or self._look is None:
            look = self._latest
            self._result = describe(
                look, self.state, self.summary, self._ledger, self._days.of(look) if timed else None
            )
        return self._result

    @property
    def _latest(self) -> InterimAnalysis:
        return self._look or self._take_look()

    @property
    def _end(self) -> int:
        return MAX_TIME if self.settings.end is None else self._ledger.edge(self.settings.end, up=True)

    def _forget_what_is_ruled_out(self) -> None:
        """By a new `end`, or a longer `min_duration`."""
        state, longer = self.state, self.settings.min_duration > self.state.min_duration
        state.min_duration = self.settings.min_duration
        for arm, shown in state.evidence.items():
            state.evidence[arm] = {name: each for name, each in shown.items() if each.until <= self._end and not longer}

    def _allocation(self) -> Allocation:
        return self._ledger.allocation(len(self.state.arms)).before(self._end)

    def _take_look(self) -> InterimAnalysis:
        end, horizon = self._end, self.state.horizon
        allocation = self._allocation()
        strata = allocation.one_stratum() if self.settings.paired else allocation.strata()
        starts = allocation.starts[strata].tolist()
        until = MIN_TIME if horizon is None else min(self._ledger.edge(horizon), end)
        self._ledger.buckets.pin_edges([*starts, until, end])
        edges = [start for start in starts if start < until]
        if edges:
            edges.append(until)
        return InterimAnalysis(
            self._design, self.state, allocation, strata, edges, self._ledger.pieces("strata", edges, groups=True)
        )

    def _record(self, look: InterimAnalysis, clock: int) -> None:
        """Nothing from before `min_duration` is remembered, or a novelty that wore off would still win at its end."""
        state, names = self.state, self.settings.metrics
        state.mismatch = bool(look.split and look.split.is_off(state.mismatch))
        state.halves = {name: each.evidence for name, each in zip(names, look.halves, strict=True)}
        if state.mismatch or look.is_too_soon:
            state.decision = None
            return
        for arm, judged in look.judged.items():
            state.evidence[arm] = {name: each.evidence for name, each in zip(names, judged, strict=True)}
        earlier = state.decision
        found = decide(look.judged, self.settings.control, earlier.winner if earlier else None)
        if not earlier or (earlier.verdict, earlier.winner) != found:
            state.decision = Decision(*found, clock) if found else None
