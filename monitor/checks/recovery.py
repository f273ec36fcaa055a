"""Decides whether the drop behind a firing alert goes on, is over, or has persisted."""

from typing import NamedTuple

import numpy as np

from monitor.checks.base import Inhibition
from monitor.checks.comparison import PAST_TOLERANCE_Z, RECOVERY_Z, MetricComparison
from monitor.checks.drop_rules import Comparer
from monitor.checks.findings import FiringAlert, key_codes
from monitor.core.times import floor

FOLLOW_UP_DAYS = 2, 4
"""Where no window of up to a day has the cases to show whether a drop is over, ranges of this many days are tried."""


class Drop(NamedTuple):
    """One metric of one group in one window, by its indexes in the comparison's arrays."""

    comparison: MetricComparison
    metric: int
    group: int

    @property
    def length(self) -> int:
        return self.comparison.window.end - self.comparison.window.start

    @property
    def size(self) -> float:
        return float(self.comparison.drop[self.metric, self.group])

    @property
    def z(self) -> float:
        return float(self.comparison.drop_z[self.metric, self.group])

    def can_show(self, size: float) -> bool:
        """Says whether the window has enough cases to detect a drop of that size."""
        return bool(self.comparison.z_score(size, 0)[self.metric, self.group] > PAST_TOLERANCE_Z)

    def keeps_going(self, alert: FiringAlert) -> bool:
        """Says whether the drop keeps an alert firing. That needs less evidence than a new alert does."""
        tolerated = min(float(self.comparison.tolerance[self.metric, self.group]), alert.size / 2)
        return self.z > RECOVERY_Z and self.size > max(
            tolerated, self.comparison.least_tolerance[self.metric, self.group]
        )


def deciding_drops(
    comparer: Comparer, alert: FiringAlert, comparisons: list[MetricComparison], inhibition: Inhibition
) -> list[Drop]:
    """Returns the alert's metric and group in the windows that decide whether it is over, the shortest first.

    A window of over a day still shows a drop long after it has ended, so it decides only if no shorter window can.
    """
    view, timing = comparer.view, comparer.view.timing
    version, segment = key_codes(view, alert.key)
    metric = [metric.name for metric in comparer.model.metrics].index(alert.key.metric or "")

    def drops_in(comparison: MetricComparison | None) -> list[Drop]:
        if comparison is None or inhibition.covers(comparison.window, np.array(version)):
            return []
        is_alerted = (comparison.observed.versions == version) & (comparison.observed.segments == segment)
        return [Drop(comparison, metric, int(group)) for group in np.flatnonzero(is_alerted)]

    every = [drop for comparison in comparisons for drop in drops_in(comparison)]
    longest_short = max(timing.day, *(length for length in (0, *timing.windows.values()) if length < timing.week))
    drops = [drop for drop in every if drop.length <= longest_short]
    end = floor(view.end(comparer.basis), timing.unit)
    for length in (days * timing.day for days in FOLLOW_UP_DAYS):
        if length > longest_short and not any(drop.can_show(alert.size) for drop in drops):
            drops += drops_in(comparer.between(end - length, end))
    for drop in every:
        if drop.length > longest_short and not any(each.can_show(alert.size) for each in drops):
            drops.append(drop)
    return drops


def is_persistent(comparer: Comparer, alert: FiringAlert, latest: Drop) -> bool:
    """Says whether a drop has fired for a week, and the second half of that week or later data still shows it.

    The week includes the alerts of the versions before, or a model that is retrained daily would page every day.
    """
    view, model = comparer.view, comparer.model
    (version, segment), timing, since = key_codes(view, alert.key), view.timing, alert.window_end
    for gap in sorted(model.gaps, key=lambda gap: -gap.start):
        is_predecessor = gap.version in view.retired and gap.version != version and not gap.persisted
        if is_predecessor and gap.segment == segment and gap.end >= since - 2 * timing.day:
            since = min(since, gap.start + timing.day)
    is_late = latest.comparison.window.start >= since + timing.week // 2
    # Noise alone keeps an alert going now and then, which must not turn a recovered drop into decay.
    is_clear = latest.z > (PAST_TOLERANCE_Z if latest.size > alert.size / 2 else view.settings.checks.z_threshold)
    return view.end(comparer.basis) - since >= timing.week and is_late and is_clear and latest.keeps_going(alert)
