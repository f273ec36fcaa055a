"""Moves one model's events through its stages, and pauses between events to run each check that is due.

    Events -> Encoder -> Inbox -> Joiner -> JoinDelta -> Aggregator, experiments -> ModelView -> checks -> alerts

Events are taken in order of arrival, so a check sees what it would have seen live, however large the batch is. A daemon
may stop a model at a check, and lend it to another thread. Later events then wait in the inbox. In a cluster, the
stages up to the join run on other workers, and the evaluator's pipeline starts at the `JoinDelta`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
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
from monitor.engine.batches import WaitingBatch
from monitor.engine.delayed_settings import load_delayed_settings
from monitor.engine.encoder import Encoder
from monitor.engine.inbox import Inbox
from monitor.engine.loans import Loan, follow_codes
from monitor.engine.resets import Resets
from monitor.engine.schedule import BatchTimes, Rest, Schedule, Silence, load_clock
from monitor.engine.slice_finder import SliceFinder
from monitor.engine.specs import ModelSpec
from monitor.experiments.aggregator import ModelContext
from monitor.experiments.experiment_set import ExperimentSet, configure_experiments
from monitor.experiments.state import ExperimentSetState, experiment_owner
from monitor.ingest.batch import Events
from monitor.join.codebook import Codebook
from monitor.join.delta import JoinDelta
from monitor.join.joiner import Joiner, JoinStats
from monitor.join.queues import DeltaQueue
from monitor.join.records import prediction_dtype
from monitor.rows.reader import CommittedRows
from monitor.rows.store import RowStore
from monitor.store.buckets import BucketStore, delete_owner
from monitor.store.database import Database
from monitor.store.fits import FitStore
from monitor.store.state import StateStore
from monitor.windows.maturity import max_maturity_lag
from monitor.windows.view import ModelView


@dataclass
class StepResult:
    """What a step of the engine produced, apart from the changes to the models' own state."""

    statuses: Counter[str] = field(default_factory=Counter)  # how many events were counted with each status
    answer: Counter[str] = field(default_factory=Counter)  # the same for a request, whose events may not be counted yet
    ended: list[Alert] = field(default_factory=list)
    notifications: list[Notification] = field(default_factory=list)
    records: list[NotificationRecord] = field(default_factory=list)  # the notifications that the report lists
    check_seconds: list[float] = field(default_factory=list)  # how long each check took

    def add_due(self, due: Due) -> None:
        self.notifications += due.notifications
        self.records += due.records

    def extend(self, other: "StepResult") -> None:
        self.statuses.update(other.statuses)
        self.answer.update(other.answer)
        self.ended += other.ended
        self.notifications += other.notifications
        self.records += other.records
        self.check_seconds += other.check_seconds


@dataclass
class ShardJoinStats:
    """The join gauges that each shard of a cluster last reported for a model."""

    by_shard: dict[int, JoinStats] = field(default_factory=dict)


@dataclass(frozen=True)
class DueCheck:
    """A check at which a model has stopped. It stays live however long it has to wait."""

    is_live: bool


ChecksInPlace = Callable[["ModelPipeline", bool], bool]
"""Says whether a model is to run a due check at once, given whether the check is live."""


class ModelPipeline:
    """One model's stages. Creating a pipeline only reads the database, and `open` must follow.

    A pipeline that is `sharded` belongs to a cluster's evaluator. It has no joiner, and takes deltas with `apply`.
    Any other pipeline takes events with `take`, and counts them with `run`.
    """

    def __init__(
        self, name: str, spec: ModelSpec, database: Database, router: Router, isolation: CheckIsolation, sharded: bool
    ) -> None:
        configured, hold_outs, experiments = spec.settings, spec.hold_outs, spec.experiments
        self.name, self._database, self._sharded = name, database, sharded
        self.timing = configured.timing
        self._store = store = StateStore(database, name)
        self.clock = clock = load_clock(store)
        self.schedule = Schedule(clock, self.timing, configured.alerts)
        self._rest, self._expired_until = Rest(), clock.confirmed
        self.is_resting = False
        """Whether the latest batch moved only the clock."""
        self.edits = self.revision = 0
        """`edits` counts the changes by events and commands. `revision` counts those by the passing of time too."""
        self._saved_revision: int | None = None
        self.loan: Loan | None = None
        """Set while the model is lent. The lender may then only call `take` and `save`, and read the inbox."""
        self.due_check: DueCheck | None = None
        self.check_seconds = inf
        """How long the latest check took."""
        self._delayed = load_delayed_settings(store, name, configured, clock.confirmed)
        settings = self._delayed.applied_to(configured)
        self._experiment_state = running = store.load("experiments", ExperimentSetState())
        self._deleted = configure_experiments(running, experiments, settings, clock.last_event, clock.confirmed)
        self.codebook = Codebook(name, settings, store, max(running.slots, default=-1) + 1)
        self._recycled_on_day = MIN_TIME // DAY

        self.encoder = Encoder(name, self.codebook, database, running)
        self._shard_stats = store.load("censuses", ShardJoinStats())
        buckets, fits = BucketStore(database, name), FitStore(database, name) if database.durable else None
        self.aggregator = aggregator = Aggregator(
            self.encoder, buckets, store, hold_outs, self._delayed.longest_window, fits
        )
        context = ModelContext(name, settings, self.codebook, aggregator.metrics, database)
        self.experiments = ExperimentSet(running, context)
        self.isolation = isolation
        self.checks = CheckRunner(settings, aggregator.baselines, isolation, store)
        self._alert_state = store.load("alerts", TrackerState())
        self.alerts = AlertTracker(name, self._alert_state, self.timing.longest, router, self.timing.day, settings.tags)
        self.resets = Resets(store, self.view().buckets.pins)
        aggregator.baselines.update(self.view())

    def open(self) -> None:
        """Loads the stages that the lender of a model keeps, and deletes what the settings no longer allow."""
        name, database, codebook = self.name, self._database, self.codebook
        for experiment in self._deleted:
            delete_owner(database, experiment_owner(name, experiment))
        self._joiner = None if self._sharded else Joiner(name, codebook, database, self._store, self.clock.confirmed)
        self.row_store = None if self._sharded else RowStore(name, codebook, database)
        self.rows = self.row_store or CommittedRows(database, name, codebook.settings)
        """Reads the joined rows. In a cluster, the shards keep them, and may be ahead of this pipeline."""
        self.inbox: Inbox | None = None
        if self._joiner and self.row_store:
            dtype = prediction_dtype(codebook.settings, codebook)
            self.inbox = Inbox(name, database, self._joiner, dtype, self.row_store.offer)

    def succeed(self, old: "ModelPipeline") -> bool:
        """Takes over from a saved pipeline that was lent while this one was loaded. Call this before `open`.

        Returns False if this pipeline cannot, and must be dropped.
        """
        loaded_from, self._store = self._store, StateStore(self._database, self.name)
        if not follow_codes(self.encoder, loaded_from, self._store):
            return False
        self.encoder = Encoder(self.name, self.codebook, self._database, self._experiment_state, old.encoder.traffic)
        return True

    # Taking a batch

    def take(
        self, events: Sequence[Events], rejects: RejectCounts, times: BatchTimes, request: int | None
    ) -> WaitingBatch:
        """Encodes a batch, and puts it in the inbox. `request` numbers the HTTP request that brought it, if one did."""
        assert self.inbox, "a cluster's events are joined by its shards"
        encoder, clock = self.encoder, self.clock
        if not self.loan:
            self.mark_edited()
        elif any(part.predictions or part.outcome_fields for part in events):
            encoder, clock = self.loan.open_encoder(self.name, encoder, self._database, self._store), self.loan.clock
        encoder.count_traffic(events)
        return self.inbox.add(encoder.encode(events, clock.confirmed), rejects, times, request)

    def run(self, times: BatchTimes, in_place: ChecksInPlace) -> StepResult:
        """Counts the inbox's events, and runs the checks that are due up to the watermark.

        At a check that is not to run `in_place`, the model stops with a `due_check`. The caller then runs `check` and
        `end_check`, before the model can go on.
        """
        inbox, result = self.inbox, StepResult()
        assert inbox
        if self.due_check:
            if not in_place(self, self.due_check.is_live):
                return result
            result = self.end_check(self.check(self.due_check.is_live))
        if inbox.load:
            self.mark_edited()
            times = replace(times, watermark=max(times.watermark, inbox.watermark))
        inbox.open()
        result.extend(self._run(inbox, times, in_place))
        for batch in inbox.take_finished():
            if times.wall is not None and (batch.size or batch.rejects.total):
                self.count_rejects(batch.rejects, batch.size)
        return result

    def empty_inbox(self) -> StepResult:
        """Counts all the waiting events, without any check and without moving the clock."""
        result = StepResult()
        if self.inbox and self.inbox.load:
            self.mark_edited()
            self.inbox.open()
            self._count_before(MAX_TIME, self.inbox, BatchTimes(MIN_TIME, confirmed_until=MIN_TIME), result)
        return result

    def apply(self, delta: JoinDelta, times: BatchTimes) -> StepResult:
        """Counts what a cluster's shards have joined, and runs the checks that are due up to the watermark."""
        return self._run(DeltaQueue(delta, self.settings), times, lambda *_: True)

    def lend(self) -> None:
        """Leaves the stages after the join to another thread. What they have written must have been committed."""
        self.loan = Loan(self.clock, self._experiment_state, self.firing, self.join_stats)

    def take_back(self) -> None:
        assert self.loan
        loan, self.loan = self.loan, None
        self.encoder = loan.hand_back(self.name, self.encoder, self._database)
        if self.inbox and self.inbox.load:
            self.mark_edited()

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
        if self.loan:
            return bool(self.inbox and self.inbox.load)
        fits = self.aggregator.baselines.fits  # The report may add some, while the model rests.
        return self.revision != self._saved_revision or bool(fits and fits.has_unsaved_changes)

    def _run(self, queue: Inbox | DeltaQueue, times: BatchTimes, in_place: ChecksInPlace) -> StepResult:
        clock, result = self.clock, StepResult()
        self.revision += 1
        if clock.time == MIN_TIME:
            clock.time = clock.last_check = min(times.watermark, queue.first_arrival)
        if self.aggregator.health.since == MIN_TIME:
            self.aggregator.health.since = clock.time
        self._advance(clock.time, times)  # The confirmed clock catches up, if a leap has just been confirmed.
        while clock.is_check_due or times.watermark != MIN_TIME:
            if not clock.is_check_due:
                due = self.schedule.next_check(queue.arrivals, times.wall, self._silences())
                if due > times.watermark:
                    break
                self._count_before(due, queue, times, result)
                self._advance(due, times)
                clock.is_check_due = True
            is_live = clock.time >= self.schedule.live_from(times.wall)
            if not in_place(self, is_live):
                self.due_check, self._rest = DueCheck(is_live), Rest()
                return result
            result.extend(self.check(is_live))
            # In a daemon, only a live check notifies. A replay stands for a daemon that is never behind.
            if is_live or times.wall is None:
                result.add_due(self.alerts.notify(clock.time))
        self._count_before(MAX_TIME, queue, times, result)
        self._advance(times.watermark, times)
        if times.wall is not None:
            self._delayed.note_time(times.wall, clock.confirmed)
            self.experiments.note_time(times.wall, clock.confirmed)
            self._rest = self.schedule.rest(self._joiner.next_expiry if self._joiner else MAX_TIME)
        return result

    def _silences(self) -> tuple[Silence, Silence]:
        """Returns the present silence of the predictions, and that of the outcomes."""
        health = self.aggregator.health
        predictions = Silence(max(health.predictions.last, health.since), predictions_due(health, self.settings))
        last = health.outcomes.last
        return predictions, Silence(
            last, MAX_TIME if last == MIN_TIME else last + health.outcomes.max_silence(self.timing)
        )

    def _count_before(self, end: int, queue: Inbox | DeltaQueue, times: BatchTimes, result: StepResult) -> None:
        for delta in queue.deltas_before(end):
            self._count(delta, times)
            result.statuses.update(delta.statuses)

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

    def check(self, is_live: bool) -> StepResult:
        """Runs the checks and experiments once, at the model's clock. It writes nothing, and notifies nobody."""
        began, clock, result = perf_counter(), self.clock, StepResult()
        elapsed, mature_before = clock.time - clock.last_check, self.view().mature_until
        clock.last_check, clock.unchecked, clock.is_check_due = clock.time, 0, False
        self.isolation.run("maturity", partial(self.aggregator.update_maturity, clock))
        view = self.view_after_selection()
        if mature_before is None:
            oldest = max(self.aggregator.activity.first, clock.time - max_maturity_lag(self.settings))
            mature_before, elapsed = floor(oldest, self.timing.bucket), 0
        # Whole windows can become mature between two checks, so the skipped ones are checked first. Experiments have
        # no windows, and so miss nothing.
        ends = self.schedule.skipped_window_ends(mature_before, view.mature_until, elapsed, self.count_records)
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
        self.check_seconds = perf_counter() - began
        result.check_seconds.append(self.check_seconds)
        return result

    def end_check(self, result: StepResult) -> StepResult:
        """Takes the result of the `due_check`, and returns it with the notifications that are due."""
        assert self.due_check
        if self.due_check.is_live:
            result.add_due(self.alerts.notify(self.clock.time))
        self.due_check, self.revision = None, self.revision + 1
        return result

    def view_after_selection(self) -> ModelView:
        """Learns who gets a label, and returns a view. The checks share the windows that this has read."""
        view, before = self.view(), copy(self.aggregator.selection.state)
        self.isolation.run("selection", partial(self.aggregator.update_selection, view))
        return view if self.aggregator.selection.state == before else self.view()

    def count_records(self, start: int, end: int) -> int:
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
        self.schedule.follow_alerts(pending, recovering)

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
        if self.inbox:
            self.inbox.save()
        if self.loan:
            if self.loan.encoder and self._joiner:
                self._store.save({**self._joiner.save(self.loan.clock.confirmed), **self.loan.save(self._delayed)})
            return
        self._saved_revision = self.revision
        if self.inbox and self.clock.last_event == MIN_TIME and not self.inbox.has_events:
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
    def firing(self) -> list[Alert]:
        """The firing alerts. For a lent model they are as before the loan, since a check may be half done."""
        return self.loan.firing if self.loan else [*self.alerts.firing_alerts.values()]

    @property
    def is_held(self) -> bool:
        """Whether events have to wait for this model."""
        return bool(self.loan or self.due_check)

    @property
    def join_stats(self) -> JoinStats:
        if self.loan:
            return self.loan.join_stats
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
