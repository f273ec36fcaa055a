"""LabelCoverageDrop: mature predictions have fewer labels than usual, so that their metrics cannot be trusted."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from monitor.aggregates.statistics import (
    FIRST_VALUE_STREAM,
    Stat,
)
from monitor.baseline.model import BaselineModel, Observed
from monitor.baseline.period import Baseline, Exclusion
from monitor.checks.comparison import BACK_WITHIN, PAST_TOLERANCE, Comparison, compare
from monitor.checks.findings import AlertKey, Breach, Finding, Firing, Recovered, StillBreached, evidence_phrase
from monitor.checks.throttle import SLOW_EVALS_PER_WINDOW, EvalThrottle
from monitor.core.arrays import Bools
from monitor.stats.intervals import Estimate, proportion
from monitor.tasks.metric import GroupedStats, Metric
from monitor.windows.health import ArrivalStats
from monitor.windows.view import ModelView

KEY = AlertKey("LabelCoverageDrop")
COLLAPSE = 0.2
"""The share of all labels whose loss is a collapse."""
SKEW = 0.05
"""The share of one class's labels whose loss, beyond that of the other's, bends the metrics."""
AFTER_A_BREAK = 0.02
"""The share that does where an absent outcome counts as negative or zero, when the feed is known to have broken."""


def _received(sample: GroupedStats, streams: range, has_labels: bool) -> Estimate:
    rows = sample.histogram(Stat.DELAY)
    stream = rows["stream"]
    labels = rows.total(rows.count * ((stream >= streams.start) & (stream < streams.stop)))
    return proportion(np.minimum(labels if has_labels else sample.labelled, sample.predictions), sample.predictions)


@dataclass(frozen=True)
class _Assessment:
    """By version."""

    found: Comparison
    doubtful: Bools
    broken: Bools
    lingering: Bools


class Coverage:
    def __init__(self, view: ModelView, baseline: Baseline, outcomes: ArrivalStats) -> None:
        self._baseline = baseline
        self._outcomes = outcomes
        self._is_firing = False
        settings, task = view.settings, view.settings.ml_task
        zeros = [value.zero_if_absent for value in settings.values.values()]
        self._assumes = settings.labels.absent == "negative" or any(zeros)
        # Clicks and purchases are the model's own doing, so fewer of them are as a rule a drop in its metrics.
        own_doing = (task.has_graded_items and settings.labels.absent == "negative") or (
            not task.has_labels and all(zeros)
        )
        self._collapse = 1 if own_doing else COLLAPSE
        by_class = task.has_positive_class and settings.labels.absent == "unknown"
        of_any_class, of_each_class = range(FIRST_VALUE_STREAM), [range(1), range(1, 2)]
        streams = [of_any_class, *of_each_class] if by_class else [of_any_class]
        self._metrics = [
            Metric(
                "", "higher", "share", "", partial(_received, streams=each, has_labels=task.has_labels), binomial=True
            )
            for each in streams
        ]
        self._norm = BaselineModel(baseline, self._metrics, task.group, [*view.timing.windows.values()], segments=False)
        self._pace = EvalThrottle(
            baseline, "mature", SLOW_EVALS_PER_WINDOW, self._judge, lambda each: bool(each.lingering.any())
        )

    def doubtful_versions(self, view: ModelView) -> list[int]:
        """Doubt takes less evidence than any alert, and so comes before the false drop that lost labels would cause."""
        assessments = filter(None, (self._judge(view, length) for length in view.timing.windows.values()))
        return [version for each in assessments for version in each.found.now.versions[each.doubtful].tolist()]

    def check(self, view: ModelView, firing: Firing) -> Iterator[Finding]:
        self._is_firing = KEY in firing
        assessments, until = self._pace.comparisons(view), view.end("mature")
        broken = [(each.found, at) for each in assessments for at in np.flatnonzero(each.broken).tolist()]
        if KEY in firing and any(each.lingering.any() for each in assessments):
            yield StillBreached(KEY, until)
            self._baseline.exclude(Exclusion(firing[KEY].window_end, until))
        elif KEY in firing and assessments:
            yield Recovered(KEY, until, view.timing.resolve_after)
        elif broken:
            found, at = max(broken, key=lambda each: each[0].certainty[0, each[1]])
            yield Breach(KEY, until, "warning", _summary(view, found, at))
            self._baseline.exclude(Exclusion(found.window.start, until))

    def _judge(self, view: ModelView, length: int) -> _Assessment | None:
        window = view.window(length, "mature")
        now = Observed.of(self._metrics, window.sample)
        if not now.figures.any() or not (usuals := self._norm.expect(window.start, window.end, now)):
            return None
        began, ended = self._outcomes.outage
        broke = self._is_firing or (window.start < ended and window.end > began - view.settings.labels.wait)
        shares = np.array([[AFTER_A_BREAK if broke and self._assumes else self._collapse], [SKEW], [SKEW]])
        shares = shares[: len(self._metrics)]
        tolerances = [shares * usual.value * (1 + usual.unseen) for usual in usuals]
        found = compare(window, self._metrics, now, usuals, tolerances, view.settings.checks.z_threshold)
        # A class has lost labels if it fell further than all did, and the labels that are missing can explain that.
        lost = np.nan_to_num(found.drop[0] / np.maximum(found.usual[0], 1e-12))
        allowed = found.tolerance + np.maximum(lost, 0) * found.usual * (np.arange(len(shares)) > 0)[:, None]
        beyond = np.fmax.reduce(np.where(found.drop[0] >= found.drop / 2, found.z(found.drop, allowed), np.nan))
        certainty = found.certainty[0]
        return _Assessment(
            found,
            doubtful=(certainty > PAST_TOLERANCE) & (beyond > BACK_WITHIN),
            broken=(certainty > found.limit) & (beyond > PAST_TOLERANCE + 1),
            lingering=(certainty > BACK_WITHIN) & (beyond > 1),
        )


def _summary(view: ModelView, found: Comparison, at: int) -> str:
    version, window = int(found.now.versions[at]), found.window
    shares = found.value[:, at] / np.maximum(found.usual[:, at], 1e-12)
    worst = int(shares.argmin()) if shares.min() < shares[0] - SKEW else 0
    what = f"the label {view.settings.classes[worst - 1]}" if worst else "an outcome"
    return (
        f"The share of the predictions of version {view.codebook.versions[version].text} that got {what} fell from "
        f"{100 * found.usual[worst, at]:.3g}% to {100 * found.value[worst, at]:.3g}%, "
        f"{evidence_phrase(view, version, found.now.cases[0, at], window.start, window.end)} "
        "Its metric alerts are held. Look at the label feed, and at whether its ids still match."
    )
