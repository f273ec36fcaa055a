"""Puts notifications into the outbox, and hands the committed ones to the receivers' notifiers.

A notification is stored in the same commit as its alert, and is sent only after that commit. A later commit removes it
once it is delivered. So a crash can repeat a delivery, but cannot lose one.
"""

from collections.abc import Callable

import msgspec

from monitor.alerting.links import Links
from monitor.alerting.notification_log import NotificationLog
from monitor.alerting.notifier import IncidentNotifier, Notifier
from monitor.alerting.receivers.alertmanager import AlertmanagerNotifier
from monitor.alerting.receivers.grafana import GRAFANA, GrafanaNotifier
from monitor.alerting.routing import Routes
from monitor.config.settings import Settings
from monitor.core.times import WallClock
from monitor.engine.engine import Engine
from monitor.engine.pipeline import StepResult
from monitor.store.database import Database
from monitor.store.logs import add_to_outbox, read_outbox

NOTIFIERS: dict[str, type[Notifier]] = {
    "webhook": IncidentNotifier,
    "apprise": IncidentNotifier,
    "alertmanager": AlertmanagerNotifier,
    "grafana": GrafanaNotifier,
}


def fill_outbox(engine: Engine, settings: Settings, alertmanagers: Routes, result: StepResult, wall: int) -> bool:
    """Stores what is due after a step: incidents, alerts for Alertmanager, and annotations for Grafana.

    `alertmanagers` has the labels that each Alertmanager receiver matches. Returns whether anything was stored.
    """
    alerting, notifications = engine.alerting, list(result.notifications)
    if alertmanagers and alerting.up_to_date:
        lagging = (engine.models.keys() - alerting.up_to_date) | settings.files.suspended
        notifications += alerting.router.for_alertmanagers(alertmanagers, engine.alert_history, lagging, wall)
    entries = [(notification.receiver, msgspec.json.encode(notification)) for notification in notifications]
    if settings.grafana:
        views = {name: model.view() for name, model in engine.models.items() if not (model.is_resting or model.loan)}
        annotations = alerting.router.for_grafana(views, engine.alert_history, result.ended, wall)
        entries += [(GRAFANA, msgspec.json.encode(annotation)) for annotation in annotations]
    for receiver, body in entries:
        add_to_outbox(engine.database, receiver, body)
    return bool(entries)


class Deliveries:
    """The receivers' notifiers, which outlive a reload and a failed commit. Other threads may read `notifiers`."""

    def __init__(self, database: Database, clock: WallClock, wake: Callable[[], None]) -> None:
        self._database, self._clock, self._wake = database, clock, wake
        self.notifiers: dict[str, Notifier] = {}
        self.delivered_ids: set[int] = set()
        """The delivered entries whose removal from the outbox is not committed yet. The writer commits that removal."""
        self._newest_id = 0  # the notifiers have been handed the entries up to this one

    def configure(self, settings: Settings) -> None:
        notifiers = {}
        for name, receiver in (settings.receivers | ({GRAFANA: settings.grafana} if settings.grafana else {})).items():
            known = self.notifiers.get(name)
            reusable = known if known and known.receiver.kind == receiver.kind else None
            notifiers[name] = reusable or NOTIFIERS[receiver.kind](name, receiver, self._on_delivered, self._clock)
            notifiers[name].receiver, notifiers[name].links = receiver, Links.of(settings)
        self.notifiers, self._newest_id = notifiers, 0

    def hand_out(self, sent: NotificationLog) -> None:
        """Gives the notifiers the outbox's new entries. Call this straight after a commit."""
        entries = read_outbox(self._database, after=self._newest_id)
        if entries:
            self._newest_id = entries[-1].id
        for notifier in self.notifiers.values():
            notifier.accept(entries, sent.firing_at(notifier.name))

    def _on_delivered(self, outbox_id: int) -> None:
        self.delivered_ids.add(outbox_id)
        self._wake()
