"""The check behind LabelCoverageDrop: mature predictions have fewer labels than usual, so their metrics may be wrong.

*Coverage* is the share of predictions that got an outcome. It is compared with its baseline as any metric is. A binary
model also has the coverage of each class, since losing the labels of one class biases its metrics.

The check also says which versions are *doubtful*: they may have lost labels. The runner inhibits their metric alerts. A
version becomes doubtful on less evidence than an alert needs, so it is inhibited before the lost labels can raise a
false MetricDrop.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from monitor.aggregates.statistics import FIRST_VALUE_STREAM, Stat
from monitor.baseline.metrics import MetricModel
from monitor.baseline.period import Exclusion
from monitor.baseline.placement import Baselines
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
from monitor.core.arrays import Bools
from monitor.stats.intervals import Estimate, proportion
from monitor.tasks.metric import GroupedStats, Metric
from monitor.windows.view import ModelView

KEY = AlertKey("LabelCoverageDrop")
TOLERATED_LOSS = 0.2
"""The share of all labels that may be lost: coverage may fall from 50% to 40%."""
TOLERATED_CLASS_LOSS = 0.05
"""The share of one class's labels that may be lost, beyond the share that all labels have lost."""
TOLERATED_LOSS_AFTER_OUTAGE = 0.02
"""The share that may be lost when the feed is known to have broken, if an absent outcome counts as negative or zero."""


@dataclass(frozen=True)
class CoverageResult:
    """The label coverage of one window. The boolean arrays have an entry for each version."""

    comparison: MetricComparison  # metric 0 is the coverage of all labels, and that of each class may follow
    doubtful: Bools
    fires: Bools
    still_breached: Bools

    @property
    def is_near(self) -> bool:
        return bool(self.still_breached.any())

    @property
    def doubtful_versions(self) -> list[int]:
        versions: list[int] = self.comparison.observed.versions[self.doubtful].tolist()
        return versions


class CoverageCheck(BaselineCheck[MetricModel, CoverageResult]):
    """Raises LabelCoverageDrop, as one alert for the whole model."""

    name = "coverage"
    basis = "mature"
    evals_per_window = SLOW_EVALS_PER_WINDOW

    def source(self, view: ModelView, baselines: Baselines) -> BaselineSource | None:
        return None if KEY.name in view.settings.checks.disable else mature_source(view, baselines.coverage)

    def new_model(self, view: ModelView, source: BaselineSource) -> MetricModel:
        task, stream_sets = view.settings.ml_task, [range(FIRST_VALUE_STREAM)]
        if task.has_positive_class and view.settings.labels.absent == "unknown":
            # Streams 0 and 1 are the negative and the positive labels.
            stream_sets += [range(1), range(1, 2)]
        estimates = (partial(_coverage, streams=streams, has_labels=task.has_labels) for streams in stream_sets)
        metrics = [Metric("", "higher", "share", "", estimate, binomial=True) for estimate in estimates]
        return MetricModel(source.baseline, view.timing.windows.values(), task, metrics)

    def compare(self, view: ModelView, baseline: MetricModel, firing: Firing, length: int) -> list[CoverageResult]:
        window, settings, metrics = view.window(length, self.basis), view.settings, baseline.metrics
        observed = baseline.observe(window)
        if not observed.estimates.any() or not (expectations := baseline.expect(window, observed)):
            return []
        began, ended = view.health.outcomes.outage
        feed_broke = KEY in firing or (window.start < ended and window.end > began - settings.labels.wait)
        shares = np.full((len(metrics), 1), TOLERATED_CLASS_LOSS)
        shares[0] = _tolerated_loss(settings, feed_broke)
        tolerances = [shares * expected.value * (2 if expected.is_unseen_season else 1) for expected in expectations]
        return [
            _judge(compare_metrics(window, metrics, observed, expectations, tolerances, settings.checks.z_threshold))
        ]

    def evaluate(
        self, view: ModelView, baseline: MetricModel, context: CheckContext[CoverageResult]
    ) -> CheckResult[CoverageResult]:
        figures, window_end = self.compare_all(view, baseline, context), view.end(self.basis)
        results = [result for of_window in figures.values() for result in of_window]
        alert = context.firing.get(KEY)
        if alert and any(result.still_breached.any() for result in results):
            return CheckResult([StillBreached(KEY, window_end)], [Exclusion(alert.window_end, window_end)], figures)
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
    return proportion(np.minimum(labels if has_labels else stats.labelled, stats.predictions), stats.predictions)


def _tolerated_loss(settings: ModelSettings, feed_broke: bool) -> float:
    """Returns the share of all labels that may be lost."""
    task, absent_is_negative = settings.ml_task, settings.labels.absent == "negative"
    absent_is_zero = [value.zero_if_absent for value in settings.values.values()]
    if feed_broke and (absent_is_negative or any(absent_is_zero)):
        return TOLERATED_LOSS_AFTER_OUTAGE
    # Clicks and purchases depend on the model's quality. Fewer of them usually mean a drop in its metrics and not lost
    # labels, so any loss is tolerated.
    if (task.has_graded_items and absent_is_negative) or (not task.has_labels and all(absent_is_zero)):
        return 1
    return TOLERATED_LOSS


def _judge(comparison: MetricComparison) -> CoverageResult:
    """Decides, for each version, whether its coverage is doubtful, fires, or is still breached.

    A class has lost labels only if its coverage fell further than that of all labels, and if the fall in all labels is
    at least half the class's. Otherwise a true change in the mix of classes would count as a loss of labels.
    """
    drop, expected = comparison.drop, comparison.expected
    lost_share = np.maximum(np.nan_to_num(drop[0] / np.maximum(expected[0], 1e-12)), 0)
    allowed = comparison.tolerance.copy()
    allowed[1:] += lost_share * expected[1:]
    past_tolerance_z = np.fmax.reduce(np.where(drop[0] >= drop / 2, comparison.z_score(drop, allowed), np.nan))
    drop_z = comparison.drop_z[0]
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
    worst = int(remaining.argmin()) if remaining.min() < remaining[0] - TOLERATED_CLASS_LOSS else 0
    what = f"the label {view.settings.classes[worst - 1]}" if worst else "an outcome"
    return (
        f"The share of the predictions of version {view.codebook.versions[version].text} that got {what} fell from "
        f"{100 * comparison.expected[worst, group]:.3g}% to {100 * observed.value[worst, group]:.3g}%, "
        f"{evidence_phrase(view, version, observed.cases[0, group], window.start, window.end)} "
        "Its metric alerts are held. Look at the label feed, and at whether its ids still match."
    )
