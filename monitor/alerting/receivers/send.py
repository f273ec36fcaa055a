"""One attempt to reach one receiver.

Why a notification was not delivered, which decides whether and when it is tried again.

Making the end of an incident close, at a paging service, the incident that its start opened.

Apprise identifies an incident by its title, by a random id or by one key for all. The key used here comes from the
incident's id, so it is the same after a restart.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from urllib.parse import quote, urlsplit

import requests
import yaml
from urllib3.exceptions import ProtocolError

from monitor.alerting import templates
from monitor.alerting.incidents import Notification
from monitor.alerting.receivers.payloads import webhook_body
from monitor.config.receivers import Receiver, apprise_service
from monitor.core.times import MINUTE, SECOND, parse_duration

_RECEIVER_IS_DOWN = (429, 502, 503)
_CAN_BE_REPAIRED = (401, 403, 404, 405, 407, 408, 421, 423, 424, 425)
"""Client errors that end without a change of the notification, such as when a token or a route is put right."""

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

TIMEOUT_SECONDS = 10
DEFAULT_GROUP_TIMES = {"group_wait": 30 * SECOND, "group_interval": 5 * MINUTE}
"""Alertmanager's own."""
FLUSH_MARGIN = 3 * SECOND


class Undelivered(Exception):
    """A later attempt may succeed. The message gives the cause and never the URL, which may hold a secret."""


class Unreachable(Undelivered):
    """The receiver takes no notifications at the moment, so there is no use in trying another."""


class Refused(Undelivered):
    """The receiver will never take this notification."""


def failure_of(status: int, cause: str | None = None) -> Undelivered:
    """The error for an HTTP status that is not a success."""
    cause = cause or f"it answered {status}"
    if status in _RECEIVER_IS_DOWN:
        return Unreachable(cause)
    return Refused(cause) if 400 <= status < 500 and status not in _CAN_BE_REPAIRED else Undelivered(cause)


def bind_to_incident(service: Any, notice: Notification) -> None:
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


def send(receiver: Receiver, notice: Notification) -> None:
    """Sends to a webhook, or through Apprise. Raises Undelivered."""
    with _discreetly():
        if receiver.kind == "apprise":
            _through_apprise(receiver.url, notice)
        else:
            _post(receiver.url, webhook_body(notice))


def post_alerts(alertmanager: Receiver, alerts: list[dict[str, Any]]) -> None:
    with _discreetly():
        _post(_route(alertmanager, "alerts"), alerts)


def time_to_notify(alertmanager: Receiver) -> int:
    """How long an alert must fire there to be sure of a notification: a group is sent only so often."""
    try:
        status = requests.get(_route(alertmanager, "status"), timeout=TIMEOUT_SECONDS, allow_redirects=False).json()
        return _longest_wait(yaml.safe_load(status["config"]["original"])["route"], DEFAULT_GROUP_TIMES) + FLUSH_MARGIN
    except (requests.RequestException, yaml.YAMLError, LookupError, TypeError, ValueError):
        return DEFAULT_GROUP_TIMES["group_wait"] + FLUSH_MARGIN


def _longest_wait(route: dict[str, Any], inherited: dict[str, int]) -> int:
    own = {key: parse_duration(route[key]) if key in route else length for key, length in inherited.items()}
    return max(*own.values(), *(_longest_wait(child, own) for child in route.get("routes", ())))


def _route(alertmanager: Receiver, name: str) -> str:
    parts = urlsplit(alertmanager.url)
    return parts._replace(path=f"{parts.path.rstrip('/').removesuffix('/api/v2/alerts')}/api/v2/{name}").geturl()


@contextmanager
def _discreetly() -> Iterator[None]:
    """The text of a library's error may quote the URL."""
    try:
        yield
    except Undelivered:
        raise
    except requests.Timeout as error:
        kind = Unreachable if isinstance(error, requests.ConnectTimeout) else Undelivered
        raise kind(f"it did not answer within {TIMEOUT_SECONDS}s") from None
    except requests.ConnectionError as error:
        # A receiver that hangs up after reading the request may have crashed on this one notification.
        kind = Undelivered if isinstance(error.__context__, ProtocolError) else Unreachable
        raise kind(f"the connection failed ({type(error).__name__})") from None
    except Exception as error:
        raise Undelivered(type(error).__name__) from None


def _post(url: str, body: object) -> None:
    """Leaves the body of the response unread, since it may never end."""
    # A redirect would turn the POST into a GET, and the 200 of that would pass for a delivery.
    with requests.post(url, json=body, timeout=TIMEOUT_SECONDS, allow_redirects=False, stream=True) as reply:
        _require_success(reply)


def _require_success(reply: requests.Response) -> None:
    if reply.status_code >= 300:
        raise failure_of(reply.status_code)


def _through_apprise(url: str, notice: Notification) -> None:
    from apprise import Apprise, NotifyFormat, NotifyType, OverflowMode

    service: Any = apprise_service(url)
    bind_to_incident(service, notice)
    if not notice.is_firing and only_opens_incidents(service):
        return
    if not notice.is_firing and (closing := close_request(service, templates.text(notice))):
        _require_success(requests.post(**closing, timeout=TIMEOUT_SECONDS, allow_redirects=False))
        return
    if service.overflow_mode == OverflowMode.UPSTREAM:
        # The service would refuse a message that is too long.
        service.overflow_mode = OverflowMode.TRUNCATE
    kinds = {"critical": NotifyType.FAILURE, "warning": NotifyType.WARNING, "info": NotifyType.INFO}
    kind = kinds[templates.by_importance(notice.alerts)[0].severity] if notice.is_firing else NotifyType.SUCCESS
    result = Apprise(service).notify(
        templates.text(notice), templates.title(notice), kind, body_format=NotifyFormat.TEXT
    )
    if not result:
        raise _apprise_failure(" ".join(entry.message for entry in result.logs()))


def _apprise_failure(logged: str) -> Undelivered:
    """Only Apprise's log has the HTTP status. The log quotes parts of the URL, so its text is not passed on."""
    if "connection error" in logged.lower():
        return Unreachable("the connection failed or timed out")
    if failures := [failure_of(int(status)) for status in re.findall(r"\berror=([1-5]\d\d)\b", logged)]:
        # One URL may have several targets. While any of them may still take the message, it is tried again.
        return next((failure for failure in failures if not isinstance(failure, Refused)), failures[0])
    return Undelivered("Apprise could not send it (`apprise -vv -b test URL` shows why)")
