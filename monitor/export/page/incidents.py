"""Prepares the report's alerts for the page's incident cards.

The page is drawn from a report, which may come from a running daemon as JSON. This module turns the report's alerts
back into `Alert`s, so that `monitor.alerting.incidents` can group and order them by the rules that it keeps.
"""

from typing import NamedTuple, cast

from monitor.alerting.alert import NO_MODEL, Alert
from monitor.alerting.incidents import Incident, firing_incidents, past_incidents
from monitor.checks.findings import AlertKey, Suspect
from monitor.config.limits import AlertSeverity
from monitor.export.page.formats import instant
from monitor.report.schema import AlertReport


class IncidentCard(NamedTuple):
    incident: Incident
    alerts: list[AlertReport]  # the report's entries for the incident's alerts, with the leading alert first


def incident_cards(reports: list[AlertReport]) -> tuple[list[IncidentCard], list[IncidentCard]]:
    """Return the cards of the firing incidents, most severe first, and of the past incidents, latest first."""
    alerts = [_alert(report) for report in reports]
    reports_by_alert = dict(zip(alerts, reports, strict=True))

    def card(incident: Incident) -> IncidentCard:
        return IncidentCard(incident, [reports_by_alert[alert] for alert in incident.ranked_alerts])

    return list(map(card, firing_incidents(alerts))), list(map(card, past_incidents(alerts)))


def _alert(report: AlertReport) -> Alert:
    """Rebuild as much of an alert as grouping and ordering need."""
    segment, value = next(iter(report["segment"].items())) if report["segment"] else (None, None)
    return Alert(
        id=report["id"],
        model=report["model"] or NO_MODEL,
        key=AlertKey(report["name"], segment=segment, value=value),
        started=instant(report["started"]),
        ended=instant(report["ended"]) if report["ended"] else None,
        severity=cast(AlertSeverity, report["severity"]),
        summary="",
        suspects=tuple(Suspect(suspect["field"], suspect["value"]) for suspect in report["suspects"]),
    )
