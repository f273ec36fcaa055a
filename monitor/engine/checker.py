"""What is done at a check of one model: its baselines grow, its checks and experiments run, and its alerts follow.

Accepting a period as the new normal.
"""

from collections.abc import Iterable
from functools import partial

from monitor.alerting.alert import Alert
from monitor.alerting.tracker import INPUT_ALERTS, OUTCOME_ALERTS, AlertTracker
from monitor.baseline.placement import INPUTS, OUTCOMES, Baselines
from monitor.checks.drift import count_features
from monitor.checks.findings import AlertKey, Finding, Firing
from monitor.checks.runner import CheckRunner
from monitor.core.arrays import group_sum
from monitor.core.errors import UserError
from monitor.core.times import MIN_TIME, ceil, iso
from monitor.experiments import alerts as announcing
from monitor.experiments.experiment_set import ExperimentSet
from monitor.join.features import MAX_STORED_FEATURES, Feature
from monitor.windows.activity import VersionActivity
from monitor.windows.view import ModelView


def outgrown_features(view: ModelView) -> list[Feature]:
    """Those that need new bins, as far as there is room for them."""
    counted = count_features(view.window(view.timing.shortest, "provisional").sample.cells)
    if not len(counted.counts):
        counted = count_features(view.window(view.timing.longest, "provisional").sample.cells)
    outgrown = []
    for name in view.settings.features:
        code = view.codebook.feature_codes[name]
        feature, mine = view.codebook.features[code], counted.fields == code
        if feature.has_outgrown(group_sum(counted.bins[mine], counted.counts[mine], feature.width)):
            outgrown.append(feature)
    return outgrown[: MAX_STORED_FEATURES - len(view.codebook.features)]


def reset(
    view: ModelView, baselines: Baselines, firing: Firing, start: int | None, end: int | None, new_bins: bool
) -> list[AlertKey]:
    """Returns the keys of the alerts that rested on the old baselines. Raises UserError, having changed nothing."""
    if baselines.inputs is None:
        raise UserError("The model has had no prediction yet, so there is nothing to accept.")
    length, grain = view.timing.baseline, baselines.inputs.period.grain
    if start is None and end is None:
        # The days before an alert began are the old normal, so the new one starts after them and has yet to grow.
        ranges = {}
        for name, names, latest in ((INPUTS, INPUT_ALERTS, view.clock), (OUTCOMES, OUTCOME_ALERTS, view.end("mature"))):
            began = max((alert.window_end for key, alert in firing.items() if key.name in names), default=MIN_TIME)
            began = latest if new_bins and name == INPUTS else began
            first = max(latest - length, ceil(began, grain), baselines.inputs.period.start)
            ranges[name] = first, first + length
    else:
        start = (end or 0) - length if start is None else start
        end = start + length if end is None else end
        if start >= end:
            raise UserError("`from` must be before `to`.")
        if start > view.clock:
            raise UserError(f"`from` is ahead of the model's clock, which is at {iso(view.clock)}.")
        if end <= view.clock and not len(view.buckets.read(start, end, pinned=True)):
            raise UserError(f"No prediction from {iso(start)} to {iso(end)} is stored. Choose another period.")
        ranges = dict.fromkeys((INPUTS, OUTCOMES), (start, end))
    baselines.reset(ranges)
    return [key for key in firing if key.name in INPUT_ALERTS + OUTCOME_ALERTS]


class Checker:
    """It knows no clock but a view's. Each method returns the alerts that ended."""

    def __init__(
        self, watch: CheckRunner, roster: ExperimentSet, alerts: AlertTracker, traffic: VersionActivity
    ) -> None:
        self._watch = watch
        self._roster = roster
        self._alerts = alerts
        self._traffic = traffic

    def check(self, view: ModelView, live: bool) -> list[Alert]:
        found, guard = self._watched(view), self._watch.guard
        self._roster.check(view, guard)
        news = announcing.findings(self._roster.experiments, self._alerts.firing, view.clock, live)
        found += guard.run("verdicts", partial(list[Finding], news)) or []
        return self._record(found, view)

    def check_skipped(self, view: ModelView) -> list[Alert]:
        """For mature windows that maturity has leapt over. Experiments have no windows, and so miss nothing."""
        return self._record(self._watched(view), view)

    def reset_baseline(self, view: ModelView, start: int | None, end: int | None) -> tuple[list[Alert], bool]:
        """Also whether some features are to get new bins. Raises UserError, having changed nothing."""
        baselines = self._watch.baselines
        outgrown = outgrown_features(view) if start is None and end is None else []
        accepted = reset(view, baselines, self._alerts.firing, start, end, bool(outgrown))
        ended = self._alerts.end(accepted, view.clock, "accepted")
        baselines.update(view)
        for feature in outgrown:
            feature.replaced = True
        return ended, bool(outgrown)

    def _watched(self, view: ModelView) -> list[Finding]:
        self._watch.guard.run("baseline", partial(self._watch.baselines.update, view))
        return [*self._watch.check(view, self._alerts.firing)]

    def _record(self, findings: Iterable[Finding], view: ModelView) -> list[Alert]:
        names = {code: view.codebook.versions[code].text for code in view.retired}
        retired = {names[code]: since for code, since in view.retired.items()}
        withdrawn = {names[code] for code in self._traffic.withdrawn(view.retired)}
        mature_until = MIN_TIME if view.mature_until is None else view.mature_until
        return self._alerts.record(findings, view.clock, retired, mature_until, withdrawn)
