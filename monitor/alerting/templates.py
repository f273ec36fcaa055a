"""Writes the title and the text of a notification for people to read, as in a chat message or an e-mail.

A message gives the incident's leading alert in full and a few others in brief. Summaries can quote values from events,
which anyone may have written, so every line is escaped and truncated.
"""

import re
from collections.abc import Iterable, Mapping

from monitor.alerting.alert import Alert, Slice
from monitor.alerting.incidents import Notification, Reason, best_located
from monitor.alerting.links import DEFAULT_LINKS, Links
from monitor.checks.findings import Ending, Suspect
from monitor.config.spelling import MISSING
from monitor.core.times import iso

MAX_OTHER_ALERTS = 5
MAX_LEAD_LENGTH = 600
MAX_LINE_LENGTH = 165
MAX_SLICE_VALUE_LENGTH = 60
GROWN = 1.3
"""A slice's usual share of the predictions is given if the share has grown by this factor."""
MAX_TEXT_LENGTH = 1750
"""Other alerts are listed only up to this length. A message and its title then fit the 2,000 characters that the
strictest chat services allow."""

ENDINGS: dict[Ending, str] = {
    "recovered": "Back to normal.",
    "persisted": "Not recovered: it has lasted too long to count as sudden.",
    "retired": "Ended, since its version or segment no longer has traffic.",
    "removed": "Ended, since it is no longer configured.",
    "undefined": "Ended, since its metric can no longer be measured. The report says why.",
    "accepted": "Ended, since the baseline was reset and this is the new normal.",
    "forgotten": "Ended, since the data behind this alert was removed with `forget`. The problem may still exist.",
    "announced": "Ended, since this notice has expired.",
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


def values_sentence(onset: str, values: Mapping[str, float | None], has_ended: bool) -> str:
    """Return a sentence such as "Began at ...: usual 0.89, when fired 0.79, now 0.505, worst 0.505.".

    An alert that has ended has no value now.
    """
    known = ((name, value) for name, value in values.items() if value is not None)
    shown = [f"{VALUE_NAMES[name]} {value:.4g}" for name, value in known if not (has_ended and name == "now")]
    return f"Began at {onset}: {', '.join(shown)}."


def slice_sentence(alert: Alert, found: Slice) -> str:
    """Return a sentence such as "Where country is BR: recall 0.61, usually 0.9; 95% of the added loss, ..."."""
    where = " and ".join(_condition(each, MAX_SLICE_VALUE_LENGTH) for each in found.where)
    figures = f"{alert.key.metric} {found.value:.4g}, usually {found.usual:.4g}"
    sentence = f"Where {where}: {figures}; {found.share:.0%} of the added loss"
    if found.traffic is None or found.usual_traffic is None:
        return f"{sentence}."
    has_grown = found.traffic > GROWN * found.usual_traffic
    usual = f" (usually {_percent(found.usual_traffic)})" if has_grown else ""
    return f"{sentence}, in {_percent(found.traffic)} of the predictions{usual}."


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


def text(notification: Notification, links: Links = DEFAULT_LINKS) -> str:
    """Return the body: the leading alert in full, the worst slice, other suspects, the links and the next alerts."""
    lead, *others = notification.ranked_alerts
    lines = [REASONS[notification.reason]] if notification.reason else []
    lines.append(_safe_line(summary(lead), MAX_LEAD_LENGTH))
    if lead.values:
        lines.append(values_sentence(iso(lead.values.latest.onset), lead.values.by_name, not lead.is_firing))
    if notification.is_firing and (located := best_located(notification.alerts)) and located.slices:
        lines.append(_safe_line(slice_sentence(located, located.slices[0]), 2 * MAX_LINE_LENGTH))
    if lead.key.version:
        lines.append(_safe_line(f"Version: {lead.key.version}"))
    if lead.tags:
        lines.append(_safe_line(f"Tags: {', '.join(f'{name}={value}' for name, value in lead.tags.items())}"))
    if notification.is_firing and (suspects := notification.further_suspects):
        lines.append(_safe_line(f"Also look at: {'; '.join(map(_condition, suspects))}"))
    if notification.still_firing:
        lines.append(_safe_line(f"Still firing: {alert_names(notification.still_firing)}"))
    lines.append(f"Incident: {links.incident(lead)}")
    if notification.is_firing:
        lines.append(f"Runbook: {links.runbook(lead)}")
    if others:
        lines += ["", "Also firing:" if notification.is_firing else "Also ended:"]
    listed = 0
    for alert in others[:MAX_OTHER_ALERTS]:
        version = f" ({alert.key.version})" if alert.key.version not in (None, lead.key.version) else ""
        line = _safe_line(f"- {alert.key.name}{version}: {alert.summary}")
        if sum(map(len, lines)) + len(line) > MAX_TEXT_LENGTH:
            break
        lines.append(line)
        listed += 1
    if unlisted := others[listed:]:
        lines.append(f"And {_more_alerts(len(unlisted))}: `model-monitor report` lists them all.")
    return "\n".join(lines)


def alert_names(alerts: Iterable[Alert]) -> str:
    """List alerts in brief, as in "FeatureBroken (amount), LabelDrift"."""
    subjects = ((alert.key.name, alert.key.feature or alert.key.metric) for alert in alerts)
    return ", ".join(dict.fromkeys(f"{name} ({subject})" if subject else name for name, subject in subjects))


def escape_unprintable(line: str) -> str:
    """Replace line breaks and other control characters with their backslash escapes."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in line)


def _condition(each: Suspect, max_length: int = MAX_LINE_LENGTH) -> str:
    return f"{each.field} is {'missing' if each.value == MISSING else _cut(each.value, max_length)}"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"


def _escape_mentions(line: str) -> str:
    """Break mentions, tags and links with an invisible space.

    Apprise escapes a service's formatting, but leaves some of these live, such as `@everyone`.
    """
    return _MARKUP_START.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", line)


def _safe_line(line: str, max_length: int = MAX_LINE_LENGTH) -> str:
    return _cut(_escape_mentions(escape_unprintable(line)), max_length)


def _cut(line: str, max_length: int) -> str:
    return line if len(line) <= max_length else f"{line[: max_length - 1]}…"


def _more_alerts(count: int) -> str:
    return f"{count:,} more alerts" if count > 1 else f"{count:,} more alert"
