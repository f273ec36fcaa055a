"""Projects what a young window's metrics will be once all its labels have come.

The mature days show what share of each bin's labels has come by each age. The labels so far are divided by that share,
and the task's own metrics are computed from the result. Few labels may mean few positives or slow labels, and nothing
tells the two apart. So the window is projected both ways, at equal age and at equal count, and the range covers both.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import Cells, collect, sums_of
from monitor.aggregates.tally import Tally
from monitor.baseline.equal_age import USUAL_SPEED, AgeReference, Cohorts, at_equal_count
from monitor.core.arrays import Floats, divide, group_sum
from monitor.stats.intervals import Z
from monitor.tasks.base import Task
from monitor.tasks.binary import SCORE
from monitor.tasks.label_ages import FIRST_FINE_BIN
from monitor.tasks.metric import Metric
from monitor.windows.label_ages import BINS, IS_FLAGGED, SIDES, by_side

POINT_METRICS = ("balanced_accuracy", "recall", "auc")
"""These hardly depend on the share of positives, so they take their value at equal count."""
RANGE_METRICS = ("accuracy", "mcc", "precision", "specificity", "false_omission_rate", "f1", "positive_rate")
"""These have only a range, until nearly all positives have come."""
MAX_MISSING = 0.05
"""Nearly all positives have come if neither projection adds more than this share to them."""
MAX_WIDTH = 0.5
"""A wider range has no value either."""
MIN_LABELS = 30, 5
"""A class is projected if the window should have this many of its labels by now: 30 negatives, or 5 positives."""
PRIOR_LABELS = 5
"""A bin's completeness is drawn towards that of its side of the threshold, with the weight of this many labels."""
MAX_AUC_ERROR_BOUND = 0.05
"""AUC is left out if the scores lie so close together that the bins could have moved it by more."""


@dataclass(frozen=True)
class Nowcast:
    """A metric's projected value, or NaN, and its range."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class YoungWindow:
    """One version's predictions in a window, and the labels that they have so far."""

    cohorts: Cohorts
    predictions: Tally  # by bin
    labels: Tally  # by class and bin
    dispersion: float  # multiplies the variance of the labels
    negatives_design_effect: float  # does the same for negatives that are not reported


@dataclass(frozen=True)
class Projector:
    """Projects windows from a complete reference."""

    task: Task
    reference: AgeReference
    absent_is_negative: bool
    displaced: Floats  # see `AgeTable`
    fills_each_bin: bool  # whether the final labels will be weighted up to each bin's predictions

    def nowcasts(self, window: YoungWindow, metrics: Mapping[str, Metric]) -> dict[str, Nowcast]:
        """Returns the metrics that can be projected, which are none if the window has too few labels."""
        if not (positives := self._project(window, label=1)):
            return {}
        so_far = window.labels.weight[1]
        is_settled = max(weight.sum() for weight, _ in positives) <= (1 + MAX_MISSING) * so_far.sum()
        reported = None if self.absent_is_negative else self._project(window, label=0)
        if self.fills_each_bin:
            if not reported or (factors := _stand_in_factors(window, positives[0][0] + reported[0][0])) is None:
                return {}
            so_far = so_far * factors
            positives, reported = (
                [(weight * factors, variance * factors**2) for weight, variance in each]
                for each in (positives, reported)
            )
        # For each alignment: the projection, and then each side's positives at the two ends of their interval.
        scenarios = []
        for at, (weight, variance) in enumerate(positives):
            margins = Z * divide(np.sqrt(SIDES @ variance), SIDES @ weight)
            shifts = [
                np.zeros(BINS),
                *(sign * margin * side for margin, side in zip(margins, SIDES, strict=True) for sign in (-1, 1)),
            ]
            for shift in shifts:
                final = so_far + (weight - so_far) * np.exp(shift)
                negatives = self._negatives(window, final, reported[at] if reported else None)
                scenarios.append((negatives, (final, variance)))
        stats = self.task.stats_by_group(_as_cells(np.array(scenarios)))
        nowcasts = {}
        for name, metric in metrics.items():
            if name not in POINT_METRICS + RANGE_METRICS:
                continue
            estimate = metric.estimate(stats)
            value, low, high = (each.reshape(2, -1) for each in (estimate.value, estimate.low, estimate.high))
            if np.isnan(value).any() or (metric.error_bound and metric.error_bound(stats).max() > MAX_AUC_ERROR_BOUND):
                continue
            down, up = (np.hypot.reduce(np.maximum(sign * (value - value[:, :1]), 0), axis=1) for sign in (-1, 1))
            lowest, highest = np.fmin(value[:, 0] - down, low[:, 0]).min(), np.fmax(value[:, 0] + up, high[:, 0]).max()
            point = value[1, 0] if (name in POINT_METRICS or is_settled) and highest - lowest <= MAX_WIDTH else np.nan
            least = 0 if metric.unit == "share" else -1
            nowcasts[name] = Nowcast(float(point), max(float(lowest), least), min(float(highest), 1))
        return nowcasts

    def _project(self, window: YoungWindow, label: int) -> list[tuple[Floats, Floats]] | None:
        """Returns one class's final weights by bin and their variances, at equal age and at equal count."""
        reference, so_far, traffic = self.reference, window.labels[label], window.cohorts.weights.sum()
        exposures = reference.exposures(window.cohorts, label)
        final = reference.expect(np.full(len(reference.traffic), traffic), label, traffic).weight
        # Rows show the speed better than weights do. The gate is on the expected rows, or only lucky weeks would pass.
        rows = reference.labels.count[:, label].sum(axis=1) / reference.traffic
        if exposures[USUAL_SPEED] @ rows < MIN_LABELS[label] or not so_far.count.any():
            return None
        projections = []
        for exposure in (exposures[USUAL_SPEED], at_equal_count(exposures, rows, so_far.count.sum())):
            expected = reference.expect(exposure, label, traffic)
            if not expected.weight.any():
                return None
            one_label = expected.variance.sum() / expected.weight.sum()
            completeness = expected.weight.sum() / final.sum()
            of_side = (by_side(expected.weight) + one_label) / (by_side(final) + one_label / completeness)
            prior = PRIOR_LABELS * one_label
            of_bin = np.minimum((expected.weight + prior) / (final + prior / of_side), 1)
            # Half a label more on each side, so that a side with no label so far is not taken to stay empty.
            typical = divide(by_side(expected.squares), by_side(expected.weight))
            unseen = divide(final, by_side(final)) * typical / 2
            weight = so_far.weight + (so_far.weight + unseen) * (1 / of_bin - 1)
            of_reference = 1 + (1 - of_bin) * expected.variance.sum() / expected.squares.sum()
            variance = (so_far.squares + unseen * typical * (1 - of_bin)) / of_bin**2 * of_reference * window.dispersion
            projections.append((weight, variance))
        return projections

    def _negatives(
        self, window: YoungWindow, positives: Floats, reported: tuple[Floats, Floats] | None
    ) -> tuple[Floats, Floats]:
        """Returns the final negatives by bin and their variances, given the final positives.

        Unless enough are `reported` so far, they are the rest of the share that usually gets a label.
        """
        predictions, taken = window.predictions, self.displaced * positives
        if reported:
            weight, variance = reported
            # A negative may still be corrected, so the two classes together must not outnumber the predictions.
            labelled, of = self.reference.labels.weight.sum(axis=(0, 1)), self.reference.predictions[0]
            usual = divide(by_side(labelled), by_side(of))
            room = np.maximum(by_side(predictions.weight) * np.maximum(usual, 1) - by_side(taken), 0)
            return weight * np.minimum(divide(room, by_side(weight)), 1), variance
        labelled = predictions.weight
        if not self.absent_is_negative:
            labels = self.reference.labels.weight.sum(axis=0)
            labelled = labelled * divide(labels[0] + self.displaced * labels[1], self.reference.predictions[0])
        # A bin's projected positives may exceed its predictions by chance, so each side is made to add up.
        weight = np.maximum(labelled - taken, 0)
        weight *= divide(np.maximum(by_side(labelled - taken), 0), by_side(weight))
        return weight, weight * predictions.typical_weight * window.negatives_design_effect


def _stand_in_factors(window: YoungWindow, final: Floats) -> Floats | None:
    """Returns how many predictions each label will stand for, given each bin's `final` weight of labels.

    A bin with no label so far is pooled with the nearest bin on its side that has one. The result is None if a side has
    predictions and no labels.
    """
    bins, predictions = np.arange(BINS), window.predictions.weight
    is_candidate = window.labels.count.any(axis=0) & (IS_FLAGGED[:, None] == IS_FLAGGED)
    if (predictions[~is_candidate.any(axis=1)] > 0).any():
        return None
    nearest = np.where(is_candidate, np.abs(bins[:, None] - bins), BINS).argmin(axis=1)
    return divide(group_sum(nearest, predictions, BINS), final)


def _as_cells(scenarios: Floats) -> Cells:
    """Turns an array by scenario, class, weight or variance, and bin into cells, with a version for each scenario."""
    scenario, label, at = np.nonzero(scenarios[:, :, 0] > 0)
    weight, variance = scenarios[scenario, label, 0, at], scenarios[scenario, label, 1, at]
    cell = SCORE.pack(bin=FIRST_FINE_BIN[at // 2], label=label, served=at % 2)
    # The rows are counted so that Σw² can be the variance.
    cases = Tally(np.maximum(divide(weight**2, variance), 1), weight, variance)
    return collect(keys.pack(scenario, SCORE, cell), sums_of(SCORE, cases, {}))
