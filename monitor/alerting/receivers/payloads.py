"""Builds what is sent to machines: a webhook's body, an alert for Alertmanager's API, and a Grafana annotation.

These functions only format, and send nothing. The text for people is in `monitor.alerting.templates`. An argument
named `wall` is the current time on the wall clock.
"""

import html
from dataclasses import dataclass, replace
from typing import Any, Literal

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.alerting.links import DEFAULT_LINKS, Links
from monitor.alerting.templates import REASONS, ending, escape_unprintable, slice_sentence, summary
from monitor.core.times import SECOND, iso

MAX_WEBHOOK_ALERTS = 50
MAX_CLOCK_SKEW = 5 * SECOND
"""An end is dated at least this far back, because Alertmanager ignores an end that is still ahead by its own clock."""
MAX_TAG_VALUE_LENGTH = 100
"""The width of the column in Grafana's database. MySQL and PostgreSQL would refuse a longer value."""
MAX_ANNOTATION_LINE_LENGTH = 2000
LINE_BREAK = "<br>"

_NO_END = "0001-01-01T00:00:00Z"
"""Go's zero time, which Alertmanager writes as the end of a firing alert."""


def webhook_body(notification: Notification, links: Links = DEFAULT_LINKS) -> dict[str, Any]:
    """Return the body in version 4 of Alertmanager's webhook format, which many receivers already understand.

    That format has no status for an update. So the body has the key `notification` besides, and the leading alert's
    summary starts with the reason.
    """
    alerts = [_webhook_alert(alert, links) for alert in notification.ranked_alerts]
    if notification.reason:
        texts = alerts[0]["annotations"]
        texts["summary"] = f"{REASONS[notification.reason]} {texts['summary']}"
    model = notification.alerts[0].model
    return {
        "version": "4",
        "groupKey": notification.incident,
        "truncatedAlerts": len(alerts[MAX_WEBHOOK_ALERTS:]),
        "status": "firing" if notification.is_firing else "resolved",
        "receiver": notification.receiver,
        "groupLabels": {"model": model} if model else {},
        "commonLabels": _common_items([alert["labels"] for alert in alerts]),
        "commonAnnotations": _common_items([alert["annotations"] for alert in alerts]),
        "externalURL": links.url,
        "alerts": alerts[:MAX_WEBHOOK_ALERTS],
        "notification": {
            "status": notification.status,
            "reason": notification.reason,
            "still_firing": [alert.id for alert in notification.still_firing],
        },
    }


def alertmanager_firing(alert: Alert, wall: int, lease: int, links: Links = DEFAULT_LINKS) -> dict[str, Any]:
    """Return an alert for Alertmanager's API that fires from now until `wall + lease`, even if it has already ended.

    The start is given as now, because an older start makes Alertmanager skip `group_wait` and send one incident in two
    parts. Alertmanager keeps the earliest start that it was given, so posting again does not move it.
    """
    text = alert.summary
    if alert.ended is not None:
        text += f" It has already ended, at {iso(alert.ended)}."
    return {
        "labels": _labels(alert),
        "annotations": _alert_texts(alert, links) | {"summary": text, "started": iso(alert.started)},
        "startsAt": iso(wall),
        "endsAt": iso(wall + lease),
        "generatorURL": links.incident(alert),
    }


def alertmanager_ended(alert: Alert, wall: int, links: Links) -> dict[str, Any]:
    """Return an alert for Alertmanager's API whose end is in the past, which resolves it."""
    end = min(alert.ended or wall, wall - MAX_CLOCK_SKEW)
    return {
        "labels": _labels(alert),
        "annotations": _alert_texts(alert, links) | {"started": iso(alert.started)},
        "startsAt": iso(min(alert.started, end)),
        "endsAt": iso(end),
        "generatorURL": links.incident(alert),
    }


def _webhook_alert(alert: Alert, links: Links) -> dict[str, Any]:
    return {
        "status": "firing" if alert.is_firing else "resolved",
        "labels": _labels(alert),
        "annotations": _alert_texts(alert, links),
        "startsAt": iso(alert.started),
        "endsAt": _NO_END if alert.ended is None else iso(alert.ended),
        "generatorURL": links.incident(alert),
        "fingerprint": alert.id,
    }


def _labels(alert: Alert) -> dict[str, str]:
    return {"alertname": alert.key.name, **alert.labels}


def _alert_texts(alert: Alert, links: Links) -> dict[str, str]:
    """Return what Alertmanager calls an alert's annotations: texts that do not identify the alert."""
    texts = {"summary": summary(alert), "incident_url": links.incident(alert), "runbook_url": links.runbook(alert)}
    if alert.slices:
        texts["slice"] = slice_sentence(alert, alert.slices[0])
    if alert.suspects:
        texts["suspects"] = ", ".join(f"{suspect.field}={suspect.value}" for suspect in alert.suspects)
    if alert.values:
        texts["onset"] = iso(alert.values.latest.onset)
        texts |= {name: f"{value:.4g}" for name, value in alert.values.by_name.items() if value is not None}
    return texts


def _common_items(mappings: list[dict[str, str]]) -> dict[str, str]:
    return {key: text for key, text in mappings[0].items() if all(other.get(key) == text for other in mappings)}


@dataclass(frozen=True)
class Annotation:
    """A mark on Grafana's dashboards, for an alert or for a new version. It is stored in the outbox.

    Grafana's API takes no key from the client, so the time, the tags and `opening` identify an annotation there.
    """

    kind: Literal["alert", "version"]
    model: str
    time: int
    opening: str  # the first line, in HTML, which never changes
    end: int | None = None
    closing: str = ""  # a second line that says how the alert ended

    @property
    def tags(self) -> tuple[str, ...]:
        return "model-monitor", self.kind, f"model:{self.model[:MAX_TAG_VALUE_LENGTH]}"

    @property
    def text(self) -> str:
        return f"{self.opening}{LINE_BREAK}{self.closing}" if self.closing else self.opening


def version_annotation(model: str, version: str, first_served: int) -> Annotation:
    return Annotation("version", model, first_served, _html_line(f"Version {version} of {model} began to serve."))


def alert_annotation(alert: Alert) -> Annotation:
    """Return the annotation of an alert's start. The alert's id in its text makes it unique."""
    owner = " ".join(filter(None, (alert.model, alert.key.version))) or "the monitor"
    line = _html_line(f"{alert.key.name} ({alert.severity}) on {owner}: {alert.summary}")
    return Annotation("alert", alert.model, alert.started, f"{line} [{alert.id}]")


def ended_annotation(start: Annotation, alert: Alert | None, wall: int) -> Annotation:
    """Extend the annotation of an alert's start to the alert's end, or to now if the alert is no longer remembered."""
    if alert is None:
        return replace(start, end=wall, closing="Ended by this time.")
    return replace(start, end=alert.ended, closing=ending(alert))


def _html_line(line: str) -> str:
    return html.escape(escape_unprintable(line)[:MAX_ANNOTATION_LINE_LENGTH])
