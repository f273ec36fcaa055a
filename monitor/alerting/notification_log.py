"""Records what each receiver has been sent, and works out from that what it must be sent next.

There are three kinds of receiver, and each is sent different messages:

- A webhook or an Apprise service is sent incidents: one notification when an incident begins, one if it becomes
  critical, and one when it is over.
- An Alertmanager groups alerts itself, so it is sent the start and the end of every alert.
- Grafana is sent an annotation for every alert and every new model version.

"Sent" here means put in the outbox. The log and the outbox are committed together, so a crash can neither repeat nor
lose a notification at this stage. `notifier` then delivers the outbox.

The router also has one receiver of its own, `HISTORY`, which matches every alert. Its notifications follow the same
rules as a webhook's, but they are kept for the report and are delivered nowhere.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Incident, Notification, by_importance
from monitor.alerting.receivers.payloads import Annotation, alert_annotation, ended_annotation, version_annotation
from monitor.alerting.routing import Routes, Silences, matches
from monitor.config.limits import AlertSeverity, Severity
from monitor.config.spelling import OTHER
from monitor.windows.view import ModelView

HISTORY = ""
"""The receiver whose notifications the report lists. No configured receiver can have this name."""

NotificationStatus = Literal["firing", "worse", "resolved"]
"""An incident began, a critical alert joined its warnings, or it is over."""


@dataclass(frozen=True)
class NotificationRecord:
    """A notification to `HISTORY`, which is what a webhook with no `match` is sent. It is stored."""

    time: int  # on the same clock as the times of its alerts
    incident: str
    model: str
    status: NotificationStatus
    severity: AlertSeverity  # the severity of its leading alert
    alerts: tuple[str, ...]  # their ids, the most important first


class Due(NamedTuple):
    """The notifications that are due: those for the outbox, and those for the report."""

    notifications: list[Notification]
    records: list[NotificationRecord]


@dataclass
class NotificationLog:
    """What each receiver has been sent. This is a stored document.

    An incident or an alert stays in the log until its end has been sent too.
    """

    incidents: dict[str, dict[str, Severity]] = field(default_factory=dict)
    """By incident id and then by receiver, the highest severity that was sent."""
    alertmanagers: dict[str, dict[str, Alert]] = field(default_factory=dict)
    """By receiver and then by alert id, the alert as it was sent. Its end must carry the same labels."""
    annotations: dict[str, Annotation] = field(default_factory=dict)
    """By alert id, the annotation that marks the alert's start in Grafana."""
    annotated_versions: dict[str, list[int]] = field(default_factory=dict)
    """By model, the codes of the versions whose start is marked in Grafana."""

    def forget_other_alertmanagers(self, configured: Collection[str]) -> None:
        """Drop the log of each Alertmanager that is not configured. If it comes back, it is sent every firing alert."""
        self.alertmanagers = {receiver: self.alertmanagers.get(receiver, {}) for receiver in configured}

    def firing_at(self, alertmanager: str) -> list[Alert]:
        """Return the alerts that an Alertmanager is to keep firing. For any other receiver there are none."""
        return list(self.alertmanagers.get(alertmanager, {}).values())


class AlertHistory(NamedTuple):
    """The alerts of every model and of the daemon."""

    firing: Sequence[Alert]
    ended: Iterable[Alert]  # only the latest are remembered; this must be readable more than once

    def by_id(self) -> dict[str, Alert]:
        return {alert.id: alert for alert in (*self.ended, *self.firing)}


class Router:
    """Compares the alerts with the log, and returns what is due.

    Each `for_...` method logs what it returns as sent. The caller must put that in the outbox before the next commit.
    `routes` has the receivers that are sent incidents.
    """

    def __init__(self, routes: Routes, silences: Silences, log: NotificationLog) -> None:
        self._routes: Routes = {**routes, HISTORY: {}}
        self._silences = silences
        self._log = log

    def owes_end(self, incident: Incident) -> bool:
        """Return whether some receiver was sent an incident's start and has not been sent its end."""
        return incident.id in self._log.incidents

    def for_incidents(self, incidents: Iterable[Incident], time: int) -> Due:
        """Return the notifications that are due about the incidents. `time` is now, on the clock of their alerts."""
        due = Due([], [])
        for incident in incidents:
            for status, notification in self._for_incident(incident):
                if notification.receiver == HISTORY:
                    alerts = by_importance(notification.alerts)
                    ids = tuple(alert.id for alert in alerts)
                    due.records.append(
                        NotificationRecord(time, incident.id, incident.model, status, alerts[0].severity, ids)
                    )
                else:
                    due.notifications.append(notification)
        return due

    def _for_incident(self, incident: Incident) -> list[tuple[NotificationStatus, Notification]]:
        """Return the notifications of an incident's start, its rise to critical, or its end.

        A receiver sees only the alerts that match its route. A silenced alert starts no notification and raises no
        severity, but while it fires the incident is not over.
        """
        logged = self._log.incidents.pop(incident.id, {})
        notified = {receiver: severity for receiver, severity in logged.items() if receiver in self._routes}
        notifications: list[tuple[NotificationStatus, Notification]] = []
        for receiver, labels in self._routes.items():
            routed = [alert for alert in incident.alerts if matches(labels, alert)]
            unsilenced = self._unsilenced(routed)
            severity: Severity = "critical" if any(alert.severity == "critical" for alert in unsilenced) else "warning"
            # If a receiver's `match` has changed, no alert may be left for it. It is still owed the incident's end.
            awaited = routed or list(incident.alerts)
            if unsilenced and notified.get(receiver) not in (severity, "critical"):
                status: NotificationStatus = "worse" if receiver in notified else "firing"
                notified[receiver] = severity
                notifications.append((status, Notification(receiver, incident.id, unsilenced)))
            elif receiver in notified and not any(alert.is_firing for alert in awaited):
                del notified[receiver]
                # An announcement, such as an experiment's verdict, ends without a message.
                if any(alert.ending != "announced" for alert in awaited):
                    notifications.append(("resolved", Notification(receiver, incident.id, awaited)))
        if notified:
            self._log.incidents[incident.id] = notified
        return notifications

    def for_alertmanagers(
        self, routes: Routes, history: AlertHistory, lagging_models: Collection[str], wall: int
    ) -> list[Notification]:
        """Return for each Alertmanager in `routes` the alerts that have ended, and then those that have started.

        The alerts of `lagging_models` wait, because those models have not just run a live check. A silence holds back
        an alert's start, and does not affect an alert that an Alertmanager already has.
        """
        alerts = history.by_id()
        firing = [alert for alert in history.firing if alert.model not in lagging_models]
        unsilenced = sorted(self._unsilenced(firing), key=lambda alert: alert.started)
        notifications = []
        for receiver, labels in routes.items():
            sent = self._log.alertmanagers.setdefault(receiver, {})
            started = [alert for alert in unsilenced if alert.id not in sent and matches(labels, alert)]
            ended = []
            for alert in sent.values():
                # An alert that is no longer remembered has ended at an unknown time, which is at most now.
                current = alerts.get(alert.id) or alert.as_ended(wall, None)
                if alert.model not in lagging_models and not current.is_firing:
                    ended.append(alert.as_ended(current.ended, current.ending))
            sent.update({alert.id: alert for alert in started})
            for alert in ended:
                del sent[alert.id]
            notifications += [Notification(receiver, group[0].id, group) for group in (ended, started) if group]
        return notifications

    def for_grafana(
        self, views: Mapping[str, ModelView], history: AlertHistory, just_ended: Iterable[Alert], wall: int
    ) -> list[Annotation]:
        """Return the annotations to add or to end, after a step in which the alerts `just_ended` ended.

        Annotations are a record and notify nobody. So they include silenced alerts and the alerts of a backlog, each at
        its own time. `views` has each model's view, by the model's name.
        """
        return [*self._version_annotations(views), *self._alert_annotations(history, just_ended, wall)]

    def _version_annotations(self, views: Mapping[str, ModelView]) -> list[Annotation]:
        annotations = []
        for model, view in views.items():
            annotated = self._log.annotated_versions.setdefault(model, [])
            for code in sorted(view.new_versions.keys() - annotated):
                annotated.append(code)
                if (version := view.codebook.versions[code].text) != OTHER:
                    annotations.append(version_annotation(model, version, view.new_versions[code]))
        return annotations

    def _alert_annotations(self, history: AlertHistory, just_ended: Iterable[Alert], wall: int) -> list[Annotation]:
        sent = self._log.annotations
        annotations = [
            ended_annotation(sent.pop(alert.id, alert_annotation(alert)), alert, wall) for alert in just_ended
        ]
        # These alerts ended outside a step: by a reset of the baseline, or while Grafana was not configured.
        if missed := sent.keys() - {alert.id for alert in history.firing}:
            alerts = history.by_id()
            for alert_id in sorted(missed):
                annotations.append(ended_annotation(sent.pop(alert_id), alerts.get(alert_id), wall))
        for alert in history.firing:
            if alert.id not in sent:
                sent[alert.id] = alert_annotation(alert)
                annotations.append(sent[alert.id])
        return annotations

    def _unsilenced(self, alerts: Iterable[Alert]) -> list[Alert]:
        """Return the alerts that are firing and that no silence covers."""
        return [alert for alert in alerts if alert.is_firing and not self._silences.covers(alert)]
