"""Keeps a receiver's notifications for a day after it leaves the configuration, in case it is put back."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field

from monitor.alerting.incidents import Routes
from monitor.core.times import UndoPeriod
from monitor.store.database import Database
from monitor.store.logs import read_outbox, remove_from_outbox

log = logging.getLogger(__name__)


@dataclass
class Receivers:
    routes: dict[str, dict[str, str]] = field(default_factory=dict)  # also of the removed receivers
    removed: dict[str, UndoPeriod] = field(default_factory=dict)

    def configure(self, names: Collection[str], routes: Routes, database: Database) -> None:
        """`names` has every receiver, and `routes` those that are told of incidents."""
        known = {*self.routes, *(letter.receiver for letter in read_outbox(database))}
        self.removed = {name: self.removed.get(name, UndoPeriod()) for name in sorted(known - {*names})}
        kept = {name: labels for name, labels in self.routes.items() if name in self.removed}
        self.routes = kept | {name: dict(labels) for name, labels in routes.items()}

    def expire(self, wall: int, confirmed: int, database: Database) -> bool:
        """Drops the notifications of the receivers that have been gone for a day. Returns whether there were such."""
        for undo in self.removed.values():
            undo.begin(wall)
        gone = [name for name, undo in self.removed.items() if min(wall, confirmed) >= undo.end]
        for name in gone:
            del self.removed[name]
            self.routes.pop(name, None)
        if letters := [letter.id for letter in read_outbox(database) if letter.receiver in gone] if gone else []:
            log.warning("Dropping %s notifications to receivers that are no longer configured", len(letters))
            remove_from_outbox(database, letters)
        return bool(gone)
