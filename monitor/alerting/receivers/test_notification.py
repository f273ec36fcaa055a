"""Sends a test notification for the command `notify test`, by the same code as a real one but with no outbox."""

import secrets
from typing import cast, get_args

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.alerting.links import Links
from monitor.alerting.notifier import send
from monitor.alerting.receivers.alertmanager import post_alerts, time_to_notify
from monitor.alerting.receivers.http import Undelivered
from monitor.alerting.receivers.payloads import alertmanager_firing
from monitor.checks.findings import AlertKey
from monitor.config.limits import AlertSeverity
from monitor.config.match import LABELS, WILDCARD, fits
from monitor.config.receivers import Receiver
from monitor.core.times import now

SUMMARY = "This is a test of model-monitor's notifications. Nothing is wrong."
_KEY_LABELS = ("version", "metric", "feature", "segment", "value", "experiment")


def send_test_notification(name: str, receiver: Receiver, links: Links) -> str | None:
    """Make one attempt, and return why it failed, or None if the notification was delivered.

    The test alert has the labels of the receiver's `match`, except for its name. An Alertmanager therefore routes it
    like a real alert. It fires there just long enough for Alertmanager to notify its own receivers.
    """
    labels = {label: _example(label, patterns[0]) for label, patterns in receiver.match.items()}
    tags = {label: text for label, text in labels.items() if label not in LABELS}
    key = AlertKey("TestNotification", **{label: labels.get(label) for label in _KEY_LABELS})
    severity = cast(AlertSeverity, labels.get("severity", "warning"))
    alert = Alert(
        secrets.token_hex(8),
        labels.get("model", "test"),
        key,
        now(),
        severity,
        SUMMARY,
        tags=tags,
        file=labels.get("file"),
    )
    try:
        if receiver.kind == "alertmanager":
            lease = time_to_notify(receiver)
            post_alerts(receiver, [alertmanager_firing(alert, now(), lease, links)])
        else:
            send(receiver, Notification(name, alert.id, [alert]), links)
    except Undelivered as cause:
        return str(cause)
    return None


def _example(label: str, pattern: str) -> str:
    """Return a value of the label that fits the pattern."""
    if label == "severity":
        return next(str(severity) for severity in get_args(AlertSeverity) if fits(pattern, severity))
    return pattern.replace(WILDCARD, "test")
