"""Examines how traffic was shared among the arms. Nothing here reads an outcome, so nothing here can favour an arm.

`Allocation.strata` splits time into *strata*, periods in which the shares were steady, and the analysis compares the
arms within each stratum. This removes the bias that arises if an arm's share is ramped up while the metric has a trend.
Say that a challenger has 5% of the traffic in a week when 10% of all users buy, and 50% in a week when 30% buy. In
plain totals it leads by 28% to 17%, though it is no better.

With weights, time is cut where the shares of the rows change, and also where those of the weights do. A ramp leaves the
rows' shares steady if the growing arm is logged ever more thinly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from scipy.special import chdtri

from monitor.aggregates.tally import Tally
from monitor.core.arrays import Floats, Ints, divide, run_starts

MAX_STRATA = 50
FALSE_CUT_PROBABILITY = 1e-5
"""The chance that one candidate *cut*, a change point between two strata, is significant though the shares are steady.

A needless cut costs almost no precision, but it makes the reported figures differ a little from the plain totals.
"""
MAX_BLOCKS, MIN_BLOCK_SIZE = 200, 50
"""To measure how bursty the traffic is, it is split into up to about 200 blocks of about 50 predictions or more."""
MIN_RUNNING_PREDICTIONS = 10
"""An arm with fewer predictions than this in a stratum was only smoke-tested there, and does not count as running."""


@dataclass(frozen=True)
class Allocation:
    """Traffic, with a row for each bucket that has any, in time order, and a column for each arm, the control first.

    An argument `strata` lists the first row of each stratum.
    """

    starts: Ints  # the start of each row's bucket, in event time
    prediction_cases: Tally
    unit_cases: Tally  # a unit counts where it was first seen; a prediction without a unit is a unit of its own

    @property
    def predictions(self) -> Floats:
        """The number of predictions, whatever their weights."""
        return self.prediction_cases.count

    @property
    def units(self) -> Floats:
        """The number of new units, whatever their weights."""
        return self.unit_cases.count

    def before(self, end: int) -> "Allocation":
        """Returns the buckets that start before `end`."""
        count = self.starts.searchsorted(end)
        return Allocation(self.starts[:count], self.prediction_cases[:count], self.unit_cases[:count])

    def shared_ranges(self, strata: Sequence[int]) -> list[tuple[int, int]]:
        """Returns the first row and the exclusive last row of each stratum in which two arms ran side by side."""
        edges = [*(row for row in strata if row < len(self.starts)), len(self.starts)]
        return [
            (start, end)
            for start, end in pairwise(edges)
            if np.count_nonzero(self.predictions[start:end].sum(axis=0) >= MIN_RUNNING_PREDICTIONS) >= 2
        ]

    def first_shared_row(self, strata: Sequence[int]) -> int:
        """Returns the first row in which two arms ran side by side.

        If no stratum has two running arms, it returns the row in which a second arm was first seen. If no second arm
        has been seen, it returns the number of rows.
        """
        if shared := self.shared_ranges(strata):
            return shared[0][0]
        arms_seen = (self.predictions.cumsum(axis=0) > 0).sum(axis=1)
        return int(np.count_nonzero(arms_seen < 2))

    def one_stratum(self) -> list[int]:
        return [0] if len(self.starts) else []

    def strata(self) -> list[int]:
        """Returns the first row of each period of steady shares.

        The method is binary segmentation: make the cut with the largest G statistic, and repeat until no cut is
        significant. Shares of 5%, 5%, 50% and 50% in four busy buckets give [0, 2].
        """
        if len(self.starts) < 2 or self.predictions.shape[1] < 2:
            return self.one_stratum()
        cumulative = self.prediction_cases.map(_cumulative)
        threshold = _g_threshold(FALSE_CUT_PROBABILITY, len(cumulative.count)) * self._overdispersion(cumulative.count)
        best_cuts = {(0, len(self.starts)): _best_cut(cumulative, 0, len(self.starts))}
        while len(best_cuts) < MAX_STRATA:
            (start, end), (g, cut) = max(best_cuts.items(), key=lambda item: item[1])
            if g <= threshold:
                break
            del best_cuts[start, end]
            best_cuts |= {rows: _best_cut(cumulative, *rows) for rows in ((start, cut), (cut, end))}
        return sorted(start for start, _ in best_cuts)

    def _overdispersion(self, cumulative: Floats) -> float:
        """Estimates how many times more the shares vary than they would if each prediction were assigned by itself.

        A user who makes 20 predictions in one visit puts all 20 into one arm, and that must not be mistaken for a
        change of the shares. The estimate is the median G between neighbouring blocks, divided by the median that
        chance gives. A few real changes do not move a median. The result lies between 1 and the predictions per unit.
        """
        total = cumulative.sum(axis=0)
        per_unit = total[-1] / max(self.units.sum(), 1)
        if per_unit <= 1:
            return 1.0
        blocks = np.diff(cumulative[:, run_starts(total // max(total[-1] / MAX_BLOCKS, MIN_BLOCK_SIZE))])
        g = _g_statistic(blocks[:, :-1], blocks[:, 1:])
        return float(np.clip(np.median(g) / _g_threshold(0.5, len(cumulative)), 1, per_unit)) if len(g) else 1.0


def _cumulative(by_bucket: Floats) -> Floats:
    """Returns a row for each arm. Column k has the arm's sum over the buckets before bucket k."""
    cumulative = np.zeros((by_bucket.shape[1], len(by_bucket) + 1))
    cumulative[:, 1:] = by_bucket.T.cumsum(axis=1)
    return cumulative


@cache
def _g_threshold(probability: float, arm_count: int) -> float:
    """Returns the G statistic that steady shares exceed with this probability: 19.5 for 1e-5 and two arms."""
    return float(chdtri(arm_count - 1, probability))


def _log_likelihood(counts: Floats) -> Floats:
    """Returns the multinomial log-likelihood of each column of counts by arm, under that column's own shares."""
    total = counts.sum(axis=0)
    result: Floats = _x_log_x(counts).sum(axis=0) - _x_log_x(total)
    return result


def _x_log_x(x: Floats) -> Floats:
    """Returns x log x, and 0 for 0."""
    product: Floats = x * np.log(np.maximum(x, np.finfo(np.float64).tiny))
    return product


def _g_statistic(a: Floats, b: Floats) -> Floats:
    """Returns the G statistic for two periods' counts by arm. It is large if their shares differ."""
    return 2 * (_log_likelihood(a) + _log_likelihood(b) - _log_likelihood(a + b))


def _best_cut(cumulative: Tally, start: int, end: int) -> tuple[float, int]:
    """Returns the largest G statistic of any cut between rows `start` and `end`, and the first row after the cut."""
    before = cumulative.map(lambda each: each[:, start:end] - each[:, start, None])
    after = cumulative.map(lambda each: each[:, end, None] - each[:, start:end])
    g = _g_of_cuts(before.count, after.count)
    if cumulative.is_weighted:
        g = np.maximum(g, divide(_g_of_cuts(before.weight, after.weight), _inflation(before, after)))
    return float(g.max()), start + int(g.argmax())


def _g_of_cuts(before: Floats, after: Floats) -> Floats:
    fits = _log_likelihood(before) + _log_likelihood(after)
    # The first candidate leaves nothing before it, so its fit is that of making no cut.
    g: Floats = 2 * (fits - fits[0])
    return g


def _inflation(before: Tally, after: Tally) -> Floats:
    """Returns the factor by which weights inflate each cut's G statistic. If every weight is 20, so is the factor.

    The factor is Rao and Scott's first-order correction, with each arm's typical weight from the heavier side.
    """
    total = after.weight[:, 0]
    others_share = 1 - divide(total, total.sum())
    factor: Floats = others_share @ np.maximum(before.typical_weight, after.typical_weight)
    return factor / max(int(np.count_nonzero(total)) - 1, 1)
