"""Defines an alert and its three states.

    pending --(the breach lasts for `for_duration`)--> firing --(it recovers, retires, ...)--> ended

Most breaches have no `for_duration`, and fire at once. A pending alert whose breach stops is forgotten. An ended alert
never fires again: a new breach of the same key makes a new alert with a new id. `tracker` makes these transitions.

The times of a model's alert are on that model's clock. The times of an alert about the daemon are on the wall clock.
"""

from enum import Enum
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from monitor.checks.findings import AlertKey, Breach, Ending, Suspect
from monitor.config.limits import AlertSeverity
from monitor.ingest.batch import text_hash

NO_MODEL = ""
"""The model of an alert about the daemon itself, such as `LowDiskSpace`."""


class AlertState(Enum):
    PENDING = "pending"
    FIRING = "firing"
    ENDED = "ended"


class PendingAlert(NamedTuple):
    """A breach that has not lasted long enough to fire. It has no id, and neither reports nor receivers see it."""

    key: AlertKey
    since: int  # the time of the first check that found the breach

    @property
    def state(self) -> AlertState:
        return AlertState.PENDING


class Alert(Struct, frozen=True):
    """An alert that has fired. Its severity, summary and suspects are fixed when it fires."""

    id: str
    model: str
    key: AlertKey = field(name="subject")
    started: int
    severity: AlertSeverity
    summary: str
    suspects: tuple[Suspect, ...] = ()
    ended: int | None = None
    ending: Ending | None = None
    recovering_since: int | None = field(default=None, name="clear_since")
    """While the data looks normal again: the `window_end` of the first finding that showed a recovery."""
    window_end: int = field(default=0, name="until")
    """The exclusive end, in event time, of the data that the alert fired on."""
    size: float = 0
    """How large the drop or the drift was."""
    incident: str = ""
    """The id of the alert's incident. The tracker sets it when the alert fires."""

    @property
    def state(self) -> AlertState:
        return AlertState.FIRING if self.ended is None else AlertState.ENDED

    @property
    def is_firing(self) -> bool:
        return self.state is AlertState.FIRING

    @property
    def labels(self) -> dict[str, str]:
        """The labels that routes and silences match.

        They never change during an alert's life, because Alertmanager identifies an alert by its labels.
        """
        key = self.key
        labels = {
            "alert": key.name,
            "model": self.model,
            "version": key.version,
            "metric": key.metric,
            "feature": key.feature,
            "segment": key.segment,
            "value": key.value,
            "window": key.window,
            "severity": self.severity,
            "id": self.id,
            "experiment": key.experiment,
        }
        return {name: text for name, text in labels.items() if text}

    def as_ended(self, time: int | None, ending: Ending | None) -> "Alert":
        return replace(self, ended=time, ending=ending)


def fire(model: str, breach: Breach, clock: int) -> Alert:
    """Return the firing alert that a breach starts at the time `clock`."""
    return Alert(
        id=_alert_id(model, breach.key, clock, breach.window_end),
        model=model,
        key=breach.key,
        started=clock,
        severity=breach.severity,
        summary=breach.summary,
        suspects=breach.suspects,
        window_end=breach.window_end,
        size=breach.size,
    )


def _alert_id(model: str, key: AlertKey, started: int, window_end: int) -> str:
    """Derive an alert's id from what fired and when, so that reading the same events again gives the same id.

    Ids are public, so the format of the hashed text is hard-coded. Renaming a class or a field must not change it.
    """
    key_text = (
        f"Subject(name={key.name!r}, version={key.version!r}, metric={key.metric!r}, feature={key.feature!r}, "
        f"segment={key.segment!r}, value={key.value!r}, window={key.window!r}, rule={key.rule!r}, "
        f"experiment={key.experiment!r})"
    )
    return f"{text_hash(f'{model} {key_text} {started} {window_end}'):016x}"
