"""Groups alerts into incidents, and ranks each incident's alerts and suspects.

One cause usually raises several alerts: a broken feature drifts, the predictions drift, and later the metrics drop. An
incident holds such alerts of one model, so that people are notified once and not once for each alert.

The tracker decides an alert's incident once, when it fires (`find_incident`), and the alert carries that incident's id
from then on. Notifications, the report and the page therefore all show the same incidents.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from typing import Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from monitor.alerting.alert import NO_MODEL, Alert
from monitor.checks.findings import Suspect
from monitor.checks.suspects import MAX_SUSPECTS, MAX_SUSPECTS_IN_SUMMARY
from monitor.config.limits import AlertSeverity

SEVERITY_ORDER: tuple[AlertSeverity, ...] = ("critical", "warning", "info")
DRIFT_ALERTS = ("PredictionDrift", "LabelDrift", "FeatureDrift")
ALERT_ORDER = (
    "MetricDrop",
    "MetricThreshold",
    "NoPredictions",
    "FeatureBroken",
    "EarlyDrop",
    "EstimatedDrop",
    "NoOutcomes",
    "LabelCoverageDrop",
    "RejectedEvents",
    "LateOutcomes",
    "LowDiskSpace",
    "ConfigFileError",
    "SampleRatioMismatch",
    "MetricDecay",
    "ExperimentDecided",
    *DRIFT_ALERTS,
)
"""Every alert's name, starting with the alert that tells a reader most about the harm done."""
BROKEN = "broken"
"""The value under which a FeatureBroken alert's feature is a likely cause."""
ALSO_WORSE = 1.5
"""When one alert has doubled, the others that have grown by this factor count as much worse too."""

NotificationStatus = Literal["firing", "worse", "resolved"]
"""An incident began, is announced again, or is over."""
Reason = Literal["critical", "doubled", "cause"]
"""Why an incident is announced again: a critical alert joined its warnings, a change doubled, or a cause was found."""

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


def best_located(alerts: Iterable[Alert]) -> Alert | None:
    """Return the alert whose worst slice has the fields that most metrics agree on, or else one that has examples.

    Among equals, the most important alert is chosen.
    """
    ranked = by_importance(alert for alert in alerts if alert.slices or alert.examples)
    fields = {alert.id: frozenset(alert.slices[0].filters if alert.slices else ()) for alert in ranked}
    votes = Counter(each for each, _ in {(fields[alert.id], alert.key.metric) for alert in ranked} if each)
    return max(ranked, key=lambda alert: votes[fields[alert.id]], default=None)


def worst_slice(alerts: Iterable[Alert]) -> tuple[Suspect, ...]:
    """Return the conditions of the slice that a notification of these alerts names, if any."""
    located = best_located(alerts)
    return located.slices[0].where if located and located.slices else ()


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
    worsenings: int = 0  # how often it has been found much worse
    worsened_at: int = 0  # when the last of those began, on the model's clock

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
        return rank_suspects(self.alerts)

    def add(self, alert: Alert) -> None:
        """Add a new alert, and drop any earlier alert with its key, so that flapping does not grow the incident."""
        self.alerts = [*(earlier for earlier in self.alerts if earlier.key != alert.key), alert]

    def worsen(self, doubled: Collection[str], clock: int, day: int) -> None:
        """Note that the alerts with the ids `doubled` are much worse, and take every alert's size as announced.

        One fall shows in several metrics, and in some only hours later. So all that doubles within a `day` of the first
        is one worsening, which a receiver is sent once.
        """
        if not self.worsenings or clock - self.worsened_at > day:
            self.worsenings, self.worsened_at = self.worsenings + 1, clock
        for at, alert in enumerate(self.alerts):
            if alert.is_firing and (values := alert.values):
                size, announced = values.latest.size, values.announced_size
                if alert.id in doubled:
                    size = max(size, 2 * announced)
                worsening = self.worsenings if size >= ALSO_WORSE * announced else alert.worsening
                values = replace(values, announced_size=max(size, announced))
                # A deeper fall may be in another slice.
                searched_until = None if worsening > alert.worsening else alert.searched_until
                self.alerts[at] = replace(alert, values=values, worsening=worsening, searched_until=searched_until)


def rank_suspects(alerts: Sequence[Alert]) -> list[RankedSuspect]:
    """Return the `MAX_SUSPECTS` likeliest suspects of all the alerts, likeliest first.

    A suspect scores 1 / rank in each alert that names it. One that is first in one alert and second in another scores
    1.5, and so beats a suspect that is first in only one. Beside a drop, the suspects of drift are left out, since
    what has drifted need not be where the loss is.
    """
    if any(alert.key.name == "MetricDrop" for alert in alerts):
        alerts = [alert for alert in alerts if alert.key.name not in DRIFT_ALERTS]
    scores: defaultdict[Suspect, float] = defaultdict(float)
    mentions: Counter[Suspect] = Counter()
    for alert in alerts:
        for rank, suspect in enumerate(alert.suspects, 1):
            scores[suspect] += 1 / rank
            mentions[suspect] += 1
    likeliest = sorted(scores, key=lambda suspect: -scores[suspect])[:MAX_SUSPECTS]
    return [RankedSuspect(suspect.field, suspect.value, mentions[suspect]) for suspect in likeliest]


def likely_causes(alerts: Iterable[Alert]) -> list[Suspect]:
    """Return the segments and feature values that clearly hold the added loss, and then the broken features."""
    ranked = by_importance(alerts)
    broken = [Suspect(alert.key.feature or "", BROKEN) for alert in ranked if alert.key.name == "FeatureBroken"]
    return [*(cause for alert in ranked for cause in alert.causes), *broken]


def page_is_over(alerts: Iterable[Alert], time: int, day: int) -> bool:
    """Return whether the critical alerts among these are to be reported as over, even if a warning still fires.

    Alerts with one cause end within hours of each other, so the warnings get a `day` to end too, and one message then
    covers them all. There is no such wait once a drop has persisted, since its cause will not go away soon.
    """
    critical = [alert for alert in alerts if alert.severity == "critical"]
    ends = [alert.ended for alert in critical if alert.ended is not None]
    if not critical or len(ends) < len(critical):
        return False
    return time - max(ends) >= day or any(alert.ending == "persisted" for alert in critical)


@dataclass(frozen=True)
class Notification:
    """A message for one receiver: an incident began, is announced again, or is over. It is stored in the outbox."""

    receiver: str
    incident: str  # the incident's id
    alerts: list[Alert]  # the alerts routed to this receiver; all have ended if the incident is over
    reason: Reason | None = None  # why the incident is announced again
    pages: int = 1  # how many pages a paging service has for the incident. A firing message is about the last
    still_firing: list[Alert] = dataclass_field(default_factory=list)  # the warnings that outlast the end of a page

    @property
    def is_firing(self) -> bool:
        return any(alert.is_firing for alert in self.alerts)

    @property
    def status(self) -> NotificationStatus:
        if not self.is_firing:
            return "resolved"
        return "worse" if self.reason else "firing"

    @property
    def ranked_alerts(self) -> list[Alert]:
        """The alerts by importance. Within a severity, those that the message is about come first."""

        def rank(alert: Alert) -> tuple[int, bool, int]:
            worsening = alert.worsening if self.reason == "doubled" else 0
            return SEVERITY_ORDER.index(alert.severity), alert.ending != "persisted", -worsening

        return sorted(by_importance(self.alerts), key=rank)

    @property
    def further_suspects(self) -> list[Suspect]:
        """The likely causes and the suspects, one for each field that the leading alert's summary does not name."""
        named = self._fields_of_summary
        suspects = [Suspect(each.field, each.value) for each in rank_suspects(self.alerts)]
        by_field: dict[str, Suspect] = {}
        for suspect in (*likely_causes(self.alerts), *suspects):
            if suspect.field not in named:
                by_field.setdefault(suspect.field, suspect)
        return list(by_field.values())[:MAX_SUSPECTS]

    @property
    def named_fields(self) -> set[str]:
        """The features and segment fields that even the shortest form of this message names."""
        return self._fields_of_summary | {each.field for each in (*self.further_suspects, *worst_slice(self.alerts))}

    @property
    def _fields_of_summary(self) -> set[str]:
        lead = self.ranked_alerts[0]
        fields = {suspect.field for suspect in lead.suspects[:MAX_SUSPECTS_IN_SUMMARY]}
        return fields | {lead.key.feature} if lead.key.feature else fields


def find_incident(incidents: Sequence[Incident], alert: Alert, span: int, day: int) -> Incident | None:
    """Return the latest firing incident that a new alert belongs to, or None if the alert opens a new incident.

    An alert belongs to an incident of its own kind if its `window_end` is within `span` (inclusive) of the incident's
    `first_window_end`. With a span of 24 hours, a drift on Monday noon and a drop on Tuesday morning are one incident.
    A drop on Wednesday opens a new incident, unless an alert of the first one explains it (see `_explains`). A critical
    alert never joins an incident whose page is over.
    """
    kind = _kind(alert)
    for incident in reversed(incidents):
        if incident.kind != kind or not incident.is_firing:
            continue
        if alert.severity == "critical" and page_is_over(incident.alerts, alert.started, day):
            continue
        is_near = kind == "decay" or abs(alert.window_end - incident.first_window_end) <= span
        if is_near or any(_explains(earlier, alert, span) for earlier in incident.alerts):
            return incident
    return None


def _kind(alert: Alert) -> str:
    """Return the kind of incident that an alert can belong to. Alerts of different kinds are never grouped."""
    if alert.model == NO_MODEL and alert.key.name == "RejectedEvents":
        return "rejects"
    if alert.file:
        return f"file {alert.file}"
    if alert.key.experiment:
        # An experiment's alert is grouped with no other, so its kind is unique.
        return alert.id
    if alert.key.name == "MetricDecay":
        return "decay"
    return "quality" if alert.key.version or alert.key.name == "EarlyDrop" else "pipeline"


def _explains(earlier: Alert, alert: Alert, span: int) -> bool:
    """Return whether a later alert only repeats what an earlier alert has said.

    Small segments, long windows and mature labels can take days to show a problem that is already known.
    """
    known, later = earlier.key, alert.key
    began = earlier.window_end if earlier.onset is None else earlier.onset
    if known.name == later.name == "MetricThreshold" or not earlier.is_firing:
        # One fixed limit does not explain another, and an ended alert explains no other alert. In both situations, only
        # a repeat of the same key is explained, and only if the earlier alert was a warning.
        return known == later and earlier.severity == "warning"
    if known.name == "NoOutcomes":
        return later.name in ("LabelCoverageDrop", "LateOutcomes")
    if (known.name, later.name) == ("FeatureDrift", "FeatureBroken"):
        return (known.version, known.feature) == (later.version, later.feature)
    if (known.name, later.name) == ("FeatureBroken", "MetricDrop"):
        # The two began together if the drop's onset is near the feature's, however long the drop took to show.
        return alert.onset is not None and abs(alert.onset - began) <= span
    if known.name == "EarlyDrop" and later.name in ("EarlyDrop", "MetricDrop"):
        # The onset is an estimate, so the drop may show in somewhat older data.
        is_same_traffic = None in (known.version, later.version) or known.version == later.version
        return is_same_traffic and alert.window_end >= began - (earlier.window_end - began) // 2 - span
    if known.name != "MetricDrop" or later.name == "MetricThreshold":
        return False
    covers_segment = not known.segment or (known.segment, known.value) == (later.segment, later.value)
    # A drop in one segment shows in all traffic too, in the end. That alert then has the segment as a main suspect.
    is_traced_to_segment = (
        later.name == "MetricDrop" and Suspect(known.segment or "", known.value or "") in alert.suspects[:2]
    )
    return known.version == later.version and (covers_segment or is_traced_to_segment)


def incidents_of(alerts: Iterable[Alert]) -> list[Incident]:
    """Gather alerts into their incidents, in the order in which each incident first appears among them."""
    by_incident: defaultdict[str, list[Alert]] = defaultdict(list)
    for alert in alerts:
        by_incident[alert.incident].append(alert)
    return [Incident.from_alerts(group) for group in by_incident.values()]
