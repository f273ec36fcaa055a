"""Moves one model's events through its stages, and pauses between events to run each check that is due.

    Events -> Encoder -> Inbox -> Joiner -> JoinDelta -> Aggregator, experiments -> ModelView -> checks -> alerts

Events are taken in order of arrival, so a check sees what it would have seen live, however large the batch is. A daemon
may stop a model at a check, and lend it to another thread. Later events then wait in the inbox. In a cluster, the
stages up to the join run on other workers, and the evaluator's pipeline starts at the `JoinDelta`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from time import perf_counter

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.alerting.notification_log import Due, NotificationRecord, Router
from monitor.checks.arrivals import RejectCounts, predictions_due
from monitor.checks.isolation import CheckIsolation
from monitor.core.times import DAY, MAX_TIME, MIN_TIME
from monitor.engine.batches import WaitingBatch
from monitor.engine.checking import run_checks
from monitor.engine.inbox import Inbox
from monitor.engine.loans import Loan
from monitor.engine.schedule import BatchTimes, Rest, Silence
from monitor.engine.specs import ModelSpec
from monitor.engine.stages import ModelStages
from monitor.ingest.batch import Events
from monitor.ingest.kserve.halves import HalfCounts
from monitor.join.delta import JoinDelta
from monitor.join.joiner import JoinStats
from monitor.join.queues import DeltaQueue
from monitor.store.database import Database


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


@dataclass(frozen=True)
class DueCheck:
    """A check at which a model has stopped. It stays live however long it has to wait."""

    is_live: bool


ChecksInPlace = Callable[["ModelPipeline", bool], bool]
"""Says whether a model is to run a due check at once, given whether the check is live."""


class ModelPipeline(ModelStages):
    """Runs a model's stages. A `sharded` pipeline takes deltas with `apply`.

    Any other pipeline takes events with `take`, and counts them with `run`.
    """

    def __init__(
        self, name: str, spec: ModelSpec, database: Database, router: Router, isolation: CheckIsolation, sharded: bool
    ) -> None:
        super().__init__(name, spec, database, router, isolation, sharded)
        self._rest, self._expired_until = Rest(), self.clock.confirmed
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
        self.half_counts: HalfCounts | None = None
        """What has become of the model's KServe halves, which its source keeps. None for any other format."""
        self._recycled_on_day = MIN_TIME // DAY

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
        self._database.keep_alive()  # On a backlog, a cluster's evaluator runs many checks in one transaction.
        began = perf_counter()
        ended = run_checks(self, is_live)
        self.check_seconds = perf_counter() - began
        return StepResult(ended=ended, check_seconds=[self.check_seconds])

    def end_check(self, result: StepResult) -> StepResult:
        """Takes the result of the `due_check`, and returns it with the notifications that are due."""
        assert self.due_check
        if self.due_check.is_live:
            result.add_due(self.alerts.notify(self.clock.time))
        self.due_check, self.revision = None, self.revision + 1
        return result

    def save(self) -> None:
        """Writes each stage's changes and documents. They become durable with the database's commit."""
        if self.inbox:
            self.inbox.save()
        if self.loan:
            if self.loan.encoder and self._joiner:
                self._store.save({**self._joiner.save(self.loan.clock.confirmed), **self.loan.save(self._delayed)})
            return
        self._saved_revision = self.revision
        self._save_stages()

    # Reading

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

    # Occasional work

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
