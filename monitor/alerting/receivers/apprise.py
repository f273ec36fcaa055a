"""Sends a notification through Apprise, the library that reaches Slack, e-mail, PagerDuty and many other services.

At a paging service, a *page* is the open alarm that calls whoever is on duty. The end of an incident must close the
page that its start opened. By default, Apprise identifies a page by its title, by a random id, or by one key for all
pages. This module sets the service's deduplication key to the incident's id, which is the same in every notification
about the incident and after a restart. A service wakes nobody for a repeated key, so an update that must be heard opens
a further page, with a number after the id. The incident's end closes them all.
"""

import re
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, cast
from urllib.parse import quote

import requests

from monitor.alerting import templates
from monitor.alerting.incidents import Notification
from monitor.alerting.links import Links
from monitor.alerting.receivers.http import (
    TIMEOUT_SECONDS,
    Refused,
    Undelivered,
    Unreachable,
    error_for_status,
    require_success,
)
from monitor.config.receivers import Receiver, apprise_service

DEDUPLICATION_ATTRIBUTES = {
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
"""For each Apprise plugin that can close a page, the attribute that holds its deduplication key."""
_OPSGENIE_URL_TABLES = {"NotifyJira": "JIRA_API_LOOKUP", "NotifyOpsgenie": "OPSGENIE_API_LOOKUP"}
"""For each plugin that uses Opsgenie's Alert API, the name of its module's table of URLs by region."""
_LOGGED_STATUS = re.compile(r"\berror=([1-5]\d\d)\b")


def send_through_apprise(receiver: Receiver, notification: Notification, links: Links) -> None:
    """Make one attempt to send a notification. Raises Undelivered; call this inside `redact_errors`."""
    service: Any = apprise_service(receiver.url)
    has_keys = type(service).__name__ in DEDUPLICATION_ATTRIBUTES
    pages_every_time = _pages_on_every_message(service)
    is_asked_for = bool({"alert", "severity"} & receiver.labels.keys())
    if notification.alerts[0].key.name == "MetricDecay" and (has_keys or pages_every_time) and not is_asked_for:
        return  # A notice to retrain wakes nobody.
    if pages_every_time and (not notification.is_firing or notification.reason == "cause"):
        return
    if has_keys and not notification.is_firing:
        for page in range(1, notification.pages):
            _send(apprise_service(receiver.url), notification, page, links)
    _send(service, notification, notification.pages, links)


def _send(service: Any, notification: Notification, page: int, links: Links) -> None:
    # Apprise takes half a second to load, and most commands do not need it.
    from apprise import Apprise, NotifyFormat, NotifyType, OverflowMode

    _bind_to_incident(service, notification, page)
    if type(service).__name__ == "NotifyPagerDuty":
        service.click = service.click or links.incident(notification.alerts[0])
    text = templates.text(notification, links)
    if notification.is_firing:
        types = {"critical": NotifyType.FAILURE, "warning": NotifyType.WARNING, "info": NotifyType.INFO}
        notify_type = types[notification.ranked_alerts[0].severity]
    elif type(service).__name__ in _OPSGENIE_URL_TABLES:
        _close_opsgenie_alert(service, text)
        return
    else:
        notify_type = NotifyType.SUCCESS
    if service.overflow_mode == OverflowMode.UPSTREAM:
        # The service would refuse a message that is too long.
        service.overflow_mode = OverflowMode.TRUNCATE
    title, body_format = templates.title(notification), NotifyFormat.TEXT
    if service.resolve_format(body_format) == NotifyFormat.MARKDOWN:
        lead, body_format = notification.ranked_alerts[0], NotifyFormat.MARKDOWN
        text = _markdown(text, links.incident(lead), links.runbook(lead))
        title = title if service.title_maxlen > 0 else _markdown(title)  # Such a service puts the title in the body.
    result = Apprise(service).notify(text, title, notify_type, body_format=body_format)
    with result:
        if not result:
            raise _classify_failure(entry.message for entry in result.logs())


def _markdown(text: str, *urls: str) -> str:
    """Escape a text as Apprise would for a service such as Teams, but keep these URLs as links."""
    from apprise.conversion import text_to_markdown

    escape = cast(Callable[[str], str], text_to_markdown)
    text = escape(text)
    for url in urls:
        text = text.replace(escape(url), f"[{escape(url)}]({url})")
    return text


def _bind_to_incident(service: Any, notification: Notification, page: int) -> None:
    """Set a plugin's deduplication key and action. A key given in the receiver's URL becomes the key's prefix."""
    plugin = type(service).__name__
    if attribute := DEDUPLICATION_ATTRIBUTES.get(plugin):
        prefix = getattr(service, attribute)
        key = notification.incident if page == 1 else f"{notification.incident}-{page}"
        setattr(service, attribute, f"{prefix}-{key}" if prefix else key)
        if not notification.is_firing:
            # With "map", the plugin chooses its action by the message's type, and closes the page on a success.
            service.action = "map"
    if plugin in _OPSGENIE_URL_TABLES:
        # By default Apprise sends nothing for an `info` alert. It also makes one request for each responder, and the
        # service treats all but the first as duplicates.
        service.action, service.batch_size = "new", service.default_batch_size


def _pages_on_every_message(service: Any) -> bool:
    """Return whether every message through this plugin opens a page, so that sending an end would page again."""
    plugin = type(service).__name__
    return plugin == "NotifySpike" or (plugin == "NotifyBetterStack" and service.mode == "incident")


def _close_opsgenie_alert(service: Any, note: str) -> None:
    """Close a page at Opsgenie or Jira by its alias, without Apprise.

    Apprise would close the page by the id of the request that opened it. That fails, because Apprise forgets the
    request's id, and because the page has a different id anyway.
    """
    plugin = type(service)
    alerts_url = getattr(import_module(plugin.__module__), _OPSGENIE_URL_TABLES[plugin.__name__])[service.region_name]
    response = requests.post(
        f"{alerts_url}/{quote(service.alias, safe='')}/close?identifierType=alias",
        json={"source": "model-monitor", "note": note},
        headers={"Authorization": f"GenieKey {service.apikey}"},
        verify=service.verify_certificate,
        timeout=TIMEOUT_SECONDS,
        allow_redirects=False,
    )
    require_success(response)


def _classify_failure(messages: Iterable[str]) -> Undelivered:
    """Return the error for a failed result, from its log messages. The error's class says whether to try again.

    Apprise 2.4 has no other record of the cause. Its plugins catch every exception and return False, and its result
    says only "failure". Without the HTTP status, a notification that a service will never take would be retried for
    ever. Should Apprise reword its messages, the failure is retried and no notification is lost.

    The messages quote parts of the URL, so only the status is passed on.
    """
    text = " ".join(messages)
    if "connection error" in text.lower():
        return Unreachable("the connection failed or timed out")
    if errors := [error_for_status(int(status)) for status in _LOGGED_STATUS.findall(text)]:
        # One URL may have several targets. While any of them may still take the message, it is tried again.
        return next((error for error in errors if not isinstance(error, Refused)), errors[0])
    return Undelivered("Apprise could not send it (`apprise -vv -b test URL` shows why)")
