"""Defines what a check returns, and what it is given about the alerts that are already firing.

A check reads a view of a model and returns findings. Each finding names one possible alert by its `AlertKey`, and says
that its condition is breached, still breached, or over. Checks do not start or end alerts themselves:
`monitor.alerting.tracker` applies their findings. A key with no finding has no new evidence, and its alert stays as is.

Every `window_end` here is the exclusive end of the data that a finding is based on. For a window, that is an event
time. A finding that is based on no data, such as one about a removed setting, uses `MAX_TIME`, so that it is never
taken to be outdated.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from monitor.config.limits import AlertSeverity
from monitor.core.times import iso
from monitor.windows.view import ModelView

METRIC_DECAY = "MetricDecay"
EARLY_DROP = "EarlyDrop"
INPUT_ALERTS = ("FeatureBroken", "FeatureDrift", "PredictionDrift", "EstimatedDrop")
"""The alerts that need no labels, and compare with the baseline of inputs."""
OUTCOME_ALERTS = ("MetricDrop", METRIC_DECAY, EARLY_DROP, "LabelDrift", "LabelCoverageDrop")
"""The alerts that compare with the baseline of outcomes."""

Ending = Literal["recovered", "persisted", "retired", "removed", "undefined", "accepted", "forgotten", "announced"]
"""Why an alert ended.

- recovered: the data is back to normal.
- persisted: the change has lasted a week, and is no longer sudden. A MetricDrop goes on as a MetricDecay.
- retired: the alert's version or segment has no more traffic.
- removed: the check, metric or limit is no longer configured.
- undefined: the metric lacks labels that it needs, as when the model blocks what it flags.
- accepted: the user reset the baseline, which makes the current level the new normal.
- forgotten: the user removed data that the alert rested on.
- announced: the alert only carried news, such as an experiment's verdict, and its time is up.
"""


@dataclass(frozen=True)
class AlertKey:
    """Identifies what an alert is about, within one model. At most one alert fires for a key at a time."""

    name: str  # such as "MetricDrop"
    version: str | None = None
    metric: str | None = None
    feature: str | None = None
    segment: str | None = None  # the segment's field, such as "country"
    value: str | None = None  # the segment's value, such as "IN"
    window: str | None = None
    rule: str | None = None  # distinguishes two limits on one metric, or two verdicts of one experiment
    experiment: str | None = None

    @property
    def segment_phrase(self) -> str:
        """The words that follow the metric in a summary, such as " where country is IN". Empty for all traffic."""
        return f" where {self.segment} is {self.value}" if self.segment else ""


@dataclass(frozen=True)
class Suspect:
    """A segment, feature or version that may explain a breach, such as field "country" with value "IN"."""

    field: str
    value: str


@dataclass(frozen=True)
class Change:
    """How far a quantity has moved, and since when. The quantity is a metric, or a share such as a missing rate."""

    onset: int  # the event time at which the change began, as far as the data shows
    usual: float
    now: float
    size: float  # how much worse than usual `now` is. It is positive whichever direction is the worse one
    quantity: str = ""  # for a drift or a broken feature, which share `usual` and `now` measure, such as "is missing"


@dataclass(frozen=True)
class Evidence:
    """What an alert says about itself as of one check."""

    summary: str
    suspects: tuple[Suspect, ...]
    change: Change
    causes: tuple[Suspect, ...] = ()  # the suspects that are clear enough to be worth a notification of their own


@dataclass(frozen=True)
class Breach:
    """Finds that an alert's condition holds. The alert fires once it has held at every check for `for_duration`."""

    key: AlertKey
    window_end: int
    severity: AlertSeverity
    summary: str
    suspects: tuple[Suspect, ...] = ()
    for_duration: int = 0  # measured on the model's clock
    size: float = 0  # how large the drop or the drift is; later checks judge recovery against it
    change: Change | None = None
    # A breach about an included file belongs to no model, and says itself whom it concerns.
    file: str | None = None
    models: tuple[str, ...] = ()
    tags: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_evidence(
        cls, key: AlertKey, window_end: int, severity: AlertSeverity, evidence: Evidence, size: float
    ) -> "Breach":
        return cls(key, window_end, severity, evidence.summary, evidence.suspects, size=size, change=evidence.change)


@dataclass(frozen=True)
class StillBreached:
    """Finds that a firing alert has not recovered. Any recovery that had begun must start again."""

    key: AlertKey
    window_end: int
    evidence: Evidence | None = None  # replaces what the alert said before
    is_much_worse: bool = False  # the change is clearly twice `FiringAlert.announced_size`, so it is announced again


@dataclass(frozen=True)
class Recovered:
    """Finds that a firing alert's condition no longer holds.

    The alert ends once `for_duration` of data has shown this. With 10 minutes, and a first such finding on data up to
    12:00, a finding on data up to 12:10 or later ends it.
    """

    key: AlertKey
    window_end: int
    for_duration: int = 0
    ending: Ending = "recovered"


Finding = Breach | StillBreached | Recovered


@dataclass(frozen=True)
class FiringAlert:
    """What a check needs to know of an alert that is firing. The values are those of the `Breach` that fired it."""

    key: AlertKey
    window_end: int
    size: float = 0
    change: Change | None = None  # the latest, unlike the values above
    announced_size: float = 0  # `Change.size` when the alert fired, or when its incident was last found much worse
    evidence_end: int = 0  # the `window_end` of the finding that brought `change`

    @property
    def onset(self) -> int:
        """The event time at which the change began, or else the end of the data that the alert fired on."""
        return self.change.onset if self.change else self.window_end


Firing = Mapping[AlertKey, FiringAlert]


def alert_key(view: ModelView, name: str, version: int, segment: int = 0, **details: str) -> AlertKey:
    """Builds a key from the codebook's codes of a version and a segment. Segment 0 is all traffic."""
    version_name = view.codebook.versions[version].text
    entry = view.codebook.segments[segment] if segment else None
    if entry:
        return AlertKey(name, version_name, segment=entry.field, value=entry.text, **details)
    return AlertKey(name, version_name, **details)


def key_codes(view: ModelView, key: AlertKey) -> tuple[int, int]:
    """Returns the codes of a key's version and segment. Code 0 means all versions, or all traffic.

    A segment value that has no code gets -1, which matches nothing.
    """
    version = view.codebook.versions.code("", key.version or "") or 0
    if not key.segment:
        return version, 0
    return version, view.codebook.segments.code(key.segment, key.value or "") or -1


def evidence_phrase(view: ModelView, version: int, cases: float, start: int, end: int) -> str:
    """Returns the end of a summary's first sentence, such as "on 1,200 cases from ... to ...."."""
    return f"on {cases:,.0f} cases from {iso(start)} to {iso(end)}.{retired_note(view, version)}"


def retired_note(view: ModelView, version: int) -> str:
    """Returns a sentence to append to a summary if the version has stopped serving, and otherwise nothing."""
    return " This version has since stopped serving." if version in view.retired else ""
