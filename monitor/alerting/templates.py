"""Writes the title and the text of a notification for people to read, as in a chat message or an e-mail.

A message gives the incident's leading alert in full and a few others in brief. Summaries can quote values from events,
which anyone may have written, so every line is escaped and truncated.
"""

import re
from collections.abc import Iterable, Mapping

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification, Reason
from monitor.checks.findings import Ending
from monitor.config.spelling import MISSING
from monitor.core.times import iso

MAX_OTHER_ALERTS = 5
MAX_LEAD_LENGTH = 600
MAX_LINE_LENGTH = 165
"""With these three limits, a message fits the 2,000 characters that the strictest chat services allow, unless the
version's name is very long."""

ENDINGS: dict[Ending, str] = {
    "recovered": "Back to normal.",
    "persisted": "Not recovered: it has lasted too long to count as sudden.",
    "retired": "Ended, since its version or segment no longer has traffic.",
    "removed": "Ended, since it is no longer configured.",
    "undefined": "Ended, since its metric can no longer be measured. The report says why.",
    "accepted": "Ended, since the baseline was reset and this is the new normal.",
    "announced": "Ended, since it is news no longer.",
}
REASONS: dict[Reason, str] = {
    "critical": "Worse: this incident is now critical.",
    "doubled": "Much worse than last reported.",
    "cause": "A likely cause has been found.",
}
REASONS_IN_BRIEF: dict[Reason, str] = {
    "critical": "now critical",
    "doubled": "much worse",
    "cause": "likely cause found",
}
VALUE_NAMES = {"usual": "usual", "fired": "when fired", "now": "now", "worst": "worst"}

_MARKUP_START = re.compile(r"(?<![^\W_])@|<(?=\S)|\](?=\()")
"""Matches the `@` of a mention (not of an e-mail address), the `<` of a tag, and the `]` of a Markdown link."""
_ZERO_WIDTH_SPACE = "\u200b"


def ending(alert: Alert) -> str:
    """Return the sentence that says why an alert ended."""
    sentence = ENDINGS[alert.ending or "recovered"]
    if (alert.key.name, alert.ending) == ("MetricDrop", "persisted"):
        return f"{sentence} It goes on as MetricDecay, which pages nobody."
    return sentence


def summary(alert: Alert) -> str:
    """Return an alert's summary, preceded by the reason for its end if it has ended."""
    return f"{ending(alert)} The alert was: {alert.summary}" if alert.ending else alert.summary


def values_sentence(onset: str, values: Mapping[str, float], has_ended: bool) -> str:
    """Return a sentence such as "Began at ...: usual 0.89, when fired 0.79, now 0.505, worst 0.505.".

    An alert that has ended has no value now.
    """
    shown = [f"{VALUE_NAMES[name]} {value:.4g}" for name, value in values.items() if not (has_ended and name == "now")]
    return f"Began at {onset}: {', '.join(shown)}."


def title(notification: Notification) -> str:
    """Return a title such as "[CRITICAL] fraud: MetricDrop and 2 more alerts, much worse".

    A title holds no text from events, because services escape a title less well than a body.
    """
    lead, *others = notification.ranked_alerts
    status = lead.severity if notification.is_firing else "resolved"
    line = f"[{status.upper()}] {lead.model or 'model-monitor'}: {lead.key.name}"
    if others:
        line += f" and {_more_alerts(len(others))}"
    if notification.reason:
        line += f", {REASONS_IN_BRIEF[notification.reason]}"
    elif lead.ending == "persisted":
        line += ", not recovered"
    return _safe_line(line)


def text(notification: Notification) -> str:
    """Return the body: the leading alert in full, the other suspects, and then a line for each of the next alerts."""
    lead, *others = notification.ranked_alerts
    lines = [REASONS[notification.reason]] if notification.reason else []
    lines.append(_safe_line(summary(lead), MAX_LEAD_LENGTH))
    if lead.values:
        lines.append(values_sentence(iso(lead.values.latest.onset), lead.values.by_name, not lead.is_firing))
    if lead.key.version:
        lines.append(_safe_line(f"Version: {lead.key.version}"))
    if notification.is_firing and (suspects := notification.further_suspects):
        phrases = [f"{each.field} is {'missing' if each.value == MISSING else each.value}" for each in suspects]
        lines.append(_safe_line(f"Also look at: {'; '.join(phrases)}"))
    if notification.still_firing:
        lines.append(_safe_line(f"Still firing: {alert_names(notification.still_firing)}"))
    if others:
        lines += ["", "Also firing:" if notification.is_firing else "Also ended:"]
    for alert in others[:MAX_OTHER_ALERTS]:
        version = f" ({alert.key.version})" if alert.key.version not in (None, lead.key.version) else ""
        lines.append(_safe_line(f"- {alert.key.name}{version}: {alert.summary}"))
    if unlisted := others[MAX_OTHER_ALERTS:]:
        lines.append(f"And {_more_alerts(len(unlisted))}: `model-monitor report` lists them all.")
    return "\n".join(lines)


def alert_names(alerts: Iterable[Alert]) -> str:
    """List alerts in brief, as in "FeatureBroken (amount), LabelDrift"."""
    subjects = ((alert.key.name, alert.key.feature or alert.key.metric) for alert in alerts)
    return ", ".join(dict.fromkeys(f"{name} ({subject})" if subject else name for name, subject in subjects))


def escape_unprintable(line: str) -> str:
    """Replace line breaks and other control characters with their backslash escapes."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in line)


def _escape_mentions(line: str) -> str:
    """Break mentions, tags and links with an invisible space.

    Apprise escapes a service's formatting, but leaves some of these live, such as `@everyone`.
    """
    return _MARKUP_START.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", line)


def _safe_line(line: str, max_length: int = MAX_LINE_LENGTH) -> str:
    line = _escape_mentions(escape_unprintable(line))
    return line if len(line) <= max_length else f"{line[: max_length - 1]}…"


def _more_alerts(count: int) -> str:
    return f"{count:,} more alerts" if count > 1 else f"{count:,} more alert"
