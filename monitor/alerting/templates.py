"""Writes the title and the text of a notification for people to read, as in a chat message or an e-mail.

A message gives the incident's leading alert in full and a few others in brief. Summaries can quote values from events,
which anyone may have written, so every line is escaped and truncated.
"""

import re

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification, by_importance
from monitor.checks.findings import Ending

MAX_OTHER_ALERTS = 5
MAX_LEAD_LENGTH = 800
MAX_LINE_LENGTH = 200
"""With these three limits, a message fits the 2,000 characters that the strictest chat services allow, unless the
version's name is very long."""

ENDINGS: dict[Ending, str] = {
    "recovered": "Back to normal.",
    "retired": "Ended, since its version or segment no longer has traffic.",
    "removed": "Ended, since it is no longer configured.",
    "accepted": "Ended, since the baseline was reset and this is the new normal.",
    "announced": "Ended, since it is news no longer.",
}

_MARKUP_START = re.compile(r"(?<![^\W_])@|<(?=\S)|\](?=\()")
"""Matches the `@` of a mention (not of an e-mail address), the `<` of a tag, and the `]` of a Markdown link."""
_ZERO_WIDTH_SPACE = "\u200b"


def summary(alert: Alert) -> str:
    """Return an alert's summary, preceded by the reason for its end if it has ended."""
    return f"{ENDINGS[alert.ending]} The alert was: {alert.summary}" if alert.ending else alert.summary


def title(notification: Notification) -> str:
    """Return a title such as "[CRITICAL] fraud: MetricDrop and 2 more alerts".

    A title holds no text from events, because services escape a title less well than a body.
    """
    lead, *others = by_importance(notification.alerts)
    status = lead.severity if notification.is_firing else "resolved"
    more = f" and {_more_alerts(len(others))}" if others else ""
    return _safe_line(f"[{status.upper()}] {lead.model or 'model-monitor'}: {lead.key.name}{more}")


def text(notification: Notification) -> str:
    """Return the body: the leading alert's summary and version, and then a line for each of the next alerts."""
    lead, *others = by_importance(notification.alerts)
    lines = [_safe_line(summary(lead), MAX_LEAD_LENGTH)]
    if lead.key.version:
        lines.append(_safe_line(f"Version: {lead.key.version}"))
    if others:
        lines += ["", "Also firing:" if notification.is_firing else "Also ended:"]
    for alert in others[:MAX_OTHER_ALERTS]:
        version = f" ({alert.key.version})" if alert.key.version not in (None, lead.key.version) else ""
        lines.append(_safe_line(f"- {alert.key.name}{version}: {alert.summary}"))
    if unlisted := others[MAX_OTHER_ALERTS:]:
        lines.append(f"And {_more_alerts(len(unlisted))}: `model-monitor report` lists them all.")
    return "\n".join(lines)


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
