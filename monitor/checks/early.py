"""The check behind EarlyDrop: young predictions look worse than earlier ones did at their age.

Twice a day, it judges the last 2 to 28 days of each version that is serving, and of all versions together. An alert
lasts until the young predictions recover, or until the days that it fired on are mature and MetricDrop has judged them.
early_groups.py chooses the reference, and early_comparison.py does the statistics. A *day* is as in label_ages.py.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import log, sqrt

from monitor.aggregates.keys import ALL_VERSIONS
from monitor.baseline.equal_age import REFERENCE_DAYS
from monitor.baseline.period import REMEMBERED_DAYS, Exclusion
from monitor.checks.comparison import PAST_TOLERANCE_Z, RECOVERY_Z
from monitor.checks.early_comparison import EarlyFigure
from monitor.checks.early_groups import EarlyGroups
from monitor.checks.evidence import DropEvidence
from monitor.checks.findings import (
    EARLY_DROP,
    METRIC_DECAY,
    AlertKey,
    Breach,
    Change,
    Ending,
    Evidence,
    Finding,
    Firing,
    FiringAlert,
    Recovered,
    StillBreached,
    Suspect,
    alert_key,
    key_codes,
)
from monitor.checks.suspects import VERSION
from monitor.core.times import MAX_TIME, MIN_TIME, floor, iso
from monitor.windows.label_ages import AgeCells, LabelAges
from monitor.windows.view import ModelView

WINDOW_DAYS = (2, 4, 7, 10, 14, 20, 28)
"""A window has this many whole days, and today so far."""
LOOKS_PER_DAY = 2
SHOWS_AT_Z = 4
"""A window can show a recovery if the drop that fired would be this many of its standard errors."""
RECOVERED_SHARE, RECOVERED_DAYS = 1 / 3, 2
"""A drop is over once such a window has shown at most this share of it, for this many days."""
JUDGED_DAYS, SLACK_DAYS = 7, 2
"""An alert ends once MetricDrop could have judged its data.

The mature data must reach 2 days past both the window that fired and the first 7 days after the onset.
"""
ALLOWANCE_FACTOR = 1.25


@dataclass(frozen=True)
class Fall:
    """A window of all versions that was worse than its reference by more than sampling explains, with no alert."""

    metric: str
    days: int
    start: int
    end: int
    excess: float  # in log-odds


@dataclass(frozen=True)
class EarlyState:
    """What the check remembers. This is a stored document."""

    checked: int = MIN_TIME  # on the model's clock
    excluded: tuple[Exclusion, ...] = ()  # the alerts' periods
    falls: tuple[Fall, ...] = ()  # the model's own ups and downs

    def accepting(self, view: ModelView, firing: Firing) -> "EarlyState":
        """Returns the state after a reset. The reference restarts one `baseline` ago, or at a later alert's onset."""
        if not view.label_ages:
            return self
        onsets = (alert.onset for key, alert in firing.items() if key.name == EARLY_DROP)
        start = max([view.clock - view.timing.baseline, *onsets])
        return replace(self, excluded=(Exclusion(start, view.clock, persisted=True),))


def check_early(
    view: ModelView, firing: Firing, state: EarlyState, not_before: int
) -> tuple[list[Finding], EarlyState]:
    """Returns any findings, and the state to pass next time.

    The check runs twice a day, and other calls return no findings. Days before `not_before` are ignored.
    """
    ages = view.label_ages
    if not ages or view.clock // (stride := max(ages.day // LOOKS_PER_DAY, 1)) == state.checked // stride:
        return [], state
    is_firing = any(key.name == EARLY_DROP for key in firing)
    if not (is_firing or ages.are_slow(view.now, view.mature_until)):
        return [], state
    look = _Look(view, firing, ages, ages.read(min(view.clock, view.now), not_before), state)
    findings = [*look.follow_up(), *look.breaches()]
    forgotten = look.end - ages.state.wait - REMEMBERED_DAYS * ages.day
    excluded = tuple(gap for gap in look.excluded if gap.end > forgotten and gap.start < look.end)
    return findings, EarlyState(view.clock, excluded, look.remembered_falls())


class _Look:
    """One evaluation. `excluded` starts as the state's, and follows the findings."""

    def __init__(self, view: ModelView, firing: Firing, ages: LabelAges, cells: AgeCells, state: EarlyState) -> None:
        self.end = min(view.clock, view.now)
        self.excluded = [*state.excluded]
        self._view, self._firing, self._cells, self._day = view, firing, cells, ages.day
        self._falls = [*state.falls]
        self._mature_until = MIN_TIME if view.mature_until is None else view.mature_until
        self._is_slow = ages.are_slow(view.now, view.mature_until)
        self._alerts: dict[int, list[FiringAlert]] = {}
        for key, alert in firing.items():
            if key.name == EARLY_DROP:
                self._alerts.setdefault(key_codes(view, key)[0], []).append(alert)
        onsets = {version: min(alert.onset for alert in alerts) for version, alerts in self._alerts.items()}
        self._groups = EarlyGroups(view, cells, state.excluded, onsets)
        # By each window's days: where it starts. Its first day is not wholly mature.
        starts = {days: floor(self.end, self._day) - days * self._day for days in WINDOW_DAYS}
        self._windows = {days: start for days, start in starts.items() if start + self._day > self._mature_until}

    # Following an alert.

    def follow_up(self) -> Iterator[Finding]:
        for version, alerts in self._alerts.items():
            first = min(alerts, key=lambda alert: alert.window_end)
            judged_from = max(first.window_end, first.onset + JUDGED_DAYS * self._day) + SLACK_DAYS * self._day
            start = min(alert.onset for alert in alerts)
            if self._mature_until >= judged_from:
                # The reference restarts for the whole version, so all its alerts end together.
                endings = [self._ending(version, alert) for alert in alerts]
                yield from (Recovered(alert.key, self.end, 0, how) for alert, how in zip(alerts, endings, strict=True))
                self._exclude(version, start, self.end, persisted="persisted" in endings)
                continue
            normal_since = [self._normal_since(version, _metric(each), each.onset, each.size) for each in alerts]
            for alert, since in zip(alerts, normal_since, strict=True):
                if since is None:
                    yield self._still_breached(version, alert)
                else:
                    yield Recovered(alert.key, self.end, RECOVERED_DAYS * self._day)
            self._exclude(version, start, max(self.end if since is None else since for since in normal_since))

    def _normal_since(self, version: int, metric: str, onset: int, size: float) -> int | None:
        """Returns the start of the shortest window that could show a drop of this size, if it shows a recovery."""
        for start in self._windows.values():
            figure = self._groups.since(version, start, metric) if start > onset else None
            if figure and size >= SHOWS_AT_Z * figure.error:
                return start if figure.size <= RECOVERED_SHARE * size else None
        return None

    def _latest(self, version: int, alert: FiringAlert) -> EarlyFigure | None:
        """Judges a window as long as the one that fired, so that the values can be compared."""
        start = floor(self.end, self._day) - (floor(alert.window_end, self._day) - alert.onset)
        return self._groups.since(version, start, _metric(alert))

    def _still_breached(self, version: int, alert: FiringAlert) -> StillBreached:
        if not (figure := self._latest(version, alert)) or figure.size <= 0:
            return StillBreached(alert.key, self.end)
        found = DropEvidence(self._evidence(alert.key, figure, alert.onset), figure.error)
        return StillBreached(alert.key, self.end, found.evidence, found.is_much_worse(alert.announced_size))

    def _ending(self, version: int, alert: FiringAlert) -> Ending:
        if not (figure := self._latest(version, alert)):
            return "announced"
        return "persisted" if figure.z > RECOVERY_Z or figure.size > RECOVERED_SHARE * alert.size else "recovered"

    def _exclude(self, version: int, start: int, end: int, persisted: bool = False) -> None:
        """Sets the period of a version's present alerts."""
        own = [gap for gap in self.excluded if gap.version == version and not gap.persisted and gap.end > start]
        others = [gap for gap in self.excluded if gap not in own]
        start = min([start, *(gap.start for gap in own)])
        self.excluded = [*others, Exclusion(start, end, version, persisted=persisted)]

    # Starting an alert.

    def breaches(self) -> Iterator[Breach]:
        """Yields the versions' new drops. All versions together raise only what no single version does."""
        if not (self._is_slow and self._windows):
            return
        recent = self._cells.starts >= min(self._windows.values())
        lately = [version for version, served in self._cells.days_served.items() if (served & recent).any()]
        if not (lately and self._groups.metrics):
            return
        serving = [version for version in lately if version not in self._view.retired]
        is_alerting = bool(self._alerts.keys() - {ALL_VERSIONS})
        for version in [*serving, ALL_VERSIONS] if len(lately) > 1 or not serving else serving:
            if version == ALL_VERSIONS and is_alerting:
                break
            for metric in self._groups.metrics:
                if breach := self._breach(version, metric, is_all_traffic=version == ALL_VERSIONS or len(lately) == 1):
                    is_alerting = True
                    yield breach

    def _breach(self, version: int, metric: str, is_all_traffic: bool) -> Breach | None:
        view, groups = self._view, self._groups
        key = alert_key(view, EARLY_DROP, version, metric=metric) if version else AlertKey(EARLY_DROP, metric=metric)
        if key in self._firing:
            return None
        threshold = sqrt(view.settings.checks.z_threshold**2 + 2 * log(len(self._groups.metrics)))
        fired = []
        for days, start in self._windows.items():
            if not (figure := groups.since(version, start, metric)):
                continue
            allowed = self._allowance(metric, days, figure.start) / figure.error
            if figure.z > threshold and figure.z_past_tolerance > PAST_TOLERANCE_Z + allowed:
                fired.append(figure)
            elif is_all_traffic and (excess := (figure.z - PAST_TOLERANCE_Z) * figure.error) > 0:
                self._falls.append(Fall(metric, days, figure.start, self.end, excess))
        if not fired:
            return None
        # The drop began where the evidence for it is the strongest.
        starts = range(min(self._windows.values()), max(self._windows.values()) + 1, self._day)
        figure = max(filter(None, (groups.since(version, start, metric) for start in starts)), key=lambda each: each.z)
        if self._is_known(key, figure.start) or self._normal_since(version, metric, figure.start, figure.size):
            return None
        self._exclude(version, figure.start, self.end)
        return Breach.from_evidence(key, self.end, "warning", self._evidence(key, figure, figure.start), figure.size)

    def _is_known(self, key: AlertKey, onset: int) -> bool:
        """Says whether mature labels have already shown a drop that began within this window's reference."""
        return any(
            other.name in ("MetricDrop", METRIC_DECAY)
            and not other.segment
            and key.version in (None, other.version)
            and alert.onset > onset - REFERENCE_DAYS * self._day
            for other, alert in self._firing.items()
        )

    def _allowance(self, metric: str, days: int, start: int) -> float:
        """Returns how far such a window has fallen without an alert, in the time before this window."""
        alike = (fall for fall in self._falls if (fall.metric, fall.days) == (metric, days) and fall.end <= start)
        return ALLOWANCE_FACTOR * max((fall.excess for fall in alike), default=0)

    def remembered_falls(self) -> tuple[Fall, ...]:
        """Returns each day's largest falls, without the old ones and those that touch an alert's period."""
        kept = {}
        for fall in sorted(self._falls, key=lambda fall: fall.excess):
            touches_alert = any(gap.start < fall.end and fall.start < gap.end for gap in self.excluded)
            if not touches_alert and self.end - REMEMBERED_DAYS * self._day < fall.end <= self.end:
                kept[fall.metric, fall.days, fall.end // self._day] = fall
        return tuple(kept.values())

    def _evidence(self, key: AlertKey, figure: EarlyFigure, onset: int) -> Evidence:
        """Suspects a version that began about when the drop did. For all versions together, that is the newest."""
        view, slack = self._view, JUDGED_DAYS * self._day
        version = key_codes(view, key)[0] or max(view.new_versions, key=view.new_versions.__getitem__, default=0)
        began = view.new_versions.get(version, MAX_TIME)
        is_new = min(onset, figure.start) - slack <= began <= onset + slack
        summary = (
            f"{key.metric} looks worse: it is {figure.now:.3g} so far, on {figure.positives:,} positive labels for the "
            f"predictions since {iso(figure.start)}. At the same age, earlier predictions had {figure.usual:.3g}. "
            "Labels are still coming, so neither value is final."
        )
        suspects = (Suspect(VERSION, view.codebook.versions[version].text),) if is_new else ()
        if suspects:
            summary += f" Version {suspects[0].value} began to serve at {iso(began)}."
        return Evidence(summary, suspects, Change(onset, figure.usual, figure.now, figure.size))


def _metric(alert: FiringAlert) -> str:
    return alert.key.metric or ""
