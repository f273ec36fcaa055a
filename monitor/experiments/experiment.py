"""One running experiment: it takes the join's changes, looks at them on the schedule, and keeps its verdict."""

from functools import partial

from monitor.config.experiment import ExperimentSettings
from monitor.experiments import wording
from monitor.experiments.allocation import Allocation
from monitor.experiments.counting import Counting, Host
from monitor.experiments.days import Days
from monitor.experiments.describe import describe
from monitor.experiments.horizon import Horizon
from monitor.experiments.ledger import Ledger
from monitor.experiments.look import Design, Look
from monitor.experiments.results import Result
from monitor.experiments.revisions import Revisions
from monitor.experiments.state import Decision, ExperimentState
from monitor.experiments.verdict import decide
from monitor.join.standing import Entries
from monitor.metrics.changes import combine
from monitor.store.parts import Parts
from monitor.times import DAWN, FOREVER, MINUTE, floor
from monitor.windows.buckets import Buckets
from monitor.windows.maturity import Maturity, mature_reach
from monitor.windows.view import View


class Experiment:
    """A `Follower` of the join."""

    def __init__(self, settings: ExperimentSettings, state: ExperimentState, host: Host) -> None:
        model = host.settings
        self.settings, self.state = settings, state
        self._bucket, self._reach = model.timing.bucket, mature_reach(model)
        self._design = Design(settings, model, [host.metrics[name] for name in settings.metrics])
        self.counting = Counting(settings, state, host, self._design.measures)
        self._ledger = Ledger(Buckets(Parts(host.database, host.owner(state)), state.kept, self._bucket))
        self._days = Days(self._ledger)
        codes = host.codebook.value_codes
        self._horizon = Horizon(
            state.maturity, partial(Maturity, settings=model, value_codes=codes, of=settings.metrics)
        )
        self._revisions = Revisions(min(model.timing.check_every, MINUTE))
        self._look: Look | None = None
        self._result: Result | None = None
        self._forget_what_is_ruled_out()

    def add_predictions(self, known: Entries, new: Entries, facts: Entries) -> None:
        arm, records = self.counting.add_predictions(known, new, facts)
        self._horizon.note_predictions(arm, records["arrival"])

    def change_outcomes(self, predictions: Entries, before: Entries, after: Entries) -> None:
        self.counting.change_outcomes(predictions, before, after)

    def note_outcomes(self, last_arrival: int) -> None:
        self._horizon.note_outcomes(last_arrival)

    def count(self, clock: int) -> None:
        """Moves what `counting` has gathered into the cells."""
        if len(changes := combine(self.counting.rows)):
            self._ledger.add(changes)
            # Before the first horizon, any past time may turn out to be mature.
            horizon = floor(clock, self._bucket) if self.state.horizon is None else self.state.horizon
            self._revisions.note(changes, horizon, clock)
        self.counting.rows.clear()

    def save(self) -> None:
        self._ledger.buckets.save()
        self.counting.units.save()

    def check(self, view: View) -> None:
        state, clock, now = self.state, view.clock, view.now
        reached = self._horizon.update(self._ledger.of_arm, self._allocation(), clock, view.confirmed)
        if view.is_final and view.mature_until == now:
            lag = self._horizon.lag_at_end(self._ledger.buckets.read(DAWN, FOREVER))
            reached = floor(clock - lag, self._bucket) if lag else now
        if reached is not None:
            state.horizon = max(min(reached, now), DAWN if state.horizon is None else state.horizon)
        look = self._take_look()
        if view.is_final or self._revisions.are_settled(look.samples.cells, clock):
            if self._revisions.take_rewritten(look.samples.cells):
                state.evidence, state.halves, state.before_edits = {}, {}, []
                look = self._take_look()
            self._record(look, clock)
        self._look, self._result = look, None
        self._ledger.buckets.expire(min(view.confirmed, now), self._reach, FOREVER)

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
        return wording.summary(look, self.state, self._horizon.learning(look.allocation))

    def result(self, timed: bool) -> Result:
        """As of the last check."""
        if self._result is None or self._look is None:
            look = self._latest
            self._result = describe(
                look, self.state, self.summary, self._ledger, self._days.of(look) if timed else None
            )
        return self._result

    @property
    def _latest(self) -> Look:
        return self._look or self._take_look()

    @property
    def _end(self) -> int:
        return FOREVER if self.settings.end is None else self._ledger.edge(self.settings.end, up=True)

    def _forget_what_is_ruled_out(self) -> None:
        """By a new `end`, or a longer `min_duration`."""
        state, longer = self.state, self.settings.min_duration > self.state.min_duration
        state.min_duration = self.settings.min_duration
        for arm, shown in state.evidence.items():
            state.evidence[arm] = {name: each for name, each in shown.items() if each.until <= self._end and not longer}

    def _allocation(self) -> Allocation:
        return self._ledger.allocation(len(self.state.arms)).before(self._end)

    def _take_look(self) -> Look:
        end, horizon = self._end, self.state.horizon
        allocation = self._allocation()
        strata = allocation.one_stratum() if self.settings.paired else allocation.strata()
        starts = allocation.starts[strata].tolist()
        until = DAWN if horizon is None else min(self._ledger.edge(horizon), end)
        self._ledger.buckets.pin_edges([*starts, until, end])
        edges = [start for start in starts if start < until]
        if edges:
            edges.append(until)
        return Look(
            self._design, self.state, allocation, strata, edges, self._ledger.pieces("strata", edges, groups=True)
        )

    def _record(self, look: Look, clock: int) -> None:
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
