"""Silences: which alerts are to send nothing, and until when."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from monitor.alerting.alert import Alert


@dataclass(frozen=True)
class Silence:
    id: str
    labels: Mapping[str, str]  # that an alert must have; with none, it covers every alert
    started: int  # by the wall clock, as is `ends`
    ends: int
    comment: str = ""

    def covers(self, alert: Alert) -> bool:
        return self.labels.items() <= alert.labels.items()


@dataclass
class Silences:
    active: list[Silence] = field(default_factory=list)
    lifted: int = 0  # how many have ended so far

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
