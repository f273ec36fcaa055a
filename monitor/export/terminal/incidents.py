"""Lays out the report's incidents for a terminal. Both the overview and the full report start with them."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import cast

from rich.console import Group, RenderableType
from rich.padding import Padding

from monitor.alerting.incidents import ALERT_ORDER, DRIFT_ALERTS, SEVERITY_ORDER
from monitor.alerting.templates import GROWN, REASONS_IN_BRIEF, values_sentence
from monitor.core.times import from_datetime
from monitor.experiments.experiment_set import DECIDED_ALERT
from monitor.export.format import SEVERITY_COLOURS, listed, literal, number, plural, readable_id
from monitor.export.terminal.context import Context
from monitor.report.schema import AlertReport, NotificationReport, Report, SliceReport

MAX_DESCRIBED, MAX_LISTED = 2, 6
"""The overview describes the most important incidents in a few lines each, and gives some more a line each."""
MAX_IN_FULL = 50
MAX_ALERTS_IN_FULL = 20
HEADINGS = {"critical": "Critical", "warning": "Warning", "info": "Notice"}


@dataclass(frozen=True)
class ReportedIncident:
    """The alerts of one incident, the most important first, with the incident's notifications."""

    alerts: list[AlertReport]
    sent: list[NotificationReport]
    severity: str

    @property
    def model(self) -> str | None:
        return self.alerts[0]["model"]

    @property
    def started(self) -> str:
        return min((alert["started"] for alert in self.alerts), key=_instant)

    @property
    def ended(self) -> str | None:
        ends = [alert["ended"] for alert in self.alerts if alert["ended"]]
        return max(ends, key=_instant) if len(ends) == len(self.alerts) else None


def reported_incidents(report: Report, is_replay: bool) -> list[ReportedIncident]:
    """Groups the alerts into incidents, the most important first. An experiment's verdict is not an incident.

    A daemon's incidents are judged by what is firing now. A replay's are judged by the worst that was sent.
    """
    # The report of an earlier release's daemon has no notifications, and does not name an alert's incident.
    sent, members = defaultdict(list), defaultdict(list)
    for notification in report.get("notifications", []):
        sent[notification["incident"]].append(notification)
    for alert in report["alerts"]:
        if alert["name"] != DECIDED_ALERT:
            members[alert.get("incident", alert["id"])].append(alert)

    incidents = []
    for identity, alerts in members.items():
        alerts.sort(key=lambda alert: (not is_replay and bool(alert["ended"]), *_importance(alert)))
        notified = [each["severity"] for each in sent[identity] if is_replay and each["status"] != "resolved"]
        severity = min(notified or [alerts[0]["severity"]], key=_severity_rank)
        incidents.append(ReportedIncident(alerts, sent[identity], severity))

    def importance(incident: ReportedIncident) -> tuple[bool, int, bool, int]:
        has_ended = incident.ended is not None
        return has_ended and not is_replay, _severity_rank(incident.severity), has_ended, -_instant(incident.started)

    return sorted(incidents, key=importance)


def _instant(time: str) -> int:
    return from_datetime(datetime.fromisoformat(time))


def _severity_rank(severity: str) -> int:
    return [*map(str, SEVERITY_ORDER)].index(severity)


def _importance(alert: AlertReport) -> tuple[float, ...]:
    """Ranks an alert as a notification does. Among equals, the alert that lasted longest comes first."""
    name, started = alert["name"], _instant(alert["started"])
    name_rank = ALERT_ORDER.index(name) if name in ALERT_ORDER else len(ALERT_ORDER)
    duration_rank = (1, started - _instant(alert["ended"])) if alert["ended"] else (0, started)
    return _severity_rank(alert["severity"]), name in DRIFT_ALERTS, bool(alert["segment"]), name_rank, *duration_rank


def in_brief(incidents: list[ReportedIncident], context: Context) -> Iterator[RenderableType]:
    """Yields the count of the incidents, and then the most important of them."""
    yield from _count(incidents, context)
    shown = [incident for incident in incidents if incident.sent or not context.replay]
    for position, incident in enumerate(shown[: MAX_DESCRIBED + MAX_LISTED]):
        if position < MAX_DESCRIBED and (context.replay or not incident.ended):
            yield _heading(incident, context)
            yield _indented(*_description(incident))
            yield from _rows_command(incident, context)
        else:
            yield _heading(incident, context, f": {incident.alerts[0]['name']}")
    if (hidden := len(shown) - MAX_DESCRIBED - MAX_LISTED) > 0:
        yield f"And {plural(hidden, 'more incident')}; see --full."


def in_full(incidents: list[ReportedIncident], context: Context) -> Iterator[RenderableType]:
    """Yields the count, and then each incident with its alerts and notifications. A replay's are in order of time."""
    yield from _count(incidents, context)
    shown = incidents[:MAX_IN_FULL]
    if len(incidents) > len(shown):
        yield f"The {MAX_IN_FULL} most important incidents follow; --json has them all."
    if context.replay:
        shown.sort(key=lambda incident: _instant(incident.started))
    for incident in shown:
        lines = [line for alert in incident.alerts[:MAX_ALERTS_IN_FULL] for line in _alert_lines(alert)]
        if (hidden := len(incident.alerts) - MAX_ALERTS_IN_FULL) > 0:
            lines.append(literal(f"And {plural(hidden, 'more alert')}; see --json."))
        yield from ("", _heading(incident, context), _indented(*lines, *map(literal, _evidence(incident))))
        yield from _rows_command(incident, context)


def _count(incidents: list[ReportedIncident], context: Context) -> Iterator[RenderableType]:
    if not (replay := context.replay):
        ended = sum(incident.ended is not None for incident in incidents)
        firing = (
            f"{plural(len(incidents) - ended, 'incident')} firing" if len(incidents) > ended else "No alert is firing"
        )
        yield literal(f"{firing}. {plural(ended, 'incident')} ended earlier." if ended else f"{firing}.", "bold")
        return
    line = literal(replay.headline, "bold")
    if replay.incidents:
        line.append(f" {plural(replay.notifications, 'notification')} would have been sent.", "not bold")
    yield line
    if unnotified := sum(not incident.sent for incident in incidents):
        yield f"{plural(unnotified, 'more incident')} began and ended within one check, too briefly to notify."
    yield from (literal(reason, "yellow") for reason in context.unjudged)


def _heading(incident: ReportedIncident, context: Context, suffix: str = "") -> RenderableType:
    if incident.ended:
        when = f"{incident.started} to {incident.ended}"
        if any(alert["ending"] == "persisted" for alert in incident.alerts):
            when += ", not recovered"
    elif context.replay:
        when = f"from {incident.started}, still firing at the end"
    else:
        is_silenced = all(alert["silenced"] for alert in incident.alerts if not alert["ended"])
        when = f"firing since {incident.started}{' (silenced)' if is_silenced else ''}"
    is_past = incident.ended and not context.replay
    text = f"{HEADINGS[incident.severity]} on {incident.model or 'the monitor'}, {when}{suffix}"
    return literal(text, "" if is_past else f"bold {SEVERITY_COLOURS[incident.severity]}")


def _indented(*lines: RenderableType) -> RenderableType:
    return Padding(Group(*lines), (0, 0, 0, 2), expand=False)


def _description(incident: ReportedIncident) -> Iterator[RenderableType]:
    """Yields the leading alert, the worst slice, and the names of the other alerts."""
    lead, *others = incident.alerts
    version = f" of {lead['version']}" if lead["version"] not in (None, "default") else ""
    first = min(incident.alerts, key=lambda alert: _instant(alert["started"]))
    if first["name"] != lead["name"] and first["started"] != lead["started"]:
        start = f"It began with {first['name']} ({first['severity']})."
        yield literal(f"{start} {lead['name']} followed at {lead['started']}.")
    yield literal(f"{lead['name']}{version}: {lead['summary']}")
    if (located := _best_located(incident)) and located["slices"]:
        yield literal(_slice_sentence(located, located["slices"][0]))
    subjects: dict[str, dict[str, None]] = {}
    for alert in others:
        segments = [f"in {field}={value}" for field, value in (alert["segment"] or {}).items()]
        subject = " ".join(filter(None, (alert["metric"], alert["feature"], *segments)))
        subjects.setdefault(alert["name"], {}).update(dict.fromkeys(filter(None, [subject])))
    if named := [f"{name} ({listed([*each])})" if each else name for name, each in subjects.items()]:
        yield literal(f"{plural(len(others), 'more alert')}: {', '.join(named)}.")


def _alert_lines(alert: AlertReport) -> Iterator[RenderableType]:
    subject = " ".join(filter(None, (alert["model"], alert["version"]))) or "the monitor"
    when = f"{alert['started']} to {alert['ended']}" if alert["ended"] else f"firing since {alert['started']}"
    if alert["ending"] == "persisted":
        when += ", not recovered"
    yield literal(f"{alert['name']} on {subject}, {when}{' (silenced)' if alert['silenced'] else ''}", "bold")
    details = [alert["summary"]]
    if values := cast(Mapping[str, float | None] | None, alert.get("values")):
        details.append(values_sentence(alert["onset"] or "", values, has_ended=bool(alert["ended"])))
    yield _indented(*map(literal, details))


def _evidence(incident: ReportedIncident) -> Iterator[str]:
    """Yields the slices, the example ids and the notifications."""
    if located := _best_located(incident):
        yield from (_slice_sentence(located, each) for each in located["slices"])
        if located["examples"]:
            yield f"Example ids: {', '.join(map(readable_id, located['examples']))}"
    persisted = {alert["id"] for alert in incident.alerts if alert["ending"] == "persisted"}
    for sent in incident.sent:
        news = f"firing ({sent['severity']})"
        if sent["reason"]:
            news = REASONS_IN_BRIEF[sent["reason"]]
        elif sent["status"] == "resolved":
            news = "resolved, but not recovered" if sent["alerts"][0] in persisted else "resolved"
        yield f"Sent {sent['time']}: {news}"


def _best_located(incident: ReportedIncident) -> AlertReport | None:
    """Returns the alert whose slice a notification names: that whose fields the most metrics agree on."""
    alerts = [alert for alert in incident.alerts if alert.get("slices") or alert.get("examples")]
    fields = {alert["id"]: frozenset(_filters(alert["slices"][0]) if alert["slices"] else ()) for alert in alerts}
    votes = Counter(each for each, _ in {(fields[alert["id"]], alert["metric"]) for alert in alerts} if each)
    return max(alerts, key=lambda alert: votes[fields[alert["id"]]], default=None)


def _filters(found: SliceReport) -> list[str]:
    return [f"{field}={value}" for field, value in found["where"].items()]


def _slice_sentence(alert: AlertReport, found: SliceReport) -> str:
    figures = f"{alert['metric']} {number(found['value'])}, usually {number(found['usual'])}"
    sentence = f"Where {' and '.join(_filters(found))}: {figures}; {found['share']:.0%} of the added loss"
    traffic, usual = found["traffic"], found["usual_traffic"]
    if traffic is None or usual is None:
        return f"{sentence}."
    growth = f" (usually {100 * usual:.3g}%)" if traffic > GROWN * usual else ""
    return f"{sentence}, in {100 * traffic:.3g}% of the predictions{growth}."


def _rows_command(incident: ReportedIncident, context: Context) -> Iterator[RenderableType]:
    """Yields the command that exports a firing incident's worst rows, if the daemon stores rows."""
    if context.replay or incident.ended or not (located := _best_located(incident)):
        return
    words = ["model-monitor", "rows", located["model"] or ""]
    for condition in _filters(located["slices"][0]) if located["slices"] else ():
        words += ["--where", condition]
    words += ["--from", located["onset"] or located["started"], "--order", "loss", "--limit", "20"]
    line = literal(f"  Worst rows: {shlex.join([*words, *(('--url', context.url) if context.url else ())])}")
    # A wrapped command could not be copied.
    line.no_wrap, line.overflow = True, "ignore"
    yield line
