"""Alerts in Alertmanager's two formats: what it posts to a webhook, and what its API takes."""

from typing import Any

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.alerting.templates import by_importance, summary
from monitor.core.times import SECOND, iso

MAX_IN_A_WEBHOOK = 50
CLOCK_SKEW = 5 * SECOND
"""Alertmanager ignores an early end that is still ahead by its own clock."""

_NEVER = "0001-01-01T00:00:00Z"


def webhook_body(notice: Notification) -> dict[str, Any]:
    """Version 4 of the body that Alertmanager posts, so that its receivers work unchanged."""
    alerts = [_in_webhook(alert) for alert in by_importance(notice.alerts)]
    return {
        "version": "4",
        "groupKey": notice.incident,
        "truncatedAlerts": len(alerts[MAX_IN_A_WEBHOOK:]),
        "status": "firing" if notice.is_firing else "resolved",
        "receiver": notice.receiver,
        "groupLabels": {"model": model} if (model := notice.alerts[0].model) else {},
        "commonLabels": _common([alert["labels"] for alert in alerts]),
        "commonAnnotations": _common([alert["annotations"] for alert in alerts]),
        "externalURL": "",
        "alerts": alerts[:MAX_IN_A_WEBHOOK],
    }


def api_firing(alert: Alert, wall: int, lease: int) -> dict[str, Any]:
    """It starts now: an older start makes Alertmanager skip `group_wait`, and send an incident in two parts.

    Alertmanager keeps the earliest start that it was given.
    """
    late = "" if alert.ended is None else f" It has already ended, at {iso(alert.ended)}."
    annotations = _annotations(alert) | {"summary": alert.summary + late, "started": iso(alert.started)}
    return {"labels": _labels(alert), "annotations": annotations, "startsAt": iso(wall), "endsAt": iso(wall + lease)}


def api_ended(alert: Alert, wall: int) -> dict[str, Any]:
    end = min(alert.ended or wall, wall - CLOCK_SKEW)
    times = {"startsAt": iso(min(alert.started, end)), "endsAt": iso(end)}
    return {"labels": _labels(alert), "annotations": _annotations(alert) | {"started": iso(alert.started)}, **times}


def _in_webhook(alert: Alert) -> dict[str, Any]:
    return {
        "status": "firing" if alert.ended is None else "resolved",
        "labels": _labels(alert),
        "annotations": _annotations(alert),
        "startsAt": iso(alert.started),
        "endsAt": _NEVER if alert.ended is None else iso(alert.ended),
        "generatorURL": "",
        "fingerprint": alert.id,
    }


def _labels(alert: Alert) -> dict[str, str]:
    return {"alertname": alert.key.name, **alert.labels}


def _annotations(alert: Alert) -> dict[str, str]:
    suspects = ", ".join(f"{suspect.field}={suspect.value}" for suspect in alert.suspects)
    return {"summary": summary(alert)} | ({"suspects": suspects} if suspects else {})


def _common(mappings: list[dict[str, str]]) -> dict[str, str]:
    return {key: text for key, text in mappings[0].items() if all(other.get(key) == text for other in mappings)}
