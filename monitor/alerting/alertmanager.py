"""What each Alertmanager has been told. It groups alerts itself, so it hears of every one that starts or ends."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification, Routes
from monitor.engine.engine import Engine


@dataclass
class Mirror:
    """Holds copies, so that an alert's end carries the very labels that its start did."""

    told: dict[str, dict[str, Alert]] = field(default_factory=dict)  # by receiver, then by the alert's id

    def standing(self, receiver: str) -> list[Alert]:
        return list(self.told.get(receiver, {}).values())

    def notices(self, engine: Engine, routes: Routes, wall: int) -> Iterator[Notification]:
        """After an ingest. A silence keeps a start back, and leaves alone what an Alertmanager already has."""
        self.told = {receiver: self.told.get(receiver, {}) for receiver in routes}
        if not (routes and engine.up_to_date):
            return
        waiting = engine.models.keys() - engine.up_to_date
        alerts = {alert.id: alert for alert in engine.alerts if alert.model not in waiting}
        audible = [alert for alert in alerts.values() if alert.ended is None and not engine.silences.covers(alert)]
        for receiver, labels in routes.items():
            told = self.told[receiver]
            begun = [replace(a) for a in audible if a.id not in told and labels.items() <= a.labels.items()]
            ended = list(_ends([alert for alert in told.values() if alert.model not in waiting], alerts, wall))
            told |= {alert.id: alert for alert in begun}
            for alert in ended:
                del told[alert.id]
            yield from (Notification(receiver, news[0].id, news) for news in (ended, begun) if news)


def _ends(told: list[Alert], alerts: Mapping[str, Alert], wall: int) -> Iterator[Alert]:
    for copy in told:
        # The engine remembers only so many of the alerts that ended.
        alert = alerts.get(copy.id) or replace(copy, ended=wall)
        if alert.ended is not None:
            yield replace(copy, ended=alert.ended, ending=alert.ending)
