"""One attempt to reach one receiver."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import requests
import yaml

from monitor.checks.incidents import Notice
from monitor.config.receivers import Receiver, apprise_service
from monitor.notify import wording
from monitor.notify.bodies import webhook_body
from monitor.times import MINUTE, SECOND, parse_duration

TIMEOUT_SECONDS = 10
DEFAULT_GROUP_TIMES = {"group_wait": 30 * SECOND, "group_interval": 5 * MINUTE}
"""Alertmanager's own."""
FLUSH_MARGIN = 3 * SECOND


class Undelivered(Exception):
    """The message gives the cause and never the URL, which may hold a secret."""


def send(receiver: Receiver, notice: Notice) -> None:
    """To a webhook, or through Apprise."""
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
    except requests.Timeout:
        raise Undelivered(f"it did not answer within {TIMEOUT_SECONDS}s") from None
    except requests.ConnectionError as error:
        raise Undelivered(f"the connection failed ({type(error).__name__})") from None
    except Exception as error:
        raise Undelivered(type(error).__name__) from None


def _post(url: str, body: object) -> None:
    # A redirect would turn the POST into a GET, and the 200 of that would pass for a delivery.
    reply = requests.post(url, json=body, timeout=TIMEOUT_SECONDS, allow_redirects=False)
    if reply.status_code >= 300:
        raise Undelivered(f"it answered {reply.status_code}")


def _through_apprise(url: str, notice: Notice) -> None:
    from apprise import Apprise, NotifyFormat, NotifyType, OverflowMode

    service: Any = apprise_service(url)
    if service.overflow_mode == OverflowMode.UPSTREAM:
        # A service that refuses a long message would refuse it for ever, and hold up all that follow.
        service.overflow_mode = OverflowMode.TRUNCATE
    if url.lower().startswith("pagerduty://"):
        # By default, the news that an incident is over would open another.
        service.action, service.dedup = "map", service.dedup or notice.incident
    kinds = {"critical": NotifyType.FAILURE, "warning": NotifyType.WARNING, "info": NotifyType.INFO}
    kind = kinds[wording.by_importance(notice.alerts)[0].severity] if notice.is_firing else NotifyType.SUCCESS
    result = Apprise(service).notify(wording.text(notice), wording.title(notice), kind, body_format=NotifyFormat.TEXT)
    if not result:
        raise Undelivered(_cause(" ".join(entry.message for entry in result.logs())))


def _cause(logged: str) -> str:
    """Apprise's own words quote parts of the URL, so only their gist is passed on."""
    if status := re.search(r"\berror=([1-5]\d\d)\b", logged):
        return f"it answered {status[1]}"
    if "connection error" in logged.lower():
        return "the connection failed or timed out"
    return "Apprise could not send it (`apprise -vv -b test URL` shows why)"
