"""Lays out a replay's incidents for a terminal. `replay` prints them ahead of the report."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding

from monitor.alerting.incidents import best_located
from monitor.alerting.notification_log import NotificationRecord
from monitor.alerting.templates import REASONS_IN_BRIEF, slice_sentence, values_sentence
from monitor.core.times import SECOND, about, floor, iso
from monitor.export.format import SEVERITY_COLOURS, literal
from monitor.report.incidents import IncidentSummary, NotifiedIncident

MAX_INCIDENTS = 50
HEADINGS = {"critical": "Critical", "warning": "Warning", "info": "Notice"}


def render_incidents(summary: IncidentSummary, unjudged: Sequence[str]) -> Group:
    """Renders the count, and then each incident. `unjudged` says why some models could not have raised an alert."""
    lines: list[RenderableType] = [literal(summary.headline, "bold")]
    if summary.incidents:
        noun = "notification" if summary.notifications == 1 else "notifications"
        lines.append(f"A receiver with no `match` would have been sent {summary.notifications:,} {noun}.")
    if summary.unnotified:
        lines.append(f"{summary.unnotified:,} more began and ended within one check, and would not have notified.")
    lines += [literal(reason, "yellow") for reason in unjudged]
    if len(summary.incidents) > MAX_INCIDENTS:
        lines.append(f"The latest {MAX_INCIDENTS} follow; --json has them all.")
    for incident in summary.incidents[-MAX_INCIDENTS:]:
        lines += ["", *_incident(incident)]
    return Group(*lines)


def _incident(notified: NotifiedIncident) -> Iterator[RenderableType]:
    incident, severity = notified.incident, notified.severity
    leading, others = notified.leading_alert, len(incident.alerts) - 1
    if incident.ended is None:
        when = f"from {_time(incident.started)}, still firing at the end"
    else:
        when = f"{_time(incident.started)} to {_time(incident.ended)} ({about(incident.ended - incident.started)})"
    heading = f"{HEADINGS[severity]} on {incident.model or 'the monitor'}, {when}"
    yield literal(heading, f"bold {SEVERITY_COLOURS[severity]}")

    version = f" of {leading.key.version}" if leading.key.version not in (None, "default") else ""
    more = f" and {others:,} more" if others else ""
    details = [f"{leading.key.name}{version}{more}: {leading.summary}"]
    if values := leading.values:
        details.append(values_sentence(iso(values.latest.onset), values.by_name, has_ended=not leading.is_firing))
    if suspects := [f"{suspect.field}={suspect.value}" for suspect in incident.suspects]:
        details.append(f"Suspects: {', '.join(suspects)}")
    if located := best_located([leading, *incident.alerts]):
        details += [slice_sentence(located, each) for each in located.slices]
        if located.examples:
            details.append(f"Example ids: {', '.join(located.examples)}")
    persisted = {alert.id for alert in incident.alerts if alert.ending == "persisted"}
    details += [f"Sent {_time(sent.time)}: {_news(sent, persisted)}" for sent in notified.notifications]
    yield Padding(Group(*map(literal, details)), (0, 0, 0, 2), expand=False)


def _news(sent: NotificationRecord, persisted: set[str]) -> str:
    if sent.reason:
        return REASONS_IN_BRIEF[sent.reason]
    if sent.status == "firing":
        return f"firing ({sent.severity})"
    return "resolved, but not recovered" if sent.alerts[0] in persisted else "resolved"


def _time(instant: int) -> str:
    return iso(floor(instant, SECOND))
