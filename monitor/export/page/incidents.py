"""A model's alerts as one incident, since one cause usually raises several."""

from collections import Counter
from dataclasses import dataclass

from monitor.export.page.formats import instant
from monitor.report.schema import AlertReport

MAX_SUSPECTS = 5
_SEVERITIES = ("critical", "warning", "info")


@dataclass(frozen=True)
class Suspect:
    field: str
    value: str
    alerts: int  # how many name it


@dataclass(frozen=True)
class Incident:
    model: str | None
    alerts: list[AlertReport]  # the gravest first, and all traffic before its segments
    suspects: list[Suspect]

    @property
    def severity(self) -> str:
        return self.alerts[0]["severity"]

    @property
    def started(self) -> int:
        return min(instant(alert["started"]) for alert in self.alerts)

    @property
    def ended(self) -> int | None:
        ends = [instant(alert["ended"]) for alert in self.alerts if alert["ended"]]
        return max(ends) if len(ends) == len(self.alerts) else None


def firing_incidents(alerts: list[AlertReport]) -> list[Incident]:
    by_model: dict[str | None, list[AlertReport]] = {}
    for alert in alerts:
        if not alert["ended"]:
            by_model.setdefault(alert["model"], []).append(alert)
    return sorted(map(_incident, by_model.values()), key=lambda each: _SEVERITIES.index(each.severity))


def past_incidents(alerts: list[AlertReport]) -> list[Incident]:
    """Alerts of one model that overlapped are one. The latest first."""
    groups: list[list[AlertReport]] = []
    latest: dict[str | None, tuple[list[AlertReport], int]] = {}
    for alert in alerts:
        if alert["ended"]:
            start, end = instant(alert["started"]), instant(alert["ended"])
            group, until = latest.get(alert["model"], ([], start - 1))
            if start > until:
                groups.append(group := [])
            group.append(alert)
            latest[alert["model"]] = group, max(until, end)
    return [_incident(group) for group in reversed(groups)]


def _incident(alerts: list[AlertReport]) -> Incident:
    """A suspect ranks by its places in the alerts that name it."""
    weights: dict[tuple[str, str], float] = {}
    times: Counter[tuple[str, str]] = Counter()
    for alert in alerts:
        for place, each in enumerate(alert["suspects"], 1):
            suspect = each["field"], each["value"]
            weights[suspect] = weights.get(suspect, 0) + 1 / place
            times[suspect] += 1
    likeliest = sorted(weights, key=lambda suspect: -weights[suspect])[:MAX_SUSPECTS]
    ordered = sorted(alerts, key=lambda alert: (_SEVERITIES.index(alert["severity"]), bool(alert["segment"])))
    return Incident(alerts[0]["model"], ordered, [Suspect(*suspect, times[suspect]) for suspect in likeliest])
