"""Recall and precision at an *operating point*: a threshold that is set by a budget, and not by the model.

The cases are flagged from the highest score down, until the budget is spent. The budget is a share of the negatives (a
false-positive rate) or of all cases (a top share). The bin in which it runs out is flagged in part, positives and
negatives alike. That is the mean result of breaking its ties at random, and a straight line on the ROC curve.

The threshold is estimated from the same sample. A case above it uses up some of the budget, and so pushes out the
positives at the margin. Its influence includes that, with the slope of the curve taken across the budget's own noise
(McKean and Schrader, 1984).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.aggregates.tally import Tally
from monitor.core.arrays import Floats, divide, ratio
from monitor.stats.intervals import Estimate, Z, proportion
from monitor.stats.scores import Influences, Scores

_ROUNDING = 1e-12


@dataclass(frozen=True)
class OperatingPoint:
    """The cases that fit a budget, in each group. `share` is of the negatives, or else of all cases."""

    scores: Scores
    share: float
    of_negatives: bool
    unlabelled: Floats | float = 0  # for the precision, how many more cases lie under the threshold

    def recall(self, unseen_squares: Floats | float = 0) -> Estimate:
        """Estimates the share of the positives that are flagged. `unseen_squares` is as in `Caveats`."""
        influences = self.recall_influences()
        return self._estimate(influences, self.scores.all_positives, unseen_squares * influences.value**2)

    def precision(self) -> Estimate:
        """Estimates the share of the flagged cases that are positive, where the budget is of all cases."""
        influences = self.precision_influences()
        of_unlabelled = self.share * (self._slope - influences.value)
        return self._estimate(influences, self._flagged_cases, self.unlabelled * of_unlabelled**2)

    def recall_influences(self) -> Influences:
        return self._influences(self.scores.all_positives.weight, of_positive=1, of_negative=0)

    def precision_influences(self) -> Influences:
        return self._influences(self._budget, of_positive=self.share, of_negative=self.share)

    def recall_error_bound(self) -> Floats:
        return ratio(self._uncertain_positives, self.scores.all_positives.weight) * self._known

    def precision_error_bound(self) -> Floats:
        return ratio(self._uncertain_positives, self._budget) * self._known

    # The threshold.

    @cached_property
    def _spenders(self) -> Tally:
        """The cases of each bin that use up the budget."""
        return self.scores.negative_cases if self.of_negatives else self.scores.histogram.cases

    @cached_property
    def _total(self) -> Floats:
        return self.scores.histogram.total(self._spenders.weight)

    @cached_property
    def _budget(self) -> Floats:
        return self.share * (self._total + self.unlabelled)

    @cached_property
    def _spent_above(self) -> Floats:
        return self.scores.at_or_above(self._spenders.weight) - self._spenders.weight

    def _flagged_within(self, budget: Floats) -> Floats:
        """Returns the part of each bin that a budget flags. A bin that costs nothing is flagged if it is reached."""
        group, cost = self.scores.histogram.group, self._spenders.weight
        left = budget[group] - self._spent_above
        return np.where(left + _ROUNDING * self._total[group] >= cost, 1, np.clip(divide(left, cost), 0, 1))

    @cached_property
    def _flagged(self) -> Floats:
        return self._flagged_within(self._budget)

    @cached_property
    def _flagged_cases(self) -> Tally:
        """The flagged cases of each group that use up the budget."""
        return (self._spenders * (self._flagged * (self._spenders.weight > 0))).map(self.scores.histogram.total)

    def _found(self, flagged: Floats) -> Floats:
        return self.scores.histogram.total(self.scores.positives * flagged)

    @cached_property
    def _known(self) -> Floats:
        """NaN where the budget is less than one row, or all cases are positives, and otherwise 1."""
        has_row = self._flagged_cases.count >= 1 - 1e-9
        return np.where(has_row & (self.scores.all_negatives.weight + self.unlabelled > 0), 1, np.nan)

    @property
    def _uncertain_positives(self) -> Floats:
        """The most by which the order within the threshold's bin could change the weight of the flagged positives."""
        scores, flagged = self.scores, self._flagged
        is_last = (flagged < 1) & (scores.at_or_above((flagged < 1).astype(np.float64)) < 1.5)
        taken, spent = scores.positives * flagged, self._spenders.weight * flagged
        fewest = 0 if self.of_negatives else np.maximum(spent - scores.negatives, 0)
        most = scores.positives if self.of_negatives else np.minimum(spent, scores.positives)
        return scores.histogram.total(is_last * np.maximum(taken - fewest, most - taken))

    # Its noise.

    @cached_property
    def _margin(self) -> Floats:
        """The weight above the true threshold is within this of the budget, in 95% of samples."""
        squares = self.scores.histogram.total(self._spenders.squares) + self.unlabelled
        flagged = self._flagged_cases.squares
        margin: Floats = Z * np.sqrt(flagged * (1 - self.share) ** 2 + np.maximum(squares - flagged, 0) * self.share**2)
        return margin

    @cached_property
    def _flagged_at_most(self) -> Floats:
        return self._flagged_within(self._budget + self._margin)

    @cached_property
    def _slope(self) -> Floats:
        """The positives that one more unit of the budget would flag."""
        low, high = self._budget - self._margin, np.minimum(self._budget + self._margin, self._total)
        gained = self._found(self._flagged_at_most) - self._found(self._flagged_within(low))
        return divide(gained, high - np.maximum(low, 0))

    def _influences(self, denominator: Floats, of_positive: float, of_negative: float) -> Influences:
        """Linearizes the flagged positives over a denominator, to which a case of each class adds the given amount."""
        flagged, group = self._flagged, self.scores.histogram.group
        value = np.clip(ratio(self._found(flagged), denominator), 0, 1) * self._known
        pushed_out = self._slope[group] * (flagged - self.share)
        positive = flagged - value[group] * of_positive - (0 if self.of_negatives else pushed_out)
        negative = -value[group] * of_negative - pushed_out
        scale = divide(np.ones(len(group)), denominator[group])
        return Influences(value, np.nan_to_num(positive * scale), np.nan_to_num(negative * scale), self._rarest)

    @property
    def _rarest(self) -> Floats:
        """The effective number of the flagged positives or of the cases within the budget, whichever are fewer."""
        found = (self.scores.positive_cases * self._flagged).map(self.scores.histogram.total)
        return np.minimum(found.effective, self._flagged_cases.effective)

    def _estimate(self, influences: Influences, cases: Tally, of_unseen: Floats) -> Estimate:
        """Gives Wilson's interval, for the number of cases at which a plain proportion has the same variance.

        A short list of flagged cases often lacks negatives by chance, so the variance allows for one more. `of_unseen`
        is what other cases that the scores lack add to the variance, before it is divided by the cases' squared weight.
        """
        scores, value = self.scores, influences.value
        near = (scores.histogram.cases * self._flagged_at_most).map(scores.histogram.total)
        unseen = (near.typical_weight * self._slope) ** 2 + of_unseen
        variance = scores.sum_of_squares(influences.of_positive, influences.of_negative)
        variance = variance + divide(unseen, cases.weight**2)
        spread = value * (1 - value)
        n = np.where(spread * variance > 0, divide(spread, variance), cases.effective)
        plain = proportion(value * n, n)

        def interval() -> tuple[Floats, Floats]:
            return np.minimum(plain.low, value), np.maximum(plain.high, value)

        return Estimate.deferred(value, cases.worth(n) * ~np.isnan(value), plain.variance, interval)
