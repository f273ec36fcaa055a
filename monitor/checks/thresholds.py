"""The check behind MetricThreshold: a metric is past a fixed limit that the user set under `alerts`.

This check needs no baseline. Each limit is judged in its own window, for each version and each segment value that it
names. An alert's key holds the limit's settings as text, called its *rule*, so editing the limit ends the alert.

A limit on a fairness ratio needs more evidence. A small group's ratio swings widely by chance, and many groups are
judged at every check. So the alert starts only if the ratio's whole confidence interval is past the limit. The alert
then lasts for as long as the ratio itself is past the limit.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from monitor.checks.base import CheckContext, CheckResult, Inhibition
from monitor.checks.findings import AlertKey, Breach, Finding, Recovered, alert_key, key_codes, retired_note
from monitor.config.base import period
from monitor.config.limits import Limit
from monitor.config.spelling import MISSING
from monitor.core.arrays import Bools, Floats
from monitor.core.times import MAX_TIME, WEEK, format_duration, iso
from monitor.stats.intervals import Estimate
from monitor.tasks.metric import GroupedStats, Metric
from monitor.windows.view import ModelView, Window

ALERT_NAME = "MetricThreshold"
LIMIT_Z = 3.5
"""The width, in standard errors, of the confidence interval of a fairness ratio that must be past its limit."""


class ThresholdCheck:
    """Raises MetricThreshold for a model's fixed limits."""

    name = "limits"

    def __init__(self, limits: Iterable[Limit]) -> None:
        self._limits = {_rule(limit): limit for limit in limits}

    def evaluate(self, view: ModelView, context: CheckContext[Any]) -> CheckResult[Any]:
        findings: list[Finding] = []
        could_fire = context.could_fire
        for rule, limit in self._limits.items():
            firing = [key for key in context.firing if key.rule == rule]
            judge = _LimitJudge(view, limit, rule, firing, context.inhibition)
            result = judge.evaluate_ratio() if judge.metric.compares_groups else judge.evaluate(could_fire)
            findings += result.findings
            could_fire = could_fire or result.could_fire
        removed = [key for key in context.firing if key.name == ALERT_NAME and key.rule not in self._limits]
        findings += [Recovered(key, MAX_TIME, ending="removed") for key in removed]
        return CheckResult(findings, could_fire=could_fire)


def _rule(limit: Limit) -> str:
    """Returns the text that identifies a limit. `min_n` and `for` can be edited without ending its alert."""
    return limit.model_dump_json(exclude_defaults=True, exclude={"min_n", "lasting"})


class _RatioReading(NamedTuple):
    """A fairness ratio in one window. Each array has an entry per group of the window."""

    window: Window
    estimate: Estimate  # with the interval of LIMIT_Z
    judged: Bools


@dataclass(frozen=True)
class _LimitJudge:
    """Judges one limit in one view. `firing` has the keys of that limit's alerts."""

    view: ModelView
    limit: Limit
    rule: str
    firing: list[AlertKey]
    inhibition: Inhibition

    @property
    def metric(self) -> Metric:
        return self.view.metrics[self.limit.metric]

    def evaluate(self, could_fire: bool) -> CheckResult[Any]:
        """Judges a limit on any metric but a fairness ratio. A limit with no `window` uses the first window."""
        window_name = self.limit.window or next(iter(self.view.timing.windows))
        window = self._window(period(window_name))
        estimate = self.metric.estimate(window.stats)
        judged, is_past = self._judgeable(window, estimate), self._is_past(estimate.value, estimate.value)
        # The inhibition is expensive, so it is consulted only if it could change the result.
        if self.firing or (judged & is_past).any() or (judged.any() and not could_fire):
            judged &= ~self.inhibition.covers(window, window.stats.versions)
        findings: list[Finding] = []
        for group in np.flatnonzero(judged if self.firing else judged & is_past).tolist():
            key = self._key(window, group, window_name)
            if is_past[group]:
                findings.append(self._breach(key, window, group, estimate))
            elif key in self.firing:
                findings.append(Recovered(key, window.end))
        return CheckResult([*findings, *self._ended(window)], could_fire=bool(judged.any()))

    def evaluate_ratio(self) -> CheckResult[Any]:
        """Judges a limit on a fairness ratio.

        A limit with no `window` is judged in every window. A short window shows a sudden gap first, and only a long
        window has enough cases of a small group. If all are shorter than a week, the last seven days are judged too.
        """
        view, limit = self.view, self.limit
        lengths = [period(limit.window)] if limit.window else [*view.timing.windows.values()]
        readings = [self._read_ratio(self._window(length)) for length in lengths]

        def breach(key: AlertKey, window: Window, group: int) -> Breach:
            return self._breach(key, window, group, window.stats.estimate(self.metric))

        findings: dict[AlertKey, Finding] = {}
        # A later window is longer, and its finding replaces that of a shorter window.
        for key in self.firing:
            for window, estimate, judged in readings:
                group = window.stats.groups.get(key_codes(view, key))
                if group is not None and judged[group]:
                    is_past = self._is_past(estimate.value, estimate.value)[group]
                    findings[key] = breach(key, window, group) if is_past else Recovered(key, window.end)
        # The week can only show a breach, since a recovery that waited for it would come days late. The week goes
        # first, so that a window that ends later replaces its finding.
        if not limit.window and max(lengths) < WEEK:
            readings.insert(0, self._read_ratio(self._window(WEEK, whole_days=True)))
        for window, estimate, judged in readings:
            for group in np.flatnonzero(judged & self._is_past(estimate.low, estimate.high)).tolist():
                key = self._key(window, group, limit.window)
                findings[key] = breach(key, window, group)
        ended = self._ended(self._window(max(lengths)))
        return CheckResult([*findings.values(), *ended], could_fire=any(each.judged.any() for each in readings))

    def _window(self, length: int, whole_days: bool = False) -> Window:
        segments = bool(self.limit.segment) or self.metric.compares_groups
        return self.view.window(length, self.limit.basis_for(self.metric.needs_labels), segments, whole_days)

    def _read_ratio(self, window: Window) -> _RatioReading:
        estimate = window.stats.estimate(replace(self.metric, estimate=partial(self.metric.estimate, z=LIMIT_Z)))
        judged = self._judgeable(window, estimate)
        if judged.any():
            judged &= ~self.inhibition.covers(window, window.stats.versions)
        return _RatioReading(window, estimate, judged)

    def _judgeable(self, window: Window, estimate: Estimate) -> Bools:
        """Marks the watched groups that have a value, enough cases, and the outcomes that the limit's basis needs."""
        watched = np.array([*map(self._watches, window.stats.segments.tolist())], bool)
        judgeable: Bools = watched & (estimate.n >= self.limit.min_n) & ~np.isnan(estimate.value)
        if self.view.needs_negatives(self.metric):
            judgeable &= ~self.view.awaits_negatives(window.stats)
        if window.basis != self.limit.basis and self.metric.needs_labels:
            judgeable &= _has_every_outcome(self.view, self.limit, window.stats, estimate)
        return judgeable

    def _watches(self, segment: int) -> bool:
        """Says whether the limit applies to a segment, where code 0 is all traffic.

        A limit on a ratio applies to the reference group and to `__missing__` only if the limit names that value.
        """
        references = self.view.settings.fairness if self.metric.compares_groups else {}
        named = self.limit.segment or dict.fromkeys(references)
        if not segment:
            return not named
        entry = self.view.codebook.segments[segment]
        if entry.field not in named:
            return False
        if named[entry.field] is None:
            return not references or entry.text not in (MISSING, references[entry.field])
        return entry.text == named[entry.field]

    def _is_past(self, low: Floats, high: Floats) -> Bools:
        """Marks the ranges that are wholly under `below`, or wholly over `above`."""
        under = high < (-np.inf if self.limit.below is None else self.limit.below)
        is_past: Bools = under | (low > (np.inf if self.limit.above is None else self.limit.above))
        return is_past

    def _key(self, window: Window, group: int, window_name: str | None) -> AlertKey:
        version, segment = int(window.stats.versions[group]), int(window.stats.segments[group])
        key = alert_key(self.view, ALERT_NAME, version, segment, metric=self.limit.metric, rule=self.rule)
        return replace(key, window=window_name)

    def _breach(self, key: AlertKey, window: Window, group: int, estimate: Estimate) -> Breach:
        limit, value = self.limit, estimate.value[group]
        shown = f"{value:.4g}"
        if self.metric.compares_groups:
            shown = (
                f"{value:.3g} ({estimate.low[group]:.3g} to {estimate.high[group]:.3g}) against the reference group "
                f"{self.view.settings.fairness[key.segment or '']}"
            )
        side = limit.describe_breach(is_under=limit.below is not None and bool(value < limit.below))
        summary = (
            f"{limit.metric}{key.segment_phrase} is {shown}, {side}, on {estimate.n[group]:,.0f} cases in the "
            f"{format_duration(window.end - window.start)} up to {iso(window.end)}."
        )
        if limit.basis == "provisional" and self.metric.needs_labels:
            summary += " The window is provisional: some of its labels are still to come."
        summary += retired_note(self.view, int(window.stats.versions[group]))
        return Breach(key, window.end, limit.severity, summary, for_duration=limit.lasting)

    def _ended(self, window: Window) -> list[Finding]:
        """Ends the alerts that could never recover, because their metric is unknowable or their segment is gone."""
        view, stats, metric, findings = self.view, window.stats, self.metric, list[Finding]()
        if self.firing and stats.caveats and metric.needs_labels and self.limit.metric not in view.settings.values:
            gaps = stats.caveats.against(metric.needs)
            groups = {key: stats.groups.get(key_codes(view, key)) for key in self.firing}
            undefined = [key for key, group in groups.items() if group is not None and gaps[group]]
            findings += [Recovered(key, window.end, ending="undefined") for key in undefined]
        for key in self.firing:
            if key.segment and view.segment_is_gone(*key_codes(view, key), window.end - window.start):
                findings.append(Recovered(key, window.end, ending="retired"))
        return findings


def _has_every_outcome(view: ModelView, limit: Limit, stats: GroupedStats, estimate: Estimate) -> Bools:
    """Marks the groups in which every prediction has its outcome. Before maturity, only those are unbiased."""
    if value := view.settings.values.get(limit.metric):
        complete: Bools = (estimate.n >= stats.predictions) & (value.combine != "sum")
    elif (definition := view.settings.definitions.get(limit.metric)) and definition.values:
        complete = np.zeros(len(stats), bool)  # A label does not show that the values have come too.
    else:
        # One click labels a ranked list, and more clicks may follow.
        complete = (stats.labelled >= stats.labellable) & (not view.settings.ml_task.has_graded_items)
    return complete
