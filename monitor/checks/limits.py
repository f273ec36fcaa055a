"""MetricThreshold: a metric is past a limit that the user set."""

from collections.abc import Collection, Iterator

import numpy as np

from monitor.arrays import Bools
from monitor.checks.alerts import AllClear, Finding, Subject, Trouble, if_retired, subject_of
from monitor.checks.hold import Hold
from monitor.config.base import period
from monitor.config.limits import Limit
from monitor.times import FOREVER, format_duration, iso
from monitor.windows.view import View, Window

NAME = "MetricThreshold"


def check_limits(view: View, firing: Collection[Subject], hold: Hold) -> Iterator[Finding]:
    rules = {_rule(limit): limit for limit in view.settings.alerts}
    for rule, limit in rules.items():
        yield from _check(view, limit, rule, [subject for subject in firing if subject.rule == rule], hold)
    for subject in firing:
        if subject.name == NAME and subject.rule not in rules:
            yield AllClear(subject, FOREVER, ending="removed")


def _rule(limit: Limit) -> str:
    return limit.model_dump_json(exclude_defaults=True, exclude={"min_n", "lasting"})


def _check(view: View, limit: Limit, rule: str, firing: list[Subject], hold: Hold) -> Iterator[Finding]:
    name = limit.window or next(iter(view.timing.windows))
    window = view.window(period(name), limit.basis, segments=bool(limit.segment))
    sample = window.sample
    estimate = view.metrics[limit.metric].estimate(sample)
    known = _watched(view, window, limit) & (estimate.n >= limit.min_n) & ~np.isnan(estimate.value)
    under = estimate.value < (-np.inf if limit.below is None else limit.below)
    over = estimate.value > (np.inf if limit.above is None else limit.above)
    if firing or (known & (under | over)).any():
        known &= ~hold.covers(window, sample.versions)

    for at in np.flatnonzero(known if firing else known & (under | over)).tolist():
        version, segment = int(sample.versions[at]), int(sample.segments[at])
        subject = subject_of(view, NAME, version, segment, metric=limit.metric, window=name, rule=rule)
        if under[at] or over[at]:
            side = f"below the limit of {limit.below:g}" if under[at] else f"above the limit of {limit.above:g}"
            summary = (
                f"{limit.metric}{subject.whose} is {estimate.value[at]:.4g}, {side}, on {estimate.n[at]:,.0f} cases "
                f"in the {format_duration(window.end - window.start)} up to {iso(window.end)}.{_caveat(window, limit)}"
            )
            summary += if_retired(view, version)
            yield Trouble(subject, window.end, limit.severity, summary, lasting=limit.lasting)
        elif subject in firing:
            yield AllClear(subject, window.end)


def _watched(view: View, window: Window, limit: Limit) -> Bools:
    codes = window.sample.segments
    if not limit.segment:
        return np.equal(codes, 0)
    ((field, value),) = limit.segment.items()
    words = [view.codebook.segments[code] if code else None for code in codes.tolist()]
    return np.array([bool(word and word.field == field and value in (None, word.text)) for word in words], bool)


def _caveat(window: Window, limit: Limit) -> str:
    if window.basis == "mature":
        return ""
    cause = ", because the delay of this model's labels is not known yet" if limit.basis == "mature" else ""
    return f" The window is provisional{cause}: some of its labels are still to come."
