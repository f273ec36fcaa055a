"""Applies the findings of checks to one model's alerts, which moves them from pending to firing to ended.

The engine hands the tracker each check's findings. The tracker keeps the alerts in their incidents, and asks the
router what the receivers must be sent about each incident. It reads no clock: every time is an argument.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from monitor.alerting.alert import Alert, PendingAlert, fire
from monitor.alerting.incidents import Incident, find_incident
from monitor.alerting.notification_log import Due, Router
from monitor.checks.findings import (
    INPUT_ALERTS,
    AlertKey,
    Breach,
    Ending,
    Finding,
    Firing,
    FiringAlert,
    Recovered,
    StillBreached,
)
from monitor.core.times import DAY, MAX_TIME, MIN_TIME


class TrackerState(Struct):
    """What a tracker stores between runs."""

    incidents: list[Incident] = []
    """The incidents that are firing, and those that are over but whose end a receiver has yet to be sent."""
    pending: list[PendingAlert] = []
    latest_window_ends: list[tuple[AlertKey, int]] = field(default_factory=list, name="seen_until")
    """For each alert key, the `window_end` of the latest finding applied. It is kept while an older one could come."""
    rolled_back: list[str] = []
    """The versions that stopped serving while one of their alerts was firing."""


class AlertTracker:
    """The state machine of one model's alerts, or of the daemon's own. It changes `state` in place.

    `incident_span` is how far apart two alerts' `window_end`s may be for the alerts to share an incident. `day` is
    the model's `Timing.day`. The model's `tags` replace those of its stored alerts, which then reach their new team.
    """

    def __init__(
        self,
        model: str,
        state: TrackerState,
        incident_span: int,
        router: Router,
        day: int = DAY,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._model = model
        self._state = state
        self._incident_span = incident_span
        self._router = router
        self._day = day
        self._tags = tags
        if tags is not None:
            self.revise(lambda alert: replace(alert, tags=dict(tags)))

    @property
    def firing_alerts(self) -> dict[AlertKey, Alert]:
        return {alert.key: alert for incident in self._state.incidents for alert in incident.alerts if alert.is_firing}

    @property
    def firing(self) -> Firing:
        """What the checks need to know of the firing alerts."""
        return {key: _for_checks(alert) for key, alert in self.firing_alerts.items()}

    def record(
        self,
        findings: Iterable[Finding],
        clock: int,
        retired: Mapping[str, int],
        mature_until: int,
        withdrawn: Collection[str] = (),
    ) -> list[Alert]:
        """Apply the findings of one check, and return the alerts that ended.

        Args:
            findings: A pending alert that gets no `Breach` among these is forgotten.
            clock: The time of the check, on the model's clock.
            retired: For each version that no longer serves, the event time at which it stopped.
            mature_until: No later finding will be based on data that ends before this event time.
            withdrawn: The retired versions whose traffic went back to an older version.
        """
        state = self._state
        # The alerts that were firing before this check. Each stays here, in its latest state, also once it ends.
        alerts = self.firing_alerts
        finished_versions = self._update_finished_versions(alerts.values(), retired, mature_until, withdrawn)
        for key, alert in alerts.items():
            version = key.version or ""
            if version in finished_versions or (version in retired and key.name in INPUT_ALERTS):
                alerts[key] = self._store(alert.as_ended(clock, "retired"))

        pending_since, state.pending = dict(state.pending), []
        latest_window_ends = dict(state.latest_window_ends)
        doubled: set[str] = set()
        for finding in findings:
            key = finding.key
            # When maturity is first learned, a window steps back in time. Its old data must not alert a second time.
            if finding.window_end < latest_window_ends.get(key, MIN_TIME) or key.version in finished_versions:
                continue
            if isinstance(finding, Recovered):
                alerts[key] = self._store(_recover(alerts[key], finding, clock))
            elif key in alerts or isinstance(finding, StillBreached):
                if alerts[key].recovering_since is not None:
                    alerts[key] = self._store(replace(alerts[key], recovering_since=None))
                if isinstance(finding, StillBreached) and finding.is_much_worse and alerts[key].values:
                    doubled.add(alerts[key].id)
                if isinstance(finding, StillBreached) and finding.evidence:
                    alerts[key] = self._store(alerts[key].with_evidence(finding.evidence, finding.window_end))
            elif finding.window_end > retired.get(key.version or "", MAX_TIME):
                # The window reaches past the time at which the version stopped serving.
                continue
            elif clock - pending_since.get(key, clock) < finding.for_duration:
                state.pending.append(PendingAlert(key, pending_since.get(key, clock)))
                continue
            else:
                self._add(fire(self._model, finding, clock, self._tags))
            latest_window_ends[key] = finding.window_end

        for incident in state.incidents:
            if doubled and any(alert.id in doubled for alert in incident.alerts):
                incident.worsen(doubled, clock, self._day)
        state.latest_window_ends = [
            (key, window_end) for key, window_end in latest_window_ends.items() if mature_until < window_end < MAX_TIME
        ]
        self._drop_closed_incidents()
        return [alert for alert in alerts.values() if not alert.is_firing]

    def end(self, keys: Iterable[AlertKey], clock: int, ending: Ending) -> list[Alert]:
        """End the firing alerts with these keys, and return them. Pending alerts keep their waiting time."""
        firing = self.firing_alerts
        ended = [self._store(firing[key].as_ended(clock, ending)) for key in keys]
        self._drop_closed_incidents()
        return ended

    def revise(self, change: Callable[[Alert], Alert]) -> None:
        """Replace each alert of the stored incidents with what `change` returns for it."""
        for incident in self._state.incidents:
            incident.alerts = [*map(change, incident.alerts)]

    def restate(self, breaches: Iterable[Breach]) -> None:
        """Give the firing alerts of these breaches the breaches' summaries and models. That notifies nobody again."""
        firing = self.firing_alerts
        for breach in breaches:
            if breach.key in firing:
                self._store(replace(firing[breach.key], summary=breach.summary, models=breach.models))

    def amend(self, alert: Alert) -> None:
        """Replace a firing alert with a copy that has other slices or examples."""
        self._store(alert)

    def rewind(self, now: int) -> None:
        """Move every time back to at most `now`, after a wrong system clock had moved it into the future.

        Firing alerts stay. They end when a check under the right clock finds them recovered.
        """
        self._state.pending, self._state.latest_window_ends = [], []
        for incident in self._state.incidents:
            incident.first_window_end = min(incident.first_window_end, now)
            incident.worsened_at = min(incident.worsened_at, now)
            incident.alerts = [_rewound(alert, now) for alert in incident.alerts]

    def notify(self, clock: int) -> Due:
        """Return the notifications that are due at `clock`. They are logged as sent, so the caller must store them."""
        return self._router.for_incidents(self._state.incidents, clock, self._day)

    def _add(self, alert: Alert) -> None:
        """Put a new alert into the incident that it belongs to, or into a new one."""
        if incident := find_incident(self._state.incidents, alert, self._incident_span, self._day):
            incident.add(replace(alert, incident=incident.id))
        else:
            self._state.incidents.append(Incident.from_alerts([replace(alert, incident=alert.id)]))

    def _store(self, changed: Alert) -> Alert:
        """Replace the stored alert that has the same id with `changed`, and return `changed`."""
        for incident in reversed(self._state.incidents):
            for position, alert in enumerate(incident.alerts):
                if alert.id == changed.id:
                    incident.alerts[position] = changed
                    return changed
        return changed

    def _drop_closed_incidents(self) -> None:
        self._state.incidents = [
            incident for incident in self._state.incidents if incident.is_firing or self._router.owes_end(incident)
        ]

    def _update_finished_versions(
        self, firing: Iterable[Alert], retired: Mapping[str, int], mature_until: int, withdrawn: Collection[str]
    ) -> set[str]:
        """Note which versions were rolled back, and return all the retired versions that need no more alerts.

        A version that stopped serving while one of its alerts fired was rolled back: someone has dealt with it. If
        the alert is one that needs no labels, it shows a rollback only when an older version took over, because a newer
        version's scores often differ anyway.

        Any other retired version is checked until its last prediction is mature. Otherwise a model that is retrained
        daily, with labels that take longer, would never be checked.
        """
        rolled_back = retired.keys() & self._state.rolled_back
        for alert in firing:
            version = alert.key.version or ""
            fired_while_serving = alert.started <= retired.get(version, MIN_TIME)
            if fired_while_serving and (version in withdrawn or alert.key.name not in INPUT_ALERTS):
                rolled_back.add(version)
        matured = {version for version, retired_at in retired.items() if retired_at < mature_until}
        self._state.rolled_back = sorted(rolled_back - matured)
        return rolled_back | matured


def _for_checks(alert: Alert) -> FiringAlert:
    if not (values := alert.values):
        return FiringAlert(alert.key, alert.window_end, alert.size)
    return FiringAlert(alert.key, alert.window_end, alert.size, values.latest, values.announced_size, values.window_end)


def _rewound(alert: Alert, now: int) -> Alert:
    if values := alert.values:
        latest = dataclasses.replace(values.latest, onset=min(values.latest.onset, now))
        values = replace(values, latest=latest, window_end=min(values.window_end, now))
    started, window_end = min(alert.started, now), min(alert.window_end, now)
    alert = replace(alert, recovering_since=None, searched_until=None)
    return replace(alert, started=started, window_end=window_end, values=values)


def _recover(alert: Alert, finding: Recovered, clock: int) -> Alert:
    """Return the alert as recovering, or as ended if the data has been normal for the finding's `for_duration`."""
    since = finding.window_end if alert.recovering_since is None else alert.recovering_since
    alert = replace(alert, recovering_since=since)
    if finding.window_end - since >= finding.for_duration:
        return alert.as_ended(clock, finding.ending)
    return alert
