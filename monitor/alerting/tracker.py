"""The life of a model's alerts: pending, firing, ended."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from monitor.alerting.alert import NO_MODEL, Alert, alert_id
from monitor.alerting.incidents import Incident, Notification, Router
from monitor.checks.findings import AlertKey, Breach, Ending, Finding, Firing, FiringAlert, Recovered, StillBreached
from monitor.core.times import MAX_TIME, MIN_TIME

OF_INPUTS = ("FeatureDrift", "PredictionDrift", "EstimatedDrop")
OF_OUTCOMES = ("MetricDrop", "LabelDrift", "LabelCoverageDrop")
"""The alerts that rest on each of the two baselines."""


@dataclass
class TrackerState:
    incidents: list[Incident] = field(default_factory=list)
    pending: list[tuple[AlertKey, int]] = field(default_factory=list)  # since when
    seen_until: list[tuple[AlertKey, int]] = field(default_factory=list)
    rolled_back: list[str] = field(default_factory=list)  # versions that retired while an alert of theirs fired


class AlertTracker:
    def __init__(self, model: str, state: TrackerState, incident_span: int) -> None:
        """An alert on data over `incident_span` from where an incident began is news, unless that explains it."""
        self._model = model
        self._state = state
        self._incident_span = incident_span

    @property
    def firing(self) -> Firing:
        """What the checks need to know of the firing alerts."""
        return {key: FiringAlert(key, alert.window_end, alert.size) for key, alert in self.firing_alerts.items()}

    @property
    def firing_alerts(self) -> dict[AlertKey, Alert]:
        return {a.key: a for incident in self._state.incidents for a in incident.alerts if a.ended is None}

    def record(
        self,
        findings: Iterable[Finding],
        clock: int,
        retired: Mapping[str, int],
        settled: int,
        withdrawn: Collection[str] = (),
    ) -> list[Alert]:
        """Returns the alerts that ended. No later finding will rest on data that ends before `settled`."""
        state, firing = self._state, self.firing_alerts
        closed = self._retire(clock, retired, settled, withdrawn)
        pending, state.pending = dict(state.pending), []
        seen_until = dict(state.seen_until)
        for finding in findings:
            key = finding.key
            # When maturity is first learned, a window steps back in time. It must not tell the same story twice.
            if finding.window_end < seen_until.get(key, MIN_TIME) or key.version in closed:
                continue
            if isinstance(finding, Recovered):
                _clear(firing[key], finding, clock)
            elif key in firing or isinstance(finding, StillBreached):
                firing[key].clear_since = None
            elif finding.window_end > retired.get(key.version or "", MAX_TIME):
                continue
            elif clock - pending.get(key, clock) < finding.for_duration:
                state.pending.append((key, pending.get(key, clock)))
                continue
            else:
                self._fire(finding, clock)
            seen_until[key] = finding.window_end
        state.seen_until = [(key, until) for key, until in seen_until.items() if settled < until < MAX_TIME]
        self._drop_closed_incidents()
        return [alert for alert in firing.values() if alert.ended is not None]

    def end(self, keys: Iterable[AlertKey], clock: int, ending: Ending) -> list[Alert]:
        """Ends the firing alerts of these keys, and returns them. Pending alerts keep their waiting time."""
        alerts = [self.firing_alerts[key] for key in keys]
        for alert in alerts:
            _end(alert, clock, ending)
        self._drop_closed_incidents()
        return alerts

    def rewind(self, now: int) -> None:
        """Firing alerts stay, and end when a check under the right clock finds them over."""
        self._state.pending, self._state.seen_until = [], []
        for incident in self._state.incidents:
            incident.opened = min(incident.opened, now)
            for alert in incident.alerts:
                alert.started, alert.window_end, alert.clear_since = (
                    min(alert.started, now),
                    min(alert.window_end, now),
                    None,
                )

    def notices(self, audience: Router) -> list[Notification]:
        """What the receivers have yet to hear. They are taken to be told."""
        return [notice for incident in self._state.incidents for notice in incident.notices(audience)]

    def _drop_closed_incidents(self) -> None:
        self._state.incidents = [incident for incident in self._state.incidents if incident.is_firing or incident.told]

    def _retire(self, clock: int, retired: Mapping[str, int], settled: int, withdrawn: Collection[str]) -> set[str]:
        """Ends the alerts of the versions that need no more checks, and returns those versions.

        One that was withdrawn under an alert is dealt with. One that was replaced before its labels came is still
        checked until its last prediction is mature: a model that is retrained daily would otherwise never be. Its
        successor's scores often differ, so an alert that needs no labels counts only if an older version took over.
        """
        firing = [(alert.key.version or "", alert) for alert in self.firing_alerts.values()]
        rolled_back = {
            version
            for version, alert in firing
            if alert.started <= retired.get(version, MIN_TIME)
            and (version in withdrawn or alert.key.name not in OF_INPUTS)
        }
        rolled_back |= retired.keys() & self._state.rolled_back
        matured = {version for version, since in retired.items() if since < settled}
        self._state.rolled_back = sorted(rolled_back - matured)
        for version, alert in firing:
            if version in rolled_back | matured or (version in retired and alert.key.name in OF_INPUTS):
                _end(alert, clock, "retired")
        return rolled_back | matured

    def _fire(self, breach: Breach, clock: int) -> None:
        key, incidents = breach.key, self._state.incidents
        identity = alert_id(self._model, key, clock, breach.window_end)
        alert = Alert(identity, self._model, key, clock, breach.severity, breach.summary, breach.suspects)
        alert.window_end, alert.size = breach.window_end, breach.size
        # News of an experiment belongs with nothing else.
        kind = identity if key.experiment else "quality" if key.version else "pipeline"
        if self._model == NO_MODEL and key.name == "RejectedEvents":
            kind = "rejects"
        joinable = [
            incident
            for incident in incidents
            if incident.kind == kind and incident.is_firing
            if abs(breach.window_end - incident.opened) <= self._incident_span
            or any(_explains(earlier, key) for earlier in incident.alerts)
        ]
        if not joinable:
            incidents.append(Incident(identity, kind, breach.window_end))
        (joinable or incidents)[-1].add(alert)


def _explains(alert: Alert, later: AlertKey) -> bool:
    """Thin segments, long windows and mature labels can take days to show what is already known."""
    known = alert.key
    if known.name == later.name == "MetricThreshold" or alert.ended is not None:
        return known == later and alert.severity == "warning"
    if known.name == "NoOutcomes":
        return later.name in ("LabelCoverageDrop", "LateOutcomes")
    same_place = not known.segment or (known.segment, known.value) == (later.segment, later.value)
    measured = known.name == "MetricDrop" and known.version == later.version and same_place
    return measured and later.name != "MetricThreshold"


def _clear(alert: Alert, finding: Recovered, clock: int) -> None:
    alert.clear_since = finding.window_end if alert.clear_since is None else alert.clear_since
    if finding.window_end - alert.clear_since >= finding.for_duration:
        _end(alert, clock, finding.ending)


def _end(alert: Alert, clock: int, ending: Ending) -> None:
    alert.ended, alert.ending = clock, ending
