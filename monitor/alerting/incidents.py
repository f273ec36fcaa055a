"""Incidents: the alerts of a model that belong together, and what each receiver has been told of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from monitor.alerting.alert import Alert
from monitor.alerting.silences import Silences
from monitor.config.limits import Severity

Routes = Mapping[str, Mapping[str, str]]
"""For each receiver, the labels that its alerts must have."""


@dataclass(frozen=True)
class Router:
    """Who is to hear of which alerts."""

    routes: Routes
    silences: Silences = field(default_factory=Silences)


@dataclass(frozen=True)
class Notification:
    """A receiver is to be told that an incident began, grew more severe, or (if none is firing) is over."""

    receiver: str
    incident: str
    alerts: list[Alert]

    @property
    def is_firing(self) -> bool:
        return any(alert.ended is None for alert in self.alerts)


@dataclass
class Incident:
    id: str
    kind: str
    opened: int
    alerts: list[Alert] = field(default_factory=list)
    told: dict[str, Severity] = field(default_factory=dict)

    @property
    def is_firing(self) -> bool:
        return any(alert.ended is None for alert in self.alerts)

    def add(self, alert: Alert) -> None:
        self.alerts = [*(earlier for earlier in self.alerts if earlier.key != alert.key), alert]

    def notices(self, audience: Router) -> Iterator[Notification]:
        """A silenced alert opens nothing and raises no severity, but while it fires the incident is not over."""
        self.told = {receiver: severity for receiver, severity in self.told.items() if receiver in audience.routes}
        for receiver, labels in audience.routes.items():
            theirs = [alert for alert in self.alerts if labels.items() <= alert.labels.items()]
            audible = [alert for alert in theirs if alert.ended is None and not audience.silences.covers(alert)]
            severity: Severity = "critical" if any(alert.severity == "critical" for alert in audible) else "warning"
            # A receiver whose `match` has changed since it was told may have none left, and is still owed the end.
            awaited = theirs or self.alerts
            if audible and self.told.get(receiver) not in (severity, "critical"):
                self.told[receiver] = severity
                yield self._notice(receiver, audible)
            elif receiver in self.told and all(alert.ended is not None for alert in awaited):
                del self.told[receiver]
                if any(alert.ending != "announced" for alert in awaited):
                    yield self._notice(receiver, awaited)

    def _notice(self, receiver: str, alerts: list[Alert]) -> Notification:
        # Copies, since an alert may end before its notice is stored.
        return Notification(receiver, self.id, [replace(alert) for alert in alerts])
