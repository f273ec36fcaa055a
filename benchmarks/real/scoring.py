"""Scores the reports of replays: how much a stream alerts by itself, and whether an injected fault was caught.

Only a report's `alerts` and `notifications` are read. A *page* is a critical notification that is not a resolution.
A *control* is the report of the replay without any fault. All times are on the replay's clock.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np

from monitor.core.arrays import Ints
from monitor.core.times import DAY, MAX_TIME
from monitor.report.schema import AlertReport, Report

MONTH = 30 * DAY
GAP_RATIO = 2
"""A silence is a real gap if it is over this many times the longest silence of a typical day."""
HEAD_START = DAY
"""A fault gets no credit for an alert that the control raises within this time too."""


class Period(NamedTuple):
    """A span of time that includes its start and excludes its end."""

    start: int
    end: int

    def holds(self, time: int) -> bool:
        return self.start <= time < self.end

    def overlaps(self, other: "Period") -> bool:
        return self.start < other.end and other.start < self.end


class Noise(NamedTuple):
    """How much a stream alerted with no fault injected. Only `gaps` includes the alerts about real gaps."""

    months: float
    critical: int  # incidents with a critical alert
    pages: int  # an incident that is announced again has several
    notified: int  # incidents of any severity that a receiver was sent
    firing: float  # the share of the time in which a warning or critical alert fired
    paging: float  # the same for critical alerts alone
    gaps: int  # alerts about real gaps


class Announcement(NamedTuple):
    """A notification that is not a resolution, with those of its alerts that were firing at its time."""

    time: int
    incident: str
    severity: str
    alerts: list[AlertReport]


def micros(timestamp: str) -> int:
    return round(datetime.fromisoformat(timestamp).timestamp() * 1e6)


def firing_period(alert: AlertReport) -> Period:
    return Period(micros(alert["started"]), micros(alert["ended"]) if alert["ended"] else MAX_TIME)


def announcements(report: Report) -> Iterator[Announcement]:
    alerts = {alert["id"]: alert for alert in report["alerts"]}
    for sent in report["notifications"]:
        if sent["status"] != "resolved":
            time = micros(sent["time"])
            firing = [alerts[id_] for id_ in sent["alerts"] if firing_period(alerts[id_]).end >= time]
            yield Announcement(time, sent["incident"], sent["severity"], firing)


def real_gaps(ts: Ints) -> list[Period]:
    """Returns the unusual silences between predictions. If each night is silent for 5 hours, those are over 10."""
    times = np.unique(ts)
    silences, days = np.diff(times), times[:-1] // DAY
    longest_by_day = np.maximum.reduceat(silences, np.unique(days, return_index=True)[1])
    unusual = np.flatnonzero(silences > GAP_RATIO * np.median(longest_by_day))
    return [Period(int(times[at]), int(times[at + 1]) + 1) for at in unusual]


def is_about_gap(alert: AlertReport, gaps: Sequence[Period]) -> bool:
    return alert["name"] == "NoPredictions" and any(gap.holds(micros(alert["started"])) for gap in gaps)


def noise(report: Report, span: Period, gaps: Sequence[Period]) -> Noise:
    """Scores the alerts that started within `span`, which runs from the first prediction to the last."""
    started = [alert for alert in report["alerts"] if span.holds(micros(alert["started"]))]
    counted = [alert for alert in started if not is_about_gap(alert, gaps)]
    critical = [alert for alert in counted if alert["severity"] == "critical"]
    counted_ids = {alert["id"] for alert in counted}
    told = [sent for sent in announcements(report) if any(alert["id"] in counted_ids for alert in sent.alerts)]
    return Noise(
        months=(span.end - span.start) / MONTH,
        critical=len({alert["incident"] for alert in critical}),
        pages=sum(sent.severity == "critical" for sent in told),
        notified=len({sent.incident for sent in told}),
        firing=_share_firing((alert for alert in counted if alert["severity"] != "info"), span),
        paging=_share_firing(critical, span),
        gaps=len(started) - len(counted),
    )


def _share_firing(alerts: Iterable[AlertReport], span: Period) -> float:
    covered, reached = 0, span.start
    for period in sorted(map(firing_period, alerts)):
        end = max(reached, min(period.end, span.end))
        covered += max(0, end - max(period.start, reached))
        reached = end
    return covered / (span.end - span.start)


def paged(report: Report, control: Report, within: Period, onsets: Period) -> bool:
    """Returns whether a severe fault caused a page about a `MetricDrop` at a time `within` the period.

    The drop must have its onset in `onsets`, which runs from the end of the fault before to the end of this fault.
    A late page for an earlier fault therefore earns nothing. A drop that started within the period counts unless the
    control has that alert too. An older drop counts only if it is announced again while the control pages for no drop.
    """
    control_pages = any(_paged_drops(control, within))
    for alert in _paged_drops(report, within):
        if not onsets.holds(micros(alert["onset"] or alert["started"])):
            continue
        if within.holds(micros(alert["started"])):
            if not _fires_anyway(alert, control):
                return True
        elif not control_pages:
            return True
    return False


def _paged_drops(report: Report, within: Period) -> Iterator[AlertReport]:
    for sent in announcements(report):
        if sent.severity == "critical" and within.holds(sent.time):
            yield from (alert for alert in sent.alerts if alert["name"] == "MetricDrop")


def agree_before(report: Report, control: Report, time: int) -> bool:
    """Returns whether two replays started the same alerts before `time`, as they must if only later events differ."""
    ours, theirs = (
        {alert["id"] for alert in each["alerts"] if micros(alert["started"]) < time} for each in (report, control)
    )
    return ours == theirs


def alerted(report: Report, control: Report, week: Period, feature: str) -> bool:
    """Returns whether a warning or critical alert about the feature started in the week, and not in the control."""
    return any(
        alert["feature"] == feature
        and alert["severity"] != "info"
        and week.holds(micros(alert["started"]))
        and not _fires_anyway(alert, control)
        for alert in report["alerts"]
    )


def already_firing(control: Report, week: Period, feature: str | None = None) -> bool:
    """Returns whether the control alerts in the week about the feature, or about a drop if no feature is given."""
    return any(
        (alert["feature"] == feature if feature else alert["name"] == "MetricDrop")
        and alert["severity"] != "info"
        and firing_period(alert).overlaps(week)
        for alert in control["alerts"]
    )


def _fires_anyway(alert: AlertReport, control: Report) -> bool:
    """Returns whether the control has the same alert firing when this one starts, or within `HEAD_START` after."""
    started = micros(alert["started"])
    return any(
        all(other[key] == alert[key] for key in ("name", "metric", "feature", "segment"))
        and firing_period(other).overlaps(Period(started, started + HEAD_START))
        for other in control["alerts"]
    )
