"""Runs one experiment: counts the join's deltas, analyses the mature data at each check, and records the verdict."""

from dataclasses import replace
from functools import partial

import numpy as np

from monitor.aggregates.deltas import combine
from monitor.config.experiment import ExperimentSettings
from monitor.core.times import MAX_TIME, MIN_TIME, MINUTE, floor
from monitor.experiments.aggregator import ExperimentAggregator, ModelContext
from monitor.experiments.allocation import Allocation
from monitor.experiments.analysis import Design, InterimAnalysis, decide
from monitor.experiments.assignment import is_in_experiment, read_arms
from monitor.experiments.buckets import ExperimentBuckets
from monitor.experiments.completeness import ArmMaturity, RevisionTracker
from monitor.experiments.daily import DailyEffects
from monitor.experiments.results import Result, build_result
from monitor.experiments.state import Decision, ExperimentState
from monitor.experiments.templates import summarize
from monitor.join.delta import JoinDelta, PredictionsAdded
from monitor.join.records import received
from monitor.store.buckets import BucketStore
from monitor.windows.buckets import Buckets
from monitor.windows.corrections import incomparable_metrics
from monitor.windows.maturity import Maturity, mature_lookback
from monitor.windows.view import ModelView


class Experiment:
    """One experiment, loaded from the database. It updates `state` in place, and the model's pipeline saves that."""

    def __init__(self, settings: ExperimentSettings, state: ExperimentState, context: ModelContext) -> None:
        self.settings = settings
        self.state = state
        self._model = model = context.settings
        metrics = [context.metric(name, state) for name in settings.metrics]
        self._design = Design(settings, model, metrics, state.incomparable, state.unbalanced)
        self.aggregator = ExperimentAggregator(settings, state, context, self._design.linearizations)
        store = BucketStore(context.database, context.owner(state))
        self.buckets = ExperimentBuckets(Buckets(store, state.retention, model.timing.bucket))
        self._daily_effects = DailyEffects(self.buckets)
        new_maturity = partial(
            Maturity, settings=model, value_codes=context.codebook.value_codes, metrics=settings.metrics
        )
        self._maturity = ArmMaturity(state.maturity, new_maturity)
        self._revisions = RevisionTracker(min(model.timing.check_every, MINUTE))
        self._last_analysis: InterimAnalysis | None = None  # None until the first check after loading
        self._cached_result: Result | None = None
        self._drop_excluded_evidence()

    def apply(self, delta: JoinDelta, clock: int) -> None:
        """Counts the joined rows that a delta changed. `clock` is the model's clock."""
        parts = []
        for change in delta.row_changes:
            parts += self.aggregator.count_change(change)
            if isinstance(change, PredictionsAdded):
                arms = read_arms(self.state, change.new.records)
                inside = is_in_experiment(arms)
                for pair in np.unique(arms[inside] << 32 | change.new.records["version_hash"][inside]).tolist():
                    self.state.record_version(*divmod(pair, 1 << 32))
                self._maturity.record_predictions(arms[inside], change.new.records["arrival"][inside])
        if len(delta.outcomes):
            self._maturity.record_outcomes(int(received(delta.outcomes).max()))
        if len(deltas := combine(parts)):
            self.buckets.add(deltas)
            mature_until = self.state.mature_until
            if mature_until is None:
                # Until the delays are known, any past time may turn out to be mature.
                mature_until = floor(clock, self._model.timing.bucket)
            self._revisions.add(deltas, mature_until, clock)

    def check(self, view: ModelView) -> None:
        """Analyses the mature data and, unless that data is still changing, records the evidence and the verdict."""
        state = self.state
        self._advance_maturity(view)
        self._set_aside(sorted(incomparable_metrics(view).intersection(self.settings.metrics)))
        analysis = self._analyse()
        if view.is_final or self._revisions.is_settled(analysis.strata.cells, view.clock):
            is_rewritten = self._revisions.is_rewritten(analysis.strata.cells)
            self._revisions.reset()
            if is_rewritten:
                state.evidence, state.aa_evidence, state.before_edits = {}, {}, []
                analysis = self._analyse()
            if (unbalanced := analysis.unbalanced) != state.unbalanced:
                self._switch_adjustments(unbalanced)
                analysis = self._analyse()
            self._record(analysis, view.clock)
        self._last_analysis, self._cached_result = analysis, None
        self.buckets.roll_up(min(view.confirmed, view.now), mature_lookback(self._model))

    def rewind(self, now: int) -> None:
        """Goes back to a clock of `now`, and drops the evidence from time that only a wrong clock had made mature."""
        state = self.state
        state.retention.rewind(now)
        mature_until = self._maturity.rewind(now)
        if state.mature_until is not None and state.mature_until > mature_until:
            state.mature_until, state.decision, state.before_edits = None, None, []
            self._drop_evidence_after(mature_until)
        if state.announcement and state.announcement.live_since:
            state.announcement.live_since = min(state.announcement.live_since, now)

    def save(self) -> None:
        self.buckets.save()
        self.aggregator.save()

    @property
    def summary(self) -> str:
        """The verdict, or what the experiment is waiting for, in a sentence or two."""
        analysis = self._latest_analysis()
        return summarize(analysis, self.state, self._maturity.still_learning(analysis.allocation))

    def result(self, timed: bool) -> Result:
        """Returns the report's section as of the last check. `timed` is False if the predictions have no timestamps."""
        if self._cached_result is None or self._last_analysis is None:
            analysis, summary = self._latest_analysis(), self.summary
            daily_effects = self._daily_effects.compute(analysis) if timed else None
            self._cached_result = build_result(analysis, self.state, summary, self.buckets, daily_effects)
        return self._cached_result

    def _latest_analysis(self) -> InterimAnalysis:
        return self._last_analysis or self._analyse()

    @property
    def _end(self) -> int:
        """The setting `end`, rounded up to a bucket's edge."""
        return MAX_TIME if self.settings.end is None else self.buckets.edge(self.settings.end, up=True)

    def _allocation(self) -> Allocation:
        return self.buckets.allocation(len(self.state.arms)).before(self._end)

    def _advance_maturity(self, view: ModelView) -> None:
        state, now = self.state, view.now
        reached = self._maturity.update(self.buckets.read_arm, self._allocation(), view.clock, view.confirmed)
        if view.is_final and view.mature_until == now:
            # A replay has ended with all its labels, but a slower arm's business values may still be incomplete.
            lag = self._maturity.lag_at_end(self.buckets.total())
            reached = floor(view.clock - lag, self._model.timing.bucket) if lag else now
        if reached is not None:
            state.mature_until = max(min(reached, now), MIN_TIME if state.mature_until is None else state.mature_until)

    def _analyse(self) -> InterimAnalysis:
        end, allocation = self._end, self._allocation()
        # The versions of a paired experiment meet on the same ids, so changing shares cannot bias it.
        stratum_rows = allocation.one_stratum() if self.settings.paired else allocation.strata()
        starts = allocation.starts[stratum_rows].tolist()
        until = MIN_TIME if self.state.mature_until is None else min(self.buckets.edge(self.state.mature_until), end)
        self.buckets.pin_edges([*starts, until, end])
        edges = [start for start in starts if start < until]
        if edges:
            edges.append(until)
        cells = self.buckets.read_between("strata", edges, with_groups=True)
        return InterimAnalysis(self._design, self.state, allocation, stratum_rows, edges, cells)

    def _record(self, analysis: InterimAnalysis, clock: int) -> None:
        """Stores an analysis's evidence and verdict.

        No evidence about a challenger is stored during a mismatch or before `min_duration`. Otherwise a novelty effect
        that gave p = 0.001 on the first day and then wore off would still win when `min_duration` is over.
        """
        state, names = self.state, self.settings.metrics
        state.mismatch = bool(analysis.sample_ratio and analysis.sample_ratio.is_mismatch(state.mismatch))
        state.aa_evidence = {name: result.evidence for name, result in zip(names, analysis.aa_results, strict=True)}
        if state.mismatch or analysis.is_before_min_duration:
            state.decision = None
            return
        for arm, by_metric in analysis.results.items():
            state.evidence[arm] = {name: result.evidence for name, result in zip(names, by_metric, strict=True)}
        earlier = state.decision
        decided = decide(analysis.results, self.settings.control, earlier.winner if earlier else None)
        if not earlier or (earlier.verdict, earlier.winner) != decided:
            state.decision = Decision(*decided, clock) if decided else None

    def _set_aside(self, incomparable: list[str]) -> None:
        """Stops testing the metrics that the labels would misstate, and drops the evidence about them."""
        state = self.state
        if incomparable != state.incomparable:
            state.incomparable, state.before_edits = incomparable, []
            self._design = replace(self._design, incomparable=incomparable)
            for by_metric in state.evidence.values():
                for name in incomparable:
                    by_metric.pop(name, None)
            self._daily_effects = DailyEffects(self.buckets)
            if self.settings.metrics[0] in incomparable:
                state.decision = None

    def _switch_adjustments(self, unbalanced: list[str]) -> None:
        """Tests the `unbalanced` metrics without their covariates from now on, and the other metrics with them.

        A metric whose test changes loses its evidence, so a verdict that rested on a biased adjustment is withdrawn.
        """
        state = self.state
        for name in {*unbalanced} ^ {*state.unbalanced}:
            for by_metric in (*state.evidence.values(), state.aa_evidence):
                by_metric.pop(name, None)
        state.unbalanced, state.before_edits = unbalanced, []
        self._design = replace(self._design, unbalanced=unbalanced)
        self._daily_effects = DailyEffects(self.buckets)

    def _drop_excluded_evidence(self) -> None:
        """Drops the evidence that no longer holds under edited settings.

        Evidence from data after `end` is dropped. If `min_duration` has grown, all the challengers' evidence is.
        """
        state = self.state
        if self.settings.min_duration > state.min_duration:
            state.evidence = {arm: {} for arm in state.evidence}
        state.min_duration = self.settings.min_duration
        self._drop_evidence_after(self._end)

    def _drop_evidence_after(self, end: int) -> None:
        evidence = self.state.evidence
        for arm, by_metric in evidence.items():
            evidence[arm] = {name: shown for name, shown in by_metric.items() if shown.mature_until <= end}
