"""Delivering one receiver's letters, for as long as it takes."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from monitor.checks.alerts import Alert
from monitor.checks.incidents import Notice
from monitor.config.receivers import Receiver
from monitor.notify.bodies import api_ended, api_firing
from monitor.notify.send import Undelivered, post_alerts, send, time_to_notify
from monitor.notify.wording import by_importance
from monitor.store.logs import Letter
from monitor.times import HOUR, MINUTE, SECOND, WALL, about, now

log = logging.getLogger(__name__)

To = TypeVar("To")
Body = TypeVar("Body")

LONGEST_PAUSE = MINUTE
RESEND_EVERY = 10 * SECOND
"""An Alertmanager that restarts has forgotten its alerts."""
LEASE = HOUR
"""How long Alertmanager keeps an alert firing without a word, so that a daemon's outage is not taken for a recovery."""


class BaseCourier(ABC, Generic[To, Body]):
    """A letter leaves the outbox only after it is delivered, so a crash may send it twice and never loses it."""

    letter_type: type[Body]

    def __init__(self, name: str, receiver: To, on_delivered: Callable[[int], object]) -> None:
        self.name = name
        self.receiver = receiver
        self.failures = 0
        self._on_delivered = on_delivered
        self._lock = threading.Lock()
        self._letters: dict[int, Body] = {}
        self._standing: Sequence[Alert] = ()
        self._newest = 0
        self._pause = self._next_try = 0
        self._thread: threading.Thread | None = None

    @property
    def pending(self) -> int:
        return len(self._letters)

    def accept(self, letters: Iterable[Letter], standing: Sequence[Alert] = ()) -> None:
        """Both as of one commit. `standing` has the alerts that an Alertmanager is to keep firing."""
        with self._lock:
            self._standing = standing
            for letter in letters:
                if letter.receiver == self.name and letter.id > self._newest:
                    self._letters[letter.id] = msgspec.json.decode(letter.body, type=self.letter_type)
                    self._newest = letter.id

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
            letters, standing = dict(self._letters), self._standing
        try:
            self._deliver(letters, standing)
            self._pause = 0
        except Undelivered as cause:
            self.failures += 1
            self._pause = min(max(2 * self._pause, SECOND), LONGEST_PAUSE)
            self._next_try = now() + self._pause
            log.warning("Cannot notify %s: %s. Trying again in %s", self.name, cause, about(self._pause))

    def _has_work(self) -> bool:
        return bool(self._letters)

    @abstractmethod
    def _deliver(self, letters: dict[int, Body], standing: Sequence[Alert]) -> None:
        """Calls `_delivered` for each that got there. Raises Undelivered."""

    def _delivered(self, letter: int) -> None:
        with self._lock:
            del self._letters[letter]
        self._on_delivered(letter)


class NoticeCourier(BaseCourier[Receiver, Notice]):
    letter_type = Notice

    def _deliver(self, letters: dict[int, Notice], standing: Sequence[Alert]) -> None:
        for letter, notice in letters.items():
            send(self.receiver, notice)
            self._delivered(letter)


class AlertmanagerCourier(BaseCourier[Receiver, Notice]):
    """Each post has every alert that is firing, and the ends that are news.

    Alertmanager says nothing of an alert that ends before its group is next sent. So one that gets there late is kept
    firing for that long, and the letters about it stay in the outbox meanwhile.
    """

    letter_type = Notice

    def __init__(self, name: str, receiver: Receiver, on_delivered: Callable[[int], object]) -> None:
        super().__init__(name, receiver, on_delivered)
        self._kept_until: dict[str, int] = {}
        self._posted = self._next_post = 0

    def _has_work(self) -> bool:
        due = now() >= self._next_post and bool(self._standing or self._letters)
        return due or self._newest > self._posted

    def _deliver(self, letters: dict[int, Notice], standing: Sequence[Alert]) -> None:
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
        post_alerts(self.receiver, [*(api_firing(a, wall, lease) for a in firing), *(api_ended(a, wall) for a in over)])

        if late:
            self._kept_until |= dict.fromkeys(late, now() + time_to_notify(self.receiver))
        known = begun | ended.keys() | {alert.id for alert in standing}
        self._kept_until = {key: until for key, until in self._kept_until.items() if key in known}
        self._next_post = min([wall + RESEND_EVERY, *(self._kept_until[key] for key in kept)])
        self._posted = max([self._posted, *letters])
        for letter, notice in letters.items():
            if kept.isdisjoint(alert.id for alert in notice.alerts):
                self._delivered(letter)


Courier = BaseCourier[Any, Any]
