"""The check behind LabelCoverageDrop: mature predictions have fewer labels than usual, so their metrics may be wrong.

*Coverage* is the share of predictions that got an outcome, of those that can. It is compared with its baseline and with
the recent past. A binary model also has the coverage of each class, since losing one class's labels biases its metrics.

The check also says which versions are *doubtful*: they may have lost labels. The runner inhibits their metric alerts. A
version becomes doubtful on less evidence than an alert needs, so it is inhibited before the lost labels can raise a
false MetricDrop.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from monitor.aggregates.statistics import FIRST_VALUE_STREAM, Stat
from monitor.baseline.coverage import CoverageModel
from monitor.baseline.metrics import Expected
from monitor.baseline.period import Exclusion
from monitor.baseline.placement import Baselines
from monitor.checks.arrivals import max_outcome_silence
from monitor.checks.base import (
    SLOW_EVALS_PER_WINDOW,
    BaselineCheck,
    BaselineSource,
    CheckContext,
    CheckResult,
    mature_source,
)
from monitor.checks.comparison import PAST_TOLERANCE_Z, RECOVERY_Z, MetricComparison, compare_metrics
from monitor.checks.findings import AlertKey, Breach, Firing, Recovered, StillBreached, evidence_phrase
from monitor.config.model import ModelSettings
from monitor.core.arrays import Bools, ratio
from monitor.stats import confusion
from monitor.stats.design_effects import Coverage, Share
from monitor.stats.intervals import Estimate, proportion
from monitor.tasks.binary import NEGATIVES, POSITIVES, TP
from monitor.tasks.classifier import from_confusion
from monitor.tasks.metric import GroupedStats, Metric
from monitor.windows.corrections import is_weighted_by_score
from monitor.windows.view import ModelView

KEY = AlertKey("LabelCoverageDrop")
TOLERATED_LOSS = 0.2
"""The share of all labels that may be lost: coverage may fall from 50% to 40%."""
TOLERATED_CLASS_LOSS = 0.05
"""The share of one class's labels that may be lost, beyond the share that all labels have lost."""
TOLERATED_LOSS_AFTER_OUTAGE = 0.02
"""The share that may be lost when the feed is known to have broken, if an absent outcome counts as negative or zero."""
_SHARE_CAUGHT = Metric(
    "share caught",
    "higher",
    "share",
    "",
    from_confusion(confusion.recall),
    binomial=True,
    proxy=Share((TP,), POSITIVES),
)
"""The share of the positives that were flagged. It stays the same when a feed loses labels at random."""


@dataclass(frozen=True)
class CoverageResult:
    """The label coverage of one window. The boolean arrays have an entry for each version."""

    comparison: MetricComparison  # metric 0 is the coverage of all labels, and that of each class may follow
    doubtful: Bools
    fires: Bools
    still_breached: Bools
    is_below_baseline: bool = False  # whether only the recent past makes the coverage normal

    @property
    def is_near(self) -> bool:
        return bool(self.still_breached.any())

    @property
    def doubtful_versions(self) -> list[int]:
        versions: list[int] = self.comparison.observed.versions[self.doubtful].tolist()
        return versions


class CoverageCheck(BaselineCheck[CoverageModel, CoverageResult]):
    """Raises LabelCoverageDrop, as one alert for the whole model."""

    name = "coverage"
    basis = "mature"
    evals_per_window = SLOW_EVALS_PER_WINDOW

    def source(self, view: ModelView, baselines: Baselines) -> BaselineSource | None:
        return None if KEY.name in view.settings.checks.disable else mature_source(view, baselines.coverage)

    def new_model(self, view: ModelView, source: BaselineSource) -> CoverageModel:
        task, stream_sets = view.settings.ml_task, [range(FIRST_VALUE_STREAM)]
        if task.has_positive_class and view.settings.labels.absent == "unknown":
            # Streams 0 and 1 are the negative and the positive labels.
            stream_sets += [range(1), range(1, 2)]
        estimates = (partial(_coverage, streams=streams, has_labels=task.has_labels) for streams in stream_sets)
        metrics = [
            Metric("", "higher", "share", "", estimate, binomial=True, proxy=Coverage(strata))
            for estimate, strata in zip(estimates, [(), NEGATIVES, POSITIVES], strict=False)
        ]
        if task.has_positive_class and view.settings.labels.absent == "negative":
            metrics.append(_SHARE_CAUGHT)
        return CoverageModel(source.baseline, view.timing, task, metrics, source.stored)

    def compare(self, view: ModelView, baseline: CoverageModel, firing: Firing, length: int) -> list[CoverageResult]:
        window, settings, metrics = view.window(length, self.basis), view.settings, baseline.metrics
        observed = baseline.observe(window)
        if not observed.estimates.any() or not (expectations := baseline.expect(window, observed)):
            return []
        began, ended = view.health.outcomes.outage
        is_affected = window.start < ended and window.end > began - settings.labels.wait
        feed_broke = KEY in firing or (is_affected and (not view.blocks or ended - began > max_outcome_silence(view)))
        shares = np.full((len(metrics), 1), TOLERATED_CLASS_LOSS)
        shares[0] = _tolerated_loss(settings, feed_broke, view.blocks)
        z, effects = settings.checks.z_threshold, baseline.design_effects(window, observed.groups)

        def against(expected: list[Expected]) -> CoverageResult:
            tolerances = [shares * each.value * (2 if each.is_unseen_season else 1) for each in expected]
            return _judge(compare_metrics(window, metrics, observed, expected, tolerances, z, effects))

        result, before = against(expectations), window.start
        # The days of an alert do not become normal, unless the metrics are corrected for the labels that they lack.
        if KEY in firing and not is_weighted_by_score(view):
            before = min(before, firing[KEY].window_end - length)
        if result.is_near and (recent := baseline.expect_recent(before, observed)):
            return [replace(against([*expectations, recent]), is_below_baseline=True)]
        return [result]

    def evaluate(
        self, view: ModelView, baseline: CoverageModel, context: CheckContext[CoverageResult]
    ) -> CheckResult[CoverageResult]:
        figures, window_end = self.compare_all(view, baseline, context), view.end(self.basis)
        results = [result for of_window in figures.values() for result in of_window]
        alert = context.firing.get(KEY)
        if alert and any(result.still_breached.any() for result in results):
            return CheckResult([StillBreached(KEY, window_end)], [Exclusion(alert.window_end, window_end)], figures)
        if alert and is_weighted_by_score(view) and any(result.is_below_baseline for result in results):
            return CheckResult([Recovered(KEY, window_end, ending="persisted")], [], figures)
        if alert and results:
            return CheckResult([Recovered(KEY, window_end, view.timing.resolve_after)], [], figures)
        if drops := [
            (result.comparison, group) for result in results for group in np.flatnonzero(result.fires).tolist()
        ]:
            comparison, group = max(drops, key=lambda drop: drop[0].drop_z[0, drop[1]])
            breach = Breach(KEY, window_end, "warning", _summary(view, comparison, group))
            return CheckResult([breach], [Exclusion(comparison.window.start, window_end)], figures)
        return CheckResult(figures=figures)


def _coverage(stats: GroupedStats, streams: range, has_labels: bool) -> Estimate:
    """Estimates the share of predictions with a label in `streams`. If the task has no labels, any outcome counts."""
    delays = stats.histogram(Stat.DELAY)
    stream = delays["stream"]
    labels = delays.total(delays.count * ((stream >= streams.start) & (stream < streams.stop)))
    possible = stats.labellable
    return proportion(np.minimum(labels if has_labels else stats.labelled, possible), possible)


def _tolerated_loss(settings: ModelSettings, feed_broke: bool, blocks: bool) -> float:
    """Returns the share of all labels that may be lost."""
    task, absent_is_negative = settings.ml_task, settings.labels.absent == "negative"
    absent_is_zero = [value.zero_if_absent for value in settings.values.values()]
    if feed_broke and (absent_is_negative or any(absent_is_zero)):
        return TOLERATED_LOSS_AFTER_OUTAGE
    # Clicks and purchases depend on the model's quality, and so does the fraud that it lets through. Fewer of them
    # usually mean a change in its metrics and not lost labels, so any loss is tolerated.
    if blocks or (task.has_graded_items and absent_is_negative) or (not task.has_labels and all(absent_is_zero)):
        return 1
    return TOLERATED_LOSS


def _judge(comparison: MetricComparison) -> CoverageResult:
    """Decides, for each version, whether its coverage is doubtful, fires, or is still breached.

    A class has lost labels only if its coverage fell further than that of all labels, and if the fall in all labels is
    at least half the class's. Otherwise a true change in the mix of classes would count as a loss of labels.

    If only the flagged cases have lost their positives, the feed is not broken, and MetricDrop reports the change.
    """
    drop, expected = comparison.drop, comparison.expected
    lost_share = np.maximum(np.nan_to_num(drop[0] / np.maximum(expected[0], 1e-12)), 0)
    allowed = comparison.tolerance.copy()
    allowed[1:] += lost_share * expected[1:]
    past_z, drop_z = np.where(drop[0] >= drop / 2, comparison.z_score(drop, allowed), np.nan), comparison.drop_z[0]
    if comparison.metrics[-1] is _SHARE_CAUGHT:
        # The positives that were let through would have fallen as much as all of them did.
        let_through = (1 - lost_share) * ratio(1 - comparison.observed.value[-1], 1 - expected[-1])
        is_collapse = (comparison.drop_z[-1] > comparison.z_threshold) & (let_through > 1 - lost_share / 2)
        past_z = np.where(is_collapse, np.nan, past_z[:-1])
    past_tolerance_z = np.fmax.reduce(past_z)
    return CoverageResult(
        comparison,
        doubtful=(drop_z > PAST_TOLERANCE_Z) & (past_tolerance_z > RECOVERY_Z),
        fires=(drop_z > comparison.z_threshold) & (past_tolerance_z > PAST_TOLERANCE_Z + 1),
        still_breached=(drop_z > RECOVERY_Z) & (past_tolerance_z > 1),
    )


def _summary(view: ModelView, comparison: MetricComparison, group: int) -> str:
    """Describes the coverage of all labels, or that of one class if the class has lost clearly more."""
    observed, window = comparison.observed, comparison.window
    version = int(observed.versions[group])
    remaining = observed.value[:, group] / np.maximum(comparison.expected[:, group], 1e-12)
    remaining = remaining[[metric is not _SHARE_CAUGHT for metric in comparison.metrics]]
    worst = int(remaining.argmin()) if remaining.min() < remaining[0] - TOLERATED_CLASS_LOSS else 0
    what = f"the label {view.settings.classes[worst - 1]}" if worst else "an outcome"
    return (
        f"The share of the predictions of version {view.codebook.versions[version].text} that got {what} fell from "
        f"{100 * comparison.expected[worst, group]:.3g}% to {100 * observed.value[worst, group]:.3g}%, "
        f"{evidence_phrase(view, version, observed.cases[0, group], window.start, window.end)} This version's metric "
        "alerts are on hold. Look at the label feed, and check that its ids still match the predictions."
    )
