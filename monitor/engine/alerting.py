"""Keeps the part of alerting that belongs to no single model.

That is the silences, the notification log, the ended alerts, the past notifications, and the alerts about the daemon
itself. Each model has its own firing alerts, and notifies through the `router` here.
"""

from collections.abc import Collection, Iterable, Mapping
from copy import copy, deepcopy

from monitor.alerting.alert import NO_MODEL, Alert
from monitor.alerting.notification_log import NotificationLog, NotificationRecord, Router
from monitor.alerting.routing import Routes, Silences
from monitor.alerting.tracker import AlertTracker, TrackerState
from monitor.checks.arrivals import REJECTED_EVENTS, RejectCounts, UnclaimedRejects
from monitor.checks.findings import Finding, Recovered
from monitor.core.times import MAX_TIME
from monitor.engine.pipeline import ModelPipeline, StepResult
from monitor.engine.schedule import load_clock
from monitor.store import schema
from monitor.store.database import Database
from monitor.store.logs import CappedLog
from monitor.store.state import Documents, StateStore

ENDED_ALERTS_KEPT = 1000
"""How many ended alerts a daemon keeps. A replay keeps all of them."""
NOTIFICATIONS_KEPT = 1000
"""How many notifications a daemon keeps for its report. A replay keeps all of them."""


class Alerting:
    """One engine's shared alerting state. The engine saves its `documents`."""

    def __init__(self, database: Database, store: StateStore, routes: Routes) -> None:
        self._database = database
        self._unclaimed_rejects = store.load("unclaimed rejects", UnclaimedRejects())
        self.ended = CappedLog(database, schema.ended_alerts, Alert, ENDED_ALERTS_KEPT if database.durable else None)
        records_kept = NOTIFICATIONS_KEPT if database.durable else None
        self._records = CappedLog(database, schema.notification_history, NotificationRecord, records_kept)
        self.silences = store.load("silences", Silences())
        self.notification_log = store.load("notifications", NotificationLog())
        self.router = Router(routes, self.silences, self.notification_log)
        self._own_alert_state = store.load("alerts", TrackerState())
        self.own_alerts = AlertTracker(NO_MODEL, self._own_alert_state, MAX_TIME, self.router)
        """Alerts about the daemon itself. They use the wall clock, since the disk fills fastest on a backlog."""
        self.up_to_date: set[str] = set()
        """The models for which the last step produced every notification that was due."""
        self._lifted_when_notified: int | None = None  # `silences.lifted` when all the models last notified
        self._to_notify: set[str] = set()  # the models that have not notified since `silences.lifted` changed

    @property
    def notification_history(self) -> list[NotificationRecord]:
        """What a receiver with no `match` has been sent, oldest first."""
        if self._database.durable:
            # The order of sending is right even if the system clock has been set back.
            return list(self._records.entries)
        # A replay runs one model after the other.
        return sorted(self._records.entries, key=lambda record: record.time)

    @property
    def documents(self) -> Documents:
        return {
            "unclaimed rejects": self._unclaimed_rejects,
            "silences": self.silences,
            "notifications": self.notification_log,
            "alerts": self._own_alert_state,
        }

    def frozen(self) -> "Alerting":
        """Returns a copy whose alerts, silences and past notifications another thread can read."""
        frozen = copy(self)
        frozen.silences = Silences([*self.silences.active])
        frozen.ended, frozen._records = self.ended.copy(), self._records.copy()
        frozen.own_alerts = AlertTracker(NO_MODEL, deepcopy(self._own_alert_state), MAX_TIME, self.router)
        return frozen

    def keep(self, result: StepResult) -> None:
        """Stores a step's ended alerts and notifications for the report."""
        self.ended.extend(result.ended)
        self._records.extend(result.records)

    def check_unclaimed_rejects(
        self, models: Iterable[ModelPipeline], rejects: RejectCounts, other_events: int, wall: int
    ) -> StepResult:
        """Records the rejects that belong to no known model, and checks their share of all events.

        `other_events` counts the events that came in the same period, without these rejects.
        """
        firing = self.own_alerts.firing
        watching = [model for model in models if REJECTED_EVENTS.name not in model.settings.checks.disable]
        if not watching:
            findings = [Recovered(REJECTED_EVENTS, MAX_TIME, ending="removed")] if REJECTED_EVENTS in firing else []
            return self.record_own_findings(findings, wall)
        if not (other_events or rejects.reasons or REJECTED_EVENTS in firing):
            return StepResult()
        span = max(model.timing.resolve_after for model in watching)
        tolerance_factor = min(model.settings.checks.tolerance_factor for model in watching)
        self._unclaimed_rejects.record(rejects, other_events, wall, span)
        share_findings = self._unclaimed_rejects.evaluate(wall, tolerance_factor, firing)
        self._unclaimed_rejects.expire(wall, span)
        return self.record_own_findings(share_findings, wall)

    def record_own_findings(self, findings: Iterable[Finding], wall: int) -> StepResult:
        """Applies findings about the daemon itself to its own alerts. Call this after `Engine.ingest`."""
        ended = self.own_alerts.record(findings, wall, {}, mature_until=MAX_TIME)
        result = StepResult(ended=ended)
        result.add_due(self.own_alerts.notify(wall))
        self.keep(result)
        if ended or self.own_alerts.firing:
            self.up_to_date.add(NO_MODEL)
        return result

    def notify_soon(self) -> None:
        """Makes every model notify without waiting for a check, since a command has ended alerts or changed routes."""
        self._lifted_when_notified = None

    def notify_between_checks(self, models: Mapping[str, ModelPipeline], catching_up: Collection[str]) -> StepResult:
        """Notifies after a silence has ended, and after a start, which may bring new receivers.

        The notifications cannot wait for the next check, which may be a day away.
        """
        result = StepResult()
        if self._lifted_when_notified != self.silences.lifted:
            self._lifted_when_notified, self._to_notify = self.silences.lifted, set(models)
        for name, model in models.items():
            if name in self._to_notify and not model.is_held and name not in catching_up:
                self._to_notify.remove(name)
                self.up_to_date.add(name)
                result.add_due(model.alerts.notify(model.clock.time))
        return result

    def end_alerts_of(self, removed_model: str, watermark: int) -> StepResult:
        """Ends the alerts of a model that has left the configuration. Its metrics stay, in case it is put back."""
        store = StateStore(self._database, removed_model)
        state = store.load("alerts", TrackerState())
        tracker = AlertTracker(removed_model, state, incident_span=0, router=self.router)
        clock = max(load_clock(store).time, watermark)
        result = StepResult(ended=tracker.end(tracker.firing, clock, "removed"))
        result.add_due(tracker.notify(clock))
        store.save({"alerts": state})
        return result

    def rewind(self, now: int) -> None:
        self.own_alerts.rewind(now)
        self._unclaimed_rejects.of_unknown_models.steps, self._unclaimed_rejects.others.steps = {}, {}
