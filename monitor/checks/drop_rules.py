"""Decides which of a window's drops fire. The rules need more than one window, and read further ranges on demand.

A drop must be beyond chance, its tolerance and the model's own ups and downs (`MetricComparison.fires`). A model whose
days differ has single bad days, such as a storm, so there a drop must also last for two days, unless it is far beyond
any of them. A week of far larger errors always fires, so that large ups and downs cannot hide it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from monitor.baseline.metrics import Expected
from monitor.baseline.model import MIN_CASES
from monitor.baseline.period import Exclusion
from monitor.baseline.recent import RecentModel
from monitor.baseline.trailing import covered_groups
from monitor.checks.comparison import PAST_TOLERANCE_Z, MetricComparison, compare_metrics
from monitor.config.limits import Basis
from monitor.core.arrays import Bools, Floats, ratio
from monitor.core.times import floor
from monitor.tasks.metric import Metric
from monitor.windows.view import ModelView, Window

SCORE_TOLERANCE = 0.1
SCORE_TOLERANCE_RANGE = 0.001, 0.02
"""A metric whose best value is 1 may drop by a tenth of its distance to 1, kept within SCORE_TOLERANCE_RANGE.

It may never drop by more than a tenth of its value. For example, an accuracy of 0.95 may drop by 0.005, an accuracy of
0.7 by 0.02, and a precision of 0.05 by 0.005.
"""
LOSS_TOLERANCE = 0.05
"""A loss or a business value may get worse by this share of itself."""
UNSEEN_SEASON_FACTOR = 10
"""Multiplies the tolerance in a season that the baseline has not seen. Errors must then about double to fire."""
LASTING_DAYS, LASTING_SHARE = 2, 0.5
"""A drop spans two days if each of the last two days shows at least half of it."""
SEVERE_LOSS, SEVERE_SKILL = 0.6, 1 / 3
"""A week is severe if its median day has a loss 60% above the usual, or has lost a third of its lead over guessing."""


def score_tolerance(value: Floats) -> Floats:
    """Returns the drop that is too small to matter, for a metric whose best value is 1."""
    of_distance = np.clip(SCORE_TOLERANCE * (1 - value), *SCORE_TOLERANCE_RANGE)
    tolerated: Floats = np.minimum(of_distance, SCORE_TOLERANCE * np.abs(value))
    return tolerated


def tolerance(metrics: Sequence[Metric], expected: Expected) -> Floats:
    """Returns the drop that is too small to matter, at normal sensitivity and before the baseline's own variation."""
    value = expected.value
    is_unbounded = np.array([[metric.better == "lower" or metric.is_amount] for metric in metrics])
    tolerated: Floats = np.where(is_unbounded, LOSS_TOLERANCE * np.abs(value), score_tolerance(value))
    return tolerated * UNSEEN_SEASON_FACTOR if expected.is_unseen_season else tolerated


@dataclass(frozen=True)
class Comparer:
    """Compares ranges of one view with a model's expected values. A range with too little data gives None."""

    view: ModelView
    model: RecentModel
    basis: Basis
    by_segment: bool
    _ranges: dict[tuple[int, int], MetricComparison | None] = field(default_factory=dict, init=False)

    def latest(self, length: int) -> MetricComparison | None:
        """Compares the latest window. One that is not configured is the week up to the last whole day."""
        view, end = self.view, self.view.end(self.basis)
        if length not in view.timing.windows.values():
            end = floor(end, view.timing.day)
            return self.between(end - length, end)
        if not self.model.can_judge(end - length, end):
            return None
        return self._compare(view.window(length, self.basis, self.by_segment))

    def between(self, start: int, end: int) -> MetricComparison | None:
        if not self.model.can_judge(start, end):
            return None
        if (start, end) not in self._ranges:
            self._ranges[start, end] = self._compare(self.window(start, end))
        return self._ranges[start, end]

    def window(self, start: int, end: int) -> Window:
        cells = self.view.shared_between(start, end, self.by_segment)
        return Window(start, end, self.basis, self.view.stats_by_group(cells))

    def _compare(self, window: Window) -> MetricComparison | None:
        model, checks = self.model, self.view.settings.checks
        if window.stats.predictions.sum() < MIN_CASES:
            return None
        observed = model.observe(window)
        if not observed.estimates.any() or not (expectations := model.expect(window, observed)):
            return None
        tolerances = [tolerance(model.metrics, expected) * checks.tolerance_factor for expected in expectations]
        effects = model.design_effects(window, observed.groups)
        return compare_metrics(window, model.metrics, observed, expectations, tolerances, checks.z_threshold, effects)


def firing_drops(comparer: Comparer, comparison: MetricComparison, ended: Sequence[Exclusion]) -> Bools:
    """Marks the metrics and groups that fire in a window. `ended` has the periods of the alerts that are over."""
    fires = comparison.fires & _stands_out(comparison)
    if fires.any() and (fires & ~comparison.fires_at_once).any():
        fires &= comparison.fires_at_once | _spans_days(comparer, comparison)
    window = comparison.window
    is_long = window.end - window.start > comparer.view.timing.day
    fires = _with_trade_offs(comparison, fires | _is_severe(comparer, comparison) if is_long else fires)
    if is_long:
        # A long window still holds an incident that shorter windows have shown to be over.
        for gap in ended:
            if gap.end > window.start:
                fires &= ~covered_groups(gap, comparison.observed.groups)
    return fires


def _stands_out(comparison: MetricComparison) -> Bools:
    """Marks all traffic, and the segments that have dropped clearly further than all traffic of their version."""
    if not comparison.fires.any():
        return comparison.fires
    versions, is_all_traffic = comparison.observed.versions, comparison.observed.segments == 0
    all_traffic_group = np.searchsorted(versions[is_all_traffic], versions)
    shared_drop = np.where(comparison.fires, comparison.drop, 0)[:, all_traffic_group]
    marked: Bools = is_all_traffic | (comparison.z_score(comparison.drop, shared_drop) > comparison.z_threshold)
    return marked


def _spans_days(comparer: Comparer, comparison: MetricComparison) -> Bools:
    """Marks the drops that each of the last days shows. A day with too few cases to tell does not hold a drop back."""
    timing, groups = comparer.view.timing, comparison.observed.groups
    end, lasted = floor(comparison.window.end, timing.unit), np.ones(comparison.drop.shape, bool)
    for ago in range(LASTING_DAYS):
        of_day, drops = comparer.model.drops_in(comparer.window(end - (ago + 1) * timing.day, end - ago * timing.day))
        _, here, there = np.intersect1d(groups, of_day, return_indices=True)
        lasted[:, here] &= ~(drops[:, there] < LASTING_SHARE * comparison.drop[:, here])
    return lasted


def _is_severe(comparer: Comparer, comparison: MetricComparison) -> Bools:
    """Marks the drops of all traffic that most days of the last week show to be severe.

    Only losses and AUC qualify. Precision, recall and accuracy also move with the share of positives.
    """
    factor, metrics = comparer.view.settings.checks.tolerance_factor, comparison.metrics
    is_loss = comparison.is_loss
    chance = np.array([[np.nan if each.chance is None else each.chance] for each in metrics])
    candidates = (is_loss | np.isfinite(chance)) & (comparison.observed.segments == 0)
    candidates &= comparison.drop_z > comparison.chance_z
    if not candidates.any() or not (typical := comparer.model.typical_days(comparison.window.end)):
        return np.zeros(candidates.shape, bool)
    now, usual = (each[:, None] for each in typical)
    limit = factor * np.where(is_loss, SEVERE_LOSS * usual, SEVERE_SKILL * (usual - chance))
    matters = comparison.z_score(comparison.drop, comparison.least_tolerance) > PAST_TOLERANCE_Z
    severe: Bools = candidates & matters & (comparison.sign * (usual - now) > limit) & (limit > 0)
    return severe


def _with_trade_offs(comparison: MetricComparison, fires: Bools) -> Bools:
    """Revises the drops that fire, by judging a forecast's coverage and the width of its intervals together.

    Either metric alone says little. Real coverage swings with the weather, so its ups and downs would excuse much. A
    good forecaster also widens its intervals when the world gets harder to predict. So there are two rules:

    - A wider interval fires only if its coverage has clearly risen, to above the nominal level.
    - A coverage of all traffic that has clearly fallen fires whatever its ups and downs are, if the interval has
      narrowed by more than it could have widened without firing.
    """
    coverages = {metric.name: at for at, metric in enumerate(comparison.metrics) if metric.nominal is not None}
    for width, metric in enumerate(comparison.metrics):
        if metric.traded_for not in coverages:
            continue
        coverage, fires = coverages[metric.traded_for], fires.copy()
        drop, expected = comparison.drop, comparison.expected
        up_to_nominal = np.zeros(drop.shape)
        up_to_nominal[coverage] = np.minimum(expected[coverage] - comparison.metrics[coverage].nominal, 0)
        fires[width] &= comparison.z_score(drop, up_to_nominal)[coverage] < -PAST_TOLERANCE_Z

        # If a rise to 1.25 times the usual width is tolerated, so is a fall to 0.8 times.
        mirrored = np.zeros(drop.shape)
        mirrored[width] = ratio(expected**2, expected + comparison.tolerance)[width] - expected[width]
        has_narrowed = (comparison.z_score(drop, mirrored) < -PAST_TOLERANCE_Z) & (
            comparison.drop_z < -comparison.chance_z
        )
        has_fallen = comparison.z_score(drop, comparison.least_tolerance) > PAST_TOLERANCE_Z
        fires[coverage] |= has_narrowed[width] & has_fallen[coverage] & (comparison.observed.segments == 0)
    return fires
