"""Hands each batch to the pipelines of its models, and adds, replaces and removes models.

The engine also has what belongs to no single model: the `counts` of events, the latest rejects, and `alerting`.
`engine.commands` has the user's commands: a baseline reset, its undo, and `forget`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace

from monitor.alerting.alert import NO_MODEL, Alert
from monitor.alerting.notification_log import AlertHistory
from monitor.alerting.routing import Routes, Silences
from monitor.checks.arrivals import RejectCounts
from monitor.checks.isolation import CheckIsolation
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.times import MAX_TIME
from monitor.engine import replay_end
from monitor.engine.alerting import Alerting
from monitor.engine.counts import Counts, KeptReject, Recounts, rejects_by_model
from monitor.engine.forget.examples import remove_examples_without_rows
from monitor.engine.inbox import statuses_of
from monitor.engine.pipeline import ChecksInPlace, ModelPipeline, StepResult
from monitor.engine.schedule import LIVE_WITHIN, BatchTimes
from monitor.engine.specs import ModelSpec, model_specs
from monitor.ingest.batch import Batch, References, Reject
from monitor.ingest.kserve.halves import HalfCounts
from monitor.join.delta import JoinDelta
from monitor.rows.store import RemovedModels, limit_disk
from monitor.store import schema
from monitor.store.database import Database
from monitor.store.logs import CappedLog
from monitor.store.state import StateStore, stored_models

REJECTS_KEPT = 1000
_NO_DELTA = JoinDelta()


class Engine:
    """All the models' pipelines, loaded from one database.

    Nothing is durable before the database's commit. After any error, drop the engine, roll back, and load a new one.

    A check that raises stops the engine, unless `isolations` has an entry for its model. An engine that is `sharded` is
    a cluster's evaluator: it takes join deltas in place of events, and its caller decides when to `maintain` it.
    `rows_disk` is the most bytes that all the models' rows may take. The `suspended` models are absent only because
    their file is wrong. They do not count as removed, so their rows and their alerts stay as they are.
    """

    def __init__(
        self,
        models: Mapping[str, ModelSettings],
        database: Database,
        routes: Routes | None = None,
        references: References | None = None,
        experiments: Mapping[str, ExperimentSettings] | None = None,
        isolations: Mapping[str, CheckIsolation] | None = None,
        sharded: bool = False,
        rows_disk: int | None = None,
        suspended: Collection[str] = (),
    ) -> None:
        self._specs = model_specs(models, references or {}, experiments or {})
        self.database = database
        self._sharded = sharded
        self._rows_disk = rows_disk

        self._store = store = StateStore(database)
        self.counts = store.load("events", Counts())
        self.recounts = store.load("recounts", Recounts())
        self.rejects = CappedLog(database, schema.rejects, KeptReject, REJECTS_KEPT)
        self.alerting = Alerting(database, store, routes or {})
        self._unreported = StepResult()  # what has happened between two calls of `ingest`
        self._checked_live: set[str] = set()  # the models that have had a live check in that time
        self.checks_in_place: ChecksInPlace = lambda *_: True
        """A caller that replaces this must run each model's `due_check`, and pass the result to `end_check`."""
        self.recall: Callable[[], None] = lambda: None
        """A caller that lends models must replace this with a function that takes them all back."""
        self.removals = 0
        """How often this engine has carried out a `forget`."""
        self._half_counts: Mapping[str, HalfCounts] = {}

        self.models = {
            name: self.load(name, spec, (isolations or {}).get(name) or CheckIsolation(name, strict=True))
            for name, spec in self._specs.items()
        }
        for model in self.models.values():
            model.open()
        self._suspended, kept = suspended, {*models, *suspended}
        self.removed_models = [name for name in stored_models(database) if name not in kept]
        """The models that have left the configuration, and whose alerts the next `ingest` ends."""
        self._removed_rows = store.load("removed rows", RemovedModels())
        self._removed_rows.configure(database, kept)
        remove_examples_without_rows(self.models, self.removed_models, self.alerting, database, suspended)

    @property
    def alerts(self) -> list[Alert]:
        """The firing and the ended alerts, in the order in which they started."""
        return sorted([*self.alerting.ended.entries, *self.firing], key=lambda alert: alert.started)

    @property
    def firing(self) -> list[Alert]:
        of_models = (alert for model in self.models.values() for alert in model.firing)
        return [*self.alerting.own_alerts.firing_alerts.values(), *of_models]

    @property
    def alert_history(self) -> AlertHistory:
        return AlertHistory(self.firing, self.alerting.ended.entries)

    @property
    def silences(self) -> Silences:
        return self.alerting.silences

    @property
    def latest_clock(self) -> int:
        """The latest of the models' clocks."""
        return max(model.clock.time for model in self.models.values())

    @property
    def inbox_load(self) -> int:
        """How much is waiting in all the inboxes. See `Inbox.load`."""
        return sum(model.inbox.load for model in self.models.values() if model.inbox)

    @property
    def oldest_request(self) -> int | None:
        """The number of the first request whose events have not been counted yet."""
        numbers = (model.inbox.oldest_request for model in self.models.values() if model.inbox and model.inbox.load)
        return min((number for number in numbers if number is not None), default=None)

    def frozen(self) -> "Engine":
        """Returns a copy that another thread can report on, once the models are lent to it. The models are shared."""
        frozen = copy(self)
        frozen.models, frozen.recounts = dict(self.models), deepcopy(self.recounts)
        frozen.counts, frozen.rejects = deepcopy(self.counts), self.rejects.copy()
        frozen.alerting = self.alerting.frozen()
        return frozen

    def ingest(
        self,
        batch: Batch,
        watermark: int,
        wall: int | None = None,
        only: str | None = None,
        confirmed_until: int = MAX_TIME,
        deltas: Mapping[str, JoinDelta] | None = None,
        request: int | None = None,
        own_watermarks: Mapping[str, int] | None = None,
    ) -> StepResult:
        """Counts a batch, moves the models' clocks to the watermark, and runs the checks that are due on the way.

        `BatchTimes` explains `watermark`, `wall` and `confirmed_until`. If `only` names a model, the other models are
        not run, and their clocks stand still. A sharded engine takes `deltas`, by model, instead of the batch's events.
        The models in `own_watermarks` are catching up, and follow those instead of `watermark`.

        The events of a model that `is_held` are counted by a later call. If the batch is that of an HTTP request, whose
        number is `request`, the result's `answer` has their statuses all the same.
        """
        times = BatchTimes(watermark, wall, confirmed_until)
        result = StepResult(Counter(rejected=len(batch.rejects), skipped=batch.skipped))
        result.statuses.update(batch.half_statuses)
        result.answer.update(result.statuses)
        received = result.statuses.total()
        result.extend(self._unreported)
        self._unreported = StepResult()
        if wall is not None:
            self.silences.expire(wall)
            self._removed_rows.expire(self.database, wall, min(wall, confirmed_until))
        while self.removed_models:
            result.extend(self.alerting.end_alerts_of(self.removed_models.pop(), watermark))
        if not self._sharded:
            self.maintain()
        self.alerting.up_to_date, self._checked_live = self._checked_live, set()
        events, rejects = defaultdict(list), rejects_by_model(batch.rejects, self.models)
        for name, part in batch.events:
            events[name].append(part)
        self.recounts.expect(batch.recounted)
        own_times = {name: replace(times, watermark=own) for name, own in (own_watermarks or {}).items()}
        for name, model in self.models.items():
            if only not in (None, name):
                continue
            if self._sharded:
                applied = self._apply(name, (deltas or {}).get(name) or _NO_DELTA, rejects.get(name, []), times)
                received += applied.statuses.total()
                result.extend(applied)
                continue
            own = own_times.get(name, times)
            if name in events or name in rejects:
                self._recount(name, {}, rejects.get(name, []))
                taken = model.take(events.get(name, []), RejectCounts().add(rejects.get(name, [])), own, request)
                received += taken.size
                result.answer.update(statuses_of(taken))
            if not model.loan and not model.rest(own):
                result.extend(self._run_model(name, own))
        if wall is not None and watermark >= wall - LIVE_WITHIN:
            result.extend(self.alerting.notify_between_checks(self.models, own_times.keys()))
        self.counts.add(result.statuses, batch.rejects)
        self.rejects.extend([KeptReject(wall, reject) for reject in batch.rejects[-REJECTS_KEPT:]])
        self.alerting.keep(result)
        if wall is not None:
            unclaimed = rejects.get(NO_MODEL, [])
            counted, others = RejectCounts().add(unclaimed), received - len(unclaimed)
            result.extend(self.alerting.check_unclaimed_rejects(self.models.values(), counted, others, wall))
        return result

    def end_check(self, name: str, result: StepResult) -> None:
        """Takes the result of a model's `due_check`. The next `ingest` returns it, and must come before a commit."""
        model = self.models[name]
        if model.due_check and model.due_check.is_live:
            self._checked_live.add(name)
        self._unreported.extend(model.end_check(result))

    def changed(self, specs: Mapping[str, ModelSpec]) -> list[str]:
        """Returns the models among `specs` that are new, or that the engine has under another spec."""
        return [name for name, spec in specs.items() if name not in self._specs or not spec.is_same(self._specs[name])]

    def load(self, name: str, spec: ModelSpec, isolation: CheckIsolation) -> ModelPipeline:
        """Loads a model as it was last saved, without adding it. Raises UserError if it does not fit the spec.

        A thread that has its own connection may call this.
        """
        model = ModelPipeline(name, spec, self.database, self.alerting.router, isolation, self._sharded)
        model.half_counts = self._half_counts.get(name)
        return model

    def show_halves(self, counts: Mapping[str, HalfCounts]) -> None:
        """Gives the report the counts of the KServe models' halves. A lent model gets them from a later call."""
        for name in {*counts, *self._half_counts}:
            model = self.models.get(name)
            if model and not model.loan and model.half_counts != counts.get(name):
                model.half_counts = counts.get(name)
                model.mark_edited()
        self._half_counts = counts

    def reconfigure(
        self,
        specs: Mapping[str, ModelSpec],
        loaded: Mapping[str, ModelPipeline],
        routes: Routes,
        rows_disk: int | None,
        suspended: Collection[str] = (),
    ) -> None:
        """Adds, replaces and removes single models. `loaded` has a pipeline for each model that has `changed`.

        The other models keep their objects, and none may be lent. The next `ingest` ends the removed models' alerts.
        """
        for name in self.models.keys() - specs.keys():
            self._empty_inbox(name)
            self.models[name].save()
        for model in loaded.values():
            model.open()
        kept = {*specs, *suspended}
        removed = [name for name in (*self.models, *sorted(self._suspended)) if name not in kept]
        self._suspended = suspended
        self._specs, self._rows_disk = dict(specs), rows_disk
        self.models = {name: loaded.get(name) or self.models[name] for name in specs}
        self.alerting.router.set_routes(routes)
        self.alerting.notify_soon()
        self.removed_models = [name for name in (*self.removed_models, *removed) if name not in kept]
        self._removed_rows.configure(self.database, kept)
        remove_examples_without_rows(self.models, removed, self.alerting, self.database, suspended)

    def finish(self, model: str, timeless: bool = False) -> None:
        """Ends a model's replay. See `replay_end.finish`."""
        self.alerting.keep(replay_end.finish(self.models[model], timeless))

    def reopen(self, name: str, save: bool = True) -> None:
        """Replaces a model with one that is loaded from the open transaction, which drops all its caches."""
        if save:
            self.models[name].save()
        model = self.load(name, self._specs[name], self.models[name].isolation)
        model.open()
        self.models[name] = model

    @property
    def needs_maintenance(self) -> bool:
        return any(model.must_reopen or model.must_recycle for model in self.models.values() if not model.is_resting)

    def maintain(self) -> None:
        """Recycles codes and puts delayed edits in force. Both change codebooks, so a cluster must lock them first."""
        for name, model in self.models.items():
            if model.is_resting or model.loan:
                continue
            if model.must_recycle:
                model.recycle_codes()
            if model.must_reopen:
                self.reopen(name)

    def rewind(self, now: int) -> None:
        """Moves the stored times back to `now`, after a system clock that was ahead has been corrected."""
        self.recall()
        self.alerting.rewind(now)
        for name, model in self.models.items():
            self._empty_inbox(name)
            model.rewind(now)
            self.reopen(name)

    def save(self, resting_too: bool = True) -> None:
        """Writes the state of the models, and the engine's own, into the database's open transaction.

        Without `resting_too`, a model of which only the clock has moved is left out. After a crash, that model goes
        through the same time again, in which no check was due and no id expired.
        """
        for model in self.models.values():
            if resting_too or model.has_unsaved_changes:
                model.save()
        if self._rows_disk is not None:
            at_home = (model for model in self.models.values() if not model.loan)
            limit_disk([model.row_store for model in at_home if model.row_store], self._rows_disk)
        self._store.save(
            {
                "events": self.counts,
                "recounts": self.recounts,
                "removed rows": self._removed_rows,
                **self.alerting.documents,
            }
        )

    def commit(self) -> None:
        """Saves and commits, for a caller that has no state of its own to commit with the engine's."""
        self.save()
        self.database.commit()

    def _run_model(self, name: str, times: BatchTimes) -> StepResult:
        model = self.models[name]
        previous_check = model.clock.last_check
        result = model.run(times, self.checks_in_place)
        self._recount(name, result.statuses)
        self._note_live_check(name, previous_check, times)
        return result

    def _apply(self, name: str, delta: JoinDelta, rejects: Sequence[Reject], times: BatchTimes) -> StepResult:
        """Runs a model of a cluster's evaluator."""
        model = self.models[name]
        if rejects or not delta.is_empty:
            model.mark_edited()
        if model.rest(times):
            return StepResult()
        previous_check = model.clock.last_check
        result = model.apply(delta, times)
        if times.wall is not None and (result.statuses.total() or rejects):
            model.count_rejects(RejectCounts().add(rejects), result.statuses.total())
        self._note_live_check(name, previous_check, times)
        return result

    def _note_live_check(self, name: str, previous_check: int, times: BatchTimes) -> None:
        model = self.models[name]
        if model.clock.last_check >= max(previous_check + 1, model.schedule.live_from(times.wall)):
            self.alerting.up_to_date.add(name)

    def _empty_inbox(self, name: str) -> None:
        result = self.models[name].empty_inbox()
        self._recount(name, result.statuses)
        self._unreported.extend(result)

    def _recount(self, name: str, statuses: Mapping[str, int], rejects: Sequence[Reject] = ()) -> None:
        """Takes a model's recounted events off their first statuses, now that they are getting new ones."""
        if name in self.recounts.owed:
            self.counts = self.counts.without(self.recounts.settle(name, statuses, rejects))
