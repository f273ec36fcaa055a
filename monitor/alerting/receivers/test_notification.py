"""A test notification, sent the way that a real one is."""

import secrets
from typing import cast

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.alerting.receivers.payloads import api_firing
from monitor.alerting.receivers.send import Undelivered, post_alerts, send, time_to_notify
from monitor.checks.findings import AlertKey
from monitor.config.limits import AlertSeverity
from monitor.config.receivers import Receiver
from monitor.core.times import now

SUMMARY = "This is a test of model-monitor's notifications. Nothing is wrong."


def why_undelivered(name: str, receiver: Receiver) -> str | None:
    """Sends one. But for its name it fits the receiver's `match`, so that it is routed onwards like a real one."""
    labels = receiver.labels
    about = {key: labels.get(key) for key in ("version", "metric", "feature", "segment", "value", "experiment")}
    key = AlertKey("TestNotification", **about)
    severity = cast(AlertSeverity, labels.get("severity", "warning"))
    alert = Alert(secrets.token_hex(8), labels.get("model", "test"), key, now(), severity, SUMMARY)
    try:
        if receiver.kind == "alertmanager":
            lease = time_to_notify(receiver)
            post_alerts(receiver, [api_firing(alert, now(), lease)])
        else:
            send(receiver, Notification(name, alert.id, [alert]))
    except Undelivered as cause:
        return str(cause)
    return None
