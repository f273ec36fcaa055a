"""Sums up a replay's incidents, to answer "how often would I have been woken?".

An incident counts if a receiver with no `match` would have been notified of it. An experiment's verdict is no fault,
and does not count. The terminal and the page both show this summary.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from monitor.alerting.incidents import SEVERITY_ORDER, Incident, incidents_of
from monitor.alerting.notification_log import NotificationRecord
from monitor.config.limits import AlertSeverity
from monitor.core.times import DAY, MAX_TIME, MIN_TIME, about
from monitor.engine.engine import Engine
from monitor.experiments.experiment_set import DECIDED_ALERT

MONTH = 30 * DAY
"""The unit of the rates. A shorter replay gets no rate, since one incident in an hour does not mean 720 a month."""


class NotifiedIncident(NamedTuple):
    incident: Incident
    notifications: list[NotificationRecord]  # oldest first

    @property
    def severity(self) -> AlertSeverity:
        """The highest severity that was sent while it fired. An alert that came and went in one check sends none."""
        return min(
            (sent.severity for sent in self.notifications if sent.status != "resolved"), key=SEVERITY_ORDER.index
        )


@dataclass(frozen=True)
class IncidentSummary:
    incidents: list[NotifiedIncident]  # oldest first
    span: int  # from the first prediction of any model to the last, or 0 without timestamps

    @property
    def notifications(self) -> int:
        return sum(len(each.notifications) for each in self.incidents)

    @property
    def headline(self) -> str:
        """A sentence such as "3 incidents in 60 days, 1 critical: 1.5 a month, 0.5 critical."."""
        count, critical = len(self.incidents), sum(each.severity == "critical" for each in self.incidents)
        length = f"{round(self.span / DAY):,} days" if self.span >= 2 * DAY else about(self.span)
        period = f" in {length}" if self.span else ""
        if not count:
            return f"No incident would have notified{period}."
        text = f"{count:,} {'incident' if count == 1 else 'incidents'}{period}, {critical:,} critical"
        if self.span < MONTH:
            return f"{text}."
        return f"{text}: {self._monthly(count)} a month, {self._monthly(critical)} critical."

    def _monthly(self, count: int) -> str:
        rate = count * MONTH / self.span
        return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


def summarize_incidents(engine: Engine) -> IncidentSummary:
    """Sums up the incidents of an engine that has finished a replay."""
    sent: defaultdict[str, list[NotificationRecord]] = defaultdict(list)
    for record in engine.alerting.notification_history:
        sent[record.incident].append(record)
    incidents = incidents_of(alert for alert in engine.alerts if alert.key.name != DECIDED_ALERT)
    notified = [NotifiedIncident(incident, sent[incident.id]) for incident in incidents if incident.id in sent]
    activities = [model.aggregator.activity for model in engine.models.values()]
    first = min((activity.first for activity in activities), default=MAX_TIME)
    last = max((activity.last for activity in activities), default=MIN_TIME)
    return IncidentSummary(notified, span=max(last - first, 0))
