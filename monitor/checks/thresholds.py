"""The check behind MetricThreshold: a metric is past a fixed limit that the user set under `alerts`.

This check needs no baseline. Each limit is judged in its own window, for each version and each segment value that it
names. An alert's key holds the limit's settings as text, called its *rule*, so editing the limit ends the alert.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from monitor.checks.base import CheckContext, CheckResult, Inhibition
from monitor.checks.findings import AlertKey, Breach, Finding, Recovered, alert_key, key_codes, retired_note
from monitor.checks.ratio_limits import evaluate_ratio_limit
from monitor.config.base import period
from monitor.config.limits import Limit
from monitor.core.arrays import Bools
from monitor.core.times import MAX_TIME, format_duration, iso
from monitor.stats.intervals import Estimate
from monitor.tasks.metric import GroupedStats
from monitor.windows.view import ModelView, Window

ALERT_NAME = "MetricThreshold"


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
            evaluate = _evaluate_ratio if view.metrics[limit.metric].compares_groups else _evaluate_limit
            result = evaluate(view, limit, rule, firing, context.inhibition, could_fire)
            findings += result.findings
            could_fire = result.could_fire
        removed = [key for key in context.firing if key.name == ALERT_NAME and key.rule not in self._limits]
        findings += [Recovered(key, MAX_TIME, ending="removed") for key in removed]
        return CheckResult(findings, could_fire=could_fire)


def _rule(limit: Limit) -> str:
    """Returns the text that identifies a limit. `min_n` and `for` can be edited without ending its alert."""
    return limit.model_dump_json(exclude_defaults=True, exclude={"min_n", "lasting"})


def _evaluate_limit(
    view: ModelView, limit: Limit, rule: str, firing: list[AlertKey], inhibition: Inhibition, could_fire: bool
) -> CheckResult[Any]:
    window_name = limit.window or next(iter(view.timing.windows))
    metric = view.metrics[limit.metric]
    basis = limit.basis_for(metric.needs_labels)
    window = view.window(period(window_name), basis, segments=bool(limit.segment))
    stats = window.stats
    estimate = metric.estimate(stats)
    judged = _named_groups(view, stats, limit) & _judgeable(view, limit, window, estimate)
    under = estimate.value < (-np.inf if limit.below is None else limit.below)
    over = estimate.value > (np.inf if limit.above is None else limit.above)
    # The inhibition is expensive, so it is consulted only if it could change the result.
    if firing or (judged & (under | over)).any() or (judged.any() and not could_fire):
        judged &= ~inhibition.covers(window, stats.versions)

    findings: list[Finding] = []
    for group in np.flatnonzero(judged if firing else judged & (under | over)).tolist():
        version, segment = int(stats.versions[group]), int(stats.segments[group])
        key = alert_key(view, ALERT_NAME, version, segment, metric=limit.metric, window=window_name, rule=rule)
        if under[group] or over[group]:
            summary = _summary(limit, key, window, estimate, group, under[group])
            if limit.basis == "provisional" and metric.needs_labels:
                summary += " The window is provisional: some of its labels are still to come."
            summary += retired_note(view, version)
            findings.append(Breach(key, window.end, limit.severity, summary, for_duration=limit.lasting))
        elif key in firing:
            findings.append(Recovered(key, window.end))
    findings += _ended(view, limit, firing, window)
    return CheckResult(findings, could_fire=could_fire or bool(judged.any()))


def _evaluate_ratio(
    view: ModelView, limit: Limit, rule: str, firing: list[AlertKey], inhibition: Inhibition, could_fire: bool
) -> CheckResult[Any]:
    details = {"metric": limit.metric, "rule": rule} | ({"window": limit.window} if limit.window else {})

    def key_of(version: int, segment: int) -> AlertKey:
        return alert_key(view, ALERT_NAME, version, segment, **details)

    judgeable = partial(_judgeable, view, limit)
    findings, was_judged = evaluate_ratio_limit(view, limit, firing, key_of, judgeable, inhibition)
    if firing:
        length = period(limit.window) if limit.window else max(view.timing.windows.values())
        basis = limit.basis_for(view.metrics[limit.metric].needs_labels)
        findings += _ended(view, limit, firing, view.window(length, basis, segments=True))
    return CheckResult(findings, could_fire=could_fire or was_judged)


def _judgeable(view: ModelView, limit: Limit, window: Window, estimate: Estimate) -> Bools:
    """Marks the groups that have a value, enough cases, and the outcomes that the limit's basis asks for."""
    judgeable: Bools = (estimate.n >= limit.min_n) & ~np.isnan(estimate.value)
    if window.basis != limit.basis and view.metrics[limit.metric].needs_labels:
        judgeable &= _has_every_outcome(view, limit, window.stats, estimate)
    return judgeable


def _ended(view: ModelView, limit: Limit, firing: list[AlertKey], window: Window) -> list[Finding]:
    """Ends the alerts whose recovery no window could show, as their metric is unknowable or their segment gone."""
    stats, metric, findings = window.stats, view.metrics[limit.metric], list[Finding]()
    if firing and stats.caveats and metric.needs_labels and limit.metric not in view.settings.values:
        gaps = stats.caveats.against(metric.needs)
        groups = {key: stats.groups.get(key_codes(view, key)) for key in firing}
        undefined = [key for key, group in groups.items() if group is not None and gaps[group]]
        findings += [Recovered(key, window.end, ending="undefined") for key in undefined]
    for key in firing:
        if key.segment and view.segment_is_gone(*key_codes(view, key), window.end - window.start):
            findings.append(Recovered(key, window.end, ending="retired"))
    return findings


def _summary(limit: Limit, key: AlertKey, window: Window, estimate: Estimate, group: int, is_under: bool) -> str:
    side = limit.describe_breach(is_under)
    return (
        f"{limit.metric}{key.segment_phrase} is {estimate.value[group]:.4g}, {side}, on {estimate.n[group]:,.0f} "
        f"cases in the {format_duration(window.end - window.start)} up to {iso(window.end)}."
    )


def _named_groups(view: ModelView, stats: GroupedStats, limit: Limit) -> Bools:
    """Marks the groups that a limit is about: all traffic, one value of a segment, or each value of a segment."""
    if not limit.segment:
        return np.equal(stats.segments, 0)
    ((field, value),) = limit.segment.items()
    entries = [view.codebook.segments[code] if code else None for code in stats.segments.tolist()]
    return np.array([bool(entry and entry.field == field and value in (None, entry.text)) for entry in entries], bool)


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
