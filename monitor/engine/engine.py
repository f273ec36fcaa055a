"""All the models, the counts of events, and the commit."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from monitor.alerting.alert import NO_MODEL, Alert
from monitor.alerting.incidents import Router, Routes
from monitor.alerting.silences import Silences
from monitor.alerting.tracker import AlertTracker, TrackerState
from monitor.checks.findings import Finding, Recovered
from monitor.checks.isolation import CheckIsolation, NoGuard
from monitor.checks.rejects import KEY as REJECTED
from monitor.checks.rejects import RejectCounts, UnclaimedRejects
from monitor.config.experiment import ExperimentSettings
from monitor.config.model import ModelSettings
from monitor.core.errors import UserError
from monitor.core.times import MAX_TIME
from monitor.engine.pipeline import ModelPipeline, StepResult
from monitor.engine.schedule import LIVE_WITHIN, Clock, Schedule
from monitor.ingest.batch import Batch, References, Reject
from monitor.store import schema
from monitor.store.database import Database
from monitor.store.logs import CappedLog
from monitor.store.state import StateStore, stored_models

STATUSES = ("accepted", "duplicate", "late", "rejected", "skipped")
REJECTS_KEPT = 1000
ENDED_ALERTS_KEPT = 1000


@dataclass
class Counts:
    statuses: dict[str, int] = field(default_factory=lambda: dict.fromkeys(STATUSES, 0))
    reasons: dict[str, int] = field(default_factory=dict)

    def add(self, statuses: Mapping[str, int], rejects: Iterable[Reject] = ()) -> "Counts":
        for status, count in statuses.items():
            self.statuses[status] += count
        self.reasons = dict(Counter(self.reasons) + Counter(reject.reason for reject in rejects))
        return self


@dataclass(frozen=True)
class KeptReject:
    time: int | None
    reject: Reject


def rejects_by_model(rejects: Iterable[Reject], models: Collection[str]) -> dict[str, list[Reject]]:
    """A reject that names no known model belongs to the only model, or with several to NO_MODEL."""
    found, unclaimed = defaultdict(list), next(iter(models)) if len(models) == 1 else NO_MODEL
    for reject in rejects:
        found[reject.model or unclaimed].append(reject)
    return found


class Engine:
    """Nothing is durable before `commit`. After any error, drop the engine, roll back, and make a new one."""

    def __init__(
        self,
        models: Mapping[str, ModelSettings],
        database: Database,
        routes: Routes | None = None,
        references: References | None = None,
        experiments: Mapping[str, ExperimentSettings] | None = None,
        guards: Mapping[str, CheckIsolation] | None = None,
        model_kind: type[ModelPipeline] = ModelPipeline,
    ) -> None:
        """A check that raises stops the engine, unless its model has a guard."""
        self._guards = guards or {}
        self._model_kind = model_kind
        self._database = database
        self._documents = StateStore(database)
        self.counts = self._documents.open("events", Counts())
        self.rejects = CappedLog(database, schema.rejects, KeptReject, REJECTS_KEPT)
        self._ended = CappedLog(database, schema.ended_alerts, Alert, ENDED_ALERTS_KEPT if database.durable else None)
        self.silences = self._documents.open("silences", Silences())
        self.own_alerts = AlertTracker(NO_MODEL, self._documents.open("alerts", TrackerState()), MAX_TIME)
        """Those about the daemon itself. They go by the wall clock, since a backlog is when the disk fills fastest."""
        self._unclaimed = self._documents.open("unclaimed rejects", UnclaimedRejects())
        self.up_to_date: set[str] = set()
        """The models whose receivers were told all there is to tell in the last `ingest`."""
        self._audience = Router(routes or {}, self.silences)
        self._lifted_when_told: int | None = None
        self._references = references or {}
        self._experiments = experiments or {}
        self._configured = models
        self.models = {name: self._open(name) for name in models}
        self._removed = [name for name in stored_models(database) if name not in models]

    @property
    def alerts(self) -> list[Alert]:
        """Firing and past, in the order that they started."""
        return sorted([*self._ended.entries, *self.firing], key=lambda alert: alert.started)

    @property
    def firing(self) -> list[Alert]:
        books = [self.own_alerts, *(model.alerts for model in self.models.values())]
        return [alert for book in books for alert in book.firing_alerts.values()]

    def ingest(
        self, batch: Batch, until: int, wall: int | None = None, only: str | None = None, confirmed: int = MAX_TIME
    ) -> StepResult:
        """Every event that arrived before `until` is in this batch or an earlier one; DAWN if that is not known.

        Only checks close to `wall` are live, and notify. With `only`, the other models stand still.
        Nothing expires beyond `confirmed`.
        """
        effects = StepResult(Counter(rejected=len(batch.rejects), skipped=batch.skipped))
        if wall is not None:
            self.silences.expire(wall)
        while self._removed:
            self._end_alerts_of(self._removed.pop(), until, effects)
        if self._model_kind.owns_codebook:
            self.maintain()
        self.up_to_date, rejects = set(), rejects_by_model(batch.rejects, self.models)
        for name, model in self.models.items():
            if only in (None, name):
                checked, model.confirmed_until = model.clock.last_check, confirmed
                read = effects.statuses.total()
                model.ingest([events for of, events in batch.events if of == name], until, wall, effects)
                if wall is not None and (effects.statuses.total() > read or name in rejects):
                    model.note_rejects(RejectCounts().add(rejects.get(name, [])), effects.statuses.total() - read)
                if model.clock.last_check >= max(checked + 1, Schedule(model.clock, model.timing).live_from(wall)):
                    self.up_to_date.add(name)
        if wall is not None and until >= wall - LIVE_WITHIN:
            self._tell_between_checks(effects)
        self.counts.add(effects.statuses, batch.rejects)
        self.rejects.extend([KeptReject(wall, reject) for reject in batch.rejects[-REJECTS_KEPT:]])
        self._ended.extend(effects.ended)
        if wall is not None:
            unclaimed = rejects.get(NO_MODEL, [])
            self.check_unclaimed(
                RejectCounts().add(unclaimed), effects.statuses.total() - len(unclaimed), wall, effects
            )
        return effects

    def check_unclaimed(self, counts: RejectCounts, others: int, wall: int, effects: StepResult) -> None:
        """Takes the rejects of no known model, among that many other events."""
        firing = self.own_alerts.firing
        watching = [each for each in self.models.values() if REJECTED.name not in each.settings.checks.disable]
        if not watching:
            findings = [Recovered(REJECTED, MAX_TIME, ending="removed")] if REJECTED in firing else []
            self.record_own(findings, wall, effects)
        elif others or counts.reasons or REJECTED in firing:
            span = max(each.timing.resolve_after for each in watching)
            leniency = min(each.settings.checks.leniency for each in watching)
            self._unclaimed.note(counts, others, wall, span)
            self.record_own(self._unclaimed.check(wall, span, leniency, firing), wall, effects)

    def record_own(self, findings: Iterable[Finding], wall: int, effects: StepResult) -> bool:
        """After `ingest`, for findings about the daemon itself. Returns whether an alert began or ended."""
        before = self.own_alerts.firing.keys()
        ended = self.own_alerts.record(findings, wall, {}, settled=MAX_TIME)
        self._ended.extend(ended)
        effects.ended += ended
        effects.notices += self.own_alerts.notices(self._audience)
        if ended or self.own_alerts.firing:
            self.up_to_date.add(NO_MODEL)
        return before != self.own_alerts.firing.keys()

    def finish(self, model: str, timeless: bool = False) -> None:
        effects = StepResult()
        self.models[model].finish(effects, timeless)
        self._ended.extend(effects.ended)

    def reset_baseline(self, model: str, start: int | None, end: int | None) -> int:
        """Returns how many alerts ended; the next `ingest` announces that. Raises UserError, having changed nothing."""
        if model not in self.models:
            raise UserError(f"There is no model {model!r}; the models are {', '.join(self.models)}.")
        effects = StepResult()
        if self.models[model].reset_baseline(start, end, effects):
            self._reopen(model)
        self._ended.extend(effects.ended)
        self._lifted_when_told = None
        return len(effects.ended)

    @property
    def needs_maintenance(self) -> bool:
        return any(model.must_reopen or model.must_recycle for model in self.models.values())

    def maintain(self) -> None:
        """Does the occasional work that changes codebooks."""
        for name, model in self.models.items():
            if model.must_recycle:
                model.recycle()
            if model.must_reopen:
                self._reopen(name)

    def rewind(self, now: int) -> None:
        """Takes the state back to `now` from the future to which a wrong clock moved it."""
        self.own_alerts.rewind(now)
        self._unclaimed.of_unknown_models.steps, self._unclaimed.others.steps = {}, {}
        for name, model in self.models.items():
            model.rewind(now)
            self._reopen(name)

    def commit(self) -> None:
        """Commits also whatever else was written to the database since the last time, such as input offsets."""
        for model in self.models.values():
            model.save()
        self._documents.save()
        self._database.commit()

    def _reopen(self, name: str) -> None:
        self.models[name].save()
        self.models[name] = self._open(name)

    def _open(self, name: str) -> ModelPipeline:
        settings = self._configured[name]
        experiments = {key: each for key, each in self._experiments.items() if each.model == name}
        hold_outs, guard = self._references.get(name, {}), self._guards.get(name) or NoGuard(name)
        return self._model_kind(name, settings, self._database, self._audience, hold_outs, experiments, guard)

    def _tell_between_checks(self, effects: StepResult) -> None:
        """After a silence ends, and after a start, which may bring new receivers. The next check may be a day away."""
        if self._lifted_when_told != self.silences.lifted:
            self._lifted_when_told = self.silences.lifted
            self.up_to_date = set(self.models)
            for model in self.models.values():
                effects.notices += model.alerts.notices(self._audience)

    def _end_alerts_of(self, removed: str, until: int, effects: StepResult) -> None:
        """The model's metrics stay, in case it is configured again."""
        documents = StateStore(self._database, removed)
        book = AlertTracker(removed, documents.open("alerts", TrackerState()), incident_span=0)
        effects.ended += book.end(book.firing, max(documents.open("clock", Clock()).time, until), "removed")
        effects.notices += book.notices(self._audience)
        documents.save()
