"""Says who is to be notified: each receiver's route, the silences, and the receivers that were recently removed.

Routes and silences both select alerts by their labels. `notification_log` applies them. Every time here is on the wall
clock.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from monitor.alerting.alert import Alert
from monitor.config.match import Patterns, fits
from monitor.core.times import UndoPeriod
from monitor.store.database import Database
from monitor.store.logs import read_outbox, remove_from_outbox

log = logging.getLogger(__name__)

Routes = Mapping[str, Mapping[str, str | tuple[str, ...]]]
"""For each receiver's name, the labels that an alert must have to be sent there (the receiver's `match`)."""


def matches(route: Mapping[str, Patterns], alert: Alert) -> bool:
    """Return whether an alert has each label of a route, with a value that fits. An empty route matches every alert."""
    labels = alert.labels if route else {}

    def values(label: str) -> Sequence[str]:
        if label in labels:
            return [labels[label]]
        return alert.models if label == "model" else ()

    return all(any(fits(patterns, text) for text in values(label)) for label, patterns in route.items())


@dataclass(frozen=True)
class Silence:
    """Stops notifications about the alerts that have all its labels. The alerts still fire and are still reported.

    The label `incident` selects the alerts of one incident, including those that join it later.
    """

    id: str
    labels: Mapping[str, str]
    started: int
    ends: int  # exclusive
    comment: str = ""

    def covers(self, alert: Alert) -> bool:
        labels = dict(self.labels)
        return labels.pop("incident", alert.incident) == alert.incident and labels.items() <= alert.labels.items()


@dataclass
class Silences:
    """The active silences. This is a stored document."""

    active: list[Silence] = field(default_factory=list)
    lifted: int = 0
    """How many silences have ended so far. A change tells the engine that notifications may have become due."""

    def covers(self, alert: Alert) -> bool:
        return any(silence.covers(alert) for silence in self.active)

    def add(self, silence: Silence) -> None:
        self.active.append(silence)

    def remove(self, silence: Silence) -> None:
        self.active.remove(silence)
        self.lifted += 1

    def expire(self, wall: int) -> None:
        for silence in [silence for silence in self.active if silence.ends <= wall]:
            self.remove(silence)


@dataclass
class KnownReceivers:
    """The configured receivers, and those that left the configuration under a day ago. This is a stored document.

    A removed receiver keeps its route and its outbox entries for that day. If it was removed by mistake and is put
    back, it gets every notification that it missed.
    """

    routes: dict[str, dict[str, str | tuple[str, ...]]] = field(default_factory=dict)  # includes the removed receivers
    removed: dict[str, UndoPeriod] = field(default_factory=dict)

    def configure(self, names: Collection[str], routes: Routes, database: Database) -> None:
        """Take the receivers of new settings.

        `names` has every receiver. `routes` has the receivers that are sent incidents.
        """
        known = {*self.routes, *(entry.receiver for entry in read_outbox(database))}
        self.removed = {name: self.removed.get(name, UndoPeriod()) for name in sorted(known - set(names))}
        removed_routes = {name: labels for name, labels in self.routes.items() if name in self.removed}
        self.routes = removed_routes | {name: dict(labels) for name, labels in routes.items()}

    def expire(self, wall: int, confirmed_until: int, database: Database) -> bool:
        """Forget the receivers that have been gone for a day, with their outbox entries. Return whether any expired.

        Time after `confirmed_until` does not count, because the system clock may have jumped.
        """
        for undo_period in self.removed.values():
            undo_period.begin(wall)
        expired = [name for name, undo_period in self.removed.items() if min(wall, confirmed_until) >= undo_period.end]
        if not expired:
            return False
        for name in expired:
            del self.removed[name]
            self.routes.pop(name, None)
        if entry_ids := [entry.id for entry in read_outbox(database) if entry.receiver in expired]:
            log.warning("Dropping %s notifications to receivers that are no longer configured", len(entry_ids))
            remove_from_outbox(database, entry_ids)
        return True
