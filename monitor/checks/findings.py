"""What a check finds, and what an alert is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from monitor.config.limits import AlertSeverity
from monitor.core.times import iso
from monitor.windows.view import ModelView

Ending = Literal["recovered", "retired", "removed", "accepted", "announced"]
NO_MODEL = ""
"""The model of an alert about the daemon itself."""


@dataclass(frozen=True)
class AlertKey:
    """What an alert is about. There is at most one firing alert for each."""

    name: str
    version: str | None = None
    metric: str | None = None
    feature: str | None = None
    segment: str | None = None
    value: str | None = None  # of the segment
    window: str | None = None
    rule: str | None = None  # tells apart two limits on one metric, or two verdicts of one experiment
    experiment: str | None = None

    @property
    def whose(self) -> str:
        """For a sentence, after the metric or feature."""
        return f" where {self.segment} is {self.value}" if self.segment else ""


@dataclass(frozen=True)
class Suspect:
    field: str
    value: str


@dataclass(frozen=True)
class Breach:
    subject: AlertKey
    until: int  # where the data behind it ends
    severity: AlertSeverity
    summary: str
    suspects: tuple[Suspect, ...] = ()
    lasting: int = 0  # how long it must last before it fires
    size: float = 0  # of a drop or a drift


@dataclass(frozen=True)
class StillBreached:
    """A firing alert's subject is not well yet."""

    subject: AlertKey
    until: int


@dataclass(frozen=True)
class Recovered:
    """Evidence that a subject is well. A subject with no finding has no evidence, and stays as it is."""

    subject: AlertKey
    until: int
    lasting: int = 0  # how much data must show it before it resolves
    ending: Ending = "recovered"


Finding = Breach | StillBreached | Recovered


@dataclass
class Alert:
    id: str
    model: str
    subject: AlertKey
    started: int
    severity: AlertSeverity
    summary: str
    suspects: tuple[Suspect, ...] = ()
    ended: int | None = None
    ending: Ending | None = None
    clear_since: int | None = None
    until: int = 0  # where the data ended that it fired on
    size: float = 0

    @property
    def labels(self) -> dict[str, str]:
        """The same for the alert's whole life: to Alertmanager, other labels are another alert."""
        s = self.subject
        labels = {"alert": s.name, "model": self.model, "version": s.version, "metric": s.metric, "feature": s.feature}
        labels |= {"segment": s.segment, "value": s.value, "window": s.window, "severity": self.severity, "id": self.id}
        labels |= {"experiment": s.experiment}
        return {name: text for name, text in labels.items() if text}


Firing = Mapping[AlertKey, Alert]


def subject_of(view: ModelView, name: str, version: int, segment: int = 0, **details: str) -> AlertKey:
    word = view.codebook.segments[segment] if segment else None
    place = {"segment": word.field, "value": word.text} if word else {}
    return AlertKey(name, view.codebook.versions[version].text, **place, **details)


def evidence(view: ModelView, version: int, cases: float, start: int, end: int) -> str:
    """The end of a summary's first sentence."""
    return f"on {cases:,.0f} cases from {iso(start)} to {iso(end)}.{if_retired(view, version)}"


def if_retired(view: ModelView, version: int) -> str:
    return " This version has since stopped serving." if version in view.retired else ""


def codes_of(view: ModelView, subject: AlertKey) -> tuple[int, int]:
    """The subject's (version, segment), with 0 for all. A segment value that has no code is -1, and matches nothing."""
    version = view.codebook.versions.code("", subject.version or "")
    segment = (view.codebook.segments.code(subject.segment, subject.value or "") or -1) if subject.segment else 0
    return version or 0, segment
