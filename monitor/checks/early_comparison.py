"""Compares the labels that some young predictions have so far with those that earlier predictions had at their age.

Only positive labels are compared, and every other prediction counts as a negative so far. Early labels can differ for
harmless reasons, so the reference is *aligned* in several ways, and the alignment with the weakest evidence decides:

1. At equal age, as if nothing had changed.
2. At equal count, as if all labels had become faster or slower.
3. At equal age and scaled to the count, as if positives had become more or less common.
4. If negatives are reported too: scaled in each bin as the negatives are, as if other cases were now being labelled.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import exp

import numpy as np
from scipy.special import logit, rel_entr

from monitor.aggregates.tally import Tally
from monitor.baseline.equal_age import USUAL_SPEED, AgeReference, Cohorts, ExpectedLabels, at_equal_count, dispersion
from monitor.baseline.model import MIN_CASES
from monitor.checks.drop_rules import LOSS_TOLERANCE, score_tolerance
from monitor.checks.early_let_through import choose_bands, come_in_batches, judge_let_through
from monitor.config.model import LET_THROUGH
from monitor.core.arrays import Array, Bools, Floats, divide, ratio
from monitor.windows.blocked_labels import is_knowable, sides_with_gaps, standing_in
from monitor.windows.label_ages import IS_FLAGGED, AgeTable, by_side
from monitor.windows.view import ModelView

PRIOR_NEGATIVES = 5
"""A bin's change in negative labels is drawn towards that of its side, with the weight of this many labels."""
NEW_LABELLING_Z = 2


@dataclass(frozen=True)
class EarlyFigure:
    """One metric of one window, under the alignment with the weakest evidence of a drop."""

    start: int
    now: float
    usual: float
    positives: int  # the window's positive labels so far
    size: float  # how much worse `now` is than `usual`, in log-odds, which hardly change with the window's age
    error: float  # the standard error of `size`
    z: float
    z_past_tolerance: float


@dataclass(frozen=True)
class _Share:
    """A metric under each alignment, and how much one more positive or negative in each bin would move it."""

    value: Floats
    by_positive: Floats
    by_negative: Floats

    def effective_n(self, positives: Floats, negatives: Floats) -> Floats:
        """Returns the size of a plain proportion that is as precise, given the variances of the bins' weights."""
        variance = (positives * self.by_positive**2 + negatives * self.by_negative**2).sum(axis=-1)
        return ratio(self.value * (1 - self.value), variance)


def _total(by_bin: Floats, chosen: Bools | bool = True) -> Floats:
    total: Floats = (by_bin * chosen).sum(axis=-1, keepdims=True)
    return total


def _recall(positives: Floats, negatives: Floats) -> _Share:
    value = ratio(_total(positives, IS_FLAGGED), _total(positives))
    return _Share(value[..., 0], ratio(IS_FLAGGED - value, _total(positives)), np.zeros(negatives.shape))


def _precision(positives: Floats, negatives: Floats) -> _Share:
    per_flagged = ratio(1, _total(positives + negatives, IS_FLAGGED))
    value = _total(positives, IS_FLAGGED) * per_flagged
    return _Share(value[..., 0], IS_FLAGGED * (1 - value) * per_flagged, IS_FLAGGED * -value * per_flagged)


def _auc(positives: Floats, negatives: Floats) -> _Share:
    is_scored = np.arange(len(IS_FLAGGED)) < len(IS_FLAGGED) - 2
    per_positive, per_negative = (ratio(is_scored, _total(each, is_scored)) for each in (positives, negatives))
    positives, negatives = positives * per_positive, negatives * per_negative
    beats, beaten = negatives.cumsum(axis=-1) - negatives / 2, 1 - positives.cumsum(axis=-1) + positives / 2
    value = _total(positives * beats)
    return _Share(value[..., 0], (beats - value) * per_positive, (beaten - value) * per_negative)


def _rate_tolerance(value: Floats) -> Floats:
    return LOSS_TOLERANCE * value * (1 - value)


_METRICS: dict[str, tuple[Callable[[Floats, Floats], _Share], Callable[[Floats], Floats]]] = {
    "recall": (_recall, score_tolerance),
    "precision": (_precision, _rate_tolerance),
    "auc": (_auc, score_tolerance),
}
EARLY_METRICS = (*_METRICS, LET_THROUGH)


@dataclass(frozen=True)
class EarlyComparer:
    """Compares windows that end now. The days of `past` may be those of other versions."""

    own: AgeTable
    past: AgeTable
    is_normal: Bools  # marks the days of `past` that may serve as the reference
    view: ModelView

    @cached_property
    def _has_batches(self) -> bool:
        return come_in_batches(self.past, self.view.clock)

    def compare(
        self, days: Bools, metrics: Collection[str], design_effects: Mapping[str, float]
    ) -> dict[str, EarlyFigure]:
        """Judges the chosen days. A metric is left out if it has too few labels, or if some age has no reference."""
        view, own, days = self.view, self.own, days & self.own.has_ages & (self.own.traffic > 0)
        labels = own.labels_so_far.map(lambda each: each[days].sum(axis=0))
        if labels.count[1].sum() < MIN_CASES:
            return {}
        starts, factor = own.starts[days], view.settings.checks.tolerance_factor
        earlier, start = self.is_normal & (own.starts < starts[0]), int(starts[0])
        reference = AgeReference.fit(self.past, earlier, view.clock, view.mature_until)
        ends = np.minimum(starts + own.day, min(view.now, view.clock))
        if not reference.covers(cohorts := Cohorts.of_days(starts, ends, own.traffic[days], view.clock)):
            return {}
        between_days = dispersion(self.past, earlier)
        inflation = {name: max(between_days, design_effects.get(name, 1)) for name in metrics}
        predictions, labellable = own.predictions.map(lambda each: each[days].sum(axis=0)), own.labellable[days]
        blocked = predictions.weight, labellable.sum(axis=0), self.past.is_blocked
        labels, gaps = standing_in(labels, *blocked), sides_with_gaps(*blocked)
        figures: dict[str, EarlyFigure | None] = {}
        shares = [name for name in metrics if name in _METRICS and is_knowable(view.metrics[name], gaps)]
        if shares and (expected := _align(reference, cohorts, predictions.weight, labels)):
            window = partial(_Window, start, predictions, labels[1], self.past.displaced)
            figures |= {name: window(inflation[name]).judge(name, expected, factor) for name in shares}
        if LET_THROUGH in metrics and not gaps[0]:
            bands = choose_bands(own, days, reference, view.clock, self._has_batches)
            rise = judge_let_through(reference, bands, inflation[LET_THROUGH], factor)
            figures[LET_THROUGH] = EarlyFigure(start, usual=rise.now / exp(rise.size), **vars(rise)) if rise else None
        return {name: figure for name, figure in figures.items() if figure}


def _align(reference: AgeReference, cohorts: Cohorts, predictions: Floats, labels: Tally) -> ExpectedLabels | None:
    """Returns the expected positives under each alignment, or None if they rest on too few labels."""
    exposures, received = reference.exposures(cohorts, label=1), float(labels.weight[1].sum())
    equal_age = exposures[USUAL_SPEED]
    chosen = np.array([equal_age, at_equal_count(exposures, reference.rates[:, 1], received), equal_age, equal_age])
    expected = reference.expect(chosen, 1, predictions.sum())
    total = _total(expected.weight)
    if reference.labels.count[equal_age > 0, 1].sum() < MIN_CASES or not total.all():
        return None
    factors = np.ones(expected.weight.shape)
    factors[1:3] = divide(np.array(received), total[1:3])
    noise = np.zeros(factors.shape)
    if labels.count[0].sum() >= MIN_CASES:
        factors[3], noise[3] = _change_in_labelling(reference, cohorts, predictions, labels[0])
    scaled = expected.scaled(factors)
    return replace(scaled, variance=scaled.variance + scaled.weight * by_side(scaled.weight) * noise)


def _change_in_labelling(
    reference: AgeReference, cohorts: Cohorts, predictions: Floats, negatives: Tally
) -> tuple[Floats | float, Floats | float]:
    """Returns by what factor each bin has more negative labels than it used to at this age.

    The second value is the relative variance of that factor over the bin's side. The factor is 1 unless the flagged
    side has clearly lost labels against the other.
    """
    exposure = cohorts.weights @ reference.bands_passed(cohorts.ages, label=0)
    usual = reference.expect(exposure, 0, predictions.sum())
    expected = divide(usual.weight * predictions, usual.predictions)
    one_label = divide(by_side(usual.squares), by_side(usual.weight))
    if (by_side(expected) <= PRIOR_NEGATIVES * one_label).any():
        return 1, 0
    received = by_side(negatives.weight) + one_label / 2
    of_side, noise = (
        received / by_side(expected),
        one_label / received + by_side(usual.variance) / by_side(usual.weight) ** 2,
    )
    # The first two bins are one of each side.
    if np.log(of_side[0] / of_side[1]) < NEW_LABELLING_Z * np.sqrt(noise[:2].sum()):
        return 1, 0
    prior = PRIOR_NEGATIVES * one_label
    return (negatives.weight + prior) / (expected + prior / of_side), noise


@dataclass(frozen=True)
class _Window:
    start: int
    predictions: Tally
    positives: Tally
    displaced: Floats
    dispersion: float

    def judge(self, metric: str, expected: ExpectedLabels, tolerance_factor: float) -> EarlyFigure | None:
        measure, tolerance = _METRICS[metric]
        negatives = np.maximum(self.predictions.weight - self.displaced * self.positives.weight, 0)
        usual_negatives = np.maximum(expected.predictions - self.displaced * expected.weight, 0)
        now, usual = measure(self.positives.weight, negatives), measure(expected.weight, usual_negatives)
        if np.isnan(now.value) or np.isnan(usual.value).any():
            return None
        # A share of exactly 0 or 1 has no variance of its own, so the sizes are those at half a label more each way.
        extra = _half_a_label(expected)
        padded, weight = measure(expected.weight + extra, usual_negatives), self.predictions.typical_weight
        typical = divide(_total(expected.squares), _total(expected.weight))
        relative_size = divide(_total(expected.variance), _total(expected.squares))
        squares = expected.squares + extra * typical
        n_usual = padded.effective_n(
            expected.variance + extra * typical * relative_size, usual_negatives * weight * relative_size
        )
        n = np.fmin(
            padded.effective_n(squares, usual_negatives * weight),
            now.effective_n(self.positives.squares, negatives * weight),
        )
        n, n_usual = n / self.dispersion, n_usual / self.dispersion
        if not ((n > 0) & (n_usual > 0)).all():
            return None
        z = _two_sample_z(usual.value, n_usual, now.value, n)
        tolerated = usual.value - tolerance_factor * tolerance(usual.value)
        at = int(z.argmin())
        value, normal = _inside(now.value, n[at]), _inside(usual.value[at], n_usual[at])
        return EarlyFigure(
            self.start,
            float(now.value),
            float(usual.value[at]),
            round(self.positives.count.sum()),
            size=float(logit(normal) - logit(value)),
            error=float(np.sqrt(1 / (n[at] * value * (1 - value)) + 1 / (n_usual[at] * normal * (1 - normal)))),
            z=float(z[at]),
            z_past_tolerance=float(_two_sample_z(tolerated, n_usual, now.value, n).min()),
        )


def _half_a_label(expected: ExpectedLabels) -> Floats:
    """Returns half of one of the reference's labels for each side of the threshold, spread as the predictions are."""
    side = by_side(expected.predictions)
    return divide(expected.predictions, side) * divide(_total(expected.variance), _total(expected.weight)) / 2


def _inside(share: Array, n: float) -> float:
    """Moves a share away from 0 and 1, so that its log-odds are finite."""
    margin = 0.5 / (n + 1)
    return float(np.clip(share, margin, 1 - margin))


def _two_sample_z(usual: Floats, n_usual: Floats, now: Floats, n: Floats) -> Floats:
    """Returns the z score of the G test of two proportions. It is positive where `now` is the lower."""
    common = (n * now + n_usual * usual) / (n + n_usual)

    def divergence(share: Floats) -> Floats:
        nats: Floats = rel_entr(share, common) + rel_entr(np.maximum(1 - share, 0), np.maximum(1 - common, 1e-300))
        return nats

    z: Floats = np.sign(usual - now) * np.sqrt(np.maximum(2 * (n * divergence(now) + n_usual * divergence(usual)), 0))
    return z
