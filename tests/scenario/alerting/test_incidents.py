"""Tests that the page and the notifications agree on an incident's leading alert."""

from monitor.alerting import templates
from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.checks.findings import AlertKey
from monitor.core.times import MINUTE
from monitor.export.page.status import incident_cards
from monitor.report.build import alert_report


def test_a_card_and_a_notification_lead_with_the_same_alert():
    names = ["FeatureDrift", "LabelCoverageDrop", "EstimatedDrop"]
    alerts = [
        Alert(name, "m", AlertKey(name), at * MINUTE, "warning", "", incident="id") for at, name in enumerate(names)
    ]
    reports = [alert_report(alert, silenced=False) for alert in alerts]
    (card,), past = incident_cards(reports, {alert.id: alert for alert in alerts})
    assert ([alert["name"] for alert in card.alerts], past) == (names[::-1], [])
    assert templates.title(Notification("team", "id", alerts)) == "[WARNING] m: EstimatedDrop and 2 more alerts"
