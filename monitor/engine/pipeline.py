"""One model's state, and moving it through time: its events are joined in order, with each check in its place."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter

import numpy as np

from monitor.aggregates.cells import Stat
from monitor.aggregates.deltas import CellDeltas, combine
from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification, Router
from monitor.alerting.tracker import AlertTracker, TrackerState
from monitor.baseline.placement import Baselines, BaselinesState
from monitor.checks.isolation import CheckIsolation
from monitor.checks.rejects import RejectCounts
from monitor.checks.runner import CheckRunner
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array
from monitor.core.times import DAY, MAX_TIME, MIN_TIME, ceil, floor
from monitor.engine.checker import Checker
from monitor.engine.delayed_settings import DelayedSettings
from monitor.engine.intake import Encoded, Encoder, Queue, chunks, portion_size, time_slices
from monitor.engine.recycling import recycle_codes
from monitor.engine.schedule import Clock, Schedule
from monitor.experiments.aggregator import ModelContext
from monitor.experiments.experiment_set import ExperimentSet, configure_experiments
from monitor.experiments.state import ExperimentSetState
from monitor.ingest.batch import NO_TIME, Events, HoldOut
from monitor.join.codebook import Codebook
from monitor.join.dictionary import TrafficCounts
from monitor.join.joiner import Joiner, Joining
from monitor.join.records import FieldTraffic, count_traffic, prediction_dtype, received
from monitor.store.buckets import BucketStore, forget
from monitor.store.database import Database
from monitor.store.state import StateStore
from monitor.tasks.catalogue import task_metrics, value_metric
from monitor.windows.activity import VersionActivity
from monitor.windows.buckets import Buckets, RetentionState
from monitor.windows.health import IngestHealth, offset_notes
from monitor.windows.maturity import Maturity, MaturityState, longest_lag, mature_reach
from monitor.windows.reference import count_reference
from monitor.windows.view import ModelView

ROWS_HELD_BACK = 10_000


@dataclass
class StepResult:
    """What some work gave rise to, besides the models' own state."""

    statuses: Counter[str] = field(default_factory=Counter)
    ended: list[Alert] = field(default_factory=list)
    notices: list[Notification] = field(default_factory=list)
    check_seconds: list[float] = field(default_factory=list)


class ModelPipeline:
    owns_codebook = True
    """Whether the model may change its codebook at any time. In a cluster, that takes a lock."""

    def __init__(
        self,
        name: str,
        settings: ModelSettings,
        database: Database,
        audience: Router,
        hold_outs: Mapping[str, HoldOut],
        experiments: Mapping[str, ExperimentSettings],
        guard: CheckIsolation,
    ) -> None:
        """`settings` are as configured, and `self.settings` as they are in force."""
        self.timing = settings.timing
        self._audience = audience
        self._documents = documents = StateStore(database, name)
        self.clock = documents.open("clock", Clock())
        if self.clock.confirmed == MIN_TIME:
            self.clock.confirmed = self.clock.time
        self.confirmed_until = MAX_TIME
        """Nothing expires beyond this time, while the daemon doubts its clock."""
        maturity = documents.open("maturity", MaturityState())
        self._delayed = documents.open("delayed settings", DelayedSettings())
        learned = settings.labels.wait if settings.labels.absent == "negative" else maturity.learned
        self._delayed.configure(name, settings, learned, self.clock.confirmed)
        self.settings = settings = self._delayed.applied_to(settings)
        roster = documents.open("experiments", ExperimentSetState())
        deleted = configure_experiments(roster, experiments, settings, self.clock.last_event, self.clock.confirmed)
        self._codebook = codebook = Codebook(name, settings, documents, max(roster.slots, default=-1) + 1)
        self._dtype = prediction_dtype(settings, codebook)
        self._kept = documents.open("kept", RetentionState())
        self._buckets = Buckets(BucketStore(database, name), self._kept, self.timing.bucket)
        self.traffic = documents.open("traffic", VersionActivity())
        self._schedule = Schedule(self.clock, self.timing)
        self.join = self._open_join(name, database)
        self.maturity = Maturity(maturity, settings, codebook.value_codes)
        self.alerts = AlertTracker(name, documents.open("alerts", TrackerState()), self.timing.longest)
        values = [value_metric(key, code, settings.values[key].better) for key, code in codebook.value_codes.items()]
        of_task = task_metrics(settings.task, settings.k, settings.scale.is_probability)
        self._metrics = {metric.name: metric for metric in [*of_task, *values]}
        host = ModelContext(name, settings, codebook, self._metrics, database)
        for each in deleted:
            forget(database, host.owner(each))
        self.roster = ExperimentSet(roster, host)
        self.join.followers += self.roster.counting
        self._encoder = Encoder(name, settings, codebook, database, roster)
        self.binning = self._encoder.binning
        self._field_traffic = FieldTraffic(TrafficCounts)
        self._recycled_on = MIN_TIME // DAY
        placed = documents.open("baselines", BaselinesState())
        if not placed.was_reset:
            self.binning.fit_to(events.predictions for rows in hold_outs.values() for events in rows.events)
        self._references = {
            version: count_reference(rows, settings, self._metrics, codebook, self.binning)
            for version, rows in hold_outs.items()
        }
        self._baselines = Baselines(placed, settings, self._buckets, codebook, self._references)
        self._pulse = documents.open("pulse", IngestHealth())
        self.watch = CheckRunner(settings, self._baselines, self._pulse, guard)
        self._checker = Checker(self.watch, self.roster, self.alerts, self.traffic)
        self._reach = mature_reach(settings) + self._delayed.longest_window - self.timing.longest
        self._sampled: list[CellDeltas] = []
        self._revised = 0.0
        self._end = MAX_TIME
        self._finished = False
        self._baselines.update(self.view())

    def ends_after(self, last_prediction: int) -> None:
        """For a replay. Windows stop at the last prediction's bucket, however long outcomes go on."""
        self._end = floor(last_prediction, self.timing.bucket) + self.timing.bucket
        self.watch.pipeline.ends_at = last_prediction

    def ingest(self, events: Sequence[Events], until: int, wall: int | None, effects: StepResult) -> None:
        """Joins the events in order of arrival, and runs the checks that fall between them and up to `until`."""
        count_traffic(events, self.settings, self._field_traffic)
        self._take(self._encoder.encode(events, self._field_traffic, self.clock.confirmed), until, wall, effects)

    def _take(self, events: Encoded, until: int, wall: int | None, effects: StepResult) -> None:
        self.join.admit(events.facts, events.irregular)
        predictions, facts, self._sampled = Queue(events.predictions), Queue(events.facts), events.sampled
        if self.clock.time == MIN_TIME:
            first = min([until, *predictions.arrivals[:1].tolist(), *facts.arrivals[:1].tolist()])
            self.clock.time = self.clock.last_check = first
        if self._pulse.since == MIN_TIME:
            self._pulse.since = self.clock.time
        while until != MIN_TIME and (due := self._next_check(predictions, facts, wall)) <= until:
            self._join_before(due, predictions, facts, until, effects)
            self._advance(due)
            live = due >= self._schedule.live_from(wall)
            self._check(effects, live)
            if live:
                effects.notices += self.alerts.notices(self._audience)
        self._join_before(MAX_TIME, predictions, facts, until, effects)
        self._advance(until)
        if wall is not None:
            self._delayed.note_time(wall, self.clock.confirmed)
            self.roster.note_time(wall, self.clock.confirmed)

    @property
    def must_reopen(self) -> bool:
        """Whether the time to undo an edit is over. The edit takes effect when the model is opened again."""
        return self._delayed.is_due(self.clock.confirmed) or self.roster.is_deletion_due(self.clock.confirmed)

    @property
    def must_recycle(self) -> bool:
        """Whether there are codes to look after. That is done once a day."""
        if self.clock.confirmed // DAY <= self._recycled_on:
            return False
        if not (needed := self._codebook.versions.needs_cleaning or self._codebook.segments.needs_cleaning):
            self._recycled_on = self.clock.confirmed // DAY
        return needed

    def recycle(self) -> None:
        self._recycled_on = self.clock.confirmed // DAY
        if merged := recycle_codes(self.view(), self.alerts.firing):
            self.traffic.remove(set(merged))

    def rewind(self, now: int) -> None:
        """Takes the state back from the future to which a wrong clock moved it. Save the model, and open it again."""
        for part in (self.clock, self._kept, self.traffic, self.maturity, self._pulse, self._baselines, self.alerts):
            part.rewind(now)
        self.roster.rewind(now)

    def notes(self) -> Iterator[str]:
        yield from self._delayed.notes()
        yield from self.roster.notes()
        if self._pulse.predictions.last > self.clock.time - self.timing.longest:
            yield from offset_notes(np.array(self._pulse.offsets.latest, np.int64), self.timing)

    def note_rejects(self, counts: RejectCounts, others: int) -> None:
        """Among that many other events."""
        counts.note_in(self._pulse.rejected, others, self.clock.time, self.timing.resolve_after)

    def reset_baseline(self, start: int | None, end: int | None, effects: StepResult) -> bool:
        """Returns whether the model must be saved and opened again. Raises UserError, having changed nothing."""
        ended, has_new_bins = self._checker.reset_baseline(self.view(), start, end)
        effects.ended += ended
        return has_new_bins

    def finish(self, effects: StepResult, timeless: bool) -> None:
        """Ends a replay. If every prediction has its outcome, all of them become mature, and are checked as such."""
        self._finished = True
        total = self.view().total()
        if timeless or not len(total):
            self.maturity.reach(self._end)
            self.roster.check(self.view(), self.watch.guard)
            return
        if (total.labelled == total.predictions).all():
            checked = self.maturity.state.until
            earliest = max(self._end - self._reach, self.traffic.first)
            for until in self._schedule.sweep(earliest if checked is None else checked, self._end):
                self.maturity.reach(floor(until, self.timing.bucket))
                self._check(effects)
            self.maturity.reach(self._end)
        self._check(effects)

    def view(self) -> ModelView:
        now = self._end if self._finished else min(ceil(self.clock.time, self.timing.bucket), self._end)
        until = self.maturity.state.until
        return ModelView(
            settings=self.settings,
            timing=self.timing,
            metrics=self._metrics,
            codebook=self._codebook,
            buckets=self._buckets,
            clock=self.clock.time,
            confirmed=self.clock.confirmed,
            now=now,
            mature_until=None if until is None else min(until, self._end),
            retired=self.traffic.retired(self.clock.time, self.timing.shortest),
            newcomers=self.traffic.newcomers,
            references=self._references,
            revised=self._revised,
            is_final=self._finished,
        )

    def save(self) -> None:
        if not self._has_begun:
            self._documents.save(only=("alerts", "pulse"))
            return
        self.join.save(self.clock.confirmed)
        self.binning.save(self.clock.time)
        self._buckets.save()
        self.roster.save()
        self._documents.save()

    def _open_join(self, name: str, database: Database) -> Joining:
        join = Joiner(name, self.settings, self._codebook, database, self._documents)
        join.load(self.clock.confirmed)
        return join

    @property
    def _has_begun(self) -> bool:
        """Until its first event a model has nothing to continue but its alerts, so any of its settings may change."""
        return self.clock.last_event != MIN_TIME

    def _next_check(self, predictions: Queue, facts: Queue, wall: int | None) -> int:
        coming = predictions.arrivals, facts.arrivals
        return self._schedule.next_check(coming, wall, self.watch.pipeline.predictions_due)

    def _join_before(self, end: int, predictions: Queue, facts: Queue, until: int, effects: StepResult) -> None:
        for start, taken, outcomes in time_slices(predictions, facts, end, self.settings):
            self._advance(min(start, until))
            self._join(taken, outcomes, effects.statuses)

    def _join(self, predictions: Array, facts: Array, statuses: Counter[str]) -> None:
        rows: list[CellDeltas] = []
        for are_predictions, portion in chunks(predictions, facts, portion_size(self._dtype)):
            # Small portions go to the buckets together, since each block there costs every read.
            if sum(map(len, rows)) >= ROWS_HELD_BACK:
                self._count(combine(rows))
                rows = []
            (self._add_predictions if are_predictions else self._add_facts)(portion, rows, statuses)
            self.clock.unchecked += len(portion)
            self.clock.last_join = self.clock.time
            self.roster.note_events(len(portion) if are_predictions else int(portion["first"].sum()))
            self.clock.last_event = max(self.clock.last_event, int(portion["arrival"][-1]))
        self._count(combine(rows))

    def _count(self, changes: CellDeltas) -> None:
        self._baselines.note(changes)
        if (until := self.maturity.state.until) is not None and len(changes) and changes.first < until:
            mature = changes.between(MIN_TIME, until).cells().overall()
            self._revised += abs(mature.count(Stat.PREDICTIONS)) + abs(mature.count(Stat.DELAY))
        self._buckets.add(changes)
        self.roster.count(self.clock.time)

    def _add_predictions(self, records: Array, rows: list[CellDeltas], statuses: Counter[str]) -> None:
        accepted = self.join.add_predictions(records, self.clock.confirmed, rows, statuses)
        if len(accepted):
            self.traffic.note(accepted, self.timing.shortest)
            self._baselines.note_predictions(accepted["ts"], max(self.clock.time, int(accepted["arrival"][0])))
            self._pulse.predictions.note(np.sort(times := received(accepted)), self.timing)
            self._pulse.offsets.note(accepted["ts"] - times)
            self.maturity.note_predictions(len(accepted), int(accepted["arrival"][0]), int(accepted["arrival"][-1]))
        if self._sampled and self._baselines.inputs:
            rows += self._sampled
            self._sampled = []
            self._baselines.inputs.revise()

    def _add_facts(self, records: Array, rows: list[CellDeltas], statuses: Counter[str]) -> None:
        late = self.join.add_facts(records, self.clock.confirmed, rows, statuses)
        arrivals = np.sort(received(records)[records["first"]])
        self._pulse.outcomes.note(arrivals, self.timing)
        self._pulse.late.note(len(arrivals), late, self.clock.time, self.timing.resolve_after)
        self._baselines.note_outcomes(
            np.where(records["ts"] == NO_TIME, min(self.traffic.first, self.clock.time), records["ts"])
        )
        self.maturity.note_outcomes(int(arrivals[-1]))
        self.roster.note_outcomes(int(arrivals[-1]))

    def _advance(self, instant: int) -> None:
        clock = self.clock
        clock.time = max(clock.time, instant)
        if (confirmed := min(clock.time, self.confirmed_until)) > clock.confirmed:
            clock.confirmed = confirmed
            self.join.advance(confirmed)
            self._buckets.expire(min(confirmed, self._end), self._reach, self.settings.retention)

    def _check(self, effects: StepResult, live: bool = False) -> None:
        began, clock = perf_counter(), self.clock
        elapsed, before = clock.time - clock.last_check, self.view().mature_until
        clock.last_check, clock.unchecked = clock.time, 0
        self.watch.guard.run("maturity", partial(self.maturity.update, self._buckets.read, clock.time, clock.confirmed))
        latest = self.view()
        if before is None:
            oldest = max(self.traffic.first, clock.time - longest_lag(self.settings))
            before, elapsed = floor(oldest, self.timing.bucket), 0
        for until in self._schedule.skipped(before, latest.mature_until, elapsed):
            effects.ended += self._checker.check_skipped(replace(latest, mature_until=until))
        effects.ended += self._checker.check(latest, live)
        effects.check_seconds.append(perf_counter() - began)
