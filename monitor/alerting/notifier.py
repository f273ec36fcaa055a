"""Delivering one receiver's outbox entries, with retries."""

import logging
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification
from monitor.alerting.receivers.payloads import api_ended, api_firing
from monitor.alerting.receivers.send import Refused, Undelivered, Unreachable, post_alerts, send, time_to_notify
from monitor.alerting.templates import by_importance
from monitor.config.receivers import Receiver
from monitor.core.times import HOUR, MINUTE, SECOND, WALL, about, now
from monitor.store.logs import OutboxEntry

log = logging.getLogger(__name__)

To = TypeVar("To")
Body = TypeVar("Body")

LONGEST_PAUSE = MINUTE
ATTEMPTS_IN_ORDER = 3
"""After this many failures of one notification, those of other incidents no longer wait for it."""
RESEND_EVERY = 10 * SECOND
"""An Alertmanager that restarts has forgotten its alerts."""
LEASE = HOUR
"""How long Alertmanager keeps an alert firing without a word, so that a daemon's outage is not taken for a recovery."""


class BaseNotifier(ABC, Generic[To, Body]):
    """An entry leaves the outbox only once it is delivered or refused, so a crash may send it twice and loses none."""

    letter_type: type[Body]

    def __init__(self, name: str, receiver: To, on_delivered: Callable[[int], object]) -> None:
        self.name = name
        self.receiver = receiver
        self.failures = 0
        self.refused = 0
        self._on_delivered = on_delivered
        self._lock = threading.Lock()
        self._letters: dict[int, Body] = {}
        self._standing: Sequence[Alert] = ()
        self._newest = 0
        self._pause = self._next_try = 0
        self._attempts: Counter[int] = Counter()  # failed ones, by entry
        self._is_down = False
        self._thread: threading.Thread | None = None

    @property
    def pending(self) -> int:
        return len(self._letters)

    def accept(self, letters: Iterable[OutboxEntry], standing: Sequence[Alert] = ()) -> None:
        """Both as of one commit. `standing` has the alerts that an Alertmanager is to keep firing."""
        with self._lock:
            self._standing = standing
            for letter in letters:
                if letter.receiver == self.name and letter.id > self._newest:
                    self._letters[letter.id] = msgspec.json.decode(letter.body, type=self.letter_type)
                    self._newest = letter.id
                    if not self._is_down:
                        self._next_try = 0

    def set_out(self) -> None:
        """Delivers what is due on a thread of its own, which neither other receivers nor an exit have to wait for."""
        if now() >= self._next_try and not (self._thread and self._thread.is_alive()) and self._has_work():
            self._thread = threading.Thread(target=self._attempt, name=f"notify {self.name}", daemon=True)
            self._thread.start()

    def wait(self, seconds: float) -> None:
        if self._thread:
            self._thread.join(seconds)

    def _attempt(self) -> None:
        with self._lock:
            letters, standing, newest = dict(self._letters), self._standing, self._newest
        try:
            self._deliver(letters, standing)
            self._pause, self._is_down = 0, False
        except Undelivered as cause:
            self.failures += 1
            self._pause = min(max(2 * self._pause, SECOND), LONGEST_PAUSE)
            with self._lock:
                self._is_down = isinstance(cause, Unreachable)
                if self._is_down or self._newest == newest:
                    self._next_try = now() + self._pause
            log.warning("Cannot notify %s: %s. Trying again in %s", self.name, cause, about(self._pause))

    def _has_work(self) -> bool:
        return bool(self._letters)

    @abstractmethod
    def _deliver(self, letters: dict[int, Body], standing: Sequence[Alert]) -> None:
        """Calls `_delivered` for each that got there. Raises Undelivered."""

    def _deliver_each(
        self, letters: dict[int, Body], send_one: Callable[[Body], None], subject_of: Callable[[Body], Hashable]
    ) -> None:
        """Sends oldest first. An entry that keeps failing holds back only the later entries on the same subject."""
        failing: dict[Hashable, Undelivered] = {}
        for letter, body in letters.items():
            if subject_of(body) in failing:
                continue
            try:
                send_one(body)
            except Unreachable:
                raise
            except Refused as cause:
                self._count_refusal(cause, subject_of(body))
            except Undelivered as cause:
                self._attempts[letter] += 1
                if self._attempts[letter] == 1:
                    self._pause = 0
                if self._attempts[letter] < ATTEMPTS_IN_ORDER:
                    raise
                failing[subject_of(body)] = cause
                continue
            self._delivered(letter)
        if failing:
            raise next(iter(failing.values()))

    def _count_refusal(self, cause: Refused, subject: object) -> None:
        self.failures += 1
        self.refused += 1
        log.error("%s refused the notification about %s: %s. It is passed over", self.name, subject, cause)

    def _delivered(self, letter: int) -> None:
        self._attempts.pop(letter, None)
        with self._lock:
            del self._letters[letter]
        self._on_delivered(letter)


class IncidentNotifier(BaseNotifier[Receiver, Notification]):
    letter_type = Notification

    def _deliver(self, letters: dict[int, Notification], standing: Sequence[Alert]) -> None:
        self._deliver_each(letters, lambda notice: send(self.receiver, notice), _incident)


def _incident(notice: Notification) -> str:
    return f"incident {notice.incident} of {notice.alerts[0].model or 'the monitor'}"


class AlertmanagerNotifier(BaseNotifier[Receiver, Notification]):
    """Each post has every alert that is firing, and the ends that are news.

    Alertmanager says nothing of an alert that ends before its group is next sent. So one that gets there late is kept
    firing for that long, and the letters about it stay in the outbox meanwhile.
    """

    letter_type = Notification

    def __init__(self, name: str, receiver: Receiver, on_delivered: Callable[[int], object]) -> None:
        super().__init__(name, receiver, on_delivered)
        self._kept_until: dict[str, int] = {}
        self._posted = self._next_post = 0
        self._refused_alerts: set[str] = set()

    def _has_work(self) -> bool:
        due = now() >= self._next_post and bool(self._standing or self._letters)
        return due or self._newest > self._posted

    def _deliver(self, letters: dict[int, Notification], standing: Sequence[Alert]) -> None:
        alerts = [alert for notice in letters.values() for alert in notice.alerts]
        begun = {alert.id for alert in alerts if alert.ended is None}
        ended = {alert.id: alert for alert in alerts if alert.ended is not None}
        late = (begun if self._pause else begun & ended.keys()) - self._kept_until.keys()
        wall = now()
        kept = {key for key in ended if key in late or self._kept_until.get(key, 0) > wall}
        firing = by_importance([*standing, *(alert for key, alert in ended.items() if key in kept)])
        over = [alert for key, alert in ended.items() if key not in kept]
        # After a jump of the system's clock, Alertmanager may agree with either.
        lease = LEASE + max(WALL.offset, 0)
        self._post([*(api_firing(a, wall, lease) for a in firing), *(api_ended(a, wall) for a in over)])

        if late:
            self._kept_until |= dict.fromkeys(late, now() + time_to_notify(self.receiver))
        known = begun | ended.keys() | {alert.id for alert in standing}
        self._kept_until = {key: until for key, until in self._kept_until.items() if key in known}
        self._next_post = min([wall + RESEND_EVERY, *(self._kept_until[key] for key in kept)])
        self._posted = max([self._posted, *letters])
        for letter, notice in letters.items():
            if kept.isdisjoint(alert.id for alert in notice.alerts):
                self._delivered(letter)

    def _post(self, alerts: list[dict[str, Any]]) -> None:
        """Posts the alerts. A firing alert that is refused is offered again each time, and counted once."""
        refused = dict(self._refusals(alerts))
        for subject in refused.keys() - self._refused_alerts:
            self._count_refusal(refused[subject], subject)
        self._refused_alerts = set(refused)

    def _refusals(self, alerts: list[dict[str, Any]]) -> Iterator[tuple[str, Refused]]:
        """Posts a refused batch again in halves, until each alert is either accepted or refused alone."""
        try:
            post_alerts(self.receiver, alerts)
        except Refused as cause:
            if len(alerts) > 1:
                yield from self._refusals(alerts[: len(alerts) // 2])
                yield from self._refusals(alerts[len(alerts) // 2 :])
            elif alerts:
                yield "{alertname} {id}".format_map(alerts[0]["labels"]), cause


Notifier = BaseNotifier[Any, Any]
