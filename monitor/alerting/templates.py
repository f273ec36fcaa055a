"""What a notice says to people, and in which order."""

import re
from collections.abc import Iterable

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification

MOST_TELLING_FIRST = (
    *("MetricDrop", "MetricThreshold", "NoPredictions", "EstimatedDrop", "NoOutcomes", "LabelCoverageDrop"),
    *("RejectedEvents", "LateOutcomes", "LowDiskSpace", "SampleRatioMismatch", "ExperimentDecided"),
)
DRIFTS = ("PredictionDrift", "LabelDrift", "FeatureDrift")
OTHERS_LISTED = 5
LONGEST_LEAD = 800
LONGEST_OTHER = 200
"""With these, a message fits the 2,000 characters of the strictest chat services."""

_RANKS = {name: rank for rank, name in enumerate((*MOST_TELLING_FIRST, *DRIFTS))}
ENDINGS = {
    "recovered": "Back to normal.",
    "retired": "Ended, since its version or segment no longer has traffic.",
    "removed": "Ended, since it is no longer configured.",
    "accepted": "Ended, since the baseline was reset and this is the new normal.",
    "announced": "Ended, since it is news no longer.",
}
_OPENS_MARKUP = re.compile(r"(?<![^\W_])@|<(?=\S)|\](?=\()")
_ZERO_WIDTH_SPACE = "\u200b"


def by_importance(alerts: Iterable[Alert]) -> list[Alert]:
    """Critical first; then harm before drift, and all traffic before segments. Ties keep their order."""

    def place(alert: Alert) -> tuple[bool, bool, bool, int]:
        name = alert.key.name
        return alert.severity != "critical", name in DRIFTS, bool(alert.key.segment), _RANKS.get(name, len(_RANKS))

    return sorted(alerts, key=place)


def summary(alert: Alert) -> str:
    return f"{ENDINGS[alert.ending]} The alert was: {alert.summary}" if alert.ending else alert.summary


def title(notice: Notification) -> str:
    """Holds no text from events, since services escape a title less well than a body."""
    lead, *others = by_importance(notice.alerts)
    state = lead.severity if notice.is_firing else "resolved"
    more = f" and {_more(len(others))}" if others else ""
    return _inert(f"[{state.upper()}] {lead.model or 'model-monitor'}: {lead.key.name}{more}", LONGEST_OTHER)


def text(notice: Notification) -> str:
    lead, *others = by_importance(notice.alerts)
    lines = [_inert(summary(lead), LONGEST_LEAD)]
    if lead.key.version:
        lines.append(_inert(f"Version: {lead.key.version}", LONGEST_OTHER))
    if others:
        lines += ["", "Also firing:" if notice.is_firing else "Also ended:"]
    for alert in others[:OTHERS_LISTED]:
        version = f" ({alert.key.version})" if alert.key.version not in (None, lead.key.version) else ""
        lines.append(_inert(f"- {alert.key.name}{version}: {alert.summary}", LONGEST_OTHER))
    if rest := len(others[OTHERS_LISTED:]):
        lines.append(f"And {_more(rest)}: `model-monitor report` lists them all.")
    return "\n".join(lines)


def printable(line: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def _more(count: int) -> str:
    return f"{count:,} more alert{'s' * (count > 1)}"


def _inert(line: str, longest: int) -> str:
    """Apprise escapes a service's formatting, but leaves some mentions and links live, such as `@everyone`."""
    line = _OPENS_MARKUP.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", printable(line))
    return line if len(line) <= longest else f"{line[: longest - 1]}…"
