"""Records what each receiver has been sent, and works out from that what it must be sent next.

There are three kinds of receiver, and each is sent different messages:

- A webhook or an Apprise service is sent incidents: one notification when an incident begins, one for each update
  (see `updates`), and one when it is over.
- An Alertmanager groups alerts itself, so it is sent the start and the end of every alert. It passes on no
  change of an alert's text, so an update is sent as one more alert, which ends with the alert that it repeats.
- Grafana is sent an annotation for every alert and every new model version.

"Sent" here means put in the outbox. The log and the outbox are committed together, so a crash can neither repeat nor
lose a notification at this stage. `notifier` then delivers the outbox.

The router also has one receiver of its own, `HISTORY`, which matches every alert. Its notifications follow the same
rules as a webhook's, but they are kept for the report and are delivered nowhere.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Incident, Notification, NotificationStatus, Reason, incidents_of
from monitor.alerting.receivers.payloads import Annotation, alert_annotation, ended_annotation, version_annotation
from monitor.alerting.routing import Routes, Silences, matches
from monitor.alerting.templates import REASONS
from monitor.alerting.updates import Known, Told, find_news, next_notification
from monitor.config.limits import AlertSeverity, Severity
from monitor.config.spelling import OTHER
from monitor.windows.view import ModelView

HISTORY = ""
"""The receiver whose notifications the report lists. No configured receiver can have this name."""
_UPDATE_MARK = ".update"
"""Follows an alert's id in the id of an update for an Alertmanager, as in "5f0c2a9e.update1"."""


@dataclass(frozen=True)
class NotificationRecord:
    """A notification to `HISTORY`, which is what a webhook with no `match` is sent. It is stored."""

    time: int  # on the same clock as the times of its alerts
    incident: str
    model: str
    status: NotificationStatus
    severity: AlertSeverity  # the severity of its leading alert
    alerts: tuple[str, ...]  # their ids, the most important first
    reason: Reason | None = None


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
    told: dict[str, dict[str, Told]] = field(default_factory=dict)
    """By incident id and then by receiver, what was sent besides the severity."""
    told_alertmanagers: dict[str, dict[str, Told]] = field(default_factory=dict)
    """The same for Alertmanagers, by receiver and then by incident id."""

    def forget_other_alertmanagers(self, configured: Collection[str]) -> None:
        """Drop the log of each Alertmanager that is not configured. If it comes back, it is sent every firing alert."""
        self.alertmanagers = {receiver: self.alertmanagers.get(receiver, {}) for receiver in configured}
        self.told_alertmanagers = {name: told for name, told in self.told_alertmanagers.items() if name in configured}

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
        self.set_routes(routes)
        self._silences = silences
        self._log = log

    def set_routes(self, routes: Routes) -> None:
        self._routes: Routes = {**routes, HISTORY: {}}

    def owes_end(self, incident: Incident) -> bool:
        """Return whether some receiver was sent an incident's start and has not been sent its end."""
        return incident.id in self._log.incidents

    def for_incidents(self, incidents: Iterable[Incident], time: int, day: int) -> Due:
        """Return the notifications that are due. `time` is now on the alerts' clock, and `day` is `Timing.day`."""
        due = Due([], [])
        for incident in incidents:
            for sent in self._for_incident(incident, time, day):
                if sent.receiver == HISTORY:
                    alerts = sent.ranked_alerts
                    ids, severity = tuple(alert.id for alert in alerts), alerts[0].severity
                    due.records.append(
                        NotificationRecord(time, incident.id, incident.model, sent.status, severity, ids, sent.reason)
                    )
                else:
                    due.notifications.append(sent)
        return due

    def _for_incident(self, incident: Incident, time: int, day: int) -> list[Notification]:
        """Return the notifications of an incident's start, an update, or its end.

        A receiver sees only the alerts that match its route. A silenced alert starts no notification and brings no
        update, but while it fires the incident is not over.
        """
        severities, told = self._log.incidents.pop(incident.id, {}), self._log.told.pop(incident.id, {})
        notifications = []
        for receiver, labels in self._routes.items():
            routed = [alert for alert in incident.alerts if matches(labels, alert)]
            # If a receiver's `match` has changed, no alert may be left for it. It is still owed the incident's end.
            subject = Notification(receiver, incident.id, routed or list(incident.alerts))
            known = Known(severities[receiver], told.get(receiver) or Told()) if receiver in severities else None
            notification, known = next_notification(subject, self._unsilenced(routed), known, time, day)
            if notification:
                notifications.append(notification)
            if known:
                self._log.incidents.setdefault(incident.id, {})[receiver] = known.severity
                self._log.told.setdefault(incident.id, {})[receiver] = known.told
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
            routed = [alert for alert in unsilenced if matches(labels, alert)]
            started = [alert for alert in routed if alert.id not in sent]
            started += self._alertmanager_updates(receiver, routed, {alert.incident for alert in started})
            ended = []
            for alert in list(sent.values()):
                # An alert that is no longer remembered has ended at an unknown time, which is at most now.
                current = alerts.get(alert.id.partition(_UPDATE_MARK)[0]) or alert.as_ended(wall, None)
                if current.id == alert.id:
                    alert = replace(alert, summary=current.summary, suspects=current.suspects, values=current.values)
                    alert = replace(alert, slices=current.slices)
                    sent[alert.id] = alert
                if alert.model not in lagging_models and not current.is_firing:
                    ended.append(alert.as_ended(current.ended, current.ending))
            sent.update({alert.id: alert for alert in started})
            for alert in ended:
                del sent[alert.id]
            notifications += [Notification(receiver, group[0].id, group) for group in (ended, started) if group]
        return notifications

    def _alertmanager_updates(self, receiver: str, firing: list[Alert], grown: Collection[str]) -> list[Alert]:
        """Return an alert for each incident that has news, given all the `firing` alerts for an Alertmanager.

        The incidents in `grown` have a new alert. Alertmanager sends them again anyway, with their latest suspects.
        """
        open_incidents = {alert.incident for alert in self._log.alertmanagers[receiver].values()}
        logged = self._log.told_alertmanagers.get(receiver, {})
        told = {incident: each for incident, each in logged.items() if incident in open_incidents}
        self._log.told_alertmanagers[receiver] = told
        updates = []
        for incident in incidents_of(firing):
            known = told.get(incident.id)
            reason = find_news(known, incident.alerts) if known else None
            if reason == "cause" and incident.id in grown:
                reason = None
            if known is None or reason or incident.id in grown:
                news = Notification(receiver, incident.id, incident.alerts, reason)
                told[incident.id] = (known or Told()).after(news)
                if reason:
                    lead = news.ranked_alerts[0]
                    number = told[incident.id].worsening + told[incident.id].has_cause
                    summary = f"{REASONS[reason]} {lead.summary}"
                    updates.append(replace(lead, id=f"{lead.id}{_UPDATE_MARK}{number}", summary=summary))
        return updates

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
