"""Finds the incident that an address names, and works out what its card offers: evidence, filters and actions."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Incident, best_located, incidents_of
from monitor.alerting.routing import Silence
from monitor.checks.findings import INPUT_ALERTS, OUTCOME_ALERTS
from monitor.checks.suspects import VERSION
from monitor.export.page.address import Address, is_filterable
from monitor.export.page.contents import PageContents
from monitor.export.page.status import IncidentCard, model_statuses
from monitor.report.schema import AlertReport, DriftReport
from monitor.rows.fields import built_in_names, fields_of


def named_incident(contents: PageContents) -> Incident | None:
    """Returns the incident of the address, which may give the id of any of its alerts."""
    wanted = contents.address.incident
    if alert := contents.alerts.get(wanted or ""):
        wanted = alert.incident
    return next(iter(incidents_of(alert for alert in contents.alerts.values() if alert.incident == wanted)), None)


def leading_alert(incident: Incident) -> Alert:
    """Returns the alert whose version, metric and period the drill-down starts with."""
    return best_located(incident.alerts) or incident.ranked_alerts[0]


def with_address_completed(contents: PageContents) -> PageContents:
    """Adds the incident's model to the address and, if the model has several versions, the one that alerts.

    Filters with no incident and no model are of the model that is worst off.
    """
    if (given := contents.address).drills_down and not (given.incident or given.model):
        return replace(contents, address=replace(given, model=model_statuses(contents)[0].name))
    if not (incident := named_incident(contents)):
        return contents
    address = replace(contents.address, incident=incident.id)
    if model := contents.report["models"].get(incident.model):
        version = leading_alert(incident).key.version if len(model["versions"]) > 1 else None
        address = replace(
            address, model=incident.model, version=version if address.version is None else address.version
        )
    return replace(contents, address=address)


def evidence_of(card: IncidentCard) -> AlertReport | None:
    """Returns the alert whose slices and examples stand for the incident, as far as the reader may see them."""
    best = best_located(card.incident.alerts)
    shown = (alert for alert in card.alerts if alert["slices"] or alert["examples"])
    return next((alert for alert in shown if best and alert["id"] == best.id), None)


def can_accept(incident: Incident) -> bool:
    """Whether a reset of the baseline would end any of the incident's alerts."""
    return any(alert.is_firing and alert.key.name in INPUT_ALERTS + OUTCOME_ALERTS for alert in incident.alerts)


def silenced_until(incident: Incident, silences: Iterable[Silence]) -> int | None:
    """Returns until when every firing alert of the incident is silenced, or None if one is not."""
    firing = [alert for alert in incident.alerts if alert.is_firing]
    ends = [max((silence.ends for silence in silences if silence.covers(alert)), default=0) for alert in firing]
    return min(ends, default=0) or None


def incident_title(cards: Iterable[IncidentCard], identity: str) -> str:
    """Names an incident as in "MetricDrop on fraud"."""
    for card in cards:
        if card.incident.id == identity:
            return f"{card.alerts[0]['name']} on {card.incident.model or 'the monitor'}"
    return f"incident {identity}"


def keeps_rows(contents: PageContents, model: str) -> bool:
    return model in contents.settings and bool(contents.settings[model].rows.per_day)


def filter_link(contents: PageContents, incident: Incident, values: Mapping[str, str]) -> str | None:
    """Returns the link to an incident's rows with these values, or None if no filter can select them."""
    if not keeps_rows(contents, incident.model) or not all(map(is_filterable, values.values())):
        return None
    address, settings = contents.address.into_incident(incident.id), contents.settings[incident.model]
    if [*values] == [VERSION] and VERSION not in (*settings.features, *settings.segments):
        return address.link(version=values[VERSION])
    return address.narrowed(values).link() if values.keys() <= fields_of(settings).keys() else None


def drift_field(contents: PageContents, model: str, name: str, drift: DriftReport, is_feature: bool) -> str | None:
    """Returns the field of the rows whose values a distribution's bins are, if the rows have one."""
    settings = contents.settings[model]
    if not keeps_rows(contents, model):
        return None
    if is_feature:
        return name if name in settings.scalar_features else None
    field = name.strip("()")
    if field == "prediction" and settings.ml_task.has_positive_class:
        field = field if any(each["name"] in settings.classes for each in drift["bins"]) else "score"
    return built_in_names(settings).get(field)


def example_link(contents: PageContents, incident: Incident, example: str) -> str:
    field = built_in_names(contents.settings[incident.model])["id"]
    return Address(incident.id, where=(f"{field}={example}",)).link()
