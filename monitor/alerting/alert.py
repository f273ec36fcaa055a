"""Defines an alert."""

from msgspec import Struct, field

from monitor.checks.findings import AlertKey, Ending, Suspect
from monitor.config.limits import AlertSeverity
from monitor.ingest.batch import text_hash

NO_MODEL = ""
"""The model of an alert about the daemon itself."""


class Alert(Struct):
    id: str
    model: str
    key: AlertKey = field(name="subject")
    started: int
    severity: AlertSeverity
    summary: str
    suspects: tuple[Suspect, ...] = ()
    ended: int | None = None
    ending: Ending | None = None
    clear_since: int | None = None
    window_end: int = field(default=0, name="until")
    size: float = 0

    @property
    def labels(self) -> dict[str, str]:
        """The same for the alert's whole life: to Alertmanager, other labels are another alert."""
        s = self.key
        labels = {"alert": s.name, "model": self.model, "version": s.version, "metric": s.metric, "feature": s.feature}
        labels |= {"segment": s.segment, "value": s.value, "window": s.window, "severity": self.severity, "id": self.id}
        labels |= {"experiment": s.experiment}
        return {name: text for name, text in labels.items() if text}


def alert_id(model: str, key: AlertKey, started: int, window_end: int) -> str:
    """Derive an alert's id from what fired and when, so that reading the same events again gives the same id.

    Ids are public, so the hashed text is spelled out here and does not depend on the name of a class or a field.
    """
    key_text = (
        f"Subject(name={key.name!r}, version={key.version!r}, metric={key.metric!r}, feature={key.feature!r}, "
        f"segment={key.segment!r}, value={key.value!r}, window={key.window!r}, rule={key.rule!r}, "
        f"experiment={key.experiment!r})"
    )
    return f"{text_hash(f'{model} {key_text} {started} {window_end}'):016x}"
