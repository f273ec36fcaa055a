"""Delivers alerts to a Prometheus Alertmanager through its API.

Unlike a webhook, an Alertmanager is not sent each notification once. It holds the set of firing alerts, each with an
expiry time, and forgets them all when it restarts. So every firing alert is posted again every few seconds, together
with the alerts that have just ended. All times here are on the wall clock.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import requests
import yaml

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification, by_importance
from monitor.alerting.notifier import BaseNotifier
from monitor.alerting.receivers.http import TIMEOUT_SECONDS, Refused, post_json, redact_errors
from monitor.alerting.receivers.payloads import alertmanager_ended, alertmanager_firing
from monitor.config.receivers import Receiver
from monitor.core.times import HOUR, MINUTE, SECOND, WallClock, parse_duration

RESEND_INTERVAL = 10 * SECOND
LEASE = HOUR
"""How long Alertmanager keeps an alert firing with no new post. A shorter outage of the daemon resolves no alert."""
DEFAULT_GROUP_TIMES = {"group_wait": 30 * SECOND, "group_interval": 5 * MINUTE}
"""Alertmanager bundles alerts into *alert groups*. These are its default waits before it sends a new alert group, and
between updates of one."""
FLUSH_MARGIN = 3 * SECOND
"""Extra time for Alertmanager to send an alert group once it is due."""


class AlertmanagerNotifier(BaseNotifier[Receiver, Notification]):
    """Posts all the firing alerts and the newly ended ones in one request.

    Alertmanager notifies nobody of an alert that ends before its alert group is next sent. That would lose an alert
    that arrives late, such as one that began and ended while Alertmanager was down. So a late alert is *held*: it is
    posted as firing for `time_to_notify`, even if it has ended. Its entries stay in the outbox until its end is posted.
    """

    body_type = Notification

    def __init__(self, name: str, receiver: Receiver, on_delivered: Callable[[int], object], clock: WallClock) -> None:
        super().__init__(name, receiver, on_delivered, clock)
        self._held_until: dict[str, int] = {}  # by alert id
        self._newest_posted_id = 0
        self._next_post = 0
        self._refused_alerts: set[str] = set()

    def _has_work(self) -> bool:
        resend_is_due = self._clock.now() >= self._next_post and bool(self._firing or self._queue)
        return resend_is_due or self._newest_id > self._newest_posted_id

    def _deliver(self, queue: dict[int, Notification], firing: Sequence[Alert]) -> None:
        queued = [alert for notification in queue.values() for alert in notification.alerts]
        started_ids = {alert.id for alert in queued if alert.is_firing}
        ended = {alert.id: alert for alert in queued if not alert.is_firing}
        # After a failed attempt every queued start is late. Otherwise a start is late if its end is queued too.
        late_ids = (started_ids if self._backoff else started_ids & ended.keys()) - self._held_until.keys()
        wall = self._clock.now()
        held = {
            alert.id: alert
            for alert in ended.values()
            if alert.id in late_ids or self._held_until.get(alert.id, 0) > wall
        }
        # After a jump of the system clock, Alertmanager's clock may agree with the old time or with the new.
        lease = LEASE + max(self._clock.offset, 0)
        ranked = by_importance([*firing, *held.values()])
        payloads = [alertmanager_firing(alert, wall, lease, self.links) for alert in ranked]
        payloads += [alertmanager_ended(alert, wall, self.links) for alert in ended.values() if alert.id not in held]
        self._post(payloads)

        if late_ids:
            self._held_until |= dict.fromkeys(late_ids, self._clock.now() + time_to_notify(self.receiver))
        current_ids = started_ids | ended.keys() | {alert.id for alert in firing}
        self._held_until = {alert_id: end for alert_id, end in self._held_until.items() if alert_id in current_ids}
        self._next_post = min([wall + RESEND_INTERVAL, *(self._held_until[alert_id] for alert_id in held)])
        self._newest_posted_id = max([self._newest_posted_id, *queue])
        for entry_id, notification in queue.items():
            if not any(alert.id in held for alert in notification.alerts):
                self._mark_delivered(entry_id)

    def _post(self, payloads: list[dict[str, Any]]) -> None:
        """Post the alerts. A firing alert that is refused is offered again in each post, but is counted only once."""
        refusals = dict(self._post_bisecting(payloads))
        for description in refusals.keys() - self._refused_alerts:
            self._count_refusal(refusals[description], description)
        self._refused_alerts = set(refusals)

    def _post_bisecting(self, payloads: list[dict[str, Any]]) -> Iterator[tuple[str, Refused]]:
        """Post the alerts. If the batch is refused, split it in halves and post each half in the same way.

        Yield the description of each alert that is refused even by itself, with the refusal.
        """
        try:
            post_alerts(self.receiver, payloads)
        except Refused as cause:
            if len(payloads) > 1:
                middle = len(payloads) // 2
                yield from self._post_bisecting(payloads[:middle])
                yield from self._post_bisecting(payloads[middle:])
            elif payloads:
                labels = payloads[0]["labels"]
                yield f"{labels['alertname']} {labels['id']}", cause


def post_alerts(alertmanager: Receiver, payloads: list[dict[str, Any]]) -> None:
    """Make one attempt to post alerts. Raises Undelivered."""
    with redact_errors():
        post_json(_api_url(alertmanager, "alerts"), payloads)


def time_to_notify(alertmanager: Receiver) -> int:
    """Return how long an alert must fire at this Alertmanager to be sure of a notification.

    That is the longest `group_wait` or `group_interval` of any of its routes, plus a margin. If its configuration
    cannot be read, the default `group_wait` is assumed, which gives 33 seconds.
    """
    try:
        status = requests.get(_api_url(alertmanager, "status"), timeout=TIMEOUT_SECONDS, allow_redirects=False).json()
        root_route = yaml.safe_load(status["config"]["original"])["route"]
        return _max_group_time(root_route, DEFAULT_GROUP_TIMES) + FLUSH_MARGIN
    except (requests.RequestException, yaml.YAMLError, LookupError, TypeError, ValueError):
        return DEFAULT_GROUP_TIMES["group_wait"] + FLUSH_MARGIN


def _max_group_time(route: dict[str, Any], inherited: dict[str, int]) -> int:
    times = {name: parse_duration(route[name]) if name in route else default for name, default in inherited.items()}
    return max(*times.values(), *(_max_group_time(child, times) for child in route.get("routes", ())))


def _api_url(alertmanager: Receiver, endpoint: str) -> str:
    """Return an endpoint's URL. The configured URL may be Alertmanager's root, or its `/api/v2/alerts`."""
    parts = urlsplit(alertmanager.url)
    root = parts.path.rstrip("/").removesuffix("/api/v2/alerts")
    return parts._replace(path=f"{root}/api/v2/{endpoint}").geturl()
