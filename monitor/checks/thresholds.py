"""MetricThreshold: a metric is past a limit that the user set."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from monitor.checks.findings import AlertKey, Breach, Finding, Recovered, alert_key, key_codes, retired_note
from monitor.checks.inhibition import Inhibition
from monitor.config.base import period
from monitor.config.limits import Limit
from monitor.core.arrays import Bools
from monitor.core.times import MAX_TIME, format_duration, iso
from monitor.stats.intervals import Estimate
from monitor.tasks.metric import GroupedStats
from monitor.windows.view import ModelView, Window

NAME = "MetricThreshold"


class Limits:
    """A model's fixed limits."""

    def __init__(self, limits: Iterable[Limit]) -> None:
        self._rules = {_rule(limit): limit for limit in limits}
        self.could_fire = False
        """Whether any check so far had a window that a limit could judge."""

    def check(self, view: ModelView, firing: Collection[AlertKey], hold: Inhibition) -> Iterator[Finding]:
        for rule, limit in self._rules.items():
            yield from self._check(view, limit, rule, [key for key in firing if key.rule == rule], hold)
        for key in firing:
            if key.name == NAME and key.rule not in self._rules:
                yield Recovered(key, MAX_TIME, ending="removed")

    def _check(
        self, view: ModelView, limit: Limit, rule: str, firing: list[AlertKey], hold: Inhibition
    ) -> Iterator[Finding]:
        name = limit.window or next(iter(view.timing.windows))
        window = view.window(period(name), limit.basis, segments=bool(limit.segment))
        sample = window.sample
        estimate = view.metrics[limit.metric].estimate(sample)
        known = _watched(view, window, limit) & (estimate.n >= limit.min_n) & ~np.isnan(estimate.value)
        if window.basis != limit.basis:
            known &= _has_every_outcome(view, limit, sample, estimate)
        under = estimate.value < (-np.inf if limit.below is None else limit.below)
        over = estimate.value > (np.inf if limit.above is None else limit.above)
        if firing or (known & (under | over | (not self.could_fire))).any():
            known &= ~hold.covers(window, sample.versions)
        self.could_fire |= bool(known.any())
        for at in np.flatnonzero(known if firing else known & (under | over)).tolist():
            version, segment = int(sample.versions[at]), int(sample.segments[at])
            key = alert_key(view, NAME, version, segment, metric=limit.metric, window=name, rule=rule)
            if under[at] or over[at]:
                side = f"below the limit of {limit.below:g}" if under[at] else f"above the limit of {limit.above:g}"
                summary = (
                    f"{limit.metric}{key.segment_phrase} is {estimate.value[at]:.4g}, {side}, on {estimate.n[at]:,.0f} "
                    f"cases in the {format_duration(window.end - window.start)} up to {iso(window.end)}."
                )
                if limit.basis == "provisional":
                    summary += " The window is provisional: some of its labels are still to come."
                summary += retired_note(view, version)
                yield Breach(key, window.end, limit.severity, summary, for_duration=limit.lasting)
            elif key in firing:
                yield Recovered(key, window.end)
        for key in firing:
            if key.segment and view.segment_is_gone(*key_codes(view, key), period(name)):
                yield Recovered(key, window.end, ending="retired")


def _rule(limit: Limit) -> str:
    return limit.model_dump_json(exclude_defaults=True, exclude={"min_n", "lasting"})


def _has_every_outcome(view: ModelView, limit: Limit, sample: GroupedStats, estimate: Estimate) -> Bools:
    """Marks the groups in which every prediction has its outcome. Only those are a fair sample before they mature."""
    if value := view.settings.values.get(limit.metric):
        complete: Bools = (estimate.n >= sample.predictions) & (value.combine != "sum")
    else:
        # One click labels a ranked list, and more clicks may follow.
        complete = (sample.labelled >= sample.predictions) & (not view.settings.ml_task.has_graded_items)
    return complete


def _watched(view: ModelView, window: Window, limit: Limit) -> Bools:
    codes = window.sample.segments
    if not limit.segment:
        return np.equal(codes, 0)
    ((field, value),) = limit.segment.items()
    words = [view.codebook.segments[code] if code else None for code in codes.tolist()]
    return np.array([bool(word and word.field == field and value in (None, word.text)) for word in words], bool)
