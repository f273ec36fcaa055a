"""One attempt to reach one receiver."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import requests
import yaml
from urllib3.exceptions import ProtocolError

from monitor.checks.incidents import Notice
from monitor.config.receivers import Receiver, apprise_service
from monitor.notify import pagers, wording
from monitor.notify.bodies import webhook_body
from monitor.notify.failures import Refused, Undelivered, Unreachable, failure_of
from monitor.times import MINUTE, SECOND, parse_duration

TIMEOUT_SECONDS = 10
DEFAULT_GROUP_TIMES = {"group_wait": 30 * SECOND, "group_interval": 5 * MINUTE}
"""Alertmanager's own."""
FLUSH_MARGIN = 3 * SECOND


def send(receiver: Receiver, notice: Notice) -> None:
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


def _through_apprise(url: str, notice: Notice) -> None:
    from apprise import Apprise, NotifyFormat, NotifyType, OverflowMode

    service: Any = apprise_service(url)
    pagers.bind_to_incident(service, notice)
    if not notice.is_firing and pagers.only_opens_incidents(service):
        return
    if not notice.is_firing and (closing := pagers.close_request(service, wording.text(notice))):
        _require_success(requests.post(**closing, timeout=TIMEOUT_SECONDS, allow_redirects=False))
        return
    if service.overflow_mode == OverflowMode.UPSTREAM:
        # The service would refuse a message that is too long.
        service.overflow_mode = OverflowMode.TRUNCATE
    kinds = {"critical": NotifyType.FAILURE, "warning": NotifyType.WARNING, "info": NotifyType.INFO}
    kind = kinds[wording.by_importance(notice.alerts)[0].severity] if notice.is_firing else NotifyType.SUCCESS
    result = Apprise(service).notify(wording.text(notice), wording.title(notice), kind, body_format=NotifyFormat.TEXT)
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
