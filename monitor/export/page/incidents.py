"""Prepares the report's alerts for the page's incident cards.

`monitor.alerting.incidents` groups and orders the alerts. This module pairs each incident with the report's entries for
its alerts, which the card shows.
"""

from collections.abc import Mapping
from typing import NamedTuple

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Incident, firing_incidents, past_incidents
from monitor.report.schema import AlertReport


class IncidentCard(NamedTuple):
    incident: Incident
    alerts: list[AlertReport]  # the report's entries for the incident's alerts, with the leading alert first


def incident_cards(
    reports: list[AlertReport], alerts_by_id: Mapping[str, Alert]
) -> tuple[list[IncidentCard], list[IncidentCard]]:
    """Return the cards of the firing incidents, most severe first, and of the past incidents, latest first."""
    alerts = [alerts_by_id[report["id"]] for report in reports]
    reports_by_alert = dict(zip(alerts, reports, strict=True))

    def card(incident: Incident) -> IncidentCard:
        return IncidentCard(incident, [reports_by_alert[alert] for alert in incident.ranked_alerts])

    return list(map(card, firing_incidents(alerts))), list(map(card, past_incidents(alerts)))
