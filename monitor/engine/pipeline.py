"""Moves one model's events through its stages, and pauses between events to run each check that is due.

    Events -> Encoder -> Joiner -> JoinDelta -> Aggregator, experiments -> ModelView -> checks -> alerts

Events are taken in order of arrival, so a check sees what it would have seen live, however large the batch is. In a
cluster, the first two stages run on other workers, and the evaluator's pipeline starts at the `JoinDelta`.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter

from monitor.aggregates.statistics import Stat
from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.alerting.notification_log import Due, NotificationRecord, Router
from monitor.alerting.tracker import AlertTracker, TrackerState
from monitor.checks.arrivals import RejectCounts, predictions_due
from monitor.checks.findings import AlertKey, Breach, Finding, Recovered
from monitor.checks.isolation import CheckIsolation
from monitor.checks.runner import CheckFigures, CheckRunner
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, MAX_TIME, MIN_TIME, floor, iso
from monitor.engine.aggregator import Aggregator
from monitor.engine.delayed_settings import load_delayed_settings
from monitor.engine.encoder import Encoder
from monitor.engine.resets import Resets, restore_bins
from monitor.engine.schedule import BatchTimes, Rest, Schedule, Silence, load_clock
from monitor.engine.slice_finder import SliceFinder
from monitor.engine.specs import ModelSpec
from monitor.experiments.aggregator import ModelContext
from monitor.experiments.experiment_set import ExperimentSet, configure_experiments
from monitor.experiments.state import ExperimentSetState
from monitor.ingest.batch import Events
from monitor.join.codebook import Codebook
from monitor.join.delta import JoinDelta
from monitor.join.joiner import Joiner, JoinStats
from monitor.join.queues import DeltaQueue, EventQueue
from monitor.rows.reader import CommittedRows
from monitor.rows.store import RowStore
from monitor.store.buckets import BucketStore, delete_owner
from monitor.store.database import Database
from monitor.store.state import StateStore
from monitor.windows.maturity import max_maturity_lag
from monitor.windows.view import ModelView


@dataclass
class StepResult:
    """What a step of the engine produced, apart from the changes to the models' own state."""

    statuses: Counter[str] = field(default_factory=Counter)  # how many events got each status
    ended: list[Alert] = field(default_factory=list)
    notifications: list[Notification] = field(default_factory=list)
    records: list[NotificationRecord] = field(default_factory=list)  # the notifications that the report lists
    check_seconds: list[float] = field(default_factory=list)  # how long each check took

    def add_due(self, due: Due) -> None:
        self.notifications += due.notifications
        self.records += due.records

    def extend(self, other: "StepResult") -> None:
        self.statuses.update(other.statuses)
        self.ended += other.ended
        self.notifications += other.notifications
        self.records += other.records
        self.check_seconds += other.check_seconds


@dataclass
class ShardJoinStats:
    """The join gauges that each shard of a cluster last reported for a model."""

    by_shard: dict[int, JoinStats] = field(default_factory=dict)


class ModelPipeline:
    """One model's stages, loaded from the database.

    A pipeline that is `sharded` belongs to a cluster's evaluator. It has no joiner, and takes deltas with `apply`.
    Any other pipeline takes events with `ingest`.
    """

    def __init__(
        self, name: str, spec: ModelSpec, database: Database, router: Router, isolation: CheckIsolation, sharded: bool
    ) -> None:
        configured, hold_outs, experiments = spec.settings, spec.hold_outs, spec.experiments
        self.timing = configured.timing
        self._store = store = StateStore(database, name)
        self.clock = clock = load_clock(store)
        self._schedule = Schedule(clock, self.timing, configured.alerts)
        self._rest, self._expired_until = Rest(), clock.confirmed
        self.is_resting = False
        """Whether the latest batch moved only the clock."""
        self.edits = self.revision = 0
        """`edits` counts the changes by events and commands. `revision` counts those by the passing of time too."""
        self._saved_revision: int | None = None
        self._delayed = load_delayed_settings(store, name, configured, clock.confirmed)
        settings = self._delayed.applied_to(configured)
        self._experiment_state = running = store.load("experiments", ExperimentSetState())
        deleted = configure_experiments(running, experiments, settings, clock.last_event, clock.confirmed)
        self.codebook = Codebook(name, settings, store, max(running.slots, default=-1) + 1)
        self._recycled_on_day = MIN_TIME // DAY

        self.encoder = Encoder(name, self.codebook, database, running)
        self._joiner = None if sharded else Joiner(name, self.codebook, database, store, clock.confirmed)
        self.row_store = None if sharded else RowStore(name, self.codebook, database)
        self.rows = self.row_store or CommittedRows(database, name, settings)
        """Reads the joined rows. In a cluster, the shards keep them, and may be ahead of this pipeline."""
        self._shard_stats = store.load("censuses", ShardJoinStats())
        buckets = BucketStore(database, name)
        self.aggregator = aggregator = Aggregator(self.encoder, buckets, store, hold_outs, self._delayed.longest_window)
        context = ModelContext(name, settings, self.codebook, aggregator.metrics, database)
        for experiment in deleted:
            delete_owner(database, context.owner(experiment))
        self.experiments = ExperimentSet(running, context)
        self.isolation = isolation
        self.checks = CheckRunner(settings, aggregator.baselines, isolation, store)
        self._alert_state = store.load("alerts", TrackerState())
        self.alerts = AlertTracker(name, self._alert_state, self.timing.longest, router, self.timing.day, settings.tags)
        self.resets = Resets(store, self.view().buckets.pins)
        aggregator.baselines.update(self.view())

    # Taking a batch

    def ingest(self, events: Sequence[Events], times: BatchTimes) -> StepResult:
        """Encodes, joins and counts a batch of events, and runs the checks that are due up to the watermark."""
        assert self._joiner, "a cluster's events are joined by its shards"
        self.encoder.count_traffic(events)
        encoded = self.encoder.encode(events, self.clock.confirmed)
        if self.row_store:
            self.row_store.offer(encoded)
        return self._run(EventQueue(encoded, self._joiner, min(times.watermark, times.confirmed_until)), times)

    def apply(self, delta: JoinDelta, times: BatchTimes) -> StepResult:
        """Counts what a cluster's shards have joined, and runs the checks that are due up to the watermark."""
        return self._run(DeltaQueue(delta, self.settings), times)

    def rest(self, times: BatchTimes) -> bool:
        """Takes a batch that has nothing for this model by moving only its clock. Returns False if work is due."""
        self.is_resting = self._rest.covers(times)
        if self.is_resting:
            clock = self.clock
            clock.time = max(clock.time, times.watermark)
            clock.confirmed = max(clock.confirmed, min(clock.time, times.confirmed_until))
        return self.is_resting

    def mark_edited(self) -> None:
        """Records that events or a command change the model. The next commit saves it, and its report is rebuilt."""
        self.edits, self.revision = self.edits + 1, self.revision + 1
        self._rest, self.is_resting = Rest(), False
        self._expire()

    @property
    def has_unsaved_changes(self) -> bool:
        """Whether anything has changed since the last `save`, apart from the clock of a model that rests."""
        return self.revision != self._saved_revision

    def _run(self, queue: EventQueue | DeltaQueue, times: BatchTimes) -> StepResult:
        clock, result = self.clock, StepResult()
        self.revision += 1
        if clock.time == MIN_TIME:
            clock.time = clock.last_check = min(times.watermark, queue.first_arrival)
        if self.aggregator.health.since == MIN_TIME:
            self.aggregator.health.since = clock.time
        self._advance(clock.time, times)  # The confirmed clock catches up, if a leap has just been confirmed.
        while times.watermark != MIN_TIME:
            due = self._schedule.next_check(queue.arrivals, times.wall, self._silences())
            if due > times.watermark:
                break
            for delta in queue.deltas_before(due):
                self._count(delta, times)
                result.statuses.update(delta.statuses)
            self._advance(due, times)
            result.extend(self._check(due >= self._schedule.live_from(times.wall), is_replay=times.wall is None))
        for delta in queue.deltas_before(MAX_TIME):
            self._count(delta, times)
            result.statuses.update(delta.statuses)
        self._advance(times.watermark, times)
        if times.wall is not None:
            self._delayed.note_time(times.wall, clock.confirmed)
            self.experiments.note_time(times.wall, clock.confirmed)
            self._rest = self._schedule.rest(self._joiner.next_expiry if self._joiner else MAX_TIME)
        return result

    def _silences(self) -> tuple[Silence, Silence]:
        """Returns the present silence of the predictions, and that of the outcomes."""
        health = self.aggregator.health
        predictions = Silence(max(health.predictions.last, health.since), predictions_due(health, self.settings))
        last = health.outcomes.last
        return predictions, Silence(
            last, MAX_TIME if last == MIN_TIME else last + health.outcomes.max_silence(self.timing)
        )

    def _count(self, delta: JoinDelta, times: BatchTimes) -> None:
        self._advance(min(delta.start, times.watermark), times)
        self.aggregator.apply(delta, self.clock.time)
        self.experiments.apply(delta, self.clock.time)
        if self.row_store:
            self.row_store.apply(delta)
        self.clock.count_records(delta.predictions_read + delta.fields_read, delta.last_arrival)

    def _advance(self, instant: int, times: BatchTimes) -> None:
        """Moves the model's clock forward to `instant`, and expires ids and buckets by the confirmed clock."""
        clock = self.clock
        clock.time = max(clock.time, instant)
        clock.confirmed = max(clock.confirmed, min(clock.time, times.confirmed_until))
        self._expire()

    def _expire(self) -> None:
        if (confirmed := self.clock.confirmed) > self._expired_until:
            self._expired_until = confirmed
            if self._joiner:
                self._joiner.advance(confirmed)
            self.resets.expire(confirmed)
            self.aggregator.expire(confirmed)

    def _check(self, is_live: bool = False, is_replay: bool = False) -> StepResult:
        """Runs the checks and experiments once, at the model's clock.

        In a daemon, only a live check notifies. In a replay every check does, as in a daemon that is never behind.
        """
        began, clock, result = perf_counter(), self.clock, StepResult()
        elapsed, mature_before = clock.time - clock.last_check, self.view().mature_until
        clock.last_check, clock.unchecked = clock.time, 0
        self.isolation.run("maturity", partial(self.aggregator.update_maturity, clock))
        view = self._view_after_selection()
        if mature_before is None:
            oldest = max(self.aggregator.activity.first, clock.time - max_maturity_lag(self.settings))
            mature_before, elapsed = floor(oldest, self.timing.bucket), 0
        # Whole windows can become mature between two checks, so the skipped ones are checked first. Experiments have
        # no windows, and so miss nothing.
        ends = self._schedule.skipped_window_ends(mature_before, view.mature_until, elapsed, self._count_records)
        for window_end in ends:
            skipped = replace(view, mature_until=window_end)
            result.ended += self._apply_findings(self.checks.run(skipped, self.alerts.firing), skipped)
        findings = self.checks.run(view, self.alerts.firing)
        self.experiments.check(view, self.isolation)
        verdicts = partial(self.experiments.findings, self.alerts.firing, view.clock, is_live)
        findings += self.isolation.run("verdicts", verdicts) or []
        before = self.alerts.firing_alerts
        result.ended += self._apply_findings(findings, view)
        self._follow_alerts(findings, before)
        SliceFinder(view, self.rows, self.aggregator.baselines.outcomes).update(self.alerts, self.isolation)
        result.check_seconds.append(perf_counter() - began)
        if is_live or is_replay:
            result.add_due(self.alerts.notify(clock.time))
        return result

    def _view_after_selection(self) -> ModelView:
        """Learns who gets a label, and returns a view. The checks share the windows that this has read."""
        view, before = self.view(), copy(self.aggregator.selection.state)
        self.isolation.run("selection", partial(self.aggregator.update_selection, view))
        return view if self.aggregator.selection.state == before else self.view()

    def _count_records(self, start: int, end: int) -> int:
        """Counts the predictions of a range of event time, and their outcomes."""
        cells = self.aggregator.read_arrivals(start, end)
        return round(cells.total(Stat.PREDICTIONS) + cells.total(Stat.DELAY))

    def _follow_alerts(self, findings: Sequence[Finding], before: Mapping[AlertKey, Alert]) -> None:
        """Tells the schedule which alerts the findings have left undecided. `before` has those that were firing."""
        pending_since, firing = dict(self._alert_state.pending), self.alerts.firing_alerts
        pending, recovering = [], []
        for finding in findings:
            key = finding.key
            if isinstance(finding, Breach) and key in pending_since:
                pending.append((pending_since[key], finding.for_duration))
            elif isinstance(finding, Recovered) and key in firing and before[key].recovering_since is None:
                recovering.append(finding.for_duration)
        self._schedule.follow_alerts(pending, recovering)

    def _apply_findings(self, findings: Sequence[Finding], view: ModelView) -> list[Alert]:
        """Hands the findings to alerting, with the versions that have stopped serving. Returns the ended alerts."""
        names = {code: view.codebook.versions[code].text for code in view.retired}
        retired = {names[code]: since for code, since in view.retired.items()}
        withdrawn = {names[code] for code in self.aggregator.activity.withdrawn(view.retired)}
        mature_until = MIN_TIME if view.mature_until is None else view.mature_until
        return self.alerts.record(findings, view.clock, retired, mature_until, withdrawn)

    def count_rejects(self, rejects: RejectCounts, other_events: int) -> None:
        """Records the model's rejects for the check on the reject rate. `other_events` counts its remaining events."""
        rate, span = self.aggregator.health.rejected, self.timing.resolve_after
        rate.record(other_events + rejects.total, rejects.total, self.clock.time, span, rejects.cause)

    def save(self) -> None:
        """Writes each stage's changes and documents. They become durable with the database's commit."""
        self._saved_revision = self.revision
        if self._joiner and self.clock.last_event == MIN_TIME:
            # A model that has had no event stores no codebook, so that any of its settings may still change. A cluster
            # cannot wait, since its forwarders need the codebook for the first event.
            self._store.save({"alerts": self._alert_state, "pulse": self.aggregator.health})
            return
        join = self._joiner.save(self.clock.confirmed) if self._joiner else {"censuses": self._shard_stats}
        self.encoder.binning.save(self.clock.time)
        aggregates = self.aggregator.save()
        self.experiments.save()
        if self.row_store:
            self.row_store.save(min(self.clock.confirmed, self.aggregator.end))
        own = {
            "clock": self.clock,
            "delayed settings": self._delayed,
            "experiments": self._experiment_state,
            "alerts": self._alert_state,
            **self.resets.save(),
        }
        self._store.save({**own, **self.codebook.documents, **join, **aggregates, **self.checks.save()})

    # Reading

    @property
    def settings(self) -> ModelSettings:
        """The settings in force. They differ from the configured ones for a day after a destructive edit."""
        return self.aggregator.settings

    @property
    def joiner(self) -> Joiner | None:
        """The model's join, or None in a cluster, whose shards have it."""
        return self._joiner

    @property
    def join_stats(self) -> JoinStats:
        return self._joiner.stats if self._joiner else sum(self._shard_stats.by_shard.values(), JoinStats())

    def view(self) -> ModelView:
        return self.aggregator.view(self.clock)

    def check_figures(self, view: ModelView, has_times: bool) -> CheckFigures:
        """Returns what the checks see in a view, for the report to show."""
        return self.checks.figures(view, has_times)

    def notes(self) -> Iterator[str]:
        """Yields the report's notes on delayed edits, on producers whose clocks are off, and on deleted rows."""
        yield from self._delayed.notes()
        yield from self.experiments.notes()
        yield from self.aggregator.notes(self.clock.time)
        if (trimmed_until := self.rows.summary().trimmed_until) is not None:
            yield (
                f"rows from before {iso(trimmed_until)} were deleted early, since all models' rows reached "
                "`rows_disk`. Metrics and alerts are not affected. Raise `rows_disk`, or lower `rows.per_day`."
            )

    # Occasional work

    @property
    def must_reopen(self) -> bool:
        """Whether the time to undo an edit is over. The edit takes effect when the pipeline is saved and loaded."""
        return self._delayed.is_due(self.clock.confirmed) or self.experiments.is_deletion_due(self.clock.confirmed)

    @property
    def must_recycle(self) -> bool:
        """Whether `recycle_codes` has work to do. The codebook is examined at most once a day."""
        today = self.clock.confirmed // DAY
        if today <= self._recycled_on_day:
            return False
        if not (is_needed := self.codebook.versions.needs_cleaning or self.codebook.segments.needs_cleaning):
            self._recycled_on_day = today
        return is_needed

    def recycle_codes(self) -> None:
        self.mark_edited()
        self._recycled_on_day = self.clock.confirmed // DAY
        self.aggregator.recycle_codes(self.clock, self.alerts.firing)

    def reset_baseline(self, start: int | None, end: int | None) -> tuple[list[Alert], bool]:
        """Accepts a period as the new baseline. Raises UserError, having changed nothing.

        Returns the alerts that ended, and whether the pipeline must be saved and loaded again to fit new feature bins.
        """
        view = self.view()
        baselines, memories = self.aggregator.baselines.copy(view), self.checks.copy_memories()
        reset = self.checks.reset_baselines(view, self.alerts.firing, start, end)
        self.mark_edited()
        ended = self.alerts.end(reset.accepted, self.clock.time, "accepted")
        incidents = tuple(dict.fromkeys(alert.incident for alert in ended))
        self.resets.add(self.clock.time, incidents, baselines, memories, dict(self.codebook.feature_codes))
        return ended, reset.has_new_bins

    def undo_reset(self, number: int | None) -> None:
        """Restores what the latest reset replaced. Raises UserError, having changed nothing.

        The caller must then save and reload. Alerts that the reset ended fire anew, if their cause is still there.
        """
        saved, view = self.resets.pop(number), self.view()
        ended_alerts = bool(saved.reset.incidents)
        self.aggregator.baselines.restore(saved.baselines, view, ended_alerts)
        self.checks.restore_memories(saved.checks, view, saved.reset.time if ended_alerts else None)
        restore_bins(self.codebook.features, saved.feature_codes)

    def rewind(self, now: int) -> None:
        """Moves the stored times back to `now`, after a wrong clock. The caller must then save and reload."""
        for stage in (self.clock, self.aggregator, self.alerts, self.experiments, self.resets):
            stage.rewind(now)

    # For a cluster's evaluator

    def set_shard_stats(self, shard: int, stats: JoinStats) -> None:
        if stats != self._shard_stats.by_shard.get(shard):
            self._shard_stats.by_shard[shard] = stats
            self.mark_edited()

    def reload_codebook(self) -> None:
        """Loads the codes, bins and sampled rows that the forwarders have stored."""
        self.revision += 1
        self.codebook.reload(self._store)
        self.encoder.binning.read_sample()

    # For a replay

    def keep_all_buckets(self) -> None:
        """Keeps buckets from being deleted. The limits on versions and segment values still use `retention`."""
        self.aggregator.settings = self.settings.model_copy(update={"retention": MAX_TIME})

    def end_at(self, last_prediction: int) -> None:
        """Stops the windows at the bucket of the last prediction's timestamp, however long outcomes go on."""
        self.aggregator.end = floor(last_prediction, self.timing.bucket) + self.timing.bucket
        self.checks.end_at(last_prediction)

    def finish(self, timeless: bool) -> StepResult:
        """Runs the last checks. `timeless` means that no prediction had a `ts`.

        If every prediction has its outcome, all the predictions become mature, and are checked as such.
        """
        aggregator, maturity, result = self.aggregator, self.aggregator.maturity, StepResult()
        aggregator.is_final = True
        total = self.view().total()
        if timeless or not len(total):
            maturity.advance_to(aggregator.end)
            self.experiments.check(self._view_after_selection(), self.isolation)
            return result
        if (total.labelled == total.labellable).all():
            checked_until = maturity.state.until
            if checked_until is None:
                checked_until = max(aggregator.end - aggregator.lookback, aggregator.activity.first)
            records = self._count_records(checked_until, aggregator.end)
            for window_end in self._schedule.sweep(checked_until, aggregator.end, records):
                maturity.advance_to(floor(window_end, self.timing.bucket))
                result.extend(self._check(is_replay=True))
            maturity.advance_to(aggregator.end)
        result.extend(self._check(is_replay=True))
        return result
