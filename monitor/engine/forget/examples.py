"""Takes forgotten ids out of the alerts' `examples`, wherever an alert is stored."""

from collections.abc import Callable, Collection, Iterable, Mapping

import msgspec

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.alerting.receivers.grafana import GRAFANA
from monitor.alerting.tracker import TrackerState
from monitor.engine.alerting import Alerting
from monitor.engine.forget.request import ForgetRequest
from monitor.engine.pipeline import ModelPipeline
from monitor.store.database import Database
from monitor.store.logs import read_outbox, replace_in_outbox
from monitor.store.state import StateStore


def remove_examples(
    request: ForgetRequest, model: ModelPipeline | None, alerting: Alerting, database: Database
) -> None:
    """Removes the request's ids from the model's alerts, or all their examples if the request has no ids."""

    def without_ids(alert: Alert) -> Alert:
        if alert.model != request.model:
            return alert
        kept = () if request.ids is None else tuple(each for each in alert.examples if each not in request.ids)
        return msgspec.structs.replace(alert, examples=kept)

    if model:
        model.alerts.revise(without_ids)
    alerting.ended.revise(without_ids)
    for alerts in alerting.notification_log.alertmanagers.values():
        alerts.update({identity: without_ids(alert) for identity, alert in alerts.items()})
    _revise_outbox(database, without_ids)


def remove_examples_without_rows(
    models: Mapping[str, ModelPipeline],
    removed_models: Iterable[str],
    alerting: Alerting,
    database: Database,
    suspended: Collection[str] = (),
) -> None:
    """Removes the examples of each model that keeps no rows any more, or that has left the configuration."""
    firing = (alert for model in models.values() for alert in model.alerts.firing_alerts.values())
    names = {alert.model for alert in (*alerting.ended.entries, *firing) if alert.examples}
    for name in removed_models:
        store = StateStore(database, name)
        state = store.load("alerts", TrackerState())
        if any(alert.examples for incident in state.incidents for alert in incident.alerts):
            for incident in state.incidents:
                incident.alerts = [msgspec.structs.replace(alert, examples=()) for alert in incident.alerts]
            store.save({"alerts": state})
            names.add(name)
    for name in sorted(names.difference(suspended)):
        if not (model := models.get(name)) or not model.settings.rows.per_day:
            remove_examples(ForgetRequest(name), model, alerting, database)


def _revise_outbox(database: Database, change: Callable[[Alert], Alert]) -> None:
    for entry in read_outbox(database):
        if entry.receiver != GRAFANA:
            notification = msgspec.json.decode(entry.body, type=Notification)
            for alerts in (notification.alerts, notification.still_firing):
                alerts[:] = map(change, alerts)
            if (body := msgspec.json.encode(notification)) != entry.body:
                replace_in_outbox(database, entry.id, body)
