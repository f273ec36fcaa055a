"""Making the end of an incident close, at a paging service, the incident that its start opened.

Apprise identifies an incident by its title, by a random id or by one key for all. The key used here comes from the
incident's id, so it is the same after a restart.
"""

from importlib import import_module
from typing import Any
from urllib.parse import quote

from monitor.checks.incidents import Notice

KEY_ATTRIBUTES = {
    "NotifyFireHydrant": "dedup",
    "NotifyGoAlert": "dedup",
    "NotifyILert": "dedup",
    "NotifyIncidentIO": "dedup",
    "NotifyJira": "alias",
    "NotifyOpsgenie": "alias",
    "NotifyOpsiMate": "dedup",
    "NotifyPagerDuty": "dedup",
    "NotifyPagerTree": "thirdparty",
    "NotifySIGNL4": "external_id",
    "NotifySplunk": "entity_id",
    "NotifySquadcast": "dedup",
}
"""For each of Apprise's plugins that can close an incident, the attribute that holds the deduplication key."""
_ALERT_APIS = {"NotifyJira": "JIRA_API_LOOKUP", "NotifyOpsgenie": "OPSGENIE_API_LOOKUP"}
"""The plugins for Opsgenie's Alert API, with the name of each one's table of URLs by region."""


def bind_to_incident(service: Any, notice: Notice) -> None:
    """Sets the key and the action of an Apprise plugin. A key in the receiver's URL becomes the key's prefix."""
    plugin = type(service).__name__
    if attribute := KEY_ATTRIBUTES.get(plugin):
        prefix = getattr(service, attribute)
        setattr(service, attribute, f"{prefix}-{notice.incident}" if prefix else notice.incident)
        if not notice.is_firing:
            service.action = "map"
    if plugin in _ALERT_APIS:
        # Apprise would send nothing for an `info` alert. It would also make one request for each responder, and the
        # service would take all but the first for duplicates.
        service.action, service.batch_size = "new", service.default_batch_size


def only_opens_incidents(service: Any) -> bool:
    """Whether every message through this plugin opens an incident, so that an end would page someone again."""
    plugin = type(service).__name__
    return plugin == "NotifySpike" or (plugin == "NotifyBetterStack" and service.mode == "incident")


def close_request(service: Any, note: str) -> dict[str, Any] | None:
    """The arguments of the POST that closes a bound incident at Opsgenie or Jira, or None for another service.

    Apprise closes these by the id of the request that opened them, which it forgets and which is not the alert's id.
    """
    if not (table := _ALERT_APIS.get(type(service).__name__)):
        return None
    alerts = getattr(import_module(type(service).__module__), table)[service.region_name]
    return {
        "url": f"{alerts}/{quote(service.alias, safe='')}/close?identifierType=alias",
        "json": {"source": "model-monitor", "note": note},
        "headers": {"Authorization": f"GenieKey {service.apikey}"},
        "verify": service.verify_certificate,
    }
