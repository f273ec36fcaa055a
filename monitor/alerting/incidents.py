"""Groups alerts into incidents, and ranks each incident's alerts and suspects.

One cause usually raises several alerts: a broken feature drifts, the predictions drift, and later the metrics drop. An
incident holds such alerts of one model, so that people are notified once and not once for each alert.

The tracker decides an alert's incident once, when it fires (`find_incident`), and the alert carries that incident's id
from then on. Notifications, the report and the page therefore all show the same incidents.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field

from monitor.alerting.alert import NO_MODEL, Alert
from monitor.checks.findings import AlertKey, Suspect
from monitor.config.limits import AlertSeverity

SEVERITY_ORDER: tuple[AlertSeverity, ...] = ("critical", "warning", "info")
DRIFT_ALERTS = ("PredictionDrift", "LabelDrift", "FeatureDrift")
ALERT_ORDER = (
    "MetricDrop",
    "MetricThreshold",
    "NoPredictions",
    "EstimatedDrop",
    "NoOutcomes",
    "LabelCoverageDrop",
    "RejectedEvents",
    "LateOutcomes",
    "LowDiskSpace",
    "SampleRatioMismatch",
    "ExperimentDecided",
    *DRIFT_ALERTS,
)
"""Every alert's name, starting with the alert that tells a reader most about the harm done."""
MAX_SUSPECTS = 5

_NAME_RANKS = {name: rank for rank, name in enumerate(ALERT_ORDER)}


def by_importance(alerts: Iterable[Alert]) -> list[Alert]:
    """Sort alerts so that the most important is first. Ties keep their order.

    The sort is by severity first. Within a severity, drift alerts go last. Next, an alert on all traffic goes before an
    alert on one segment. Last, the alerts' names decide, by `ALERT_ORDER`.
    """

    def rank(alert: Alert) -> tuple[int, bool, bool, int]:
        name = alert.key.name
        name_rank = _NAME_RANKS.get(name, len(_NAME_RANKS))
        return SEVERITY_ORDER.index(alert.severity), name in DRIFT_ALERTS, bool(alert.key.segment), name_rank

    return sorted(alerts, key=rank)


class RankedSuspect(NamedTuple):
    field: str
    value: str
    alerts: int  # how many of the incident's alerts name this suspect


class Incident(Struct):
    """Alerts of one model that probably have one cause. The incident is over when all of them have ended."""

    id: str  # the id of its first alert
    kind: str  # see `_kind`
    first_window_end: int = field(name="opened")  # the `window_end` of its first alert
    alerts: list[Alert]  # in the order in which they fired

    @classmethod
    def from_alerts(cls, alerts: Sequence[Alert]) -> "Incident":
        first = alerts[0]
        return cls(first.incident, _kind(first), first.window_end, list(alerts))

    @property
    def model(self) -> str:
        return self.alerts[0].model

    @property
    def is_firing(self) -> bool:
        return any(alert.is_firing for alert in self.alerts)

    @property
    def ranked_alerts(self) -> list[Alert]:
        """The alerts by importance. The first is the incident's leading alert."""
        return by_importance(self.alerts)

    @property
    def severity(self) -> AlertSeverity:
        return self.ranked_alerts[0].severity

    @property
    def started(self) -> int:
        return min(alert.started for alert in self.alerts)

    @property
    def ended(self) -> int | None:
        """When the last alert ended, or None while any is firing."""
        if self.is_firing:
            return None
        return max(alert.ended for alert in self.alerts if alert.ended is not None)

    @property
    def suspects(self) -> list[RankedSuspect]:
        """The `MAX_SUSPECTS` likeliest suspects of all the alerts, likeliest first.

        A suspect scores 1 / rank in each alert that names it. One that is first in one alert and second in another
        scores 1.5, and so beats a suspect that is first in only one.
        """
        scores: defaultdict[Suspect, float] = defaultdict(float)
        mentions: Counter[Suspect] = Counter()
        for alert in self.alerts:
            for rank, suspect in enumerate(alert.suspects, 1):
                scores[suspect] += 1 / rank
                mentions[suspect] += 1
        likeliest = sorted(scores, key=lambda suspect: -scores[suspect])[:MAX_SUSPECTS]
        return [RankedSuspect(suspect.field, suspect.value, mentions[suspect]) for suspect in likeliest]

    def add(self, alert: Alert) -> None:
        """Add a new alert, and drop any earlier alert with its key, so that flapping does not grow the incident."""
        self.alerts = [*(earlier for earlier in self.alerts if earlier.key != alert.key), alert]


@dataclass(frozen=True)
class Notification:
    """A message for one receiver: an incident began, became more severe, or is over. It is stored in the outbox."""

    receiver: str
    incident: str  # the incident's id
    alerts: list[Alert]  # the alerts routed to this receiver; all have ended if the incident is over

    @property
    def is_firing(self) -> bool:
        return any(alert.is_firing for alert in self.alerts)


def find_incident(incidents: Sequence[Incident], alert: Alert, span: int) -> Incident | None:
    """Return the latest firing incident that a new alert belongs to, or None if the alert opens a new incident.

    An alert belongs to an incident of its own kind if its `window_end` is within `span` (inclusive) of the incident's
    `first_window_end`. With a span of 24 hours, a drift on Monday noon and a drop on Tuesday morning are one incident.
    A drop on Wednesday opens a new incident, unless an alert of the first one explains it (see `_explains`).
    """
    kind = _kind(alert)
    for incident in reversed(incidents):
        if incident.kind != kind or not incident.is_firing:
            continue
        is_near = abs(alert.window_end - incident.first_window_end) <= span
        if is_near or any(_explains(earlier, alert.key) for earlier in incident.alerts):
            return incident
    return None


def _kind(alert: Alert) -> str:
    """Return the kind of incident that an alert can belong to. Alerts of different kinds are never grouped."""
    if alert.model == NO_MODEL and alert.key.name == "RejectedEvents":
        return "rejects"
    if alert.key.experiment:
        # An experiment's alert is grouped with no other, so its kind is unique.
        return alert.id
    return "quality" if alert.key.version else "pipeline"


def _explains(earlier: Alert, later: AlertKey) -> bool:
    """Return whether a later alert only repeats what an earlier alert has said.

    Small segments, long windows and mature labels can take days to show a problem that is already known.
    """
    known = earlier.key
    if known.name == later.name == "MetricThreshold" or not earlier.is_firing:
        # One fixed limit does not explain another, and an ended alert explains no other alert. In both situations, only
        # a repeat of the same key is explained, and only if the earlier alert was a warning.
        return known == later and earlier.severity == "warning"
    if known.name == "NoOutcomes":
        return later.name in ("LabelCoverageDrop", "LateOutcomes")
    if known.name != "MetricDrop" or later.name == "MetricThreshold":
        return False
    covers_segment = not known.segment or (known.segment, known.value) == (later.segment, later.value)
    return known.version == later.version and covers_segment


def incidents_of(alerts: Iterable[Alert]) -> list[Incident]:
    """Gather alerts into their incidents, in the order in which each incident first appears among them."""
    by_incident: defaultdict[str, list[Alert]] = defaultdict(list)
    for alert in alerts:
        by_incident[alert.incident].append(alert)
    return [Incident.from_alerts(group) for group in by_incident.values()]
