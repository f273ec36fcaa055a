"""Delivers one receiver's outbox entries on a background thread, and retries those that fail.

This is the last stage of alerting. After each commit the daemon's writer passes the new outbox entries to `accept`, and
a timer calls `flush`. An entry leaves the outbox only once it is delivered or refused. A crash may therefore deliver an
entry twice, but loses none.

The notifier for webhooks and Apprise is here. Those for Alertmanager and Grafana are in `receivers`.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.alerting.links import DEFAULT_LINKS, Links
from monitor.alerting.receivers.apprise import send_through_apprise
from monitor.alerting.receivers.http import Refused, Undelivered, Unreachable, post_json, redact_errors
from monitor.alerting.receivers.payloads import webhook_body
from monitor.config.receivers import Receiver
from monitor.core.times import MINUTE, SECOND, WallClock, about
from monitor.store.logs import OutboxEntry

log = logging.getLogger(__name__)

ReceiverSettings = TypeVar("ReceiverSettings")
Body = TypeVar("Body")

MAX_BACKOFF = MINUTE
"""The pause after a failed attempt doubles from 1 second up to this."""
MAX_ATTEMPTS_IN_ORDER = 3
"""After one entry has failed this often, the entries about other incidents no longer wait for it."""


class BaseNotifier(ABC, Generic[ReceiverSettings, Body]):
    """Queues one receiver's outbox entries, and retries with exponential backoff. A subclass says how to send them.

    `on_delivered` is called on the delivery thread with the id of each entry that may leave the outbox.
    """

    body_type: type[Body]
    """The type that an entry's JSON is decoded to."""

    def __init__(
        self, name: str, receiver: ReceiverSettings, on_delivered: Callable[[int], object], clock: WallClock
    ) -> None:
        self.name = name
        self.receiver = receiver
        self.links = DEFAULT_LINKS
        self.failures = 0  # failed attempts and refusals
        self.refused = 0
        self._on_delivered = on_delivered
        self._clock = clock
        self._lock = threading.Lock()
        self._queue: dict[int, Body] = {}  # by entry id, oldest first
        self._firing: Sequence[Alert] = ()
        self._newest_id = 0
        self._backoff = 0
        self._next_attempt = 0  # on the wall clock; 0 means at once
        self._failures_by_entry: Counter[int] = Counter()
        self._is_unreachable = False
        self._thread: threading.Thread | None = None

    @property
    def pending(self) -> int:
        """How many entries wait for delivery."""
        return len(self._queue)

    def accept(self, entries: Iterable[OutboxEntry], firing: Sequence[Alert] = ()) -> None:
        """Queue those of the entries that are new and for this receiver.

        `firing` has the alerts that an Alertmanager is to keep firing, as of the same commit as the entries. A new
        entry ends the backoff early, unless the receiver is unreachable.
        """
        with self._lock:
            self._firing = firing
            for entry in entries:
                if entry.receiver == self.name and entry.id > self._newest_id:
                    self._queue[entry.id] = msgspec.json.decode(entry.body, type=self.body_type)
                    self._newest_id = entry.id
                    if not self._is_unreachable:
                        self._next_attempt = 0

    def flush(self) -> None:
        """Start a delivery if one is due and none is running.

        The delivery has a thread of its own, so that neither the other receivers nor an exit must wait for it.
        """
        is_running = self._thread is not None and self._thread.is_alive()
        if self._clock.now() >= self._next_attempt and not is_running and self._has_work():
            self._thread = threading.Thread(target=self._attempt, name=f"notify {self.name}", daemon=True)
            self._thread.start()

    def wait(self, seconds: float) -> None:
        """Wait at most this long for a running delivery to finish."""
        if self._thread:
            self._thread.join(seconds)

    def _attempt(self) -> None:
        with self._lock:
            queue, firing, newest_id = dict(self._queue), self._firing, self._newest_id
        try:
            self._deliver(queue, firing)
            self._backoff, self._is_unreachable = 0, False
        except Undelivered as cause:
            self.failures += 1
            self._backoff = min(max(2 * self._backoff, SECOND), MAX_BACKOFF)
            with self._lock:
                self._is_unreachable = isinstance(cause, Unreachable)
                # An entry that came during this attempt gets its first try without a pause.
                if self._is_unreachable or self._newest_id == newest_id:
                    self._next_attempt = self._clock.now() + self._backoff
            log.warning("Cannot notify %s: %s. Trying again in %s", self.name, cause, about(self._backoff))

    def _has_work(self) -> bool:
        return bool(self._queue)

    @abstractmethod
    def _deliver(self, queue: dict[int, Body], firing: Sequence[Alert]) -> None:
        """Send the entries, and call `_mark_delivered` for each that is done. Raise Undelivered to be called again."""

    def _deliver_each(
        self, queue: dict[int, Body], send_one: Callable[[Body], None], describe: Callable[[Body], str]
    ) -> None:
        """Send the entries one by one, oldest first.

        `describe` names what an entry is about. An entry that keeps failing holds back only the later entries about the
        same thing, so that an incident's end never overtakes its start.
        """
        blocked: dict[str, Undelivered] = {}
        for entry_id, body in queue.items():
            description = describe(body)
            if description in blocked:
                continue
            try:
                send_one(body)
            except Unreachable:
                raise
            except Refused as cause:
                self._count_refusal(cause, description)
            except Undelivered as cause:
                self._failures_by_entry[entry_id] += 1
                if self._failures_by_entry[entry_id] == 1:
                    self._backoff = 0
                if self._failures_by_entry[entry_id] < MAX_ATTEMPTS_IN_ORDER:
                    raise
                blocked[description] = cause
                continue
            self._mark_delivered(entry_id)
        if blocked:
            raise next(iter(blocked.values()))

    def _count_refusal(self, cause: Refused, description: str) -> None:
        self.failures += 1
        self.refused += 1
        log.error("%s refused the notification about %s: %s. It will not be retried", self.name, description, cause)

    def _mark_delivered(self, entry_id: int) -> None:
        self._failures_by_entry.pop(entry_id, None)
        with self._lock:
            del self._queue[entry_id]
        self._on_delivered(entry_id)


Notifier = BaseNotifier[Any, Any]
"""A notifier for any kind of receiver."""


class IncidentNotifier(BaseNotifier[Receiver, Notification]):
    """Sends each notification to a webhook or an Apprise service as one message."""

    body_type = Notification

    def _deliver(self, queue: dict[int, Notification], firing: Sequence[Alert]) -> None:
        self._deliver_each(
            queue, lambda notification: send(self.receiver, notification, self.links), _describe_incident
        )


def send(receiver: Receiver, notification: Notification, links: Links = DEFAULT_LINKS) -> None:
    """Make one attempt to send a notification to a webhook or through Apprise. Raises Undelivered."""
    with redact_errors():
        if receiver.kind == "apprise":
            send_through_apprise(receiver, notification, links)
        else:
            post_json(receiver.url, webhook_body(notification, links))


def _describe_incident(notification: Notification) -> str:
    return f"incident {notification.incident} of {notification.alerts[0].model or 'the monitor'}"
