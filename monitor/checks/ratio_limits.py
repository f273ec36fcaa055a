"""Judges a fixed limit on a fairness ratio, for the check in thresholds.py.

A small group's ratio swings widely by chance, and a limit is judged for many groups at every check. So a ratio breaches
its limit only if it is clearly past it. The alert then lasts for as long as the ratio itself is past the limit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from monitor.checks.base import Inhibition
from monitor.checks.findings import AlertKey, Breach, Finding, Recovered, key_codes, retired_note
from monitor.config.base import period
from monitor.config.limits import Limit
from monitor.config.spelling import MISSING
from monitor.core.arrays import Bools, Floats
from monitor.core.times import WEEK, format_duration, iso
from monitor.stats.intervals import Estimate
from monitor.windows.view import ModelView, Window

LIMIT_Z = 3.5
"""A ratio is clearly past a limit if its whole interval of this many standard errors is."""


@dataclass(frozen=True)
class _Reading:
    """A ratio in one window. Each array has an entry per group of the window."""

    window: Window
    estimate: Estimate  # with the interval of LIMIT_Z
    judged: Bools


def evaluate_ratio_limit(
    view: ModelView,
    limit: Limit,
    firing: list[AlertKey],
    key_of: Callable[[int, int], AlertKey],
    judgeable: Callable[[Window, Estimate], Bools],
    inhibition: Inhibition,
) -> tuple[list[Finding], bool]:
    """Returns the findings, and whether any group could be judged.

    A limit with no `window` is judged in every window: a short one shows a sudden gap first, and only a long one has
    enough cases of a small group. If the windows are shorter than a week, the last seven whole days are judged too.
    `key_of` takes a version's and a segment's code. `judgeable` marks the groups whose labels are complete enough.
    """
    lengths = [period(limit.window)] if limit.window else [*view.timing.windows.values()]
    basis = limit.basis_for(view.metrics[limit.metric].needs_labels)
    read = partial(_read, view, limit, judgeable, inhibition)
    readings = [read(view.window(length, basis, segments=True)) for length in lengths]
    findings: dict[AlertKey, Finding] = {}
    # A later window is longer, and its finding replaces that of a shorter one.
    for key in firing:
        for reading in readings:
            group = reading.window.stats.groups.get(key_codes(view, key))
            if group is not None and reading.judged[group]:
                is_past = _is_past(limit, reading.estimate.value, reading.estimate.value)[group]
                findings[key] = (
                    _breach(view, limit, key, reading, group) if is_past else Recovered(key, reading.window.end)
                )
    # The week can only show a breach, since a recovery that waited for it would come days late. It goes first, so that
    # a window that ends later replaces its finding.
    if not limit.window and max(lengths) < WEEK:
        readings.insert(0, read(view.whole_days(WEEK, basis, segments=True)))
    for reading in readings:
        stats, estimate = reading.window.stats, reading.estimate
        for group in np.flatnonzero(reading.judged & _is_past(limit, estimate.low, estimate.high)).tolist():
            key = key_of(int(stats.versions[group]), int(stats.segments[group]))
            findings[key] = _breach(view, limit, key, reading, group)
    return [*findings.values()], any(reading.judged.any() for reading in readings)


def _read(
    view: ModelView,
    limit: Limit,
    judgeable: Callable[[Window, Estimate], Bools],
    inhibition: Inhibition,
    window: Window,
) -> _Reading:
    metric, stats = view.metrics[limit.metric], window.stats
    estimate = stats.estimate(replace(metric, estimate=partial(metric.estimate, z=LIMIT_Z)))
    is_named = np.array([_is_named(view, limit, code) for code in stats.segments.tolist()], bool)
    judged = is_named & judgeable(window, estimate)
    if judged.any():
        judged &= ~inhibition.covers(window, stats.versions)
    return _Reading(window, estimate, judged)


def _is_named(view: ModelView, limit: Limit, segment: int) -> bool:
    """Says whether a limit watches a group. The reference group and `__missing__` are watched only if named."""
    if not segment:
        return False
    entry, references = view.codebook.segments[segment], view.settings.fairness
    named = limit.segment or dict.fromkeys(references)
    if entry.field not in named:
        return False
    if named[entry.field] is None:
        return entry.text not in (MISSING, references[entry.field])
    return entry.text == named[entry.field]


def _is_past(limit: Limit, low: Floats, high: Floats) -> Bools:
    """Marks the ranges that are wholly under `below`, or wholly over `above`."""
    under = high < (-np.inf if limit.below is None else limit.below)
    is_past: Bools = under | (low > (np.inf if limit.above is None else limit.above))
    return is_past


def _breach(view: ModelView, limit: Limit, key: AlertKey, reading: _Reading, group: int) -> Breach:
    window = reading.window
    shown = window.stats.estimate(view.metrics[limit.metric]).at(group)
    side = limit.describe_breach(is_under=limit.below is not None and bool(shown.value < limit.below))
    summary = (
        f"{limit.metric}{key.segment_phrase} is {shown.value:.3g} ({shown.low:.3g} to {shown.high:.3g}) against the "
        f"reference group {view.settings.fairness[key.segment or '']}, {side}, on {shown.n:,.0f} cases in the "
        f"{format_duration(window.end - window.start)} up to {iso(window.end)}."
    )
    if limit.basis == "provisional" and view.metrics[limit.metric].needs_labels:
        summary += " The window is provisional: some of its labels are still to come."
    summary += retired_note(view, int(window.stats.versions[group]))
    return Breach(key, window.end, limit.severity, summary, for_duration=limit.lasting)
